//! Two 3D convolutions, each with BatchNorm and a leaky ReLU: the voxel branch of Liu et al. 2019.

mod config;
mod preview;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
pub(super) use config::{Config, MOST_CHANNELS};

use super::network::{Network, UnitSpec};

/// The block's two units, named as in a `Sequential` at `prefix`.
pub(super) fn units(prefix: &str, [inputs, outputs]: [usize; 2], kernel: usize) -> [UnitSpec; 2] {
    let name = |index: usize| format!("{prefix}voxel_layers.{index}");
    [(0, inputs), (3, outputs)].map(|(first, inputs)| UnitSpec {
        norm: Some((name(first + 1), 1e-4)),
        activation: Some((name(first + 2), 0.1)),
        ..UnitSpec::same_size(name(first), 3, [inputs, outputs], kernel)
    })
}

/// A trained voxel block as a Burn module. It runs in eval mode, on the fused kernels.
///
/// ```no_run
/// use burn::tensor::{Device, Tensor};
/// use leanburn::models::VoxelBlock;
///
/// let device = Device::flex();
/// let block = VoxelBlock::load("runs/voxel/model.safetensors", &device)?;
/// let completed = block.forward(Tensor::zeros([1, 27, 20, 30, 40], &device));
/// assert_eq!(completed.dims(), [1, 27, 20, 30, 40]);
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Module, Debug)]
pub struct VoxelBlock {
    network: Network,
}

impl VoxelBlock {
    /// From a `.safetensors`, `.bpk`, `.npz` or `.pt` file. One that leanburn did not write must have the default sizes.
    ///
    /// # Errors
    /// If the file cannot be read, or does not hold exactly this model's tensors.
    pub fn load(
        path: impl AsRef<Path>,
        device: &Device,
    ) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self { network: Network::load(path.as_ref(), device, Config::read)? })
    }

    /// `[grids, in_channels, depth, height, width]` to the same with `out_channels`.
    ///
    /// The kernels work with channels last. The output is a permuted view of such a tensor, and an input
    /// that is one is not copied.
    ///
    /// # Panics
    /// If an axis is empty, or the channels are not the block's.
    pub fn forward(&self, grids: Tensor<5>) -> Tensor<5> {
        self.network.chain("", grids.permute([0, 2, 3, 4, 1])).permute([0, 4, 1, 2, 3])
    }
}
