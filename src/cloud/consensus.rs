//! Rigid poses from matches of which only a few are right.
//!
//! Two matches are compatible if their keypoints lie as far apart in one scan as in the other. Right matches are all
//! compatible with each other, so they share many more partners than chance gives: their second-order compatibility
//! (Chen et al. 2022). From every match a clique is grown by that measure, and each clique gives a pose. Nothing is
//! drawn at random.

use rayon::prelude::*;

use super::align::{Freedom, Match, Pose, fit, inliers, moved};

/// Time and memory grow with the square of the matches, so of more than these an even sample is used.
const MOST_MATCHES: usize = 4096;
/// So many matches settle a pose.
const LARGEST_CLIQUE: usize = 16;
const BITS: usize = u64::BITS as usize;

/// The peak of [`poses`].
pub(crate) fn bytes(matches: usize) -> usize {
    let used = matches.min(MOST_MATCHES);
    used * (used.div_ceil(BITS) * size_of::<u64>()
        + size_of::<Match>()
        + 2 * size_of::<Option<(f64, Pose)>>())
}

/// For each match, a row with a bit for each match that is compatible with it.
struct Compatibility {
    words: usize,
    bits: Vec<u64>,
}

impl Compatibility {
    fn of(matches: &[Match], tolerance: f64) -> Self {
        let words = matches.len().div_ceil(BITS);
        let mut bits = vec![0; matches.len() * words];
        bits.par_chunks_mut(words).zip(matches).for_each(|(row, [source, target])| {
            for (index, other) in matches.iter().enumerate() {
                let (ours, theirs) = ((other[0] - source).norm(), (other[1] - target).norm());
                // Keypoints that lie together are compatible whether or not they are right.
                let is_compatible = (ours - theirs).abs() < tolerance && ours > tolerance;
                row[index / BITS] |= u64::from(is_compatible) << (index % BITS);
            }
        });
        Self { words, bits }
    }

    fn row(&self, index: usize) -> &[u64] {
        &self.bits[index * self.words..][..self.words]
    }

    /// From `seed`, each time with the common partner that leaves the most common partners.
    fn clique(&self, seed: usize) -> Vec<usize> {
        let (mut members, mut partners) = (vec![seed], self.row(seed).to_vec());
        while members.len() < LARGEST_CLIQUE {
            let shared = |&other: &usize| -> u32 {
                self.row(other).iter().zip(&partners).map(|(theirs, ours)| (theirs & ours).count_ones()).sum()
            };
            let Some(next) = set_bits(&partners).max_by_key(shared) else { break };
            partners.iter_mut().zip(self.row(next)).for_each(|(ours, theirs)| *ours &= theirs);
            members.push(next);
        }
        members
    }
}

fn set_bits(words: &[u64]) -> impl Iterator<Item = usize> {
    words.iter().enumerate().flat_map(|(index, &word)| {
        std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)))
            .take_while(|&rest| rest != 0)
            .map(move |rest| index * BITS + rest.trailing_zeros() as usize)
    })
}

/// Up to `most` poses, the best first. No two have half of their inliers in common.
pub(crate) fn poses(matches: &[Match], tolerance: f64, most: usize) -> Vec<Pose> {
    if matches.len() < 3 {
        return Vec::new();
    }
    let matches: Vec<_> = matches.iter().step_by(matches.len().div_ceil(MOST_MATCHES)).copied().collect();
    let compatibility = Compatibility::of(&matches, tolerance);
    let closeness = |pose: &Pose, [source, target]: &Match| {
        (1.0 - (moved(pose, *source) - target).norm_squared() / (tolerance * tolerance)).max(0.0)
    };
    let scored_pose = |seed: usize| {
        let rough = fit(compatibility.clique(seed).iter().map(|&member| &matches[member]), Freedom::Rigid)?;
        // A clique may be a mirror image, or hold a stray.
        let agreeing: Vec<_> = inliers(&rough, &matches, tolerance).copied().collect();
        let pose = fit(agreeing.iter(), Freedom::Rigid)?;
        Some((matches.iter().map(|pair| closeness(&pose, pair)).sum::<f64>(), pose))
    };
    let mut scored: Vec<_> = (0..matches.len()).into_par_iter().map(scored_pose).collect();
    let score = |found: &Option<(f64, Pose)>| found.map_or(0.0, |(score, _)| score);
    scored.sort_by(|a, b| score(b).total_cmp(&score(a)));

    let mut distinct = Vec::with_capacity(most);
    for (_, pose) in scored.into_iter().flatten() {
        if distinct.len() == most {
            break;
        }
        let own: Vec<_> = inliers(&pose, &matches, tolerance).copied().collect();
        if distinct.iter().all(|known| 2 * inliers(known, &own, tolerance).count() < own.len()) {
            distinct.push(pose);
        }
    }
    distinct
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cloud::Vector;
    use crate::testing::uniform;

    /// In a cube of side 2.
    fn points(seed: u64, count: usize) -> Vec<Vector> {
        uniform(seed, 3 * count)
            .chunks(3)
            .map(|point| Vector::from_fn(|axis, _| point[axis].into()))
            .collect()
    }

    /// Matches of which one in each fifty is right, to within a third of a tolerance of 0.06.
    fn one_in_fifty(seed: u64, truth: &Pose) -> Vec<Match> {
        let [sources, others] = [seed, !seed].map(|seed| points(seed, 1000));
        let pair = |(index, (source, other)): (usize, (Vector, Vector))| {
            [source, moved(truth, if index % 50 == 0 { source + other * 0.02 } else { other })]
        };
        sources.into_iter().zip(others).enumerate().map(pair).collect()
    }

    fn distance(found: &Pose, truth: &Pose) -> f64 {
        points(0, 50).into_iter().map(|point| (moved(found, point) - moved(truth, point)).norm()).sum::<f64>()
            / 50.0
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(16))]

        #[test]
        fn any_pose_in_map_coordinates_is_found_from_two_matches_in_a_hundred(seed: u64, turn in [-3.0..3.0, -3.0..3.0, -3.0..3.0f64]) {
            let truth = Pose::new(Vector::new(7e5, 4.5e6, 300.0), turn.into(), 1.0);
            prop_assert!(distance(&poses(&one_in_fifty(seed, &truth), 0.06, 1)[0], &truth) < 0.03);
        }
    }

    #[test]
    fn a_larger_mirror_image_is_passed_over_and_a_rival_comes_second() {
        let [first, second] =
            [0.5, 2.0].map(|angle| Pose::new(Vector::x() * angle, Vector::z() * angle, 1.0));
        let pair = |(index, point): (usize, Vector)| match index {
            ..30 => [point, moved(&first, point)],
            30..50 => [point, moved(&second, point)],
            _ => [point, -point],
        };
        let matches: Vec<_> = points(1, 110).into_iter().enumerate().map(pair).collect();
        let found = poses(&matches, 0.02, 2);
        assert!(distance(&found[0], &first) < 1e-9 && distance(&found[1], &second) < 1e-9);
        assert!(poses(&matches[..2], 0.02, 2).is_empty());
    }
}
