//! The vector operations that kernels are written in, once for each instruction set.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::{Avx2, Avx512};

/// A value of this type proves that the processor has its instruction set.
///
/// Functions generic over it must be `#[inline(always)]`, so that they are compiled with the target
/// features of the [`dispatch`](super::dispatch) that calls them.
pub(crate) trait Simd: Copy {
    /// Floats in a vector. Divides [`PAD`](super::PAD).
    const LANES: usize;
    /// Vectors across the matmul's register tile.
    const TILE_VECTORS: usize;
    type Vector: Copy;
    type Mask: Copy;

    /// # Safety
    /// `LANES` floats must be readable at `from`.
    unsafe fn read(self, from: *const f32) -> Self::Vector;
    /// # Safety
    /// `LANES` floats must be writable at `to`.
    unsafe fn write(self, to: *mut f32, value: Self::Vector);

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Keeps NaN.
    fn relu(self, a: Self::Vector) -> Self::Vector;
    /// `a < b`; false on NaN.
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    /// Whether `new` replaces `best` in a max: it is greater, or it is the first NaN.
    fn beats(self, new: Self::Vector, best: Self::Vector) -> Self::Mask;
    /// Moves bits unchanged, so the lanes may hold indices.
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector;

    /// The first `LANES` floats of `from`.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Vector {
        // SAFETY: the slicing checks the length.
        unsafe { self.read(from[..Self::LANES].as_ptr()) }
    }

    /// `N` vectors of `from`, a `stride` apart.
    #[inline(always)]
    fn load_spaced<const N: usize>(self, from: &[f32], stride: usize) -> [Self::Vector; N] {
        let mut offsets = [0; N];
        offsets.iter_mut().zip(0..).for_each(|(offset, index)| *offset = index * stride);
        self.load_listed(from, offsets)
    }

    /// The vectors of `from` at these `offsets`. In a loop that keeps the offsets, the bounds cost one comparison.
    #[inline(always)]
    fn load_listed<const N: usize>(self, from: &[f32], offsets: [usize; N]) -> [Self::Vector; N] {
        let farthest = offsets.into_iter().fold(0, usize::max);
        assert!(farthest.saturating_add(Self::LANES) <= from.len(), "a vector lies past its slice");
        let mut vectors = [self.splat(0.0); N];
        for (vector, offset) in vectors.iter_mut().zip(offsets) {
            // SAFETY: the farthest has been checked.
            *vector = unsafe { self.read(from.as_ptr().add(offset)) };
        }
        vectors
    }

    /// Overwrites the first `LANES` floats of `to`.
    #[inline(always)]
    fn store(self, to: &mut [f32], value: Self::Vector) {
        // SAFETY: the slicing checks the length.
        unsafe { self.write(to[..Self::LANES].as_mut_ptr(), value) }
    }

    /// An index in every lane, for [`select`](Self::select) and [`store`](Self::store) only.
    #[inline(always)]
    fn splat_index(self, index: usize) -> Self::Vector {
        self.splat(f32::from_bits(index as u32))
    }
}

/// [`Simd::LANES`], where only a value names the instruction set.
#[inline(always)]
pub(crate) fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

/// Implements methods of [`Simd`] whose bodies are intrinsics of the implementing type's instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $output {
            // SAFETY: `self` exists only where the instruction set was detected.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
