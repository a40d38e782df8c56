//! How the GPU kernels divide their work, and the scratch that follows from it.
//!
//! It depends on shapes and the precision alone, and the memory forecast reads it too.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::size::{FLOAT, MIB};

/// In a cube. Every device allows as many.
pub(crate) const UNITS: usize = 256;
/// Kernels index with 32 bits.
#[cfg(feature = "gpu")]
pub(crate) const MAX_ELEMENTS: usize = 1 << 31;
/// Cubes that fill the largest cards.
pub(super) const FILL: usize = 512;
/// The side of the matmul's smaller tile.
pub(super) const SMALL_TILE: usize = 64;
/// A point MLP takes its patches in groups, whose activations may have so many bytes for each point of the call. The
/// planner makes that as large as the budget allows, and its launches stay as few.
const GROUP_BYTES_A_POINT: usize = 128;
const LEAST_GROUP_BYTES: usize = 4 * MIB;
/// The rows of a point MLP's smallest tile, which are those that it takes where shared memory holds none.
pub(crate) const FEWEST_TILE_ROWS: usize = 16;
/// The cubes that it then launches at most, since each has its tile in the device's memory.
pub(crate) const OFF_CHIP_CUBES: usize = 128;

static USES_TENSOR_CORES: AtomicBool = AtomicBool::new(false);
static PADS_ROWS: AtomicBool = AtomicBool::new(false);

/// Says how this process computes from now on. Like PyTorch's `allow_tf32`, that holds for all of its threads.
pub(crate) fn configure(uses_tensor_cores: bool, pads_rows: bool) {
    USES_TENSOR_CORES.store(uses_tensor_cores, Ordering::Relaxed);
    PADS_ROWS.store(pads_rows, Ordering::Relaxed);
}

/// Whether matmuls and convolutions may round their inputs.
pub(crate) fn uses_tensor_cores() -> bool {
    USES_TENSOR_CORES.load(Ordering::Relaxed)
}

/// The floats that one of Burn's ops takes for a row of this `width`. CUDA aligns a row to the power of two that
/// holds it, from 16 to 512 bytes.
pub(crate) fn padded(width: usize) -> usize {
    match width {
        2.. if PADS_ROWS.load(Ordering::Relaxed) => {
            width.next_multiple_of(width.next_power_of_two().clamp(4, 128))
        }
        _ => width,
    }
}

/// Likewise for a tensor of this `shape`.
pub(crate) fn padded_len(shape: &[usize]) -> usize {
    shape.split_last().map_or(1, |(&width, rows)| rows.iter().product::<usize>() * padded(width))
}

/// How many runs of its depth a product with a small output is split into.
pub(super) fn splits(rows: usize, depth: usize, columns: usize) -> usize {
    splits_of_tiles(rows.div_ceil(SMALL_TILE) * columns.div_ceil(SMALL_TILE), depth)
}

/// The same for an output of so many small `tiles`.
pub(super) fn splits_of_tiles(tiles: usize, depth: usize) -> usize {
    (FILL / tiles).min(depth / 256).max(depth.div_ceil(1 << 18)).max(1)
}

pub(crate) fn split_bytes(rows: usize, depth: usize, columns: usize) -> usize {
    splits(rows, depth, columns) * rows * columns * FLOAT
}

/// How many units share the rows of one column of a sum.
pub(super) fn pieces(rows: usize, all_columns: usize) -> usize {
    (FILL * UNITS / all_columns).min(rows / 16).max(rows.div_ceil(1 << 15)).max(1)
}

/// How many units share the `taps` of one of so many `outputs` of a resampling.
pub(crate) fn tap_pieces(taps: usize, outputs: usize) -> usize {
    if taps <= 64 { 1 } else { pieces(taps, outputs) }
}

/// For two sums of each column.
pub(crate) fn sum_bytes(rows: usize, all_columns: usize) -> usize {
    2 * pieces(rows, all_columns) * all_columns * FLOAT
}

/// The patches of a group, among `patches` of so many `points`, if each holds so many `floats` meanwhile.
pub(crate) fn group_patches(patches: usize, points: usize, floats: usize) -> usize {
    let room = (patches * points * GROUP_BYTES_A_POINT).clamp(LEAST_GROUP_BYTES, 1 << 30);
    patches.div_ceil(patches.div_ceil((room / (floats * FLOAT)).max(1)))
}

/// How many cubes share the `rows` of one patch, among so many `patches` of a launch.
pub(crate) fn runs(patches: usize, rows: usize) -> usize {
    (FILL / 2).div_ceil(patches).min(rows.div_ceil(FEWEST_TILE_ROWS))
}

/// The floats that a parameter takes in the one tensor that an update makes of all. A view that starts at a multiple of
/// 512 bytes is no copy on any device.
pub(crate) fn parameter_room(len: usize) -> usize {
    len.next_multiple_of(512 / FLOAT)
}
