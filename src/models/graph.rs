//! What the models' ONNX graphs share. Inside a graph channels come first, as ONNX's layers have them.

use super::{Architecture, Part, Work};
use crate::data::{Axis, Layout};
use crate::formats::onnx::{Attribute, Dim, Graph, Name};

const BATCH: Dim = Dim::Named("batch");

/// `[batch, channels, ..space]`.
#[derive(Clone)]
pub(crate) struct Node {
    pub(super) name: Name,
    pub(super) channels: usize,
    pub(super) space: Vec<Dim>,
}

impl Node {
    /// Another value of the same shape.
    pub(super) fn named(&self, name: Name) -> Self {
        Self { name, ..self.clone() }
    }

    /// In `layout`.
    fn dims(&self, layout: Layout) -> Vec<Dim> {
        [vec![BATCH], layout.outer(&[&self.space[..], &[Dim::Fixed(self.channels)]].concat())].concat()
    }
}

/// The part in eval mode, from `input` to `output`, which are laid out as `infer` has them.
pub(crate) fn graph(architecture: &dyn Architecture, part: Part, layout: Layout) -> Graph {
    let dim = |axis: &Axis| match *axis {
        Axis::Fixed(size, _) => Dim::Fixed(size),
        Axis::Free(name, _) => Dim::Named(name),
    };
    let axes: Vec<_> = architecture.schema(Work::Infer(part)).arrays[0].axes.iter().map(dim).collect();
    let [space @ .., Dim::Fixed(channels)] = &axes[..] else { unreachable!("a model fixes its channels") };
    let (mut graph, mut input) =
        (Graph::default(), Node { name: Name::new(), channels: *channels, space: space.into() });
    input.name = graph.input("input", &input.dims(layout));
    let input = reordered(&mut graph, input, layout, <[i64]>::rotate_right);
    let output = architecture.graph(part, &mut graph, input);
    let output = reordered(&mut graph, output, layout, <[i64]>::rotate_left);
    graph.output("output", &output.name, &output.dims(layout));
    graph
}

/// Moves the channels between first and last, if `layout` has them last.
fn reordered(graph: &mut Graph, node: Node, layout: Layout, rotate: fn(&mut [i64], usize)) -> Node {
    if node.space.is_empty() || layout.moves_channels(node.space.len() + 1) {
        return node;
    }
    let mut order: Vec<_> = (0..node.space.len() as i64 + 2).collect();
    rotate(&mut order[1..], 1);
    node.named(graph.op_with("Transpose", &[&node.name], vec![("perm", Attribute::Ints(order))]))
}

pub(super) fn batch_norm(graph: &mut Graph, input: &str, norm: &str, epsilon: f64) -> Name {
    let [weight, bias, mean, variance] =
        ["weight", "bias", "running_mean", "running_var"].map(|tensor| format!("{norm}.{tensor}"));
    let attributes = vec![("epsilon", Attribute::Float(epsilon as f32))];
    graph.op_with("BatchNormalization", &[input, &weight, &bias, &mean, &variance], attributes)
}

/// A linear layer's weight as that of a convolution over points.
pub(super) fn pointwise(graph: &mut Graph, layer: &str) -> Name {
    graph.op_on_lists("Unsqueeze", &format!("{layer}.weight"), &[&[2]])
}

pub(super) fn join(graph: &mut Graph, parts: &[&str]) -> Name {
    graph.op_with("Concat", parts, vec![("axis", Attribute::Int(1))])
}
