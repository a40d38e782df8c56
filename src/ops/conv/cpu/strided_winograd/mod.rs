//! A 4x4 kernel at stride 2 in 25 of 64 multiplications.
//!
//! On the four phases of the fine image, side by side as channels, it is a 2x2 kernel at stride 1. That runs
//! as Winograd's F(4x4, 2x2), evaluated at 0, ±1, 1/2 and infinity. All threads share a block of whole
//! samples, so no sum depends on them.

mod tiling;

use std::iter::repeat_n;

use rayon::prelude::*;
use tiling::{FOUR, POSITIONS, Tiling, shares};

use super::positions::{self, at, for_each_product};
use super::{Reader, Weights, in_weight_order};
use crate::ops::conv::Geometry;
use crate::ops::kernel::{
    Isa, PAD, Packed, Prefetch, Scratch, Start, add_scaled, for_each, matmul_into, parts, workers,
};

/// The terms that one piece of the weight's gradient has: the same for every thread, in whole register tiles.
fn piece_terms(terms: usize, threads: usize) -> usize {
    terms.div_ceil(threads * terms.div_ceil(threads * 96)).next_multiple_of(6)
}

/// With fewer positions or channels, the transforms cost more than they save.
pub(super) fn serves(geometry: &Geometry) -> bool {
    let Geometry { fine, coarse, kernel, stride, before, .. } = *geometry;
    let is_strided = (kernel, stride, before) == ([1, 4, 4], [1, 2, 2], [0, 1, 1]);
    let halves = fine.size == [1, 2 * coarse.size[1], 2 * coarse.size[2]] && geometry.dilation == [1; 3];
    is_strided
        && halves
        && !geometry.has_slabs
        && geometry.rows() >= 384
        && fine.channels.min(coarse.channels) >= 12
}

/// Those that the products of a full block are cut into.
fn band_count(tiling: Tiling, threads: usize) -> usize {
    let rows = tiling.samples * tiling.tiles;
    POSITIONS * rows.div_ceil(Scratch::band_rows(rows, parts(threads, POSITIONS)))
}

/// A product's inputs and outputs, from the fine side's and the coarse side's.
fn directed<T>([fine, coarse]: [T; 2], is_transposed: bool) -> [T; 2] {
    if is_transposed { [coarse, fine] } else { [fine, coarse] }
}

/// For each tap of a phase, `[inputs, outputs]`.
pub(super) fn pack(isa: Isa, geometry: &Geometry, weights: Weights, is_transposed: bool) -> Vec<Packed> {
    let tiling = Tiling::new(geometry);
    let mut taps = Packed::many(isa, repeat_n(directed(tiling.widths(), is_transposed), FOUR));
    taps.par_iter_mut().enumerate().for_each(|(tap, packed)| {
        let offset = |term: usize| {
            let (phase, channel) = (term / tiling.pitch, term % tiling.pitch);
            (channel < geometry.fine.channels)
                .then(|| weights.offset((2 * (tap / 2) + phase / 2) * 4 + 2 * (tap % 2) + phase % 2, channel))
        };
        let offsets: Vec<_> = (0..FOUR * tiling.pitch).map(offset).collect();
        let at = |term: usize, channel: usize| {
            offsets[term].map_or(0.0, |offset| weights.values[offset + channel * weights.coarse_stride])
        };
        if is_transposed { packed.fill(|channel, term| at(term, channel)) } else { packed.fill(at) }
    });
    taps
}

/// The coarse image from the fine one, or with `is_transposed` the other way.
pub(super) fn product(
    geometry: &Geometry,
    input: &Reader,
    taps: &[Packed],
    bias: &[f32],
    is_transposed: bool,
    output: &mut [f32],
) {
    let (tiling, side) = (Tiling::new(geometry), if is_transposed { geometry.fine } else { geometry.coarse });
    let (shape, [mut inputs, mut products]) =
        (directed(tiling.widths(), is_transposed), directed(tiling.transformed(), is_transposed));
    let isa = input.isa;
    // A position's weights are made where they are used, and never leave the cache.
    let room = |_| (Packed::many(isa, repeat_n(shape, 1)).remove(0), Prefetch::default());
    let threads = rayon::current_num_threads();
    let mut rooms: Vec<_> = (0..workers(threads, band_count(tiling, threads))).map(room).collect();
    for (block, output) in tiling.blocks().zip(output.chunks_mut(side.len(tiling.samples))) {
        tiling.read(input, !is_transposed, &block, &mut inputs);
        let mut bands = positions::products(
            products.band_groups(tiling.position_rows()),
            block.len() * tiling.tiles,
            threads,
        );
        for_each_product(&mut rooms, &mut bands, |(own, ahead), (position, band), next| {
            own.combine(isa, shares(*position).map(|(tap, share)| (share, &taps[tap])));
            ahead.clear();
            if let Some((position, band)) = next {
                ahead.add(inputs.row_values(at::<POSITIONS>(&inputs, *position, band.rows.clone())));
                ahead.add(band.values());
            }
            ahead.spread_over(band.rows.len() * shape[0] * shape[1]);
            matmul_into(
                isa,
                band,
                Start::Zero,
                inputs.rows(at::<POSITIONS>(&inputs, *position, band.rows.clone())),
                &*own,
                ahead,
            );
        });
        tiling.write(isa, &products, bias, is_transposed, output);
    }
}

