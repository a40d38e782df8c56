//! Adam, AdamW and SGD, with PyTorch's names, rules and defaults.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::{Device, Tensor};
use serde::Serialize;

use super::schedule::Schedule;
use crate::chunk::Sum;
use crate::config::{Choice, Settings};
use crate::error::Result;
use crate::models::state::{StateEntry, edited_on_host, values};
use crate::ops::descent::{Descent, Momentum};
use crate::ops::gpu_layout::parameter_room;
use crate::ops::is_on_gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Adam,
    AdamW,
    Sgd,
}

impl Choice for Kind {
    const ALL: &[Self] = &[Self::Adam, Self::AdamW, Self::Sgd];

    fn name(self) -> &'static str {
        ["adam", "adamw", "sgd"][self as usize]
    }
}

/// `[optimizer]`.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct OptimizerConfig {
    kind: Kind,
    lr: f64,
    weight_decay: f64,
    /// The longest that the gradient of all parameters may be.
    clip_norm: Option<f64>,
    #[serde(flatten)]
    rule: Rule,
    #[serde(flatten)]
    schedule: Schedule,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(untagged)]
enum Rule {
    Adam { betas: [f64; 2], eps: f64, amsgrad: bool },
    Sgd { momentum: f64, dampening: f64, nesterov: bool },
}

impl OptimizerConfig {
    pub(super) fn read(settings: &mut Settings) -> Result<Self> {
        const FRACTION: &str = "a number from 0 to below 1";
        let (is_fraction, is_size) = (|value| (0.0..1.0).contains(&value), |value| value >= 0.0);
        let kind = settings.choice("optimizer.kind")?.unwrap_or(Kind::Adam);
        let adam = Rule::Adam {
            betas: settings
                .numbers("optimizer.betas", "two numbers from 0 to below 1", is_fraction)?
                .unwrap_or([0.9, 0.999]),
            eps: settings
                .number("optimizer.eps", "a number of at least 1e-30", |eps| eps >= 1e-30)?
                .unwrap_or(1e-8),
            amsgrad: settings.flag("optimizer.amsgrad")?.unwrap_or(false),
        };
        let momentum = settings.number("optimizer.momentum", FRACTION, is_fraction)?.unwrap_or(0.0);
        let dampening = settings.number("optimizer.dampening", FRACTION, is_fraction)?.unwrap_or(0.0);
        let nesterov = settings.flag("optimizer.nesterov")?.unwrap_or(false);

        let (rule, foreign) = match kind {
            Kind::Sgd => (
                Rule::Sgd { momentum, dampening, nesterov },
                ["optimizer.betas", "optimizer.eps", "optimizer.amsgrad"],
            ),
            _ => (adam, ["optimizer.momentum", "optimizer.dampening", "optimizer.nesterov"]),
        };
        // The command line may switch the kind of a file that spells out the other kind's keys.
        let is_switched = settings.is_from_command_line("optimizer.kind");
        let is_mistake =
            |key: &&str| settings.has(key) && (!is_switched || settings.is_from_command_line(key));
        if let Some(key) = foreign.into_iter().find(is_mistake) {
            return Err(settings.refuse(
                key,
                format!("{} has no such setting; remove it, or change optimizer.kind", kind.name()),
            ));
        }
        if kind == Kind::Sgd && nesterov && (momentum == 0.0 || dampening != 0.0) {
            return Err(settings.refuse("optimizer.nesterov", "it needs a momentum above 0 and no dampening"));
        }
        let lr = settings.number("optimizer.lr", "a number of at least 0", is_size)?.unwrap_or(1e-3);
        let weight_decay = settings.number("optimizer.weight_decay", "a number of at least 0", is_size)?;
        Ok(Self {
            kind,
            lr,
            weight_decay: weight_decay.unwrap_or(if kind == Kind::AdamW { 0.01 } else { 0.0 }),
            clip_norm: settings.number("optimizer.clip_norm", "a number above 0", |norm| norm > 0.0)?,
            rule,
            schedule: Schedule::read(settings)?,
        })
    }

    /// The state of each parameter, by PyTorch's names.
    pub(crate) fn buffers(&self) -> &'static [&'static str] {
        match self.rule {
            Rule::Adam { amsgrad, .. } => {
                &["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][..2 + usize::from(amsgrad)]
            }
            Rule::Sgd { momentum, .. } => &["momentum_buffer"][..usize::from(momentum > 0.0)],
        }
    }

    /// At `step` of `steps`.
    pub(super) fn rate(&self, step: usize, steps: usize) -> f64 {
        self.lr * self.schedule.share(step, steps)
    }
}

