//! Van Herk's sliding max (1992) along one axis, on Flex.
//!
//! Cut a line into blocks as long as the window. Any window is then the end of one block and the start
//! of the next, so its max is that of a running max backwards and a running max forwards. The lanes of a
//! vector follow different lines.

use std::array::from_fn;
use std::ops::Range;

use burn_flex::{Flex, FlexTensor};

use super::{Slide, SlidingMaxOps};
use crate::ops::kernel::{
    Dense, Index, Isa, PAD, Real, beats, dispatch, for_each, index_type, to_flex, with_types,
};

/// Outputs in a piece of work.
const WORK: usize = 32 * 1024;
/// Inputs in a segment of a line, where the window is short: the scratch then fits the L2 cache.
const SEGMENT: usize = 1024;
/// A segment spans at least so many windows, since neighbouring segments read one window twice.
const WINDOWS_IN_SEGMENT: usize = 8;
/// Places that are transposed into or out of the lanes at a time, within the L1 cache.
const TILE: usize = 64;
/// Beyond this span, scratch for a whole vector of lines would be large, and lines go one by one.
const LONGEST_VECTOR_SPAN: usize = 64 * 1024;

impl SlidingMaxOps for Flex {
    fn slide_max(input: FlexTensor, slide: Slide, inner: usize) -> (FlexTensor, FlexTensor) {
        let index = index_type(slide.extent - 1).expect("the op's entry checks the window");
        with_types!(input.dtype(), index, forward(input, slide, inner))
    }

    fn slide_max_backward(
        gradient: FlexTensor,
        winners: FlexTensor,
        slide: Slide,
        inner: usize,
    ) -> FlexTensor {
        with_types!(gradient.dtype(), winners.dtype(), backward(gradient, winners, slide, inner))
    }
}

/// Long lines are cut into segments. A unit is one segment of all `inner` lines of one slab; units follow
/// each other in the output.
struct Units<'a, T> {
    input: &'a [T],
    slide: Slide,
    inner: usize,
    /// In a slab.
    segments: usize,
    /// Outputs in a full segment.
    segment: usize,
}

/// One segment of one line.
#[derive(Clone, Copy)]
struct Line {
    /// Of the whole line's first element.
    input: usize,
    /// Where the segment starts along the padded line.
    start: usize,
    /// Of the segment's first output.
    output: usize,
    outputs: usize,
}

impl<T: Real> Units<'_, T> {
    /// Inputs that a full segment reads.
    fn span(&self) -> usize {
        (self.segment - 1) * self.slide.stride + self.slide.extent
    }

    fn line(&self, line: usize) -> Line {
        let (unit, column) = (line / self.inner, line % self.inner);
        let (slab, first) = (unit / self.segments, unit % self.segments * self.segment);
        Line {
            input: slab * self.slide.length * self.inner + column,
            start: first * self.slide.stride,
            output: (slab * self.slide.outputs + first) * self.inner + column,
            outputs: self.segment.min(self.slide.outputs - first),
        }
    }

    /// The places of a segment's span that are not padding.
    fn real_places(&self, line: Line) -> Range<usize> {
        let Slide { padding, length, .. } = self.slide;
        padding.saturating_sub(line.start)..(padding + length).saturating_sub(line.start).min(self.span())
    }

    fn input_at(&self, line: Line, place: usize) -> usize {
        line.input + (line.start + place - self.slide.padding) * self.inner
    }
}

fn forward<T: Real, I: Index>(input: FlexTensor, slide: Slide, inner: usize) -> (FlexTensor, FlexTensor) {
    let input = Dense::<T>::new(input);
    let longest = SEGMENT.max(WINDOWS_IN_SEGMENT * slide.extent).div_ceil(slide.stride);
    let segment = slide.outputs.div_ceil(slide.outputs.div_ceil(longest));
    let units = Units { input: &input, slide, inner, segments: slide.outputs.div_ceil(segment), segment };
    let count = input.len() / slide.length * slide.outputs;
    let (mut max, mut winners) = (vec![T::zeroed(); count], vec![I::zeroed(); count]);
    if units.span() <= LONGEST_VECTOR_SPAN {
        run::<T, I, PAD>(&units, &mut max, &mut winners);
    } else {
        run::<T, I, 1>(&units, &mut max, &mut winners);
    }
    (to_flex(max, [count]), to_flex(winners, [count]))
}

