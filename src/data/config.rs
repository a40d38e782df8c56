//! `[data]`, and the source that it describes.

use std::path::PathBuf;

use serde::Serialize;

use super::arrays::has_noise;
use super::class_folders::FASHION_NAME;
use super::images::Images;
use super::listing::{IMAGES, SCANS, holds_arrays, list_files};
use super::noise::WithNoise;
use super::simulated::Simulated;
use super::tiles::Tiles;
use super::varied::Varied;
use super::{
    Arrays, Blocks, Contents, Fingerprint, Layout, Occupancy, Scans, Schema, Source, SupervisedData,
    Vocabulary, check_labelled,
};
use crate::cloud::{Geometry, Scale, TileSurvey, VOXELS_IN_RADIUS};
use crate::config::Settings;
use crate::error::{Error, Result};
use crate::formats::image::ImageFile;
use crate::formats::scan::{ScanFile, is_coordinate};
use crate::samples::{AERIAL, FASHION, SWEEP};
use crate::size::counted;

/// In a patch or a block.
pub(crate) const MAX_POINTS: usize = 1 << 20;
pub(crate) const MAX_CLASSES: usize = 1024;
const LENGTH: &str = "a length above 0";

#[derive(Clone, Debug, Serialize)]
pub(crate) struct DataConfig {
    /// Files and folders; `None` is the built-in sample.
    pub(crate) path: Option<Vec<PathBuf>>,
    pub(crate) validation: Option<Vec<PathBuf>>,
    /// Whether to train on simulated scans where there is no `path`, or on simulated tiles beside the others.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) simulated: bool,
    #[serde(flatten)]
    pub(crate) preparation: Preparation,
}

/// How a model's samples are made of the user's files. Each kind has keys of its own.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum Preparation {
    Patches(Geometry),
    Grids {
        layout: Layout,
        #[serde(flatten)]
        occupancy: Occupancy,
    },
    Blocks(Blocks),
    Images {
        layout: Layout,
    },
    Supervised(SupervisedData),
}

fn is_length(length: f64) -> bool {
    (1e-12..=1e12).contains(&length)
}

impl Preparation {
    pub(crate) fn patches(settings: &mut Settings) -> Result<Self> {
        let is_voxel = |length: f64| length == 0.0 || is_length(length);
        let radius = settings.number("data.radius", LENGTH, is_length)?;
        let voxel = settings.number("data.voxel", "a length, or 0 for no thinning", is_voxel)?;
        // Without the noise of these products, which a config would show.
        let tidy = |length: f64| format!("{length:.9e}").parse().unwrap_or(length);
        let radius = radius
            .or(voxel.filter(|&voxel| voxel > 0.0).map(|voxel| tidy(voxel * VOXELS_IN_RADIUS)))
            .unwrap_or(0.30);
        Ok(Self::Patches(Geometry {
            points: settings.count("data.points", 2..=MAX_POINTS)?.unwrap_or(1024),
            radius,
            voxel: voxel.unwrap_or(tidy(radius / VOXELS_IN_RADIUS)),
            smoothing: settings
                .number("data.smoothing", "a share from 0 to 1", |share| (0.0..=1.0).contains(&share))?
                .unwrap_or(0.0),
            radius_ratio: settings
                .number("data.radius_ratio", "a factor from 1 to 4", |ratio| (1.0..=4.0).contains(&ratio))?
                .unwrap_or(1.0),
            sensor: settings.numbers("data.sensor", "a position, as in [0, 0, 1.5]", is_coordinate)?,
        }))
    }

    /// `channels` are the input's and the target's.
    pub(crate) fn grids(settings: &mut Settings, channels: [usize; 2]) -> Result<Self> {
        let occupancy = Occupancy {
            grid: settings.count("data.grid", 2..=1024)?.unwrap_or(16),
            voxel: settings.number("data.voxel", LENGTH, is_length)?.unwrap_or(0.3),
            keep: settings
                .number("data.keep", "a share above 0, up to 1", |keep| keep > 0.0 && keep <= 1.0)?
                .unwrap_or(0.3),
            channels,
        };
        Ok(Self::Grids { layout: settings.choice("data.layout")?.unwrap_or_default(), occupancy })
    }

