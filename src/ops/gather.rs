//! Copies parts of tensors into a new one: concatenating and slicing, on all threads.

use std::ops::Range;

use burn::tensor::Tensor;
use burn_flex::Flex;

use super::graph::primitive;
use super::kernel::{Dense, RUN, for_each, to_flex, unfilled};

/// The given range of each tensor along `axis`, joined. The result is dense, and shares no memory with a part.
pub(crate) fn gather(parts: Vec<(Tensor<5>, Range<usize>)>, axis: usize) -> Tensor<5> {
    #[cfg(feature = "gpu")]
    if super::is_on_gpu(&parts[0].0.device()) {
        let is_alone = parts.len() == 1;
        let joined = reference(parts, axis);
        // A lone part may be a view, which would keep all of its tensor alive.
        let shape = joined.dims();
        return if is_alone {
            super::gpu::update::concatenate(vec![joined.flatten(0, 4)]).reshape(shape)
        } else {
            joined
        };
    }
    let mut shape = parts[0].0.dims();
    shape[axis] = parts.iter().map(|(_, range)| range.len()).sum();
    let inner: usize = shape[axis + 1..].iter().product();
    // Each part as rows of `pitch` values, of which it gives a range.
    let of_part = |(tensor, range): (Tensor<5>, Range<usize>)| {
        (tensor.dims()[axis] * inner, range.start * inner..range.end * inner, on_host(tensor))
    };
    let (parts, width) = (parts.into_iter().map(of_part).collect::<Vec<_>>(), shape[axis] * inner);
    let mut output = unfilled(shape.iter().product());
    for_each(
        output.chunks_mut(RUN).enumerate(),
        || (),
        |(), (piece, mut output)| {
            let (mut row, mut skipped) = (piece * RUN / width, piece * RUN % width);
            while !output.is_empty() {
                for (pitch, range, values) in &parts {
                    let run = &values[row * pitch..][range.clone()][skipped.min(range.len())..];
                    skipped = skipped.saturating_sub(range.len());
                    let (next, rest) = output.split_at_mut(run.len().min(output.len()));
                    next.copy_from_slice(&run[..next.len()]);
                    output = rest;
                }
                row += 1;
            }
        },
    );
    Tensor::from_primitive::<Flex>(to_flex(output, shape))
}

/// Flat tensors, one after another. On a GPU, those without a gradient take fewer launches than by Burn's `cat`.
pub(crate) fn join(parts: Vec<Tensor<1>>) -> Tensor<1> {
    #[cfg(feature = "gpu")]
    if parts.len() > 1
        && parts.iter().all(|part| super::is_on_gpu(&part.device()) && !part.device().is_autodiff())
    {
        return super::gpu::update::concatenate(parts);
    }
    Tensor::cat(parts, 0)
}

/// [`gather`] in Burn's own ops, which have gradients.
#[cfg(any(test, feature = "gpu"))]
pub(crate) fn reference(parts: Vec<(Tensor<5>, Range<usize>)>, axis: usize) -> Tensor<5> {
    let part = |(tensor, range): (Tensor<5>, Range<usize>)| {
        if range.len() == tensor.dims()[axis] { tensor } else { tensor.slice_dim(axis, range) }
    };
    Tensor::cat(parts.into_iter().map(part).collect(), axis)
}

/// A tensor's values. One on Flex is not copied.
pub(crate) fn on_host<const D: usize>(tensor: Tensor<D>) -> Dense<f32> {
    match super::is_on_flex(&tensor.device()) {
        true => Dense::new(primitive::<Flex, D>(tensor)),
        false => Dense::new(burn_flex::FlexTensor::from_data(tensor.into_data())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{each_path, tracked, uniform, values};

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(24))]

        #[test]
        fn equals_slicing_and_concatenating(
            shape in (1..3usize, 1..4usize, 1..3usize, prop_oneof![1..9usize, Just(701)], 1..40usize),
            cuts in prop::collection::vec([0..3usize, 1..30usize, 0..3usize], 1..4),
            axis in prop_oneof![Just(1usize), Just(4)],
        ) {
            let parts = || {
                let part = |&[before, len, after]: &[usize; 3]| {
                    let mut shape = <[usize; 5]>::from(shape);
                    shape[axis] = before + len + after;
                    (tracked(uniform(len as u64, shape.iter().product()), shape).without_autodiff(), before..before + len)
                };
                cuts.iter().map(part).collect()
            };
            let expected = values(reference(parts(), axis));
            each_path(|path| assert!(values(gather(parts(), axis)) == expected, "{path}"));
        }
    }
}
