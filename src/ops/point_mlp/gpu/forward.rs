//! The forward pass: one kernel takes each tile of points through all layers, and through any max.

use std::ops::Range;

use burn::tensor::DType;
use cubecl::prelude::*;

use super::Network;
use super::chip::{Launch, Layout, Work, apply, layer, origin, put, sync};
use crate::ops::gpu::order::beats;
use crate::ops::gpu::tile::{Tile, WIDE};
use crate::ops::gpu::{Buffer, CubeTensor, launch};
use crate::ops::gpu_layout::{UNITS, runs};

impl Network<'_> {
    /// `[patches * points, width]`: the last layer's output for these `patches`.
    pub(super) fn outputs(&self, patches: &Range<usize>) -> CubeTensor {
        let output = self
            .operands
            .points
            .empty([patches.len() * self.points_each, self.topology.last().width], DType::F32);
        self.launch_forward(patches, &output, false);
        output
    }

    /// Each patch's max, and its winners.
    pub(super) fn max(&self) -> (CubeTensor, CubeTensor) {
        let (last, on, runs) =
            (self.topology.last(), &self.operands.points, runs(self.patches, self.points_each));
        let [max, winners] =
            [DType::F32, DType::I32].map(|dtype| on.empty([self.patches, last.width], dtype));
        let partial = on.empty([self.patches * runs * 2 * last.width], DType::F32);
        self.launch_forward(&(0..self.patches), &partial, true);
        launch!(join_runs[max, max.len()](partial.arg(), max.arg(), winners.arg(), max.len(), last.width, runs, last.relu));
        (max, winners)
    }

    fn launch_forward(&self, patches: &Range<usize>, output: &CubeTensor, is_max: bool) {
        let (operands, runs) = (&self.operands, runs(patches.len(), self.points_each));
        let width = self.topology.inner_width() + if is_max { WIDE } else { 0 };
        let Launch { layout, pitch, grid, workspace } =
            Launch::new(output, patches.len() * runs, self.points_each, width);
        // SAFETY: the kernel touches only these patches' points, biases and outputs, the table's weights, and its own tile.
        unsafe {
            point_mlp_forward::launch_unchecked(
                &output.client,
                grid.0,
                grid.1,
                self.table.arg(),
                operands.points.arg(),
                operands.weights.arg(),
                operands.biases.arg(),
                workspace.arg(),
                output.arg(),
                self.work(patches, runs, pitch),
                is_max.into(),
                layout,
                layout.tiling.element(),
            );
        }
    }
}

/// With a max, the `output` is `[runs of all patches, 2, width]`: each run's max, and its point or else -1.
#[cube(launch_unchecked)]
fn point_mlp_forward<E: Float>(
    table: &[u32],
    points: &[f32],
    weights: &[f32],
    biases: &[f32],
    workspace: &mut [f32],
    output: &mut [f32],
    work: Work,
    is_max: u32,
    #[comptime] layout: Layout,
    #[define(E)] _element: ElemType,
) {
    if comptime![layout.shared_len == 0] {
        take_runs::<E>(table, points, weights, biases, workspace, output, &work, is_max == 1, layout);
    } else {
        let mut chip = Shared::<[f32]>::new_slice(layout.shared_len);
        take_runs::<E>(table, points, weights, biases, &mut chip, output, &work, is_max == 1, layout);
    }
}

#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel cannot hold its buffers in a struct")]
fn take_runs<E: Float>(
    table: &[u32],
    points: &[f32],
    weights: &[f32],
    biases: &[f32],
    chip: &mut [f32],
    output: &mut [f32],
    work: &Work,
    is_max: bool,
    #[comptime] layout: Layout,
) {
    let rows = comptime![layout.tiling.rows];
    let (origin, unit, last) = (origin(work, layout), UNIT_POS as usize, layer(table, work.layers));
    let tiles = work.points.div_ceil(rows);
    let mut tile = Tile::<E>::new(layout.tiling);
    for run in range_stepped(CUBE_POS, work.patches * work.runs, CUBE_COUNT) {
        let (patch, part) = (work.first_patch + run / work.runs, run % work.runs);
        if is_max {
            // Each unit keeps to its own channels, here and below.
            for channel in range_stepped(unit, select(unit < WIDE, last.width, 0), WIDE) {
                output[(2 * run + 1) * last.width + channel] = -1.0f32;
            }
        }
        for index in part * tiles / work.runs..(part + 1) * tiles / work.runs {
            let first = index * rows;
            let count = (work.points - first).min(rows);
            for place in range_stepped(unit, rows * work.features, UNITS) {
                let mut value = 0.0f32;
                if place < count * work.features {
                    value = points[(patch * work.points + first) * work.features + place];
                }
                chip[origin + place / work.features * work.pitch + place % work.features] = value;
            }
            sync(layout);
            for activation in 1..work.layers + 1 {
                let (own, is_last) = (layer(table, activation), activation == work.layers);
                for column in range_stepped(0, own.width, WIDE) {
                    apply::<E>(&mut tile, &*chip, weights, biases, work, &own, patch, column, layout);
                    if is_last && !is_max {
                        let start = (run / work.runs * work.points + first) * own.width + column;
                        put::<E>(&tile, output, start, own.width, count, own.width - column, layout);
                    } else {
                        let start = origin + own.column + select(is_last, 0, column);
                        put::<E>(&tile, chip, start, work.pitch, rows, own.width - column, layout);
                    }
                    sync(layout);
                    if is_last && is_max && unit < WIDE && column + unit < own.width {
                        let place = 2 * run * own.width + column + unit;
                        let (mut best, mut winner) = (output[place], output[place + own.width]);
                        for row in 0..count {
                            let value = chip[origin + row * work.pitch + own.column + unit];
                            if winner < 0.0 || beats(value, best) {
                                best = value;
                                winner = f32::cast_from(first + row);
                            }
                        }
                        output[place] = best;
                        output[place + own.width] = winner;
                    }
                }
            }
        }
    }
}

/// Each patch's max and its point, from those of its runs. Behind a ReLU, a max that is not positive has no winner.
#[cube(launch)]
fn join_runs(
    partial: &[f32],
    max: &mut [f32],
    winners: &mut [i32],
    len: usize,
    width: usize,
    runs: usize,
    #[comptime] has_relu: bool,
) {
    if ABSOLUTE_POS >= len {
        terminate!();
    }
    let (mut best, mut winner) = (0.0f32.runtime(), (-1.0f32).runtime());
    for run in 0..runs {
        let place = (ABSOLUTE_POS / width * runs + run) * 2 * width + ABSOLUTE_POS % width;
        if partial[place + width] >= 0.0 && (winner < 0.0 || beats(partial[place], best)) {
            best = partial[place];
            winner = partial[place + width];
        }
    }
    if has_relu {
        winner = select(beats(best, 0.0f32), winner, -1.0f32);
    }
    max[ABSOLUTE_POS] = best;
    winners[ABSOLUTE_POS] = i32::cast_from(winner);
}
