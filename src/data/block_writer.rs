//! The values that a classifier takes for each point of a block.

use std::ops::Range;

use super::vocabulary::{Feature, Vocabulary};
use crate::cloud::{
    GROUNDS, Position, RASTER_BYTES, SHAPE_VALUES, SQUARE, STEPS_RASTER_BYTES, Shapes, Tile, ground_bytes,
    grounds, steps,
};
use crate::size::{FLOAT, resident};

/// A relative intensity is held within this factor of 1, since a sensor's range ends somewhere.
const INTENSITY_RANGE: f32 = 12.0;

/// What a point's values need from the rest of its tile.
pub(super) struct Surroundings {
    /// For each cell.
    grounds: Vec<[f32; GROUNDS]>,
    /// For each cell, if the model takes them.
    steps: Vec<f32>,
    /// If the model takes relative intensities, and the tile has any.
    typical_intensity: Option<f32>,
}

impl Surroundings {
    pub(super) fn of(tile: &Tile, vocabulary: &Vocabulary) -> Self {
        let grounds = grounds(tile);
        Self {
            steps: if vocabulary.has(Feature::Steps) { steps(tile, &grounds) } else { Vec::new() },
            grounds,
            typical_intensity: vocabulary.any_sensor.then(|| tile.typical_intensity()).flatten(),
        }
    }

    /// Of those of so many `cells`, and of what making them holds besides.
    pub(super) fn bytes(cells: usize, vocabulary: &Vocabulary) -> [usize; 2] {
        match vocabulary.has(Feature::Steps) {
            true => [ground_bytes(cells) + resident(cells * FLOAT), RASTER_BYTES.max(STEPS_RASTER_BYTES)],
            false => [ground_bytes(cells), RASTER_BYTES],
        }
    }
}

/// Factors that vary a block in training.
#[derive(Clone, Copy)]
pub(super) struct Jitter {
    pub(super) stretch: f32,
    pub(super) brightness: f32,
}

impl Jitter {
    pub(super) const NONE: Self = Self { stretch: 1.0, brightness: 1.0 };

    /// The lowest eighth of a block stays as it is, since classes of vegetation are told by height there.
    fn stretched(self, height: f32) -> f32 {
        height + (self.stretch - 1.0) * (height - SQUARE as f32 / 8.0).max(0.0)
    }
}

/// Fills one sample, `[points, width]`.
pub(super) struct BlockWriter<'a> {
    vocabulary: &'a Vocabulary,
    tile: &'a Tile,
    surroundings: &'a Surroundings,
    jitter: Jitter,
    values: &'a mut [f32],
    /// The slots and the position of each point whose shape is still to be written.
    unshaped: Vec<(Range<usize>, Position)>,
}

impl<'a> BlockWriter<'a> {
    /// What it holds for a sample of so many points.
    pub(super) fn bytes(vocabulary: &Vocabulary, points: usize) -> usize {
        usize::from(vocabulary.has(Feature::Shape))
            * (points * size_of::<(Range<usize>, Position)>() + Shapes::bytes(points))
    }

    pub(super) fn new(
        vocabulary: &'a Vocabulary,
        (tile, surroundings): (&'a Tile, &'a Surroundings),
        jitter: Jitter,
        values: &'a mut [f32],
    ) -> Self {
        let unshaped = Vec::with_capacity(
            usize::from(vocabulary.has(Feature::Shape)) * values.len() / vocabulary.width(),
        );
        Self { vocabulary, tile, surroundings, jitter, values, unshaped }
    }

    /// Writes the tile's point `index`, which lies in `cell` and at `place` in the block, into these `slots`: its
    /// position in the unit cube (up, then the block's axes), its heights, and its features.
    pub(super) fn add(&mut self, slots: Range<usize>, cell: usize, index: usize, place: [f32; 2]) {
        let (point, growth, width) =
            (&self.tile.points[index], self.tile.growth as f32, self.vocabulary.width());
        let (Surroundings { grounds, steps, typical_intensity }, jitter) = (self.surroundings, self.jitter);
        // Heights are in the cells of a dense tile, whatever the tile's own are.
        let heights = grounds[cell].map(|ground| jitter.stretched((point.height - ground) * growth));
        // A logarithm keeps both a kerb and a tree within a small range.
        let compressed = |height: f32| (8.0 * height).max(0.0).ln_1p() / 2.0;
        for values in self.values[slots.start * width..slots.end * width].chunks_exact_mut(width) {
            let mut values = values.iter_mut();
            let mut put = |value: f32| *values.next().expect("a point's width") = value;
            put(((heights[GROUNDS - 1] + 0.5) / SQUARE as f32).clamp(0.0, 1.0));
            place.into_iter().for_each(&mut put);
            heights.into_iter().for_each(|height| put(compressed(height)));
            if self.vocabulary.any_sensor {
                put(growth.ln());
            }
            let ([number, of], intensity) = (point.returns, point.intensity * jitter.brightness);
            for feature in &self.vocabulary.features {
                match feature {
                    Feature::Intensity if self.vocabulary.any_sensor => put(typical_intensity
                        .map_or(0.0, |typical| {
                            (intensity / typical).clamp(INTENSITY_RANGE.recip(), INTENSITY_RANGE).ln()
                        })),
                    Feature::Intensity => put(intensity.abs().ln_1p().copysign(intensity)),
                    Feature::Returns => {
                        [f32::from(number <= 1), f32::from(number >= of), f32::from(of.max(1)).ln()]
                            .into_iter()
                            .for_each(&mut put)
                    }
                    Feature::Steps => put(compressed(jitter.stretched(steps[cell] * growth))),
                    Feature::Shape => {}
                }
            }
        }
        if self.vocabulary.has(Feature::Shape) && !slots.is_empty() {
            self.unshaped.push((slots, [place[0] * SQUARE as f32, place[1] * SQUARE as f32, point.height]));
        }
    }

    /// Writes the shapes, which are a point's last values. They are those of the sample's own points, so they mean the
    /// same at any density above the sample's.
    pub(super) fn finish(self) {
        if self.unshaped.is_empty() {
            return;
        }
        let (shapes, width) =
            (Shapes::new(self.unshaped.iter().map(|&(_, position)| position)), self.vocabulary.width());
        let mut shape = [0.0; SHAPE_VALUES];
        for (slots, position) in self.unshaped {
            shapes.describe(position, self.tile.growth as f32, &mut shape);
            slots.for_each(|slot| {
                self.values[(slot + 1) * width - SHAPE_VALUES..][..SHAPE_VALUES].copy_from_slice(&shape)
            });
        }
    }
}
