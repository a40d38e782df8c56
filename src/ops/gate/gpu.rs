//! The gate's kernels on a GPU.

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::gradient::{Input, Measured};
use super::{GateKernels, GateOps};
use crate::ops::gpu::sums::{Sums, Term};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch, unwrap, wrap};

/// The distance from the mean, and `u`.
#[cube]
pub(in crate::ops) fn normalised(raw: f32, gate: &[f32], channel: usize, channels: usize) -> (f32, f32) {
    let centred = raw - gate[channel];
    (centred, centred * gate[channels + channel] + gate[2 * channels + channel])
}

#[cube]
pub(in crate::ops) fn gated(raw: f32, gate: &[f32], channel: usize, channels: usize, slope: f32) -> f32 {
    let (_, u) = normalised(raw, gate, channel, channels);
    select(u > 0.0, u, u * slope)
}

/// The coefficients of a gate that only subtracts `mean`, if its slope is 1.
pub(in crate::ops) fn centring(mean: Tensor<1>) -> CubeTensor {
    let zeros = mean.zeros_like();
    unwrap(Tensor::cat(vec![mean, zeros.ones_like(), zeros.clone(), zeros], 0))
}

/// The coefficients, the slope and the channels. No gate is one that changes nothing.
fn resolved(coefficients: CubeTensor, slope: Option<f32>) -> (CubeTensor, f32, usize) {
    let channels = coefficients.shape()[1];
    match slope {
        Some(slope) => (coefficients.dense(), slope, channels),
        None => (centring(wrap(coefficients.zeros(channels, DType::F32))), 1.0, channels),
    }
}

impl GateOps for Cube {
    fn activate(raw: CubeTensor, coefficients: CubeTensor, slope: Option<f32>) -> CubeTensor {
        let (raw, (gate, slope, channels)) = (raw.own(), resolved(coefficients, slope));
        launch!(apply[raw, raw.len()](raw.arg(), gate.arg(), raw.len(), channels, slope));
        raw
    }

    fn squared_error(
        raw: CubeTensor,
        coefficients: CubeTensor,
        target: CubeTensor,
        slope: Option<f32>,
    ) -> CubeTensor {
        let [sum, _] = Self::differences(Input { raw, coefficients, slope }, target);
        sum
    }

    /// Squares are taken about a first, rough mean, so that they do not cancel.
    fn moments(raw: CubeTensor, rows: Range<usize>) -> CubeTensor {
        let (channels, raw, count) = (raw.shape()[4], raw.dense(), rows.len() as f32);
        let own = || Sums::of(&raw, rows.start * channels, [1, rows.len(), channels]);
        let rough = unwrap(wrap::<1>(own().total()) / count);
        let sums = Sums { term: Term::Centred, gate: Some((&rough, 1.0)), ..own() }.total();
        launch!(refine[sums, channels](sums.arg(), rough.arg(), channels, count));
        sums.shaped([2, channels])
    }
}

impl GateKernels for Cube {
    fn differences(input: Input<Self>, target: CubeTensor) -> [CubeTensor; 2] {
        let (raw, target, (gate, slope, channels)) =
            (input.raw.dense(), target.own(), resolved(input.coefficients, input.slope));
        launch!(subtract[raw, raw.len()](raw.arg(), gate.arg(), target.arg(), raw.len(), channels, slope));
        [Sums { term: Term::Squares, ..Sums::of(&target, 0, [1, target.len(), 1]) }.total(), target]
    }

    fn gate_backward(
        input: Input<Self>,
        gradient: CubeTensor,
        factor: Option<CubeTensor>,
    ) -> [CubeTensor; 2] {
        let (raw, gradient, (gate, slope, channels)) =
            (input.raw.dense(), gradient.own(), resolved(input.coefficients, input.slope));
        let (len, factor) = (
            raw.len(),
            factor.map_or_else(
                || unwrap(Tensor::<1>::ones([1], &wrap::<5>(raw.clone()).device())),
                Buffer::dense,
            ),
        );
        let passed = Sums::of(&raw, 0, [1, len / channels, channels]);
        let sums =
            Sums { term: Term::Passed, gate: Some((&gate, slope)), gradient: Some(&gradient), ..passed }
                .total();
        let of_gate = raw.empty([4, channels], DType::F32);
        launch!(go_back[raw, len](raw.arg(), gate.arg(), sums.arg(), factor.arg(), gradient.arg(), of_gate.arg(), len, channels, slope));
        [gradient, of_gate]
    }

