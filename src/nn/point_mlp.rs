//! The same small network on every point of a cloud.

use burn::config::Config;
use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};

use crate::chunk::{BatchNorm, Flow, Pass};
use crate::ops::point_mlp::{PointLayer, last_layer_moments, point_mlp, point_mlp_max};

/// The sizes of a [`PointMlp`].
#[derive(Config, Debug)]
pub struct PointMlpConfig {
    /// Of each input point.
    pub features: usize,
    /// Each layer's outputs.
    pub widths: Vec<usize>,
    /// Whether BatchNorm follows each layer.
    #[config(default = true)]
    pub norm: bool,
    /// Whether the last layer has a ReLU, as all others do.
    #[config(default = true)]
    pub final_relu: bool,
}

impl PointMlpConfig {
    /// With the initial weights of Burn's `Linear`.
    ///
    /// # Panics
    /// If there is no layer, or a size is zero.
    pub fn init(&self, device: &Device) -> PointMlp {
        let sizes = [&[self.features], &self.widths[..]].concat();
        assert!(sizes.len() > 1 && !sizes.contains(&0), "PointMlp: {self} is not valid");
        PointMlp {
            layers: sizes.windows(2).map(|pair| LinearConfig::new(pair[0], pair[1]).init(device)).collect(),
            norms: self
                .widths
                .iter()
                .filter(|_| self.norm)
                .map(|&width| BatchNorm::new(width, device))
                .collect(),
            final_relu: self.final_relu,
        }
    }
}

/// Linear layers on each point, with BatchNorm and ReLU, as in PointNet.
///
/// It stores no activation. The backward pass computes them again, and behind the max only for the points that won.
#[derive(Module, Debug)]
pub struct PointMlp {
    /// Each must have a bias.
    pub layers: Vec<Linear>,
    /// One for each layer, or none.
    pub norms: Vec<BatchNorm>,
    final_relu: bool,
}

impl PointMlp {
    /// `[samples, points, features]` to `[samples, points, width]`.
    ///
    /// # Errors
    /// If the pass was run only for a norm's statistics. Hand that on with `?`.
    ///
    /// # Panics
    /// If an axis is empty, or the last is not the module's `features`.
    pub fn forward(&self, points: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<3>> {
        Ok(point_mlp(points.clone(), &self.folded(&points, pass)?))
    }

    /// `[samples, points, features]` to `[samples, width]`: the max of [`forward`](Self::forward) over the points. A NaN
    /// wins, and of equal values the first gets the gradient.
    ///
    /// # Errors
    /// As [`forward`](Self::forward).
    ///
    /// # Panics
    /// As [`forward`](Self::forward).
    pub fn forward_max(&self, points: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<2>> {
        Ok(point_mlp_max(points.clone(), &self.folded(&points, pass)?))
    }

    fn folded(&self, points: &Tensor<3>, pass: &mut Pass) -> Flow<Vec<PointLayer>> {
        let mut folded = Vec::new();
        for (index, Linear { weight, bias }) in self.layers.iter().enumerate() {
            let bias = bias.as_ref().expect("PointMlp: each layer must have a bias").val().unsqueeze();
            let relu = self.final_relu || index + 1 < self.layers.len();
            let layer = PointLayer { weight: weight.val(), bias, reads: 1, relu };
            match self.norms.get(index) {
                Some(norm) => push_normalised(&mut folded, layer, norm, points, pass)?,
                None => folded.push(layer),
            }
        }
        Ok(folded)
    }
}

/// Adds a `layer` to those before it, with a `norm` between its product and any ReLU folded into its weights.
pub(crate) fn push_normalised(
    layers: &mut Vec<PointLayer>,
    layer: PointLayer,
    norm: &BatchNorm,
    points: &Tensor<3>,
    pass: &mut Pass,
) -> Flow<()> {
    let ([samples, count, _], width) = (points.dims(), layer.weight.dims()[1]);
    layers.push(layer);
    let is_tracked = points.is_tracked()
        || layers.iter().any(|layer| layer.weight.is_tracked() || layer.bias.is_tracked());
    let found =
        norm.coefficients(pass, &[samples, width, count], is_tracked, || last_layer_moments(points, layers))?;
    let ([mean, scale, shift], last) = (found.map(Tensor::unsqueeze::<2>), layers.len() - 1);
    layers[last].weight = layers[last].weight.clone() * scale.clone();
    layers[last].bias = (layers[last].bias.clone() - mean) * scale + shift;
    Ok(())
}
