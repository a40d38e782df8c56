//! A convolution whose channels are in groups.
//!
//! A depthwise one has a kernel of its own. Any other runs as dense convolutions on bundles of channels. Narrow groups
//! would leave the vectors half empty, so several share a bundle, whose weight is zero between them.

use std::ops::Range;

use burn::tensor::Tensor;

use super::onnx::OnnxNode;
use super::{Call, Conv, Cost, Direction, GradientRule, Kernels, Layer, Reach, Saved, Shape};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::{Product, WeightCache, WeightGradient};
use crate::ops::deferred::Deferred;
use crate::ops::gather::gather;
use crate::ops::kernel::PAD;
use crate::size::FLOAT;

const CHANNELS: usize = 4;

#[derive(Debug)]
pub(crate) struct GroupedConv {
    /// With the channels of all groups.
    pub(super) whole: Conv,
    groups: usize,
    /// With those of one bundle.
    dense: Conv,
    bundles: usize,
}

impl GroupedConv {
    /// `groups` divides both of the channels.
    pub(crate) fn new(whole: Conv, groups: usize) -> Self {
        let narrower = whole.channels[0].min(whole.channels[1]);
        let bundles =
            (1..=groups.min(narrower / PAD)).rfind(|&bundles| groups.is_multiple_of(bundles)).unwrap_or(1);
        Self {
            whole,
            groups,
            dense: Conv { channels: whole.channels.map(|all| all / bundles), ..whole },
            bundles,
        }
    }

    /// Itself as one convolution, if these kernels have that.
    fn depthwise(&self, kernels: Kernels) -> Option<Conv> {
        let has_kernel = self.whole.channels == [self.groups; 2] && kernels.is_fused;
        has_kernel.then_some(Conv { is_depthwise: true, ..self.whole })
    }

    /// A bundle's channels of the input, or of the output.
    fn channels(&self, side: usize, bundle: usize) -> Range<usize> {
        bundle * self.dense.channels[side]..(bundle + 1) * self.dense.channels[side]
    }

    /// Ones on the diagonal of a dense weight, which is `[groups, rows of a group, groups, values of a row]`.
    fn diagonal(&self, like: &Tensor<1>) -> (Tensor<4>, [usize; 2]) {
        let (count, rows) =
            (self.groups / self.bundles, self.whole.channels[usize::from(!self.whole.is_transposed)]);
        let ones = Tensor::<2>::eye(count, &like.device().without_autodiff()).reshape([count, 1, count, 1]);
        (ones, [rows / self.groups, like.dims()[0] / rows])
    }

    /// A bundle's dense weight, and any bias.
    fn parameters(&self, all: &[Tensor<1>], bundle: usize) -> Vec<Tensor<1>> {
        let (diagonal, [rows, width]) = self.diagonal(&all[0]);
        let own = all[0]
            .clone()
            .reshape([self.bundles, self.groups / self.bundles, rows, width])
            .narrow(0, bundle, 1);
        let weight = own.reshape([self.groups / self.bundles, rows, 1, width]) * diagonal;
        let bias = all.get(1).map(|bias| bias.clone().slice(self.channels(1, bundle)));
        [weight.flatten(0, 3)].into_iter().chain(bias).collect()
    }

    fn part(&self, values: &Tensor<5>, side: usize, bundle: usize) -> Tensor<5> {
        gather(vec![(values.clone(), self.channels(side, bundle))], CHANNELS)
    }

    /// What `compute` makes of each bundle, side by side.
    fn joined(&self, side: usize, compute: impl Fn(usize) -> Tensor<5>) -> Tensor<5> {
        gather(
            (0..self.bundles).map(|bundle| (compute(bundle), 0..self.dense.channels[side])).collect(),
            CHANNELS,
        )
    }
}