pub(super) struct Optimizer {
    config: OptimizerConfig,
    pub(super) steps: i32,
    /// Each holds all of the rule's buffers, one after another, or else one idle value. On the CPU a parameter has
    /// its own, and on a GPU all share one, so that one launch updates them.
    states: Vec<Tensor<1>>,
    /// By the parameter's name in PyTorch.
    places: BTreeMap<String, Place>,
}

#[derive(Clone, Copy)]
struct Place {
    state: usize,
    /// Where the parameter starts in each buffer of that state, and a buffer's length.
    start: usize,
    buffer_len: usize,
}

impl Place {
    fn of_buffer(self, buffer: usize, len: usize) -> Range<usize> {
        let start = buffer * self.buffer_len + self.start;
        start..start + len
    }
}

impl Optimizer {
    /// For these parameters, by name and length.
    pub(super) fn new(
        config: OptimizerConfig,
        parameters: impl Iterator<Item = (String, usize)>,
        device: &Device,
    ) -> Self {
        let (mut lens, mut starts) = (Vec::new(), Vec::new());
        for (name, len) in parameters {
            if lens.is_empty() || !is_on_gpu(device) {
                lens.push(0);
            }
            let state = lens.len() - 1;
            starts.push((name, state, lens[state]));
            lens[state] += if is_on_gpu(device) { parameter_room(len) } else { len };
        }
        // `full`, because Flex makes `zeros` twice over.
        let zeros = |len: &usize| Tensor::full([(config.buffers().len() * len).max(1)], 0.0, device);
        let place = |(name, state, start): (String, usize, usize)| {
            (name, Place { state, start, buffer_len: lens[state] })
        };
        Self {
            config,
            steps: 0,
            states: lens.iter().map(zeros).collect(),
            places: starts.into_iter().map(place).collect(),
        }
    }

    /// Each of a parameter's buffers, with its name. None for one that is not this optimiser's.
    pub(super) fn buffers(&self, entry: &StateEntry) -> Vec<(&'static str, impl Fn() -> Vec<f32> + use<>)> {
        let buffer = |(index, name): (usize, &&'static str)| {
            let place = self.places.get(&entry.name)?;
            let (state, own) = (self.states[place.state].clone(), place.of_buffer(index, entry.len()));
            Some((*name, move || values(state.clone().narrow(0, own.start, own.len()))))
        };
        self.config.buffers().iter().enumerate().filter_map(buffer).collect()
    }

