//! The arguments that several commands share, and how values are spelt.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;

use super::files::Files;
use crate::config::{Choice, Settings};
use crate::error::Result;
use crate::formats::pt2::Pt2File;
use crate::formats::run_files;
use crate::schedule::plan::MAX_SAMPLES;
use crate::size::grouped;
use crate::system::paths;
use crate::tasks::{Subject, infer};
use crate::train::{RunConfig, presets};

#[derive(Args)]
pub(super) struct Keypoints {
    /// Keypoints of each scan, drawn at random
    #[arg(id = "keypoints", long, value_name = "N", default_value = "2048", value_parser = count, allow_hyphen_values = true)]
    pub(super) count: usize,
}

#[derive(Args)]
pub(super) struct Overrides {
    /// Change a setting, as in train.steps=50; repeatable
    #[arg(long = "set", value_name = "KEY=VALUE")]
    assignments: Vec<OsString>,
    /// The same as --set device=DEVICE
    #[arg(long)]
    device: Option<String>,
}

impl Overrides {
    pub(super) fn read(&self) -> Result<Settings> {
        let (mut settings, device) =
            (Settings::default(), self.device.as_ref().map(|device| format!("device={device}")));
        self.assignments
            .iter()
            .map(paths::to_text)
            .chain(device)
            .try_for_each(|assignment| settings.set(&assignment))?;
        Ok(settings)
    }

    /// The defaults, beaten by `file`, beaten by these.
    pub(super) fn over(&self, file: Option<&Path>) -> Result<Settings> {
        let mut settings = file.map(presets::settings).transpose()?.unwrap_or_default();
        settings.overlay(self.read()?);
        Ok(settings)
    }
}

#[derive(Args)]
pub(super) struct ModelArguments {
    /// A run folder, a weights file, or a name from `leanburn models`
    pub(super) model: PathBuf,
    /// Of a run folder, the weights with the lowest validation loss in place of the latest
    #[arg(long)]
    best: bool,
    /// The model's settings, for weights that leanburn did not write
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

impl ModelArguments {
    /// All that a run wrote into its folder counts as an input, whichever part of it is read.
    pub(super) fn files(&self) -> Files {
        let inputs = if self.model.is_dir() { run_files::all(&self.model) } else { vec![self.model.clone()] };
        Files { inputs, outputs: Vec::new() }.reading(&self.config)
    }

    pub(super) fn read(&self) -> Result<RunConfig> {
        self.read_for(&[])
    }

    pub(super) fn read_for(&self, scans: &[PathBuf]) -> Result<RunConfig> {
        let file = self.config.as_deref().map(presets::settings).transpose()?;
        infer::model_config(&self.model, self.best, file, self.overrides.read()?, scans)
    }
}

#[derive(Args)]
pub(super) struct SubjectArguments {
    /// A model that PyTorch exported, which needs no config
    #[arg(value_name = "MODEL.pt2")]
    model: Option<PathBuf>,
    /// A TOML file, or a preset's name such as pointcloud.toml
    #[arg(long, value_name = "FILE", required_unless_present = "model")]
    pub(super) config: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
    /// One batch of random values, as in 2048,1024,4, in place of the config's data
    #[arg(long, value_name = "SHAPE", value_parser = shape, allow_hyphen_values = true)]
    input: Option<Shape>,
    /// Inference in place of a training step
    #[arg(long)]
    inference: bool,
}

impl SubjectArguments {
    pub(super) fn read(self) -> Result<Subject> {
        let mut settings = self.overrides.over(self.config.as_deref())?;
        let mut input = self.input.map(|shape| shape.0);
        if let Some(model) = &self.model {
            settings.set("model.kind=pytorch")?;
            settings.set_path("model.file", model);
            // With neither data nor a shape, the batch is the example's.
            if input.is_none() && !settings.has("data.path") {
                input = Some(Pt2File::open(model)?.program()?.input.shape);
            }
        }
        let config = match &input {
            Some(shape) => RunConfig::read_for_input(settings, shape)?,
            None => RunConfig::read_for_data(settings)?,
        };
        Ok(Subject { config, input, inference: self.inference })
    }
}

/// At least one axis, none of them empty.
#[derive(Clone)]
struct Shape(Vec<usize>);

/// `2048,1024,4`, `2048x1024x4` or `[2048, 1024, 4]`.
fn shape(text: &str) -> Result<Shape, String> {
    text.trim_matches(['[', ']', '(', ')', ' '])
        .split([',', 'x', 'X'])
        .map(count)
        .collect::<Result<_, _>>()
        .map(Shape)
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_SAMPLES).contains(count));
    count.ok_or_else(|| format!("expected a whole number from 1 to {}, found `{text}`", grouped(MAX_SAMPLES)))
}

pub(super) fn choice<T: Choice>(text: &str) -> Result<T, String> {
    T::named(text).ok_or_else(|| format!("expected one of {}", T::names()))
}
