//! Blocks of tiles, and their way to the transformed domain and back.

use std::ops::Range;

use super::matrices::{OfInputs, OfOutputs, POSITIONS, SPAN, ToOutputs};
use crate::ops::conv::cpu::ranges;
use crate::ops::conv::cpu::reader::{Reader, Rectangle, write_positions};
use crate::ops::conv::cpu::transform::{TILE, Transform, sandwich};
use crate::ops::conv::{Geometry, Side};
use crate::ops::kernel::{
    Grid, GridMut, GridRuns, Isa, Prefetch, Scratch, Simd, TILE_ROWS, dispatch, for_each_with, lanes, padded,
};

/// The rows that a thread's own block has for each position: in a 2D product, and in any other.
const OWN_ROWS: [usize; 2] = [48, 72];
/// Those of a shared block, which must hide the reading of the weights and stay in the last cache: in 2D, and in 3D.
const SHARED_ROWS: [usize; 2] = [192, 280];
/// Threads share a block if a position has more weights than this: in a product, and in the weight's gradient, where
/// each thread would have sums of its own.
const MAX_OWN_WEIGHTS: [usize; 2] = [1 << 14, 6 << 10];
/// About the tiles in a strip, times their channels. The strip's positions then stay in the first cache.
const STRIP_CHANNELS: usize = 256;
/// Threads that have blocks of their own take about so many segments of them in all.
const SEGMENTS: usize = 32;

/// Some tiles over some planes. The tiles of a plane are counted by sample, then row, then column.
#[derive(Clone)]
pub(super) struct Block {
    pub(super) tiles: Range<usize>,
    /// Of the coarse grid.
    pub(super) planes: Range<usize>,
}

impl Block {
    /// One for each tile of each plane.
    pub(super) fn rows(&self) -> usize {
        self.tiles.len() * self.planes.len()
    }
}

/// Which tensor a block is read from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operand {
    Input,
    OutputGradient,
}

/// Neighbouring tiles of one row, which are read or written together.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    sample: usize,
    /// Counted from the block's first.
    plane: usize,
    /// Of the first tile, in the coarse plane.
    corner: [usize; 2],
    len: usize,
    /// That of the first tile, in its block.
    row: usize,
}

/// A strip, and its part of each line of the output.
pub(super) type Destination<'a> = (Strip, [&'a mut [f32]; TILE]);

/// One thread's scratch.
pub(super) struct Room {
    /// The positions of a strip.
    positions: Scratch,
    pub(super) ahead: Prefetch,
}

#[derive(Clone, Copy)]
pub(super) struct Tiling<'a> {
    pub(super) geometry: &'a Geometry,
    /// Tiles in a row, and rows in a plane.
    across: usize,
    down: usize,
    /// The most in a block, and in a strip.
    tiles: usize,
    planes: usize,
    strip_len: usize,
    /// The blocks that a thread takes at a time. It prefetches each while it multiplies the one before.
    pub(super) segment: usize,
    /// Whether all threads work on one block. Otherwise each has its own, which never leaves its cache.
    pub(super) is_shared: bool,
}

impl<'a> Tiling<'a> {
    pub(super) fn new(geometry: &'a Geometry, for_weights: bool) -> Self {
        let (Geometry { fine, coarse, .. }, halo) = (*geometry, geometry.kernel[0] - 1);
        let [depth, height, width] = coarse.size;
        let (across, down) = (width.div_ceil(TILE), height.div_ceil(TILE));
        let (all, widest) = (geometry.samples * down * across, padded(fine.channels.max(coarse.channels)));
        let weights = geometry.kernel[0] * padded(fine.channels) * padded(coarse.channels);
        let own_rows = OWN_ROWS[usize::from(halo > 0 || for_weights)];
        // A segment of the weight's gradient must also pay for merging its sums.
        let shortest = if for_weights { 6 } else { 1 };
        let is_shared =
            weights > MAX_OWN_WEIGHTS[usize::from(for_weights)] || all * depth < 4 * shortest * own_rows;
        let rows = if is_shared { SHARED_ROWS[usize::from(halo > 0)] } else { own_rows };
        let evenly = |len: usize, most: usize| len.div_ceil(len.div_ceil(most.max(1)));
        // Blocks are as deep as they can be, since their halo is transformed twice.
        let planes =
            if halo == 0 { 1 } else { evenly(depth, rows / all.min(if is_shared { 12 } else { TILE_ROWS })) };
        let most_tiles = (rows / planes).min((rows + rows / 4) / (planes + halo)).max(1);
        // Even blocks share the work out best. A shared one stays full, so that a larger grid takes no less scratch.
        let tiles = if is_shared { all.min(most_tiles) } else { evenly(all, most_tiles) };
        let strip_len = evenly(across, STRIP_CHANNELS / widest);
        let blocks = all.div_ceil(tiles) * depth.div_ceil(planes);
        let segment = if is_shared { 1 } else { blocks.div_ceil(SEGMENTS).clamp(shortest, 64) };
        Self { geometry, across, down, tiles, planes, strip_len, segment, is_shared }
    }

