//! The zoo.
//!
//! Inside the crate, the trainer, the planner and the commands see a model's settings as an `Architecture`.
//! That gives its `Definition`, which builds a `Model`.

mod config;
mod dcgan;
mod definition;
mod gan;
mod matching;
mod model;
mod module_configs;
mod modules;
mod onnx;
mod outputs;
mod ported;
mod ppf_foldnet;
mod previews;
mod pvcnn;
mod pytorch;
mod resnet;
pub(crate) mod state;
pub(crate) mod stored;
mod supervised;
mod tally;
#[cfg(test)]
mod tests;
mod unet;
mod voxel_block;

pub(crate) use config::ModelConfig;
pub(crate) use definition::Definition;
pub(crate) use model::{Model, Step, Update};
pub use module_configs::{DcganConfig, PpfFoldNetConfig, PvcnnConfig, VoxelBlockConfig};
pub use modules::{Dcgan, Pvcnn, VoxelBlock};
pub(crate) use onnx::onnx_graph;
pub(crate) use outputs::{Output, for_each_output, piece_bytes};
pub use ported::load_pytorch;
pub use ppf_foldnet::PpfFoldNet;
pub(crate) use previews::slices::section_of;
pub(crate) use supervised::Supervised;
pub(crate) use tally::Tally;

use crate::config::{Choice, Settings};
use crate::data::{Batch, DryBatch, Preparation, Schema};
use crate::error::Result;
use crate::formats::pt2::Program;
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::planner::CostModel;

/// A model's line in the zoo.
#[derive(Clone, Copy)]
struct Kind {
    name: &'static str,
    read: fn(&mut Settings) -> Result<Box<dyn Architecture>>,
}

impl Choice for Kind {
    const ALL: &[Self] = &[
        Self { name: "ppf-foldnet", read: |settings| Ok(Box::new(ppf_foldnet::Config::read(settings)?)) },
        Self { name: "voxel-block", read: |settings| Ok(Box::new(voxel_block::Config::read(settings)?)) },
        Self { name: "pvcnn", read: |settings| Ok(Box::new(pvcnn::Config::read(settings)?)) },
        Self { name: "dcgan", read: |settings| Ok(Box::new(dcgan::read(settings)?)) },
        Self { name: "resnet", read: |settings| Ok(Box::new(resnet::read(settings)?)) },
        Self { name: "unet", read: |settings| Ok(Box::new(unet::read(settings)?)) },
        Self { name: "pytorch", read: pytorch::read },
    ];

    fn name(self) -> &'static str {
        self.name
    }
}

/// Every `model.kind`, with the least that a model of that kind must be told, as `KEY=VALUE`.
pub(crate) fn kinds() -> impl Iterator<Item = (&'static str, Vec<String>)> {
    Kind::ALL.iter().map(|kind| {
        let graph =
            (kind.name == "pytorch").then(|| format!("model.graph={}", Program::smallest().to_text()));
        (kind.name, [format!("model.kind={}", kind.name)].into_iter().chain(graph).collect())
    })
}

/// The piece of a model that inference runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Encoder,
    Generator,
    Discriminator,
    Whole,
}

impl Choice for Part {
    const ALL: &[Self] = &[Self::Encoder, Self::Generator, Self::Discriminator, Self::Whole];

    fn name(self) -> &'static str {
        ["encoder", "generator", "discriminator", "whole"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Train,
    /// The first objective's loss, in eval mode.
    Score,
    Infer(Part),
}

impl Work {
    /// The part whose weights it reads.
    pub(crate) fn part(self) -> Part {
        if let Self::Infer(part) = self { part } else { Part::Whole }
    }

    fn has_loss(self) -> bool {
        !matches!(self, Self::Infer(_))
    }
}

/// One loss of a step, with the parameters that it trains. Each has an optimiser of its own.
pub(crate) struct Objective {
    /// The key of its loss in `metrics.jsonl`; the first objective's is `loss`.
    pub(crate) name: &'static str,
    /// The names of its parameters start with this.
    pub(crate) parameters: &'static str,
    /// The losses that it is the sum of. Each goes over the batch by itself, so that none replays another.
    pub(crate) losses: &'static [&'static str],
}

/// All that is known of a model without allocating it.
pub(crate) trait Architecture: Send + Sync {
    /// Its own keys of `[model]`, resolved.
    fn settings(&self) -> toml::Table;

    /// Reads its own keys of `[data]`.
    fn preparation(&self, settings: &mut Settings) -> Result<Preparation>;

    fn definition(&self) -> Definition;

    /// Itself, if it has one input, one output and one loss.
    fn as_supervised(&self) -> Option<&Supervised> {
        None
    }

    fn objectives(&self) -> &'static [Objective] {
        &[Objective { name: "loss", parameters: "", losses: &[""] }]
    }

    /// Inference runs the first unless told otherwise.
    fn parts(&self) -> &'static [Part] {
        &[Part::Whole]
    }

    fn schema(&self, work: Work) -> Schema;

    /// The fewest values that one sample gives a channel of a norm.
    fn normalised_values(&self, sample_shape: &[usize]) -> usize {
        sample_shape[0]
    }

    /// For inference, and for training that follows no schedule.
    fn cost_model(&self, strategy: Strategy, sample_shape: &[usize]) -> CostModel;

    /// Whether a run draws what the model makes.
    fn has_preview(&self) -> bool {
        true
    }

    /// `batch` is one that is never trained on.
    fn preview(&self, model: &Model, batch: Batch, preparation: &Preparation) -> Result<Preview>;

    /// What [`preview`](Self::preview) does to memory.
    fn dry_run_preview(&self, definition: &Definition, plan: &Plan, batch: DryBatch);
}

/// What a model makes of a few samples, in eval mode.
pub(crate) struct Preview {
    /// Keys of `train`'s report.
    pub(crate) figures: Vec<(&'static str, f64)>,
    pub(crate) file_name: &'static str,
    pub(crate) picture: Vec<u8>,
    /// Whether each save leaves a copy too, for a model that is judged by eye.
    pub(crate) is_kept: bool,
}

/// The place of the first of the highest scores.
pub(crate) fn most_likely(scores: &[f32]) -> usize {
    (1..scores.len()).fold(0, |best, index| if scores[index] > scores[best] { index } else { best })
}
