//! Ctrl-C as an error that unwinds the work, so that weights are saved and temporary files removed.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result};

static REQUESTED: AtomicBool = AtomicBool::new(false);

/// Returns whether a stop had been asked for already.
pub(crate) fn request() -> bool {
    REQUESTED.swap(true, Ordering::Relaxed)
}

/// Long loops call this.
pub(crate) fn check() -> Result<()> {
    if REQUESTED.load(Ordering::Relaxed) { Err(Error::Interrupted(String::new())) } else { Ok(()) }
}
