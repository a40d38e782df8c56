//! An exported module, and its calls.

use std::path::PathBuf;
use std::sync::Arc;

use leanburn::embed::{self, Forward, StateKind};
use pyo3::prelude::*;

use crate::arrays::{Named, all_to_numpy, borrow, borrow_all, to_numpy};
use crate::runtime::run;

#[pyclass(frozen, module = "leanburn._native")]
pub(crate) struct Resources(Arc<embed::Resources>);

#[pymethods]
impl Resources {
    #[new]
    fn new(py: Python, budget: Option<&str>, spill: Option<PathBuf>, device: &str) -> PyResult<Self> {
        Ok(Self(run(py, 1, || embed::Resources::new(budget, spill, device))?.into()))
    }
}

#[pyclass(frozen, module = "leanburn._native")]
pub(crate) struct Module(Arc<embed::Module>);

/// The outputs, each new buffer with its place in the state, and the call.
type Outcome = (Vec<Option<Py<PyAny>>>, Vec<(usize, Py<PyAny>)>, Call);

/// A summary as JSON, for a terminal, and as the cells and sentences of that.
type Report = (String, String, Vec<Vec<String>>, Vec<String>);

#[pymethods]
impl Module {
    #[new]
    fn new(py: Python, path: PathBuf, resources: &Resources) -> PyResult<Self> {
        Ok(Self(run(py, 1, || embed::Module::open(&path, resources.0.clone()))?.into()))
    }

    fn state(&self) -> Vec<(String, &'static str)> {
        let word = |kind| match kind {
            StateKind::Parameter => "parameter",
            StateKind::Buffer => "buffer",
            StateKind::Counter => "counter",
        };
        self.0.state().into_iter().map(|(name, kind)| (name, word(kind))).collect()
    }

    fn is_random(&self) -> bool {
        self.0.is_random()
    }

    fn prepare(&self, py: Python, samples: usize, tracked: Vec<bool>, threads: usize) -> PyResult<()> {
        run(py, threads, || self.0.prepare(samples, &tracked))
    }

    fn summary(&self, py: Python, samples: usize, tracked: Vec<bool>, threads: usize) -> PyResult<Report> {
        run(py, threads, || {
            let summary = self.0.summary(samples, &tracked)?;
            Ok((summary.to_json(), summary.text(), summary.cells(), summary.sentences()))
        })
    }

    fn forward(
        &self,
        py: Python,
        arrays: Vec<Named>,
        tracked: Vec<bool>,
        seed: u64,
        threads: usize,
    ) -> PyResult<Outcome> {
        let arrays = borrow_all(&arrays)?;
        let Forward { outputs, buffers, call } =
            run(py, threads, move || embed::Call::forward(self.0.clone(), &arrays, &tracked, seed))?;
        let buffers = buffers.into_iter().map(|(place, values)| Ok((place, to_numpy(py, values)?)));
        Ok((
            all_to_numpy(py, outputs.into_iter().map(Some))?,
            buffers.collect::<PyResult<_>>()?,
            Call { call, threads },
        ))
    }
}

#[pyclass(frozen, module = "leanburn._native")]
pub(crate) struct Call {
    call: embed::Call,
    /// That its plan counts on.
    threads: usize,
}

#[pymethods]
impl Call {
    fn backward(
        &self,
        py: Python,
        arrays: Vec<Named>,
        gradients: Vec<Option<Named>>,
    ) -> PyResult<Vec<Option<Py<PyAny>>>> {
        let gradients = gradients.iter().map(|gradient| gradient.as_ref().map(borrow).transpose());
        let (arrays, gradients) = (borrow_all(&arrays)?, gradients.collect::<PyResult<Vec<_>>>()?);
        all_to_numpy(py, run(py, self.threads, move || self.call.backward(&arrays, &gradients))?)
    }
}
