//! A norm and an activation that whoever reads a tensor applies, so that their output is never stored.
//!
//! A convolution's raw output is all that a layer keeps. The backward pass has two halves, since BatchNorm's
//! gradient needs sums over the whole batch: [`Deferred::gradient_sums`], then [`Deferred::raw_gradient`].

pub(super) mod cpu;
#[cfg(feature = "gpu")]
pub(super) mod gpu;
mod gradient;
pub(crate) mod reference;
#[cfg(test)]
pub(super) mod tests;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::Tensor;
use burn_flex::Flex;
pub(crate) use cpu::{lanes_bytes, scratch_bytes};
pub(super) use gradient::{Input, input_gradients};

use super::custom_gradient::with_gradient;
use super::graph::primitive;

/// `u` if it is positive, but at most `ceiling`, and else `slope * u`. A value on either kink has the outer slope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Activation {
    pub(crate) slope: f32,
    pub(crate) ceiling: f32,
}

impl Activation {
    pub(crate) const IDENTITY: Self = Self::leaky(1.0);

    pub(crate) const fn leaky(slope: f32) -> Self {
        Self { slope, ceiling: f32::INFINITY }
    }
}

/// For each channel, `u = (raw - mean) * scale + shift`, and then the activation.
#[derive(Clone)]
pub(crate) struct NormAct {
    /// `[3, channels]`: mean, scale and shift.
    coefficients: Tensor<2>,
    activation: Activation,
}

impl NormAct {
    pub(crate) fn new(mean: Tensor<1>, scale: Tensor<1>, shift: Tensor<1>, activation: Activation) -> Self {
        Self::of_rows(Tensor::stack(vec![mean, scale, shift], 0), activation)
    }

    /// From the same three, as `[3, channels]`.
    pub(crate) fn of_rows(coefficients: Tensor<2>, activation: Activation) -> Self {
        Self { coefficients, activation }
    }

    /// The same norm before another activation.
    pub(crate) fn with(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }
}

/// `[samples, depth, height, width, channels]`, and the norm and activation that are still to be applied to it.
#[derive(Clone)]
pub(crate) struct Deferred {
    pub(crate) raw: Tensor<5>,
    pub(crate) norm_act: Option<NormAct>,
}

impl From<Tensor<5>> for Deferred {
    fn from(raw: Tensor<5>) -> Self {
        Self { raw, norm_act: None }
    }
}

impl Deferred {
    /// The activation's output. Without autodiff it overwrites the raw values, unless someone else holds them.
    pub(crate) fn activate(self) -> Tensor<5> {
        if self.norm_act.is_none() {
            return self.raw;
        }
        let (raw, coefficients, activation) = self.into_operands();
        Tensor::from_dispatch(Dispatch::activate(raw, coefficients, activation))
    }

    /// The sum of both outputs. Without autodiff it takes one sweep, in the place of `self` unless someone
    /// else holds it.
    pub(crate) fn plus(self, other: Self) -> Tensor<5> {
        if [&self, &other].iter().any(|term| term.has_autodiff()) {
            return self.activate() + other.activate();
        }
        let [(left, of_left, first), (right, of_right, second)] = [self, other].map(Self::into_operands);
        Tensor::from_dispatch(Dispatch::activated_sum(left, of_left, right, of_right, [first, second]))
    }

    /// The activation's output minus `target`, in the place of `target` unless someone else holds it.
    pub(crate) fn minus(self, target: Tensor<5>) -> Tensor<5> {
        assert_eq!(self.raw.dims(), target.dims(), "difference: the shapes differ");
        let (raw, coefficients, activation) = self.into_operands();
        Tensor::from_dispatch(Dispatch::difference(raw, coefficients, target.into_dispatch(), activation))
    }

    /// `[2, channels]`, from the `gradient` of the activation's output: the sum of the gradient of `u`, and the
    /// sum of that times `raw - mean`. They are the gradients of shift and scale.
    pub(crate) fn gradient_sums(self, gradient: Tensor<5>) -> Tensor<2> {
        let (raw, coefficients, activation) = self.into_operands();
        Tensor::from_dispatch(Dispatch::gradient_sums(
            raw,
            coefficients,
            gradient.into_dispatch(),
            activation,
        ))
    }

