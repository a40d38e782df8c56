//! The engine that writes a design down as an ONNX graph.

use std::convert::Infallible;
use std::ops::Range;

use super::{Design, Engine, Slab, UnitSpec};
use crate::formats::element::Element;
use crate::formats::onnx::{Attribute, Dim, Graph, Name};
use crate::models::Part;
use crate::models::graph::{self, Node};

pub(in crate::models) fn trace(design: &impl Design, part: Part, graph: &mut Graph, input: Node) -> Node {
    let Ok(output) = design.output(part, &mut Traced { units: design.units(), graph, input });
    output
}

struct Traced<'a> {
    units: Vec<UnitSpec>,
    graph: &'a mut Graph,
    input: Node,
}

impl Traced<'_> {
    fn axes(&mut self, places: &str) -> [Name; 3] {
        [0, 1, 2].map(|axis| self.graph.slice(places, 1, axis..axis + 1))
    }

    /// `[batch, channels, points]`: each point's voxel, from its whole `places`. With sides up to 256, f32 is exact.
    fn voxels(&mut self, places: [&str; 3], side: usize, channels: usize) -> Name {
        let graph = &mut *self.graph;
        let flat = places[1..].iter().fold(places[0].into(), |flat: Name, place| {
            let scaled = graph.op_on_numbers("Mul", &flat, &[side as f32]);
            graph.op("Add", &[&scaled, place])
        });
        let whole = graph.op_with("Cast", &[&flat], vec![("to", Attribute::Type(Element::I64))]);
        graph.op_on_lists("Expand", &whole, &[&[1, channels as i64, 1]])
    }

    /// `[batch, channels, side³]`.
    fn summed(&mut self, values: &str, voxels: &str, side: usize) -> Name {
        let graph = &mut *self.graph;
        let leading = graph.op_with("Shape", &[values], vec![("end", Attribute::Int(2))]);
        let volume = graph.ints(&[side.pow(3) as i64]);
        let shape = graph.op_with("Concat", &[&leading, &volume], vec![("axis", Attribute::Int(0))]);
        let zeros = graph.op("ConstantOfShape", &[&shape]);
        let attributes = vec![("axis", Attribute::Int(2)), ("reduction", Attribute::Text("add"))];
        graph.op_with("ScatterElements", &[&zeros, voxels, values], attributes)
    }
}

