//! The passes of a step.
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
//! Another rank is just more chunks: each sum is joined with the others' just before it is used.

use std::ops::Range;

use burn::module::Module;
use burn::tensor::Tensor;

use super::coupling::{self, Digest};
use super::norm::Statistics;
use super::pass::{self, Flow, Goal, Pass};
use super::sums::{self, MomentSums, Sum};
use super::{Error, Outcome, ParameterGradients, Split};

#[derive(Clone, Copy)]
pub(super) struct Engine {
    pub(super) split: Split,
    pub(super) norm_calls: usize,
    pub(super) seed: u64,
    /// Whether the function is searched for [`coupling`].
    pub(super) is_checked: bool,
}

impl Engine {
    pub(super) fn by_shares<M: Module>(
        self,
        model: &M,
        mut share: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
    ) -> Result<Outcome, Error> {
        if self.split.is_whole {
            let all = self.split.largest_chunk();
            let (mut gradients, mut pass) =
                (ParameterGradients::zeros(model), self.pass(Goal::Whole, &[], &all));
            let loss = pass::completed(share(model, all, &mut pass))?;
            if loss.is_tracked() {
                gradients.add(model, &mut loss.backward());
            }
            return Ok(Outcome { loss: total(loss)?, gradients, observations: pass.observations });
        }
        let statistics = self.measure(&model.valid(), &mut share)?;
        self.differentiate(model, &statistics, ParameterGradients::zeros(model), share)
    }

    pub(super) fn by_outputs<M: Module, const D: usize>(
        self,
        model: &M,
        mut outputs: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<D>>,
        loss: impl FnOnce(Tensor<D>) -> Tensor<1>,
    ) -> Result<Outcome, Error> {
        if self.split.is_whole {
            let mut loss = Some(loss);
            return self.by_shares(model, |model, all, pass| {
                Ok(loss.take().expect("one pass")(outputs(model, all, pass)?))
            });
        }
        let frozen = model.valid();
        let statistics = self.measure(&frozen, &mut outputs)?;
        let of_chunk = |samples| {
            let pass = &mut self.pass(Goal::Finish, &statistics, &samples);
            pass::completed(outputs(&frozen, samples, pass)).map(Tensor::without_autodiff)
        };
        let parts = self.split.chunks().map(of_chunk).collect::<Result<Vec<_>, _>>()?;
        if self.is_checked {
            let values: Vec<_> = parts.iter().cloned().map(coupling::of_outputs).collect();
            self.check_coupling(&frozen, &statistics, &values, &mut outputs, coupling::of_outputs)?;
        }
        let mut gradients = ParameterGradients::zeros(model);
        let (loss, slopes) = differentiate_loss(self.split, model, parts, loss, &mut gradients)?;
        let unchecked = Self { is_checked: false, ..self };
        let outcome = unchecked.differentiate(model, &statistics, gradients, |model, samples, pass| {
            let slope = slopes[self.split.place(samples.start)].clone();
            Ok((outputs(model, samples, pass)? * slope).sum())
        })?;
        Ok(Outcome { loss, ..outcome })
    }

    /// `values` are the digests of this rank's chunks.
    fn check_coupling<M: Module, const D: usize>(
        self,
        frozen: &M,
        statistics: &[Statistics],
        values: &[f64],
        run: &mut impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<D>>,
        digest: Digest<D>,
    ) -> Result<(), Error> {
        coupling::check_batch(frozen, self.split, values, |samples, is_confirming| {
            let mut pass =
                Pass { has_dropout: !is_confirming, ..self.pass(Goal::Finish, statistics, &samples) };
            pass::completed(run(frozen, samples, &mut pass)).map(digest)
        })
    }

