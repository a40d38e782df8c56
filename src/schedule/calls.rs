//! One step on some slices: which slices it reads, the call that its layer gets, and what that costs.

use std::ops::Range;

use super::program::{ChainPass, Program, Sharing, Step, StepId, Task};
use crate::chunk::Split;
use crate::graph::{Add, Call, Cost, Direction, Extent, NodeId, Reach};
use crate::size::{FLOAT, resident};

impl Program {
    /// The slices of its layer's inputs, and those of the output, that a step handles to make these `slices`.
    fn spans(&self, step: &Step, slices: &Range<usize>) -> [Range<usize>; 2] {
        let reach = step.reach;
        if reach == Reach::Whole || !self.has_slabs {
            return [0..usize::MAX, 0..usize::MAX];
        }
        if matches!(reach, Reach::Same | Reach::Total) {
            return [slices.clone(), slices.clone()];
        }
        let [inputs, outputs] =
            [self.graph.nodes[step.node].inputs[0], step.node].map(|node| self.node_slices(node));
        if !matches!(step.task, Task::Layer(Direction::InputGradient(_))) {
            return [reach.inputs(slices, inputs), slices.clone()];
        }
        let readers = reach.readers(slices, outputs);
        if step.operands.iter().all(|operand| operand.is_of_output) {
            return [slices.clone(), readers];
        }
        // A max must see the whole of each window to find its winner.
        let windows = reach.inputs(&readers, inputs);
        [windows.start.min(slices.start)..windows.end.max(slices.end), readers]
    }

    /// The slices of each operand that a step reads to make these.
    pub(super) fn reads(&self, id: StepId, slices: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let (step, spans) = (&self.steps[id], self.spans(&self.steps[id], slices));
        step.operands
            .iter()
            .map(move |read| within(&spans[usize::from(read.is_of_output)], self.slices(read.value)))
    }

    /// The slices that a step computes to make these. Any others are dropped again.
    pub(super) fn computes(&self, id: StepId, slices: &Range<usize>) -> Range<usize> {
        let step = &self.steps[id];
        let is_output = !matches!(step.task, Task::Layer(Direction::InputGradient(_)));
        within(&self.spans(step, slices)[usize::from(is_output)], self.slices(id))
    }

