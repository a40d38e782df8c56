//! A model, its optimisers and its data, stepping together.

use std::path::Path;

use burn::tensor::Tensor;

use super::checkpoint::Position;
use super::optimizer::Optimizer;
use super::{RunConfig, Workload};
use crate::data::{PREVIEW_STEP, Source};
use crate::error::{Error, Result};
use crate::formats::weights::{Stored, WeightsFile};
use crate::models::state::{State, StateEntry};
use crate::models::stored::{self, Dialect};
use crate::models::{Model, Part, Preview, Step, Update, Work};
use crate::ops::descent::find_non_finite;
use crate::random::{Key, Purpose};
use crate::schedule::plan::Plan;
use crate::schedule::spill::SpillFile;
use crate::schedule::{Schedule, Shared};
use crate::size::counted;
use crate::system::allocator;
use crate::system::interrupt::Deferral;
use crate::system::ranks::Share;

pub(crate) struct Stepped {
    /// Each one's loss, and the norm of its gradient before clipping.
    pub(crate) objectives: Vec<(f64, f64)>,
    pub(crate) lr: f64,
    pub(crate) samples: usize,
}

/// Sees each objective's update before it changes the model.
pub(crate) type Inspector<'a> = &'a mut dyn FnMut(&Model, &Update) -> Result<()>;

pub(crate) struct Session {
    model: Model,
    /// One for each objective.
    optimizers: Vec<Optimizer>,
    /// For each objective, those of its losses.
    schedules: Vec<Vec<Schedule>>,
    spill: Option<SpillFile>,
    source: Box<dyn Source>,
    config: RunConfig,
    /// Of the whole run.
    pub(super) steps: usize,
    plan: Plan,
    /// Whether a step has changed some tensors and not yet all.
    is_torn: bool,
    /// The latest tensors that gave a finite loss, and the steps that they had taken.
    last_good: (Vec<Tensor<1>>, Option<usize>),
}

impl Session {
    /// Call it on the plan's threads.
    pub(crate) fn open(config: &RunConfig, mut source: Box<dyn Source>, plan: Plan) -> Result<Self> {
        source.open(&plan)?;
        let (mut schedules, mut file_bytes) = (Vec::new(), 0);
        for losses in Workload::new(config, &*source, Work::Train).schedules(&plan) {
            file_bytes = losses.iter().map(|(_, estimate)| estimate.file_bytes).fold(file_bytes, usize::max);
            schedules.push(losses.into_iter().map(|(schedule, _)| schedule).collect());
        }
        config.model.definition.scheduler.forget();
        allocator::release_small_blocks();
        let folder = config.memory.spill.as_ref().filter(|_| plan.storage.uses_folder());
        let spill = folder.map(|folder| SpillFile::create(folder, file_bytes)).transpose()?;
        let model = config.model.build(config.seed, Part::Whole, &config.device())?;
        let optimizer = |prefix: &str| {
            let own = model
                .tensors()
                .into_iter()
                .filter(|(entry, _)| entry.is_trained && entry.name.starts_with(prefix));
            Optimizer::new(
                config.optimizer,
                own.map(|(entry, _)| (entry.name.clone(), entry.len())),
                &config.device(),
            )
        };
        let optimizers = config
            .model
            .architecture
            .objectives()
            .iter()
            .map(|objective| optimizer(objective.parameters))
            .collect();
        Ok(Self {
            // Copies, so that the first step holds as much as any other.
            last_good: (snapshot(&model).into_iter().map(|tensor| tensor * 1.0).collect(), None),
            config: config.clone(),
            steps: config.train.steps(source.steps_per_epoch())?,
            model,
            optimizers,
            schedules,
            spill,
            source,
            plan,
            is_torn: false,
        })
    }

    pub(crate) fn model(&self) -> &Model {
        &self.model
    }

    pub(super) fn is_between_steps(&self) -> bool {
        !self.is_torn
    }

