//! Which inputs, or which of their elements, take part in a max.

use std::path::Path;

use super::inputs::Inputs;
use crate::error::{Error, Result};
use crate::formats::npy::NpyFile;
use crate::tasks::bits::Bits;

pub(super) struct Mask {
    bits: Bits,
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

        Ok(Self { bits: Bits::read(&file)?, strides })
    }

    pub(super) fn selects(&self, position: usize) -> bool {
        self.bits.is_set(position)
    }

    /// By its place in its input, in row-major order.
    pub(super) fn selects_element(&self, input: usize, element: usize, inputs: &Inputs) -> bool {
        let step = |(rest, position): (usize, usize), (axis, stride): (&usize, &usize)| {
            (rest / axis, position + rest % axis * stride)
        };
        self.selects(
            inputs
                .shape
                .iter()
                .zip(&self.strides[1..])
                .rev()
                .fold((element, input * self.strides[0]), step)
                .1,
        )
    }

    pub(super) fn selects_whole_inputs(&self) -> bool {
        self.strides[1..].iter().all(|&stride| stride == 0)
    }
}
