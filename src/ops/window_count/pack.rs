//! From stored elements of any type to one bit each.

use std::ops::Range;

use bytemuck::Pod;

use crate::ops::kernel::{Isa, dispatch};

/// Channels in a packed word.
pub(crate) const WORD: usize = u64::BITS as usize;
/// Planes that are read side by side.
const STREAMS: usize = 4;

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

    /// Sets bit `first_bit + i` of each half word where plane `i` is non-zero. The planes are aligned to
    /// their elements, with one for each half word.
    pub(crate) fn pack_planes(self, planes: &[&[u8]], first_bit: usize, halves: &mut [u32]) {
        dispatch!(self.isa, |_| by_size!(
            self.size,
            pack_planes(planes, self.significant, first_bit, halves)
        ));
    }

    /// Packs up to 64 `channels` into `words`, asking `pack` for [`STREAMS`] of them at a time with the
    /// bit of the first. Half words are as wide as an f32 and keep twice as many pixels in the cache.
    pub(crate) fn pack_channels<E>(
        self,
        channels: Range<usize>,
        words: &mut [u64],
        halves: &mut Vec<u32>,
        mut pack: impl FnMut(Range<usize>, usize, &mut [u32]) -> Result<(), E>,
    ) -> Result<(), E> {
        for half in channels.clone().step_by(WORD / 2) {
            halves.clear();
            halves.resize(words.len(), 0);
            for first in (half..channels.end.min(half + WORD / 2)).step_by(STREAMS) {
                pack(first..channels.end.min(first + STREAMS), first - half, halves)?;
            }
            dispatch!(self.isa, |_| for (word, &bits) in words.iter_mut().zip(&*halves) {
                *word =
                    if half == channels.start { bits.into() } else { *word | u64::from(bits) << (WORD / 2) };
            });
        }
        Ok(())
    }

    /// Packs every `step`th of one pixel's elements, 64 to a word.
    pub(crate) fn pack_pixel(self, elements: &[u8], step: usize, words: &mut [u64]) {
        dispatch!(self.isa, |_| by_size!(self.size, pack_pixel(elements, self.significant, step, words)));
    }
}

#[inline(always)]
fn pack_planes<T: Bits>(planes: &[&[u8]], significant: u64, first_bit: usize, halves: &mut [u32]) {
    // A fixed number of streams unrolls. Missing ones repeat the last, and set its bit again.
    let (significant, mut streams): (_, [(&[T], u32); STREAMS]) =
        (T::truncate(significant), Default::default());
    for (index, stream) in streams.iter_mut().enumerate() {
        let plane = index.min(planes.len() - 1);
        *stream = (&bytemuck::cast_slice(planes[plane])[..halves.len()], 1 << (first_bit + plane));
    }
    for (pixel, half) in halves.iter_mut().enumerate() {
        let mut bits = *half;
        for &(stream, bit) in &streams {
            bits |= if stream[pixel] & significant != T::zeroed() { bit } else { 0 };
        }
        *half = bits;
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
