//! Strided views, and the padded, aligned matrices that kernels work in.

use std::ops::Range;
use std::slice::ChunksMut;

use super::aligned::Aligned;
use super::matmul::TILE_ROWS;

/// Floats in a cache line, and in the widest vector.
pub(crate) const PAD: usize = 16;

pub(crate) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(PAD)
}

/// A read-only view. Every element of it lies inside `data`, which the matmul relies on.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) data: &'a [f32],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_stride: usize,
    pub(super) column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// The whole rows that `data` holds.
    pub(crate) fn row_major(data: &'a [f32], columns: usize) -> Self {
        Self { data, rows: data.len() / columns, columns, row_stride: columns, column_stride: 1 }
    }

    pub(crate) fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        assert!(
            columns.start < columns.end && columns.end <= self.columns,
            "{columns:?} of {} columns",
            self.columns
        );
        Self { data: &self.data[columns.start * self.column_stride..], columns: columns.len(), ..self }
    }

    pub(crate) fn at(&self, row: usize, column: usize) -> f32 {
        self.data[row * self.row_stride + column * self.column_stride]
    }
}

/// A row-major matrix whose rows are whole vectors, so that kernels need no tail loops. The padding
/// columns are computed along with the rest and never read as data.
pub(crate) struct Scratch {
    pub(super) data: Aligned,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) stride: usize,
}

/// Some rows of a [`Scratch`], for one thread to write.
pub(crate) struct Band<'a> {
    pub(super) data: &'a mut [f32],
    /// Of the whole.
    pub(crate) rows: Range<usize>,
    pub(super) columns: usize,
    pub(super) stride: usize,
}

impl Scratch {
    /// The first `rows` rows in at most `count` bands.
    pub(crate) fn bands(&mut self, rows: usize, count: usize) -> impl Iterator<Item = Band<'_>> {
        let (each, columns, stride) = (Self::band_rows(rows, count), self.columns, self.stride);
        let bands =
            self.data.values_mut()[..rows * stride].chunks_mut(each * stride).zip((0..).step_by(each));
        bands.map(move |(data, first)| Band { rows: first..rows.min(first + each), data, columns, stride })
    }

    pub(crate) fn band_rows(rows: usize, count: usize) -> usize {
        rows.div_ceil(count).next_multiple_of(TILE_ROWS)
    }

    pub(crate) fn zeros(rows: usize, columns: usize) -> Self {
        let stride = Self::stride(columns);
        Self { data: Aligned::zeros(rows * stride), rows, columns, stride }
    }

    /// As [`zeros`](Self::zeros), in one allocation.
    pub(crate) fn many(count: usize, rows: usize, columns: usize) -> Vec<Self> {
        let stride = Self::stride(columns);
        Aligned::many(&vec![rows * stride; count]).map(|data| Self { data, rows, columns, stride }).collect()
    }

    pub(crate) fn many_bytes(count: usize, rows: usize, columns: usize) -> usize {
        Aligned::bytes(count, rows * Self::stride(columns))
    }

    pub(crate) fn from_matrix(matrix: Matrix) -> Self {
        let mut copy = Self::zeros(matrix.rows, matrix.columns);
        for first in (0..matrix.columns).step_by(PAD) {
            for row in 0..matrix.rows {
                for (column, value) in copy.row_mut(row).iter_mut().enumerate().skip(first).take(PAD) {
                    *value = matrix.at(row, column);
                }
            }
        }
        copy
    }

    /// What [`zeros`](Self::zeros) allocates.
    pub(crate) fn bytes(rows: usize, columns: usize) -> usize {
        Self::many_bytes(1, rows, columns)
    }

    /// An odd number of cache lines: with a power of two, a column would fall into a few cache sets.
    fn stride(columns: usize) -> usize {
        (columns.div_ceil(PAD) | 1) * PAD
    }

    /// Uses only the first of the columns that it was made with.
    pub(crate) fn set_columns(&mut self, columns: usize) {
        assert!(columns <= self.stride, "scratch: {columns} columns in rows of {}", self.stride);
        self.columns = columns;
    }

    pub(crate) fn rows(&self, rows: Range<usize>) -> Matrix<'_> {
        let data = &self.data.values()[rows.start * self.stride..rows.end * self.stride];
        Matrix { data, rows: rows.len(), columns: self.columns, row_stride: self.stride, column_stride: 1 }
    }

    /// The first `rows` rows.
    pub(crate) fn top(&self, rows: usize) -> Matrix<'_> {
        self.rows(0..rows)
    }

    /// Each run of `rows` rows, evenly spaced within its slice.
    pub(crate) fn row_groups_mut(&mut self, rows: usize) -> ChunksMut<'_, f32> {
        self.data.values_mut().chunks_mut(rows * self.stride)
    }

    pub(crate) fn all(&self) -> Matrix<'_> {
        self.top(self.rows)
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.padded_row(row)[..self.columns]
    }

    #[inline(always)]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let columns = self.columns;
        &mut self.padded_row_mut(row)[..columns]
    }

    #[inline(always)]
    pub(crate) fn padded_row(&self, row: usize) -> &[f32] {
        &self.data.values()[row * self.stride..][..padded(self.columns)]
    }

    #[inline(always)]
    pub(crate) fn padded_row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.data.values_mut()[row * self.stride..][..padded(self.columns)]
    }

    /// Zeroes the first `rows` rows.
    pub(crate) fn clear(&mut self, rows: usize) {
        self.data.values_mut()[..rows * self.stride].fill(0.0);
    }
}
