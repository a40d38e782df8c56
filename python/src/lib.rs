//! `leanburn._native`: `leanburn::embed` for Python. `python/leanburn/_native.pyi` has its types.

mod arrays;
mod module;
mod ops;
mod runtime;
mod scans;

use leanburn::memory::CountingAllocator;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::module::{Call, Module, Resources};
    #[pymodule_export]
    use crate::ops::{Pullback, RunningMax, chamfer, masked_max, sliding_max, window_count};
    #[pymodule_export]
    use crate::scans::{describe, read_scan, register, segment};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_command(py: Python, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
        py.detach(|| leanburn::embed::run_command(arguments, launcher))
    }

    #[pyfunction]
    fn release_memory() {
        leanburn::embed::release_memory();
    }
}
