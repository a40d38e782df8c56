//! Scans, and what a trained model makes of them.

use std::path::PathBuf;

use leanburn::embed::{self, TrainedModel};
use pyo3::prelude::*;

use crate::arrays::{all_to_numpy, to_numpy};
use crate::runtime::run;

type Arrays = Vec<Option<Py<PyAny>>>;

#[pyfunction]
pub(crate) fn read_scan(py: Python, path: PathBuf, threads: usize) -> PyResult<(Arrays, Option<f64>)> {
    let (arrays, unit) = run(py, threads, || embed::read_scan(&path))?;
    Ok((all_to_numpy(py, arrays)?, unit))
}

/// A model's path, its scans, its settings as after `--set`, and the threads.
type Task = (PathBuf, Vec<PathBuf>, Vec<String>, usize);

fn with_model<T: Send>(
    py: Python,
    (model, scans, settings, threads): Task,
    work: impl FnOnce(TrainedModel) -> Result<T, embed::Error> + Send,
) -> PyResult<T> {
    run(py, threads, || work(TrainedModel::open(&model, scans, &settings)?))
}

#[pyfunction]
pub(crate) fn describe(py: Python, task: Task, keypoints: usize) -> PyResult<Arrays> {
    all_to_numpy(py, with_model(py, task, |model| model.describe(keypoints))?.map(Some))
}

#[pyfunction]
pub(crate) fn register(py: Python, task: Task, keypoints: usize) -> PyResult<String> {
    with_model(py, task, |model| model.register(keypoints))
}

#[pyfunction]
pub(crate) fn segment(py: Python, task: Task, relabels_all: bool) -> PyResult<Py<PyAny>> {
    to_numpy(py, with_model(py, task, |model| model.segment(relabels_all))?)
}
