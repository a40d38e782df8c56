//! The architecture of every GAN: a generator, and the discriminator that trains it.

use std::sync::Arc;

use super::previews::samples;
use super::{Architecture, CostModel, Definition, Model, Objective, Part, Preview, Work};
use crate::config::{Choice, Settings};
use crate::data::{ArraySpec, Axis, Batch, DryBatch, Preparation, Schema, Values};
use crate::error::Result;
use crate::graph::{Graph, NodeId, Softplus};
use crate::schedule::plan::{Plan, Strategy};

pub(super) const GENERATOR: &str = "generator";
pub(super) const DISCRIMINATOR: &str = "discriminator";
const ON_REAL: &str = "discriminator on real";
const ON_FAKE: &str = "discriminator on fake";
/// The place of the noise among a training batch's arrays.
const NOISE: usize = 1;

pub(super) struct Gan {
    /// Its own keys of `[model]`, resolved.
    settings: toml::Table,
    graph: Arc<Graph>,
    /// Of one sample each, with channels last. A length may come with the key that sets it.
    noise: Vec<(usize, Option<&'static str>)>,
    images: Vec<(usize, Option<&'static str>)>,
}

impl Gan {
    /// Each network adds its nodes after an input, and returns its output. The discriminator's are logits.
    pub(super) fn new(
        settings: toml::Table,
        [noise, images]: [Vec<(usize, Option<&'static str>)>; 2],
        generator: impl Fn(&mut Graph, NodeId) -> NodeId,
        discriminator: impl Fn(&mut Graph, NodeId) -> NodeId,
    ) -> Self {
        let mut graph = Graph::default();
        let (drawn, real) = (graph.input(NOISE), graph.input(0));
        let fake = generator(&mut graph, drawn);
        // The discriminator is updated before the generator's loss, and sees the same images again.
        for (loss, images, sign) in [(ON_REAL, real, -1.0), (ON_FAKE, fake, 1.0), (GENERATOR, fake, -1.0)] {
            let logits = discriminator(&mut graph, images);
            graph.add_loss(loss, Softplus { sign }, &[logits]);
        }
        // Inference has one array: noise, or images for the discriminator alone.
        let input = graph.input(0);
        let generated = generator(&mut graph, input);
        graph.add_output(Part::Generator.name(), generated);
        for (part, images) in [(Part::Discriminator, input), (Part::Whole, generated)] {
            let logits = discriminator(&mut graph, images);
            graph.add_output(part.name(), logits);
        }
        Self { settings, graph: graph.into(), noise, images }
    }

    /// The side and the channels of its images, if they are square, and grey or colour.
    fn picture(&self) -> Option<[usize; 2]> {
        match self.images[..] {
            [(height, _), (width, _), (channels @ (1 | 3), _)] if height == width => Some([height, channels]),
            _ => None,
        }
    }
}

impl Architecture for Gan {
    fn settings(&self) -> toml::Table {
        self.settings.clone()
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::images(settings)
    }

    fn definition(&self) -> Definition {
        self.graph.clone().into()
    }

    fn objectives(&self) -> &'static [Objective] {
        &[
            Objective { name: "loss", parameters: DISCRIMINATOR, losses: &[ON_REAL, ON_FAKE] },
            Objective { name: "generator_loss", parameters: GENERATOR, losses: &[GENERATOR] },
        ]
    }

    fn parts(&self) -> &'static [Part] {
        &[Part::Generator, Part::Discriminator, Part::Whole]
    }

    fn schema(&self, work: Work) -> Schema {
        let axes = |shape: &[(usize, _)]| shape.iter().map(|&(len, key)| Axis::Fixed(len, key)).collect();
        let values = if self.has_preview() { Values::Pixels } else { Values::Finite };
        let images = ArraySpec { name: "images", axes: axes(&self.images), values };
        let noise = ArraySpec { name: "noise", axes: axes(&self.noise), values: Values::Noise };
        let arrays = match work {
            Work::Train | Work::Score => vec![images, noise],
            Work::Infer(Part::Discriminator) => vec![images],
            Work::Infer(_) => vec![noise],
        };
        Schema { samples: "images", is_paired: false, arrays, rule: None }
    }

    fn normalised_values(&self, _: &[usize]) -> usize {
        let noise = self.schema(Work::Infer(Part::Whole)).smallest_shapes();
        self.graph.normalised_values(self.graph.output(Part::Whole.name()), &noise)
    }

    /// Packing the weights takes about as long as 16 images.
    fn cost_model(&self, _: Strategy, _: &[usize]) -> CostModel {
        CostModel::convolutional(64, 16.0)
    }

    fn has_preview(&self) -> bool {
        self.picture().is_some()
    }

    fn preview(&self, model: &Model, batch: Batch, _: &Preparation) -> Result<Preview> {
        samples::preview(self, self.picture().expect("it has a preview"), model, &batch)
    }

    fn dry_run_preview(&self, definition: &Definition, plan: &Plan, batch: DryBatch) {
        if let Some(picture) = self.picture() {
            samples::dry_run(self, picture, definition, plan, batch);
        }
    }
}
