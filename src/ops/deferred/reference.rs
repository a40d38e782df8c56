//! The same functions in plain tensors.

use burn::tensor::Tensor;
use burn::tensor::activation::{leaky_relu as burn_leaky_relu, relu};

use super::{Activation, Deferred, NormAct, rows};

/// Burn's ReLU saves less than its leaky ReLU does.
pub(crate) fn leaky_relu<const D: usize>(input: Tensor<D>, slope: f32) -> Tensor<D> {
    match slope {
        0.0 => relu(input),
        1.0 => input,
        _ => burn_leaky_relu(input, slope.into()),
    }
}

/// [`Deferred::activate`].
pub(crate) fn activate(Deferred { raw, norm_act }: Deferred) -> Tensor<5> {
    let Some(NormAct { coefficients, activation }) = norm_act else { return raw };
    let (shape, [mean, scale, shift]) = (raw.dims(), rows(coefficients).map(Tensor::unsqueeze::<2>));
    let output = leaky_relu((raw.flatten(0, 3) - mean) * scale + shift, activation.slope);
    if activation.ceiling.is_finite() { output.clamp_max(activation.ceiling) } else { output }.reshape(shape)
}

/// `raw - mean`, the gradient of `u` and the scale, with a row for each position.
fn backward_terms(Deferred { raw, norm_act }: Deferred, gradient: Tensor<5>) -> [Tensor<2>; 3] {
    let NormAct { coefficients, activation: Activation { slope, ceiling } } =
        norm_act.expect("only a norm or an activation has these gradients");
    let [mean, scale, shift] = rows(coefficients).map(Tensor::unsqueeze::<2>);
    let centred = raw.flatten(0, 3) - mean;
    let u = centred.clone() * scale.clone() + shift;
    let mut gradient = gradient.flatten(0, 3);
    if ceiling.is_finite() {
        gradient = gradient.mask_fill(u.clone().greater_equal_elem(ceiling), 0.0);
    }
    let is_positive = u.sign().clamp_min(0.0);
    [centred, (is_positive * (1.0 - slope) + slope) * gradient, scale]
}

/// [`Deferred::gradient_sums`].
pub(crate) fn gradient_sums(input: Deferred, gradient: Tensor<5>) -> Tensor<2> {
    let [centred, of_u, _] = backward_terms(input, gradient);
    Tensor::cat(vec![of_u.clone().sum_dim(0), (centred * of_u).sum_dim(0)], 0)
}

/// [`Deferred::raw_gradient`].
pub(crate) fn raw_gradient(input: Deferred, gradient: Tensor<5>, correction: Tensor<2>) -> Tensor<5> {
    let (shape, [offset, tilt]) = (gradient.dims(), rows(correction).map(Tensor::unsqueeze::<2>));
    let [centred, of_u, scale] = backward_terms(input, gradient);
    ((of_u - offset - centred * tilt) * scale).reshape(shape)
}

/// [`moments`](super::moments), of `[samples, channels, ..]`. A first, rough mean keeps the f32 sums from cancelling.
pub(crate) fn moments<const D: usize>(input: Tensor<D>) -> [Tensor<1>; 2] {
    let count = (input.shape().num_elements() / input.dims()[1]) as f64;
    let sum = |values: Tensor<D>| (0..D).rev().filter(|&axis| axis != 1).fold(values, Tensor::sum_dim);
    let rough = sum(input.clone().without_autodiff()) / count;
    let centred = input - rough.clone();
    let rest = sum(centred.clone()) / count;
    let squares = sum(centred.square()) - rest.clone().square() * count;
    [rest + rough, squares].map(|values| values.reshape([-1]))
}
