//! The matrices of F(4, 3) (Lavin and Gray 2016). Their points come in pairs, which share the even and the odd terms.
//!
//! The polynomials are evaluated at 0, ±5/8, ±3/2 and infinity. The textbook's ±1 and ±2 round worse.

use crate::ops::conv::cpu::transform::{TILE, Transform, transposed};
use crate::ops::kernel::Simd;

/// The side of the inputs under a tile, and of either once transformed.
pub(super) const SPAN: usize = 6;
pub(super) const POSITIONS: usize = SPAN * SPAN;

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;
const OF_A: f32 = 2.0 * AA * (AA - BB);
const OF_B: f32 = 2.0 * BB * (BB - AA);

/// G.
pub(super) const OF_TAPS: [[f32; 3]; SPAN] = [
    [1.0 / (AA * BB), 0.0, 0.0],
    [1.0 / OF_A, A / OF_A, AA / OF_A],
    [1.0 / OF_A, -A / OF_A, AA / OF_A],
    [1.0 / OF_B, B / OF_B, BB / OF_B],
    [1.0 / OF_B, -B / OF_B, BB / OF_B],
    [0.0, 0.0, 1.0],
];
/// Gᵀ, for the weight's gradient.
pub(super) const TO_TAPS: [[f32; SPAN]; 3] = transposed(OF_TAPS);

/// `factor * a + b`.
#[inline(always)]
fn scaled<S: Simd>(simd: S, factor: f32, a: S::Vector, b: S::Vector) -> S::Vector {
    simd.mul_add(simd.splat(factor), a, b)
}

/// Bᵀ.
pub(super) struct OfInputs;

impl Transform<SPAN, SPAN> for OfInputs {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, d: [S::Vector; SPAN]) -> [S::Vector; SPAN] {
        let [even_a, odd_a] = [scaled(simd, -BB, d[2], d[4]), scaled(simd, -BB, d[1], d[3])];
        let [even_b, odd_b] = [scaled(simd, -AA, d[2], d[4]), scaled(simd, -AA, d[1], d[3])];
        [
            scaled(simd, AA * BB, d[0], scaled(simd, -AA - BB, d[2], d[4])),
            scaled(simd, A, odd_a, even_a),
            scaled(simd, -A, odd_a, even_a),
            scaled(simd, B, odd_b, even_b),
            scaled(simd, -B, odd_b, even_b),
            scaled(simd, AA * BB, d[1], scaled(simd, -AA - BB, d[3], d[5])),
        ]
    }
}

/// Aᵀ.
pub(super) struct ToOutputs;

impl Transform<SPAN, TILE> for ToOutputs {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, m: [S::Vector; SPAN]) -> [S::Vector; TILE] {
        let [even_a, odd_a] = [simd.add(m[1], m[2]), simd.sub(m[1], m[2])];
        let [even_b, odd_b] = [simd.add(m[3], m[4]), simd.sub(m[3], m[4])];
        [
            simd.add(simd.add(m[0], even_a), even_b),
            scaled(simd, B, odd_b, simd.mul(simd.splat(A), odd_a)),
            scaled(simd, BB, even_b, simd.mul(simd.splat(AA), even_a)),
            scaled(simd, B * BB, odd_b, scaled(simd, A * AA, odd_a, m[5])),
        ]
    }
}

/// A, for the outputs' gradient.
pub(super) struct OfOutputs;

impl Transform<TILE, SPAN> for OfOutputs {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, g: [S::Vector; TILE]) -> [S::Vector; SPAN] {
        let [even_a, odd_a] = [scaled(simd, AA, g[2], g[0]), scaled(simd, AA, g[3], g[1])];
        let [even_b, odd_b] = [scaled(simd, BB, g[2], g[0]), scaled(simd, BB, g[3], g[1])];
        [
            g[0],
            scaled(simd, A, odd_a, even_a),
            scaled(simd, -A, odd_a, even_a),
            scaled(simd, B, odd_b, even_b),
            scaled(simd, -B, odd_b, even_b),
            g[3],
        ]
    }
}
