//! The loop of a run: steps, validation and saves.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use serde_json::{Map, Value};

use super::checkpoint::{self, Position};
use super::journal::{self, Journal, StepRecord};
use super::resume::Resumption;
use super::run_folder::{CONFIG_FILE, Destination, RunFolder, WEIGHTS_FILE};
use super::validation::Validation;
use super::{RunConfig, Session, Watcher, Workload};
use crate::data::Source;
use crate::device;
use crate::error::{Error, Result};
use crate::formats::weights::Note;
use crate::memory::plan::{Plan, Strategy};
use crate::memory::planner::Job;
use crate::memory::process;
use crate::models::{Work, stored};
use crate::plot::Figure;
use crate::size::{Bytes, counted};

#[derive(Serialize)]
pub(crate) struct Report {
    /// Taken so far.
    pub(crate) steps: usize,
    pub(crate) total_steps: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) resumed_from: Option<usize>,
    pub(crate) first_loss: f64,
    pub(crate) loss: f64,
    pub(crate) strategy: Strategy,
    pub(crate) chunk: usize,
    pub(crate) threads: usize,
    pub(crate) seconds_per_step: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    pub(crate) predicted_peak_bytes: usize,
    pub(crate) out: PathBuf,
    /// The model's figures from its last preview, and those of its best validation.
    #[serde(flatten)]
    pub(crate) figures: Map<String, Value>,
}

pub(crate) enum Start {
    New(Destination),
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

impl<'a> Training<'a> {
    pub(crate) fn run(self, watcher: &mut dyn Watcher) -> Result<Report> {
        let (config, plan, stop_after) = (self.config, self.plan, self.stop_after);
        let workload =
            Workload::new(config, &*self.source, Work::Train).validating(self.validation.as_deref());
        let predicted_peak_bytes = workload.peak_bytes(&plan);
        let budget =
            config.memory.budget.map_or(String::new(), |budget| format!(" of a budget of {}", Bytes(budget)));
        log::info!("plan: {plan}; predicted peak {}{budget}", Bytes(predicted_peak_bytes));
        plan.run(|| {
            let is_resumed = matches!(self.start, Start::Resumed(_));
            let mut run = self.open()?;
            let (first, total_steps) = (run.position.step, run.session.steps);
            let last = stop_after.map_or(total_steps, |last| last.clamp(first, total_steps));
            let (kind, steps, path) =
                (config.model.kind, counted(total_steps, "step"), run.folder.path.display());
            match is_resumed {
                true => log::info!("resuming {kind} in {path} after step {first} of {total_steps}"),
                false => log::info!("training {kind} for {steps} into {path}"),
            }
            watcher.start(last, "step");
            watcher.skip(first);
            run.until(last, watcher).map_err(|error| run.rescue(error))?;
            if let Some(best) = run.validation.and_then(|validation| validation.best) {
                run.figures.insert("best_validation_loss".into(), best.loss.into());
                run.figures.insert("best_step".into(), best.step.into());
            }
            let [first_loss, loss] = run.journal.losses.unwrap_or([f64::NAN; 2]);
            Ok(Report {
                steps: last,
                total_steps,
                resumed_from: is_resumed.then_some(first),
                first_loss,
                loss,
                strategy: plan.strategy,
                chunk: plan.chunk,
                threads: plan.threads,
                seconds_per_step: run.journal.seconds_per_step(),
                peak_rss_bytes: process::peak_rss(),
                predicted_peak_bytes,
                out: run.folder.path,
                figures: run.figures,
            })
        })
    }

    /// Checks all inputs, and then makes the folder hold a checkpoint of where the run stands.
    fn open(self) -> Result<Run<'a>> {
        let Self { config, source, plan, .. } = self;
        let (resolved, data) = (config.resolved(&plan)?, config.data.fingerprint()?);
        let mut origin = config.clone();
        if let Start::Resumed(resumption) = &self.start {
            resumption.check_data(data)?;
            origin.model.weights = Some(resumption.file.clone());
        }
        let mut session = Session::open(&origin, source, plan)?;
        let mut validation =
            self.validation.map(|source| Validation::open(config, source, &plan, data)).transpose()?;
        let (folder, position) = match self.start {
            Start::New(destination) => (destination.claim()?, Position::start(resolved, Some(data))),
            Start::Resumed(resumption) => {
                let Resumption { folder, file, mut position, .. } = *resumption;
                session.restore(&file, &position)?;
                validation.iter_mut().for_each(|validation| validation.recall(&folder.path));
                (position.config, position.data) = (resolved, Some(data));
                (folder, position)
            }
        };
        let own = folder.path.join(WEIGHTS_FILE).canonicalize().ok();
        if own.is_some() && config.model.weights.as_ref().and_then(|start| start.canonicalize().ok()) == own {
            log::warn!(
                "this run replaces the weights that it starts from, so its {CONFIG_FILE} will not repeat it"
            );
        }
        folder.sweep();
        let journal =
            Journal::open(&folder, position.step - usize::from(position.record.is_some()), session.steps)?;
        let saved = (position.step, Instant::now());
        let mut run =
            Run { config, session, validation, folder, journal, position, saved, figures: Map::new() };
        if !checkpoint::exists(&run.folder.path) {
            run.checkpoint()?;
        }
        run.folder.write_config(&run.position.config).map(|()| run)
    }
}

