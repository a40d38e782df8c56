//! Values that are the same for every sample: a constant, or a tensor of the state dictionary.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};

use super::binary::{sum_to, summing_bytes};
use super::onnx::{self, OnnxNode};
use super::{Call, Cost, Direction, GradientRule, Layer, Reach, Shape, widened};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::{WeightCache, WeightGradient};
use crate::ops::deferred::Deferred;
use crate::ops::elementwise::{self, Strided, reference};
use crate::size::FLOAT;

/// One sample, as read for each.
fn repeated(call: &Call) -> Strided {
    Strided::broadcast(call.output.shape(1), &call.output_shape())
}

fn cost(layer: &dyn Layer, call: &Call) -> Cost {
    let mut cost = Cost::of_sweeps(layer, call, call.output_len(), 2);
    cost.scratch_bytes += call.output_bytes() / call.samples
        + summing_bytes(call, [call.output_len(), call.output_len() / call.samples]);
    cost
}

/// From one sample's values in the graph's order.
fn add_onnx(graph: &mut OnnxGraph, values: &str, node: &OnnxNode) -> Name {
    let dims: Vec<_> = [1].iter().chain(node.shape).map(|&len| len as i64).collect();
    let sample = graph.op_on_lists("Reshape", values, &[&dims]);
    let sample = onnx::channels_first(graph, &sample, node.shape.len());
    let lengths = [onnx::lengths(graph, node.batch, 0..1), graph.ints(&vec![1; node.shape.len()])];
    let shape = onnx::shape_of(graph, &lengths);
    graph.op("Expand", &[&sample, &shape])
}

/// Its node's one tensor, in this shape.
#[derive(Debug)]
pub(crate) struct Stored(pub(crate) Vec<usize>);

impl Layer for Stored {
    fn shape(&self, _: &[&[usize]]) -> Shape {
        Ok(self.0.clone())
    }

    fn reach(&self, _: &[&[usize]], _: &[usize]) -> Reach {
        Reach::Whole
    }

    fn reference(&self, _: Vec<Tensor<5>>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        reference::copy(parameters[0].clone().unsqueeze(), &repeated(call), call.output_dims())
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        let parameters = call.output_bytes() / FLOAT / call.samples;
        tape.apply(name, inputs, Op { shape: call.output_shape(), parameters, ..Op::default() })
    }

    fn forward(&self, _: Vec<Deferred>, parameters: &[Tensor<1>], call: &Call, _: &WeightCache) -> Tensor<5> {
        elementwise::copy(parameters[0].clone().unsqueeze(), repeated(call), call.output_dims())
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Constant
    }

    fn parameter_gradients(
        &self,
        gradient: Tensor<5>,
        _: Vec<Deferred>,
        _: &[Tensor<1>],
        call: &Call,
        _: &mut WeightGradient,
    ) -> Vec<Option<Tensor<1>>> {
        vec![Some(
            sum_to(gradient, call.output_shape(), &call.output.shape(1), widened(1, &self.0)).flatten(0, 4),
        )]
    }

    fn cost(&self, _: Direction, call: &Call) -> Cost {
        cost(self, call)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        add_onnx(graph, &node.tensors[0], node)
    }
}

#[derive(Debug)]
pub(crate) struct Constant {
    pub(crate) shape: Vec<usize>,
    pub(crate) values: Arc<[f32]>,
}

impl Constant {
    /// On the device of `like`; see [`Node::own`](super::Node::own).
    fn sample(&self, like: &Tensor<1>) -> Tensor<5> {
        Tensor::from_data(
            TensorData::new(self.values.to_vec(), widened(1, &self.shape)),
            &like.device().without_autodiff(),
        )
    }
}

impl Layer for Constant {
    fn shape(&self, _: &[&[usize]]) -> Shape {
        Ok(self.shape.clone())
    }

    fn reach(&self, _: &[&[usize]], _: &[usize]) -> Reach {
        Reach::Whole
    }

    fn reference(&self, _: Vec<Tensor<5>>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        elementwise::copy(self.sample(&parameters[0]), repeated(call), call.output_dims())
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Constant
    }

    fn cost(&self, _: Direction, call: &Call) -> Cost {
        cost(self, call)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        let values = graph.floats(&[self.values.len()], &self.values);
        add_onnx(graph, &values, node)
    }
}
