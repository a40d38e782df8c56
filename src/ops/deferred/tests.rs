use burn::tensor::activation::leaky_relu;
use burn::tensor::{Gradients, Tensor};
use proptest::prelude::*;

use super::*;
use crate::testing::{assert_close, each_path, gradient, tracked, uniform, values, weighted_backward};

/// Random leaves of a tensor, and of any norm on it.
pub(in crate::ops) struct Leaves {
    raw: Tensor<5>,
    /// Mean, scale and shift.
    channels: [Tensor<1>; 3],
    has_norm: bool,
}

impl Leaves {
    pub(in crate::ops) fn new(shape: [usize; 5], has_norm: bool, seed: u64) -> Self {
        let channels = [1, 2, 3].map(|salt| tracked(uniform(seed ^ salt, shape[4]), [shape[4]]));
        Self { raw: tracked(uniform(seed, shape.iter().product()), shape), channels, has_norm }
    }

    pub(in crate::ops) fn deferred(&self) -> Deferred {
        let [mean, scale, shift] = self.channels.clone();
        Deferred {
            raw: self.raw.clone(),
            norm_act: self.has_norm.then(|| NormAct::new(mean, scale, shift, Activation::leaky(0.1))),
        }
    }

    /// Without autodiff.
    pub(in crate::ops) fn constant(&self) -> Deferred {
        let channels = self.channels.clone().map(Tensor::without_autodiff);
        Self { raw: self.raw.clone().without_autodiff(), channels, ..*self }.deferred()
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
    #![proptest_config(crate::testing::seeded_cases(32))]

    #[test]
    fn the_activation_and_the_difference_equal_their_references(
        rows in prop_oneof![3..30usize, 900..1100usize],
        channels in prop_oneof![1..70usize, Just(300)],
        has_norm: bool,
        seed: u64,
    ) {
        let shape = [1, 1, 1, rows, channels];
        let outcome = |activate: fn(Deferred) -> Tensor<5>, minus: fn(Deferred, Tensor<5>) -> Tensor<5>| {
            let (leaves, target) = (Leaves::new(shape, has_norm, seed), Leaves::new(shape, false, !seed).constant().raw);
            let (output, difference) = (activate(leaves.deferred()), minus(leaves.constant(), target));
            [[values(output.clone()), values(difference)], leaves.gradients(&weighted_backward(output, seed))].concat()
        };
        let expected = outcome(reference::activate, |input, target| reference::activate(input) - target);
        assert_all_close(|| outcome(Deferred::activate, Deferred::minus), &expected);
    }

    #[test]
    fn a_ceiling_and_a_sum_of_two_equal_their_references(
        rows in prop_oneof![3..30usize, 900..1100usize],
        channels in prop_oneof![1..70usize, Just(300)],
        (has_norm, seed) in any::<(bool, u64)>(),
    ) {
        let shape = [1, 1, 1, rows, channels];
        // A GPU's kernels apply no ceiling.
        let ceiling = if cfg!(feature = "gpu") { f32::INFINITY } else { 0.4 };
        let capped = |input: Deferred| {
            Deferred { norm_act: input.norm_act.map(|norm| norm.with(Activation { slope: 0.0, ceiling })), ..input }
        };
        let outcome = |activate: fn(Deferred) -> Tensor<5>, plus: fn(Deferred, Deferred) -> Tensor<5>| {
            let (leaves, other) = (Leaves::new(shape, true, seed), Leaves::new(shape, has_norm, !seed).constant());
            let (output, sum) = (activate(capped(leaves.deferred())), plus(other, capped(leaves.constant())));
            [[values(output.clone()), values(sum)], leaves.gradients(&weighted_backward(output, seed))].concat()
        };
        let expected = outcome(reference::activate, |left, right| reference::activate(left) + reference::activate(right));
        assert_all_close(|| outcome(Deferred::activate, Deferred::plus), &expected);
    }

    #[test]
    fn moments_sums_and_the_corrected_gradient_make_batch_norms_backward_pass(
        rows in prop_oneof![3..30usize, 900..1100usize],
        channels in prop_oneof![1..70usize, Just(300)],
        seed: u64,
    ) {
        let shape = [1, 1, 1, rows, channels];
        let of_output = || Leaves::new(shape, false, !seed).constant().raw;
        let leaves = Leaves::new(shape, true, seed);
        let ([_, weight, bias], flat) = (leaves.channels.clone(), leaves.raw.clone().flatten::<2>(0, 3));
        let centred = flat.clone() - flat.mean_dim(0);
        let normalised = centred.clone() / (centred.square().mean_dim(0) + 0.01).sqrt();
        let output = leaky_relu(normalised * weight.clone().unsqueeze() + bias.clone().unsqueeze(), 0.1);
        let found = (output * of_output().flatten(0, 3)).backward();
        let expected = [gradient(&leaves.raw, &found), gradient(&weight, &found), gradient(&bias, &found)];
        for is_fused in [true, false] {
            assert_all_close(
                || {
                    let Leaves { raw, channels, .. } = Leaves::new(shape, true, seed);
                    let (raw, [_, weight, bias]) = (raw.without_autodiff(), channels.map(Tensor::without_autodiff));
                    let [mean, squares] = if is_fused { moments(raw.clone()) } else { reference::moments(raw.clone().flatten::<2>(0, 3)) };
                    let precision = (squares / rows as f64 + 0.01).recip();
                    let input = Deferred { raw, norm_act: Some(NormAct::new(mean, weight * precision.clone().sqrt(), bias, Activation::leaky(0.1))) };
                    let sums = if is_fused { Deferred::gradient_sums } else { reference::gradient_sums };
                    let [of_shift, of_scale] = super::rows(sums(input.clone(), of_output()));
                    let correction = Tensor::stack(vec![of_shift.clone(), of_scale.clone() * precision.clone()], 0) / rows as f64;
                    let of_raw = if is_fused { Deferred::raw_gradient } else { reference::raw_gradient }(input, of_output(), correction);
                    vec![values(of_raw), values(of_scale * precision.sqrt()), values(of_shift)]
                },
                &expected,
            );
        }
    }
}

#[test]
fn working_in_place_spares_a_tensor_that_someone_else_holds() {
    let input = Leaves::new([1, 1, 1, 5, 3], true, 0).constant();
    let held = input.raw.clone() + 1.0;
    let before = values(held.clone().flatten::<1>(0, 4) * 1.0);
    drop(input.clone().minus(held.clone()));
    drop(input.raw_gradient(held.clone(), Tensor::ones([2, 3], &held.device())));
    assert_eq!(values(held), before);
}
