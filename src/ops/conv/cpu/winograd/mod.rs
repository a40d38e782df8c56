//! A kernel of 3x3 in each plane, in a quarter of the multiplications: Winograd's F(4x4, 3x3) on the planes, and
//! directly along the depth.
//!
//! A block of tiles is transformed, multiplied at each of the 36 positions, and transformed back. With small weights
//! each thread does that to blocks of its own. With large ones all threads share a larger block, so that the
//! scratch hardly grows with them. No sum depends on the threads.

mod matrices;
mod tiling;

use std::iter::repeat_n;
use std::ops::Range;

use matrices::{OF_TAPS, POSITIONS, TO_TAPS};
use tiling::{Block, Destination, Operand, Room, Tiling};

use super::positions::{at, for_each_product, products};
use super::reader::Reader;
use super::transform::{TILE, sandwich};
use super::{Weights, in_weight_order, ranges};
use crate::ops::conv::Geometry;
use crate::ops::kernel::{
    Band, Isa, PAD, Packed, Piece, Prefetch, Scratch, Simd, Start, dispatch, drain_into, for_each,
    for_each_then_merge, for_each_with, lanes, matmul_into, padded, workers,
};
use crate::size::{FLOAT, resident};

const PLANE_TAPS: usize = 9;

/// With fewer channels, or in a narrower image, the transforms cost more than they save. With few, they pay only in tiles
/// that are mostly full. In slabs of an image, a value's rounding would depend on where its slab starts.
pub(super) fn serves(geometry: &Geometry) -> bool {
    let Geometry { fine, coarse, kernel, stride, dilation, .. } = *geometry;
    let ([_, height, width], channels) = (coarse.size, fine.channels.min(coarse.channels));
    let fills_tiles = 2 * height * width >= height.next_multiple_of(TILE) * width.next_multiple_of(TILE);
    (kernel == [3; 3] || kernel == [1, 3, 3] && !geometry.has_slabs)
        && (stride, dilation) == ([1; 3], [1; 3])
        && channels >= if fills_tiles { 8 } else { 32 }
        && width >= 3
}

/// What each position sums over: the fine channels of each plane of the kernel.
fn terms(geometry: &Geometry) -> usize {
    geometry.kernel[0] * geometry.fine.channels
}

/// For each position, `[terms, coarse channels]`.
pub(super) fn pack(isa: Isa, geometry: &Geometry, weights: Weights) -> Vec<Packed> {
    let channels = geometry.fine.channels;
    let mut packed = Packed::many(isa, repeat_n([terms(geometry), geometry.coarse.channels], POSITIONS));
    let count = packed[0].piece_count();
    let mut of_positions: Vec<_> = packed.iter_mut().map(Packed::pieces).collect();
    let pieces = (0..count).map(move |_| {
        std::array::from_fn::<_, POSITIONS, _>(|at| of_positions[at].next().expect("they were counted"))
    });
    for_each(
        pieces,
        || vec![0.0; PLANE_TAPS * Packed::PIECE_VALUES],
        |taps, mut pieces| {
            let Piece { rows, columns, values } = &pieces[0];
            let (len, width) = (values.len(), values.len() / rows.len());
            taps.fill(0.0);
            for (term, row) in rows.clone().zip((0..).step_by(width)) {
                let offsets: [_; PLANE_TAPS] = std::array::from_fn(|tap| {
                    weights.offset(term / channels * PLANE_TAPS + tap, term % channels)
                });
                for (coarse, place) in columns.clone().zip(row..) {
                    for (tap, offset) in offsets.iter().enumerate() {
                        taps[tap * len + place] = weights.values[offset + coarse * weights.coarse_stride];
                    }
                }
            }
            dispatch!(isa, |simd| for place in (0..len).step_by(lanes(simd)) {
                sandwich(
                    simd,
                    &OF_TAPS,
                    #[inline(always)]
                    |tap| simd.load(&taps[tap * len + place..]),
                    #[inline(always)]
                    |at, value| simd.store(&mut pieces[at].values[place..], value),
                );
            });
        },
    );
    packed
}

/// The scratch of one block, and of the threads that work on it.
struct Workspace {
    inputs: Scratch,
    /// The products, or the transformed gradient of the output.
    coarse: Scratch,
    rooms: Vec<Room>,
}

