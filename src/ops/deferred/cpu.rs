//! The deferred norm's kernels. A tensor is walked as one flat run against coefficients that repeat with the
//! channels, so that two channels fill the vectors as well as 256 do.

use burn::backend::TensorMetadata;
use burn_flex::{Flex, FlexTensor};

use super::{Activation, DeferredKernels, DeferredOps, ResidualKernels};
use crate::ops::kernel::{
    Dense, Isa, Simd, dispatch, for_each, overwrite, prefetch_beyond, to_flex, unfilled, workers,
};
use crate::size::FLOAT;

/// Whatever the threads, so that sums round alike.
const PIECES: usize = 64;
/// Fewer values are not worth another thread.
const SMALLEST_PIECE: usize = 1 << 15;
/// The most values that one turn of an inner loop covers.
const RUN: usize = 256;

/// The values after which the coefficients start again: whole rows.
fn period(channels: usize) -> usize {
    RUN.next_multiple_of(channels)
}

fn piece_len(len: usize, channels: usize) -> usize {
    len.div_ceil(PIECES).max(SMALLEST_PIECE).next_multiple_of(period(channels))
}

/// The runs of a piece of this length: where each starts in the piece, and its place in the period.
#[inline(always)]
fn runs(len: usize, period: usize) -> impl Iterator<Item = (std::ops::Range<usize>, usize)> {
    let (mut first, mut place) = (0, 0);
    std::iter::from_fn(move || {
        let run = (first..len.min(first + RUN.min(period - place)), place);
        (first, place) = (run.0.end, if place + RUN < period { place + RUN } else { 0 });
        (!run.0.is_empty()).then_some(run)
    })
}

/// A period that may start at any channel.
fn repeated(row: &[f32]) -> Vec<f32> {
    row.repeat(period(row.len()) / row.len() + 1)
}

pub(crate) fn scratch_bytes(channels: usize, threads: usize) -> usize {
    let sums = 2 * (PIECES * channels + workers(threads, PIECES) * period(channels));
    sums * size_of::<f64>() + 2 * lanes_bytes(channels)
}

/// Of the coefficients, as a kernel reads them.
pub(crate) fn lanes_bytes(channels: usize) -> usize {
    4 * (period(channels) + channels) * FLOAT
}

/// The norm and activation, ready to be applied to any run of a tensor.
pub(in crate::ops) struct Lanes {
    mean: Vec<f32>,
    scale: Vec<f32>,
    shift: Vec<f32>,
    activation: Activation,
    channels: usize,
}

/// The same for one vector of channels. It rounds as [`Lanes`] does.
pub(in crate::ops) struct VectorNormAct<S: Simd> {
    simd: S,
    mean: S::Vector,
    scale: S::Vector,
    shift: S::Vector,
    slope: S::Vector,
    ceiling: S::Vector,
}

impl<S: Simd> VectorNormAct<S> {
    #[inline(always)]
    pub(in crate::ops) fn apply(&self, raw: S::Vector) -> S::Vector {
        let Self { simd, mean, scale, shift, slope, ceiling } = *self;
        let u = simd.add(simd.mul(simd.sub(raw, mean), scale), shift);
        let capped = simd.select(simd.less(ceiling, u), ceiling, u);
        simd.select(simd.less(simd.splat(0.0), u), capped, simd.mul(u, slope))
    }
}

impl Activation {
    #[inline(always)]
    fn of(self, u: f32) -> f32 {
        let capped = if self.ceiling < u { self.ceiling } else { u };
        if u > 0.0 { capped } else { u * self.slope }
    }

    /// The gradient of `u`, from that of the output.
    #[inline(always)]
    fn pass(self, u: f32, gradient: f32) -> f32 {
        let above = if u < self.ceiling { 1.0 } else { 0.0 };
        gradient * if u > 0.0 { above } else { self.slope }
    }
}

impl Lanes {
    /// Without an activation, the identity.
    pub(in crate::ops) fn new(coefficients: FlexTensor, activation: Option<Activation>) -> Self {
        let coefficients = Dense::<f32>::new(coefficients);
        let channels = coefficients.shape()[1];
        let [mean, scale, shift] = [0, 1, 2].map(|row| repeated(&coefficients[row * channels..][..channels]));
        let scale = if activation.is_some() { scale } else { vec![1.0; scale.len()] };
        let activation = activation.unwrap_or(Activation::IDENTITY);
        Self { mean, scale, shift, activation, channels }
    }

    /// From `channel` on, which may lie up to 240 past the last.
    #[inline(always)]
    pub(in crate::ops) fn vector<S: Simd>(&self, simd: S, channel: usize) -> VectorNormAct<S> {
        VectorNormAct {
            simd,
            mean: simd.load(&self.mean[channel..]),
            scale: simd.load(&self.scale[channel..]),
            shift: simd.load(&self.shift[channel..]),
            slope: simd.splat(self.activation.slope),
            ceiling: simd.splat(self.activation.ceiling),
        }
    }

