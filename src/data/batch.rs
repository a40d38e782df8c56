//! One step's batch as tensors, with the first chunks kept between passes.

use std::ops::Range;

use burn::tensor::{Device, Tensor, TensorData};

use super::Source;
use crate::chunk::Split;
use crate::error::Result;
use crate::memory::plan::Plan;

pub(crate) struct Batch<'a> {
    source: &'a dyn Source,
    device: Device,
    pub(crate) split: Split,
    /// Each `[samples, values of a sample]`.
    kept: Vec<Option<Tensor<2>>>,
}

impl<'a> Batch<'a> {
    pub(crate) fn begin(
        source: &'a mut dyn Source,
        step: usize,
        plan: &Plan,
        device: &Device,
    ) -> Result<Self> {
        let split = Split { samples: source.begin(step)?, chunk: plan.chunk };
        Ok(Self { source, device: device.clone(), split, kept: vec![None; plan.kept_chunks] })
    }

    /// Only the first `samples`.
    pub(crate) fn truncated(self, samples: usize) -> Self {
        Self {
            split: Split { samples: samples.min(self.split.samples), ..self.split },
            kept: Vec::new(),
            ..self
        }
    }

    /// One of the split's chunks, as `[samples, ..sample shape]`.
    pub(crate) fn load<const D: usize>(&mut self, samples: Range<usize>) -> Result<Tensor<D>> {
        crate::interrupt::check()?;
        let sample_shape = self.source.sample_shape();
        let shape: [usize; D] =
            [&[samples.len()], sample_shape].concat().try_into().expect("the model has checked the shape");
        let slot = self.kept.get_mut(samples.start / self.split.chunk);
        if let Some(Some(kept)) = slot {
            return Ok(kept.clone().reshape(shape));
        }
        let flat = [samples.len(), sample_shape.iter().product()];
        let mut values = vec![0.0; flat[0] * flat[1]];
        self.source.fill(samples, &mut values)?;
        let chunk = Tensor::<2>::from_data(TensorData::new(values, flat), &self.device);
        if let Some(slot) = slot {
            *slot = Some(chunk.clone());
        }
        Ok(chunk.reshape(shape))
    }
}
