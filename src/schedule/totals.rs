//! Sums over the slices of each sample, as an instance norm or the Dice loss takes them. Slabs add to them as chunks add to
//! any [`Sum`]. The outputs that a loss needs all at once are collected in the same way.

use std::collections::HashMap;
use std::ops::Range;

use burn::tensor::{Device, Tensor};

use super::program::{Program, StepId};
use crate::chunk::{Split, Sum, join_sums};

/// By the step that adds to them, for each sample of the batch in turn.
#[derive(Default)]
pub(super) struct Totals(HashMap<StepId, Sum>);

impl Totals {
    /// Starts the totals of a stage at zero.
    pub(super) fn begin(&mut self, program: &Program, stage: usize, samples: usize, device: &Device) {
        for &step in program.sinks(stage) {
            self.0.extend(program.total_len(step).map(|len| (step, Sum::zeros(samples * len, device))));
        }
    }

    fn of(&mut self, step: StepId) -> &mut Sum {
        self.0.get_mut(&step).expect("its stage has begun")
    }

    pub(super) fn add(&mut self, step: StepId, samples: &Range<usize>, terms: Tensor<5>) {
        self.of(step).add_at(samples.start * (terms.shape().num_elements() / samples.len()), terms);
    }

    /// Adds the slabs of the other ranks.
    pub(super) fn finish(&mut self, step: StepId, split: Split) {
        join_sums(split, [self.of(step)]);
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
        let changed = change(totals);
        self.0.insert(step, Sum::zeros(changed.shape().num_elements(), device));
        self.of(step).add_at(0, changed);
    }

    /// Those of the samples from the `first` on, as a tensor of `dims`.
    pub(super) fn read(
        &mut self,
        step: StepId,
        first: usize,
        dims: [usize; 5],
        device: &Device,
    ) -> Tensor<5> {
        self.of(step).part(first * dims[1..].iter().product::<usize>(), dims, device)
    }
}
