//! Each layer's kernels against Burn's autodiff of its reference, on whole samples and on slabs.

use burn::tensor::Tensor;
use proptest::prelude::*;

use super::*;
use crate::ops::conv::{WeightCache, WeightGradient};
use crate::ops::deferred::{Activation, Deferred, NormAct};
use crate::random::{Key, Purpose};
use crate::testing::{
    assert_close, each_path, gradient, tracked, uniform, values, whole_numbers, with_threads,
};

const KERNELS: Kernels = Kernels { is_fused: true, is_on_gpu: cfg!(feature = "gpu"), threads: 2 };
const SAMPLES: usize = 3;

/// The output, then the gradient of each input and of each of the parameters, which have these lengths.
fn outcome(
    layer: &dyn Layer,
    inputs: &[&[usize]],
    parameters: &[usize],
    draw: fn(u64, usize) -> Vec<f32>,
    is_fused: bool,
) -> Vec<Vec<f32>> {
    let shape = layer.shape(inputs).unwrap();
    let call = Call {
        dropout: Some(Key::new(0, Purpose::Dropout)),
        ..Call::whole(SAMPLES, inputs, &shape, KERNELS)
    };
    let leaves: Vec<_> = (0..inputs.len())
        .map(|input| tracked(draw(input as u64, call.input_len(input)), call.input_dims(input)))
        .collect();
    let weights: Vec<_> = parameters.iter().map(|&len| tracked(uniform(len as u64, len), [len])).collect();
    let of_output = tracked(uniform(9, call.output_len()), call.output_dims()).without_autodiff();
    if !is_fused {
        let output = layer.reference(leaves.clone(), &weights, &call);
        let found = (output.clone() * of_output).sum().backward();
        let gradients = leaves
            .iter()
            .map(|leaf| gradient(leaf, &found))
            .chain(weights.iter().map(|leaf| gradient(leaf, &found)));
        return [values(output)].into_iter().chain(gradients).collect();
    }
    let leaves: Vec<_> = leaves.into_iter().map(Tensor::without_autodiff).collect();
    let (weights, cache): (Vec<_>, _) =
        (weights.into_iter().map(Tensor::without_autodiff).collect(), WeightCache::default());
    let output =
        layer.forward(leaves.iter().map(|leaf| leaf.clone().into()).collect(), &weights, &call, &cache);
    assert_eq!(output.dims(), call.output_dims());
    let mut found = vec![values(output.clone())];
    for input in 0..inputs.len() {
        let others = match layer.gradient_rule(input) {
            GradientRule::WithInput(other) => vec![leaves[other].clone()],
            GradientRule::WithInputs => leaves.clone(),
            GradientRule::WithOutput => vec![output.clone()],
            _ => Vec::new(),
        };
        let own =
            layer.input_gradient(input, [vec![of_output.clone()], others].concat(), &weights, &call, &cache);
        assert_eq!(own.dims(), call.input_dims(input));
        found.push(values(own));
    }
    let held = leaves.iter().map(|leaf| leaf.clone().into()).collect();
    let gradients =
        layer.parameter_gradients(of_output, held, &weights, &call, &mut WeightGradient::default());
    found.into_iter().chain(gradients.into_iter().flatten().map(values)).collect()
}

fn check_on(layer: &dyn Layer, inputs: &[&[usize]], parameters: &[usize], draw: fn(u64, usize) -> Vec<f32>) {
    let expected = outcome(layer, inputs, parameters, draw, false);
    each_path(|path| {
        let found = outcome(layer, inputs, parameters, draw, true);
        assert_eq!(found.len(), expected.len());
        for (part, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert_close(found, expected, 1e-5, &format!("part {part} of {layer:?} on {inputs:?}, {path}"));
        }
    });
}

fn check(layer: &dyn Layer, inputs: &[&[usize]], parameters: &[usize]) {
    check_on(layer, inputs, parameters, |seed, len| {
        uniform(seed, len).iter().map(|value| 4.0 * value).collect()
    });
}

fn constant<const D: usize>(values: Vec<f32>, dims: [usize; D]) -> Tensor<D> {
    tracked(values, dims).without_autodiff()
}

