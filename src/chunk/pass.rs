//! One run of a model over one chunk, and how a norm cuts it short.

use std::fmt;
use std::ops::Range;

use burn::module::ParamId;
use burn::tensor::Tensor;

use super::Error;
use super::norm::{Adjoint, Moments, Observation, Statistics};
use crate::random::{Key, Purpose};

/// Why a model's function returned early: a norm has all that this pass was run for, or something failed.
///
/// Pass it on with `?`, which also turns an error into one.
pub struct Stop(Reason);

enum Reason {
    Reached(ParamId, Box<Moments>),
    Failed(Error),
}

/// What a model's functions return.
pub type Flow<T> = Result<T, Stop>;

impl<E: std::error::Error + Send + Sync + 'static> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::failed(error)
    }
}

impl Stop {
    /// For an error that `?` does not convert, such as a boxed one or a message.
    pub fn failed(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(Reason::Failed(Error::Function(error.into())))
    }

    pub(super) fn reached(norm: ParamId, moments: Moments) -> Self {
        Self(Reason::Reached(norm, Box::new(moments)))
    }

    pub(super) fn uneven() -> Self {
        Self(Reason::Failed(Error::UnevenCalls))
    }
}

impl fmt::Debug for Stop {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Reason::Reached(..) => formatter.write_str("a norm ended this pass; hand that on with `?`"),
            Reason::Failed(error) => error.fmt(formatter),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    /// Norms use their running statistics.
    Eval,
    /// Norms take their own statistics: this chunk is the batch.
    Whole,
    /// Norms use the batch's statistics, up to this call.
    StopAt(usize),
    /// Norms use the batch's statistics, to the end.
    Finish,
    /// As `Finish`, and of all means and variances only this call's take a gradient.
    Adjoint(usize),
    /// As `Finish`, and no mean or variance takes a gradient.
    Gradients,
}

/// A call of a norm that is not frozen.
#[derive(Debug)]
pub(super) struct Visit {
    pub(super) norm: ParamId,
    pub(super) shape: Vec<usize>,
    /// What the process had allocated then.
    pub(super) live_bytes: usize,
}

/// One run over one chunk. It tells each norm which statistics to use, and each dropout which mask.
#[derive(Debug)]
pub struct Pass<'a> {
    pub(super) goal: Goal,
    pub(super) known: &'a [Statistics],
    /// For each call so far, the μ and v that it was given.
    pub(super) leaves: Vec<[Tensor<1>; 2]>,
    /// For each call, its adjoint if that is known. Only a step in stages gives any.
    pub(super) adjoints: &'a [Option<Adjoint>],
    /// Scalars whose gradients are those that reach the norms' inputs through the `adjoints`.
    pub(super) corrections: Vec<Tensor<1>>,
    pub(super) observations: Vec<Observation>,
    pub(super) visits: Vec<Visit>,
    pub(super) samples: Range<usize>,
    /// The key of the latest dropout call, from which the next one's follows.
    pub(super) key: Key,
    pub(super) has_dropout: bool,
}

impl<'a> Pass<'a> {
    pub(super) fn new(goal: Goal, known: &'a [Statistics], seed: u64, samples: Range<usize>) -> Self {
        let key = Key::new(seed, Purpose::Dropout);
        let has_dropout = goal != Goal::Eval;
        Self {
            goal,
            known,
            leaves: Vec::new(),
            adjoints: &[],
            corrections: Vec::new(),
            observations: Vec::new(),
            visits: Vec::new(),
            samples,
            key,
            has_dropout,
        }
    }

    /// Runs a function of a model in eval mode: norms use their running statistics, and nothing is dropped.
    ///
    /// # Errors
    /// If the function fails.
    pub fn eval<T>(run: impl FnOnce(&mut Pass) -> Flow<T>) -> Result<T, Error> {
        completed(run(&mut Pass::new(Goal::Eval, &[], 0, 0..1)))
    }

    /// Runs a function of a model in training mode on a whole batch, as a plain Burn loop does. Norms take the batch's
    /// statistics, and update their running ones at once. Each call draws new dropout masks.
    ///
    /// # Errors
    /// If the function fails, or a norm gets only one value in each channel.
    pub fn train<T>(run: impl FnOnce(&mut Pass) -> Flow<T>) -> Result<T, Error> {
        let mut pass = Pass::new(Goal::Whole, &[], super::next_seed(), 0..1);
        let output = completed(run(&mut pass))?;
        if !pass.observations.iter().all(Observation::has_variance) {
            return Err(Error::OneValue);
        }
        pass.observations.iter().for_each(Observation::apply);
        Ok(output)
    }

    /// As [`eval`](Self::eval), for a function that reads no data.
    pub(crate) fn infallible<T>(run: impl FnOnce(&mut Pass) -> Flow<T>) -> T {
        Self::eval(run).expect("only reading data can fail")
    }
}

pub(super) fn completed<T>(flow: Flow<T>) -> Result<T, Error> {
    flow.map_err(|Stop(reason)| match reason {
        Reason::Failed(error) => error,
        Reason::Reached(..) => Error::UnevenCalls,
    })
}

pub(super) fn stopped<T>(flow: Flow<T>) -> Result<(ParamId, Moments), Error> {
    match flow {
        Err(Stop(Reason::Reached(norm, moments))) => Ok((norm, *moments)),
        Err(Stop(Reason::Failed(error))) => Err(error),
        Ok(_) => Err(Error::UnevenCalls),
    }
}
