//! The loop of a run: steps, validation and saves.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use serde_json::{Map, Value};

use super::checkpoint::Position;
use super::journal::{self, StepRecord};
use super::resume::Resumption;
use super::run_writer::RunWriter;
use super::validation::Validation;
use super::{Destination, Effort, Progress, RunConfig, Session, Workload, agreement};
use crate::data::Source;
use crate::error::{Error, Result};
use crate::models::Work;
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::planner::Job;
use crate::size::{Bytes, counted};
use crate::system::device;
use crate::system::interrupt::{self, Deferral};
use crate::system::process;
use crate::system::ranks;
use crate::system::{budget, paths};

#[derive(Serialize)]
pub(crate) struct Report {
    /// Taken so far.
    pub(crate) steps: usize,
    pub(crate) total_steps: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) resumed_from: Option<usize>,
    pub(crate) first_loss: f64,
    pub(crate) loss: f64,
    /// A GAN's. The two above are its discriminator's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) first_generator_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) generator_loss: Option<f64>,
    pub(crate) strategy: Strategy,
    pub(crate) chunk: usize,
    pub(crate) threads: usize,
    pub(crate) ranks: usize,
    #[serde(flatten)]
    pub(crate) effort: Effort,
    pub(crate) seconds_per_step: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    pub(crate) predicted_peak_bytes: usize,
    #[serde(serialize_with = "paths::lossy")]
    pub(crate) out: PathBuf,
    /// The model's figures from its last preview, and those of its best validation.
    #[serde(flatten)]
    pub(crate) figures: Map<String, Value>,
}

pub(crate) enum Start {
    /// Only the first rank has a destination.
    New(Option<Destination>),
    Resumed(Box<Resumption>),
}

/// A run that is planned, and has touched nothing yet.
pub(crate) struct Training<'a> {
    pub(crate) config: &'a RunConfig,
    pub(crate) source: Box<dyn Source>,
    pub(crate) validation: Option<Box<dyn Source>>,
    pub(crate) plan: Plan,
    pub(crate) start: Start,
    pub(crate) stop_after: Option<usize>,
}

const RESUME: &str = "`--resume` goes on from the run's last checkpoint.";

impl<'a> Training<'a> {
    pub(crate) fn run(self, progress: &mut dyn Progress) -> Result<Option<Report>> {
        let (config, plan, stop_after) = (self.config, self.plan, self.stop_after);
        let workload =
            Workload::new(config, &*self.source, Work::Train).validating(self.validation.as_deref());
        let (predicted_peak_bytes, effort) = (workload.peak_bytes(&plan), workload.effort(&plan));
        let budget =
            config.memory.budget.map_or(String::new(), |budget| format!(" of a budget of {}", Bytes(budget)));
        let each = if config.share.is_alone() {
            String::new()
        } else {
            format!(" on each of {} ranks", config.share.ranks)
        };
        log::info!("plan: {plan}{each}; predicted peak {}{budget}", Bytes(predicted_peak_bytes));
        if let Some(folder) = config.memory.spill.as_ref().filter(|_| effort.spilled_bytes > 0) {
            log::info!("spill: each step writes {} to {}", Bytes(effort.spilled_bytes), folder.display());
        }
        let outcome = plan.run(|| {
            let is_resumed = matches!(self.start, Start::Resumed(_));
            let mut run = self.open()?;
            let (first, total_steps) = (run.position.step, run.session.steps);
            let last = stop_after.map_or(total_steps, |last| last.clamp(first, total_steps));
            if let Some(writer) = &run.writer {
                let (kind, steps, path) =
                    (config.model.kind, counted(total_steps, "step"), writer.path().display());
                match is_resumed {
                    true => log::info!("resuming {kind} in {path} after step {first} of {total_steps}"),
                    false => log::info!("training {kind} for {steps} into {path}"),
                }
                progress.start(last, "step");
                progress.skip(first);
            }
            if let Err(cause) = run.until(last, progress) {
                let kept =
                    run.writer.map(|mut writer| writer.rescue(&mut run.session, &run.position, &cause));
                let kept = kept.unwrap_or(RESUME.into());
                return Err(Error::Stopped { cause: Box::new(cause), kept });
            }
            let Some(mut writer) = run.writer else { return Ok(None) };
            if let Some(best) = run.validation.and_then(|validation| validation.best) {
                writer.figures.insert("best_validation_loss".into(), best.loss.into());
                writer.figures.insert("best_step".into(), best.step.into());
            }
            let [first_loss, loss] = writer.journal.losses.unwrap_or([f64::NAN; 2]);
            Ok(Some(Report {
                steps: last,
                total_steps,
                resumed_from: is_resumed.then_some(first),
                first_loss,
                loss,
                first_generator_loss: writer.journal.generator_losses.map(|ends| ends[0]),
                generator_loss: writer.journal.generator_losses.map(|ends| ends[1]),
                strategy: plan.strategy,
                chunk: plan.chunk,
                threads: plan.threads,
                ranks: config.share.ranks,
                effort,
                seconds_per_step: writer.journal.seconds_per_step(),
                peak_rss_bytes: process::peak_rss(),
                predicted_peak_bytes,
                out: writer.path().into(),
                figures: writer.figures,
            }))
        });
        outcome.map_err(|error| match error {
            Error::Device(_) => Error::Stopped { cause: Box::new(error), kept: RESUME.into() },
            other => other,
        })
    }

