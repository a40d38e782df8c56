//! The kernels on a GPU. Points are sorted by cell, so that a voxel gathers its own in order, without atomic sums.
//!
//! A point's cell is its voxel, or for trilinear weights the first of the eight around it.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use cubecl::prelude::*;

use super::{Link, TransferOps, Weights};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch};
use crate::ops::gpu_layout::UNITS;

#[derive(CubeLaunch, CubeType)]
struct Blocks {
    count: usize,
    points: usize,
    side: usize,
    channels: usize,
}

impl TransferOps for Cube {
    fn transfer(values: CubeTensor, positions: CubeTensor, link: Link) -> CubeTensor {
        let (values, positions, side, is_mean) =
            (values.dense(), positions.dense(), link.side, link.weights == Weights::Mean);
        let ([count, points, _], channels) = (positions.shape().dims(), values.shape()[values.rank() - 1]);
        let blocks = || BlocksLaunch::new(count, points, side, channels);
        let sorted = (is_mean || link.to_grid).then(|| {
            let [cells, order] = [(); 2].map(|()| values.empty([count, points], DType::U32));
            let starts = values.empty([count, side.pow(3) + 1], DType::U32);
            launch!(sort[values, count * points.next_multiple_of(UNITS)](positions.arg(), cells.arg(), order.arg(), blocks(), is_mean));
            launch!(find_starts[values, starts.len()](cells.arg(), starts.arg(), blocks()));
            (order, starts)
        });
        let (order, starts) =
            sorted.as_ref().map_or((&positions, &positions), |(order, starts)| (order, starts));
        if link.to_grid {
            let grid = values.empty([count, side, side, side, channels], DType::F32);
            launch!(to_grid[grid, grid.len()](values.arg(), positions.arg(), order.arg(), starts.arg(), grid.arg(), blocks(), is_mean));
            return grid;
        }
        let found = values.empty([count, points, channels], DType::F32);
        launch!(to_points[found, found.len()](values.arg(), positions.arg(), starts.arg(), found.arg(), blocks(), is_mean));
        found
    }
}

/// In voxels, on one axis.
#[cube]
fn place(positions: &[f32], point: usize, axis: usize, side: usize, #[comptime] is_mean: bool) -> f32 {
    let scaled = positions[3 * point + axis] * f32::cast_from(side);
    (if is_mean { scaled } else { scaled - 0.5 }).clamp(0.0, f32::cast_from(side - 1))
}

#[cube]
fn cell(positions: &[f32], point: usize, side: usize, #[comptime] is_mean: bool) -> usize {
    let mut cell = 0usize;
    #[unroll]
    for axis in 0..3usize {
        cell = cell * side + usize::cast_from(place(positions, point, axis, side, is_mean)).min(side - 1);
    }
    cell
}

/// The trilinear weight between a point and the voxel at `[z, y, x]`, which is one of its eight.
#[cube]
fn weight(positions: &[f32], point: usize, side: usize, z: usize, y: usize, x: usize) -> f32 {
    (1.0 - (place(positions, point, 0usize, side, false) - f32::cast_from(z)).abs())
        * (1.0 - (place(positions, point, 1usize, side, false) - f32::cast_from(y)).abs())
        * (1.0 - (place(positions, point, 2usize, side, false) - f32::cast_from(x)).abs())
}

/// Each point counts those that come before it: one launch, and few enough comparisons at a block's size.
#[cube(launch)]
fn sort(positions: &[f32], cells: &mut [u32], order: &mut [u32], blocks: Blocks, #[comptime] is_mean: bool) {
    let (tiles, unit) = (blocks.points.div_ceil(UNITS), UNIT_POS as usize);
    let (block, point) = (CUBE_POS / tiles, CUBE_POS % tiles * UNITS + unit);
    if block >= blocks.count {
        terminate!();
    }
    let (first, last) = (block * blocks.points, blocks.points - 1);
    let own = cell(positions, first + point.min(last), blocks.side, is_mean) as u32;
    let (mut others, mut rank) = (Shared::<[u32]>::new_slice(UNITS), 0usize.runtime());
    for tile in 0..tiles {
        others[unit] = cell(positions, first + (tile * UNITS + unit).min(last), blocks.side, is_mean) as u32;
        sync_cube();
        for other in 0..(blocks.points - tile * UNITS).min(UNITS) {
            rank +=
                usize::cast_from(others[other] < own || others[other] == own && tile * UNITS + other < point);
        }
        sync_cube();
    }
    if point < blocks.points {
        cells[first + rank] = own;
        order[first + rank] = (first + point) as u32;
    }
}

