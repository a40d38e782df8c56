//! A point-voxel network that classifies every point of a block (Liu, Tang, Lin and Han 2019).
//!
//! Each level adds what a voxel block sees around a point to what a linear layer makes of the point
//! itself. A head reads all levels.

mod preview;

use burn::tensor::Device;
use serde::Serialize;

use super::network::{self, Built, Design, Engine, Scorer, UnitSpec};
use super::{Architecture, Model, Pace, Part, Preview, Work, voxel_block};
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::data::{
    ArraySpec, Axis, Batch, Feature, MOST_CLASSES, MOST_POINTS, PaperBatch, Piece, Preparation, Schema,
    Values, Vocabulary,
};
use crate::error::Result;
use crate::formats::onnx::Graph;
use crate::formats::scan::MOST_CLASS;
use crate::memory::plan::{Plan, Strategy};
use crate::models::graph::Node;
use crate::settings::{Choice, Settings};

const MOST_LEVELS: usize = 16;
/// The voxel block's two, and the point branch.
const LEVEL_UNITS: usize = 3;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    vocabulary: Vocabulary,
    /// What each class's points count for in the loss.
    class_weights: Vec<f64>,
    /// Each level's channels.
    widths: Vec<usize>,
    /// Each level's voxels along a block's side.
    resolutions: Vec<usize>,
    /// The head's channels.
    hidden: usize,
}

impl Config {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let classes = settings
            .counts("model.classes", 2..=MOST_CLASSES, 0..=MOST_CLASS as usize)?
            .unwrap_or(vec![2, 3, 4, 5, 6]);
        if let Some(twice) = (1..classes.len()).find(|&index| classes[..index].contains(&classes[index])) {
            return Err(settings.refuse(
                "model.classes",
                format!("{} is listed twice; list each class once", classes[twice]),
            ));
        }
        let mut features = settings.choices("model.features")?.unwrap_or(Feature::ALL.into());
        features.sort();
        features.dedup();
        let widths = settings
            .counts("model.widths", 1..=MOST_LEVELS, 1..=voxel_block::MOST_CHANNELS)?
            .unwrap_or(vec![32, 48, 64]);
        let resolutions =
            settings.counts("model.resolutions", 1..=MOST_LEVELS, 2..=256)?.unwrap_or(vec![32, 16, 8]);
        if widths.len() != resolutions.len() {
            let key = if settings.has("model.widths") { "model.widths" } else { "model.resolutions" };
            let problem = format!(
                "model.widths is {widths:?} and model.resolutions is {resolutions:?}; give one of each for every level"
            );
            return Err(settings.refuse(key, problem));
        }
        let expected = format!("a positive number for each of model.classes, {classes:?}");
        let class_weights =
            settings.so_many_numbers("model.class_weights", classes.len(), &expected, |weight| {
                (1e-6..=1e6).contains(&weight)
            })?;
        Ok(Self {
            class_weights: class_weights.unwrap_or(vec![1.0; classes.len()]),
            vocabulary: Vocabulary {
                classes: classes.into_iter().map(|class| class as i16).collect(),
                features,
            },
            widths,
            resolutions,
            hidden: settings.count("model.hidden", 1..=voxel_block::MOST_CHANNELS)?.unwrap_or(64),
        })
    }
}

/// A linear layer, BatchNorm and ReLU on every point, named as in a `Sequential`. The norm makes a bias idle.
fn point_unit(name: &str, channels: [usize; 2]) -> UnitSpec {
    UnitSpec {
        has_bias: false,
        norm: Some((format!("{name}.1"), 1e-5)),
        activation: Some((format!("{name}.2"), 0.0)),
        ..UnitSpec::same_size(format!("{name}.0"), 1, channels, 1)
    }
}

