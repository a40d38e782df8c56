//! One step's batch as tensors, with the first chunks' inputs kept between passes.

use std::ops::Range;

use burn::tensor::{Device, Tensor, TensorData};

use super::{Piece, Source};
use crate::chunk::Split;
use crate::error::Result;
use crate::memory::ledger::{Kind, Ledger};
use crate::memory::tape::Value;
use crate::ops::kernel::filled;
use crate::schedule::plan::Plan;
use crate::size::FLOAT;
use crate::system::ranks::Share;

pub(crate) struct Batch<'a> {
    source: &'a dyn Source,
    device: Device,
    pub(crate) split: Split,
    /// Of the first array, flat.
    kept: Vec<Option<Tensor<1>>>,
}

impl<'a> Batch<'a> {
    /// `slices` is what a chunk counts in one sample.
    pub(crate) fn begin(
        source: &'a mut dyn Source,
        step: usize,
        slices: usize,
        plan: &Plan,
        device: &Device,
    ) -> Result<Self> {
        let samples = source.begin(step)?;
        Ok(Self::begun(source, samples, slices, plan, device))
    }

    /// Of a source that is already at a batch of so many `samples`.
    pub(crate) fn begun(
        source: &'a dyn Source,
        samples: usize,
        slices: usize,
        plan: &Plan,
        device: &Device,
    ) -> Self {
        let split = Split::new(samples, slices, plan.chunk, plan.chunk >= source.batch() * slices);
        Self { source, device: device.clone(), split, kept: vec![None; plan.kept_chunks] }
    }

    /// The first batch of a source that needs no beginning, in the same chunks.
    pub(crate) fn like<'b>(&self, source: &'b dyn Source) -> Batch<'b> {
        let split = Split::by_samples(source.batch(), self.split.chunk);
        Batch { source, device: self.device.clone(), split, kept: Vec::new() }
    }

    pub(crate) fn shared(self, share: Share) -> Self {
        Self { split: self.split.shared(share), ..self }
    }

    /// Only the first `samples`.
    pub(crate) fn truncated(self, samples: usize) -> Self {
        Self {
            split: Split { samples: samples.min(self.split.samples), ..self.split },
            kept: Vec::new(),
            ..self
        }
    }

    /// Of one sample of each array.
    pub(crate) fn shapes(&self) -> &[Vec<usize>] {
        self.source.shapes()
    }

    pub(crate) fn is_of_scans(&self) -> bool {
        self.source.tile_facts().is_some()
    }

    pub(crate) fn has_las_classes(&self) -> bool {
        self.source.tile_facts().is_some_and(|facts| facts.is_las())
    }

    /// The first array of one of the split's chunks, as `[samples, ..sample shape]`.
    pub(crate) fn load<const D: usize>(&mut self, samples: Range<usize>) -> Result<Tensor<D>> {
        let shape = [&[samples.len()], self.source.sample_shape()].concat();
        let shape: [usize; D] = shape.try_into().expect("the model has checked the shape");
        Ok(self.flat(Piece { array: 0, samples, slices: 0..shape[1] })?.reshape(shape))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Only a plan for whole samples keeps any.
    pub(crate) fn flat(&mut self, piece: Piece) -> Result<Tensor<1>> {
        crate::system::interrupt::check()?;
        let slot = self.kept.get_mut(self.split.place(piece.samples.start)).filter(|_| piece.array == 0);
        if let Some(Some(kept)) = slot {
            return Ok(kept.clone());
        }
        let values = read(self.source, &piece)?;
        let len = values.len();
        let chunk = Tensor::from_data(TensorData::new(values, [len]), &self.device);
        if let Some(slot) = slot {
            *slot = Some(chunk.clone());
        }
        Ok(chunk)
    }

    /// On the host, and never kept.
    pub(crate) fn read(&self, piece: &Piece) -> Result<Vec<f32>> {
        read(self.source, piece)
    }
}

fn read(source: &dyn Source, piece: &Piece) -> Result<Vec<f32>> {
    let slice: usize = source.shapes()[piece.array][1..].iter().product();
    let mut values = filled(0.0, piece.samples.len() * piece.slices.len() * slice);
    source.fill(piece, &mut values).map(|()| values)
}

/// A dry run's [`Batch`], at its largest chunk.
pub(crate) struct DryBatch<'a> {
    pub(crate) ledger: &'a Ledger,
    pub(crate) shapes: &'a [Vec<usize>],
    pub(crate) split: Split,
    /// See [`Footprint::filling`](super::Footprint::filling).
    pub(crate) filling: usize,
}

impl DryBatch<'_> {
    /// The chunk's samples of an array: these slices of them, or all.
    pub(crate) fn load(&self, array: usize, slices: Option<usize>) -> Value {
        let shape = &self.shapes[array];
        let samples = self.split.locate(self.split.largest_chunk()).0.len();
        let shape = [&[samples, slices.unwrap_or(shape[0])], &shape[1..]].concat();
        let block = self.ledger.hold_input(shape.iter().product::<usize>() * FLOAT);
        self.ledger.touch(Kind::Data, self.filling);
        Value::constant(block, shape)
    }
}
