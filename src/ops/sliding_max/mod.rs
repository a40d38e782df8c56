//! Max-pooling whose cost does not depend on the window.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(test)]
mod tests;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::ops::MaxPoolOptions;
use burn::tensor::{DType, Int, Tensor};

use super::OpError;
use super::custom_gradient::with_gradient;

/// The max in a window that slides over the last `N` axes of `input`, for any `N`.
///
/// It takes Burn's own options and gives what Burn's `max_pool1d`, `max_pool2d` and `max_pool3d` give. Note
/// that [`MaxPoolOptions::new`] makes the stride as large as the window. Each axis costs three comparisons
/// an element whatever the window, and saves one narrow index an output: a byte for windows up to 256.
///
/// NaN wins wherever it stands. Of equal values, `-inf` among them, the first in row-major order alone
/// gets the gradient. Padding never wins; a window that holds only padding gives `-inf`.
///
/// # Errors
/// If `input` has no elements, a size, stride or dilation is zero, the padding is as wide as the window,
/// or the window is larger than the padded image.
///
/// # Example
/// ```
/// use burn::tensor::{Device, Tensor, ops::MaxPoolOptions};
///
/// let signal = Tensor::<1>::from_floats([-4.0, -2.0, -3.0, -5.0, -1.0], &Device::flex());
/// let max = leanburn::ops::sliding_max(signal, MaxPoolOptions::new([2]).with_stride([1]))?;
/// assert_eq!(max.into_data().as_slice::<f32>().unwrap(), [-2.0, -2.0, -3.0, -1.0]);
/// # Ok::<(), leanburn::ops::OpError>(())
/// ```
pub fn sliding_max<const D: usize, const N: usize>(
    input: Tensor<D>,
    options: MaxPoolOptions<N>,
) -> Result<Tensor<D>, OpError> {
    const { assert!(N <= D, "the window has more axes than the tensor") };
    let input = input.dequantize();
    let (max, winners) = with_winners(input.clone().without_autodiff(), &options)?;
    Ok(with_gradient(input, max, move |gradient| winners.spread(gradient)))
}

/// For each axis in the order in which they were pooled: how far into its window each winner lies, the window, and the
/// values after the axis.
pub(crate) struct Winners(Vec<(Tensor<1, Int>, Slide, usize)>);

impl Winners {
    /// The input's gradient from the output's, both flat.
    pub(crate) fn spread(&self, gradient: Tensor<1>) -> Tensor<1> {
        // One element can win more windows than half precision can count.
        let dtype = gradient.dtype();
        let mut wide = if dtype.size() < 4 { gradient.cast(DType::F32) } else { gradient }.into_dispatch();
        for (places, slide, inner) in self.0.iter().rev() {
            wide = Dispatch::slide_max_backward(wide, places.clone().into_dispatch(), *slide, *inner);
        }
        Tensor::<1>::from_dispatch(wide).cast(dtype)
    }
}

/// [`sliding_max`] without autodiff.
pub(crate) fn with_winners<const D: usize, const N: usize>(
    mut values: Tensor<D>,
    options: &MaxPoolOptions<N>,
) -> Result<(Tensor<D>, Winners), OpError> {
    OpError::check_filled(&values.dims()).and(OpError::check_width(&values))?;
    let (slides, mut winners) = (Slide::for_each_axis(options, &values.dims()[D - N..])?, Vec::new());
    // The last axis goes first, which makes the first of equal values the first in row-major order.
    for (slide, axis) in slides.into_iter().zip(D - N..D).rev() {
        let mut shape = values.dims();
        let inner = shape[axis + 1..].iter().product();
        shape[axis] = slide.outputs;
        let (max, places) = Dispatch::slide_max(values.into_dispatch(), slide, inner);
        values = Tensor::<1>::from_dispatch(max).reshape(shape);
        winners.push((Tensor::from_dispatch(places), slide, inner));
    }
    Ok((values, Winners(winners)))
}

/// The window along one axis. Output `o` starts at `o * stride`, counting the padding before the input.
#[derive(Clone, Copy, Debug)]
struct Slide {
    length: usize,
    outputs: usize,
    size: usize,
    stride: usize,
    dilation: usize,
    /// From the window's first element to its last, inclusive.
    extent: usize,
    padding: usize,
}

impl Slide {
    fn for_each_axis<const N: usize>(
        options: &MaxPoolOptions<N>,
        image: &[usize],
    ) -> Result<Vec<Self>, OpError> {
        let MaxPoolOptions { kernel_size, stride, padding, dilation, ceil_mode } = *options;
        let extents: [usize; N] = std::array::from_fn(|axis| {
            dilation[axis].saturating_mul(kernel_size[axis].saturating_sub(1)).saturating_add(1)
        });
        for (what, found) in
            [("size", kernel_size), ("stride", stride), ("dilation", dilation), ("dilated size", extents)]
        {
            OpError::check_positive(what, &found)?;
        }
        let widest = padding.map(|(before, after)| before.max(after));
        if widest.iter().zip(extents).any(|(&padding, extent)| padding >= extent) {
            return Err(OpError::WindowSetting {
                what: "padding",
                found: widest.into(),
                expected: "less than the window",
            });
        }
        let slide = |axis: usize| {
            let (length, stride, (before, after)) = (image[axis], stride[axis], padding[axis]);
            let room = length + before + after + if ceil_mode { stride - 1 } else { 0 };
            let outputs = room.checked_sub(extents[axis])? / stride + 1;
            // Rounding up adds no window that starts after the input.
            let outputs = outputs - usize::from(ceil_mode && (outputs - 1) * stride >= length + before);
            Some(Self {
                length,
                outputs,
                size: kernel_size[axis],
                stride,
                dilation: dilation[axis],
                extent: extents[axis],
                padding: before,
            })
        };
        (0..N)
            .map(slide)
            .collect::<Option<_>>()
            .ok_or_else(|| OpError::WindowTooLarge { window: extents.into(), image: image.into() })
    }
}

/// Both see their tensors as `[_, axis, inner]` and return them flattened.
#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait SlidingMaxOps: Backend {
    /// The max, and how far into its window each winner lies.
    fn slide_max(
        input: FloatTensor<Self>,
        slide: Slide,
        inner: usize,
    ) -> (FloatTensor<Self>, IntTensor<Self>);

    fn slide_max_backward(
        gradient: FloatTensor<Self>,
        winners: IntTensor<Self>,
        slide: Slide,
        inner: usize,
    ) -> FloatTensor<Self>;
}
