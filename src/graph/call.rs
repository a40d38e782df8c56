//! One node on one chunk: the samples and slices that it computes.

use std::ops::Range;

use super::Kernels;
use crate::random::Key;
use crate::size::FLOAT;

/// Some slices of each sample of a value, along the sample's first axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent<'a> {
    /// The shape of a whole sample. A loss has no axes.
    pub(crate) whole: &'a [usize],
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl<'a> Extent<'a> {
    pub(crate) fn all(whole: &'a [usize]) -> Self {
        Self { whole, start: 0, len: whole.first().copied().unwrap_or(1) }
    }

    pub(crate) fn slices(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// Where a tensor has the sample's first axis.
    pub(crate) fn axis(self) -> usize {
        5usize.saturating_sub(self.whole.len()).clamp(1, 4)
    }

    pub(crate) fn channels(self) -> usize {
        self.whole[self.whole.len() - 1]
    }

    /// Of the tensor that holds so many samples.
    pub(crate) fn dims(self, samples: usize) -> [usize; 5] {
        let mut dims = widened(samples, self.whole);
        dims[self.axis()] = self.len;
        dims
    }

    /// The same with the value's own axes, after that of the samples.
    pub(crate) fn shape(self, samples: usize) -> Vec<usize> {
        [&[samples, self.len], &self.whole[1..]].concat()
    }
}

#[derive(Clone)]
pub(crate) struct Call<'a> {
    /// Its place in the whole batch.
    pub(crate) first_sample: usize,
    pub(crate) samples: usize,
    /// Of an input or the output, the slices that are read or computed: of the value, or of its gradient.
    pub(crate) inputs: Vec<Extent<'a>>,
    pub(crate) output: Extent<'a>,
    /// Whether the calls on this or other chunks can be on parts of samples.
    pub(crate) has_slabs: bool,
    /// Whether it must finish any sum that earlier chunks have begun.
    pub(crate) is_last: bool,
    /// Of this node in this step. `None` in eval mode, and wherever nothing is computed.
    pub(crate) dropout: Option<Key>,
    pub(crate) kernels: Kernels,
}

impl<'a> Call<'a> {
    /// On whole samples, all in one chunk.
    pub(crate) fn whole(
        samples: usize,
        inputs: &[&'a [usize]],
        output: &'a [usize],
        kernels: Kernels,
    ) -> Self {
        let (inputs, output) = (inputs.iter().map(|shape| Extent::all(shape)).collect(), Extent::all(output));
        Self {
            first_sample: 0,
            samples,
            inputs,
            output,
            has_slabs: false,
            is_last: true,
            dropout: None,
            kernels,
        }
    }

    pub(crate) fn input_dims(&self, input: usize) -> [usize; 5] {
        self.inputs[input].dims(self.samples)
    }

    pub(crate) fn output_dims(&self) -> [usize; 5] {
        self.output.dims(self.samples)
    }

    pub(crate) fn input_shape(&self, input: usize) -> Vec<usize> {
        self.inputs[input].shape(self.samples)
    }

    pub(crate) fn output_shape(&self) -> Vec<usize> {
        self.output.shape(self.samples)
    }

    pub(crate) fn input_len(&self, input: usize) -> usize {
        self.input_dims(input).iter().product()
    }

    pub(crate) fn output_len(&self) -> usize {
        self.output_dims().iter().product()
    }

    pub(crate) fn output_bytes(&self) -> usize {
        crate::ops::gpu_layout::padded_len(&self.output_dims()) * FLOAT
    }
}

/// So many samples of a shape, with three axes of space. A shorter shape gets leading axes of 1. A longer one keeps
/// its first axis and its last two, and has the others merged.
pub(crate) fn widened(samples: usize, sample_shape: &[usize]) -> [usize; 5] {
    if let [first, middle @ .., width, channels] = sample_shape
        && middle.len() > 1
    {
        return [samples, *first, middle.iter().product(), *width, *channels];
    }
    let mut wide = [samples, 1, 1, 1, 1];
    wide[5 - sample_shape.len()..].copy_from_slice(sample_shape);
    wide
}
