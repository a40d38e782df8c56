//! The files that each command reads and writes, so that none replaces an input.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::arguments::Command;
use crate::error::Result;
use crate::system::paths;
use crate::tasks::describe;
use crate::train::RunConfig;

/// The files that a command's arguments name.
#[derive(Default)]
pub(super) struct Files {
    pub(super) inputs: Vec<PathBuf>,
    pub(super) outputs: Vec<PathBuf>,
}

impl Files {
    pub(super) fn of(command: &Command) -> Self {
        let none = Self::default();
        match command {
            Command::Summary { subject, plot, .. } | Command::Bench { subject, plot, .. } => {
                none.reading(&subject.config).writing(plot)
            }
            Command::Export { model, out, .. } | Command::Sample { model, out, .. } => {
                model.files().writing([out])
            }
            Command::Infer { model, input, out, .. } => model.files().reading([input]).writing([out]),
            // Its files are known once the model says whether it takes volumes or tiles.
            Command::Segment { model, .. } => model.files(),
            Command::Register { model, source, target, out, png, .. } => {
                model.files().reading([source]).reading(target).writing(out).writing(png)
            }
            // Their outputs are added when the command runs.
            Command::Describe { model, scans, .. } | Command::Merge { model, scans, .. } => {
                model.files().reading(scans)
            }
            Command::Patches { scan, out, config, .. } => none.reading([scan]).reading(config).writing([out]),
            Command::Max(arguments) => arguments.files(),
            Command::WindowCount(arguments) => arguments.files(),
            // A run's folder follows from its settings, so the launch makes the check.
            Command::Train { .. } => none,
            Command::Init { .. }
            | Command::BenchWorker { .. }
            | Command::Evaluate { .. }
            | Command::Info { .. }
            | Command::Models
            | Command::Devices
            | Command::Schema { .. }
            | Command::Completions { .. } => none,
        }
    }

    pub(super) fn reading<'a>(mut self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        self.inputs.extend(paths.into_iter().cloned());
        self
    }

    pub(super) fn writing<'a>(mut self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        self.outputs.extend(paths.into_iter().cloned());
        self
    }

    /// With the outputs of `describe` for the config's scans. The task refuses two scans of one name, by their names.
    pub(super) fn describing(self, config: &RunConfig, out: &Path) -> Self {
        let scans = config.data.files().unwrap_or_default();
        self.writing(&scans.iter().map(|scan| describe::output_of(scan, out)).collect::<BTreeSet<_>>())
    }

    /// Refuses an output that is another output, an input, or a file that `config` reads.
    pub(super) fn check(self, config: Option<&RunConfig>) -> Result<()> {
        let inputs = || [self.inputs, config.map_or(Vec::new(), RunConfig::inputs)].concat();
        paths::check_outputs(&self.outputs, inputs, "name another output")
    }

    /// Checks the files, and holds the rest of the command to the config's budget.
    pub(super) fn admit(self, config: RunConfig) -> Result<RunConfig> {
        self.check(Some(&config))?;
        config.watch_budget();
        Ok(config)
    }
}
