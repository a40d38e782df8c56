//! A run's settings: each component's own, assembled.

use std::collections::BTreeMap;

use burn::tensor::Device;
use serde::Serialize;

use super::optimizer::OptimizerConfig;
use crate::config::Settings;
use crate::data::{Batch, DataConfig, Preparation, Source, SupervisedData, Synthetic, Values};
use crate::error::{Error, Result};
use crate::models::{ModelConfig, Supervised, Work};
use crate::schedule::plan::{MAX_SAMPLES, MemoryConfig, Plan};
use crate::schedule::planner::Request;
use crate::size::grouped;
use crate::system::device::{Precision, Processor};
use crate::system::ranks::{self, Share};

pub(super) const MAX_STEPS: usize = 10_000_000;
/// All are compared with all.
const MAX_VIEWS: usize = 1 << 16;
const MAX_THREADS: usize = 4096;
/// In one batch. It keeps every predicted size within 64 bits.
const MAX_VALUES: usize = 1 << 38;

#[derive(Clone, Serialize)]
pub(crate) struct RunConfig {
    pub(crate) seed: u64,
    pub(crate) device: Processor,
    #[serde(skip_serializing_if = "Precision::is_default")]
    pub(crate) precision: Precision,
    pub(crate) threads: Option<usize>,
    pub(crate) model: ModelConfig,
    pub(crate) data: DataConfig,
    pub(crate) memory: MemoryConfig,
    pub(crate) optimizer: OptimizerConfig,
    pub(crate) train: TrainConfig,
    /// Of each batch, this process's.
    #[serde(skip)]
    pub(crate) share: Share,
}

/// `[train]`.
#[derive(Clone, Serialize)]
pub(crate) struct TrainConfig {
    #[serde(flatten)]
    length: Length,
    pub(crate) batch: usize,
    pub(super) save_every: usize,
    pub(super) save_minutes: f64,
    validate_every: Option<usize>,
    pub(super) validation_batches: Option<usize>,
    pub(crate) pictures: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Length {
    Steps(usize),
    Epochs(usize),
}

impl TrainConfig {
    fn read(settings: &mut Settings) -> Result<Self> {
        let lengths =
            (settings.count("train.steps", 1..=MAX_STEPS)?, settings.count("train.epochs", 1..=MAX_STEPS)?);
        let typed = ["train.steps", "train.epochs"].map(|key| settings.is_from_command_line(key));
        let length = match (lengths, typed) {
            ((steps, None), _) | ((steps, _), [true, false]) => Length::Steps(steps.unwrap_or(200)),
            ((None, Some(epochs)), _) | ((_, Some(epochs)), [false, true]) => Length::Epochs(epochs),
            _ => return Err(settings.refuse("train.epochs", "train.steps is set too; keep one of them")),
        };
        // The launch has read it, and no run folder records it.
        settings.path("train.out")?;
        Ok(Self {
            length,
            batch: settings.count("train.batch", 1..=MAX_SAMPLES)?.unwrap_or(32),
            save_every: settings.count("train.save_every", 1..=MAX_STEPS)?.unwrap_or(100),
            save_minutes: settings
                .number("train.save_minutes", "a number above 0", |minutes| minutes > 0.0)?
                .unwrap_or(10.0),
            validate_every: settings.count("train.validate_every", 1..=MAX_STEPS)?,
            validation_batches: settings.count("train.validation_batches", 1..=MAX_STEPS)?,
            pictures: settings.flag("train.pictures")?.unwrap_or(true),
        })
    }

    pub(super) fn steps(&self, steps_per_epoch: usize) -> Result<usize> {
        match self.length {
            Length::Steps(steps) => Ok(steps),
            Length::Epochs(epochs) => {
                epochs.checked_mul(steps_per_epoch).filter(|&steps| steps <= MAX_STEPS).ok_or_else(|| {
                    Error::Usage(format!(
                        "train.epochs: {epochs} epochs of {steps_per_epoch} steps are over {} steps",
                        grouped(MAX_STEPS)
                    ))
                })
            }
        }
    }

    pub(super) fn validate_every(&self) -> usize {
        self.validate_every.unwrap_or(self.save_every)
    }

    pub(super) fn length_key(&self) -> &'static str {
        if matches!(self.length, Length::Steps(_)) { "train.steps" } else { "train.epochs" }
    }

    pub(crate) fn for_one_step(&self) -> Self {
        Self { length: Length::Steps(1), validation_batches: Some(1), ..self.clone() }
    }
}

impl RunConfig {
    pub(crate) fn read(mut settings: Settings) -> Result<Self> {
        let config = Self::take(&mut settings)?;
        settings.finish().map(|()| config)
    }

    pub(super) fn take(settings: &mut Settings) -> Result<Self> {
        let device = Processor::read(settings)?;
        let model = ModelConfig::read(settings)?;
        let preparation = model.architecture.preparation(settings)?;
        Ok(Self {
            seed: settings.count("seed", 0..=i64::MAX as usize)?.unwrap_or(0) as u64,
            device,
            precision: Precision::read(settings, device)?,
            threads: settings.count("threads", 1..=MAX_THREADS)?,
            data: DataConfig::read(settings, preparation)?,
            model,
            memory: MemoryConfig::read(settings)?,
            optimizer: OptimizerConfig::read(settings)?,
            train: TrainConfig::read(settings)?,
            share: ranks::world().share,
        })
    }