/// An `input` behind a norm and a ReLU gives the results of its activated values.
fn check_deferred(layer: &dyn Layer, input: &[usize], parameters: &[usize]) {
    let (shape, cache) = (layer.shape(&[input]).unwrap(), WeightCache::default());
    let call = Call::whole(SAMPLES, &[input], &shape, KERNELS);
    assert!(layer.reads_deferred(input, KERNELS));
    each_path(|path| {
        let of_len = |seed, len| constant(uniform(seed, len), [len]);
        let [mean, scale, shift] = [1, 2, 3].map(|seed| of_len(seed, call.inputs[0].channels()));
        let raw = constant(whole_numbers(0, call.input_len(0)), call.input_dims(0));
        let deferred =
            Deferred { raw, norm_act: Some(NormAct::new(mean, scale, shift, Activation::leaky(0.0))) };
        let weights: Vec<_> = parameters.iter().map(|&len| of_len(4, len)).collect();
        let of_output = constant(whole_numbers(5, call.output_len()), call.output_dims());
        let [found, expected] = [deferred.clone(), deferred.activate().into()].map(|input| {
            let operands = vec![of_output.clone().into(), input.clone()];
            let mut all = values(layer.deferred_input_gradient(0, operands, &weights, &call, &cache));
            all.extend(values(layer.forward(vec![input.clone()], &weights, &call, &cache)));
            let sum = &mut WeightGradient::default();
            let of_weights = layer.parameter_gradients(of_output.clone(), vec![input], &weights, &call, sum);
            all.extend(of_weights.into_iter().flatten().flat_map(values));
            all
        });
        assert_close(&found, &expected, 1e-6, &format!("{layer:?}, {path}"));
    });
}

fn positive(seed: u64, len: usize) -> Vec<f32> {
    uniform(seed, len).iter().map(|value| value + 1.5).collect()
}

/// Each slice of the output, computed from just the input slices that its reach names.
fn check_reach(layer: &dyn Layer, input: &[usize], parameters: &[usize]) {
    let shape = layer.shape(&[input]).unwrap();
    let whole =
        Call { dropout: Some(Key::new(0, Purpose::Dropout)), ..Call::whole(1, &[input], &shape, KERNELS) };
    let weights: Vec<_> =
        parameters.iter().map(|&len| tracked(uniform(1, len), [len]).without_autodiff()).collect();
    let all = tracked(uniform(0, whole.input_len(0)), whole.input_dims(0)).without_autodiff();
    let run = |call: &Call| {
        let own = all.clone().narrow(call.inputs[0].axis(), call.inputs[0].start, call.inputs[0].len);
        values(layer.forward(vec![own.into()], &weights, call, &WeightCache::default()))
    };
    let (expected, reach) = (run(&whole), layer.reach(&[input], &shape));
    for (slice, expected) in expected.chunks(expected.len() / shape[0]).enumerate() {
        let within = |coarse: usize, fine: usize, stride: usize, before: isize, span: usize| {
            (0..span as isize).contains(&(fine as isize + before - (coarse * stride) as isize))
        };
        let is_read = |&own: &usize| match reach {
            Reach::Same => own == slice,
            Reach::Coarser { stride, before, span } => within(slice, own, stride, before, span),
            Reach::Finer { stride, before, span } => within(own, slice, stride, before, span),
            Reach::Whole | Reach::Total => true,
        };
        let read: Vec<_> = (0..input[0]).filter(is_read).collect();
        let inputs =
            vec![Extent { whole: input, start: read.first().copied().unwrap_or(0), len: read.len().max(1) }];
        if reach != Reach::Whole {
            let call =
                Call { inputs, output: Extent { whole: &shape, start: slice, len: 1 }, ..whole.clone() };
            assert_close(&run(&call), expected, 1e-5, &format!("slice {slice} of {layer:?}"));
        }
    }
}

