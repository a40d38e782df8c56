//! Which inputs, or which of their elements, take part in a max.

use std::path::Path;

use super::inputs::Inputs;
use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::npy::NpyFile;
use crate::ops::window_count::pack::{NonZero, WORD};

pub(super) struct Mask {
    /// A bit for each stored element.
    words: Vec<u64>,
    /// For the axis that numbers the inputs, then for theirs. 0 where the mask is broadcast.
    pub(super) strides: Vec<usize>,
}

impl Mask {
    pub(super) fn read(path: &Path, inputs: &Inputs) -> Result<Self> {
        let (file, full) = (NpyFile::open(path)?, [&[inputs.count], &inputs.shape[..]].concat());
        let is_broadcast = file.shape.len() == full.len()
            && file.shape.iter().zip(&full).all(|(own, full)| own == full || *own == 1);
        if file.shape != [inputs.count] && !is_broadcast {
            let expected =
                format!("[{}] to select whole inputs, or {full:?} to select elements", inputs.count);
            return Err(Error::file(
                path,
                format_args!("its shape is {:?}; expected {expected}", file.shape),
            ));
        }
        let mut strides: Vec<_> = file
            .strides()
            .iter()
            .zip(&file.shape)
            .map(|(&stride, &length)| if length > 1 { stride } else { 0 })
            .collect();
        strides.resize(full.len(), 0);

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
        Ok(Self { words, strides })
    }

    pub(super) fn selects(&self, position: usize) -> bool {
        self.words[position / WORD] >> (position % WORD) & 1 == 1
    }

    pub(super) fn selects_whole_inputs(&self) -> bool {
        self.strides[1..].iter().all(|&stride| stride == 0)
    }
}
