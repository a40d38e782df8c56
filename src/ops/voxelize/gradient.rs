//! The op as one node of Burn's graph.

use burn::backend::tensor::FloatTensor;
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, unary};

use super::{Link, TransferOps};
use crate::ops::graph::finish;

#[derive(Debug)]
struct TransferBackward;

impl<B: TransferOps> Backward<B, 1> for TransferBackward {
    /// With the positions.
    type State = (Link, FloatTensor<B>);

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (link, positions) = ops.state;
        let back = Link { to_grid: !link.to_grid, ..link };
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| B::transfer(gradient, positions, back));
    }
}

impl<B: TransferOps, C: CheckpointStrategy> TransferOps for Autodiff<B, C> {
    fn transfer(values: FloatTensor<Self>, positions: FloatTensor<Self>, link: Link) -> FloatTensor<Self> {
        let (parents, positions) = ([values.node()], positions.into_primitive());
        let output = B::transfer(values.into_primitive(), positions.clone(), link);
        finish::<B, C, _, 1>(TransferBackward, parents, (link, positions), output)
    }
}
