//! PPF-FoldNet (Deng, Birdal and Ilic 2018): an autoencoder of patches of point-pair features.

mod module;
mod network;
#[cfg(test)]
mod tests;

pub use module::PpfFoldNet;
use serde::Serialize;

use super::previews::{reconstructions, similarities};
use super::{Architecture, CostModel, Definition, Model, Part, Preview, Work};
use crate::cloud::FEATURES;
use crate::config::{Choice, Settings};
use crate::data::{ArraySpec, Axis, Batch, DryBatch, MAX_POINTS, Preparation, Schema, Values};
use crate::error::Result;
use crate::schedule::plan::{Plan, Strategy};

/// Of the encoder's levels, and of a fold's hidden layers.
const MAX_LAYERS: usize = 8;
/// The fused encoder holds a level's scatter matrix, which is the square of its width.
const MAX_WIDTH: usize = 4096;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Config {
    /// The widths of the normalised layers, or levels.
    encoder: Vec<usize>,
    /// The width of `fc1`.
    hidden: usize,
    /// Floats in a codeword.
    codeword: usize,
    /// The widths of a fold's hidden layers.
    decoder: Vec<usize>,
    /// The side of the sheet that the decoder folds.
    grid: usize,
    /// Whether each fold ends in a ReLU.
    final_relu: bool,
    loss: Loss,
    /// Of the contrastive loss.
    temperature: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Loss {
    /// Each patch against its reconstruction.
    Chamfer,
    /// Each view's codeword against all others in the batch. The decoder is not trained.
    Contrastive,
}

impl Choice for Loss {
    const ALL: &[Self] = &[Self::Chamfer, Self::Contrastive];

    fn name(self) -> &'static str {
        ["chamfer", "contrastive"][self as usize]
    }
}

impl Config {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            encoder: settings
                .counts("model.encoder", 1..=MAX_LAYERS, 1..=MAX_WIDTH)?
                .unwrap_or(vec![64, 128, 256]),
            hidden: settings.count("model.hidden", 1..=65_536)?.unwrap_or(512),
            codeword: settings.count("model.codeword", 1..=MAX_WIDTH)?.unwrap_or(512),
            decoder: settings
                .counts("model.decoder", 1..=MAX_LAYERS, 1..=MAX_WIDTH)?
                .unwrap_or(vec![256, 128, 64, 32]),
            grid: settings.count("model.grid", 1..=1024)?.unwrap_or(32),
            final_relu: settings.flag("model.final_relu")?.unwrap_or(false),
            loss: settings.choice("model.loss")?.unwrap_or(Loss::Chamfer),
            temperature: settings
                .number("model.temperature", "a number from 0.001 to 100", |value| {
                    (1e-3..=100.0).contains(&value)
                })?
                .unwrap_or(0.01),
        })
    }
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn definition(&self) -> Definition {
        self.graph().into()
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::patches(settings)
    }

    fn parts(&self) -> &'static [Part] {
        &[Part::Encoder, Part::Whole]
    }

    /// Two points give even a batch of one patch a variance.
    fn schema(&self, work: Work) -> Schema {
        let axes = vec![Axis::Free("points", 2..=MAX_POINTS), Axis::Fixed(FEATURES, None)];
        Schema {
            samples: "patches",
            is_paired: self.loss == Loss::Contrastive && work.has_loss(),
            arrays: vec![ArraySpec { name: "patches", axes, values: Values::Finite }],
            rule: None,
        }
    }

    fn cost_model(&self, strategy: Strategy, sample_shape: &[usize]) -> CostModel {
        let preferred_chunk = match strategy {
            // A patch for each of 64 threads, at under 100 KiB a patch.
            Strategy::Fused => 64,
            // Burn's layers are fastest while a chunk's activations stay near the cache.
            _ => (4096 / sample_shape[0].max(self.grid * self.grid)).max(1),
        };
        // Packing the weights and summing their gradients takes about as long as 512 points.
        CostModel { preferred_chunk, overhead: 512.0 / sample_shape[0] as f64, is_by_sample: true }
    }

    fn preview(&self, model: &Model, batch: Batch, _: &Preparation) -> Result<Preview> {
        if self.loss == Loss::Contrastive {
            similarities::preview(model, batch)
        } else {
            reconstructions::preview(model, batch)
        }
    }

    fn dry_run_preview(&self, definition: &Definition, plan: &Plan, batch: DryBatch) {
        match self.loss {
            Loss::Contrastive => similarities::dry_run(definition, plan, batch),
            Loss::Chamfer => reconstructions::dry_run(self.grid * self.grid, definition, plan, batch),
        }
    }
}
