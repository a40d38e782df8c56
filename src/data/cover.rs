//! One tile as overlapping blocks that hold every point four times, for classifying all of it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::block_writer::{BlockWriter, Jitter, Surroundings};
use super::blocks::Blocks;
use super::tiles::Cutter;
use super::{Footprint, Piece, Source};
use crate::cloud::{SQUARE, Tile, TileSurvey};
use crate::error::Result;
use crate::ops::kernel::{for_each, workers};
use crate::schedule::plan::Plan;

const STEP: i32 = SQUARE / 2;

/// A block's centre, and its part among the parts that a crowded block is dealt into.
type Sample = ([i32; 2], [usize; 2]);

pub(crate) struct Cover {
    blocks: Blocks,
    survey: TileSurvey,
    shapes: Vec<Vec<usize>>,
    loaded: Option<(Tile, Surroundings)>,
    samples: Vec<Sample>,
}

/// The cells of the block around `centre`, row by row. Each row's points lie together in the tile.
fn rows(tile: &Tile, [y, x]: [i32; 2]) -> [Range<usize>; SQUARE as usize] {
    std::array::from_fn(|row| tile.cells_of_row(y - STEP + row as i32, &(x - STEP..=x + STEP - 1)))
}

fn count_points(tile: &Tile, rows: &[Range<usize>]) -> usize {
    rows.iter().map(|cells| tile.points_of_cells(cells.clone()).len()).sum()
}

impl Cover {
    pub(crate) fn new(blocks: &Blocks, survey: TileSurvey) -> Self {
        let shapes = vec![vec![blocks.points, blocks.vocabulary.width()]];
        Self { blocks: blocks.clone(), survey, shapes, loaded: None, samples: Vec::new() }
    }

    fn loaded(&self) -> &(Tile, Surroundings) {
        self.loaded.as_ref().expect("a source is opened first")
    }

    pub(crate) fn tile(&self) -> &Tile {
        &self.loaded().0
    }

    /// Shows `visit` each point of a sample once: its slot, its index in the tile, and a weight that falls
    /// towards the block's edge, where the model sees least around it.
    pub(crate) fn for_each_point(&self, sample: usize, mut visit: impl FnMut(usize, usize, f32)) {
        self.deal(self.samples[sample], |slots, _, point, place| {
            visit(slots.start, point, place.iter().map(|place| 0.51 - (place - 0.5).abs()).product());
        });
    }

    /// Shows `visit` the slots, the cell, the index and the place in the block of each point of a sample. It
    /// steps over the points of the block's other parts, so a sample takes the same time however many there are.
    fn deal(
        &self,
        (centre, [part, parts]): Sample,
        mut visit: impl FnMut(Range<usize>, usize, usize, [f32; 2]),
    ) {
        let tile = self.tile();
        let rows = rows(tile, centre);
        let count = (count_points(tile, &rows) - part).div_ceil(parts);
        // A point's four blocks are mirrored in four ways, so that their errors differ.
        let is_mirrored = |centre: i32| self.blocks.vocabulary.any_sensor && centre % SQUARE != 0;
        let sides = centre.map(|centre| f64::from(if is_mirrored(centre) { -SQUARE } else { SQUARE }));
        let (mut dealt, mut before) = (0, 0);
        for cell in rows.into_iter().flatten() {
            let points = tile.points_of(cell);
            while let Some(index) = points.clone().nth(part + dealt * parts - before) {
                let place = tile.points[index].place();
                let place = [0, 1].map(|axis| (place[axis] - f64::from(centre[axis])) / sides[axis] + 0.5);
                visit(self.blocks.slots(dealt, count, 0), cell, index, place.map(|place| place as f32));
                dealt += 1;
            }
            before += points.len();
        }
    }
}

impl Source for Cover {
    fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    /// An upper bound, until the tile is loaded.
    fn batch(&self) -> usize {
        let centres = self
            .survey
            .bounds
            .map(|[first, last]| (last.div_euclid(STEP) - first.div_euclid(STEP) + 2) as usize);
        (9 * self.survey.squares).min(centres[0] * centres[1]) + 4 * self.survey.points() / self.blocks.points
    }

