//! Adam, AdamW and SGD, with PyTorch's names, rules and defaults.

use std::collections::BTreeMap;

use serde::Serialize;

use super::schedule::Schedule;
use crate::error::Result;
use crate::settings::{Choice, Settings};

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
    /// The current step's rate, and what clipping multiplies its gradients by.
    lr: f64,
    scale: f64,
    /// By PyTorch's name: each of the rule's buffers, one after another.
    state: BTreeMap<String, Vec<f32>>,
}

impl Optimizer {
    /// For these parameters, by name and length.
    pub(super) fn new(config: OptimizerConfig, parameters: impl Iterator<Item = (String, usize)>) -> Self {
        Self {
            config,
            steps: 0,
            lr: config.lr,
            scale: 1.0,
            state: parameters.map(|(name, len)| (name, vec![0.0; config.buffers().len() * len])).collect(),
        }
    }

    /// Each of a parameter's buffers, with its name. None for one that is not this optimiser's.
    pub(super) fn state(&self, parameter: &str) -> impl Iterator<Item = (&'static str, &[f32])> {
        let (names, state) =
            (self.config.buffers(), self.state.get(parameter).map_or(&[][..], Vec::as_slice));
        names.iter().copied().zip(state.chunks((state.len() / names.len().max(1)).max(1)))
    }

    pub(super) fn state_mut(&mut self, parameter: &str) -> impl Iterator<Item = (&'static str, &mut [f32])> {
        let (names, state) =
            (self.config.buffers(), self.state.get_mut(parameter).map_or(&mut [][..], Vec::as_mut_slice));
        names.iter().copied().zip(state.chunks_mut((state.len() / names.len().max(1)).max(1)))
    }

    /// `norm` is the gradient's, which is clipped as by PyTorch's `clip_grad_norm_`.
    pub(super) fn begin_step(&mut self, lr: f64, norm: f64) {
        (self.steps, self.lr) = (self.steps + 1, lr);
        self.scale = self.config.clip_norm.map_or(1.0, |most| (most / (norm + 1e-6)).min(1.0));
    }

    /// Leaves a parameter that is not this optimiser's as it is.
    pub(super) fn update(&mut self, name: &str, values: &mut [f32], gradient: &[f64]) {
        let Some(state) = self.state.get_mut(name) else { return };
        let (OptimizerConfig { kind, weight_decay, rule, .. }, lr, scale) =
            (self.config, self.lr, self.scale);
        let (coupled, shrink) = if kind == Kind::AdamW {
            (0.0, (1.0 - lr * weight_decay) as f32)
        } else {
            (weight_decay as f32, 1.0)
        };
        let len = values.len();
        let decayed = values
            .iter_mut()
            .zip(gradient)
            .map(|(value, &gradient)| ((gradient * scale) as f32 + coupled * *value, value));
        match rule {
            Rule::Sgd { momentum: 0.0, .. } => {
                decayed.for_each(|(gradient, value)| *value -= lr as f32 * gradient)
            }
            Rule::Sgd { momentum, dampening, nesterov } => {
                let (momentum, intake) =
                    (momentum as f32, if self.steps == 1 { 1.0 } else { 1.0 - dampening as f32 });
                for ((gradient, value), velocity) in decayed.zip(state) {
                    *velocity = flushed(momentum * *velocity + intake * gradient);
                    *value -= lr as f32 * if nesterov { gradient + momentum * *velocity } else { *velocity };
                }
            }
            Rule::Adam { betas, eps, amsgrad } => {
                let [first_fill, second_fill] = betas.map(|beta| 1.0 - beta.powi(self.steps));
                let (rate, unbias) = ((lr / first_fill) as f32, second_fill.sqrt().recip() as f32);
                let [first_intake, second_intake] = betas.map(|beta| (1.0 - beta) as f32);
                let (means, rest) = state.split_at_mut(len);
                let (squares, highest) = rest.split_at_mut(len);
                for (((gradient, _), mean), square) in decayed.zip(&mut *means).zip(&mut *squares) {
                    *mean = flushed(*mean + first_intake * (gradient - *mean));
                    *square = flushed(betas[1] as f32 * *square + second_intake * gradient * gradient);
                }
                highest
                    .iter_mut()
                    .zip(&*squares)
                    .for_each(|(highest, square)| *highest = highest.max(*square));
                for ((value, mean), square) in
                    values.iter_mut().zip(means).zip(if amsgrad { highest } else { squares })
                {
                    *value = *value * shrink - rate * *mean / (square.sqrt() * unbias + eps as f32);
                }
            }
        }
    }
}

/// The state of a dead unit decays into subnormal numbers, which are a hundred times slower on some processors.
fn flushed(value: f32) -> f32 {
    if value.abs() < 1e-35 { 0.0 } else { value }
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
            let mut optimizer = Optimizer::new(read(assignments).unwrap(), [("w".into(), 2)].into_iter());
            let mut values = [1.0, -2.0];
            for gradient in [[3.0, -1e-4], [0.5, 2.0], [-0.1, 0.0]] {
                optimizer.begin_step(optimizer.config.lr, f64::hypot(gradient[0], gradient[1]));
                optimizer.update("w", &mut values, &gradient);
            }
            assert_close(&values.map(f64::from), &expected, 3e-7, assignments);
        }
    }

    #[test]
    fn a_key_of_another_optimizer_is_refused() {
        assert!(read("momentum=0.9").unwrap_err().to_string().contains("adam has no such setting"));
        assert!(read("kind=sgd nesterov=true").unwrap_err().to_string().contains("needs a momentum"));
    }
}
