//! The deferred norm's kernels on a GPU.

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::{Activation, DeferredKernels, DeferredOps, ResidualKernels};
use crate::ops::gpu::norm::{Formula, per_channel};
use crate::ops::gpu::sums::{self, Sums, Term};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch, unwrap, wrap};

/// Dense coefficients and a slope, if the values have a norm.
pub(in crate::ops) type NormAct = Option<(CubeTensor, f32)>;

/// # Panics
/// If the activation has a ceiling, which only the CPU's kernels apply.
pub(in crate::ops) fn norm_act(coefficients: &CubeTensor, activation: Option<Activation>) -> NormAct {
    let activation = activation?;
    assert_eq!(activation, Activation::leaky(activation.slope), "a GPU's kernels apply no ceiling");
    Some((coefficients.clone().dense(), activation.slope))
}

/// The distance from the mean, and `u`.
#[cube]
pub(in crate::ops) fn normalised(raw: f32, norm_act: &[f32], channel: usize, channels: usize) -> (f32, f32) {
    let centred = raw - norm_act[channel];
    (centred, centred * norm_act[channels + channel] + norm_act[2 * channels + channel])
}

#[cube]
pub(in crate::ops) fn deferred(
    raw: f32,
    norm_act: &[f32],
    channel: usize,
    channels: usize,
    slope: f32,
) -> f32 {
    let (_, u) = normalised(raw, norm_act, channel, channels);
    select(u > 0.0, u, u * slope)
}

/// The coefficients of a norm that only subtracts `mean`, if its slope is 1.
pub(in crate::ops) fn centring(mean: Tensor<1>) -> CubeTensor {
    unwrap(per_channel(Formula::Centring, [&mean], [0.0; 2]))
}

/// The activation's output, beside the dense `raw` values.
pub(in crate::ops) fn activated_copy(raw: &CubeTensor, norm_act: &CubeTensor, slope: f32) -> CubeTensor {
    let values = raw.empty([raw.len()], DType::F32);
    launch!(apply[raw, raw.len()](raw.arg(), norm_act.arg(), values.arg(), raw.len(), norm_act.len() / 3, slope));
    values
}

/// The coefficients, the slope and the channels. Without a norm they change nothing.
fn resolved(coefficients: CubeTensor, activation: Option<Activation>) -> (CubeTensor, f32, usize) {
    let channels = coefficients.shape()[1];
    let identity = || (centring(wrap(coefficients.zeros(channels, DType::F32))), 1.0);
    let (coefficients, slope) = norm_act(&coefficients, activation).unwrap_or_else(identity);
    (coefficients, slope, channels)
}

impl DeferredOps for Cube {
    fn activate(raw: CubeTensor, coefficients: CubeTensor, activation: Option<Activation>) -> CubeTensor {
        let (raw, (norm_act, slope, channels)) = (raw.dense(), resolved(coefficients, activation));
        let (values, result) = raw.overwritten(0);
        launch!(apply[raw, raw.len()](raw.arg(), norm_act.arg(), result, raw.len(), channels, slope));
        values
    }
}

impl ResidualKernels for Cube {
    fn activated_sum(
        left: CubeTensor,
        left_coefficients: CubeTensor,
        right: CubeTensor,
        right_coefficients: CubeTensor,
        activations: [Option<Activation>; 2],
    ) -> CubeTensor {
        let (channels, [left, right]) = (left.shape()[4], [left, right].map(Buffer::dense));
        let (of_left, left_slope) =
            norm_act(&left_coefficients, activations[0]).unwrap_or((left_coefficients, 1.0));
        let (of_right, right_slope) =
            norm_act(&right_coefficients, activations[1]).unwrap_or((right_coefficients, 1.0));
        let ((sum, result), [left_has_norm, right_has_norm]) =
            (left.overwritten(0), activations.map(|activation| activation.is_some()));
        launch!(add_activated[left, left.len()](left.arg(), of_left.arg(), right.arg(), of_right.arg(), result, left.len(), channels, left_slope, right_slope, left_has_norm, right_has_norm));
        sum
    }
}

impl DeferredKernels for Cube {
    fn moments(raw: CubeTensor) -> CubeTensor {
        let (channels, raw) = (raw.shape()[4], raw.dense());
        sums::moments(&raw, [raw.len() / channels, channels])
    }

