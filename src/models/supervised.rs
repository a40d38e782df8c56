//! The architecture of every model with one input, one output and one loss.

use std::sync::Arc;

use serde::Serialize;

use super::previews::{classes, slices};
use super::{Architecture, CostModel, Definition, Model, Part, Preview, Work};
use crate::config::{Choice, Settings};
pub(super) use crate::data::BuiltIn;
use crate::data::{ArraySpec, Axis, Batch, DryBatch, Preparation, Schema, ShapeRule, SupervisedData, Values};
use crate::error::{Error, Result};
use crate::graph::{Graph, LossKind, NodeId};
use crate::schedule::plan::{Plan, Strategy};

/// The values of a chunk's largest activation, with memory to spare.
const PREFERRED_VALUES: usize = 1 << 22;
const PREFERRED_SAMPLES: usize = 256;

#[derive(Clone)]
pub(crate) struct Supervised {
    /// Its own keys of `[model]`, resolved.
    pub(super) settings: toml::Table,
    /// Array 0 is the input and array 1 the target. Its output is called `whole`, and its loss has no name.
    pub(super) graph: Arc<Graph>,
    pub(super) loss: LossKind,
    /// A sample shape that the graph accepts, with channels last.
    pub(super) example: Vec<usize>,
    /// The sample that it trains on without `data.path`.
    pub(super) built_in: Option<BuiltIn>,
}

/// Where the classes of an output lie. That is PyTorch's axis 1, which only images and grids move to the end.
fn class_axis(output: &[usize]) -> usize {
    if output.len() > 2 { output.len() - 1 } else { 0 }
}

impl Supervised {
    /// A model of the zoo, from its `keys` of `[model]` and its graph as far as the `output`. The error says why the
    /// `loss` does not suit that output.
    pub(super) fn new(
        keys: &impl Serialize,
        (mut graph, output): (Graph, NodeId),
        loss: LossKind,
        example: Vec<usize>,
        built_in: BuiltIn,
    ) -> Result<Self, String> {
        let mut settings = toml::Table::try_from(keys).expect("plain data");
        settings.insert("loss".into(), loss.name().into());
        graph.add_output(Part::Whole.name(), output);
        let shape = graph.try_shapes(output, std::slice::from_ref(&example))?.swap_remove(output);
        graph.add_loss_of(loss, output, &shape, None)?;
        Ok(Self { settings, graph: graph.into(), loss, example, built_in: Some(built_in) })
    }

    /// The shape of one sample at each node on the way to the output, for an input that the graph accepts.
    fn node_shapes(&self, input: &[usize]) -> Vec<Vec<usize>> {
        self.graph.shapes(self.graph.output(Part::Whole.name()), &[input.into()])
    }

    /// Of one sample, for an input that the graph accepts.
    pub(crate) fn output_shape(&self, input: &[usize]) -> Vec<usize> {
        self.node_shapes(input).swap_remove(self.graph.output(Part::Whole.name()))
    }

    fn takes_labels(&self) -> bool {
        matches!(self.loss, LossKind::CrossEntropy | LossKind::Dice | LossKind::DiceCrossEntropy)
    }

    fn target_shape(&self, input: &[usize], output: &[usize]) -> Vec<usize> {
        if self.takes_labels() {
            let mut labels = output.to_vec();
            labels.remove(class_axis(output));
            labels.push(1);
            return labels;
        }
        let is_autoencoder =
            self.loss == LossKind::Chamfer && input.len() == output.len() && input.last() == output.last();
        if is_autoencoder { input.into() } else { output.into() }
    }

    fn target_values(&self, output: &[usize]) -> Values {
        match self.loss {
            LossKind::CrossEntropy => Values::Classes(output[class_axis(output)]),
            // One channel is the logit of class 1.
            LossKind::Dice | LossKind::DiceCrossEntropy => Values::Classes(output[class_axis(output)].max(2)),
            LossKind::BinaryCrossEntropy => Values::Probabilities,
            _ => Values::Finite,
        }
    }

    /// The shapes of the input and, if it is wanted, of the target. The error names the layer that refuses them.
    fn array_shapes(&self, input: &[usize], has_target: bool) -> Result<Vec<Vec<usize>>, String> {
        let (end, mut arrays) = (self.graph.output(Part::Whole.name()), vec![input.to_vec()]);
        let output = self.graph.try_shapes(end, &arrays)?.swap_remove(end);
        if has_target {
            arrays.push(self.target_shape(input, &output));
            self.graph.try_shapes(self.graph.loss(""), &arrays)?;
        }
        Ok(arrays)
    }

    /// How many classes the output tells apart, if it is the logits of classes that exclude one another.
    pub(crate) fn classes(&self) -> Option<usize> {
        let output = self.output_shape(&self.example);
        match self.target_values(&output) {
            Values::Classes(count) => Some(count),
            Values::Probabilities if output[class_axis(&output)] == 1 => Some(2),
            _ => None,
        }
    }

