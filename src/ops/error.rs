//! Arguments that an op cannot work with.

use burn::tensor::{DType, Tensor};

/// Why an op refused its arguments.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message explains its fields")]
pub enum OpError {
    #[error("a max needs at least one input, and got none")]
    NoInputs,
    #[error("a max takes at most 4,294,967,295 inputs, or values along an axis")]
    TooManyInputs,
    #[error("input {index} is {found}, and input 0 is {expected}; all inputs must have one shape and type")]
    #[non_exhaustive]
    UnequalInputs { index: usize, found: String, expected: String },
    #[error(
        "point sets of {a:?} and {b:?} do not pair up; expected [sets, n, dimensions] and [sets, m, dimensions]"
    )]
    #[non_exhaustive]
    UnpairedSets { a: Vec<usize>, b: Vec<usize> },
    #[error("the shape {shape:?} has no elements")]
    #[non_exhaustive]
    Empty { shape: Vec<usize> },
    #[error("the shape {shape:?} has no axis {axis}")]
    #[non_exhaustive]
    NoSuchAxis { axis: usize, shape: Vec<usize> },
    #[error(
        "a mask of {mask:?} does not fit {shape:?} along axis {axis}; give it that axis alone, \
         or every axis, each of the same length or 1"
    )]
    #[non_exhaustive]
    MaskShape { mask: Vec<usize>, shape: Vec<usize>, axis: usize },
    #[error(
        "a window of {window:?} is larger than the image of {image:?}, padding included; use a smaller window"
    )]
    #[non_exhaustive]
    WindowTooLarge { window: Vec<usize>, image: Vec<usize> },
    #[error("the window's {what} is {found:?}; expected {expected}")]
    #[non_exhaustive]
    WindowSetting { what: &'static str, found: Vec<usize>, expected: &'static str },
    #[error(
        "map {index} depends on a captured tensor that needs a gradient; \
         take everything that is trained from the function's first argument"
    )]
    #[non_exhaustive]
    CapturedGradient { index: usize },
    #[error("on a GPU a max is taken in f32, which would round f64; cast the input, or keep it on the CPU")]
    TooWide,
}

impl OpError {
    pub(super) fn check_width<const D: usize>(input: &Tensor<D>) -> Result<(), Self> {
        if input.dtype() == DType::F64 && super::is_on_gpu(&input.device()) {
            Err(Self::TooWide)
        } else {
            Ok(())
        }
    }

    pub(super) fn check_filled(shape: &[usize]) -> Result<(), Self> {
        if shape.contains(&0) { Err(Self::Empty { shape: shape.into() }) } else { Ok(()) }
    }

    pub(super) fn check_positive(what: &'static str, found: &[usize]) -> Result<(), Self> {
        match found.iter().all(|&value| (1..=u32::MAX as usize).contains(&value)) {
            true => Ok(()),
            false => Err(Self::WindowSetting {
                what,
                found: found.into(),
                expected: "from 1 to 4,294,967,295 on each axis",
            }),
        }
    }
}