impl Design for Config {
    fn units(&self) -> Vec<UnitSpec> {
        let mut units = vec![point_unit("stem", [self.vocabulary.width(), self.widths[0]])];
        for (level, &width) in self.widths.iter().enumerate() {
            let channels = [self.widths[level.saturating_sub(1)], width];
            units.extend(voxel_block::units(&format!("levels.{level}.block."), channels, 3));
            units.push(point_unit(&format!("levels.{level}.point"), channels));
        }
        let joined = self.widths[0] + self.widths.iter().sum::<usize>();
        units.push(point_unit("head", [joined, self.hidden]));
        units.push(UnitSpec::same_size(
            "classifier".into(),
            1,
            [self.hidden, self.vocabulary.classes.len()],
            1,
        ));
        units
    }

    fn output<E: Engine>(&self, _: Part, engine: &mut E) -> Result<E::Value, E::Stop> {
        let points = engine.load(0, None)?;
        let (positions, stem) = (engine.positions(points.clone()), engine.unit(0, points, None)?);
        let mut levels = vec![engine.activate(stem)];
        for (level, &side) in self.resolutions.iter().enumerate() {
            let (first, name) = (1 + LEVEL_UNITS * level, |layer: &str| format!("levels.{level}.{layer}"));
            // First, since Burn goes back through the shorter branch last, and the forecast in reverse order.
            let own = engine.unit(first + 2, levels[level].clone(), None)?;
            let mut grid = engine.voxelize(&name("voxelize"), levels[level].clone(), positions.clone(), side);
            for unit in [first, first + 1] {
                grid = engine.unit(unit, grid, None)?;
            }
            let around = engine.devoxelize(&name("devoxelize"), grid, positions.clone());
            levels.push(engine.add(&name("add"), [around, own]));
        }
        let (head, joined) = (1 + LEVEL_UNITS * self.widths.len(), engine.join("join", levels));
        let hidden = engine.unit(head, joined, None)?;
        engine.unit(head + 1, hidden, None)
    }

    fn loss<E: Scorer>(&self, _: &str, engine: &mut E) -> Result<E::Loss, E::Stop> {
        let (logits, labels) = (self.output(Part::Whole, engine)?, engine.load(1, None)?);
        Ok(engine.cross_entropy(logits, labels, &self.class_weights))
    }

    fn terms(&self, batch: &mut Batch) -> Result<f64> {
        let points = batch.shapes()[1][0];
        let own: Result<_> = batch.split.chunks().try_fold(0.0, |terms, samples| {
            let labels = batch.values(&Piece { array: 1, samples, slices: 0..points })?;
            let labelled = labels.into_iter().filter(|&label| label >= 0.0);
            Ok(terms + labelled.map(|label| self.class_weights[label as usize]).sum::<f64>())
        });
        own.map(|own| batch.split.total(own))
    }

    fn preview(model: &Built<Self>, batch: Batch, _: &Preparation) -> Result<Preview> {
        preview::preview(model, batch)
    }
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::blocks(settings, self.vocabulary.clone())
    }

    fn build(&self, seed: u64, device: &Device) -> Box<dyn Model> {
        Built::boxed(self, seed, device)
    }

    fn norm_calls(&self, _: &str) -> usize {
        2 + LEVEL_UNITS * self.widths.len()
    }

    fn schema(&self, work: Work) -> Schema {
        let (points, width) = (
            Axis::Free("points", 2..=MOST_POINTS),
            Axis::Fixed(self.vocabulary.width(), Some("model.features")),
        );
        let mut arrays =
            vec![ArraySpec { name: "points", axes: vec![points.clone(), width], values: Values::Finite }];
        let values = Values::Labels(self.vocabulary.classes.len());
        arrays.extend(work.has_loss().then(|| ArraySpec { name: "labels", axes: vec![points], values }));
        Schema { samples: "blocks", is_paired: false, arrays }
    }

    fn pace(&self, _: Strategy, work: Work, _: &[usize]) -> Pace {
        Pace::convolutional(if work == Work::Train { usize::MAX } else { 4 }, 0.3)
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
