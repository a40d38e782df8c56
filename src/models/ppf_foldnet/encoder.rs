//! `[patches, points, 4]` to `[patches, 512]`.

use burn::module::Module;
use burn::nn::Linear;
use burn::tensor::Tensor;
use burn::tensor::activation::relu;

use super::{CODE, Config, Start, bias, point_layer, with_shared_input};
use crate::chunk::{BatchNorm, Flow, Moments, Pass};
use crate::cloud::FEATURES;
use crate::memory::plan::Strategy;
use crate::ops::point_mlp::{PointLayer, point_mlp_max, point_mlp_moments, small_linear};

/// The widths of the three normalised layers.
pub(super) const LEVELS: [usize; 3] = [64, 128, 256];
/// `fc1` reads all levels of a point, then the patch's max of the last.
pub(super) const OWN: usize = LEVELS[0] + LEVELS[1] + LEVELS[2];
pub(super) const JOINED: usize = OWN + LEVELS[2];

/// A 1x1 convolution is a linear layer on each point, so channels are last throughout.
#[derive(Module, Debug)]
pub(super) struct Encoder {
    conv: Vec<Linear>,
    bn: Vec<BatchNorm>,
    fc1: Linear,
    fc2: Linear,
}

impl Encoder {
    pub(super) fn new(config: &Config, start: &Start) -> Self {
        let inputs = [FEATURES].into_iter().chain(LEVELS);
        Self {
            conv: inputs
                .zip(LEVELS)
                .map(|(inputs, width)| start.linear(&format!("conv{width}"), inputs, width, 1.0))
                .collect(),
            bn: LEVELS.map(|width| BatchNorm::new(width, start.device)).into(),
            fc1: start.linear("fc1", JOINED, config.hidden, 1.0),
            fc2: start.linear("fc2", config.hidden, CODE, 0.1),
        }
    }

    pub(super) fn forward(&self, patches: Tensor<3>, strategy: Strategy, pass: &mut Pass) -> Flow<Tensor<2>> {
        if strategy == Strategy::Fused { self.fused(patches, pass) } else { self.stock(patches, pass) }
    }

    fn stock(&self, patches: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<2>> {
        let [count, points, _] = patches.dims();
        let by_patch = |rows: Tensor<2>| rows.reshape([count as i64, points as i64, -1]);
        let mut levels = vec![patches.flatten::<2>(0, 1)];
        for (conv, norm) in self.conv.iter().zip(&self.bn) {
            levels.push(relu(norm.forward(conv.forward(levels[levels.len() - 1].clone()), pass)?));
        }
        let mut parts: Vec<_> = levels.into_iter().skip(1).map(by_patch).collect();
        parts.push(parts[2].clone().max_dim(1).expand([count, points, LEVELS[2]]));
        let hidden = relu(self.fc1.forward(Tensor::cat(parts, 2).flatten::<2>(0, 1)));
        Ok(by_patch(relu(self.fc2.forward(hidden))).max_dim(1).squeeze_dim(1))
    }

    fn fused(&self, patches: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<2>> {
        let mut layers = Vec::new();
        for (conv, norm) in self.conv.iter().zip(&self.bn) {
            let affine =
                norm.affine(pass, conv.weight.is_require_grad(), || moments(&patches, &layers, conv))?;
            let scale = affine.scale.unsqueeze::<2>();
            let bias = (bias(conv) - affine.mean.unsqueeze()) * scale.clone() + affine.shift.unsqueeze();
            layers.push(PointLayer { weight: conv.weight.val() * scale, bias, reads: 1, relu: true });
        }
        let pooled = point_mlp_max(patches.clone(), &layers);
        layers.extend([
            with_shared_input(&self.fc1, pooled, OWN..JOINED, LEVELS.len()),
            point_layer(&self.fc2, true),
        ]);
        Ok(point_mlp_max(patches, &layers))
    }
}

/// The moments of `conv`'s output, from the mean and scatter matrix of its narrower input.
fn moments(patches: &Tensor<3>, before: &[PointLayer], conv: &Linear) -> Moments {
    let ([count, points, _], device) = (patches.dims(), patches.device());
    let identity = || {
        let (weight, bias) = (Tensor::eye(FEATURES, &device), Tensor::zeros([1, FEATURES], &device));
        [PointLayer { weight, bias, reads: 1, relu: false }]
    };
    let layers = if before.is_empty() { identity().into() } else { before.to_vec() };
    let (mean, scatter) = point_mlp_moments(patches.clone(), &layers);
    let (weight, bias) = (conv.weight.val(), bias(conv));
    let squares = (small_linear(scatter, weight.clone(), bias.zeros_like()) * weight.clone()).sum_dim(0);
    let mean = small_linear(mean, weight, bias);
    Moments { count: count * points, mean: mean.squeeze_dim(0), squares: squares.squeeze_dim(0) }
}
