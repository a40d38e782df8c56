//! The model's graph, and its initial weights. A 1x1 convolution is a linear layer on each point.

use super::{Config, Loss};
use crate::cloud::FEATURES;
use crate::config::Choice;
use crate::graph::{
    BatchNorm, Chamfer, Concat, Contrastive, Conv, Graph, Init, NodeId, Reduction, Sliding, Transpose,
};
use crate::models::Part;
use crate::random::Key;

/// The coordinates of the flat sheet that the decoder folds.
pub(super) const FLAT: usize = 2;

/// `[grid², 2]`, over the unit square.
pub(super) fn sheet_points(grid: usize) -> Vec<f32> {
    let place = |index: usize| index as f32 / (grid - 1).max(1) as f32;
    (0..grid * grid).flat_map(|index| [place(index / grid), place(index % grid)]).collect()
}

impl Config {
    pub(super) fn graph(&self) -> Graph {
        let mut graph = Graph::default();
        let patches = graph.input(0);
        let codewords = self.encode(&mut graph, patches);
        let flat = graph.layer("", Transpose(vec![Some(1)]), &[codewords]);
        graph.add_output(Part::Encoder.name(), flat);
        let sheet = graph.constant(vec![self.grid * self.grid, FLAT], sheet_points(self.grid));
        let sheet = self.fold(&mut graph, "mlp1", [codewords, sheet], FLAT);
        let rebuilt = self.fold(&mut graph, "mlp2", [codewords, sheet], FEATURES);
        graph.add_output(Part::Whole.name(), rebuilt);
        match self.loss {
            Loss::Chamfer => graph.add_loss("", Chamfer, &[rebuilt, patches]),
            Loss::Contrastive => {
                graph.add_loss("", Contrastive { temperature: self.temperature }, &[codewords]);
            }
        }
        graph
    }

    /// `[points, 4]` to `[1, codeword]`.
    pub(super) fn encode(&self, graph: &mut Graph, patches: NodeId) -> NodeId {
        let (mut levels, mut value, mut inputs) = (Vec::new(), patches, FEATURES);
        for (level, &width) in self.encoder.iter().enumerate() {
            let name = |layer: &str| format!("encoder.{layer}{}", level + 1);
            value = graph.layer(&name("conv"), pointwise([inputs, width]), &[value]);
            Draw::new(format!("conv{}", width_key(&self.encoder, level)), [inputs, width])
                .start(graph, value);
            value = graph.norm(&name("bn"), BatchNorm::new(width, 1e-5), value);
            value = graph.leaky_relu(&name("relu"), 0.0, value);
            levels.push(value);
            inputs = width;
        }
        levels.push(max_over_points(graph, "encoder.pool", value));
        value = graph.layer("encoder.join", Concat::CHANNELS, &levels);
        let joined = self.encoder.iter().sum::<usize>() + inputs;
        for (layer, relu, channels, gain) in [
            ("fc1", "relu4", [joined, self.hidden], 1.0),
            ("fc2", "relu5", [self.hidden, self.codeword], 0.1),
        ] {
            value = graph.layer(&format!("encoder.{layer}"), Conv::linear(channels), &[value]);
            Draw { gain, ..Draw::new(layer.into(), channels) }.start(graph, value);
            value = graph.leaky_relu(&format!("encoder.{relu}"), 0.0, value);
        }
        max_over_points(graph, "encoder.max", value)
    }

    /// Each point of a sheet with so many `coordinates`, beside its patch's codeword, to `[grid², 4]`.
    fn fold(
        &self,
        graph: &mut Graph,
        fold: &str,
        codewords_and_sheet: [NodeId; 2],
        coordinates: usize,
    ) -> NodeId {
        let widths = [&self.decoder[..], &[FEATURES]].concat();
        let mut value = graph.layer(&format!("decoder.{fold}.join"), Concat::CHANNELS, &codewords_and_sheet);
        let mut inputs = self.codeword + coordinates;
        for (index, &width) in widths.iter().enumerate() {
            // PyTorch's `Sequential` counts the ReLUs too.
            let name = |offset: usize| format!("decoder.{fold}.{}", 2 * index + offset);
            let is_last = index + 1 == widths.len();
            value = graph.layer(&name(0), pointwise([inputs, width]), &[value]);
            let draw = Draw {
                gain: if is_last { 0.1 } else { 1.0 },
                sheet_inputs: if index == 0 { coordinates } else { 0 },
                ..Draw::new(format!("{fold}.{}", width_key(&widths, index)), [inputs, width])
            };
            draw.start(graph, value);
            if is_last && self.final_relu {
                // An output that starts below zero would never learn.
                graph.tensors[graph.nodes[value].tensors[1]].init = Init::Constant(0.5);
            }
            if self.final_relu || !is_last {
                value = graph.leaky_relu(&name(1), 0.0, value);
            }
            inputs = width;
        }
        value
    }
}

/// As PyTorch's `Conv1d`.
fn pointwise(channels: [usize; 2]) -> Conv {
    Conv::new(channels, &[Sliding::POINT])
}

fn max_over_points(graph: &mut Graph, name: &str, points: NodeId) -> NodeId {
    graph.shown_axes.insert(name.into(), vec![Some(1)]);
    graph.reduce(name, &[0], Reduction::Max, points)
}

/// What keys the initial weights of the layer at `index` of a chain: its width, and how often that came before.
fn width_key(widths: &[usize], index: usize) -> String {
    match widths[..index].iter().filter(|&&earlier| earlier == widths[index]).count() {
        0 => widths[index].to_string(),
        repeats => format!("{}.{repeats}", widths[index]),
    }
}

/// A layer's initial weights: He's scale times `gain`. With PyTorch's default, a short run learns only the mean patch.
#[derive(Clone)]
struct Draw {
    /// What keys the draws.
    name: String,
    channels: [usize; 2],
    gain: f32,
    /// So many last inputs are a sheet's. Scaled like the codeword's many inputs, it would fold into a line.
    sheet_inputs: usize,
}

impl Draw {
    fn new(name: String, channels: [usize; 2]) -> Self {
        Self { name, channels, gain: 1.0, sheet_inputs: 0 }
    }

    fn start(self, graph: &mut Graph, layer: NodeId) {
        for (&tensor, values) in graph.nodes[layer].tensors.iter().zip([Self::weight, Self::bias]) {
            let draw = self.clone();
            graph.tensors[tensor].init = Init::custom(move |key| values(&draw, key.with_name(&draw.name)));
        }
    }

    /// `[outputs, inputs]`. The draws are numbered input by input.
    fn weight(&self, key: Key) -> Vec<f32> {
        let ([inputs, outputs], key) = (self.channels, key.with(0));
        let bound = self.gain * (6.0 / inputs as f32).sqrt();
        let sheet_gain = (inputs as f32 / self.sheet_inputs.max(1) as f32).sqrt();
        let mut values = Vec::with_capacity(outputs * inputs);
        for output in 0..outputs {
            for input in 0..inputs {
                let gain = if input + self.sheet_inputs < inputs { 1.0 } else { sheet_gain };
                values.push(bound * (2.0 * key.with(input * outputs + output).unit() - 1.0) * gain);
            }
        }
        values
    }

    fn bias(&self, key: Key) -> Vec<f32> {
        let ([inputs, outputs], key) = (self.channels, key.with(1));
        let bound = self.gain / (inputs as f32).sqrt();
        (0..outputs).map(|output| bound * (2.0 * key.with(output).unit() - 1.0)).collect()
    }
}