fn run<T: Real, I: Index, const LANES: usize>(units: &Units<T>, mut max: &mut [T], mut winners: &mut [I]) {
    let (isa, lines) = (Isa::current(), units.input.len() / units.slide.length * units.segments);
    let per_piece = (WORK / units.segment).max(1).next_multiple_of(LANES).next_multiple_of(units.inner);
    let pieces = (0..lines).step_by(per_piece).map(|first| {
        let own = first..lines.min(first + per_piece);
        let outputs = ..units.line(own.end).output - units.line(first).output;
        (
            own,
            max.split_off_mut(outputs).expect("pieces tile the output"),
            winners.split_off_mut(outputs).expect("likewise"),
        )
    });
    let scratch = || [(); 2].map(|()| vec![Leaders::<T, LANES>::PADDING; units.span()]);
    for_each(pieces, scratch, |[forwards, backwards], (own, max, winners)| {
        let origin = units.line(own.start).output;
        for first in own.clone().step_by(LANES) {
            // Spare lanes repeat the last line.
            let lines: [Line; LANES] = from_fn(|lane| units.line((first + lane).min(own.end - 1)));
            let is_adjacent = first % units.inner + LANES <= units.inner;
            let lines = lines.map(|line| Line { output: line.output - origin, ..line });
            dispatch!(isa, |_| {
                gather(units, &lines, is_adjacent, forwards);
                scan(units.slide, forwards, backwards);
                scatter(units, &lines, is_adjacent, backwards, (&mut *max, &mut *winners));
            });
        }
    });
}

/// For each lane, the greatest value so far and its place in the segment.
#[derive(Clone, Copy)]
struct Leaders<T, const LANES: usize> {
    values: [T; LANES],
    places: [u32; LANES],
}

impl<T: Real, const LANES: usize> Leaders<T, LANES> {
    const PADDING: Self = Self { values: [T::NEG_INFINITY; LANES], places: [0; LANES] };

    #[inline(always)]
    fn then(mut self, later: &Self) -> Self {
        for lane in 0..LANES {
            let wins = beats(later.values[lane], self.values[lane]);
            self.values[lane] = if wins { later.values[lane] } else { self.values[lane] };
            self.places[lane] = if wins { later.places[lane] } else { self.places[lane] };
        }
        self
    }
}

/// With `is_adjacent`, the lines lie side by side in memory.
#[inline(always)]
fn gather<T: Real, const LANES: usize>(
    units: &Units<T>,
    lines: &[Line; LANES],
    is_adjacent: bool,
    span: &mut [Leaders<T, LANES>],
) {
    for (place, leaders) in span.iter_mut().enumerate() {
        *leaders = Leaders { places: [place as u32; LANES], ..Leaders::PADDING };
    }
    if is_adjacent {
        for place in units.real_places(lines[0]) {
            span[place].values.copy_from_slice(&units.input[units.input_at(lines[0], place)..][..LANES]);
        }
        return;
    }
    let real = lines.map(|line| units.real_places(line));
    for tile in (0..span.len()).step_by(TILE) {
        for (lane, (&line, real)) in lines.iter().zip(&real).enumerate() {
            let places = real.start.max(tile)..real.end.min(tile + TILE);
            if !places.is_empty() {
                let input = &units.input[units.input_at(line, places.start)..];
                for (step, leaders) in span[places].iter_mut().enumerate() {
                    leaders.values[lane] = input[step * units.inner];
                }
            }
        }
    }
}

