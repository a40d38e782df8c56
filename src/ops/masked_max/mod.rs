//! The max along an axis over the elements that a mask selects, without copying them.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(test)]
mod tests;

use burn::backend::tensor::{BoolTensor, FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Bool, Int, IntDType, Tensor};

use super::OpError;
use super::custom_gradient::with_gradient;
use super::kernel::index_type;

/// The max of `input` along `axis`, over the elements where `mask` is true. The axis stays, with length 1.
///
/// `mask` is either that axis alone, or has all of `input`'s axes, each of the same length or 1.
/// NaN wins if it is selected. Of equal values, `-inf` among them, the first alone gets the gradient.
/// Where nothing is selected the result is `-inf`, and no element gets a gradient.
///
/// Neither tensor is copied, even if it is a strided view. Beyond the output it keeps one narrow index an
/// element, and the backward pass allocates only the input's gradient.
///
/// # Errors
/// If `input` has no such axis or no elements, or the mask does not fit it.
///
/// # Example
/// ```
/// use burn::tensor::{Bool, Device, Tensor};
///
/// let device = Device::flex();
/// let rows = Tensor::<2>::from_floats([[-3.0, 4.0], [-1.0, 2.0], [0.0, 9.0]], &device);
/// let chosen = Tensor::<1, Bool>::from_bool([true, true, false], &device);
/// let max = leanburn::ops::masked_max(rows, chosen, 0)?;
/// assert_eq!(max.into_data().as_slice::<f32>().unwrap(), [-1.0, 4.0]);
/// # Ok::<(), leanburn::ops::OpError>(())
/// ```
pub fn masked_max<const D: usize, const M: usize>(
    input: Tensor<D>,
    mask: Tensor<M, Bool>,
    axis: usize,
) -> Result<Tensor<D>, OpError> {
    let input = input.dequantize();
    let (max, winners) = with_winners(input.clone().without_autodiff(), mask, axis)?;
    Ok(with_gradient(input, max, move |gradient| winners.spread(gradient)))
}

/// What the gradient of a [`masked_max`] needs.
pub(crate) struct Winners<const D: usize> {
    /// Each winner's place along the axis, counted from 1, or 0 for none.
    pub(crate) places: Tensor<D, Int>,
    /// The input is `[_, length, inner]`.
    length: usize,
    inner: usize,
}

impl<const D: usize> Winners<D> {
    /// The input's gradient from the output's, both flat.
    pub(crate) fn spread(&self, gradient: Tensor<1>) -> Tensor<1> {
        let (gradient, places) = (gradient.into_dispatch(), self.places.clone().into_dispatch());
        Tensor::from_dispatch(Dispatch::masked_max_backward(gradient, places, self.length, self.inner))
    }
}

/// [`masked_max`] without autodiff.
pub(crate) fn with_winners<const D: usize, const M: usize>(
    input: Tensor<D>,
    mask: Tensor<M, Bool>,
    axis: usize,
) -> Result<(Tensor<D>, Winners<D>), OpError> {
    let shape = input.dims();
    let length = *shape.get(axis).ok_or_else(|| OpError::NoSuchAxis { axis, shape: shape.into() })?;
    OpError::check_filled(&shape).and(OpError::check_width(&input))?;
    let mask_shape = match mask.dims()[..] {
        [only] if only == length => Some(std::array::from_fn(|other| if other == axis { length } else { 1 })),
        ref all => <[usize; D]>::try_from(all)
            .ok()
            .filter(|all| all.iter().zip(shape).all(|(&own, full)| own == full || own == 1)),
    };
    let mask_shape = mask_shape.ok_or_else(|| OpError::MaskShape {
        mask: mask.dims().into(),
        shape: shape.into(),
        axis,
    })?;
    // Flex copies a strided view even to give it the shape that it has.
    let mask = mask.without_autodiff();
    let mask: Tensor<D, Bool> =
        if M == D { Tensor::from_dispatch(mask.into_dispatch()) } else { mask.reshape(mask_shape) };
    let mask = mask.expand(shape).into_dispatch();

    let index = index_type(length).ok_or(OpError::TooManyInputs)?;
    let (max, places) = Dispatch::masked_max(input.into_dispatch(), mask, axis, index);
    let inner = shape[axis + 1..].iter().product();
    Ok((Tensor::from_dispatch(max), Winners { places: Tensor::from_dispatch(places), length, inner }))
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait MaskedMaxOps: Backend {
    /// The max, and each winner's place along the axis, counted from 1, or 0 for none. `mask` has
    /// `input`'s shape.
    fn masked_max(
        input: FloatTensor<Self>,
        mask: BoolTensor<Self>,
        axis: usize,
        index: IntDType,
    ) -> (FloatTensor<Self>, IntTensor<Self>);

    /// The flattened gradient of an input of `[_, length, inner]`.
    fn masked_max_backward(
        gradient: FloatTensor<Self>,
        winners: IntTensor<Self>,
        length: usize,
        inner: usize,
    ) -> FloatTensor<Self>;
}
