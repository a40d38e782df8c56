//! A pose for each of many scans, from the poses between pairs of them, some of which are wrong.
//!
//! Every scan starts as a group of its own. The two groups whose pairs agree most on one motion are joined, again and
//! again, so a wrong pair comes up only after the right ones have outvoted it. After each join the poses are fitted to
//! the pairs that agree with them, which spreads the drift around each loop.

use std::collections::BTreeMap;

use nalgebra::Matrix3;

use super::Vector;
use super::align::{Freedom, Match, Pose, moved, weighted_fit};

/// Of the pairs between two groups, so many of the heaviest propose a motion.
const PROPOSALS: usize = 16;
/// Passes over the scans after a join, and at the end.
const SWEEPS: [usize; 2] = [20, 500];

/// What aligning one pair of scans gave.
pub(crate) struct Edge {
    /// The source, then the target.
    scans: [usize; 2],
    pose: Pose,
    /// Points with the middle and the spread of the overlap, in the source's frame and in the target's.
    anchors: [Match; 6],
    weight: f64,
}

impl Edge {
    /// `overlap` are the centres, in the source's frame, of patches of this `radius` that both scans hold. Each adds
    /// 1 to the edge's weight.
    pub(crate) fn new(
        scans: [usize; 2],
        pose: Pose,
        overlap: impl Iterator<Item = Vector> + Clone,
        radius: f64,
    ) -> Self {
        let weight = overlap.clone().count() as f64;
        let centre = overlap.clone().sum::<Vector>() / weight;
        let scatter: Matrix3<f64> =
            overlap.map(|point| (point - centre) * (point - centre).transpose()).sum();
        let spread = (scatter / weight).symmetric_eigen();
        let anchors = std::array::from_fn(|index| {
            let reach = (3.0 * spread.eigenvalues[index / 2] + radius * radius).sqrt();
            let point = centre + spread.eigenvectors.column(index / 2) * reach * [1.0, -1.0][index % 2];
            [point, moved(&pose, point)]
        });
        Self { scans, pose, anchors, weight }
    }

    /// The RMS gap in the overlap, when each scan has the pose that `pose_of` gives it.
    fn gap(&self, pose_of: impl Fn(usize) -> Pose) -> f64 {
        let [ours, theirs] = self.scans.map(pose_of);
        let squared =
            |[source, target]: &Match| (moved(&ours, *source) - moved(&theirs, *target)).norm_squared();
        (self.anchors.iter().map(squared).sum::<f64>() / self.anchors.len() as f64).sqrt()
    }
}

pub(crate) struct Limits {
    /// An edge agrees with two poses if its gap is smaller.
    pub(crate) gap: f64,
    /// Two groups are joined only if edges of this much weight agree.
    pub(crate) weight: f64,
}

pub(crate) struct Solution {
    /// Of the scans of the largest group, into the frame of its first scan.
    pub(crate) poses: Vec<Option<Pose>>,
    /// The edges that agree with those poses.
    pub(crate) agreeing: usize,
}

struct Graph<'a> {
    /// The heaviest first.
    edges: &'a [Edge],
    limits: Limits,
    /// Of each scan, into its group's frame.
    poses: Vec<Pose>,
    /// Of each scan: the first scan of its group.
    groups: Vec<usize>,
}

pub(crate) fn solve(scans: usize, mut edges: Vec<Edge>, limits: Limits) -> Solution {
    edges.sort_unstable_by(|a, b| b.weight.total_cmp(&a.weight).then(a.scans.cmp(&b.scans)));
    let mut graph =
        Graph { edges: &edges, limits, poses: vec![Pose::identity(); scans], groups: (0..scans).collect() };
    while let Some(([staying, moving], motion)) = graph.best_join() {
        for scan in 0..scans {
            if graph.groups[scan] == moving {
                (graph.poses[scan], graph.groups[scan]) = (motion * graph.poses[scan], staying);
            }
        }
        graph.relax(staying, SWEEPS[0]);
    }
    let size = |group: &usize| graph.groups.iter().filter(|&other| other == group).count();
    let first = (0..scans).rev().max_by_key(size).expect("there is a scan");
    graph.relax(first, SWEEPS[1]);
    let back = graph.poses[first].inverse();
    let pose = |scan: usize| if scan == first { Pose::identity() } else { back * graph.poses[scan] };
    Solution {
        poses: (0..scans).map(|scan| (graph.groups[scan] == first).then(|| pose(scan))).collect(),
        agreeing: graph.agreeing(first).count(),
    }
}

