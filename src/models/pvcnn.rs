//! A point-voxel network that classifies every point of a block (Liu, Tang, Lin and Han 2019).
//!
//! Each level adds what a voxel block sees around a point to what a linear layer makes of the point
//! itself. A head reads all levels.

use serde::Serialize;

use super::previews::blocks;
use super::{Architecture, CostModel, Definition, Model, Part, Preview, Work, voxel_block};
use crate::config::{Choice, Settings};
use crate::data::{
    ArraySpec, Axis, Batch, DryBatch, Feature, MAX_CLASSES, MAX_POINTS, Preparation, Schema, Values,
    Vocabulary,
};
use crate::error::Result;
use crate::formats::scan::MAX_CLASS;
use crate::graph::{Add, BatchNorm, Concat, Conv, CrossEntropy, Graph, LeadingChannels, NodeId, Transfer};
use crate::schedule::plan::{Plan, Strategy};

const MAX_LEVELS: usize = 16;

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
            .counts("model.classes", 2..=MAX_CLASSES, 0..=MAX_CLASS as usize)?
            .unwrap_or(vec![2, 3, 4, 5, 6]);
        if let Some(twice) = (1..classes.len()).find(|&index| classes[..index].contains(&classes[index])) {
            return Err(settings.refuse(
                "model.classes",
                format!("{} is listed twice; list each class once", classes[twice]),
            ));
        }
        let mut features = settings.choices("model.features")?.unwrap_or(Feature::MEASURED.into());
        features.sort();
        features.dedup();
        let widths = settings
            .counts("model.widths", 1..=MAX_LEVELS, 1..=voxel_block::MAX_CHANNELS)?
            .unwrap_or(vec![32, 48, 64]);
        let resolutions =
            settings.counts("model.resolutions", 1..=MAX_LEVELS, 2..=256)?.unwrap_or(vec![32, 16, 8]);
        if widths.len() != resolutions.len() {
            let key = if settings.has("model.widths") { "model.widths" } else { "model.resolutions" };
            let problem = format!(
                "model.widths is {widths:?} and model.resolutions is {resolutions:?}; give one of each for every level"
            );
            return Err(settings.refuse(key, problem));
        }
        let expected = format!("a positive number for each of model.classes, {classes:?}");
        let mut weights = |key| {
            settings.so_many_numbers(key, classes.len(), &expected, |weight| (1e-6..=1e6).contains(&weight))
        };
        let (class_weights, vote_weights) = (weights("model.class_weights")?, weights("model.vote_weights")?);
        Ok(Self {
            class_weights: class_weights.unwrap_or(vec![1.0; classes.len()]),
            vocabulary: Vocabulary {
                classes: classes.into_iter().map(|class| class as i16).collect(),
                features,
                any_sensor: settings.flag("model.any_sensor")?.unwrap_or(false),
                vote_weights: vote_weights.unwrap_or_default(),
            },
            widths,
            resolutions,
            hidden: settings.count("model.hidden", 1..=voxel_block::MAX_CHANNELS)?.unwrap_or(64),
        })
    }
}

/// A linear layer, BatchNorm and ReLU on every point, named as in a `Sequential`. The norm makes a bias idle.
fn point_block(graph: &mut Graph, name: &str, channels: [usize; 2], input: NodeId) -> NodeId {
    let raw = graph.layer(&format!("{name}.0"), Conv { has_bias: false, ..Conv::linear(channels) }, &[input]);
    let normalised = graph.norm(&format!("{name}.1"), BatchNorm::new(channels[1], 1e-5), raw);
    graph.leaky_relu(&format!("{name}.2"), 0.0, normalised)
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::blocks(settings, self.vocabulary.clone())
    }

    fn definition(&self) -> Definition {
        let mut graph = Graph::default();
        let points = graph.input(0);
        let positions = graph.layer("", LeadingChannels(3), &[points]);
        let mut levels =
            vec![point_block(&mut graph, "stem", [self.vocabulary.width(), self.widths[0]], points)];
        for (level, (&width, &side)) in self.widths.iter().zip(&self.resolutions).enumerate() {
            let (channels, name) = ([self.widths[level.saturating_sub(1)], width], |layer: &str| {
                format!("levels.{level}.{layer}")
            });
            // The short branch comes first, since Burn's autodiff goes back through it last, as the dry run does.
            let own = point_block(&mut graph, &name("point"), channels, levels[level]);
            let grid = graph.layer(&name("voxelize"), Transfer::voxelize(side), &[levels[level], positions]);
            let grid = voxel_block::block(&mut graph, &name("block."), channels, 3, 1.0, grid);
            let around = graph.layer(&name("devoxelize"), Transfer::devoxelize(side), &[grid, positions]);
            levels.push(graph.layer(&name("add"), Add, &[around, own]));
        }
        let joined = graph.layer("join", Concat::CHANNELS, &levels);
        let hidden = point_block(
            &mut graph,
            "head",
            [self.widths[0] + self.widths.iter().sum::<usize>(), self.hidden],
            joined,
        );
        let logits =
            graph.layer("classifier", Conv::linear([self.hidden, self.vocabulary.classes.len()]), &[hidden]);
        graph.add_output(Part::Whole.name(), logits);
        let labels = graph.input(1);
        graph.add_loss("", CrossEntropy { class_weights: self.class_weights.clone() }, &[logits, labels]);
        graph.into()
    }

    fn schema(&self, work: Work) -> Schema {
        let (points, width) = (
            Axis::Free("points", 2..=MAX_POINTS),
            Axis::Fixed(self.vocabulary.width(), Some("model.features")),
        );
        let mut arrays =
            vec![ArraySpec { name: "points", axes: vec![points.clone(), width], values: Values::Finite }];
        let values = Values::Labels(self.vocabulary.classes.len());
        arrays.extend(work.has_loss().then(|| ArraySpec { name: "labels", axes: vec![points], values }));
        Schema { samples: "blocks", is_paired: false, arrays, rule: None }
    }

    fn cost_model(&self, _: Strategy, _: &[usize]) -> CostModel {
        CostModel::convolutional(4, 0.3)
    }

    fn preview(&self, model: &Model, batch: Batch, _: &Preparation) -> Result<Preview> {
        blocks::preview(&self.vocabulary.classes, model, batch)
    }

    fn dry_run_preview(&self, definition: &Definition, plan: &Plan, batch: DryBatch) {
        blocks::dry_run(self.vocabulary.classes.len(), definition, plan, batch);
    }
}
