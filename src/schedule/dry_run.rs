//! A schedule on one rank's share of a full batch: which of its chunks to trace, and what lasts between them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use super::extents::gcd;
use super::instructions::{Action, Boundary, Instruction, Schedule, Stage};
use super::program::{ChainPass, Program, StepId, Task};
use super::store::{PER_BOUNDARY, PER_PIECE};
use super::trace::{self, Trace, Usage};
use super::window::Window;
use crate::chunk::Split;
use crate::graph::{Cost, Direction};
use crate::ops::conv::WeightGradient;
use crate::size::{LARGE_BLOCK, page_size, resident};

/// The costs of one program's calls, by step, samples and slices. Many stages make the same.
#[derive(Default)]
pub(super) struct Costs(RefCell<HashMap<[usize; 4], Cost, BuildHasherDefault<Mixer>>>);

/// The standard hasher takes about as long as working a cost out.
#[derive(Default)]
struct Mixer(u64);

impl Hasher for Mixer {
    fn finish(&self) -> u64 {
        crate::random::mix(self.0)
    }

    fn write(&mut self, bytes: &[u8]) {
        for word in bytes.as_chunks().0 {
            self.0 = self.0.rotate_left(16) ^ u64::from_ne_bytes(*word);
        }
    }
}

impl Costs {
    fn of(&self, program: &Program, id: StepId, samples: usize, slices: &Range<usize>) -> Cost {
        let key = [id, samples, slices.start, slices.end];
        *self.0.borrow_mut().entry(key).or_insert_with(|| program.cost(id, samples, slices))
    }
}

/// How a boundary is stored.
pub(super) struct Pieces {
    /// The most slices on any rank, and in the piece of one chunk.
    rows: usize,
    pub(super) piece_rows: usize,
    /// What a kept piece takes besides its values.
    overhead: usize,
    /// Whether it is kept in pieces too small for pages of their own, so that the process keeps them once freed.
    lingers: bool,
    /// Of all its pieces.
    bytes: usize,
}

pub(super) struct DryRun<'a> {
    pub(super) schedule: &'a Schedule,
    pub(super) split: Split,
    costs: &'a Costs,
    /// The most units in a chunk.
    pub(super) chunk: usize,
    /// For each boundary.
    pub(super) pieces: Vec<Pieces>,
    /// The most in small blocks, which no trace counts.
    pub(super) lingering_bytes: usize,
}

impl<'a> DryRun<'a> {
    pub(super) fn new(schedule: &'a Schedule, mut split: Split, costs: &'a Costs) -> Self {
        if split.slices == 1 {
            // No share is larger than the first, of a shorter batch either.
            split.share.rank = 0;
        }
        let chunk = split.chunks().take(2).map(|chunk| chunk.len()).max().expect("a rank has a chunk");
        let mut run = Self { schedule, split, costs, chunk, pieces: Vec::new(), lingering_bytes: 0 };
        // What each stage adds to the small blocks, and what it frees of them.
        let mut changes = vec![[0; 2]; schedule.program.stages()];
        for boundary in &schedule.boundaries {
            let pieces = run.pieces_of(boundary);
            let bytes = match pieces.rows.div_ceil(pieces.piece_rows) {
                count if boundary.is_spilled => count * PER_PIECE,
                _ if pieces.lingers => pieces.bytes,
                _ => 0,
            };
            changes[boundary.written_in][0] += bytes;
            changes[boundary.last_read_in][1] += bytes;
            run.pieces.push(pieces);
        }
        let mut lingering = schedule.boundaries.len() * PER_BOUNDARY;
        for [added, freed] in changes {
            run.lingering_bytes = run.lingering_bytes.max(lingering + added);
            lingering = lingering + added - freed;
        }
        run
    }

    fn pieces_of(&self, boundary: &Boundary) -> Pieces {
        let program = &*self.schedule.program;
        let (row, count) = (program.slice_bytes(boundary.value), program.slices(boundary.value));
        let piece_rows = (self.chunk * count).div_ceil(self.split.slices);
        let sizes = [(self.chunk * count / self.split.slices).max(1), piece_rows].map(|rows| rows * row);
        let overhead = PER_PIECE + (resident(sizes[0]) - sizes[0]).max(resident(sizes[1]) - sizes[1]);
        let rows = boundary.rows(program, self.split);
        Pieces {
            rows,
            piece_rows,
            overhead,
            lingers: !program.kernels.is_on_gpu && sizes[0] < LARGE_BLOCK,
            bytes: rows * row + rows.div_ceil(piece_rows) * overhead,
        }
    }

    /// The most in a stage of the outputs that it shares with another loss.
    pub(super) fn shared_bytes(&self, stage: usize) -> usize {
        let (bytes, steps) = self.schedule.program.shared(stage);
        bytes + steps * self.split.own().len().div_ceil(self.chunk) * (PER_PIECE + page_size())
    }

    /// What a kept boundary holds throughout a stage that neither writes it nor reads it last.
    pub(super) fn idle_bytes(&self, index: usize) -> usize {
        let pieces = &self.pieces[index];
        if self.schedule.boundaries[index].is_spilled || pieces.lingers { 0 } else { pieces.bytes }
    }

