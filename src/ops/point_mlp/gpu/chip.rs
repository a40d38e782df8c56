//! What both passes do with a tile of points on chip: a row for each point, which holds all its activations side by side.
//!
//! A table describes the layers, so that one compiled kernel serves every MLP of about the same width.

use burn::tensor::{DType, Int, Tensor};
use cubecl::prelude::*;

use crate::ops::gpu::order::relu;
use crate::ops::gpu::tile::{Fragment, SIDE, Tile, Tiling, WIDE, slot};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, grid, wrap};
use crate::ops::gpu_layout::{FEWEST_TILE_ROWS, OFF_CHIP_CUBES, UNITS};
use crate::ops::point_mlp::Topology;

/// The table's entries for each activation: the fields of [`Layer`], in their order.
const ENTRIES: usize = 6;

/// On the device of the tensor `on`.
pub(super) fn table(topology: &Topology, on: &CubeTensor) -> CubeTensor {
    let (mut entries, mut column, mut weights) =
        (vec![0, topology.features, 0, 0, 0, 0], topology.features, 0);
    for (layer, [inputs, width]) in topology.layers.iter().zip(topology.layer_sides()) {
        entries.extend([column, width, column - inputs, inputs, weights, layer.relu.into()]);
        (column, weights) = (column + width, weights + inputs * width);
    }
    let entries: Vec<_> = entries.into_iter().map(|entry| entry as i32).collect();
    let device = wrap::<1>(on.clone().shaped([on.len()])).device();
    Tensor::<1, Int>::from_ints(&entries[..], &device)
        .try_into_primitive::<Cube>()
        .expect("the device is a GPU")
}

/// The layer that makes an activation. Activation 0 is the points.
#[derive(CubeType)]
pub(super) struct Layer {
    /// Where the activation starts in a row.
    pub(super) column: usize,
    pub(super) width: usize,
    /// Likewise for the layer's input. The activations that it reads lie side by side.
    pub(super) input: usize,
    pub(super) inputs: usize,
    /// Where its `[inputs, width]` start among the flattened weights.
    pub(super) weights: usize,
    pub(super) has_relu: bool,
}

#[cube]
pub(super) fn layer(table: &[u32], activation: usize) -> Layer {
    let first = activation * ENTRIES;
    Layer {
        column: table[first] as usize,
        width: table[first + 1] as usize,
        input: table[first + 2] as usize,
        inputs: table[first + 3] as usize,
        weights: table[first + 4] as usize,
        has_relu: table[first + 5] == 1,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub(super) tiling: Tiling,
    /// The floats of shared memory that hold the tile. With none, it lies in the device's memory, and so in its caches.
    pub(super) shared_len: usize,
}

/// The patches of a launch. A cube takes a run of one patch's tiles at a time.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Work {
    pub(super) first_patch: usize,
    pub(super) patches: usize,
    pub(super) runs: usize,
    /// Of a patch.
    pub(super) points: usize,
    pub(super) features: usize,
    pub(super) layers: usize,
    pub(super) bias_count: usize,
    /// From one row of the tile to the next.
    pub(super) pitch: usize,
}

/// How a kernel is launched.
pub(super) struct Launch {
    pub(super) layout: Layout,
    pub(super) pitch: usize,
    pub(super) grid: (CubeCount, CubeDim),
    /// The tiles that shared memory does not hold.
    pub(super) workspace: CubeTensor,
}

impl Launch {
    /// For so many `runs` in all, of patches with so many `rows` of this `width`. It takes the largest tile that fits.
    pub(super) fn new(on: &CubeTensor, runs: usize, rows: usize, width: usize) -> Self {
        // Two rows, which a plane reads together, then lie in different banks.
        let pitch = width.next_multiple_of(32) + 16;
        let (room, fragment) =
            (on.client.properties().hardware.max_shared_memory_size, Fragment::in_use(&on.client));
        let layout = |rows: usize| Layout {
            tiling: Tiling { rows, columns: WIDE, fragment },
            // Similar widths share a kernel.
            shared_len: rows * (pitch.next_multiple_of(128) + 16),
        };
        let fits = |layout: &Layout| {
            layout.tiling.shared_bytes() + layout.shared_len * size_of::<f32>() + 256 <= room
        };
        let useful = [64, 32, FEWEST_TILE_ROWS]
            .into_iter()
            .filter(|&tile| tile < 2 * rows || tile == FEWEST_TILE_ROWS);
        let (layout, cubes, off_chip) = match useful.map(layout).find(fits) {
            Some(layout) => (layout, runs, 1),
            None => {
                let cubes = runs.min(OFF_CHIP_CUBES);
                (
                    Layout { shared_len: 0, ..layout(FEWEST_TILE_ROWS) },
                    cubes,
                    cubes * FEWEST_TILE_ROWS * pitch,
                )
            }
        };
        Self { layout, pitch, grid: grid(on, cubes * UNITS), workspace: on.empty([off_chip], DType::F32) }
    }
}

