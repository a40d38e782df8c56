//! The steps of a point chain.
//!
//! Going back, a chain's output passes its gradient on with all statistics held constant. Once every pass that applies
//! a norm has added to that norm's sums, one more stage corrects for its statistics, through the layers before it alone.

use super::{Lowered, Lowering};
use crate::graph::NodeId;
use crate::ops::point_mlp::Reduce;
use crate::schedule::program::{ChainPass, Operand, StepId, Task};

#[derive(Clone, Default)]
pub(super) struct ChainSteps {
    /// Which of its inputs get a gradient.
    pub(super) tracked: Vec<bool>,
    /// Whether any of those does, or any of its tensors.
    needs_gradient: bool,
    /// The step that has a max with its winners.
    winners: Option<StepId>,
    /// For a chain that measures a norm: the last stage in which another chain adds to that norm's sums.
    summed_in: Option<usize>,
}

impl Lowering<'_> {
    /// The operands are the chain's inputs, and then the `others`. A result that is no node's has a `packed` shape.
    fn push_chain(
        &mut self,
        index: usize,
        pass: ChainPass,
        others: &[StepId],
        packed: Option<Vec<usize>>,
    ) -> StepId {
        let chain = &self.program.chains[index];
        let inputs = chain.inputs().into_iter().map(|input| self.lowered(input).output);
        let operands = inputs.chain(others.iter().map(|&other| Operand::from(other))).collect();
        let place = self.program.shapes.len() + self.packed_shapes.len();
        let step = self.push(
            Task::Chain(index, pass),
            chain.end,
            operands,
            if packed.is_some() { place } else { chain.end },
        );
        self.packed_shapes.extend(packed);
        let own = &mut self.steps[step].stage;
        *own = chain.norms().map(|norm| self.known_from[norm]).fold(*own, usize::max);
        step
    }

    /// For any node in a chain. A norm `is_measured` if this program finds its statistics.
    pub(super) fn add_chain_forward(&mut self, id: NodeId, is_measured: bool) {
        let (program, Some(&index)) = (self.program, self.chain_ending.get(&id)) else { return };
        let chain = &program.chains[index];
        let tracked: Vec<_> =
            chain.inputs().into_iter().map(|input| self.lowered(input).needs_gradient).collect();
        let mut own = chain.levels.iter().map(|level| level.linear).chain(chain.norms());
        let needs_gradient =
            tracked.contains(&true) || own.any(|node| program.trains(&program.graph.nodes[node]));
        self.chain_steps[index] = ChainSteps { tracked, needs_gradient, ..ChainSteps::default() };
        let output = match chain.reduce {
            Reduce::Moments if is_measured => {
                let moments = self.push_chain(index, ChainPass::Moments, &[], None);
                return self.known_from[id] = self.steps[moments].stage + 1;
            }
            Reduce::Moments => return,
            Reduce::None => self.push_chain(index, ChainPass::Output, &[], None),
            Reduce::Max => {
                let both = self.push_chain(index, ChainPass::Output, &[], Some(chain.output_shape()));
                self.chain_steps[index].winners = Some(both);
                self.push(Task::Unpack(0), id, vec![both.into()], id)
            }
        };
        self.nodes[id] = Some(Lowered { output: output.into(), raw: None, needs_gradient });
    }

    /// For any node in a chain, with the `gradient` that its output has. Returns each input that gets a gradient, with
    /// that gradient.
    pub(super) fn add_chain_backward(
        &mut self,
        id: NodeId,
        gradient: Option<StepId>,
    ) -> Vec<(NodeId, StepId)> {
        let (program, Some(&index)) = (self.program, self.chain_ending.get(&id)) else { return Vec::new() };
        let (chain, steps) = (&program.chains[index], self.chain_steps[index].clone());
        let sums = steps.summed_in.map(|stage| {
            let sums = self.push(Task::FinishSums, id, Vec::new(), id);
            self.steps[sums].stage = stage;
            sums
        });
        if !steps.needs_gradient || gradient.or(sums.filter(|_| program.uses_batch(id))).is_none() {
            return Vec::new();
        }
        let tracked: Vec<_> =
            chain.inputs().into_iter().zip(steps.tracked).filter(|(_, is_tracked)| *is_tracked).collect();
        let len = |input: NodeId| program.shapes[input].iter().product::<usize>();
        let packed = tracked.iter().map(|&(input, _)| len(input)).sum::<usize>() + 1;
        let others: Vec<_> = gradient.into_iter().chain(steps.winners).collect();
        let backward = self.push_chain(index, ChainPass::Backward, &others, Some(vec![packed]));
        sums.into_iter().for_each(|sums| self.delay(backward, sums));
        for norm in chain.norms() {
            let summed_in = &mut self.chain_steps[self.chain_ending[&norm]].summed_in;
            *summed_in = Some(self.steps[backward].stage).max(*summed_in);
        }
        let (mut found, mut first) = (Vec::new(), 0);
        for (input, _) in tracked {
            found.push((input, self.push(Task::Unpack(first), id, vec![backward.into()], input)));
            first += len(input);
        }
        found
    }
}
