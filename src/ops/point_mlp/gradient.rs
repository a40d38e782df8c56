//! The op as one node of Burn's graph.

use burn::backend::Backend;
use burn::backend::tensor::FloatTensor;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};

use super::{Kept, Operands, PointMlpKernels, PointMlpOps, Topology};
use crate::ops::graph::{finish, register};

/// All that the op holds until its backward pass.
#[derive(Clone, Debug)]
pub(super) struct Saved<B: Backend> {
    pub(super) operands: Operands<FloatTensor<B>>,
    pub(super) topology: Topology,
    pub(super) kept: Kept<B>,
}

#[derive(Debug)]
struct PointMlpBackward;

impl<B: PointMlpKernels> Backward<B, 3> for PointMlpBackward {
    type State = Saved<B>;

    fn backward(self, ops: Ops<Saved<B>, 3>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let with_points = ops.parents[0].is_some();
        let found =
            <B as PointMlpKernels>::backward(ops.state, gradients.consume::<B>(&ops.node), with_points);
        let parents = ops.parents.map(|parent| parent.map(|node| node.id));
        register::<B, 3>(gradients, parents, [found.points, found.weights, found.biases]);
    }
}

impl<B: PointMlpKernels, C: CheckpointStrategy> PointMlpOps for Autodiff<B, C> {
    fn point_mlp(
        points: FloatTensor<Self>,
        weights: FloatTensor<Self>,
        biases: FloatTensor<Self>,
        topology: Topology,
    ) -> FloatTensor<Self> {
        let parents = [points.node(), weights.node(), biases.node()];
        let operands = Operands {
            points: points.into_primitive(),
            weights: weights.into_primitive(),
            biases: biases.into_primitive(),
        };
        let (output, kept) = B::forward(operands.clone(), &topology);
        finish::<B, C, _, 3>(PointMlpBackward, parents, Saved { operands, topology, kept }, output)
    }
}
