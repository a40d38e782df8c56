//! What "the max" means for every element type, and the narrow indices that remember who won.
//!
//! These are plain loops. Inlined under [`dispatch`](super::dispatch), the compiler vectorises them.

use burn::tensor::{Element, IntDType};
use bytemuck::Pod;
use half::{bf16, f16};

/// Whether `new` replaces an earlier `best`: it is greater, or it is the first NaN.
#[inline(always)]
#[expect(clippy::eq_op, clippy::neg_cmp_op_on_partial_ord, reason = "this is how a generic type shows NaN")]
pub(crate) fn beats<T: PartialOrd>(new: T, best: T) -> bool {
    !(new <= best) & (best == best)
}

/// Offers one candidate. Candidates are numbered from 1: a `winner` of 0 loses to anything.
#[inline(always)]
pub(crate) fn offer<T: PartialOrd + Copy, I: Index>(best: &mut T, winner: &mut I, value: T, number: I) {
    let wins = beats(value, *best) | (*winner == I::zeroed());
    (*best, *winner) = (if wins { value } else { *best }, if wins { number } else { *winner });
}

/// Offers a candidate for every element.
#[inline(always)]
pub(crate) fn offer_all<T: PartialOrd + Copy, I: Index>(
    best: &mut [T],
    winners: &mut [I],
    values: &[T],
    number: I,
) {
    for ((best, winner), &value) in best.iter_mut().zip(winners).zip(values) {
        offer(best, winner, value, number);
    }
}

pub(crate) trait Index: Element + Pod + Eq {
    /// The caller has chosen a type that is wide enough.
    fn narrow(value: usize) -> Self;
    fn wide(self) -> usize;
}

macro_rules! indices {
    ($($type:ty),*) => {$(
        impl Index for $type {
            #[inline(always)]
            fn narrow(value: usize) -> Self {
                value as Self
            }

            #[inline(always)]
            fn wide(self) -> usize {
                self as usize
            }
        }
    )*};
}
indices!(u8, u16, u32);

/// The narrowest type that holds `0..=largest`.
pub(crate) fn index_type(largest: usize) -> Option<IntDType> {
    let types = [(u8::MAX.into(), IntDType::U8), (u16::MAX.into(), IntDType::U16), (u32::MAX, IntDType::U32)];
    types.into_iter().find(|&(most, _)| largest <= most as usize).map(|(_, dtype)| dtype)
}

pub(crate) trait Real: Element + Pod + PartialOrd + std::ops::AddAssign {
    const NEG_INFINITY: Self;
}

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Real for $type {
            const NEG_INFINITY: Self = <$type>::NEG_INFINITY;
        }
    )*};
}
reals!(f16, bf16, f32, f64);

/// `with_types!(float, index, kernel(..))` calls `kernel::<T, I>(..)` for the two element types.
macro_rules! with_types {
    ($float:expr, $index:expr, $kernel:ident $arguments:tt) => {
        match $float {
            burn::tensor::DType::F16 => with_types!(@index half::f16, $index, $kernel $arguments),
            burn::tensor::DType::BF16 => with_types!(@index half::bf16, $index, $kernel $arguments),
            burn::tensor::DType::F64 => with_types!(@index f64, $index, $kernel $arguments),
            _ => with_types!(@index f32, $index, $kernel $arguments),
        }
    };
    (@index $type:ty, $index:expr, $kernel:ident $arguments:tt) => {
        match burn::tensor::DType::from($index) {
            burn::tensor::DType::U8 => $kernel::<$type, u8> $arguments,
            burn::tensor::DType::U16 => $kernel::<$type, u16> $arguments,
            _ => $kernel::<$type, u32> $arguments,
        }
    };
}
pub(crate) use with_types;
