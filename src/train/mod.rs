//! The trainer: its config, its loop, and the folder that it fills.

mod config;
mod curve;
mod fitted;
mod optimizer;
pub(crate) mod presets;
mod run_folder;
mod schedule;
mod session;
mod workload;

use std::path::PathBuf;
use std::time::Instant;

pub(crate) use config::RunConfig;
use curve::Curve;
use run_folder::RunFolder;
pub(crate) use run_folder::{CONFIG_FILE, Destination, WEIGHTS_FILE};
use serde::Serialize;
use serde_json::{Map, Value};
pub(crate) use session::Session;
pub(crate) use workload::Workload;

use crate::data::Source;
use crate::error::{Error, Result};
use crate::memory::plan::{Plan, Strategy};
use crate::memory::planner::Job;
use crate::memory::process;
use crate::models::Work;
use crate::plot::{Figure, short};
use crate::size::{Bytes, counted};

/// A line of `metrics.jsonl`.
#[derive(Serialize)]
pub(crate) struct StepRecord {
    pub(crate) step: usize,
    pub(crate) loss: f64,
    pub(crate) seconds: f64,
    pub(crate) rss_bytes: Option<usize>,
    pub(crate) samples: usize,
    /// The losses of further objectives.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl StepRecord {
    fn status(&self) -> String {
        let memory = self.rss_bytes.map_or(String::new(), |rss| format!(", {}", Bytes(rss)));
        format!("loss {:.4}, {} samples/s{memory}", self.loss, short(self.samples as f64 / self.seconds))
    }
}

/// Follows long work.
pub(crate) trait Watcher: Send {
    /// Of so many pieces, each called `noun`.
    fn start(&mut self, _count: usize, _noun: &'static str) {}
    fn advance(&mut self, _done: usize, _status: &str) {}
}

impl Watcher for () {}

#[derive(Serialize)]
pub(crate) struct Report {
    pub(crate) steps: usize,
    pub(crate) first_loss: f64,
    pub(crate) loss: f64,
    pub(crate) strategy: Strategy,
    pub(crate) chunk: usize,
    pub(crate) threads: usize,
    pub(crate) seconds_per_step: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    pub(crate) predicted_peak_bytes: usize,
    pub(crate) out: PathBuf,
    /// The model's figures from its last preview.
    #[serde(flatten)]
    pub(crate) figures: Map<String, Value>,
}

/// Plans the run, checks all its inputs, and only then touches the run folder.
pub(crate) fn train(
    config: &RunConfig,
    destination: &Destination,
    watcher: &mut dyn Watcher,
) -> Result<Report> {
    destination.check()?;
    let source = config.source(None, Work::Train)?;
    let plan = config.request().plan(&Workload::new(config, &*source, Work::Train))?;
    train_as_planned(config, source, plan, destination, watcher)
}

pub(crate) fn train_as_planned(
    config: &RunConfig,
    source: Box<dyn Source>,
    plan: Plan,
    destination: &Destination,
    watcher: &mut dyn Watcher,
) -> Result<Report> {
    let predicted_peak_bytes = Workload::new(config, &*source, Work::Train).peak_bytes(&plan);
    let resolved = config.resolved(&plan)?;
    let budget =
        config.memory.budget.map_or(String::new(), |budget| format!(" of a budget of {}", Bytes(budget)));
    log::info!("plan: {plan}; predicted peak {}{budget}", Bytes(predicted_peak_bytes));
    plan.run(|| {
        let session = Session::open(config, source, plan)?;
        let steps = session.steps;
        let mut run = Run {
            config,
            session,
            folder: destination.claim(&resolved)?,
            curve: Curve::new(steps),
            figures: Map::new(),
        };
        log::info!(
            "training {} for {} into {}",
            config.model.kind,
            counted(steps, "step"),
            run.folder.path.display()
        );
        let own = run.weights().canonicalize().ok();
        if own.is_some() && config.model.weights.as_ref().and_then(|start| start.canonicalize().ok()) == own {
            log::warn!(
                "this run replaces the weights that it starts from, so its {CONFIG_FILE} will not repeat it"
            );
        }
        watcher.start(steps, "step");
        let (mut first_loss, mut loss, mut seconds) = (None, f64::NAN, 0.0);
        for step in 1..=steps {
            let record = run.step(step)?;
            (first_loss, loss, seconds) =
                (first_loss.or(Some(record.loss)), record.loss, seconds + record.seconds);
            watcher.advance(step, &record.status());
            if step % config.train.save_every == 0 || step == steps {
                run.save_with_pictures(step).map_err(|error| run.explain_interrupt(error, step))?;
            }
        }
        Ok(Report {
            steps,
            first_loss: first_loss.unwrap_or(loss),
            loss,
            strategy: plan.strategy,
            chunk: plan.chunk,
            threads: plan.threads,
            seconds_per_step: seconds / steps as f64,
            peak_rss_bytes: process::peak_rss(),
            predicted_peak_bytes,
            out: run.folder.path,
            figures: run.figures,
        })
    })
}

struct Run<'a> {
    config: &'a RunConfig,
    session: Session,
    folder: RunFolder,
    curve: Curve,
    figures: Map<String, Value>,
}

impl Run<'_> {
    /// Whatever stops the step, good weights are saved first.
    fn step(&mut self, step: usize) -> Result<StepRecord> {
        let start = Instant::now();
        let stepped = match self.session.step(step, &mut |_, _| Ok(())) {
            Ok(stepped) => stepped,
            Err(Error::NotFinite { what, mut kept, advice }) => {
                if let Some(good) = self.session.restore_last_good() {
                    self.save_weights()?;
                    kept = format!(
                        "; {} holds the last good weights, those after {}",
                        self.weights().display(),
                        counted(good, "step")
                    );
                }
                return Err(Error::NotFinite { what, kept, advice });
            }
            Err(error) if step == 1 => return Err(error),
            Err(error) => {
                self.save_weights()?;
                return Err(self.explain_interrupt(error, step - 1));
            }
        };
        let names =
            self.config.model.architecture.objectives().iter().map(|objective| objective.name.to_string());
        let record = StepRecord {
            step,
            loss: stepped.losses[0],
            seconds: start.elapsed().as_secs_f64(),
            rss_bytes: process::rss(),
            samples: stepped.samples,
            others: names.zip(stepped.losses).skip(1).map(|(name, loss)| (name, loss.into())).collect(),
        };
        self.folder.log(&record)?;
        self.curve.add(step, record.loss);
        Ok(record)
    }

    fn weights(&self) -> PathBuf {
        self.folder.path.join(WEIGHTS_FILE)
    }

    fn explain_interrupt(&self, error: Error, saved: usize) -> Error {
        match error {
            Error::Interrupted(_) => Error::Interrupted(format!(
                "; {} holds the weights after {}",
                self.weights().display(),
                counted(saved, "step")
            )),
            other => other,
        }
    }

    fn save_weights(&self) -> Result<()> {
        crate::models::state::save(self.session.model(), &self.weights(), self.config.carried_by_weights())
    }

    fn save_with_pictures(&mut self, step: usize) -> Result<()> {
        self.save_weights()?;
        if self.config.train.pictures {
            self.folder.write("loss.svg", self.curve.to_svg()?)?;
            let preview = self.session.preview()?;
            self.folder.write_picture(preview.file_name, step, &preview.picture)?;
            if preview.figures.iter().any(|(_, value)| !value.is_finite()) {
                log::warn!("in eval mode these weights give a loss that is not finite; lower optimizer.lr");
            }
            self.figures =
                preview.figures.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        }
        Ok(())
    }
}
