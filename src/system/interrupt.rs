//! Ctrl-C as an error that unwinds the work, so that the run is saved and temporary files removed.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::error::{Error, Result};
use crate::system::lock;

static REQUESTED: AtomicBool = AtomicBool::new(false);
static IS_AGREED: AtomicBool = AtomicBool::new(false);
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);
static WARNING: Mutex<Option<String>> = Mutex::new(None);

pub(crate) fn request() {
    REQUESTED.store(true, Ordering::Relaxed);
    if let Some(warning) = lock(&WARNING).take() {
        log::warn!("{warning}");
    }
}

/// For a process that goes on after the work has stopped.
pub(crate) fn withdraw() {
    REQUESTED.store(false, Ordering::Relaxed);
}

/// Sets what is said the moment that a stop is requested, for a process that may not live to say more.
pub(crate) fn warn_on_request(warning: String) {
    *lock(&WARNING) = Some(warning);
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
    crate::system::ranks::sum([&mut asked[..]]);
    IS_AGREED.store(asked[0] > 0.0, Ordering::Relaxed);
    if is_agreed() { Err(Error::Interrupted) } else { Ok(()) }
}

/// Whether all ranks have stopped together. One that stops by itself leaves the others waiting for it.
pub(crate) fn is_agreed() -> bool {
    IS_AGREED.load(Ordering::Relaxed)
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
