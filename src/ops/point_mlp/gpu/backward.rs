//! The backward pass, a group of patches at a time.
//!
//! One kernel recomputes a tile's activations on chip and goes back through them, each gradient in the place of its
//! activation. It stores both, and [a second kernel](super::weights) adds to the weights' gradients. Behind a max, a patch
//! has one row for each point that won any channel.

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use cubecl::prelude::*;

use super::Network;
use super::chip::{
    Launch, Layer, Layout, Work, apply, fetch_columns, fetch_weights, layer, origin, put, sync,
};
use super::weights::WeightSums;
use super::winners::{self, PLACES, Record, RecordLaunch, record_len};
use crate::ops::deferred::gpu::centring;
use crate::ops::gpu::matmul::{Matrix, Product};
use crate::ops::gpu::sums::Sums;
use crate::ops::gpu::tile::{SIDE, Tile, WIDE, slot};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch, unwrap, wrap};
use crate::ops::gpu_layout::{UNITS, group_patches, runs};
use crate::ops::point_mlp::{Kept, Operands, Reduce};

struct Pass<'a> {
    network: &'a Network<'a>,
    /// Of a patch, and the cubes that share them.
    rows: usize,
    runs: usize,
    of_points: Option<CubeTensor>,
    of_weights: CubeTensor,
    weight_sums: WeightSums,
    /// `[patches, runs, biases]`.
    of_biases: CubeTensor,
}

pub(super) fn run(
    network: &Network,
    kept: Kept<Cube>,
    gradient: CubeTensor,
    with_points: bool,
) -> Operands<Option<CubeTensor>> {
    let (topology, points) = (network.topology, network.points_each);
    let group = group_patches(network.patches, points, topology.backward_floats(points));
    let (mut pass, groups, width) =
        (Pass::new(network, group, with_points), network.groups(group), topology.last().width);
    match kept {
        Kept::Nothing => {
            groups.for_each(|patches| pass.add(&patches, (&gradient, patches.start * points * width), None))
        }
        Kept::Winners(all) => groups.for_each(|patches| {
            let records = winners::list(&all, patches.start, patches.len(), [width, pass.rows, points]);
            pass.add(&patches, (&gradient, patches.start * width), Some(records));
        }),
        // The gradient of the last activation `h` is `offset + (h - mean) · slope`.
        Kept::Moments(output) => {
            let (gradient, mean) =
                (wrap::<2>(gradient), centring(wrap::<2>(output).narrow(0, 0, 1).flatten(0, 1)));
            let offset = unwrap(gradient.clone().narrow(0, 0, 1) / (network.patches * points) as f32);
            let of_scatter = gradient.narrow(0, 1, width);
            let slope = Matrix::new(&unwrap(of_scatter.clone() + of_scatter.transpose()), 0, [width; 2]);
            for patches in groups {
                let shape = [patches.len() * points, width];
                let (output, seed) =
                    (Matrix::new(&network.outputs(&patches), 0, shape), Matrix::empty(&mean, shape));
                Product::new(output.behind(Some((mean.clone(), 1.0))), slope.clone())
                    .plus(Some(offset.clone()))
                    .write(&seed);
                pass.add(&patches, (&seed.tensor, 0), None);
            }
        }
    }
    pass.finish()
}

impl<'a> Pass<'a> {
    fn new(network: &'a Network<'a>, group: usize, with_points: bool) -> Self {
        let (topology, Operands { points, weights, .. }) = (network.topology, &network.operands);
        let (rows, is_max) = (topology.backward_rows(network.points_each), topology.reduce == Reduce::Max);
        // Behind a max most points get no gradient, and the last layer's is added up in place.
        let blank = |like: &CubeTensor| {
            if is_max { like.zeros(like.len(), DType::F32) } else { like.empty([like.len()], DType::F32) }
        };
        let (of_weights, runs) = (blank(weights), runs(group, rows));
        Self {
            network,
            rows,
            runs,
            of_points: with_points.then(|| blank(points).shaped(points.shape())),
            of_weights,
            weight_sums: WeightSums::new(network, group * rows),
            of_biases: points.empty([network.patches * runs * topology.bias_count()], DType::F32),
        }
    }

