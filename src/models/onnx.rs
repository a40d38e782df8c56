//! A model's part as an ONNX graph, from an input to an output that are laid out as `infer` has them.

use super::{ModelConfig, Part, Work};
use crate::config::Choice;
use crate::data::{Axis, Layout};
use crate::formats::onnx::{Dim, Graph as OnnxGraph, Name};
use crate::graph::onnx::{add_nodes, channels_first, channels_last};
use crate::graph::{Graph, NodeId};

const INPUT: &str = "input";
/// For the sides of an output that vary, and are not the input's.
const OUTPUT_SIDES: [&str; 4] = ["output_channels", "output_width", "output_height", "output_depth"];

/// In eval mode.
pub(crate) fn onnx_graph(model: &ModelConfig, part: Part, layout: Layout) -> OnnxGraph {
    let schema = model.architecture.schema(Work::Infer(part));
    let dim = |axis: &Axis| match *axis {
        Axis::Fixed(size, _) => Dim::Fixed(size),
        Axis::Free(name, _) => Dim::Named(name),
    };
    let (mut axes, example): (Vec<_>, _) =
        (schema.arrays[0].axes.iter().map(dim).collect(), &schema.smallest_shapes()[0]);
    let mut onnx = OnnxGraph::default();
    // Where `layout` leaves the channels last, the file has them so.
    let moved =
        |onnx: &mut OnnxGraph, value: &str, axes: usize, by: fn(&mut OnnxGraph, &str, usize) -> Name| {
            if layout.moves_channels(axes) { value.into() } else { by(onnx, value, axes) }
        };
    let input = moved(&mut onnx, INPUT, axes.len(), channels_first);
    let graph = model.definition.graph();
    let end = graph.output(part.name());
    // Of a list of points, only the graph shows which axis may have any length.
    for axis in (0..axes.len()).filter(|_| example.len() == 2 && schema.rule.is_some()) {
        let mut longer = example.clone();
        longer[axis] *= 2;
        if graph.try_shapes(end, &[longer]).is_ok() {
            axes[axis] = Dim::Named("points");
            break;
        }
    }
    let (output, takes_other_sizes) = add_nodes(graph, end, &mut onnx, &input, example);
    if !takes_other_sizes {
        axes = example.iter().copied().map(Dim::Fixed).collect();
    }
    let output_axes = output_axes(graph, end, example, &mut axes);
    let output = moved(&mut onnx, &output, output_axes.len(), channels_last);
    let dims = |axes: &[Dim]| [vec![Dim::Named("batch")], layout.outer(axes)].concat();
    onnx.input(INPUT, &dims(&axes));
    onnx.output("output", &output, &dims(&output_axes));
    onnx
}

/// Found by trying an input with each named axis longer. If the graph does not take that, its `axes` are fixed too.
fn output_axes(graph: &Graph, end: NodeId, example: &[usize], axes: &mut [Dim]) -> Vec<Dim> {
    let longer = |(place, (axis, len)): (usize, (&Dim, &usize))| {
        if matches!(axis, Dim::Named(_)) { len * (place + 2) } else { *len }
    };
    let larger: Vec<_> = axes.iter().zip(example).enumerate().map(longer).collect();
    let own = graph.shapes(end, &[example.into()]).swap_remove(end);
    let Ok(other) = graph.try_shapes(end, std::slice::from_ref(&larger)) else {
        axes.iter_mut().zip(example).for_each(|(axis, &len)| *axis = Dim::Fixed(len));
        return own.into_iter().map(Dim::Fixed).collect();
    };
    let dim = |axis: usize| match (0..axes.len())
        .find(|&input| [example[input], larger[input]] == [own[axis], other[end][axis]])
    {
        _ if own[axis] == other[end][axis] => Dim::Fixed(own[axis]),
        Some(input) => axes[input],
        None => Dim::Named(OUTPUT_SIDES[own.len() - 1 - axis]),
    };
    (0..own.len()).map(dim).collect()
}