    /// A checkpoint's: the model's and the optimisers', with PyTorch's names and layouts.
    pub(super) fn tensors(&self) -> Vec<Stored<'static>> {
        let mut tensors = stored::tensors(&self.model, Part::Whole, Dialect::Pytorch);
        tensors.iter_mut().for_each(|tensor| tensor.name.insert_str(0, "model."));
        for (entry, _) in self.model.tensors() {
            for (buffer, state) in self.optimizers.iter().flat_map(|optimizer| optimizer.buffers(&entry)) {
                tensors.push(entry.stored(state_name(&entry, buffer), Dialect::Pytorch, state));
            }
        }
        tensors
    }

    /// The optimisers' state, from the `file` that the model was loaded from.
    pub(super) fn restore(&mut self, file: &Path, position: &Position) -> Result<()> {
        if position.step > self.steps {
            let (key, taken) = (self.config.train.length_key(), counted(position.step, "step"));
            return Err(Error::Usage(format!(
                "{key}: the run has taken {taken}, and this ends it at {}; raise it",
                self.steps
            )));
        }
        let mut file = WeightsFile::open(file)?;
        let entries: Vec<_> = self.model.tensors().into_iter().map(|(entry, _)| entry).collect();
        for optimizer in self.optimizers.iter_mut().filter(|_| position.updates > 0) {
            optimizer.steps = position.updates as i32;
            optimizer.restore(&entries, |entry, buffer, state| {
                entry.read(&mut file, &state_name(entry, buffer), state)
            })?;
        }
        Ok(())
    }

    pub(crate) fn step(&mut self, step: usize, inspect: Inspector) -> Result<Stepped> {
        let mut batch = self.config.begin_batch(&mut *self.source, step, &self.plan)?;
        let (lr, mut objectives, mut deferral) =
            (self.config.optimizer.rate(step, self.steps), Vec::new(), None);
        let (dropout, shared) =
            (Key::new(self.config.seed, Purpose::Dropout).with(step), &mut Shared::default());
        for (objective, optimizer) in self.optimizers.iter_mut().enumerate() {
            let (schedules, spill) = (&self.schedules[objective], self.spill.as_ref());
            let mut update = self
                .model
                .differentiate(&mut batch, Step { objective, dropout, schedules, spill, shared })?;
            if !update.loss.is_finite() {
                return Err(not_finite("the loss", step, step > 1));
            }
            inspect(&self.model, &update)?;
            if objective == 0 {
                self.last_good = (snapshot(&self.model), Some(step - 1));
                (deferral, self.is_torn) = (Some(Deferral::begin()), true);
            }
            let norm = update.gradients.norm(self.model.tensors().into_iter().map(|(entry, _)| entry.id));
            let descent = optimizer.begin_step(lr, norm);
            #[cfg(feature = "gpu")]
            let mut updated = optimizer.update_together(&descent, on_gpu(&self.model, &update));
            self.model.replace(&mut |entry, tensor| match update.gradients.of(entry.id) {
                #[cfg(feature = "gpu")]
                Some(crate::chunk::Sum::Gpu(_)) => updated.remove(&entry.name).unwrap_or(tensor),
                Some(gradient) => optimizer.update(&descent, &entry.name, tensor, gradient),
                None => update.buffers.remove(&entry.id).unwrap_or(tensor),
            });
            if let Some(place) = find_non_finite(snapshot(&self.model)) {
                return Err(not_finite(&self.model.tensors()[place].0.name, step, true));
            }
            objectives.push((update.loss, norm));
        }
        self.is_torn = false;
        drop(deferral);
        Ok(Stepped { objectives, lr, samples: batch.split.samples })
    }

    /// Returns how many steps those weights had taken, or `None` if no loss was ever finite.
    pub(super) fn restore_last_good(&mut self) -> Option<usize> {
        let mut tensors = self.last_good.0.iter();
        self.model.replace(&mut |_, _| tensors.next().expect("a snapshot of this model").clone());
        self.last_good.1
    }

    pub(super) fn preview(&mut self) -> Result<Preview> {
        let batch = self.config.begin_batch(&mut *self.source, PREVIEW_STEP, &self.plan)?;
        self.config.model.architecture.preview(
            &self.model,
            batch.shared(Share::ALONE),
            &self.config.data.preparation,
        )
    }
}

/// The name, the values and the gradient of each parameter that has a gradient on a GPU.
#[cfg(feature = "gpu")]
fn on_gpu(model: &Model, update: &Update) -> Vec<(String, [Tensor<1>; 2])> {
    let with_gradient = |(entry, values): (StateEntry, Tensor<1>)| match update.gradients.of(entry.id)? {
        crate::chunk::Sum::Gpu(sum) => Some((entry.name, [values, sum.0.clone()])),
        _ => None,
    };
    model.tensors().into_iter().filter_map(with_gradient).collect()
}

fn state_name(entry: &StateEntry, buffer: &str) -> String {
    format!("optimizer.{}.{buffer}", entry.name)
}

fn not_finite(what: &str, step: usize, has_updated: bool) -> Error {
    let advice = if has_updated {
        "Lower optimizer.lr, or scale the data down"
    } else {
        "Check the scale of the data and of model.weights"
    };
    Error::NotFinite { what: format!("{what} turned non-finite at step {step}"), advice }
}

fn snapshot(model: &Model) -> Vec<Tensor<1>> {
    model.tensors().into_iter().map(|(_, tensor)| tensor).collect()
}