    fn steps_per_epoch(&self) -> usize {
        1
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let lists = self.batch() * 2 * size_of::<Sample>();
        let surroundings: usize =
            Surroundings::bytes(self.survey.cells, &self.blocks.vocabulary).iter().sum();
        let tile = self.survey.bytes() + surroundings + self.survey.reading_bytes();
        // Whoever classifies the tile holds votes and a label for each point.
        let votes = self.survey.points()
            * (self.blocks.vocabulary.classes.len() * size_of::<f32>() + size_of::<u16>());
        let resident = tile + lists + votes;
        let filling = workers(plan.threads, plan.chunk) * self.blocks.cutting_bytes();
        Footprint { opening: resident, resident, beginning: resident, filling }
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        self.survey.warn();
        let (tile, mut centres) = (self.survey.load()?, BTreeSet::new());
        for (index, cell) in tile.cells.iter().enumerate() {
            if !tile.owns(&tile.points[tile.points_of(index).start]) {
                continue;
            }
            let [y, x] = cell.place.map(|place| place.div_euclid(STEP) * STEP);
            centres.extend([[y, x], [y, x + STEP], [y + STEP, x], [y + STEP, x + STEP]]);
        }
        self.samples = Vec::with_capacity(self.batch());
        for centre in centres {
            let parts = count_points(&tile, &rows(&tile, centre)).div_ceil(self.blocks.points);
            self.samples.extend((0..parts).map(|part| (centre, [part, parts])));
        }
        let surroundings = Surroundings::of(&tile, &self.blocks.vocabulary);
        self.loaded = Some((tile, surroundings));
        Ok(())
    }

    fn begin(&mut self, _: usize) -> Result<usize> {
        Ok(self.samples.len())
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        let ((tile, surroundings), width) = (self.loaded(), self.blocks.vocabulary.width());
        let samples = self.samples[piece.samples.clone()]
            .iter()
            .zip(values.chunks_exact_mut(self.blocks.points * width));
        for_each(
            samples,
            || (),
            |(), (&sample, values)| {
                let mut writer =
                    BlockWriter::new(&self.blocks.vocabulary, (tile, surroundings), Jitter::NONE, values);
                self.deal(sample, |slots, cell, point, place| writer.add(slots, cell, point, place));
                writer.finish();
            },
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Vocabulary;
    use crate::formats::element::Element;
    use crate::formats::npy;
    use crate::formats::scan::ScanFile;
    use crate::schedule::plan::Strategy;

    #[test]
    fn a_crowded_tile_is_dealt_into_full_samples_that_hold_each_point_four_times() {
        const POINTS: usize = 20_000;
        let folder = tempfile::tempdir().unwrap();
        let (path, values) = (folder.path().join("tile.npy"), crate::testing::uniform(0, 3 * POINTS));
        let file = npy::create(&path, Element::F32, &[POINTS, 3], false).unwrap();
        file.finish_with(bytemuck::cast_slice(&values)).unwrap();
        let vocabulary = Vocabulary {
            classes: vec![2, 6],
            features: Vec::new(),
            any_sensor: false,
            vote_weights: Vec::new(),
        };
        let blocks =
            Blocks { points: 64, block: 1.5, jitter: 0.0, augment: false, is_simulating: false, vocabulary };
        let mut cover = Cover::new(&blocks, blocks.survey(ScanFile::at(&path)).unwrap());
        cover.open(&Plan::lean(Strategy::Fused, 1, 1)).unwrap();

        let mut visits = vec![0; POINTS];
        for &sample in &cover.samples {
            let mut filled = 0;
            cover.deal(sample, |slots, cell, point, place| {
                assert!(
                    slots.start == filled
                        && !slots.is_empty()
                        && cover.tile().points_of(cell).contains(&point)
                );
                assert!(place.iter().all(|place| (0.0..=1.0).contains(place)));
                filled = slots.end;
                visits[point] += 1;
            });
            assert_eq!(filled, blocks.points);
        }
        assert_eq!(visits, [4; POINTS]);
    }
}
