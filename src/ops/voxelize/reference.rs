//! Both ops in plain tensors.

use burn::tensor::{IndexingUpdateOp, Int, Tensor};

/// Each point's row among the voxels of all blocks, from its whole `places` on the three axes.
fn rows(places: [Tensor<3>; 3], side: usize) -> Tensor<1, Int> {
    let blocks = Tensor::arange(0..places[0].dims()[0] as i64, &places[0].device()).reshape([-1, 1, 1]);
    places.into_iter().fold(blocks, |rows, place| rows * side as i64 + place.int()).flatten(0, 2)
}

fn axes(positions: Tensor<3>) -> [Tensor<3>; 3] {
    [0, 1, 2].map(|axis| positions.clone().narrow(2, axis, 1))
}

/// [`voxelize`](super::voxelize).
pub(crate) fn voxelize(features: Tensor<3>, positions: Tensor<3>, side: usize) -> Tensor<5> {
    let ([blocks, points, channels], device) = (features.dims(), positions.device());
    let rows = rows(axes((positions * side as f32).floor().clamp(0.0, (side - 1) as f32)), side);
    let summed = |values: Tensor<2>| {
        let zeros = Tensor::full([blocks * side.pow(3), values.dims()[1]], 0.0, &device);
        zeros.select_assign(0, rows.clone(), values, IndexingUpdateOp::Add)
    };
    let shares = summed(Tensor::ones([blocks * points, 1], &device)).select(0, rows.clone()).recip();
    summed(features.flatten(0, 1) * shares).reshape([blocks, side, side, side, channels])
}

/// [`devoxelize`](super::devoxelize).
pub(crate) fn devoxelize(grid: Tensor<5>, positions: Tensor<3>) -> Tensor<3> {
    let ([blocks, side, .., channels], points) = (grid.dims(), positions.dims()[1]);
    let (voxels, last) = (grid.flatten::<2>(0, 3), (side - 1) as f32);
    let neighbours = axes((positions * side as f32 - 0.5).clamp(0.0, last)).map(|place| {
        let (below, part) = (place.clone().floor(), place.clone() - place.floor());
        [(below.clone(), 1.0 - part.clone()), ((below + 1.0).clamp_max(last), part)]
    });
    let of_corner = |corner: usize| {
        let [z, y, x] = [0, 1, 2].map(|axis| neighbours[axis][corner >> (2 - axis) & 1].clone());
        voxels.clone().select(0, rows([z.0, y.0, x.0], side)) * (z.1 * y.1 * x.1).flatten(0, 1)
    };
    (1..8).fold(of_corner(0), |sum, corner| sum + of_corner(corner)).reshape([blocks, points, channels])
}
