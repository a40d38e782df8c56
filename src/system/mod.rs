//! What the operating system gives this process: disks, paths, temporary files, limits and signals.

pub(crate) mod allocator;
pub(crate) mod budget;
pub(crate) mod device;
pub(crate) mod disk;
pub(crate) mod host;
pub(crate) mod image;
pub(crate) mod interrupt;
pub(crate) mod limits;
#[cfg(target_os = "linux")]
mod pages;
pub(crate) mod paths;
pub(crate) mod process;
pub(crate) mod progress;
pub(crate) mod ranks;
pub(crate) mod signals;
pub(crate) mod temporary;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: a panic is reported where it happens, and what our locks guard stays valid after one.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