/// For each piece of the terms and each tap of a phase, zeros of `[terms, coarse channels]`.
pub(super) fn weight_sums(geometry: &Geometry) -> Vec<Scratch> {
    let [terms, channels] = Tiling::new(geometry).widths();
    let each = piece_terms(terms, rayon::current_num_threads());
    Scratch::many(terms.div_ceil(each) * FOUR, each, channels)
}

pub(super) fn add_weight_sums(geometry: &Geometry, fine: &Reader, coarse: &Reader, sums: &mut [Scratch]) {
    let (tiling, isa) = (Tiling::new(geometry), fine.isa);
    let ([terms, channels], [mut inputs, mut factors]) = (tiling.widths(), tiling.transformed());
    let each = piece_terms(terms, rayon::current_num_threads());
    for block in tiling.blocks() {
        tiling.read(fine, true, &block, &mut inputs);
        tiling.read(coarse, false, &block, &mut factors);
        for_each(
            sums.chunks_mut(FOUR).enumerate(),
            || (Scratch::zeros(each, channels), Prefetch::default()),
            |(product, ahead), (piece, taps)| {
                let (own, rows) = (piece * each..terms.min((piece + 1) * each), block.len() * tiling.tiles);
                for position in 0..POSITIONS {
                    ahead.clear();
                    if position + 1 < POSITIONS {
                        let next = at::<POSITIONS>(&inputs, position + 1, 0..rows);
                        ahead.add_runs(
                            &inputs.row_values(next.clone())[own.start..],
                            rows,
                            inputs.pitch(),
                            own.len(),
                        );
                        ahead.add(factors.row_values(next));
                    }
                    ahead.spread_over(rows * own.len() * channels);
                    let tiles = at::<POSITIONS>(&inputs, position, 0..rows);
                    let left = inputs.rows(tiles.clone()).columns(own.clone()).transposed();
                    matmul_into(isa, &mut product.band(), Start::Zero, left, factors.rows(tiles), ahead);
                    for (tap, share) in shares(position) {
                        add_scaled(isa, taps[tap].values_mut(), share, product.values());
                    }
                }
            },
        );
    }
}

pub(super) fn weight_gradient(geometry: &Geometry, sums: &[Scratch]) -> Vec<f32> {
    let tiling = Tiling::new(geometry);
    let each = piece_terms(tiling.widths()[0], rayon::current_num_threads());
    in_weight_order(geometry, |channel, first, taps| {
        for (tap, values) in taps.iter_mut().enumerate() {
            let (y, x) = (tap / 4, tap % 4);
            let term = (y % 2 * 2 + x % 2) * tiling.pitch + channel;
            let row = sums[term / each * FOUR + y / 2 * 2 + x / 2].padded_row(term % each);
            values.copy_from_slice(&row[first..][..PAD]);
        }
    })
}

pub(super) fn scratch_bytes(geometry: &Geometry, for_weights: bool, threads: usize) -> [usize; 2] {
    let tiling = Tiling::new(geometry);
    let [terms, channels] = tiling.widths();
    let block: usize = [terms, channels]
        .iter()
        .map(|&width| Scratch::bytes(POSITIONS * tiling.position_rows(), width))
        .sum();
    let rooms = workers(threads, tiling.samples) * Scratch::bytes(1, tiling.room_len());
    let (each, bands) = (piece_terms(terms, threads), band_count(tiling, threads));
    let (pieces, matrices) = (terms.div_ceil(each), |count| Packed::many_bytes(count, terms, channels));
    let (lasting, each_thread) = match for_weights {
        true => (
            Scratch::many_bytes(pieces * FOUR, each, channels),
            workers(threads, pieces) * Scratch::bytes(each, channels),
        ),
        false => (matrices(FOUR), rooms + workers(threads, bands) * matrices(1)),
    };
    [lasting, block + rooms.max(each_thread)]
}
