//! `leanburn segment`: copies of tiles with a class for every point.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use super::classifier::{Classifier, is_built_in};
use crate::cloud::{NO_CLASS, Tile, TileSurvey, add_margins};
use crate::data::{Blocks, DataConfig, Preparation, listing_bytes};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::scan::{Facts, ScanFile};
use crate::formats::{BUFFER_BYTES, has_extension};
use crate::render::picture::{Frame, Panels, TopView, class_legend};
use crate::render::plot::Figure;
use crate::render::scale::Scale;
use crate::system::process;
use crate::train::{Progress, RunConfig};

/// The longer side of the picture, at most.
const SIDE: usize = 1000;

/// Over all tiles.
#[derive(Default, Serialize)]
pub(crate) struct Segmented {
    pub(crate) tiles: usize,
    pub(crate) points: usize,
    /// The points of each class.
    pub(crate) classes: BTreeMap<i16, usize>,
    /// Those among `points` whose class was spared.
    pub(crate) kept_points: usize,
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

/// The classes that a model leaves alone unless it is told otherwise. The built-in one knows none of LAS's above 6, and
/// its users have not chosen its classes.
pub(crate) fn spared_classes(config: &RunConfig) -> Option<RangeInclusive<i16>> {
    is_built_in(config).then_some(7..=i16::MAX)
}

/// The class of each of the tile's own points, from the place of that among the `codes`, or else what `kept` makes of
/// its old class.
fn in_file_order(
    tile: &Tile,
    labels: &[u16],
    codes: &[i16],
    mut kept: impl FnMut(i16) -> Option<i16>,
) -> Vec<i16> {
    let mut classes = vec![0; tile.own_points];
    for (point, &label) in tile.points.iter().zip(labels).filter(|(point, _)| tile.owns(point)) {
        classes[point.index as usize] = kept(point.class).unwrap_or(codes[usize::from(label)]);
    }
    classes
}

/// The class of each point that the model reads, in the file's order.
pub(crate) fn in_memory(config: &RunConfig, scan: &Path, relabels_all: bool) -> Result<(Vec<i16>, Facts)> {
    let blocks = blocks_of(config)?;
    let survey = blocks.survey(ScanFile::at(scan))?;
    let (facts, classifier) =
        (survey.facts.clone(), Classifier::plan(config, blocks, std::slice::from_ref(&survey), 0)?);
    let spared = spared_classes(config).filter(|_| !relabels_all);
    let kept = |class| spared.as_ref().is_some_and(|spared| spared.contains(&class)).then_some(class);
    let take = |tile: &Tile, labels: Vec<u16>| in_file_order(tile, &labels, &blocks.vocabulary.classes, kept);
    Ok((classifier.plan.run(|| classifier.run(survey, &mut (), take))?, facts))
}

/// A scan and what is made of it. If the scan is a folder, so are the others.
#[derive(Clone)]
pub(crate) struct Paths {
    pub(crate) scan: PathBuf,
    pub(crate) out: PathBuf,
    pub(crate) png: Option<PathBuf>,
}

impl Paths {
    /// Those of each tile of a folder, by name; or else these.
    fn of_tiles(&self, config: &RunConfig) -> Result<Vec<Self>> {
        if !self.scan.is_dir() {
            return self.png.as_deref().map_or(Ok(()), check_picture).map(|()| vec![self.clone()]);
        }
        let is_file = |path: &&PathBuf| {
            path.is_file() || ["las", "laz", "ply", "png"].iter().any(|ending| has_extension(path, ending))
        };
        if let Some(file) = self.png.iter().chain([&self.out]).find(is_file) {
            return Err(Error::file(
                file,
                "each tile of a folder gets a file of its own; name a folder for them",
            ));
        }
        let listed =
            DataConfig { path: Some(vec![self.scan.clone()]), ..config.data.clone() }.scan_files()?;
        let of_tile = |file: ScanFile| {
            let scan = file.path;
            let name = Path::new(scan.file_name().unwrap_or_default());
            let keeps_format = ["las", "laz", "ply"].iter().any(|ending| has_extension(name, ending));
            let out = self.out.join(if keeps_format { name.into() } else { name.with_extension("ply") });
            let png = self.png.as_ref().map(|folder| folder.join(name.with_extension("png")));
            Self { scan, out, png }
        };
        Ok(listed
            .ok_or_else(|| Error::file(&self.scan, "expected scans, found arrays of another shape"))?
            .map(of_tile)
            .collect())
    }

    /// What writing the copy and the picture holds.
    fn writing_bytes(&self, facts: &Facts, classes: usize) -> usize {
        let frame = Frame { panels: [1, 1], raster: [1, 1], side: SIDE, legend_entries: classes };
        let drawing =
            frame.bytes() + facts.points.min(SIDE * SIDE) * (TopView::PIXEL_BYTES + Frame::PIXEL_BYTES);
        let compressing = if has_extension(&self.out, "laz") { facts.compressing_bytes } else { 0 };
        2 * BUFFER_BYTES
            + facts.converting_bytes()
            + compressing
            + if self.png.is_some() { drawing } else { 0 }
    }

