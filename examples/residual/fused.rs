//! `plain.rs` on the fused convolution block: `cargo run --release --example residual_fused`.

pub mod data;

use std::ops::Range;

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::{Device, Tensor};
use leanburn::chunk::{Dropout, Error, Flow, Pass};
use leanburn::nn::{ConvBlock2d, ConvBlockConfig};

const WIDTH: usize = 16;
const BATCH: usize = 1024;

/// Its stem is frozen, as if it were pretrained.
#[derive(Module, Debug)]
struct Net {
    stem: ConvBlock2d,
    blocks: Vec<[ConvBlock2d; 2]>,
    dropout: Dropout,
    head: Linear,
}

impl Net {
    fn new(dropout: f64, device: &Device) -> Self {
        let conv = |inputs| ConvBlockConfig::new([inputs, WIDTH], vec![3, 3]);
        Self {
            stem: conv(1).with_norm(false).with_slope(1.0).init(device).freeze(),
            blocks: (0..2).map(|_| [conv(WIDTH).init(device), conv(WIDTH).init(device)]).collect(),
            dropout: Dropout::new(dropout),
            head: LinearConfig::new(WIDTH, data::CLASSES).init(device),
        }
    }

    /// The mean cross-entropy of these samples.
    fn loss(&self, samples: Range<usize>, pass: &mut Pass) -> Flow<Tensor<1>> {
        let device = self.head.weight.device();
        let (images, classes) = data::load(samples, &device);
        let mut hidden = self.stem.forward(images, pass)?;
        for [first, second] in &self.blocks {
            hidden = second.forward_residual(first.forward(hidden.clone(), pass)?, hidden, pass)?;
        }
        let pooled = hidden.flatten::<3>(2, 3).mean_dim(2).squeeze_dim::<2>(2);
        let logits = self.head.forward(self.dropout.forward(pooled, pass));
        Ok(CrossEntropyLossConfig::new().init(&device).forward(logits, classes))
    }
}

fn main() -> Result<(), Error> {
    let mut net = Net::new(0.1, &Device::flex().autodiff());
    let mut optimizer = AdamConfig::new().init();
    for step in 1..=10 {
        let loss = Pass::train(|pass| net.loss(0..BATCH, pass))?;
        println!("step {step}: loss {:.4}", loss.clone().into_scalar::<f32>());
        let gradients = GradientsParams::from_grads(loss.backward(), &net);
        net = optimizer.step(0.03, net, gradients);
    }
    Ok(())
}
