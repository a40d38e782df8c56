//! The fused ops.

use leanburn::embed::{self, Values};
use pyo3::prelude::*;

use crate::arrays::{Named, all_to_numpy, borrow, borrow_all, to_numpy};
use crate::runtime::run;

#[pyclass(frozen, module = "leanburn._native")]
pub(crate) struct Pullback(embed::Pullback);

#[pymethods]
impl Pullback {
    fn apply(
        &self,
        py: Python,
        gradient: Named,
        inputs: Vec<Named>,
        threads: usize,
    ) -> PyResult<Vec<Option<Py<PyAny>>>> {
        let (gradient, inputs) = (borrow(&gradient)?, borrow_all(&inputs)?);
        all_to_numpy(py, run(py, threads, move || self.0.apply(&gradient, &inputs))?.into_iter().map(Some))
    }
}

type Differentiable = PyResult<(Py<PyAny>, Pullback)>;

fn differentiable(py: Python, (values, pullback): (Values, embed::Pullback)) -> Differentiable {
    Ok((to_numpy(py, values)?, Pullback(pullback)))
}

#[pyclass(module = "leanburn._native")]
pub(crate) struct RunningMax(embed::RunningMax);

#[pymethods]
impl RunningMax {
    #[new]
    fn new() -> Self {
        Self(embed::RunningMax::default())
    }

    fn offer(&mut self, py: Python, maps: Vec<Named>, threads: usize) -> PyResult<()> {
        let maps = borrow_all(&maps)?;
        run(py, threads, move || self.0.offer(&maps))
    }

    fn finish(&mut self, py: Python, threads: usize) -> PyResult<Py<PyAny>> {
        to_numpy(py, run(py, threads, || self.0.finish())?)
    }

    fn gradient(&self, py: Python, gradient: Named, index: usize, threads: usize) -> PyResult<Py<PyAny>> {
        let gradient = borrow(&gradient)?;
        to_numpy(py, run(py, threads, move || self.0.gradient(&gradient, index))?)
    }
}

#[pyfunction]
pub(crate) fn masked_max(
    py: Python,
    input: Named,
    mask: Named,
    axis: isize,
    threads: usize,
) -> Differentiable {
    let (input, mask) = (borrow(&input)?, borrow(&mask)?);
    differentiable(py, run(py, threads, move || embed::masked_max(&input, &mask, axis))?)
}

#[pyfunction]
pub(crate) fn sliding_max(
    py: Python,
    input: Named,
    window: [Vec<usize>; 4],
    threads: usize,
) -> Differentiable {
    let input = borrow(&input)?;
    differentiable(py, run(py, threads, move || embed::sliding_max(&input, window))?)
}

#[pyfunction]
pub(crate) fn window_count(
    py: Python,
    mask: Named,
    size: [usize; 2],
    stride: [usize; 2],
    counts_ones: bool,
    threads: usize,
) -> PyResult<Py<PyAny>> {
    let mask = borrow(&mask)?;
    to_numpy(py, run(py, threads, move || embed::window_count(&mask, size, stride, counts_ones))?)
}

#[pyfunction]
pub(crate) fn chamfer(py: Python, a: Named, b: Named, threads: usize) -> Differentiable {
    let (a, b) = (borrow(&a)?, borrow(&b)?);
    differentiable(py, run(py, threads, move || embed::chamfer(&a, &b))?)
}
