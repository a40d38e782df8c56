use proptest::prelude::*;

use super::*;
use crate::ops::deferred::reference::activate;
use crate::ops::deferred::tests::Leaves;
use crate::testing::{
    assert_close, each_path, gradient, tracked, uniform, values, weighted_backward, with_threads,
};

const PARTS: [&str; 5] =
    ["output", "weight's gradient", "bias's gradient", "input's gradient", "norm_act's gradient"];

fn outcome(geometry: Geometry, has_norm: bool, seed: u64, is_fused: bool) -> Vec<Vec<f32>> {
    let leaves = Leaves::new(geometry.input().shape(geometry.samples), has_norm, seed);
    let [weight, bias] =
        [geometry.weights(), geometry.output().channels].map(|len| tracked(uniform(!seed, len), [len]));
    let output = match is_fused {
        true => {
            conv(leaves.deferred(), weight.clone(), Some(bias.clone()), geometry, &WeightCache::default())
        }
        false => reference::conv(activate(leaves.deferred()), weight.clone(), Some(bias.clone()), geometry),
    };
    assert_eq!(output.dims(), geometry.output().shape(geometry.samples));
    let found = weighted_backward(output.clone(), seed);
    [
        vec![values(output), gradient(&weight, &found), gradient(&bias, &found)],
        leaves.gradients(&found).into(),
    ]
    .concat()
}

fn check(geometry: Geometry, has_norm: bool, seed: u64) {
    let expected = outcome(geometry, has_norm, seed, false);
    each_path(|path| {
        for ((found, expected), part) in
            outcome(geometry, has_norm, seed, true).iter().zip(&expected).zip(PARTS)
        {
            assert_close(found, expected, 2e-5, &format!("{part}, {path}, {geometry:?}"));
        }
        // Burn's own ops give the same gradients when a schedule calls them without autodiff.
        let input =
            activate(Leaves::new(geometry.input().shape(geometry.samples), has_norm, seed).constant());
        let shape = geometry.output().shape(geometry.samples);
        let of_output = Leaves::new(shape, false, !seed).constant().raw;
        let weight = tracked(uniform(!seed, geometry.weights()), [geometry.weights()]).without_autodiff();
        let fused = input_gradient(of_output.clone(), weight.clone(), geometry, &WeightCache::default());
        let plain = reference::input_gradient(of_output.clone(), weight.clone(), geometry);
        assert_close(
            &values(fused),
            &values(plain),
            2e-5,
            &format!("input's gradient, {path}, {geometry:?}"),
        );
        let fused = WeightGradient::default()
            .add(of_output.clone(), vec![input.clone().into()], geometry, true)
            .unwrap();
        let plain = reference::weight_gradient(of_output, input, weight, geometry);
        assert_close(
            &values(fused),
            &values(plain),
            2e-5,
            &format!("weight's gradient, {path}, {geometry:?}"),
        );
    });
}

/// Stride 1, keeping height and width. `halo` slices lie before and after the slab's own.
fn slab(samples: usize, size: [usize; 3], channels: [usize; 2], kernel: usize, halo: [usize; 2]) -> Geometry {
    let (reach, halo) = (kernel / 2, halo.map(|halo| halo.min(kernel / 2)));
    Geometry {
        samples,
        fine: Side { size: [size[0] + halo[0] + halo[1], size[1], size[2]], channels: channels[0] },
        coarse: Side { size, channels: channels[1] },
        kernel: [kernel; 3],
        stride: [1; 3],
        dilation: [1; 3],
        before: [reach - halo[0], reach, reach].map(|before| before as isize),
        is_transposed: false,
        is_depthwise: false,
        has_slabs: false,
    }
}

/// 3x3 at stride 1.
fn image(samples: usize, [height, width]: [usize; 2], channels: [usize; 2]) -> Geometry {
    Geometry {
        kernel: [1, 3, 3],
        before: [0, 1, 1],
        ..slab(samples, [1, height, width], channels, 3, [0, 0])
    }
}

fn check_on_any_threads(geometry: Geometry) {
    check(geometry, true, 1);
    let [one, many] = [1, 64].map(|threads| with_threads(threads, || outcome(geometry, true, 1, true)));
    assert!(one == many, "{geometry:?}");
}

