//! The folder that a run fills, and the rule that it never fills another run's.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::checkpoint;
use crate::data::METRICS_FILE;
use crate::error::{Error, Result};
use crate::formats::atomic::{AtomicFile, PARTIAL_PREFIX};
use crate::models::Preview;

pub(crate) const CONFIG_FILE: &str = "config.toml";
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const BEST_FILE: &str = "best.safetensors";
const RUNS: &str = "runs";
const PICTURES: [&str; 6] =
    ["samples.png", "loss.svg", "reconstructions.svg", "grids.png", "blocks.png", "similarities.png"];
const FORMAT_VERSION: u32 = 2;
/// How `config.toml` starts. The folder's format version follows.
const BANNER: &str = "# leanburn run folder, format ";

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
                format_args!(
                    "it holds another run's {file}; set another train.out, or pass --resume or --overwrite"
                ),
            )),
            None => Ok(()),
        }
    }

    /// Overwritten weights stay until the first save replaces them: they may be this run's start.
    pub(super) fn claim(&self) -> Result<RunFolder> {
        self.check()?;
        let path = match self {
            Self::Named { path, .. } => {
                fs::create_dir_all(path).map(|()| path.clone()).map_err(unwritable(path))?
            }
            Self::NextFree { name } => create_next_free(name)?,
        };
        let folder = RunFolder::lock(&path)?;
        checkpoint::remove(&path, |_| true)?;
        let copies =
            PICTURES.iter().flat_map(|picture| files(&path.join(picture).with_extension(""), is_copy));
        let stale = PICTURES.iter().chain([&BEST_FILE]).map(|file| path.join(file)).chain(copies);
        stale.filter(|file| file.exists()).try_for_each(fs::remove_file).map_err(unwritable(&path))?;
        Ok(folder)
    }
}

fn files(folder: &Path, is_chosen: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(&is_chosen))
        .map(|entry| entry.path())
        .collect()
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
    let runs = Path::new(RUNS);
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

/// Of the folders that [`Destination::NextFree`] makes for `name`, the one that was trained last.
pub(super) fn newest(name: &str) -> Option<PathBuf> {
    let is_numbered =
        |rest: &str| rest.strip_prefix('-').is_some_and(|number| number.parse::<usize>().is_ok());
    let runs = files(Path::new(RUNS), |run| {
        run.strip_prefix(name).is_some_and(|rest| rest.is_empty() || is_numbered(rest))
    });
    let changed = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
    runs.into_iter().max_by_key(|run| {
        (changed(&run.join(METRICS_FILE)).or(changed(run)), run.as_os_str().len(), run.clone())
    })
}

/// Whether it is what a run leaves that is killed before its first save.
pub(super) fn is_barely_begun(path: &Path) -> bool {
    path.join(METRICS_FILE).exists() || path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}

/// `None` if its config is not one that a run wrote.
pub(super) fn format(path: &Path) -> Option<u64> {
    let mut start = Vec::new();
    File::open(path.join(CONFIG_FILE)).ok()?.take(64).read_to_end(&mut start).ok()?;
    String::from_utf8_lossy(&start).strip_prefix(BANNER)?.split('.').next()?.parse().ok()
}

pub(super) fn check_format(path: &Path, format: u64) -> Result<()> {
    Error::check_version(path, format, FORMAT_VERSION)
}

pub(super) struct RunFolder {
    pub(super) path: PathBuf,
    /// Locked while the run lasts.
    metrics: File,
}

impl RunFolder {
    /// Refuses a folder that cannot be written, or that another run has.
    pub(super) fn lock(path: &Path) -> Result<Self> {
        let mut options = File::options();
        let metrics = options
            .create(true)
            .read(true)
            .append(true)
            .open(path.join(METRICS_FILE))
            .map_err(unwritable(path))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return Err(Error::file(
                path,
                "another run is writing there now; stop it, or set another train.out",
            ));
        }
        for folder in [path.into(), path.join(checkpoint::FOLDER)] {
            fs::create_dir_all(&folder)
                .and_then(|()| tempfile::tempfile_in(&folder))
                .map_err(unwritable(&folder))?;
        }
        Ok(Self { path: path.into(), metrics })
    }

    /// Open for reading and appending.
    pub(super) fn metrics(&self) -> Result<File> {
        self.metrics.try_clone().map_err(unwritable(&self.path))
    }

    /// Removes what a killed run was writing. One that stays does no harm.
    pub(super) fn sweep(&self) {
        let stems = PICTURES.map(|picture| Path::new(picture).with_extension(""));
        for folder in stems.into_iter().chain(["".into(), checkpoint::FOLDER.into()]) {
            let partial = files(&self.path.join(folder), |name| name.starts_with(PARTIAL_PREFIX));
            partial.iter().for_each(|file| drop(fs::remove_file(file)));
        }
    }

    pub(super) fn write_config(&self, resolved: &str) -> Result<()> {
        self.write(
            CONFIG_FILE,
            format!("{BANNER}{FORMAT_VERSION}. Training from this file repeats the run.\n{resolved}"),
        )
    }

    pub(super) fn write_preview(&self, preview: &Preview, step: usize) -> Result<()> {
        if let Some(stem) = preview.file_name.strip_suffix(".png").filter(|_| preview.is_kept) {
            self.write(&format!("{stem}/step-{step:06}.png"), &preview.picture)?;
        }
        self.write(preview.file_name, &preview.picture)
    }

    pub(super) fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        AtomicFile::create(&self.path.join(file))?.finish_with(bytes)
    }
}
