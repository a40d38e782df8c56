//! The memory, time and arithmetic of a schedule, added up over its stages and chunks.

use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::dry_run::{Costs, DryRun};
use super::instructions::{Action, Schedule};
use super::plan::Storage;
use super::program::{Sharing, in_chains};
use super::trace::Trace;
use crate::chunk::Split;
use crate::memory::ledger::{Kind, LayerUse, Ledger};

/// A stage with more instructions enters only its highest in a ledger.
const LONGEST_ENTERED: usize = 64;

/// Of one loss on this rank's share of a full batch.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Estimate {
    /// Of all that the schedule allocates, with `lingering_bytes`.
    pub(crate) peak_bytes: usize,
    /// Of pieces that are too small for pages of their own. The process keeps them once they are freed.
    pub(crate) lingering_bytes: usize,
    pub(crate) largest_buffer: usize,
    /// Of the outputs that it leaves for a later loss.
    pub(crate) left_bytes: usize,
    /// Both as in [`Cost`](crate::graph::Cost).
    pub(crate) time: f64,
    pub(crate) arithmetic: f64,
    /// The bytes that are spilled, and those that are read back.
    pub(crate) traffic: [usize; 2],
    /// The most that is spilled at once.
    pub(crate) file_bytes: usize,
    /// The stage that sets the peak.
    pub(super) highest_stage: usize,
}

/// What becomes of a value that more than one stage needs.
#[derive(Serialize)]
pub(crate) struct BoundaryUse {
    pub(crate) loss: &'static str,
    /// The layer whose output it is, or whose output's gradient.
    pub(crate) layer: String,
    pub(crate) is_gradient: bool,
    /// For the whole batch, or a rank's share.
    pub(crate) bytes: usize,
    /// `kept`, `spilled`, `recomputed`, or `not cut` for a gradient that is computed again from later ones.
    pub(crate) fate: &'static str,
    /// How many stages compute it. One that is held only for some of the step is computed more than once.
    pub(crate) computed: usize,
}

impl Schedule {
    /// Lets each stage cache its weights if that fits the room, and adds up the result.
    pub(crate) fn fit(&mut self, split: Split, storage: Storage) -> Estimate {
        self.fit_with(split, storage, &Costs::default())
    }

    pub(super) fn fit_with(&mut self, split: Split, storage: Storage, costs: &Costs) -> Estimate {
        let (run, threads) = (DryRun::new(self, split, costs), self.program.kernels.threads);
        let leaves_outputs = self.program.steps.iter().any(|step| step.sharing == Some(Sharing::Leaves));
        let mut estimate = Estimate {
            lingering_bytes: run.lingering_bytes,
            file_bytes: self.file_bytes,
            left_bytes: if leaves_outputs { run.shared_bytes(self.program.stages() - 1) } else { 0 },
            ..Estimate::default()
        };
        let mut caching = Vec::new();
        for stage in (0..self.program.stages()).map(|index| self.stage(index)) {
            let traces = run.traces(&stage);
            let peak = |caches| {
                run.lingering_bytes + traces.iter().map(|trace| trace.peak(caches)).max().unwrap_or(0)
            };
            let cached_peak = (traces.len() > 1).then(|| peak(true)).filter(|&peak| peak <= storage.room);
            let (caches, peak) = (cached_peak.is_some(), cached_peak.unwrap_or_else(|| peak(false)));
            if peak > estimate.peak_bytes {
                (estimate.peak_bytes, estimate.highest_stage) = (peak, stage.index);
            }
            caching.push(caches);

            let (mut time, mut traffic, mut setups) = (0.0, [0; 2], vec![0.0; stage.instructions.len()]);
            for Trace { weight, costs, traffic: moved, largest_buffer, .. } in &traces {
                for ((instruction, cost), setup) in stage.instructions.iter().zip(costs).zip(&mut setups) {
                    let has_result = self.program.steps[instruction.value].has_result();
                    let is_set_up_once = if has_result { caches } else { self.carries_weight_sums };
                    *setup = if is_set_up_once {
                        cost.setup_time.max(*setup)
                    } else {
                        *setup + weight * cost.setup_time
                    };
                    time += weight * cost.time;
                    estimate.arithmetic += weight * cost.arithmetic;
                }
                traffic = [0, 1].map(|way| traffic[way] + (weight * moved[way] as f64).round() as usize);
                estimate.largest_buffer = estimate.largest_buffer.max(*largest_buffer);
            }
            time += setups.iter().sum::<f64>();
            estimate.traffic = [0, 1].map(|way| estimate.traffic[way] + traffic[way]);
            // Nothing overlaps a stage's first read and its last write.
            let chunks: f64 = traces.iter().map(|trace| trace.weight).sum();
            let spilling = storage.spill.map(|spill| {
                spill.stage_time(time, traffic, threads) + spill.stage_time(0.0, traffic, threads) / chunks
            });
            estimate.time += spilling.unwrap_or(time);
        }
        self.caches_weights = caching;
        estimate
    }

