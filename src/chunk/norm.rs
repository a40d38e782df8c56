//! BatchNorm with PyTorch's rules, whose statistics can span chunks.

use std::ops::Range;

use burn::module::{Module, Param, RunningState};
use burn::tensor::module::batch_norm_train;
use burn::tensor::{Device, Tensor, TensorData};

use super::pass::{Flow, Goal, Pass, Stop};
use crate::ops::gate::{self, Gate, Gated};

const MOMENTUM: f64 = 0.1;

/// Unlike Burn's, it tracks the unbiased variance, and a forward pass changes nothing in it.
#[derive(Module, Debug)]
pub(crate) struct BatchNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
    running_mean: RunningState<Tensor<1>>,
    running_var: RunningState<Tensor<1>>,
    /// Only stored, for PyTorch. Running state must be a float, which counts to 16,777,216.
    num_batches_tracked: RunningState<Tensor<1>>,
    epsilon: f64,
}

/// A chunk's part in a norm call's statistics, per channel. Both tensors are differentiable.
pub(crate) struct Moments {
    /// Values in each channel.
    pub(crate) count: usize,
    pub(crate) mean: Tensor<1>,
    /// The sum of squares about `mean`.
    pub(crate) squares: Tensor<1>,
}

/// Normalising as `(z - mean) * scale + shift`, per channel.
pub(crate) struct Affine {
    pub(crate) mean: Tensor<1>,
    pub(crate) scale: Tensor<1>,
    pub(crate) shift: Tensor<1>,
}

impl BatchNorm {
    pub(crate) fn new(channels: usize, epsilon: f64, device: &Device) -> Self {
        Self {
            weight: Param::from_tensor(Tensor::ones([channels], device)),
            bias: Param::from_tensor(Tensor::zeros([channels], device)),
            running_mean: RunningState::new(Tensor::zeros([channels], device)),
            running_var: RunningState::new(Tensor::ones([channels], device)),
            num_batches_tracked: RunningState::new(Tensor::zeros([1], device)),
            epsilon,
        }
    }

    pub(crate) fn with_weight(self, value: f32) -> Self {
        Self { weight: Param::from_tensor(self.weight.val().detach().full_like(value)), ..self }
    }

    /// `[rows, channels]` to the same.
    pub(crate) fn forward(&self, input: Tensor<2>, pass: &mut Pass) -> Flow<Tensor<2>> {
        let rows = 0..input.dims()[0];
        self.forward_within(input, rows, pass)
    }

    /// As [`forward`](Self::forward), where all but `rows` is halo.
    pub(crate) fn forward_within(
        &self,
        input: Tensor<2>,
        rows: Range<usize>,
        pass: &mut Pass,
    ) -> Flow<Tensor<2>> {
        if pass.goal == Goal::Whole {
            let count = input.dims()[0];
            let found = batch_norm_train(input, self.weight.val(), self.bias.val(), self.epsilon);
            let [mean, variance] = [found.mean, found.variance].map(Tensor::without_autodiff);
            pass.observations
                .push(Observation { norm: self.clone(), statistics: Statistics { count, mean, variance } });
            return Ok(found.output);
        }
        let own =
            || if rows.len() == input.dims()[0] { input.clone() } else { input.clone().slice_dim(0, rows) };
        let Affine { mean, scale, shift } = self.affine(pass, || Moments::of(own()))?;
        // Adding spares the backward pass a negated copy of the whole gradient.
        Ok((input + mean.neg().unsqueeze()) * scale.unsqueeze() + shift.unsqueeze())
    }

    /// One call of the norm with a leaky ReLU after it, left for the next kernel to apply. All positions but
    /// `rows` are halo.
    pub(crate) fn gate(
        &self,
        raw: Tensor<5>,
        rows: Range<usize>,
        slope: f32,
        pass: &mut Pass,
    ) -> Flow<Gated> {
        let measure = |raw: Tensor<5>| {
            let [mean, squares] = gate::moments(raw, rows.clone());
            Moments { count: rows.len(), mean, squares }
        };
        if pass.goal != Goal::Whole {
            let Affine { mean, scale, shift } = self.affine(pass, || measure(raw.clone()))?;
            return Ok(Gated { raw, gate: Some(Gate { mean, scale, shift, slope, own_precision: None }) });
        }
        let Moments { count, mean, squares } = measure(raw.clone().without_autodiff());
        let statistics = Statistics { count, mean: mean.clone(), variance: squares / count as f64 };
        let spread = statistics.variance.clone() + self.epsilon;
        pass.observations.push(Observation { norm: self.clone(), statistics });
        let (scale, shift) = (self.weight.val() / spread.clone().sqrt(), self.bias.val());
        Ok(Gated { raw, gate: Some(Gate { mean, scale, shift, slope, own_precision: Some(spread.recip()) }) })
    }

