//! The zoo.
//!
//! Inside the crate, the trainer, the planner and the commands see a model only through two traits: its
//! settings are an `Architecture`, which builds a `Model`.

mod ppf_foldnet;
pub(crate) mod state;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::PathBuf;

use burn::tensor::{Device, Tensor};
pub use ppf_foldnet::PpfFoldNet;
use serde::Serialize;
use state::State;

use crate::chunk::Outcome;
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::data::Batch;
use crate::error::Result;
use crate::memory::ledger::Ledger;
use crate::memory::plan::{Plan, Strategy};
use crate::memory::tape::Value;
use crate::settings::{Choice, Settings};

/// A model's line in the zoo.
#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    read: fn(&mut Settings) -> Result<Box<dyn Architecture>>,
}

impl Choice for Kind {
    const ALL: &[Self] =
        &[Self { name: "ppf-foldnet", read: |settings| Ok(Box::new(ppf_foldnet::Config::read(settings)?)) }];

    fn name(self) -> &'static str {
        self.name
    }
}

/// `[model]`.
#[derive(Clone)]
pub(crate) struct ModelConfig {
    pub(crate) kind: &'static str,
    pub(crate) weights: Option<PathBuf>,
    pub(crate) architecture: std::sync::Arc<dyn Architecture>,
}

impl ModelConfig {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let kind = settings.choice("model.kind")?.unwrap_or(Kind::ALL[0]);
        Ok(Self {
            kind: kind.name,
            weights: settings.path("model.weights")?,
            architecture: (kind.read)(settings)?.into(),
        })
    }

    /// With the weights of `model.weights`, or else those of `seed`.
    pub(crate) fn build(&self, seed: u64, device: &Device) -> Result<Box<dyn Model>> {
        let mut model = self.architecture.build(seed, device);
        if let Some(path) = &self.weights {
            state::load(&mut *model, path)?;
        }
        Ok(model)
    }
}

impl Serialize for ModelConfig {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Keys<'a> {
            kind: &'a str,
            weights: &'a Option<PathBuf>,
            #[serde(flatten)]
            own: toml::Table,
        }
        Keys { kind: self.kind, weights: &self.weights, own: self.architecture.settings() }
            .serialize(serializer)
    }
}

/// The piece of a model that inference runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Encoder,
    Whole,
}

impl Choice for Part {
    const ALL: &[Self] = &[Self::Encoder, Self::Whole];

    fn name(self) -> &'static str {
        ["encoder", "whole"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Train,
    Infer(Part),
}

/// One loss of a step, with the parameters that it trains. Each has an optimiser of its own.
pub(crate) struct Objective {
    /// The key of its loss in `metrics.jsonl`; the first objective's is `loss`.
    pub(crate) name: &'static str,
    /// The names of its parameters start with this.
    pub(crate) parameters: &'static str,
    pub(crate) norm_calls: usize,
}

/// All that is known of a model without allocating it.
pub(crate) trait Architecture: Send + Sync {
    /// Its own keys of `[model]`, resolved.
    fn settings(&self) -> toml::Table;

    fn build(&self, seed: u64, device: &Device) -> Box<dyn Model>;

    fn objectives(&self) -> &'static [Objective];

    /// What inference runs unless told otherwise.
    fn default_part(&self) -> Part;

    fn sample_axes(&self) -> usize;

    /// The error names the shape of a batch that the model takes.
    fn check_sample(&self, shape: &[usize]) -> Result<(), String>;

    /// See [`Job::preferred_chunk`](crate::memory::planner::Job::preferred_chunk).
    fn preferred_chunk(&self, strategy: Strategy, sample_shape: &[usize]) -> usize;

    /// See [`Job::chunk_overhead`](crate::memory::planner::Job::chunk_overhead).
    fn chunk_overhead(&self, sample_shape: &[usize]) -> f64;

    /// The paper twin of one pass over the chunk `input`: to the loss, or to the part's output.
    fn rehearse(&self, pass: &mut PaperPass, work: Work, input: Value) -> PaperFlow;

    /// The paper twin of [`Model::preview`] on a batch of this shape.
    fn rehearse_preview(&self, ledger: &Ledger, plan: &Plan, shape: &[usize]);
}

/// What a model makes of a few samples, in eval mode.
pub(crate) struct Preview {
    /// Keys of `train`'s report.
    pub(crate) figures: Vec<(&'static str, f64)>,
    pub(crate) file_name: &'static str,
    pub(crate) picture: String,
}

pub(crate) trait Model: State + Send {
    /// The loss and gradients of an objective, by its index, on the whole batch.
    fn differentiate(&self, objective: usize, batch: &mut Batch, strategy: Strategy) -> Result<Outcome>;

    /// In eval mode: `[samples, values of an output]`, for one chunk.
    fn infer(
        &self,
        part: Part,
        batch: &mut Batch,
        samples: Range<usize>,
        strategy: Strategy,
    ) -> Result<Tensor<2>>;

    fn preview(&self, batch: Batch) -> Result<Preview>;
}
