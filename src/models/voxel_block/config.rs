//! The block's settings, and how it runs on a slab of a grid.

use burn::tensor::Device;
use serde::Serialize;

use super::preview;
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::data::{ArraySpec, Axis, Batch, PaperBatch, Preparation, Schema, Values};
use crate::error::Result;
use crate::formats::onnx::Graph;
use crate::memory::plan::{Plan, Strategy};
use crate::models::graph::Node;
use crate::models::network::{self, Built, Design, Engine, Scorer, Slab, UnitSpec};
use crate::models::{Architecture, Model, Pace, Part, Preview, Work};
use crate::settings::Settings;

pub(in crate::models) const MOST_CHANNELS: usize = 16_384;
const LONGEST_SIDE: usize = 65_536;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Config {
    in_channels: usize,
    out_channels: usize,
    kernel: usize,
}

impl Config {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let kernel = settings.count("model.kernel", 1..=31)?.unwrap_or(3);
        if kernel % 2 == 0 {
            let advice = format!("use {} or {}", kernel - 1, kernel + 1);
            return Err(settings.refuse(
                "model.kernel",
                format!("{kernel} is even, and only an odd kernel keeps the grid's size; {advice}"),
            ));
        }
        Ok(Self {
            in_channels: settings.count("model.in_channels", 1..=MOST_CHANNELS)?.unwrap_or(256),
            out_channels: settings.count("model.out_channels", 1..=MOST_CHANNELS)?.unwrap_or(256),
            kernel,
        })
    }
}

impl Design for Config {
    fn units(&self) -> Vec<UnitSpec> {
        let [first, last] = super::units("", [self.in_channels, self.out_channels], self.kernel);
        // An output that starts far larger than a sparse target is pushed below zero, and stays there.
        vec![first, UnitSpec { gain: 0.05, ..last }]
    }

    /// Each convolution uses up one reach of the halo around the chunk's own slices.
    fn output<E: Engine>(&self, _: Part, engine: &mut E) -> Result<E::Value, E::Stop> {
        let ((own, depth), reach) = (engine.slices(), self.kernel / 2);
        let with_halo =
            |halo: usize| own.start.saturating_sub(halo * reach)..depth.min(own.end + halo * reach);
        let mut value = engine.load(0, Some(with_halo(2)))?;
        for (unit, halo) in [(0, 1), (1, 0)] {
            let slab =
                Slab { first_input: with_halo(halo + 1).start, outputs: with_halo(halo), own: own.clone() };
            value = engine.unit(unit, value, Some(&slab))?;
        }
        Ok(value)
    }

    fn loss<E: Scorer>(&self, _: &str, engine: &mut E) -> Result<E::Loss, E::Stop> {
        let output = self.output(Part::Whole, engine)?;
        let target = engine.load(1, Some(engine.slices().0))?;
        Ok(engine.squared_error(output, target))
    }

    fn terms(&self, batch: &mut Batch) -> Result<f64> {
        Ok((batch.split.samples * batch.shapes()[1].iter().product::<usize>()) as f64)
    }

    fn preview(model: &Built<Self>, batch: Batch, preparation: &Preparation) -> Result<Preview> {
        preview::preview(model, batch, preparation)
    }
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::grids(settings, [self.in_channels, self.out_channels])
    }

    fn build(&self, seed: u64, device: &Device) -> Box<dyn Model> {
        Built::boxed(self, seed, device)
    }

    fn norm_calls(&self, _: &str) -> usize {
        2
    }

    fn schema(&self, work: Work) -> Schema {
        let grids = |name, channels, key| {
            let space = ["depth", "height", "width"].map(|axis| Axis::Free(axis, 1..=LONGEST_SIDE));
            ArraySpec {
                name,
                axes: [&space[..], &[Axis::Fixed(channels, Some(key))]].concat(),
                values: Values::Finite,
            }
        };
        let target = work.has_loss().then(|| grids("target", self.out_channels, "model.out_channels"));
        Schema {
            samples: "grids",
            is_paired: false,
            arrays: [grids("input", self.in_channels, "model.in_channels")]
                .into_iter()
                .chain(target)
                .collect(),
        }
    }

    fn normalised_values(&self, shape: &[usize]) -> usize {
        shape[..3].iter().product()
    }

    fn slices(&self, shape: &[usize]) -> usize {
        shape[0]
    }

    fn pace(&self, _: Strategy, work: Work, shape: &[usize]) -> Pace {
        let (depth, volume) = (shape[0], shape[..3].iter().product::<usize>());
        let preferred_chunk = match work {
            // One pass in place of five.
            Work::Train => usize::MAX,
            // The hidden grid is as large as the output, so with a narrower input two of them would
            // take more than input and output do.
            _ if self.in_channels < self.out_channels && volume * self.out_channels > 1 << 22 => {
                depth.div_ceil(2)
            }
            _ => depth * ((1 << 15) / volume).max(1),
        };
        Pace::convolutional(preferred_chunk, self.kernel as f64)
    }

    fn graph(&self, part: Part, graph: &mut Graph, input: Node) -> Node {
        network::trace(self, part, graph, input)
    }

    fn rehearse(&self, pass: &mut PaperPass, work: Work, batch: &PaperBatch) -> PaperFlow {
        network::rehearse(self, pass, work, batch)
    }

    fn rehearse_preview(&self, plan: &Plan, batch: PaperBatch) {
        preview::rehearse(self, plan, batch);
    }
}
