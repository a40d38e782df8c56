//! A graph in eval mode as ONNX. There a value is `[batch, channels, ..space]`, as ONNX's layers have it.

use std::cell::Cell;
use std::convert::Infallible;

use super::{BatchNorm, Graph, NodeId, Op, Statistics};
use crate::formats::onnx::{Attribute, Graph as OnnxGraph, Name};

/// A node that is to be added.
pub(crate) struct OnnxNode<'a> {
    pub(super) inputs: Vec<Name>,
    pub(super) tensors: Vec<Name>,
    /// Of one sample of the example, with channels last.
    pub(super) input_shapes: Vec<&'a [usize]>,
    pub(super) shape: &'a [usize],
    /// The model's input, which has the batch's length.
    pub(super) batch: &'a str,
    fixes_sizes: &'a Cell<bool>,
}

impl OnnxNode<'_> {
    /// Says that what was added holds only for the example's sizes.
    pub(super) fn fix_sizes(&self) {
        self.fixes_sizes.set(true);
    }
}

/// Adds the nodes from `input`, whose samples have the shape `example`, to `end`. Returns the value of `end`, and
/// whether the nodes take other sizes too.
pub(crate) fn add_nodes(
    graph: &Graph,
    end: NodeId,
    onnx: &mut OnnxGraph,
    input: &str,
    example: &[usize],
) -> (Name, bool) {
    let (shapes, fixes_sizes) = (graph.shapes(end, &[example.into()]), &Cell::new(false));
    let Ok(output) = graph.walk(end, |id, node, inputs: Vec<Name>| {
        let tensors = node.tensors.iter().map(|&tensor| graph.tensors[tensor].name.clone()).collect();
        let (input_shapes, shape) = (node.input_shapes(&shapes), &shapes[id][..]);
        let own = OnnxNode { inputs, tensors, input_shapes, shape, batch: input, fixes_sizes };
        Ok::<_, Infallible>(match &node.op {
            Op::Input(_) => input.into(),
            Op::Layer(layer) => layer.onnx(onnx, &own),
            Op::Norm(norm) => add_norm(onnx, norm, &own),
            Op::LeakyRelu(0.0) => onnx.op("Relu", &[&own.inputs[0]]),
            Op::LeakyRelu(slope) => {
                onnx.op_with("LeakyRelu", &[&own.inputs[0]], vec![("alpha", Attribute::Float(*slope))])
            }
            Op::Loss(_) | Op::Handover(_) => unreachable!("no output depends on a loss"),
        })
    });
    (output, !fixes_sizes.get())
}

fn add_norm(graph: &mut OnnxGraph, norm: &BatchNorm, node: &OnnxNode) -> Name {
    let ((weight, bias, buffers), input) = (norm.parts(&node.tensors), &node.inputs[0]);
    let [weight, bias] = [(weight, 1.0), (bias, 0.0)].map(|(name, value)| {
        name.cloned().unwrap_or_else(|| graph.floats(&[norm.channels], &vec![value; norm.channels]))
    });
    let [mean, variance] = match norm.statistics {
        Statistics::Untracked => {
            let axes = || Attribute::Ints([0].into_iter().chain(2..=node.shape.len() as i64).collect());
            let mean = graph.op_with("ReduceMean", &[input], vec![("axes", axes())]);
            let centred = graph.op("Sub", &[input, &mean]);
            let squares = graph.op("Mul", &[&centred, &centred]);
            let variance = graph.op_with("ReduceMean", &[&squares], vec![("axes", axes())]);
            [mean, variance].map(|moment| graph.op_on_lists("Reshape", &moment, &[&[-1]]))
        }
        _ => [buffers[0].clone(), buffers[1].clone()],
    };
    let epsilon = ("epsilon", Attribute::Float(norm.epsilon as f32));
    graph.op_with("BatchNormalization", &[input, &weight, &bias, &mean, &variance], vec![epsilon])
}

/// Along the channels.
pub(super) fn join(graph: &mut OnnxGraph, parts: &[&str]) -> Name {
    graph.op_with("Concat", parts, vec![("axis", Attribute::Int(1))])
}

/// Where ONNX has an `axis` of a sample with so many `axes`.
pub(super) fn axis(axis: usize, axes: usize) -> i64 {
    if axis + 1 == axes { 1 } else { axis as i64 + 2 }
}

/// With a sample's `axes` in the order that the graph has them in.
pub(crate) fn channels_last(graph: &mut OnnxGraph, value: &str, axes: usize) -> Name {
    transposed(graph, value, [0].into_iter().chain((0..axes).map(|own| axis(own, axes))).collect())
}

/// The inverse of [`channels_last`].
pub(crate) fn channels_first(graph: &mut OnnxGraph, value: &str, axes: usize) -> Name {
    transposed(graph, value, [0, axes as i64].into_iter().chain(1..axes as i64).collect())
}

pub(super) fn transposed(graph: &mut OnnxGraph, value: &str, order: Vec<i64>) -> Name {
    if order.is_sorted() {
        value.into()
    } else {
        graph.op_with("Transpose", &[value], vec![("perm", Attribute::Ints(order))])
    }
}

/// The lengths of a range of a value's axes.
pub(super) fn lengths(graph: &mut OnnxGraph, value: &str, axes: std::ops::Range<i64>) -> Name {
    graph.op_with(
        "Shape",
        &[value],
        vec![("start", Attribute::Int(axes.start)), ("end", Attribute::Int(axes.end))],
    )
}

/// Lists of lengths as one.
pub(super) fn shape_of(graph: &mut OnnxGraph, parts: &[Name]) -> Name {
    graph.op_with(
        "Concat",
        &parts.iter().map(String::as_str).collect::<Vec<_>>(),
        vec![("axis", Attribute::Int(0))],
    )
}
