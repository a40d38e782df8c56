//! The dry run of one stage on one chunk. It follows the executor and the store, with sizes in place of tensors.

use std::ops::{Add, Range, Sub};

use super::dry_run::DryRun;
use super::executor::PER_INSTRUCTION;
use super::extents::{Extents, Needs};
use super::instructions::{Action, Instruction, Stage};
use super::program::{Program, Sharing, StepId};
use super::store::shared_rows;
use super::window::Window;
use crate::graph::Cost;
use crate::size::{FLOAT, resident};

/// Bytes at one instruction.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) data: usize,
    pub(super) activations: usize,
    pub(super) gradients: usize,
    pub(super) scratch: usize,
    /// Packed weights, which are there only if the stage caches them.
    pub(super) cached: usize,
}

impl Usage {
    pub(super) fn total(self, caches_weights: bool) -> usize {
        self.data
            + self.activations
            + self.gradients
            + self.scratch
            + if caches_weights { self.cached } else { 0 }
    }

    fn with(self, other: Self, op: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            data: op(self.data, other.data),
            activations: op(self.activations, other.activations),
            gradients: op(self.gradients, other.gradients),
            scratch: op(self.scratch, other.scratch),
            cached: op(self.cached, other.cached),
        }
    }

    fn plus(self, other: Self) -> Self {
        self.with(other, Add::add)
    }

    /// The count that a step's result belongs to.
    fn of(&mut self, program: &Program, value: StepId) -> &mut usize {
        if program.is_data(value) { &mut self.data } else { &mut self.activations }
    }
}

pub(super) struct Trace {
    pub(super) window: Window,
    /// How many chunks it stands for.
    pub(super) weight: f64,
    pub(super) extents: Extents,
    /// Both for each instruction.
    pub(super) costs: Vec<Cost>,
    pub(super) usage: Vec<Usage>,
    /// The bytes that are spilled, and those that are read back.
    pub(super) traffic: [usize; 2],
    pub(super) largest_buffer: usize,
}

impl Trace {
    pub(super) fn peak(&self, caches_weights: bool) -> usize {
        self.usage.iter().map(|usage| usage.total(caches_weights)).max().unwrap_or(0)
    }
}

/// Completes the traces of a stage, whose instructions each carry so much from one chunk to the next.
pub(super) fn follow(run: &DryRun, stage: &Stage, carried: &[Usage], traces: &mut [Trace]) {
    let (schedule, program) = (run.schedule, &*run.schedule.program);
    // The gradients and totals so far, and the boundaries that the stage leaves as they are.
    let gradients = program.finished_bytes(stage.index);
    let activations = program.total_bytes(stage.index) + run.shared_bytes(stage.index);
    let scratch = if program.kernels.is_on_gpu { 0 } else { stage.instructions.len() * PER_INSTRUCTION };
    let mut idle = Usage { gradients, activations, scratch, ..Usage::default() };
    for (index, boundary) in schedule.boundaries.iter().enumerate() {
        if boundary.stages().contains(&stage.index) {
            *idle.of(program, boundary.value) += run.idle_bytes(index);
        }
    }
    for instruction in &stage.instructions {
        if let Action::Fetch(index) | Action::Store(index) = instruction.action {
            *idle.of(program, instruction.value) -= run.idle_bytes(index);
        }
    }
    for trace in traces {
        let mut tracer = Tracer::new(run, stage, trace, idle);
        // Earlier instructions hold something for the next chunk, and later ones still hold it from the last.
        let (is_first, is_last) = (tracer.window.is_first(), tracer.window.is_last());
        let mut others =
            carried.iter().filter(|_| !is_first).fold(Usage::default(), |sum, usage| sum.plus(*usage));
        for (place, (instruction, &own)) in stage.instructions.iter().zip(carried).enumerate() {
            // One that does not run in this chunk has no scratch that would count its own.
            let unused = if tracer.trace.extents.results[place].is_empty() {
                Usage { gradients: 0, ..own }
            } else {
                Usage::default()
            };
            others = if is_first { others } else { others.with(own, Sub::sub) };
            tracer.follow(place, instruction, others.plus(unused), own.gradients);
            others = if is_last { others } else { others.plus(own) };
        }
    }
}

/// A tensor's memory, shared by the registers and the boundaries that hold it.
struct Buffer {
    bytes: usize,
    value: StepId,
    holders: usize,
}

struct Tracer<'a> {
    run: &'a DryRun<'a>,
    program: &'a Program,
    stage: &'a Stage,
    window: Window,
    /// The next chunk, if there is one and the stage reads from the disk.
    next: Option<(Window, Extents)>,
    /// Of the later chunks.
    needs: Needs,
    /// What lasts from one instruction to the next.
    now: Usage,
    /// The part of that which each instruction's boundary has: its pieces, or a chunk on its way to or from the disk.
    held: Vec<usize>,
    buffers: Vec<Buffer>,
    /// The buffer of each instruction's result.
    registers: Vec<usize>,
    trace: &'a mut Trace,
}