    /// `seeds` is the output's gradient, and where that of these patches starts. A max has the `records` of their winners.
    fn add(&mut self, patches: &Range<usize>, seeds: (&CubeTensor, usize), records: Option<CubeTensor>) {
        let (network, topology, on) = (self.network, self.network.topology, seeds.0);
        let [activations, gradients] = [topology.inner_width(), topology.gradient_width()]
            .map(|width| on.empty([patches.len() * self.rows, width.max(1)], DType::F32));
        let (width, [inputs, _]) = (topology.last().width, topology.layer_sides()[topology.layers.len() - 1]);
        let len = records.as_ref().map_or(0, |_| record_len(width, self.rows, network.points_each));
        let record = || RecordLaunch::new(len, width, self.rows);
        let Launch { layout, pitch, grid, workspace } = Launch::new(
            on,
            patches.len() * self.runs,
            self.rows,
            topology.features + topology.gradient_width(),
        );
        let unused = on.empty([1], DType::F32);
        // SAFETY: the kernel touches only these patches' parts of each tensor, the table's weights, and its own tile.
        unsafe {
            point_mlp_backward::launch_unchecked(
                &on.client,
                grid.0,
                grid.1,
                network.table.arg(),
                network.operands.points.arg(),
                network.operands.weights.arg(),
                network.operands.biases.arg(),
                seeds.0.arg(),
                records.as_ref().unwrap_or(&network.table).arg(),
                workspace.arg(),
                activations.arg(),
                gradients.arg(),
                self.of_biases.arg(),
                self.of_points.as_ref().unwrap_or(&unused).arg(),
                network.work(patches, self.runs, pitch),
                record(),
                WantedLaunch::new(seeds.1, self.of_points.is_some().into()),
                layout,
                layout.tiling.element(),
            );
        }
        let stored = [&activations, &gradients, records.as_ref().unwrap_or(&network.table)];
        self.weight_sums.add(network, stored, record(), patches.len() * self.rows);
        if let Some(records) = records {
            launch!(add_last_weights[on, inputs * width](
                network.table.arg(),
                seeds.0.arg(),
                records.arg(),
                activations.arg(),
                self.of_weights.arg(),
                network.work(patches, 1, 0),
                record(),
            ));
        }
    }

