//! A model, its optimisers and its data, stepping together.

use burn::tensor::Device;

use super::RunConfig;
use super::optimizer::Optimizer;
use crate::chunk::Outcome;
use crate::data::{Batch, PREVIEW_STEP, Preparation, Source};
use crate::error::{Error, Result};
use crate::memory::plan::Plan;
use crate::models::state::values;
use crate::models::{Model, Preview};

pub(crate) struct Stepped {
    /// One for each objective.
    pub(crate) losses: Vec<f64>,
    pub(crate) samples: usize,
}

/// Sees each objective's outcome before it changes the model.
pub(crate) type Inspector<'a> = &'a mut dyn FnMut(&dyn Model, &Outcome) -> Result<()>;

pub(crate) struct Session {
    model: Box<dyn Model>,
    /// One for each objective.
    optimizers: Vec<Optimizer>,
    source: Box<dyn Source>,
    preparation: Preparation,
    /// What a chunk counts in one sample.
    slices: usize,
    /// Of the whole run.
    pub(super) steps: usize,
    plan: Plan,
    device: Device,
    /// The latest tensors that gave a finite loss, and the steps that they had taken.
    last_good: (Vec<Vec<f32>>, Option<usize>),
}

impl Session {
    /// Call it on the plan's threads.
    pub(crate) fn open(config: &RunConfig, mut source: Box<dyn Source>, plan: Plan) -> Result<Self> {
        source.open(&plan)?;
        let device = config.device();
        let model = config.model.build(config.seed, &device.clone().autodiff())?;
        let optimizer = |prefix: &str| {
            let own = model
                .tensors()
                .into_iter()
                .filter(|(slot, _)| slot.is_trained && slot.name.starts_with(prefix));
            Optimizer::new(config.optimizer, own.map(|(slot, _)| (slot.name.clone(), slot.len())))
        };
        let optimizers = config
            .model
            .architecture
            .objectives()
            .iter()
            .map(|objective| optimizer(objective.parameters))
            .collect();
        Ok(Self {
            last_good: (snapshot(&*model), None),
            preparation: config.data.preparation.clone(),
            slices: config.model.architecture.slices(source.sample_shape()),
            steps: config.train.steps(source.steps_per_epoch())?,
            model,
            optimizers,
            source,
            plan,
            device,
        })
    }

    pub(crate) fn model(&self) -> &dyn Model {
        &*self.model
    }

    pub(crate) fn step(&mut self, step: usize, inspect: Inspector) -> Result<Stepped> {
        let mut batch = Batch::begin(&mut *self.source, step, self.slices, &self.plan, &self.device)?;
        let mut losses = Vec::new();
        for (objective, optimizer) in self.optimizers.iter_mut().enumerate() {
            let outcome = self.model.differentiate(objective, &mut batch, self.plan.strategy)?;
            if !outcome.loss.is_finite() {
                return Err(not_finite("the loss", step, step > 1));
            }
            inspect(&*self.model, &outcome)?;
            if objective == 0 {
                self.last_good.0.clear();
                self.last_good = (snapshot(&*self.model), Some(step - 1));
            }
            outcome.update_running_statistics();
            optimizer.begin_step(self.steps);
            let mut spoilt = None;
            self.model.edit(&mut |slot, values| {
                if let Some(gradient) = outcome.gradients.of(slot.id) {
                    optimizer.update(&slot.name, values, gradient);
                }
                // `fold` vectorises; `all` does not.
                if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                    spoilt.get_or_insert_with(|| slot.name.clone());
                }
            });
            if let Some(name) = spoilt {
                return Err(not_finite(&name, step, true));
            }
            losses.push(outcome.loss);
        }
        Ok(Stepped { losses, samples: batch.split.samples })
    }

    /// Returns how many steps those weights had taken, or `None` if no loss was ever finite.
    pub(super) fn restore_last_good(&mut self) -> Option<usize> {
        let mut tensors = self.last_good.0.iter();
        self.model
            .edit(&mut |_, values| values.copy_from_slice(tensors.next().expect("a snapshot of this model")));
        self.last_good.1
    }

    pub(super) fn preview(&mut self) -> Result<Preview> {
        let batch = Batch::begin(&mut *self.source, PREVIEW_STEP, self.slices, &self.plan, &self.device)?;
        self.model.preview(batch, &self.preparation)
    }
}

fn not_finite(what: &str, step: usize, has_updated: bool) -> Error {
    let advice = if has_updated {
        "Lower optimizer.lr, or scale the data down"
    } else {
        "Check the scale of the data and of model.weights"
    };
    Error::NotFinite { what: format!("{what} turned non-finite at step {step}"), kept: String::new(), advice }
}

fn snapshot(model: &dyn Model) -> Vec<Vec<f32>> {
    model.tensors().into_iter().map(|(_, tensor)| values(tensor)).collect()
}
