//! A 4x4 kernel at stride 2 in 25 of 64 multiplications.
//!
//! On the four phases of the fine image, side by side as channels, it is a 2x2 kernel at stride 1. That runs
//! as Winograd's F(4x4, 2x2), evaluated at 0, ±1, 1/2 and infinity. All threads share a block of whole
//! samples, so no sum depends on them.

use std::iter::repeat_n;
use std::ops::Range;

use rayon::prelude::*;

use super::transform::{TILE, read_tile, sandwich};
use super::{Reader, Weights, in_weight_order};
use crate::ops::conv::{Geometry, Side};
use crate::ops::kernel::{
    Isa, Packed, Scratch, Simd, Start, add_scaled, dispatch, for_each, matmul, padded, workers,
};
use crate::size::FLOAT;

/// The side of a phase under a tile, and of a transformed tile.
const SPAN: usize = 5;
const POSITIONS: usize = SPAN * SPAN;
/// The side of the fine image under a tile.
const FINE: usize = 2 * SPAN;
/// The phases of the image, and the taps of a phase.
const FOUR: usize = 4;
/// The terms that one piece of the weight's gradient has.
const PIECE: usize = 96;

/// Bᵀ.
const OF_FINE: [[f32; SPAN]; SPAN] = [
    [0.5, -1.0, -0.5, 1.0, 0.0],
    [0.0, -0.5, 0.5, 1.0, 0.0],
    [0.0, 0.5, -1.5, 1.0, 0.0],
    [0.0, -1.0, 0.0, 1.0, 0.0],
    [0.0, 0.5, -1.0, -0.5, 1.0],
];
/// Aᵀ.
const TO_COARSE: [[f32; SPAN]; TILE] = [
    [1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, 1.0, -1.0, 0.5, 0.0],
    [0.0, 1.0, 1.0, 0.25, 0.0],
    [0.0, 1.0, -1.0, 0.125, 1.0],
];
/// G.
const OF_TAPS: [[f32; 2]; SPAN] =
    [[2.0, 0.0], [1.0, 1.0], [-1.0 / 3.0, 1.0 / 3.0], [-8.0 / 3.0, -4.0 / 3.0], [0.0, 1.0]];
const TO_FINE: [[f32; SPAN]; SPAN] = transposed(OF_FINE);
const OF_COARSE: [[f32; TILE]; SPAN] = transposed(TO_COARSE);

const fn transposed<const R: usize, const C: usize>(matrix: [[f32; C]; R]) -> [[f32; R]; C] {
    let (mut turned, mut at) = ([[0.0; R]; C], 0);
    while at < R * C {
        turned[at % C][at / C] = matrix[at / C][at % C];
        at += 1;
    }
    turned
}

/// With fewer positions or channels, the transforms cost more than they save.
pub(super) fn serves(geometry: &Geometry) -> bool {
    let Geometry { fine, coarse, kernel, stride, before, .. } = *geometry;
    let is_halving = (kernel, stride, before) == ([1, 4, 4], [1, 2, 2], [0, 1, 1]) && fine.size[0] == 1;
    is_halving && geometry.rows() >= 384 && fine.channels.min(coarse.channels) >= 12
}

/// The taps that count towards a position, with their shares.
fn shares(position: usize) -> impl Iterator<Item = (usize, f32)> + Clone {
    (0..FOUR)
        .map(move |tap| (tap, OF_TAPS[position / SPAN][tap / 2] * OF_TAPS[position % SPAN][tap % 2]))
        .filter(|(_, share)| *share != 0.0)
}

/// Where a place of a phase's span lies in the fine tile.
#[inline(always)]
fn in_fine_tile(phase: usize, at: usize) -> usize {
    (2 * (at / SPAN) + phase / 2) * FINE + 2 * (at % SPAN) + phase % 2
}

#[derive(Clone, Copy)]
struct Tiling<'a> {
    geometry: &'a Geometry,
    across: usize,
    /// In a sample.
    tiles: usize,
    /// In a block.
    samples: usize,
    /// The padded channels of a phase.
    pitch: usize,
}

impl<'a> Tiling<'a> {
    fn new(geometry: &'a Geometry) -> Self {
        let [_, down, across] = geometry.coarse.size.map(|side| side.div_ceil(TILE));
        let blocks = geometry.samples.div_ceil((192 / (down * across)).max(2));
        Self {
            geometry,
            across,
            tiles: down * across,
            samples: geometry.samples.div_ceil(blocks),
            pitch: padded(geometry.fine.channels),
        }
    }

    fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.geometry.samples)
            .step_by(self.samples)
            .map(move |first| first..self.geometry.samples.min(first + self.samples))
    }

    /// The columns of a transformed fine tile, and of a coarse one.
    fn widths(self) -> [usize; 2] {
        [FOUR * self.pitch, self.geometry.coarse.channels]
    }

    /// At each position, a row for each tile of a block.
    fn transformed(self) -> [Vec<Scratch>; 2] {
        self.widths().map(|width| Scratch::many(POSITIONS, self.samples * self.tiles, width))
    }

    /// Of a tile in the coarse image.
    fn corner(self, tile: usize) -> [isize; 2] {
        [tile / self.across, tile % self.across].map(|index| (index * TILE) as isize)
    }

    fn room(self) -> Vec<f32> {
        vec![0.0; (FINE * FINE * self.pitch).max(TILE * TILE * padded(self.geometry.coarse.channels))]
    }

    /// Transforms a block of the fine image, or of the coarse one.
    fn read(
        self,
        isa: Isa,
        image: &Reader,
        is_fine: bool,
        block: &Range<usize>,
        transformed: &mut [Scratch],
    ) {
        let mut groups: Vec<_> =
            transformed.iter_mut().map(|position| position.row_groups_mut(self.tiles)).collect();
        let pieces = block.clone().map(|sample| {
            (sample, std::array::from_fn::<_, POSITIONS, _>(|at| groups[at].next().expect("a block fits")))
        });
        for_each(
            pieces,
            || self.room(),
            |room, (sample, mut rows)| {
                dispatch!(isa, |simd| for tile in 0..self.tiles {
                    let (corner, row) = (self.corner(tile), tile * (rows[0].len() / self.tiles));
                    if is_fine {
                        read_tile::<FINE>(
                            image,
                            self.geometry.fine,
                            sample,
                            corner.map(|place| 2 * place - 1),
                            room,
                        );
                        for (phase, channel) in (0..FOUR)
                            .flat_map(|phase| lanes(simd, self.pitch).map(move |channel| (phase, channel)))
                        {
                            sandwich(
                                simd,
                                &OF_FINE,
                                #[inline(always)]
                                |at| simd.load(&room[in_fine_tile(phase, at) * self.pitch + channel..]),
                                #[inline(always)]
                                |at, value| {
                                    simd.store(&mut rows[at][row + phase * self.pitch + channel..], value)
                                },
                            );
                        }
                    } else {
                        let pitch = padded(self.geometry.coarse.channels);
                        read_tile::<TILE>(image, self.geometry.coarse, sample, corner, room);
                        for channel in lanes(simd, pitch) {
                            sandwich(
                                simd,
                                &OF_COARSE,
                                #[inline(always)]
                                |at| simd.load(&room[at * pitch + channel..]),
                                #[inline(always)]
                                |at, value| simd.store(&mut rows[at][row + channel..], value),
                            );
                        }
                    }
                });
            },
        );
    }

    /// Transforms a block back, and adds it to the `output` of its samples.
    fn add(self, isa: Isa, transformed: &[Scratch], is_fine: bool, output: &mut [f32]) {
        let side = if is_fine { self.geometry.fine } else { self.geometry.coarse };
        let pitch = padded(side.channels);
        for_each(
            output.chunks_mut(side.len(1)).enumerate(),
            || self.room(),
            |room, (sample, output)| {
                dispatch!(isa, |simd| for tile in 0..self.tiles {
                    let rows: [_; POSITIONS] =
                        std::array::from_fn(|at| transformed[at].padded_row(sample * self.tiles + tile));
                    if is_fine {
                        for (phase, channel) in (0..FOUR)
                            .flat_map(|phase| lanes(simd, pitch).map(move |channel| (phase, channel)))
                        {
                            sandwich(
                                simd,
                                &TO_FINE,
                                #[inline(always)]
                                |at| simd.load(&rows[at][phase * pitch + channel..]),
                                #[inline(always)]
                                |at, value| {
                                    simd.store(&mut room[in_fine_tile(phase, at) * pitch + channel..], value)
                                },
                            );
                        }
                        add_tile(room, FINE, self.corner(tile).map(|place| 2 * place - 1), side, output);
                    } else {
                        for channel in lanes(simd, pitch) {
                            sandwich(
                                simd,
                                &TO_COARSE,
                                #[inline(always)]
                                |at| simd.load(&rows[at][channel..]),
                                #[inline(always)]
                                |at, value| simd.store(&mut room[at * pitch + channel..], value),
                            );
                        }
                        add_tile(room, TILE, self.corner(tile), side, output);
                    }
                });
            },
        );
    }
}

#[inline(always)]
fn lanes<S: Simd>(_: S, pitch: usize) -> impl Iterator<Item = usize> {
    (0..pitch).step_by(S::LANES)
}

