//! From stored elements of any type to one bit each.

use bytemuck::Pod;

use crate::ops::kernel::{Isa, dispatch};

/// Channels in a packed word.
pub(crate) const WORD: usize = u64::BITS as usize;
/// Planes that are read side by side.
pub(crate) const STREAMS: usize = 8;

/// The test for a non-zero element, on its stored bits.
#[derive(Clone, Copy)]
pub(crate) struct NonZero {
    isa: Isa,
    /// Of an element.
    pub(crate) size: usize,
    /// All but a float's sign.
    significant: u64,
}

trait Bits: Pod + Eq + std::ops::BitAnd<Output = Self> {
    fn truncate(bits: u64) -> Self;
}

macro_rules! bits {
    ($($type:ty),*) => {$(
        impl Bits for $type {
            fn truncate(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}
bits!(u8, u16, u32, u64);

macro_rules! by_size {
    ($size:expr, $kernel:ident $arguments:tt) => {
        match $size {
            1 => $kernel::<u8> $arguments,
            2 => $kernel::<u16> $arguments,
            4 => $kernel::<u32> $arguments,
            _ => $kernel::<u64> $arguments,
        }
    };
}

impl NonZero {
    /// `is_swapped` says that the bytes are not in this machine's order.
    pub(crate) fn new(size: usize, is_float: bool, is_swapped: bool) -> Self {
        let sign = if is_swapped { 0x80 } else { 1 << (8 * size - 1) };
        Self { isa: Isa::current(), size, significant: if is_float { !sign } else { u64::MAX } }
    }

    /// Sets bit `first_bit + i` of each word where plane `i` is non-zero. There are at most [`STREAMS`]
    /// planes, aligned to their elements, with an element for each word.
    pub(crate) fn pack_planes(self, planes: &[&[u8]], first_bit: usize, words: &mut [u64]) {
        dispatch!(self.isa, |_| by_size!(self.size, pack_planes(planes, self.significant, first_bit, words)));
    }

    /// Packs every `step`th of one pixel's elements, 64 to a word.
    pub(crate) fn pack_pixel(self, elements: &[u8], step: usize, words: &mut [u64]) {
        dispatch!(self.isa, |_| by_size!(self.size, pack_pixel(elements, self.significant, step, words)));
    }
}

#[inline(always)]
fn pack_planes<T: Bits>(planes: &[&[u8]], significant: u64, first_bit: usize, words: &mut [u64]) {
    // Missing planes repeat the last, and their bits are cleared again.
    let (significant, present) = (T::truncate(significant), u8::MAX >> (STREAMS - planes.len()));
    let mut streams: [&[T]; STREAMS] = [&[]; STREAMS];
    for (index, stream) in streams.iter_mut().enumerate() {
        *stream = &bytemuck::cast_slice(planes[index.min(planes.len() - 1)])[..words.len()];
    }
    for (pixel, word) in words.iter_mut().enumerate() {
        let mut byte = 0u8;
        for (bit, stream) in streams.iter().enumerate() {
            byte |= u8::from(stream[pixel] & significant != T::zeroed()) << bit;
        }
        *word |= u64::from(byte & present) << first_bit;
    }
}

#[inline(always)]
fn pack_pixel<T: Bits>(elements: &[u8], significant: u64, step: usize, words: &mut [u64]) {
    let significant = T::truncate(significant);
    let set = |word: u64, (bit, &element): (usize, &T)| {
        word | u64::from(element & significant != T::zeroed()) << bit
    };
    for (word, elements) in words.iter_mut().zip(bytemuck::cast_slice::<u8, T>(elements).chunks(WORD * step))
    {
        *word = match step {
            1 => elements.iter().enumerate().fold(0, set),
            _ => elements.iter().step_by(step).enumerate().fold(0, set),
        };
    }
}
