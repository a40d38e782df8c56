//! Dropout, whose mask depends on the step, the node and the sample, and on no chunk.

use burn::tensor::Tensor;

use super::onnx::OnnxNode;
use super::{Call, Cost, Direction, Extent, GradientRule, Layer, Operation, Saved};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::WeightCache;
use crate::ops::deferred::Deferred;
use crate::ops::elementwise::{self, Mask, Strided, reference};
use crate::size::FLOAT;

#[derive(Debug)]
pub(crate) struct Dropout {
    /// Of dropping a value.
    pub(crate) probability: f32,
    /// The axes along which all values share one draw.
    pub(crate) shared: Vec<usize>,
}

impl Dropout {
    /// The shape of a sample's mask.
    fn mask_shape(&self, call: &Call) -> Vec<usize> {
        let mut shape = call.output.whole.to_vec();
        self.shared.iter().for_each(|&axis| shape[axis] = 1);
        shape
    }

    fn mask_bytes(&self, call: &Call) -> usize {
        let slices = if self.shared.contains(&0) { 1 } else { call.output.len };
        call.samples * slices * self.mask_shape(call)[1..].iter().product::<usize>() * FLOAT
    }

    /// `multiply` gets the values with their factors, and how to read both.
    fn apply(
        &self,
        values: Tensor<5>,
        call: &Call,
        multiply: impl Fn([Tensor<5>; 2], [Strided; 2]) -> Tensor<5>,
    ) -> Tensor<5> {
        let Some(key) = call.dropout else { return values };
        let (whole, shape) = (&self.mask_shape(call), call.output_shape());
        let own = if self.shared.contains(&0) { Extent::all(whole) } else { Extent { whole, ..call.output } };
        let first = (call.first_sample * whole[0] + own.start) * whole[1..].iter().product::<usize>();
        let (mask, device) =
            (Mask { key, first, probability: self.probability }, values.device().without_autodiff());
        let factors = mask.factors(self.mask_bytes(call) / FLOAT, &device).reshape(own.dims(call.samples));
        multiply(
            [values, factors],
            [Strided::broadcast(shape.clone(), &shape), Strided::broadcast(own.shape(call.samples), &shape)],
        )
    }

    fn fused(&self, values: Tensor<5>, call: &Call) -> Tensor<5> {
        self.apply(values, call, |values, views| {
            elementwise::combine(Operation::Multiply, values, views, call.output_dims())
        })
    }
}

impl Layer for Dropout {
    fn is_random(&self) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], call: &Call) -> Tensor<5> {
        self.apply(inputs.remove(0), call, |values, views| {
            reference::combine(Operation::Multiply, values, &views, call.output_dims())
        })
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        tape.apply(
            name,
            inputs,
            Op { shape: call.output_shape(), saves: self.mask_bytes(call), ..Op::default() },
        )
    }

    fn forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], call: &Call, _: &WeightCache) -> Tensor<5> {
        self.fused(inputs.remove(0).raw, call)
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
        self.fused(operands.remove(0), call)
    }

    fn cost(&self, _: Direction, call: &Call) -> Cost {
        let mut cost =
            Cost::of_sweeps(self, call, call.output_len(), if self.shared.is_empty() { 8 } else { 2 })
                .in_place(call);
        cost.scratch_bytes += self.mask_bytes(call);
        cost
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        Some(Saved { extra_bytes: if self.shared.is_empty() { FLOAT } else { 0 }, ..Saved::NOTHING })
    }

    fn onnx(&self, _: &mut OnnxGraph, node: &OnnxNode) -> Name {
        node.inputs[0].clone()
    }
}
