//! The same ops in plain tensors.

use std::f32::consts::FRAC_1_SQRT_2;

use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, gelu_approximate, log_sigmoid, relu, sigmoid};

use super::{Function, MAX_AXES, Operation, Strided};
use crate::ops::graph::pull_back;
use crate::ops::is_on_gpu;

/// Only a value strictly between the bounds gets a gradient.
fn strictly_bounded(x: Tensor<5>, min: f32, max: f32) -> Tensor<5> {
    let (is_low, is_high) = (x.clone().lower_equal_elem(min), x.clone().greater_equal_elem(max));
    x.mask_fill(is_low, min).mask_fill(is_high, max)
}

/// [`apply`](super::apply).
pub(crate) fn apply(function: Function, x: Tensor<5>) -> Tensor<5> {
    let softplus = |x: Tensor<5>| -log_sigmoid(-x);
    match function {
        Function::Affine { scale, shift } => x * scale + shift,
        Function::Clamp { min, max } => {
            let raised = x.clone().mask_fill(x.lower_elem(min), min.max(f32::MIN));
            raised.clone().mask_fill(raised.greater_elem(max), max.min(f32::MAX))
        }
        Function::HardTanh { min, max } => strictly_bounded(x, min, max),
        Function::Sigmoid => sigmoid(x),
        Function::Tanh => x.tanh(),
        Function::Silu => sigmoid(x.clone()) * x,
        // There Burn's own has the gradient of the approximation.
        Function::Gelu if is_on_gpu(&x.device()) => ((x.clone() * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 * x,
        Function::Gelu => gelu(x),
        Function::GeluTanh => gelu_approximate(x),
        Function::Elu { alpha, scale, input_scale } => {
            let below = x.clone().mask_fill(x.clone().greater_elem(0.0), 0.0);
            (relu(x) + ((below * input_scale).exp() - 1.0) * alpha) * scale
        }
        Function::Softplus { beta, threshold } => {
            let scaled = x.clone() * beta;
            (softplus(scaled.clone()) / beta).mask_where(scaled.greater_elem(threshold), x)
        }
        Function::Mish => softplus(x.clone()).tanh() * x,
        Function::HardSigmoid => strictly_bounded(x, -3.0, 3.0) / 6.0 + 0.5,
        Function::HardSwish => apply(Function::HardSigmoid, x.clone()) * x,
        Function::Exp => x.exp(),
        Function::Log => x.log(),
        Function::Log1p => x.log1p(),
        Function::Power(2.0) => x.square(),
        Function::Power(exponent) => x.powf_scalar(exponent),
        Function::Abs => x.abs(),
        Function::Sin => x.sin(),
        Function::Cos => x.cos(),
        Function::Erf => x.erf(),
    }
}

/// With the axes that the view reads, of length 1 where it broadcasts, and then more of length 1.
fn arranged(tensor: Tensor<5>, view: &Strided) -> Tensor<MAX_AXES> {
    let padded =
        |lens: Vec<usize>| std::array::from_fn::<_, MAX_AXES, _>(|axis| lens.get(axis).copied().unwrap_or(1));
    let mut order: Vec<_> = view.axes.iter().filter_map(|(_, axis)| *axis).collect();
    let read = padded(view.axes.iter().map(|(len, axis)| axis.map_or(1, |_| *len)).collect());
    if order.is_sorted() {
        return tensor.reshape(read);
    }
    order.extend((0..MAX_AXES).filter(|axis| view.axes.iter().all(|read| read.1 != Some(*axis))));
    tensor.reshape(padded(view.shape.clone())).permute(padded(order)).reshape(read)
}

/// [`copy`](super::copy).
pub(crate) fn copy(input: Tensor<5>, view: &Strided, dims: [usize; 5]) -> Tensor<5> {
    if view.is_identity() {
        return input.reshape(dims);
    }
    let all: [usize; MAX_AXES] = std::array::from_fn(|axis| view.axes.get(axis).map_or(1, |(len, _)| *len));
    // By way of one axis, since a reshape that changes nothing would leave a strided view.
    arranged(input, view).expand(all).flatten::<1>(0, MAX_AXES - 1).reshape(dims)
}

fn combined<const D: usize>(operation: Operation, a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    let chosen = |sign: f32| {
        let share = (a.clone().without_autodiff() - b.clone().without_autodiff()).sign() * (0.5 * sign) + 0.5;
        a.clone() * share.clone() + b.clone() * (1.0 - share)
    };
    match operation {
        Operation::Add => a + b,
        Operation::Subtract => a - b,
        Operation::Multiply => a * b,
        Operation::Divide => a / b,
        Operation::Max => chosen(1.0),
        Operation::Min => chosen(-1.0),
        Operation::PRelu => a.clone().mask_fill(a.clone().greater_elem(0.0), 0.0) * b + relu(a),
    }
}

/// [`combine`](super::combine).
pub(crate) fn combine(
    operation: Operation,
    [a, b]: [Tensor<5>; 2],
    views: &[Strided; 2],
    dims: [usize; 5],
) -> Tensor<5> {
    if views.iter().all(Strided::is_identity) {
        return combined(operation, a.reshape(dims), b.reshape(dims));
    }
    combined(operation, arranged(a, &views[0]), arranged(b, &views[1])).reshape(dims)
}

/// [`combined_gradient`](super::combined_gradient).
pub(super) fn combined_gradient(
    operation: Operation,
    side: usize,
    gradient: Tensor<5>,
    [a, b]: [Tensor<5>; 2],
    views: &[Strided; 2],
) -> Tensor<5> {
    let (a, b) = (copy(a, &views[0], gradient.dims()), copy(b, &views[1], gradient.dims()));
    match side {
        0 => pull_back(a, gradient, |a| combined(operation, a, b)),
        _ => pull_back(b, gradient, |b| combined(operation, a, b)),
    }
}
