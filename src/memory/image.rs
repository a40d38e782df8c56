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

/// The pages that a run does not read: other models' samples, and the tables that only a panic needs.
fn spare() -> impl Iterator<Item = Range<usize>> {
    let samples =
        crate::samples::unused().map(|bytes| bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len());
    samples
        .chain(unwind_tables())
        .map(|bytes| bytes.start.next_multiple_of(page_size())..bytes.end / page_size() * page_size())
}

/// The executable's `.eh_frame_hdr`, and what follows it in a read-only segment, which is `.eh_frame`.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn unwind_tables() -> Option<Range<usize>> {
    // SAFETY: the kernel says where the executable's program headers are, and they stay mapped.
    let headers: &[libc::Elf64_Phdr] = unsafe {
        let first = std::ptr::NonNull::new(std::ptr::with_exposed_provenance_mut(libc::getauxval(
            libc::AT_PHDR,
        ) as usize))?;
        std::slice::from_raw_parts(first.as_ptr(), libc::getauxval(libc::AT_PHNUM) as usize)
    };
    let start_of =
        |kind| headers.iter().find(|header| header.p_type == kind).map(|header| header.p_vaddr as usize);
    let (base, start) =
        (headers.as_ptr().addr() - start_of(libc::PT_PHDR)?, start_of(libc::PT_GNU_EH_FRAME)?);
    let segments =
        headers.iter().filter(|header| header.p_type == libc::PT_LOAD && header.p_flags == libc::PF_R);
    let mut segments =
        segments.map(|header| header.p_vaddr as usize..(header.p_vaddr + header.p_filesz) as usize);
    segments.find(|segment| segment.contains(&start)).map(|segment| base + start..base + segment.end)
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn unwind_tables() -> Option<Range<usize>> {
    None
}

static IMAGE: LazyLock<Option<Vec<Range<usize>>>> =
    LazyLock::new(|| read_to_string("/proc/self/maps").ok().map(|maps| mapped_files(&maps)));

/// The addresses of the readable ones.
fn mapped_files(maps: &str) -> Vec<Range<usize>> {
    let addresses = |line: &str| {
        let [range, permissions, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = range.split_once('-').filter(|_| permissions.starts_with('r') && inode != "0")?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    maps.lines().filter_map(addresses).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_is_the_readable_file_mappings() {
        let maps = "1000-4000 r-xp 0 fe:00 7 /bin/a\n4000-9000 ---p 0 fe:00 7 /bin/a\n9000-f000 rw-p 0 00:00 0 [heap]\n";
        assert_eq!(mapped_files(maps), vec![0x1000..0x4000; 1]);
    }
}
