//! Pooling, upsampling, padding, slicing and reductions: a rule for each of some axes, and a sum or a max.

mod onnx;
mod rule;

use burn::tensor::Tensor;
pub(crate) use rule::{Divisor, Padding, Rule, Size};

use super::onnx::OnnxNode;
use super::{Call, Cost, Direction, GradientRule, Kernels, Layer, Reach, Reduction, Saved, Shape};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::memory::gpu;
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::WeightCache;
use crate::ops::deferred::{Deferred, lanes_bytes};
use crate::ops::gpu_layout::padded_len;
use crate::ops::resample::{self, AxisMap, Resampling, reference};
use crate::size::FLOAT;

#[derive(Debug)]
pub(crate) struct Resample {
    /// Each with its axis of a sample, in order. They lie within three neighbouring axes.
    pub(super) rules: Vec<(usize, Rule)>,
    pub(super) reduction: Reduction,
}

impl Resample {
    fn rule(&self, axis: usize) -> Option<Rule> {
        self.rules.iter().find(|(own, _)| *own == axis).map(|(_, rule)| *rule)
    }

    /// Whether it is the max over all points of an `input` of `[points, channels]`.
    pub(super) fn is_max_over_points(&self, input: &[usize]) -> bool {
        let covers = match self.rules[..] {
            [(0, Rule::Reduce { .. } | Rule::Adaptive(1))] => true,
            [(0, Rule::Pool { window, .. })] => {
                (window.kernel, window.span(), window.padding) == (input[0], input[0], [0; 2])
            }
            _ => false,
        };
        covers && self.reduction == Reduction::Max && input.len() == 2
    }

    fn resampling(&self, call: &Call) -> Resampling {
        let (first, last, input) = (self.rules[0].0, self.rules[self.rules.len() - 1].0, call.inputs[0]);
        let map = |axis: usize| {
            let len = input.whole[axis];
            let (inputs, outputs) = if axis == 0 {
                (input.slices(), call.output.slices())
            } else {
                (0..len, 0..call.output.whole[axis])
            };
            match self.rule(axis) {
                Some(rule) => AxisMap::new(inputs, outputs, |output, add| rule.taps(len, output, add)),
                None => AxisMap::identity(len),
            }
        };
        let (outer, inner) =
            (call.input_shape(0)[..=first].iter().product(), input.whole[last + 1..].iter().product());
        Resampling::new(outer, (first..=last).map(map).collect(), inner, self.reduction)
    }

    /// The reference unfolds one axis at a time, from the last. For each, the outputs and the taps of one.
    fn reference_steps(&self, call: &Call) -> Vec<(usize, usize)> {
        let (mut len, mut steps) = (call.input_len(0), Vec::new());
        for &(axis, rule) in self.rules.iter().rev() {
            let (before, after) = (call.input_shape(0)[axis + 1], call.output_shape()[axis + 1]);
            len = len / before * after;
            steps.push((len, rule.width(before).min(before)));
        }
        steps
    }

    /// The taps of one output, as far as their slices are at hand.
    fn taps(&self, call: &Call) -> usize {
        let input = call.inputs[0];
        let width = |&(axis, rule): &(usize, Rule)| {
            rule.width(input.whole[axis]).min(if axis == 0 { input.len } else { usize::MAX })
        };
        self.rules.iter().map(width).product()
    }

    /// This and the next are of a call that moves so many `values`, and leave out the maps.
    fn cost_on_cpu(&self, call: &Call, values: usize) -> Cost {
        // Without an inner axis there are no vectors.
        let (is_scalar, threads) = (self.rule(call.output.whole.len() - 1).is_some(), call.kernels.threads);
        let mut cost = Cost::of_sweeps(self, call, values, if is_scalar { 6 } else { 1 });
        cost.scratch_bytes += resample::scratch_bytes(threads) + lanes_bytes(call.inputs[0].channels());
        if self.reduction == Reduction::Max {
            cost.scratch_bytes += 2 * threads * self.taps(call) * size_of::<usize>();
        }
        cost
    }

    fn cost_on_gpu(&self, direction: Direction, call: &Call, values: usize) -> Cost {
        let (input, output) = (call.input_shape(0), call.output_shape());
        let readers = self
            .rules
            .iter()
            .map(|&(axis, rule)| rule.readers(call.inputs[0].whole[axis]).min(output[axis + 1]));
        let forward = gpu::dense_copy(&input) + gpu::resampling(self.taps(call), call.output_len());
        let backward = gpu::dense_copy(&output) + gpu::resampling(readers.product(), call.input_len(0));
        let (launches, scratch_bytes) = match (direction, self.reduction) {
            (Direction::Forward, _) => (1.0, forward),
            (_, Reduction::Sum) => (1.0, backward),
            // With each output's winner.
            (_, Reduction::Max) => (2.0, forward + call.output_bytes() + backward),
            (_, Reduction::SharedMax) => {
                (4.0, forward + 3 * (padded_len(&input) + padded_len(&output)) * FLOAT)
            }
        };
        Cost { time: launches * call.kernels.sweep_time(values), scratch_bytes, ..Cost::default() }
    }
}