    fn moments_backward(saved: Measured<Self>, gradient: CubeTensor) -> CubeTensor {
        let ([raw, moments, gradient], rows) =
            ([saved.raw, saved.moments, gradient].map(Buffer::dense), saved.rows);
        let (found, channels) = (raw.empty(raw.shape(), DType::F32), moments.shape()[1]);
        launch!(spread[raw, raw.len()](raw.arg(), moments.arg(), gradient.arg(), found.arg(), raw.len(), channels, rows.start, rows.end));
        found
    }
}

#[cube(launch)]
fn apply(values: &mut [f32], gate: &[f32], len: usize, channels: usize, slope: f32) {
    if ABSOLUTE_POS < len {
        values[ABSOLUTE_POS] = gated(values[ABSOLUTE_POS], gate, ABSOLUTE_POS % channels, channels, slope);
    }
}

#[cube(launch)]
fn subtract(raw: &[f32], gate: &[f32], target: &mut [f32], len: usize, channels: usize, slope: f32) {
    if ABSOLUTE_POS < len {
        target[ABSOLUTE_POS] =
            gated(raw[ABSOLUTE_POS], gate, ABSOLUTE_POS % channels, channels, slope) - target[ABSOLUTE_POS];
    }
}

/// From sums about the rough mean to the mean and the squares about it.
#[cube(launch)]
fn refine(sums: &mut [f32], rough: &[f32], channels: usize, count: f32) {
    if ABSOLUTE_POS < channels {
        let rest = sums[ABSOLUTE_POS];
        sums[ABSOLUTE_POS] = rough[ABSOLUTE_POS] + rest / count;
        sums[channels + ABSOLUTE_POS] = (sums[channels + ABSOLUTE_POS] - rest * rest / count).abs();
    }
}

/// Turns `gradient` into that of `raw`. The first row's units also write that of the coefficients.
#[cube(launch)]
fn go_back(
    raw: &[f32],
    gate: &[f32],
    sums: &[f32],
    factor: &[f32],
    gradient: &mut [f32],
    of_gate: &mut [f32],
    len: usize,
    channels: usize,
    slope: f32,
) {
    let (index, channel) = (ABSOLUTE_POS, ABSOLUTE_POS % channels);
    if index >= len {
        terminate!();
    }
    let (of_shift, of_scale) = (sums[channel] * factor[0], sums[channels + channel] * factor[0]);
    let (scale, precision) = (gate[channels + channel], gate[3 * channels + channel]);
    let (centred, u) = normalised(raw[index], gate, channel, channels);
    // What BatchNorm's own mean and variance take away. Given statistics have a precision of 0.
    let own = select(precision == 0.0, 0.0f32, of_shift + centred * precision * of_scale)
        / f32::cast_from(len / channels);
    gradient[index] = scale * (gradient[index] * factor[0] * select(u > 0.0, 1.0f32, slope) - own);
    if index < channels {
        of_gate[channel] = -of_shift * scale;
        of_gate[channels + channel] = of_scale;
        of_gate[2 * channels + channel] = of_shift;
        of_gate[3 * channels + channel] = 0.0;
    }
}

#[cube(launch)]
fn spread(
    raw: &[f32],
    moments: &[f32],
    gradient: &[f32],
    found: &mut [f32],
    len: usize,
    channels: usize,
    from: usize,
    to: usize,
) {
    let (row, channel) = (ABSOLUTE_POS / channels, ABSOLUTE_POS % channels);
    if ABSOLUTE_POS < len {
        let of_squares = 2.0 * gradient[channels + channel] * (raw[ABSOLUTE_POS] - moments[channel]);
        found[ABSOLUTE_POS] = select(
            row >= from && row < to,
            of_squares + gradient[channel] / f32::cast_from(to - from),
            0.0f32,
        );
    }
}
