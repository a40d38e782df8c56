//! Functions of one value or two, broadcasts and transposes: one sweep on all threads, in place where it can be.
//!
//! Tensors here have five axes whatever their values' own shapes, which [`Strided`] gives. On a GPU the ops with
//! such views are their references.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu_mask;
#[cfg(feature = "gpu")]
mod gpu_math;
mod math;
pub(crate) mod reference;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Device, Tensor, TensorData};
pub(crate) use cpu::scratch_bytes;
pub(crate) use math::{GELU_CUBIC, GELU_SCALE};

use super::is_on_gpu;
use crate::random::Key;

/// The most axes of a [`Strided`], that of the samples included.
pub(crate) const MAX_AXES: usize = 7;

/// With PyTorch's definitions, of its gradient at a kink too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    Affine {
        scale: f32,
        shift: f32,
    },
    /// A value that equals a bound gets a gradient.
    Clamp {
        min: f32,
        max: f32,
    },
    /// The same, but such a value gets none. ReLU6 is one.
    HardTanh {
        min: f32,
        max: f32,
    },
    Sigmoid,
    Tanh,
    Silu,
    Gelu,
    /// GELU by its approximation with `tanh`.
    GeluTanh,
    /// `scale * x` above zero, and `scale * alpha * (exp(input_scale * x) - 1)` below. SELU and CELU are such.
    Elu {
        alpha: f32,
        scale: f32,
        input_scale: f32,
    },
    Softplus {
        beta: f32,
        threshold: f32,
    },
    Mish,
    HardSigmoid,
    HardSwish,
    Exp,
    Log,
    Log1p,
    Power(f32),
    Abs,
    Sin,
    Cos,
    Erf,
}

impl Function {
    /// Whether its slope follows from its output, which the next layer often keeps anyway.
    pub(crate) fn has_slope_of_output(self) -> bool {
        matches!(self, Self::HardTanh { .. } | Self::Sigmoid | Self::Tanh | Self::Exp)
    }

    /// About how many sweeps over memory take as long as it does.
    pub(crate) fn sweeps(self) -> usize {
        match self {
            Self::Power(2.0 | 0.5 | -0.5 | -1.0) => 0,
            Self::Softplus { .. } | Self::Log | Self::Log1p | Self::Power(_) | Self::Sin | Self::Cos => 12,
            Self::Sigmoid | Self::Tanh | Self::Silu | Self::Elu { .. } | Self::Mish | Self::Exp => 1,
            Self::Gelu | Self::GeluTanh | Self::Erf => 2,
            _ => 0,
        }
    }
}

/// Of a left and a right value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// Equal values share the gradient.
    Max,
    Min,
    /// The right value is the slope below zero.
    PRelu,
}

/// How a dense tensor is read as one of another shape.
#[derive(Clone, Debug)]
pub(crate) struct Strided {
    /// The tensor's own.
    shape: Vec<usize>,
    /// For each axis that is read: its length, and the tensor's axis that it runs along, if any.
    axes: Vec<(usize, Option<usize>)>,
}

impl Strided {
    /// To a `target` with as many axes.
    pub(crate) fn broadcast(shape: Vec<usize>, target: &[usize]) -> Self {
        let axes = target.iter().enumerate().map(|(axis, &len)| (len, (shape[axis] == len).then_some(axis)));
        Self { axes: axes.collect(), shape }
    }

    /// `order` has each axis that is longer than 1.
    pub(crate) fn permuted(shape: Vec<usize>, order: impl Iterator<Item = usize>) -> Self {
        Self { axes: order.map(|axis| (shape[axis], Some(axis))).collect(), shape }
    }

    /// Whether it reads the values as they lie.
    pub(crate) fn is_identity(&self) -> bool {
        let long = || self.axes.iter().filter(|(len, _)| *len > 1).map(|(_, axis)| axis);
        long().all(Option::is_some) && long().is_sorted()
    }
}

