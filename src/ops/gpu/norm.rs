//! BatchNorm's arithmetic on one value a channel, each formula in one launch where Burn's ops would take several.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::{Buffer, launch, unwrap, wrap};

/// Each with its operands, its two numbers, and the rows of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Formula {
    /// The mean, the variance, the weight and the bias; epsilon. The mean, the scale and the shift.
    Coefficients,
    /// The mean. That, ones and zeros.
    Centring,
    /// The gradient's sums `[2, channels]` and the variance; epsilon and the count. The offset and the tilt.
    Correction,
    /// The same operands; epsilon. The weight's gradient.
    WeightGradient,
    /// The weight and the variance; epsilon. The scale.
    Scale,
    /// A chunk's mean, its sum of squares about that, and a centre; its count. Its sum and its sum of squares about the centre.
    Recentring,
}

impl Formula {
    fn rows(self) -> usize {
        [3, 3, 2, 1, 1, 2][self as usize]
    }
}

/// The `operands` are flat and on a GPU, and the last has one value a channel.
pub(crate) fn per_channel<const N: usize>(
    formula: Formula,
    operands: [&Tensor<1>; N],
    numbers: [f64; 2],
) -> Tensor<2> {
    let operands = operands.map(|operand| unwrap(operand.clone()));
    let (on, operand) = (&operands[N - 1], |index: usize| operands[index.min(N - 1)].arg());
    let (output, [x, y]) =
        (on.empty([formula.rows(), on.len()], DType::F32), numbers.map(|number| number as f32));
    launch!(norm_formula[on, on.len()](operand(0), operand(1), operand(2), operand(3), output.arg(), on.len(), x, y, formula));
    wrap(output)
}

#[cube(launch)]
fn norm_formula(
    a: &[f32],
    b: &[f32],
    c: &[f32],
    d: &[f32],
    output: &mut [f32],
    channels: usize,
    x: f32,
    y: f32,
    #[comptime] formula: Formula,
) {
    let (first, second, third) = (ABSOLUTE_POS, channels + ABSOLUTE_POS, 2 * channels + ABSOLUTE_POS);
    if first >= channels {
        terminate!();
    }
    match formula {
        Formula::Coefficients => {
            output[first] = a[first];
            output[second] = c[first] / (b[first] + x).sqrt();
            output[third] = d[first];
        }
        Formula::Centring => {
            output[first] = a[first];
            output[second] = 1.0;
            output[third] = 0.0;
        }
        Formula::Correction => {
            output[first] = a[first] / y;
            output[second] = a[second] / y / (b[first] + x);
        }
        Formula::WeightGradient => output[first] = a[second] / (b[first] + x).sqrt(),
        Formula::Scale => output[first] = a[first] / (b[first] + x).sqrt(),
        Formula::Recentring => {
            let gap = a[first] - c[first];
            output[first] = gap * x;
            output[second] = b[first] + gap * gap * x;
        }
    }
}

/// The `running` mean, variance and counter after a batch with this mean and variance. The `shares` are that of the
/// running statistics, that of the batch's mean, and that of its variance.
pub(crate) fn blend(running: [Tensor<1>; 3], batch: [&Tensor<1>; 2], shares: [f64; 3]) -> [Tensor<1>; 3] {
    let (old, batch) = (running.map(unwrap), batch.map(|statistic| unwrap(statistic.clone())));
    let (new, [kept, of_mean, of_variance]) =
        (old.each_ref().map(|old| old.empty([old.len()], DType::F32)), shares.map(|share| share as f32));
    launch!(blend_statistics[old[0], old[0].len()](old[0].arg(), old[1].arg(), old[2].arg(), batch[0].arg(), batch[1].arg(), new[0].arg(), new[1].arg(), new[2].arg(), old[0].len(), kept, of_mean, of_variance));
    new.map(wrap)
}

#[cube(launch)]
fn blend_statistics(
    mean: &[f32],
    variance: &[f32],
    counter: &[f32],
    batch_mean: &[f32],
    batch_variance: &[f32],
    new_mean: &mut [f32],
    new_variance: &mut [f32],
    new_counter: &mut [f32],
    channels: usize,
    kept: f32,
    of_mean: f32,
    of_variance: f32,
) {
    if ABSOLUTE_POS < channels {
        new_mean[ABSOLUTE_POS] = mean[ABSOLUTE_POS] * kept + batch_mean[ABSOLUTE_POS] * of_mean;
        new_variance[ABSOLUTE_POS] =
            variance[ABSOLUTE_POS] * kept + batch_variance[ABSOLUTE_POS] * of_variance;
    }
    if ABSOLUTE_POS == 0 {
        new_counter[0] = counter[0] + 1.0;
    }
}
