//! `leanburn evaluate` on a 3DMatch scene: `cloud_bin_N.ply` fragments, and their true poses.

mod truth;

use std::collections::BTreeSet;
use std::path::Path;

use serde::Serialize;
pub(super) use truth::POSES_FILE;
use truth::{LARGEST_RMSE, TruePair};

use super::describe::{self, Describer, Description, Size};
use super::matching::{matching_bytes, mutual_matches};
use super::register::trials::{self, Trial};
use super::register::{self, Registration};
use super::store::Store;
use crate::cloud::Vector;
use crate::cloud::align::{self, Freedom, Pose};
use crate::data::Scans;
use crate::error::Result;
use crate::formats::scan::ScanFile;
use crate::random::{Key, Purpose};
use crate::train::{Progress, RunConfig};

// The benchmark's own thresholds. The distance is in metres.
const INLIER_DISTANCE: f64 = 0.10;
const LEAST_INLIER_RATIO: f64 = 0.05;

#[derive(Serialize)]
pub(crate) struct Recalls {
    pub(crate) pairs: usize,
    /// The share of pairs in which over 5% of the mutual matches are right.
    pub(crate) recall: f64,
    pub(crate) inlier_ratio: f64,
    /// The share of pairs that RANSAC alone aligns.
    pub(crate) registration_recall: f64,
    #[serde(flatten)]
    pub(crate) benchmark: Option<Benchmark>,
}

/// What all of `register` makes of the pairs that the papers count.
#[derive(Serialize)]
pub(crate) struct Benchmark {
    pub(crate) benchmark_pairs: usize,
    /// A refusal is a miss.
    pub(crate) benchmark_recall: f64,
    /// The pairs that were not refused, and are not recalled.
    pub(crate) wrong_poses: usize,
}

/// A pair that the benchmark counts, ready for `register`.
type Counted<'a> = (&'a TruePair, Registration<'static>, Vec<Trial>);

/// The inlier ratio, and whether the pair was aligned.
fn score(source: &Description, target: &Description, truth: &Pose, key: Key) -> (f64, bool) {
    let matches = mutual_matches(source, target, usize::MAX);
    let is_shared = |point: &&Vector| {
        let point = align::moved(truth, **point);
        target.keypoints.iter().any(|other| (other - point).norm_squared() < INLIER_DISTANCE.powi(2))
    };
    let is_aligned = |found: Pose| {
        let errors: Vec<_> = source
            .keypoints
            .iter()
            .filter(is_shared)
            .map(|&point| (align::moved(&found, point) - align::moved(truth, point)).norm_squared())
            .collect();
        errors.iter().sum::<f64>() < errors.len() as f64 * LARGEST_RMSE.powi(2)
    };
    let ratio = align::inliers(truth, &matches, INLIER_DISTANCE).count() as f64 / matches.len() as f64;
    (ratio, align::ransac(&matches, INLIER_DISTANCE, key, Freedom::Rigid).is_some_and(is_aligned))
}

/// The true poses are in the folder `truths`.
pub(super) fn recalls(
    config: &RunConfig,
    [scene, truths]: [&Path; 2],
    keypoints: usize,
    progress: &mut dyn Progress,
) -> Result<Recalls> {
    let (geometry, pairs) = (describe::geometry(config)?, truth::read(truths)?);
    let numbers: Vec<_> =
        pairs.iter().flat_map(|pair| pair.fragments).collect::<BTreeSet<_>>().into_iter().collect();
    let path = |number: usize| scene.join(format!("cloud_bin_{number}.ply"));
    let scans = describe::survey(
        config,
        geometry,
        numbers.iter().map(|&number| ScanFile::at(&path(number))),
        keypoints,
    )?;
    let mut counted = Vec::new();
    for pair in pairs.iter().filter(|pair| pair.information.is_some()) {
        let task = Registration { scans: pair.fragments.map(path), keypoints, out: None, png: None };
        let trials =
            trials::list(config, geometry, &task.scans.each_ref().map(|path| ScanFile::at(path)), keypoints)?;
        counted.push((pair, task, trials));
    }
    let mut planned = register::scans_of(counted.iter().flat_map(|(.., trials)| trials));
    planned.extend(scans.iter().map(Scans::unprepared));
    let describer = Describer::plan(config, &planned, |size| {
        let searches = counted.iter().map(|(.., trials)| register::search_bytes(config, trials, size, 0));
        searches.fold(size.bytes() + matching_bytes(size, config.request().most_threads()), usize::max)
            + size_of_val(&pairs[..])
    })?;
    drop(planned);

    let width = describer.width;
    let mut store = Store::new(width, scans.len() * Size { keypoints, width }.bytes())?;
    describer.plan.run(|| {
        progress.start(scans.len(), "fragment");
        for (scan, done) in scans.into_iter().zip(1..) {
            store.push(&describer.run(scan, &mut ())?.0, None)?;
            progress.advance(done, "");
        }
        let mut sums = [0.0; 3];
        for TruePair { fragments, pose, .. } in &pairs {
            crate::system::interrupt::check()?;
            let [source, target] =
                fragments.map(|number| store.description(numbers.partition_point(|&other| other < number)));
            let (ratio, is_aligned) =
                score(&source?, &target?, pose, Key::new(config.seed, Purpose::Triples));
            sums = [
                sums[0] + f64::from(ratio > LEAST_INLIER_RATIO),
                sums[1] + ratio,
                sums[2] + f64::from(is_aligned),
            ];
        }
        let [recall, inlier_ratio, registration_recall] = sums.map(|sum| sum / pairs.len() as f64);
        let benchmark = (!counted.is_empty())
            .then(|| benchmark(&describer, config.seed, counted, progress))
            .transpose()?;
        Ok(Recalls { pairs: pairs.len(), recall, inlier_ratio, registration_recall, benchmark })
    })
}

fn benchmark(
    describer: &Describer,
    seed: u64,
    counted: Vec<Counted>,
    progress: &mut dyn Progress,
) -> Result<Benchmark> {
    let (pairs, mut recalled, mut wrong_poses) = (counted.len(), 0u32, 0);
    progress.start(pairs, "pair");
    for ((pair, task, trials), done) in counted.into_iter().zip(1..) {
        match task.pose(describer, seed, trials)? {
            Some(found) if pair.is_recalled(&found) => recalled += 1,
            Some(_) => wrong_poses += 1,
            None => {}
        }
        progress.advance(done, "");
    }
    Ok(Benchmark {
        benchmark_pairs: pairs,
        benchmark_recall: f64::from(recalled) / pairs as f64,
        wrong_poses,
    })
}