    pub(super) fn pass<'a>(self, goal: Goal, known: &'a [Statistics], samples: &Range<usize>) -> Pass<'a> {
        Pass::new(goal, known, self.seed, samples.clone())
    }

    /// Step 1, on a model without autodiff.
    fn measure<M, T>(
        self,
        model: &M,
        run: &mut impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<T>,
    ) -> Result<Vec<Statistics>, Error> {
        let mut statistics = Vec::new();
        for call in 0..self.norm_calls {
            let mut sums = MomentSums::new(self.split);
            for samples in self.split.chunks() {
                let pass = &mut self.pass(Goal::StopAt(call), &statistics, &samples);
                let (norm, moments) = pass::stopped(run(model, samples, pass))?;
                sums.add(norm, moments)?;
            }
            statistics.push(sums.finish());
        }
        Ok(statistics)
    }

    /// Steps 2 and 3.
    fn differentiate<M: Module>(
        self,
        model: &M,
        statistics: &[Statistics],
        mut gradients: ParameterGradients,
        mut share: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
    ) -> Result<Outcome, Error> {
        // For each call, a and b.
        let mut adjoints = vec![[Sum::default(), Sum::default()]; statistics.len()];
        let mut go_back = |root: &Tensor<1>, pass: &Pass, adjoints: &mut [[Sum; 2]]| {
            if root.is_tracked() {
                let mut found = root.backward();
                gradients.add(model, &mut found);
                let leaves = pass.leaves.iter().flatten().zip(adjoints.as_flattened_mut());
                for (leaf, sum) in leaves.filter(|(leaf, _)| leaf.is_tracked()) {
                    leaf.grad_remove(&mut found).into_iter().for_each(|gradient| sum.add(gradient));
                }
            }
        };

        let (mut loss, mut values, mut observations) = (Sum::default(), Vec::new(), Vec::new());
        for samples in self.split.chunks() {
            let mut pass = self.pass(Goal::Finish, statistics, &samples);
            let root = pass::completed(share(model, samples, &mut pass))?;
            if pass.observations.len() != statistics.len() {
                return Err(Error::UnevenCalls);
            }
            go_back(&root, &pass, &mut adjoints);
            values.extend(self.is_checked.then(|| coupling::of_share(root.clone())));
            loss.add(scalar(root)?);
            observations = pass.observations;
        }
        if self.is_checked {
            self.check_coupling(&model.valid(), statistics, &values, &mut share, coupling::of_share)?;
        }
        for call in (0..statistics.len()).rev() {
            let mut both = adjoints.pop().expect("one for each call");
            sums::join(self.split, &mut both);
            let found = both.map(|sum| sum.tensor(&statistics[call].mean.device()));
            // Nothing before the call is trained, or its output never reaches the loss.
            let [Some(of_mean), Some(of_variance)] = found else { continue };
            for samples in self.split.chunks() {
                let mut pass = self.pass(Goal::StopAt(call), statistics, &samples);
                let (_, moments) = pass::stopped(share(model, samples, &mut pass))?;
                go_back(
                    &statistics[call].correction(moments, [of_mean.clone(), of_variance.clone()]),
                    &pass,
                    &mut adjoints,
                );
            }
        }
        gradients.join(self.split, &mut loss);
        Ok(Outcome { loss: loss.values()[0], gradients, observations })
    }
}

/// The `loss` of all ranks' outputs, and its gradient for each of this rank's `parts` of them. Those of the loss's own
/// parameters are added to `gradients`.
pub(super) fn differentiate_loss<const D: usize>(
    split: Split,
    model: &impl Module,
    parts: Vec<Tensor<D>>,
    loss: impl FnOnce(Tensor<D>) -> Tensor<1>,
    gradients: &mut ParameterGradients,
) -> Result<(f64, Vec<Tensor<D>>), Error> {
    let rows: Vec<_> = parts.iter().map(|part| part.dims()[0]).collect();
    let (all, first) = split.gather(Tensor::cat(parts, 0));
    let all = all.autodiff().require_grad();
    let loss = loss(all.clone());
    let mut found = loss.backward();
    // Every rank has all of the loss, and its own parameters count once.
    if split.share.rank == 0 {
        gradients.add(model, &mut found);
    }
    let of_all = all.grad_remove(&mut found).unwrap_or_else(|| all.zeros_like().without_autodiff());
    Ok((total(loss)?, of_all.narrow(0, first, rows.iter().sum()).split_with_sizes(rows, 0)))
}

fn scalar(loss: Tensor<1>) -> Result<Tensor<1>, Error> {
    match loss.dims() {
        [1] => Ok(loss),
        [values] => Err(Error::NotScalar(values)),
    }
}

pub(super) fn total(loss: Tensor<1>) -> Result<f64, Error> {
    scalar(loss).map(Tensor::into_scalar)
}
