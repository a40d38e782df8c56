//! The model's settings, and what follows from them alone.

use burn::tensor::Device;
use serde::Serialize;

use super::{PpfFoldNet, encoder, preview, rehearsal};
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::cloud::FEATURES;
use crate::data::MOST_POINTS;
use crate::error::Result;
use crate::memory::ledger::Ledger;
use crate::memory::plan::{Plan, Strategy};
use crate::memory::tape::Value;
use crate::models::{Architecture, Model, Objective, Part, Work};
use crate::settings::Settings;
use crate::size::grouped;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Config {
    /// The width of `fc1`.
    pub(super) hidden: usize,
    /// The side of the sheet that the decoder folds.
    pub(super) grid: usize,
    /// Whether each fold ends in a ReLU.
    pub(super) final_relu: bool,
}

impl Config {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            hidden: settings.count("model.hidden", 1..=65_536)?.unwrap_or(512),
            grid: settings.count("model.grid", 1..=1024)?.unwrap_or(32),
            final_relu: settings.flag("model.final_relu")?.unwrap_or(false),
        })
    }
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn build(&self, seed: u64, device: &Device) -> Box<dyn Model> {
        Box::new(PpfFoldNet::new(self, seed, device))
    }

    fn objectives(&self) -> &'static [Objective] {
        const { &[Objective { name: "loss", parameters: "", norm_calls: encoder::LEVELS.len() }] }
    }

    fn default_part(&self) -> Part {
        Part::Encoder
    }

    fn sample_axes(&self) -> usize {
        2
    }

    /// Two points give even a batch of one patch a variance.
    fn check_sample(&self, shape: &[usize]) -> Result<(), String> {
        match shape {
            [2..=MOST_POINTS, FEATURES] => Ok(()),
            _ => Err(format!("[patches, points, {FEATURES}] with 2 to {} points", grouped(MOST_POINTS))),
        }
    }

    fn preferred_chunk(&self, strategy: Strategy, sample_shape: &[usize]) -> usize {
        match strategy {
            // A patch for each of 64 threads, at under 100 KiB a patch.
            Strategy::Fused => 64,
            // Burn's layers are fastest while a chunk's activations stay near the cache.
            _ => (4096 / sample_shape[0].max(self.grid * self.grid)).max(1),
        }
    }

    /// Packing the weights and summing their gradients takes about as long as 512 points.
    fn chunk_overhead(&self, sample_shape: &[usize]) -> f64 {
        512.0 / sample_shape[0] as f64
    }

    fn rehearse(&self, pass: &mut PaperPass, work: Work, input: Value) -> PaperFlow {
        rehearsal::rehearse(self, pass, work, input)
    }

    fn rehearse_preview(&self, ledger: &Ledger, plan: &Plan, shape: &[usize]) {
        preview::rehearse(self, ledger, plan, shape);
    }
}
