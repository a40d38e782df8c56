//! `[patches, points, 4]` to `[patches, codeword]`.

use burn::module::Module;
use burn::nn::Linear;
use burn::tensor::Tensor;
use burn::tensor::activation::relu;

use super::{Config, Start, point_layer, width_key, with_shared_input};
use crate::chunk::{BatchNorm, Flow, Pass};
use crate::cloud::FEATURES;
use crate::nn::push_normalised;
use crate::ops::point_mlp::point_mlp_max;
use crate::schedule::plan::Strategy;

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
        let (mut conv, mut inputs) = (Vec::new(), FEATURES);
        for (level, &width) in config.encoder.iter().enumerate() {
            conv.push(start.linear(
                &format!("conv{}", width_key(&config.encoder, level)),
                inputs,
                width,
                1.0,
            ));
            inputs = width;
        }
        Self {
            conv,
            bn: config.encoder.iter().map(|&width| BatchNorm::new(width, start.device)).collect(),
            fc1: start.linear("fc1", config.pooled_inputs().end, config.hidden, 1.0),
            fc2: start.linear("fc2", config.hidden, config.codeword, 0.1),
        }
    }

    /// How many normalised layers it has.
    pub(super) fn levels(&self) -> usize {
        self.conv.len()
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
        let last = &parts[parts.len() - 1];
        parts.push(last.clone().max_dim(1).expand(last.dims()));
        let hidden = relu(self.fc1.forward(Tensor::cat(parts, 2).flatten::<2>(0, 1)));
        Ok(by_patch(relu(self.fc2.forward(hidden))).max_dim(1).squeeze_dim(1))
    }

    fn fused(&self, patches: Tensor<3>, pass: &mut Pass) -> Flow<Tensor<2>> {
        let mut layers = Vec::new();
        for (conv, norm) in self.conv.iter().zip(&self.bn) {
            push_normalised(&mut layers, point_layer(conv, true), norm, &patches, pass)?;
        }
        let pooled = point_mlp_max(patches.clone(), &layers);
        let joined = self.fc1.weight.dims()[0];
        let pooled_inputs = joined - pooled.dims()[1]..joined;
        layers.extend([
            with_shared_input(&self.fc1, pooled, pooled_inputs, self.levels()),
            point_layer(&self.fc2, true),
        ]);
        Ok(point_mlp_max(patches, &layers))
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::{DType, Device, TensorData};

    use super::*;
    use crate::chunk::{Chunks, Split};
    use crate::config::Settings;
    use crate::models::ppf_foldnet::{PpfFoldNet, bias};
    use crate::testing::{relative_error, uniform};

    const SHAPE: [usize; 3] = [5, 80, FEATURES];

    fn model(seed: u64) -> PpfFoldNet {
        let config = Config { hidden: 32, ..Config::read(&mut Settings::default()).unwrap() };
        PpfFoldNet::new(&config, seed, &Device::flex().autodiff())
    }

    /// From an index and a value between 0 and 1 to an input.
    type Change = fn(usize, f32) -> f32;

    fn patches(seed: u64, change: Change) -> Tensor<3> {
        let draws = uniform(seed, SHAPE.iter().product()).into_iter().enumerate();
        let values = draws.map(|(index, draw)| change(index, (draw + 1.0) / 2.0)).collect();
        Tensor::from_data(TensorData::new(values, SHAPE), &Device::flex())
    }

    /// The encoder in f64, with the norms' initial weights.
    fn exact(encoder: &Encoder, patches: Tensor<3>) -> Tensor<2> {
        let linear = |layer: &Linear, input: Tensor<3>| {
            input.matmul(layer.weight.val().cast(DType::F64).unsqueeze())
                + bias(layer).cast(DType::F64).unsqueeze()
        };
        let mut levels = vec![patches.cast(DType::F64)];
        for conv in &encoder.conv {
            let raw = linear(conv, levels[levels.len() - 1].clone());
            let centred = raw.clone() - raw.mean_dim(1).mean_dim(0);
            levels.push(relu(centred.clone() / (centred.square().mean_dim(1).mean_dim(0) + 1e-5).sqrt()));
        }
        levels.push(levels[3].clone().max_dim(1).repeat_dim(1, SHAPE[1]));
        let hidden = relu(linear(&encoder.fc1, Tensor::cat(levels[1..].into(), 2)));
        relu(linear(&encoder.fc2, hidden)).max_dim(1).squeeze_dim(1).cast(DType::F32)
    }

    #[test]
    fn plain_and_fused_gradients_are_accurate_on_heavy_tailed_input() {
        let cases: [(&str, f64, Change); 4] = [
            ("one value of 1e3", 3e-5, |index, value| if index == 804 { 1e3 } else { value }),
            ("one value of 1e5", 1e-3, |index, value| if index == 804 { 1e5 } else { value }),
            ("a power law", 3e-5, |_, value| (value + 1e-3).powi(-2)),
            ("one distant patch", 1e-4, |index, value| if index < 320 { value + 100.0 } else { value }),
        ];
        for (name, tolerance, change) in cases {
            let errors = [0, 1, 2, 3, 4].map(|seed| {
                let (encoder, patches) = (model(seed).encoder, patches(seed, change));
                // No strategy stands for f64.
                let gradients = |strategy: Option<Strategy>, chunk| {
                    let chunks = Chunks::declared(Split::by_samples(SHAPE[0], chunk), encoder.levels(), 0);
                    let outcome = chunks.mean(&encoder, |encoder, samples, pass| {
                        let patches = patches.clone().slice_dim(0, samples);
                        let codewords = match strategy {
                            Some(strategy) => encoder.forward(patches, strategy, pass)?,
                            None => exact(encoder, patches),
                        };
                        Ok((codewords - 0.3).square().mean())
                    });
                    let gradients = outcome.unwrap().gradients;
                    let of_weight = |conv: &Linear| gradients.of(conv.weight.id).unwrap().values().to_vec();
                    encoder.conv.iter().flat_map(of_weight).collect::<Vec<_>>()
                };
                let expected = gradients(None, SHAPE[0]);
                [(Strategy::Plain, SHAPE[0]), (Strategy::Fused, 2)]
                    .map(|(strategy, chunk)| relative_error(&gradients(Some(strategy), chunk), &expected))
            });
            assert!(errors.as_flattened().iter().all(|error| error.is_finite()), "{name}: {errors:?}");
            // The median, since in either strategy a near-tie of a ReLU or a max may fall the other way.
            for strategy in [0, 1] {
                let mut own = errors.map(|both| both[strategy]);
                own.sort_by(f64::total_cmp);
                assert!(own[2] < tolerance, "{name}: plain and fused are off by {errors:?}");
            }
        }
    }
}
