//! `leanburn segment`: a class for every point of a tile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use crate::cloud::{Tile, TileSurvey};
use crate::data::{Batch, Blocks, Cover, Preparation, Source};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::scan::{Facts, ScanFile};
use crate::formats::{BUFFER_BYTES, has_extension};
use crate::models::state::values;
use crate::models::{Part, Work, most_likely};
use crate::render::picture::{Frame, Panels, TopView, class_legend};
use crate::render::plot::Figure;
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::planner::Job;
use crate::size::{Bytes, counted};
use crate::system::process;
use crate::train::{Progress, RunConfig, Workload};

/// The longer side of the picture, at most.
const SIDE: usize = 1000;

#[derive(Serialize)]
pub(crate) struct Segmented {
    pub(crate) points: usize,
    /// The points of each class.
    pub(crate) classes: BTreeMap<i16, usize>,
    /// Points that keep their classes, and are not among `points`.
    pub(crate) withheld_points: usize,
    pub(crate) noise_points: usize,
    #[serde(skip)]
    pub(crate) is_las: bool,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) out: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) png: Option<PathBuf>,
}

/// Classifies tiles, one after another.
pub(super) struct Classifier<'a> {
    config: &'a RunConfig,
    blocks: &'a Blocks,
    pub(super) plan: Plan,
}

impl<'a> Classifier<'a> {
    /// With one plan that fits all these tiles. `spare` is what the caller will hold meanwhile.
    pub(super) fn plan(
        config: &'a RunConfig,
        blocks: &'a Blocks,
        surveys: &[TileSurvey],
        spare: usize,
    ) -> Result<Self> {
        surveys.iter().try_for_each(|survey| blocks.check_features(survey))?;
        if surveys.iter().any(|survey| survey.facts.is_las()) && blocks.vocabulary.classes.contains(&0) {
            log::warn!(
                "this model has a class 0, so it was not trained on LAS, and its codes mean other things there"
            );
        }
        let (covers, lean) = (
            surveys.iter().map(|survey| Cover::new(blocks, survey.clone())),
            Plan::lean(Strategy::Fused, 1, 1),
        );
        let largest = covers.max_by_key(|cover| cover.footprint(&lean).resident).expect("there is a tile");
        let workload = Workload::new(config, &largest, Work::Infer(Part::Whole)).holding(spare);
        let plan = config.request().plan(&workload)?;
        log::info!("plan: {plan}; predicted peak {}", Bytes(workload.peak_bytes(&plan)));
        Ok(Self { config, blocks, plan })
    }

    /// Hands `take` the tile, and for each of its points the place of its class in `model.classes`. Call it
    /// on the plan's threads.
    pub(super) fn run<T>(
        &self,
        survey: TileSurvey,
        progress: &mut dyn Progress,
        take: impl FnOnce(&Tile, Vec<u16>) -> T,
    ) -> Result<T> {
        let (Self { config, blocks, plan }, path) = (self, survey.file.path.clone());
        log::info!("{}: {}", path.display(), counted(survey.facts.points, "point"));
        let (classes, mut cover) = (blocks.vocabulary.classes.len(), Cover::new(blocks, survey));
        let model = config.model.build(config.seed, Part::Whole, &config.device())?;
        let samples = cover.open(plan).and_then(|()| cover.begin(1))?;
        let mut batch = Batch::begun(&cover, samples, 1, plan, &config.device());
        let mut votes = vec![0.0; cover.tile().points.len() * classes];
        progress.start(samples, "block");
        for chunk in batch.split.chunks() {
            let logits = values(model.infer(Part::Whole, &mut batch, chunk.clone(), plan.strategy)?);
            if !logits.iter().all(|logit| logit.is_finite()) {
                return Err(super::overflow(&path));
            }
            for (sample, logits) in chunk.clone().zip(logits.chunks(logits.len() / chunk.len())) {
                cover.for_each_point(sample, |slot, point, weight| {
                    vote(
                        &logits[slot * classes..][..classes],
                        weight,
                        &mut votes[point * classes..][..classes],
                    );
                });
            }
            progress.advance(chunk.end, "");
        }
        let labels = votes.chunks(classes).map(|votes| most_likely(votes) as u16).collect();
        drop(votes);
        Ok(take(cover.tile(), labels))
    }
}

/// Adds the softmax of `logits`, times `weight`.
fn vote(logits: &[f32], weight: f32, votes: &mut [f32]) {
    let highest = logits[most_likely(logits)];
    let odds = logits.iter().map(|logit| (logit - highest).exp());
    let scale = weight / odds.clone().sum::<f32>();
    votes.iter_mut().zip(odds).for_each(|(vote, odds)| *vote += scale * odds);
}

pub(super) fn check_picture(png: &Path) -> Result<()> {
    if has_extension(png, "png") {
        Ok(())
    } else {
        Err(Error::file(png, "the picture is a PNG; end the name in .png"))
    }
}