    fn node_extent(&self, node: NodeId, slices: &Range<usize>) -> Extent<'_> {
        let (whole, count) = (&self.shapes[node], self.node_slices(node));
        let slices = within(slices, count);
        if count > 1 { Extent { whole, start: slices.start, len: slices.len() } } else { Extent::all(whole) }
    }

    /// Of these `slices` of a step's result.
    pub(super) fn extent(&self, step: StepId, slices: &Range<usize>) -> Extent<'_> {
        self.node_extent(self.steps[step].result_of, slices)
    }

    /// The axis of a step's tensor that its slices lie along.
    pub(super) fn axis(&self, step: StepId) -> usize {
        Extent::all(&self.shapes[self.steps[step].result_of]).axis()
    }

    /// A layer's or the loss's, for a step that makes these `slices` of the first so many `samples`.
    pub(super) fn call(&self, id: StepId, samples: usize, slices: &Range<usize>) -> Call<'_> {
        let [of_inputs, of_output] = self.spans(&self.steps[id], slices);
        Call {
            first_sample: 0,
            samples,
            inputs: self.node(id).inputs.iter().map(|&input| self.node_extent(input, &of_inputs)).collect(),
            output: self.node_extent(self.steps[id].node, &of_output),
            has_slabs: self.has_slabs,
            is_last: true,
            dropout: None,
            kernels: self.kernels,
        }
    }

    pub(super) fn cost(&self, id: StepId, samples: usize, slices: &Range<usize>) -> Cost {
        let (shape, kernels) = (self.extent(id, slices).dims(samples), self.kernels);
        let len = shape.iter().product::<usize>();
        let of_layer = |direction| self.layer(id).cost(direction, &self.call(id, samples, slices));
        // With a result that is copied, and so does not last.
        let copied = |cost: Cost, bytes: usize| Cost {
            time: cost.time + kernels.sweep_time(3 * bytes / FLOAT),
            scratch_bytes: cost.scratch_bytes + resident(bytes),
            overwrites: None,
            ..cost
        };
        match self.steps[id].task {
            Task::Load(_) if self.hands_over() && !kernels.is_on_gpu => {
                Cost { time: kernels.sweep_time(4 * len), ..Cost::default() }
            }
            // A source reads, converts or cuts its samples on the host, which is slow beside a GPU.
            Task::Load(_) => Cost {
                time: kernels.serial_sweep_time(len * if kernels.is_on_gpu { 300 } else { 8 }),
                ..Cost::default()
            },
            // It is counted all the same, so that a step's arithmetic shows only what its placement repeats.
            Task::Layer(direction) if self.steps[id].sharing == Some(Sharing::Takes) => {
                Cost { arithmetic: of_layer(direction).arithmetic, ..Cost::default() }
            }
            Task::Layer(direction) => match self.computes(id, slices).len() {
                computed if computed == slices.len() => of_layer(direction),
                computed => copied(of_layer(direction), samples * computed * self.slice_bytes(id)),
            },
            Task::AddToTotal(direction) => {
                copied(of_layer(direction), samples * self.total_len(id).unwrap_or(0) * FLOAT)
            }
            Task::ReadTotal(_) => Cost { time: kernels.sweep_time(3 * len), ..Cost::default() },
            Task::Norm(work) => work.cost(shape, kernels),
            Task::Loss => self.loss().cost(&self.call(id, samples, slices)),
            Task::GatherForLoss => {
                let (whole, share) = (
                    self.loss().cost(&self.call(id, self.samples, slices)),
                    samples as f64 / self.samples as f64,
                );
                // The total is freed while the loss is taken.
                let scratch_bytes =
                    whole.scratch_bytes.saturating_sub(self.samples * len / samples * size_of::<f64>());
                Cost {
                    arithmetic: whole.arithmetic * share,
                    time: whole.time * share,
                    scratch_bytes,
                    ..whole
                }
            }
            Task::AddGradients => Add::cost_of(len, kernels),
            Task::Chain(chain, pass) => self.chains[chain].cost(
                (pass == ChainPass::Backward).then_some(&self.tracked[chain]),
                samples,
                kernels,
            ),
            Task::Unpack(_) => Cost { time: kernels.sweep_time(2 * len), ..Cost::default() },
            Task::FinishSums | Task::Output(_) => Cost::default(),
        }
    }

    /// Of each step on this rank's share, if each slice were computed once and each weight packed once. A slab is
    /// taken where it is cheapest: at either end of a sample, or in its middle.
    pub(super) fn times(&self, split: Split) -> Vec<f64> {
        let (samples, units) =
            ((split.chunk / self.depth).clamp(1, split.samples), split.chunk.min(self.depth));
        let mut times = vec![f64::INFINITY; self.steps.len()];
        for (id, time) in times.iter_mut().enumerate() {
            let (count, len) = (self.slices(id), self.rows(id, units));
            let calls = (split.samples * count) as f64 / (samples * len * split.share.ranks) as f64;
            let starts = [0, (count - len) / 2, count - len];
            for &start in &starts[..if len < count { 3 } else { 1 }] {
                let cost = self.cost(id, samples, &(start..start + len));
                *time = time.min(cost.setup_time + cost.time * calls);
            }
        }
        times
    }

    /// The most that any one step reads and makes of so many whole `samples`. No schedule of such chunks takes less.
    pub(super) fn least_peak(&self, samples: usize) -> usize {
        let (bytes, mut most) = (|value: StepId| self.unit_bytes(value, samples * self.depth), 0);
        for (id, step) in self.steps.iter().enumerate() {
            let mut values: Vec<_> = step.operands.iter().map(|operand| operand.value).collect();
            if step.has_result() && self.cost(id, samples, &(0..self.slices(id))).overwrites.is_none() {
                values.push(id);
            }
            values.sort_unstable();
            values.dedup();
            most = most.max(values.into_iter().map(bytes).sum());
        }
        most
    }

    /// For each step, about the least share of its slices that a stage needs. A crop or a stride can leave some unread.
    pub(super) fn least_shares(&self) -> Vec<f64> {
        let mut shares = vec![1.0f64; self.steps.len()];
        for (id, step) in self.steps.iter().enumerate().rev().filter(|_| self.has_slabs) {
            let count = self.slices(id);
            let (all, one) = (0..count, count / 2..count / 2 + 1);
            for (operand, (of_all, of_one)) in
                step.operands.iter().zip(self.reads(id, &all).zip(self.reads(id, &one)))
            {
                let read = of_all.len().min(count * of_one.len()) as f64 / self.slices(operand.value) as f64;
                shares[operand.value] = shares[operand.value].min(shares[id] * read);
            }
        }
        shares
    }

    /// Whether what a step reads moves along with what a slab owns of it, at the same pace.
    pub(super) fn keeps_pace(&self, id: StepId) -> bool {
        let slices = || [self.node(id).inputs[0], self.steps[id].node].map(|node| self.node_slices(node));
        match self.steps[id].reach {
            Reach::Coarser { stride, .. } => slices()[0] == stride * slices()[1],
            Reach::Finer { stride, .. } => slices()[1] == stride * slices()[0],
            Reach::Same | Reach::Total | Reach::Whole => true,
        }
    }
}

/// Those of a `span` that a value with `count` slices has. A lone slice is broadcast.
fn within(span: &Range<usize>, count: usize) -> Range<usize> {
    if count == 1 { 0..1 } else { span.start..span.end.min(count) }
}
