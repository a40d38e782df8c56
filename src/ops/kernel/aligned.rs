//! Buffers that start on a cache line.

use std::ptr::NonNull;
use std::sync::Arc;

use super::{PAD, filled, unfilled};
use crate::size::{FLOAT, resident};

/// Floats. Several may lie in one allocation, which lasts until the last of them is dropped.
pub(super) struct Aligned {
    values: NonNull<[f32]>,
    /// Never read through: each buffer alone reaches its own part.
    _storage: Arc<Vec<f32>>,
}

// SAFETY: it owns its floats as a `Box<[f32]>` would.
unsafe impl Send for Aligned {}
// SAFETY: likewise.
unsafe impl Sync for Aligned {}

/// An odd number of cache lines, so that the same place in many buffers does not fall into one cache set.
fn pitch(len: usize) -> usize {
    (len.div_ceil(PAD) | 1) * PAD
}

impl Aligned {
    pub(super) fn zeros(len: usize) -> Self {
        Self::many(&[len]).next().expect("one for each length")
    }

    /// Zeros. Many small allocations would stay with the process once freed; one large one does not.
    pub(super) fn many(lens: &[usize]) -> impl Iterator<Item = Self> {
        // A lone buffer may be asked for by a worker, which must not use rayon.
        Self::within(lens, if lens.len() > 1 { |len| filled(0.0, len) } else { |len| vec![0.0; len] })
    }

    /// The same with [arbitrary values](unfilled).
    pub(super) fn many_unfilled(lens: &[usize]) -> impl Iterator<Item = Self> {
        Self::within(lens, unfilled)
    }

    fn within(lens: &[usize], allocate: fn(usize) -> Vec<f32>) -> impl Iterator<Item = Self> {
        let mut storage = allocate(lens.iter().copied().map(pitch).sum::<usize>() + PAD);
        let base = storage.as_mut_ptr();
        let (storage, mut start) = (Arc::new(storage), base.align_offset(PAD * FLOAT).min(PAD));
        lens.iter().map(move |&len| {
            let first = NonNull::new(base.wrapping_add(start)).expect("inside an allocation");
            start += pitch(len);
            Self { values: NonNull::slice_from_raw_parts(first, len), _storage: storage.clone() }
        })
    }

    /// Of so many buffers in one allocation.
    pub(super) fn bytes(count: usize, len: usize) -> usize {
        resident((count * pitch(len) + PAD) * FLOAT) + count * 2 * size_of::<Self>()
    }

    #[inline(always)]
    pub(super) fn values(&self) -> &[f32] {
        // SAFETY: the range lies in the storage, which is kept alive, and overlaps no other buffer's.
        unsafe { self.values.as_ref() }
    }

    #[inline(always)]
    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `values`, and this buffer is borrowed mutably.
        unsafe { self.values.as_mut() }
    }
}
