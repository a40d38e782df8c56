use burn::tensor::activation::leaky_relu;
use burn::tensor::{Gradients, Tensor};
use proptest::prelude::*;

use super::*;
use crate::testing::{assert_close, each_path, gradient, tracked, uniform, values, weighted_backward};

const EPSILON: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub(in crate::ops) enum Statistics {
    NoGate,
    Given,
    Own,
}

pub(in crate::ops) fn any_statistics() -> impl Strategy<Value = Statistics> {
    prop_oneof![Just(Statistics::NoGate), Just(Statistics::Given), Just(Statistics::Own)]
}

/// Random leaves of a gated tensor.
pub(in crate::ops) struct Leaves {
    raw: Tensor<5>,
    /// Mean, scale and shift.
    channels: [Tensor<1>; 3],
    statistics: Statistics,
}

impl Leaves {
    pub(in crate::ops) fn new(shape: [usize; 5], statistics: Statistics, seed: u64) -> Self {
        let channels = [1, 2, 3].map(|salt| tracked(uniform(seed ^ salt, shape[4]), [shape[4]]));
        Self { raw: tracked(uniform(seed, shape.iter().product()), shape), channels, statistics }
    }

    pub(in crate::ops) fn gated(&self) -> Gated {
        let ([mean, scale, shift], raw) = (self.channels.clone(), self.raw.clone());
        let gate = match self.statistics {
            Statistics::NoGate => return raw.into(),
            Statistics::Given => Gate { mean, scale, shift, slope: 0.1, own_precision: None },
            Statistics::Own => {
                let rows = raw.shape().num_elements() / raw.dims()[4];
                let [mean, squares] = moments(raw.clone().without_autodiff(), 0..rows);
                let precision = (squares / rows as f64 + EPSILON).recip();
                Gate {
                    mean,
                    scale: scale * precision.clone().sqrt(),
                    shift,
                    slope: 0.1,
                    own_precision: Some(precision),
                }
            }
        };
        Gated { raw, gate: Some(gate) }
    }

    /// The gate's output in plain tensors.
    pub(in crate::ops) fn reference(&self) -> Tensor<5> {
        let ([mean, scale, shift], rows) =
            (self.channels.clone().map(Tensor::unsqueeze::<2>), self.raw.clone().flatten(0, 3));
        let normalised = match self.statistics {
            Statistics::NoGate => return self.raw.clone(),
            Statistics::Given => rows - mean,
            Statistics::Own => {
                let centred = rows.clone() - rows.mean_dim(0);
                centred.clone() / (centred.square().mean_dim(0) + EPSILON).sqrt()
            }
        };
        leaky_relu(normalised * scale + shift, 0.1).reshape(self.raw.dims())
    }

    pub(in crate::ops) fn gradients(&self, found: &Gradients) -> [Vec<f32>; 2] {
        [gradient(&self.raw, found), self.channels.iter().flat_map(|leaf| gradient(leaf, found)).collect()]
    }
}

fn assert_all_close(found: impl Fn() -> Vec<Vec<f32>>, expected: &[Vec<f32>]) {
    each_path(|path| {
        found().iter().zip(expected).for_each(|(found, expected)| assert_close(found, expected, 2e-5, path))
    });
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn activation_and_squared_error_equal_their_references(
        rows in prop_oneof![3..30usize, 900..1100usize],
        channels in prop_oneof![1..70usize, Just(300)],
        statistics in any_statistics(),
        seed: u64,
    ) {
        let shape = [1, 1, 1, rows, channels];
        let target = || tracked(uniform(!seed, rows * channels), shape).without_autodiff();
        let outcome = |op: &dyn Fn(&Leaves) -> Tensor<1>| {
            let leaves = Leaves::new(shape, statistics, seed);
            let output = op(&leaves);
            [vec![values(output.clone())], leaves.gradients(&weighted_backward(output, seed)).into()].concat()
        };
        assert_all_close(
            || outcome(&|leaves| leaves.gated().activate().flatten(0, 4)),
            &outcome(&|leaves| leaves.reference().flatten(0, 4)),
        );
        assert_all_close(
            || outcome(&|leaves| leaves.gated().squared_error(target())),
            &outcome(&|leaves| (leaves.reference() - target()).square().sum()),
        );
    }

    #[test]
    fn moments_leave_out_the_halo(halo in 0..5usize, rows in 2..900usize, channels in 1..70usize, seed: u64) {
        let outcome = |op: &dyn Fn(Tensor<5>) -> [Tensor<1>; 2]| {
            let raw = tracked(uniform(seed, (rows + 2 * halo) * channels), [1, rows + 2 * halo, 1, 1, channels]);
            let both = Tensor::cat(op(raw.clone()).into(), 0);
            vec![values(both.clone()), gradient(&raw, &weighted_backward(both, seed))]
        };
        let expected = outcome(&|raw| {
            let own = raw.narrow(1, halo, rows).flatten::<2>(0, 3);
            let mean = own.clone().mean_dim(0);
            [mean.clone(), (own - mean).square().sum_dim(0)].map(|row| row.squeeze_dim(0))
        });
        assert_all_close(|| outcome(&|raw| moments(raw, halo..halo + rows)), &expected);
    }
}

#[test]
fn working_in_place_spares_a_tensor_that_someone_else_holds() {
    let leaves = Leaves::new([1, 1, 1, 5, 3], Statistics::Given, 0);
    let target = leaves.raw.clone().without_autodiff() + 1.0;
    let before = values(target.clone().flatten::<1>(0, 4) * 1.0);
    let _ = leaves.gated().squared_error(target.clone()).backward();
    assert_eq!(values(target), before);
}
