//! Arithmetic on two values.

use burn::tensor::Tensor;

use super::onnx::OnnxNode;
use super::{Call, Cost, Direction, Function, GradientRule, Kernels, Layer, Operation, Reduction, Shape};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::memory::gpu;
use crate::memory::tape::{InputGradients, Op, Tape, Value};
use crate::ops::conv::WeightCache;
use crate::ops::deferred::{Deferred, lanes_bytes};
use crate::ops::elementwise::{self, Strided, reference};
use crate::ops::resample::{self, AxisMap, Resampling};
use crate::size::FLOAT;

/// The sum of two values of one shape. Both have the output's gradient as their own.
#[derive(Debug)]
pub(crate) struct Add;

impl Add {
    /// For so many values. A schedule adds up the gradients of a value with several readers in the same way.
    pub(crate) fn cost_of(len: usize, kernels: Kernels) -> Cost {
        let scratch_bytes = elementwise::scratch_bytes(kernels.threads);
        Cost { overwrites: Some(0), scratch_bytes, ..Cost::element_wise(len, kernels.sweep_time(3 * len)) }
    }
}

fn mismatch(first: usize, second: usize) -> String {
    format!("its inputs differ in size, {first} against {second}")
}

impl Layer for Add {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        match inputs[0].iter().zip(inputs[1]).find(|(left, right)| left != right) {
            Some((&left, &right)) => Err(mismatch(left, right)),
            None => Ok(inputs[0].into()),
        }
    }

    fn reads_deferred(&self, _: &[usize], _: Kernels) -> bool {
        true
    }

    fn has_kernel(&self, _: Kernels) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], _: &Call) -> Tensor<5> {
        inputs.remove(0) + inputs.remove(0)
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        let (shape, input_gradients) = (call.output_shape(), InputGradients::Views);
        tape.apply(name, inputs, Op { shape, in_place: true, input_gradients, ..Op::default() })
    }

    fn forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], _: &Call, _: &WeightCache) -> Tensor<5> {
        match (inputs.remove(0), inputs.remove(0)) {
            (Deferred { raw: left, norm_act: None }, Deferred { raw: right, norm_act: None }) => {
                elementwise::add(left, right)
            }
            (left, right) => left.plus(right),
        }
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Identity
    }

    fn cost(&self, _: Direction, call: &Call) -> Cost {
        let cost = Self::cost_of(call.output_len(), call.kernels);
        let copies = if call.kernels.is_on_gpu { 2 * gpu::dense_copy(&call.output_shape()) } else { 0 };
        Cost { scratch_bytes: cost.scratch_bytes + 2 * lanes_bytes(call.output.channels()) + copies, ..cost }
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        graph.op("Add", &[&node.inputs[0], &node.inputs[1]])
    }
}

/// Of two values with as many axes. An axis of length 1 is broadcast.
#[derive(Debug)]
pub(crate) struct Binary(pub(crate) Operation);

/// The length that two broadcast to.
pub(super) fn broadcast(first: usize, second: usize) -> Result<usize, String> {
    if first == second || first.min(second) == 1 {
        Ok(first.max(second))
    } else {
        Err(mismatch(first, second))
    }
}

/// The gradient of a value of the shape `own`, from that of its broadcast to `shape`.
pub(super) fn sum_to(
    mut gradient: Tensor<5>,
    mut shape: Vec<usize>,
    own: &[usize],
    dims: [usize; 5],
) -> Tensor<5> {
    while let Some(first) = (0..shape.len()).find(|&axis| shape[axis] != own[axis]) {
        let end = (first..shape.len()).find(|&axis| own[axis] > 1).unwrap_or(shape.len());
        let [outer, len, inner] =
            [0..first, first..end, end..shape.len()].map(|axes| shape[axes].iter().product());
        gradient = Resampling::new(outer, vec![AxisMap::sum(len)], inner, Reduction::Sum)
            .apply(gradient, [outer, 1, 1, 1, inner]);
        shape[first..end].fill(1);
    }
    gradient.reshape(dims)
}

