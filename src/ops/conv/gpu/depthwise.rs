//! Depthwise convolutions on a GPU. Units side by side take neighbouring channels.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::{Geometry, NormAct};
use crate::ops::deferred::gpu::deferred;
use crate::ops::gpu::sums::Sums;
use crate::ops::gpu::{Buffer, CubeTensor, launch};
use crate::ops::gpu_layout::pieces;

/// Dense values, behind any norm.
type Operand<'a> = (&'a CubeTensor, &'a NormAct);

fn coefficients((raw, norm_act): Operand) -> BufferArg {
    norm_act.as_ref().map_or(raw, |(coefficients, _)| coefficients).arg()
}

fn slope((_, norm_act): Operand) -> f32 {
    norm_act.as_ref().map_or(1.0, |(_, slope)| *slope)
}

fn grid(geometry: &Geometry) -> GridLaunch {
    let Geometry { fine, coarse, kernel, stride, dilation, before, .. } = geometry;
    let [depth, height, width] = [0, 1, 2].map(|axis| {
        AxisLaunch::new(
            fine.size[axis],
            coarse.size[axis],
            kernel[axis],
            stride[axis],
            dilation[axis],
            before[axis] as i32,
        )
    });
    GridLaunch::new(depth, height, width, fine.channels)
}

/// From the fine grid to the coarse one, or `to_fine`. The `weight` is `[taps, channels]`.
pub(super) fn product(
    input: Operand,
    weight: &CubeTensor,
    bias: Option<CubeTensor>,
    geometry: &Geometry,
    to_fine: bool,
) -> CubeTensor {
    let side = if to_fine { geometry.fine } else { geometry.coarse };
    let output = input.0.empty(side.shape(geometry.samples), DType::F32);
    launch!(depthwise[output, output.len()](
        input.0.arg(),
        coefficients(input),
        weight.arg(),
        bias.as_ref().unwrap_or(weight).arg(),
        output.arg(),
        grid(geometry),
        output.len(),
        slope(input),
        to_fine,
        input.1.is_some(),
        bias.is_some(),
    ));
    output
}

/// `[taps, channels]`, flat. At most one operand has a norm.
pub(super) fn weight_gradient(fine: Operand, coarse: Operand, geometry: &Geometry) -> CubeTensor {
    let (count, normed) =
        (pieces(geometry.rows(), geometry.weights()), if fine.1.is_some() { fine } else { coarse });
    let partial = fine.0.empty([count, geometry.weights()], DType::F32);
    launch!(depthwise_weights[partial, partial.len()](
        fine.0.arg(),
        coarse.0.arg(),
        coefficients(normed),
        partial.arg(),
        grid(geometry),
        geometry.rows(),
        count,
        slope(normed),
        fine.1.is_some(),
        coarse.1.is_some(),
    ));
    Sums::of(&partial, 0, [1, count, geometry.weights()]).total()
}

/// One axis of a [`Geometry`].
#[derive(CubeLaunch, CubeType)]
struct Axis {
    fine: usize,
    coarse: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    before: i32,
}

#[derive(CubeLaunch, CubeType)]
struct Grid {
    depth: Axis,
    height: Axis,
    width: Axis,
    channels: usize,
}

#[cube]
fn size(axis: &Axis, #[comptime] is_fine: bool) -> usize {
    if is_fine { axis.fine } else { axis.coarse }
}

/// The sample, the depth, the height and the width of a row.
#[cube]
fn locate(grid: &Grid, row: usize, #[comptime] is_fine: bool) -> (usize, usize, usize, usize) {
    let (depth, height, width) =
        (size(&grid.depth, is_fine), size(&grid.height, is_fine), size(&grid.width, is_fine));
    let plane = row / width / height;
    (plane / depth, plane % depth, row / width % height, row % width)
}