proptest! {
    #![proptest_config(crate::testing::seeded_cases(40))]

    #[test]
    fn slabs_equal_the_reference(
        samples in 1..4usize,
        size in [1..6usize, 1..11usize, 3..11usize],
        channels in [prop_oneof![1..40usize, Just(32)], prop_oneof![1..70usize, Just(16)]],
        kernel in prop_oneof![Just(1usize), Just(3), Just(3), Just(5)],
        halo in [0..3usize, 0..3usize],
        has_norm: bool,
        seed: u64,
    ) {
        let geometry = slab(samples, size, channels, kernel, halo);
        check(geometry, has_norm, seed);
        // For a slab of the input's gradient, the halo is on the output's side.
        check(geometry.reversed(), has_norm, seed);
    }

    #[test]
    #[cfg_attr(feature = "gpu", ignore = "its sizes are for the CPU's blocks")]
    fn images_equal_the_reference(
        samples in prop_oneof![1..4usize, Just(40)],
        size in [1..14usize, 3..14usize],
        channels in [prop_oneof![8..40usize, Just(150)], prop_oneof![8..70usize, Just(272)]],
        (has_norm, seed) in any::<(bool, u64)>(),
    ) {
        let samples = if channels[0] * channels[1] > 3000 { samples.min(3) } else { samples };
        check(image(samples, size, channels), has_norm, seed);
    }

    #[test]
    #[cfg(not(feature = "gpu"))]
    fn joined_inputs_equal_their_concatenation(
        size in [1..4usize, 1..7usize, 3..7usize],
        (widths, outputs) in (prop::collection::vec(prop_oneof![1..40usize, Just(16)], 2..4), 1..20usize),
        (kernel, is_transposed, seed) in (prop_oneof![Just(1usize), Just(3), Just(5)], any::<bool>(), any::<u64>()),
    ) {
        let channels = if is_transposed { [outputs, widths.iter().sum()] } else { [widths.iter().sum(), outputs] };
        let geometry = Geometry { is_transposed, ..slab(2, size, channels, kernel, [0, 0]) };
        let part = |(&channels, index): (&usize, u64)| Leaves::new(Side { size, channels }.shape(2), index != 1, seed ^ index).constant();
        let parts: Vec<_> = widths.iter().zip(0..).map(part).collect();
        let weight = tracked(uniform(seed, geometry.weights()), [geometry.weights()]).without_autodiff();
        let gradient = Leaves::new(geometry.output().shape(2), false, !seed).constant().raw;
        let outcome = |inputs: Vec<Deferred>| {
            let output = joined(inputs.clone(), weight.clone(), None, geometry, &WeightCache::default());
            [values(output), values(WeightGradient::default().add(gradient.clone(), inputs, geometry, true).unwrap())]
        };
        each_path(|path| {
            let whole = Tensor::cat(parts.iter().cloned().map(Deferred::activate).collect(), 4);
            let [found, expected] = [outcome(parts.clone()), outcome(vec![whole.into()])].map(|both| both.concat());
            assert_close(&found, &expected, 0.0, path);
        });
    }

    #[test]
    fn strided_and_transposed_ones_equal_the_reference(
        samples in prop_oneof![3..6usize, Just(110)],
        coarse in prop_oneof![Just([1, 1]), [1..6usize, 1..6usize]],
        channels in [1..50usize, 1..40usize],
        (stride, padding) in prop_oneof![Just((2usize, 1usize)), Just((1, 0))],
        is_transposed: bool,
        has_norm: bool,
        seed: u64,
    ) {
        check(strided(samples, coarse, channels, [stride, padding], is_transposed), has_norm, seed);
    }

    #[test]
    fn any_stride_dilation_and_padding_equals_the_reference(
        samples in 1..3usize,
        (fine, coarse) in ([3..8usize, 3..8usize, 3..8usize], [2..5usize, 2..5usize, 2..5usize]),
        channels in [1..20usize, 1..20usize],
        kernel in prop_oneof![[1..4usize, 1..4usize, 1..4usize], Just([3; 3]), Just([1, 3, 3])],
        stride in prop_oneof![[1..4usize, 1..4usize, 1..4usize], Just([1; 3])],
        dilation in prop_oneof![[1..4usize, 1..4usize, 1..4usize], Just([1; 3])],
        before in [-1..2isize, -1..2isize, -1..2isize],
        (is_transposed, has_norm, seed) in any::<(bool, bool, u64)>(),
    ) {
        let [fine, coarse] = [(fine, channels[0]), (coarse, channels[1])].map(|(size, channels)| Side { size, channels });
        check(Geometry { samples, fine, coarse, kernel, stride, dilation, before, is_transposed, is_depthwise: false, has_slabs: false }, has_norm, seed);
    }
}

fn strided(
    samples: usize,
    coarse: [usize; 2],
    channels: [usize; 2],
    [stride, padding]: [usize; 2],
    is_transposed: bool,
) -> Geometry {
    let [height, width] = coarse.map(|side| (side - 1) * stride + 4 - 2 * padding);
    Geometry {
        samples,
        fine: Side { size: [1, height, width], channels: channels[0] },
        coarse: Side { size: [1, coarse[0], coarse[1]], channels: channels[1] },
        kernel: [1, 4, 4],
        stride: [1, stride, stride],
        dilation: [1; 3],
        before: [0, padding as isize, padding as isize],
        is_transposed,
        is_depthwise: false,
        has_slabs: false,
    }
}

#[test]
fn strided_winograd_in_several_ragged_blocks_equals_the_reference_on_any_threads() {
    for is_transposed in [false, true] {
        check_on_any_threads(strided(71, [5, 9], [37, 13], [2, 1], is_transposed));
    }
}

#[test]
fn grids_of_many_blocks_equal_the_reference_on_any_threads() {
    // Blocks that split the depth, that span samples, and that split a row; with and without Winograd.
    for (samples, size, kernel) in
        [(1, [70, 6, 42], 3), (5, [4, 30, 21], 3), (1, [2, 2, 900], 3), (2, [5, 14, 15], 5)]
    {
        check_on_any_threads(slab(samples, size, [3, 5], kernel, [0, 0]));
        check_on_any_threads(slab(samples, size, [8, 9], 3, [0, 0]));
    }
}

#[test]
#[cfg_attr(feature = "gpu", ignore = "its sizes are for the CPU's blocks")]
fn large_grids_and_images_equal_the_reference_on_any_threads() {
    // Threads with blocks of their own, and several blocks that all share.
    check_on_any_threads(slab(2, [22, 22, 37], [9, 8], 3, [0, 0]));
    check_on_any_threads(slab(1, [26, 10, 22], [81, 66], 3, [0, 0]));
    check_on_any_threads(image(7, [50, 61], [17, 16]));
    check_on_any_threads(image(9, [19, 22], [130, 129]));
    // Several blocks of the weight's gradient, and a transposed convolution whose one sample is cut into bands.
    check_on_any_threads(slab(3, [1, 25, 31], [300, 270], 1, [0, 0]));
    check_on_any_threads(strided(1, [90, 75], [11, 5], [2, 1], true));
}
