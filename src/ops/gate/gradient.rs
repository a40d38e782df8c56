//! The ops as nodes of Burn's graph. Each node's `State` is all that it holds until its backward pass.

use std::ops::Range;

use burn::backend::Backend;
use burn::backend::tensor::FloatTensor;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, OpsKind, unary};

use super::{GateKernels, GateOps};
use crate::ops::graph::{finish, register};

/// A [`Gated`](super::Gated) on a backend. Without a slope there is no gate.
#[derive(Clone, Debug)]
pub(in crate::ops) struct Input<B: Backend> {
    pub(in crate::ops) raw: FloatTensor<B>,
    pub(in crate::ops) coefficients: FloatTensor<B>,
    pub(in crate::ops) slope: Option<f32>,
}

#[derive(Clone, Debug)]
pub(in crate::ops) struct Measured<B: Backend> {
    pub(super) raw: FloatTensor<B>,
    pub(super) rows: Range<usize>,
    pub(super) moments: FloatTensor<B>,
}

#[derive(Debug)]
struct ActivateBackward;

impl<B: GateKernels> Backward<B, 2> for ActivateBackward {
    type State = Input<B>;

    fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let found = B::gate_backward(ops.state, gradients.consume::<B>(&ops.node), None);
        register::<B, 2>(gradients, ops.parents.map(|parent| parent.map(|node| node.id)), found.map(Some));
    }
}

#[derive(Debug)]
struct SquaredErrorBackward;

impl<B: GateKernels> Backward<B, 2> for SquaredErrorBackward {
    /// With the differences.
    type State = (Input<B>, FloatTensor<B>);

    fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let ((input, differences), of_sum) = (ops.state, gradients.consume::<B>(&ops.node));
        let found = B::gate_backward(input, differences, Some(B::float_mul_scalar(of_sum, 2.0.into())));
        register::<B, 2>(gradients, ops.parents.map(|parent| parent.map(|node| node.id)), found.map(Some));
    }
}

#[derive(Debug)]
struct MomentsBackward;

impl<B: GateKernels> Backward<B, 1> for MomentsBackward {
    type State = Measured<B>;

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| B::moments_backward(ops.state, gradient));
    }
}

impl<B: GateKernels + GateOps, C: CheckpointStrategy> GateOps for Autodiff<B, C> {
    fn activate(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        slope: Option<f32>,
    ) -> FloatTensor<Self> {
        let parents = [raw.node(), coefficients.node()];
        let (raw, coefficients) = (raw.into_primitive(), coefficients.into_primitive());
        match Backward::<B, 2>::prepare::<C>(ActivateBackward, parents).compute_bound().stateful() {
            OpsKind::Tracked(step) => {
                let output = B::activate(raw.clone(), coefficients.clone(), slope);
                step.finish(Input { raw, coefficients, slope }, output)
            }
            OpsKind::UnTracked(step) => step.finish(B::activate(raw, coefficients, slope)),
        }
    }

    fn squared_error(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        target: FloatTensor<Self>,
        slope: Option<f32>,
    ) -> FloatTensor<Self> {
        let parents = [raw.node(), coefficients.node()];
        let input = Input { raw: raw.into_primitive(), coefficients: coefficients.into_primitive(), slope };
        let [sum, differences] = B::differences(input.clone(), target.into_primitive());
        finish::<B, C, _, 2>(SquaredErrorBackward, parents, (input, differences), sum)
    }

    fn moments(raw: FloatTensor<Self>, rows: Range<usize>) -> FloatTensor<Self> {
        let (parents, raw) = ([raw.node()], raw.into_primitive());
        let moments = B::moments(raw.clone(), rows.clone());
        finish::<B, C, _, 1>(
            MomentsBackward,
            parents,
            Measured { raw, rows, moments: moments.clone() },
            moments,
        )
    }
}
