//! The two binaries, run as users run them.

mod aerial;
mod arrays;
mod bad_input;
mod checkpoints;
mod classes;
mod data_files;
mod docs;
mod export;
mod exported;
mod exported_cases;
mod gan;
mod inputs;
mod lidar;
mod matching;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod peaks;
mod pytorch;
mod resume;
mod scan_files;
#[cfg(target_os = "linux")]
mod schedule;
mod support;
#[cfg(target_os = "linux")]
mod system;
#[cfg(target_os = "linux")]
mod terminal;
mod training;
mod volumes;
mod voxel;