impl Graph<'_> {
    /// Two groups, and the motion that takes the later into the frame of the earlier.
    fn best_join(&self) -> Option<([usize; 2], Pose)> {
        let mut between = BTreeMap::<_, Vec<&Edge>>::new();
        for edge in self.edges {
            let [a, b] = edge.scans.map(|scan| self.groups[scan]);
            if a != b {
                between.entry([a.min(b), a.max(b)]).or_default().push(edge);
            }
        }
        let (mut best, mut most) = (None, self.limits.weight.next_down());
        for (&[staying, moving], edges) in &between {
            for proposal in edges.iter().take(PROPOSALS) {
                let [source, target] = proposal.scans;
                let forward = self.poses[target] * proposal.pose * self.poses[source].inverse();
                let motion = if self.groups[source] == moving { forward } else { forward.inverse() };
                let pose_of = |scan: usize| {
                    if self.groups[scan] == moving { motion * self.poses[scan] } else { self.poses[scan] }
                };
                let weight: f64 = edges
                    .iter()
                    .filter(|edge| edge.gap(pose_of) < self.limits.gap)
                    .map(|edge| edge.weight)
                    .sum();
                if weight > most {
                    (best, most) = (Some(([staying, moving], motion)), weight);
                }
            }
        }
        best
    }

    fn agreeing(&self, group: usize) -> impl Iterator<Item = &Edge> {
        let is_within = move |edge: &&Edge| edge.scans.iter().all(|&scan| self.groups[scan] == group);
        self.edges.iter().filter(is_within).filter(|edge| edge.gap(|scan| self.poses[scan]) < self.limits.gap)
    }

    /// Fits each scan of a group in turn to where its neighbours put its anchors.
    fn relax(&mut self, group: usize, sweeps: usize) {
        let (mut poses, mut edges_of) = (self.poses.clone(), vec![Vec::new(); self.poses.len()]);
        for edge in self.agreeing(group) {
            (0..2).for_each(|side| edges_of[edge.scans[side]].push((edge, side)));
        }
        let mut matches = Vec::new();
        for _ in 0..sweeps {
            for (scan, edges) in edges_of.iter().enumerate() {
                matches.clear();
                for &(edge, side) in edges {
                    // Cauchy's weight, since a pair that has slid along a wall may still be within the limit.
                    let weight =
                        edge.weight / (1.0 + (4.0 * edge.gap(|scan| poses[scan]) / self.limits.gap).powi(2));
                    let other = poses[edge.scans[1 - side]];
                    matches.extend(
                        edge.anchors.map(|anchor| ([anchor[side], moved(&other, anchor[1 - side])], weight)),
                    );
                }
                if let Some(pose) = weighted_fit(matches.iter().copied(), Freedom::Rigid) {
                    poses[scan] = pose;
                }
            }
        }
        self.poses = poses;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::uniform;

    const LIMITS: Limits = Limits { gap: 0.25, weight: 30.0 };

    fn vectors(seed: u64, count: usize) -> Vec<Vector> {
        uniform(seed, 3 * count)
            .chunks(3)
            .map(|point| Vector::from_fn(|axis, _| point[axis].into()))
            .collect()
    }

    fn edge(scans: [usize; 2], pose: Pose, weight: usize) -> Edge {
        Edge::new(scans, pose, vectors(7, weight).into_iter(), 0.5)
    }

    fn distance(a: &Pose, b: &Pose) -> f64 {
        (a.to_homogeneous() - b.to_homogeneous()).norm()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_cases(16))]

        #[test]
        fn wrong_pairs_are_outvoted_and_a_stranger_gets_no_place(seed: u64) {
            // Scan 0 is the stranger. The others form a ring in which each overlaps the next two.
            let truths: Vec<_> = vectors(seed, 22).chunks(2).map(|pair| Pose::new(pair[0] * 5.0, pair[1] * 2.0, 1.0)).collect();
            let right = |source: usize, target: usize| truths[target].inverse() * truths[source];
            let mut edges = Vec::new();
            for source in 1..11 {
                for (step, weight) in [(1, 60), (2, 40)] {
                    let target = (source + step - 1) % 10 + 1;
                    edges.push(edge([source, target], right(source, target), weight));
                }
            }
            // Heavier than the lighter right pairs.
            edges.extend([[1, 6], [9, 3]].map(|scans| edge(scans, Pose::identity(), 55)));
            edges.extend([[0, 2], [0, 7]].map(|scans| edge(scans, Pose::identity(), 20)));
            let found = solve(11, edges, LIMITS);
            prop_assert!(found.poses[0].is_none() && found.agreeing == 20);
            for scan in 1..11 {
                prop_assert!(distance(&found.poses[scan].unwrap(), &right(scan, 1)) < 1e-9);
            }
        }
    }

    #[test]
    fn the_drift_of_a_loop_is_spread_over_its_pairs() {
        // All four scans truly have one pose, and each pair errs by 0.02 in the same direction.
        let drift = Pose::new(Vector::x() * 0.02, Vector::zeros(), 1.0);
        let found = solve(4, (0..4).map(|scan| edge([scan, (scan + 1) % 4], drift, 50)).collect(), LIMITS);
        assert!(found.poses.iter().all(|pose| distance(&pose.unwrap(), &Pose::identity()) < 1e-3));
    }
}
