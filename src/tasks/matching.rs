//! Mutual nearest neighbours between two scans' descriptors.

use super::describe::{Description, Size};
use crate::cloud::align::Match;
use crate::ops::kernel::{Isa, Matrix, Packed, Scratch, Start, for_each, matmul, workers};

const ROWS: usize = 48;

/// Besides the two descriptions.
pub(super) fn matching_bytes(Size { keypoints, width }: Size, threads: usize) -> usize {
    Packed::bytes(width, keypoints)
        + workers(threads, keypoints.div_ceil(ROWS)) * Scratch::bytes(ROWS, keypoints)
        + keypoints * (2 * size_of::<Match>() + 24)
}

/// For each row of `queries`, the first of the nearest rows of `others`.
fn nearest(queries: &[f32], others: &[f32], width: usize) -> Vec<usize> {
    let (isa, count) = (Isa::current(), others.len() / width);
    let (packed, mut found) =
        (Packed::new(isa, Matrix::row_major(others, width).transposed()), vec![0; queries.len() / width]);
    // At unit length, the nearest has the largest product.
    for_each(
        queries.chunks(ROWS * width).zip(found.chunks_mut(ROWS)),
        || Scratch::zeros(ROWS, count),
        |products, (queries, found)| {
            matmul(isa, products, Start::Zero, Matrix::row_major(queries, width), &packed, false);
            found
                .iter_mut()
                .enumerate()
                .for_each(|(row, found)| *found = crate::models::most_likely(products.row(row)));
        },
    );
    found
}

/// Among the first so many keypoints of each scan, or among all if it has fewer.
pub(super) fn mutual_matches(source: &Description, target: &Description, keypoints: usize) -> Vec<Match> {
    let width = source.width;
    let [ours, theirs] =
        [source, target].map(|scan| &scan.descriptors[..scan.keypoints.len().min(keypoints) * width]);
    let (there, back) = (nearest(ours, theirs, width), nearest(theirs, ours, width));
    let mutual = there.into_iter().enumerate().filter(|&(ours, theirs)| back[theirs] == ours);
    mutual.map(|(ours, theirs)| [source.keypoints[ours], target.keypoints[theirs]]).collect()
}