    /// For each of a run of `raw` values from a `place` in the period on: its distance from the mean, and `u`.
    #[inline(always)]
    fn normalise<'a>(&'a self, place: usize, raw: &'a [f32]) -> impl Iterator<Item = (f32, f32)> + 'a {
        let affine = self.scale[place..].iter().zip(&self.shift[place..]);
        raw.iter().zip(&self.mean[place..]).zip(affine).map(|((raw, mean), (scale, shift))| {
            let centred = raw - mean;
            (centred, centred * scale + shift)
        })
    }

    #[inline(always)]
    fn activated<'a>(&'a self, place: usize, raw: &'a [f32]) -> impl Iterator<Item = f32> + 'a {
        let activation = self.activation;
        self.normalise(place, raw).map(move |(_, u)| activation.of(u))
    }

    /// For each value, its distance from the mean and the gradient of `u`.
    #[inline(always)]
    fn passed<'a>(
        &'a self,
        place: usize,
        raw: &'a [f32],
        gradient: &'a [f32],
    ) -> impl Iterator<Item = (f32, f32)> {
        let (terms, activation) = (self.normalise(place, raw).zip(gradient), self.activation);
        terms.map(move |((centred, u), &gradient)| (centred, activation.pass(u, gradient)))
    }
}

/// Makes a tensor from `first` and any `second` of the same shape, in the place of `first` unless someone else holds
/// it. `change` gets a run's place in the period, its values in both, and its output.
fn sweep(
    first: FlexTensor,
    second: Option<FlexTensor>,
    channels: usize,
    change: impl Fn(usize, [&[f32]; 2], &mut [f32]) + Sync,
) -> FlexTensor {
    let (shape, second) = (first.shape(), second.map(Dense::<f32>::new));
    let (piece, period) = (piece_len(shape.num_elements(), channels), period(channels));
    let walk = |output: &mut [f32], first: Option<&[f32]>| {
        for_each(
            output.chunks_mut(piece).enumerate(),
            || [0.0; RUN],
            |copy, (index, output)| {
                for (run, place) in runs(output.len(), period) {
                    let (whole, output) =
                        (index * piece + run.start..index * piece + run.end, &mut output[run]);
                    let first = match first {
                        Some(first) => &first[whole.clone()],
                        None => {
                            copy[..output.len()].copy_from_slice(output);
                            &copy[..output.len()]
                        }
                    };
                    let second = second.as_ref().map_or(&[][..], |second| &second[whole]);
                    [first, second, output].into_iter().for_each(prefetch_beyond);
                    change(place, [first, second], output);
                }
            },
        );
    };
    if first.is_unique() {
        return overwrite(first, |values| walk(values, None));
    }
    let mut output = unfilled(shape.num_elements());
    walk(&mut output, Some(&Dense::new(first)));
    to_flex(output, shape)
}

/// Two sums for each channel, over tensors of one shape. `add` gets a run's place in the period and its values, and
/// adds their terms to the sums of those places.
fn channel_sums<const N: usize>(
    tensors: [&[f32]; N],
    channels: usize,
    add: impl Fn(usize, [&[f32]; N], [&mut [f64]; 2]) + Sync,
) -> [Vec<f64>; 2] {
    let fold = |rows: &[f64], width: usize, total: &mut [f64]| {
        rows.chunks(width).for_each(|row| total.iter_mut().zip(row).for_each(|(total, term)| *total += term));
    };
    let (len, piece, period) = (tensors[0].len(), piece_len(tensors[0].len(), channels), period(channels));
    let mut by_piece = vec![0.0; len.div_ceil(piece) * 2 * channels];
    let lanes = || [(); 2].map(|()| vec![0.0; period]);
    for_each(by_piece.chunks_mut(2 * channels).enumerate(), lanes, |sums, (index, found)| {
        for (run, place) in runs(piece.min(len - index * piece), period) {
            let values = tensors.map(|tensor| &tensor[index * piece..][run.clone()]);
            values.into_iter().for_each(prefetch_beyond);
            add(place, values, sums.each_mut().map(|sums| &mut sums[place..]));
        }
        for (lanes, found) in sums.iter_mut().zip(found.chunks_mut(channels)) {
            fold(lanes, channels, found);
            lanes.fill(0.0);
        }
    });
    let mut first = vec![0.0; 2 * channels];
    fold(&by_piece, 2 * channels, &mut first);
    let second = first.split_off(channels);
    [first, second]
}

