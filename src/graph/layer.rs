//! What is known of a kind of layer.

use std::any::Any;
use std::fmt::Debug;

use burn::tensor::Tensor;

use super::onnx::OnnxNode;
use super::{Call, Reach, Saved, TensorSpec};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::conv::{WeightCache, WeightGradient};
use crate::ops::deferred::Deferred;
use crate::ops::elementwise;

/// The shape of one sample, or what is wrong with the inputs' shapes.
pub(crate) type Shape = Result<Vec<usize>, String>;

/// A function of each sample by itself.
pub(crate) trait Layer: Any + Debug + Send + Sync {
    /// Its entries of the state dictionary, where the zoo makes them.
    fn tensors(&self, _name: &str) -> Vec<TensorSpec> {
        Vec::new()
    }

    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        Ok(inputs[0].into())
    }

    /// On samples of these shapes.
    fn reach(&self, _inputs: &[&[usize]], _output: &[usize]) -> Reach {
        Reach::Same
    }

    /// Whether its output depends on more than its inputs and tensors.
    fn is_random(&self) -> bool {
        false
    }

    /// Whether its fused kernel applies the norm and activation of an `input` of this shape as it reads.
    fn reads_deferred(&self, _input: &[usize], _kernels: Kernels) -> bool {
        false
    }

    /// Whether the fused strategy has a kernel of its own for it. Otherwise it falls back to Burn's ops.
    fn has_kernel(&self, kernels: Kernels) -> bool {
        !kernels.is_on_gpu
    }

    /// The output by Burn's own ops, which autodiff can follow.
    fn reference(&self, inputs: Vec<Tensor<5>>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5>;

    /// The most bytes that [`reference`](Self::reference), or its backward pass, makes besides its result.
    fn reference_bytes(&self, _call: &Call) -> usize {
        0
    }

    /// What [`reference`](Self::reference) and its backward pass do to memory.
    fn dry_run(&self, tape: &mut Tape, name: &str, inputs: Vec<Value>, call: &Call) -> Value {
        let is_linear =
            |input| matches!(self.gradient_rule(input), GradientRule::Linear | GradientRule::Identity);
        let (saves_inputs, bytes) = (!(0..inputs.len()).all(is_linear), self.reference_bytes(call));
        let op = Op {
            shape: call.output_shape(),
            saves_inputs,
            saves: if saves_inputs { bytes } else { 0 },
            forward_scratch: bytes,
            backward_scratch: bytes + call.output_bytes(),
            ..Op::default()
        };
        tape.apply(name, inputs, op)
    }

    /// The output by the call's kernels.
    fn forward(
        &self,
        inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        _cache: &WeightCache,
    ) -> Tensor<5> {
        self.reference(inputs.into_iter().map(Deferred::activate).collect(), parameters, call)
    }

    /// The output by the fastest ops that autodiff can follow.
    fn tracked_forward(&self, inputs: Vec<Deferred>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        self.reference(inputs.into_iter().map(Deferred::activate).collect(), parameters, call)
    }

    fn gradient_rule(&self, input: usize) -> GradientRule;

    /// The gradient of one input, from the output's gradient and then whatever else its rule names.
    fn input_gradient(
        &self,
        _input: usize,
        mut operands: Vec<Tensor<5>>,
        _parameters: &[Tensor<1>],
        _call: &Call,
        _cache: &WeightCache,
    ) -> Tensor<5> {
        operands.remove(0)
    }

    /// The same from operands as they are held, for a layer that [reads them so](Self::reads_deferred).
    fn deferred_input_gradient(
        &self,
        input: usize,
        operands: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        self.input_gradient(
            input,
            operands.into_iter().map(Deferred::activate).collect(),
            parameters,
            call,
            cache,
        )
    }

    /// For each parameter, the gradient on this chunk. `sum` may hold a term back until a
    /// later chunk, but not past the last.
    fn parameter_gradients(
        &self,
        _gradient: Tensor<5>,
        _inputs: Vec<Deferred>,
        _parameters: &[Tensor<1>],
        _call: &Call,
        _sum: &mut WeightGradient,
    ) -> Vec<Option<Tensor<1>>> {
        Vec::new()
    }

    /// Of [`forward`](Self::forward), or of one of the gradients.
    fn cost(&self, direction: Direction, call: &Call) -> Cost;

    /// What PyTorch's autograd keeps of it, if that is not what its gradient rules name.
    fn saved_by_pytorch(&self) -> Option<Saved> {
        None
    }

    /// Adds it in eval mode, and returns its output.
    fn onnx(&self, graph: &mut OnnxGraph, node: &OnnxNode) -> Name;
}

