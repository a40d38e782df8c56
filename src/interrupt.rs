//! Ctrl-C as an error that unwinds the work, so that the run is saved and temporary files removed.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::error::{Error, Result};

static REQUESTED: AtomicBool = AtomicBool::new(false);
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

/// Returns whether a stop had been asked for already.
pub(crate) fn request() -> bool {
    REQUESTED.swap(true, Ordering::Relaxed)
}

/// Long loops call this.
pub(crate) fn check() -> Result<()> {
    if REQUESTED.load(Ordering::Relaxed) && DEFERRALS.load(Ordering::Relaxed) == 0 {
        Err(Error::Interrupted)
    } else {
        Ok(())
    }
}

/// Whether or not it has to wait. All ranks call this together, and stop together if any was asked to.
pub(crate) fn check_with_all_ranks() -> Result<()> {
    let mut asked = [f64::from(REQUESTED.load(Ordering::Relaxed))];
    crate::ranks::sum([&mut asked[..]]);
    if asked[0] > 0.0 { Err(Error::Interrupted) } else { Ok(()) }
}

/// While it lives a stop has to wait, since the work is at no point that could be saved.
pub(crate) struct Deferral(());

impl Deferral {
    pub(crate) fn begin() -> Self {
        DEFERRALS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        DEFERRALS.fetch_sub(1, Ordering::Relaxed);
    }
}
