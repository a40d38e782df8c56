//! From features on points to features on a grid, or back. The second input is the points' positions.

use burn::tensor::Tensor;

use super::onnx::{self, OnnxNode};
use super::{Call, Cost, Direction, GradientRule, Kernels, Layer, Reach, Shape};
use crate::formats::element::Element;
use crate::formats::onnx::{Attribute, Graph as OnnxGraph, Name};
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::WeightCache;
use crate::ops::custom_gradient::with_gradient;
use crate::ops::deferred::Deferred;
use crate::ops::voxelize::{self, Link, Weights, reference};
use crate::size::FLOAT;

#[derive(Debug)]
pub(crate) struct Transfer(pub(super) Link);

impl Transfer {
    /// To a cube of this `side`.
    pub(crate) fn voxelize(side: usize) -> Self {
        Self(Link::voxelize(side))
    }

    pub(crate) fn devoxelize(side: usize) -> Self {
        Self(Link::devoxelize(side))
    }
}

fn apply(link: Link, values: Tensor<5>, positions: Tensor<5>, kernels: Kernels) -> Tensor<5> {
    let op = if kernels.is_fused { Link::apply } else { reference::apply };
    op(link, values, positions.flatten(0, 2))
}

/// The bytes of one float for each point, of the features on points, and of those on the grid.
fn sizes(link: Link, call: &Call) -> [usize; 3] {
    let (points, channels) = (call.input_len(1) / 3, call.output.channels());
    [points, points * channels, call.samples * link.side.pow(3) * channels].map(|len| len * FLOAT)
}

/// What Burn's own ops allocate besides the result. They copy an empty tensor once to align it.
fn reference_scratch(link: Link, call: &Call) -> usize {
    let [column, points, grid] = sizes(link, call);
    match (link.weights, link.to_grid) {
        (Weights::Mean, true) => points + grid + 6 * column,
        (Weights::Mean, false) => grid / call.output.channels() + 9 * column,
        (Weights::Trilinear, true) => points + grid + 15 * column,
        (Weights::Trilinear, false) => points + 15 * column,
    }
}

impl Layer for Transfer {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        let (Link { side, to_grid, .. }, channels) = (self.0, inputs[0][inputs[0].len() - 1]);
        Ok(if to_grid { vec![side, side, side, channels] } else { vec![inputs[1][0], channels] })
    }

    fn reach(&self, _: &[&[usize]], _: &[usize]) -> Reach {
        Reach::Whole
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], _: &Call) -> Tensor<5> {
        reference::apply(self.0, inputs.remove(0), inputs.remove(0).flatten(0, 2))
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, mut inputs: Vec<Value>, call: &Call) -> Value {
        let [column, points, grid] = sizes(self.0, call);
        // A point's row is 64 bits and its weight 32, for each voxel that it touches.
        let (saves, backward_scratch) =
            if self.0.to_grid { (3 * column, points) } else { (8 * 3 * column, 8 * points + 2 * grid) };
        let op = Op {
            shape: call.output_shape(),
            saves,
            forward_scratch: reference_scratch(self.0, call),
            backward_scratch,
            ..Op::default()
        };
        tape.apply(name, vec![inputs.remove(0)], op)
    }

    fn forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], call: &Call, _: &WeightCache) -> Tensor<5> {
        apply(self.0, inputs.remove(0).raw, inputs.remove(0).raw, call.kernels)
    }

    fn tracked_forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], call: &Call) -> Tensor<5> {
        let (link, kernels, dims) = (self.0, call.kernels, call.output_dims());
        let (values, positions) = (inputs.remove(0).activate(), inputs.remove(0).raw.without_autodiff());
        let output = apply(link, values.clone().without_autodiff(), positions.clone(), kernels);
        with_gradient(values, output, move |gradient| {
            apply(link.transposed(), gradient.reshape(dims), positions.clone(), kernels).flatten(0, 4)
        })
    }

    fn has_kernel(&self, _: Kernels) -> bool {
        true
    }

    fn gradient_rule(&self, input: usize) -> GradientRule {
        if input == 0 { GradientRule::WithInput(1) } else { GradientRule::Constant }
    }

    fn input_gradient(
        &self,
        _: usize,
        mut operands: Vec<Tensor<5>>,
        _: &[Tensor<1>],
        call: &Call,
        _: &WeightCache,
    ) -> Tensor<5> {
        apply(self.0.transposed(), operands.remove(0), operands.remove(0), call.kernels)
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        let link = if direction == Direction::Forward { self.0 } else { self.0.transposed() };
        let (kernels, blocks, [column, points, grid]) = (call.kernels, call.samples, sizes(link, call));
        let corners = if link.weights == Weights::Mean { 1 } else { 8 };
        // Finding a voxel takes about as long as moving 16 values does.
        let values = (corners * (points + 16 * column) + points + grid) / FLOAT;
        let (time, scratch_bytes) = match (kernels.is_fused, kernels.is_on_gpu) {
            (false, _) => (kernels.serial_sweep_time(4 * values), reference_scratch(link, call)),
            (true, true) => (
                4.0 * kernels.sweep_time(values),
                2 * column + blocks * (link.side.pow(3) + 1) * size_of::<u32>(),
            ),
            (true, false) => {
                // A thread takes whole blocks.
                let turns = blocks.next_multiple_of(kernels.threads) as f64 / blocks as f64;
                (
                    turns * kernels.sweep_time(values),
                    voxelize::scratch_bytes(blocks, link.side, kernels.threads),
                )
            }
        };
        Cost { scratch_bytes, ..Cost::element_wise(corners * points / FLOAT, time) }
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        let nodes = if self.0.to_grid { onnx_means } else { onnx_interpolation };
        nodes(graph, [&node.inputs[0], &node.inputs[1]], node.shape[node.shape.len() - 1], self.0.side)
    }
}