    /// What a kept boundary holds when a stage has `reached` a unit, and will still read from the row `needed` on.
    pub(super) fn held_bytes(
        &self,
        index: usize,
        stage: usize,
        window: &Window,
        reached: usize,
        needed: usize,
    ) -> usize {
        let (program, boundary, pieces) =
            (&self.schedule.program, &self.schedule.boundaries[index], &self.pieces[index]);
        let (count, start) = (program.slices(boundary.value), self.split.own().start);
        let done = |unit| window.rows_before(unit, count) - window.rows_before(start, count);
        let rows = match needed {
            _ if self.idle_bytes(index) == 0 => 0,
            _ if stage == boundary.written_in && reached == start => 0,
            _ if stage == boundary.written_in => done(reached) + boundary.margins[0],
            _ if stage < boundary.last_read_in => pieces.rows,
            usize::MAX => 0,
            _ => {
                // The piece that holds the first row needed is kept whole.
                let within = ((needed % count + 1) * self.split.slices).div_ceil(count) - 1;
                let owner = (needed / count * self.split.slices + within).min(self.split.own().end - 1);
                pieces.rows.saturating_sub(done(self.split.chunk_start(owner)))
            }
        };
        rows * program.padded_slice_bytes(boundary.value) + rows.div_ceil(pieces.piece_rows) * pieces.overhead
    }

    /// The chunks at the share's ends and around the end of a sample, each with how many chunks it stands for.
    fn windows(&self, stage: &Stage) -> Vec<(Window, f64)> {
        let (schedule, split, share) = (self.schedule, self.split, self.split.own());
        let (halo, period) = match split.has_slabs() {
            true => (schedule.halo(stage, split), schedule.period(stage, split)),
            false => (0, 1),
        };
        // Away from a sample's ends, chunks repeat after so many.
        let (mut cycle, in_sample) = (period / gcd(period, split.chunk), split.slices.div_ceil(split.chunk));
        let mut count = 1 + cycle + halo.div_ceil(split.chunk);
        if count > in_sample {
            (count, cycle) = (1 + in_sample, in_sample);
        }
        let mut chunks: Vec<_> = split.chunks().take(count).collect();
        let typical = chunks[chunks.len().saturating_sub(cycle)].start..chunks[chunks.len() - 1].end;
        // A value of one slice belongs to its sample's last slab.
        let has_lone_slice =
            || stage.instructions.iter().any(|made| schedule.program.slices(made.value) == 1);
        if split.has_slabs() && (!split.share.is_alone() || has_lone_slice()) {
            let end = (share.start + 1).next_multiple_of(split.slices).min(share.end);
            chunks.extend(split.chunks_near(end, count).take(2 * count + 1));
        }
        chunks.extend(split.chunks_near(share.end, count - 1));
        chunks.sort_by_key(|chunk| chunk.start);
        chunks.dedup();
        let others =
            (share.len() - chunks.iter().map(Range::len).sum::<usize>()) as f64 / typical.len() as f64;
        let weighted = |chunk: Range<usize>| {
            let weight = if typical.contains(&chunk.start) { 1.0 + others } else { 1.0 };
            (Window::new(split, chunk), weight)
        };
        chunks.into_iter().map(weighted).collect()
    }

    /// What a step carries from one chunk to the next, if so many `lasting_bytes` of its scratch can.
    fn carried(&self, id: StepId, lasting_bytes: usize, is_one_chunk: bool) -> Usage {
        let program = &self.schedule.program;
        if matches!(program.steps[id].task, Task::Chain(_, ChainPass::Backward)) && !is_one_chunk {
            return Usage { gradients: 2 * program.gradient_bytes(id), ..Usage::default() };
        }
        if program.steps[id].task != Task::Layer(Direction::ParameterGradients) || is_one_chunk {
            return Usage { cached: lasting_bytes, ..Usage::default() };
        }
        let positions = |node: usize| program.shapes[node].iter().rev().skip(1).product::<usize>();
        let sides = program.node(id).inputs.iter().take(1).chain([&program.steps[id].node]);
        let rows = self.split.samples * sides.map(|&node| positions(node)).min().unwrap_or(0);
        let scratch = if self.schedule.carries_weight_sums { lasting_bytes } else { 0 };
        // A rank's last chunk may have none of a coarse value's slices.
        let may_end_early = !self.split.share.is_alone() && program.slices(id) < self.split.slices;
        let has_f64_sum = scratch == 0 || rows >= WeightGradient::MAX_ROWS || may_end_early;
        Usage {
            scratch,
            gradients: if has_f64_sum { 2 * program.gradient_bytes(id) } else { 0 },
            ..Usage::default()
        }
    }

    /// A stage on each of the chunks that stand for all.
    pub(super) fn traces(&self, stage: &Stage) -> Vec<Trace> {
        let (program, mut traces) = (&*self.schedule.program, Vec::new());
        let mut lasting = vec![0; stage.instructions.len()];
        for (window, weight) in self.windows(stage) {
            let (extents, mut costs) =
                (self.schedule.extents(stage, &window), Vec::with_capacity(lasting.len()));
            for ((instruction, slices), lasting) in
                stage.instructions.iter().zip(&extents.results).zip(&mut lasting)
            {
                let cost = match instruction.action {
                    Action::Compute if !slices.is_empty() => {
                        self.costs.of(program, instruction.value, window.samples.len(), slices)
                    }
                    _ => Cost::default(),
                };
                *lasting = cost.lasting_bytes.max(*lasting);
                costs.push(cost);
            }
            traces.push(Trace {
                window,
                weight,
                extents,
                costs,
                usage: Vec::new(),
                traffic: [0; 2],
                largest_buffer: 0,
            });
        }
        let carried = |(instruction, lasting): (&Instruction, usize)| {
            self.carried(instruction.value, lasting, traces.len() == 1)
        };
        let carried: Vec<_> = stage.instructions.iter().zip(lasting).map(carried).collect();
        trace::follow(self, stage, &carried, &mut traces);
        traces
    }
}