    pub(super) fn all_tiles(self) -> usize {
        self.geometry.samples * self.down * self.across
    }

    pub(super) fn block_count(self) -> usize {
        self.all_tiles().div_ceil(self.tiles) * self.geometry.coarse.size[0].div_ceil(self.planes)
    }

    pub(super) fn block(self, index: usize) -> Block {
        let (depth, layers) =
            (self.geometry.coarse.size[0], self.geometry.coarse.size[0].div_ceil(self.planes));
        let (tile, plane) = (index / layers * self.tiles, index % layers * self.planes);
        Block {
            tiles: tile..self.all_tiles().min(tile + self.tiles),
            planes: plane..depth.min(plane + self.planes),
        }
    }

    fn side(self, operand: Operand) -> Side {
        if operand == Operand::Input { self.geometry.fine } else { self.geometry.coarse }
    }

    fn halo(self, operand: Operand) -> usize {
        if operand == Operand::Input { self.geometry.kernel[0] - 1 } else { 0 }
    }

    /// Those that a block has of the transformed input.
    pub(super) fn input_rows(self, block: &Block) -> usize {
        block.rows() + self.halo(Operand::Input) * block.tiles.len()
    }

    /// The rows that a transformed operand, or the products, have for each position: one for each tile of a block. An
    /// odd number keeps the positions in different cache sets.
    pub(super) fn position_rows(self, operand: Operand) -> usize {
        (self.tiles * (self.planes + self.halo(operand))) | 1
    }

    /// Of a transformed operand. The products have that of the output's gradient.
    pub(super) fn transformed_shape(self, operand: Operand) -> [usize; 2] {
        [POSITIONS * self.position_rows(operand), self.side(operand).channels]
    }

    /// The values of a [`Room`].
    pub(super) fn room_len(self) -> usize {
        let channels = self.geometry.fine.channels.max(self.geometry.coarse.channels);
        SPAN * (self.strip_len * TILE + SPAN - TILE) * padded(channels)
    }

    pub(super) fn rooms(self, count: usize) -> Vec<Room> {
        (0..count)
            .map(|_| Room { positions: Scratch::zeros(1, self.room_len()), ahead: Prefetch::default() })
            .collect()
    }

    /// The most strips in a block's planes.
    pub(super) fn max_strips(self) -> usize {
        (self.planes + self.halo(Operand::Input))
            * (self.tiles / self.strip_len + self.tiles / self.across + 2)
    }

    /// Those of a block and of a `halo` of further planes, in the order of their rows, each of at most `len` tiles.
    fn strips(self, block: &Block, halo: usize, len: usize) -> Vec<Strip> {
        let (mut strips, mut row) = (Vec::new(), 0);
        for plane in 0..block.planes.len() + halo {
            for line in block.tiles.start / self.across..block.tiles.end.div_ceil(self.across) {
                let first = line * self.across;
                for tiles in
                    ranges(block.tiles.start.max(first)..block.tiles.end.min(first + self.across), len)
                {
                    let corner = [line % self.down * TILE, (tiles.start - first) * TILE];
                    strips.push(Strip { sample: line / self.down, plane, corner, len: tiles.len(), row });
                    row += tiles.len();
                }
            }
        }
        strips
    }

    fn rectangle(self, operand: Operand, block: &Block, strip: Strip) -> Rectangle {
        let corner = [block.planes.start + strip.plane, strip.corner[0], strip.corner[1]];
        let ([plane, top, left], extra) = match operand {
            Operand::Input => ([0, 1, 2].map(|axis| self.geometry.corner(axis, corner[axis])), SPAN - TILE),
            Operand::OutputGradient => (corner.map(|place| place as isize), 0),
        };
        let [lines, columns] = [(top, 1), (left, strip.len)]
            .map(|(first, tiles)| first..first + (tiles * TILE + extra) as isize);
        Rectangle { sample: strip.sample, plane, lines, columns }
    }

