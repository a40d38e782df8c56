//! The masked max on Flex, which reads both tensors through their strides.

use burn::tensor::IntDType;
use burn_flex::{Flex, FlexTensor};

use super::MaskedMaxOps;
use crate::ops::kernel::{
    Dense, Index, Isa, Real, dispatch, for_each, offer, offer_all, to_flex, with_types,
};

/// Input elements in a piece of work: less is not worth waking a thread for.
const WORK: usize = 512 * 1024;
/// Outputs in a piece of work, at least, so that a row is read in runs of whole cache lines.
const SHORTEST_RUN: usize = 256;

impl MaskedMaxOps for Flex {
    fn masked_max(
        input: FlexTensor,
        mask: FlexTensor,
        axis: usize,
        index: IntDType,
    ) -> (FlexTensor, FlexTensor) {
        with_types!(input.dtype(), index, forward(&input, &mask, axis))
    }

    fn masked_max_backward(
        gradient: FlexTensor,
        winners: FlexTensor,
        length: usize,
        inner: usize,
    ) -> FlexTensor {
        with_types!(gradient.dtype(), winners.dtype(), backward(gradient, winners, length, inner))
    }
}

/// The elements behind a run of outputs: `along` the axis that is reduced, and `across` the run.
#[derive(Clone, Copy)]
struct Sheet<'a, T> {
    data: &'a [T],
    start: isize,
    along: isize,
    across: isize,
}

impl<'a, T: Copy> Sheet<'a, T> {
    /// From the output at `position` of `shape`, running along the axis `across`.
    fn new(
        tensor: &FlexTensor,
        data: &'a [T],
        shape: &[usize],
        position: usize,
        [along, across]: [usize; 2],
    ) -> Self {
        let strides = tensor.layout().strides();
        let step = |(rest, start), (&length, &stride): (&usize, &isize)| {
            (rest / length, start + (rest % length) as isize * stride)
        };
        let (_, start) =
            shape.iter().zip(strides).rev().fold((position, tensor.layout().start_offset() as isize), step);
        Self { data, start, along: strides[along], across: strides[across] }
    }

    #[inline(always)]
    fn offset(&self, place: usize, column: usize) -> usize {
        (self.start + place as isize * self.along + column as isize * self.across) as usize
    }

    #[inline(always)]
    fn at(&self, place: usize, column: usize) -> T {
        self.data[self.offset(place, column)]
    }
}

fn forward<T: Real, I: Index>(
    input: &FlexTensor,
    mask: &FlexTensor,
    axis: usize,
) -> (FlexTensor, FlexTensor) {
    let mut shape = input.layout().shape().to_vec();
    let (isa, length, count) =
        (Isa::current(), std::mem::replace(&mut shape[axis], 1), shape.iter().product());
    let across = shape.iter().rposition(|&other| other > 1).unwrap_or(axis);
    let (mut max, mut winners) = (vec![T::NEG_INFINITY; count], vec![I::zeroed(); count]);

    let piece = (WORK / length).max(SHORTEST_RUN);
    for_each(
        max.chunks_mut(piece).zip(winners.chunks_mut(piece)).enumerate(),
        || (),
        |(), (number, (max, winners))| {
            let mut done = 0;
            while done < max.len() {
                let position = number * piece + done;
                let run = done..max.len().min(done + shape[across] - position % shape[across]);
                let values = Sheet::new(input, input.storage::<T>(), &shape, position, [axis, across]);
                let chosen = Sheet::new(mask, mask.bytes(), &shape, position, [axis, across]);
                dispatch!(isa, |_| reduce(
                    values,
                    chosen,
                    length,
                    &mut max[run.clone()],
                    &mut winners[run.clone()]
                ));
                done = run.end;
            }
        },
    );
    (to_flex(max, shape.clone()), to_flex(winners, shape))
}

/// Goes through memory in the order in which the values lie.
#[inline(always)]
fn reduce<T: Real, I: Index>(
    values: Sheet<T>,
    chosen: Sheet<u8>,
    length: usize,
    max: &mut [T],
    winners: &mut [I],
) {
    if values.across != 1 || max.len() == 1 {
        for (column, leader) in max.iter_mut().zip(winners).enumerate() {
            let mut own = (*leader.0, *leader.1);
            (0..length).for_each(|place| {
                offer_if(chosen.at(place, column), (&mut own.0, &mut own.1), values.at(place, column), place)
            });
            (*leader.0, *leader.1) = own;
        }
        return;
    }
    for place in 0..length {
        let row = &values.data[values.offset(place, 0)..][..max.len()];
        let leaders = max.iter_mut().zip(&mut *winners).zip(row);
        match chosen.across {
            0 if chosen.at(place, 0) == 0 => {}
            0 => offer_all(max, winners, row, I::narrow(place + 1)),
            1 => {
                for ((leader, &value), &is_chosen) in leaders.zip(&chosen.data[chosen.offset(place, 0)..]) {
                    offer_if(is_chosen, leader, value, place);
                }
            }
            _ => leaders.enumerate().for_each(|(column, (leader, &value))| {
                offer_if(chosen.at(place, column), leader, value, place)
            }),
        }
    }
}

/// Without a branch, since masks are often random.
#[inline(always)]
fn offer_if<T: Real, I: Index>(is_chosen: u8, (best, winner): (&mut T, &mut I), value: T, place: usize) {
    let (mut offered, mut number) = (*best, *winner);
    offer(&mut offered, &mut number, value, I::narrow(place + 1));
    (*best, *winner) =
        (if is_chosen != 0 { offered } else { *best }, if is_chosen != 0 { number } else { *winner });
}

fn backward<T: Real, I: Index>(
    gradient: FlexTensor,
    winners: FlexTensor,
    length: usize,
    inner: usize,
) -> FlexTensor {
    let (gradient, winners) = (Dense::<T>::new(gradient), Dense::<I>::new(winners));
    let mut spread = vec![T::zeroed(); gradient.len() * length];
    for (slab, (gradient, winners)) in
        spread.chunks_mut(length * inner).zip(gradient.chunks(inner).zip(winners.chunks(inner)))
    {
        for (column, (&gradient, winner)) in gradient.iter().zip(winners).enumerate() {
            if let Some(place) = winner.wide().checked_sub(1) {
                slab[place * inner + column] = gradient;
            }
        }
    }
    to_flex(spread, [gradient.len() * length])
}