impl Tiling<'_> {
    /// How many workspaces there are, and how many threads each has.
    fn teams(self, threads: usize) -> [usize; 2] {
        match self.is_shared {
            true => [1, workers(threads, self.max_strips().max(POSITIONS))],
            false => [workers(threads, self.block_count().div_ceil(self.segment)), 1],
        }
    }

    /// Those of a workspace's two matrices.
    fn shapes(self) -> [[usize; 2]; 2] {
        [Operand::Input, Operand::OutputGradient].map(|operand| self.transformed_shape(operand))
    }

    fn workspace(self) -> Workspace {
        let [inputs, coarse] = self.shapes().map(|[rows, columns]| Scratch::unfilled(rows, columns));
        Workspace { inputs, coarse, rooms: self.rooms(self.teams(rayon::current_num_threads())[1]) }
    }

    /// Where each term lies from the start of a tile's row in the transformed `inputs`.
    fn term_offsets(self, block: &Block, inputs: &Scratch) -> Vec<usize> {
        let planes = (0..self.geometry.kernel[0]).map(|plane| plane * block.tiles.len() * inputs.pitch());
        planes.flat_map(|first| first..first + self.geometry.fine.channels).collect()
    }

    /// Hands `multiply` the first so many `rows` of each position's output, in bands. If the threads share the block,
    /// `prefetch` adds what else such a call reads.
    fn multiply<'a>(
        self,
        rooms: &mut [Room],
        (outputs, rows, work): (impl ExactSizeIterator<Item = Band<'a>>, usize, usize),
        prefetch: impl Fn(usize, &mut Prefetch) + Sync,
        multiply: impl Fn(usize, &mut Band, &mut Prefetch) + Sync,
    ) {
        let mut products = products(outputs, rows, rooms.len());
        let work = work / products.len();
        for_each_product(rooms, &mut products, |Room { ahead, .. }, (position, band), next| {
            if let Some((position, band)) = next.filter(|_| self.is_shared) {
                ahead.clear();
                prefetch(*position, ahead);
                ahead.add(band.values());
                ahead.spread_over(work);
            }
            multiply(*position, band, ahead);
        });
    }

    /// The multiply-adds of a block.
    fn work(self, block: &Block) -> usize {
        POSITIONS * block.rows() * terms(self.geometry) * padded(self.geometry.coarse.channels)
    }
}

/// Adds the first so many `rows` of one position.
fn prefetch_position(transformed: &Scratch, rows: usize, position: usize, ahead: &mut Prefetch) {
    ahead.add(transformed.row_values(at::<POSITIONS>(transformed, position, 0..rows)));
}

pub(super) fn conv(geometry: &Geometry, fine: &Reader, weights: &[Packed], bias: &[f32], output: &mut [f32]) {
    let (tiling, isa) = (Tiling::new(geometry, false), fine.isa);
    let [count, _] = tiling.teams(rayon::current_num_threads());
    let mut workspaces: Vec<_> = (0..count).map(|_| tiling.workspace()).collect();
    let mut lines: Vec<_> = output.chunks_mut(geometry.coarse.size[2] * geometry.coarse.channels).collect();
    let segments = ranges(0..tiling.block_count(), tiling.segment).map(|blocks| {
        let outputs = blocks.clone().map(|block| tiling.destinations(&tiling.block(block), &mut lines));
        (blocks, outputs.collect::<Vec<_>>())
    });
    for_each_with(
        &mut workspaces,
        segments,
        |Workspace { inputs, coarse: products, rooms }, (blocks, outputs)| {
            for (index, output) in blocks.clone().zip(outputs) {
                let block = tiling.block(index);
                tiling.read(Operand::Input, fine, &block, rooms, inputs);
                if !tiling.is_shared {
                    let ahead = &mut rooms[0].ahead;
                    ahead.clear();
                    output.iter().flat_map(|(_, lines)| lines).for_each(|line| ahead.add(line));
                    if index + 1 < blocks.end {
                        tiling.prefetch(Operand::Input, fine, &tiling.block(index + 1), ahead);
                    }
                    ahead.spread_over(tiling.work(&block));
                }
                let (offsets, input_rows) = (tiling.term_offsets(&block, inputs), tiling.input_rows(&block));
                tiling.multiply(
                    rooms,
                    (
                        products.band_groups(tiling.position_rows(Operand::OutputGradient)),
                        block.rows(),
                        tiling.work(&block),
                    ),
                    |position, ahead| prefetch_position(inputs, input_rows, position, ahead),
                    |position, band, ahead| {
                        let left =
                            inputs.listed(at::<POSITIONS>(inputs, position, band.rows.clone()), &offsets);
                        matmul_into(isa, band, Start::Zero, left, &weights[position], ahead);
                    },
                );
                tiling.write(isa, products, bias, rooms, output);
            }
        },
    );
}

/// For each position, zeros of `[terms, coarse channels]`.
pub(super) fn weight_sums(geometry: &Geometry) -> Vec<Scratch> {
    Scratch::many(POSITIONS, terms(geometry), geometry.coarse.channels)
}

