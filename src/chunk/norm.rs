//! BatchNorm with PyTorch's rules, whose statistics can span chunks.

use burn::module::{Flag, Module, Param, ParamId, RunningState};
use burn::tensor::module::batch_norm_train;
use burn::tensor::{Device, Tensor};

use super::pass::{Flow, Goal, Pass, Stop, Visit};
use crate::graph::BatchStatistics;
use crate::ops::deferred::{self, reference};

/// In place of Burn's `BatchNorm`, for any number of axes.
///
/// It has PyTorch's field names, defaults and unbiased running variance. A forward pass changes nothing in
/// it; [`Outcome::finish`](super::Outcome::finish) does. Once frozen, it uses its running statistics.
#[derive(Module, Debug)]
pub struct BatchNorm {
    weight: Option<Param<Tensor<1>>>,
    bias: Option<Param<Tensor<1>>>,
    running_mean: RunningState<Tensor<1>>,
    running_var: RunningState<Tensor<1>>,
    /// Only stored, for PyTorch. Running state must be a float, which counts to 16,777,216.
    num_batches_tracked: RunningState<Tensor<1>>,
    is_thawed: Param<Flag>,
    epsilon: f64,
    momentum: f64,
}

/// A chunk's part in a norm call's statistics, per channel. Both tensors are differentiable.
pub(crate) struct Moments {
    /// Values in each channel.
    pub(crate) count: usize,
    pub(crate) mean: Tensor<1>,
    /// The sum of squares about `mean`.
    pub(crate) squares: Tensor<1>,
}

impl BatchNorm {
    /// With an epsilon of 1e-5 and a momentum of 0.1.
    pub fn new(channels: usize, device: &Device) -> Self {
        Self {
            weight: Some(Param::from_tensor(Tensor::ones([channels], device))),
            bias: Some(Param::from_tensor(Tensor::zeros([channels], device))),
            running_mean: RunningState::new(Tensor::zeros([channels], device)),
            running_var: RunningState::new(Tensor::ones([channels], device)),
            num_batches_tracked: RunningState::new(Tensor::zeros([1], device)),
            is_thawed: Param::from_bool(true),
            epsilon: 1e-5,
            momentum: 0.1,
        }
    }

    /// What is added to the variance.
    #[must_use]
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The share of each batch in the running statistics.
    #[must_use]
    pub fn with_momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// PyTorch's `affine=False`: the norm only normalises, and has no `weight` and no `bias`.
    #[must_use]
    pub fn without_affine(self) -> Self {
        Self { weight: None, bias: None, ..self }
    }

    /// What every channel's weight starts at, in place of 1. It changes nothing in a norm that has no weight.
    #[must_use]
    pub fn with_weight(self, value: f32) -> Self {
        let weight = self.weight.map(|weight| Param::from_tensor(weight.val().detach().full_like(value)));
        Self { weight, ..self }
    }

    /// `[samples, channels, ..]` to the same.
    ///
    /// # Errors
    /// If the pass was run only for this call's statistics. Hand that on with `?`.
    ///
    /// # Panics
    /// If the second axis is not the norm's channels.
    pub fn forward<const D: usize>(&self, input: Tensor<D>, pass: &mut Pass) -> Flow<Tensor<D>> {
        let shape = input.dims();
        self.visit(pass, &shape, input.is_tracked(), |adjoint| adjoint.correction(input.clone()));
        if pass.goal == Goal::Whole && !self.is_frozen() {
            let count = input.shape().num_elements() / shape[1];
            let found = batch_norm_train(input, self.weight(), self.bias(), self.epsilon);
            let [mean, variance] = [found.mean, found.variance].map(Tensor::without_autodiff);
            self.observe(pass, count, mean, variance);
            return Ok(found.output);
        }
        let [mean, scale, shift] = self.affine(pass, input.is_tracked(), || Moments::of(input.clone()))?;
        // Adding spares the backward pass a negated copy of the whole gradient.
        Ok((input + per_channel(mean.neg())) * per_channel(scale) + per_channel(shift))
    }

