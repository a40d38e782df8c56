//! The folder that a run fills, and the rule that it never fills another run's.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::StepRecord;
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;

pub(crate) const CONFIG_FILE: &str = "config.toml";
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
const METRICS_FILE: &str = "metrics.jsonl";
/// Each save also leaves a copy in a folder of this stem, since a GAN is judged by eye.
const SAMPLES_FILE: &str = "samples.png";
const PICTURES: [&str; 6] =
    [SAMPLES_FILE, "loss.svg", "reconstructions.svg", "grids.png", "blocks.png", "similarities.png"];
/// The first line of `config.toml`, which carries the folder's format version.
const BANNER: &str = "# leanburn run folder, format 1. Training from this file repeats the run.";

pub(crate) enum Destination {
    Named {
        path: PathBuf,
        overwrite: bool,
    },
    /// The first free of `runs/NAME`, `runs/NAME-2` and so on.
    NextFree {
        name: String,
    },
}

impl Destination {
    pub(super) fn check(&self) -> Result<()> {
        let Self::Named { path, overwrite: false } = self else { return Ok(()) };
        match [CONFIG_FILE, METRICS_FILE, WEIGHTS_FILE].into_iter().find(|file| path.join(file).exists()) {
            Some(file) => Err(Error::file(
                path,
                format_args!("it holds another run's {file}; set another train.out, or pass --overwrite"),
            )),
            None => Ok(()),
        }
    }

    /// Overwritten weights stay until the first save replaces them: they may be this run's start.
    pub(super) fn claim(&self, resolved_config: &str) -> Result<RunFolder> {
        self.check()?;
        let path = match self {
            Self::Named { path, .. } => {
                fs::create_dir_all(path).map(|()| path.clone()).map_err(unwritable(path))?
            }
            Self::NextFree { name } => create_next_free(name)?,
        };
        let metrics = File::options()
            .create(true)
            .append(true)
            .open(path.join(METRICS_FILE))
            .map_err(unwritable(&path))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return Err(Error::file(
                &path,
                "another run is writing there now; stop it, or set another train.out",
            ));
        }
        metrics.set_len(0).map_err(unwritable(&path))?;
        let copies = path.join(SAMPLES_FILE).with_extension("").read_dir().into_iter().flatten().flatten();
        let copies =
            copies.filter(|copy| copy.file_name().to_str().is_some_and(is_copy)).map(|copy| copy.path());
        for picture in PICTURES
            .map(|picture| path.join(picture))
            .into_iter()
            .chain(copies)
            .filter(|picture| picture.exists())
        {
            fs::remove_file(picture).map_err(unwritable(&path))?;
        }
        let folder = RunFolder { path, metrics };
        folder.write(CONFIG_FILE, format!("{BANNER}\n{resolved_config}")).map(|()| folder)
    }
}

fn is_copy(name: &str) -> bool {
    name.strip_prefix("step-")
        .and_then(|name| name.strip_suffix(".png"))
        .is_some_and(|step| step.parse::<usize>().is_ok())
}

fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| {
        Error::file(path, format_args!("cannot write a run there ({}); set another train.out", error.kind()))
    }
}

fn create_next_free(name: &str) -> Result<PathBuf> {
    let runs = Path::new("runs");
    fs::create_dir_all(runs).map_err(unwritable(runs))?;
    let mut path = runs.join(name);
    for number in 2.. {
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                path = runs.join(format!("{name}-{number}"))
            }
            created => {
                created.map_err(unwritable(&path))?;
                break;
            }
        }
    }
    Ok(path)
}

pub(super) struct RunFolder {
    pub(super) path: PathBuf,
    /// Locked while the run lasts.
    metrics: File,
}

impl RunFolder {
    /// One write a line, so that a reader never sees half of one.
    pub(super) fn log(&mut self, record: &StepRecord) -> Result<()> {
        let line = serde_json::json!(record).to_string() + "\n";
        self.metrics.write_all(line.as_bytes()).map_err(Error::writing(&self.path.join(METRICS_FILE)))
    }

    pub(super) fn write_picture(&self, file: &str, step: usize, bytes: &[u8]) -> Result<()> {
        if file == SAMPLES_FILE {
            self.write(&format!("samples/step-{step:06}.png"), bytes)?;
        }
        self.write(file, bytes)
    }

    pub(super) fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        AtomicFile::create(&self.path.join(file))?.finish_with(bytes)
    }
}
