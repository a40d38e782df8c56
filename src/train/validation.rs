//! The loss in eval mode on held-out data, and the weights that gave the lowest.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::run_folder::BEST_FILE;
use super::{Progress, RunConfig};
use crate::data::{Fingerprint, Source};
use crate::error::{Error, Result};
use crate::formats::weights::{Note, WeightsFile};
use crate::models::{Model, stored};
use crate::schedule::plan::Plan;

const NOTE_KEY: &str = "best";

/// The mean over the first `batches`, and their samples. The loss is `None` if no sample has a label.
pub(crate) fn mean_loss(
    config: &RunConfig,
    model: &Model,
    source: &mut dyn Source,
    plan: &Plan,
    batches: usize,
    progress: &mut dyn Progress,
) -> Result<(Option<f64>, usize)> {
    let (mut sum, mut all_terms, mut samples) = (0.0, 0.0, 0);
    progress.start(batches, "batch");
    for step in 1..=batches {
        let mut batch = config.begin_batch(source, step, plan)?;
        let (loss, terms) = model.score(&mut batch, plan.strategy)?;
        (sum, all_terms, samples) = (sum + loss * terms, all_terms + terms, samples + batch.split.samples);
        progress.advance(step, "");
    }
    Ok(((all_terms > 0.0).then(|| sum / all_terms), samples))
}

/// Stored with the best weights, so that the two cannot part ways.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Best {
    pub(super) step: usize,
    pub(super) loss: f64,
    data: Fingerprint,
    batches: usize,
}

pub(super) struct Validation {
    source: Box<dyn Source>,
    plan: Plan,
    data: Fingerprint,
    batches: usize,
    pub(super) best: Option<Best>,
}

impl Validation {
    pub(super) fn open(
        config: &RunConfig,
        mut source: Box<dyn Source>,
        plan: &Plan,
        training: Fingerprint,
    ) -> Result<Self> {
        let (plan, data) = (plan.keeping_nothing(), config.data.for_validation().fingerprint()?);
        crate::system::allocator::release_small_blocks();
        source.open(&plan)?;
        if data == training {
            log::warn!("data.validation is the training data, so its loss cannot show overfitting");
        }
        if config.model.architecture.objectives().len() > 1 {
            log::warn!(
                "a GAN's validation loss is its discriminator's; the lowest need not give the best images"
            );
        }
        let batches = source.steps_per_epoch().min(config.train.validation_batches.unwrap_or(usize::MAX));
        Ok(Self { source, plan, data, batches, best: None })
    }

    /// Goes on from the best weights of `run`, if they were judged on the same data.
    pub(super) fn recall(&mut self, run: &Path) {
        let path = run.join(BEST_FILE);
        let note = WeightsFile::open(&path).ok().and_then(|file| file.note?.more.remove(NOTE_KEY));
        let best = note.and_then(|note| serde_json::from_value::<Best>(note).ok());
        self.best = best.filter(|best| (best.data, best.batches) == (self.data, self.batches));
        if self.best.is_none() && path.exists() {
            log::warn!("{} was not judged on this validation data, and will be replaced", path.display());
        }
    }

    /// Saves the model into any `run` if it is the best so far. `None` if its loss is not finite.
    pub(super) fn judge(
        &mut self,
        config: &RunConfig,
        model: &Model,
        step: usize,
        run: Option<&Path>,
    ) -> Result<Option<f64>> {
        let (loss, _) = mean_loss(config, model, &mut *self.source, &self.plan, self.batches, &mut ())?;
        let loss = loss.ok_or_else(|| {
            Error::Usage("data.validation: no sample has a label; use labelled data".into())
        })?;
        if !loss.is_finite() {
            log::warn!(
                "the validation loss after step {step} is not finite; check the scale of data.validation"
            );
            return Ok(None);
        }
        if let Some(run) = run.filter(|_| self.best.is_none_or(|best| loss < best.loss)) {
            let best = Best { step, loss, data: self.data, batches: self.batches };
            stored::save(
                model,
                &run.join(BEST_FILE),
                &Note::new(config.carried_by_weights()).with(NOTE_KEY, best),
            )?;
            self.best = Some(best);
        }
        Ok(Some(loss))
    }
}
