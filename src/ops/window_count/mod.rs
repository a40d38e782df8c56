//! Counts in a sliding window over a 0/1 mask, at about the speed of reading the mask once.
//!
//! Channels are packed 64 to a word, the window slides with OR, and bits are counted.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
pub(crate) mod pack;
pub(crate) mod slide;
#[cfg(test)]
mod tests;

use burn::backend::tensor::{BoolTensor, FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Bool, Float, Int, Tensor};

use super::OpError;

/// What [`window_count`] counts in each window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Count {
    /// Channels that hold a non-zero value.
    Channels,
    /// Non-zero values, in all channels.
    Ones,
}

/// The window of a [`window_count`]. Pairs are height, then width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowOptions {
    size: [usize; 2],
    stride: [usize; 2],
    count: Count,
}

impl WindowOptions {
    /// Counts channels, at a stride of 1.
    pub fn new(size: [usize; 2]) -> Self {
        Self { size, stride: [1, 1], count: Count::Channels }
    }

    /// Sets how far the window moves.
    #[must_use]
    pub fn with_stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// Sets what is counted.
    #[must_use]
    pub fn with_count(self, count: Count) -> Self {
        Self { count, ..self }
    }
}

/// Counts in every window that fits into `mask`. The cost hardly depends on the window, and the memory
/// does not depend on the channels.
///
/// The mask may hold booleans, integers or floats. As in NumPy, NaN is non-zero and `-0.0` is zero. Counts
/// are `i32`, or `i64` if a full window could overflow that. A strided view is copied first.
///
/// # Shapes
/// `[images, channels, height, width]` to `[images, rows, columns]`, with
/// `rows = (height - size[0]) / stride[0] + 1`, and `columns` likewise.
///
/// # Errors
/// If the mask has no elements, a size or stride is zero, or the window is larger than the image.
///
/// # Example
/// ```
/// use burn::tensor::{Device, Tensor};
/// use leanburn::ops::{Count, WindowOptions, window_count};
///
/// let mask = Tensor::<4>::from_floats([[[[1.0, 1.0, 0.0, 0.0]], [[0.0, 1.0, 0.0, 0.0]]]], &Device::flex());
/// let channels = window_count(mask.clone(), WindowOptions::new([1, 2]))?;
/// assert_eq!(channels.into_data().as_slice::<i32>().unwrap(), [2, 2, 0]);
/// let ones = window_count(mask, WindowOptions::new([1, 2]).with_count(Count::Ones))?;
/// assert_eq!(ones.into_data().as_slice::<i32>().unwrap(), [3, 2, 0]);
/// # Ok::<(), leanburn::ops::OpError>(())
/// ```
pub fn window_count(mask: impl MaskTensor, options: WindowOptions) -> Result<Tensor<3, Int>, OpError> {
    mask.count(options)
}

/// A `Tensor<4>` of floats, integers or booleans.
pub trait MaskTensor: sealed::Countable {}

mod sealed {
    use super::{Int, OpError, Tensor, WindowOptions};

    pub trait Countable {
        fn count(self, options: WindowOptions) -> Result<Tensor<3, Int>, OpError>;
    }
}

macro_rules! mask_tensors {
    ($($kind:ty => $op:ident $(after $prepare:ident)?),*) => {$(
        impl MaskTensor for Tensor<4, $kind> {}

        impl sealed::Countable for Tensor<4, $kind> {
            fn count(self, options: WindowOptions) -> Result<Tensor<3, Int>, OpError> {
                let windows = Windows::new(self.dims(), options)?;
                Ok(Tensor::from_dispatch(Dispatch::$op(self$(.$prepare())?.without_autodiff().into_dispatch(), windows)))
            }
        }
    )*};
}
mask_tensors!(Float => count_in_floats after dequantize, Int => count_in_integers, Bool => count_in_booleans);

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait WindowCountOps: Backend {
    fn count_in_floats(mask: FloatTensor<Self>, windows: Windows) -> IntTensor<Self>;
    fn count_in_integers(mask: IntTensor<Self>, windows: Windows) -> IntTensor<Self>;
    fn count_in_booleans(mask: BoolTensor<Self>, windows: Windows) -> IntTensor<Self>;
}

/// A mask's shape, and windows that fit it. Pairs are height, then width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Windows {
    pub(crate) images: usize,
    /// Each of `images` is in fact so many, which lie side by side in every pixel and are counted apart.
    pub(crate) interleaved: usize,
    pub(crate) channels: usize,
    pub(crate) image: [usize; 2],
    size: [usize; 2],
    stride: [usize; 2],
    count: Count,
}

impl Windows {
    pub(crate) fn new(shape: [usize; 4], options: WindowOptions) -> Result<Self, OpError> {
        let ([images, channels, image @ ..], WindowOptions { size, stride, count }) = (shape, options);
        OpError::check_filled(&shape)?;
        OpError::check_positive("size", &size)?;
        OpError::check_positive("stride", &stride)?;
        if size[0] > image[0] || size[1] > image[1] {
            return Err(OpError::WindowTooLarge { window: size.into(), image: image.into() });
        }
        Ok(Self { images, interleaved: 1, channels, image, size, stride, count })
    }

    pub(crate) fn outputs(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.image[axis] - self.size[axis]) / self.stride[axis] + 1)
    }

    /// Where a part of `channel` starts, in row-major order.
    pub(crate) fn position(&self, part: &slide::Part, channel: usize) -> usize {
        (part.image * self.channels + channel) * self.image[0] * self.image[1] + part.pixels.start
    }

    /// For a mask stored as `[W, H, C, N]`. The counts then come as `[W', H', N]`: in Fortran order too.
    pub(crate) fn in_fortran_order(self) -> Self {
        let [image, size, stride] =
            [self.image, self.size, self.stride].map(|[height, width]| [width, height]);
        Self { images: 1, interleaved: self.images, image, size, stride, ..self }
    }
}
