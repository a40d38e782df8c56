//! What keeps a step on the device between its gradients and its new weights. Every tensor is flat.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::sums::Sums;
use super::{Buffer, CubeTensor, launch, unwrap, wrap};
use crate::ops::descent::{Descent, Momentum};
use crate::ops::gpu_layout::{FILL, UNITS, parameter_room};
use crate::size::FLOAT;

/// Kahan's sum, as the sum so far and what it holds too much. The `term` is added from `start` on.
pub(crate) fn add_compensated(
    [sum, excess]: [Tensor<1>; 2],
    start: usize,
    term: Tensor<1>,
) -> [Tensor<1>; 2] {
    let (sum, excess, term) = (unwrap(sum).own(), unwrap(excess).own(), unwrap(term));
    launch!(compensated[sum, term.len()](sum.arg(), excess.arg(), term.arg(), start, term.len(), 1.0));
    [wrap(sum), wrap(excess)]
}

/// A compiler may cancel `(a + b) - a`, but cannot know that `one` is 1.
#[cube(launch)]
fn compensated(sum: &mut [f32], excess: &mut [f32], term: &[f32], start: usize, len: usize, one: f32) {
    if ABSOLUTE_POS < len {
        let index = start + ABSOLUTE_POS;
        let (before, added) = (sum[index], term[ABSOLUTE_POS] - excess[index]);
        let after = before + added;
        sum[index] = after;
        excess[index] = (after * one - before) * one - added;
    }
}

/// The tensors that one launch of [`visit_tensors`] reads. Few devices bind many more buffers.
const AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Visit {
    /// Copies each tensor to its mark in the output.
    Copy,
    /// Writes each unit's sum of squares, from the first tensor's mark on.
    Squares,
    /// Writes the mark of a tensor that is not finite.
    Check,
}

/// Launches so many `units` for each [`AT_ONCE`] of the `tensors`, each of which has a mark.
fn visit_all(tensors: &[(CubeTensor, usize)], output: &CubeTensor, units: usize, visit: Visit) {
    for some in tensors.chunks(AT_ONCE) {
        let (mut spans, of) =
            (SequenceArg::new(), |index: usize| some.get(index).unwrap_or(&some[0]).0.arg());
        for index in 0..AT_ONCE {
            spans.push(
                some.get(index)
                    .map_or(SpanLaunch::new(0, 0), |(tensor, mark)| SpanLaunch::new(tensor.len(), *mark)),
            );
        }
        launch!(visit_tensors[output, units](of(0), of(1), of(2), of(3), of(4), of(5), of(6), of(7), output.arg(), spans, units, visit));
    }
}

/// Enough for a pass over the largest of these tensors.
fn units_for(tensors: &[Tensor<1>]) -> usize {
    tensors.iter().map(|tensor| tensor.dims()[0].div_ceil(16)).fold(1, usize::max).min(FILL * UNITS)
}

/// `Tensor::cat` of at least one tensor, which takes a launch for each.
pub(crate) fn concatenate(tensors: Vec<Tensor<1>>) -> Tensor<1> {
    let (units, mut len, mut marked) = (units_for(&tensors), 0, Vec::new());
    for tensor in tensors.into_iter().map(unwrap) {
        let start = len;
        len += tensor.len();
        marked.push((tensor, start));
    }
    let joined = marked[0].0.empty([len], DType::F32);
    visit_all(&marked, &joined, units, Visit::Copy);
    wrap(joined)
}

/// Of all these tensors together, of which there is at least one.
pub(crate) fn sum_of_squares(tensors: Vec<Tensor<1>>) -> Tensor<1> {
    let (units, launches) = (units_for(&tensors), tensors.len().div_ceil(AT_ONCE));
    let marked: Vec<_> =
        tensors.into_iter().map(unwrap).zip((0..).map(|index| index / AT_ONCE * units)).collect();
    let partial = marked[0].0.empty([launches * units], DType::F32);
    visit_all(&marked, &partial, units, Visit::Squares);
    wrap(Sums::of(&partial, 0, [1, partial.len(), 1]).total())
}

/// The place of one of these tensors that holds a value that is not finite. Only that number is read back.
pub(crate) fn find_non_finite(tensors: Vec<Tensor<1>>) -> Option<usize> {
    let (units, found) =
        (units_for(&tensors), unwrap(Tensor::<1>::from_floats([0.0], &tensors.first()?.device())));
    visit_all(&tensors.into_iter().map(unwrap).zip(1..).collect::<Vec<_>>(), &found, units, Visit::Check);
    (wrap::<1>(found).into_scalar::<f32>() as usize).checked_sub(1)
}

#[derive(CubeLaunch, CubeType)]
struct Span {
    len: usize,
    mark: usize,
}

