use burn::tensor::{Device, Tensor};

use super::matmul::{Matrix, Product};
use super::sums::Sums;
use super::update::{add_compensated, descend, find_non_finite, sum_of_squares};
use super::{unwrap, wrap};
use crate::ops::descent::{Descent, Momentum};
use crate::ops::elementwise::Mask;
use crate::ops::gpu_layout::parameter_room;
use crate::random::{Key, Purpose};
use crate::testing::{assert_close, gpu, uniform, values, whole_numbers};

fn flat(values: &[f32]) -> Tensor<1> {
    Tensor::from_floats(values, &gpu())
}

#[test]
fn products_are_exact_in_large_ragged_tiles_and_in_splits() {
    for [rows, depth, columns] in [[1501, 19, 1450], [70, 5003, 9]] {
        let (a, b) = (whole_numbers(0, rows * depth), whole_numbers(1, depth * columns));
        let term = |index: usize, deep: usize| {
            a[index / columns * depth + deep] * b[deep * columns + index % columns]
        };
        let expected: Vec<f32> =
            (0..rows * columns).map(|index| (0..depth).map(|deep| term(index, deep)).sum()).collect();
        let (left, right) = (
            Matrix::new(&unwrap(flat(&a)), 0, [rows, depth]),
            Matrix::new(&unwrap(flat(&b)), 0, [depth, columns]),
        );
        let output = Matrix::empty(&left.tensor, [rows, columns]);
        Product::new(left, right).sum_into(&output);
        assert!(values(wrap::<2>(output.tensor)) == expected, "{rows} x {depth} x {columns}");
    }
}

#[test]
fn sums_are_exact_in_one_few_and_many_pieces() {
    for shape @ [groups, rows, columns] in [[3, 7, 5], [2, 301, 33], [2, 40_003, 3]] {
        let terms = whole_numbers(2, groups * rows * columns);
        let sum = |index: usize| {
            (0..rows).map(|row| terms[(index / columns * rows + row) * columns + index % columns]).sum()
        };
        let found = Sums::of(&unwrap(flat(&terms)), 0, shape).total();
        assert_eq!(values(wrap::<1>(found)), (0..groups * columns).map(sum).collect::<Vec<f32>>());
    }
}

#[test]
fn a_compensated_sum_keeps_terms_that_a_plain_one_loses() {
    let [sum, _] = (0..64).fold([flat(&[1.0, 16_777_216.0, 2.0]), flat(&[0.0; 3])], |sum, _| {
        add_compensated(sum, 1, flat(&[0.25]))
    });
    assert_eq!(values(sum), [1.0, 16_777_232.0, 2.0]);
}

#[test]
fn dropouts_mask_is_the_cpus() {
    for (first, probability) in [(0, 0.5), (u32::MAX as usize - 1000, 0.1), (1 << 45, 0.9)] {
        let mask = Mask { key: Key::new(7, Purpose::Dropout), first, probability };
        assert!(
            values(mask.factors(3001, &gpu())) == values(mask.factors(3001, &Device::flex())),
            "{mask:?}"
        );
    }
}

#[test]
fn every_rule_of_descent_is_the_cpus() {
    let sgd = |nesterov| Momentum::Sgd { momentum: 0.9, intake: 0.7, nesterov };
    let adam = |amsgrad| Momentum::Adam {
        first_intake: 0.1,
        second_decay: 0.6,
        second_intake: 0.4,
        unbias: 1.2,
        eps: 0.01,
        amsgrad,
    };
    for (momentum, shrink) in
        [(Momentum::None, 1.0), (sgd(false), 1.0), (sgd(true), 1.0), (adam(false), 0.9), (adam(true), 0.9)]
    {
        let descent = Descent { scale: 0.5, coupled: 0.2, shrink, rate: 0.3, momentum };
        let (weights, gradient) = (uniform(0, 301), uniform(1, 301));
        let state: Vec<_> =
            uniform(2, if matches!(momentum, Momentum::Adam { amsgrad: true, .. }) { 903 } else { 602 })
                .iter()
                .map(|value| value.abs())
                .collect();
        // Two parameters, of which the first fills its room.
        let (on_gpu, parts) = (
            flat(&state),
            [0..256, 256..301].map(|part| [flat(&weights[part.clone()]), flat(&gradient[part])]),
        );
        let all = parameter_room(301);
        let padded = Tensor::cat(
            on_gpu
                .chunk(state.len() / 301, 0)
                .into_iter()
                .flat_map(|buffer| [buffer, flat(&vec![0.0; all - 301])])
                .collect(),
            0,
        );
        let updated = values(Tensor::cat(descend(&descent, parts.into(), &padded, 0, all), 0));
        let found = [updated, values(padded).chunks(all).flat_map(|buffer| buffer[..301].to_vec()).collect()];
        let [weights, state] =
            [weights, state].map(|values| Tensor::from_floats(&values[..], &Device::flex()));
        let expected = descent
            .on_flex(weights, &gradient.into_iter().map(f64::from).collect::<Vec<_>>(), state)
            .map(values);
        assert_close(&found.concat(), &expected.concat(), 1e-6, &format!("{momentum:?}"));
    }
}

#[test]
fn norms_and_spoilt_tensors_are_found() {
    assert_eq!(values(sum_of_squares(vec![flat(&[3.0]), flat(&[2.0; 700])])), [2809.0]);
    assert_eq!(
        values(sum_of_squares((0..19).map(|len| flat(&vec![1.0; 1 + 100 * len])).collect())),
        [17_119.0]
    );
    for (value, expected) in [(f32::MAX, None), (f32::NAN, Some(1)), (f32::NEG_INFINITY, Some(1))] {
        assert_eq!(find_non_finite(vec![flat(&[1.0]), flat(&[0.0, value]), flat(&[2.0])]), expected);
    }
}
