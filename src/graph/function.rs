//! A function of each value: the activations besides the leaky ReLU, and arithmetic with a number.

use std::f32::consts::FRAC_1_SQRT_2;

use burn::tensor::Tensor;

use super::onnx::OnnxNode;
use super::{Call, Cost, Direction, Function, GradientRule, Kernels, Layer, Saved};
use crate::formats::onnx::{Attribute, Graph as OnnxGraph, Name};
use crate::memory::gpu;
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::WeightCache;
use crate::ops::deferred::Deferred;
use crate::ops::elementwise::{self, GELU_CUBIC, GELU_SCALE, reference};

impl Layer for Function {
    fn has_kernel(&self, _: Kernels) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], _: &Call) -> Tensor<5> {
        reference::apply(*self, inputs.remove(0))
    }

    fn reference_bytes(&self, call: &Call) -> usize {
        let copies = match self {
            Self::Affine { .. } | Self::Tanh => 0,
            Self::Elu { .. } | Self::Softplus { .. } | Self::Mish | Self::GeluTanh => 6,
            Self::Silu | Self::HardSwish | Self::Gelu | Self::Erf | Self::Power(_) => 3,
            _ => 1,
        };
        copies * call.output_bytes()
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        let (saves, saves_inputs) = (self.reference_bytes(call), !matches!(self, Self::Affine { .. }));
        let (shape, backward_scratch) = (call.output_shape(), saves + call.output_bytes());
        tape.apply(
            name,
            inputs,
            Op { shape, in_place: true, saves_inputs, saves, backward_scratch, ..Op::default() },
        )
    }

    fn forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], _: &Call, _: &WeightCache) -> Tensor<5> {
        elementwise::apply(*self, inputs.remove(0).raw)
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        match self {
            Self::Affine { scale: 1.0, .. } => GradientRule::Identity,
            Self::Affine { .. } => GradientRule::Linear,
            _ if self.has_slope_of_output() => GradientRule::WithOutput,
            _ => GradientRule::WithInput(0),
        }
    }

    fn input_gradient(
        &self,
        _: usize,
        mut operands: Vec<Tensor<5>>,
        _: &[Tensor<1>],
        _: &Call,
        _: &WeightCache,
    ) -> Tensor<5> {
        match *self {
            Self::Affine { scale, .. } => {
                elementwise::apply(Self::Affine { scale, shift: 0.0 }, operands.remove(0))
            }
            function => elementwise::input_gradient(function, operands.remove(0), operands.remove(0)),
        }
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        let sweeps = self.sweeps() + if direction == Direction::Forward { 2 } else { 3 };
        let (len, kernels) = (call.output_len(), call.kernels);
        let scratch_bytes = match kernels.is_on_gpu {
            true => 2 * gpu::dense_copy(&call.output_shape()),
            false => elementwise::scratch_bytes(kernels.threads),
        };
        Cost {
            scratch_bytes,
            overwrites: Some(0),
            ..Cost::element_wise(len, kernels.sweep_time(sweeps * len))
        }
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        matches!(self, Self::HardTanh { .. }).then_some(Saved::INPUTS)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        add(graph, *self, &node.inputs[0])
    }
}

fn add(graph: &mut OnnxGraph, function: Function, x: &str) -> Name {
    let affine =
        |graph: &mut OnnxGraph, x: &str, scale, shift| add(graph, Function::Affine { scale, shift }, x);
    let gate = match function {
        Function::Affine { scale, shift } => {
            let scaled = if scale == 1.0 { x.into() } else { graph.op_on_numbers("Mul", x, &[scale]) };
            return if shift == 0.0 { scaled } else { graph.op_on_numbers("Add", &scaled, &[shift]) };
        }
        Function::Clamp { min, max } | Function::HardTanh { min, max } => {
            return graph.op_on_numbers("Clip", x, &[min, max]);
        }
        Function::Power(exponent) => return graph.op_on_numbers("Pow", x, &[exponent]),
        Function::Elu { alpha, scale, input_scale } => {
            let scaled = affine(graph, x, input_scale, 0.0);
            let unit =
                graph.op_with("Elu", &[&scaled], vec![("alpha", Attribute::Float(alpha * input_scale))]);
            return affine(graph, &unit, scale / input_scale, 0.0);
        }
        Function::Softplus { beta, threshold } => {
            let scaled = affine(graph, x, beta, 0.0);
            let (smooth, is_linear) =
                (graph.op("Softplus", &[&scaled]), graph.op_on_numbers("Greater", &scaled, &[threshold]));
            let smooth = affine(graph, &smooth, beta.recip(), 0.0);
            return graph.op("Where", &[&is_linear, x, &smooth]);
        }
        Function::HardSigmoid => {
            return graph.op_with("HardSigmoid", &[x], vec![("alpha", Attribute::Float(1.0 / 6.0))]);
        }
        Function::Log1p => {
            let shifted = affine(graph, x, 1.0, 1.0);
            return graph.op("Log", &[&shifted]);
        }
        Function::Silu => graph.op("Sigmoid", &[x]),
        Function::Gelu => {
            let scaled = affine(graph, x, FRAC_1_SQRT_2, 0.0);
            let erf = graph.op("Erf", &[&scaled]);
            affine(graph, &erf, 0.5, 0.5)
        }
        Function::GeluTanh => {
            let square = graph.op("Mul", &[x, x]);
            let factor = affine(graph, &square, 2.0 * GELU_SCALE * GELU_CUBIC, 2.0 * GELU_SCALE);
            let argument = graph.op("Mul", &[x, &factor]);
            graph.op("Sigmoid", &[&argument])
        }
        Function::Mish => {
            let smooth = graph.op("Softplus", &[x]);
            graph.op("Tanh", &[&smooth])
        }
        // ONNX has the others under the same names.
        Function::Sigmoid
        | Function::Tanh
        | Function::HardSwish
        | Function::Exp
        | Function::Log
        | Function::Abs
        | Function::Sin
        | Function::Cos
        | Function::Erf => {
            return graph.op(&format!("{function:?}"), &[x]);
        }
    };
    graph.op("Mul", &[x, &gate])
}
