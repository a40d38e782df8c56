//! One tile as overlapping blocks that hold every point four times, for classifying all of it.

use std::collections::BTreeSet;

use super::blocks::{Blocks, Grounds, Jitter, count_points};
use super::{Footprint, Piece, Source};
use crate::cloud::{RASTER_BYTES, SQUARE, Square, Tile, TileSurvey, ground_bytes, grounds};
use crate::error::Result;
use crate::memory::plan::Plan;
use crate::ops::kernel::for_each;

const STEP: i32 = SQUARE / 2;

/// A block's centre, and its part among the parts that a crowded block is dealt into.
type Sample = ([i32; 2], [usize; 2]);

pub(crate) struct Cover {
    blocks: Blocks,
    survey: TileSurvey,
    shapes: Vec<Vec<usize>>,
    loaded: Option<(Tile, Grounds)>,
    samples: Vec<Sample>,
}

fn square(centre: [i32; 2]) -> Square {
    Square { centre: centre.map(f64::from), side: SQUARE.into(), axes: [[1.0, 0.0], [0.0, 1.0]] }
}

impl Cover {
    pub(crate) fn new(blocks: &Blocks, survey: TileSurvey) -> Self {
        let shapes = vec![vec![blocks.points, blocks.vocabulary.width()]];
        Self { blocks: blocks.clone(), survey, shapes, loaded: None, samples: Vec::new() }
    }

    fn loaded(&self) -> &(Tile, Grounds) {
        self.loaded.as_ref().expect("a source is opened first")
    }

    pub(crate) fn tile(&self) -> &Tile {
        &self.loaded().0
    }

    /// Shows `visit` each point of a sample once: its slot, its index in the tile, and a weight that falls
    /// towards the block's edge, where the model sees least around it.
    pub(crate) fn for_each_point(&self, sample: usize, mut visit: impl FnMut(usize, usize, f32)) {
        let ((centre, part), mut last) = (self.samples[sample], None);
        self.blocks.for_each_slot(self.tile(), &square(centre), part, 0.0, |slot, _, point, place| {
            if last.replace(point) != Some(point) {
                visit(slot, point, place.iter().map(|place| 0.51 - (place - 0.5).abs()).product());
            }
        });
    }
}

impl Source for Cover {
    fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    /// An upper bound, until the tile is loaded.
    fn batch(&self) -> usize {
        9 * self.survey.squares + 4 * self.survey.facts.points / self.blocks.points
    }

    fn steps_per_epoch(&self) -> usize {
        1
    }

    fn footprint(&self, _: &Plan) -> Footprint {
        let lists = self.batch() * 2 * size_of::<Sample>();
        let tile =
            self.survey.bytes() + ground_bytes(&self.survey) + self.survey.reading_bytes().max(RASTER_BYTES);
        // Whoever classifies the tile holds votes and a label for each point.
        let votes = self.survey.facts.points
            * (self.blocks.vocabulary.classes.len() * size_of::<f32>() + size_of::<u16>());
        let resident = tile + lists + votes;
        Footprint { opening: resident, resident, beginning: resident, filling: 0 }
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        self.survey.warn();
        let (tile, mut centres) = (self.survey.load()?, BTreeSet::new());
        for cell in &tile.cells {
            let [y, x] = cell.place.map(|place| place.div_euclid(STEP) * STEP);
            centres.extend([[y, x], [y, x + STEP], [y + STEP, x], [y + STEP, x + STEP]]);
        }
        self.samples = Vec::with_capacity(self.batch());
        for centre in centres {
            let parts = count_points(&tile, &square(centre)).div_ceil(self.blocks.points);
            self.samples.extend((0..parts).map(|part| (centre, [part, parts])));
        }
        let grounds = grounds(&tile);
        self.loaded = Some((tile, grounds));
        Ok(())
    }

    fn begin(&mut self, _: usize) -> Result<usize> {
        Ok(self.samples.len())
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        let ((tile, grounds), width) = (self.loaded(), self.blocks.vocabulary.width());
        let samples = self.samples[piece.samples.clone()]
            .iter()
            .zip(values.chunks_exact_mut(self.blocks.points * width));
        for_each(
            samples,
            || (),
            |(), (&(centre, part), values)| {
                self.blocks.for_each_slot(tile, &square(centre), part, 0.0, |slot, cell, point, place| {
                    self.blocks.describe(
                        &tile.points[point],
                        grounds[cell],
                        place,
                        Jitter::NONE,
                        &mut values[slot * width..][..width],
                    );
                });
            },
        );
        Ok(())
    }
}
