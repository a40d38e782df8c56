//! Convolutions on a GPU, as matmuls that unfold, normalise and activate their operands as they load them.

mod depthwise;
mod tuned;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::ops::permute;
use tuned::Tuned;

use super::{ConvKernels, ConvOps, Geometry, WeightCache};
use crate::ops::deferred::Activation;
use crate::ops::deferred::gpu::{NormAct, norm_act};
use crate::ops::gpu::matmul::{Axis, Matrix, Product};
use crate::ops::gpu::sums::Sums;
use crate::ops::gpu::{Buffer, Cube, CubeTensor};

/// A row for each coarse position.
fn patches(fine: &CubeTensor, geometry: &Geometry) -> Matrix {
    let axis = |axis: usize| Axis {
        positions: geometry.coarse.size[axis],
        taps: geometry.kernel[axis],
        first: geometry.corner(axis, 0),
        stride: geometry.stride[axis],
        step: geometry.dilation[axis] as isize,
        size: geometry.fine.size[axis],
    };
    Matrix::unfolded(fine, geometry.samples, [0, 1, 2].map(axis), geometry.fine.channels)
}

/// Of `[coarse channels, fine channels, taps]`.
struct Weight {
    values: CubeTensor,
    cache: WeightCache,
}

impl Weight {
    fn reordered(&self, geometry: &Geometry, axes: [usize; 3]) -> CubeTensor {
        let packed = self.cache.0.clone().unwrap_or_default();
        let mut cached = crate::system::lock(&packed.on_gpu);
        cached.take_if(|(order, _)| *order != axes);
        let shape = [geometry.coarse.channels, geometry.terms() / geometry.taps(), geometry.taps()];
        cached
            .get_or_insert_with(|| (axes, permute(self.values.clone().dense().shaped(shape), &axes).dense()))
            .1
            .clone()
    }
}

/// From the fine grid to the coarse one, or `to_fine`.
fn product(
    input: CubeTensor,
    norm_act: NormAct,
    weight: Weight,
    bias: Option<CubeTensor>,
    geometry: &Geometry,
    to_fine: bool,
) -> CubeTensor {
    if geometry.is_depthwise {
        let by_tap = weight.reordered(geometry, [2, 1, 0]);
        depthwise::product((&input.dense(), &norm_act), &by_tap, bias, geometry, to_fine)
    } else if to_fine {
        transposed_conv(input, norm_act, weight, bias, geometry)
    } else {
        conv(input, norm_act, weight, bias, geometry)
    }
}

fn conv(
    fine: CubeTensor,
    norm_act: NormAct,
    weight: Weight,
    bias: Option<CubeTensor>,
    geometry: &Geometry,
) -> CubeTensor {
    let (fine, channels) = (fine.dense(), geometry.coarse.channels);
    let weight = Matrix::new(&weight.reordered(geometry, [0, 2, 1]), 0, [channels, geometry.terms()]);
    if let Some(output) =
        Tuned::of(geometry, &fine).and_then(|tuned| tuned.conv((&fine, &norm_act), &weight.tensor, &bias))
    {
        return output;
    }
    let output = Matrix::empty(&fine, [geometry.rows(), channels]);
    let product = Product::new(patches(&fine, geometry).behind(norm_act), weight.transposed());
    product.plus(bias).write(&output);
    output.tensor.shaped(geometry.coarse.shape(geometry.samples))
}

