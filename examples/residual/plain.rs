//! A small residual classifier in plain Burn: `cargo run --release --example residual_plain`.

pub mod data;

use std::ops::Range;

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig};
use burn::nn::{Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor};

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
    fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let hidden = relu(self.bn1.forward(self.conv1.forward(input.clone())));
        relu(input + self.bn2.forward(self.conv2.forward(hidden)))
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
        let norm = || BatchNormConfig::new(WIDTH).init(device);
        let block = |_| Block { conv1: conv(WIDTH), bn1: norm(), conv2: conv(WIDTH), bn2: norm() };
        Self {
            stem: conv(1).freeze(),
            blocks: (0..2).map(block).collect(),
            dropout: DropoutConfig::new(dropout).init(),
            head: LinearConfig::new(WIDTH, data::CLASSES).init(device),
        }
    }

    /// The mean cross-entropy of these samples.
    pub fn loss(&self, samples: Range<usize>) -> Tensor<1> {
        let device = self.head.weight.device();
        let (images, classes) = data::load(samples, &device);
        let mut hidden = self.stem.forward(images);
        for block in &self.blocks {
            hidden = block.forward(hidden);
        }
        let pooled = hidden.flatten::<3>(2, 3).mean_dim(2).squeeze_dim::<2>(2);
        let logits = self.head.forward(self.dropout.forward(pooled));
        CrossEntropyLossConfig::new().init(&device).forward(logits, classes)
    }
}

fn main() {
    let mut net = Net::new(0.1, &Device::flex().autodiff());
    let mut optimizer = AdamConfig::new().init();
    for step in 1..=10 {
        let loss = net.loss(0..BATCH);
        println!("step {step}: loss {:.4}", loss.clone().into_scalar::<f32>());
        let gradients = GradientsParams::from_grads(loss.backward(), &net);
        net = optimizer.step(0.03, net, gradients);
    }
}
