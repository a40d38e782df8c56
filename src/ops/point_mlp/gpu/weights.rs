//! The weight gradients of all layers in one launch: each layer's stored inputs, transposed, times its stored gradients.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::Network;
use super::chip::layer;
use super::winners::{Record, RecordLaunch};
use crate::ops::gpu::sums::{Destination, Sums};
use crate::ops::gpu::tile::{Fragment, SIDE, Tile, Tiling, WIDE, slot};
use crate::ops::gpu::{Buffer, CubeTensor, grid};
use crate::ops::gpu_layout::{SMALL_TILE, UNITS};

/// The sums over all groups of patches. The rows of a group are split among cubes, and each split has sums of its own.
pub(super) struct WeightSums {
    /// `[splits, weights]`.
    partial: CubeTensor,
    splits: usize,
    weights: usize,
    has_terms: bool,
}

impl WeightSums {
    /// For groups of at most so many `rows`.
    pub(super) fn new(network: &Network, rows: usize) -> Self {
        let [splits, weights] = network.topology.weight_sums(rows);
        Self {
            partial: network.table.empty([(splits * weights).max(1)], DType::F32),
            splits,
            weights,
            has_terms: false,
        }
    }

    /// Adds a group of so many `rows`. Behind a max, `records` say how many rows of each patch count.
    pub(super) fn add(
        &mut self,
        network: &Network,
        [activations, gradients, records]: [&CubeTensor; 3],
        record: RecordLaunch,
        rows: usize,
    ) {
        let (topology, fragment) = (network.topology, Fragment::in_use(&activations.client));
        let tiling = Tiling {
            rows: SMALL_TILE,
            columns: if fragment.is_some() { WIDE } else { SMALL_TILE },
            fragment,
        };
        let tiles = topology.weight_tiles([tiling.rows, tiling.columns]);
        if tiles == 0 {
            return;
        }
        let extent = ExtentLaunch::new(
            topology.recomputed_layers(),
            topology.features,
            topology.inner_width(),
            topology.gradient_width(),
            self.weights,
            tiles,
            self.splits,
            rows,
            rows.div_ceil(self.splits).next_multiple_of(SIDE),
            std::mem::replace(&mut self.has_terms, true).into(),
        );
        let (count, dim) = grid(activations, self.splits * tiles * UNITS);
        // SAFETY: the kernel reads only these rows and their patches' records, and writes only the table's weights of each split.
        unsafe {
            point_mlp_weights::launch_unchecked(
                &activations.client,
                count,
                dim,
                network.table.arg(),
                records.arg(),
                activations.arg(),
                gradients.arg(),
                self.partial.arg(),
                extent,
                record,
                tiling,
                tiling.element(),
            );
        }
    }

    /// Writes the start of the flattened weights' `gradient`.
    pub(super) fn finish(self, gradient: &CubeTensor) {
        if self.has_terms {
            let destination = Destination { tensor: gradient, start: 0, stride: 0, adds: false };
            Sums::of(&self.partial, 0, [1, self.splits, self.weights]).write(destination);
        }
    }
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    layers: usize,
    features: usize,
    /// Of a row of the activations, and of one of the gradients, which has no columns for the features.
    activation_width: usize,
    gradient_width: usize,
    weights: usize,
    /// Of all layers.
    tiles: usize,
    splits: usize,
    rows: usize,
    /// The rows of one split.
    run: usize,
    /// Whether the sums already hold terms.
    adds: u32,
}

/// This unit's share of the rows `first..end` of a `matrix`, in so many of its `columns` from the `start` on.
#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel cannot hold its buffers in a struct")]
fn fetch(
    matrix: &[f32],
    pitch: usize,
    start: usize,
    columns: usize,
    first: usize,
    end: usize,
    next: &mut Array<f32>,
    #[comptime] across: usize,
) {
    #[unroll]
    for turn in 0..across / SIDE {
        let (column, deep) = slot(turn, across, false);
        let mut value = 0.0f32;
        if column < columns && first + deep < end {
            value = matrix[(first + deep) * pitch + start + column];
        }
        next[turn] = value;
    }
}

/// A cube makes one tile of one layer, for one split.
#[cube(launch_unchecked)]
fn point_mlp_weights<E: Float>(
    table: &[u32],
    records: &[i32],
    activations: &[f32],
    gradients: &[f32],
    partial: &mut [f32],
    extent: Extent,
    record: Record,
    #[comptime] tiling: Tiling,
    #[define(E)] _element: ElemType,
) {
    let (split, mut index, mut activation) =
        (CUBE_POS / extent.tiles, CUBE_POS % extent.tiles, 1usize.runtime());
    if split >= extent.splits {
        terminate!();
    }
    for earlier in 1..extent.layers {
        let other = layer(table, earlier);
        let tiles = other.inputs.div_ceil(tiling.rows) * other.width.div_ceil(tiling.columns);
        if activation == earlier && index >= tiles {
            index -= tiles;
            activation += 1;
        }
    }
    let own = layer(table, activation);
    let across = own.width.div_ceil(tiling.columns);
    let (input, output) = (index / across * tiling.rows, index % across * tiling.columns);
    let end = extent.rows.min((split + 1) * extent.run);

    let mut tile = Tile::<E>::new(tiling);
    tile.clear();
    let mut has_step = false.runtime();
    // The last turn fetches nothing, and multiplies the last step.
    for step in 0..extent.run / SIDE + 1 {
        let (first, mut is_live) = (split * extent.run + step * SIDE, true.runtime());
        if record.len > 0 && first < end {
            is_live = first % record.rows < records[first / record.rows * record.len] as usize;
        }
        if is_live {
            fetch(
                activations,
                extent.activation_width,
                own.input + input,
                own.inputs - input,
                first,
                end,
                &mut tile.next_left,
                tiling.rows,
            );
            let start = own.column - extent.features + output;
            fetch(
                gradients,
                extent.gradient_width,
                start,
                own.width - output,
                first,
                end,
                &mut tile.next_right,
                tiling.columns,
            );
            tile.step(has_step, false, false);
            has_step = true;
        }
    }
    tile.finish();

    let columns = comptime![tiling.columns / SIDE];
    #[unroll]
    for own_row in 0..comptime![tiling.rows / SIDE] {
        #[unroll]
        for own_column in 0..columns {
            let (row, column) = (input + tile.row(own_row), output + tile.column(own_column));
            if row < own.inputs && column < own.width {
                let (place, mut value) = (
                    split * extent.weights + own.weights + row * own.width + column,
                    tile.sums[own_row * columns + own_column],
                );
                if extent.adds == 1 {
                    value += partial[place];
                }
                partial[place] = value;
            }
        }
    }
}
