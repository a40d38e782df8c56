//! Trainable Burn modules on the fused kernels, for models of your own.
//!
//! Each takes a [`Pass`](crate::chunk::Pass), as [`chunk::BatchNorm`](crate::chunk::BatchNorm) does. A step of
//! [`Chunks`](crate::chunk::Chunks) gives one, and so do [`Pass::train`](crate::chunk::Pass::train) in a plain Burn
//! loop and [`Pass::eval`](crate::chunk::Pass::eval).
//!
//! ```
//! use burn::optim::{GradientsParams, SgdConfig};
//! use burn::tensor::{Device, Distribution, Tensor};
//! use leanburn::chunk::Pass;
//! use leanburn::nn::{ConvBlock2d, ConvBlockConfig};
//!
//! let device = Device::flex().autodiff();
//! let block: ConvBlock2d = ConvBlockConfig::new([3, 16], vec![3, 3]).init(&device);
//! let images = Tensor::random([8, 3, 32, 32], Distribution::Default, &device);
//!
//! let features = Pass::train(|pass| block.forward(images, pass))?;
//! assert_eq!(features.dims(), [8, 16, 32, 32]);
//! let gradients = GradientsParams::from_grads(features.mean().backward(), &block);
//! let block = SgdConfig::new().init().step(0.1, block, gradients);
//! # Ok::<(), leanburn::chunk::Error>(())
//! ```

mod conv_block;
mod point_mlp;
#[cfg(test)]
mod tests;

pub use conv_block::{ConvBlock, ConvBlock1d, ConvBlock2d, ConvBlock3d, ConvBlockConfig};
pub(crate) use point_mlp::push_normalised;
pub use point_mlp::{PointMlp, PointMlpConfig};