#[test]
fn functions_equal_their_references() {
    use Function::*;
    let elu = Elu { alpha: 1.7, scale: 1.1, input_scale: 0.5 };
    let kinked = [Clamp { min: -1.0, max: f32::INFINITY }, HardTanh { min: -1.0, max: 2.0 }, Abs, elu];
    let smooth = [
        Sigmoid,
        Tanh,
        Silu,
        Gelu,
        GeluTanh,
        Mish,
        HardSigmoid,
        HardSwish,
        Exp,
        Power(2.0),
        Power(3.0),
        Sin,
        Cos,
        Erf,
    ];
    let others = [Affine { scale: -0.5, shift: 3.0 }, Softplus { beta: 2.0, threshold: 5.0 }];
    kinked.iter().chain(&smooth).chain(&others).for_each(|function| check(function, &[&[37, 31]], &[]));
    kinked.iter().for_each(|function| check_on(function, &[&[50]], &[], whole_numbers));
    for function in [Log, Log1p, Power(0.5), Power(-0.5), Power(-1.0), Power(1.3)] {
        check_on(&function, &[&[5, 7]], &[], positive);
    }
    for function in [Sigmoid, Tanh, Silu, Gelu, GeluTanh, Mish, elu, others[1]] {
        check_on(&function, &[&[50]], &[], |seed, len| {
            whole_numbers(seed, len).iter().map(|value| 60.0 * value).collect()
        });
    }
}

/// The strategy `plain` runs the reference there.
#[test]
#[cfg(feature = "gpu")]
fn gelus_reference_has_the_cpus_gradient_on_a_gpu() {
    let of_reference = || outcome(&Function::Gelu, &[&[99]], &[], uniform, false).concat();
    let expected = of_reference();
    each_path(|path| assert_close(&of_reference(), &expected, 1e-5, path));
}

#[test]
fn large_values_give_the_same_bits_on_any_threads() {
    let pool = Rule::Pool { window: Sliding::new(3, 2, 1), is_ceil: false, divisor: Divisor::One };
    let pool = Resample { rules: (0..3).map(|axis| (axis, pool)).collect(), reduction: Reduction::Max };
    let sum = Resample { rules: vec![(0, Rule::Reduce { is_mean: true })], reduction: Reduction::Sum };
    let cases: [(&dyn Layer, &[&[usize]]); 5] = [
        (&pool, &[&[21, 30, 31, 5]]),
        (&pool, &[&[21, 14, 15, 32]]),
        (&sum, &[&[70, 1100]]),
        (&Binary(Operation::Multiply), &[&[33, 40, 19], &[33, 1, 19]]),
        (&Transpose(vec![Some(1), Some(0)]), &[&[130, 257]]),
    ];
    for (layer, inputs) in cases {
        check_on(layer, inputs, &[], whole_numbers);
        let [one, many] =
            [1, 16].map(|threads| with_threads(threads, || outcome(layer, inputs, &[], uniform, true)));
        assert!(one == many, "{layer:?}");
    }
}

#[test]
fn resampling_with_thousands_of_taps_equals_its_reference() {
    for reduction in [Reduction::Sum, Reduction::Max, Reduction::SharedMax] {
        let layer = Resample {
            rules: (0..2).map(|axis| (axis, Rule::Reduce { is_mean: false })).collect(),
            reduction,
        };
        check_on(&layer, &[&[61, 43, 3]], &[], whole_numbers);
    }
    let pool = Rule::Pool { window: Sliding::new(71, 1, 35), is_ceil: false, divisor: Divisor::One };
    check_on(
        &Resample { rules: vec![(0, pool)], reduction: Reduction::Max },
        &[&[150, 2]],
        &[],
        whole_numbers,
    );
    check_on(
        &Resample { rules: vec![(1, Rule::Repeat(301))], reduction: Reduction::Sum },
        &[&[2, 3]],
        &[],
        whole_numbers,
    );
}

#[test]
fn a_depthwise_convolution_applies_a_deferred_norm() {
    for is_transposed in [false, true] {
        let conv = Conv { is_transposed, ..Conv::new([16; 2], &[Sliding::new(3, 2, 1); 2]) };
        check_deferred(&GroupedConv::new(conv, 16), &[9, 12, 16], &[144, 16]);
    }
}

