//! Tiles of images to their transforms and back.

use std::ops::Range;

use crate::ops::conv::cpu::reader::{Reader, Rectangle, write_positions};
use crate::ops::conv::cpu::transform::{TILE, sandwich, transposed};
use crate::ops::conv::{Geometry, Side};
use crate::ops::kernel::{Grid, GridMut, GridRuns, Isa, Scratch, dispatch, for_each, lanes, padded};

/// The side of a phase under a tile, and of a transformed tile.
const SPAN: usize = 5;
pub(super) const POSITIONS: usize = SPAN * SPAN;
/// The side of the fine image under a tile.
const FINE: usize = 2 * SPAN;
/// The phases of the image, and the taps of a phase.
pub(super) const FOUR: usize = 4;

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

/// The taps that count towards a position, with their shares.
pub(super) fn shares(position: usize) -> impl Iterator<Item = (usize, f32)> + Clone {
    (0..FOUR)
        .map(move |tap| (tap, OF_TAPS[position / SPAN][tap / 2] * OF_TAPS[position % SPAN][tap % 2]))
        .filter(|(_, share)| *share != 0.0)
}

#[derive(Clone, Copy)]
pub(super) struct Tiling<'a> {
    geometry: &'a Geometry,
    across: usize,
    /// In a sample.
    pub(super) tiles: usize,
    /// In a block.
    pub(super) samples: usize,
    /// The padded channels of a phase.
    pub(super) pitch: usize,
}