/// What lies beyond the image is dropped.
#[inline(always)]
fn add_tile(tile: &[f32], len: usize, corner: [isize; 2], side: Side, image: &mut [f32]) {
    let Side { size: [_, height, width], channels } = side;
    let inside = |first: isize, end: usize| first.max(0) as usize..end.min((first + len as isize) as usize);
    for y in inside(corner[0], height) {
        for x in inside(corner[1], width) {
            let terms = &tile[((y as isize - corner[0]) as usize * len
                + (x as isize - corner[1]) as usize)
                * padded(channels)..];
            image[(y * width + x) * channels..][..channels]
                .iter_mut()
                .zip(terms)
                .for_each(|(sum, term)| *sum += term);
        }
    }
}

/// The coarse image from the fine one, or with `refines` the other way. `output` is zeros.
pub(super) fn product(
    isa: Isa,
    geometry: &Geometry,
    input: &Reader,
    weights: Weights,
    bias: &[f32],
    refines: bool,
    output: &mut [f32],
) {
    let (tiling, side) = (Tiling::new(geometry), if refines { geometry.fine } else { geometry.coarse });
    let (mut shape, mut sides) = (tiling.widths(), tiling.transformed());
    if refines {
        shape.reverse();
        sides.reverse();
    }
    let (mut taps, [mut inputs, mut products]) = (Packed::many(isa, repeat_n(shape, FOUR)), sides);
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
        if refines { packed.fill(|channel, term| at(term, channel)) } else { packed.fill(at) }
    });
    if bias.iter().any(|&bias| bias != 0.0) {
        output.chunks_exact_mut(side.channels).for_each(|row| row.copy_from_slice(&bias[..side.channels]));
    }
    for (block, output) in tiling.blocks().zip(output.chunks_mut(side.len(tiling.samples))) {
        tiling.read(isa, input, !refines, &block, &mut inputs);
        // A position's weights are made where they are used, and never leave the cache.
        let room = || Packed::many(isa, repeat_n(shape, 1)).remove(0);
        for_each(products.iter_mut().zip(&inputs).enumerate(), room, |own, (position, (product, inputs))| {
            own.combine(isa, shares(position).map(|(tap, share)| (share, &taps[tap])));
            matmul(isa, product, Start::Zero, inputs.top(block.len() * tiling.tiles), &*own, false);
        });
        tiling.add(isa, &products, refines, output);
    }
}

pub(super) fn weight_gradient(isa: Isa, geometry: &Geometry, fine: &Reader, coarse: &Reader) -> Vec<f32> {
    let tiling = Tiling::new(geometry);
    let ([terms, channels], [mut inputs, mut factors]) = (tiling.widths(), tiling.transformed());
    let mut sums = Scratch::many(terms.div_ceil(PIECE) * FOUR, PIECE, channels);
    for block in tiling.blocks() {
        tiling.read(isa, fine, true, &block, &mut inputs);
        tiling.read(isa, coarse, false, &block, &mut factors);
        for_each(
            sums.chunks_mut(FOUR).enumerate(),
            || Scratch::zeros(PIECE, channels),
            |product, (piece, taps)| {
                let own = piece * PIECE..terms.min((piece + 1) * PIECE);
                for (position, (inputs, factors)) in inputs.iter().zip(&factors).enumerate() {
                    matmul(
                        isa,
                        product,
                        Start::Zero,
                        inputs.top(block.len() * tiling.tiles).columns(own.clone()).transposed(),
                        factors,
                        false,
                    );
                    for ((tap, share), row) in
                        shares(position).flat_map(|share| (0..own.len()).map(move |row| (share, row)))
                    {
                        add_scaled(isa, taps[tap].padded_row_mut(row), share, product.padded_row(row));
                    }
                }
            },
        );
    }
    drop((inputs, factors));
    in_weight_order(geometry, |tap, channel| {
        let (y, x) = (tap / 4, tap % 4);
        let term = (y % 2 * 2 + x % 2) * tiling.pitch + channel;
        sums[term / PIECE * FOUR + y / 2 * 2 + x / 2].row(term % PIECE)
    })
}

pub(super) fn scratch_bytes(geometry: &Geometry, for_weights: bool, threads: usize) -> usize {
    let tiling = Tiling::new(geometry);
    let [terms, channels] = tiling.widths();
    let block: usize = [terms, channels]
        .iter()
        .map(|&width| Scratch::many_bytes(POSITIONS, tiling.samples * tiling.tiles, width))
        .sum();
    let rooms = workers(threads, tiling.samples)
        * (FINE * FINE * tiling.pitch + TILE * TILE * padded(channels))
        * FLOAT;
    let (pieces, matrices) = (terms.div_ceil(PIECE), |count| Packed::many_bytes(count, terms, channels));
    block
        + match for_weights {
            true => {
                Scratch::many_bytes(pieces * FOUR, PIECE, channels)
                    + rooms.max(workers(threads, pieces) * Scratch::bytes(PIECE, channels))
            }
            false => matrices(FOUR) + rooms.max(workers(threads, POSITIONS) * matrices(1)),
        }
}
