//! `N` by `N` evenly spaced vectors in a slice, whose bounds are checked once for all.

use std::marker::PhantomData;

use super::Simd;

/// The offset of a vector, numbered row by row.
#[inline(always)]
fn offset<const N: usize>(at: usize, [row_stride, column_stride]: [usize; 2]) -> usize {
    assert!(at < N * N);
    at / N * row_stride + at % N * column_stride
}

#[inline(always)]
fn check<S: Simd, const N: usize>(len: usize, strides: [usize; 2]) {
    let is_inside = strides[0].max(strides[1]) <= len && offset::<N>(N * N - 1, strides) + S::LANES <= len;
    assert!(is_inside, "a grid reaches past its slice");
}

pub(crate) struct Grid<'a, S, const N: usize> {
    simd: S,
    values: &'a [f32],
    strides: [usize; 2],
}

impl<'a, S: Simd, const N: usize> Grid<'a, S, N> {
    /// The `strides` are between rows, and between columns.
    #[inline(always)]
    pub(crate) fn new(simd: S, values: &'a [f32], strides: [usize; 2]) -> Self {
        check::<S, N>(values.len(), strides);
        Self { simd, values, strides }
    }

    #[inline(always)]
    pub(crate) fn load(&self, at: usize) -> S::Vector {
        // SAFETY: `new` has checked the last vector, and no other lies beyond it.
        unsafe { self.simd.read(self.values.as_ptr().add(offset::<N>(at, self.strides))) }
    }
}

pub(crate) struct GridMut<'a, S, const N: usize> {
    simd: S,
    /// Each of the grid's vectors from here is borrowed for `'a`. What lies between them may be another thread's.
    first: *mut f32,
    strides: [usize; 2],
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a, S: Simd, const N: usize> GridMut<'a, S, N> {
    /// As [`Grid::new`].
    #[inline(always)]
    pub(crate) fn new(simd: S, values: &'a mut [f32], strides: [usize; 2]) -> Self {
        check::<S, N>(values.len(), strides);
        Self { simd, first: values.as_mut_ptr(), strides, borrow: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn store(&mut self, at: usize, value: S::Vector) {
        // SAFETY: whoever made the grid has checked each of its vectors.
        unsafe { self.simd.write(self.first.add(offset::<N>(at, self.strides)), value) }
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, at: usize, term: S::Vector) {
        // SAFETY: as in `store`.
        let sum = unsafe { self.simd.read(self.first.add(offset::<N>(at, self.strides))) };
        self.store(at, self.simd.add(sum, term));
    }
}

/// The same range of each of a slice's `N * N` equal parts. Threads can take different ranges.
pub(crate) struct GridRuns<'a, const N: usize> {
    first: *mut f32,
    len: usize,
    /// From one part to the next.
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for `N * N` mutable slices.
unsafe impl<const N: usize> Send for GridRuns<'_, N> {}

impl<'a, const N: usize> GridRuns<'a, N> {
    pub(crate) fn new(values: &'a mut [f32]) -> Self {
        let len = values.len() / (N * N);
        Self { first: values.as_mut_ptr(), len, stride: len, borrow: PhantomData }
    }

    /// Takes the first `len` values of each run.
    pub(crate) fn split_off(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        (self.first, self.len) = (self.first.wrapping_add(len), self.len.strict_sub(len));
        front
    }

    /// The vector at this `offset` in each run.
    #[inline(always)]
    pub(crate) fn grid<S: Simd>(&mut self, simd: S, offset: usize) -> GridMut<'_, S, N> {
        assert!(offset.saturating_add(S::LANES) <= self.len, "a grid reaches past its runs");
        let (first, strides) = (self.first.wrapping_add(offset), [N * self.stride, self.stride]);
        GridMut { simd, first, strides, borrow: PhantomData }
    }
}