    /// The model and its `[data]`, if it has one input and one target.
    pub(crate) fn supervised(&self) -> Option<(&Supervised, &SupervisedData)> {
        let Preparation::Supervised(data) = &self.data.preparation else { return None };
        Some((self.model.architecture.as_supervised()?, data))
    }

    pub(crate) fn device(&self) -> Device {
        self.device.device()
    }

    pub(crate) fn request(&self) -> Request {
        Request::on_this_machine(self.memory.clone(), self.threads, self.device, self.precision)
    }

    /// The config's data, or noise for work that takes only that; or else random values in batches of the shape `input`.
    pub(crate) fn source(&self, input: Option<&[usize]>, work: Work) -> Result<Box<dyn Source>> {
        if work == Work::Train {
            self.model.check_trainable()?;
        }
        let architecture = &self.model.architecture;
        let (schema, key) =
            (architecture.schema(work), if input.is_some() { "--input" } else { "train.batch" });
        let mut source = match input {
            Some(shape) => {
                let refuse =
                    |expected| Error::Usage(format!("--input: expected {expected}, found {shape:?}"));
                let (counts, sample) = shape.split_at(schema.leading_axes(shape));
                let shapes = schema.shapes(sample, self.data.preparation.layout()).map_err(refuse)?;
                let samples = Some(counts.iter().product()).filter(|&samples| samples <= MAX_SAMPLES);
                let samples =
                    samples.ok_or_else(|| refuse(format!("at most {} samples", grouped(MAX_SAMPLES))))?;
                Box::new(Synthetic::new(&schema, shapes, samples, self.seed))
            }
            None if schema.arrays[0].values == Values::Noise => {
                Box::new(Synthetic::new(&schema, schema.smallest_shapes(), self.train.batch, self.seed))
            }
            None => self.data.source(schema, self.seed, self.train.batch)?,
        };
        let (batch, sample) = (source.batch(), self.data.preparation.layout().outer(source.sample_shape()));
        if sample
            .iter()
            .try_fold(batch, |values, &axis| values.checked_mul(axis))
            .is_none_or(|values| values > MAX_VALUES)
        {
            return Err(Error::Usage(format!(
                "{key}: {batch} samples of {sample:?} are over 2^38 values; use a smaller batch"
            )));
        }
        if architecture.schema(work).is_paired && (batch % 2 == 1 || !(4..=MAX_VIEWS).contains(&batch)) {
            return Err(Error::Usage(format!(
                "{key}: the contrastive loss takes two views of each place; expected an even batch from 4 to {}, found {batch}",
                grouped(MAX_VIEWS)
            )));
        }
        let needs_two = work == Work::Train && architecture.normalised_values(source.sample_shape()) < 2;
        if needs_two && architecture.as_supervised().is_some() {
            source.drop_lone_sample();
        }
        if needs_two && source.smallest_batch() < 2 {
            return Err(Error::Usage(format!(
                "{key}: a batch of 1 sample of {sample:?} gives BatchNorm one value a channel, which has no variance; \
                 use larger samples, or a batch that never holds just one"
            )));
        }
        Ok(source)
    }

    /// The same batches in every run, whatever its seed.
    pub(crate) fn validation_source(&self) -> Result<Option<Box<dyn Source>>> {
        let held_out = Self { seed: 0, data: self.data.for_validation(), ..self.clone() };
        self.data.validation.as_ref().map(|_| held_out.source(None, Work::Score)).transpose()
    }

    pub(crate) fn begin_batch<'a>(
        &self,
        source: &'a mut dyn Source,
        step: usize,
        plan: &Plan,
    ) -> Result<Batch<'a>> {
        let slices = self.model.definition.slices(source.sample_shape());
        Batch::begin(source, step, slices, plan, &self.device()).map(|batch| batch.shared(self.share))
    }

    /// Every setting that has a value.
    pub(super) fn keys(&self) -> BTreeMap<String, toml::Value> {
        let flat = |(name, value): (String, toml::Value)| match value {
            toml::Value::Table(section) => {
                section.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
            }
            value => vec![(name, value)],
        };
        toml::Table::try_from(self.clone().with_paths_as_text())
            .into_iter()
            .flatten()
            .flat_map(flat)
            .collect()
    }

    /// As TOML that repeats the run from any folder: with the plan's choices, and absolute paths.
    pub(crate) fn resolved(&self, plan: &Plan) -> Result<String> {
        let mut config = self.clone();
        (config.threads, config.memory.strategy, config.memory.chunk) =
            (Some(plan.threads), Some(plan.strategy), Some(plan.chunk));
        let data = [&mut config.data.path, &mut config.data.validation].into_iter().flatten().flatten();
        let weights = config.model.weights.iter_mut().filter(|path| crate::pretrained::find(path).is_none());
        for path in weights.chain(&mut config.memory.spill).chain(data) {
            *path = std::path::absolute(&path).map_err(Error::reading(path))?;
        }
        toml::to_string(&config.with_paths_as_text())
            .map_err(|error| Error::Usage(format!("cannot write these settings as TOML: {error}")))
    }

    /// As TOML: what it takes to use the weights again, and nothing about this run or machine.
    pub(crate) fn carried_by_weights(&self) -> String {
        #[derive(Serialize)]
        struct Carried {
            model: toml::Table,
            data: Preparation,
        }
        let model = self.model.carried_by_weights();
        toml::to_string(&Carried { model, data: self.data.preparation.clone() }).expect("plain data")
    }
}
