//! BatchNorm, and the activation that runs with it.

use std::collections::HashSet;

use burn::tensor::Tensor;
use burn::tensor::module::batch_norm_train;

use super::{Activation, Cost, Graph, Init, Kernels, Node, NodeId, Role, TensorSpec};
use crate::memory::tape::{InputGradients, Op, Tape, Value};
use crate::ops::deferred::{self, Deferred, NormAct, reference};
#[cfg(feature = "gpu")]
use crate::ops::gpu::norm::{Formula, blend, per_channel};
use crate::ops::gpu_layout::sum_bytes;
use crate::size::FLOAT;

/// With PyTorch's rules. Its tensors are the weight, the bias, the running mean and variance, and the counter, as
/// far as it has them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchNorm {
    pub(crate) channels: usize,
    pub(crate) epsilon: f64,
    pub(crate) initial_gamma: f32,
    pub(crate) has_weight: bool,
    pub(crate) has_bias: bool,
    pub(crate) statistics: Statistics,
}

/// Which mean and variance a norm uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Statistics {
    /// The batch's in training, and else the running ones, in which each batch has a share of `momentum`.
    Tracked { momentum: f64 },
    /// Always the running ones.
    Frozen,
    /// Always the batch's.
    Untracked,
}

impl Graph {
    /// The fewest values that one sample gives a channel of a norm that goes by the batch, on the way to `end`.
    pub(crate) fn normalised_values(&self, end: NodeId, arrays: &[Vec<usize>]) -> usize {
        let mut fewest = usize::MAX;
        for (node, shape) in self.nodes.iter().zip(self.shapes(end, arrays)) {
            if let (super::Op::Norm(norm), [space @ .., _]) = (&node.op, &shape[..])
                && norm.uses_batch(true)
            {
                fewest = fewest.min(space.iter().product());
            }
        }
        fewest
    }

    /// How many of its norms keep their running statistics in training.
    pub(crate) fn frozen_norms(&self) -> usize {
        let is_frozen =
            |node: &&Node| matches!(node.op, super::Op::Norm(norm) if norm.statistics == Statistics::Frozen);
        self.nodes.iter().filter(is_frozen).map(|node| &node.tensors).collect::<HashSet<_>>().len()
    }
}

/// Of one norm on the whole batch. The variance is biased.
#[derive(Clone, Debug)]
pub(crate) struct BatchStatistics {
    /// Values in each channel.
    pub(crate) count: usize,
    pub(crate) mean: Tensor<1>,
    pub(crate) variance: Tensor<1>,
}

/// Whether a GPU's [`Formula`] may take it. Those have no gradient.
#[cfg(feature = "gpu")]
fn is_fusable(tensor: &Tensor<1>) -> bool {
    crate::ops::is_on_gpu(&tensor.device()) && !tensor.device().is_autodiff()
}

impl BatchStatistics {
    /// The running mean, the running variance and the counter after this batch.
    pub(crate) fn blended(&self, [mean, variance, batches]: [Tensor<1>; 3], momentum: f64) -> [Tensor<1>; 3] {
        let unbias = self.count as f64 / (self.count as f64 - 1.0);
        #[cfg(feature = "gpu")]
        if is_fusable(&mean) {
            let shares = [1.0 - momentum, momentum, momentum * unbias];
            return blend([mean, variance, batches], [&self.mean, &self.variance], shares);
        }
        let unbiased = self.variance.clone() * unbias;
        let mix = |old: Tensor<1>, new: Tensor<1>| old * (1.0 - momentum) + new * momentum;
        [mix(mean, self.mean.clone()), mix(variance, unbiased), batches + 1.0]
    }
}

impl BatchNorm {
    pub(crate) fn new(channels: usize, epsilon: f64) -> Self {
        let statistics = Statistics::Tracked { momentum: 0.1 };
        Self { channels, epsilon, initial_gamma: 1.0, has_weight: true, has_bias: true, statistics }
    }

    /// Of one that [`new`](Self::new) has made.
    pub(super) fn tensors(&self, name: &str) -> Vec<TensorSpec> {
        let spec = |(field, role, value)| {
            let shape = if role == Role::Counter { Vec::new() } else { vec![self.channels] };
            TensorSpec::new(format!("{name}.{field}"), shape, role, Init::Constant(value))
        };
        let fields = [
            ("weight", Role::NormParameter, self.initial_gamma),
            ("bias", Role::NormParameter, 0.0),
            ("running_mean", Role::Buffer, 0.0),
            ("running_var", Role::Buffer, 1.0),
            ("num_batches_tracked", Role::Counter, 0.0),
        ];
        fields.map(spec).into()
    }

    pub(crate) fn uses_batch(&self, is_training: bool) -> bool {
        match self.statistics {
            Statistics::Tracked { .. } => is_training,
            Statistics::Frozen => false,
            Statistics::Untracked => true,
        }
    }

