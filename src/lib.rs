//! A model zoo and trainer on [Burn](https://burn.dev) for models that do not fit in memory.
//!
//! Most of it is used through the `leanburn` and `train` commands. As a library it offers:
//!
//! - [`chunk`]: exact chunked training, a summary and a budget for your own Burn model;
//! - [`nn`]: a convolution block and a point MLP on the fused kernels, as trainable Burn modules;
//! - [`ops`]: fused operations on Burn tensors, with gradients;
//! - [`memory`]: the size of any Burn module, and the measured memory of running it;
//! - [`models`]: the zoo's models as Burn modules, trained or afresh;
//! - [`device`]: a device by its name, ready to run on.

pub mod chunk;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod embed;
pub mod memory;
pub mod models;
pub mod nn;
pub mod ops;

mod cloud;
mod config;
mod data;
mod error;
mod formats;
mod graph;
mod import;
mod pretrained;
mod random;
mod render;
mod samples;
mod schedule;
mod size;
mod system;
mod tasks;
#[cfg(test)]
mod testing;
mod train;

pub use system::device::{DeviceError, device};
