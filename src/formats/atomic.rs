//! Files that appear whole or not at all.

use std::fs;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::BUFFER_BYTES;
use crate::error::{Error, Result};

pub(crate) const PARTIAL_PREFIX: &str = ".partial-";

/// Written beside its destination and renamed by [`commit`](Self::commit). Dropped, it leaves nothing.
pub(crate) struct AtomicFile {
    path: PathBuf,
    temporary: BufWriter<NamedTempFile>,
}

impl AtomicFile {
    /// Creates missing folders. A destination that cannot be written is refused here, before any work.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        // Write through a link instead of replacing it.
        let path = if path.is_symlink() { path.canonicalize().unwrap_or(path.into()) } else { path.into() };
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(Error::file(&path, "this is a folder or a device; name a file to write"));
        }
        let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        // The umask applies, as it does to any new file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = fs::create_dir_all(folder)
            .and_then(|()| builder.prefix(PARTIAL_PREFIX).tempfile_in(folder))
            .map_err(|error| {
                Error::file(
                    &path,
                    format_args!("cannot write there ({}); choose another place", error.kind()),
                )
            })?;
        Ok(Self { path, temporary: BufWriter::with_capacity(BUFFER_BYTES, file) })
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.temporary.write_all(bytes).map_err(Error::writing(&self.path))
    }

    /// Leaves zeros in any gap before `offset`.
    pub(crate) fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.temporary.seek(SeekFrom::Start(offset)).map_err(Error::writing(&self.path))?;
        self.append(bytes)
    }

    pub(crate) fn position(&mut self) -> Result<u64> {
        self.temporary.stream_position().map_err(Error::writing(&self.path))
    }

    /// For a writer from another crate.
    pub(super) fn stream(&mut self) -> &mut BufWriter<NamedTempFile> {
        &mut self.temporary
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn commit(self) -> Result<()> {
        let Self { path, temporary } = self;
        let finish = || -> io::Result<()> {
            let file = temporary.into_inner()?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            Ok(())
        };
        finish().map_err(Error::writing(&path))
    }

    /// Writes the rest of the file, and commits it.
    pub(crate) fn finish_with(mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        self.append(bytes.as_ref())?;
        self.commit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abandoned_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        AtomicFile::create(&path).unwrap().finish_with("old").unwrap();
        AtomicFile::create(&path).unwrap().append(&[0; 200_000]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
