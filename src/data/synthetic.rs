//! Random values of a given shape, for sizing and timing without data.

use std::ops::Range;

use super::{Footprint, Source};
use crate::error::Result;
use crate::memory::plan::Plan;
use crate::random::{Key, Purpose};

pub(crate) struct Synthetic {
    /// Of a batch.
    shape: Vec<usize>,
    key: Key,
    step: usize,
}

impl Synthetic {
    pub(crate) fn new(shape: Vec<usize>, seed: u64) -> Self {
        Self { shape, key: Key::new(seed, Purpose::Synthetic), step: 0 }
    }
}

impl Source for Synthetic {
    fn sample_shape(&self) -> &[usize] {
        &self.shape[1..]
    }

    fn batch(&self) -> usize {
        self.shape[0]
    }

    fn steps_per_epoch(&self) -> usize {
        1
    }

    fn footprint(&self, _: &Plan) -> Footprint {
        Footprint::default()
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        self.step = step;
        Ok(self.batch())
    }

    /// Uniform in `0..1`.
    fn fill(&self, samples: Range<usize>, values: &mut [f32]) -> Result<()> {
        for (index, sample) in samples.zip(values.chunks_exact_mut(self.sample_shape().iter().product())) {
            let key = self.key.with(self.step).with(index);
            sample.iter_mut().enumerate().for_each(|(element, value)| *value = key.with(element).unit());
        }
        Ok(())
    }
}
