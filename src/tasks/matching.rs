//! Mutual nearest neighbours between two scans' descriptors, and how alike a pose finds those that it puts together.

use super::describe::{Description, Size};
use crate::cloud::align::{Match, Pose, moved};
use crate::ops::kernel::{Isa, Matrix, Packed, Scratch, Start, for_each, matmul, workers};

const ROWS: usize = 48;
/// [`partner_rank`] ranks so many partners, each among so many keypoints.
const PARTNERS: usize = 256;
const RIVALS: usize = 512;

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

/// A keypoint's partner is the other scan's keypoint that `pose` puts nearest to it, if that is within `reach`. Its rank is
/// the share of that scan's keypoints whose descriptors are at least as alike. This is the geometric mean of the ranks among
/// the first so many `keypoints`, both ways round: near 0 for a right pose, and 0.37 for descriptors that are unrelated.
pub(super) fn partner_rank(
    [source, target]: [&Description; 2],
    keypoints: usize,
    pose: &Pose,
    reach: f64,
) -> f64 {
    let one_way = |ours: &Description, theirs: &Description, pose: &Pose, reach: f64| {
        let places = &theirs.keypoints[..theirs.keypoints.len().min(keypoints)];
        let rivals = places.len().min(RIVALS);
        let (mut sum, mut count) = (0.0, 0);
        for (index, &keypoint) in ours.keypoints.iter().take(keypoints).enumerate() {
            let landing = moved(pose, keypoint);
            let gaps = places.iter().map(|place| (place - landing).norm_squared()).enumerate();
            let near = gaps.filter(|&(_, gap)| gap < reach * reach);
            let Some((partner, _)) = near.min_by(|a, b| a.1.total_cmp(&b.1)) else { continue };
            let cosine = |other: usize| ours.descriptor(index).dot(&theirs.descriptor(other));
            let own = cosine(partner);
            let ahead = (0..rivals).filter(|&other| other != partner && cosine(other) >= own).count();
            (sum, count) = (sum + ((ahead + 1) as f64 / rivals as f64).ln(), count + 1);
            if count == PARTNERS {
                break;
            }
        }
        sum / count.max(1) as f64
    };
    let back = one_way(target, source, &pose.inverse(), reach / pose.scaling());
    ((one_way(source, target, pose, reach) + back) / 2.0).exp()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::Vector;
    use crate::testing::uniform;

    #[test]
    fn partners_rank_first_at_the_right_pose_and_anywhere_at_another_that_fits_as_well() {
        const WIDTH: usize = 32;
        let mut descriptors = uniform(0, 900 * WIDTH);
        for row in descriptors.chunks_mut(WIDTH) {
            let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
            row.iter_mut().for_each(|value| *value /= length);
        }
        let grid = |shift: f64| Description {
            width: WIDTH,
            keypoints: (0..900)
                .map(|index| Vector::new(f64::from(index / 30) + shift, f64::from(index % 30), 0.0))
                .collect(),
            descriptors: descriptors.clone(),
        };
        let rank = |shift: f64| {
            let pose = Pose::new(Vector::x() * shift, Vector::zeros(), 1.0);
            partner_rank([&grid(0.0), &grid(5.0)], usize::MAX, &pose, 0.4)
        };
        assert!((rank(5.0) * RIVALS as f64 - 1.0).abs() < 1e-9);
        assert!((0.3..0.45).contains(&rank(7.0)), "{}", rank(7.0));
        assert_eq!(rank(100.0), 1.0);
    }
}
