//! `leanburn infer`: an array through a model in eval mode, a chunk at a time.

use std::path::Path;
use std::time::Instant;

use super::ArrayReport;
use crate::data::{Arrays, Batch, Source};
use crate::error::{Error, Result};
use crate::formats::element::Element;
use crate::formats::npy;
use crate::memory::plan::Plan;
use crate::memory::planner::Job;
use crate::models::state::{carried_settings, values};
use crate::models::{Model, Part, Work};
use crate::settings::Settings;
use crate::size::Bytes;
use crate::train::{CONFIG_FILE, RunConfig, WEIGHTS_FILE, Workload};

/// The config of `model`, a run folder or a weights file. Later layers win: the run's budget, `file`,
/// what the weights carry, then `overrides`.
pub(crate) fn model_config(model: &Path, file: Option<Settings>, overrides: Settings) -> Result<RunConfig> {
    if overrides.has("model.weights") {
        return Err(overrides
            .refuse("model.weights", "the weights are the command's first argument; name them there"));
    }
    let (weights, run_config) =
        (if model.is_dir() { model.join(WEIGHTS_FILE) } else { model.into() }, model.join(CONFIG_FILE));
    let carried = carried_settings(&weights)?;
    if carried.is_none() && file.is_none() && !overrides.has("model.kind") {
        return Err(Error::file(
            &weights,
            "these weights do not say which model they belong to; pass --config FILE",
        ));
    }
    let budget = run_config
        .exists()
        .then(|| Settings::from_file(&run_config))
        .transpose()?
        .map(|run| run.only("memory.budget"));
    let mut settings = Settings::default();
    [budget, file, carried, Some(overrides)].into_iter().flatten().for_each(|layer| settings.overlay(layer));
    let mut config = RunConfig::read(settings)?;
    config.model.weights = Some(weights);
    Ok(config)
}

pub(crate) fn infer(config: &RunConfig, part: Option<Part>, input: &Path, out: &Path) -> Result<ArrayReport> {
    let (start, architecture) = (Instant::now(), &config.model.architecture);
    super::check_apart(config.model.weights.as_deref().into_iter().chain([input]), [Some(out)])?;
    let part = part.unwrap_or(architecture.default_part());
    let arrays = Arrays::in_order(&[input.into()], architecture.sample_axes(), &|shape| {
        architecture.check_sample(shape)
    })?;
    let workload = Workload::new(config, &arrays, Work::Infer(part));
    let (plan, shape) =
        (config.request().plan(&workload)?, [arrays.leading_shape(), &workload.output_shape()].concat());
    log::info!("plan: {plan}; predicted peak {}", Bytes(workload.peak_bytes(&plan)));

    let mut file = npy::create(out, Element::F32, &shape, false)?;
    plan.run(|| {
        Evaluator::open(config, Box::new(arrays), plan)?.run(part, &mut |outputs| match outputs
            .iter()
            .all(|value| value.is_finite())
        {
            true => file.append(bytemuck::cast_slice(outputs)),
            false => Err(Error::Failed(format!(
                "the model overflows on {}; check the scale of its values, and that training did not diverge",
                input.display()
            ))),
        })
    })?;
    file.commit()?;
    Ok(ArrayReport::new(shape, start, out))
}

/// A model in eval mode, with its data.
pub(super) struct Evaluator<'a> {
    config: &'a RunConfig,
    model: Box<dyn Model>,
    source: Box<dyn Source>,
    plan: Plan,
}

impl<'a> Evaluator<'a> {
    /// Call it on the plan's threads.
    pub(super) fn open(config: &'a RunConfig, mut source: Box<dyn Source>, plan: Plan) -> Result<Self> {
        source.open(&plan)?;
        Ok(Self { config, model: config.model.build(config.seed, &config.device())?, source, plan })
    }

    /// Hands `take` the outputs of the first batch, chunk by chunk.
    pub(super) fn run(&mut self, part: Part, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut batch = Batch::begin(&mut *self.source, 1, &self.plan, &self.config.device())?;
        batch.split.chunks().try_for_each(|samples| {
            take(&values(self.model.infer(part, &mut batch, samples, self.plan.strategy)?))
        })
    }
}
