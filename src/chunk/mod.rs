//! Exact chunked training, for any model whose samples are tied together only by [`BatchNorm`].
//!
//! Treat each norm call's batch mean μ and variance v as inputs of the model, and chunks become
//! independent:
//!
//! 1. For each call, first to last: run all chunks up to it, and merge μ and v.
//! 2. Run all chunks to the loss and back, summing the parameters' gradients, a = ∂L/∂μ and b = ∂L/∂v.
//! 3. For each call, last to first: run all chunks up to its input z, and back-propagate
//!    Σ (a·z + b·(z − μ)²) / count with μ held constant. This adds to the parameters' gradients, and to
//!    a and b of earlier calls.
//!
//! The model is a function from a range of samples to their share of the loss. It must give the same
//! result each time it is replayed.

mod norm;
mod pass;
pub(crate) mod rehearsal;
mod split;
mod sums;
#[cfg(test)]
mod tests;

use std::ops::Range;

use burn::module::Module;
use burn::tensor::Tensor;
pub(crate) use norm::{BatchNorm, Moments};
use norm::{Observation, Statistics};
use pass::Goal;
pub(crate) use pass::{Flow, Pass, Stop};
pub(crate) use split::Split;
pub(crate) use sums::ParameterGradients;
use sums::{MomentSums, Sum};

use crate::error::Result;

/// What one objective found on the whole batch. The model is still unchanged.
pub(crate) struct Outcome {
    pub(crate) loss: f64,
    pub(crate) gradients: ParameterGradients,
    observations: Vec<Observation>,
}

impl Outcome {
    /// Once for each norm call, in order.
    pub(crate) fn update_running_statistics(&self) {
        self.observations.iter().for_each(Observation::apply);
    }
}

/// The unchunked reference: one pass, in which each norm sees the whole batch.
pub(crate) fn whole<M: Module>(
    model: &M,
    loss: impl FnOnce(&M, &mut Pass) -> Flow<Tensor<1>>,
) -> Result<Outcome> {
    let (mut gradients, mut pass) = (ParameterGradients::zeros(model), Pass::new(Goal::Whole, &[]));
    let loss = pass::completed(loss(model, &mut pass))?;
    gradients.add(model, &mut loss.backward());
    Ok(Outcome { loss: loss.into_scalar(), gradients: gradients.finish(), observations: pass.observations })
}

/// The same outcome as [`whole`], from the sum of every chunk's `share`.
///
/// # Panics
/// If `share` does not make `norm_calls` calls of a norm.
pub(crate) fn by_shares<M: Module>(
    model: &M,
    split: Split,
    norm_calls: usize,
    mut share: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
) -> Result<Outcome> {
    let statistics = measure(&model.valid(), split, norm_calls, &mut share)?;
    differentiate(model, split, &statistics, share)
}

/// As [`by_shares`], for a `loss` that needs the `outputs` of all samples at once, a row each.
#[cfg_attr(not(test), expect(dead_code, reason = "every loss in the zoo is a sum over samples"))]
pub(crate) fn by_outputs<M: Module>(
    model: &M,
    split: Split,
    norm_calls: usize,
    mut outputs: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<2>>,
    loss: impl FnOnce(Tensor<2>) -> Tensor<1>,
) -> Result<Outcome> {
    let frozen = model.valid();
    let statistics = measure(&frozen, split, norm_calls, &mut outputs)?;
    let of_chunk =
        |samples| pass::completed(outputs(&frozen, samples, &mut Pass::new(Goal::Finish, &statistics)));
    let all = Tensor::cat(split.chunks().map(of_chunk).collect::<Result<_>>()?, 0).autodiff().require_grad();
    let loss = loss(all.clone());
    let slope = all.grad(&loss.backward()).expect("the loss depends on the outputs");
    let outcome = differentiate(model, split, &statistics, |model, samples, pass| {
        Ok((outputs(model, samples.clone(), pass)? * slope.clone().slice_dim(0, samples)).sum())
    })?;
    Ok(Outcome { loss: loss.into_scalar(), ..outcome })
}

/// The sum of every chunk's `share`, in eval mode.
pub(crate) fn evaluate<M: Module>(
    model: &M,
    split: Split,
    mut share: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
) -> Result<f64> {
    let (model, mut loss) = (model.valid(), Sum::default());
    for units in split.chunks() {
        loss.add(Pass::try_eval(|pass| share(&model, units, pass))?);
    }
    Ok(loss.finish()[0])
}

/// Step 1, on a model without autodiff.
fn measure<M, T>(
    model: &M,
    split: Split,
    norm_calls: usize,
    run: &mut impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<T>,
) -> Result<Vec<Statistics>> {
    let mut statistics = Vec::new();
    for call in 0..norm_calls {
        let mut sums = MomentSums::default();
        for samples in split.chunks() {
            sums.add(pass::stopped(run(model, samples, &mut Pass::new(Goal::StopAt(call), &statistics)))?);
        }
        statistics.push(sums.finish());
    }
    Ok(statistics)
}

/// Steps 2 and 3.
fn differentiate<M: Module>(
    model: &M,
    split: Split,
    statistics: &[Statistics],
    mut share: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
) -> Result<Outcome> {
    let mut gradients = ParameterGradients::zeros(model);
    // For each call, a and b.
    let mut adjoints = vec![[Sum::default(), Sum::default()]; statistics.len()];
    let mut go_back = |root: &Tensor<1>, pass: &Pass, adjoints: &mut [[Sum; 2]]| {
        // Frozen layers before the first trained one have nothing to learn.
        if root.is_tracked() {
            let mut found = root.backward();
            gradients.add(model, &mut found);
            for (leaf, sum) in pass.leaves.iter().flatten().zip(adjoints.as_flattened_mut()) {
                leaf.grad_remove(&mut found).into_iter().for_each(|gradient| sum.add(gradient));
            }
        }
    };

    let (mut loss, mut observations) = (Sum::default(), Vec::new());
    for samples in split.chunks() {
        let mut pass = Pass::new(Goal::Finish, statistics);
        let root = pass::completed(share(model, samples, &mut pass))?;
        assert_eq!(
            pass.observations.len(),
            statistics.len(),
            "the model declares another number of norm calls"
        );
        go_back(&root, &pass, &mut adjoints);
        loss.add(root);
        observations = pass.observations;
    }
    for call in (0..statistics.len()).rev() {
        let [of_mean, of_variance] = adjoints.pop().expect("one for each call").map(Sum::finish);
        // The call's output never reaches the loss.
        if of_mean.is_empty() {
            continue;
        }
        for samples in split.chunks() {
            let mut pass = Pass::new(Goal::StopAt(call), statistics);
            let moments = pass::stopped(share(model, samples, &mut pass))?;
            go_back(&statistics[call].correction(moments, &of_mean, &of_variance), &pass, &mut adjoints);
        }
    }
    Ok(Outcome { loss: loss.finish()[0], gradients: gradients.finish(), observations })
}