    /// One call of the norm, for a kernel that folds it into its weights. `moments` is asked only by the
    /// passes that end here, and may leave out a halo.
    pub(crate) fn affine(&self, pass: &mut Pass, moments: impl FnOnce() -> Moments) -> Flow<Affine> {
        let call = pass.leaves.len();
        let [mean, variance] = match pass.goal {
            Goal::Eval => [self.running_mean.value(), self.running_var.value()],
            Goal::Whole => unreachable!("the whole batch runs through `forward`"),
            Goal::StopAt(last) if last == call => return Err(Stop::Reached(Box::new(moments()))),
            Goal::StopAt(_) | Goal::Finish => {
                let known = pass.known.get(call).expect("the model makes more norm calls than it declares");
                let leaf = |value: &Tensor<1>| match self.weight.is_autodiff() {
                    true => value.clone().autodiff().require_grad(),
                    false => value.clone(),
                };
                pass.observations.push(Observation { norm: self.clone(), statistics: known.clone() });
                pass.leaves.push([leaf(&known.mean), leaf(&known.variance)]);
                pass.leaves[call].clone()
            }
        };
        Ok(Affine {
            mean,
            scale: self.weight.val() / (variance + self.epsilon).sqrt(),
            shift: self.bias.val(),
        })
    }
}

impl Moments {
    /// Of `[rows, channels]`. A first, rough mean keeps the f32 sums from cancelling.
    fn of(input: Tensor<2>) -> Self {
        let count = input.dims()[0];
        let rough = input.clone().without_autodiff().mean_dim(0);
        let centred = input - rough.clone();
        let rest = centred.clone().mean_dim(0);
        let squares = centred.square().sum_dim(0) - rest.clone().square() * count as f64;
        Self { count, mean: (rest + rough).squeeze_dim(0), squares: squares.squeeze_dim(0) }
    }
}

/// Of one norm call on the whole batch. The variance is biased.
#[derive(Clone)]
pub(super) struct Statistics {
    pub(super) count: usize,
    pub(super) mean: Tensor<1>,
    pub(super) variance: Tensor<1>,
}

impl Statistics {
    /// A chunk's Σ (a·z + b·(z − μ)²) / count, where a is `of_mean` and b is `of_variance`.
    pub(super) fn correction(&self, chunk: Moments, of_mean: &[f64], of_variance: &[f64]) -> Tensor<1> {
        let gap = chunk.mean - self.mean.clone();
        let spread = chunk.squares / chunk.count as f64 + gap.clone().square();
        let device = self.mean.device();
        let terms = gap * narrowed(of_mean, &device) + spread * narrowed(of_variance, &device);
        terms.sum() * (chunk.count as f64 / self.count as f64)
    }
}

pub(super) fn narrowed(values: &[f64], device: &Device) -> Tensor<1> {
    Tensor::from_data(
        TensorData::new(values.iter().map(|&value| value as f32).collect(), [values.len()]),
        device,
    )
}

/// Statistics on their way into a norm's running averages. Clones of a norm share those.
pub(super) struct Observation {
    norm: BatchNorm,
    statistics: Statistics,
}

impl Observation {
    pub(super) fn apply(&self) {
        let Statistics { count, mean, variance } = self.statistics.clone();
        let unbiased = variance * (count as f64 / (count as f64 - 1.0));
        let blend = |new: Tensor<1>| move |old: Tensor<1>| old * (1.0 - MOMENTUM) + new * MOMENTUM;
        change(&self.norm.running_mean, blend(mean));
        change(&self.norm.running_var, blend(unbiased));
        change(&self.norm.num_batches_tracked, |count| count + 1.0);
    }
}

fn change(state: &RunningState<Tensor<1>>, rule: impl FnOnce(Tensor<1>) -> Tensor<1>) {
    state.update(rule(state.value().without_autodiff()));
    // An update is only staged until this.
    state.value_sync();
}
