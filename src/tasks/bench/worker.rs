//! One variant of a benchmark, in a process of its own so that its peak is its own.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::models::Work;
use crate::models::state::State;
use crate::schedule::plan::Plan;
use crate::schedule::planner::Job;
use crate::system::device;
use crate::system::temporary::{self, SharedFile};
use crate::system::{host, process};
use crate::tasks::Subject;
use crate::tasks::infer::Evaluator;
use crate::train::{Effort, Session, Workload};

/// The hidden command that runs [`work`].
pub(crate) const WORKER_COMMAND: &str = "bench-worker";
/// Once its timed steps have taken this many seconds, a variant stops early.
const PATIENCE: f64 = 30.0;

#[derive(Serialize, Deserialize)]
pub(crate) struct Timing {
    pub(super) seconds: Vec<f64>,
    pub(super) peak_rss_bytes: Option<usize>,
    pub(super) peak_device_bytes: Option<usize>,
    /// Of GPU kernels, in the last step.
    pub(super) launches: usize,
    /// Of the worker's own plan. It has timed any disk anew.
    pub(super) effort: Effort,
    pub(super) predicted_peak_bytes: usize,
}

pub(super) fn shared_file() -> Result<SharedFile> {
    SharedFile::new().map_err(Error::writing(temporary::folder()))
}

pub(super) fn spawn(subject: &Subject, plan: &Plan, runs: usize, result: &Path) -> Result<Timing> {
    let config = shared_file()?;
    std::fs::write(&*config, subject.config.resolved(plan)?).map_err(Error::writing(temporary::folder()))?;
    let failed =
        |problem: &dyn std::fmt::Display| Error::Failed(format!("the run of {plan} failed: {problem}"));
    let mut command = host::own_command().map_err(|error| failed(&error))?;
    command
        .args([WORKER_COMMAND, "--json", "--runs", &runs.to_string(), "--config"])
        .arg(&*config)
        .arg("--result")
        .arg(result);
    if let Some(shape) = &subject.input {
        command.args(["--input", &shape.iter().map(usize::to_string).collect::<Vec<_>>().join(",")]);
    }
    command.args(subject.inference.then_some("--inference"));
    // The reply is far smaller than a pipe's buffer, so it can wait there.
    let mut child =
        command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().map_err(|error| failed(&error))?;
    while child.try_wait().map_err(|error| failed(&error))?.is_none() {
        if let Err(interrupted) = crate::system::interrupt::check() {
            child.kill().and_then(|()| child.wait()).map_err(|error| failed(&error))?;
            return Err(interrupted);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    let output = child.wait_with_output().map_err(|error| failed(&error))?;
    crate::system::interrupt::check()?;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        match (reply["error"].as_str(), output.status.code()) {
            (Some(refusal), Some(2)) => Error::Usage(refusal.into()),
            (Some(problem), _) => failed(&problem),
            (None, _) => failed(&output.status),
        }
    })
}

/// Warms up with a step whose gradient or outputs go to `result` as f64, then times `runs` more.
pub(crate) fn work(subject: &Subject, runs: usize, result: &Path) -> Result<Timing> {
    let (config, source) = (&subject.config, subject.source()?);
    let workload = Workload::new(config, &*source, subject.work());
    let plan = config.request().plan(&workload)?;
    let (effort, predicted_peak_bytes) = (workload.effort(&plan), workload.peak_bytes(&plan));
    let mut file = AtomicFile::in_place(result)?;
    let (seconds, launches) = plan.run(|| match subject.work() {
        Work::Infer(part) => {
            let mut evaluator = Evaluator::open(config, source, plan, part)?;
            let mut keep = |_, outputs: &[f32]| {
                outputs.iter().try_for_each(|&value| file.append(&f64::from(value).to_ne_bytes()))
            };
            evaluator.run(&mut keep)?;
            time(runs, |_| evaluator.run(&mut |_, _| Ok(())))
        }
        Work::Train | Work::Score => {
            let mut session = Session::open(config, source, plan)?;
            session.step(1, &mut |model, update| {
                let mut gradients =
                    model.tensors().into_iter().filter_map(|(entry, _)| update.gradients.of(entry.id));
                gradients.try_for_each(|gradient| file.append(bytemuck::cast_slice(&gradient.values())))
            })?;
            time(runs, |run| session.step(2 + run, &mut |_, _| Ok(())).map(drop))
        }
    })?;
    file.commit()?;
    Ok(Timing {
        seconds,
        peak_rss_bytes: process::peak_rss(),
        peak_device_bytes: device::peak_bytes(),
        launches,
        effort,
        predicted_peak_bytes,
    })
}

/// A step ends by reading its result, so a GPU has finished it by then.
fn time(runs: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<(Vec<f64>, usize)> {
    let (mut seconds, mut launches) = (Vec::new(), 0);
    while seconds.len() < runs && seconds.iter().sum::<f64>() < PATIENCE {
        let start = Instant::now();
        let outcome;
        (outcome, launches) = device::count_launches(|| step(seconds.len()));
        outcome?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    Ok((seconds, launches))
}