/// What [`sum_to`] allocates besides its result, from so many values to so many.
pub(super) fn summing_bytes(call: &Call, [from, to]: [usize; 2]) -> usize {
    let terms = from / to;
    if terms == 1 {
        return 0;
    }
    let scratch =
        if call.kernels.is_on_gpu { from * FLOAT } else { resample::scratch_bytes(call.kernels.threads) };
    from / 2 * FLOAT + AxisMap::bytes(terms, 1, terms) + scratch
}

fn view(call: &Call, input: usize) -> Strided {
    Strided::broadcast(call.input_shape(input), &call.output_shape())
}

fn pair<T>(mut values: Vec<T>) -> [T; 2] {
    [values.remove(0), values.remove(0)]
}

impl Layer for Binary {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        inputs[0].iter().zip(inputs[1]).map(|(&left, &right)| broadcast(left, right)).collect()
    }

    fn reference(&self, inputs: Vec<Tensor<5>>, _: &[Tensor<1>], call: &Call) -> Tensor<5> {
        reference::combine(self.0, pair(inputs), &[view(call, 0), view(call, 1)], call.output_dims())
    }

    fn reference_bytes(&self, call: &Call) -> usize {
        let copies = match self.0 {
            Operation::Add | Operation::Subtract | Operation::Multiply => 1,
            Operation::Divide => 2,
            Operation::Max | Operation::Min | Operation::PRelu => 4,
        };
        copies * call.output_bytes()
    }

    fn forward(&self, inputs: Vec<Deferred>, _: &[Tensor<1>], call: &Call, _: &WeightCache) -> Tensor<5> {
        let values = pair(inputs).map(|input| input.raw);
        elementwise::combine(self.0, values, [view(call, 0), view(call, 1)], call.output_dims())
    }

    fn gradient_rule(&self, input: usize) -> GradientRule {
        match (self.0, input) {
            (Operation::Add | Operation::Subtract, _) => GradientRule::Linear,
            (Operation::Multiply, _) | (Operation::Divide, 0) => GradientRule::WithInput(1 - input),
            _ => GradientRule::WithInputs,
        }
    }

    fn input_gradient(
        &self,
        input: usize,
        mut operands: Vec<Tensor<5>>,
        _: &[Tensor<1>],
        call: &Call,
        _: &WeightCache,
    ) -> Tensor<5> {
        let (shape, sum) = (call.output_shape(), |terms| {
            sum_to(terms, call.output_shape(), &call.input_shape(input), call.input_dims(input))
        });
        match self.gradient_rule(input) {
            GradientRule::WithInput(other) => {
                let views = [Strided::broadcast(shape.clone(), &shape), view(call, other)];
                sum(elementwise::combine(self.0, pair(operands), views, call.output_dims()))
            }
            GradientRule::WithInputs => {
                let (gradient, views) = (operands.remove(0), [view(call, 0), view(call, 1)]);
                sum(elementwise::combined_gradient(self.0, input, gradient, pair(operands), views))
            }
            _ if (self.0, input) == (Operation::Subtract, 1) => {
                elementwise::apply(Function::Affine { scale: -1.0, shift: 0.0 }, sum(operands.remove(0)))
            }
            _ => sum(operands.remove(0)),
        }
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        let (input, len) =
            (if let Direction::InputGradient(input) = direction { input } else { 0 }, call.output_len());
        let mut cost = Cost::of_sweeps(self, call, len, 3);
        if call.input_len(input) == len {
            return cost.in_place(call);
        }
        if direction != Direction::Forward {
            let terms = if self.gradient_rule(input) == GradientRule::Linear { 0 } else { len * FLOAT };
            cost.scratch_bytes += terms + summing_bytes(call, [len, call.input_len(input)]);
        }
        cost
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        let op = match self.0 {
            Operation::Add => "Add",
            Operation::Subtract => "Sub",
            Operation::Multiply => "Mul",
            Operation::Divide => "Div",
            Operation::Max => "Max",
            Operation::Min => "Min",
            Operation::PRelu => "PRelu",
        };
        graph.op(op, &[&node.inputs[0], &node.inputs[1]])
    }
}
