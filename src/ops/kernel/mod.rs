//! What the CPU kernels share: instruction-set dispatch, the matmul, scratch and threading.
//!
//! All `unsafe` of the ops lives below this module.

mod aligned;
mod flex;
mod grid;
mod isa;
mod matmul;
mod matrix;
mod order;
mod packed;
mod prefetch;
mod rows;
mod simd;
mod workers;

pub(crate) use flex::{Dense, overwrite, to_flex};
pub(crate) use grid::{Grid, GridMut, GridRuns};
pub(crate) use isa::{Isa, dispatch};
pub(crate) use matmul::{Start, TILE_ROWS, matmul, matmul_into, matmul_rate};
pub(crate) use matrix::{Band, Matrix, PAD, Scratch, padded};
pub(crate) use order::{Index, Real, beats, index_type, offer, offer_all, with_types};
pub(crate) use packed::{Packed, Piece};
pub(crate) use prefetch::{Prefetch, prefetch_beyond};
pub(crate) use rows::{add_scaled, column_max, column_sums, drain_into, relu_backward, subtract_from_rows};
pub(crate) use simd::{Simd, lanes};
pub(crate) use workers::{
    RUN, filled, for_each, for_each_then_merge, for_each_with, parts, try_for_each, unfilled, workers,
};