    /// One call of the norm on an input of `shape`, `[samples, channels, ..]`, for a kernel that applies it as
    /// `(z - mean) * scale + shift`. Returns those three. `is_tracked` says whether the input has a gradient, and
    /// `moments` gives each channel's mean and its sum of squares about that, if the pass needs them.
    pub(crate) fn coefficients(
        &self,
        pass: &mut Pass,
        shape: &[usize],
        is_tracked: bool,
        moments: impl Fn() -> [Tensor<1>; 2],
    ) -> Flow<[Tensor<1>; 3]> {
        let moments = || {
            let [mean, squares] = moments();
            Moments { count: shape.iter().product::<usize>() / shape[1], mean, squares }
        };
        self.visit(pass, shape, is_tracked, |adjoint| adjoint.correction_from(moments()));
        self.affine(pass, is_tracked, moments)
    }

    /// The same for values with channels last, and so many axes of space before those.
    pub(crate) fn of_channels_last(
        &self,
        raw: &Tensor<5>,
        axes: usize,
        pass: &mut Pass,
    ) -> Flow<[Tensor<1>; 3]> {
        let dims = raw.dims();
        let shape = [&[dims[0], dims[4]], &dims[4 - axes..4]].concat();
        self.coefficients(pass, &shape, raw.is_tracked(), || deferred::moments(raw.clone()))
    }

    /// Notes a call. If its adjoint is known, the pass gets the `correction` for that.
    fn visit(
        &self,
        pass: &mut Pass,
        shape: &[usize],
        is_tracked: bool,
        correction: impl FnOnce(&Adjoint) -> Tensor<1>,
    ) {
        let [channels] = self.running_mean.value().dims();
        assert!(shape.get(1) == Some(&channels), "BatchNorm: expected [_, {channels}, ..], found {shape:?}");
        if self.is_frozen() {
            return;
        }
        pass.visits.push(Visit {
            norm: self.id(),
            shape: shape.into(),
            live_bytes: crate::system::allocator::live(),
        });
        if let Some(Some(adjoint)) = pass.adjoints.get(pass.leaves.len()).filter(|_| is_tracked) {
            pass.corrections.push(correction(adjoint));
        }
    }

    fn id(&self) -> ParamId {
        self.is_thawed.id
    }

    fn weight(&self) -> Tensor<1> {
        self.weight.as_ref().map_or_else(|| self.running_mean.value().ones_like(), Param::val)
    }

    fn bias(&self) -> Tensor<1> {
        self.bias.as_ref().map_or_else(|| self.running_mean.value().zeros_like(), Param::val)
    }

    /// `train` sees past `valid`.
    fn is_frozen(&self) -> bool {
        !self.is_thawed.clone().train().is_enabled()
    }

    fn observe(&self, pass: &mut Pass, count: usize, mean: Tensor<1>, variance: Tensor<1>) {
        pass.observations.push(Observation {
            norm: self.clone(),
            statistics: Statistics { norm: self.id(), count, mean, variance },
        });
    }

    /// The mean, scale and shift of this call. `moments` is asked only by a single pass, and by one that ends here.
    fn affine(
        &self,
        pass: &mut Pass,
        is_tracked: bool,
        moments: impl FnOnce() -> Moments,
    ) -> Flow<[Tensor<1>; 3]> {
        let call = pass.leaves.len();
        let [mean, variance] = match if self.is_frozen() { Goal::Eval } else { pass.goal } {
            Goal::Eval => [self.running_mean.value(), self.running_var.value()],
            Goal::Whole => {
                let Moments { count, mean, squares } = moments();
                let variance = squares / count as f64;
                self.observe(
                    pass,
                    count,
                    mean.clone().without_autodiff(),
                    variance.clone().without_autodiff(),
                );
                [mean, variance]
            }
            Goal::StopAt(last) if last == call => return Err(Stop::reached(self.id(), moments())),
            goal @ (Goal::StopAt(_) | Goal::Finish | Goal::Adjoint(_) | Goal::Gradients) => {
                let known =
                    pass.known.get(call).filter(|known| known.norm == self.id()).ok_or_else(Stop::uneven)?;
                let is_leaf = match goal {
                    Goal::Adjoint(own) => own == call,
                    Goal::Gradients => false,
                    _ => is_tracked,
                };
                let leaf = |value: &Tensor<1>| {
                    if is_leaf { value.clone().autodiff().require_grad() } else { value.clone() }
                };
                self.observe(pass, known.count, known.mean.clone(), known.variance.clone());
                pass.leaves.push([leaf(&known.mean), leaf(&known.variance)]);
                pass.leaves[call].clone()
            }
        };
        Ok([mean, self.weight() / (variance + self.epsilon).sqrt(), self.bias()])
    }
}

