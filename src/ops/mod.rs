//! Fused operations on Burn tensors, each with its own gradient.
//!
//! On Burn's CPU backend, Flex, they use the best vector instructions that the processor has and all threads
//! of rayon's current pool. The thread count never changes a result. With the feature `cuda` or `wgpu` they run
//! on that device too, in f32 or narrower, with indices of 32 bits, on tensors of up to 2³¹ values.

pub(crate) mod batched_matmul;
pub(crate) mod chamfer;
pub(crate) mod conv;
pub(crate) mod custom_gradient;
pub(crate) mod deferred;
pub(crate) mod descent;
pub(crate) mod elementwise;
mod error;
pub(crate) mod gather;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
pub(crate) mod gpu_layout;
pub(crate) mod graph;
pub(crate) mod kernel;
pub(crate) mod masked_max;
pub(crate) mod point_mlp;
pub(crate) mod resample;
pub(crate) mod sliding_max;
pub(crate) mod stream_max;
pub(crate) mod voxelize;
pub(crate) mod window_count;

pub use chamfer::chamfer;
pub use error::OpError;
pub use masked_max::masked_max;
pub use sliding_max::sliding_max;
pub use stream_max::{list_max, recomputed_max, stream_max};
pub use window_count::{Count, MaskTensor, WindowOptions, window_count};

/// Whether it is Burn's CPU backend, whatever other backends the program has enabled in Burn.
pub(crate) fn is_on_flex(device: &burn::tensor::Device) -> bool {
    device.clone().without_autodiff() == burn::tensor::Device::flex()
}

/// Whether it is one that our GPU kernels run on.
pub(crate) fn is_on_gpu(device: &burn::tensor::Device) -> bool {
    cfg!(feature = "gpu") && !is_on_flex(device)
}

/// For an operand that a kernel is told to ignore: zeros, or on a GPU any values, since filling them would take a launch.
fn placeholder<const D: usize>(shape: [usize; D], device: &burn::tensor::Device) -> burn::tensor::Tensor<D> {
    if is_on_gpu(device) {
        burn::tensor::Tensor::empty(shape, device)
    } else {
        burn::tensor::Tensor::zeros(shape, device)
    }
}
