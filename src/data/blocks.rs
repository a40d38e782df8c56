//! Blocks of points with their features and labels, as a segmentation network takes them.

use std::ops::Range;

use serde::Serialize;

use super::Piece;
use super::block_writer::{BlockWriter, Jitter, Surroundings};
use super::tiles::{Cutter, random_square};
use super::vocabulary::{UNASSIGNED, Vocabulary, class_counts};
use crate::cloud::{SQUARE, Tile, TileSurvey, aerial};
use crate::config::Choice;
use crate::error::{Error, Result};
use crate::formats::scan::ScanFile;
use crate::random::Key;
use crate::size::{counted, grouped, resident};

/// With `model.any_sensor`, blocks grow until an average one fills this share of a sample.
const LEAST_FILL: f64 = 0.5;
/// They grow by this factor at most.
const MAX_GROWTH: f64 = 6.0;

/// Whether a tile has labels at all: many a LAS file calls every point unassigned.
pub(crate) fn check_labelled(survey: &TileSurvey) -> Result<()> {
    if survey.classes.keys().any(|&class| class != UNASSIGNED || !survey.facts.is_las()) {
        return Ok(());
    }
    let problem = match survey.facts.is_las() {
        true => "it has no labels: every point is of class 0 or 1",
        false => {
            "it has no labels: expected a vertex property `label`, `class` or `classification`, of 0 or more"
        }
    };
    Err(Error::file(&survey.file.path, format_args!("{problem}; use classified tiles")))
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Blocks {
    /// In a sample. A block with more is thinned, and one with fewer repeats some.
    pub(crate) points: usize,
    /// A block's side and height, in the scan's units.
    pub(crate) block: f64,
    /// The natural logarithm of the most that training scales heights and intensities by.
    pub(crate) jitter: f64,
    /// Whether training thins tiles, bends their ground, and changes their sensor.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) augment: bool,
    /// Whether training adds simulated tiles, which have LAS's classes 2 to 6.
    #[serde(skip)]
    pub(super) is_simulating: bool,
    #[serde(skip)]
    pub(crate) vocabulary: Vocabulary,
}

impl Blocks {
    pub(crate) fn survey(&self, file: ScanFile) -> Result<TileSurvey> {
        let survey = TileSurvey::of(file, self.block / f64::from(SQUARE))?;
        let growth = self.growth(survey.points_a_square());
        if growth > 1.0 { survey.grown(growth)? } else { survey }.in_units_of("data.block", self.block)
    }

    /// How many times `data.block` the blocks of a tile are, if one of that size would hold so many points. A block
    /// costs the same however few it holds, so this keeps the time in proportion to the points.
    pub(super) fn growth(&self, points_a_square: f64) -> f64 {
        let most = if self.vocabulary.any_sensor { MAX_GROWTH } else { 1.0 };
        (LEAST_FILL * self.points as f64 / points_a_square).sqrt().clamp(1.0, most)
    }

    /// As [`survey`](Self::survey), for training or scoring: a noise class that the model has is read too.
    pub(crate) fn survey_labelled(&self, file: ScanFile) -> Result<TileSurvey> {
        self.survey(file.with_classes(&self.vocabulary.classes))
    }

    pub(crate) fn check_features(&self, survey: &TileSurvey) -> Result<()> {
        match self
            .vocabulary
            .features
            .iter()
            .find(|feature| !self.vocabulary.any_sensor && !feature.is_in(survey))
        {
            Some(feature) => Err(Error::file(
                &survey.file.path,
                format_args!(
                    "it has no {}, which the model takes; use a model trained without that in model.features",
                    feature.name()
                ),
            )),
            None => Ok(()),
        }
    }

    /// The slots of a sample that point `index` of `count` fills: at even steps, moved on by a `shift` below
    /// `count`. Since the points are sorted by cell, that thins or repeats them evenly.
    pub(super) fn slots(&self, index: usize, count: usize, shift: usize) -> Range<usize> {
        (index * self.points + shift) / count..((index + 1) * self.points + shift) / count
    }

    /// Of the notes on a tile of so many cells and labelled points, and of what making them holds besides.
    pub(super) fn notes_bytes_of(&self, cells: usize, centres: usize) -> [usize; 2] {
        let [held, making] = Surroundings::bytes(cells, &self.vocabulary);
        [held + resident(centres * size_of::<u32>()), making]
    }
}

impl Cutter for Blocks {
    /// With the points of the model's classes.
    type Notes = (Surroundings, Vec<u32>);

    fn shapes(&self) -> Vec<Vec<usize>> {
        vec![vec![self.points, self.vocabulary.width()], vec![self.points]]
    }

    fn points(&self) -> usize {
        self.points
    }

    fn centres(&self, survey: &TileSurvey) -> usize {
        self.vocabulary.classes.iter().filter_map(|class| survey.classes.get(class)).sum()
    }

    fn announce(&self, surveys: &[TileSurvey]) -> Result<()> {
        let Vocabulary { classes, features, .. } = &self.vocabulary;
        for survey in surveys {
            check_labelled(survey).and_then(|()| self.check_features(survey))?;
            if self.centres(survey) == 0 {
                let found: Vec<_> = survey.classes.keys().collect();
                let problem =
                    format!("its classes are {found:?}, none of which is in model.classes {classes:?}");
                return Err(Error::file(
                    &survey.file.path,
                    format_args!("{problem}; leave it out, or change that key"),
                ));
            }
        }
        let counts = class_counts(surveys);
        let is_simulated = |class| self.is_simulating && aerial::CLASSES.contains(class);
        if let Some(absent) =
            classes.iter().find(|class| !counts.contains_key(class) && !is_simulated(*class))
        {
            return Err(Error::Usage(format!(
                "model.classes: no tile has a point of class {absent}; remove it, or add a tile with it"
            )));
        }
        let list = |is_known: bool| {
            let chosen = counts.iter().filter(|(class, _)| classes.contains(class) == is_known);
            chosen.map(|(class, &count)| format!("{class} ({})", grouped(count))).collect::<Vec<_>>()
        };
        let features: String = features.iter().map(|feature| format!(", {}", feature.name())).collect();
        log::info!(
            "data: inputs are position, height above the local ground{features}; classes are {}",
            list(true).join(", ")
        );
        if let ignored @ [_, ..] = &list(false)[..] {
            log::info!(
                "data: {} not in model.classes, and not learnt: {}",
                counted(ignored.len(), "label"),
                ignored.join(", ")
            );
        }
        Ok(())
    }

    fn notes(&self, tile: &Tile) -> Self::Notes {
        let labelled =
            || (0..).zip(&tile.points).filter(|(_, point)| self.vocabulary.label(point.class).is_some());
        let mut centres = Vec::with_capacity(labelled().count());
        centres.extend(labelled().map(|(index, _)| index));
        (Surroundings::of(tile, &self.vocabulary), centres)
    }

    fn notes_bytes(&self, survey: &TileSurvey) -> [usize; 2] {
        self.notes_bytes_of(survey.cells, self.centres(survey))
    }

    fn cutting_bytes(&self) -> usize {
        BlockWriter::bytes(&self.vocabulary, self.points)
    }

    fn cut(
        &self,
        tile: &Tile,
        (surroundings, centres): &Self::Notes,
        key: Key,
        piece: &Piece,
        values: &mut [f32],
    ) {
        let centre = &tile.points[centres[key.with_name("centre").below(centres.len())] as usize];
        let factor = |name| (self.jitter as f32 * (2.0 * key.with_name(name).unit() - 1.0)).exp();
        let square = random_square(centre.place(), (SQUARE as f32 * factor("side").sqrt()).into(), key);
        let (mut count, mut seen) = (0, 0);
        tile.for_each_in(&square, |_, _, _| count += 1);
        let shift = (key.with_name("phase").unit() * count as f32) as usize % count.max(1);
        let mut next_slots = || {
            seen += 1;
            self.slots(seen - 1, count, shift)
        };
        if piece.array == 0 {
            let jitter = Jitter { stretch: factor("height"), brightness: factor("intensity") };
            let mut writer = BlockWriter::new(&self.vocabulary, (tile, surroundings), jitter, values);
            tile.for_each_in(&square, |cell, point, place| writer.add(next_slots(), cell, point, place));
            writer.finish();
        } else {
            let label = |point: usize| {
                self.vocabulary.label(tile.points[point].class).map_or(-1.0, |label| label as f32)
            };
            tile.for_each_in(&square, |_, point, _| values[next_slots()].fill(label(point)));
        }
    }
}
