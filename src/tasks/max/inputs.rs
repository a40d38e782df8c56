//! The arrays whose max is taken: files, or the slices of one file.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::formats::element::Element;
use crate::formats::npy::NpyFile;
use crate::ops::OpError;

pub(super) struct Inputs {
    pub(super) files: Vec<NpyFile>,
    /// There is one file, and its first axis numbers the inputs.
    pub(super) is_stacked: bool,
    pub(super) count: usize,
    /// Of each input, and of the output.
    pub(super) shape: Vec<usize>,
    /// The output's: one that holds every input's values.
    pub(super) element: Element,
    /// The output's: that of the inputs, if they agree.
    pub(super) fortran_order: bool,
}

impl Inputs {
    pub(super) fn open(paths: &[PathBuf]) -> Result<Self> {
        let files = paths.iter().map(|path| NpyFile::open(path)).collect::<Result<Vec<_>>>()?;
        let first = files.first().ok_or_else(|| Error::Usage(OpError::NoInputs.to_string()))?;
        let refuse = |file: &NpyFile, problem: String| {
            Error::file(&file.path, format_args!("its shape is {:?}, {problem}", file.shape))
        };
        if let Some(odd) = files.iter().find(|file| file.shape != first.shape) {
            return Err(refuse(
                odd,
                format!(
                    "and that of {} is {:?}; all inputs must have one shape",
                    first.path.display(),
                    first.shape
                ),
            ));
        }
        let (count, shape) = match (&files[..], &first.shape[..]) {
            _ if first.len() == 0 => {
                return Err(refuse(first, "which has no elements to take a max of".into()));
            }
            ([_], []) => return Err(refuse(first, "which has no first axis to take a max over".into())),
            ([_], [count, shape @ ..]) => (*count, shape.to_vec()),
            (_, shape) => (files.len(), shape.to_vec()),
        };
        if u32::try_from(count).is_err() {
            return Err(refuse(first, format!("and {}", OpError::TooManyInputs)));
        }
        let element = Element::common(files.iter().map(|file| file.element));
        let fortran_order = files.iter().all(|file| file.fortran_order);
        Ok(Self { is_stacked: files.len() == 1, files, count, shape, element, fortran_order })
    }

    /// Elements of the output.
    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The file of input `index`, and where it starts there if it lies in one piece.
    pub(super) fn locate(&self, index: usize) -> (&NpyFile, usize) {
        if self.is_stacked { (&self.files[0], index * self.len()) } else { (&self.files[index], 0) }
    }

    /// Whether every input lies in one piece, in the output's order.
    pub(super) fn are_aligned(&self) -> bool {
        self.files.iter().all(|file| file.fortran_order == self.fortran_order)
            && !(self.is_stacked && self.fortran_order)
    }
}
