//! Exact chunked training for any Burn model whose samples are tied together only by [`BatchNorm`].
//!
//! Put this module's [`BatchNorm`] and [`Dropout`] in place of Burn's, and hand [`Chunks`] a function from a
//! range of samples to their loss. The loss, gradients and running statistics are then those of the whole
//! batch, in the memory of one chunk. [`Chunks::fit`] finds the chunk for a budget. A deep model
//! steps much faster in [`Stages`].
//!
//! ```
//! use burn::module::Module;
//! use burn::nn::{Linear, LinearConfig};
//! use burn::optim::SgdConfig;
//! use burn::tensor::{Device, Distribution, Tensor};
//! use leanburn::chunk::{BatchNorm, Chunks};
//!
//! #[derive(Module, Debug)]
//! struct Net {
//!     linear: Linear,
//!     norm: BatchNorm,
//! }
//!
//! let device = Device::flex().autodiff();
//! let net = Net { linear: LinearConfig::new(8, 4).init(&device), norm: BatchNorm::new(4, &device) };
//! let inputs = Tensor::<2>::random([1000, 8], Distribution::Default, &device);
//!
//! let outcome = Chunks::new(1000, 64).mean(&net, |net, samples, pass| {
//!     let hidden = net.linear.forward(inputs.clone().slice_dim(0, samples));
//!     Ok(net.norm.forward(hidden, pass)?.square().mean())
//! })?;
//! assert!((outcome.loss() - 1.0).abs() < 0.01);
//! let gradients = outcome.finish(&net);
//! let net = SgdConfig::new().init().step(0.1, net, gradients);
//! # Ok::<(), leanburn::chunk::Error>(())
//! ```

mod check;
mod coupling;
mod dropout;
mod engine;
mod error;
mod fit;
mod gradients;
mod norm;
mod outcome;
mod pass;
mod probe;
mod ranks;
mod split;
mod stages;
mod sums;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::Module;
use burn::tensor::Tensor;
pub use dropout::Dropout;
use engine::Engine;
pub use error::Error;
pub use fit::{Fit, Stretch};
pub(crate) use gradients::ParameterGradients;
pub use norm::BatchNorm;
pub(crate) use norm::Moments;
pub use outcome::Outcome;
pub use pass::{Flow, Pass, Stop};
pub use ranks::Ranks;
pub(crate) use split::Split;
use stages::Plan;
pub use stages::{Boundary, Stages};
pub(crate) use sums::{MomentSums, Sum, join as join_sums};

/// How a batch is divided, and the steps that run on it.
///
/// Each step takes the model, on an autodiff device, and a function of it. The function is called several
/// times for each chunk, with a model that may have autodiff switched off. It must use only the model that
/// it is handed, give the same result every time, and take a chunk of any length, a single sample too.
#[derive(Clone, Copy, Debug)]
pub struct Chunks {
    split: Split,
    seed: Option<u64>,
    /// For a step in [`Stages`].
    plan: Plan,
}

impl Chunks {
    /// A batch of so many `samples`, at most `chunk` at a time. One that is a single chunk takes a single pass.
    ///
    /// # Panics
    /// If either is zero.
    pub fn new(samples: usize, chunk: usize) -> Self {
        assert!(samples > 0 && chunk > 0, "chunks of {chunk} in a batch of {samples}: neither may be zero");
        Self { split: Split::by_samples(samples, chunk), seed: None, plan: Plan::ALL_KEPT }
    }

    /// Fixes the masks of [`Dropout`]; give each step another seed. Without it, steps are numbered as the
    /// process takes them.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The same chunks for a batch of another length, such as an epoch's last.
    ///
    /// # Panics
    /// If `samples` is zero.
    #[must_use]
    pub fn with_samples(self, samples: usize) -> Self {
        // A single pass may take more memory than a chunk of its length.
        let is_whole = self.split.is_whole && samples <= self.split.chunk;
        Self {
            split: Split { is_whole, share: self.split.share, ..Self::new(samples, self.split.chunk).split },
            ..self
        }
    }

    /// The same batch, of which each rank runs its own share. Every rank gets the whole batch's outcome.
    ///
    /// The checks of a step still run the batch's first two samples on every rank.
    #[must_use]
    pub fn across(self, ranks: &Ranks) -> Self {
        Self { split: self.split.shared(ranks.0), ..self }
    }

    /// The most samples at a time.
    pub fn chunk(&self) -> usize {
        self.split.chunk.min(self.split.samples)
    }

    /// A step on a loss that is a mean over samples. `loss` gives that of a chunk, as Burn's losses do.
    ///
    /// With class weights or padding tokens a loss is no such mean: use [`outputs`](Self::outputs) for it.
    ///
    /// # Errors
    /// If the model cannot be chunked exactly, or the function fails.
    pub fn mean<M: Module>(
        &self,
        model: &M,
        mut loss: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
    ) -> Result<Outcome, Error> {
        self.sum(model, |model, samples, pass| {
            let share = samples.len() as f64 / self.split.samples as f64;
            Ok(loss(model, samples, pass)? * share)
        })
    }

    /// A step on a loss that is the sum of every chunk's `share`, as it is where samples weigh unequally.
    ///
    /// # Errors
    /// As [`mean`](Self::mean).
    pub fn sum<M: Module>(
        &self,
        model: &M,
        mut share: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<1>>,
    ) -> Result<Outcome, Error> {
        self.engine(model, &mut share, coupling::of_share)?.by_shares(model, share)?.checked()
    }

    /// A step on a `loss` that needs the `outputs` of all samples at once, along the first axis.
    ///
    /// The loss may use parameters of the model, such as a temperature.
    ///
    /// # Errors
    /// As [`mean`](Self::mean).
    pub fn outputs<M: Module, const D: usize>(
        &self,
        model: &M,
        mut outputs: impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<D>>,
        loss: impl FnOnce(Tensor<D>) -> Tensor<1>,
    ) -> Result<Outcome, Error> {
        self.engine(model, &mut outputs, coupling::of_outputs)?.by_outputs(model, outputs, loss)?.checked()
    }

    fn engine<M: Module, const D: usize>(
        &self,
        model: &M,
        run: &mut impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<D>>,
        digest: coupling::Digest<D>,
    ) -> Result<Engine, Error> {
        let norm_calls = check::norm_calls(model, run)?;
        Ok(Engine { norm_calls, ..self.checked_engine(model, run, digest)? })
    }

    /// Compares the first two samples and the ranks, and draws the step's seed. The engine has no norm calls yet.
    fn checked_engine<M: Module, const D: usize>(
        &self,
        model: &M,
        run: &mut impl FnMut(&M, Range<usize>, &mut Pass) -> Flow<Tensor<D>>,
        digest: coupling::Digest<D>,
    ) -> Result<Engine, Error> {
        let is_checked = !self.split.is_whole && self.split.samples > 1;
        if is_checked {
            coupling::check_first_pair(model, run, digest)?;
        }
        if !self.split.share.is_alone() {
            ranks::check_agreement(model, self.split.samples)?;
        }
        let seed = self.seed.unwrap_or_else(next_seed);
        Ok(Engine { split: self.split, norm_calls: 0, seed, is_checked })
    }
}

/// For the dropout of a step that has no seed of its own.
fn next_seed() -> u64 {
    static STEPS: AtomicU64 = AtomicU64::new(0);
    STEPS.fetch_add(1, Ordering::Relaxed)
}