    fn finish(self) -> Operands<Option<CubeTensor>> {
        self.weight_sums.finish(&self.of_weights);
        let shape = [self.network.patches, self.runs, self.network.topology.bias_count()];
        let of_biases =
            if self.runs == 1 { self.of_biases } else { Sums::of(&self.of_biases, 0, shape).total() };
        Operands {
            points: self.of_points,
            weights: Some(self.of_weights),
            biases: Some(of_biases.shaped([shape[0], shape[2]])),
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Wanted {
    /// Where the seeds of the launch's patches start.
    first_seed: usize,
    has_points: u32,
}

/// One tile of one patch.
#[derive(CubeType)]
struct Place {
    /// Among the launch's patches.
    patch: usize,
    /// The tile's first row.
    first: usize,
}

#[cube(launch_unchecked)]
fn point_mlp_backward<E: Float>(
    table: &[u32],
    points: &[f32],
    weights: &[f32],
    biases: &[f32],
    seeds: &[f32],
    records: &[i32],
    workspace: &mut [f32],
    activations: &mut [f32],
    gradients: &mut [f32],
    of_biases: &mut [f32],
    of_points: &mut [f32],
    work: Work,
    record: Record,
    wanted: Wanted,
    #[comptime] layout: Layout,
    #[define(E)] _element: ElemType,
) {
    if comptime![layout.shared_len == 0] {
        take_runs::<E>(
            table,
            points,
            weights,
            biases,
            seeds,
            records,
            workspace,
            activations,
            gradients,
            of_biases,
            of_points,
            &work,
            &record,
            &wanted,
            layout,
        );
    } else {
        let mut chip = Shared::<[f32]>::new_slice(layout.shared_len);
        take_runs::<E>(
            table,
            points,
            weights,
            biases,
            seeds,
            records,
            &mut chip,
            activations,
            gradients,
            of_biases,
            of_points,
            &work,
            &record,
            &wanted,
            layout,
        );
    }
}

/// Where the features of a tile's `row` start among those of all points.
#[cube]
fn point_of(records: &[i32], work: &Work, record: &Record, place: &Place, row: usize) -> usize {
    let mut point = place.first + row;
    if record.len > 0 {
        point = records[place.patch * record.len + PLACES + record.width + point] as usize;
    }
    ((work.first_patch + place.patch) * work.points + point) * work.features
}

#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel cannot hold its buffers in a struct")]
fn take_runs<E: Float>(
    table: &[u32],
    points: &[f32],
    weights: &[f32],
    biases: &[f32],
    seeds: &[f32],
    records: &[i32],
    chip: &mut [f32],
    activations: &mut [f32],
    gradients: &mut [f32],
    of_biases: &mut [f32],
    of_points: &mut [f32],
    work: &Work,
    record: &Record,
    wanted: &Wanted,
    #[comptime] layout: Layout,
) {
    let rows = comptime![layout.tiling.rows];
    let (origin, unit, last, is_max) =
        (origin(work, layout), UNIT_POS as usize, layer(table, work.layers), record.len > 0);
    let gradient_width = work.bias_count - select(is_max, last.width, 0);
    let mut tile = Tile::<E>::new(layout.tiling);
    for run in range_stepped(CUBE_POS, work.patches * work.runs, CUBE_COUNT) {
        let (patch, part, mut count) = (run / work.runs, run % work.runs, work.points);
        if is_max {
            count = records[patch * record.len] as usize;
        }
        // Each unit keeps to its own biases, here and below. A max's gradient is that of its layer's bias.
        let own_biases = (work.first_patch * work.runs + run) * work.bias_count;
        for column in range_stepped(unit, work.bias_count, UNITS) {
            let mut value = 0.0f32;
            if column >= gradient_width && part == 0 {
                let channel = column - gradient_width;
                let has_winner = records[patch * record.len + PLACES + channel] >= 0;
                value = select(has_winner, seeds[wanted.first_seed + patch * last.width + channel], 0.0f32);
            }
            of_biases[own_biases + column] = value;
        }
        let tiles = count.div_ceil(rows);
        for index in part * tiles / work.runs..(part + 1) * tiles / work.runs {
            let place = Place { patch, first: index * rows };
            let (live, stored) = ((count - place.first).min(rows), (record.rows - place.first).min(rows));
            let first_stored = patch * record.rows + place.first;
            for at in range_stepped(unit, rows * work.features, UNITS) {
                let (row, mut value) = (at / work.features, 0.0f32.runtime());
                if row < live {
                    value = points[point_of(records, work, record, &place, row) + at % work.features];
                }
                chip[origin + row * work.pitch + at % work.features] = value;
            }
            sync(layout);

            // The last layer's output is needed only for its ReLU.
            for activation in 1..work.layers + select(last.has_relu && !is_max, 1, 0) {
                let own = layer(table, activation);
                for column in range_stepped(0, own.width, WIDE) {
                    apply::<E>(
                        &mut tile,
                        &*chip,
                        weights,
                        biases,
                        work,
                        &own,
                        work.first_patch + patch,
                        column,
                        layout,
                    );
                    put::<E>(
                        &tile,
                        chip,
                        origin + own.column + column,
                        work.pitch,
                        rows,
                        own.width - column,
                        layout,
                    );
                    sync(layout);
                }
            }
            for at in range_stepped(unit, stored * last.column, UNITS) {
                activations[first_stored * last.column + at] =
                    chip[origin + at / last.column * work.pitch + at % last.column];
            }
            for at in range_stepped(unit, select(is_max, 0, rows * last.width), UNITS) {
                let (own, mut value) =
                    (origin + at / last.width * work.pitch + last.column + at % last.width, 0.0f32.runtime());
                if at < live * last.width && (!last.has_relu || chip[own] > 0.0) {
                    value = seeds[wanted.first_seed + first_stored * last.width + at];
                }
                chip[own] = value;
            }
            sync(layout);

            for back in 1..work.layers + wanted.has_points as usize {
                let own = layer(table, work.layers - back);
                for column in range_stepped(0, own.width, WIDE) {
                    tile.clear();
                    for later in work.layers - back + 1..work.layers + 1 {
                        let reader = layer(table, later);
                        if reader.input <= own.column {
                            let won = select(
                                is_max && later == work.layers,
                                wanted.first_seed + patch * last.width + 1,
                                0,
                            );
                            pull::<E>(
                                &mut tile, &*chip, weights, seeds, records, work, record, &place, &own,
                                &reader, column, won, layout,
                            );
                        }
                    }
                    tile.finish();
                    replace::<E>(
                        &tile,
                        chip,
                        origin + own.column + column,
                        work.pitch,
                        own.width - column,
                        own.has_relu,
                        layout,
                    );
                    sync(layout);
                }
            }

            for column in range_stepped(unit, gradient_width, UNITS) {
                let mut sum = 0.0f32;
                for row in 0..stored {
                    let value =
                        select(row < live, chip[origin + row * work.pitch + work.features + column], 0.0f32);
                    gradients[(first_stored + row) * gradient_width + column] = value;
                    sum += value;
                }
                of_biases[own_biases + column] += sum;
            }
            for at in range_stepped(unit, live * work.features * wanted.has_points as usize, UNITS) {
                let (row, feature) = (at / work.features, at % work.features);
                of_points[point_of(records, work, record, &place, row) + feature] =
                    chip[origin + row * work.pitch + feature];
            }
            sync(layout);
        }
    }
}

/// Adds to the `tile` what a `reader` sends back to [`WIDE`] columns of the activation `own`, from the `first` on. If the
/// reader is a max's layer, `won` is one more than where its channels' gradients start, and each goes to its winner's row.
#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel cannot hold its buffers in a struct")]
fn pull<E: Float>(
    tile: &mut Tile<E>,
    chip: &[f32],
    weights: &[f32],
    seeds: &[f32],
    records: &[i32],
    work: &Work,
    record: &Record,
    place: &Place,
    own: &Layer,
    reader: &Layer,
    first: usize,
    won: usize,
    #[comptime] layout: Layout,
) {
    let rows = comptime![layout.tiling.rows];
    let input = own.column - reader.input;
    for step in 0..reader.width.div_ceil(SIDE) + 1 {
        if won > 0 {
            #[unroll]
            for turn in 0..rows / SIDE {
                let (row, deep) = slot(turn, rows, true);
                let (channel, mut value) = (step * SIDE + deep, 0.0f32.runtime());
                if channel < reader.width {
                    let is_winner =
                        records[place.patch * record.len + PLACES + channel] == (place.first + row) as i32;
                    value = select(is_winner, seeds[won - 1 + channel], 0.0f32);
                }
                tile.next_left[turn] = value;
            }
        } else {
            fetch_columns(
                tile,
                chip,
                origin(work, layout),
                work.pitch,
                reader.column + step * SIDE,
                reader.column + reader.width,
                rows,
            );
        }
        fetch_weights(tile, weights, reader, input + first, input + own.width, step * SIDE, true);
        tile.step(step > 0, true, true);
    }
}

/// Puts the `tile`'s gradients in the place of their activations, from `start` on, and before any ReLU.
#[cube]
fn replace<E: Float>(
    tile: &Tile<E>,
    chip: &mut [f32],
    start: usize,
    pitch: usize,
    columns: usize,
    has_relu: bool,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for own_row in 0..comptime![layout.tiling.rows / SIDE] {
        #[unroll]
        for own_column in 0..WIDE / SIDE {
            if tile.column(own_column) < columns {
                let place = start + tile.row(own_row) * pitch + tile.column(own_column);
                chip[place] = select(
                    !has_relu || chip[place] > 0.0,
                    tile.sums[own_row * (WIDE / SIDE) + own_column],
                    0.0f32,
                );
            }
        }
    }
}

/// The weight gradient of a max's layer. A unit takes one weight past the launch's patches.
#[cube(launch)]
fn add_last_weights(
    table: &[u32],
    seeds: &[f32],
    records: &[i32],
    activations: &[f32],
    of_weights: &mut [f32],
    work: Work,
    record: Record,
) {
    let last = layer(table, work.layers);
    let (channel, input) = (ABSOLUTE_POS / last.inputs, ABSOLUTE_POS % last.inputs);
    if channel >= last.width {
        terminate!();
    }
    let mut sum = 0.0f32;
    for patch in 0..work.patches {
        let row = records[patch * record.len + PLACES + channel];
        if row >= 0 {
            let value = activations[(patch * record.rows + row as usize) * last.column + last.input + input];
            sum += seeds[(work.first_patch + patch) * last.width + channel] * value;
        }
    }
    of_weights[last.weights + input * last.width + channel] += sum;
}
