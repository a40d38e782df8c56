//! The losses. Each is a weighted mean of terms, so a chunk gives a sum and a weight.

use std::fmt::Debug;
use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, log_softmax, sigmoid};

use super::{Call, Cost, Kernels, NormWork};
use crate::memory::gemm;
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::chamfer;
use crate::ops::deferred::{self, Deferred};
use crate::size::FLOAT;

/// Only its first input gets a gradient.
pub(crate) trait Loss: Debug + Send + Sync {
    /// In `summary`.
    fn name(&self) -> &'static str;

    fn allows_slabs(&self) -> bool {
        false
    }

    /// Whether a sample's term depends on the others' outputs. It then has one input, and its calls are on the whole batch.
    fn ties_samples(&self) -> bool {
        false
    }

    /// Whether its fused form applies its input's norm and activation as it reads.
    fn reads_deferred(&self) -> bool {
        false
    }

    /// As [`Layer::has_kernel`](super::Layer::has_kernel).
    fn has_kernel(&self) -> bool {
        true
    }

    /// The sum of the terms and the sum of their weights, by Burn's own ops.
    fn reference(&self, inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2];

    /// What [`reference`](Self::reference) and its backward pass do to memory.
    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value;

    /// The same two sums over the slices `own` among those at hand, and the first sum's gradient on all slices.
    fn with_gradient(
        &self,
        inputs: Vec<Deferred>,
        own: Range<usize>,
        call: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>);

    /// What that gradient is still to be multiplied by. A backward pass is linear, so this waits until its end.
    fn gradient_factor(&self) -> f64 {
        1.0
    }

    /// Of [`with_gradient`](Self::with_gradient).
    fn cost(&self, call: &Call) -> Cost;
}

/// The weight of a term for each value of `tensor`.
fn count(tensor: &Tensor<5>) -> Tensor<1> {
    Tensor::full([1], tensor.shape().num_elements() as f32, &tensor.device().without_autodiff())
}

/// Of a tensor with the first input's slices.
fn own_slices(tensor: Tensor<5>, own: Range<usize>, call: &Call) -> Tensor<5> {
    if own.len() == call.inputs[0].len { tensor } else { tensor.slice_dim(call.inputs[0].axis(), own) }
}

/// Of so many of Burn's ops on the first input, with so many copies of it besides the gradient.
fn plain_cost(call: &Call, ops: usize, copies: usize) -> Cost {
    let len = call.input_len(0);
    Cost {
        scratch_bytes: copies * len * FLOAT,
        ..Cost::element_wise(len, ops as f64 * call.kernels.serial_sweep_time(len))
    }
}

/// `log(1 + exp(sign * logit))`.
#[derive(Debug)]
pub(crate) struct Softplus {
    pub(crate) sign: f32,
}

impl Loss for Softplus {
    fn name(&self) -> &'static str {
        "softplus"
    }

    fn has_kernel(&self) -> bool {
        false
    }

    /// In a form that neither overflows nor loses its slope at zero.
    fn reference(&self, mut inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2] {
        let weight = count(&inputs[0]);
        [-log_sigmoid(inputs.remove(0) * -self.sign).sum(), weight]
    }

    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value {
        tape.apply(self.name(), inputs, Op { shape: vec![1], ..Op::default() })
    }

    fn with_gradient(
        &self,
        mut inputs: Vec<Deferred>,
        _: Range<usize>,
        _: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>) {
        let logits = inputs.remove(0).raw;
        (self.reference(vec![logits.clone()]), sigmoid(logits * self.sign) * self.sign)
    }

    fn cost(&self, call: &Call) -> Cost {
        plain_cost(call, 30, 1)
    }
}

/// Of an output and a target.
#[derive(Debug)]
pub(crate) struct SquaredError;

impl SquaredError {
    /// One f32 sum of millions of terms would round too much.
    fn sum(differences: Tensor<5>) -> Tensor<1> {
        differences.square().flatten::<3>(2, 4).sum_dim(2).sum()
    }
}