impl Layer for GroupedConv {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        self.whole.shape(inputs)
    }

    fn reach(&self, inputs: &[&[usize]], output: &[usize]) -> Reach {
        self.whole.reach(inputs, output)
    }

    fn reads_deferred(&self, _: &[usize], kernels: Kernels) -> bool {
        self.depthwise(kernels).is_some()
    }

    fn has_kernel(&self, _: Kernels) -> bool {
        true
    }

    fn reference(&self, inputs: Vec<Tensor<5>>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        let of_bundle = |bundle| {
            let input = inputs[0].clone().slice_dim(CHANNELS, self.channels(0, bundle));
            self.dense.reference(vec![input], &self.parameters(parameters, bundle), call)
        };
        Tensor::cat((0..self.bundles).map(of_bundle).collect(), CHANNELS)
    }

    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        let geometry = self.dense.geometry(call);
        let scratch = |product| self.dense.reference_scratch(&geometry, product, tape.threads);
        let (input_bytes, dense_weights) = (inputs[0].bytes(), self.bundles * geometry.weights());
        let op = Op {
            shape: call.output_shape(),
            parameters: dense_weights * self.bundles / self.groups
                + if self.whole.has_bias { self.whole.channels[1] } else { 0 },
            saves_inputs: true,
            saves: dense_weights * FLOAT,
            forward_scratch: call.output_bytes() + scratch(Product::Output),
            backward_scratch: 2 * input_bytes
                + scratch(Product::InputGradient).max(scratch(Product::WeightGradient)),
            ..Op::default()
        };
        tape.apply(name, inputs, op)
    }

    fn forward(
        &self,
        inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        if let Some(depthwise) = self.depthwise(call.kernels) {
            return depthwise.forward(inputs, parameters, call, cache);
        }
        self.joined(1, |bundle| {
            let input = self.part(&inputs[0].raw, 0, bundle).into();
            self.dense.forward(
                vec![input],
                &self.parameters(parameters, bundle),
                call,
                &WeightCache::default(),
            )
        })
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Linear
    }

    fn input_gradient(
        &self,
        _: usize,
        operands: Vec<Tensor<5>>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        if let Some(depthwise) = self.depthwise(call.kernels) {
            return depthwise.input_gradient(0, operands, parameters, call, cache);
        }
        self.joined(0, |bundle| {
            let gradient = vec![self.part(&operands[0], 1, bundle)];
            self.dense.input_gradient(
                0,
                gradient,
                &self.parameters(parameters, bundle),
                call,
                &WeightCache::default(),
            )
        })
    }

    fn parameter_gradients(
        &self,
        gradient: Tensor<5>,
        inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        sum: &mut WeightGradient,
    ) -> Vec<Option<Tensor<1>>> {
        if let Some(depthwise) = self.depthwise(call.kernels) {
            return depthwise.parameter_gradients(gradient, inputs, parameters, call, sum);
        }
        let (call, (diagonal, [rows, width])) =
            (&Call { is_last: true, ..call.clone() }, self.diagonal(&parameters[0]));
        let (count, mut of_weight, mut of_bias) = (self.groups / self.bundles, Vec::new(), Vec::new());
        for bundle in 0..self.bundles {
            let input = vec![self.part(&inputs[0].raw, 0, bundle).into()];
            let own = self.parameters(parameters, bundle);
            let mut found =
                self.dense.parameter_gradients(self.part(&gradient, 1, bundle), input, &own, call, sum);
            let dense = found
                .remove(0)
                .expect("the last chunk finishes the sum")
                .reshape([count, rows, count, width]);
            of_weight.push((dense * diagonal.clone()).sum_dim(2).flatten(0, 3));
            of_bias.extend(found.remove(0));
        }
        vec![Some(Tensor::cat(of_weight, 0)), self.whole.has_bias.then(|| Tensor::cat(of_bias, 0))]
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        if let Some(depthwise) = self.depthwise(call.kernels) {
            return depthwise.cost(direction, call);
        }
        let (one, weights) = (self.dense.cost(direction, call), self.dense.geometry(call).weights());
        let (inputs, outputs, bundles) = (call.input_len(0), call.output_len(), self.bundles as f64);
        let held = match direction {
            Direction::Forward => outputs + inputs / self.bundles,
            Direction::InputGradient(_) => inputs + outputs / self.bundles,
            Direction::ParameterGradients => {
                (inputs + outputs) / self.bundles + weights * self.bundles.pow(2) / self.groups
            }
        };
        let copying = 6.0 * call.kernels.sweep_time((inputs + outputs) / self.bundles);
        Cost {
            arithmetic: one.arithmetic * bundles * bundles / self.groups as f64,
            time: bundles * (one.time + one.setup_time + copying),
            scratch_bytes: one.scratch_bytes + (held + 3 * weights) * FLOAT,
            ..Cost::default()
        }
    }

    fn saved_by_pytorch(&self) -> Option<Saved> {
        Some(Saved::INPUTS)
    }

    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name {
        self.whole.onnx_in_groups(graph, node, self.groups)
    }
}
