//! A single-threaded matmul for cache-sized tiles, with bias and ReLU in its epilogue.

use super::matrix::Axis;
use super::packed::panel_width;
use super::prefetch::prefetch_line;
use super::{Band, Isa, Matrix, PAD, Packed, Prefetch, Scratch, Simd, dispatch, padded};
use crate::size::FLOAT;

/// Rows of the register tile. With four vectors across, it fills 24 of 32 registers; with two, 12 of 16.
pub(crate) const TILE_ROWS: usize = 6;
/// The most terms that are summed in registers before the output is touched again.
const DEPTH_BLOCK: usize = 256;
/// Terms between two turns of prefetching.
const BURST: usize = 32;

/// The right-hand side of a product: packed weights, or activations as they lie in padded rows.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a> {
    Packed(&'a Packed),
    Rows(Matrix<'a>),
}

impl<'a> From<&'a Packed> for Right<'a> {
    fn from(packed: &'a Packed) -> Self {
        Self::Packed(packed)
    }
}

impl<'a> From<&'a Scratch> for Right<'a> {
    fn from(rows: &'a Scratch) -> Self {
        Self::Rows(rows.all())
    }
}

impl<'a> From<Matrix<'a>> for Right<'a> {
    fn from(rows: Matrix<'a>) -> Self {
        Self::Rows(rows)
    }
}

/// What the product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    Zero,
    /// A padded row, the same for every row of the output.
    Bias(&'a [f32]),
    /// The output as it stands.
    Output,
}

/// The multiply-adds a second that one thread reaches, measured over a few milliseconds.
pub(crate) fn matmul_rate() -> usize {
    const SIDE: usize = 192;
    let (isa, left, mut output) = (Isa::current(), Scratch::zeros(SIDE, SIDE), Scratch::zeros(SIDE, SIDE));
    let mut time = || {
        let start = std::time::Instant::now();
        matmul(isa, &mut output, Start::Zero, left.all(), &left, false);
        start.elapsed()
    };
    let best = (0..40).map(|_| time()).min().unwrap_or_default();
    (SIDE.pow(3) as f64 / best.as_secs_f64()) as usize
}

/// `output = start + left · right`, then ReLU if asked, in the first rows of `output`. Of `right`, as
/// many rows are used as `left` has columns.
///
/// # Panics
/// If the shapes disagree, or `right` was packed for another instruction set.
pub(crate) fn matmul<'a>(
    isa: Isa,
    output: &mut Scratch,
    start: Start,
    left: Matrix,
    right: impl Into<Right<'a>>,
    relu: bool,
) {
    product(isa, &mut output.band(), start, left, right.into(), relu, &mut Prefetch::default());
}

/// [`matmul`] into a band, with no ReLU. Meanwhile it works through its share of what lies `ahead`.
pub(crate) fn matmul_into<'a>(
    isa: Isa,
    output: &mut Band,
    start: Start,
    left: Matrix,
    right: impl Into<Right<'a>>,
    ahead: &mut Prefetch,
) {
    product(isa, output, start, left, right.into(), false, ahead);
}

fn product(
    isa: Isa,
    output: &mut Band,
    start: Start,
    left: Matrix,
    right: Right,
    relu: bool,
    ahead: &mut Prefetch,
) {
    let (depth, columns, panel) = (left.columns, padded(output.columns), panel_width(isa));
    let right_fits = match right {
        Right::Packed(packed) => {
            (packed.depth, padded(packed.columns), packed.panel) == (depth, columns, panel)
        }
        Right::Rows(rows) => {
            rows.rows >= depth
                && rows.columns == output.columns
                && matches!(rows.column_axis, Axis::Strided(1))
        }
    };
    assert!(right_fits && depth > 0 && left.rows <= output.rows.len(), "matmul: the shapes disagree");

    let block = depth.div_ceil(depth.div_ceil(DEPTH_BLOCK));
    let mut offsets = [0; DEPTH_BLOCK];
    for column in (0..columns).step_by(panel) {
        let width = panel.min(columns - column);
        let (values, right_stride, is_streamed) = match right {
            Right::Packed(packed) => (&packed.data.values()[column * depth..], width, packed.is_streamed),
            Right::Rows(rows) => (&rows.data[column..], rows.row_axis.offset(1), false),
        };
        for first_term in (0..depth).step_by(block) {
            let terms = block.min(depth - first_term);
            let offsets = match left.column_axis {
                Axis::Listed(all) => &all[first_term..][..terms],
                Axis::Strided(stride) => {
                    offsets
                        .iter_mut()
                        .zip(first_term..first_term + terms)
                        .for_each(|(to, term)| *to = term * stride);
                    &offsets[..terms]
                }
            };
            let bursts = left.rows.div_ceil(TILE_ROWS) * terms.div_ceil(BURST);
            let mut strip = Strip {
                left,
                offsets,
                right: &values[first_term * right_stride..][..(terms - 1) * right_stride + width],
                right_stride,
                streamed_lines: if is_streamed { (terms * width / PAD).div_ceil(bursts.max(1)) } else { 0 },
                output: &mut output.data[column..],
                output_stride: output.stride,
                start: match start {
                    _ if first_term > 0 => Start::Output,
                    Start::Bias(bias) => Start::Bias(&bias[column..][..width]),
                    other => other,
                },
                relu: relu && first_term + terms == depth,
            };
            dispatch!(isa, |simd| strip.run_with(simd, width, ahead));
        }
    }
}

