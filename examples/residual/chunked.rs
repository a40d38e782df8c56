//! `plain.rs`, chunked exactly to fit 64 MiB: `cargo run --release --example residual_chunked`.

pub mod data;

use std::ops::Range;

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::optim::AdamConfig;
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor};
use leanburn::chunk::{BatchNorm, Chunks, Dropout, Error, Flow, Pass};

#[global_allocator]
static ALLOCATOR: leanburn::memory::CountingAllocator = leanburn::memory::CountingAllocator;

const WIDTH: usize = 16;
const BATCH: usize = 1024;

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
}

impl Block {
    fn forward(&self, input: Tensor<4>, pass: &mut Pass) -> Flow<Tensor<4>> {
        let hidden = relu(self.bn1.forward(self.conv1.forward(input.clone()), pass)?);
        Ok(relu(input + self.bn2.forward(self.conv2.forward(hidden), pass)?))
    }
}

/// Its stem is frozen, as if it were pretrained.
#[derive(Module, Debug)]
pub struct Net {
    stem: Conv2d,
    blocks: Vec<Block>,
    dropout: Dropout,
    head: Linear,
}

impl Net {
    /// With this probability of dropping a feature.
    pub fn new(dropout: f64, device: &Device) -> Self {
        let padded = |inputs| Conv2dConfig::new([inputs, WIDTH], [3, 3]).with_padding(PaddingConfig2d::Same);
        let conv = |inputs| padded(inputs).with_bias(false).init(device);
        let norm = || BatchNorm::new(WIDTH, device);
        let block = |_| Block { conv1: conv(WIDTH), bn1: norm(), conv2: conv(WIDTH), bn2: norm() };
        Self {
            stem: conv(1).freeze(),
            blocks: (0..2).map(block).collect(),
            dropout: Dropout::new(dropout),
            head: LinearConfig::new(WIDTH, data::CLASSES).init(device),
        }
    }

    /// The mean cross-entropy of these samples.
    pub fn loss(&self, samples: Range<usize>, pass: &mut Pass) -> Flow<Tensor<1>> {
        let device = self.head.weight.device();
        let (images, classes) = data::load(samples, &device);
        let mut hidden = self.stem.forward(images);
        for block in &self.blocks {
            hidden = block.forward(hidden, pass)?;
        }
        let pooled = hidden.flatten::<3>(2, 3).mean_dim(2).squeeze_dim::<2>(2);
        let logits = self.head.forward(self.dropout.forward(pooled, pass));
        Ok(CrossEntropyLossConfig::new().init(&device).forward(logits, classes))
    }
}

fn main() -> Result<(), Error> {
    let mut net = Net::new(0.1, &Device::flex().autodiff());
    let mut optimizer = AdamConfig::new().init();
    let fit = Chunks::fit(&net, BATCH, 64 << 20, Net::loss).inspect(|fit| println!("{fit}"))?;
    for step in 1..=10 {
        let outcome = fit.chunks.mean(&net, Net::loss)?;
        println!("step {step}: loss {:.4}", outcome.loss());
        let gradients = outcome.finish(&net);
        net = optimizer.step(0.03, net, gradients);
    }
    Ok(())
}