fn onnx_axes(graph: &mut OnnxGraph, places: &str) -> [Name; 3] {
    [0, 1, 2].map(|axis| graph.slice(places, 1, axis..axis + 1))
}

/// `[batch, channels, points]`: each point's voxel, from its whole `places`. With sides up to 256, f32 is exact.
fn onnx_voxels(graph: &mut OnnxGraph, places: [&str; 3], side: usize, channels: usize) -> Name {
    let flat = places[1..].iter().fold(places[0].into(), |flat: Name, place| {
        let scaled = graph.op_on_numbers("Mul", &flat, &[side as f32]);
        graph.op("Add", &[&scaled, place])
    });
    let whole = graph.op_with("Cast", &[&flat], vec![("to", Attribute::Type(Element::I64))]);
    graph.op_on_lists("Expand", &whole, &[&[1, channels as i64, 1]])
}

fn onnx_means(graph: &mut OnnxGraph, [features, positions]: [&str; 2], channels: usize, side: usize) -> Name {
    let scaled = graph.op_on_numbers("Mul", positions, &[side as f32]);
    let floored = graph.op("Floor", &[&scaled]);
    let places = graph.op_on_numbers("Clip", &floored, &[0.0, (side - 1) as f32]);
    let [z, y, x] = onnx_axes(graph, &places);
    // A last channel of ones counts each voxel's points.
    let ones = graph.op_on_numbers("Clip", &z, &[1.0, 1.0]);
    let counted = onnx::join(graph, &[features, &ones]);
    let voxels = onnx_voxels(graph, [&z, &y, &x], side, channels + 1);

    let leading = graph.op_with("Shape", &[&counted], vec![("end", Attribute::Int(2))]);
    let volume = graph.ints(&[side.pow(3) as i64]);
    let shape = graph.op_with("Concat", &[&leading, &volume], vec![("axis", Attribute::Int(0))]);
    let zeros = graph.op("ConstantOfShape", &[&shape]);
    let attributes = vec![("axis", Attribute::Int(2)), ("reduction", Attribute::Text("add"))];
    let sums = graph.op_with("ScatterElements", &[&zeros, &voxels, &counted], attributes);

    let [sums, counts] = [0..channels, channels..channels + 1].map(|range| graph.slice(&sums, 1, range));
    let counts = graph.op_on_numbers("Max", &counts, &[1.0]);
    let means = graph.op("Div", &[&sums, &counts]);
    graph.op_on_lists("Reshape", &means, &[&[0, 0, side as i64, side as i64, side as i64]])
}

/// By gathers, since few runtimes have `GridSample` in three dimensions.
fn onnx_interpolation(
    graph: &mut OnnxGraph,
    [grid, positions]: [&str; 2],
    channels: usize,
    side: usize,
) -> Name {
    let last = (side - 1) as f32;
    let flat = graph.op_on_lists("Reshape", grid, &[&[0, 0, side.pow(3) as i64]]);
    let scaled = graph.op_on_numbers("Mul", positions, &[side as f32]);
    let centred = graph.op_on_numbers("Sub", &scaled, &[0.5]);
    let places = graph.op_on_numbers("Clip", &centred, &[0.0, last]);
    let below = graph.op("Floor", &[&places]);
    let (next, part) = (graph.op_on_numbers("Add", &below, &[1.0]), graph.op("Sub", &[&places, &below]));
    let (above, rest) = (graph.op_on_numbers("Min", &next, &[last]), graph.op("Sub", &[&next, &places]));
    let [ends, weights] = [[below, above], [rest, part]].map(|pair| pair.map(|all| onnx_axes(graph, &all)));
    let mut corners = Vec::new();
    for corner in 0..8 {
        let of = |all: &[[Name; 3]; 2]| [0, 1, 2].map(|axis| all[corner >> axis & 1][axis].clone());
        let ([z, y, x], [first, second, third]) = (of(&ends), of(&weights));
        let voxels = onnx_voxels(graph, [&z, &y, &x], side, channels);
        let values = graph.op_with("GatherElements", &[&flat, &voxels], vec![("axis", Attribute::Int(2))]);
        corners.push(
            [second, third, values]
                .iter()
                .fold(first, |product, factor| graph.op("Mul", &[&product, factor])),
        );
    }
    graph.op("Sum", &corners.iter().map(String::as_str).collect::<Vec<_>>())
}