    /// Whether it gives each sample one class.
    pub(crate) fn is_classifier(&self) -> bool {
        self.classes().is_some() && self.output_shape(&self.example).len() == 1
    }

    /// Whether it maps volumes to volumes.
    pub(crate) fn maps_volumes(&self) -> bool {
        self.example.len() == 4 && self.output_shape(&self.example).len() == 4
    }

    pub(crate) fn is_on_cross_entropy(&self) -> bool {
        self.loss == LossKind::CrossEntropy
    }

    /// Refuses a model whose loss only stands in for one, as it may in `summary` and `bench`.
    pub(crate) fn check_loss(&self) -> Result<()> {
        if self.loss != LossKind::Mean {
            return Ok(());
        }
        Err(Error::Usage(
            "model.loss: this needs a loss; set it to cross-entropy, dice, dice+cross-entropy, \
             binary-cross-entropy, mse, l1 or chamfer"
                .into(),
        ))
    }
}

/// The sides of an image or a grid are named, and any other axis is as long as in `shape`.
fn axes(shape: &[usize]) -> Vec<Axis> {
    let mut axes: Vec<_> = shape.iter().map(|&len| Axis::Fixed(len, None)).collect();
    if shape.len() > 2 {
        for (axis, name) in axes.iter_mut().rev().skip(1).zip(["width", "height", "depth"]) {
            *axis = Axis::Free(name, 1..=usize::MAX);
        }
    }
    axes
}

impl Architecture for Supervised {
    fn settings(&self) -> toml::Table {
        self.settings.clone()
    }

    fn preparation(&self, settings: &mut Settings) -> Result<Preparation> {
        SupervisedData::read(settings, &self.example, self.built_in).map(Preparation::Supervised)
    }

    fn definition(&self) -> Definition {
        self.graph.clone().into()
    }

    fn as_supervised(&self) -> Option<&Supervised> {
        Some(self)
    }

    fn schema(&self, work: Work) -> Schema {
        let has_target = work.has_loss() && self.loss != LossKind::Mean;
        let mut arrays = vec![ArraySpec { name: "input", axes: axes(&self.example), values: Values::Finite }];
        let mut example = vec![self.example.clone()];
        if has_target {
            let output = self.output_shape(&self.example);
            let target = self.target_shape(&self.example, &output);
            arrays.push(ArraySpec {
                name: "target",
                axes: axes(&target),
                values: self.target_values(&output),
            });
            example.push(target);
        }
        let model = self.clone();
        let rule = ShapeRule {
            example,
            shapes: Arc::new(move |input| model.array_shapes(input, has_target)),
            has_free_target_length: self.loss == LossKind::Chamfer,
        };
        Schema { samples: "samples", is_paired: false, arrays, rule: Some(rule) }
    }

    fn normalised_values(&self, sample_shape: &[usize]) -> usize {
        self.graph.normalised_values(self.graph.output(Part::Whole.name()), &[sample_shape.into()])
    }

    fn cost_model(&self, _: Strategy, sample_shape: &[usize]) -> CostModel {
        let largest =
            self.node_shapes(sample_shape).iter().map(|shape| shape.iter().product()).fold(1, usize::max);
        let (samples, slices) =
            ((PREFERRED_VALUES / largest).clamp(1, PREFERRED_SAMPLES), self.graph.slices(sample_shape));
        // A chunk packs the weights again, and a slab repeats its halo. Either costs about half a sample.
        CostModel::convolutional(samples * slices, slices as f64 / 2.0)
    }

    /// Only images and volumes are drawn, with one class each or with an output of their own kind.
    fn has_preview(&self) -> bool {
        let is_dense = self.output_shape(&self.example).len() == self.example.len();
        let has_target = !matches!(self.loss, LossKind::Mean | LossKind::Chamfer);
        self.example.len() > 2 && has_target && (is_dense || self.is_classifier())
    }

    fn preview(&self, model: &Model, batch: Batch, preparation: &Preparation) -> Result<Preview> {
        let output = self.output_shape(&batch.shapes()[0]);
        match preparation {
            Preparation::Supervised(data) if self.is_classifier() => {
                classes::preview(model, batch, &output, data.classes.as_deref().unwrap_or_default())
            }
            _ => slices::preview(model, batch, &output, self.classes()),
        }
    }

    fn dry_run_preview(&self, definition: &Definition, plan: &Plan, batch: DryBatch) {
        match self.is_classifier() {
            _ if !self.has_preview() => {}
            true => classes::dry_run(definition, plan, batch),
            false => slices::dry_run(self.classes(), definition, plan, batch),
        }
    }
}
