//! Between features on points and features on a grid (Liu et al. 2019).
//!
//! Positions are `[blocks, points, 3]` in the unit cube, in the grid's order of axes, and get no gradient.
//! One outside the cube counts as on its surface. Both ops are linear maps that save only the positions.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod gradient;
pub(crate) mod reference;
#[cfg(test)]
mod tests;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
pub(crate) use cpu::scratch_bytes;

/// `[blocks, points, channels]` to `[blocks, side, side, side, channels]`: the mean of each voxel's
/// points, or zero.
pub(crate) fn voxelize(features: Tensor<3>, positions: Tensor<3>, side: usize) -> Tensor<5> {
    let [blocks, points, _] = features.dims();
    assert_eq!(positions.dims(), [blocks, points, 3], "voxelize: a position for each point");
    let link = Link { side, weights: Weights::Mean, to_grid: true };
    Tensor::from_dispatch(Dispatch::transfer(features.into_dispatch(), positions.into_dispatch(), link))
}

/// The other way: each point interpolates between the centres of the eight voxels around it.
pub(crate) fn devoxelize(grid: Tensor<5>, positions: Tensor<3>) -> Tensor<3> {
    let ([blocks, side, height, width, _], [count, _, axes]) = (grid.dims(), positions.dims());
    assert_eq!([height, width, count, axes], [side, side, blocks, 3], "devoxelize: a cube for each block");
    let link = Link { side, weights: Weights::Trilinear, to_grid: false };
    Tensor::from_dispatch(Dispatch::transfer(grid.into_dispatch(), positions.into_dispatch(), link))
}

/// A sparse matrix between points and voxels. Its gradient is the same matrix, applied the other way.
#[derive(Clone, Copy, Debug)]
struct Link {
    side: usize,
    weights: Weights,
    to_grid: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Weights {
    Mean,
    Trilinear,
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait TransferOps: Backend {
    fn transfer(values: FloatTensor<Self>, positions: FloatTensor<Self>, link: Link) -> FloatTensor<Self>;
}
