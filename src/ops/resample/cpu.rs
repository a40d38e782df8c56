//! The kernels on Flex. Vectors run along the inner axis, and no sum depends on the threads.

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn_flex::{Flex, FlexTensor};

use super::{Reduction, ResampleKernels, Resampling};
use crate::ops::kernel::{Dense, Isa, RUN, dispatch, filled, for_each, parts, to_flex, unfilled};

/// The most values of the inner axis that are worked on at a time.
const BLOCK: usize = 1024;
/// An output with more taps is summed in f64.
const MAX_F32_TAPS: usize = 64;

pub(crate) fn scratch_bytes(threads: usize) -> usize {
    threads * 2 * BLOCK * size_of::<f64>()
}

/// An output position: its place on the outer axis, and on the three mapped ones.
type Place = [usize; 4];

impl Resampling {
    pub(super) fn place(&self, position: usize) -> Place {
        let [_, depth, height, width, _] = self.output_dims();
        let line = position / width;
        [line / height / depth, line / height % depth, line % height, position % width]
    }

    #[inline(always)]
    pub(super) fn advance(&self, place: &mut Place) {
        for axis in (0..4).rev() {
            place[axis] += 1;
            if axis == 0 || place[axis] < self.maps[axis - 1].outputs() {
                return;
            }
            place[axis] = 0;
        }
    }

    /// Gives `visit` each tap's offset in the input and its weight, in row-major order.
    #[inline(always)]
    pub(super) fn for_each_tap(&self, place: Place, mut visit: impl FnMut(usize, f32)) {
        let [depth, height, width] = &self.maps;
        for z in depth.row(place[1]) {
            for y in height.row(place[2]) {
                let line = ((place[0] * depth.inputs + z.index) * height.inputs + y.index) * width.inputs;
                for x in width.row(place[3]) {
                    visit((line + x.index) * self.inner, z.weight * y.weight * x.weight);
                }
            }
        }
    }

    /// `input` starts at the first value of the inner axis that `output` is of. So it does below.
    #[inline(always)]
    fn sum(&self, place: Place, input: &[f32], output: &mut [f32]) {
        output.fill(0.0);
        self.for_each_tap(
            place,
            #[inline(always)]
            |offset, weight| {
                output.iter_mut().zip(&input[offset..]).for_each(|(sum, value)| *sum += weight * value)
            },
        );
    }

    #[inline(always)]
    fn wide_sum(&self, place: Place, input: &[f32], sums: &mut [f64], output: &mut [f32]) {
        let sums = &mut sums[..output.len()];
        sums.fill(0.0);
        self.for_each_tap(
            place,
            #[inline(always)]
            |offset, weight| {
                sums.iter_mut()
                    .zip(&input[offset..])
                    .for_each(|(sum, value)| *sum += f64::from(weight * value))
            },
        );
        output.iter_mut().zip(sums).for_each(|(output, sum)| *output = *sum as f32);
    }

    #[inline(always)]
    fn max(&self, place: Place, input: &[f32], output: &mut [f32]) {
        output.fill(f32::NEG_INFINITY);
        self.for_each_tap(
            place,
            #[inline(always)]
            |offset, _| {
                for (best, &value) in output.iter_mut().zip(&input[offset..]) {
                    *best = if (value > *best) | value.is_nan() { value } else { *best };
                }
            },
        );
    }

    /// Adds one output's `gradient` to its winners, as far as they are among the `own` values of the input.
    #[inline(always)]
    fn scatter(
        &self,
        place: Place,
        input: &[f32],
        gradient: &[f32],
        [best, left]: &mut [[f32; BLOCK]; 2],
        own: &mut Own,
    ) {
        let (best, left) = (&mut best[..gradient.len()], &mut left[..gradient.len()]);
        self.max(place, input, best);
        // What a winner leaves of the gradient for an equal value after it.
        let mut passed_on = 0.0;
        left.copy_from_slice(gradient);
        if self.reduction == Reduction::SharedMax {
            passed_on = 1.0;
            left.fill(0.0);
            self.for_each_tap(place, |offset, _| {
                for ((count, best), value) in left.iter_mut().zip(&*best).zip(&input[offset..]) {
                    *count += f32::from(value == best);
                }
            });
            left.iter_mut().zip(gradient).for_each(|(count, gradient)| *count = gradient / *count);
        }
        self.for_each_tap(
            place,
            #[inline(always)]
            |offset, _| {
                let terms = left.iter_mut().zip(&*best).zip(&input[offset..]);
                let Some(sums) = own.from(offset) else {
                    return terms.for_each(|((left, best), value)| {
                        *left *= if value == best { passed_on } else { 1.0 }
                    });
                };
                for (((left, best), value), sum) in terms.zip(sums) {
                    *sum += if value == best { *left } else { 0.0 };
                    *left *= if value == best { passed_on } else { 1.0 };
                }
            },
        );
    }

