//! How the learning rate moves over a run.

use serde::Serialize;

use super::config::MOST_STEPS;
use crate::error::Result;
use crate::settings::{Choice, Settings};

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
enum Decay {
    Constant,
    /// Half a cosine, from the whole rate after the warm-up to nothing after the last step.
    Cosine,
}

impl Choice for Decay {
    const ALL: &[Self] = &[Self::Constant, Self::Cosine];

    fn name(self) -> &'static str {
        ["constant", "cosine"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Schedule {
    #[serde(rename = "schedule")]
    decay: Decay,
    /// The rate rises evenly over so many steps.
    warmup_steps: usize,
}

impl Schedule {
    pub(super) fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            decay: settings.choice("optimizer.schedule")?.unwrap_or(Decay::Constant),
            warmup_steps: settings.count("optimizer.warmup_steps", 0..=MOST_STEPS)?.unwrap_or(0),
        })
    }

    /// The share of `optimizer.lr` for `step` of `steps`, counted from 1.
    pub(super) fn share(self, step: usize, steps: usize) -> f64 {
        let Some(taken) = step.checked_sub(self.warmup_steps + 1) else {
            return step as f64 / self.warmup_steps as f64;
        };
        match self.decay {
            Decay::Constant => 1.0,
            Decay::Cosine => {
                let progress = taken as f64 / (steps.max(step) - self.warmup_steps) as f64;
                (1.0 + (std::f64::consts::PI * progress).cos()) / 2.0
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_close;

    #[test]
    fn the_rate_rises_evenly_and_falls_by_a_cosine() {
        let shares =
            |decay, warmup_steps| [1, 2, 3, 4, 5].map(|step| Schedule { decay, warmup_steps }.share(step, 5));
        assert_eq!(shares(Decay::Constant, 0), [1.0; 5]);
        assert_close(&shares(Decay::Cosine, 2), &[0.5, 1.0, 1.0, 0.75, 0.25], 1e-15, "cosine");
    }
}
