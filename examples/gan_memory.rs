//! The true memory of each layer of a small GAN made of Burn's stock layers.
//!
//!     cargo run --release --example gan_memory

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig, ConvTranspose2d, ConvTranspose2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, PaddingConfig2d};
use burn::tensor::activation::{leaky_relu, relu, softplus, tanh};
use burn::tensor::{Device, Distribution, Tensor};
use leanburn::memory::{AllocatorMissing, CountingAllocator, ModuleSize, Profiler};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const BATCH: usize = 64;
const LATENT: usize = 100;

/// `[batch, 100, 1, 1]` to `[batch, 1, 32, 32]`.
#[derive(Module, Debug)]
struct Generator {
    convs: Vec<ConvTranspose2d>,
    norms: Vec<BatchNorm>,
}

/// `[batch, 1, 32, 32]` to `[batch, 1, 1, 1]`.
#[derive(Module, Debug)]
struct Discriminator {
    convs: Vec<Conv2d>,
    norms: Vec<BatchNorm>,
}

impl Generator {
    fn new(device: &Device) -> Self {
        let conv = |(channels, stride): ([usize; 2], usize)| {
            ConvTranspose2dConfig::new(channels, [4, 4])
                .with_stride([stride; 2])
                .with_padding([stride - 1; 2])
                .init(device)
        };
        Self {
            convs: [([LATENT, 128], 1), ([128, 64], 2), ([64, 32], 2), ([32, 1], 2)].map(conv).into(),
            norms: [128, 64, 32].map(|channels| BatchNormConfig::new(channels).init(device)).into(),
        }
    }

    fn forward(&self, mut maps: Tensor<4>, profiler: &Profiler) -> Tensor<4> {
        for (index, conv) in self.convs.iter().enumerate() {
            maps = profiler.measure(&format!("convs.{index}"), || conv.forward(maps));
            if let Some(norm) = self.norms.get(index) {
                maps = profiler.measure(&format!("norms.{index}"), || norm.forward(maps));
                maps = profiler.measure("relu", || relu(maps));
            }
        }
        profiler.measure("tanh", || tanh(maps))
    }
}

impl Discriminator {
    fn new(device: &Device) -> Self {
        let conv = |(channels, stride): ([usize; 2], usize)| {
            let padding = PaddingConfig2d::Explicit(stride - 1, stride - 1, stride - 1, stride - 1);
            Conv2dConfig::new(channels, [4, 4]).with_stride([stride; 2]).with_padding(padding).init(device)
        };
        Self {
            convs: [([1, 32], 2), ([32, 64], 2), ([64, 128], 2), ([128, 1], 1)].map(conv).into(),
            norms: [32, 64, 128].map(|channels| BatchNormConfig::new(channels).init(device)).into(),
        }
    }

    fn forward(&self, mut maps: Tensor<4>, profiler: &Profiler) -> Tensor<4> {
        for (index, conv) in self.convs.iter().enumerate() {
            maps = profiler.measure(&format!("convs.{index}"), || conv.forward(maps));
            if let Some(norm) = self.norms.get(index) {
                maps = profiler.measure(&format!("norms.{index}"), || norm.forward(maps));
                maps = profiler.measure("leaky relu", || leaky_relu(maps, 0.2));
            }
        }
        maps
    }
}

fn main() -> Result<(), AllocatorMissing> {
    let device = Device::flex().autodiff();
    let (generator, discriminator) = (Generator::new(&device), Discriminator::new(&device));
    println!("generator\n{}\n", ModuleSize::of(&generator));
    println!("discriminator\n{}\n", ModuleSize::of(&discriminator));

    let step = |profiler: Profiler| {
        profiler.measure("the generator's step", || {
            let noise = Tensor::random([BATCH, LATENT, 1, 1], Distribution::Normal(0.0, 1.0), &device);
            let images = profiler.measure("generator", || generator.forward(noise, &profiler));
            let logits = profiler.measure("discriminator", || discriminator.forward(images, &profiler));
            let loss = profiler.measure("loss", || softplus(logits.neg(), 1.0).mean());
            profiler.measure("backward", || loss.backward())
        });
        profiler
    };
    // A first step leaves one-time buffers with the threads, which belong to no layer.
    step(Profiler::new()?);
    println!("a batch of {BATCH}\n{}", step(Profiler::new()?));
    Ok(())
}
