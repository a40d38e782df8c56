//! Reading scans, and what a trained model makes of them.

use std::path::{Path, PathBuf};

use burn::tensor::TensorData;

use super::array::Values;
use super::error::{Error, Result};
use crate::config::Settings;
use crate::formats::scan::{NOISE_CLASSES, ScanFile};
use crate::schedule::plan::MAX_SAMPLES;
use crate::tasks::register::Registration;
use crate::tasks::{describe, infer, segment};
use crate::train::RunConfig;

/// Rows of `N` values.
fn matrix<T: burn::tensor::Element, const N: usize>(rows: Vec<[T; N]>) -> Values {
    let count = rows.len();
    Values(TensorData::new(rows.into_flattened(), [count, N]))
}

fn list<T: burn::tensor::Element>(values: Vec<T>) -> Values {
    let count = values.len();
    Values(TensorData::new(values, [count]))
}

/// The points as they are stored, then those of the normals, intensity, returns and classes that the file has. Also
/// the metres in a unit of x, if it states them.
///
/// # Errors
/// If the file is no scan, or is damaged.
pub fn read_scan(path: &Path) -> Result<([Option<Values>; 5], Option<f64>)> {
    let (file, mut points, mut normals) = (ScanFile::at(path), Vec::new(), Vec::new());
    let (mut intensity, mut returns, mut classes) = (Vec::new(), Vec::new(), Vec::new());
    let facts = file.inspect(|point| {
        points.push(point.position);
        normals.push(point.normal.map(|axis| axis as f32));
        intensity.push(point.attributes.intensity);
        returns.push(point.attributes.returns);
        classes.push(point.attributes.class.map_or(-1, |class| class as i32));
    })?;
    let arrays = [
        Some(matrix(points)),
        facts.has_normals.then(|| matrix(normals)),
        intensity.iter().any(|&value| value != 0.0).then(|| list(intensity)),
        returns.iter().any(|&pair| pair != [0; 2]).then(|| matrix(returns)),
        classes.iter().any(|&class| class != -1).then(|| list(classes)),
    ];
    Ok((arrays, file.stated_units()?.map(|units| units.horizontal)))
}

/// A run folder or a weights file, with its settings for some scans.
pub struct TrainedModel {
    config: RunConfig,
    scans: Vec<PathBuf>,
}

fn check_keypoints(keypoints: usize) -> Result<usize> {
    let refuse = || Error::value(format!("keypoints: expected from 1 to {MAX_SAMPLES}, found {keypoints}"));
    (1..=MAX_SAMPLES).contains(&keypoints).then_some(keypoints).ok_or_else(refuse)
}

impl TrainedModel {
    /// Each of the `assignments` is as after `--set`.
    ///
    /// # Errors
    /// If the model cannot be read, or a setting is not valid.
    pub fn open(model: &Path, scans: Vec<PathBuf>, assignments: &[String]) -> Result<Self> {
        let mut overrides = Settings::default();
        overrides.set(&format!("threads={}", rayon::current_num_threads()))?;
        assignments.iter().try_for_each(|assignment| overrides.set(assignment))?;
        Ok(Self { config: infer::model_config(model, false, None, overrides, &scans)?, scans })
    }

    /// The keypoints of its one scan, and their descriptors.
    ///
    /// # Errors
    /// As the command.
    pub fn describe(&self, keypoints: usize) -> Result<[Values; 2]> {
        let (places, descriptors) =
            describe::in_memory(&self.config, &self.scans[0], check_keypoints(keypoints)?)?;
        let shape = [places.len(), descriptors.len() / places.len()];
        Ok([matrix(places), Values(TensorData::new(descriptors, shape))])
    }

    /// The command's JSON, for its two scans.
    ///
    /// # Errors
    /// As the command.
    pub fn register(&self, keypoints: usize) -> Result<String> {
        let scans = [0, 1].map(|index| self.scans[index].clone());
        let task = Registration { scans, keypoints: check_keypoints(keypoints)?, out: None, png: None };
        Ok(serde_json::to_string(&task.run(&self.config, &mut ())?).expect("plain data"))
    }

    /// A class for each point that [`read_scan`] gives of its one scan. Those that LAS calls noise keep theirs, and
    /// `relabels_all` is as `--relabel-all`.
    ///
    /// # Errors
    /// As the command.
    pub fn segment(&self, relabels_all: bool) -> Result<Values> {
        let (mut classes, facts) = segment::in_memory(&self.config, &self.scans[0], relabels_all)?;
        let is_kept = |class: i16| {
            NOISE_CLASSES.iter().zip(facts.noise).any(|(&noise, count)| noise == class && count > 0)
        };
        if NOISE_CLASSES.into_iter().any(is_kept) {
            let mut found = std::mem::take(&mut classes).into_iter();
            ScanFile::at(&self.scans[0]).inspect(|point| {
                let own = point.attributes.class.map(|class| class as i16);
                classes.extend(own.filter(|&class| is_kept(class)).or_else(|| found.next()));
            })?;
        }
        Ok(list(classes.into_iter().map(i32::from).collect()))
    }
}
