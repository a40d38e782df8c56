//! Going on with a run: what it must keep, and what it may change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::checkpoint::{self, Position};
use super::run_folder::{self, CONFIG_FILE, RunFolder, WEIGHTS_FILE};
use super::{RunConfig, Workload, journal};
use crate::config::Settings;
use crate::data::Fingerprint;
use crate::error::{Error, Result};
use crate::formats::weights::WeightsFile;
use crate::models::stored::carried_settings;
use crate::schedule::plan::{MemoryConfig, Plan};
use crate::schedule::planner::Request;
use crate::size::counted;
use crate::system::paths;
use crate::system::ranks;

const EXPORTED_FILES: [&str; 3] = ["model.file", "model.generator", "model.discriminator"];

pub(crate) struct Resumption {
    path: PathBuf,
    /// Only the first rank has it.
    pub(super) folder: Option<RunFolder>,
    /// A checkpoint, or the weights of a folder of format 1, which has none.
    pub(super) file: PathBuf,
    pub(super) position: Position,
    /// The run's settings, resolved.
    saved: Settings,
}

impl Resumption {
    /// Locks the folder. `None` if nothing there was ever saved.
    pub(super) fn find(path: &Path) -> Result<Option<Self>> {
        let format = run_folder::format(path);
        format.map_or(Ok(()), |format| run_folder::check_format(path, format))?;
        if path.is_file() {
            let advice = "name its run folder, or start a new run from it with model.weights";
            return Err(Error::file(path, format_args!("this is a file; {advice}")));
        }
        if !path.join(WEIGHTS_FILE).exists() && !checkpoint::exists(path) {
            return Ok(None);
        }
        let folder = RunFolder::lock(path)?;
        let (file, position) = match checkpoint::newest(path)? {
            Some(found) => found,
            None if format == Some(1) => (path.join(WEIGHTS_FILE), of_format_one(&folder)?),
            None => {
                let advice =
                    format!("set model.weights to its {WEIGHTS_FILE} in a new run, or pass --overwrite");
                return Err(Error::file(path, format_args!("it holds weights but no checkpoint; {advice}")));
            }
        };
        let saved = saved_settings(&file, &position)?;
        Ok(Some(Self { path: path.into(), folder: Some(folder), file, position, saved }))
    }

    /// What the first rank `found`, for every rank. The others read its checkpoint, and write nothing.
    pub(super) fn of_first_rank(found: Option<Self>) -> Result<Option<Self>> {
        if ranks::world().share.is_alone() {
            return Ok(found);
        }
        let as_text =
            |found: &Self| (paths::to_text(&found.path), paths::to_text(&found.file), found.position.clone());
        let told = ranks::broadcast(0, found.as_ref().map(as_text));
        let follow = |(path, file, position): (String, String, Position)| {
            let (path, file) = (paths::from_text(&path), paths::from_text(&file));
            let saved = saved_settings(&file, &position)?;
            Ok(Self { path, folder: None, file, position, saved })
        };
        found.map(Ok).or(told.map(follow)).transpose()
    }

    pub(super) fn is_at(&self, path: &Path) -> bool {
        paths::are_same(&self.path, path)
    }

    /// From `file`, or else the run's own config, under `overrides`. Refuses what would make it another run.
    pub(super) fn config(&self, file: Option<Settings>, overrides: Settings) -> Result<RunConfig> {
        let own = || {
            let path = self.path.join(CONFIG_FILE);
            let own = if path.exists() { Settings::from_file(&path)? } else { self.saved.clone() };
            Ok::<_, Error>(own.without(&["memory.chunk", "threads"]))
        };
        let mut settings = file.map_or_else(own, Ok)?;
        settings.overlay(overrides);
        let saved = self.saved_config()?;
        // The run's own graph stands in for a .pt2 that is gone.
        let is_gone = |key| settings.clone().path(key).ok().flatten().is_none_or(|file| !file.exists());
        if EXPORTED_FILES.into_iter().all(is_gone) {
            settings.overlay(self.saved.clone().only(&["model.graph"]));
        }
        let config = RunConfig::read(settings.clone())?;
        let mut config = match config.model.kind == saved.model.kind {
            true => config.fitted(settings.clone(), |_| Ok(Some(self.saved.clone())))?,
            false => config,
        };
        if config.model.kind == saved.model.kind && config.model.graph() != saved.model.graph() {
            let key = EXPORTED_FILES.into_iter().find(|key| settings.has(key)).unwrap_or("model.graph");
            let advice =
                "name the file that it was trained from, or start a new run from it with model.weights";
            return Err(settings
                .refuse(key, format!("{} was trained with another graph; {advice}", self.path.display())));
        }
        let (before, now) = (saved.keys(), config.keys());
        let show = |keys: &BTreeMap<String, toml::Value>, key: &str| {
            keys.get(key).map_or("unset".into(), ToString::to_string)
        };
        let mut changed: Vec<_> =
            before.keys().chain(now.keys()).filter(|key| before.get(*key) != now.get(*key)).collect();
        changed.sort_by_key(|key| (!key.ends_with(".kind"), *key));
        changed.dedup();
        let has_other_state = saved.optimizer.buffers() != config.optimizer.buffers();
        if let Some(key) = changed.iter().find(|key| is_fixed(key, has_other_state)) {
            let (before, now, run) = (show(&before, key), show(&now, key), self.path.display());
            let advice = format!(
                "`train --resume {run}` takes the run's own settings, and model.weights starts a new run from it"
            );
            return Err(settings.refuse(
                key,
                format!("{run} was trained with {before}, and cannot go on with {now}; {advice}"),
            ));
        }
        for key in
            changed.into_iter().filter(|key| key.starts_with("optimizer.") || key.starts_with("train."))
        {
            log::info!("resume: {key} changes from {} to {}", show(&before, key), show(&now, key));
        }
        config.model.weights = saved.model.weights;
        Ok(config)
    }

