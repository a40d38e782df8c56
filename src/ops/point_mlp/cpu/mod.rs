//! The point MLP on Flex. Threads take whole patches, and sums over patches are merged in order.

mod backward;
mod forward;
mod moments;
mod tile;

pub(crate) use backward::scratch_bytes as backward_scratch_bytes;
use burn_flex::{Flex, FlexTensor};
pub(crate) use forward::scratch_bytes as forward_scratch_bytes;

use super::gradient::Saved;
use super::{Kept, Operands, PointMlpKernels, PointMlpOps, Reduce, Topology};
use crate::ops::kernel::{Dense, to_flex};
use backward::Upstream;
use tile::Network;

impl PointMlpOps for Flex {
    fn point_mlp(
        points: FlexTensor,
        weights: FlexTensor,
        biases: FlexTensor,
        topology: Topology,
    ) -> FlexTensor {
        Self::forward(Operands { points, weights, biases }, &topology).0
    }
}

impl PointMlpKernels for Flex {
    fn forward(operands: Operands<FlexTensor>, topology: &Topology) -> (FlexTensor, Kept<Self>) {
        let network = Network::new(operands, topology, topology.layers.len());
        let shape = topology.output_shape(network.patches, network.points_each);
        match topology.reduce {
            Reduce::None => (to_flex(forward::every_point(&network), shape), Kept::Nothing),
            Reduce::Max => {
                let (max, winners) = forward::max(&network);
                (to_flex(max, shape.clone()), Kept::Winners(to_flex(winners, shape)))
            }
            Reduce::Moments => {
                let moments = to_flex(moments::forward(&network), shape);
                (moments.clone(), Kept::Moments(moments))
            }
        }
    }

    fn backward(saved: Saved<Self>, gradient: FlexTensor, with_points: bool) -> Operands<Option<FlexTensor>> {
        let Saved { operands, topology, kept } = saved;
        let network = Network::new(operands, &topology, topology.recomputed_layers());
        let gradient = Dense::new(gradient);
        let upstream = match kept {
            Kept::Nothing => Upstream::EveryPoint(gradient),
            Kept::Winners(winners) => Upstream::Max { gradient, winners: Dense::new(winners) },
            Kept::Moments(output) => {
                Upstream::Moments(moments::Adjoint::new(&network, &Dense::new(output), &gradient))
            }
        };
        let found = backward::run(&network, &upstream, with_points);
        Operands {
            points: with_points.then(|| to_flex(found.points, network.points.shape().clone())),
            weights: Some(to_flex(found.weights, network.weights.shape().clone())),
            biases: Some(to_flex(found.biases, network.biases.shape().clone())),
        }
    }
}