    /// `scale * (gradient of u - offset - (raw - mean) * tilt)`, in the place of `gradient` unless someone else
    /// holds it. `correction` is `[2, channels]`: the offset and the tilt, which stand for the gradient through a
    /// batch's own statistics, and are zero for given ones.
    pub(crate) fn raw_gradient(self, gradient: Tensor<5>, correction: Tensor<2>) -> Tensor<5> {
        let (raw, coefficients, activation) = self.into_operands();
        let (gradient, correction) = (gradient.into_dispatch(), correction.into_dispatch());
        Tensor::from_dispatch(Dispatch::raw_gradient(raw, coefficients, gradient, correction, activation))
    }

    fn has_autodiff(&self) -> bool {
        let of_norm =
            self.norm_act.as_ref().is_some_and(|norm_act| norm_act.coefficients.device().is_autodiff());
        of_norm || self.raw.device().is_autodiff()
    }

    /// Of one on the CPU, without autodiff.
    pub(super) fn on_flex(self) -> Input<Flex> {
        let (raw, coefficients, activation) = self.into_operands();
        let raw = primitive::<Flex, 5>(Tensor::from_dispatch(raw));
        Input { raw, coefficients: primitive::<Flex, 2>(Tensor::from_dispatch(coefficients)), activation }
    }

    /// The raw values, the coefficients and the activation. Without one the kernels ignore the coefficients.
    pub(super) fn into_operands(self) -> (DispatchTensor, DispatchTensor, Option<Activation>) {
        let (coefficients, activation) = match self.norm_act {
            Some(NormAct { coefficients, activation }) => (coefficients, Some(activation)),
            None => {
                (super::placeholder([3, self.raw.dims()[4]], &self.raw.device().without_autodiff()), None)
            }
        };
        (self.raw.into_dispatch(), coefficients.into_dispatch(), activation)
    }
}

/// Each channel's mean, and its sum of squares about that mean.
pub(crate) fn moments(raw: Tensor<5>) -> [Tensor<1>; 2] {
    let values = raw.clone().without_autodiff();
    let both = Tensor::<2>::from_dispatch(Dispatch::moments(values.clone().into_dispatch()));
    if !raw.is_tracked() {
        return rows(both);
    }
    let ([mean, _], count) = (rows(both.clone()), raw.dims()[..4].iter().product::<usize>());
    // The gradient is affine in each value, as a norm is.
    rows(with_gradient(raw, both, move |gradient| {
        let [of_mean, of_squares] = rows(gradient.reshape([2, -1]));
        let norm_act =
            NormAct::new(mean.clone(), of_squares * 2.0, of_mean / count as f64, Activation::IDENTITY);
        Deferred { raw: values.clone(), norm_act: Some(norm_act) }.activate().flatten(0, 4)
    }))
}

/// The rows of `[N, channels]`.
pub(crate) fn rows<const N: usize>(matrix: Tensor<2>) -> [Tensor<1>; N] {
    std::array::from_fn(|row| matrix.clone().narrow(0, row, 1).squeeze_dim(0))
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait DeferredOps: Backend {
    fn activate(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        activation: Option<Activation>,
    ) -> FloatTensor<Self>;
}

/// The kernels that a schedule calls itself, on tensors without autodiff.
#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait DeferredKernels: Backend {
    fn moments(raw: FloatTensor<Self>) -> FloatTensor<Self>;

    fn difference(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        target: FloatTensor<Self>,
        activation: Option<Activation>,
    ) -> FloatTensor<Self>;

    fn gradient_sums(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        gradient: FloatTensor<Self>,
        activation: Option<Activation>,
    ) -> FloatTensor<Self>;

    fn raw_gradient(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        gradient: FloatTensor<Self>,
        correction: FloatTensor<Self>,
        activation: Option<Activation>,
    ) -> FloatTensor<Self>;
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait ResidualKernels: Backend {
    fn activated_sum(
        left: FloatTensor<Self>,
        left_coefficients: FloatTensor<Self>,
        right: FloatTensor<Self>,
        right_coefficients: FloatTensor<Self>,
        activations: [Option<Activation>; 2],
    ) -> FloatTensor<Self>;
}