    /// Its weight, its bias, and the rest of its `own`.
    pub(crate) fn parts<'a, T>(&self, own: &'a [T]) -> (Option<&'a T>, Option<&'a T>, &'a [T]) {
        let (parameters, buffers) = own.split_at(usize::from(self.has_weight) + usize::from(self.has_bias));
        (parameters.first().filter(|_| self.has_weight), parameters.last().filter(|_| self.has_bias), buffers)
    }

    /// The weight and the bias, or ones and zeros on the device of `like`.
    fn affine<const D: usize>(&self, own: &[Tensor<1>], like: &Tensor<D>) -> [Tensor<1>; 2] {
        let (weight, bias, _) = self.parts(own);
        let full = |value: f32| Tensor::full([self.channels], value, &like.device());
        [weight.cloned().unwrap_or_else(|| full(1.0)), bias.cloned().unwrap_or_else(|| full(0.0))]
    }

    /// The mean and variance of `statistics`, or else the running ones.
    fn moments(&self, own: &[Tensor<1>], statistics: Option<&BatchStatistics>) -> [Tensor<1>; 2] {
        match statistics {
            Some(found) => [found.mean.clone(), found.variance.clone()],
            None => [0, 1].map(|buffer| self.parts(own).2[buffer].clone()),
        }
    }

    /// The mean, the scale and the shift. Without `statistics` it uses the running ones.
    pub(crate) fn coefficients(
        &self,
        own: &[Tensor<1>],
        statistics: Option<&BatchStatistics>,
    ) -> [Tensor<1>; 3] {
        let [mean, variance] = self.moments(own, statistics);
        let [weight, bias] = self.affine(own, &mean);
        #[cfg(feature = "gpu")]
        if [&weight, &variance].into_iter().all(is_fusable) {
            return [
                mean,
                per_channel(Formula::Scale, [&weight, &variance], [self.epsilon, 0.0]).squeeze_dim(0),
                bias,
            ];
        }
        [mean, weight / (variance + self.epsilon).sqrt(), bias]
    }

    /// The same and an activation, for a kernel to apply.
    pub(crate) fn deferred(
        &self,
        own: &[Tensor<1>],
        statistics: Option<&BatchStatistics>,
        activation: Activation,
    ) -> NormAct {
        #[cfg(feature = "gpu")]
        if own.iter().chain(statistics.map(|found| &found.mean)).all(is_fusable) {
            let [mean, variance] = self.moments(own, statistics);
            let [weight, bias] = self.affine(own, &mean);
            let coefficients =
                per_channel(Formula::Coefficients, [&mean, &variance, &weight, &bias], [self.epsilon, 0.0]);
            return NormAct::of_rows(coefficients, activation);
        }
        let [mean, scale, shift] = self.coefficients(own, statistics);
        NormAct::new(mean, scale, shift, activation)
    }

    /// Training mode by Burn's own ops, on the whole batch. A frozen norm finds no statistics.
    pub(super) fn reference(
        &self,
        input: Tensor<5>,
        own: &[Tensor<1>],
    ) -> (Tensor<5>, Option<BatchStatistics>) {
        if self.statistics == Statistics::Frozen {
            return (
                reference::activate(Deferred {
                    raw: input,
                    norm_act: Some(self.deferred(own, None, Activation::IDENTITY)),
                }),
                None,
            );
        }
        let (shape, rows) = (input.dims(), input.flatten::<2>(0, 3));
        let (count, [weight, bias]) = (rows.dims()[0], self.affine(own, &rows));
        let found = batch_norm_train(rows, weight, bias, self.epsilon);
        let [mean, variance] = [found.mean, found.variance].map(Tensor::without_autodiff);
        (found.output.reshape(shape), Some(BatchStatistics { count, mean, variance }))
    }

    /// Takes a batch into any running statistics. Its own tensors are at these `places` among all `tensors`.
    pub(crate) fn update(&self, places: &[usize], statistics: &BatchStatistics, tensors: &mut [Tensor<1>]) {
        let Statistics::Tracked { momentum } = self.statistics else { return };
        let buffers = self.parts(places).2;
        // Without a counter, the third tensor is a stand-in that is dropped.
        let old = [0, 1, buffers.len() - 1].map(|buffer| tensors[buffers[buffer]].clone());
        buffers.iter().zip(statistics.blended(old, momentum)).for_each(|(&place, new)| tensors[place] = new);
    }

    /// The gradient of each of its parameters, from any share of [`Deferred::gradient_sums`].
    pub(crate) fn parameter_gradients(
        &self,
        sums: Tensor<2>,
        own: &[Tensor<1>],
        statistics: Option<&BatchStatistics>,
    ) -> Vec<Tensor<1>> {
        let ([_, variance], row) =
            (self.moments(own, statistics), |row| sums.clone().narrow(0, row, 1).squeeze_dim(0));
        let of_weight = || {
            #[cfg(feature = "gpu")]
            if is_fusable(&variance) {
                return per_channel(
                    Formula::WeightGradient,
                    [&sums.clone().flatten(0, 1), &variance],
                    [self.epsilon, 0.0],
                )
                .squeeze_dim(0);
            }
            row(1) / (variance + self.epsilon).sqrt()
        };
        self.has_weight.then(of_weight).into_iter().chain(self.has_bias.then(|| row(0))).collect()
    }

    /// What [`Deferred::raw_gradient`] takes, from the whole batch's sums.
    pub(crate) fn correction(&self, sums: Tensor<2>, statistics: &BatchStatistics) -> Tensor<2> {
        #[cfg(feature = "gpu")]
        if is_fusable(&statistics.variance) {
            return per_channel(
                Formula::Correction,
                [&sums.flatten(0, 1), &statistics.variance],
                [self.epsilon, statistics.count as f64],
            );
        }
        let [offset, of_scale] = deferred::rows(sums / statistics.count as f64);
        Tensor::stack(vec![offset, of_scale / (statistics.variance.clone() + self.epsilon)], 0)
    }
}