impl Loss for SquaredError {
    fn name(&self) -> &'static str {
        "squared_error"
    }

    fn allows_slabs(&self) -> bool {
        true
    }

    fn reads_deferred(&self) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2] {
        let weight = count(&inputs[0]);
        [Self::sum(inputs.remove(0) - inputs.remove(0)), weight]
    }

    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value {
        let copy = if inputs[0].is_tracked() { inputs[0].bytes() } else { 0 };
        tape.apply(
            self.name(),
            inputs,
            Op { shape: vec![1], saves: copy, backward_scratch: copy, ..Op::default() },
        )
    }

    fn with_gradient(
        &self,
        mut inputs: Vec<Deferred>,
        own: Range<usize>,
        call: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>) {
        let (output, target) = (inputs.remove(0), inputs.remove(0).raw);
        let differences = if call.kernels.is_fused { output.minus(target) } else { output.raw - target };
        let counted = own_slices(differences.clone(), own, call);
        let (weight, rows) = (count(&counted), counted.dims()[..4].iter().product::<usize>());
        if !call.kernels.is_fused {
            return ([Self::sum(counted), weight], differences);
        }
        #[cfg(feature = "gpu")]
        if call.kernels.is_on_gpu {
            return (
                [crate::ops::gpu::update::sum_of_squares(vec![counted.flatten(0, 4)]), weight],
                differences,
            );
        }
        let [mean, squares] = deferred::moments(counted);
        ([(squares + mean.square() * rows as f64).sum(), weight], differences)
    }

    fn gradient_factor(&self) -> f64 {
        2.0
    }

    fn cost(&self, call: &Call) -> Cost {
        let (len, kernels) = (call.input_len(0), call.kernels);
        if !kernels.is_fused {
            return Cost { overwrites: Some(0), ..plain_cost(call, 4, 1) };
        }
        let scratch_bytes = NormWork::Moments.cost(call.input_dims(0), kernels).scratch_bytes;
        Cost { scratch_bytes, overwrites: Some(1), ..Cost::element_wise(len, kernels.sweep_time(3 * len)) }
    }
}

/// Of logits and each position's label. A label of -1 adds nothing.
#[derive(Debug)]
pub(crate) struct CrossEntropy {
    pub(crate) class_weights: Vec<f64>,
}

impl CrossEntropy {
    /// `[positions, classes]`: the logarithms of the probabilities, and each position's weight at its label.
    fn terms(&self, logits: Tensor<5>, labels: Tensor<5>) -> [Tensor<2>; 2] {
        let (logits, labels) = (logits.flatten::<2>(0, 3), labels.reshape([-1, 1]));
        let classes = Tensor::arange(0..logits.dims()[1] as i64, &labels.device()).float().unsqueeze::<2>();
        let weights = Tensor::<1>::from_floats(&self.class_weights[..], &labels.device()).unsqueeze::<2>();
        [log_softmax(logits, 1), (labels - classes).equal_elem(0.0).float() * weights]
    }

    fn sums([logarithms, targets]: [Tensor<2>; 2]) -> [Tensor<1>; 2] {
        [-(logarithms * targets.clone()).sum(), targets.sum()]
    }
}

impl Loss for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn has_kernel(&self) -> bool {
        false
    }

    fn allows_slabs(&self) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2] {
        Self::sums(self.terms(inputs.remove(0), inputs.remove(0)))
    }

    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value {
        let logits = inputs[0].bytes();
        let op = Op {
            shape: vec![1],
            saves: 3 * logits,
            forward_scratch: 2 * logits,
            backward_scratch: 2 * logits,
            ..Op::default()
        };
        tape.apply(self.name(), inputs, op)
    }

    fn with_gradient(
        &self,
        mut inputs: Vec<Deferred>,
        own: Range<usize>,
        call: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>) {
        let (dims, terms) = (call.input_dims(0), self.terms(inputs.remove(0).raw, inputs.remove(0).raw));
        let counted = |terms: Tensor<2>| own_slices(terms.reshape(dims), own.clone(), call).flatten(0, 3);
        let (sums, [logarithms, targets]) = (Self::sums(terms.clone().map(counted)), terms);
        (sums, (logarithms.exp() * targets.clone().sum_dim(1) - targets).reshape(dims))
    }

    fn cost(&self, call: &Call) -> Cost {
        plain_cost(call, 50, 3)
    }
}