    pub(super) fn prefetch(self, operand: Operand, tensor: &Reader, block: &Block, ahead: &mut Prefetch) {
        for strip in self.strips(block, self.halo(operand), self.across) {
            tensor.prefetch_rectangle(self.side(operand), &self.rectangle(operand, block, strip), ahead);
        }
    }

    /// Transforms a block of an operand.
    pub(super) fn read(
        self,
        operand: Operand,
        tensor: &Reader,
        block: &Block,
        rooms: &mut [Room],
        to: &mut Scratch,
    ) {
        let (side, row_pitch, mut rest) = (self.side(operand), to.pitch(), GridRuns::new(to.values_mut()));
        let strips = self.strips(block, self.halo(operand), self.strip_len).into_iter();
        let strips = strips.map(|strip| (strip, rest.split_off(strip.len * row_pitch)));
        for_each_with(rooms, strips, |room, (strip, mut rows)| {
            let (rectangle, positions) = (self.rectangle(operand, block, strip), room.positions.values_mut());
            tensor.read_rectangle(side, &rectangle, positions);
            let (pitch, width) = (padded(side.channels), rectangle.columns.len());
            dispatch!(tensor.isa, |simd| for tile in 0..strip.len {
                let (from, row) = (&positions[tile * TILE * pitch..], rows.split_off(row_pitch));
                match operand {
                    Operand::Input => transform_tile(simd, &OfInputs, from, [width, pitch], row),
                    Operand::OutputGradient => transform_tile(simd, &OfOutputs, from, [width, pitch], row),
                }
            });
        });
    }

    /// Takes a block's parts from the front of the output's `lines`.
    pub(super) fn destinations<'b>(self, block: &Block, lines: &mut [&'b mut [f32]]) -> Vec<Destination<'b>> {
        let Side { size: [depth, height, _], channels } = self.geometry.coarse;
        let destination = |strip: Strip| {
            let plane =
                &mut lines[(strip.sample * depth + block.planes.start + strip.plane) * height..][..height];
            let part = |index: usize| {
                let line = plane.get_mut(strip.corner[0] + index)?;
                line.split_off_mut(..line.len().min(strip.len * TILE * channels))
            };
            (strip, std::array::from_fn(part).map(Option::unwrap_or_default))
        };
        self.strips(block, 0, self.strip_len).into_iter().map(destination).collect()
    }

    /// Transforms a block's `products` back, and adds the padded `bias`.
    pub(super) fn write(
        self,
        isa: Isa,
        products: &Scratch,
        bias: &[f32],
        rooms: &mut [Room],
        to: Vec<Destination>,
    ) {
        let (pitch, position_stride) =
            (bias.len(), self.position_rows(Operand::OutputGradient) * products.pitch());
        for_each_with(rooms, to.into_iter(), |room, (strip, lines)| {
            let (positions, line_stride) = (room.positions.values_mut(), strip.len * TILE * pitch);
            dispatch!(isa, |simd| for tile in 0..strip.len {
                let row = &products.values()[(strip.row + tile) * products.pitch()..];
                for channel in (0..pitch).step_by(lanes(simd)) {
                    let from = Grid::<_, SPAN>::new(
                        simd,
                        &row[channel..],
                        [SPAN * position_stride, position_stride],
                    );
                    let to = &mut positions[tile * TILE * pitch + channel..];
                    let (mut to, bias) = (
                        GridMut::<_, TILE>::new(simd, to, [line_stride, pitch]),
                        simd.load(&bias[channel..]),
                    );
                    sandwich(
                        simd,
                        &ToOutputs,
                        #[inline(always)]
                        |at| from.load(at),
                        #[inline(always)]
                        |at, value| to.store(at, simd.add(value, bias)),
                    );
                }
            });
            for (line, values) in lines.into_iter().zip(positions.chunks(line_stride)) {
                write_positions(values, self.geometry.coarse.channels, line);
            }
        });
    }
}

/// From the corner of a rectangle with lines of `width` positions, to a row of a transformed operand.
#[inline(always)]
fn transform_tile<S: Simd, const N: usize>(
    simd: S,
    matrix: &impl Transform<N, SPAN>,
    from: &[f32],
    [width, pitch]: [usize; 2],
    mut row: GridRuns<SPAN>,
) {
    for channel in (0..pitch).step_by(S::LANES) {
        let from = Grid::<S, N>::new(simd, &from[channel..], [width * pitch, pitch]);
        let mut to = row.grid(simd, channel);
        sandwich(
            simd,
            matrix,
            #[inline(always)]
            |at| from.load(at),
            #[inline(always)]
            |at, value| to.store(at, value),
        );
    }
}