/// Each channel's sum and sum of squares.
pub(in crate::ops) fn power_sums(values: &[f32], channels: usize) -> [Vec<f64>; 2] {
    let isa = Isa::current();
    channel_sums([values], channels, |_, [run], [sums, squares]| {
        dispatch!(isa, |_| for ((&value, sum), square) in run.iter().zip(sums).zip(squares) {
            let value = f64::from(value);
            (*sum, *square) = (*sum + value, *square + value * value);
        });
    })
}

impl DeferredOps for Flex {
    fn activate(raw: FlexTensor, coefficients: FlexTensor, activation: Option<Activation>) -> FlexTensor {
        let (isa, lanes) = (Isa::current(), Lanes::new(coefficients, activation));
        sweep(raw, None, lanes.channels, |place, [raw, _], output| {
            dispatch!(isa, |_| for (output, value) in output.iter_mut().zip(lanes.activated(place, raw)) {
                *output = value;
            });
        })
    }
}

impl ResidualKernels for Flex {
    fn activated_sum(
        left: FlexTensor,
        left_coefficients: FlexTensor,
        right: FlexTensor,
        right_coefficients: FlexTensor,
        activations: [Option<Activation>; 2],
    ) -> FlexTensor {
        let (isa, first) = (Isa::current(), Lanes::new(left_coefficients, activations[0]));
        let second = Lanes::new(right_coefficients, activations[1]);
        sweep(left, Some(right), first.channels, |place, [left, right], output| {
            let terms = first.activated(place, left).zip(second.activated(place, right));
            dispatch!(isa, |_| for (output, (left, right)) in output.iter_mut().zip(terms) {
                *output = left + right;
            });
        })
    }
}

impl DeferredKernels for Flex {
    fn moments(raw: FlexTensor) -> FlexTensor {
        let (channels, raw) = (raw.shape()[4], Dense::<f32>::new(raw));
        let ([sums, squares], count) = (power_sums(&raw, channels), (raw.len() / channels) as f64);
        // Unlike `max`, `clamp` keeps a NaN.
        let spread = |(sum, squares): (&f64, f64)| (squares - sum * sum / count).clamp(0.0, f64::INFINITY);
        let both = sums.iter().map(|sum| sum / count).chain(sums.iter().zip(squares).map(spread));
        to_flex(both.map(|value| value as f32).collect(), [2, channels])
    }

    fn difference(
        raw: FlexTensor,
        coefficients: FlexTensor,
        target: FlexTensor,
        activation: Option<Activation>,
    ) -> FlexTensor {
        let (isa, lanes) = (Isa::current(), Lanes::new(coefficients, activation));
        sweep(target, Some(raw), lanes.channels, |place, [target, raw], output| {
            let terms = lanes.activated(place, raw).zip(target);
            dispatch!(isa, |_| for (output, (value, target)) in output.iter_mut().zip(terms) {
                *output = value - target;
            });
        })
    }

    fn gradient_sums(
        raw: FlexTensor,
        coefficients: FlexTensor,
        gradient: FlexTensor,
        activation: Option<Activation>,
    ) -> FlexTensor {
        let (isa, lanes) = (Isa::current(), Lanes::new(coefficients, activation));
        let [raw, gradient] = [raw, gradient].map(Dense::<f32>::new);
        let both =
            channel_sums([&raw, &gradient], lanes.channels, |place, [raw, gradient], [sums, products]| {
                let terms = lanes.passed(place, raw, gradient).zip(sums.iter_mut().zip(products));
                dispatch!(isa, |_| for ((centred, of_u), (sum, product)) in terms {
                    (*sum, *product) = (*sum + f64::from(of_u), *product + f64::from(of_u * centred));
                });
            });
        to_flex(both.iter().flatten().map(|&sum| sum as f32).collect(), [2, lanes.channels])
    }

    fn raw_gradient(
        raw: FlexTensor,
        coefficients: FlexTensor,
        gradient: FlexTensor,
        correction: FlexTensor,
        activation: Option<Activation>,
    ) -> FlexTensor {
        let (isa, lanes, correction) =
            (Isa::current(), Lanes::new(coefficients, activation), Dense::<f32>::new(correction));
        let [offsets, tilts] =
            [0, 1].map(|row| repeated(&correction[row * lanes.channels..][..lanes.channels]));
        sweep(gradient, Some(raw), lanes.channels, |place, [gradient, raw], output| {
            let by_channel = offsets[place..].iter().zip(&tilts[place..]).zip(&lanes.scale[place..]);
            let terms = output.iter_mut().zip(lanes.passed(place, raw, gradient)).zip(by_channel);
            dispatch!(isa, |_| for ((output, (centred, of_u)), ((offset, tilt), scale)) in terms {
                *output = scale * (of_u - offset - centred * tilt);
            });
        })
    }
}
