//! The sizes of the zoo's Burn modules, for making them afresh.
//!
//! Each has the keys of its `[model]` table, with the same defaults and limits.

use burn::config::Config;
use burn::tensor::{Device, Distribution, Tensor};
use serde::Serialize;

use super::modules::Network;
use super::{Dcgan, Model, PpfFoldNet, Pvcnn, VoxelBlock, dcgan, ppf_foldnet, pvcnn, voxel_block};
use crate::config::Settings;
use crate::error::Result;

/// What `read` makes of a config's fields as the keys of `[model]`, and a seed from the device's generator.
fn checked<T>(config: &impl Serialize, read: fn(&mut Settings) -> Result<T>, device: &Device) -> (T, u64) {
    let (mut settings, fields) = (Settings::default(), toml::Table::try_from(config).expect("plain data"));
    let set = fields.iter().try_for_each(|(key, value)| settings.set(&format!("model.{key}={value}")));
    let found = set.and_then(|()| read(&mut settings)).unwrap_or_else(|problem| panic!("{problem}"));
    let draws = Tensor::<1>::random([2], Distribution::Default, device).into_data();
    (found, draws.iter::<f32>().fold(0, |seed, draw| seed << 32 | u64::from(draw.to_bits())))
}

/// The sizes of a [`VoxelBlock`].
#[derive(Config, Debug)]
pub struct VoxelBlockConfig {
    /// Of the input.
    pub in_channels: usize,
    /// Of both convolutions.
    pub out_channels: usize,
    /// The kernel's side, which is odd.
    #[config(default = 3)]
    pub kernel: usize,
}

impl VoxelBlockConfig {
    /// # Panics
    /// If a size is out of its range.
    pub fn init(&self, device: &Device) -> VoxelBlock {
        let (architecture, seed) = checked(self, voxel_block::Config::read, device);
        VoxelBlock { network: Network::holding(&Model::of(&architecture, seed, device), device) }
    }
}

/// The sizes of a [`Dcgan`].
#[derive(Config, Debug)]
pub struct DcganConfig {
    /// An image's side: a power of two from 16 to 256.
    #[config(default = 32)]
    pub size: usize,
    /// 1 for grey or 3 for colour.
    #[config(default = 1)]
    pub channels: usize,
    /// The channels next to the image. They double each time the side halves.
    #[config(default = 64)]
    pub width: usize,
    /// Of the noise.
    #[config(default = 100)]
    pub latent: usize,
}

impl DcganConfig {
    /// # Panics
    /// If a size is out of its range.
    pub fn init(&self, device: &Device) -> Dcgan {
        let (architecture, seed) = checked(self, dcgan::read, device);
        Dcgan { network: Network::holding(&Model::of(&architecture, seed, device), device) }
    }
}

/// The sizes of a [`Pvcnn`].
#[derive(Config, Debug)]
pub struct PvcnnConfig {
    /// The code of each class that it tells apart.
    #[config(default = "vec![2, 3, 4, 5, 6]")]
    pub classes: Vec<usize>,
    /// The names of a point's inputs besides its position, as `model.features` lists them. Without it, all.
    pub features: Option<Vec<String>>,
    /// Each level's channels.
    #[config(default = "vec![32, 48, 64]")]
    pub widths: Vec<usize>,
    /// Each level's voxels along a block's side.
    #[config(default = "vec![32, 16, 8]")]
    pub resolutions: Vec<usize>,
    /// The head's channels.
    #[config(default = 64)]
    pub hidden: usize,
}

impl PvcnnConfig {
    /// # Panics
    /// If a size is out of its range, or a feature is unknown.
    pub fn init(&self, device: &Device) -> Pvcnn {
        let (architecture, seed) = checked(self, pvcnn::Config::read, device);
        Pvcnn { network: Network::holding(&Model::of(&architecture, seed, device), device) }
    }
}

/// The sizes of a [`PpfFoldNet`].
#[derive(Config, Debug)]
pub struct PpfFoldNetConfig {
    /// The widths of the normalised layers.
    #[config(default = "vec![64, 128, 256]")]
    pub encoder: Vec<usize>,
    /// The width of the layer that joins them.
    #[config(default = 512)]
    pub hidden: usize,
    /// Floats in a codeword.
    #[config(default = 512)]
    pub codeword: usize,
    /// The widths of a fold's hidden layers.
    #[config(default = "vec![256, 128, 64, 32]")]
    pub decoder: Vec<usize>,
    /// The side of the sheet that the decoder folds.
    #[config(default = 32)]
    pub grid: usize,
    /// Whether each fold ends in a ReLU.
    #[config(default = false)]
    pub final_relu: bool,
}

impl PpfFoldNetConfig {
    /// # Panics
    /// If a size is out of its range.
    pub fn init(&self, device: &Device) -> PpfFoldNet {
        let (config, seed) = checked(self, ppf_foldnet::Config::read, device);
        PpfFoldNet::holding(&config, &Model::of(&config, seed, device), device)
    }
}
