//! The op as one node of Burn's graph.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchKindConversion, DispatchTensor};
use burn::tensor::Tensor;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};

use super::{ConvKernels, ConvOps, Geometry, WeightCache};
use crate::ops::deferred::{Activation, Input, input_gradients};
use crate::ops::graph::{finish, register};

/// All that the op holds until its backward pass.
#[derive(Clone, Debug)]
struct Saved<B: Backend> {
    input: Input<B>,
    weight: FloatTensor<B>,
    geometry: Geometry,
}

#[derive(Debug)]
struct ConvBackward;

impl<B: ConvKernels> Backward<B, 4> for ConvBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Saved<B>;

    fn backward(self, ops: Ops<Saved<B>, 4>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (Saved { input, weight, geometry }, gradient) = (ops.state, gradients.consume::<B>(&ops.node));
        let parents = ops.parents.map(|parent| parent.map(|node| node.id));
        let [raw, coefficients, of_weight, of_bias] = parents;
        let of_weight = of_weight.map(|_| {
            let Input { raw, coefficients, activation } = input.clone();
            B::weight_gradient(gradient.clone(), raw, coefficients, activation, geometry)
        });
        let of_bias = of_bias.map(|_| B::bias_gradient(gradient.clone()));
        let [of_raw, of_coefficients] = if raw.or(coefficients).is_some() {
            let of_input = B::input_gradient(gradient, weight, geometry, WeightCache::default());
            input_gradients::<B>(input.into(), Tensor::from_primitive::<B>(of_input))
        } else {
            [None, None]
        };
        register::<B, 4>(gradients, parents, [of_raw, of_coefficients, of_weight, of_bias]);
    }
}

impl<B: ConvOps + ConvKernels, C: CheckpointStrategy> ConvOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn deferred_conv(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        has_bias: bool,
        activation: Option<Activation>,
        geometry: Geometry,
        cache: WeightCache,
    ) -> FloatTensor<Self> {
        let parents = [raw.node(), coefficients.node(), weight.node(), bias.node()];
        let [raw, coefficients, weight, bias] =
            [raw, coefficients, weight, bias].map(|tensor| tensor.into_primitive());
        let output = B::deferred_conv(
            raw.clone(),
            coefficients.clone(),
            weight.clone(),
            bias,
            has_bias,
            activation,
            geometry,
            cache,
        );
        let saved = Saved { input: Input { raw, coefficients, activation }, weight, geometry };
        finish::<B, C, _, 4>(ConvBackward, parents, saved, output)
    }
}
