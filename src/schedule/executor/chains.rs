//! The executor's part in running a point chain.

use burn::tensor::Tensor;

use super::{Carried, Executor};
use crate::graph::{ChainTensors, NodeId, Op, Upstream};
use crate::ops::point_mlp::Reduce;
use crate::schedule::program::ChainPass;
use crate::schedule::window::Window;

impl Executor<'_> {
    /// The `operands` are the chain's inputs, then any gradient of its output, then any max with its winners. Only in
    /// its first stage does a pass have `sums` to add to.
    pub(super) fn run_chain(
        &self,
        index: usize,
        pass: ChainPass,
        mut operands: Vec<Tensor<5>>,
        sums: Option<(&mut Carried, &Window)>,
    ) -> Option<Tensor<5>> {
        let (chain, tracked) = (&self.program.chains[index], &self.program.tracked[index]);
        let tensors = ChainTensors::new(chain, &self.program.graph, &self.state.tensors, |norm| {
            self.coefficients(norm)
        });
        match pass {
            ChainPass::Output => Some(chain.forward(tensors, &operands)),
            ChainPass::Moments => {
                let count = operands[0].dims()[..4].iter().product();
                sums?.0.add_moments(count, chain.moments(tensors, &operands), self.split);
                None
            }
            ChainPass::Backward => {
                let mut rest = operands.split_off(tracked.len());
                let upstream = match chain.reduce {
                    Reduce::Moments => Upstream::Statistics(
                        self.coefficients(chain.end).into(),
                        self.corrections[&chain.end].clone(),
                    ),
                    Reduce::None | Reduce::Max => Upstream::Output(rest.remove(0), rest.pop().map(Box::new)),
                };
                let (of_tensors, of_inputs) = chain.backward(tensors, (operands, tracked), upstream);
                sums.into_iter().for_each(|(carried, window)| carried.add(0, of_tensors.clone(), window));
                Some(of_inputs)
            }
        }
    }

    fn coefficients(&self, norm: NodeId) -> [Tensor<1>; 3] {
        let (graph, statistics) = (
            &self.program.graph,
            self.program.uses_batch(norm).then(|| &self.state.shared.statistics[&norm]),
        );
        graph.norm_at(norm).coefficients(&graph.nodes[norm].own(&self.state.tensors), statistics)
    }

    /// Hands out this rank's `total` of a backward pass.
    pub(super) fn finish_chain(&mut self, index: usize, total: Tensor<1>) {
        let (graph, chain, mut first) = (&self.program.graph, &self.program.chains[index], 0);
        for (node, lens) in chain.gradient_layout(graph) {
            for (place, len) in lens.into_iter().enumerate() {
                let part = total.clone().narrow(0, first, len);
                first += len;
                if let Op::Norm(_) = graph.nodes[node].op {
                    let earlier = self.chain_sums.remove(&node).unwrap_or_else(|| part.zeros_like());
                    self.chain_sums.insert(node, earlier + part);
                } else {
                    let of_weight = chain.levels.iter().find(|level| level.linear == node && place == 0);
                    let gradient =
                        of_weight.into_iter().fold(part, |parts, level| level.joined_weight(parts));
                    self.add_gradient(graph.nodes[node].tensors[place], gradient);
                }
            }
        }
    }
}