impl<'a> Tracer<'a> {
    /// With what the chunk before has left.
    fn new(run: &'a DryRun, stage: &'a Stage, trace: &'a mut Trace, now: Usage) -> Self {
        let (schedule, window, count) = (run.schedule, trace.window.clone(), stage.instructions.len());
        let reads_back = |instruction: &Instruction| matches!(instruction.action, Action::Fetch(index) if schedule.boundaries[index].is_spilled);
        let next = run
            .split
            .chunks_from(window.units.end)
            .next()
            .filter(|_| stage.instructions.iter().any(reads_back));
        let next = next
            .map(|units| Window::new(run.split, units))
            .map(|next| (next.clone(), schedule.extents(stage, &next)));
        let [earlier, needs] =
            [window.units.start, window.units.end].map(|unit| schedule.needs(stage, &window, unit));
        trace.usage.reserve_exact(count);
        let (held, buffers, registers) =
            (vec![0; count], Vec::with_capacity(count), Vec::with_capacity(count));
        let program = &*schedule.program;
        let mut tracer =
            Self { run, program, stage, window, next, needs, now, held, buffers, registers, trace };
        for (place, instruction) in stage.instructions.iter().enumerate() {
            let (Action::Fetch(index) | Action::Store(index)) = instruction.action else { continue };
            let (boundary, window) = (&schedule.boundaries[index], &tracer.window);
            let bytes = match instruction.action {
                Action::Fetch(_) if boundary.is_spilled => tracer.result_bytes(place),
                _ if boundary.is_spilled && !window.is_first() => resident(
                    (run.pieces[index].piece_rows + boundary.margins[0])
                        * program.slice_bytes(boundary.value),
                ),
                _ => {
                    let needed = earlier.first_row(window, place, program.slices(boundary.value));
                    run.held_bytes(index, stage.index, window, window.units.start, needed)
                }
            };
            tracer.hold(place, bytes);
        }
        tracer
    }

    fn bytes(&self, value: StepId, slices: &Range<usize>) -> usize {
        if slices.is_empty() {
            0
        } else {
            resident(self.window.samples.len() * slices.len() * self.program.padded_slice_bytes(value))
        }
    }

    fn result_bytes(&self, place: usize) -> usize {
        self.bytes(self.stage.instructions[place].value, &self.trace.extents.results[place])
    }

    fn hold(&mut self, place: usize, bytes: usize) {
        let before = std::mem::replace(&mut self.held[place], bytes);
        let count = self.now.of(self.program, self.stage.instructions[place].value);
        *count = *count - before + bytes;
    }

    /// Returns the new buffer of an instruction, which nobody holds yet.
    fn allocate(&mut self, place: usize, bytes: usize) -> usize {
        let value = self.stage.instructions[place].value;
        *self.now.of(self.program, value) += bytes;
        self.trace.largest_buffer = self.trace.largest_buffer.max(bytes);
        self.buffers.push(Buffer { bytes, value, holders: 0 });
        self.buffers.len() - 1
    }

    fn release(&mut self, buffer: usize) {
        self.buffers[buffer].holders -= 1;
        if let Buffer { bytes, value, holders: 0 } = self.buffers[buffer] {
            *self.now.of(self.program, value) -= bytes;
        }
    }

    /// Of an instruction that copies its value.
    fn copy(&mut self, place: usize) -> usize {
        let bytes = self.result_bytes(place);
        self.trace.costs[place].time = self.program.kernels.sweep_time(3 * bytes / FLOAT);
        self.allocate(place, bytes)
    }

