//! An array as one bit an element: whether it is non-zero.

use crate::error::Result;
use crate::formats::BUFFER_BYTES;
use crate::formats::npy::NpyFile;
use crate::ops::window_count::pack::{NonZero, WORD};

pub(super) struct Bits(Vec<u64>);

impl Bits {
    pub(super) fn read(file: &NpyFile) -> Result<Self> {
        let (test, mut reader) =
            (NonZero::new(file.element.size(), file.element.is_float(), file.is_swapped()), file.reader()?);
        let (mut words, mut buffer) =
            (vec![0; file.len().div_ceil(WORD)], vec![0u64; BUFFER_BYTES / size_of::<u64>()]);
        let piece = buffer.len();
        for (words, start) in words.chunks_mut(piece / WORD).zip((0..).step_by(piece)) {
            let bytes =
                &mut bytemuck::cast_slice_mut(&mut buffer)[..piece.min(file.len() - start) * test.size];
            reader.read_bytes(start, bytes)?;
            test.pack_pixel(bytes, 1, words);
        }
        Ok(Self(words))
    }

    /// By its position in the file.
    pub(super) fn is_set(&self, position: usize) -> bool {
        self.0[position / WORD] >> (position % WORD) & 1 == 1
    }
}