impl<'a> Tiling<'a> {
    pub(super) fn new(geometry: &'a Geometry) -> Self {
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

    pub(super) fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.geometry.samples)
            .step_by(self.samples)
            .map(move |first| first..self.geometry.samples.min(first + self.samples))
    }

    /// The columns of a transformed fine tile, and of a coarse one.
    pub(super) fn widths(self) -> [usize; 2] {
        [FOUR * self.pitch, self.geometry.coarse.channels]
    }

    /// The rows that a transformed block has for each position: one for each tile. An odd number keeps the positions in
    /// different cache sets.
    pub(super) fn position_rows(self) -> usize {
        (self.samples * self.tiles) | 1
    }

    /// Of the fine image, and of the coarse one.
    pub(super) fn transformed(self) -> [Scratch; 2] {
        self.widths().map(|width| Scratch::unfilled(POSITIONS * self.position_rows(), width))
    }

    /// One row of tiles of an image, with all that lies under them. Fine rows overlap their neighbours by two lines.
    fn strip(self, is_fine: bool, sample: usize, row: usize) -> (Side, Rectangle) {
        let (side, first, step, len) = match is_fine {
            true => (self.geometry.fine, -1, 2 * TILE, FINE),
            false => (self.geometry.coarse, 0, TILE, TILE),
        };
        let (top, width) = ((row * step) as isize + first, (self.across - 1) * step + len);
        (
            side,
            Rectangle {
                sample,
                plane: 0,
                lines: top..top + len as isize,
                columns: first..first + width as isize,
            },
        )
    }

    /// The values of a thread's scratch, which holds a strip.
    pub(super) fn room_len(self) -> usize {
        let len = |(side, strip): (Side, Rectangle)| {
            strip.lines.len() * strip.columns.len() * padded(side.channels)
        };
        len(self.strip(true, 0, 0)).max(len(self.strip(false, 0, 0)))
    }

    /// For each vector of a strip, `width` positions wide: where it starts there and in a transformed tile, and its tile.
    #[inline(always)]
    fn vectors(self, is_fine: bool, width: usize, lanes: usize, mut visit: impl FnMut(usize, usize, usize)) {
        let (phases, pitch) =
            if is_fine { (2, self.pitch) } else { (1, padded(self.geometry.coarse.channels)) };
        for tile in 0..self.across {
            for phase in 0..phases * phases {
                let corner = phase / 2 * width + tile * phases * TILE + phase % 2;
                for channel in (0..pitch).step_by(lanes) {
                    visit(corner * pitch + channel, phase * pitch + channel, tile);
                }
            }
        }
    }

    /// Transforms a block of the fine image, or of the coarse one.
    pub(super) fn read(self, image: &Reader, is_fine: bool, block: &Range<usize>, transformed: &mut Scratch) {
        let (row_pitch, mut rest) = (transformed.pitch(), GridRuns::<SPAN>::new(transformed.values_mut()));
        let samples = block.clone().map(|sample| (sample, rest.split_off(self.tiles * row_pitch)));
        for_each(
            samples,
            || Scratch::zeros(1, self.room_len()),
            |room, (sample, mut rows)| {
                for row in 0..self.tiles / self.across {
                    let ((side, strip), mut rows) =
                        (self.strip(is_fine, sample, row), rows.split_off(self.across * row_pitch));
                    image.read_rectangle(side, &strip, room.values_mut());
                    let (room, width, pitch) = (room.values(), strip.columns.len(), padded(side.channels));
                    dispatch!(image.isa, |simd| self.vectors(
                        is_fine,
                        width,
                        lanes(simd),
                        #[inline(always)]
                        |start, column, tile| {
                            let mut to = rows.grid(simd, tile * row_pitch + column);
                            if is_fine {
                                let from = Grid::<_, SPAN>::new(
                                    simd,
                                    &room[start..],
                                    [2 * width * pitch, 2 * pitch],
                                );
                                sandwich(
                                    simd,
                                    &OF_FINE,
                                    #[inline(always)]
                                    |at| from.load(at),
                                    #[inline(always)]
                                    |at, value| to.store(at, value),
                                );
                            } else {
                                let from = Grid::<_, TILE>::new(simd, &room[start..], [width * pitch, pitch]);
                                sandwich(
                                    simd,
                                    &OF_COARSE,
                                    #[inline(always)]
                                    |at| from.load(at),
                                    #[inline(always)]
                                    |at, value| to.store(at, value),
                                );
                            }
                        }
                    ));
                }
            },
        );
    }

    /// Transforms a block back to the `output` of its samples, and adds the padded `bias`.
    pub(super) fn write(
        self,
        isa: Isa,
        transformed: &Scratch,
        bias: &[f32],
        is_fine: bool,
        output: &mut [f32],
    ) {
        let (side, pitch, row_pitch) = (self.strip(is_fine, 0, 0).0, bias.len(), transformed.pitch());
        let position_stride = transformed.values().len() / POSITIONS;
        let samples = output.chunks_mut(side.len(1)).enumerate();
        for_each(
            samples,
            || Scratch::zeros(1, self.room_len()),
            |room, (sample, output)| {
                let room = room.values_mut();
                for row in 0..self.tiles / self.across {
                    let (_, strip) = self.strip(is_fine, sample, row);
                    let (width, lines) = (strip.columns.len(), strip.lines.len());
                    // The lines that the strip before has begun come first. The others start at the bias.
                    let (line_len, overlap) = (width * pitch, if is_fine { FINE - 2 * TILE } else { 0 });
                    let begun = if row == 0 { 0 } else { overlap * line_len };
                    room.copy_within(lines * line_len - begun..lines * line_len, 0);
                    let rows = &transformed.values()[(sample * self.tiles + row * self.across) * row_pitch..];
                    dispatch!(isa, |simd| {
                        for position in room[begun..lines * line_len].chunks_exact_mut(pitch) {
                            position.iter_mut().zip(bias).for_each(|(value, bias)| *value = *bias);
                        }
                        self.vectors(
                            is_fine,
                            width,
                            lanes(simd),
                            #[inline(always)]
                            |start, column, tile| {
                                let from = Grid::<_, SPAN>::new(
                                    simd,
                                    &rows[tile * row_pitch + column..],
                                    [SPAN * position_stride, position_stride],
                                );
                                if is_fine {
                                    let mut to = GridMut::<_, SPAN>::new(
                                        simd,
                                        &mut room[start..],
                                        [2 * line_len, 2 * pitch],
                                    );
                                    sandwich(
                                        simd,
                                        &TO_FINE,
                                        #[inline(always)]
                                        |at| from.load(at),
                                        #[inline(always)]
                                        |at, value| to.add(at, value),
                                    );
                                } else {
                                    let mut to =
                                        GridMut::<_, TILE>::new(simd, &mut room[start..], [line_len, pitch]);
                                    sandwich(
                                        simd,
                                        &TO_COARSE,
                                        #[inline(always)]
                                        |at| from.load(at),
                                        #[inline(always)]
                                        |at, value| to.add(at, value),
                                    );
                                }
                            },
                        );
                    });
                    // A later strip writes the overlapping lines again, once they are complete.
                    let (len, skipped) =
                        (side.size[2] * side.channels, strip.columns.start.unsigned_abs() * pitch);
                    for (y, line) in strip
                        .lines
                        .zip(room.chunks(line_len))
                        .filter(|(y, _)| (0..side.size[1] as isize).contains(y))
                    {
                        write_positions(
                            &line[skipped..],
                            side.channels,
                            &mut output[y as usize * len..][..len],
                        );
                    }
                }
            },
        );
    }
}
