//! A convolution of each channel by itself. Memory bounds it, so each tensor crosses the cache once.
//!
//! A band of lines is copied with its padding, and then every tap is a fixed offset. From coarse to fine, the copy
//! spreads the positions a stride apart with zeros between them, and the kernel is mirrored.

use std::ops::Range;

use super::ranges;
use super::reader::{Reader, Rectangle, Runs, write_positions};
use crate::ops::conv::{Geometry, Side};
use crate::ops::kernel::{
    Prefetch, Scratch, Simd, add_scaled, dispatch, for_each, for_each_then_merge, lanes, padded, workers,
};

/// Neighbouring outputs that are summed together, in registers.
const OUTPUTS: usize = 7;
/// The taps whose gradients are.
const TAPS: usize = 9;
/// About the values of a band's input. With the next band's, they stay in the second cache.
const BAND_VALUES: usize = 1 << 16;
/// The bands are split into about so many pieces of work, whatever the threads.
const PIECES: usize = 32;

/// A product as a walk over bands of its output.
struct Walk {
    /// From the copy to the output, as if that were the coarse side.
    geometry: Geometry,
    input: Side,
    /// From one position of the input to the next, in the copy.
    spread: [usize; 3],
    /// The most lines of the output in a band.
    lines: usize,
    /// The lines and the columns of each plane of the copy.
    copy: [usize; 2],
}

/// Some lines of one plane of the output.
struct Band {
    sample: usize,
    plane: usize,
    lines: Range<usize>,
}

impl Walk {
    fn new(geometry: &Geometry, is_transposed: bool) -> Self {
        let (geometry, spread) = match is_transposed {
            true => (Geometry { stride: [1; 3], ..geometry.reversed() }, geometry.stride),
            false => (*geometry, [1; 3]),
        };
        let reach = |axis: usize, outputs: usize| (outputs - 1) * geometry.stride[axis] + geometry.span(axis);
        let ([_, height, width], pitch) = (geometry.coarse.size, padded(geometry.fine.channels));
        let columns = reach(2, width.next_multiple_of(OUTPUTS));
        let most = (BAND_VALUES / (geometry.kernel[0] * geometry.stride[1] * columns * pitch)).max(4);
        let lines = height.div_ceil(height.div_ceil(most));
        Self { geometry, input: geometry.fine, spread, lines, copy: [reach(1, lines), columns] }
    }

    fn pitch(&self) -> usize {
        padded(self.input.channels)
    }

    fn copy_len(&self) -> usize {
        self.geometry.kernel[0] * self.copy[0] * self.copy[1] * self.pitch()
    }

    /// Of one line of the output, with all that is computed along with it.
    fn line_len(&self) -> usize {
        self.geometry.coarse.size[2].next_multiple_of(OUTPUTS) * self.pitch()
    }

    fn band_count(&self) -> usize {
        let [depth, height, _] = self.geometry.coarse.size;
        self.geometry.samples * depth * height.div_ceil(self.lines)
    }

    fn pieces(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        ranges(0..self.band_count(), self.band_count().div_ceil(PIECES))
    }

    fn band(&self, index: usize) -> Band {
        let [depth, height, _] = self.geometry.coarse.size;
        let (plane, first) =
            (index / height.div_ceil(self.lines), index % height.div_ceil(self.lines) * self.lines);
        Band { sample: plane / depth, plane: plane % depth, lines: first..height.min(first + self.lines) }
    }

    /// A band's positions, counted through the whole output.
    fn positions(&self, band: &Band) -> Range<usize> {
        let [depth, height, width] = self.geometry.coarse.size;
        let line = (band.sample * depth + band.plane) * height;
        (line + band.lines.start) * width..(line + band.lines.end) * width
    }

    /// Of each tap in the copy, from tap 0.
    fn tap_offsets(&self) -> Vec<usize> {
        let Geometry { kernel: [_, height, width], dilation, .. } = self.geometry;
        let line = |tap: usize| tap / width / height * self.copy[0] + tap / width % height * dilation[1];
        (0..self.geometry.taps())
            .map(|tap| (line(tap) * self.copy[1] + tap % width * dilation[2]) * self.pitch())
            .collect()
    }