    pub(crate) fn blocks(settings: &mut Settings, vocabulary: Vocabulary) -> Result<Self> {
        Ok(Self::Blocks(Blocks {
            points: settings.count("data.points", 2..=MAX_POINTS)?.unwrap_or(4096),
            block: settings.number("data.block", LENGTH, is_length)?.unwrap_or(16.0),
            jitter: settings
                .number("data.jitter", "a number from 0 to 1", |jitter| (0.0..=1.0).contains(&jitter))?
                .unwrap_or(0.0),
            augment: settings.flag("data.augment")?.unwrap_or(false),
            is_simulating: false,
            vocabulary,
        }))
    }

    pub(crate) fn images(settings: &mut Settings) -> Result<Self> {
        Ok(Self::Images { layout: settings.choice("data.layout")?.unwrap_or_default() })
    }

    /// Whether `data.path` may name images, which are also sought in subfolders. Otherwise it may name scans.
    pub(crate) fn takes_images(&self) -> bool {
        matches!(self, Self::Images { .. } | Self::Supervised(_))
    }

    pub(crate) fn layout(&self) -> Layout {
        match self {
            Self::Grids { layout, .. } | Self::Images { layout } => *layout,
            Self::Supervised(data) => data.layout,
            _ => Layout::default(),
        }
    }
}

impl DataConfig {
    /// With the `preparation` that the model has read.
    pub(crate) fn read(settings: &mut Settings, preparation: Preparation) -> Result<Self> {
        let can_simulate = matches!(preparation, Preparation::Patches(_) | Preparation::Blocks(_));
        Ok(Self {
            path: settings.paths("data.path")?,
            validation: settings.paths("data.validation")?,
            simulated: can_simulate && settings.flag("data.simulated")?.unwrap_or(false),
            preparation,
        })
    }

    pub(crate) fn source(&self, schema: Schema, seed: u64, batch: usize) -> Result<Box<dyn Source>> {
        if let Preparation::Supervised(data) = &self.preparation {
            return data.source(self.contents()?, schema, seed, batch);
        }
        let files = self.files()?;
        let (own, shapes) = (schema.without_noise(), schema.smallest_shapes());
        let needs_noise = own.arrays.len() < schema.arrays.len();
        if self.holds_arrays(&files)? {
            if schema.is_paired {
                return Err(Error::file(
                    &files[0],
                    "the contrastive loss cuts its own views from scans; name scans, or set model.loss = \"chamfer\"",
                ));
            }
            let arrays = |schema| {
                Ok::<_, Error>(
                    Arrays::in_order(&files, schema, self.preparation.layout())?.shuffled(seed, batch),
                )
            };
            return Ok(match needs_noise && !has_noise(&files[0])? {
                true => Box::new(WithNoise::new(arrays(own)?, shapes, seed)),
                false => Box::new(arrays(schema)?),
            });
        }
        Ok(match &self.preparation {
            Preparation::Patches(geometry) if self.simulated && self.path.is_none() => {
                Box::new(Simulated::new(*geometry, seed, batch))
            }
            Preparation::Patches(geometry) => {
                Box::new(Scans::survey(self.scans(files), *geometry, seed, batch)?.paired(schema.is_paired))
            }
            Preparation::Grids { occupancy, .. } => {
                occupancy.check_channels()?;
                let surveys = self.scans(files).map(|file| {
                    TileSurvey::of(file, occupancy.voxel)?.in_units_of("data.voxel", occupancy.voxel)
                });
                Box::new(Tiles::new(surveys.collect::<Result<_>>()?, occupancy.clone(), seed, batch))
            }
            Preparation::Images { .. } => {
                let sample = files.is_empty().then(|| ImageFile::built_in(FASHION_NAME, FASHION.bytes()));
                let files = files.iter().map(|path| ImageFile::at(path)).chain(sample);
                Box::new(WithNoise::new(Images::survey(files, shapes[0].clone(), seed, batch)?, shapes, seed))
            }
            Preparation::Supervised(_) => unreachable!("it has sources of its own"),
            Preparation::Blocks(blocks) => {
                let surveys = self.scans(files).map(|file| blocks.survey_labelled(file));
                let cutter = Blocks { is_simulating: self.simulated, ..blocks.clone() };
                let tiles = Tiles::new(surveys.collect::<Result<_>>()?, cutter, seed, batch);
                match blocks.augment || self.simulated {
                    true => Box::new(Varied::new(tiles, seed)?),
                    false => Box::new(tiles),
                }
            }
        })
    }

