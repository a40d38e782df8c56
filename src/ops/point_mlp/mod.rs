//! An MLP applied to every point of every patch, a tile of points at a time.
//!
//! No activation is stored: the backward pass recomputes them, and behind a max only for the points
//! that won a channel. A bias may differ from patch to patch, which stands in for concatenating a
//! per-patch vector to every point.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod gradient;
mod passes;
#[cfg(test)]
mod reference;
mod statistics;
#[cfg(test)]
mod tests;
mod topology;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
pub(crate) use cpu::{backward_scratch_bytes, forward_scratch_bytes};
pub(crate) use passes::{MAX_POINTS, max_and_winners, pull_back};
pub(crate) use statistics::{REDONE_AT_ONCE, last_layer_moments};
pub(crate) use topology::{LayerShape, Reduce, Topology};

#[derive(Clone)]
pub(crate) struct PointLayer {
    /// `[inputs, width]`.
    pub(crate) weight: Tensor<2>,
    /// `[1, width]` or `[patches, width]`.
    pub(crate) bias: Tensor<2>,
    /// See [`LayerShape::reads`].
    pub(crate) reads: usize,
    pub(crate) relu: bool,
}

/// `[patches, points, features]` to `[patches, points, width]`.
pub(crate) fn point_mlp(points: Tensor<3>, layers: &[PointLayer]) -> Tensor<3> {
    apply(points, layers, Reduce::None)
}

/// `[patches, points, features]` to `[patches, width]`: the max of [`point_mlp`] over each patch.
/// NaN wins; of equal values the first gets the gradient.
pub(crate) fn point_mlp_max(points: Tensor<3>, layers: &[PointLayer]) -> Tensor<2> {
    apply(points, layers, Reduce::Max)
}

/// The mean `[1, width]` of [`point_mlp`] over all points of all patches, and its scatter matrix
/// `[width, width]`: the sum of `(h - mean)ᵀ (h - mean)`.
fn point_mlp_moments(points: Tensor<3>, layers: &[PointLayer]) -> (Tensor<2>, Tensor<2>) {
    let both: Tensor<2> = apply(points, layers, Reduce::Moments);
    let width = both.dims()[1];
    (both.clone().narrow(0, 0, 1), both.narrow(0, 1, width))
}

/// `rows · weight + bias` for a few rows, on one thread. Burn's matmul would leave a buffer the size
/// of the L2 cache with every thread.
pub(crate) fn small_linear(rows: Tensor<2>, weight: Tensor<2>, bias: Tensor<2>) -> Tensor<2> {
    point_mlp(rows.unsqueeze(), &[PointLayer { weight, bias, reads: 1, relu: false }]).squeeze_dim(0)
}

fn apply<const D: usize>(points: Tensor<3>, layers: &[PointLayer], reduce: Reduce) -> Tensor<D> {
    let (weights, biases, topology) = flattened(&points, layers, reduce);
    let inputs = (points.into_dispatch(), weights.into_dispatch(), biases.into_dispatch());
    Tensor::from_dispatch(Dispatch::point_mlp(inputs.0, inputs.1, inputs.2, topology))
}

/// The weights and the biases, as the kernels take them.
///
/// # Panics
/// If there is no layer or no point, or the shapes do not chain.
fn flattened(points: &Tensor<3>, layers: &[PointLayer], reduce: Reduce) -> (Tensor<1>, Tensor<2>, Topology) {
    let [patches, count, features] = points.dims();
    let shape = |layer: &PointLayer| LayerShape {
        width: layer.weight.dims()[1],
        reads: layer.reads,
        relu: layer.relu,
    };
    let topology = Topology { features, layers: layers.iter().map(shape).collect(), reduce };
    let weights =
        super::gather::join(layers.iter().map(|layer| layer.weight.clone().flatten(0, 1)).collect());
    let for_each_patch = |layer: &PointLayer| layer.bias.clone().expand([patches, layer.weight.dims()[1]]);
    let biases = Tensor::cat(layers.iter().map(for_each_patch).collect(), 1);
    assert!(patches * count > 0, "point MLP: no points in {:?}", points.dims());
    assert_eq!(weights.dims(), [topology.weight_count()], "point MLP: the weights do not fit {topology:?}");
    (weights, biases, topology)
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait PointMlpOps: Backend {
    /// `weights` are all layers' weights, flattened; `biases` is `[patches, all layers' widths]`.
    fn point_mlp(
        points: FloatTensor<Self>,
        weights: FloatTensor<Self>,
        biases: FloatTensor<Self>,
        topology: Topology,
    ) -> FloatTensor<Self>;
}

/// The op's three operands, or their gradients.
#[derive(Clone, Debug)]
struct Operands<T> {
    points: T,
    weights: T,
    biases: T,
}

/// What the backward pass needs besides the operands.
#[derive(Clone, Debug)]
enum Kept<B: Backend> {
    Nothing,
    /// `[patches, width]` of 32 bits: each max's point, or -1 where ReLU cut it off.
    Winners(IntTensor<B>),
    /// The op's output, for its mean.
    Moments(FloatTensor<B>),
}

/// What a backend implements to get the op and its gradient.
trait PointMlpKernels: Backend {
    fn forward(operands: Operands<FloatTensor<Self>>, topology: &Topology)
    -> (FloatTensor<Self>, Kept<Self>);

    /// The points' gradient is computed only `with_points`.
    fn backward(
        saved: gradient::Saved<Self>,
        output_gradient: FloatTensor<Self>,
        with_points: bool,
    ) -> Operands<Option<FloatTensor<Self>>>;
}