    /// Gives `visit` each line of a band's copy, with the input's positions on it and the column of the first.
    fn for_each_line(&self, band: &Band, mut visit: impl FnMut(usize, Option<(Runs, usize)>)) {
        let (geometry, Side { size, channels }) = (&self.geometry, self.input);
        let source = |axis: usize, place: isize| {
            let place =
                usize::try_from(place).ok().filter(|place| place.is_multiple_of(self.spread[axis]))?;
            Some(place / self.spread[axis]).filter(|&index| index < size[axis])
        };
        let left = geometry.corner(2, 0);
        let [first, end] = [left, left + self.copy[1] as isize]
            .map(|place| (place.max(0) as usize).div_ceil(self.spread[2]).min(size[2]));
        let column = ((first * self.spread[2]) as isize - left) as usize;
        for tap in 0..geometry.kernel[0] {
            let plane = source(0, geometry.corner(0, band.plane) + (tap * geometry.dilation[0]) as isize);
            for line in 0..(band.lines.len() - 1) * geometry.stride[1] + geometry.span(1) {
                let own = plane.zip(source(1, geometry.corner(1, band.lines.start) + line as isize));
                let start = own.map(|(plane, y)| ((band.sample * size[0] + plane) * size[1] + y) * size[2]);
                let runs =
                    start.map(|start| Runs::of_positions(start + first..start + end, 0..channels, channels));
                visit(tap * self.copy[0] + line, runs.filter(|_| first < end).map(|runs| (runs, column)));
            }
        }
    }

    /// `copy` starts as zeros. The columns that no position lands on stay so.
    fn read(&self, input: &Reader, band: &Band, copy: &mut [f32]) {
        let (pitch, line_len) = (self.pitch(), self.copy[1] * self.pitch());
        self.for_each_line(band, |line, source| {
            let line = &mut copy[line * line_len..][..line_len];
            match source {
                Some((runs, column)) => input.read(runs, &mut line[column * pitch..], self.spread[2] * pitch),
                None => line.fill(0.0),
            }
        });
    }

    fn prefetch(&self, input: &Reader, band: &Band, ahead: &mut Prefetch) {
        self.for_each_line(band, |_, source| {
            source.into_iter().for_each(|(runs, _)| input.prefetch(runs, ahead))
        });
    }
}

/// `[taps, channels]`, mirrored for the way from coarse to fine.
pub(super) fn pack(geometry: &Geometry, weight: &[f32], is_transposed: bool) -> Scratch {
    let (taps, mut packed) = (geometry.taps(), Scratch::zeros(geometry.taps(), geometry.fine.channels));
    for tap in 0..taps {
        let own = weight.iter().skip(if is_transposed { taps - 1 - tap } else { tap }).step_by(taps);
        packed.row_mut(tap).iter_mut().zip(own).for_each(|(to, from)| *to = *from);
    }
    packed
}

pub(super) fn product(
    geometry: &Geometry,
    input: &Reader,
    weights: &Scratch,
    bias: &[f32],
    is_transposed: bool,
    mut output: &mut [f32],
) {
    let (walk, channels) = (Walk::new(geometry, is_transposed), geometry.fine.channels);
    let (offsets, pitch, [_, stride, step]) = (walk.tap_offsets(), walk.pitch(), walk.geometry.stride);
    let pieces = walk.pieces().map(|bands| {
        let [first, last] = [bands.start, bands.end - 1].map(|band| walk.positions(&walk.band(band)));
        (
            bands,
            output.split_off_mut(..(last.end - first.start) * channels).expect("the bands tile the output"),
        )
    });
    let scratch =
        || (Scratch::zeros(1, walk.copy_len()), Scratch::zeros(1, walk.line_len()), Prefetch::default());
    for_each(pieces, scratch, |(copy, sums, ahead), (bands, mut rest)| {
        for index in bands.clone() {
            let (band, copy, sums) = (walk.band(index), copy.values_mut(), sums.values_mut());
            let output =
                rest.split_off_mut(..walk.positions(&band).len() * channels).expect("a piece has its bands");
            walk.read(input, &band, copy);
            ahead.clear();
            if index + 1 < bands.end {
                walk.prefetch(input, &walk.band(index + 1), ahead);
            }
            ahead.spread_over(band.lines.len() * walk.line_len());
            for (line, output) in output.chunks_exact_mut(walk.geometry.coarse.size[2] * channels).enumerate()
            {
                let line = &copy[line * stride * walk.copy[1] * pitch..];
                dispatch!(input.isa, |simd| for first in (0..walk.line_len()).step_by(OUTPUTS * pitch) {
                    for channel in (0..pitch).step_by(lanes(simd)) {
                        ahead.advance(OUTPUTS * lanes(simd));
                        let mut totals = [simd.load(&bias[channel..]); OUTPUTS];
                        for (tap, offset) in offsets.iter().enumerate() {
                            let weight = simd.load(&weights.values()[tap * weights.pitch() + channel..]);
                            let values = simd.load_spaced::<OUTPUTS>(
                                &line[first * step + offset + channel..],
                                step * pitch,
                            );
                            for (total, value) in totals.iter_mut().zip(values) {
                                *total = simd.mul_add(weight, value, *total);
                            }
                        }
                        for (place, total) in totals.into_iter().enumerate() {
                            simd.store(&mut sums[first + place * pitch + channel..], total);
                        }
                    }
                });
                write_positions(sums, channels, output);
            }
        }
    });
}

