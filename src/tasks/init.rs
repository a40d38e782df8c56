//! `leanburn init`.

use std::path::Path;

use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::train::presets;

/// Writes a preset into the working directory, and returns its file name.
pub(crate) fn init(name: &Path, overwrite: bool) -> Result<&'static str> {
    let (file, text) = presets::find(name)?;
    if Path::new(file).exists() && !overwrite {
        return Err(Error::file(Path::new(file), "it exists already; move it, or pass --overwrite"));
    }
    AtomicFile::create(Path::new(file))?.finish_with(text).map(|()| file)
}
