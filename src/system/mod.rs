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
