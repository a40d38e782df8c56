//! `[data]`, and the source that it describes.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Arrays, SampleCheck, Scans, Source};
use crate::cloud::{FEATURES, Geometry};
use crate::error::{Error, Result};
use crate::formats::has_extension;
use crate::formats::scan::{ScanFile, is_coordinate};
use crate::settings::Settings;

/// In a patch.
pub(crate) const MOST_POINTS: usize = 1 << 20;
const MOST_FILES: usize = 1_000_000;
static SAMPLE: &[u8] = include_bytes!("../../data/lidar-source.ply");

#[derive(Clone, Debug, Serialize)]
pub(crate) struct DataConfig {
    /// Files and folders; `None` is the built-in sample.
    pub(crate) path: Option<Vec<PathBuf>>,
    #[serde(flatten)]
    pub(crate) geometry: Geometry,
}

impl DataConfig {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let is_length = |length: f64| (1e-12..=1e12).contains(&length);
        let is_voxel = |length: f64| length == 0.0 || (1e-12..=1e12).contains(&length);
        Ok(Self {
            path: settings.paths("data.path")?,
            geometry: Geometry {
                points: settings.count("data.points", 2..=MOST_POINTS)?.unwrap_or(1024),
                radius: settings.number("data.radius", "a length above 0", is_length)?.unwrap_or(0.30),
                voxel: settings
                    .number("data.voxel", "a length, or 0 for no thinning", is_voxel)?
                    .unwrap_or(0.03),
                sensor: settings.numbers("data.sensor", "a position, as in [0, 0, 1.5]", is_coordinate)?,
            },
        })
    }

    /// `sample_axes` is how many trailing axes of an array make one sample.
    pub(crate) fn source(
        &self,
        seed: u64,
        batch: usize,
        sample_axes: usize,
        check: SampleCheck,
    ) -> Result<Box<dyn Source>> {
        let files = self.files()?;
        if files.iter().any(|file| has_extension(file, "npy")) {
            if let Some(other) = files.iter().find(|file| !has_extension(file, "npy")) {
                return Err(Error::file(
                    other,
                    "data.path holds both scans and .npy arrays; name only one kind",
                ));
            }
            return Ok(Box::new(Arrays::shuffled(&files, sample_axes, check, seed, batch)?));
        }
        check(&[self.geometry.points, FEATURES])
            .map_err(|expected| Error::Usage(format!("data.points: expected {expected}")))?;
        Ok(Box::new(self.survey(files, seed, batch)?))
    }

    pub(crate) fn scans(&self, seed: u64, batch: usize) -> Result<Scans> {
        self.survey(self.files()?, seed, batch)
    }

    /// None for the built-in sample.
    fn files(&self) -> Result<Vec<PathBuf>> {
        self.path.as_deref().map_or(Ok(Vec::new()), list_files)
    }

    fn survey(&self, files: Vec<PathBuf>, seed: u64, batch: usize) -> Result<Scans> {
        if files.is_empty() {
            let sample = ScanFile::built_in("the built-in lidar scan", SAMPLE);
            return Scans::survey([sample].into_iter(), self.geometry, seed, batch);
        }
        Scans::survey(files.iter().map(|path| ScanFile::at(path)), self.geometry, seed, batch)
    }
}

/// Files as given. Folders as the scans and arrays directly in them, by name, hidden ones aside.
fn list_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() { files.extend(list_folder(path)?) } else { files.push(path.clone()) }
    }
    Ok(files)
}

fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::<PathBuf>::new();
    for entry in folder.read_dir().map_err(Error::reading(folder))? {
        let entry = entry.map_err(Error::reading(folder))?;
        let (path, is_hidden) = (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
        if is_hidden || path.is_dir() {
            continue;
        }
        if ["ply", "npy"].iter().any(|extension| has_extension(&path, extension)) {
            // A copy has no spare capacity.
            files.push(path.as_path().into());
        } else if ["pcd", "las", "laz", "xyz", "pts", "e57"]
            .iter()
            .any(|extension| has_extension(&path, extension))
        {
            log::warn!("{} is left out: only PLY scans are read", path.display());
        }
        if files.len() > MOST_FILES {
            return Err(Error::file(folder, "the folder holds over a million data files; merge them"));
        }
    }
    if files.is_empty() {
        return Err(Error::file(
            folder,
            "the folder holds no .ply or .npy file; subfolders are not searched",
        ));
    }
    files.sort();
    Ok(files)
}