impl Layer for Resample {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        let mut shape = inputs[0].to_vec();
        for &(axis, rule) in &self.rules {
            shape[axis] = rule.output_len(shape[axis])?;
        }
        Ok(shape)
    }

    fn reach(&self, inputs: &[&[usize]], _: &[usize]) -> Reach {
        self.rule(0).map_or(Reach::Same, |rule| rule.reach(inputs[0][0], self.reduction == Reduction::Sum))
    }

    fn reads_deferred(&self, input: &[usize], kernels: Kernels) -> bool {
        let inner = &input[self.rules[self.rules.len() - 1].0 + 1..];
        let &[channels] = inner else { return false };
        Resampling::is_max_pool(
            self.reduction,
            input.iter().product::<usize>() / channels,
            channels,
            kernels.is_on_gpu,
        )
    }

    fn has_kernel(&self, _: Kernels) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>, _: &[Tensor<1>], call: &Call) -> Tensor<5> {
        reference::apply(&self.resampling(call), inputs.remove(0), call.output_dims())
    }

    fn reference_bytes(&self, call: &Call) -> usize {
        if self.is_max_over_points(call.inputs[0].whole) {
            // Nothing is unfolded.
            return 0;
        }
        let unfolded = self.reference_steps(call).into_iter().map(|(outputs, taps)| outputs * taps).max();
        (if self.reduction == Reduction::SharedMax { 4 } else { 2 }) * unfolded.unwrap_or(0) * FLOAT
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        let (bytes, shape) = (self.reference_bytes(call), call.output_shape());
        let saves = match self.reduction {
            Reduction::Sum => 0,
            Reduction::Max => {
                self.reference_steps(call).iter().map(|(outputs, _)| outputs * size_of::<i64>()).sum()
            }
            Reduction::SharedMax => bytes,
        };
        // A max scatters its gradient into zeros, which Flex makes twice over.
        let backward_scratch = bytes.max(if saves > 0 { inputs[0].bytes() } else { 0 }) + call.output_bytes();
        tape.apply(
            name,
            inputs,
            Op { shape, saves, forward_scratch: bytes, backward_scratch, ..Op::default() },
        )
    }

    fn forward(&self, mut inputs: Vec<Deferred>, _: &[Tensor<1>], call: &Call, _: &WeightCache) -> Tensor<5> {
        self.resampling(call).apply(inputs.remove(0), call.output_dims())
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        if self.reduction == Reduction::Sum { GradientRule::Linear } else { GradientRule::WithInput(0) }
    }

    fn input_gradient(
        &self,
        input: usize,
        operands: Vec<Tensor<5>>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        self.deferred_input_gradient(
            input,
            operands.into_iter().map(Deferred::from).collect(),
            parameters,
            call,
            cache,
        )
    }

    fn deferred_input_gradient(
        &self,
        _: usize,
        mut operands: Vec<Deferred>,
        _: &[Tensor<1>],
        call: &Call,
        _: &WeightCache,
    ) -> Tensor<5> {
        self.resampling(call).input_gradient(operands.remove(0).raw, operands.pop(), call.input_dims(0))
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        let terms = call.output_len() * self.taps(call);
        let sweeps = call.input_len(0)
            + call.output_len()
            + terms / if direction == Direction::Forward { 3 } else { 1 };
        let mut cost = match call.kernels.is_on_gpu {
            true => self.cost_on_gpu(direction, call, sweeps),
            false => self.cost_on_cpu(call, sweeps),
        };
        for (axis, (&before, &after)) in
            call.inputs[0].whole.iter().zip(call.output.whole).enumerate().skip(self.rules[0].0).take(3)
        {
            cost.scratch_bytes +=
                AxisMap::bytes(before, after, after * self.rule(axis).map_or(1, |rule| rule.width(before)));
        }
        Cost { arithmetic: terms as f64, ..cost }
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        let indices = Saved { extra_bytes: size_of::<i64>(), ..Saved::NOTHING };
        Some(match (self.rules[0].1, self.reduction) {
            (Rule::Reduce { .. }, Reduction::Max) => indices,
            (_, Reduction::Max) => Saved { inputs: true, ..indices },
            (Rule::Pool { .. } | Rule::Adaptive(2..), _) | (_, Reduction::SharedMax) => Saved::INPUTS,
            (Rule::Pad { padding: Padding::Reflect | Padding::Replicate, .. }, _) => Saved::INPUTS,
            (Rule::Slice { .. } | Rule::Part { .. }, _) => Saved::VIEW,
            _ => Saved::NOTHING,
        })
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        let on_axis = |value: Name, &(axis, rule): &(usize, Rule)| {
            onnx::add(graph, node, &value, axis, rule, self.reduction)
        };
        self.rules.iter().fold(node.inputs[0].clone(), on_axis)
    }
}
