//! Reads a tensor into a kernel's scratch, applying its deferred norm and activation.

use std::ops::Range;

use burn_flex::{Flex, FlexTensor};

use crate::ops::conv::Side;
use crate::ops::deferred::Input;
use crate::ops::deferred::cpu::Lanes;
use crate::ops::kernel::{Dense, Isa, PAD, Prefetch, Simd, dispatch, lanes, padded};

/// Evenly spaced runs of a tensor. Each has at most 256 values, or else is one position's channels.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub(super) offset: usize,
    pub(super) count: usize,
    pub(super) stride: usize,
    pub(super) len: usize,
    /// That of each run's first value.
    pub(super) channel: usize,
}

impl Runs {
    /// Some `channels` of some `positions`, which have so many channels in `all`.
    pub(super) fn of_positions(positions: Range<usize>, channels: Range<usize>, all: usize) -> Self {
        let (offset, channel) = (positions.start * all + channels.start, channels.start);
        Self { offset, count: positions.len(), stride: all, len: channels.len(), channel }
    }
}

/// A rectangle of one plane, which may reach beyond the grid.
#[derive(Clone)]
pub(super) struct Rectangle {
    pub(super) sample: usize,
    pub(super) plane: isize,
    pub(super) lines: Range<isize>,
    pub(super) columns: Range<isize>,
}

impl Rectangle {
    /// The lines and the columns that lie inside the grid, and the position of the first of both.
    fn inside(&self, side: Side) -> Option<([Range<isize>; 2], usize)> {
        let [depth, height, width] = side.size.map(|len| len as isize);
        let [lines, columns] = [(&self.lines, height), (&self.columns, width)]
            .map(|(range, len)| range.start.max(0)..range.end.min(len));
        let first =
            ((self.sample as isize * depth + self.plane) * height + lines.start) * width + columns.start;
        let is_inside = (0..depth).contains(&self.plane) && !lines.is_empty() && !columns.is_empty();
        is_inside.then_some(([lines, columns], first as usize))
    }
}

/// Some channels of each position, in a tensor of their own.
struct Part {
    channels: Range<usize>,
    values: Dense<f32>,
    norm_act: Option<Lanes>,
}

impl Part {
    fn read(&self, isa: Isa, runs: Runs, to: &mut [f32], pitch: usize) {
        dispatch!(isa, |simd| for first in (0..runs.len).step_by(lanes(simd)) {
            let (from, to) = (&self.values[runs.offset + first..], &mut to[first..]);
            match &self.norm_act {
                None => copy_column(
                    simd,
                    runs,
                    from,
                    to,
                    pitch,
                    #[inline(always)]
                    |raw| raw,
                ),
                Some(norm_act) => {
                    let own = norm_act.vector(simd, runs.channel + first);
                    copy_column(
                        simd,
                        runs,
                        from,
                        to,
                        pitch,
                        #[inline(always)]
                        |raw| own.apply(raw),
                    );
                }
            }
        });
    }

    fn prefetch(&self, Runs { offset, count, stride, len, .. }: Runs, ahead: &mut Prefetch) {
        match stride <= len + PAD {
            _ if count == 0 => {}
            true => ahead.add(&self.values[offset..][..(count - 1) * stride + len]),
            false => ahead.add_runs(&self.values[offset..], count, stride, len),
        }
    }
}

/// A tensor as its consumer sees it: one part, or several with their channels joined.
pub(super) struct Reader {
    pub(super) isa: Isa,
    parts: Vec<Part>,
}

impl Reader {
    pub(super) fn plain(tensor: FlexTensor) -> Self {
        let channels = 0..tensor.layout().shape()[4];
        Self {
            isa: Isa::current(),
            parts: vec![Part { channels, values: Dense::new(tensor), norm_act: None }],
        }
    }

    pub(super) fn deferred(inputs: impl IntoIterator<Item = Input<Flex>>) -> Self {
        let (mut parts, mut end) = (Vec::new(), 0);
        for Input { raw, coefficients, activation } in inputs {
            let channels = end..end + raw.layout().shape()[4];
            end = channels.end;
            let norm_act = activation.map(|_| Lanes::new(coefficients, activation));
            parts.push(Part { channels, values: Dense::new(raw), norm_act });
        }
        Self { isa: Isa::current(), parts }
    }