    /// Checks all inputs, on all ranks, before the folder is changed.
    fn open(self) -> Result<Run<'a>> {
        let Self { config, source, plan, .. } = self;
        let (resolved, data) = (config.resolved(&plan)?, config.data.fingerprint()?);
        let mut origin = config.clone();
        if let Start::Resumed(resumption) = &self.start {
            resumption.check_data(data)?;
            origin.model.take_weights(resumption.file.clone());
        }
        if let count @ 1.. = config.model.definition.graph().frozen_norms() {
            let advice = "export the model after model.train() to update them";
            log::warn!(
                "model: exported in eval mode, so the running statistics of {} stay frozen; {advice}",
                counted(count, "norm")
            );
        }
        let mut session = Session::open(&origin, source, plan)?;
        let mut validation =
            self.validation.map(|source| Validation::open(config, source, &plan, data)).transpose()?;
        agreement::check(&origin, data, self.stop_after)?;
        let (folder, position) = match self.start {
            Start::New(destination) => {
                (destination.map(|new| new.claim()).transpose()?, Position::start(resolved, Some(data)))
            }
            Start::Resumed(resumption) => {
                resumption.report_lost_steps()?;
                let Resumption { folder, file, position, .. } = *resumption;
                session.restore(&file, &position)?;
                validation
                    .iter_mut()
                    .zip(&folder)
                    .for_each(|(validation, folder)| validation.recall(&folder.path));
                (folder, Position { config: resolved, data: Some(data), ..position })
            }
        };
        let writer = folder.map(|folder| RunWriter::open(config, folder, &session, &position)).transpose()?;
        Ok(Run { config, session, validation, position, writer })
    }
}

struct Run<'a> {
    config: &'a RunConfig,
    session: Session,
    validation: Option<Validation>,
    position: Position,
    writer: Option<RunWriter<'a>>,
}

impl Run<'_> {
    fn until(&mut self, last: usize, progress: &mut dyn Progress) -> Result<()> {
        // A launcher may leave less time than a step takes, so the first rank stops at once and saves. The others
        // go on until all agree to stop: one that ended the job by itself would cut that save short.
        let _together = (self.config.share.rank > 0).then(Deferral::begin);
        self.conclude_step()?;
        if let Some(writer) = &mut self.writer {
            writer.catch_up(&mut self.session, &self.position, last)?;
        }
        for step in self.position.step + 1..=last {
            let status = self.step(step)?;
            self.conclude_step()?;
            if let Some(writer) = &mut self.writer {
                progress.advance(step, &status);
                writer.after_step(&mut self.session, &self.position, last)?;
            }
            budget::check();
        }
        Ok(())
    }

    /// Returns what to show of it.
    fn step(&mut self, step: usize) -> Result<String> {
        let start = Instant::now();
        ranks::take_traffic();
        interrupt::check_with_all_ranks()?;
        let stepped = self.session.step(step, &mut |_, _| Ok(()))?;
        let mut others = Map::from_iter([("lr".into(), stepped.lr.into())]);
        for (objective, (loss, norm)) in
            self.config.model.architecture.objectives().iter().zip(&stepped.objectives)
        {
            others.extend((objective.name != "loss").then(|| (objective.name.into(), (*loss).into())));
            others.insert(objective.name.replace("loss", "gradient_norm"), (*norm).into());
        }
        if !self.config.share.is_alone() {
            others.extend(
                ["all_reduces", "all_reduce_bytes"]
                    .map(String::from)
                    .into_iter()
                    .zip(ranks::take_traffic().map(Value::from)),
            );
        }
        if let Some(reserved) = device::peak_bytes() {
            others.insert("device_bytes".into(), reserved.into());
        }
        let record = StepRecord {
            step,
            loss: stepped.objectives[0].0,
            seconds: start.elapsed().as_secs_f64(),
            rss_bytes: process::rss(),
            samples: stepped.samples,
            time: journal::now(),
            others,
        };
        let (status, position) = (record.status(), &mut self.position);
        (position.step, position.updates, position.record) = (step, position.updates + 1, Some(record));
        position.awaits_validation =
            step == self.session.steps || step.is_multiple_of(self.config.train.validate_every());
        Ok(status)
    }

    /// Validates the latest step if that is due, and logs it.
    fn conclude_step(&mut self) -> Result<()> {
        let Position { step, record: Some(record), awaits_validation, .. } = &mut self.position else {
            return Ok(());
        };
        if let Some(validation) = self.validation.as_mut().filter(|_| *awaits_validation) {
            let loss = validation.judge(
                self.config,
                self.session.model(),
                *step,
                self.writer.as_ref().and_then(RunWriter::kept_path),
            )?;
            record.others.extend(loss.map(|loss| ("validation_loss".into(), loss.into())));
        }
        *awaits_validation = false;
        self.writer.as_mut().map_or(Ok(()), |writer| writer.journal.log(record))
    }
}
