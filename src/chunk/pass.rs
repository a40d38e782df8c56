//! One run of a model over one chunk, and how a norm cuts it short.

use burn::tensor::Tensor;

use super::norm::{Moments, Observation, Statistics};
use crate::error::{Error, Result};

/// Why a model's function returned early. Models pass it on with `?`.
pub(crate) enum Stop {
    /// The pass has reached the norm call that it was run for.
    Reached(Box<Moments>),
    Failed(Error),
}

pub(crate) type Flow<T> = Result<T, Stop>;

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// Norms use their running statistics.
    Eval,
    /// Norms take their own statistics: this chunk is the batch.
    Whole,
    /// Norms use the batch's statistics, up to this call.
    StopAt(usize),
    /// Norms use the batch's statistics, to the end.
    Finish,
}

/// Tells each norm call which statistics to use.
pub(crate) struct Pass<'a> {
    pub(super) goal: Goal,
    pub(super) known: &'a [Statistics],
    /// For each call so far, the μ and v that it was given, as leaves of the graph.
    pub(super) leaves: Vec<[Tensor<1>; 2]>,
    pub(super) observations: Vec<Observation>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(goal: Goal, known: &'a [Statistics]) -> Self {
        Self { goal, known, leaves: Vec::new(), observations: Vec::new() }
    }

    /// Runs a function of a model in eval mode, where no norm stops it.
    pub(crate) fn try_eval<T>(run: impl FnOnce(&mut Pass) -> Flow<T>) -> Result<T> {
        completed(run(&mut Pass::new(Goal::Eval, &[])))
    }

    /// As [`try_eval`](Self::try_eval), for a function that reads no data.
    pub(crate) fn eval<T>(run: impl FnOnce(&mut Pass) -> Flow<T>) -> T {
        Self::try_eval(run).expect("only reading data can fail")
    }
}

pub(super) fn completed<T>(flow: Flow<T>) -> Result<T> {
    flow.map_err(|stop| match stop {
        Stop::Failed(error) => error,
        Stop::Reached(_) => unreachable!("this pass stops at no norm"),
    })
}

pub(super) fn stopped<T>(flow: Flow<T>) -> Result<Moments> {
    match flow {
        Err(Stop::Reached(moments)) => Ok(*moments),
        Err(Stop::Failed(error)) => Err(error),
        Ok(_) => panic!("the model makes fewer norm calls than it declares"),
    }
}