/// One panel of the output over one block of terms.
struct Strip<'a> {
    left: Matrix<'a>,
    /// Of each term in a row of `left`.
    offsets: &'a [usize],
    right: &'a [f32],
    right_stride: usize,
    /// The cache lines after `right` that each burst asks for. The next strip's weights lie there.
    streamed_lines: usize,
    output: &'a mut [f32],
    output_stride: usize,
    start: Start<'a>,
    relu: bool,
}

impl Strip<'_> {
    #[inline(always)]
    fn run_with<S: Simd>(&mut self, simd: S, width: usize, ahead: &mut Prefetch) {
        match width / S::LANES {
            4 if S::TILE_VECTORS == 4 => self.run::<S, 4>(simd, ahead),
            3 if S::TILE_VECTORS == 4 && S::LANES == PAD => self.run::<S, 3>(simd, ahead),
            1 if S::LANES == PAD => self.run::<S, 1>(simd, ahead),
            _ => self.run::<S, 2>(simd, ahead),
        }
    }

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "constant ranges unroll, which keeps the tile in registers"
    )]
    fn run<S: Simd, const VECTORS: usize>(&mut self, simd: S, ahead: &mut Prefetch) {
        let (Matrix { data, rows, row_axis, .. }, right_stride) = (self.left, self.right_stride);
        assert!((self.offsets.len() - 1) * right_stride + VECTORS * S::LANES <= self.right.len());
        let mut streamed = self.right.as_ptr_range().end.addr();
        for first_row in (0..rows).step_by(TILE_ROWS) {
            // A short last tile repeats its last row, and stores it once.
            let mut left = [data.as_ptr(); TILE_ROWS];
            for row in 0..TILE_ROWS {
                left[row] = data.as_ptr().wrapping_add(row_axis.offset((first_row + row).min(rows - 1)));
            }
            let (mut sums, mut term) = ([[simd.splat(0.0); VECTORS]; TILE_ROWS], self.right.as_ptr());
            for offsets in self.offsets.chunks(BURST) {
                ahead.advance(offsets.len() * TILE_ROWS * VECTORS * S::LANES);
                for _ in 0..self.streamed_lines {
                    prefetch_line(streamed);
                    streamed += PAD * FLOAT;
                }
                for &offset in offsets {
                    let mut right = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        // SAFETY: as asserted, `right` has a row of `VECTORS` vectors for each offset.
                        right[vector] = unsafe { simd.read(term.add(vector * S::LANES)) };
                    }
                    term = term.wrapping_add(right_stride);
                    for row in 0..TILE_ROWS {
                        // SAFETY: the row and the column lie in the view, and the view in its data.
                        let factor = simd.splat(unsafe { *left[row].add(offset) });
                        for vector in 0..VECTORS {
                            sums[row][vector] = simd.mul_add(factor, right[vector], sums[row][vector]);
                        }
                    }
                }
            }
            for row in 0..TILE_ROWS {
                if first_row + row < rows {
                    self.finish(simd, first_row + row, sums[row]);
                }
            }
        }
    }

    #[inline(always)]
    fn finish<S: Simd, const VECTORS: usize>(&mut self, simd: S, row: usize, mut sums: [S::Vector; VECTORS]) {
        let output = &mut self.output[row * self.output_stride..][..VECTORS * S::LANES];
        let start = match self.start {
            Start::Zero => None,
            Start::Bias(bias) => Some(&bias[..VECTORS * S::LANES]),
            Start::Output => Some(&*output),
        };
        if let Some(start) = start {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = simd.add(*sum, simd.load(&start[vector * S::LANES..]));
            }
        }
        if self.relu {
            for sum in &mut sums {
                *sum = simd.relu(*sum);
            }
        }
        for (vector, sum) in sums.iter().enumerate() {
            simd.store(&mut output[vector * S::LANES..], *sum);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::whole_numbers;

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(48))]

        // Small whole numbers make every order of summation exact.
        #[test]
        fn equals_the_triple_loop(
            rows in 1..20usize,
            depth in prop_oneof![1..20usize, DEPTH_BLOCK - 2..DEPTH_BLOCK + 9],
            columns in 1..150usize,
            relu: bool,
            seed: u64,
        ) {
            let (left, right) = (whole_numbers(seed, rows * depth), whole_numbers(!seed, depth * columns));
            let (left, right) = (Matrix::row_major(&left, rows).transposed(), Matrix::row_major(&right, columns));
            let bias = whole_numbers(seed ^ 1, padded(columns));
            Isa::each(|isa| {
                let mut output = Scratch::zeros(rows, columns);
                matmul(isa, &mut output, Start::Bias(&bias), left, &Packed::new(isa, right), false);
                matmul(isa, &mut output, Start::Output, left, &Scratch::from_matrix(right), relu);
                for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
                    let product: f32 = (0..depth).map(|term| left.at(row, term) * right.at(term, column)).sum();
                    let sum = bias[column] + 2.0 * product;
                    assert_eq!(output.row(row)[column], if relu { sum.max(0.0) } else { sum }, "{isa:?}");
                }
            });
        }
    }
}
