//! Dropout's mask on a GPU, with the bits of the CPU's. Not every device has integers of 64 bits, so these are in halves.

use burn::tensor::{DType, Device, Tensor};
use cubecl::prelude::*;

use super::Mask;
use crate::ops::gpu::{Buffer, launch, unwrap, wrap};
use crate::random::{MIX_FACTORS, MIX_INCREMENT};

pub(super) fn mask(&Mask { key, first, probability }: &Mask, len: usize, device: &Device) -> Tensor<1> {
    let factors = unwrap(Tensor::<1>::empty([len], (device, DType::F32)));
    let [key, first] =
        [key.bits(), first as u64].map(|wide| WideLaunch::new((wide >> 32) as u32, wide as u32));
    launch!(draw_mask[factors, len](factors.arg(), key, first, len, probability, (1.0 - probability).recip()));
    wrap(factors)
}

#[derive(CubeLaunch, CubeType)]
struct Wide {
    high: u32,
    low: u32,
}

#[cube]
fn constant(#[comptime] value: u64) -> Wide {
    Wide { high: comptime![(value >> 32) as u32].runtime(), low: comptime![value as u32].runtime() }
}

#[cube]
fn wrapping_sum(a: &Wide, b: &Wide) -> Wide {
    let low = a.low + b.low;
    Wide { high: a.high + b.high + u32::cast_from(low < a.low), low }
}

#[cube]
fn wrapping_product(a: &Wide, b: &Wide) -> Wide {
    Wide { high: a.low.mul_hi(b.low) + a.low * b.high + a.high * b.low, low: a.low * b.low }
}

/// `a ^ (a >> shift)`, by fewer than 32 bits.
#[cube]
fn xor_shifted(a: &Wide, #[comptime] shift: u32) -> Wide {
    Wide {
        high: a.high ^ (a.high >> shift),
        low: a.low ^ ((a.low >> shift) | (a.high << comptime![32 - shift])),
    }
}

/// It follows [`mix`](crate::random::mix), whose last step leaves the 24 bits of a draw as they are.
#[cube(launch)]
fn draw_mask(factors: &mut [f32], key: Wide, first: Wide, len: usize, probability: f32, kept: f32) {
    if ABSOLUTE_POS < len {
        let index = wrapping_sum(&first, &Wide { high: 0u32.runtime(), low: ABSOLUTE_POS as u32 });
        let keyed = Wide { high: key.high ^ index.high, low: key.low ^ index.low };
        let start = wrapping_sum(&keyed, &constant(MIX_INCREMENT));
        let once = wrapping_product(&xor_shifted(&start, 30u32), &constant(comptime![MIX_FACTORS[0]]));
        let twice = wrapping_product(&xor_shifted(&once, 27u32), &constant(comptime![MIX_FACTORS[1]]));
        factors[ABSOLUTE_POS] =
            select(f32::cast_from(twice.high >> 8) < probability * 16_777_216.0, 0.0f32, kept);
    }
}
