//! The statistics that a norm needs of a point MLP's last layer, mostly without running that layer.

use burn::tensor::{Device, Tensor, TensorData};

use super::{PointLayer, point_mlp_moments, small_linear};
use crate::ops::deferred::rows;

/// How many times smaller than its terms a channel's sum of squares may be, and still come from a scatter matrix.
const MAX_CANCELLATION: f32 = 16.0;
/// Beyond this in any channel, the gradient is itself a small difference of large terms, and all channels are redone.
const SEVERE_CANCELLATION: f32 = 256.0;
/// With so few channels at a time, measuring them takes less memory than the layers after them do.
pub(crate) const REDONE_AT_ONCE: usize = 64;

/// Each channel's mean over all points, and its sum of squares about that mean, from the mean and scatter matrix of
/// the last layer's input. That layer reads one activation, has one bias for all patches, and no ReLU.
///
/// A channel's sum of squares is `wᵀ S w`. Where its terms cancel, as they do if a few points dominate `S`, that form
/// loses twice as many digits as the channel's own values do. Such channels are computed and measured directly.
pub(crate) fn last_layer_moments(points: &Tensor<3>, layers: &[PointLayer]) -> [Tensor<1>; 2] {
    let (PointLayer { weight, bias, .. }, before) = layers.split_last().expect("a point MLP has a layer");
    let (features, device) = (points.dims()[2], points.device());
    let identity = || {
        let (weight, bias) = (eye(features, &device), Tensor::zeros([1, features], &device));
        [PointLayer { weight, bias, reads: 1, relu: false }]
    };
    let measured = if before.is_empty() { identity().into() } else { before.to_vec() };
    let (mean, scatter) = point_mlp_moments(points.clone(), &measured);
    let squares =
        (small_linear(scatter.clone(), weight.clone(), bias.zeros_like()) * weight.clone()).sum_dim(0);
    let redone = cancelling_channels(scatter, weight.clone(), squares.clone());
    let means = small_linear(mean, weight.clone(), bias.clone());
    if redone.is_empty() {
        return [means, squares].map(|row| row.squeeze_dim(0));
    }

    // `[2, channels]` of means and squares. Each block of redone channels adds its columns after these.
    let mut parts = vec![Tensor::cat(vec![means, squares], 0)];
    let mut columns: Vec<_> = (0..weight.dims()[1] as i32).collect();
    for block in redone.chunks(REDONE_AT_ONCE) {
        let own = |all: &Tensor<2>| all.clone().select(1, Tensor::from_ints(block, &device));
        let layer = PointLayer { weight: own(weight), bias: own(bias), reads: 1, relu: false };
        let (mean, scatter) = point_mlp_moments(points.clone(), &[before, &[layer]].concat());
        parts.push(Tensor::cat(vec![mean, diagonal(scatter)], 0));
    }
    for (&channel, column) in redone.iter().zip(columns.len() as i32..) {
        columns[channel as usize] = column;
    }
    rows(Tensor::cat(parts, 1).select(1, Tensor::from_ints(&columns[..], &device)))
}

/// The channels whose `squares` are much less than the diagonal of `scatter` alone would make them.
fn cancelling_channels(scatter: Tensor<2>, weight: Tensor<2>, squares: Tensor<2>) -> Vec<i32> {
    let [scatter, weight, squares] = [scatter, weight, squares].map(Tensor::without_autodiff);
    let uncancelled = (diagonal(scatter).transpose() * weight.square()).sum_dim(0);
    let both: Vec<f32> = Tensor::cat(vec![uncancelled, squares], 0).into_data().iter().collect();
    let (uncancelled, squares) = both.split_at(both.len() / 2);
    let beyond = |ratio: f32| {
        let channels = (0..squares.len()).filter(|&channel| uncancelled[channel] > ratio * squares[channel]);
        channels.map(|channel| channel as i32).collect::<Vec<_>>()
    };
    if beyond(SEVERE_CANCELLATION).is_empty() {
        beyond(MAX_CANCELLATION)
    } else {
        (0..squares.len() as i32).collect()
    }
}

/// Made on the host. On a GPU, Burn's `eye` takes three launches.
fn eye(width: usize, device: &Device) -> Tensor<2> {
    let values = (0..width * width).map(|index| f32::from(index % (width + 1) == 0)).collect();
    Tensor::from_data(TensorData::new(values, [width; 2]), device)
}

/// `[width, width]` to `[1, width]`.
fn diagonal(matrix: Tensor<2>) -> Tensor<2> {
    let identity = eye(matrix.dims()[0], &matrix.device().without_autodiff());
    (matrix * identity).sum_dim(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cancelling_channels_are_redone() {
        let matrix = |rows: [[f32; 2]; 2]| Tensor::<2>::from_floats(rows, &Device::flex());
        // The first channel adds the two inputs, and the second subtracts them.
        let weight = matrix([[1.0, 1.0], [1.0, -1.0]]);
        for (correlation, expected) in [(0.9, &[][..]), (0.99, &[1]), (0.999, &[0, 1])] {
            let scatter = matrix([[1.0, correlation], [correlation, 1.0]]);
            let squares = (scatter.clone().matmul(weight.clone()) * weight.clone()).sum_dim(0);
            assert_eq!(cancelling_channels(scatter, weight.clone(), squares), expected);
        }
    }
}
