//! Arrays of four floats, which the compiler maps to whatever vectors the target always has.

use std::array::from_fn;

use super::Simd;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Portable {
    #[inline(always)]
    pub(crate) fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        kernel(self)
    }
}

type Vector = [f32; 4];

impl Simd for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;
    type Vector = Vector;
    type Mask = [bool; 4];

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> Vector {
        // SAFETY: the caller vouches for four floats, and the array is aligned as a float is.
        unsafe { from.cast::<Vector>().read() }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, value: Vector) {
        // SAFETY: as in `read`.
        unsafe { to.cast::<Vector>().write(value) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    fn sub(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] - b[lane])
    }

    #[inline(always)]
    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|lane| a[lane] * b[lane])
    }

    /// Rounds twice: without the instruction, a fused multiply-add is a library call.
    #[inline(always)]
    fn mul_add(self, a: Vector, b: Vector, c: Vector) -> Vector {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }

    #[inline(always)]
    fn relu(self, a: Vector) -> Vector {
        from_fn(|lane| if a[lane] < 0.0 { 0.0 } else { a[lane] })
    }

    #[inline(always)]
    fn less(self, a: Vector, b: Vector) -> [bool; 4] {
        from_fn(|lane| a[lane] < b[lane])
    }

    #[inline(always)]
    fn beats(self, new: Vector, best: Vector) -> [bool; 4] {
        from_fn(|lane| !best[lane].is_nan() & (new[lane].is_nan() | (new[lane] > best[lane])))
    }

    #[inline(always)]
    fn select(self, mask: [bool; 4], yes: Vector, no: Vector) -> Vector {
        from_fn(|lane| if mask[lane] { yes[lane] } else { no[lane] })
    }
}
