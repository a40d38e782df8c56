//! Point-to-plane ICP, and how well two surfaces then lie on each other.

use nalgebra::{Matrix3, SMatrix, SVector, Translation3};
use rayon::prelude::*;

use super::align::{Freedom, Pose, moved};
use super::{Cloud, Vector};

const MOST_ROUNDS: usize = 15;
/// A round that moves the points by less than this share of the reach, along the normals, is the last at that reach.
const SETTLED: f64 = 2e-3;

#[derive(Clone, Copy)]
pub(crate) enum Effort {
    /// Enough to tell one rough pose from another.
    Coarse,
    /// For a pose that has had the coarse rounds.
    Fine,
}

impl Effort {
    /// Of the source.
    fn points(self) -> usize {
        [2_000, 20_000][self as usize]
    }

    /// The shares of the reach within which pairs are sought, in turn.
    fn reaches(self) -> &'static [f64] {
        [&[1.0, 0.7, 0.5][..], &[0.5]][self as usize]
    }
}

/// The peak of [`refine`], or of [`agreement`], for a source of so many points.
pub(crate) fn bytes(points: usize) -> usize {
    points.min(Effort::Fine.points()) * 128
}

/// Source points under `pose`, each with its offset from the nearest target point within `reach`, and that one's normal.
fn pairs([source, target]: [&Cloud; 2], pose: &Pose, reach: f64, effort: Effort) -> Vec<Option<[Vector; 3]>> {
    let pair = |node: &super::Node| {
        let point = moved(pose, node.position);
        target
            .tree
            .closest(point, reach)
            .map(|place| [point, point - target.position(place), target.normal(place)])
    };
    source.tree.nodes().par_iter().step_by(source.points().div_ceil(effort.points())).map(pair).collect()
}

/// `clouds` are the source and the target.
pub(crate) fn refine(
    clouds: [&Cloud; 2],
    mut pose: Pose,
    reach: f64,
    freedom: Freedom,
    effort: Effort,
) -> Pose {
    for reach in effort.reaches().iter().map(|share| share * reach) {
        for _ in 0..MOST_ROUNDS {
            let Some((motion, distance)) = step(&pairs(clouds, &pose, reach, effort), reach, freedom) else {
                return pose;
            };
            pose = motion * pose;
            if distance < SETTLED {
                break;
            }
        }
    }
    pose
}

/// One Gauss-Newton step, and how far it moves the points along the normals, as a share of the `reach`.
fn step(pairs: &[Option<[Vector; 3]>], reach: f64, freedom: Freedom) -> Option<(Pose, f64)> {
    let [pivot, ..] = pairs.iter().flatten().next()?;
    // The unknowns are a turn, a shift, and the logarithm of a scale.
    let (mut normal_matrix, mut slope) = (SMatrix::<f64, 7, 7>::zeros(), SVector::<f64, 7>::zeros());
    let mut total = 0.0;
    for [point, gap, normal] in pairs.iter().flatten() {
        // In units of the reach, so that turning and shifting weigh alike at any scale.
        let (arm, error) = ((point - pivot) / reach, gap.dot(normal) / reach);
        let growing = if freedom == Freedom::Scaled { arm.dot(normal) } else { 0.0 };
        let row = SVector::<f64, 7>::from_iterator(
            arm.cross(normal).iter().chain(normal).copied().chain([growing]),
        );
        let weight = (1.0 + 16.0 * error * error).powi(-2);
        normal_matrix += row * row.transpose() * weight;
        slope -= row * error * weight;
        total += weight;
    }
    // What the surfaces leave free stays as the keypoints put it.
    let step = (normal_matrix + SMatrix::<f64, 7, 7>::identity()).cholesky()?.solve(&slope);
    let growth = step[6].clamp(-0.01, 0.01).exp();
    let turn = Pose::new(step.fixed_rows::<3>(3) * reach, step.fixed_rows::<3>(0).into(), growth);
    Some((Translation3::from(*pivot) * turn * Translation3::from(-pivot), (step.dot(&slope) / total).sqrt()))
}

/// How well two surfaces lie on each other.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Agreement {
    /// The share of the source that lies within half the reach of the target.
    pub(crate) overlap: f64,
    /// Of those points, from the target's surface.
    pub(crate) rmse: f64,
    /// Of the points that lie within twice the reach and over the target's surface, the share that lies on it.
    pub(crate) crispness: f64,
    /// The least share of the overlap's normals along any direction: 0 where the scans could slide, up to a third.
    pub(crate) grip: f64,
}

pub(crate) fn agreement(clouds: [&Cloud; 2], pose: &Pose, reach: f64, effort: Effort) -> Agreement {
    let pairs = pairs(clouds, pose, 2.0 * reach, effort);
    let near = pairs.iter().flatten().filter(|[_, gap, _]| gap.norm() < reach / 2.0);
    let heights = pairs
        .iter()
        .flatten()
        .filter(|[_, gap, normal]| gap.cross(normal).norm() < reach / 2.0)
        .map(|[_, gap, normal]| gap.dot(normal).abs());
    let count = near.clone().count().max(1) as f64;
    let normals: Matrix3<f64> = near.clone().map(|[.., normal]| normal * normal.transpose()).sum();
    Agreement {
        overlap: near.clone().count() as f64 / pairs.len() as f64,
        rmse: (near.map(|[_, gap, normal]| gap.dot(normal).powi(2)).sum::<f64>() / count).sqrt(),
        crispness: heights.clone().filter(|&height| height < reach / 4.0).count() as f64
            / heights.count().max(1) as f64,
        grip: normals.symmetric_eigenvalues().min() / count,
    }
}
