//! 64-bit ARM's vector instructions.

use std::arch::aarch64::*;

use super::{Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    /// NEON is part of every aarch64 target with `std`, so there is nothing to enable.
    #[inline(always)]
    pub(crate) fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        kernel(self)
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    type Vector = float32x4_t;
    type Mask = uint32x4_t;

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> float32x4_t {
        // SAFETY: the caller vouches for the memory, `self` for the instruction.
        unsafe { vld1q_f32(from) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, value: float32x4_t) {
        // SAFETY: as in `read`.
        unsafe { vst1q_f32(to, value) }
    }

    intrinsics! {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn relu(a: float32x4_t) -> float32x4_t = vmaxq_f32(a, vdupq_n_f32(0.0));
        fn less(a: float32x4_t, b: float32x4_t) -> uint32x4_t = vcltq_f32(a, b);
        fn beats(new: float32x4_t, best: float32x4_t) -> uint32x4_t =
            vbicq_u32(vceqq_f32(best, best), vcleq_f32(new, best));
        fn select(mask: uint32x4_t, yes: float32x4_t, no: float32x4_t) -> float32x4_t = vbslq_f32(mask, yes, no);
    }
}
