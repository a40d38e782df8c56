//! How much memory a model takes: measured for any Burn module, and predicted for the zoo's.
//!
//! [`ModuleSize`] lists what a module stores. A [`Profiler`] measures what running it allocates, and
//! needs the [`CountingAllocator`]. `examples/gan_memory.rs` uses all three.

pub(crate) mod convolution;
pub(crate) mod gemm;
pub(crate) mod gpu;
pub(crate) mod ledger;
mod module_size;
mod profiler;
pub(crate) mod reference;
pub(crate) mod tape;

pub use crate::system::allocator::CountingAllocator;
pub use module_size::{ModuleSize, Role, TensorSize};
pub use profiler::{AllocatorMissing, Measurement, Output, Profiler};
