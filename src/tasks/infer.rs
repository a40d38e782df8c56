//! `leanburn infer`: an array through a model in eval mode, a chunk at a time.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::ArrayReport;
use crate::config::Settings;
use crate::data::{Arrays, Batch, Preparation, Slab, Source};
use crate::error::{Error, Result};
use crate::formats::element::Element;
use crate::formats::npy;
use crate::formats::weights::WeightsFile;
use crate::graph::slices_of;
use crate::models::state::values;
use crate::models::stored::{carried_settings, part_of};
use crate::models::{Model, Output, Part, Supervised, Work, for_each_output};
use crate::ops::descent::all_finite;
use crate::schedule::plan::Plan;
use crate::schedule::planner::Job;
use crate::size::{Bytes, FLOAT};
use crate::system::device::Processor;
use crate::train::{BEST_FILE, CONFIG_FILE, Progress, RunConfig, WEIGHTS_FILE, Workload, mean_loss};

/// The config of `model`, a run folder or a weights file. Later layers win: the run's budget, `file`,
/// what the weights carry, then `overrides`. If none gives the size of a patch, it is the one that suits `scans`.
pub(crate) fn model_config(
    model: &Path,
    is_best: bool,
    file: Option<Settings>,
    overrides: Settings,
    scans: &[PathBuf],
) -> Result<RunConfig> {
    if overrides.has("model.weights") {
        return Err(overrides
            .refuse("model.weights", "the weights are the command's first argument; name them there"));
    }
    let (weights, run_config) = (weights_of(model, is_best)?, model.join(CONFIG_FILE));
    let carried = carried_settings(&weights)?;
    if carried.is_none() && file.is_none() && !overrides.has("model.kind") {
        return Err(Error::file(
            &weights,
            "these weights do not say which model they belong to; pass --config FILE",
        ));
    }
    let mut named = Settings::default();
    [file, carried, Some(overrides)].into_iter().flatten().for_each(|layer| named.overlay(layer));
    let run = if run_config.exists() { Settings::from_file(&run_config)? } else { Settings::default() };
    // A budget for a GPU's memory says nothing of the CPU's.
    let applies = !names_gpu(&run)? || names_gpu(&named)?;
    let mut settings = run.only(if applies { &["memory.budget"] } else { &[] });
    settings.overlay(named);
    let file = WeightsFile::open(&weights)?;
    let mut config = RunConfig::read_for_weights(settings.clone(), &file)?;
    if !scans.is_empty() && matches!(config.data.preparation, Preparation::Patches(_)) {
        settings.set_paths("data.path", scans);
        config = RunConfig::read_for_data(settings)?;
    }
    config.model.held = part_of(&file);
    config.model.take_weights(weights);
    Ok(config)
}

/// That GPU need not be on this machine.
fn names_gpu(settings: &Settings) -> Result<bool> {
    Ok(settings
        .clone()
        .text("device")?
        .and_then(|device| Processor::parse(&device))
        .is_some_and(Processor::is_gpu))
}

fn weights_of(model: &Path, is_best: bool) -> Result<PathBuf> {
    match (model.is_dir(), is_best) {
        (true, false) => Ok(model.join(WEIGHTS_FILE)),
        (false, false) => Ok(model.into()),
        (true, true) if model.join(BEST_FILE).exists() => Ok(model.join(BEST_FILE)),
        (true, true) => Err(Error::file(
            model,
            "this run has no best weights; train with data.validation, or drop --best",
        )),
        (false, true) => {
            Err(Error::file(model, "--best takes a run folder, and this is none; name one, or drop --best"))
        }
    }
}