    /// `others` is what the other instructions carry, and `sum_bytes` is this one's sum in f64.
    fn follow(&mut self, place: usize, instruction: &Instruction, others: Usage, sum_bytes: usize) {
        let (program, stage) = (self.program, self.stage);
        let result = match instruction.action {
            Action::Fetch(boundary) if self.run.schedule.boundaries[boundary].is_spilled => {
                self.read_back(place)
            }
            _ if self.trace.extents.results[place].is_empty() => self.allocate(place, 0),
            Action::Compute => self.compute(place, instruction),
            Action::Fetch(boundary) => self.fetch(place, boundary),
            Action::Store(boundary) => self.store(place, instruction, boundary),
        };
        self.buffers[result].holders += 1;
        self.registers.push(result);

        let term = if self.window.is_last() || sum_bytes > 0 {
            program.gradient_bytes(instruction.value)
        } else {
            0
        };
        let mut own = Usage {
            gradients: sum_bytes + term,
            scratch: self.trace.costs[place].scratch_bytes,
            ..Usage::default()
        };
        if program.kernels.is_on_gpu {
            if program.kernels.is_fused {
                let buffer = self.trace.costs[place].largest_buffer.unwrap_or(own.scratch);
                self.trace.largest_buffer = self.trace.largest_buffer.max(buffer);
            }
            // There a view is a copy.
            for view in
                instruction.operands.clone().filter(|&operand| self.trace.extents.is_view(stage, operand))
            {
                let value = stage.instructions[stage.operands[view].instruction].value;
                own.scratch += self.bytes(value, &self.trace.extents.operands[view]);
            }
        }
        self.trace.usage.push(self.now.plus(own).plus(others));

        for operand in
            stage.operands[instruction.operands.clone()].iter().filter(|operand| operand.is_last_use)
        {
            self.release(self.registers[operand.instruction]);
        }
        if !instruction.is_read {
            self.release(result);
        }
        if let Action::Fetch(boundary) = instruction.action {
            self.free_pieces(place, boundary);
        }
        if self.window.is_last() && program.target.is_some_and(|target| !target.follows_another) {
            self.now.gradients += term;
        }
    }

    /// This and the next three return the buffer of the instruction's result.
    fn compute(&mut self, place: usize, instruction: &Instruction) -> usize {
        let operands = &self.stage.operands[instruction.operands.clone()];
        if self.program.steps[instruction.value].sharing == Some(Sharing::Takes) {
            // The stage has counted it from its start.
            self.now.activations -= self.program.unit_bytes(instruction.value, self.window.units.len());
        }
        let is_free = |&index: &usize| {
            let operand = operands[index];
            let reads = operands.iter().filter(|other| other.instruction == operand.instruction).count();
            let is_unique = self.buffers[self.registers[operand.instruction]].holders == 1;
            let is_view = self.trace.extents.is_view(self.stage, instruction.operands.start + index);
            operand.is_last_use && reads == 1 && is_unique && !is_view
        };
        match self.trace.costs[place].overwrites.filter(is_free) {
            Some(overwritten) => self.registers[operands[overwritten].instruction],
            None if self.program.steps[instruction.value].has_result() => {
                self.allocate(place, self.result_bytes(place))
            }
            None => self.allocate(place, 0),
        }
    }

    /// The chunk has been read ahead, and the next one takes its place.
    fn read_back(&mut self, place: usize) -> usize {
        let (value, own) = (self.stage.instructions[place].value, &self.trace.extents.results[place]);
        let (count, row) = (self.program.slices(value), self.program.padded_slice_bytes(value));
        let own = self.window.rows(count, own);
        let next =
            self.next.as_ref().map_or(0..0, |(next, extents)| next.rows(count, &extents.results[place]));
        let first = if self.window.is_first() { own.len() } else { 0 };
        self.trace.traffic[1] += (first + next.len() - shared_rows(&own, &next).len()) * row;
        self.hold(place, if next.is_empty() { 0 } else { resident(next.len() * row) });
        self.allocate(place, self.result_bytes(place))
    }

    fn fetch(&mut self, place: usize, index: usize) -> usize {
        let (boundary, slices) = (&self.run.schedule.boundaries[index], &self.trace.extents.results[place]);
        let count = self.program.slices(boundary.value);
        if *slices != self.window.stored(count, boundary.margins) {
            return self.copy(place);
        }
        let is_read_again =
            self.needs.first_row(&self.window, place, count) < self.window.rows(count, slices).end;
        if self.stage.index == boundary.last_read_in && !is_read_again {
            self.free_pieces(place, index);
            return self.allocate(place, self.result_bytes(place));
        }
        // The store goes on holding the piece, and counting it.
        let shared = self.allocate(place, 0);
        self.buffers[shared].holders += 1;
        shared
    }

    fn free_pieces(&mut self, place: usize, index: usize) {
        let boundary = &self.run.schedule.boundaries[index];
        if !boundary.is_spilled {
            let needed = self.needs.first_row(&self.window, place, self.program.slices(boundary.value));
            self.hold(
                place,
                self.run.held_bytes(index, self.stage.index, &self.window, self.window.units.end, needed),
            );
        }
    }

    fn store(&mut self, place: usize, instruction: &Instruction, index: usize) -> usize {
        if self.run.schedule.boundaries[index].is_spilled {
            // It first waits for the chunk before to be written.
            self.hold(place, 0);
            let rows = self.window.samples.len() * self.trace.extents.results[place].len();
            self.trace.traffic[0] += rows * self.program.slice_bytes(instruction.value);
        }
        let piece = match self.trace.extents.is_view(self.stage, instruction.operands.start) {
            true => self.copy(place),
            false => self.registers[self.stage.operands[instruction.operands.start].instruction],
        };
        self.buffers[piece].holders += 1;
        piece
    }
}
