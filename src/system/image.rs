//! The program's code and libraries, as part of the RSS.

use std::fs::read_to_string;
use std::ops::Range;
use std::sync::LazyLock;

use crate::size::{MIB, page_size};

/// What is resident once it is [`settle`]d.
pub(super) fn bytes() -> usize {
    let spare: usize = spare().map(|pages| pages.len()).sum();
    IMAGE.as_ref().map_or(32 * MIB, |mappings| mappings.iter().map(Range::len).sum::<usize>() - spare)
}

/// Maps in the program's code now. Left to page faults, anything from half to all of it would count
/// towards the RSS, depending on the page cache, and a budget would have to allow for all of it anyway.
/// These are clean pages that the kernel shares and can drop.
pub(crate) fn settle() {
    #[cfg(target_os = "linux")]
    for mapping in IMAGE.iter().flatten() {
        let dropped =
            spare().filter(|pages| mapping.contains(&pages.start)).map(|pages| (pages, libc::MADV_DONTNEED));
        for (pages, advice) in [(mapping.clone(), libc::MADV_POPULATE_READ)].into_iter().chain(dropped) {
            // SAFETY: the first advice only reads, and fails harmlessly on a range that is no longer mapped.
            // The second drops pages that were never written, which come back from the file if they are read.
            unsafe { libc::madvise(std::ptr::without_provenance_mut(pages.start), pages.len(), advice) };
        }
    }
}

/// The pages that a run does not read: other models' samples, and the tables that only the loader or a panic needs.
fn spare() -> impl Iterator<Item = Range<usize>> {
    let samples =
        crate::samples::unused().map(|bytes| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len());
    samples
        .chain(TABLES.iter().cloned())
        .map(|bytes| bytes.start.next_multiple_of(page_size())..bytes.end / page_size() * page_size())
}

static TABLES: LazyLock<Vec<Range<usize>>> = LazyLock::new(|| tables().unwrap_or_default());

/// The executable's relocations and unwinding tables, by its section headers.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn tables() -> Option<Vec<Range<usize>>> {
    use std::os::unix::fs::FileExt;

    use libc::{Elf64_Ehdr, Elf64_Shdr};
    const NAMES: [&[u8]; 4] = [b".rela.dyn", b".gcc_except_table", b".eh_frame_hdr", b".eh_frame"];
    const WRITABLE: u64 = 1;

    let file = std::fs::File::open("/proc/self/exe").ok()?;
    let read = |offset: u64, length: usize| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    let header = read(0, size_of::<Elf64_Ehdr>())?;
    // SAFETY: these are as many bytes as the header has, and any bits are a value of it.
    let header = unsafe { header.as_ptr().cast::<Elf64_Ehdr>().read_unaligned() };
    let sections = read(header.e_shoff, usize::from(header.e_shnum) * size_of::<Elf64_Shdr>())?;
    // SAFETY: likewise.
    let section = |bytes: &[u8]| unsafe { bytes.as_ptr().cast::<Elf64_Shdr>().read_unaligned() };
    let sections: Vec<_> = sections.chunks_exact(size_of::<Elf64_Shdr>()).map(section).collect();
    let names = sections.get(usize::from(header.e_shstrndx))?;
    let names = read(names.sh_offset, names.sh_size as usize)?;
    // SAFETY: it only reads what the kernel gave the process.
    let base = unsafe { libc::getauxval(libc::AT_ENTRY) }.checked_sub(header.e_entry)?;
    // Under a loader that was started by hand, the file is not this program.
    let place = |section: &Elf64_Shdr| {
        (base + section.sh_addr) as usize..(base + section.sh_addr + section.sh_size) as usize
    };
    sections.iter().find(|section| place(section).contains(&(tables as *const ()).addr()))?;
    let is_table = |section: &&Elf64_Shdr| {
        let name =
            names.get(section.sh_name as usize..).and_then(|name| name.split(|&byte| byte == 0).next());
        section.sh_flags & WRITABLE == 0 && name.is_some_and(|name| NAMES.contains(&name))
    };
    Some(sections.iter().filter(is_table).map(place).collect())
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn tables() -> Option<Vec<Range<usize>>> {
    None
}

/// In another program's process, only this library is ours.
static IMAGE: LazyLock<Option<Vec<Range<usize>>>> = LazyLock::new(|| {
    let files = mapped_files(&read_to_string("/proc/self/maps").ok()?);
    let own = files.iter().find(|(addresses, _)| addresses.contains(&(bytes as *const ()).addr()));
    let own = own.map(|(_, inode)| *inode).filter(|_| super::host::get().is_some());
    let ours = files.into_iter().filter(|(_, inode)| own.is_none_or(|own| own == *inode));
    Some(ours.map(|(addresses, _)| addresses).collect())
});

/// The addresses of the readable ones, each with its inode. Memory that is shared with other processes is no code.
fn mapped_files(maps: &str) -> Vec<(Range<usize>, u64)> {
    let mapping = |line: &str| {
        let [range, permissions, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = range
            .split_once('-')
            .filter(|_| permissions.starts_with('r') && permissions.ends_with('p') && inode != "0")?;
        Some((
            usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            inode.parse().ok()?,
        ))
    };
    maps.lines().filter_map(mapping).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_is_the_readable_file_mappings() {
        let maps = "1000-4000 r-xp 0 fe:00 7 /bin/a\n4000-9000 ---p 0 fe:00 7 /bin/a\n9000-f000 rw-p 0 00:00 0 [heap]\n";
        assert_eq!(mapped_files(maps), [(0x1000..0x4000, 7)]);
    }
}