/// Of all values of its one input.
#[derive(Debug)]
pub(crate) struct Mean {
    /// In `summary`: that of the loss whose terms the values are.
    pub(crate) name: &'static str,
}

impl Loss for Mean {
    fn name(&self) -> &'static str {
        self.name
    }

    fn allows_slabs(&self) -> bool {
        true
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2] {
        let weight = count(&inputs[0]);
        [inputs.remove(0).flatten::<3>(2, 4).sum_dim(2).sum(), weight]
    }

    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value {
        let backward_scratch = inputs[0].bytes();
        tape.apply(self.name, inputs, Op { shape: vec![1], backward_scratch, ..Op::default() })
    }

    fn with_gradient(
        &self,
        mut inputs: Vec<Deferred>,
        own: Range<usize>,
        call: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>) {
        let terms = inputs.remove(0).raw;
        let ones = Tensor::full(terms.dims(), 1.0, &terms.device());
        let counted = own_slices(terms, own, call);
        let (weight, rows) = (count(&counted), counted.dims()[..4].iter().product::<usize>());
        let [means, _] = deferred::moments(counted);
        ([means.sum() * rows as f64, weight], ones)
    }

    fn cost(&self, call: &Call) -> Cost {
        Cost {
            scratch_bytes: NormWork::Moments
                .cost(call.input_dims(0), Kernels { is_fused: true, ..call.kernels })
                .scratch_bytes,
            ..plain_cost(call, 2, 0)
        }
    }
}

/// Between an output's points and a target's, each `[points, dimensions]`.
#[derive(Debug)]
pub(crate) struct Chamfer;

impl Chamfer {
    /// The sum over the samples, and their number.
    fn sums(distances: Tensor<1>) -> [Tensor<1>; 2] {
        let weight = count(&distances.clone().unsqueeze());
        [distances.sum(), weight]
    }
}

impl Loss for Chamfer {
    fn name(&self) -> &'static str {
        "chamfer"
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2] {
        Self::sums(chamfer::reference(inputs.remove(0).flatten(0, 2), inputs.remove(0).flatten(0, 2)))
    }

    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value {
        let (points, pairs) = (
            inputs[0].bytes() + inputs[1].bytes(),
            inputs[0].bytes() / inputs[0].width() * inputs[1].shape[1],
        );
        let op = Op {
            shape: vec![1],
            saves: 4 * points,
            forward_scratch: 2 * pairs + 4 * points,
            backward_scratch: 4 * points,
            ..Op::default()
        };
        tape.apply(self.name(), inputs, op)
    }

    fn with_gradient(
        &self,
        mut inputs: Vec<Deferred>,
        _: Range<usize>,
        call: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>) {
        let output = inputs.remove(0).raw.flatten(0, 2).autodiff().require_grad();
        let [sum, weight] =
            Self::sums(chamfer::fused(output.clone(), inputs.remove(0).raw.flatten(0, 2).autodiff()));
        let gradient = output.grad_remove(&mut sum.backward()).expect("the distance depends on the output");
        ([sum.without_autodiff(), weight], gradient.reshape(call.input_dims(0)))
    }

    fn cost(&self, call: &Call) -> Cost {
        let ([sets, .., points, dimensions], others) = (call.input_dims(0), call.inputs[1].len);
        let (pairs, values) = (sets * points * others, call.input_len(0) + call.input_len(1));
        let scratch_bytes = match dimensions > chamfer::MAX_DIMENSIONS {
            true => (2 * pairs + 8 * values) * FLOAT + gemm::residue(call.kernels.threads),
            false => {
                2 * values * FLOAT + chamfer::scratch_bytes(sets, points.max(others), call.kernels.threads)
            }
        };
        Cost { scratch_bytes, ..Cost::element_wise(pairs * dimensions, 4.0 * (pairs * dimensions) as f64) }
    }
}
