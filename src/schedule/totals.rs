//! Sums over the slices of each sample, as an instance norm or the Dice loss takes them. Slabs add to them in f64.
//! The outputs that a loss needs all at once are collected in the same way.

use std::collections::HashMap;
use std::ops::Range;

use burn::tensor::{Device, Tensor, TensorData};

use super::program::{Program, StepId};
use crate::chunk::Split;
use crate::ops::gather::on_host;

/// By the step that adds to them, for each sample of the batch in turn.
#[derive(Default)]
pub(super) struct Totals(HashMap<StepId, Vec<f64>>);

impl Totals {
    /// Starts the totals of a stage at zero.
    pub(super) fn begin(&mut self, program: &Program, stage: usize, samples: usize) {
        for &step in program.sinks(stage) {
            self.0.extend(program.total_len(step).map(|len| (step, vec![0.0; samples * len])));
        }
    }

    fn of(&mut self, step: StepId) -> &mut [f64] {
        self.0.get_mut(&step).expect("its stage has begun")
    }

    pub(super) fn add(&mut self, step: StepId, samples: &Range<usize>, terms: Tensor<5>) {
        let terms = on_host(terms);
        let sums = &mut self.of(step)[samples.start * (terms.len() / samples.len())..];
        sums.iter_mut().zip(terms.iter()).for_each(|(sum, &term)| *sum += f64::from(term));
    }

    /// Adds the slabs of the other ranks.
    pub(super) fn finish(&mut self, step: StepId, split: Split) {
        split.join([self.of(step)]);
    }

    /// Puts what `change` makes of a step's finished totals in their place. They are freed meanwhile.
    pub(super) fn replace(
        &mut self,
        step: StepId,
        dims: [usize; 5],
        device: &Device,
        change: impl FnOnce(Tensor<5>) -> Tensor<5>,
    ) {
        let totals = self.read(step, 0, dims, device);
        self.0.remove(&step);
        self.0.insert(step, on_host(change(totals)).iter().map(|&value| f64::from(value)).collect());
    }

    /// Those of the samples from the `first` on, as a tensor of `dims`.
    pub(super) fn read(
        &mut self,
        step: StepId,
        first: usize,
        dims: [usize; 5],
        device: &Device,
    ) -> Tensor<5> {
        let len = dims[1..].iter().product::<usize>();
        let sums = &self.of(step)[first * len..][..dims[0] * len];
        Tensor::from_data(TensorData::new(sums.iter().map(|&sum| sum as f32).collect(), dims), device)
    }
}