/// What a schedule does with a norm and its activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NormWork {
    Moments,
    Activate,
    GradientSums,
    RawGradient,
}

impl NormWork {
    pub(crate) fn moments(raw: Tensor<5>, kernels: Kernels) -> [Tensor<1>; 2] {
        if kernels.is_fused { deferred::moments(raw) } else { reference::moments(raw.flatten::<2>(0, 3)) }
    }

    pub(crate) fn activate(input: Deferred, kernels: Kernels) -> Tensor<5> {
        if kernels.is_fused { input.activate() } else { reference::activate(input) }
    }

    pub(crate) fn gradient_sums(input: Deferred, gradient: Tensor<5>, kernels: Kernels) -> Tensor<2> {
        if kernels.is_fused {
            input.gradient_sums(gradient)
        } else {
            reference::gradient_sums(input, gradient)
        }
    }

    pub(crate) fn raw_gradient(
        input: Deferred,
        gradient: Tensor<5>,
        correction: Tensor<2>,
        kernels: Kernels,
    ) -> Tensor<5> {
        let op = if kernels.is_fused { Deferred::raw_gradient } else { reference::raw_gradient };
        op(input, gradient, correction)
    }

    /// The operands are any gradient, and then the raw values of this `shape`.
    pub(crate) fn cost(self, shape: [usize; 5], kernels: Kernels) -> Cost {
        let len = shape.iter().product::<usize>();
        if !kernels.is_fused {
            // Burn's ops work in place, apart from these copies.
            let (ops, copies, overwrites) = match self {
                Self::Moments => (4, 1, None),
                Self::Activate => (4, 0, Some(0)),
                Self::GradientSums => (11, 2, None),
                Self::RawGradient => (12, 1, Some(1)),
            };
            let cost = Cost::element_wise(len, ops as f64 * kernels.serial_sweep_time(len));
            return Cost { scratch_bytes: copies * len * FLOAT, overwrites, ..cost };
        }
        let (sweeps, overwrites) = match self {
            Self::Moments => (1, None),
            Self::Activate => (2, Some(0)),
            Self::GradientSums => (2, None),
            Self::RawGradient => (2, Some(0)),
        };
        let scratch_bytes = match kernels.is_on_gpu {
            true => sum_bytes(len / shape[4], shape[4]),
            false => deferred::scratch_bytes(shape[4], kernels.threads),
        };
        Cost { scratch_bytes, overwrites, ..Cost::element_wise(len, kernels.sweep_time(sweeps * len)) }
    }
}

/// An activation with no norm before it, for a kernel to apply.
pub(crate) fn deferred_activation(like: &Tensor<5>, activation: Activation) -> NormAct {
    let zeros = Tensor::zeros([like.dims()[4]], &like.device().without_autodiff());
    NormAct::new(zeros.clone(), zeros.ones_like(), zeros, activation)
}

/// With autodiff, Burn makes a leaky ReLU of a mask, a scaled copy and a choice between the two.
pub(super) fn dry_run_activation(tape: &mut Tape, name: &str, input: Value, slope: f32) -> Value {
    if slope == 0.0 {
        return tape.relu(name, input);
    }
    let copy = if input.is_tracked() { input.bytes() } else { 0 };
    let op = Op {
        shape: input.shape.clone(),
        in_place: true,
        saves: copy / FLOAT,
        forward_scratch: copy,
        backward_scratch: 3 * copy,
        input_gradients: InputGradients::InPlace,
        ..Op::default()
    };
    tape.apply(name, vec![input], op)
}
