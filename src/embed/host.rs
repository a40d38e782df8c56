//! Living in another program's process.

use std::ffi::OsString;

use super::error::{Error, Result};
use crate::ops::kernel::Isa;
use crate::size::MIB;
use crate::system::host::{self, Host};
use crate::system::{allocator, image, interrupt, process};

/// From now on, a forecast counts only what this library adds to the process. Call it once.
pub fn enter() {
    host::enter(Host::default());
    image::settle();
    allocator::survive_forks();
}

/// Runs `leanburn` with these arguments, and returns its exit status. `launcher` starts another such process.
pub fn run_command(arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    // An interpreter's RSS varies from run to run, and the smallest budget of one run must hold for the next. A usual
    // one takes 15 to 20 MiB, so it always gets the same allowance.
    let bytes = process::rss().unwrap_or(0).next_multiple_of(8 * MIB).max(24 * MIB);
    host::enter(Host { bytes, launcher });
    crate::cli::status(arguments)
}

/// # Errors
/// If `LEANBURN_ISA` names an instruction set that the kernels cannot use.
pub fn check_machine() -> Result<()> {
    Isa::requested().map(drop).map_err(Error::value)
}

/// While it is set, all work stops at its next chance.
pub fn set_interrupted(is_interrupted: bool) {
    if is_interrupted { interrupt::request() } else { interrupt::withdraw() }
}

/// Returns the pages that the allocator keeps for the next call to the system.
pub fn release_memory() {
    allocator::release_large_blocks();
    allocator::release_small_blocks();
}
