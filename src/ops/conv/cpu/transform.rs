//! Winograd's F(4x4, 3x3) on one tile of all channels (Lavin and Gray 2016).
//!
//! The polynomials are evaluated at 0, ±5/8, ±3/2 and infinity. The textbook's ±1 and ±2 round worse.

use super::Reader;
use crate::ops::conv::Side;
use crate::ops::kernel::{Simd, padded};

/// The side of a tile of outputs.
pub(super) const TILE: usize = 4;
/// The side of the inputs under it, and of either once transformed.
pub(super) const SPAN: usize = 6;
pub(super) const POSITIONS: usize = SPAN * SPAN;

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;

/// Bᵀ.
pub(super) const OF_INPUTS: [[f32; SPAN]; SPAN] = [
    [AA * BB, 0.0, -AA - BB, 0.0, 1.0, 0.0],
    [0.0, -A * BB, -BB, A, 1.0, 0.0],
    [0.0, A * BB, -BB, -A, 1.0, 0.0],
    [0.0, -B * AA, -AA, B, 1.0, 0.0],
    [0.0, B * AA, -AA, -B, 1.0, 0.0],
    [0.0, AA * BB, 0.0, -AA - BB, 0.0, 1.0],
];
/// Aᵀ.
pub(super) const TO_OUTPUTS: [[f32; SPAN]; TILE] = [
    [1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, A, -A, B, -B, 0.0],
    [0.0, AA, AA, BB, BB, 0.0],
    [0.0, A * AA, -A * AA, B * BB, -B * BB, 1.0],
];
/// A, for the outputs' gradient.
pub(super) const OF_OUTPUTS: [[f32; TILE]; SPAN] = [
    [1.0, 0.0, 0.0, 0.0],
    [1.0, A, AA, A * AA],
    [1.0, -A, AA, -A * AA],
    [1.0, B, BB, B * BB],
    [1.0, -B, BB, -B * BB],
    [0.0, 0.0, 0.0, 1.0],
];

/// The share of a plane's `tap` in a transformed `position`: an entry of G ⊗ G.
pub(super) fn share(position: usize, tap: usize) -> f32 {
    let on_axis = |position: usize, tap: usize| {
        let [aa, bb] = [AA, BB].map(f64::from);
        let (point, divisor) = match position {
            0 => (0.0, aa * bb),
            1 | 2 => (A, 2.0 * aa * (aa - bb)),
            3 | 4 => (B, 2.0 * bb * (bb - aa)),
            _ => return f64::from(tap == 2),
        };
        f64::from(if position.is_multiple_of(2) { -point } else { point }).powi(tap as i32) / divisor
    };
    (on_axis(position / SPAN, tap / 3) * on_axis(position % SPAN, tap % 3)) as f32
}

/// `matrix · values`. Once the constant matrix is inlined, its zeros cost nothing.
#[inline(always)]
fn times<S: Simd, const I: usize, const O: usize>(
    simd: S,
    matrix: &[[f32; I]; O],
    values: [S::Vector; I],
) -> [S::Vector; O] {
    let mut sums = [simd.splat(0.0); O];
    for row in 0..O {
        for column in 0..I {
            if matrix[row][column] != 0.0 {
                sums[row] = simd.mul_add(simd.splat(matrix[row][column]), values[column], sums[row]);
            }
        }
    }
    sums
}

/// `matrix · tile · matrixᵀ` for one vector of channels. Both tiles are numbered row by row.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the tile in registers")]
pub(super) fn sandwich<S: Simd, const I: usize, const O: usize>(
    simd: S,
    matrix: &[[f32; I]; O],
    load: impl Fn(usize) -> S::Vector,
    mut store: impl FnMut(usize, S::Vector),
) {
    let mut half = [[simd.splat(0.0); I]; O];
    for column in 0..I {
        let mut values = [simd.splat(0.0); I];
        for row in 0..I {
            values[row] = load(row * I + column);
        }
        let sums = times(simd, matrix, values);
        for row in 0..O {
            half[row][column] = sums[row];
        }
    }
    for row in 0..O {
        let sums = times(simd, matrix, half[row]);
        for column in 0..O {
            store(row * O + column, sums[column]);
        }
    }
}

/// Copies `N` by `N` positions from `corner` on, each as padded channels. Beyond the grid they are zero.
/// `plane` counts through all samples.
#[inline(always)]
pub(super) fn read_tile<const N: usize>(
    grid: &Reader,
    side: Side,
    plane: usize,
    corner: [isize; 2],
    tile: &mut [f32],
) {
    let (Side { size: [_, height, width], channels }, pitch) = (side, padded(side.channels));
    let inside = (-corner[1]).max(0) as usize..(width as isize - corner[1]).clamp(0, N as isize) as usize;
    for (y, row) in (corner[0]..).zip(tile.chunks_exact_mut(N * pitch).take(N)) {
        let is_inside = (0..height as isize).contains(&y) && !inside.is_empty();
        if !is_inside || inside.len() < N {
            row.fill(0.0);
        }
        if is_inside {
            let first = (plane * height + y as usize) * width + (corner[1] + inside.start as isize) as usize;
            let row = &mut row[inside.start * pitch..inside.end * pitch];
            if channels == pitch {
                grid.read(first * channels, 0, row);
            } else {
                for (position, values) in (first..).zip(row.chunks_exact_mut(pitch)) {
                    grid.read(position * channels, 0, &mut values[..channels]);
                }
            }
        }
    }
}
