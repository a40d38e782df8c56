//! A norm and a leaky ReLU that are applied by whoever reads a tensor, so that their output is never stored.
//!
//! A convolution's raw output is all that a layer keeps. Going back, the gate turns the gradient of its
//! output into that of the raw values in place, with BatchNorm's own terms if the statistics came from them.

pub(super) mod cpu;
#[cfg(feature = "gpu")]
pub(super) mod gpu;
mod gradient;
#[cfg(test)]
pub(super) mod tests;

use std::ops::Range;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
pub(crate) use cpu::scratch_bytes;
pub(super) use gradient::Input;

/// For each channel, `u = (raw - mean) * scale + shift`; then `u` if it is positive, else `slope * u`.
#[derive(Clone)]
pub(crate) struct Gate {
    pub(crate) mean: Tensor<1>,
    pub(crate) scale: Tensor<1>,
    pub(crate) shift: Tensor<1>,
    pub(crate) slope: f32,
    /// `1 / (variance + epsilon)`, if `mean` and `scale` hold the raw tensor's own statistics as constants.
    /// The gate then supplies the gradient that passes through them.
    pub(crate) own_precision: Option<Tensor<1>>,
}

/// `[samples, depth, height, width, channels]`, and the gate that it is still to pass.
#[derive(Clone)]
pub(crate) struct Gated {
    pub(crate) raw: Tensor<5>,
    pub(crate) gate: Option<Gate>,
}

impl From<Tensor<5>> for Gated {
    fn from(raw: Tensor<5>) -> Self {
        Self { raw, gate: None }
    }
}

impl Gated {
    /// With no norm before it.
    pub(crate) fn leaky_relu(raw: Tensor<5>, slope: f32) -> Self {
        let zeros = Tensor::zeros([raw.dims()[4]], &raw.device().without_autodiff());
        let (mean, scale) = (zeros.clone(), zeros.ones_like());
        Self { raw, gate: Some(Gate { mean, scale, shift: zeros, slope, own_precision: None }) }
    }

    /// The gate's output. Without autodiff it overwrites the raw values, unless someone else holds them.
    pub(crate) fn activate(self) -> Tensor<5> {
        if self.gate.is_none() {
            return self.raw;
        }
        let (raw, coefficients, slope) = self.into_operands();
        Tensor::from_dispatch(Dispatch::activate(raw.into_dispatch(), coefficients.into_dispatch(), slope))
    }

    /// The sum of squared differences from the constant `target`. The gradient overwrites `target`,
    /// unless someone else holds it.
    pub(crate) fn squared_error(self, target: Tensor<5>) -> Tensor<1> {
        assert_eq!(self.raw.dims(), target.dims(), "squared error: the shapes differ");
        let (raw, coefficients, slope) = self.into_operands();
        let (raw, coefficients) = (raw.into_dispatch(), coefficients.into_dispatch());
        Tensor::from_dispatch(Dispatch::squared_error(raw, coefficients, target.into_dispatch(), slope))
    }

    /// The raw values, `[4, channels]` of mean, scale, shift and own precision or 0, and the gate's slope.
    pub(super) fn into_operands(self) -> (Tensor<5>, Tensor<2>, Option<f32>) {
        let (channels, device) = (self.raw.dims()[4], self.raw.device().without_autodiff());
        let Some(Gate { mean, scale, shift, slope, own_precision }) = self.gate else {
            return (self.raw, Tensor::zeros([4, channels], &device), None);
        };
        let precision = own_precision.unwrap_or_else(|| Tensor::zeros([channels], &device));
        (self.raw, Tensor::stack(vec![mean, scale, shift, precision], 0), Some(slope))
    }
}

/// Each channel's mean, and its sum of squares about that, over some `rows` of `[.., channels]`.
pub(crate) fn moments(raw: Tensor<5>, rows: Range<usize>) -> [Tensor<1>; 2] {
    let both = Tensor::<2>::from_dispatch(Dispatch::moments(raw.into_dispatch(), rows));
    [0, 1].map(|row| both.clone().narrow(0, row, 1).squeeze_dim(0))
}

/// The operands are those of [`Gated::into_operands`].
#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait GateOps: Backend {
    fn activate(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        slope: Option<f32>,
    ) -> FloatTensor<Self>;

    fn squared_error(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        target: FloatTensor<Self>,
        slope: Option<f32>,
    ) -> FloatTensor<Self>;

    fn moments(raw: FloatTensor<Self>, rows: Range<usize>) -> FloatTensor<Self>;
}

/// What a backend implements to get the ops' gradients.
pub(super) trait GateKernels: Backend {
    /// The sum of squares of the gate's output minus `target`, and those differences.
    fn differences(input: Input<Self>, target: FloatTensor<Self>) -> [FloatTensor<Self>; 2];

    /// The gradients of the raw values and the coefficients, from `factor` times that of the gate's output.
    fn gate_backward(
        input: Input<Self>,
        gradient: FloatTensor<Self>,
        factor: Option<FloatTensor<Self>>,
    ) -> [FloatTensor<Self>; 2];

    fn moments_backward(saved: gradient::Measured<Self>, gradient: FloatTensor<Self>) -> FloatTensor<Self>;
}
