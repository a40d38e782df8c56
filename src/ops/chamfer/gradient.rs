//! The op as one node of Burn's graph.

use burn::backend::Backend;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops};

use super::{ChamferKernels, ChamferOps};
use crate::ops::graph::{finish, register};

/// All that the op holds until its backward pass.
#[derive(Clone, Debug)]
pub(super) struct Saved<B: Backend> {
    pub(super) sets: [FloatTensor<B>; 2],
    pub(super) nearest: IntTensor<B>,
}

#[derive(Debug)]
struct ChamferBackward;

impl<B: ChamferKernels> Backward<B, 2> for ChamferBackward {
    type State = Saved<B>;

    fn backward(self, ops: Ops<Saved<B>, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let found = <B as ChamferKernels>::backward(ops.state, gradients.consume::<B>(&ops.node));
        register::<B, 2>(gradients, ops.parents.map(|parent| parent.map(|node| node.id)), found.map(Some));
    }
}

impl<B: ChamferKernels, C: CheckpointStrategy> ChamferOps for Autodiff<B, C> {
    fn chamfer(a: FloatTensor<Self>, b: FloatTensor<Self>) -> FloatTensor<Self> {
        let parents = [a.node(), b.node()];
        let sets = [a.into_primitive(), b.into_primitive()];
        let (distances, nearest) = B::forward(sets.clone());
        finish::<B, C, _, 2>(ChamferBackward, parents, Saved { sets, nearest }, distances)
    }
}