/// Which values dropout keeps.
#[derive(Clone, Debug)]
pub(crate) struct Mask {
    /// Each draw has its index in the whole batch's mask mixed into this.
    pub(crate) key: Key,
    /// The first draw's index.
    pub(crate) first: usize,
    pub(crate) probability: f32,
}

impl Mask {
    /// What each value is multiplied by. The `device` has no autodiff.
    pub(crate) fn factors(&self, len: usize, device: &Device) -> Tensor<1> {
        #[cfg(feature = "gpu")]
        if is_on_gpu(device) {
            return gpu_mask::mask(self, len, device);
        }
        Tensor::from_data(TensorData::new(cpu::mask(self, len), [len]), device)
    }
}

pub(crate) fn apply(function: Function, input: Tensor<5>) -> Tensor<5> {
    Tensor::from_dispatch(Dispatch::apply(input.into_dispatch(), function))
}

/// The gradient of the input. `at` is the input, or the output of a function that
/// [has its slope](Function::has_slope_of_output) from that.
pub(crate) fn input_gradient(function: Function, gradient: Tensor<5>, at: Tensor<5>) -> Tensor<5> {
    Tensor::from_dispatch(Dispatch::times_slope(gradient.into_dispatch(), at.into_dispatch(), function))
}

/// A copy in the order in which `view` reads it, as a tensor of `dims`.
pub(crate) fn copy(input: Tensor<5>, view: Strided, dims: [usize; 5]) -> Tensor<5> {
    if view.is_identity() {
        return input.reshape(dims);
    }
    if is_on_gpu(&input.device()) {
        return reference::copy(input, &view, dims);
    }
    Tensor::from_dispatch(Dispatch::strided_copy(input.into_dispatch(), view, dims))
}

/// In the place of the left value, unless that is broadcast or someone else holds it.
pub(crate) fn combine(
    operation: Operation,
    values: [Tensor<5>; 2],
    views: [Strided; 2],
    dims: [usize; 5],
) -> Tensor<5> {
    if is_on_gpu(&values[0].device()) {
        return reference::combine(operation, values, &views, dims);
    }
    let [left, right] = values.map(Tensor::into_dispatch);
    Tensor::from_dispatch(Dispatch::combine(left, right, operation, views, dims))
}

/// Of two tensors of one shape.
pub(crate) fn add(left: Tensor<5>, right: Tensor<5>) -> Tensor<5> {
    let (dims, len) = (left.dims(), left.shape().num_elements());
    combine(Operation::Add, [left, right], [(); 2].map(|()| Strided::broadcast(vec![len], &[len])), dims)
}

/// The `gradient` of [`combine`]'s output times its slope in the value on one `side`, before any sum over a broadcast.
pub(crate) fn combined_gradient(
    operation: Operation,
    side: usize,
    gradient: Tensor<5>,
    values: [Tensor<5>; 2],
    views: [Strided; 2],
) -> Tensor<5> {
    if is_on_gpu(&gradient.device()) {
        return reference::combined_gradient(operation, side, gradient, values, &views);
    }
    let [left, right] = values.map(Tensor::into_dispatch);
    Tensor::from_dispatch(Dispatch::times_partial(
        gradient.into_dispatch(),
        left,
        right,
        operation,
        side,
        views,
    ))
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait FunctionKernels: Backend {
    fn apply(input: FloatTensor<Self>, function: Function) -> FloatTensor<Self>;

    fn times_slope(
        gradient: FloatTensor<Self>,
        at: FloatTensor<Self>,
        function: Function,
    ) -> FloatTensor<Self>;
}

#[backend_extension(Flex)]
trait StridedKernels: Backend {
    fn strided_copy(input: FloatTensor<Self>, view: Strided, dims: [usize; 5]) -> FloatTensor<Self>;

    fn combine(
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        operation: Operation,
        views: [Strided; 2],
        dims: [usize; 5],
    ) -> FloatTensor<Self>;

    fn times_partial(
        gradient: FloatTensor<Self>,
        left: FloatTensor<Self>,
        right: FloatTensor<Self>,
        operation: Operation,
        side: usize,
        views: [Strided; 2],
    ) -> FloatTensor<Self>;
}
