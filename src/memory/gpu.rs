//! What the fused ops allocate on a GPU, and what its memory pool adds.

use crate::ops::conv::Geometry;
use crate::ops::gpu_layout::{
    FEWEST_TILE_ROWS, OFF_CHIP_CUBES, group_patches, padded_len, runs, split_bytes, sum_bytes, tap_pieces,
    uses_tensor_cores,
};
use crate::ops::point_mlp::{Reduce, Topology};
use crate::size::{FLOAT, MIB};

/// The pool's pages for buffers up to 64 KiB, and its buffers for kernels' arguments.
const SMALL_PAGES: usize = 16 * MIB;

/// CubeCL 0.11 carves buffers from pages a little larger than the largest.
fn page(largest_buffer: usize) -> usize {
    (largest_buffer + MIB).next_multiple_of(MIB).max(2 * MIB)
}

/// What the pool reserves for so many `live` bytes. The margin is for the gaps in its pages.
pub(super) fn reserved(live: usize, largest_buffer: usize) -> usize {
    SMALL_PAGES + (live + live / 4).next_multiple_of(page(largest_buffer)) + page(largest_buffer)
}

/// The most live bytes for which it reserves at most `limit`.
pub(super) fn usable(limit: usize, largest_buffer: usize) -> usize {
    let page = page(largest_buffer);
    limit.saturating_sub(SMALL_PAGES + page) / page * page / 5 * 4
}

/// Forward, backward, and the largest buffer of either.
pub(crate) fn point_mlp(topology: &Topology, patches: usize, points: usize) -> [usize; 3] {
    let (last, rows) = (topology.last().width, topology.backward_rows(points));
    // Whether a tile fits in shared memory depends on the device.
    let tiles = OFF_CHIP_CUBES.min(patches * runs(patches, points))
        * FEWEST_TILE_ROWS
        * (topology.features + topology.bias_count() + 160);
    let forward = match topology.reduce {
        Reduce::None => 0,
        Reduce::Max => patches * (1 + 2 * runs(patches, points)) * last,
        Reduce::Moments => {
            let measured = group_patches(patches, points, 2 * points * last) * points;
            measured * last
                + 4 * last * last
                + (split_bytes(last, measured, last) + sum_bytes(measured, last)) / FLOAT
        }
    };
    let group = group_patches(patches, points, topology.backward_floats(points));
    let stored = group * topology.backward_floats(points);
    let of_biases = patches * runs(group, rows) * topology.bias_count();
    let of_weights: usize = topology.weight_sums(group * rows).iter().product();
    let besides = match topology.reduce {
        Reduce::None => 0,
        Reduce::Max => patches * last + group * (1 + last + rows + points),
        Reduce::Moments => 4 * last * last,
    };
    let widest = group * rows * topology.inner_width().max(topology.gradient_width());
    let largest = [of_weights, tiles, forward, widest, of_biases].into_iter().max().unwrap_or(0);
    [tiles + forward, tiles + stored + of_biases + of_weights + besides, largest].map(|floats| floats * FLOAT)
}

/// For the output or the input's gradient, and for the weight's.
pub(crate) fn conv(geometry: &Geometry) -> [usize; 2] {
    let weights = geometry.weights() * FLOAT;
    let of_norm_act = sum_bytes(geometry.input().len(geometry.samples), geometry.input().channels);
    if geometry.is_depthwise {
        return [weights + of_norm_act, weights + sum_bytes(geometry.rows(), geometry.weights())];
    }
    // cubek's kernels take their input with its norm applied.
    let activated = usize::from(uses_tensor_cores()) * geometry.fine.len(geometry.samples) * FLOAT;
    [
        weights + of_norm_act + activated,
        weights + split_bytes(geometry.coarse.channels, geometry.rows(), geometry.terms()) + activated,
    ]
}

/// What a resampling allocates besides its result and its maps, for so many `outputs` with so many `taps` each.
pub(crate) fn resampling(taps: usize, outputs: usize) -> usize {
    match tap_pieces(taps, outputs) {
        1 => 0,
        // The pieces' values and winners, and far fewer of the same to join them.
        pieces => 3 * pieces * outputs * FLOAT,
    }
}

/// The copy that a kernel of ours takes of an operand of this `shape`, if one of Burn's ops may have padded its rows.
pub(crate) fn dense_copy(shape: &[usize]) -> usize {
    let len = shape.iter().product::<usize>();
    if padded_len(shape) > len { len * FLOAT } else { 0 }
}
