//! The op's definition in plain tensors.

use burn::tensor::Tensor;
use burn::tensor::activation::relu;

use super::PointLayer;

pub(super) fn point_mlp(points: Tensor<3>, layers: &[PointLayer]) -> Tensor<3> {
    let mut activations = vec![points];
    for layer in layers {
        let input = Tensor::cat(activations[activations.len() - layer.reads..].to_vec(), 2);
        let output = input.matmul(layer.weight.clone().unsqueeze()) + layer.bias.clone().unsqueeze_dim(1);
        activations.push(if layer.relu { relu(output) } else { output });
    }
    activations.pop().unwrap()
}

pub(super) fn point_mlp_max(points: Tensor<3>, layers: &[PointLayer]) -> Tensor<2> {
    point_mlp(points, layers).max_dim(1).squeeze_dim(1)
}

pub(super) fn point_mlp_moments(points: Tensor<3>, layers: &[PointLayer]) -> (Tensor<2>, Tensor<2>) {
    let rows: Tensor<2> = point_mlp(points, layers).flatten(0, 1);
    let mean = rows.clone().mean_dim(0);
    let centred = rows - mean.clone();
    (mean, centred.clone().transpose().matmul(centred))
}
