//! Strided views, and the padded, aligned matrices that kernels work in.

use std::ops::Range;

use super::aligned::Aligned;
use super::matmul::TILE_ROWS;

/// Floats in a cache line, and in the widest vector.
pub(crate) const PAD: usize = 16;

pub(crate) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(PAD)
}

/// Where the rows of a view lie, or its columns.
#[derive(Clone, Copy)]
pub(super) enum Axis<'a> {
    Strided(usize),
    Listed(&'a [usize]),
}

impl Axis<'_> {
    #[inline(always)]
    pub(super) fn offset(self, index: usize) -> usize {
        match self {
            Self::Strided(stride) => index * stride,
            Self::Listed(offsets) => offsets[index],
        }
    }
}

/// A read-only view. Every element of it lies inside `data`, which the matmul relies on.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) data: &'a [f32],
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) row_axis: Axis<'a>,
    pub(super) column_axis: Axis<'a>,
}

impl<'a> Matrix<'a> {
    /// The whole rows that `data` holds.
    pub(crate) fn row_major(data: &'a [f32], columns: usize) -> Self {
        let (row_axis, column_axis) = (Axis::Strided(columns), Axis::Strided(1));
        Self { data, rows: data.len() / columns, columns, row_axis, column_axis }
    }

    pub(crate) fn transposed(self) -> Self {
        let Self { data, rows, columns, row_axis, column_axis } = self;
        Self { data, rows: columns, columns: rows, row_axis: column_axis, column_axis: row_axis }
    }

    pub(crate) fn columns(self, columns: Range<usize>) -> Self {
        assert!(
            columns.start < columns.end && columns.end <= self.columns,
            "{columns:?} of {} columns",
            self.columns
        );
        let (data, column_axis) = match self.column_axis {
            Axis::Strided(stride) => (&self.data[columns.start * stride..], self.column_axis),
            Axis::Listed(offsets) => (self.data, Axis::Listed(&offsets[columns.clone()])),
        };
        Self { data, columns: columns.len(), column_axis, ..self }
    }

    pub(crate) fn at(&self, row: usize, column: usize) -> f32 {
        self.data[self.row_axis.offset(row) + self.column_axis.offset(column)]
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

impl<'a> Band<'a> {
    /// Dense rows, which must be whole cache lines.
    pub(crate) fn dense(data: &'a mut [f32], columns: usize) -> Self {
        assert!(columns.is_multiple_of(PAD), "a band of {columns} columns needs padding");
        Self { rows: 0..data.len() / columns, data, columns, stride: columns }
    }

    /// Its first `rows` rows in at most `count` bands, whose rows are counted from its own first.
    pub(crate) fn split(self, rows: usize, count: usize) -> impl Iterator<Item = Self> {
        let (each, Self { data, columns, stride, .. }) = (Scratch::band_rows(rows, count), self);
        let bands = data[..rows * stride].chunks_mut(each * stride).zip((0..).step_by(each));
        bands.map(move |(data, first)| Band { rows: first..rows.min(first + each), data, columns, stride })
    }

    pub(crate) fn values(&self) -> &[f32] {
        self.data
    }
}

impl Scratch {
    pub(crate) fn band(&mut self) -> Band<'_> {
        Band { data: self.data.values_mut(), rows: 0..self.rows, columns: self.columns, stride: self.stride }
    }

    /// Each run of so many `rows`.
    pub(crate) fn band_groups(&mut self, rows: usize) -> impl ExactSizeIterator<Item = Band<'_>> {
        let (columns, stride) = (self.columns, self.stride);
        let band = move |data| Band { data, rows: 0..rows, columns, stride };
        self.data.values_mut().chunks_exact_mut(rows * stride).map(band)
    }

    pub(crate) fn band_rows(rows: usize, count: usize) -> usize {
        rows.div_ceil(count).next_multiple_of(TILE_ROWS)
    }

    pub(crate) fn zeros(rows: usize, columns: usize) -> Self {
        let stride = Self::stride(columns);
        Self { data: Aligned::zeros(rows * stride), rows, columns, stride }
    }

    /// With [arbitrary values](super::unfilled).
    pub(crate) fn unfilled(rows: usize, columns: usize) -> Self {
        let stride = Self::stride(columns);
        let data = Aligned::many_unfilled(&[rows * stride]).next().expect("one for each length");
        Self { data, rows, columns, stride }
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

    /// Long rows take an odd number of cache lines: with a power of two, a column would fall into a few cache sets.
    fn stride(columns: usize) -> usize {
        if columns <= 4 * PAD { padded(columns) } else { (columns.div_ceil(PAD) | 1) * PAD }
    }

    /// Uses only the first of the columns that it was made with.
    pub(crate) fn set_columns(&mut self, columns: usize) {
        assert!(columns <= self.stride, "scratch: {columns} columns in rows of {}", self.stride);
        self.columns = columns;
    }

    pub(crate) fn rows(&self, rows: Range<usize>) -> Matrix<'_> {
        let data = self.row_values(rows.clone());
        let (row_axis, column_axis) = (Axis::Strided(self.stride), Axis::Strided(1));
        Matrix { data, rows: rows.len(), columns: self.columns, row_axis, column_axis }
    }

    /// Some `rows`, with a column at each of these `offsets` from a row's start. They may reach into later rows.
    pub(crate) fn listed<'a>(&'a self, rows: Range<usize>, offsets: &'a [usize]) -> Matrix<'a> {
        let farthest = offsets.iter().copied().max().unwrap_or(0);
        let data = &self.values()[rows.start * self.stride..];
        assert!(
            rows.end <= self.rows && farthest < data.len().saturating_sub((rows.len() - 1) * self.stride)
        );
        let (row_axis, column_axis) = (Axis::Strided(self.stride), Axis::Listed(offsets));
        Matrix { data, rows: rows.len(), columns: offsets.len(), row_axis, column_axis }
    }

    /// From one row to the next.
    #[inline(always)]
    pub(crate) fn pitch(&self) -> usize {
        self.stride
    }

    /// Some `rows`, with their padding.
    pub(crate) fn row_values(&self, rows: Range<usize>) -> &[f32] {
        &self.values()[rows.start * self.stride..rows.end * self.stride]
    }

    /// All rows, a [`pitch`](Self::pitch) apart.
    #[inline(always)]
    pub(crate) fn values(&self) -> &[f32] {
        self.data.values()
    }

    #[inline(always)]
    pub(crate) fn values_mut(&mut self) -> &mut [f32] {
        self.data.values_mut()
    }

    /// The first `rows` rows.
    pub(crate) fn top(&self, rows: usize) -> Matrix<'_> {
        self.rows(0..rows)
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