pub(super) fn add_weight_sums(geometry: &Geometry, fine: &Reader, coarse: &Reader, totals: &mut [Scratch]) {
    let (tiling, isa) = (Tiling::new(geometry, true), fine.isa);
    let add =
        |Workspace { inputs, coarse: factors, rooms }: &mut _, blocks: Range<usize>, sums: &mut [Scratch]| {
            for index in blocks.clone() {
                let block = tiling.block(index);
                tiling.read(Operand::Input, fine, &block, rooms, inputs);
                tiling.read(Operand::OutputGradient, coarse, &block, rooms, factors);
                if !tiling.is_shared && index + 1 < blocks.end {
                    let (next, ahead) = (tiling.block(index + 1), &mut rooms[0].ahead);
                    ahead.clear();
                    tiling.prefetch(Operand::Input, fine, &next, ahead);
                    tiling.prefetch(Operand::OutputGradient, coarse, &next, ahead);
                    ahead.spread_over(tiling.work(&block));
                }
                let offsets = tiling.term_offsets(&block, inputs);
                tiling.multiply(
                    rooms,
                    (sums.iter_mut().map(Scratch::band), terms(geometry), tiling.work(&block)),
                    |position, ahead| {
                        prefetch_position(inputs, tiling.input_rows(&block), position, ahead);
                        prefetch_position(factors, block.rows(), position, ahead);
                    },
                    |position, band, ahead| {
                        let left = inputs.listed(
                            at::<POSITIONS>(inputs, position, 0..block.rows()),
                            &offsets[band.rows.clone()],
                        );
                        let right = factors.rows(at::<POSITIONS>(factors, position, 0..block.rows()));
                        matmul_into(isa, band, Start::Output, left.transposed(), right, ahead);
                    },
                );
            }
        };
    if tiling.is_shared {
        return add(&mut tiling.workspace(), 0..tiling.block_count(), totals);
    }
    for_each_then_merge(
        ranges(0..tiling.block_count(), tiling.segment),
        || (tiling.workspace(), weight_sums(geometry)),
        |(workspace, sums), blocks| add(workspace, blocks, sums),
        |(_, sums)| totals.iter_mut().zip(sums).for_each(|(total, sums)| drain_into(isa, total, sums)),
    );
}

pub(super) fn weight_gradient(isa: Isa, geometry: &Geometry, sums: &[Scratch]) -> Vec<f32> {
    in_weight_order(geometry, |channel, first, taps| {
        for (plane, taps) in taps.chunks_exact_mut(PLANE_TAPS).enumerate() {
            let term = plane * geometry.fine.channels + channel;
            dispatch!(isa, |simd| for lane in (0..PAD).step_by(lanes(simd)) {
                sandwich(
                    simd,
                    &TO_TAPS,
                    #[inline(always)]
                    |at| simd.load(&sums[at].padded_row(term)[first + lane..]),
                    #[inline(always)]
                    |tap, value| simd.store(&mut taps[tap][lane..], value),
                );
            });
        }
    })
}

pub(super) fn scratch_bytes(geometry: &Geometry, for_weights: bool, threads: usize) -> [usize; 2] {
    let (tiling, coarse) = (Tiling::new(geometry, for_weights), geometry.coarse);
    let matrices = if for_weights { Scratch::many_bytes } else { Packed::many_bytes };
    let (lasting, [teams, each]) =
        (matrices(POSITIONS, terms(geometry), coarse.channels), tiling.teams(threads));
    let mut workspace = each * Scratch::bytes(1, tiling.room_len());
    workspace += tiling.shapes().iter().map(|&[rows, columns]| Scratch::bytes(rows, columns)).sum::<usize>();
    if for_weights {
        return [lasting, teams * (workspace + if tiling.is_shared { 0 } else { lasting })];
    }
    workspace += 2 * tiling.segment * tiling.max_strips() * size_of::<Destination>();
    let lines = resident(geometry.rows() / coarse.size[2] * size_of::<&[f32]>());
    let pieces = (terms(geometry) * padded(coarse.channels)).div_ceil(Packed::PIECE_VALUES / 8);
    let packing = workers(threads, pieces) * PLANE_TAPS * Packed::PIECE_VALUES * FLOAT;
    [lasting, (teams * workspace + lines).max(packing)]
}

/// The multiply-adds of one product, and the values that it transforms.
pub(super) fn work(geometry: &Geometry) -> [f64; 2] {
    let (tiling, Geometry { fine, coarse, .. }) = (Tiling::new(geometry, false), *geometry);
    let positions = (POSITIONS * tiling.all_tiles()) as f64;
    let outputs = positions * (coarse.size[0] * padded(coarse.channels)) as f64;
    [outputs * terms(geometry) as f64, outputs + positions * (fine.size[0] * padded(fine.channels)) as f64]
}