/// Makes what the cube's units have written to the tile visible to all of them.
#[cube]
pub(super) fn sync(#[comptime] layout: Layout) {
    if comptime![layout.shared_len == 0] {
        sync_storage();
    }
    sync_cube();
}

/// Where this cube's tile starts in whatever holds it.
#[cube]
pub(super) fn origin(work: &Work, #[comptime] layout: Layout) -> usize {
    CUBE_POS * work.pitch * comptime![if layout.shared_len == 0 { layout.tiling.rows } else { 0 }]
}

/// This unit's share of the columns `first..end` of the tile that starts at `origin`, as a left operand.
#[cube]
pub(super) fn fetch_columns<E: Float>(
    tile: &mut Tile<E>,
    chip: &[f32],
    origin: usize,
    pitch: usize,
    first: usize,
    end: usize,
    #[comptime] rows: usize,
) {
    #[unroll]
    for turn in 0..rows / SIDE {
        let (row, deep) = slot(turn, rows, true);
        let mut value = 0.0f32;
        if first + deep < end {
            value = chip[origin + row * pitch + first + deep];
        }
        tile.next_left[turn] = value;
    }
}

/// This unit's share of a block of a layer's weight, as a right operand. The block starts at this `input` and this
/// `output`, and the inputs end at `inputs`. Its depth is along the inputs unless it `is_transposed`.
#[cube]
pub(super) fn fetch_weights<E: Float>(
    tile: &mut Tile<E>,
    weights: &[f32],
    layer: &Layer,
    input: usize,
    inputs: usize,
    output: usize,
    #[comptime] is_transposed: bool,
) {
    #[unroll]
    for turn in 0..WIDE / SIDE {
        let (across, deep) = slot(turn, WIDE, is_transposed);
        let (row, column) =
            if is_transposed { (input + across, output + deep) } else { (input + deep, output + across) };
        let mut value = 0.0f32;
        if row < inputs && column < layer.width {
            value = weights[layer.weights + row * layer.width + column];
        }
        tile.next_right[turn] = value;
    }
}

/// Leaves [`WIDE`] of a layer's outputs, from the `first` on, in the `tile`'s sums. `bias` is where the patch's start.
#[cube]
#[expect(clippy::too_many_arguments, reason = "a kernel cannot hold its buffers in a struct")]
pub(super) fn apply<E: Float>(
    tile: &mut Tile<E>,
    chip: &[f32],
    weights: &[f32],
    biases: &[f32],
    work: &Work,
    layer: &Layer,
    patch: usize,
    first: usize,
    #[comptime] layout: Layout,
) {
    let rows = comptime![layout.tiling.rows];
    tile.clear();
    // The last turn fetches nothing, and multiplies the last step.
    for step in 0..layer.inputs.div_ceil(SIDE) + 1 {
        fetch_columns(
            tile,
            chip,
            origin(work, layout),
            work.pitch,
            layer.input + step * SIDE,
            layer.column,
            rows,
        );
        fetch_weights(tile, weights, layer, step * SIDE, layer.inputs, first, false);
        tile.step(step > 0, true, false);
    }
    tile.finish();
    #[unroll]
    for own_column in 0..WIDE / SIDE {
        let (column, mut bias) = (first + tile.column(own_column), 0.0f32.runtime());
        if column < layer.width {
            bias = biases[patch * work.bias_count + layer.column - work.features + column];
        }
        #[unroll]
        for own_row in 0..rows / SIDE {
            let value = tile.sums[own_row * (WIDE / SIDE) + own_column] + bias;
            tile.sums[own_row * (WIDE / SIDE) + own_column] = select(layer.has_relu, relu(value), value);
        }
    }
}

/// Writes the first `rows` and `columns` of the `tile`'s sums into a matrix with this `pitch`, from `start` on.
#[cube]
pub(super) fn put<E: Float>(
    tile: &Tile<E>,
    matrix: &mut [f32],
    start: usize,
    pitch: usize,
    rows: usize,
    columns: usize,
    #[comptime] layout: Layout,
) {
    #[unroll]
    for own_row in 0..comptime![layout.tiling.rows / SIDE] {
        #[unroll]
        for own_column in 0..WIDE / SIDE {
            let (row, column) = (tile.row(own_row), tile.column(own_column));
            if row < rows && column < columns {
                matrix[start + row * pitch + column] = tile.sums[own_row * (WIDE / SIDE) + own_column];
            }
        }
    }
}