#[test]
fn a_max_pool_applies_a_deferred_norm_and_keeps_a_nan() {
    let pool = Rule::Pool { window: Sliding::new(3, 2, 1), is_ceil: false, divisor: Divisor::One };
    let (layer, input) =
        (Resample { rules: vec![(0, pool), (1, pool)], reduction: Reduction::Max }, [9, 12, 16]);
    let (shape, cache) = (layer.shape(&[&input]).unwrap(), WeightCache::default());
    let call = Call::whole(SAMPLES, &[&input], &shape, KERNELS);
    check_deferred(&layer, &input, &[]);
    each_path(|path| {
        let mut spoilt = vec![f32::NEG_INFINITY; call.input_len(0)];
        spoilt[0] = f32::NAN;
        let output =
            values(layer.forward(vec![constant(spoilt, call.input_dims(0)).into()], &[], &call, &cache));
        assert!(output[0].is_nan() && output[1..].iter().all(|&value| value == f32::NEG_INFINITY), "{path}");
    });
}

#[test]
fn a_depthwise_convolution_in_many_bands_gives_the_same_bits_on_any_threads() {
    for stride in [1, 2] {
        let layer = GroupedConv::new(Conv::new([70; 2], &[Sliding::new(3, stride, 1); 2]), 70);
        let (inputs, parameters): (&[&[usize]], _) = (&[&[45, 59, 70]], [630, 70]);
        check(&layer, inputs, &parameters);
        let [one, many] = [1, 16]
            .map(|threads| with_threads(threads, || outcome(&layer, inputs, &parameters, uniform, true)));
        assert!(one == many, "{layer:?}");
    }
}

fn window() -> impl Strategy<Value = Sliding> {
    (1..4usize, 1..4usize, 1..3usize, 0..2usize).prop_map(|(kernel, stride, dilation, padding)| Sliding {
        dilation,
        ..Sliding::new(kernel, stride, padding.min(kernel / 2))
    })
}

fn pooling() -> impl Strategy<Value = Rule> {
    let divisor = prop::sample::select(vec![Divisor::One, Divisor::Inside, Divisor::Padded]);
    prop_oneof![
        (window(), any::<bool>(), divisor).prop_map(|(window, is_ceil, divisor)| Rule::Pool {
            window,
            is_ceil,
            divisor
        }),
        (1..9usize).prop_map(Rule::Adaptive),
        any::<bool>().prop_map(|is_mean| Rule::Reduce { is_mean }),
    ]
}

fn rule() -> impl Strategy<Value = Rule> {
    let size = || {
        prop::sample::select(vec![
            Size::Fixed(3),
            Size::Fixed(13),
            Size::Scale(2.0),
            Size::Scale(3.0),
            Size::Scale(1.5),
        ])
    };
    let padding =
        prop::sample::select(vec![Padding::Zeros, Padding::Reflect, Padding::Replicate, Padding::Circular]);
    prop_oneof![
        pooling(),
        (size(), any::<bool>()).prop_map(|(size, is_exact)| Rule::Nearest { size, is_exact }),
        (size(), any::<bool>()).prop_map(|(size, aligns_corners)| Rule::Linear { size, aligns_corners }),
        ([-1..4isize, -1..4isize], padding).prop_map(|(amounts, padding)| Rule::Pad { amounts, padding }),
        prop::sample::select(vec![
            Rule::Slice { start: 1, end: -1, step: 2 },
            Rule::Flip,
            Rule::Roll(-2),
            Rule::Repeat(2)
        ]),
    ]
}

