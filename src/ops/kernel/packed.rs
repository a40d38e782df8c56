//! The right-hand side of a matmul, laid out as the register tile reads it.

use std::ops::Range;

use super::aligned::Aligned;
use super::{Isa, Matrix, Simd, dispatch, for_each, lanes, padded};

/// More values than this, in matrices that are used in turn, do not stay in the second cache.
const CACHED_VALUES: usize = 1 << 17;
/// The most rows in a [`Piece`].
const PIECE_ROWS: usize = 32;

/// Panels of columns, each row-major.
pub(crate) struct Packed {
    pub(super) data: Aligned,
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) panel: usize,
    /// Whether a product prefetches it as it goes.
    pub(super) is_streamed: bool,
}

/// Some rows of one panel.
pub(crate) struct Piece<'a> {
    pub(crate) rows: Range<usize>,
    /// Without the padding.
    pub(crate) columns: Range<usize>,
    /// Padded rows.
    pub(crate) values: &'a mut [f32],
}

pub(super) fn panel_width(isa: Isa) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::LANES * S::TILE_VECTORS
    }
    dispatch!(isa, |simd| of(simd))
}

impl Packed {
    /// The most values in a [`Piece`], with any instruction set.
    pub(crate) const PIECE_VALUES: usize = PIECE_ROWS * 64;

    pub(crate) fn new(isa: Isa, matrix: Matrix) -> Self {
        let mut packed = Self::many(isa, [[matrix.rows, matrix.columns]].into_iter()).remove(0);
        packed.fill(|row, column| matrix.at(row, column));
        packed
    }

    /// Of these depths and columns, in one allocation, and still to be filled.
    pub(crate) fn many(isa: Isa, shapes: impl Iterator<Item = [usize; 2]> + Clone) -> Vec<Self> {
        let lens: Vec<_> = shapes.clone().map(|[depth, columns]| depth * padded(columns)).collect();
        let (panel, is_streamed) = (panel_width(isa), lens.iter().sum::<usize>() > CACHED_VALUES);
        Aligned::many_unfilled(&lens)
            .zip(shapes)
            .map(|(data, [depth, columns])| Self { data, depth, columns, panel, is_streamed })
            .collect()
    }

    pub(crate) fn piece_count(&self) -> usize {
        self.depth.div_ceil(PIECE_ROWS) * padded(self.columns).div_ceil(self.panel)
    }

    pub(crate) fn pieces(&mut self) -> impl Iterator<Item = Piece<'_>> {
        let Self { depth, columns, panel, .. } = *self;
        let panels = self.data.values_mut().chunks_mut(depth * panel).zip((0..).step_by(panel));
        panels.flat_map(move |(values, first)| {
            let pieces = values.chunks_mut(values.len() / depth * PIECE_ROWS).zip((0..).step_by(PIECE_ROWS));
            pieces.map(move |(values, row)| Piece {
                rows: row..depth.min(row + PIECE_ROWS),
                columns: first..columns.min(first + panel).max(first),
                values,
            })
        })
    }

    /// With the value `at` each row and column.
    pub(crate) fn fill(&mut self, at: impl Fn(usize, usize) -> f32 + Sync) {
        let fill = |(): &mut (), Piece { rows, columns, values }: Piece| {
            for (values, row) in values.chunks_exact_mut(values.len() / rows.len()).zip(rows) {
                let (own, padding) = values.split_at_mut(columns.len());
                own.iter_mut().zip(columns.clone()).for_each(|(value, column)| *value = at(row, column));
                padding.fill(0.0);
            }
        };
        for_each(self.pieces().collect::<Vec<_>>().into_iter(), || (), fill);
    }

    /// Becomes the weighted sum of matrices of its own shape.
    pub(crate) fn combine<'a>(&mut self, isa: Isa, terms: impl Iterator<Item = (f32, &'a Self)>) {
        let terms: Vec<_> = terms.map(|(factor, term)| (factor, term.data.values())).collect();
        dispatch!(isa, |simd| for (index, sums) in
            self.data.values_mut().chunks_exact_mut(lanes(simd)).enumerate()
        {
            let mut sum = simd.splat(0.0);
            for (factor, values) in &terms {
                sum = simd.mul_add(simd.splat(*factor), simd.load(&values[index * lanes(simd)..]), sum);
            }
            simd.store(sums, sum);
        });
    }

    /// What [`new`](Self::new) allocates.
    pub(crate) fn bytes(depth: usize, columns: usize) -> usize {
        Self::many_bytes(1, depth, columns)
    }

    pub(crate) fn many_bytes(count: usize, depth: usize, columns: usize) -> usize {
        Aligned::bytes(count, depth * padded(columns))
    }
}
