//! `leanburn merge`: many scans into one, by aligning every pair of them.

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use super::describe::{self, Describer, Size};
use super::matching::{matching_bytes, mutual_matches};
use super::register::fit::Pair;
use super::register::picture::View;
use super::register::{stored_transform, trials};
use super::store::Store;
use crate::cloud::align::{self, Pose};
use crate::cloud::pose_graph::{self, Edge, Limits, Solution};
use crate::cloud::{Geometry, Scale, Vector};
use crate::data::Scans;
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::scan::{MergedCopy, Motion, ScanFile, Units};
use crate::render::picture::{Frame, Panels, class_legend};
use crate::render::plot::{Figure, short};
use crate::size::counted;
use crate::system::{interrupt, process};
use crate::train::{Progress, RunConfig};

/// The time grows with the square of the scans.
const MOST_SCANS: usize = 500;
const POSES_FORMAT: u32 = 1;
/// A pair agrees with the poses if they leave its overlap within this share of a patch's radius.
const LARGEST_GAP: f64 = 0.5;
/// Two groups of scans are joined only if the pairs that agree on it have so many inliers together.
const FEWEST_INLIERS: f64 = 30.0;
const SIDE: usize = 900;
const DRAWN_POINTS: usize = 200_000;
/// Of a scan's name in the legend.
const LONGEST_NAME: usize = 18;

/// The poses file, which is also part of the report.
#[derive(Serialize)]
pub(crate) struct Poses {
    format: u32,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) scans: Vec<PathBuf>,
    /// From each scan's stored coordinates to those of the first scan that found a place, row by row.
    pub(crate) transforms: Vec<Option<[[f64; 4]; 4]>>,
}

#[derive(Serialize)]
pub(crate) struct Merged {
    #[serde(flatten)]
    pub(crate) placed: Poses,
    /// The pairs that align by themselves.
    pub(crate) aligned_pairs: usize,
    /// Those of them that agree with the poses.
    pub(crate) agreeing_pairs: usize,
    pub(crate) points: usize,
    /// That of the patches.
    pub(crate) radius: f64,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    #[serde(flatten)]
    pub(crate) outputs: Outputs,
}

#[derive(Clone, Serialize)]
pub(crate) struct Outputs {
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) out: PathBuf,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) poses: PathBuf,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) png: PathBuf,
}

impl Outputs {
    /// The poses and the picture lie beside the cloud unless they are named.
    pub(crate) fn new(out: PathBuf, poses: Option<PathBuf>, png: Option<PathBuf>) -> Self {
        let poses = poses.unwrap_or_else(|| out.with_extension("poses.json"));
        Self { png: png.unwrap_or_else(|| out.with_extension("png")), poses, out }
    }
}

/// One way to prepare all scans.
struct Trial {
    scans: Vec<Scans>,
    radius: f64,
    /// What sets it apart from the first trial.
    change: String,
}

/// What a [`Trial`] gave.
struct Attempt {
    solution: Solution,
    aligned_pairs: usize,
    radius: f64,
    picture: Vec<u8>,
}

impl Attempt {
    fn placed(&self) -> usize {
        self.solution.poses.iter().flatten().count()
    }
}