    fn difference(
        raw: CubeTensor,
        coefficients: CubeTensor,
        target: CubeTensor,
        activation: Option<Activation>,
    ) -> CubeTensor {
        let (raw, target, (norm_act, slope, channels)) =
            (raw.dense(), target.dense(), resolved(coefficients, activation));
        let (difference, result) = target.overwritten(2);
        launch!(subtract[raw, raw.len()](raw.arg(), norm_act.arg(), target.arg(), result, raw.len(), channels, slope));
        difference
    }

    fn gradient_sums(
        raw: CubeTensor,
        coefficients: CubeTensor,
        gradient: CubeTensor,
        activation: Option<Activation>,
    ) -> CubeTensor {
        let (raw, gradient, (norm_act, slope, channels)) =
            (raw.dense(), gradient.dense(), resolved(coefficients, activation));
        let all = Sums::of(&raw, 0, [1, raw.len() / channels, channels]);
        let passed =
            Sums { term: Term::Passed, norm_act: Some((&norm_act, slope)), gradient: Some(&gradient), ..all };
        passed.total().shaped([2, channels])
    }

    fn raw_gradient(
        raw: CubeTensor,
        coefficients: CubeTensor,
        gradient: CubeTensor,
        correction: CubeTensor,
        activation: Option<Activation>,
    ) -> CubeTensor {
        let (raw, gradient, correction) = (raw.dense(), gradient.dense(), correction.dense());
        let (len, (norm_act, slope, channels)) = (raw.len(), resolved(coefficients, activation));
        let (of_raw, result) = gradient.overwritten(3);
        launch!(go_back[raw, len](raw.arg(), norm_act.arg(), correction.arg(), gradient.arg(), result, len, channels, slope));
        of_raw
    }
}

#[cube(launch)]
fn add_activated(
    left: &[f32],
    of_left: &[f32],
    right: &[f32],
    of_right: &[f32],
    sum: &mut [f32],
    len: usize,
    channels: usize,
    left_slope: f32,
    right_slope: f32,
    #[comptime] left_has_norm: bool,
    #[comptime] right_has_norm: bool,
) {
    if ABSOLUTE_POS < len {
        let (mut first, mut second, channel) =
            (left[ABSOLUTE_POS], right[ABSOLUTE_POS], ABSOLUTE_POS % channels);
        if left_has_norm {
            first = deferred(first, of_left, channel, channels, left_slope);
        }
        if right_has_norm {
            second = deferred(second, of_right, channel, channels, right_slope);
        }
        sum[ABSOLUTE_POS] = first + second;
    }
}

#[cube(launch)]
fn subtract(
    raw: &[f32],
    norm_act: &[f32],
    target: &[f32],
    difference: &mut [f32],
    len: usize,
    channels: usize,
    slope: f32,
) {
    if ABSOLUTE_POS < len {
        difference[ABSOLUTE_POS] =
            deferred(raw[ABSOLUTE_POS], norm_act, ABSOLUTE_POS % channels, channels, slope)
                - target[ABSOLUTE_POS];
    }
}

#[cube(launch)]
fn apply(raw: &[f32], norm_act: &[f32], values: &mut [f32], len: usize, channels: usize, slope: f32) {
    if ABSOLUTE_POS < len {
        values[ABSOLUTE_POS] =
            deferred(raw[ABSOLUTE_POS], norm_act, ABSOLUTE_POS % channels, channels, slope);
    }
}

#[cube(launch)]
fn go_back(
    raw: &[f32],
    norm_act: &[f32],
    correction: &[f32],
    gradient: &[f32],
    of_raw: &mut [f32],
    len: usize,
    channels: usize,
    slope: f32,
) {
    let (index, channel) = (ABSOLUTE_POS, ABSOLUTE_POS % channels);
    if index < len {
        let (centred, u) = normalised(raw[index], norm_act, channel, channels);
        let of_u = gradient[index] * select(u > 0.0, 1.0f32, slope);
        of_raw[index] = norm_act[channels + channel]
            * (of_u - correction[channel] - centred * correction[channels + channel]);
    }
}