    /// The validation data, prepared as for training but never distorted.
    pub(crate) fn for_validation(&self) -> Self {
        let mut preparation = self.preparation.clone();
        match &mut preparation {
            Preparation::Blocks(blocks) => (blocks.jitter, blocks.augment) = (0.0, false),
            Preparation::Supervised(data) => data.augment = false,
            _ => {}
        }
        Self { path: self.validation.clone(), validation: None, simulated: false, preparation }
    }

    pub(crate) fn fingerprint(&self) -> Result<Fingerprint> {
        match self.preparation {
            Preparation::Supervised(_) if self.path.is_some() => self.contents()?.fingerprint(),
            _ => Fingerprint::of(&self.files()?),
        }
    }

    /// What `path` holds for a model with one input and one target.
    pub(crate) fn contents(&self) -> Result<Contents> {
        let built_in =
            if let Preparation::Supervised(data) = &self.preparation { data.built_in } else { None };
        Contents::of(self.path.as_deref(), built_in)
    }

    /// `None` if the data is arrays.
    pub(crate) fn scan_files(&self) -> Result<Option<impl ExactSizeIterator<Item = ScanFile> + use<>>> {
        let files = self.files()?;
        Ok((!self.holds_arrays(&files)?).then(|| self.scans(files)))
    }

    /// The middle one of up to five scans, if the data is scans.
    pub(crate) fn scale(&self) -> Result<Option<Scale>> {
        let Some(files) = self.scan_files()? else { return Ok(None) };
        let step = files.len().div_ceil(5);
        let mut scales = files
            .step_by(step)
            .filter_map(|file| Scale::of(&file).transpose())
            .collect::<Result<Vec<_>>>()?;
        scales.sort_by(|a, b| a.voxel.total_cmp(&b.voxel));
        Ok(scales.get(scales.len() / 2).copied())
    }

    /// The classes and features of the data, if it is tiles for a model that has those.
    pub(crate) fn vocabulary(&self, needs_classes: bool) -> Result<Option<Vocabulary>> {
        let Preparation::Blocks(blocks) = &self.preparation else { return Ok(None) };
        let Some(files) = self.scan_files()? else { return Ok(None) };
        let surveys = files.map(|file| blocks.survey_labelled(file)).collect::<Result<Vec<_>>>()?;
        surveys.iter().try_for_each(check_labelled)?;
        let found = Vocabulary::of(&surveys);
        if needs_classes && !(2..=MAX_CLASSES).contains(&found.classes.len()) {
            let problem = format!(
                "the tiles' labels take {}, and a model needs 2 to {MAX_CLASSES} classes",
                counted(found.classes.len(), "value")
            );
            return Err(Error::file(
                &surveys[0].file.path,
                format_args!("{problem}; use other tiles, or set model.classes"),
            ));
        }
        Ok(Some(found))
    }

    /// None for the built-in sample.
    pub(crate) fn files(&self) -> Result<Vec<PathBuf>> {
        if let (Preparation::Supervised(_), Some(_)) = (&self.preparation, &self.path) {
            return self.contents().map(Contents::into_files);
        }
        let kind = if self.preparation.takes_images() { &IMAGES } else { &SCANS };
        self.path.as_deref().map_or(Ok(Vec::new()), |paths| list_files(paths, kind))
    }

    fn scans(&self, files: Vec<PathBuf>) -> impl ExactSizeIterator<Item = ScanFile> + use<> {
        let (name, sample) = match self.preparation {
            Preparation::Blocks(_) => ("the built-in aerial tile", &AERIAL),
            _ => ("the built-in lidar scan", &SWEEP),
        };
        let built_in = move || ScanFile::built_in(name, sample.bytes());
        (0..files.len().max(1))
            .map(move |index| files.get(index).map_or_else(built_in, |path| ScanFile::at(path)))
    }

    fn holds_arrays(&self, files: &[PathBuf]) -> Result<bool> {
        holds_arrays(files, !self.preparation.takes_images())
    }
}
