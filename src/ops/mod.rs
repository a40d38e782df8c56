//! Fused operations on Burn tensors, each with its own gradient.
//!
//! They run on Burn's CPU backend, Flex, with the best vector instructions that the processor has and
//! all threads of rayon's current pool. The thread count never changes a result.

pub(crate) mod chamfer;
pub(crate) mod conv;
mod custom_gradient;
mod error;
pub(crate) mod gate;
mod graph;
pub(crate) mod kernel;
mod masked_max;
pub(crate) mod point_mlp;
mod sliding_max;
mod stream_max;
pub(crate) mod voxelize;
pub(crate) mod window_count;

pub use chamfer::chamfer;
pub use error::OpError;
pub use masked_max::masked_max;
pub use sliding_max::sliding_max;
pub use stream_max::{list_max, recomputed_max, stream_max};
pub use window_count::{Count, MaskTensor, WindowOptions, window_count};
