//! DCGAN (Radford, Metz and Chintala 2016): a generator of images, and the discriminator that trains it.

mod config;
mod preview;

use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
pub(super) use config::Config;
use config::{DISCRIMINATOR, GENERATOR};

use super::network::Network;

/// A trained DCGAN as a Burn module. It runs in eval mode, on the fused kernels.
///
/// ```no_run
/// use burn::tensor::{Device, Distribution, Tensor};
/// use leanburn::models::Dcgan;
///
/// let device = Device::flex();
/// let gan = Dcgan::load("runs/gan/model.safetensors", &device)?;
/// let images = gan.generate(Tensor::random([8, 100, 1, 1], Distribution::Normal(0.0, 1.0), &device));
/// assert_eq!(gan.discriminate(images).dims(), [8, 1, 1, 1]);
/// # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Module, Debug)]
pub struct Dcgan {
    network: Network,
}

impl Dcgan {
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

    /// Noise `[images, latent, 1, 1]` to images `[images, channels, size, size]` from -1 to 1.
    ///
    /// # Panics
    /// If an axis is empty, or the second is not the model's `latent`.
    pub fn generate(&self, noise: Tensor<4>) -> Tensor<4> {
        self.run(GENERATOR, noise).tanh()
    }

    /// Images to logits `[images, 1, 1, 1]`, which are high for those that it takes to be real.
    ///
    /// # Panics
    /// If the images have other channels than the model's, or are smaller.
    pub fn discriminate(&self, images: Tensor<4>) -> Tensor<4> {
        self.run(DISCRIMINATOR, images)
    }

    fn run(&self, network: &str, input: Tensor<4>) -> Tensor<4> {
        let output = self.network.chain(network, input.permute([0, 2, 3, 1]).unsqueeze_dim(1));
        output.squeeze_dim::<4>(1).permute([0, 3, 1, 2])
    }
}
