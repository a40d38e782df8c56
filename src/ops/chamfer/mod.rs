//! Chamfer distance between point sets, keeping only each point's nearest index.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod gradient;
#[cfg(test)]
mod tests;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Tensor};
use burn_flex::Flex;
pub(crate) use cpu::scratch_bytes;

use super::OpError;
use super::graph::primitive;

/// Coordinates of a point that the kernel handles.
pub(crate) const MAX_DIMENSIONS: usize = 4;

/// For each pair of sets: the squared distance from a point to the nearest point of the other set,
/// averaged over each set, and the two directions added.
///
/// Of equally near points the first gets the gradient. A NaN coordinate makes its pair's distance NaN.
/// Memory is one index a point. Other floats than f32, and more than four dimensions, take the slower
/// path of plain tensors, which holds `[sets, n, m]`.
///
/// # Shapes
/// `a` is `[sets, n, dimensions]`, `b` is `[sets, m, dimensions]`, and the output is `[sets]`.
///
/// # Errors
/// If the sets or dimensions differ in number, or an axis is empty.
///
/// # Example
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let device = Device::flex();
/// let a = Tensor::<3>::from_floats([[[0.0, 0.0], [1.0, 0.0]]], &device);
/// let b = Tensor::<3>::from_floats([[[0.0, 2.0]]], &device);
/// assert_eq!(leanburn::ops::chamfer(a, b)?.into_scalar::<f32>(), (4.0 + 5.0) / 2.0 + 4.0);
/// # Ok::<(), leanburn::ops::OpError>(())
/// ```
pub fn chamfer(a: Tensor<3>, b: Tensor<3>) -> Result<Tensor<1>, OpError> {
    check(&a, &b).map(|()| fused(a, b))
}

pub(crate) fn check(a: &Tensor<3>, b: &Tensor<3>) -> Result<(), OpError> {
    let ([sets, _, dimensions], [other_sets, _, other_dimensions]) = (a.dims(), b.dims());
    OpError::check_filled(&a.dims()).and(OpError::check_filled(&b.dims()))?;
    if (sets, dimensions) != (other_sets, other_dimensions) {
        return Err(OpError::UnpairedSets { a: a.dims().into(), b: b.dims().into() });
    }
    Ok(())
}

pub(crate) fn has_kernel(a: &Tensor<3>, b: &Tensor<3>) -> bool {
    a.dims()[2] <= MAX_DIMENSIONS && a.dtype() == DType::F32 && b.dtype() == DType::F32
}

/// [`chamfer`] of sets that are known to pair up.
pub(crate) fn fused(a: Tensor<3>, b: Tensor<3>) -> Tensor<1> {
    if !has_kernel(&a, &b) {
        return reference(a, b);
    }
    Tensor::from_dispatch(Dispatch::chamfer(a.into_dispatch(), b.into_dispatch()))
}

/// Each point's nearest in the other set, if the kernel has found them.
pub(crate) struct Nearest(Option<IntTensor<Flex>>);

impl Nearest {
    /// The gradients of the same two `sets`, from that of their distances.
    pub(crate) fn spread(&self, sets: [Tensor<3>; 2], gradient: Tensor<1>) -> [Tensor<3>; 2] {
        if let Some(nearest) = self.0.clone() {
            let saved = gradient::Saved { sets: sets.map(primitive::<Flex, 3>), nearest };
            return Flex::backward(saved, primitive::<Flex, 1>(gradient)).map(Tensor::from_primitive::<Flex>);
        }
        let leaves = sets.map(|set| set.autodiff().require_grad());
        let mut found = (reference(leaves[0].clone(), leaves[1].clone()) * gradient).sum().backward();
        leaves.map(|leaf| leaf.grad_remove(&mut found).expect("the distance depends on both sets"))
    }
}

/// [`fused`] on the CPU, without autodiff.
pub(crate) fn with_nearest([a, b]: [Tensor<3>; 2]) -> (Tensor<1>, Nearest) {
    if !has_kernel(&a, &b) {
        return (reference(a, b), Nearest(None));
    }
    let (distances, nearest) = Flex::forward([a, b].map(primitive::<Flex, 3>));
    (Tensor::from_primitive::<Flex>(distances), Nearest(Some(nearest)))
}

/// [`chamfer`] in plain tensors.
pub(crate) fn reference(a: Tensor<3>, b: Tensor<3>) -> Tensor<1> {
    one_way(a.clone(), b.clone()) + one_way(b, a)
}

/// The nearest point comes from a matrix product, about the set's most central point so that it does not cancel.
/// The set's mean would not serve, since one outlier draws it away. The distance is then taken directly.
fn one_way(from: Tensor<3>, to: Tensor<3>) -> Tensor<1> {
    let (queries, targets) = (from.clone().without_autodiff(), to.clone().without_autodiff());
    let ([sets, _, dimensions], mean) = (targets.dims(), targets.clone().mean_dim(1));
    let central = (targets.clone() - mean).square().sum_dim(2).argmin(1);
    let centre = targets.clone().gather(1, central.expand([sets, 1, dimensions]));
    let (queries, targets) = (queries - centre.clone(), targets - centre);
    let half_squares = targets.clone().square().sum_dim(2).swap_dims(1, 2) / 2.0;
    let nearest = (queries.matmul(targets.swap_dims(1, 2)) - half_squares).argmax(2);
    let difference = from.clone() - to.gather(1, nearest.expand(from.dims()));
    difference.square().sum_dim(2).mean_dim(1).flatten(0, 2)
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait ChamferOps: Backend {
    fn chamfer(a: FloatTensor<Self>, b: FloatTensor<Self>) -> FloatTensor<Self>;
}

/// What a backend implements to get the op and its gradient.
trait ChamferKernels: Backend {
    /// The distances, and `[sets, n + m]` of 32 bits: each point's nearest in the other set.
    fn forward(sets: [FloatTensor<Self>; 2]) -> (FloatTensor<Self>, IntTensor<Self>);

    fn backward(saved: gradient::Saved<Self>, output_gradient: FloatTensor<Self>) -> [FloatTensor<Self>; 2];
}