/// Leaves in `backwards[place]` the max of the window that starts there, for every window that fits.
#[inline(always)]
fn scan<T: Real, const LANES: usize>(
    slide: Slide,
    values: &[Leaders<T, LANES>],
    backwards: &mut [Leaders<T, LANES>],
) {
    let Slide { size, dilation, extent, .. } = slide;
    let starts = values.len() - extent + 1;
    // A dilated window meets only every so many places, so each such chain is a line of its own.
    for chain in 0..dilation.min(starts) {
        for block in (chain..starts).step_by(size * dilation) {
            let mut running = values[block + extent - 1];
            for step in (0..size).rev() {
                running = values[block + step * dilation].then(&running);
                backwards[block + step * dilation] = running;
            }
            let mut place = block + dilation;
            if place < starts {
                running = values[place + extent - 1];
            }
            while place < starts.min(block + extent) {
                running = running.then(&values[place + extent - 1]);
                backwards[place] = backwards[place].then(&running);
                place += dilation;
            }
        }
    }
}

#[inline(always)]
fn scatter<T: Real, I: Index, const LANES: usize>(
    units: &Units<T>,
    lines: &[Line; LANES],
    is_adjacent: bool,
    windows: &[Leaders<T, LANES>],
    (max, winners): (&mut [T], &mut [I]),
) {
    let (stride, inner) = (units.slide.stride, units.inner);
    let offset = |place: u32, output: usize| I::narrow(place.wrapping_sub((output * stride) as u32) as usize);
    if is_adjacent {
        for output in 0..lines[0].outputs {
            let (window, at) = (&windows[output * stride], lines[0].output + output * inner);
            max[at..][..LANES].copy_from_slice(&window.values);
            for (winner, &place) in winners[at..][..LANES].iter_mut().zip(&window.places) {
                *winner = offset(place, output);
            }
        }
        return;
    }
    for tile in (0..units.segment).step_by(TILE) {
        for (lane, line) in lines.iter().enumerate() {
            for output in tile..line.outputs.min(tile + TILE) {
                let (window, at) = (&windows[output * stride], line.output + output * inner);
                (max[at], winners[at]) = (window.values[lane], offset(window.places[lane], output));
            }
        }
    }
}

fn backward<T: Real, I: Index>(
    gradient: FlexTensor,
    winners: FlexTensor,
    slide: Slide,
    inner: usize,
) -> FlexTensor {
    let (gradient, winners) = (Dense::<T>::new(gradient), Dense::<I>::new(winners));
    let (slab_in, slab_out, count) =
        (slide.length * inner, slide.outputs * inner, gradient.len() / slide.outputs * slide.length);
    let (mut spread, slabs) = (vec![T::zeroed(); count], WORK.div_ceil(slab_out));
    let pieces = spread
        .chunks_mut(slabs * slab_in)
        .zip(gradient.chunks(slabs * slab_out).zip(winners.chunks(slabs * slab_out)));
    for_each(
        pieces,
        || (),
        |(), (spread, (gradient, winners))| {
            for (spread, (gradient, winners)) in
                spread.chunks_mut(slab_in).zip(gradient.chunks(slab_out).zip(winners.chunks(slab_out)))
            {
                let (mut start, mut column) = (0, 0);
                for (&gradient, winner) in gradient.iter().zip(winners) {
                    // Padding wins only a tie at -inf, which belongs to the window's first real element.
                    let place = start + winner.wide();
                    let place = match place.checked_sub(slide.padding) {
                        Some(place) => place,
                        None => {
                            place + (slide.padding - place).next_multiple_of(slide.dilation) - slide.padding
                        }
                    };
                    if place < slide.length {
                        spread[place * inner + column] += gradient;
                    }
                    (start, column) =
                        if column + 1 == inner { (start + slide.stride, 0) } else { (start, column + 1) };
                }
            }
        },
    );
    to_flex(spread, [count])
}