    /// Lets `read` fill each of the buffers of those `entries` that are this optimiser's.
    pub(super) fn restore(
        &mut self,
        entries: &[StateEntry],
        mut read: impl FnMut(&StateEntry, &str, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for (index, state) in std::mem::take(&mut self.states).into_iter().enumerate() {
            let own = entries.iter().filter_map(|entry| {
                Some((entry, self.places.get(&entry.name).filter(|place| place.state == index)?))
            });
            self.states.push(edited_on_host(state, |state| {
                for (entry, place) in own {
                    for (buffer, name) in self.config.buffers().iter().enumerate() {
                        if outcome.is_ok() {
                            outcome = read(entry, name, &mut state[place.of_buffer(buffer, entry.len())]);
                        }
                    }
                }
            }));
        }
        outcome
    }

    /// `norm` is the gradient's, which is clipped as by PyTorch's `clip_grad_norm_`.
    pub(super) fn begin_step(&mut self, lr: f64, norm: f64) -> Descent {
        self.steps += 1;
        let OptimizerConfig { kind, weight_decay, clip_norm, rule, .. } = self.config;
        let (coupled, shrink) =
            if kind == Kind::AdamW { (0.0, 1.0 - lr * weight_decay) } else { (weight_decay, 1.0) };
        let (rate, momentum) = match rule {
            Rule::Sgd { momentum: 0.0, .. } => (lr, Momentum::None),
            Rule::Sgd { momentum, dampening, nesterov } => {
                let intake = if self.steps == 1 { 1.0 } else { 1.0 - dampening as f32 };
                (lr, Momentum::Sgd { momentum: momentum as f32, intake, nesterov })
            }
            Rule::Adam { betas, eps, amsgrad } => {
                let [first_fill, second_fill] = betas.map(|beta| 1.0 - beta.powi(self.steps));
                let [first_intake, second_intake] = betas.map(|beta| (1.0 - beta) as f32);
                let (second_decay, unbias, eps) =
                    (betas[1] as f32, second_fill.sqrt().recip() as f32, eps as f32);
                (
                    lr / first_fill,
                    Momentum::Adam { first_intake, second_decay, second_intake, unbias, eps, amsgrad },
                )
            }
        };
        let scale = clip_norm.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0));
        Descent { scale, coupled: coupled as f32, shrink: shrink as f32, rate: rate as f32, momentum }
    }

    /// On the CPU. It leaves a parameter that is not this optimiser's as it is.
    pub(super) fn update(
        &mut self,
        descent: &Descent,
        name: &str,
        weights: Tensor<1>,
        gradient: &Sum,
    ) -> Tensor<1> {
        let Some(&Place { state: index, .. }) = self.places.get(name) else { return weights };
        let state = std::mem::replace(&mut self.states[index], weights.clone());
        let [weights, state] = descent.on_flex(weights, &gradient.values(), state);
        self.states[index] = state;
        weights
    }

    /// On a GPU, the new values of all `parameters` that are this optimiser's, by name. Each comes with its values and its
    /// gradient, in the model's order.
    #[cfg(feature = "gpu")]
    pub(super) fn update_together(
        &self,
        descent: &Descent,
        parameters: Vec<(String, [Tensor<1>; 2])>,
    ) -> BTreeMap<String, Tensor<1>> {
        let own: Vec<_> = parameters
            .into_iter()
            .filter_map(|(name, tensors)| Some((*self.places.get(&name)?, name, tensors)))
            .collect();
        let mut updated = BTreeMap::new();
        // A parameter without a gradient is left out, which parts those around it.
        for run in own.chunk_by(|(place, _, [values, _]), (next, ..)| {
            place.start + parameter_room(values.dims()[0]) == next.start
        }) {
            let (Place { state, start, buffer_len }, tensors) =
                (run[0].0, run.iter().map(|(.., tensors)| tensors.clone()).collect());
            let values =
                crate::ops::gpu::update::descend(descent, tensors, &self.states[state], start, buffer_len);
            updated.extend(run.iter().map(|(_, name, _)| name.clone()).zip(values));
        }
        updated
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_close;

    fn read(assignments: &str) -> Result<OptimizerConfig> {
        let mut settings = Settings::default();
        assignments
            .split(' ')
            .for_each(|assignment| settings.set(&format!("optimizer.{assignment}")).unwrap());
        OptimizerConfig::read(&mut settings)
    }

    /// The expected values are those of `torch.optim` 2 in f64, after the same three gradients.
    #[test]
    fn three_steps_equal_pytorch() {
        for (assignments, expected) in [
            ("kind=adam", [0.997632499, -2.000319397]),
            ("lr=0.1 betas=0.5,0.6 weight_decay=0.2 eps=0.01", [0.777809337, -1.993124089]),
            ("lr=0.1 betas=0.5,0.6 amsgrad=true", [0.819781731, -2.024334294]),
            ("kind=adamw lr=0.1", [0.760531178, -2.026071203]),
            ("kind=sgd lr=0.1 clip_norm=1", [0.885746482, -2.097010870]),
            ("kind=sgd", [0.9966, -2.0019999]),
            ("kind=sgd lr=0.1 momentum=0.9 dampening=0.3 weight_decay=0.2", [0.05034728, -2.07692559]),
            ("kind=sgd lr=0.1 momentum=0.9 nesterov=true", [-0.1482, -2.54196561]),
        ] {
            let mut optimizer =
                Optimizer::new(read(assignments).unwrap(), [("w".into(), 2)].into_iter(), &Device::flex());
            let mut weights = Tensor::from_floats([1.0, -2.0], &Device::flex());
            for gradient in [[3.0, -1e-4], [0.5, 2.0], [-0.1, 0.0]] {
                let descent = optimizer.begin_step(optimizer.config.lr, f64::hypot(gradient[0], gradient[1]));
                weights = optimizer.update(&descent, "w", weights, &Sum::Host(gradient.into()));
            }
            assert_close(
                &values(weights).into_iter().map(f64::from).collect::<Vec<_>>(),
                &expected,
                3e-7,
                assignments,
            );
        }
    }

    #[test]
    fn a_key_of_another_optimizer_is_refused() {
        assert!(read("momentum=0.9").unwrap_err().to_string().contains("adam has no such setting"));
        assert!(read("kind=sgd nesterov=true").unwrap_err().to_string().contains("needs a momentum"));
    }
}