/// Zeros of `[taps, channels]`.
pub(super) fn weight_sums(geometry: &Geometry) -> Vec<Scratch> {
    vec![Scratch::zeros(geometry.taps(), geometry.fine.channels)]
}

pub(super) fn add_weight_sums(geometry: &Geometry, fine: &Reader, coarse: &Reader, totals: &mut [Scratch]) {
    let (walk, side) = (Walk::new(geometry, false), geometry.coarse);
    let (offsets, pitch, [_, stride, step]) = (walk.tap_offsets(), walk.pitch(), geometry.stride);
    let rectangle = |band: &Band, lines: Range<usize>| Rectangle {
        sample: band.sample,
        plane: band.plane as isize,
        lines: lines.start as isize..lines.end as isize,
        columns: 0..side.size[2] as isize,
    };
    let scratch = || {
        let [copy, factors] = [walk.copy_len(), walk.line_len()].map(|len| Scratch::zeros(1, len));
        (copy, factors, weight_sums(geometry).remove(0), Prefetch::default())
    };
    for_each_then_merge(
        walk.pieces(),
        scratch,
        |(copy, factors, sums, ahead), bands| {
            sums.clear(offsets.len());
            for index in bands.clone() {
                let (band, copy, factors) = (walk.band(index), copy.values_mut(), factors.values_mut());
                walk.read(fine, &band, copy);
                ahead.clear();
                if let Some(next) = (index + 1 < bands.end).then(|| walk.band(index + 1)) {
                    walk.prefetch(fine, &next, ahead);
                    coarse.prefetch_rectangle(side, &rectangle(&next, next.lines.clone()), ahead);
                }
                ahead.spread_over(walk.positions(&band).len() * pitch * offsets.len().div_ceil(TAPS));
                for (line, y) in band.lines.clone().enumerate() {
                    coarse.read_rectangle(side, &rectangle(&band, y..y + 1), factors);
                    let line = &copy[line * stride * walk.copy[1] * pitch..];
                    dispatch!(fine.isa, |simd| for channel in (0..pitch).step_by(lanes(simd)) {
                        for (first, offsets) in (0..).step_by(TAPS).zip(offsets.chunks(TAPS)) {
                            let factors = &factors[channel..side.size[2] * pitch];
                            let found = tap_sums(
                                simd,
                                &line[channel..],
                                offsets,
                                factors,
                                [step * pitch, pitch],
                                ahead,
                            );
                            for (tap, term) in (first..first + offsets.len()).zip(found) {
                                let sum = &mut sums.padded_row_mut(tap)[channel..];
                                simd.store(sum, simd.add(simd.load(sum), term));
                            }
                        }
                    });
                }
            }
        },
        |(_, _, sums, _)| add_scaled(fine.isa, totals[0].values_mut(), 1.0, sums.values()),
    );
}

/// For one vector of channels and each of some taps, the sum along a line of the copy's values times the `factors`.
#[inline(always)]
fn tap_sums<S: Simd>(
    simd: S,
    line: &[f32],
    offsets: &[usize],
    factors: &[f32],
    [line_step, factor_step]: [usize; 2],
    ahead: &mut Prefetch,
) -> [S::Vector; TAPS] {
    let offsets: [_; TAPS] = std::array::from_fn(|tap| offsets[tap.min(offsets.len() - 1)]);
    let mut sums = [simd.splat(0.0); TAPS];
    for (position, factors) in factors.chunks(factor_step).enumerate() {
        ahead.advance(S::LANES);
        let (factor, values) = (simd.load(factors), simd.load_listed(&line[position * line_step..], offsets));
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum = simd.mul_add(factor, value, *sum);
        }
    }
    sums
}

pub(super) fn weight_gradient(geometry: &Geometry, sums: &[Scratch]) -> Vec<f32> {
    let taps = geometry.taps();
    (0..geometry.weights()).map(|index| sums[0].row(index % taps)[index / taps]).collect()
}

pub(super) fn scratch_bytes(geometry: &Geometry, is_transposed: bool, threads: usize) -> [usize; 2] {
    let (walk, weights) =
        (Walk::new(geometry, is_transposed), Scratch::bytes(geometry.taps(), geometry.fine.channels));
    let each = Scratch::bytes(1, walk.copy_len()) + Scratch::bytes(1, walk.line_len()) + weights;
    [weights, workers(threads, walk.pieces().len()) * each]
}
