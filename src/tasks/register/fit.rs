//! A pose between two described scans, and whether it is to be believed.

use crate::cloud::align::{self, Freedom, Match, Pose};
use crate::cloud::icp::{self, Agreement, Effort};
use crate::cloud::{Cloud, consensus, sight};
use crate::random::Key;

/// A match agrees with a pose within this share of a patch's radius.
const TOLERANCE: f64 = 0.25;
/// The poses that are tried on the surfaces.
const CANDIDATES: usize = 4;
// Below any of these, an alignment is taken for chance.
const FEWEST_INLIERS: usize = 15;
const LEAST_OVERLAP: f64 = 0.1;
const LEAST_CRISPNESS: f64 = 0.7;
const LEAST_GRIP: f64 = 0.01;
// A pose that has fewer inliers and less crispness than these may block only this share of either sensor's view. A
// better pose is not held to that, since a scan's sensor is often a guess.
const SURE_INLIERS: usize = 50;
const SURE_CRISPNESS: f64 = 0.93;
const MOST_BLOCKING: f64 = 0.04;
// A pose with this overlap and crispness may block more, since people and chairs move between scans.
const GOOD_OVERLAP: f64 = 0.55;
const GOOD_CRISPNESS: f64 = 0.85;
const MOST_BLOCKING_IF_GOOD: f64 = 0.12;
/// A pose with so many times the inliers of any other has no rival.
const CLEAR_LEAD: usize = 2;
/// Scans whose scales differ by a smaller share are taken to be alike.
pub(super) const LEAST_SCALING: f64 = 0.01;
/// A scale is believed if it betters a rigid pose's error or overlap by this factor, and worsens neither by as
/// much. A room's corner fits about as well at any scale, and drift alone gives fused depth scans 0.88.
const CLEAR_GAIN: f64 = 0.85;

pub(in crate::tasks) struct Fit {
    pub(in crate::tasks) pose: Pose,
    pub(super) matches: usize,
    pub(in crate::tasks) inliers: usize,
    pub(super) agreement: Agreement,
    /// See [`sight::blocking`]. It is measured only where it could decide.
    blocking: Option<f64>,
    /// Whether far fewer matches agree with any other pose.
    is_unrivalled: bool,
}

impl Fit {
    /// Why it is not to be believed.
    pub(in crate::tasks) fn doubt(&self) -> Option<String> {
        let Agreement { overlap, crispness, grip, .. } = self.agreement;
        let is_good = overlap >= GOOD_OVERLAP && crispness >= GOOD_CRISPNESS;
        let most_blocking = if is_good { MOST_BLOCKING_IF_GOOD } else { MOST_BLOCKING };
        Some(match () {
            () if self.inliers < FEWEST_INLIERS => {
                format!("only {} of {} matches agree on any pose", self.inliers, self.matches)
            }
            () if overlap < LEAST_OVERLAP => {
                format!("the best pose puts only {:.0}% of the source on the target", 100.0 * overlap)
            }
            () if crispness < LEAST_CRISPNESS => format!(
                "at the best pose {:.0}% of the nearby surfaces miss each other",
                100.0 * (1.0 - crispness)
            ),
            () if grip < LEAST_GRIP => {
                "at the best pose they share only surfaces that could slide along each other".into()
            }
            () if self.blocking.is_some_and(|share| share > most_blocking) => {
                "at the best pose one scan stands in space that the other's sensor saw through".into()
            }
            () => return None,
        })
    }

    /// Whether more keypoints could hardly change it.
    pub(super) fn is_clear(&self) -> bool {
        self.is_unrivalled && self.doubt().is_none()
    }
}

pub(in crate::tasks) struct Pair<'a> {
    /// The source, then the target.
    pub(in crate::tasks) clouds: [&'a Cloud; 2],
    pub(in crate::tasks) matches: Vec<Match>,
    /// Of the patches.
    pub(in crate::tasks) radius: f64,
}