    fn create(&self, facts: &Facts, codes: &[i16]) -> Result<(AtomicFile, Option<AtomicFile>)> {
        Ok((facts.create_copy(&self.out, codes)?, self.png.as_deref().map(AtomicFile::create).transpose()?))
    }
}

pub(crate) struct Segmentation {
    named: Paths,
    pub(crate) tiles: Vec<Paths>,
    /// The classes that points keep.
    keep: Vec<RangeInclusive<i16>>,
}

impl Segmentation {
    pub(crate) fn new(config: &RunConfig, named: Paths, keep: Vec<RangeInclusive<i16>>) -> Result<Self> {
        Ok(Self { tiles: named.of_tiles(config)?, named, keep })
    }

    /// Every tile is read and checked before the first is classified.
    pub(crate) fn run(&self, config: &RunConfig, progress: &mut dyn Progress) -> Result<Segmented> {
        let (start, blocks) = (Instant::now(), blocks_of(config)?);
        let (codes, mut surveys) = (&blocks.vocabulary.classes, Vec::with_capacity(self.tiles.len()));
        let (mut writing, mut listing) = (0, 0);
        for paths in &self.tiles {
            let survey = blocks.survey(ScanFile::at(&paths.scan))?;
            paths.create(&survey.facts, codes)?;
            writing = writing.max(paths.writing_bytes(&survey.facts, codes.len()));
            listing += listing_bytes::<TileSurvey>(&paths.scan)
                + listing_bytes::<Paths>(&paths.out)
                + survey.own_bytes();
            surveys.push(survey);
        }
        add_margins(&mut surveys)?;
        let classifier = Classifier::plan(config, blocks, &surveys, writing + listing)?;
        let mut report = Segmented {
            tiles: surveys.len(),
            classes: codes.iter().map(|&code| (code, 0)).collect(),
            is_las: surveys.iter().all(|survey| survey.facts.is_las()),
            out: self.named.out.clone(),
            png: self.named.png.clone(),
            ..Segmented::default()
        };
        classifier.plan.run(|| {
            for (paths, survey) in self.tiles.iter().zip(surveys) {
                self.write_tile(&classifier, codes, (paths, survey), progress, &mut report)?;
            }
            Ok(())
        })?;
        Ok(Segmented {
            seconds: start.elapsed().as_secs_f64(),
            peak_rss_bytes: process::peak_rss(),
            ..report
        })
    }

    /// Classifies one tile, writes its files, and adds its counts to the `report`.
    fn write_tile(
        &self,
        classifier: &Classifier,
        codes: &[i16],
        (paths, survey): (&Paths, TileSurvey),
        progress: &mut dyn Progress,
        report: &mut Segmented,
    ) -> Result<()> {
        let (file, facts) = (survey.file.clone(), survey.facts.clone());
        let (mut copy, picture) = paths.create(&facts, codes)?;
        let kept = |class: i16| {
            // LAS writes no class as 0.
            let code = if facts.is_las() && class == NO_CLASS { 0 } else { class };
            let is_kept = self.keep.iter().any(|codes| codes.contains(&code));
            report.kept_points += usize::from(is_kept);
            is_kept.then_some(code)
        };
        let (classes, drawn) = classifier.run(survey, progress, |tile, labels| {
            let classes = in_file_order(tile, &labels, codes, kept);
            let drawn = picture.is_some().then(|| {
                from_above(&paths.scan, tile, classifier.cell(tile), &classes, codes, &facts).to_png()
            });
            (classes, drawn)
        })?;
        let drawn = drawn.transpose()?;
        file.relabel(&classes, &mut copy).and_then(|()| copy.commit())?;
        picture.into_iter().zip(drawn).try_for_each(|(file, bytes)| file.finish_with(bytes))?;
        classes.iter().for_each(|&class| *report.classes.entry(class).or_insert(0) += 1);
        report.points += classes.len();
        report.withheld_points += facts.withheld;
        report.noise_points += facts.noise.iter().sum::<usize>();
        Ok(())
    }
}

/// North is up, and a pixel holds about four points. `classes` are in the file's order, and those not in `codes` are grey.
fn from_above(scan: &Path, tile: &Tile, cell: f64, classes: &[i16], codes: &[i16], facts: &Facts) -> Panels {
    let own = || tile.points.iter().filter(|point| tile.owns(point));
    let extreme = |pick: fn(f64, f64) -> f64| {
        [0, 1].map(|axis| own().map(|point| point.place()[axis]).fold(f64::NAN, pick))
    };
    let (low, high) = (extreme(f64::min), extreme(f64::max));
    let extent = [0, 1].map(|axis| (high[axis] - low[axis]).max(1.0));
    let pixel = (4.0 * extent[0] * extent[1] / classes.len() as f64)
        .sqrt()
        .max(extent[0].max(extent[1]) / SIDE as f64);
    let size = extent.map(|extent| ((extent / pixel) as usize).max(1));
    let mut view = TopView::new(size);
    for point in own() {
        view.add(
            [0, 1].map(|axis| (point.place()[axis] - low[axis]) / extent[axis]),
            point.height,
            codes.iter().position(|&code| code == classes[point.index as usize]),
        );
    }
    let (legend, name) =
        (class_legend(codes, facts.is_las()), scan.file_name().unwrap_or_default().to_string_lossy());
    Panels {
        title: name.into(),
        captions: vec![String::new()],
        rasters: vec![view.paint(&legend)],
        side: SIDE,
        legend,
        scale: Some(Scale::Length(cell * extent[1] / size[1] as f64, facts.units.is_some())),
    }
}