/// For each cell of each block, and one more: where its points start in the order.
#[cube(launch)]
fn find_starts(cells: &[u32], starts: &mut [u32], blocks: Blocks) {
    let each = blocks.side * blocks.side * blocks.side + 1;
    let block = ABSOLUTE_POS / each;
    if block >= blocks.count {
        terminate!();
    }
    let (mut low, mut high) = (block * blocks.points, (block + 1) * blocks.points);
    while low < high {
        let middle = (low + high) / 2;
        let is_before = (cells[middle] as usize) < ABSOLUTE_POS % each;
        low = select(is_before, middle + 1, low);
        high = select(is_before, high, middle);
    }
    starts[ABSOLUTE_POS] = low as u32;
}

#[cube(launch)]
#[allow(clippy::needless_range_loop, reason = "a kernel has no iterators")]
fn to_grid(
    values: &[f32],
    positions: &[f32],
    order: &[u32],
    starts: &[u32],
    grid: &mut [f32],
    blocks: Blocks,
    #[comptime] is_mean: bool,
) {
    let (voxel, channel, side) =
        (ABSOLUTE_POS / blocks.channels, ABSOLUTE_POS % blocks.channels, blocks.side);
    let block = voxel / (side * side * side);
    if block >= blocks.count {
        terminate!();
    }
    let mut sum = 0.0f32;
    if is_mean {
        let (from, to) = (starts[voxel + block] as usize, starts[voxel + block + 1] as usize);
        for index in from..to {
            sum += values[order[index] as usize * blocks.channels + channel];
        }
        sum /= f32::cast_from((to - from).max(1));
    } else {
        let (z, y, x) = (voxel / (side * side) % side, voxel / side % side, voxel % side);
        // Two cells along a row lie side by side in the order.
        for row in 0..4usize {
            if z >= row / 2 && y >= row % 2 {
                let last = voxel + block - (row / 2 * side + row % 2) * side;
                for index in starts[last - x.min(1)] as usize..starts[last + 1] as usize {
                    let point = order[index] as usize;
                    sum +=
                        weight(positions, point, side, z, y, x) * values[point * blocks.channels + channel];
                }
            }
        }
    }
    grid[ABSOLUTE_POS] = sum;
}

#[cube(launch)]
fn to_points(
    grid: &[f32],
    positions: &[f32],
    starts: &[u32],
    found: &mut [f32],
    blocks: Blocks,
    #[comptime] is_mean: bool,
) {
    let (point, channel, side) =
        (ABSOLUTE_POS / blocks.channels, ABSOLUTE_POS % blocks.channels, blocks.side);
    let block = point / blocks.points;
    if block >= blocks.count {
        terminate!();
    }
    let own = cell(positions, point, side, is_mean);
    let (first, mut sum) = (block * side * side * side, 0.0f32.runtime());
    if is_mean {
        let count = starts[first + own + block + 1] - starts[first + own + block];
        sum = grid[(first + own) * blocks.channels + channel] / f32::cast_from(count);
    } else {
        #[unroll]
        for corner in 0..8usize {
            let (z, y, x) = (
                own / (side * side) + corner / 4,
                own / side % side + corner / 2 % 2,
                own % side + corner % 2,
            );
            if z < side && y < side && x < side {
                sum += weight(positions, point, side, z, y, x)
                    * grid[(first + (z * side + y) * side + x) * blocks.channels + channel];
            }
        }
    }
    found[ABSOLUTE_POS] = sum;
}