impl Engine for Traced<'_> {
    type Value = Node;
    type Stop = Infallible;

    fn slices(&self) -> (Range<usize>, usize) {
        (0..1, 1)
    }

    fn load(&mut self, _: usize, _: Option<Range<usize>>) -> Result<Node, Infallible> {
        Ok(self.input.clone())
    }

    fn unit(&mut self, index: usize, input: Node, _: Option<&Slab>) -> Result<Node, Infallible> {
        let (spec, graph) = (&self.units[index], &mut *self.graph);
        let weight = if spec.axes == 1 {
            graph::pointwise(graph, &spec.name)
        } else {
            format!("{}.weight", spec.name)
        };
        let inputs = [&*input.name, &weight, &format!("{}.bias", spec.name)];
        let each = |value: usize, count| Attribute::Ints(vec![value as i64; count]);
        let attributes = vec![
            ("kernel_shape", each(spec.kernel, spec.axes)),
            ("strides", each(spec.stride, spec.axes)),
            ("pads", each(spec.padding, 2 * spec.axes)),
        ];
        let op = if spec.is_transposed { "ConvTranspose" } else { "Conv" };
        let mut name = graph.op_with(op, &inputs[..2 + usize::from(spec.has_bias)], attributes);
        if let Some((norm, epsilon)) = &spec.norm {
            name = graph::batch_norm(graph, &name, norm, *epsilon);
        }
        name = match spec.activation {
            None => name,
            Some((_, 0.0)) => graph.op("Relu", &[&name]),
            Some((_, slope)) => {
                graph.op_with("LeakyRelu", &[&name], vec![("alpha", Attribute::Float(slope))])
            }
        };
        // Only units that keep their input's size take free axes.
        let resized = |dim| match dim {
            Dim::Fixed(side) => Dim::Fixed(spec.geometry([1, side, side, side, 1], None).output().size[2]),
            named => named,
        };
        Ok(Node { name, channels: spec.channels[1], space: input.space.into_iter().map(resized).collect() })
    }

    fn activate(&mut self, value: Node) -> Node {
        value
    }

    fn positions(&mut self, points: Node) -> Node {
        Node { name: self.graph.slice(&points.name, 1, 0..3), channels: 3, ..points }
    }

    fn voxelize(&mut self, _: &str, features: Node, positions: Node, side: usize) -> Node {
        let scaled = self.graph.op_on_numbers("Mul", &positions.name, &[side as f32]);
        let floored = self.graph.op("Floor", &[&scaled]);
        let places = self.graph.op_on_numbers("Clip", &floored, &[0.0, (side - 1) as f32]);
        let [z, y, x] = self.axes(&places);
        // A last channel of ones counts each voxel's points.
        let channels = features.channels;
        let ones = self.graph.op_on_numbers("Clip", &z, &[1.0, 1.0]);
        let counted = graph::join(self.graph, &[&features.name, &ones]);
        let voxels = self.voxels([&z, &y, &x], side, channels + 1);
        let (sums, graph) = (self.summed(&counted, &voxels, side), &mut *self.graph);
        let [sums, counts] = [0..channels, channels..channels + 1].map(|range| graph.slice(&sums, 1, range));
        let counts = graph.op_on_numbers("Max", &counts, &[1.0]);
        let means = graph.op("Div", &[&sums, &counts]);
        let name = graph.op_on_lists("Reshape", &means, &[&[0, 0, side as i64, side as i64, side as i64]]);
        Node { name, channels, space: vec![Dim::Fixed(side); 3] }
    }

    /// By gathers, since few runtimes have `GridSample` in three dimensions.
    fn devoxelize(&mut self, _: &str, grid: Node, positions: Node) -> Node {
        let Dim::Fixed(side) = grid.space[0] else { unreachable!("voxelize fixes the side") };
        let (graph, last) = (&mut *self.graph, (side - 1) as f32);
        let flat = graph.op_on_lists("Reshape", &grid.name, &[&[0, 0, side.pow(3) as i64]]);
        let scaled = graph.op_on_numbers("Mul", &positions.name, &[side as f32]);
        let centred = graph.op_on_numbers("Sub", &scaled, &[0.5]);
        let places = graph.op_on_numbers("Clip", &centred, &[0.0, last]);
        let below = graph.op("Floor", &[&places]);
        let (next, part) = (graph.op_on_numbers("Add", &below, &[1.0]), graph.op("Sub", &[&places, &below]));
        let (above, rest) = (graph.op_on_numbers("Min", &next, &[last]), graph.op("Sub", &[&next, &places]));
        let [ends, weights] = [[below, above], [rest, part]].map(|pair| pair.map(|all| self.axes(&all)));
        let corners = (0..8).map(|corner: usize| {
            let of = |all: &'_ [[Name; 3]; 2]| [0, 1, 2].map(|axis| all[corner >> axis & 1][axis].clone());
            let ([z, y, x], [first, second, third]) = (of(&ends), of(&weights));
            let (voxels, graph) = (self.voxels([&z, &y, &x], side, grid.channels), &mut *self.graph);
            let values =
                graph.op_with("GatherElements", &[&flat, &voxels], vec![("axis", Attribute::Int(2))]);
            [second, third, values].iter().fold(first, |product, factor| graph.op("Mul", &[&product, factor]))
        });
        let corners: Vec<_> = corners.collect();
        let name = self.graph.op("Sum", &corners.iter().map(String::as_str).collect::<Vec<_>>());
        Node { name, channels: grid.channels, space: positions.space }
    }

    fn add(&mut self, _: &str, [a, b]: [Node; 2]) -> Node {
        a.named(self.graph.op("Add", &[&a.name, &b.name]))
    }

    fn join(&mut self, _: &str, parts: Vec<Node>) -> Node {
        let name = graph::join(self.graph, &parts.iter().map(|part| &*part.name).collect::<Vec<_>>());
        Node { channels: parts.iter().map(|part| part.channels).sum(), ..parts[0].named(name) }
    }

    fn tanh(&mut self, _: &str, value: Node) -> Node {
        value.named(self.graph.op("Tanh", &[&value.name]))
    }
}
