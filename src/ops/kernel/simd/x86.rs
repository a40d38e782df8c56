//! AVX-512 and AVX2.

use std::arch::x86_64::*;

use super::{Simd, intrinsics};

/// Declares a proof type with its detection, and the entry to code compiled for it.
macro_rules! instruction_set {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct $name(());

        impl $name {
            pub(crate) fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            #[inline(always)]
            pub(crate) fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
                $(#[target_feature(enable = $feature)])*
                fn enabled<R>(simd: $name, kernel: impl FnOnce($name) -> R) -> R {
                    kernel(simd)
                }
                // SAFETY: `detect` found these very features.
                unsafe { enabled(self, kernel) }
            }
        }
    };
}

instruction_set!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl", "popcnt");
instruction_set!(Avx2: "avx2", "fma", "popcnt");

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    type Vector = __m512;
    type Mask = __mmask16;

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> __m512 {
        // SAFETY: the caller vouches for the memory, `self` for the instruction.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, value: __m512) {
        // SAFETY: as in `read`.
        unsafe { _mm512_storeu_ps(to, value) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        // x86's max returns its second operand on NaN.
        fn relu(a: __m512) -> __m512 = _mm512_max_ps(_mm512_setzero_ps(), a);
        fn less(a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        fn beats(new: __m512, best: __m512) -> __mmask16 =
            _mm512_mask_cmp_ps_mask::<_CMP_NLE_UQ>(_mm512_cmp_ps_mask::<_CMP_ORD_Q>(best, best), new, best);
        fn select(mask: __mmask16, yes: __m512, no: __m512) -> __m512 = _mm512_mask_blend_ps(mask, no, yes);
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    type Vector = __m256;
    type Mask = __m256;

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> __m256 {
        // SAFETY: the caller vouches for the memory, `self` for the instruction.
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, value: __m256) {
        // SAFETY: as in `read`.
        unsafe { _mm256_storeu_ps(to, value) }
    }

    intrinsics! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn relu(a: __m256) -> __m256 = _mm256_max_ps(_mm256_setzero_ps(), a);
        fn less(a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        fn beats(new: __m256, best: __m256) -> __m256 =
            _mm256_and_ps(_mm256_cmp_ps::<_CMP_ORD_Q>(best, best), _mm256_cmp_ps::<_CMP_NLE_UQ>(new, best));
        fn select(mask: __m256, yes: __m256, no: __m256) -> __m256 = _mm256_blendv_ps(no, yes, mask);
    }
}
