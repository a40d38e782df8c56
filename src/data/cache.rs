//! A temporary file of decoded data, which any thread reads and writes at any place.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::system::lock;
use crate::system::temporary;

pub(super) struct Cache {
    file: Mutex<File>,
    /// What it holds, for errors.
    contents: &'static str,
}

fn no_room(contents: &str, error: io::Error) -> Error {
    let problem =
        format!("cannot keep {contents} there ({}); set TMPDIR to a folder with room", error.kind());
    Error::file(temporary::folder(), problem)
}

impl Cache {
    /// Refuses `bytes` that its disk has no room for.
    pub(super) fn new(contents: &'static str, bytes: u64) -> Result<Self> {
        let file = temporary::file(bytes).map_err(|error| no_room(contents, error))?;
        Ok(Self { file: Mutex::new(file), contents })
    }

    pub(super) fn read(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        self.at(start, |file| file.read_exact(bytes))
    }

    pub(super) fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        self.at(start, |file| file.write_all(bytes))
    }

    fn at(&self, start: u64, access: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(start))
            .and_then(|_| access(&mut file))
            .map_err(|error| no_room(self.contents, error))
    }
}