/// `[channels]` to `[1, channels, 1, ..]`.
fn per_channel<const D: usize>(values: Tensor<1>) -> Tensor<D> {
    let [channels] = values.dims();
    values.reshape(std::array::from_fn::<_, D, _>(|axis| if axis == 1 { channels } else { 1 }))
}

impl Moments {
    /// Of `[samples, channels, ..]`.
    fn of<const D: usize>(input: Tensor<D>) -> Self {
        let count = input.shape().num_elements() / input.dims()[1];
        let [mean, squares] = reference::moments(input);
        Self { count, mean, squares }
    }
}

/// Of one norm call on the whole batch. The variance is biased.
#[derive(Clone, Debug)]
pub(super) struct Statistics {
    pub(super) norm: ParamId,
    pub(super) count: usize,
    pub(super) mean: Tensor<1>,
    pub(super) variance: Tensor<1>,
}

impl Statistics {
    /// A chunk's Σ (a·z + b·(z − μ)²) / count, where a is `of_mean` and b is `of_variance`.
    pub(super) fn correction(&self, chunk: Moments, [of_mean, of_variance]: [Tensor<1>; 2]) -> Tensor<1> {
        let gap = chunk.mean - self.mean.clone();
        let spread = chunk.squares / chunk.count as f64 + gap.clone().square();
        let terms = gap * of_mean + spread * of_variance;
        terms.sum() * (chunk.count as f64 / self.count as f64)
    }

    /// From the whole batch's a and b.
    pub(super) fn adjoint(&self, [of_mean, of_variance]: [Tensor<1>; 2]) -> Adjoint {
        let count = self.count as f64;
        Adjoint { mean: self.mean.clone(), offset: of_mean / count, slope: of_variance * (2.0 / count) }
    }
}

/// The gradient that reaches a norm's input z through its mean and variance: `offset + slope * (z - mean)`.
#[derive(Clone, Debug)]
pub(super) struct Adjoint {
    mean: Tensor<1>,
    offset: Tensor<1>,
    slope: Tensor<1>,
}

impl Adjoint {
    /// A scalar that has this gradient with respect to `input`.
    fn correction<const D: usize>(&self, input: Tensor<D>) -> Tensor<1> {
        let [mean, offset, slope] =
            [&self.mean, &self.offset, &self.slope].map(|values| per_channel(values.clone()));
        let gradient = (input.clone().without_autodiff() - mean) * slope + offset;
        (input * gradient).sum()
    }

    /// The same from the input's moments.
    fn correction_from(&self, Moments { count, mean, squares }: Moments) -> Tensor<1> {
        let gap = mean - self.mean.clone();
        let spread = squares + gap.clone().square() * count as f64;
        (gap * self.offset.clone() * count as f64 + spread * self.slope.clone() / 2.0).sum()
    }
}

/// Statistics on their way into a norm's running averages. Clones of a norm share those.
#[derive(Debug)]
pub(super) struct Observation {
    norm: BatchNorm,
    statistics: Statistics,
}

impl Observation {
    pub(super) fn has_variance(&self) -> bool {
        self.statistics.count > 1
    }

    pub(super) fn apply(&self) {
        let Statistics { count, mean, variance, .. } = self.statistics.clone();
        let states = [&self.norm.running_mean, &self.norm.running_var, &self.norm.num_batches_tracked];
        let old = states.map(|state| state.value().without_autodiff());
        let new = BatchStatistics { count, mean, variance }.blended(old, self.norm.momentum);
        for (state, value) in states.into_iter().zip(new) {
            state.update(value);
            // An update is only staged until this.
            state.value_sync();
        }
    }
}
