//! The trainer: its config, its loop, and the folder that it fills.

mod agreement;
mod checkpoint;
mod config;
mod curve;
mod effort;
mod fitted;
mod fitted_classes;
mod journal;
mod keys;
mod launch;
mod optimizer;
pub(crate) mod presets;
mod resources;
mod resume;
mod run;
mod run_folder;
mod run_writer;
mod schedule;
pub(crate) mod schema;
mod session;
mod validation;
mod workload;

pub(crate) use config::RunConfig;
pub(crate) use effort::{Effort, WithSpill};
pub(crate) use launch::Launch;
pub(crate) use run::{Report, Start, Training};
pub(crate) use run_folder::{BEST_FILE, CONFIG_FILE, Destination, WEIGHTS_FILE};
pub(crate) use session::Session;
pub(crate) use validation::mean_loss;
pub(crate) use workload::Workload;

/// Follows long work.
pub(crate) trait Progress: Send {
    /// Of so many pieces, each called `noun`.
    fn start(&mut self, _count: usize, _noun: &'static str) {}
    /// So many were done before the start.
    fn skip(&mut self, _done: usize) {}
    fn advance(&mut self, _done: usize, _status: &str) {}
}

impl Progress for () {}
