//! Fused operations on Burn tensors, each with its own gradient.
//!
//! They run on Burn's CPU backend, Flex, with the best vector instructions that the processor has and
//! all threads of rayon's current pool. The thread count never changes a result.

pub(crate) mod chamfer;
mod graph;
pub(crate) mod kernel;
pub(crate) mod point_mlp;

pub use chamfer::chamfer;
