//! Two 3D convolutions, each with BatchNorm and a leaky ReLU: the voxel branch of Liu et al. 2019.

use serde::Serialize;

use super::previews::grids;
use super::{Architecture, CostModel, Definition, Model, Part, Preview, Work};
use crate::config::{Choice, Settings};
use crate::data::{ArraySpec, Axis, Batch, DryBatch, Preparation, Schema, Values};
use crate::error::Result;
use crate::graph::{BatchNorm, Conv, Graph, NodeId, SquaredError};
use crate::schedule::plan::{Plan, Strategy};

pub(super) const MAX_CHANNELS: usize = 16_384;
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
            in_channels: settings.count("model.in_channels", 1..=MAX_CHANNELS)?.unwrap_or(256),
            out_channels: settings.count("model.out_channels", 1..=MAX_CHANNELS)?.unwrap_or(256),
            kernel,
        })
    }
}

/// The block's layers, named as in a `Sequential` at `prefix`. The last norm's weight starts at `last_gamma`.
pub(super) fn block(
    graph: &mut Graph,
    prefix: &str,
    [inputs, outputs]: [usize; 2],
    kernel: usize,
    last_gamma: f32,
    input: NodeId,
) -> NodeId {
    let (mut value, name) = (input, |index: usize| format!("{prefix}voxel_layers.{index}"));
    for (first, inputs, initial_gamma) in [(0, inputs, 1.0), (3, outputs, last_gamma)] {
        value = graph.layer(&name(first), Conv::same_size(3, [inputs, outputs], kernel), &[value]);
        value =
            graph.norm(&name(first + 1), BatchNorm { initial_gamma, ..BatchNorm::new(outputs, 1e-4) }, value);
        value = graph.leaky_relu(&name(first + 2), 0.1, value);
    }
    value
}

impl Architecture for Config {
    fn settings(&self) -> toml::Table {
        toml::Table::try_from(self).expect("plain data")
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        Preparation::grids(settings, [self.in_channels, self.out_channels])
    }

    fn definition(&self) -> Definition {
        let mut graph = Graph::default();
        let input = graph.input(0);
        // An output that starts far larger than a sparse target is pushed below zero, and stays there.
        let output = block(&mut graph, "", [self.in_channels, self.out_channels], self.kernel, 0.05, input);
        graph.add_output(Part::Whole.name(), output);
        let target = graph.input(1);
        graph.add_loss("", SquaredError, &[output, target]);
        graph.into()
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
            rule: None,
        }
    }

    fn normalised_values(&self, shape: &[usize]) -> usize {
        shape[..3].iter().product()
    }

    fn cost_model(&self, _: Strategy, shape: &[usize]) -> CostModel {
        let (depth, volume) = (shape[0], shape[..3].iter().product::<usize>());
        // The hidden grid is as large as the output, so with a narrower input two of them would take more than
        // input and output do.
        let preferred_chunk =
            match self.in_channels < self.out_channels && volume * self.out_channels > 1 << 22 {
                true => depth.div_ceil(2),
                false => depth * ((1 << 15) / volume).max(1),
            };
        CostModel::convolutional(preferred_chunk, self.kernel as f64)
    }

    fn preview(&self, model: &Model, batch: Batch, preparation: &Preparation) -> Result<Preview> {
        grids::preview(model, batch, preparation)
    }

    fn dry_run_preview(&self, definition: &Definition, plan: &Plan, batch: DryBatch) {
        grids::dry_run(definition, plan, batch);
    }
}
