//! The activation as a node of Burn's graph.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, DispatchKindConversion, DispatchTensor};
use burn::tensor::Tensor;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, OpsKind};

use super::{Activation, Deferred, DeferredOps, NormAct, rows};
use crate::ops::graph::{primitive, register};

/// A [`Deferred`] on a backend: all that an op holds of it until the backward pass.
#[derive(Clone, Debug)]
pub(in crate::ops) struct Input<B: Backend> {
    pub(in crate::ops) raw: FloatTensor<B>,
    pub(in crate::ops) coefficients: FloatTensor<B>,
    pub(in crate::ops) activation: Option<Activation>,
}

impl<B: Backend> From<Input<B>> for Deferred
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn from(Input { raw, coefficients, activation }: Input<B>) -> Self {
        let norm_act = activation.map(|activation| NormAct {
            coefficients: Tensor::from_primitive::<B>(coefficients),
            activation,
        });
        Self { raw: Tensor::from_primitive::<B>(raw), norm_act }
    }
}

/// The gradients of the raw values and of the coefficients, from that of the activation's output.
pub(in crate::ops) fn input_gradients<B: Backend>(
    input: Deferred,
    gradient: Tensor<5>,
) -> [Option<FloatTensor<B>>; 2]
where
    DispatchTensor: DispatchKindConversion<B>,
{
    let Some(norm_act) = &input.norm_act else { return [Some(primitive::<B, 5>(gradient)), None] };
    let ([_, scale, _], sums) =
        (rows(norm_act.coefficients.clone()), input.clone().gradient_sums(gradient.clone()));
    let (of_raw, [of_shift, of_scale]) = (input.raw_gradient(gradient, sums.zeros_like()), rows(sums));
    let of_coefficients = Tensor::stack(vec![-of_shift.clone() * scale, of_scale, of_shift], 0);
    [Some(primitive::<B, 5>(of_raw)), Some(primitive::<B, 2>(of_coefficients))]
}

#[derive(Debug)]
struct ActivateBackward;

impl<B: Backend> Backward<B, 2> for ActivateBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Input<B>;

    fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let gradient = Tensor::from_primitive::<B>(gradients.consume::<B>(&ops.node));
        let found = input_gradients::<B>(ops.state.into(), gradient);
        register::<B, 2>(gradients, ops.parents.map(|parent| parent.map(|node| node.id)), found);
    }
}

impl<B: DeferredOps, C: CheckpointStrategy> DeferredOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn activate(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        activation: Option<Activation>,
    ) -> FloatTensor<Self> {
        let parents = [raw.node(), coefficients.node()];
        let (raw, coefficients) = (raw.into_primitive(), coefficients.into_primitive());
        match Backward::<B, 2>::prepare::<C>(ActivateBackward, parents).compute_bound().stateful() {
            OpsKind::Tracked(step) => {
                let output = B::activate(raw.clone(), coefficients.clone(), activation);
                step.finish(Input { raw, coefficients, activation }, output)
            }
            OpsKind::UnTracked(step) => step.finish(B::activate(raw, coefficients, activation)),
        }
    }
}
