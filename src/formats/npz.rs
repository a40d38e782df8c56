//! NumPy's `.npz`: a zip archive of `.npy` files, compressed or not.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::BUFFER_BYTES;
use super::atomic::AtomicFile;
use super::element::Element;
use super::npy::{self, HEADER_BYTES, NpyFile, Storage};
use super::stamp::Stamp;
use crate::error::{Error, Result};
use crate::size::KIB;
use crate::system::lock;
use crate::system::temporary::{self, SharedFile};

/// What checking or unpacking a member holds.
pub(crate) const UNPACKING_BYTES: usize = 2 * BUFFER_BYTES + 128 * KIB;

pub(crate) struct NpzFile {
    path: PathBuf,
    archive: ZipArchive<BufReader<File>>,
    stamp: Stamp,
}

fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::file(
        path,
        format_args!("this is not a whole .npz archive ({problem}); write it again with numpy.savez"),
    )
}

impl NpzFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (file, stamp) = Stamp::open(path, None)?;
        let archive = super::open_zip(file).map_err(|error| damaged(path, error))?;
        Ok(Self { path: path.into(), archive, stamp })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.archive.file_names().flatten().map(|name| name.trim_end_matches(".npy").into()).collect()
    }

    pub(super) fn comment(&self) -> Option<String> {
        String::from_utf8(self.archive.comment().into()).ok()
    }

    /// Only its header is read. Its values can be read once it is [`unpack`](NpyFile::unpack)ed.
    pub(crate) fn array(&mut self, name: &str) -> Result<Option<NpyFile>> {
        let Some(index) = self.archive.index_for_name(&format!("{name}.npy")) else { return Ok(None) };
        let member = self.archive.by_index(index).map_err(|error| damaged(&self.path, error))?;
        let (length, mut start) = (member.size(), Vec::new());
        member.take(HEADER_BYTES).read_to_end(&mut start).map_err(|error| damaged(&self.path, error))?;
        let shown = PathBuf::from(format!("{}[{name}]", self.path.display()));
        Ok(Some(NpyFile::from_start(&shown, &start, length, self.stamp)?.in_archive(&self.path, index)))
    }
}

/// Checks a member against its checksum, and returns where it can be read and at which byte it starts there.
/// Compressed data cannot be read in any order, so it is copied to a temporary file.
pub(super) fn unpack(path: &Path, index: usize) -> Result<(Storage, u64)> {
    // All copies share one file, since a dataset may have more archives than a process may have files open.
    static COPIES: Mutex<Weak<SharedFile>> = Mutex::new(Weak::new());

    let mut file = NpzFile::open(path)?;
    let mut member = file.archive.by_index(index).map_err(|error| damaged(path, error))?;
    let no_room = |error: io::Error| {
        let (folder, kind) = (temporary::folder().display(), error.kind());
        let advice = "set TMPDIR to a folder on a disk with room, or write the archive with numpy.savez";
        Error::file(path, format_args!("cannot unpack it into {folder} ({kind}); {advice}"))
    };
    let start = member.data_start().filter(|_| member.compression() == CompressionMethod::Stored);
    let (length, mut buffer) = (member.size(), vec![0; BUFFER_BYTES]);
    let mut copy_to = |copy: &mut dyn Write| loop {
        crate::system::interrupt::check()?;
        match member.read(&mut buffer).map_err(|error| damaged(path, error))? {
            0 => return Ok::<_, Error>(()),
            count => copy.write_all(&buffer[..count]).map_err(no_room)?,
        }
    };
    if let Some(start) = start {
        return copy_to(&mut io::sink()).map(|()| (Storage::Within, start));
    }
    temporary::check_room(length).map_err(no_room)?;
    let mut latest = lock(&COPIES);
    let copies = latest.upgrade().map_or_else(|| SharedFile::new().map(Arc::new), Ok).map_err(no_room)?;
    *latest = Arc::downgrade(&copies);
    let mut copy = File::options().append(true).open(&**copies).map_err(no_room)?;
    let start = copies.metadata().map_err(no_room)?.len();
    copy_to(&mut copy).map(|()| (Storage::Unpacked(copies), start))
}

/// Each array is its name, type, shape and bytes.
pub(crate) fn write(
    mut file: AtomicFile,
    arrays: &[(&str, Element, &[usize], &[u8])],
    comment: &str,
) -> Result<()> {
    let path = file.path().to_path_buf();
    let mut write = || -> io::Result<()> {
        let mut archive = ZipWriter::new(file.stream());
        for (name, element, shape, bytes) in arrays {
            let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
            archive.start_file(format!("{name}.npy"), options.large_file(bytes.len() >= 1 << 31))?;
            archive
                .write_all(&npy::header(*element, shape, false))
                .and_then(|()| archive.write_all(bytes))?;
        }
        archive.set_comment(comment)?;
        Ok(archive.finish().map(drop)?)
    };
    write().map_err(Error::writing(&path))?;
    file.commit()
}