#[cube(launch)]
fn visit_tensors(
    a: &[f32],
    b: &[f32],
    c: &[f32],
    d: &[f32],
    e: &[f32],
    f: &[f32],
    g: &[f32],
    h: &[f32],
    output: &mut [f32],
    spans: Sequence<Span>,
    units: usize,
    #[comptime] visit: Visit,
) {
    if ABSOLUTE_POS >= units {
        terminate!();
    }
    let mut sum = visit_one(a, output, spans.index(0usize), units, visit);
    sum += visit_one(b, output, spans.index(1usize), units, visit);
    sum += visit_one(c, output, spans.index(2usize), units, visit);
    sum += visit_one(d, output, spans.index(3usize), units, visit);
    sum += visit_one(e, output, spans.index(4usize), units, visit);
    sum += visit_one(f, output, spans.index(5usize), units, visit);
    sum += visit_one(g, output, spans.index(6usize), units, visit);
    sum += visit_one(h, output, spans.index(7usize), units, visit);
    if comptime![visit == Visit::Squares] {
        output[spans.index(0usize).mark + ABSOLUTE_POS] = sum;
    }
}

/// Returns this unit's sum of squares, if that is wanted.
#[cube]
fn visit_one(values: &[f32], output: &mut [f32], span: &Span, units: usize, #[comptime] visit: Visit) -> f32 {
    let mut sum = 0.0f32;
    for index in range_stepped(ABSOLUTE_POS, span.len, units) {
        let value = values[index];
        match visit {
            Visit::Copy => output[span.mark + index] = value,
            Visit::Squares => sum += value * value,
            Visit::Check => {
                if u32::reinterpret(value) & 0x7f80_0000u32 == 0x7f80_0000u32 {
                    output[0] = f32::cast_from(span.mark);
                }
            }
        }
    }
    sum
}

/// As [`Descent::on_flex`], in one launch for all `parameters`: the values and the gradient of each. They take their [`parameter_room`]
/// one after another, from the `first` place on, in each of the buffers of the `state`, which have `all` places.
/// The new values are views of one tensor.
pub(crate) fn descend(
    descent: &Descent,
    parameters: Vec<[Tensor<1>; 2]>,
    state: &Tensor<1>,
    first: usize,
    all: usize,
) -> Vec<Tensor<1>> {
    let (state, mut len, mut spans) = (unwrap(state.clone()), 0, Vec::new());
    for [values, _] in &parameters {
        spans.push(len..len + values.dims()[0]);
        len += parameter_room(values.dims()[0]);
    }
    let [values, gradient] = [0, 1].map(|part| {
        let (parts, joined): (Vec<_>, _) =
            (parameters.iter().map(|both| both[part].clone()).collect(), state.empty([len], DType::F32));
        let units = units_for(&parts);
        let marked: Vec<_> = parts.into_iter().map(unwrap).zip(spans.iter().map(|span| span.start)).collect();
        visit_all(&marked, &joined, units, Visit::Copy);
        joined
    });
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
    // What lies between two parameters is updated too, and never read.
    launch!(update_parameters[values, len](values.arg(), gradient.arg(), state.arg(), factors, len, first, all, rule));
    let view = |span: Range<usize>| {
        let handle = values.handle.clone().offset_start((span.start * FLOAT) as u64);
        let handle = handle.offset_end(((len - span.start - parameter_room(span.len())) * FLOAT) as u64);
        wrap(CubeTensor { handle, ..values.clone() }.shaped([span.len()]))
    };
    spans.into_iter().map(view).collect()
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
fn update_parameters(
    values: &mut [f32],
    gradient: &[f32],
    state: &mut [f32],
    by: Factors,
    len: usize,
    first: usize,
    all: usize,
    #[comptime] rule: Rule,
) {
    let (index, own) = (ABSOLUTE_POS, first + ABSOLUTE_POS);
    if index >= len {
        terminate!();
    }
    let mut direction = gradient[index] * by.scale + by.coupled * values[index];
    if comptime![matches!(rule, Rule::Sgd { .. })] {
        let velocity = by.a * state[own] + by.b * direction;
        state[own] = velocity;
        direction = if comptime![rule == Rule::Sgd { nesterov: true }] {
            direction + by.a * velocity
        } else {
            velocity
        };
    }
    if comptime![matches!(rule, Rule::Adam { .. })] {
        let mean = state[own] + by.a * (direction - state[own]);
        let mut square = by.b * state[all + own] + by.c * direction * direction;
        state[own] = mean;
        state[all + own] = square;
        if comptime![rule == Rule::Adam { amsgrad: true }] {
            square = square.max(state[2 * all + own]);
            state[2 * all + own] = square;
        }
        direction = mean / (square.sqrt() * by.d + by.e);
    }
    values[index] = values[index] * by.shrink - by.rate * direction;
}