    /// What stays in memory while the caller has the outputs of a [handover](crate::graph::Op::Handover).
    pub(crate) fn paused_bytes(&self, split: Split) -> usize {
        let (costs, pause) = (Costs::default(), self.program.forward_stages());
        let (run, mut bytes) = (DryRun::new(self, split, &costs), self.program.total_bytes(pause - 1));
        for (index, boundary) in self.boundaries.iter().enumerate() {
            bytes += if boundary.written_in < pause && pause <= boundary.last_read_in {
                run.idle_bytes(index)
            } else {
                0
            };
        }
        bytes + run.lingering_bytes
    }

    /// Whether an array of the batch is among its boundaries.
    pub(crate) fn holds_data(&self) -> bool {
        self.boundaries.iter().any(|boundary| self.program.is_data(boundary.value))
    }

    /// The highest of some `stages`, with no weights cached.
    pub(super) fn peak_in(&self, stages: &[usize], split: Split, costs: &Costs) -> usize {
        let run = DryRun::new(self, split, costs);
        let traces = stages.iter().flat_map(|&index| run.traces(&self.stage(index)));
        run.lingering_bytes + traces.map(|trace| trace.peak(false)).max().unwrap_or(0)
    }

    /// What is there between the chunks of the last stage: in small blocks, which no stage enters, and in others.
    pub(super) fn bytes_between_chunks(&self, split: Split) -> [usize; 2] {
        let (costs, last) = (Costs::default(), self.program.stages() - 1);
        let (run, mut bytes) = (DryRun::new(self, split, &costs), self.program.total_bytes(last));
        for (index, boundary) in self.boundaries.iter().enumerate() {
            bytes += if boundary.last_read_in == last { run.idle_bytes(index) } else { 0 };
        }
        [run.lingering_bytes, bytes]
    }

    /// Enters each stage's highest chunk, and each layer. A source needs `filling` bytes while it loads.
    pub(crate) fn forecast(
        &self,
        ledger: &Ledger,
        split: Split,
        filling: usize,
        phase: impl Fn(&str) -> String,
    ) {
        let (program, costs) = (&*self.program, Costs::default());
        let (run, mut is_backward) = (DryRun::new(self, split, &costs), false);
        let mut scratch = vec![0; program.graph.nodes.len()];
        for (stage, &caches) in (0..program.stages()).map(|index| self.stage(index)).zip(&self.caches_weights)
        {
            let traces = run.traces(&stage);
            ledger.buffer(traces.iter().map(|trace| trace.largest_buffer).max().unwrap_or(0));
            let trace = traces.iter().max_by_key(|trace| trace.peak(caches)).expect("a rank has a chunk");
            let peak = trace.peak(caches);
            for (place, (instruction, usage)) in stage.instructions.iter().zip(&trace.usage).enumerate() {
                let (value, node) = (instruction.value, program.steps[instruction.value].node);
                is_backward |= value >= program.first_backward;
                scratch[node] = traces
                    .iter()
                    .map(|trace| trace.costs[place].scratch_bytes)
                    .fold(scratch[node], usize::max);
                let filling = match instruction.action {
                    Action::Compute if program.is_data(value) => Some(filling),
                    Action::Fetch(index) | Action::Store(index) if self.boundaries[index].is_spilled => {
                        Some(0)
                    }
                    _ => None,
                };
                if trace.usage.len() > LONGEST_ENTERED && usage.total(caches) < peak && filling.is_none() {
                    continue;
                }
                if program.target.is_some() {
                    ledger.phase(phase(&format!(
                        "{} {}",
                        if is_backward { "backward" } else { "forward" },
                        stage.index + 1
                    )));
                }
                ledger.layer(&program.graph.nodes[node].name);
                let _held = [
                    ledger.hold_many(Kind::Data, usage.data),
                    ledger.hold_many(Kind::Activations, usage.activations),
                    ledger.hold_many(Kind::Gradients, usage.gradients),
                    ledger.hold_many(Kind::Scratch, usage.scratch + if caches { usage.cached } else { 0 }),
                ];
                if let Some(filling) = filling {
                    let rows =
                        |trace: &Trace| trace.window.samples.len() * trace.extents.results[place].len();
                    ledger.transfer(
                        traces.iter().map(rows).max().unwrap_or(0) * program.padded_slice_bytes(value),
                        filling,
                    );
                }
            }
        }
        self.record_layers(ledger, &run, &scratch);
    }

