//! Runs a graph on a batch chunk by chunk, exactly, and in about one pass where memory allows.
//!
//! A norm needs sums over the whole batch twice: its input's moments going forward, and two sums of its gradient
//! going back. Each such sum ends a *stage*, which is one sweep over all chunks. A value that a later stage reads
//! is a *boundary*. It is kept in memory, spilled, or computed again from what else is at hand.
//!
//! | File | Its part |
//! | --- | --- |
//! | `program`, `lowering` | The forward and backward steps of a graph, each with the first stage that can run it. |
//! | `placement`, `search` | Which values to hold, for each amount of memory. |
//! | `instructions` | The list of what each stage does to a chunk. |
//! | `window`, `extents`, `calls` | The slices of each value that a slab owns, and those that it computes. |
//! | `executor`, `store`, `spill`, `totals` | Run that list. |
//! | `evaluation` | The same in eval mode. |
//! | `dry_run`, `trace`, `forecast` | Add up the same list's memory and time. |
//! | `scheduler` | Chooses the placement for a chunk and a room. |
//! | `planner` | Chooses the chunk and the threads for a budget. |

mod calls;
mod dry_run;
mod evaluation;
mod executor;
mod extents;
mod forecast;
mod instructions;
mod lowering;
mod memo;
mod placement;
pub(crate) mod plan;
pub(crate) mod planner;
mod program;
mod scheduler;
mod search;
pub(crate) mod spill;
mod store;
#[cfg(test)]
mod tests;
mod totals;
mod trace;
mod window;

pub(crate) use evaluation::{Evaluation, Progress};
pub(crate) use executor::{Emit, Executor, Paused, Shared, StepState};
pub(crate) use forecast::{BoundaryUse, Estimate};
pub(crate) use instructions::Schedule;
pub(crate) use memo::Memo;
pub(crate) use program::Target;
pub(crate) use scheduler::Scheduler;

use crate::chunk::Split;
use crate::graph::Kernels;

/// What a schedule is made for.
#[derive(Clone, Copy)]
pub(crate) struct Setting<'a> {
    /// Of one sample of each array.
    pub(crate) shapes: &'a [Vec<usize>],
    /// Of a full batch.
    pub(crate) split: Split,
    pub(crate) kernels: Kernels,
}
