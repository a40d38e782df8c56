//! Ctrl-C as an error that unwinds the work, so that the run is saved and temporary files removed.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result};

static REQUESTED: AtomicBool = AtomicBool::new(false);
static DEFERRED: AtomicBool = AtomicBool::new(false);

/// Returns whether a stop had been asked for already.
pub(crate) fn request() -> bool {
    REQUESTED.swap(true, Ordering::Relaxed)
}

/// Long loops call this.
pub(crate) fn check() -> Result<()> {
    if REQUESTED.load(Ordering::Relaxed) && !DEFERRED.load(Ordering::Relaxed) {
        Err(Error::Interrupted)
    } else {
        Ok(())
    }
}

/// While it lives a stop has to wait, since the work is at no point that could be saved.
pub(crate) struct Deferral(());

impl Deferral {
    pub(crate) fn begin() -> Self {
        DEFERRED.store(true, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRED.store(false, Ordering::Relaxed);
    }
}
