//! The element-wise max of many tensors, keeping only the output and one narrow index an element.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod recomputed;
#[cfg(test)]
mod tests;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{
    Backend, BackendTensor, Dispatch, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind,
    ExtensionType, backend_extension,
};
use burn::tensor::{DType, Int, IntDType, Tensor};
pub use recomputed::recomputed_max;

use super::OpError;
use super::custom_gradient::FanIn;
use super::kernel::index_type;

/// The element-wise max of tensors that are all in memory. It reads each of them once.
///
/// NaN wins wherever it stands. Of equal values, `-inf` among them, the first alone gets the gradient.
/// Beyond the output it keeps one index an element: a byte up to 255 inputs, two up to 65,535, then four.
///
/// # Errors
/// If there is no input, an input has no elements, or the inputs differ in shape or type.
///
/// # Example
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let maps = [[-3.0, 5.0], [-1.0, 2.0]].map(|map| Tensor::<1>::from_floats(map, &Device::flex()));
/// let max = leanburn::ops::list_max(&maps)?;
/// assert_eq!(max.into_data().as_slice::<f32>().unwrap(), [-1.0, 5.0]);
/// # Ok::<(), leanburn::ops::OpError>(())
/// ```
pub fn list_max<const D: usize>(maps: &[Tensor<D>]) -> Result<Tensor<D>, OpError> {
    differentiable([maps.to_vec()])
}

/// As [`list_max`], for tensors that are made one after another. Each is dropped before the next is
/// asked for.
///
/// What autodiff saved while making a map stays, since its gradient needs that. [`recomputed_max`]
/// avoids this too.
///
/// # Errors
/// As [`list_max`].
pub fn stream_max<const D: usize>(maps: impl IntoIterator<Item = Tensor<D>>) -> Result<Tensor<D>, OpError> {
    differentiable(maps.into_iter().map(|map| vec![map]))
}

fn differentiable<const D: usize>(
    groups: impl IntoIterator<Item = Vec<Tensor<D>>>,
) -> Result<Tensor<D>, OpError> {
    let (mut running, mut inputs) = (Running::default(), FanIn::new());
    for group in groups {
        let group: Vec<_> = group.into_iter().map(Tensor::dequantize).collect();
        for (map, index) in group.iter().zip(running.count..) {
            // The first also decides whether an untracked result has autodiff.
            if map.is_tracked() || index == 0 {
                inputs.add(map.clone(), move |(winners, gradient): &(Winners, Tensor<1>)| {
                    winners.share(gradient.clone(), index)
                });
            }
        }
        running = running.raise(group)?;
    }
    let (max, winners) = running.finish()?;
    Ok(inputs.finish(max, move |gradient| (winners.clone(), gradient)))
}

/// For each element, flattened, the number of the input that it came from, counted from 1.
#[derive(Clone)]
pub(crate) struct Winners(Tensor<1, Int>);

impl Winners {
    /// `values` where input `index` won, and zero elsewhere.
    pub(crate) fn share(&self, values: Tensor<1>, index: usize) -> Tensor<1> {
        Tensor::from_dispatch(Dispatch::max_share(
            values.into_dispatch(),
            self.0.clone().into_dispatch(),
            index,
        ))
    }
}

#[derive(Default)]
pub(crate) struct Running<const D: usize> {
    state: Option<(Tensor<D>, Winners)>,
    count: usize,
}

impl<const D: usize> Running<D> {
    pub(crate) fn raise(self, maps: Vec<Tensor<D>>) -> Result<Self, OpError> {
        let Some(first) = self.state.as_ref().map(|(max, _)| max).or(maps.first()) else { return Ok(self) };
        let (expected, device, count) =
            ((first.dims(), first.dtype()), first.device().without_autodiff(), self.count + maps.len());
        OpError::check_filled(&expected.0).and(OpError::check_width(first))?;
        if let Some(odd) = maps.iter().position(|map| (map.dims(), map.dtype()) != expected) {
            let describe = |(shape, dtype): ([usize; D], DType)| format!("{shape:?} of {}", dtype.name());
            let found = describe((maps[odd].dims(), maps[odd].dtype()));
            return Err(OpError::UnequalInputs {
                index: self.count + odd,
                found,
                expected: describe(expected),
            });
        }
        let index: IntDType = index_type(count).ok_or(OpError::TooManyInputs)?;
        let index = if super::is_on_gpu(&device) { IntDType::U32 } else { index };
        let (max, Winners(winners)) = self.state.unwrap_or_else(|| {
            let (max, winners) = Dispatch::no_max(maps[0].clone().without_autodiff().into_dispatch(), index);
            (Tensor::from_dispatch(max), Winners(Tensor::from_dispatch(winners)))
        });
        let winners = if winners.dtype() == index.into() { winners } else { winners.cast(index) };
        let maps = Maps(maps.into_iter().map(|map| map.without_autodiff().into_dispatch()).collect());
        let (max, winners) =
            Dispatch::raise_max(max.into_dispatch(), winners.into_dispatch(), maps, self.count);
        Ok(Self { state: Some((Tensor::from_dispatch(max), Winners(Tensor::from_dispatch(winners)))), count })
    }

    pub(crate) fn finish(self) -> Result<(Tensor<D>, Winners), OpError> {
        self.state.ok_or(OpError::NoInputs)
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait StreamMaxOps: Backend {
    /// Zeros for a max `like` this map, and for its winners, which are flat.
    fn no_max(like: FloatTensor<Self>, index: IntDType) -> (FloatTensor<Self>, IntTensor<Self>);

    /// Offers `maps`, the first of which has the index `first`. Works in place on `max` and `winners`.
    fn raise_max(
        max: FloatTensor<Self>,
        winners: IntTensor<Self>,
        #[extension_type] maps: Maps<Self>,
        first: usize,
    ) -> (FloatTensor<Self>, IntTensor<Self>);

    fn max_share(values: FloatTensor<Self>, winners: IntTensor<Self>, index: usize) -> FloatTensor<Self>;
}

/// A list as one argument of an extension. Burn's derive takes no `Vec`.
struct Maps<B: Backend>(Vec<FloatTensor<B>>);

impl<B: Backend> ExtensionType<B> for Maps<B> {
    type Target = Maps<Dispatch>;

    fn map_to_dispatch<F>(self, map_kind: F, autodiff: DispatchAutodiffContext) -> Self::Target
    where
        F: Fn(BackendTensor<B>) -> DispatchTensorKind,
    {
        Maps(
            self.0
                .into_iter()
                .map(|map| DispatchTensor { kind: map_kind(BackendTensor::Float(map)), autodiff })
                .collect(),
        )
    }

    fn map_from_dispatch<F: Fn(DispatchTensor) -> BackendTensor<B>>(
        target: Self::Target,
        unwrap_kind: F,
    ) -> Self {
        Self(target.0.into_iter().map(|map| unwrap_kind(map).float()).collect())
    }

    fn routing_tensor(target: &Self::Target) -> Option<&DispatchTensor> {
        target.0.first()
    }

    fn routing_float_tensor(target: &Self::Target) -> Option<&DispatchTensor> {
        target.0.first()
    }
}