proptest! {
    #![proptest_config(crate::testing::seeded_cases(32))]

    #[test]
    fn arithmetic_broadcasts_along_any_axes(axes in prop::collection::vec((1..6usize, 0..4usize), 1..7)) {
        let [left, right] = [0, 1].map(|side| axes.iter().map(|&(len, short)| if short == side { 1 } else { len }).collect::<Vec<_>>());
        use Operation::*;
        for operation in [Add, Subtract, Multiply, Max, Min, PRelu] {
            check_on(&Binary(operation), &[&left, &right], &[], whole_numbers);
        }
        check_on(&Binary(Divide), &[&left, &right], &[], positive);
        check(&super::Add, &[&left, &left], &[]);
        (0..axes.len()).for_each(|axis| check(&Concat { axis }, &[&left, &right, &left], &[]));
        check(&Stored(left.clone()), &[], &[left.iter().product()]);
    }

    #[test]
    fn transposes_and_dropout_equal_their_references(
        order in (1..6usize).prop_flat_map(|axes| Just((0..axes).collect::<Vec<_>>()).prop_shuffle()),
        lens in [1..5usize, 1..5usize, 1..5usize, 1..5usize, 1..5usize],
    ) {
        let shape = &lens[..order.len()];
        check(&Transpose(order.iter().map(|&axis| Some(axis)).chain([None]).collect()), &[shape], &[]);
        let dropout = Dropout { probability: 0.3, shared: order[1..order.len().min(3)].into() };
        check(&dropout, &[shape], &[]);
        check_reach(&dropout, shape, &[]);
    }

    #[test]
    fn resampling_equals_its_reference(
        shape in (5..9usize, 5..9usize, 5..9usize, prop_oneof![5..20usize, Just(16)]).prop_map(<[usize; 4]>::from),
        (first, count) in (0..4usize, 1..4usize),
        sums in [rule(), rule(), rule()],
        pools in [pooling(), pooling(), pooling()],
    ) {
        let reduced = [Rule::Reduce { is_mean: false }; 3];
        for (rules, reduction) in [(sums, Reduction::Sum), (pools, Reduction::Max), (reduced, Reduction::SharedMax)] {
            let layer = Resample { rules: (first..4).zip(rules).take(count).collect(), reduction };
            check_on(&layer, &[&shape], &[], whole_numbers);
            check_reach(&layer, &shape, &[]);
        }
    }

    #[test]
    fn no_input_has_more_readers_than_its_rule_says(rules in prop::collection::vec(rule(), 20), len in 1..12usize) {
        for rule in rules {
            let mut readers = vec![0; len];
            for output in 0..rule.output_len(len).unwrap_or(0) {
                rule.taps(len, output, &mut |tap| readers[tap.index] += 1);
            }
            prop_assert!(readers.iter().all(|&count| count <= rule.readers(len)), "{rule:?}: {readers:?}");
        }
    }

    #[test]
    fn convolutions_in_groups_equal_their_references(
        windows in prop::collection::vec(window(), 1..4),
        groups in prop::sample::select(vec![1usize, 2, 3, 34, 48]),
        (widths, is_transposed) in ([1..3usize, 1..4usize], any::<bool>()),
    ) {
        let conv = Conv { is_transposed, ..Conv::new(widths.map(|width| groups * width), &windows) };
        let shape = [&[7, 5, 6][..windows.len()], &[conv.channels[0]]].concat();
        let taps: usize = windows.iter().map(|window| window.kernel).product();
        let parameters = [groups * widths[0] * widths[1] * taps, conv.channels[1]];
        check(&GroupedConv::new(conv, groups), &[&shape], &parameters);
        check_reach(&GroupedConv::new(conv, groups), &shape, &parameters);
    }

    #[test]
    fn depthwise_convolutions_equal_their_references(
        windows in prop::collection::vec(window(), 1..4),
        (channels, is_transposed) in (prop_oneof![2..40usize, Just(32)], any::<bool>()),
    ) {
        let conv = Conv { is_transposed, ..Conv::new([channels; 2], &windows) };
        let shape = [&[9, 5, 16][..windows.len()], &[channels]].concat();
        let parameters = [channels * windows.iter().map(|window| window.kernel).product::<usize>(), channels];
        check(&GroupedConv::new(conv, channels), &[&shape], &parameters);
        check_reach(&GroupedConv::new(conv, channels), &shape, &parameters);
    }

    #[test]
    fn matmul_equals_its_reference(pairs in 1..3usize, rows in 1..200usize, depth in 1..40usize, columns in 1..40usize) {
        check(&Matmul, &[&[pairs, rows, depth], &[pairs, depth, columns]], &[]);
    }
}