/// What an input's gradient is computed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GradientRule {
    /// The input gets no gradient.
    Constant,
    /// It is the output's gradient.
    Identity,
    /// The output's gradient alone.
    Linear,
    /// The output's gradient, and this input.
    WithInput(usize),
    /// The output's gradient, and all inputs.
    WithInputs,
    /// The output's gradient, and the output.
    WithOutput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    InputGradient(usize),
    ParameterGradients,
}

/// Whose code runs, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kernels {
    /// Ours, or else Burn's own ops.
    pub(crate) is_fused: bool,
    pub(crate) is_on_gpu: bool,
    pub(crate) threads: usize,
}

impl Kernels {
    pub(crate) fn is_fused_on_cpu(self) -> bool {
        self.is_fused && !self.is_on_gpu
    }

    /// The [time](Cost::time) of one op of ours that reads and writes so many values in all.
    pub(crate) fn sweep_time(self, values: usize) -> f64 {
        // Waking the threads or launching a kernel, and then the memory's bandwidth.
        let [start, each] = if self.is_on_gpu { [1e8, 30.0] } else { [1e6, 16.0] };
        start + each * values as f64
    }

    /// The same for one of Burn's element-wise ops, which on the CPU leave all threads but one idle.
    pub(crate) fn serial_sweep_time(self, values: usize) -> f64 {
        self.sweep_time(values * if self.is_on_gpu { 1 } else { self.threads })
    }
}

/// What one call takes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    /// Multiply-adds by the layer's definition, or one operation for each value of an element-wise op.
    pub(crate) arithmetic: f64,
    /// An estimate, summed over the threads, in multiply-adds at the matmul's best rate.
    pub(crate) time: f64,
    /// What it allocates besides its result, and frees again.
    pub(crate) scratch_bytes: usize,
    /// On a GPU, the largest buffer of that scratch, if it has several.
    pub(crate) largest_buffer: Option<usize>,
    /// The part of the scratch that can serve the next chunk too: packed weights, or the sums of their gradient.
    pub(crate) lasting_bytes: usize,
    /// What making those takes, besides `time`.
    pub(crate) setup_time: f64,
    /// The operand whose buffer the result takes, unless someone else holds it.
    pub(crate) overwrites: Option<usize>,
}

impl Cost {
    /// Of an element-wise op with so many results.
    pub(crate) fn element_wise(len: usize, time: f64) -> Self {
        Self { arithmetic: len as f64, time, ..Self::default() }
    }

    /// Of an op that reads and writes `sweeps` values for each of `len`. On a GPU it is `layer`'s reference.
    pub(super) fn of_sweeps(layer: &dyn Layer, call: &Call, len: usize, sweeps: usize) -> Self {
        let cost = Self::element_wise(len, call.kernels.sweep_time(sweeps * len));
        match call.kernels.is_on_gpu {
            true => Self { time: 3.0 * cost.time, scratch_bytes: 2 * layer.reference_bytes(call), ..cost },
            false => Self { scratch_bytes: elementwise::scratch_bytes(call.kernels.threads), ..cost },
        }
    }

    /// With the result in the place of the first operand, unless Burn's ops make it.
    pub(super) fn in_place(self, call: &Call) -> Self {
        Self { overwrites: (!call.kernels.is_on_gpu).then_some(0), ..self }
    }
}
