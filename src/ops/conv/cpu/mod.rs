//! The kernels on Flex: which algorithm serves which geometry, and what they share.

mod direct;
mod halving;
mod patches;
mod transform;
mod winograd;

use burn::backend::TensorMetadata;
use burn_flex::{Flex, FlexTensor};

use super::{ConvKernels, ConvOps, Geometry};
use crate::ops::gate::Input;
use crate::ops::gate::cpu::{Lanes, power_sums};
use crate::ops::kernel::{Dense, Isa, PAD, filled, for_each, padded, to_flex};

/// The three products of a convolution.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Output,
    InputGradient,
    WeightGradient,
}

pub(crate) fn scratch_bytes(geometry: &Geometry, direction: Direction, threads: usize) -> usize {
    let coarsening = |geometry: &Geometry| match winograd::serves(geometry) {
        true => winograd::scratch_bytes(geometry, false, threads),
        false => direct::coarsen_scratch_bytes(geometry, threads),
    };
    match (direction, geometry.is_transposed) {
        _ if halving::serves(geometry) => {
            halving::scratch_bytes(geometry, matches!(direction, Direction::WeightGradient), threads)
        }
        (Direction::WeightGradient, _) if winograd::serves(geometry) => {
            winograd::scratch_bytes(geometry, true, threads)
        }
        (Direction::WeightGradient, _) => direct::weight_scratch_bytes(geometry, threads),
        (Direction::Output, false) | (Direction::InputGradient, true) => coarsening(geometry),
        _ if is_reversible(geometry) => coarsening(&geometry.reversed()),
        _ => direct::refine_scratch_bytes(geometry, threads),
    }
}

/// Otherwise most taps of the way back would fall on zeros.
fn is_reversible(geometry: &Geometry) -> bool {
    geometry.stride == [1; 3] && geometry.coarse.volume() > 1
}

/// A tensor as its consumer sees it.
struct Reader {
    values: Dense<f32>,
    gate: Option<Lanes>,
}

impl Reader {
    fn plain(tensor: FlexTensor) -> Self {
        Self { values: Dense::new(tensor), gate: None }
    }

    fn gated(Input { raw, coefficients, slope }: Input<Flex>) -> Self {
        Self { values: Dense::new(raw), gate: slope.map(|_| Lanes::new(coefficients, slope)) }
    }

    /// Fills `run` with the values from `offset` on, the first of which is of `channel`.
    #[inline(always)]
    fn read(&self, offset: usize, channel: usize, run: &mut [f32]) {
        let raw = &self.values[offset..][..run.len()];
        match &self.gate {
            Some(gate) => gate.apply(channel, raw, run),
            None => run.copy_from_slice(raw),
        }
    }
}

/// PyTorch's weight, as it applies to a geometry or to its reverse.
#[derive(Clone, Copy)]
struct Weights<'a> {
    values: &'a [f32],
    fine_stride: usize,
    coarse_stride: usize,
    /// Of a mirrored kernel.
    last_tap: Option<usize>,
}

impl<'a> Weights<'a> {
    fn new(values: &'a [f32], geometry: &Geometry) -> Self {
        Self { values, fine_stride: geometry.taps(), coarse_stride: geometry.terms(), last_tap: None }
    }

    fn reversed(self) -> Self {
        let Self { values, fine_stride, coarse_stride, .. } = self;
        Self {
            values,
            fine_stride: coarse_stride,
            coarse_stride: fine_stride,
            last_tap: Some(fine_stride - 1),
        }
    }

    /// Where the weight of coarse channel 0 lies.
    fn offset(&self, tap: usize, fine_channel: usize) -> usize {
        fine_channel * self.fine_stride + self.last_tap.map_or(tap, |last| last - tap)
    }
}

/// The coarse grid from the fine one, or with `refines` the other way. `bias` has the output's channels.
fn product(
    input: &Reader,
    weight: FlexTensor,
    bias: &[f32],
    geometry: &Geometry,
    refines: bool,
) -> FlexTensor {
    let (isa, weight) = (Isa::current(), Dense::<f32>::new(weight));
    let (weights, side) =
        (Weights::new(&weight, geometry), if refines { geometry.fine } else { geometry.coarse });
    let (mut output, mut bias) = (filled(0.0, side.len(geometry.samples)), bias.to_vec());
    bias.resize(padded(side.channels), 0.0);
    if halving::serves(geometry) {
        halving::product(isa, geometry, input, weights, &bias, refines, &mut output);
    } else if refines && !is_reversible(geometry) {
        direct::refine(isa, geometry, input, weights, &bias, &mut output);
    } else {
        let (geometry, weights) =
            if refines { (geometry.reversed(), weights.reversed()) } else { (*geometry, weights) };
        let coarsen = if winograd::serves(&geometry) { winograd::coarsen } else { direct::coarsen };
        coarsen(isa, &geometry, input, weights, &bias, &mut output);
    }
    to_flex(output, side.shape(geometry.samples))
}

/// A weight in PyTorch's order, from the `row` of coarse channels that each tap and fine channel has.
fn in_weight_order<'a>(geometry: &Geometry, row: impl Fn(usize, usize) -> &'a [f32] + Sync) -> Vec<f32> {
    let (taps, terms, mut weight) = (geometry.taps(), geometry.terms(), filled(0.0, geometry.weights()));
    for_each(
        weight.chunks_mut(PAD * terms).enumerate(),
        || (),
        |(), (block, weight)| {
            // A cache line's worth of terms at a time, since the channels' lines may share a cache set.
            for first in (0..terms).step_by(PAD) {
                let rows: [&[f32]; PAD] = std::array::from_fn(|index| {
                    let term = (first + index).min(terms - 1);
                    &row(term % taps, term / taps)[block * PAD..]
                });
                for (channel, weight) in weight.chunks_exact_mut(terms).enumerate() {
                    weight[first..].iter_mut().zip(rows).for_each(|(value, row)| *value = row[channel]);
                }
            }
        },
    );
    weight
}

impl ConvOps for Flex {
    fn gated_conv(
        raw: FlexTensor,
        coefficients: FlexTensor,
        weight: FlexTensor,
        bias: FlexTensor,
        slope: Option<f32>,
        geometry: Geometry,
    ) -> FlexTensor {
        let input = Reader::gated(Input { raw, coefficients, slope });
        product(&input, weight, &Dense::<f32>::new(bias), &geometry, geometry.is_transposed)
    }
}

impl ConvKernels for Flex {
    fn input_gradient(gradient: FlexTensor, weight: FlexTensor, geometry: &Geometry) -> FlexTensor {
        product(&Reader::plain(gradient), weight, &[], geometry, !geometry.is_transposed)
    }

    fn weight_gradient(gradient: FlexTensor, input: Input<Self>, geometry: &Geometry) -> FlexTensor {
        let (input, gradient) = (Reader::gated(input), Reader::plain(gradient));
        let (fine, coarse) = if geometry.is_transposed { (&gradient, &input) } else { (&input, &gradient) };
        let kernel = match geometry {
            _ if winograd::serves(geometry) => winograd::weight_gradient,
            _ if halving::serves(geometry) => halving::weight_gradient,
            _ => direct::weight_gradient,
        };
        to_flex(kernel(Isa::current(), geometry, fine, coarse), [geometry.weights()])
    }

    fn bias_gradient(gradient: FlexTensor) -> FlexTensor {
        let channels = gradient.shape()[4];
        let [sums, _] = power_sums(&Dense::<f32>::new(gradient), channels);
        to_flex(sums.into_iter().map(|sum| sum as f32).collect(), [channels])
    }
}
