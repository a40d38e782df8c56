//! A graph in eval mode, to an output or to a loss.
//!
//! Whole samples go through it in one stage. A slab would need the whole network's reach as its halo, so with slabs
//! the smallest boundaries are kept. Unless a norm ties the samples together, one sample at a time goes through the stages.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::executor::{Executor, Load, Paused, Shared, StepState};
use super::placement::Hold;
use super::plan::Storage;
use super::program::{Program, StepId};
use super::scheduler::draft;
use super::{Schedule, Setting};
use crate::chunk::Split;
use crate::error::Result;
use crate::graph::{Graph, NodeId, Op};
use crate::memory::ledger::{Block, Kind, Ledger};

/// Of the limits on a kept boundary's size that are tried, each is at least so many times the last.
const LIMIT_RATIO: usize = 2;

pub(crate) struct Evaluation {
    schedule: Schedule,
    /// Of the samples that go through the stages together.
    group: Split,
    /// Of those in a batch.
    groups: usize,
}

/// What a batch's earlier chunks have left for the next.
#[derive(Default)]
pub(crate) struct Progress {
    /// With the statistics of the norms that have no running ones.
    shared: Shared,
    paused: Option<Paused>,
}

impl Evaluation {
    /// It keeps nothing yet.
    pub(super) fn new(graph: &Arc<Graph>, end: NodeId, setting: Setting) -> Self {
        let (split, ties_samples) =
            (setting.split, |op: &Op| matches!(op, Op::Norm(norm) if norm.uses_batch(false)));
        let is_by_sample = split.has_slabs()
            && split.share.is_alone()
            && !graph.nodes.iter().any(|node| ties_samples(&node.op));
        let group = if is_by_sample { Split { samples: 1, ..split } } else { split };
        let program = Program::new(graph.clone(), end, None, Setting { split: group, ..setting });
        Self {
            schedule: Schedule::new(program.into(), &[], group),
            group,
            groups: split.samples / group.samples,
        }
    }

    pub(super) fn holding(self, holds: &[Hold]) -> Self {
        Self { schedule: Schedule::new(self.schedule.program, holds, self.group), ..self }
    }

    /// What to keep for the lowest peak: nothing, or all boundaries up to some size.
    pub(super) fn leanest_holds(&self) -> Vec<Hold> {
        let (program, is_cut) = (&self.schedule.program, self.schedule.program.cuts());
        let size = |value: StepId| {
            (is_cut[value] && !program.is_data(value)).then(|| program.unit_bytes(value, program.depth))
        };
        let mut limits: Vec<_> = (0..program.steps.len()).filter_map(size).chain([0]).collect();
        limits.sort_unstable_by(|a, b| b.cmp(a));
        limits.dedup_by(|smaller, larger| *smaller * LIMIT_RATIO > *larger);
        let (mut draft, mut leanest) = (draft(program, self.group, None), (usize::MAX, Vec::new()));
        for limit in limits {
            for value in 0..program.steps.len() {
                draft.allow(value, 0..draft.stages, size(value).is_some_and(|bytes| bytes <= limit));
            }
            draft.settle();
            let holds = draft.placement().holds;
            let peak = Schedule::new(program.clone(), &holds, self.group)
                .fit(self.group, Storage::REPLAY)
                .peak_bytes;
            if peak < leanest.0 {
                leanest = (peak, holds);
            }
        }
        leanest.1
    }

    /// The loss of the batch, and the sum of the weights that it is the mean over.
    pub(crate) fn loss(&self, tensors: &[Tensor<1>], load: Load) -> Result<(f64, f64)> {
        let (mut sum, mut weights) = (0.0, 0.0);
        for group in 0..self.groups {
            let (state, load) = (&mut StepState::new(tensors.into()), &mut self.loader(group, load));
            let (loss, weight) = Executor::new(&self.schedule, state, self.group, load, None).loss()?;
            if self.groups == 1 {
                return Ok((loss, weight));
            }
            (sum, weights) = (sum + loss * weight, weights + weight);
        }
        Ok((if weights == 0.0 { 0.0 } else { sum / weights }, weights))
    }

    /// The output's slices that the chunk of these `units` owns, if it owns any. Chunks must come in order.
    pub(crate) fn output(
        &self,
        tensors: &[Tensor<1>],
        progress: &mut Progress,
        units: Range<usize>,
        load: Load,
    ) -> Result<Option<Tensor<5>>> {
        let group_units = self.group.samples * self.group.slices;
        let (group, first) = (units.start / group_units, units.start % group_units);
        if first == self.group.own().start {
            *progress = Progress::default();
        }
        let shared = std::mem::take(&mut progress.shared);
        let (mut state, load) =
            (StepState { shared, ..StepState::new(tensors.into()) }, &mut self.loader(group, load));
        let executor = Executor::new(&self.schedule, &mut state, self.group, load, None);
        let output = executor.output(first..first + units.len(), &mut progress.paused);
        progress.shared = state.shared;
        output
    }

    /// Counts samples from the start of a `group`.
    fn loader(
        &self,
        group: usize,
        load: Load,
    ) -> impl FnMut(usize, Range<usize>, Range<usize>) -> Result<Tensor<1>> {
        let first = group * self.group.samples;
        move |array, samples, slices| load(array, first + samples.start..first + samples.end, slices)
    }

    /// Of the whole batch, as in [`Cost`](crate::graph::Cost).
    pub(crate) fn arithmetic(&self) -> f64 {
        self.schedule.clone().fit(self.group, Storage::REPLAY).arithmetic * self.groups as f64
    }

    /// Enters its stages. Returns a chunk's output of so many bytes, with what stays from one chunk to the next.
    pub(crate) fn forecast(&self, ledger: &Ledger, filling: usize, output_bytes: usize) -> Block {
        let [lingering, lasting] = self.schedule.bytes_between_chunks(self.group);
        let small_blocks = ledger.hold_many(Kind::Activations, lingering);
        self.schedule.forecast(ledger, self.group, filling, str::to_owned);
        drop(small_blocks);
        ledger.buffer(output_bytes);
        ledger.hold_many(Kind::Activations, output_bytes + lingering + lasting)
    }
}
