//! Convolution and transposed convolution with channels last, reading their input through a gate.
//!
//! The op saves its raw input and nothing else, and its scratch depends on the channels, not on the grid.

mod cpu;
mod geometry;
#[cfg(feature = "gpu")]
mod gpu;
mod gradient;
#[cfg(test)]
mod tests;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
use burn::tensor::module::{conv_transpose3d, conv3d};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
pub(crate) use cpu::{Direction, scratch_bytes};
pub(crate) use geometry::{Geometry, Side};

use super::gate::{GateKernels, Gated, Input};

/// `weight` is flat, and `bias` has the output's channels.
///
/// # Panics
/// If the shapes are not the geometry's.
pub(crate) fn conv(
    input: Gated,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    geometry: Geometry,
) -> Tensor<5> {
    let (raw, coefficients, slope) = input.into_operands();
    let bias =
        bias.unwrap_or_else(|| Tensor::zeros([geometry.output().channels], &raw.device().without_autodiff()));
    assert_eq!(
        (raw.dims(), weight.dims(), bias.dims()),
        (geometry.input().shape(geometry.samples), [geometry.weights()], [geometry.output().channels]),
        "convolution: the shapes do not fit {geometry:?}"
    );
    let (raw, coefficients) = (raw.into_dispatch(), coefficients.into_dispatch());
    let (weight, bias) = (weight.into_dispatch(), bias.into_dispatch());
    Tensor::from_dispatch(Dispatch::gated_conv(raw, coefficients, weight, bias, slope, geometry))
}

/// [`conv`] by Burn's own ops, which want channels first and pad both ends alike.
pub(crate) fn reference(
    input: Tensor<5>,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    geometry: Geometry,
) -> Tensor<5> {
    let Geometry { fine, coarse, kernel: [depth, height, width], stride, .. } = geometry;
    let weight = weight.reshape([coarse.channels, fine.channels, depth, height, width]);
    let (input, padding) = (input.permute([0, 4, 1, 2, 3]), geometry.even_padding());
    let output = if geometry.is_transposed {
        conv_transpose3d(input, weight, bias, ConvTransposeOptions::new(stride, padding, [0; 3], [1; 3], 1))
    } else {
        let options = ConvOptions::new(stride, padding, [1; 3], 1);
        conv3d(input, weight, bias, options).narrow(2, padding[0] - geometry.before[0], coarse.size[0])
    };
    output.permute([0, 2, 3, 4, 1])
}

impl Geometry {
    /// What [`reference`] pads by. A slab at one end of a grid gets slices at the other that it then drops.
    fn even_padding(&self) -> [usize; 3] {
        let end = self.corner(0, self.coarse.size[0] - 1) + self.kernel[0] as isize;
        let after = (end - self.fine.size[0] as isize).max(0) as usize;
        [self.before[0].max(after), self.before[1], self.before[2]]
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait ConvOps: Backend {
    fn gated_conv(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        slope: Option<f32>,
        geometry: Geometry,
    ) -> FloatTensor<Self>;
}

/// What a backend implements to get the op's gradient.
trait ConvKernels: GateKernels + ConvOps {
    /// That of the gate's output.
    fn input_gradient(
        gradient: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        geometry: &Geometry,
    ) -> FloatTensor<Self>;

    fn weight_gradient(
        gradient: FloatTensor<Self>,
        input: Input<Self>,
        geometry: &Geometry,
    ) -> FloatTensor<Self>;

    fn bias_gradient(gradient: FloatTensor<Self>) -> FloatTensor<Self>;
}
