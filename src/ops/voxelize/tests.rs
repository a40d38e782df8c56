use burn::tensor::{Tensor, TensorData};
use proptest::prelude::*;

use super::*;
use crate::testing::{
    assert_close, device, each_path, gradient, tracked, uniform, values, weighted_backward,
};

fn constant(values: Vec<f32>, shape: [usize; 3]) -> Tensor<3> {
    Tensor::from_data(TensorData::new(values, shape), &device())
}

#[test]
fn a_voxel_holds_the_mean_and_a_point_interpolates_between_centres() {
    let positions = constant(vec![0.1, 0.1, 0.6, 0.4, 0.2, 1.0, 0.25, 0.25, 0.375], [1, 3, 3]);
    let grid = voxelize(constant(vec![1.0, 3.0, 10.0], [1, 3, 1]), positions.clone(), 2);
    assert_eq!(values(grid.clone()), [10.0, 2.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_close(&values(devoxelize(grid, positions)), &[4.4, 1.4, 8.0], 1e-6, "points");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn equal_their_references(blocks in 1..4usize, points in prop_oneof![1..90usize, 250..600usize], side in 1..6usize, channels in 1..40usize, seed: u64) {
        let run = |is_fused: bool| {
            // Some lie outside the cube.
            let positions = constant(uniform(seed, blocks * points * 3), [blocks, points, 3]) * 0.6 + 0.5;
            let features = tracked(uniform(!seed, blocks * points * channels), [blocks, points, channels]);
            let grid = tracked(uniform(seed ^ 1, blocks * side.pow(3) * channels), [blocks, side, side, side, channels]);
            let gathered = if is_fused { voxelize } else { reference::voxelize }(features.clone(), positions.clone(), side);
            let spread = if is_fused { devoxelize } else { reference::devoxelize }(grid.clone(), positions.clone());
            [
                gradient(&features, &weighted_backward(gathered.clone(), seed)),
                gradient(&grid, &weighted_backward(spread.clone(), seed)),
                values(gathered),
                values(spread),
            ]
        };
        let expected = run(false);
        each_path(|path| run(true).iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 1e-5, path)));
    }
}