    /// The device that it ran on may be absent here, or have no tensor cores.
    fn saved_config(&self) -> Result<RunConfig> {
        RunConfig::read(self.saved.clone().without(&["device", "precision"]))
    }

    /// The saved strategy and chunk, which give the same bits, unless the config asks for others or they no longer fit.
    pub(super) fn plan(&self, config: &RunConfig, workload: &Workload) -> Result<Plan> {
        let (saved, asked, request) = (self.saved_config()?.memory, &config.memory, config.request());
        let was_on = self.saved.clone().text("device")?;
        let is_unchanged = was_on == Some(config.device.to_string())
            && asked.budget == saved.budget
            && asked.chunk.is_none()
            && asked.strategy.is_none_or(|strategy| Some(strategy) == saved.strategy);
        let memory = MemoryConfig { strategy: saved.strategy, chunk: saved.chunk, ..asked.clone() };
        let same = is_unchanged.then(|| Request { memory, ..request }.plan(workload).ok()).flatten();
        let plan = same.map_or_else(|| request.plan(workload), Ok)?;
        if (Some(plan.strategy), Some(plan.chunk)) != (saved.strategy, saved.chunk) {
            log::info!(
                "resume: the plan changes, so the run goes on the same to rounding, and not to the bit"
            );
        }
        Ok(plan)
    }

    /// Says so if the run was killed with steps that no checkpoint holds.
    pub(super) fn report_lost_steps(&self) -> Result<()> {
        let (logged, saved) = (self.folder.as_ref().map_or(Ok(0), journal::last_step)?, self.position.step);
        if logged > saved {
            let lost = counted(logged - saved, "step");
            log::info!(
                "resume: the run stopped without saving {lost} after step {saved}, and repeats that work"
            );
        }
        Ok(())
    }

    /// The files may have moved.
    pub(super) fn check_data(&self, found: Fingerprint) -> Result<()> {
        match self.position.data {
            Some(saved) if saved != found => Err(Error::Usage(format!(
                "data.path: {} was trained on {saved}, and cannot go on with {found}; \
                 name the same data, or start a new run from it with model.weights",
                self.path.display()
            ))),
            _ => Ok(()),
        }
    }
}

/// The run's settings, with the graph that the `file` carries if the model came from PyTorch.
fn saved_settings(file: &Path, position: &Position) -> Result<Settings> {
    let mut saved = Settings::from_text(file, &position.config)?;
    saved.overlay(carried_settings(file)?.unwrap_or_default().only(&["model.graph"]));
    Ok(saved)
}

/// Whether the key decides the model, the batches or the meaning of the optimiser's state.
fn is_fixed(key: &str, has_other_state: bool) -> bool {
    match key {
        "model.weights" | "model.reset" | "data.path" | "data.validation" => false,
        _ if EXPORTED_FILES.contains(&key) => false,
        "seed" | "train.batch" | "optimizer.kind" => true,
        "optimizer.amsgrad" | "optimizer.momentum" => has_other_state,
        _ => key.starts_with("model.") || key.starts_with("data."),
    }
}

/// Its weights may be older than its last line of metrics. Every model has a norm that counts one batch a step.
fn of_format_one(folder: &RunFolder) -> Result<Position> {
    let batches = |path: &Path| {
        let mut file = WeightsFile::open(path)?;
        let names = file.entries.iter().map(|entry| entry.name.clone());
        let counters: Vec<_> = names
            .filter(|name| name.ends_with("num_batches_tracked") && file.shape(name) == Some(&[]))
            .collect();
        counters
            .iter()
            .try_fold(usize::MAX, |least, name| Ok::<_, Error>(least.min(file.read(name)?[0] as usize)))
    };
    let (path, weights) = (folder.path.join(CONFIG_FILE), folder.path.join(WEIGHTS_FILE));
    let start = Settings::from_file(&path)?.path("model.weights")?;
    let start = start.filter(|start| !paths::are_same(start, &weights));
    let before = start.and_then(|start| batches(&start).ok()).unwrap_or(0);
    let step = batches(&weights)?.saturating_sub(before).min(journal::last_step(folder)?);
    log::warn!(
        "{} is of format 1, which kept no optimiser's state; it starts afresh after {}",
        folder.path.display(),
        counted(step, "step")
    );
    Ok(Position {
        step,
        ..Position::start(std::fs::read_to_string(&path).map_err(Error::reading(&path))?, None)
    })
}
