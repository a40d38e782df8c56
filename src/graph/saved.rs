//! What PyTorch's autograd would save for the same graph.

use super::{GradientRule, Graph, Layer, NodeId, Op};
use crate::size::FLOAT;

/// What it saves of one op.
#[derive(Clone, Copy, Default)]
pub(crate) struct Saved {
    pub(super) inputs: bool,
    pub(super) output: bool,
    /// Of indices or a mask, for each value of the output.
    pub(super) extra_bytes: usize,
    /// Whether the output is a view there, so that saving it saves the first input.
    pub(super) is_view: bool,
}

impl Saved {
    pub(super) const NOTHING: Self = Self { inputs: false, output: false, extra_bytes: 0, is_view: false };
    pub(super) const INPUTS: Self = Self { inputs: true, ..Self::NOTHING };
    pub(super) const VIEW: Self = Self { is_view: true, ..Self::NOTHING };

    fn of(layer: &dyn Layer, inputs: usize) -> Self {
        let any = |is: fn(GradientRule) -> bool| (0..inputs).any(|input| is(layer.gradient_rule(input)));
        layer.saved_by_pytorch().unwrap_or(Self {
            inputs: any(|rule| matches!(rule, GradientRule::WithInput(_) | GradientRule::WithInputs)),
            output: any(|rule| rule == GradientRule::WithOutput),
            ..Self::NOTHING
        })
    }
}

impl Graph {
    /// For each node, the bytes that one sample adds to the saved tensors of the loss `end`. A storage counts for the
    /// first node that saves it. The names of the tensors that get gradients start with `trained`.
    pub(crate) fn saved_by_pytorch(&self, end: NodeId, arrays: &[Vec<usize>], trained: &str) -> Vec<usize> {
        let (shapes, readers, count) = (self.shapes(end, arrays), self.readers(end), self.nodes.len());
        let len = |node: NodeId| shapes[node].iter().product::<usize>();
        // For each node, the one that owns its storage. The weights, and what follows from them alone, do not count.
        let mut owners = vec![None; count];
        let (mut is_tracked, mut is_saved, mut bytes) =
            (vec![false; count], vec![false; count], vec![0; count]);
        for (id, node) in self.nodes.iter().enumerate().filter(|(id, _)| readers[*id] > 0) {
            let saved = match &node.op {
                Op::Input(_) | Op::Handover(_) => Saved::NOTHING,
                Op::Layer(layer) => Saved::of(&**layer, node.inputs.len()),
                Op::LeakyRelu(_) if !self.out_of_place.contains(&id) => {
                    Saved { output: true, ..Saved::NOTHING }
                }
                Op::LeakyRelu(_) | Op::Norm(_) => Saved::INPUTS,
                Op::Loss(_) => Saved { inputs: node.inputs.len() > 1, ..Saved::NOTHING },
            };
            let has_samples =
                matches!(node.op, Op::Input(_)) || node.inputs.iter().any(|&input| owners[input].is_some());
            owners[id] = if saved.is_view { owners[node.inputs[0]] } else { has_samples.then_some(id) };
            let trains = |&tensor: &usize| {
                self.tensors[tensor].is_trained() && self.tensors[tensor].name.starts_with(trained)
            };
            is_tracked[id] = self.is_tracked_input(id, end)
                || node.tensors.iter().any(trains)
                || node.inputs.iter().any(|&input| is_tracked[input]);
            if is_tracked[id] {
                let values =
                    node.inputs.iter().copied().filter(|_| saved.inputs).chain(saved.output.then_some(id));
                for owner in values.filter_map(|value| owners[value]) {
                    bytes[id] +=
                        if std::mem::replace(&mut is_saved[owner], true) { 0 } else { len(owner) * FLOAT };
                }
                bytes[id] += saved.extra_bytes * len(id);
            }
        }
        bytes
    }
}
