//! The model's settings, and what follows from them alone.

use burn::tensor::Device;
use serde::Serialize;

use super::{PpfFoldNet, encoder, preview, rehearsal};
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::cloud::FEATURES;
use crate::data::{ArraySpec, Axis, MOST_POINTS, PaperBatch, Preparation, Schema, Values};
use crate::error::Result;
use crate::memory::ledger::Kind;
use crate::memory::plan::{Plan, Strategy};
use crate::models::{Architecture, Model, Pace, Part, Work};
use crate::settings::Settings;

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

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::patches(settings)
    }

    fn norm_calls(&self, _: &str) -> usize {
        encoder::LEVELS.len()
    }

    fn parts(&self) -> &'static [Part] {
        &[Part::Encoder, Part::Whole]
    }

    /// Two points give even a batch of one patch a variance.
    fn schema(&self, _: Work) -> Schema {
        let axes = vec![Axis::Free("points", 2..=MOST_POINTS), Axis::Fixed(FEATURES, None)];
        Schema {
            samples: "patches",
            arrays: vec![ArraySpec { name: "patches", axes, values: Values::Finite }],
        }
    }

    fn pace(&self, strategy: Strategy, _: Work, sample_shape: &[usize]) -> Pace {
        let preferred_chunk = match strategy {
            // A patch for each of 64 threads, at under 100 KiB a patch.
            Strategy::Fused => 64,
            // Burn's layers are fastest while a chunk's activations stay near the cache.
            _ => (4096 / sample_shape[0].max(self.grid * self.grid)).max(1),
        };
        // Packing the weights and summing their gradients takes about as long as 512 points.
        Pace { preferred_chunk, overhead: 512.0 / sample_shape[0] as f64, is_by_sample: true }
    }

    fn rehearse(&self, pass: &mut PaperPass, work: Work, batch: &PaperBatch) -> PaperFlow {
        rehearsal::rehearse(self, pass, work, batch.load(0, None))
    }

    fn rehearse_preview(&self, plan: &Plan, batch: PaperBatch) {
        let _filling = batch.ledger.hold(Kind::Data, batch.filling);
        preview::rehearse(self, batch.ledger, plan, [batch.split.samples, batch.shapes[0][0]]);
    }
}
