//! `leanburn register`: the rigid motion that puts one scan on another.

pub(super) mod fit;
pub(super) mod picture;
pub(super) mod trials;

use std::path::{Path, PathBuf};
use std::time::Instant;

use fit::{Fit, Pair};
use nalgebra::Matrix4;
use serde::Serialize;
use trials::Trial;

use super::describe::{self, Describer, Size};
use super::matching::{matching_bytes, mutual_matches};
use crate::cloud::align::Pose;
use crate::cloud::icp::Agreement;
use crate::data::Scans;
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::scan::{Motion, MovedCopy, ScanFile, Units};
use crate::random::{Key, Purpose};
use crate::render::plot::{Figure, short};
use crate::system::process;
use crate::train::{Progress, RunConfig};

/// An easy pair is aligned from a quarter of the keypoints or from half, if that leaves so many.
const FEWEST_KEYPOINTS: usize = 256;

#[derive(Serialize)]
pub(crate) struct Registered {
    /// From the source's stored coordinates to the target's, row by row.
    pub(crate) transform: [[f64; 4]; 4],
    /// If the scans differ in scale or unit, what the source's lengths must be multiplied by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) scale: Option<f64>,
    pub(crate) matches: usize,
    pub(crate) inliers: usize,
    #[serde(flatten)]
    pub(crate) agreement: Agreement,
    /// That of the patches.
    pub(crate) radius: f64,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) out: Option<PathBuf>,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) png: Option<PathBuf>,
}

/// What a [`Trial`] gave.
struct Attempt {
    fit: Fit,
    /// What the source needs to be multiplied by besides, if it then fits better.
    scale: Option<f64>,
    /// What the source and the target were converted from.
    units: [Units; 2],
    radius: f64,
    picture: Option<Vec<u8>>,
}

/// A `pose` between two scans as they were read, for their stored coordinates, which are in these units.
pub(super) fn stored_transform(pose: &Pose, [source, target]: [Units; 2]) -> Matrix4<f64> {
    let scaling = |factors: [f64; 3]| Matrix4::new_nonuniform_scaling(&factors.into());
    scaling(target.stored([1.0; 3])) * pose.to_homogeneous() * scaling(source.metres([1.0; 3]))
}

/// What one plan for all these trials must fit.
pub(super) fn scans_of<'a>(trials: impl IntoIterator<Item = &'a Trial>) -> Vec<Scans> {
    trials.into_iter().flat_map(|trial| &trial.scans).map(Scans::unprepared).collect()
}

/// What a search holds besides the target and its description, if its picture takes `drawing`.
pub(super) fn search_bytes(config: &RunConfig, trials: &[Trial], size: Size, drawing: usize) -> usize {
    let of_source =
        |bytes: fn(&Scans) -> usize| trials.iter().map(|trial| bytes(&trial.scans[0])).max().unwrap_or(0);
    let fitting = Pair::bytes(size.keypoints, of_source(Scans::most_points));
    let matching = matching_bytes(size, config.request().most_threads());
    of_source(|scan| describe::footprint(scan).resident) + size.bytes() + matching.max(fitting).max(drawing)
}

pub(crate) struct Registration<'a> {
    /// The source, then the target.
    pub(crate) scans: [PathBuf; 2],
    pub(crate) keypoints: usize,
    pub(crate) out: Option<&'a Path>,
    pub(crate) png: Option<&'a Path>,
}

