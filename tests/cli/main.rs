//! The two binaries, run as users run them.

mod arrays;
mod bad_input;
mod gan;
mod lidar;
#[cfg(target_os = "linux")]
mod memory;
mod pytorch;
mod support;
mod training;
mod voxel;