/// Of the scans in the config's `data.path`.
pub(crate) fn merge(
    config: &RunConfig,
    outputs: &Outputs,
    keypoints: usize,
    progress: &mut dyn Progress,
) -> Result<Merged> {
    let (start, geometry) = (Instant::now(), describe::geometry(config)?);
    super::segment::check_picture(&outputs.png)?;
    let files: Vec<_> = config.data.scan_files()?.into_iter().flatten().collect();
    if !(2..=MOST_SCANS).contains(&files.len()) {
        let found = counted(files.len(), "scan");
        return Err(Error::Usage(format!(
            "merge takes from 2 to {MOST_SCANS} scans, and found {found}; merge more than that in groups"
        )));
    }
    // A scan that states no units is likeliest to have those of the first that does.
    let stated = files.iter().map(ScanFile::stated_units).collect::<Result<Vec<_>>>()?;
    let usual = stated.iter().flatten().next().copied().unwrap_or_default();
    let units: Vec<Units> = stated.iter().map(|units| units.unwrap_or(usual)).collect();
    let copy = MergedCopy::create(&files, &outputs.out)?;
    let (poses_file, picture) = (AtomicFile::create(&outputs.poses)?, AtomicFile::create(&outputs.png)?);

    let files: Vec<_> = files.iter().zip(&units).map(|(file, &units)| file.in_units(units)).collect();
    let trials = list_trials(config, geometry, &files, keypoints)?;
    let describer = plan(config, &trials, copy.bytes)?;
    let found = describer.plan.run(|| search(&describer, &files, trials, progress));
    let found = files.iter().try_for_each(ScanFile::check_unchanged).and(found)?;

    let first = found.solution.poses.iter().position(Option::is_some).expect("two scans have a place");
    let mut motions = Vec::with_capacity(files.len());
    for ((pose, file), &own) in found.solution.poses.iter().zip(&files).zip(&units) {
        if pose.is_none() {
            log::warn!("{}: it found no place among the other scans, and is left out", file.path.display());
        }
        motions.push(pose.map(|pose| Motion {
            transform: stored_transform(&pose, [own, units[first]]),
            rotation: pose.isometry.rotation.to_rotation_matrix().into_inner(),
            system: None,
        }));
    }
    let placed = Poses {
        format: POSES_FORMAT,
        scans: files.iter().map(|file| file.path.clone()).collect(),
        transforms: motions
            .iter()
            .map(|motion| Some(motion.as_ref()?.transform.transpose().into()))
            .collect(),
    };
    let points = copy.write(motions, files[first].coordinate_system()?)?;
    poses_file.finish_with(serde_json::to_string_pretty(&placed).expect("plain data") + "\n")?;
    picture.finish_with(found.picture)?;
    Ok(Merged {
        placed,
        aligned_pairs: found.aligned_pairs,
        agreeing_pairs: found.solution.agreeing,
        points,
        radius: found.radius,
        seconds: start.elapsed().as_secs_f64(),
        peak_rss_bytes: process::peak_rss(),
        outputs: outputs.clone(),
    })
}

/// The likeliest first, as in `register`.
fn list_trials(
    config: &RunConfig,
    geometry: Geometry,
    files: &[ScanFile],
    keypoints: usize,
) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for geometry in [Some(geometry), trials::rescaled(geometry, Scale::of(&files[0])?)].into_iter().flatten()
    {
        let (scans, radius) =
            (describe::survey(config, geometry, files.iter().cloned(), keypoints)?, geometry.radius);
        trials.push(Trial { scans, radius, change: format!("data.radius = {}", short(radius)) });
    }
    // A scan that was moved has left its sensor behind.
    for index in (0..trials.len()).filter(|_| geometry.sensor.is_none()) {
        let Trial { scans, radius, change } = &trials[index];
        let scans = scans.iter().map(|scan| scan.unprepared().facing_the_middle()).collect();
        trials.push(Trial {
            scans,
            radius: *radius,
            change: format!("{change} and each scan's middle as its data.sensor"),
        });
    }
    Ok(trials)
}

fn frame(scans: usize) -> Frame {
    Frame { panels: [1, 1], raster: [SIDE; 2], side: SIDE, legend_entries: scans }
}

/// One plan for all `trials`, and for then `writing` the merged cloud.
fn plan<'c>(config: &'c RunConfig, trials: &[Trial], writing: usize) -> Result<Describer<'c>> {
    let scans: Vec<_> = trials.iter().flat_map(|trial| &trial.scans).map(Scans::unprepared).collect();
    let most = |of: fn(&Scans) -> usize| scans.iter().map(of).max().unwrap_or(0);
    let (count, cloud) = (trials[0].scans.len(), most(|scan| describe::footprint(scan).resident));
    // The graph lists each edge at both of its scans.
    let edges = count * (count - 1) / 2 * (size_of::<Edge>() + 64);
    let drawn = DRAWN_POINTS.min(count * most(Scans::most_points));
    let drawing = frame(count).bytes() + drawn * (size_of::<(Vector, usize)>() + 2 * size_of::<f64>());
    Describer::plan(config, &scans, |size| {
        let matching = matching_bytes(size, config.request().most_threads());
        let fitting = Pair::bytes(size.keypoints, most(Scans::most_points));
        (cloud + size.bytes() + matching.max(fitting) + edges).max(drawing) + writing
    })
}

