use burn::tensor::{Bool, Tensor, TensorData};
use proptest::prelude::*;

use super::*;
use crate::testing::{
    assert_same, awkward_numbers, device, each_path, gradient, tracked, uniform, values, weighted_backward,
};

type Op = fn(Tensor<3>, Tensor<3, Bool>, usize) -> Tensor<3>;

const FUSED: Op = |input, mask, axis| masked_max(input, mask, axis).unwrap();

/// The definition in plain tensors. Selected `-inf` must outrank what is left out, so the winner is
/// found on a copy in which it is merely very low.
const REFERENCE: Op = |input, mask, axis| {
    let (left_out, plain) = (mask.expand(input.dims()).bool_not(), input.clone().without_autodiff());
    let ranks = plain
        .clone()
        .mask_fill(plain.equal_elem(f32::NEG_INFINITY), -1e30)
        .mask_fill(left_out.clone(), f32::NEG_INFINITY);
    input.gather(axis, ranks.argmax(axis)).mask_fill(left_out.all_dim(axis), f32::NEG_INFINITY)
};

fn flags<const D: usize>(flags: Vec<bool>, shape: [usize; D]) -> Tensor<D, Bool> {
    Tensor::from_data(TensorData::new(flags, shape), &device())
}

/// `views` transposes and flips the input, and transposes the mask.
fn run(
    op: Op,
    shape: [usize; 3],
    broadcast: [bool; 3],
    axis: usize,
    views: [bool; 3],
    seed: u64,
) -> Vec<f32> {
    let reversed = |[a, b, c]: [usize; 3]| [c, b, a];
    let leaf = tracked(awkward_numbers(seed, shape.iter().product()), reversed(shape));
    let input = if views[0] { leaf.clone().swap_dims(0, 2) } else { leaf.clone().reshape(shape) };
    let input = if views[1] { input.flip([1, 2]) } else { input };
    let mask_shape: [usize; 3] = std::array::from_fn(|axis| if broadcast[axis] { 1 } else { shape[axis] });
    let mask = flags(
        uniform(!seed, mask_shape.iter().product()).iter().map(|&draw| draw > 0.0).collect(),
        reversed(mask_shape),
    );
    let max = op(input, if views[2] { mask.swap_dims(0, 2) } else { mask.reshape(mask_shape) }, axis);
    let gradients = weighted_backward(max.clone(), seed);
    [values(max), gradient(&leaf, &gradients)].concat()
}

proptest! {
    #[test]
    fn equals_the_reference(
        shape in (1..6usize, prop_oneof![1..6usize, 254..259usize], 1..40usize).prop_map(<[usize; 3]>::from),
        broadcast: [bool; 3],
        axis in 0..3usize,
        views: [bool; 3],
        seed: u64,
    ) {
        let expected = run(REFERENCE, shape, broadcast, axis, views, seed);
        each_path(|_| assert_same(&run(FUSED, shape, broadcast, axis, views, seed), &expected));
    }
}

#[test]
fn outputs_split_between_threads_equal_the_reference() {
    let run = |op| run(op, [3, 2100, 301], [false, false, true], 1, [false; 3], 7);
    assert_same(&run(FUSED), &run(REFERENCE));
}

fn along_a_row(row: Vec<f32>, mask: Vec<bool>) -> (f32, Vec<f32>) {
    let (input, mask) = (tracked(row.clone(), [row.len()]), flags(mask, [row.len()]));
    let max = masked_max(input.clone(), mask, 0).unwrap();
    let gradients = max.backward();
    (values(max)[0], gradient(&input, &gradients))
}

#[test]
fn edge_cases_have_their_documented_values() {
    let (low, first_two) = (f32::NEG_INFINITY, vec![true, true, false, false]);
    assert_eq!(along_a_row(vec![-3.0, -1.0, 0.0, 0.0], first_two.clone()), (-1.0, vec![0.0, 1.0, 0.0, 0.0]));
    assert_eq!(along_a_row(vec![1.0, 1.0, f32::NAN, 5.0], first_two), (1.0, vec![1.0, 0.0, 0.0, 0.0]));
    assert_eq!(along_a_row(vec![5.0, low, low], vec![false, true, true]), (low, vec![0.0, 1.0, 0.0]));
    assert_eq!(along_a_row(vec![5.0, 6.0], vec![false, false]), (low, vec![0.0, 0.0]));
    assert!(along_a_row(vec![5.0, f32::NAN, 6.0], vec![true; 3]).0.is_nan());
}

#[test]
fn a_winner_past_65535_gets_its_gradient() {
    let (max, gradient) = along_a_row(
        (0..70_000).map(|index| index as f32).collect(),
        (0..70_000).map(|index| index <= 66_000).collect(),
    );
    assert_eq!((max, gradient[66_000], gradient.iter().sum::<f32>()), (66_000.0, 1.0, 1.0));
}

#[test]
fn errors_give_the_shapes() {
    let input = Tensor::<2>::zeros([3, 4], &device());
    let refusal = masked_max(input.clone(), flags(vec![true; 4], [4]), 0).unwrap_err();
    assert_eq!(refusal, OpError::MaskShape { mask: vec![4], shape: vec![3, 4], axis: 0 });
    assert_eq!(
        masked_max(input, flags(vec![true; 4], [4]), 2).unwrap_err(),
        OpError::NoSuchAxis { axis: 2, shape: vec![3, 4] }
    );
}