fn blocks_of(config: &RunConfig) -> Result<&Blocks> {
    match &config.data.preparation {
        Preparation::Blocks(blocks) => Ok(blocks),
        _ => Err(Error::Usage(format!(
            "this is a {} model, which gives no classes; segment needs a pvcnn, or a unet for volumes",
            config.model.kind
        ))),
    }
}

/// Each point's class, from the place of that among the `codes`.
fn in_file_order(tile: &Tile, labels: &[u16], codes: &[i16]) -> Vec<i16> {
    let mut classes = vec![0; labels.len()];
    for (point, &label) in tile.points.iter().zip(labels) {
        classes[point.index as usize] = codes[usize::from(label)];
    }
    classes
}

/// The class of each point that the model reads, in the file's order.
pub(crate) fn in_memory(config: &RunConfig, scan: &Path) -> Result<(Vec<i16>, Facts)> {
    let blocks = blocks_of(config)?;
    let survey = blocks.survey(ScanFile::at(scan))?;
    let (facts, classifier) =
        (survey.facts.clone(), Classifier::plan(config, blocks, std::slice::from_ref(&survey), 0)?);
    let take = |tile: &Tile, labels: Vec<u16>| in_file_order(tile, &labels, &blocks.vocabulary.classes);
    Ok((classifier.plan.run(|| classifier.run(survey, &mut (), take))?, facts))
}

pub(crate) fn segment(
    config: &RunConfig,
    scan: &Path,
    out: &Path,
    png: Option<&Path>,
    progress: &mut dyn Progress,
) -> Result<Segmented> {
    let (start, blocks) = (Instant::now(), blocks_of(config)?);
    png.map_or(Ok(()), check_picture)?;
    let (file, codes) = (ScanFile::at(scan), &blocks.vocabulary.classes);
    let survey = blocks.survey(file.clone())?;
    let facts = survey.facts.clone();
    let (mut copy, picture) = (facts.create_copy(out, codes)?, png.map(AtomicFile::create).transpose()?);
    let frame = Frame { panels: [1, 1], raster: [1, 1], side: SIDE, legend_entries: codes.len() };
    let drawing = frame.bytes() + facts.points.min(SIDE * SIDE) * (TopView::PIXEL_BYTES + Frame::PIXEL_BYTES);
    let compressing = if has_extension(out, "laz") { facts.compressing_bytes } else { 0 };
    let writing = 2 * BUFFER_BYTES + facts.converting_bytes() + compressing;
    let spare = writing + if png.is_some() { drawing } else { 0 };
    let classifier = Classifier::plan(config, blocks, std::slice::from_ref(&survey), spare)?;

    let (classes, drawn) = classifier.plan.run(|| {
        classifier.run(survey, progress, |tile, labels| {
            let classes = in_file_order(tile, &labels, codes);
            (classes, png.map(|_| from_above(scan, tile, &labels, codes, facts.is_las()).to_png()))
        })
    })?;
    let drawn = drawn.transpose()?;
    file.relabel(&classes, &mut copy).and_then(|()| copy.commit())?;
    picture.into_iter().zip(drawn).try_for_each(|(file, bytes)| file.finish_with(bytes))?;
    let mut counts: BTreeMap<_, _> = codes.iter().map(|&code| (code, 0)).collect();
    classes.iter().for_each(|&class| *counts.entry(class).or_insert(0) += 1);
    Ok(Segmented {
        points: classes.len(),
        classes: counts,
        withheld_points: facts.withheld,
        noise_points: facts.noise.iter().sum(),
        is_las: facts.is_las(),
        seconds: start.elapsed().as_secs_f64(),
        peak_rss_bytes: process::peak_rss(),
        out: out.into(),
        png: png.map(Into::into),
    })
}

/// North is up, and a pixel holds about four points.
fn from_above(scan: &Path, tile: &Tile, labels: &[u16], codes: &[i16], is_las: bool) -> Panels {
    let extreme = |pick: fn(f64, f64) -> f64| {
        [0, 1].map(|axis| tile.points.iter().map(|point| point.place()[axis]).fold(f64::NAN, pick))
    };
    let (low, high) = (extreme(f64::min), extreme(f64::max));
    let extent = [0, 1].map(|axis| (high[axis] - low[axis]).max(1.0));
    let pixel = (4.0 * extent[0] * extent[1] / labels.len() as f64)
        .sqrt()
        .max(extent[0].max(extent[1]) / SIDE as f64);
    let mut view = TopView::new(extent.map(|extent| ((extent / pixel) as usize).max(1)));
    for (point, &label) in tile.points.iter().zip(labels) {
        view.add(
            [0, 1].map(|axis| (point.place()[axis] - low[axis]) / extent[axis]),
            point.height,
            Some(label.into()),
        );
    }
    let (legend, name) =
        (class_legend(codes, is_las), scan.file_name().unwrap_or_default().to_string_lossy());
    Panels {
        title: name.into(),
        captions: vec![String::new()],
        rasters: vec![view.paint(&legend)],
        side: SIDE,
        legend,
    }
}