    /// Gives `visit` each part's share of the `runs` from left to right, with its place in a run.
    fn for_each_share(&self, runs: Runs, mut visit: impl FnMut(&Part, Runs, usize)) {
        let [.., last] = &self.parts[..] else { return };
        if self.parts.len() == 1 {
            return visit(last, runs, 0);
        }
        let (all, mut done) = (last.channels.end, 0);
        while done < runs.len {
            let (position, channel) = ((runs.offset + done) / all, (runs.offset + done) % all);
            let part = &self.parts[self.parts.partition_point(|part| part.channels.end <= channel)];
            let (width, len) = (part.channels.len(), (part.channels.end - channel).min(runs.len - done));
            let channel = channel - part.channels.start;
            let (offset, stride) = (position * width + channel, runs.stride / all * width);
            visit(part, Runs { offset, stride, len, channel, ..runs }, done);
            done += len;
        }
    }

    /// Copies `runs` to places a `pitch` apart. It moves whole vectors, so each place must have its [`padded`] length.
    pub(super) fn read(&self, runs: Runs, to: &mut [f32], pitch: usize) {
        let all = runs.len;
        self.for_each_share(runs, |part, runs, place| {
            if place + padded(runs.len) <= padded(all) {
                return part.read(self.isa, runs, &mut to[place..], pitch);
            }
            // A part that starts within a vector would overrun the padding, so its tail is copied exactly.
            let whole = runs.len / PAD * PAD;
            part.read(self.isa, Runs { len: whole, ..runs }, &mut to[place..], pitch);
            for run in 0..runs.count {
                let (offset, channel) = (runs.offset + run * runs.stride + whole, runs.channel + whole);
                let (mut tail, len) = ([0.0; PAD], runs.len - whole);
                part.read(self.isa, Runs { offset, count: 1, len, channel, ..runs }, &mut tail, PAD);
                to[run * pitch + place + whole..][..len].copy_from_slice(&tail[..len]);
            }
        });
    }

    /// Copies a rectangle line by line, with padded channels. Beyond the grid it is zero.
    pub(super) fn read_rectangle(&self, side: Side, rectangle: &Rectangle, to: &mut [f32]) {
        let (pitch, width) = (padded(side.channels), rectangle.columns.len());
        let to = &mut to[..rectangle.lines.len() * width * pitch];
        let Some(([lines, columns], mut first)) = rectangle.inside(side) else { return to.fill(0.0) };
        for (y, line) in rectangle.lines.clone().zip(to.chunks_exact_mut(width * pitch)) {
            if !lines.contains(&y) {
                line.fill(0.0);
                continue;
            }
            let (before, rest) =
                line.split_at_mut((columns.start - rectangle.columns.start) as usize * pitch);
            let (own, after) = rest.split_at_mut(columns.len() * pitch);
            before.fill(0.0);
            self.read(
                Runs::of_positions(first..first + columns.len(), 0..side.channels, side.channels),
                own,
                pitch,
            );
            after.fill(0.0);
            first += side.size[2];
        }
    }

    pub(super) fn prefetch(&self, runs: Runs, ahead: &mut Prefetch) {
        self.for_each_share(runs, |part, runs, _| part.prefetch(runs, ahead));
    }

    pub(super) fn prefetch_rectangle(&self, side: Side, rectangle: &Rectangle, ahead: &mut Prefetch) {
        let Some(([lines, columns], first)) = rectangle.inside(side) else { return };
        for part in &self.parts {
            let [offset, stride, len] =
                [first, side.size[2], columns.len()].map(|count| count * part.channels.len());
            part.prefetch(Runs { offset, count: lines.len(), stride, len, channel: 0 }, ahead);
        }
    }
}

/// The first vector of each run.
#[inline(always)]
fn copy_column<S: Simd>(
    simd: S,
    runs: Runs,
    from: &[f32],
    to: &mut [f32],
    pitch: usize,
    change: impl Fn(S::Vector) -> S::Vector,
) {
    for run in 0..runs.count {
        let raw = match from.get(run * runs.stride..run * runs.stride + S::LANES) {
            Some(raw) => simd.load(raw),
            None => simd.load(&zero_extended(&from[run * runs.stride..])),
        };
        simd.store(&mut to[run * pitch..run * pitch + S::LANES], change(raw));
    }
}

#[cold]
fn zero_extended(tail: &[f32]) -> [f32; PAD] {
    std::array::from_fn(|lane| tail.get(lane).copied().unwrap_or(0.0))
}

/// Copies positions with padded channels to dense ones.
pub(super) fn write_positions(padded_positions: &[f32], channels: usize, to: &mut [f32]) {
    if channels.is_multiple_of(PAD) {
        return to.copy_from_slice(&padded_positions[..to.len()]);
    }
    for (to, from) in to.chunks_exact_mut(channels).zip(padded_positions.chunks(padded(channels))) {
        to.copy_from_slice(&from[..channels]);
    }
}
