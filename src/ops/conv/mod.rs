//! Convolution and transposed convolution with channels last, applying their input's deferred norm and activation.
//!
//! The op saves its raw input and nothing else, and its scratch depends on the channels, not on the grid.

mod cpu;
mod geometry;
#[cfg(feature = "gpu")]
mod gpu;
mod gradient;
pub(crate) mod reference;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
use burn_flex::Flex;
pub(crate) use cpu::needs;
pub(crate) use geometry::{Geometry, Side};

use super::deferred::{Activation, Deferred};
use super::graph::primitive;

/// The three products of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Product {
    Output,
    InputGradient,
    WeightGradient,
}

/// One weight as one product's kernel reads it, shared by the calls on several chunks. The default shares
/// nothing, so that each call packs the weight and frees it again.
#[derive(Clone, Default)]
pub(crate) struct WeightCache(Option<Arc<Packed>>);

#[derive(Default)]
struct Packed {
    on_cpu: OnceLock<cpu::PackedWeight>,
    /// With the order of its axes.
    #[cfg(feature = "gpu")]
    on_gpu: std::sync::Mutex<Option<([usize; 3], super::gpu::CubeTensor)>>,
}

impl WeightCache {
    pub(crate) fn shared() -> Self {
        Self(Some(Arc::default()))
    }
}

/// `weight` is flat, and `bias` has the output's channels.
///
/// # Panics
/// If the shapes are not the geometry's.
pub(crate) fn conv(
    input: Deferred,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    geometry: Geometry,
    cache: &WeightCache,
) -> Tensor<5> {
    let channels = geometry.output().channels;
    let (has_bias, device) = (bias.is_some(), weight.device().without_autodiff());
    let bias = bias.unwrap_or_else(|| super::placeholder([channels], &device));
    assert_eq!(
        (input.raw.dims(), weight.dims(), bias.dims()),
        (geometry.input().shape(geometry.samples), [geometry.weights()], [channels]),
        "convolution: the shapes do not fit {geometry:?}"
    );
    let ((raw, coefficients, activation), weight, bias) =
        (input.into_operands(), weight.into_dispatch(), bias.into_dispatch());
    Tensor::from_dispatch(Dispatch::deferred_conv(
        raw,
        coefficients,
        weight,
        bias,
        has_bias,
        activation,
        geometry,
        cache.clone(),
    ))
}

/// [`conv`] of `inputs` with their channels joined, on the CPU and without autodiff.
pub(crate) fn joined(
    inputs: Vec<Deferred>,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    geometry: Geometry,
    cache: &WeightCache,
) -> Tensor<5> {
    let (inputs, on_flex) = (inputs.into_iter().map(Deferred::on_flex).collect(), primitive::<Flex, 1>);
    Tensor::from_primitive::<Flex>(cpu::output(
        inputs,
        on_flex(weight),
        bias.map(on_flex),
        &geometry,
        cache.clone(),
    ))
}

/// The gradient of the activated input, from the output's.
pub(crate) fn input_gradient(
    gradient: Tensor<5>,
    weight: Tensor<1>,
    geometry: Geometry,
    cache: &WeightCache,
) -> Tensor<5> {
    let (gradient, weight) = (gradient.into_dispatch(), weight.into_dispatch());
    Tensor::from_dispatch(Dispatch::input_gradient(gradient, weight, geometry, cache.clone()))
}

pub(crate) fn bias_gradient(gradient: Tensor<5>) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::bias_gradient(gradient.into_dispatch()))
}

/// A weight's gradient over several chunks. On the CPU it stays in the kernel's own form from one chunk to the
/// next, since converting it takes as long as a small chunk does.
#[derive(Default)]
pub(crate) struct WeightGradient(Option<cpu::WeightSums>);

impl WeightGradient {
    /// The most positions that are summed in f32 before the sum is handed on.
    pub(crate) const MAX_ROWS: usize = 1 << 20;

    /// Adds a chunk. Returns the sum of the chunks since it last returned one, as it always does for the last.
    /// On the CPU there may be several `inputs`, as in [`joined`].
    pub(crate) fn add(
        &mut self,
        gradient: Tensor<5>,
        mut inputs: Vec<Deferred>,
        geometry: Geometry,
        is_last: bool,
    ) -> Option<Tensor<1>> {
        if super::is_on_gpu(&gradient.device()) {
            let (raw, coefficients, activation) = inputs.remove(0).into_operands();
            let found =
                Dispatch::weight_gradient(gradient.into_dispatch(), raw, coefficients, activation, geometry);
            return Some(Tensor::from_dispatch(found));
        }
        let sums = self.0.get_or_insert_with(|| cpu::WeightSums::zeros(&geometry));
        sums.add(
            primitive::<Flex, 5>(gradient),
            inputs.into_iter().map(Deferred::on_flex).collect(),
            &geometry,
        );
        let done = self.0.take_if(|sums| is_last || sums.rows >= Self::MAX_ROWS)?;
        Some(Tensor::from_primitive::<Flex>(done.finish()))
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait ConvOps: Backend {
    /// Unless it `has_bias`, the `bias` is a [placeholder](super::placeholder).
    #[allow(clippy::too_many_arguments, reason = "a backend extension takes each tensor by itself")]
    fn deferred_conv(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        has_bias: bool,
        activation: Option<Activation>,
        geometry: Geometry,
        cache: WeightCache,
    ) -> FloatTensor<Self>;
}

/// The gradients, on tensors without autodiff.
#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait ConvKernels: Backend {
    fn input_gradient(
        gradient: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        geometry: Geometry,
        cache: WeightCache,
    ) -> FloatTensor<Self>;

    fn weight_gradient(
        gradient: FloatTensor<Self>,
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        activation: Option<Activation>,
        geometry: Geometry,
    ) -> FloatTensor<Self>;

    fn bias_gradient(gradient: FloatTensor<Self>) -> FloatTensor<Self>;
}