impl Registration<'_> {
    pub(crate) fn run(&self, config: &RunConfig, progress: &mut dyn Progress) -> Result<Registered> {
        let (start, geometry) = (Instant::now(), describe::geometry(config)?);
        self.png.map_or(Ok(()), super::segment::check_picture)?;
        let files = self.scans.each_ref().map(|path| ScanFile::at(path));
        let copy = self.out.map(|out| MovedCopy::create(&files[0], out)).transpose()?;
        let picture = self.png.map(AtomicFile::create).transpose()?;

        let trials = trials::list(config, geometry, &files, self.keypoints)?;
        let (drawing, writing) =
            (self.png.map_or(0, |_| picture::drawing_bytes()), copy.as_ref().map_or(0, |copy| copy.bytes));
        // A compressor's small blocks come on top of the pages that the allocator keeps from the search.
        let describer = Describer::plan(config, &scans_of(&trials), |size| {
            search_bytes(config, &trials, size, drawing) + writing
        })?;
        let found = describer.plan.run(|| self.search(&describer, config.seed, trials, progress));
        let found = files.iter().try_for_each(ScanFile::check_unchanged).and(found)?;
        let ([source, target], transform) = (found.units, stored_transform(&found.fit.pose, found.units));
        if source != target {
            log::warn!(
                "the source is in {source} and the target in {target}, so the transform also converts the units"
            );
        }
        if let Some(scale) = found.scale {
            log::warn!("{}. The transform is rigid, so it fits only in part", self.differ_in_scale(scale));
        }
        if let Some(copy) = copy {
            let system =
                Some(files[1].coordinate_system()?).filter(|system| system.is_known() || source != target);
            let rotation = found.fit.pose.isometry.rotation.to_rotation_matrix().into_inner();
            copy.write(&Motion { transform, rotation, system })?;
        }
        picture.into_iter().zip(found.picture).try_for_each(|(file, bytes)| file.finish_with(bytes))?;
        Ok(Registered {
            transform: transform.transpose().into(),
            scale: (source != target || found.scale.is_some())
                .then(|| found.scale.unwrap_or(1.0) * source.horizontal / target.horizontal),
            matches: found.fit.matches,
            inliers: found.fit.inliers,
            agreement: found.fit.agreement,
            radius: found.radius,
            seconds: start.elapsed().as_secs_f64(),
            peak_rss_bytes: process::peak_rss(),
            out: self.out.map(Into::into),
            png: self.png.map(Into::into),
        })
    }

    /// The pose that the command would give, or `None` where it would refuse.
    pub(super) fn pose(&self, describer: &Describer, seed: u64, trials: Vec<Trial>) -> Result<Option<Pose>> {
        match self.search(describer, seed, trials, &mut ()) {
            Ok(found) => Ok(Some(found.fit.pose)),
            Err(Error::Failed(_)) => Ok(None),
            Err(other) => Err(other),
        }
    }

    /// The first alignment that is to be believed. Without one, the error says what the trials showed.
    fn search(
        &self,
        describer: &Describer,
        seed: u64,
        trials: Vec<Trial>,
        progress: &mut dyn Progress,
    ) -> Result<Attempt> {
        let (mut refusal, mut doubt, mut scale) = (None, None, None);
        let evident = trials.iter().find(|trial| trial.is_evident).map(|trial| trial.factor);
        for (index, trial) in trials.into_iter().enumerate() {
            let factor = trial.factor;
            if factor != 1.0 && scale.is_some() {
                break;
            }
            if index > 0 {
                log::info!("no alignment yet; trying {}", trial.change);
            }
            let attempt = match self.attempt(describer, seed, trial, progress) {
                // A scan has no patches at this radius.
                Err(error @ Error::File { .. }) => {
                    refusal.get_or_insert(error);
                    continue;
                }
                other => other?,
            };
            match attempt.fit.doubt() {
                None if factor == 1.0 => return Ok(attempt),
                None => scale = Some(factor * attempt.scale.unwrap_or(1.0)),
                Some(why) => {
                    scale = scale.or(attempt.scale.map(|scale| factor * scale));
                    doubt = doubt.or(Some(why).filter(|_| factor == 1.0));
                }
            }
        }
        let why = match (scale.filter(|scale| (scale - 1.0).abs() > fit::LEAST_SCALING), doubt) {
            (Some(scale), _) => self.differ_in_scale(scale),
            (None, _) if let Some(factor) = evident => {
                format!("going by their sizes and spacings, {}", self.differ_in_scale(factor))
            }
            (None, Some(doubt)) => format!(
                "{doubt}; check that they overlap, share their units, and have normals or their sensors at the origin; or try more --keypoints"
            ),
            (None, None) => return Err(refusal.expect("the first trial gave a doubt or a refusal")),
        };
        let [source, target] = self.scans.each_ref().map(|path| path.display());
        Err(Error::Failed(format!("found no alignment of {source} to {target}: {why}")))
    }

    fn attempt(
        &self,
        describer: &Describer,
        seed: u64,
        trial: Trial,
        progress: &mut dyn Progress,
    ) -> Result<Attempt> {
        let (units, radius, [source, target]) =
            (trial.scans.each_ref().map(Scans::units), trial.radius, trial.scans);
        let (mut source, mut target) = (describer.open(source)?, describer.open(target)?);
        let all = source.most.max(target.most);
        let mut keypoints = [4, 2]
            .into_iter()
            .map(|parts| all.div_ceil(parts))
            .find(|&count| count >= FEWEST_KEYPOINTS)
            .unwrap_or(all);
        let (fit, scale) = loop {
            describer.extend(&mut source, keypoints, progress)?;
            describer.extend(&mut target, keypoints, progress)?;
            let matches = mutual_matches(&source.description, &target.description, keypoints);
            let pair = Pair { clouds: [source.cloud(), target.cloud()], matches, radius };
            let fit = pair.rigid();
            if fit.is_clear() || keypoints >= all {
                let scale = pair.scale(&fit, Key::new(seed, Purpose::Triples));
                break (fit, scale);
            }
            keypoints *= 2;
        };
        let is_drawn = self.png.is_some() && fit.doubt().is_none();
        let picture = is_drawn
            .then(|| picture::before_and_after(source.cloud(), target.cloud(), fit.pose).to_png())
            .transpose()?;
        Ok(Attempt { fit, scale, units, radius, picture })
    }

    /// `scale` is what the source must be multiplied by.
    fn differ_in_scale(&self, scale: f64) -> String {
        let units = trials::units_apart(scale, 1.03).map_or(String::new(), |(_, [ours, theirs])| {
            format!(", as if its unit were {ours} and the target's {theirs}")
        });
        format!(
            "the scans differ in scale: {} is {} times as large as the target{units}; multiply its coordinates by {}",
            self.scans[0].display(),
            short(1.0 / scale),
            short(scale)
        )
    }
}
