//! Each function and its slope on a GPU, in one launch and in place where it can be. They follow [`math`](super::math).

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use cubecl::prelude::*;

use super::{Function, FunctionKernels, GELU_CUBIC, GELU_SCALE};
use crate::ops::gpu::order::beats;
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch};

/// A [`Function`] without its numbers, so that one kernel serves any of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Affine,
    Clamp,
    HardTanh,
    Sigmoid,
    Tanh,
    Silu,
    Gelu,
    GeluTanh,
    Elu,
    Softplus,
    Mish,
    HardSigmoid,
    HardSwish,
    Exp,
    Log,
    Log1p,
    Square,
    Power,
    Abs,
    Sin,
    Cos,
    Erf,
}

/// With the function's fields in their order.
fn split(function: Function) -> (Kind, [f32; 3]) {
    let kind = match function {
        Function::Affine { scale, shift } => return (Kind::Affine, [scale, shift, 0.0]),
        Function::Clamp { min, max } => return (Kind::Clamp, [min, max, 0.0]),
        Function::HardTanh { min, max } => return (Kind::HardTanh, [min, max, 0.0]),
        Function::Elu { alpha, scale, input_scale } => return (Kind::Elu, [alpha, scale, input_scale]),
        Function::Softplus { beta, threshold } => return (Kind::Softplus, [beta, threshold, 0.0]),
        Function::Power(2.0) => Kind::Square,
        Function::Power(exponent) => return (Kind::Power, [exponent, 0.0, 0.0]),
        Function::Sigmoid => Kind::Sigmoid,
        Function::Tanh => Kind::Tanh,
        Function::Silu => Kind::Silu,
        Function::Gelu => Kind::Gelu,
        Function::GeluTanh => Kind::GeluTanh,
        Function::Mish => Kind::Mish,
        Function::HardSigmoid => Kind::HardSigmoid,
        Function::HardSwish => Kind::HardSwish,
        Function::Exp => Kind::Exp,
        Function::Log => Kind::Log,
        Function::Log1p => Kind::Log1p,
        Function::Abs => Kind::Abs,
        Function::Sin => Kind::Sin,
        Function::Cos => Kind::Cos,
        Function::Erf => Kind::Erf,
    };
    (kind, [0.0; 3])
}

impl FunctionKernels for Cube {
    fn apply(input: CubeTensor, function: Function) -> CubeTensor {
        let (input, (kind, [a, b, c])) = (input.dense(), split(function));
        let (output, result) = input.overwritten(0);
        launch!(apply_function[input, input.len()](input.arg(), result, input.len(), a, b, c, kind));
        output
    }

    fn times_slope(gradient: CubeTensor, at: CubeTensor, function: Function) -> CubeTensor {
        let (gradient, at, (kind, [a, b, c])) = (gradient.dense(), at.dense(), split(function));
        let (output, result) = gradient.overwritten(0);
        launch!(times_slope[at, at.len()](gradient.arg(), at.arg(), result, at.len(), a, b, c, kind));
        output
    }
}

/// It keeps a NaN.
#[cube]
fn bounded(x: f32, min: f32, max: f32) -> f32 {
    let raised = select(beats(min, x), min, x);
    select(beats(-max, -raised), max, raised)
}

/// No power overflows, since a shader compiler may assume that none does.
#[cube]
fn sigmoid(x: f32) -> f32 {
    let power = (-x.abs()).exp();
    select(x < 0.0, power, 1.0f32) / (1.0 + power)
}

#[cube]
fn softplus(x: f32) -> f32 {
    select(x > 0.0, x, 0.0f32) + (-x.abs()).exp().log1p()
}

/// Some drivers' own gives NaN far from zero.
#[cube]
fn tanh(x: f32) -> f32 {
    bounded(x, -10.0f32, 10.0f32).tanh()
}

#[cube]
fn cumulative(x: f32) -> f32 {
    0.5 + 0.5 * Erf::erf(x * FRAC_1_SQRT_2)
}

#[cube]
fn gelu_gate(x: f32) -> f32 {
    sigmoid((x + x * x * x * GELU_CUBIC) * GELU_SCALE * 2.0)
}