/// The first trial that places over half of the scans, or else the one that places most.
fn search(
    describer: &Describer,
    files: &[ScanFile],
    trials: Vec<Trial>,
    progress: &mut dyn Progress,
) -> Result<Attempt> {
    let (mut best, mut refusal) = (None::<Attempt>, None);
    for (index, trial) in trials.into_iter().enumerate() {
        if index > 0 {
            log::info!("too few scans have a place; trying with {}", trial.change);
        }
        match attempt(describer, files, trial, progress) {
            Ok(found) if 2 * found.placed() > files.len() => return Ok(found),
            Ok(found) if best.as_ref().is_none_or(|best| found.placed() > best.placed()) => {
                best = Some(found)
            }
            Ok(_) => {}
            // A scan has no patches at this radius.
            Err(error @ Error::File { .. }) => refusal = refusal.or(Some(error)),
            Err(other) => return Err(other),
        }
    }
    match (best, refusal) {
        (Some(best), _) if best.placed() > 1 => Ok(best),
        (None, Some(refusal)) => Err(refusal),
        _ => Err(Error::Failed(
            "found no alignment of any two scans; register says why for a pair that should overlap".into(),
        )),
    }
}

fn attempt(
    describer: &Describer,
    files: &[ScanFile],
    trial: Trial,
    progress: &mut dyn Progress,
) -> Result<Attempt> {
    let (Trial { scans, radius, .. }, count, width) = (trial, files.len(), describer.width);
    let bytes = |scan: &Scans| {
        Size { keypoints: scan.keypoints(), width }.bytes() + describe::footprint(scan).resident
    };
    let mut store = Store::new(width, scans.iter().map(bytes).sum())?;
    progress.start(count, "scan");
    for (scan, done) in scans.into_iter().zip(1..) {
        let (description, cloud) = describer.run(scan, &mut ())?;
        store.push(&description, Some(&cloud))?;
        progress.advance(done, "");
    }
    let edges = align_pairs(&store, count, radius, progress)?;
    let aligned_pairs = edges.len();
    let solution =
        pose_graph::solve(count, edges, Limits { gap: LARGEST_GAP * radius, weight: FEWEST_INLIERS });
    let picture = draw(&store, files, &solution.poses)?.to_png()?;
    Ok(Attempt { solution, aligned_pairs, radius, picture })
}

/// An edge for each pair whose alignment is to be believed.
fn align_pairs(store: &Store, scans: usize, radius: f64, progress: &mut dyn Progress) -> Result<Vec<Edge>> {
    let (pairs, mut done) = (scans * (scans - 1) / 2, 0);
    let mut edges = Vec::with_capacity(pairs);
    progress.start(pairs, "pair");
    for target in 0..scans {
        let (theirs, fixed) = (store.description(target)?, store.cloud(target)?);
        for source in target + 1..scans {
            interrupt::check()?;
            let (matches, moving) =
                (mutual_matches(&store.description(source)?, &theirs, usize::MAX), store.cloud(source)?);
            let pair = Pair { clouds: [&moving, &fixed], matches, radius };
            let fit = pair.rigid();
            if fit.doubt().is_none() {
                edges.push(Edge::new(
                    [source, target],
                    fit.pose,
                    pair.inliers(&fit.pose).map(|pair| pair[0]),
                    radius,
                ));
            }
            done += 1;
            progress.advance(done, "");
        }
    }
    Ok(edges)
}

/// The scans that have a place, each in its colour.
fn draw(store: &Store, files: &[ScanFile], poses: &[Option<Pose>]) -> Result<Panels> {
    let placed: Vec<_> = poses.iter().enumerate().filter_map(|(scan, pose)| Some((scan, (*pose)?))).collect();
    let mut legend = class_legend(&vec![0; placed.len()], false);
    let mut points = Vec::with_capacity(DRAWN_POINTS);
    for (entry, (scan, pose)) in placed.iter().enumerate() {
        legend[entry].0 = legend_name(&files[*scan].path);
        let cloud = store.cloud(*scan)?;
        points.extend(
            cloud.spread(DRAWN_POINTS / placed.len()).map(|point| (align::moved(pose, point), entry)),
        );
    }
    let view = View::of(points.iter().map(|&(point, _)| point));
    let reach = view.reach(points.iter().map(|&(point, _)| point));
    Ok(Panels {
        title: format!("{} of {} merged", placed.len(), counted(files.len(), "scan")),
        captions: vec![String::new()],
        rasters: vec![view.draw(points.iter().map(|&(point, entry)| (point, legend[entry].1)), reach, SIDE)],
        side: SIDE,
        legend,
        scale: Some(crate::render::scale::Scale::Length(2.0 * reach / SIDE as f64, false)),
    })
}

/// The end of the file's name, where scans differ.
fn legend_name(path: &Path) -> String {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    name.chars().skip(name.chars().count().saturating_sub(LONGEST_NAME)).collect()
}
