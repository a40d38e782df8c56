//! NumPy's arrays in both directions, by its array interface. Nothing is copied.

use std::ops::DerefMut;

use leanburn::embed::{Array, Values};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::runtime::exception;

const BYTE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

/// An argument's name, and its array.
pub(crate) type Named<'py> = (String, Bound<'py, PyAny>);

/// An array's memory, for as long as the library reads it.
struct Loan {
    _array: Py<PyAny>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: these bytes lie between the array's first and last element, and NumPy moves no array that is held.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), self.len) }
    }
}

/// `leanburn._arrays.lendable` has made a copy of any array that this refuses.
pub(crate) fn borrow((name, array): &Named) -> PyResult<Array> {
    let interface = array.getattr("__array_interface__")?;
    let (element, (address, _)): (String, (usize, bool)) =
        (interface.get_item("typestr")?.extract()?, interface.get_item("data")?.extract()?);
    let (shape, size): (Vec<usize>, usize) =
        (array.getattr("shape")?.extract()?, array.getattr("itemsize")?.extract()?);
    let (Some(element), Ok(strides)) =
        (element.strip_prefix([BYTE_ORDER, '|']), array.getattr("strides")?.extract::<Vec<usize>>())
    else {
        return Err(PyValueError::new_err(format!(
            "{name}: it has negative strides or a foreign byte order; copy it"
        )));
    };
    let last = shape
        .iter()
        .zip(&strides)
        .map(|(len, stride)| Some(len.checked_sub(1)? * stride))
        .sum::<Option<usize>>();
    let loan = Loan { _array: array.clone().unbind(), address, len: last.map_or(0, |last| last + size) };
    Array::new(name.clone(), loan, element, shape, &strides).map_err(exception)
}

pub(crate) fn borrow_all(arrays: &[Named]) -> PyResult<Vec<Array>> {
    arrays.iter().map(borrow).collect()
}

/// The base of an array whose memory the library has allocated.
#[pyclass(frozen, module = "leanburn._native")]
struct Memory {
    _bytes: Box<dyn DerefMut<Target = [u8]> + Send + Sync>,
    #[pyo3(get, name = "__array_interface__")]
    interface: Py<PyDict>,
}

pub(crate) fn to_numpy(py: Python, values: Values) -> PyResult<Py<PyAny>> {
    let ((mut bytes, element, shape), interface) = (values.into_parts(), PyDict::new(py));
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, shape)?)?;
    interface.set_item("typestr", format!("{BYTE_ORDER}{element}"))?;
    interface.set_item("data", (bytes.as_mut_ptr().expose_provenance(), false))?;
    let memory = Memory { _bytes: Box::new(bytes), interface: interface.unbind() };
    Ok(py.import("numpy")?.call_method1("asarray", (memory,))?.unbind())
}

pub(crate) fn all_to_numpy(
    py: Python,
    all: impl IntoIterator<Item = Option<Values>>,
) -> PyResult<Vec<Option<Py<PyAny>>>> {
    all.into_iter().map(|values| values.map(|values| to_numpy(py, values)).transpose()).collect()
}
