//! What the fused ops allocate on a GPU, and what its memory pool adds.

use crate::ops::conv::Geometry;
use crate::ops::gpu_layout::{group_patches, split_bytes, sum_bytes};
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
    let (all, last) = (topology.bias_count(), topology.layers[topology.layers.len() - 1].width);
    let back_rows = if topology.reduce == Reduce::Max { last } else { points };
    let [rows, back_rows] = [points, back_rows].map(|rows| group_patches(patches, rows) * rows);
    let kept = &topology.layers[..topology.layers.len() - usize::from(topology.reduce != Reduce::Moments)];
    let stored: usize = kept.iter().map(|layer| layer.width).sum();
    let widest = kept.iter().map(|layer| layer.width).fold(topology.features, usize::max);
    let split = split_bytes(widest, rows.max(back_rows), widest.max(last)).max(split_bytes(
        64,
        rows.max(back_rows),
        64,
    ));
    let moments = if topology.reduce == Reduce::Moments { 4 * last * last * FLOAT + split } else { 0 };
    let forward = rows * (stored + last / 32) * FLOAT + moments;
    let of_last = if topology.reduce == Reduce::Max { topology.features } else { all - stored };
    let backward = back_rows * (2 * stored + of_last) * FLOAT + split + moments;
    [forward, backward, (rows.max(back_rows) * widest * FLOAT).max(split)]
}

/// For the output or the input's gradient, and for the weight's.
pub(crate) fn conv(geometry: &Geometry) -> [usize; 2] {
    let weights = geometry.weights() * FLOAT;
    let of_norm_act = sum_bytes(geometry.input().len(geometry.samples), geometry.input().channels);
    [
        weights + of_norm_act,
        weights + split_bytes(geometry.coarse.channels, geometry.rows(), geometry.terms()),
    ]
}