/// Fine positions a stride apart are reached by the same taps, so each such phase is a small convolution of its own.
fn transposed_conv(
    coarse: CubeTensor,
    norm_act: NormAct,
    weight: Weight,
    bias: Option<CubeTensor>,
    geometry: &Geometry,
) -> CubeTensor {
    if let Some(tuned) = Tuned::of(geometry, &coarse).filter(|_| norm_act.is_none() && bias.is_none())
        && let Some(output) = tuned.input_gradient(&coarse, || weight.reordered(geometry, [0, 2, 1]))
    {
        return output;
    }
    let Geometry { samples, fine, kernel, dilation, before, .. } = *geometry;
    let (coarse, weight, Geometry { coarse: side, .. }) =
        (coarse.dense(), weight.reordered(geometry, [1, 2, 0]), *geometry);
    // From a lone position any stride gives the same, and with this one no tap is wasted.
    let stride =
        [0, 1, 2].map(|axis| if side.size[axis] == 1 { geometry.span(axis) } else { geometry.stride[axis] });
    let output = coarse.empty(fine.shape(samples), DType::F32);
    for phase in 0..stride.iter().product() {
        let phase = [phase / stride[2] / stride[1], phase / stride[2] % stride[1], phase % stride[2]];
        if (0..3).any(|axis| phase[axis] >= fine.size[axis]) {
            continue;
        }
        let axes = [0, 1, 2].map(|axis| {
            let (stride, dilation) = (stride[axis], dilation[axis]);
            // The taps that reach this phase lie a period apart.
            let period =
                (1..stride).find(|period| (period * dilation).is_multiple_of(stride)).unwrap_or(stride);
            let reach = |tap: usize| phase[axis] as isize + before[axis] - (tap * dilation) as isize;
            let first_tap =
                (0..period).find(|&tap| reach(tap) % stride as isize == 0).unwrap_or(kernel[axis]);
            let positions = (fine.size[axis] - phase[axis]).div_ceil(stride);
            let taps = kernel[axis].saturating_sub(first_tap).div_ceil(period);
            [
                Axis {
                    positions,
                    taps,
                    first: reach(first_tap) / stride as isize,
                    stride: 1,
                    step: -((period * dilation / stride) as isize),
                    size: side.size[axis],
                },
                Axis {
                    positions: 1,
                    taps,
                    first: first_tap as isize,
                    stride: 0,
                    step: period as isize,
                    size: kernel[axis],
                },
                Axis {
                    positions,
                    taps: 1,
                    first: phase[axis] as isize,
                    stride,
                    step: 0,
                    size: fine.size[axis],
                },
            ]
        });
        let [of_input, of_weight, of_output] = [0, 1, 2].map(|operand| axes.map(|axis| axis[operand]));
        let product = Product::new(
            Matrix::unfolded(&coarse, samples, of_input, side.channels).behind(norm_act.clone()),
            Matrix::unfolded(&weight, fine.channels, of_weight, side.channels).transposed(),
        );
        product.plus(bias.clone()).write(&Matrix::unfolded(&output, samples, of_output, fine.channels));
    }
    output
}

impl ConvOps for Cube {
    fn deferred_conv(
        raw: CubeTensor,
        coefficients: CubeTensor,
        weight: CubeTensor,
        bias: CubeTensor,
        has_bias: bool,
        activation: Option<Activation>,
        geometry: Geometry,
        cache: WeightCache,
    ) -> CubeTensor {
        product(
            raw,
            norm_act(&coefficients, activation),
            Weight { values: weight, cache },
            has_bias.then(|| bias.dense()),
            &geometry,
            geometry.is_transposed,
        )
    }
}

impl ConvKernels for Cube {
    fn input_gradient(
        gradient: CubeTensor,
        weight: CubeTensor,
        geometry: Geometry,
        cache: WeightCache,
    ) -> CubeTensor {
        product(gradient, None, Weight { values: weight, cache }, None, &geometry, !geometry.is_transposed)
    }

    fn weight_gradient(
        gradient: CubeTensor,
        raw: CubeTensor,
        coefficients: CubeTensor,
        activation: Option<Activation>,
        geometry: Geometry,
    ) -> CubeTensor {
        let (input, gradient) =
            ((raw.dense(), norm_act(&coefficients, activation)), (gradient.dense(), None));
        let (fine, coarse) = if geometry.is_transposed { (gradient, input) } else { (input, gradient) };
        let channels = geometry.coarse.channels;
        if geometry.is_depthwise {
            let by_tap = depthwise::weight_gradient((&fine.0, &fine.1), (&coarse.0, &coarse.1), &geometry);
            return permute(by_tap.shaped([geometry.taps(), channels]), &[1, 0])
                .dense()
                .shaped([geometry.weights()]);
        }
        let tuned = Tuned::of(&geometry, &fine.0).filter(|_| coarse.1.is_none());
        let found = tuned
            .and_then(|tuned| tuned.weight_gradient((&fine.0, &fine.1), &coarse.0))
            .unwrap_or_else(|| {
                let output = Matrix::empty(&fine.0, [channels, geometry.terms()]);
                let rows = Matrix::new(&coarse.0, 0, [geometry.rows(), channels]).behind(coarse.1);
                Product::new(rows.transposed(), patches(&fine.0, &geometry).behind(fine.1)).sum_into(&output);
                output.tensor
            });
        let by_tap = found.shaped([channels, geometry.taps(), geometry.fine.channels]);
        permute(by_tap, &[0, 2, 1]).dense().shaped([geometry.weights()])
    }

    fn bias_gradient(gradient: CubeTensor) -> CubeTensor {
        let (channels, gradient) = (gradient.shape()[4], gradient.dense());
        Sums::of(&gradient, 0, [1, gradient.len() / channels, channels]).total()
    }
}
