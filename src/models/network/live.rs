//! The engine that computes. Every value has five axes; points and images have depths of 1.

use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, log_softmax};

use super::unit::widened;
use super::{Engine, Network, Scorer, Slab};
use crate::chunk::{Flow, Pass, Stop};
use crate::data::{Batch, Piece};
use crate::memory::plan::Strategy;
use crate::ops::gate::Gated;
use crate::ops::voxelize::{devoxelize, reference, voxelize};

pub(super) struct Live<'a, 'batch, 'pass> {
    pub(super) network: &'a Network,
    pub(super) batch: &'a mut Batch<'batch>,
    pub(super) chunk: Range<usize>,
    pub(super) strategy: Strategy,
    pub(super) pass: &'a mut Pass<'pass>,
}

/// `[blocks, points, channels]`.
fn as_points(value: Gated) -> Tensor<3> {
    value.activate().flatten(0, 2)
}

impl Live<'_, '_, '_> {
    fn is_fused(&self) -> bool {
        self.strategy == Strategy::Fused
    }
}

impl Engine for Live<'_, '_, '_> {
    type Value = Gated;
    type Stop = Stop;

    fn slices(&self) -> (Range<usize>, usize) {
        (self.batch.split.locate(self.chunk.clone()).1, self.batch.split.slices)
    }

    fn load(&mut self, array: usize, slices: Option<Range<usize>>) -> Flow<Gated> {
        let (samples, sample) = (self.batch.split.locate(self.chunk.clone()).0, &self.batch.shapes()[array]);
        let slices = slices.unwrap_or(0..sample[0]);
        let shape = widened(&[&[samples.len(), slices.len()], &sample[1..]].concat());
        Ok(self.batch.flat(Piece { array, samples, slices })?.reshape(shape).into())
    }

    fn unit(&mut self, index: usize, input: Gated, slab: Option<&Slab>) -> Flow<Gated> {
        crate::interrupt::check()?;
        self.network.units[index].forward(input, slab, self.strategy, self.pass)
    }

    fn activate(&mut self, value: Gated) -> Gated {
        value.activate().into()
    }

    fn positions(&mut self, points: Gated) -> Gated {
        let [blocks, .., count, _] = points.raw.dims();
        // Flattening copies them, which every layer would do otherwise.
        points.activate().narrow(4, 0, 3).reshape([-1]).reshape([blocks, 1, 1, count, 3]).into()
    }

    fn voxelize(&mut self, _: &str, features: Gated, positions: Gated, side: usize) -> Gated {
        let op = if self.is_fused() { voxelize } else { reference::voxelize };
        op(as_points(features), as_points(positions), side).into()
    }

    fn devoxelize(&mut self, _: &str, grid: Gated, positions: Gated) -> Gated {
        let op = if self.is_fused() { devoxelize } else { reference::devoxelize };
        op(grid.activate(), as_points(positions)).unsqueeze_dims::<5>(&[1, 2]).into()
    }

    fn add(&mut self, _: &str, [a, b]: [Gated; 2]) -> Gated {
        (a.activate() + b.activate()).into()
    }

    fn join(&mut self, _: &str, parts: Vec<Gated>) -> Gated {
        Tensor::cat(parts.into_iter().map(Gated::activate).collect(), 4).into()
    }

    fn tanh(&mut self, _: &str, value: Gated) -> Gated {
        value.activate().tanh().into()
    }
}

impl Scorer for Live<'_, '_, '_> {
    type Loss = Tensor<1>;

    /// In a form that neither overflows nor loses its slope at zero.
    fn softplus(&mut self, _: &str, logits: Gated, sign: f32) -> Tensor<1> {
        -log_sigmoid(logits.activate() * -sign).sum()
    }

    fn squared_error(&mut self, output: Gated, target: Gated) -> Tensor<1> {
        if self.is_fused() {
            return output.squared_error(target.raw);
        }
        // One f32 sum of millions of terms would round too much.
        (output.raw - target.raw).square().flatten::<3>(2, 4).sum_dim(2).sum()
    }

    fn cross_entropy(&mut self, logits: Gated, labels: Gated, weights: &[f64]) -> Tensor<1> {
        let (logits, labels) = (logits.activate().flatten::<2>(0, 3), labels.raw.reshape([-1, 1]));
        let classes = Tensor::arange(0..logits.dims()[1] as i64, &labels.device()).float().unsqueeze::<2>();
        let weights = Tensor::<1>::from_floats(weights, &labels.device()).unsqueeze::<2>();
        -(log_softmax(logits, 1) * ((labels - classes).equal_elem(0.0).float() * weights)).sum()
    }
}