    /// The values in a plane of the input, and the planes of its gradient that one piece of work owns.
    pub(super) fn gradient_pieces(&self) -> [usize; 2] {
        let [outer, depth, height, width, inner] = self.input_dims();
        // A piece that ends inside a window repeats that window's work, so only few samples are cut.
        let cuts = parts(rayon::current_num_threads(), outer).min(self.maps[0].outputs());
        [height * width * inner, depth.div_ceil(cuts).max(RUN / 4 / (height * width * inner))]
    }

    /// The output positions that may have a tap in these `planes` of the input, counted through the outer axis.
    pub(super) fn positions_reaching(&self, planes: Range<usize>) -> Range<usize> {
        let ([_, depth, height, width, _], map) = (self.output_dims(), &self.maps[0]);
        let reaches = |output: &usize| {
            map.row(output % depth)
                .iter()
                .any(|tap| planes.contains(&(output / depth * map.inputs + tap.index)))
        };
        let mut outputs =
            (planes.start / map.inputs * depth..planes.end.div_ceil(map.inputs) * depth).filter(reaches);
        let Some(first) = outputs.next() else { return 0..0 };
        first * height * width..(outputs.next_back().unwrap_or(first) + 1) * height * width
    }
}

/// One thread's planes of the input's gradient.
struct Own<'a> {
    values: &'a mut [f32],
    start: usize,
    /// Of the block, on the inner axis.
    column: usize,
}

impl Own<'_> {
    #[inline(always)]
    fn from(&mut self, offset: usize) -> Option<&mut [f32]> {
        let offset = offset.checked_sub(self.start).filter(|&offset| offset < self.values.len())?;
        Some(&mut self.values[offset + self.column..])
    }
}

impl ResampleKernels for Flex {
    fn resample(input: FlexTensor, resampling: Resampling, dims: [usize; 5]) -> FlexTensor {
        let (isa, input, inner) = (Isa::current(), Dense::<f32>::new(input), resampling.inner);
        let taps = resampling.widest();
        let (mut output, positions) = (unfilled(dims.iter().product()), RUN.div_ceil(taps * inner));
        for_each(
            output.chunks_mut(positions * inner).enumerate(),
            || [0.0; BLOCK],
            |sums, (piece, output)| {
                let mut place = resampling.place(piece * positions);
                dispatch!(isa, |_| for output in output.chunks_exact_mut(inner) {
                    for (block, output) in output.chunks_mut(BLOCK).enumerate() {
                        let input = &input[block * BLOCK..];
                        match resampling.reduction {
                            Reduction::Sum if taps <= MAX_F32_TAPS => resampling.sum(place, input, output),
                            Reduction::Sum => resampling.wide_sum(place, input, sums, output),
                            Reduction::Max | Reduction::SharedMax => resampling.max(place, input, output),
                        }
                    }
                    resampling.advance(&mut place);
                });
            },
        );
        to_flex(output, dims)
    }

    fn max_gradient(gradient: FlexTensor, input: FlexTensor, resampling: Resampling) -> FlexTensor {
        let (isa, shape, [gradient, input]) =
            (Isa::current(), input.shape(), [gradient, input].map(Dense::<f32>::new));
        let ([plane, planes], inner) = (resampling.gradient_pieces(), resampling.inner);
        let mut found = filled(0.0, input.len());
        for_each(
            found.chunks_mut(planes * plane).enumerate(),
            || [[0.0; BLOCK]; 2],
            |scratch, (piece, values)| {
                let positions =
                    resampling.positions_reaching(piece * planes..piece * planes + values.len() / plane);
                let mut own = Own { values, start: piece * planes * plane, column: 0 };
                let mut place = resampling.place(positions.start);
                dispatch!(isa, |_| for position in positions {
                    for (block, gradient) in gradient[position * inner..][..inner].chunks(BLOCK).enumerate() {
                        own.column = block * BLOCK;
                        resampling.scatter(place, &input[own.column..], gradient, scratch, &mut own);
                    }
                    resampling.advance(&mut place);
                });
            },
        );
        to_flex(found, shape)
    }
}