struct Run<'a> {
    config: &'a RunConfig,
    session: Session,
    validation: Option<Validation>,
    folder: RunFolder,
    journal: Journal,
    position: Position,
    /// The latest checkpoint's step and time.
    saved: (usize, Instant),
    figures: Map<String, Value>,
}

impl Run<'_> {
    fn until(&mut self, last: usize, watcher: &mut dyn Watcher) -> Result<()> {
        let train = &self.config.train;
        self.conclude_step()?;
        for step in self.position.step + 1..=last {
            let status = self.step(step)?;
            self.conclude_step()?;
            watcher.advance(step, &status);
            if step < last && step % train.save_every == 0 {
                self.save().and_then(|()| self.draw())?;
            } else if self.saved.1.elapsed().as_secs_f64() > 60.0 * train.save_minutes {
                self.save()?;
            }
        }
        self.save().and_then(|()| self.draw())
    }

    /// Returns what to show of it.
    fn step(&mut self, step: usize) -> Result<String> {
        let start = Instant::now();
        let stepped = self.session.step(step, &mut |_, _| Ok(()))?;
        let mut others = Map::from_iter([("lr".into(), stepped.lr.into())]);
        for (objective, (loss, norm)) in
            self.config.model.architecture.objectives().iter().zip(&stepped.objectives)
        {
            others.extend((objective.name != "loss").then(|| (objective.name.into(), (*loss).into())));
            others.insert(objective.name.replace("loss", "gradient_norm"), (*norm).into());
        }
        if let Some(reserved) = device::peak_bytes() {
            others.insert("device_bytes".into(), reserved.into());
            if self.config.memory.budget.is_some_and(|budget| reserved > budget) {
                log::warn!(
                    "the device's pool has grown to {}, past memory.budget; lower memory.chunk",
                    Bytes(reserved)
                );
            }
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
            let loss = validation.judge(self.config, self.session.model(), *step, &self.folder.path)?;
            record.others.extend(loss.map(|loss| ("validation_loss".into(), loss.into())));
        }
        *awaits_validation = false;
        self.journal.log(record)
    }

    fn note(&self) -> Note {
        Note::new(self.config.carried_by_weights())
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.journal.sync()?;
        checkpoint::write(
            &self.folder.path,
            &self.position,
            self.saved.0,
            self.session.tensors(),
            self.note(),
        )?;
        self.saved = (self.position.step, Instant::now());
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        if self.saved.0 != self.position.step {
            self.checkpoint()?;
        }
        self.save_weights()
    }

    fn save_weights(&self) -> Result<()> {
        stored::save(self.session.model(), &self.folder.path.join(WEIGHTS_FILE), &self.note())
    }

    fn draw(&mut self) -> Result<()> {
        if !self.config.train.pictures {
            return Ok(());
        }
        if self.journal.losses.is_some() {
            self.folder.write("loss.svg", self.journal.curve.to_svg()?)?;
        }
        let preview = self.session.preview()?;
        self.folder.write_preview(&preview, self.position.step)?;
        if preview.figures.iter().any(|(_, value)| !value.is_finite()) {
            log::warn!("in eval mode these weights give a loss that is not finite; lower optimizer.lr");
        }
        self.figures = preview.figures.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Ok(())
    }

    /// Saves what is good, and adds to the error what the folder then holds.
    fn rescue(&mut self, cause: Error) -> Error {
        let (weights, mut kept) = (self.folder.path.join(WEIGHTS_FILE), String::new());
        let saved = match &cause {
            Error::NotFinite { .. } => self.session.restore_last_good().map_or(Ok(()), |good| {
                let (weights, steps) = (weights.display(), counted(good, "step"));
                self.save_weights()
                    .map(|()| kept = format!("{weights} holds the last good weights, those after {steps}. "))
            }),
            Error::Write { .. } => Ok(()),
            _ if self.session.is_between_steps() && self.position.step > 0 => self.save(),
            _ => Ok(()),
        };
        if let Err(error) = saved {
            log::warn!("the run could not be saved: {error}");
        }
        let (step, path) = (self.saved.0, self.folder.path.display());
        kept +=
            &format!("The checkpoint of step {step} is whole, and `train --resume {path}` goes on from it.");
        Error::Stopped { cause: Box::new(cause), kept }
    }
}
