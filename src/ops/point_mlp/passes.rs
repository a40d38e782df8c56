//! The op's two passes as separate calls, for a schedule that holds a max's winners between them.

use burn::backend::tensor::FloatTensor;
use burn::backend::{DispatchKindConversion, DispatchTensor};
use burn::tensor::{FloatDType, IntDType, Tensor};
use burn_flex::Flex;

use super::gradient::Saved;
use super::{Kept, Operands, PointLayer, PointMlpKernels, Reduce, Topology, flattened};
use crate::ops::custom_gradient::with_gradient;
use crate::ops::graph::primitive;

/// A winner's index is held as a float, which is exact up to here.
pub(crate) const MAX_POINTS: usize = 1 << f32::MANTISSA_DIGITS;

/// Calls a function with the backend of a tensor.
macro_rules! on_backend_of {
    ($tensor:expr, $function:ident $arguments:tt) => {
        match crate::ops::is_on_gpu(&$tensor.device()) {
            #[cfg(feature = "gpu")]
            true => $function::<crate::ops::gpu::Cube> $arguments,
            _ => $function::<Flex> $arguments,
        }
    };
}

/// The op's operands, and how they are joined.
struct Call {
    points: Tensor<3>,
    weights: Tensor<1>,
    biases: Tensor<2>,
    topology: Topology,
}

impl Call {
    fn new(points: Tensor<3>, layers: Vec<PointLayer>, reduce: Reduce) -> Self {
        let (weights, biases, topology) = flattened(&points, &layers, reduce);
        Self { points, weights, biases, topology }
    }

    fn operands<B: PointMlpKernels>(&self) -> Operands<FloatTensor<B>>
    where
        DispatchTensor: DispatchKindConversion<B>,
    {
        Operands {
            points: primitive::<B, 3>(self.points.clone().without_autodiff()),
            weights: primitive::<B, 1>(self.weights.clone().without_autodiff()),
            biases: primitive::<B, 2>(self.biases.clone().without_autodiff()),
        }
    }
}

/// `[patches, 2, width]`: [`point_mlp_max`](super::point_mlp_max), and below it the point that each value came from.
pub(crate) fn max_and_winners(points: Tensor<3>, layers: Vec<PointLayer>) -> Tensor<3> {
    let call = Call::new(points, layers, Reduce::Max);
    on_backend_of!(call.points, forward(&call))
}

fn forward<B: PointMlpKernels>(call: &Call) -> Tensor<3>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let (max, Kept::Winners(winners)) = B::forward(call.operands::<B>(), &call.topology) else {
        unreachable!("a max has winners")
    };
    let both = [max, B::int_into_float(winners, FloatDType::F32)].map(Tensor::<2>::from_primitive::<B>);
    Tensor::stack(both.into(), 1)
}

/// A scalar that has the gradients of `(output * gradient).sum()`, without the forward pass. The output is that of
/// [`point_mlp`](super::point_mlp), or the max whose result from [`max_and_winners`] is given.
pub(crate) fn pull_back(
    points: Tensor<3>,
    layers: Vec<PointLayer>,
    gradient: Tensor<3>,
    max: Option<Tensor<3>>,
) -> Tensor<1> {
    let call = Call::new(points, layers, if max.is_some() { Reduce::Max } else { Reduce::None });
    let winners = max.map(|both| both.narrow(1, 1, 1).squeeze_dim(1));
    on_backend_of!(call.points, backward(call, gradient, winners))
}

fn backward<B: PointMlpKernels>(call: Call, gradient: Tensor<3>, winners: Option<Tensor<2>>) -> Tensor<1>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let kept = winners.map_or(Kept::Nothing, |winners| {
        Kept::Winners(B::float_into_int(primitive::<B, 2>(winners), IntDType::I32))
    });
    let saved = Saved::<B> { operands: call.operands::<B>(), topology: call.topology, kept };
    let found =
        <B as PointMlpKernels>::backward(saved, primitive::<B, 3>(gradient), call.points.is_tracked());
    let roots = [
        (call.points.flatten(0, 2), found.points),
        (call.weights, found.weights),
        (call.biases.flatten(0, 1), found.biases),
    ];
    let root = |(operand, gradient): (Tensor<1>, Option<_>)| {
        let gradient = Tensor::<1>::from_primitive::<B>(B::float_reshape(gradient?, operand.shape()));
        Some(with_gradient(operand, Tensor::<1>::zeros([1], &gradient.device()), move |_| gradient.clone()))
    };
    roots.into_iter().filter_map(root).reduce(Tensor::add).expect("the weights have a gradient")
}