/// The position on the other grid that a `tap` joins with this one, and whether there is one.
#[cube]
fn across(axis: &Axis, position: usize, tap: usize, #[comptime] is_fine: bool) -> (usize, bool) {
    let shift = (tap * axis.dilation) as i32 - axis.before;
    if is_fine {
        let reach = position as i32 - shift;
        let other = reach as usize / axis.stride;
        (other, reach >= 0 && other * axis.stride == reach as usize && other < axis.coarse)
    } else {
        let other = (position * axis.stride) as i32 + shift;
        (other as usize, other >= 0 && (other as usize) < axis.fine)
    }
}

/// A unit takes one value of the output.
#[cube(launch)]
fn depthwise(
    input: &[f32],
    norm_act: &[f32],
    weight: &[f32],
    bias: &[f32],
    output: &mut [f32],
    grid: Grid,
    len: usize,
    slope: f32,
    #[comptime] to_fine: bool,
    #[comptime] has_norm: bool,
    #[comptime] has_bias: bool,
) {
    if ABSOLUTE_POS >= len {
        terminate!();
    }
    let (channel, mut sum) = (ABSOLUTE_POS % grid.channels, 0.0f32.runtime());
    let (sample, own_z, own_y, own_x) = locate(&grid, ABSOLUTE_POS / grid.channels, to_fine);
    let from_fine = comptime![!to_fine];
    for tap_z in 0..grid.depth.taps {
        let (z, has_z) = across(&grid.depth, own_z, tap_z, to_fine);
        for tap_y in 0..grid.height.taps {
            let (y, has_y) = across(&grid.height, own_y, tap_y, to_fine);
            let line = (sample * size(&grid.depth, from_fine) + z) * size(&grid.height, from_fine) + y;
            for tap_x in 0..grid.width.taps {
                let (x, has_x) = across(&grid.width, own_x, tap_x, to_fine);
                if has_z && has_y && has_x {
                    let mut value =
                        input[(line * size(&grid.width, from_fine) + x) * grid.channels + channel];
                    if has_norm {
                        value = deferred(value, norm_act, channel, grid.channels, slope);
                    }
                    let tap = (tap_z * grid.height.taps + tap_y) * grid.width.taps + tap_x;
                    sum += value * weight[tap * grid.channels + channel];
                }
            }
        }
    }
    if has_bias {
        sum += bias[channel];
    }
    output[ABSOLUTE_POS] = sum;
}

/// A unit takes one weight down one of so many `pieces` of the coarse `rows`.
#[cube(launch)]
fn depthwise_weights(
    fine: &[f32],
    coarse: &[f32],
    norm_act: &[f32],
    partial: &mut [f32],
    grid: Grid,
    rows: usize,
    pieces: usize,
    slope: f32,
    #[comptime] fine_has_norm: bool,
    #[comptime] coarse_has_norm: bool,
) {
    let (channel, taps) =
        (ABSOLUTE_POS % grid.channels, grid.depth.taps * grid.height.taps * grid.width.taps);
    let (piece, tap) = (ABSOLUTE_POS / grid.channels / taps, ABSOLUTE_POS / grid.channels % taps);
    if piece >= pieces {
        terminate!();
    }
    let (tap_line, mut sum) = (tap / grid.width.taps, 0.0f32.runtime());
    for row in range_stepped(piece, rows, pieces) {
        let (sample, own_z, own_y, own_x) = locate(&grid, row, false);
        let (z, has_z) = across(&grid.depth, own_z, tap_line / grid.height.taps, false);
        let (y, has_y) = across(&grid.height, own_y, tap_line % grid.height.taps, false);
        let (x, has_x) = across(&grid.width, own_x, tap % grid.width.taps, false);
        if has_z && has_y && has_x {
            let position = ((sample * grid.depth.fine + z) * grid.height.fine + y) * grid.width.fine + x;
            let (mut of_fine, mut of_coarse) =
                (fine[position * grid.channels + channel], coarse[row * grid.channels + channel]);
            if fine_has_norm {
                of_fine = deferred(of_fine, norm_act, channel, grid.channels, slope);
            }
            if coarse_has_norm {
                of_coarse = deferred(of_coarse, norm_act, channel, grid.channels, slope);
            }
            sum += of_fine * of_coarse;
        }
    }
    partial[ABSOLUTE_POS] = sum;
}