pub(crate) fn infer(config: &RunConfig, part: Option<Part>, input: &Path, out: &Path) -> Result<ArrayReport> {
    let (start, architecture) = (Instant::now(), &config.model.architecture);
    let (part, layout) = (config.model.part(part)?, config.data.preparation.layout());
    let arrays = Arrays::in_order(&[input.into()], architecture.schema(Work::Infer(part)), layout)?;
    let workload = Workload::new(config, &arrays, Work::Infer(part));
    let (plan, sample) = (config.request().plan(&workload)?, workload.output_shape());
    let (shape, depth) = ([arrays.leading_shape(), &layout.outer(&sample)].concat(), workload.slices());
    log::info!("plan: {plan}; predicted peak {}", Bytes(workload.peak_bytes(&plan)));

    let mut file = npy::create(out, Element::F32, &shape, false)?;
    let header = file.position()?;
    plan.run(|| {
        Evaluator::open(config, Box::new(arrays), plan, part)?.run(&mut |(samples, slices), outputs| {
            if !all_finite(outputs) {
                return Err(super::overflow(input));
            }
            // A slab owns its share of the output's slices, which may be none.
            let slices = match slices_of(&sample) {
                1 => 0..sample[0],
                count => slices.start * count / depth..slices.end * count / depth,
            };
            for (index, output) in samples.clone().zip(outputs.chunks((outputs.len() / samples.len()).max(1)))
            {
                Slab { shape: &sample, layout, sample: index, slices: slices.clone() }
                    .write(output, |place, run| {
                        file.write_at(header + (place * FLOAT) as u64, bytemuck::cast_slice(run))
                    })?;
            }
            Ok(())
        })
    })?;
    file.commit()?;
    Ok(ArrayReport::new(shape, start, out))
}

/// A model in eval mode, with its data.
pub(super) struct Evaluator<'a> {
    config: &'a RunConfig,
    model: Model,
    source: Box<dyn Source>,
    plan: Plan,
    part: Part,
}

impl<'a> Evaluator<'a> {
    /// Call it on the plan's threads.
    pub(super) fn open(
        config: &'a RunConfig,
        mut source: Box<dyn Source>,
        plan: Plan,
        part: Part,
    ) -> Result<Self> {
        source.open(&plan)?;
        Ok(Self {
            config,
            model: config.model.build(config.seed, part, &config.device())?,
            source,
            plan,
            part,
        })
    }

    /// Hands `take` the outputs of the first batch, chunk by chunk.
    pub(super) fn run(&mut self, take: &mut dyn FnMut(Place, &[f32]) -> Result<()>) -> Result<()> {
        let mut batch = self.config.begin_batch(&mut *self.source, 1, &self.plan)?;
        let split = batch.split;
        split.chunks().try_for_each(|units| {
            take(
                split.locate(units.clone()),
                &values(self.model.infer(self.part, &mut batch, units, self.plan.strategy)?),
            )
        })
    }

    pub(super) fn steps_per_epoch(&self) -> usize {
        self.source.steps_per_epoch()
    }

    /// Hands `take` the outputs of the batch of `step` in small pieces. One that is not finite is blamed on `input`.
    pub(super) fn for_each_output(
        &mut self,
        model: &Supervised,
        step: usize,
        input: &Path,
        mut take: impl FnMut(&Batch, Output) -> Result<()>,
    ) -> Result<()> {
        let shape = model.output_shape(self.source.sample_shape());
        let mut batch = self.config.begin_batch(&mut *self.source, step, &self.plan)?;
        for_each_output(&self.model, &mut batch, self.plan.strategy, &shape, |batch, output| {
            if all_finite(output.values) { take(batch, output) } else { Err(super::overflow(input)) }
        })
    }

    /// The mean loss over one epoch, and its samples.
    pub(super) fn score(&mut self, progress: &mut dyn Progress) -> Result<(f64, usize)> {
        let batches = self.source.steps_per_epoch();
        match mean_loss(self.config, &self.model, &mut *self.source, &self.plan, batches, progress)? {
            (Some(loss), samples) => Ok((loss, samples)),
            _ => Err(Error::Usage(
                "--data: every label is -1, so there is nothing to score; use labelled data".into(),
            )),
        }
    }
}

/// A chunk's samples, and its slices of each.
type Place = (Range<usize>, Range<usize>);
