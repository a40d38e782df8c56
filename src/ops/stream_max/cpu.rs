//! The running max on Flex. A thread takes a block of the output past all inputs while it is in the cache.

use burn::backend::TensorMetadata;
use burn::tensor::{IntDType, Shape};
use burn_flex::{Flex, FlexTensor};

use super::{Maps, StreamMaxOps};
use crate::ops::kernel::{
    Dense, Index, Isa, Real, dispatch, filled, for_each, offer, offer_all, to_flex, with_types,
};

/// Elements: long enough for the prefetcher to get going, and well inside the L2 cache.
const BLOCK: usize = 32 * 1024;

/// Maps that are read side by side. More would crowd one set of the L1 cache, since all start on a page.
const STREAMS: usize = 4;

impl StreamMaxOps for Flex {
    fn no_max(like: FlexTensor, index: IntDType) -> (FlexTensor, FlexTensor) {
        with_types!(like.dtype(), index, zeros(like.shape()))
    }

    fn raise_max(
        mut max: FlexTensor,
        mut winners: FlexTensor,
        maps: Maps<Self>,
        mut first: usize,
    ) -> (FlexTensor, FlexTensor) {
        // A strided view must be copied, so it takes its turn alone.
        for group in maps.0.chunk_by(|a, b| a.is_contiguous() && b.is_contiguous()) {
            with_types!(max.dtype(), winners.dtype(), raise(&mut max, &mut winners, group, first));
            first += group.len();
        }
        (max, winners)
    }

    fn max_share(values: FlexTensor, winners: FlexTensor, index: usize) -> FlexTensor {
        with_types!(values.dtype(), winners.dtype(), share(values, winners, index))
    }
}

fn zeros<T: Real, I: Index>(shape: Shape) -> (FlexTensor, FlexTensor) {
    let len = shape.num_elements();
    (to_flex(filled(T::zeroed(), len), shape), to_flex(filled(I::zeroed(), len), [len]))
}

fn raise<T: Real, I: Index>(
    max: &mut FlexTensor,
    winners: &mut FlexTensor,
    maps: &[FlexTensor],
    first: usize,
) {
    let (isa, maps) = (Isa::current(), maps.iter().cloned().map(Dense::<T>::new).collect::<Vec<_>>());
    let blocks = max.storage_mut::<T>().chunks_mut(BLOCK).zip(winners.storage_mut::<I>().chunks_mut(BLOCK));
    for_each(
        blocks.enumerate(),
        || (),
        |(), (block, (max, winners))| {
            let (groups, rest) = maps.as_chunks::<STREAMS>();
            for (group, number) in groups.iter().zip((first + 1..).step_by(STREAMS)) {
                let streams = group.each_ref().map(|map| &map[block * BLOCK..]);
                dispatch!(isa, |_| offer_streams(max, winners, streams, number as u32));
            }
            for (map, number) in rest.iter().zip(first + 1 + groups.len() * STREAMS..) {
                dispatch!(isa, |_| offer_all(max, winners, &map[block * BLOCK..], I::narrow(number)));
            }
        },
    );
}

/// The leaders stay in registers from one stream to the next, with numbers as wide as an f32.
#[inline(always)]
fn offer_streams<T: Real, I: Index>(
    max: &mut [T],
    winners: &mut [I],
    mut streams: [&[T]; STREAMS],
    first_number: u32,
) {
    for stream in &mut streams {
        *stream = &stream[..max.len()];
    }
    for (element, (best, winner)) in max.iter_mut().zip(winners).enumerate() {
        let (mut value, mut number) = (*best, winner.wide() as u32);
        for (offset, stream) in streams.iter().enumerate() {
            offer(&mut value, &mut number, stream[element], first_number + offset as u32);
        }
        (*best, *winner) = (value, I::narrow(number as usize));
    }
}

fn share<T: Real, I: Index>(values: FlexTensor, winners: FlexTensor, index: usize) -> FlexTensor {
    let (isa, values, winners, number) =
        (Isa::current(), Dense::<T>::new(values), Dense::<I>::new(winners), I::narrow(index + 1));
    let mut shares = vec![T::zeroed(); values.len()];
    let blocks = shares.chunks_mut(BLOCK).zip(values.chunks(BLOCK).zip(winners.chunks(BLOCK)));
    for_each(
        blocks,
        || (),
        |(), (shares, (values, winners))| {
            dispatch!(isa, |_| for (share, (&value, &winner)) in
                shares.iter_mut().zip(values.iter().zip(winners))
            {
                *share = if winner == number { value } else { T::zeroed() };
            });
        },
    );
    to_flex(shares, values.shape().clone())
}