impl Pair<'_> {
    /// The peak of fitting, for so many keypoints and points of the source.
    pub(in crate::tasks) fn bytes(keypoints: usize, points: usize) -> usize {
        keypoints * size_of::<Match>() + consensus::bytes(keypoints).max(icp::bytes(points)).max(sight::BYTES)
    }

    pub(in crate::tasks) fn inliers<'a>(&'a self, pose: &'a Pose) -> impl Iterator<Item = &'a Match> + Clone {
        align::inliers(pose, &self.matches, TOLERANCE * self.radius)
    }

    fn measured(&self, pose: Pose, effort: Effort) -> Fit {
        let (tolerance, inliers) = (TOLERANCE * self.radius, self.inliers(&pose).count());
        let agreement = icp::agreement(self.clouds, &pose, tolerance, effort);
        let mut fit = Fit {
            pose,
            matches: self.matches.len(),
            inliers,
            agreement,
            blocking: None,
            is_unrivalled: false,
        };
        if fit.doubt().is_none() && inliers < SURE_INLIERS && agreement.crispness < SURE_CRISPNESS {
            fit.blocking = Some(sight::blocking(self.clouds, &pose, tolerance));
        }
        fit
    }

    fn refined(&self, pose: Pose, freedom: Freedom, effort: Effort) -> Fit {
        self.measured(icp::refine(self.clouds, pose, TOLERANCE * self.radius, freedom, effort), effort)
    }

    /// Of the poses that most matches agree with, the best that the surfaces bear out.
    pub(in crate::tasks) fn rigid(&self) -> Fit {
        let poses = consensus::poses(&self.matches, TOLERANCE * self.radius, CANDIDATES);
        let counts: Vec<_> = poses.iter().map(|pose| self.inliers(pose).count()).collect();
        let mut best: Option<Fit> = None;
        for (index, &pose) in
            poses.iter().enumerate().filter(|&(index, _)| 2 * counts[index] >= FEWEST_INLIERS)
        {
            let mut fit = self.refined(pose, Freedom::Rigid, Effort::Coarse);
            fit.is_unrivalled =
                (0..poses.len()).all(|other| other == index || CLEAR_LEAD * counts[other] <= fit.inliers);
            let merit = |fit: &Fit| (fit.doubt().is_none(), fit.inliers);
            let is_clear = fit.is_clear();
            if best.as_ref().is_none_or(|best| merit(&fit) > merit(best)) {
                best = Some(fit);
            }
            if is_clear {
                break;
            }
        }
        match best {
            Some(fit) if fit.doubt().is_none() => Fit {
                is_unrivalled: fit.is_unrivalled,
                ..self.refined(fit.pose, Freedom::Rigid, Effort::Fine)
            },
            Some(fit) => fit,
            None => self.measured(poses.first().copied().unwrap_or(Pose::identity()), Effort::Coarse),
        }
    }

    /// The factor that the source needs, if it fits clearly better at another scale than by the `rigid` pose.
    pub(super) fn scale(&self, rigid: &Fit, key: Key) -> Option<f64> {
        let rough = match rigid.is_clear() {
            true => rigid.pose,
            false => align::ransac(&self.matches, TOLERANCE * self.radius, key, Freedom::Scaled)?,
        };
        let coarse = self.refined(rough, Freedom::Scaled, Effort::Coarse).pose;
        let scaled = self.refined(coarse, Freedom::Scaled, Effort::Fine);
        let (ours, theirs, scale) = (scaled.agreement, rigid.agreement, scaled.pose.scaling());
        let (error, misses) = (ours.rmse / theirs.rmse, theirs.overlap / ours.overlap);
        let is_better =
            rigid.doubt().is_some() || error.min(misses) < CLEAR_GAIN && error.max(misses) < 1.0 / CLEAR_GAIN;
        (scaled.doubt().is_none() && is_better && (scale - 1.0).abs() > LEAST_SCALING).then_some(scale)
    }
}
