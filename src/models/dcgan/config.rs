//! The two networks' layers, and the three losses of a step.

use burn::tensor::Device;
use serde::Serialize;

use super::preview;
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::data::{ArraySpec, Axis, Batch, PaperBatch, Preparation, Schema, Values};
use crate::error::Result;
use crate::formats::onnx::Graph;
use crate::memory::plan::{Plan, Strategy};
use crate::models::graph::Node;
use crate::models::network::{self, Built, Design, Engine, Scorer, UnitSpec};
use crate::models::{Architecture, Model, Objective, Pace, Part, Preview, Work};
use crate::settings::Settings;

pub(super) const GENERATOR: &str = "generator";
pub(super) const DISCRIMINATOR: &str = "discriminator";
const ON_REAL: &str = "discriminator on real";
const ON_FAKE: &str = "discriminator on fake";
/// The place of the noise among a training batch's arrays.
const NOISE: usize = 1;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Config {
    /// An image's side.
    pub(super) size: usize,
    pub(super) channels: usize,
    /// The channels next to the image. They double each time the side halves.
    width: usize,
    latent: usize,
}

impl Config {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let size = settings.count("model.size", 16..=256)?.unwrap_or(32);
        if !size.is_power_of_two() {
            let advice = format!(
                "use {} or {}, and images are resized to it",
                1 << size.ilog2(),
                size.next_power_of_two()
            );
            return Err(settings.refuse("model.size", format!("{size} is not a power of two; {advice}")));
        }
        let channels = settings.count("model.channels", 1..=3)?.unwrap_or(1);
        if channels == 2 {
            return Err(settings.refuse("model.channels", "expected 1 for grey or 3 for colour, found 2"));
        }
        Ok(Self {
            size,
            channels,
            width: settings.count("model.width", 1..=2048)?.unwrap_or(64),
            latent: settings.count("model.latent", 1..=65_536)?.unwrap_or(100),
        })
    }

    /// How often the side halves, down to 4. Each network has one unit more.
    fn levels(&self) -> usize {
        (self.size / 4).ilog2() as usize
    }

    fn generate<E: Engine>(&self, array: usize, engine: &mut E) -> Result<E::Value, E::Stop> {
        let noise = engine.load(array, None)?;
        let raw = (0..=self.levels()).try_fold(noise, |value, unit| engine.unit(unit, value, None))?;
        Ok(engine.tanh(&format!("{GENERATOR}.{}", 3 * self.levels() + 1), raw))
    }

    fn discriminate<E: Engine>(&self, images: E::Value, engine: &mut E) -> Result<E::Value, E::Stop> {
        (self.levels() + 1..2 * self.levels() + 2)
            .try_fold(images, |value, unit| engine.unit(unit, value, None))
    }

    /// A network through these `channels`, named as in a `Sequential`.
    fn network(&self, name: &str, channels: &[usize]) -> Vec<UnitSpec> {
        let (is_transposed, last, mut names) =
            (name == GENERATOR, self.levels(), (0..).map(|index| format!("{name}.{index}")));
        let unit = |index: usize| {
            let mut name = || names.next().expect("they never end");
            // The unit at the end of one position maps it to 4 x 4 or back.
            let (stride, padding) =
                if index == if is_transposed { 0 } else { last } { (1, 0) } else { (2, 1) };
            let plain = UnitSpec::same_size(name(), 2, [channels[index], channels[index + 1]], 4);
            let norm = (index < last && (is_transposed || index > 0)).then(|| (name(), 1e-5));
            let activation = (index < last).then(|| (name(), if is_transposed { 0.0 } else { 0.2 }));
            UnitSpec {
                stride,
                padding,
                is_transposed,
                has_bias: false,
                deviation: Some(0.02),
                norm,
                activation,
                ..plain
            }
        };
        (0..=last).map(unit).collect()
    }
}

impl Design for Config {
    fn units(&self) -> Vec<UnitSpec> {
        let widths = || (0..self.levels()).map(|level| self.width << level);
        let up: Vec<_> = [self.latent].into_iter().chain(widths().rev()).chain([self.channels]).collect();
        let down: Vec<_> = [self.channels].into_iter().chain(widths()).chain([1]).collect();
        [self.network(GENERATOR, &up), self.network(DISCRIMINATOR, &down)].concat()
    }

    fn output<E: Engine>(&self, part: Part, engine: &mut E) -> Result<E::Value, E::Stop> {
        let images =
            if part == Part::Discriminator { engine.load(0, None) } else { self.generate(0, engine) }?;
        if part == Part::Generator { Ok(images) } else { self.discriminate(images, engine) }
    }

    fn loss<E: Scorer>(&self, loss: &str, engine: &mut E) -> Result<E::Loss, E::Stop> {
        let images = if loss == ON_REAL { engine.load(0, None) } else { self.generate(NOISE, engine) }?;
        let logits = self.discriminate(images, engine)?;
        Ok(engine.softplus("softplus", logits, if loss == ON_FAKE { 1.0 } else { -1.0 }))
    }

    /// The generator's loss makes the same images again, where PyTorch would keep their graph.
    fn repeated_norm_calls(&self, loss: &str) -> usize {
        if loss == GENERATOR { self.levels() } else { 0 }
    }

    fn terms(&self, batch: &mut Batch) -> Result<f64> {
        Ok(batch.split.samples as f64)
    }

    fn preview(model: &Built<Self>, batch: Batch, _: &Preparation) -> Result<Preview> {
        preview::preview(model, &batch)
    }
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::images(settings)
    }

    fn build(&self, seed: u64, device: &Device) -> Box<dyn Model> {
        Built::boxed(self, seed, device)
    }

    fn objectives(&self) -> &'static [Objective] {
        &[
            Objective { name: "loss", parameters: DISCRIMINATOR, losses: &[ON_REAL, ON_FAKE] },
            Objective { name: "generator_loss", parameters: GENERATOR, losses: &[GENERATOR] },
        ]
    }

    fn norm_calls(&self, loss: &str) -> usize {
        self.levels() - 1 + if loss == ON_REAL { 0 } else { self.levels() }
    }

    fn parts(&self) -> &'static [Part] {
        &[Part::Generator, Part::Discriminator, Part::Whole]
    }

    fn schema(&self, work: Work) -> Schema {
        let (side, one) = (Axis::Fixed(self.size, Some("model.size")), Axis::Fixed(1, None));
        let axes = vec![side.clone(), side, Axis::Fixed(self.channels, Some("model.channels"))];
        let images = ArraySpec { name: "images", axes, values: Values::Pixels };
        let axes = vec![one.clone(), one, Axis::Fixed(self.latent, Some("model.latent"))];
        let noise = ArraySpec { name: "noise", axes, values: Values::Noise };
        let arrays = match work {
            Work::Train | Work::Score => vec![images, noise],
            Work::Infer(Part::Discriminator) => vec![images],
            Work::Infer(_) => vec![noise],
        };
        Schema { samples: "images", is_paired: false, arrays }
    }

    /// Packing the weights and summing their gradients takes about as long as 16 images.
    fn pace(&self, _: Strategy, work: Work, _: &[usize]) -> Pace {
        Pace::convolutional(if work == Work::Train { usize::MAX } else { 64 }, 16.0)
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
