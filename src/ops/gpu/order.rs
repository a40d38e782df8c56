//! What "the max" means on a GPU. Floats are compared by their bits, since shader compilers may assume that none is NaN.

use cubecl::prelude::*;

pub(in crate::ops) const NEGATIVE_INFINITY: u32 = f32::NEG_INFINITY.to_bits();

/// Rises with the float, from above 0. Both zeros rank alike, and so do all NaNs, above everything.
#[cube]
pub(in crate::ops) fn rank(bits: u32) -> u32 {
    let magnitude = bits & 0x7fff_ffffu32;
    let signed = select(bits == magnitude, 0x8000_0000u32 + magnitude, 0x8000_0000u32 - magnitude);
    select(magnitude > 0x7f80_0000u32, 0xffff_ffffu32, signed)
}

#[cube]
pub(in crate::ops) fn beats(new: f32, best: f32) -> bool {
    rank(u32::reinterpret(new)) > rank(u32::reinterpret(best))
}

/// It keeps a NaN.
#[cube]
pub(in crate::ops) fn relu(value: f32) -> f32 {
    select(beats(value, 0.0f32), value, 0.0f32)
}