#[cube(launch)]
fn apply_function(
    input: &[f32],
    output: &mut [f32],
    len: usize,
    a: f32,
    b: f32,
    c: f32,
    #[comptime] kind: Kind,
) {
    if ABSOLUTE_POS >= len {
        terminate!();
    }
    let x = input[ABSOLUTE_POS];
    output[ABSOLUTE_POS] = match kind {
        Kind::Affine => x * a + b,
        Kind::Clamp | Kind::HardTanh => bounded(x, a, b),
        Kind::Sigmoid => sigmoid(x),
        Kind::Tanh => tanh(x),
        Kind::Silu => x * sigmoid(x),
        Kind::Gelu => x * cumulative(x),
        Kind::GeluTanh => x * gelu_gate(x),
        Kind::Elu => b * select(x > 0.0, x, a * ((c * x).exp() - 1.0)),
        Kind::Softplus => select(x * a > b, x, softplus(x * a) / a),
        Kind::Mish => x * tanh(softplus(x)),
        Kind::HardSigmoid => bounded(x + 3.0, 0.0f32, 6.0f32) / 6.0,
        Kind::HardSwish => x * bounded(x + 3.0, 0.0f32, 6.0f32) / 6.0,
        Kind::Exp => x.exp(),
        Kind::Log => x.ln(),
        Kind::Log1p => x.log1p(),
        Kind::Square => x * x,
        Kind::Power => x.powf(a),
        Kind::Abs => x.abs(),
        Kind::Sin => x.sin(),
        Kind::Cos => x.cos(),
        Kind::Erf => Erf::erf(x),
    };
}

/// `at` is the input, or the output of a function that [has its slope](Function::has_slope_of_output) from that.
#[cube(launch)]
fn times_slope(
    gradient: &[f32],
    at: &[f32],
    output: &mut [f32],
    len: usize,
    a: f32,
    b: f32,
    c: f32,
    #[comptime] kind: Kind,
) {
    if ABSOLUTE_POS >= len {
        terminate!();
    }
    let (g, x) = (gradient[ABSOLUTE_POS], at[ABSOLUTE_POS]);
    output[ABSOLUTE_POS] = match kind {
        Kind::Affine => g * a,
        Kind::Clamp => select(x >= a && x <= b, g, 0.0f32),
        Kind::HardTanh => select(x > a && x < b, g, 0.0f32),
        Kind::Sigmoid => g * x * (1.0 - x),
        Kind::Tanh => g * (1.0 - x * x),
        Kind::Silu => g * sigmoid(x) * (1.0 + x * sigmoid(-x)),
        Kind::Gelu => g * (cumulative(x) + 0.5 * x * GELU_SCALE * (-x * x * 0.5f32).exp()),
        Kind::GeluTanh => {
            let (gate, inner_slope) =
                (gelu_gate(x), (x * x * GELU_CUBIC * 3.0f32 + 1.0f32) * GELU_SCALE * 2.0f32);
            g * gate * (1.0 + x * (1.0 - gate) * inner_slope)
        }
        Kind::Elu => g * b * select(x > 0.0, 1.0f32, a * c * (c * x).exp()),
        Kind::Softplus => select(x * a > b, g, g * sigmoid(x * a)),
        Kind::Mish => {
            let gate = tanh(softplus(x));
            g * (gate + x * sigmoid(x) * (1.0 - gate * gate))
        }
        Kind::HardSigmoid => select(x.abs() < 3.0, g / 6.0, 0.0f32),
        Kind::HardSwish => g * select(x.abs() < 3.0, x / 3.0 + 0.5, f32::cast_from(x > 0.0)),
        Kind::Exp => g * x,
        Kind::Log => g / x,
        Kind::Log1p => g / (1.0 + x),
        Kind::Square => g * 2.0 * x,
        Kind::Power => select(a == 0.0, 0.0f32, g * a * x.powf(a - 1.0)),
        Kind::Abs => g * (f32::cast_from(x > 0.0) - f32::cast_from(x < 0.0)),
        Kind::Sin => g * x.cos(),
        Kind::Cos => -g * x.sin(),
        Kind::Erf => g * FRAC_2_SQRT_PI * (-x * x).exp(),
    };
}
