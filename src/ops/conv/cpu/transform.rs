//! A Winograd transform of one tile: the same linear map along its columns, and then along its rows.

use crate::ops::kernel::Simd;

/// The side of a tile of outputs.
pub(super) const TILE: usize = 4;

/// From `I` vectors to `O`.
pub(super) trait Transform<const I: usize, const O: usize> {
    fn apply<S: Simd>(&self, simd: S, values: [S::Vector; I]) -> [S::Vector; O];
}

/// Once a constant matrix is inlined, its zeros cost nothing.
impl<const I: usize, const O: usize> Transform<I, O> for [[f32; I]; O] {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, values: [S::Vector; I]) -> [S::Vector; O] {
        let mut sums = [simd.splat(0.0); O];
        for row in 0..O {
            for column in 0..I {
                if self[row][column] != 0.0 {
                    sums[row] = simd.mul_add(simd.splat(self[row][column]), values[column], sums[row]);
                }
            }
        }
        sums
    }
}

pub(super) const fn transposed<const R: usize, const C: usize>(matrix: [[f32; C]; R]) -> [[f32; R]; C] {
    let (mut turned, mut at) = ([[0.0; R]; C], 0);
    while at < R * C {
        turned[at % C][at / C] = matrix[at / C][at % C];
        at += 1;
    }
    turned
}

/// `matrix · tile · matrixᵀ` for one vector of channels. Both tiles are numbered row by row.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the tile in registers")]
pub(super) fn sandwich<S: Simd, const I: usize, const O: usize>(
    simd: S,
    matrix: &impl Transform<I, O>,
    load: impl Fn(usize) -> S::Vector,
    mut store: impl FnMut(usize, S::Vector),
) {
    let mut half = [[simd.splat(0.0); I]; O];
    for column in 0..I {
        let mut values = [simd.splat(0.0); I];
        for row in 0..I {
            values[row] = load(row * I + column);
        }
        let sums = matrix.apply(simd, values);
        for row in 0..O {
            half[row][column] = sums[row];
        }
    }
    for row in 0..O {
        let sums = matrix.apply(simd, half[row]);
        for column in 0..O {
            store(row * O + column, sums[column]);
        }
    }
}
