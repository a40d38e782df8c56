//! Poses from matched keypoints: least squares, and RANSAC, which can also find a scale.

use nalgebra::{Matrix3, Rotation3, Similarity3};
use rayon::prelude::*;

use super::Vector;
use crate::random::Key;

/// Its scale is 1 unless it was found with [`Freedom::Scaled`].
pub(crate) type Pose = Similarity3<f64>;
/// A keypoint of the source, and one of the target.
pub(crate) type Match = [Vector; 2];

const TRIALS: usize = 400_000;
const TRIALS_AT_ONCE: usize = 10_000;
/// Descriptors match only between scans of much the same scale, and a scan that shrinks far lies on anything.
const SCALES: std::ops::RangeInclusive<f64> = 0.5..=2.0;

/// What a pose may do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Freedom {
    Rigid,
    Scaled,
}

impl Freedom {
    /// The scale for a figure of size `from` that is to match one of size `to`.
    fn scale(self, from: f64, to: f64) -> Option<f64> {
        if self == Self::Rigid { Some(1.0) } else { Some(to / from).filter(|scale| SCALES.contains(scale)) }
    }
}

pub(crate) fn moved(pose: &Pose, point: Vector) -> Vector {
    pose.isometry.rotation * (point * pose.scaling()) + pose.isometry.translation.vector
}

pub(crate) fn inliers<'a>(
    pose: &'a Pose,
    matches: &'a [Match],
    tolerance: f64,
) -> impl Iterator<Item = &'a Match> + Clone {
    matches.iter().filter(move |[source, target]| {
        (moved(pose, *source) - target).norm_squared() < tolerance * tolerance
    })
}

/// Kabsch's least squares, for at least three matches.
pub(super) fn fit<'a>(matches: impl Iterator<Item = &'a Match> + Clone, freedom: Freedom) -> Option<Pose> {
    weighted_fit(matches.map(|pair| (*pair, 1.0)), freedom)
}

pub(super) fn weighted_fit(
    matches: impl Iterator<Item = (Match, f64)> + Clone,
    freedom: Freedom,
) -> Option<Pose> {
    matches.clone().nth(2)?;
    let total: f64 = matches.clone().map(|(_, weight)| weight).sum();
    let [from, to] =
        [0, 1].map(|side| matches.clone().map(|(pair, weight)| pair[side] * weight).sum::<Vector>() / total);
    let spread = |side: usize, centre: Vector| {
        matches.clone().map(|(pair, weight)| (pair[side] - centre).norm() * weight).sum()
    };
    let scale = freedom.scale(spread(0, from), spread(1, to))?;
    let covariance: Matrix3<f64> =
        matches.map(|([source, target], weight)| (target - to) * (source - from).transpose() * weight).sum();
    let svd = covariance.try_svd(true, true, f64::EPSILON, 100)?;
    let (u, v) = (svd.u?, svd.v_t?);
    let rotation = Rotation3::from_matrix_unchecked(
        u * Matrix3::from_diagonal(&Vector::new(1.0, 1.0, (u * v).determinant().signum())) * v,
    );
    Some(Pose::from_parts((to - rotation * from * scale).into(), rotation.into(), scale))
}

/// The pose that most matches agree with, from triples whose sides are alike in both scans.
pub(crate) fn ransac(matches: &[Match], tolerance: f64, key: Key, freedom: Freedom) -> Option<Pose> {
    let trial = |index: usize| {
        let triple = [0, 1, 2].map(|corner| matches[key.with(index).with(corner).below(matches.len())]);
        let [ours, theirs] = [0, 1].map(|side| {
            [0, 1, 2].map(|corner| (triple[corner][side] - triple[(corner + 1) % 3][side]).norm())
        });
        let scale = freedom.scale(ours.iter().sum(), theirs.iter().sum())?;
        let is_alike = |corner: usize| {
            (scale * ours[corner] - theirs[corner]).abs() < tolerance && ours[corner] > tolerance
        };
        let pose = (0..3).all(is_alike).then(|| fit(triple.iter(), freedom))??;
        Some((inliers(&pose, matches, tolerance).count(), usize::MAX - index, pose))
    };
    let mut best = None;
    for first in (0..TRIALS).step_by(TRIALS_AT_ONCE).filter(|_| matches.len() >= 3) {
        best = (first..first + TRIALS_AT_ONCE)
            .into_par_iter()
            .filter_map(trial)
            .chain(best)
            .max_by_key(|found| (found.0, found.1));
        // By now, about 30 triples were all inliers.
        if best.is_some_and(|(count, ..)| {
            (count as f64 / matches.len() as f64).powi(3) * (first + TRIALS_AT_ONCE) as f64 > 30.0
        }) {
            break;
        }
    }
    (0..3).try_fold(best?.2, |pose, _| fit(inliers(&pose, matches, tolerance), freedom))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::random::Purpose;
    use crate::testing::uniform;

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(8))]

        #[test]
        fn ransac_finds_any_pose_in_map_coordinates_from_a_tenth_of_the_matches(seed: u64, is_scaled: bool, turn in [-3.0..3.0, -3.0..3.0, -3.0..3.0f64]) {
            let (freedom, scale) = if is_scaled { (Freedom::Scaled, 1.3) } else { (Freedom::Rigid, 1.0) };
            let truth = Pose::new(Vector::new(7e5, 4.5e6, 300.0), turn.into(), scale);
            let points: Vec<_> = uniform(seed, 900).chunks(3).map(|point| Vector::from_fn(|axis, _| point[axis].into())).collect();
            let pair = |index: usize| [points[index], moved(&truth, points[if index < 30 { index } else { (7 * index + 1) % 300 }])];
            let found = ransac(&(0..300).map(pair).collect::<Vec<_>>(), 0.01, Key::new(seed, Purpose::Triples), freedom).unwrap();
            prop_assert!(points.iter().all(|&point| (moved(&found, point) - moved(&truth, point)).norm() < 1e-6));
        }
    }
}