    /// Each node has so much `scratch`. An activation that the backward pass reads counts for the first layer that
    /// reads it: for the whole batch if it is kept, or else for a chunk.
    fn record_layers(&self, ledger: &Ledger, run: &DryRun, scratch: &[usize]) {
        let (program, split) = (&*self.program, run.split);
        let (mut first_reader, mut is_kept) =
            (vec![usize::MAX; program.steps.len()], vec![false; program.steps.len()]);
        for step in &program.steps[program.first_backward..] {
            for operand in &step.operands {
                first_reader[operand.value] = first_reader[operand.value].min(step.node);
            }
        }
        self.boundaries.iter().for_each(|boundary| is_kept[boundary.value] |= !boundary.is_spilled);
        let mut by_name = HashMap::<&str, [usize; 2]>::new();
        for (value, reader) in first_reader.into_iter().enumerate() {
            if reader != usize::MAX && !program.is_gradient(value) && !program.is_data(value) {
                let units = if is_kept[value] { split.own().len() } else { run.chunk };
                by_name.entry(&program.graph.nodes[reader].name).or_default()[0] +=
                    program.unit_bytes(value, units);
            }
        }
        for (node, &bytes) in program.graph.nodes.iter().zip(scratch) {
            let [_, most] = by_name.entry(&node.name).or_default();
            *most = bytes.max(*most);
        }
        let mut fallbacks = HashSet::new();
        for (node, is_in_chain) in program.graph.nodes.iter().zip(in_chains(&program.graph, &program.chains))
        {
            fallbacks.extend((!is_in_chain && node.falls_back(program.kernels)).then_some(&*node.name));
        }
        let samples = split.locate(split.chunks().next().expect("a rank has a chunk")).0.len();
        for layer in program.source.layers(program.end, &program.shapes, samples) {
            let [saved_bytes, scratch_bytes] = by_name.get(&*layer.name).copied().unwrap_or_default();
            let falls_back = fallbacks.contains(&*layer.name);
            ledger.record(LayerUse { saved_bytes, scratch_bytes, falls_back, ..layer });
        }
    }

    /// The values that a single pass keeps, and any others that this schedule holds, in the order in which they are made.
    pub(crate) fn boundaries(&self, split: Split, loss: &'static str) -> Vec<BoundaryUse> {
        let (program, mut found) = (&*self.program, Vec::new());
        let (mut fates, mut computed) = (vec![None; program.steps.len()], vec![0; program.steps.len()]);
        let is_cut = program.cuts();
        for boundary in &self.boundaries {
            fates[boundary.value] = Some(if boundary.is_spilled { "spilled" } else { "kept" });
        }
        for instruction in (0..program.stages()).flat_map(|index| self.stage(index).instructions) {
            computed[instruction.value] += usize::from(matches!(instruction.action, Action::Compute));
        }
        for (value, step) in program.steps.iter().enumerate() {
            let node = program.graph.nodes.get(step.result_of).unwrap_or(program.node(value));
            let (layer, is_gradient) = (&node.name, program.is_gradient(value));
            if !layer.is_empty() && (fates[value].is_some() || is_cut[value]) {
                found.push(BoundaryUse {
                    loss,
                    layer: layer.clone(),
                    is_gradient,
                    bytes: program.unit_bytes(value, split.share.largest(split.samples * split.slices)),
                    fate: fates[value].unwrap_or(if is_gradient { "not cut" } else { "recomputed" }),
                    computed: computed[value],
                });
            }
        }
        found
    }
}
