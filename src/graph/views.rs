//! What PyTorch does by views: another order of a sample's axes, another shape, and `detach`.

use burn::tensor::Tensor;

use super::onnx::{self, OnnxNode};
use super::{Call, Cost, Direction, GradientRule, Layer, Reach, Saved, Shape};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::ops::conv::WeightCache;
use crate::ops::deferred::Deferred;
use crate::ops::elementwise::{self, Strided, reference};

/// Of an op whose output is its first operand.
const FREE: Cost = Cost {
    arithmetic: 0.0,
    time: 0.0,
    scratch_bytes: 0,
    largest_buffer: None,
    lasting_bytes: 0,
    setup_time: 0.0,
    overwrites: Some(0),
};

/// For each axis of the output, the input's, or `None` for a new one of length 1. Those left out have that length too.
#[derive(Debug)]
pub(crate) struct Transpose(pub(crate) Vec<Option<usize>>);

impl Transpose {
    fn view(&self, call: &Call) -> Strided {
        Strided::permuted(
            call.input_shape(0),
            [0].into_iter().chain(self.0.iter().flatten().map(|axis| axis + 1)),
        )
    }
}

impl Layer for Transpose {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        match (0..inputs[0].len()).find(|&axis| inputs[0][axis] > 1 && !self.0.contains(&Some(axis))) {
            Some(axis) => Err(format!("it takes an axis of 1 where it gets {}", inputs[0][axis])),
            None => Ok(self.0.iter().map(|axis| axis.map_or(1, |axis| inputs[0][axis])).collect()),
        }
    }

    fn reach(&self, _: &[&[usize]], _: &[usize]) -> Reach {
        if self.0[0] == Some(0) { Reach::Same } else { Reach::Whole }
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], call: &Call) -> Tensor<5> {
        reference::copy(inputs.remove(0), &self.view(call), call.output_dims())
    }

    fn reference_bytes(&self, call: &Call) -> usize {
        call.output_bytes()
    }

    fn forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], call: &Call, _: &WeightCache) -> Tensor<5> {
        elementwise::copy(inputs.remove(0).raw, self.view(call), call.output_dims())
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Linear
    }

    fn input_gradient(
        &self,
        _: usize,
        mut operands: Vec<Tensor<5>>,
        _: &[Tensor<1>],
        call: &Call,
        _: &WeightCache,
    ) -> Tensor<5> {
        let place = |axis| Some(self.0.iter().position(|&own| own == Some(axis))? + 1);
        let back = Strided::permuted(
            call.output_shape(),
            [0].into_iter().chain((0..call.inputs[0].whole.len()).filter_map(place)),
        );
        elementwise::copy(operands.remove(0), back, call.input_dims(0))
    }

    fn cost(&self, _: Direction, call: &Call) -> Cost {
        if self.view(call).is_identity() {
            FREE
        } else {
            Cost { arithmetic: 0.0, ..Cost::of_sweeps(self, call, call.output_len(), 6) }
        }
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        Some(Saved::VIEW)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        let (before, after) = (node.input_shapes[0].len(), self.0.len());
        // The output's axes in ONNX's order, and then those that are left out.
        let wanted: Vec<_> = self.0[after - 1..].iter().chain(&self.0[..after - 1]).collect();
        let kept = wanted.iter().copied().flatten().copied();
        let dropped: Vec<_> = (0..before).filter(|&axis| !self.0.contains(&Some(axis))).collect();
        let order = [0].into_iter().chain(kept.chain(dropped.clone()).map(|axis| onnx::axis(axis, before)));
        let mut value = onnx::transposed(graph, &node.inputs[0], order.collect());
        let squeezed: Vec<_> = (before - dropped.len()..before).map(|axis| axis as i64 + 1).collect();
        let new: Vec<_> =
            (0..after).filter(|&axis| wanted[axis].is_none()).map(|axis| axis as i64 + 1).collect();
        for (op, axes) in
            [("Squeeze", squeezed), ("Unsqueeze", new)].iter().filter(|(_, axes)| !axes.is_empty())
        {
            value = graph.op_on_lists(op, &value, &[axes]);
        }
        value
    }
}

/// Turns each run of the input's axes into a run of the output's: so many axes, into these lengths. One length of a
/// run may be `None`, and takes what the others leave.
#[derive(Debug)]
pub(crate) struct Reshape(pub(crate) Vec<(usize, Vec<Option<usize>>)>);

impl Layer for Reshape {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        let (mut axes, mut shape) = (inputs[0].iter(), Vec::new());
        for (count, lengths) in &self.0 {
            let (values, known): (usize, usize) =
                (axes.by_ref().take(*count).product(), lengths.iter().flatten().product());
            if values != known && !(lengths.contains(&None) && values.is_multiple_of(known)) {
                return Err(format!(
                    "it reshapes to sizes that the file fixes, which take {known} values, and gets {values}"
                ));
            }
            shape.extend(lengths.iter().map(|len| len.unwrap_or(values / known)));
        }
        Ok(shape)
    }

    fn reach(&self, _: &[&[usize]], _: &[usize]) -> Reach {
        if self.0[0] == (1, vec![None]) { Reach::Same } else { Reach::Whole }
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], call: &Call) -> Tensor<5> {
        inputs.remove(0).reshape(call.output_dims())
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Linear
    }

    fn input_gradient(
        &self,
        _: usize,
        mut operands: Vec<Tensor<5>>,
        _: &[Tensor<1>],
        call: &Call,
        _: &WeightCache,
    ) -> Tensor<5> {
        operands.remove(0).reshape(call.input_dims(0))
    }

    fn cost(&self, _: Direction, _: &Call) -> Cost {
        FREE
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        Some(Saved::VIEW)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        let input = onnx::channels_last(graph, &node.inputs[0], node.input_shapes[0].len());
        let (mut lengths, mut first) = (vec![onnx::lengths(graph, &input, 0..1)], 1);
        for (count, own) in &self.0 {
            for len in own {
                lengths.push(match len {
                    Some(len) => graph.ints(&[*len as i64]),
                    None => {
                        let run = onnx::lengths(graph, &input, first..first + *count as i64);
                        let values = graph.op("ReduceProd", &[&run]);
                        graph.op_on_lists(
                            "Div",
                            &values,
                            &[&[own.iter().flatten().product::<usize>() as i64]],
                        )
                    }
                });
            }
            first += *count as i64;
        }
        let shape = onnx::shape_of(graph, &lengths);
        let output = graph.op("Reshape", &[&input, &shape]);
        onnx::channels_first(graph, &output, node.shape.len())
    }
}

/// The same value, through which no gradient flows.
#[derive(Debug)]
pub(super) struct Detach;

impl Layer for Detach {
    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], _: &Call) -> Tensor<5> {
        inputs.remove(0).without_autodiff()
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Constant
    }

    fn cost(&self, _: Direction, _: &Call) -> Cost {
        FREE
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        Some(Saved::VIEW)
    }

    fn onnx(&self, _: &mut OnnxGraph, node: &OnnxNode) -> Name {
        node.inputs[0].clone()
    }
}
