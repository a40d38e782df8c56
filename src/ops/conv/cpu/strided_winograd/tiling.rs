//! Tiles of images to their transforms and back.

use std::ops::Range;

use crate::ops::conv::cpu::reader::{Reader, Rectangle};
use crate::ops::conv::cpu::transform::{TILE, sandwich, transposed};
use crate::ops::conv::{Geometry, Side};
use crate::ops::kernel::{Isa, Scratch, Simd, dispatch, for_each, padded};

/// The side of a phase under a tile, and of a transformed tile.
const SPAN: usize = 5;
pub(super) const POSITIONS: usize = SPAN * SPAN;
/// The side of the fine image under a tile.
pub(super) const FINE: usize = 2 * SPAN;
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

/// Where a place of a phase's span lies in the fine tile.
#[inline(always)]
fn in_fine_tile(phase: usize, at: usize) -> usize {
    (2 * (at / SPAN) + phase / 2) * FINE + 2 * (at % SPAN) + phase % 2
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

    /// At each position, a row for each tile of a block.
    pub(super) fn transformed(self) -> [Vec<Scratch>; 2] {
        self.widths().map(|width| Scratch::many_unfilled(POSITIONS, self.samples * self.tiles, width))
    }

    /// Of a tile in the coarse image.
    fn corner(self, tile: usize) -> [isize; 2] {
        [tile / self.across, tile % self.across].map(|index| (index * TILE) as isize)
    }

    fn room(self) -> Vec<f32> {
        vec![0.0; (FINE * FINE * self.pitch).max(TILE * TILE * padded(self.geometry.coarse.channels))]
    }

    /// Transforms a block of the fine image, or of the coarse one.
    pub(super) fn read(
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
                        image.read_rectangle(
                            self.geometry.fine,
                            &square(sample, corner.map(|place| 2 * place - 1), FINE),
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
                        image.read_rectangle(self.geometry.coarse, &square(sample, corner, TILE), room);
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

    /// Transforms a block back, to the `output` of its samples.
    pub(super) fn write(
        self,
        isa: Isa,
        transformed: &[Scratch],
        bias: &[f32],
        is_fine: bool,
        output: &mut [f32],
    ) {
        let side = if is_fine { self.geometry.fine } else { self.geometry.coarse };
        let pitch = padded(side.channels);
        for_each(
            output.chunks_mut(side.len(1)).enumerate(),
            || self.room(),
            |room, (sample, output)| {
                output
                    .chunks_exact_mut(side.channels)
                    .for_each(|row| row.copy_from_slice(&bias[..side.channels]));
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

fn square(sample: usize, corner: [isize; 2], side: usize) -> Rectangle {
    let [lines, columns] = corner.map(|first| first..first + side as isize);
    Rectangle { sample, plane: 0, lines, columns }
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
