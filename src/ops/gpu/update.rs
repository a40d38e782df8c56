//! What keeps a step on the device between its gradients and its new weights. Every tensor is flat.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::sums::{Destination, Sums, Term};
use super::{Buffer, launch, unwrap, wrap};
use crate::ops::descent::{Descent, Momentum};

/// Kahan's sum, as the sum so far and what it holds too much.
pub(crate) fn add_compensated([sum, excess]: [Tensor<1>; 2], term: Tensor<1>) -> [Tensor<1>; 2] {
    let (sum, excess, term) = (unwrap(sum).own(), unwrap(excess).own(), unwrap(term));
    launch!(compensated[sum, sum.len()](sum.arg(), excess.arg(), term.arg(), sum.len(), 1.0));
    [wrap(sum), wrap(excess)]
}

/// A compiler may cancel `(a + b) - a`, but cannot know that `one` is 1.
#[cube(launch)]
fn compensated(sum: &mut [f32], excess: &mut [f32], term: &[f32], len: usize, one: f32) {
    if ABSOLUTE_POS < len {
        let (before, added) = (sum[ABSOLUTE_POS], term[ABSOLUTE_POS] - excess[ABSOLUTE_POS]);
        let after = before + added;
        sum[ABSOLUTE_POS] = after;
        excess[ABSOLUTE_POS] = (after * one - before) * one - added;
    }
}

/// Of all these tensors together, of which there is at least one.
pub(crate) fn sum_of_squares(tensors: Vec<Tensor<1>>) -> Tensor<1> {
    let tensors: Vec<_> = tensors.into_iter().map(unwrap).collect();
    let total = tensors[0].zeros(1, DType::F32);
    for values in &tensors {
        Sums { term: Term::Squares, ..Sums::of(values, 0, [1, values.len(), 1]) }.write(Destination {
            tensor: &total,
            start: 0,
            stride: 0,
            adds: true,
        });
    }
    wrap(total)
}

/// The place of one of these tensors that holds a value that is not finite. Only that number is read back.
pub(crate) fn find_non_finite(tensors: Vec<Tensor<1>>) -> Option<usize> {
    let tensors: Vec<_> = tensors.into_iter().map(unwrap).collect();
    let found = tensors.first()?.zeros(1, DType::F32);
    for (place, values) in tensors.iter().enumerate().rev() {
        launch!(mark_non_finite[values, values.len()](values.arg(), found.arg(), values.len(), (place + 1) as f32));
    }
    (wrap::<1>(found).into_scalar::<f32>() as usize).checked_sub(1)
}

#[cube(launch)]
fn mark_non_finite(bits: &[u32], found: &mut [f32], len: usize, mark: f32) {
    if ABSOLUTE_POS < len && bits[ABSOLUTE_POS] & 0x7f80_0000u32 == 0x7f80_0000u32 {
        found[0] = mark;
    }
}

/// As [`Descent::on_flex`].
pub(crate) fn descend(
    descent: &Descent,
    values: Tensor<1>,
    gradient: Tensor<1>,
    state: Tensor<1>,
) -> [Tensor<1>; 2] {
    let (values, gradient, state) = (unwrap(values), unwrap(gradient), unwrap(state).own());
    let (len, output) = (values.len(), values.empty([values.len()], DType::F32));
    let (rule, [a, b, c, d, e]) = match descent.momentum {
        Momentum::None => (Rule::Plain, [0.0; 5]),
        Momentum::Sgd { momentum, intake, nesterov } => {
            (Rule::Sgd { nesterov }, [momentum, intake, 0.0, 0.0, 0.0])
        }
        Momentum::Adam { first_intake, second_decay, second_intake, unbias, eps, amsgrad } => {
            (Rule::Adam { amsgrad }, [first_intake, second_decay, second_intake, unbias, eps])
        }
    };
    let factors = FactorsLaunch::new(
        descent.scale as f32,
        descent.coupled,
        descent.shrink,
        descent.rate,
        a,
        b,
        c,
        d,
        e,
    );
    launch!(step[values, len](values.arg(), gradient.arg(), state.arg(), output.arg(), factors, len, rule));
    [wrap(output), wrap(state)]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Rule {
    Plain,
    Sgd { nesterov: bool },
    Adam { amsgrad: bool },
}

/// Those of a [`Descent`], and then those of its [`Momentum`] in their order.
#[derive(CubeLaunch, CubeType)]
struct Factors {
    scale: f32,
    coupled: f32,
    shrink: f32,
    rate: f32,
    a: f32,
    b: f32,
    c: f32,
    d: f32,
    e: f32,
}

#[cube(launch)]
fn step(
    values: &[f32],
    gradient: &[f32],
    state: &mut [f32],
    output: &mut [f32],
    by: Factors,
    len: usize,
    #[comptime] rule: Rule,
) {
    let index = ABSOLUTE_POS;
    if index >= len {
        terminate!();
    }
    let mut direction = gradient[index] * by.scale + by.coupled * values[index];
    if comptime![matches!(rule, Rule::Sgd { .. })] {
        let velocity = by.a * state[index] + by.b * direction;
        state[index] = velocity;
        direction = if comptime![rule == Rule::Sgd { nesterov: true }] {
            direction + by.a * velocity
        } else {
            velocity
        };
    }
    if comptime![matches!(rule, Rule::Adam { .. })] {
        let mean = state[index] + by.a * (direction - state[index]);
        let mut square = by.b * state[len + index] + by.c * direction * direction;
        state[index] = mean;
        state[len + index] = square;
        if comptime![rule == Rule::Adam { amsgrad: true }] {
            square = square.max(state[2 * len + index]);
            state[2 * len + index] = square;
        }
        direction = mean / (square.sqrt() * by.d + by.e);
    }
    output[index] = values[index] * by.shrink - by.rate * direction;
}
