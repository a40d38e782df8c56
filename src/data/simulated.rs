//! Pairs of patches from simulated scans: patches `2i` and `2i + 1` are one place, seen from two poses.

use super::{Footprint, PREVIEW_STEP, Piece, Source};
use crate::cloud::{FEATURES, Geometry, PatchMaker, ScanPair};
use crate::error::{Error, Result};
use crate::ops::kernel::{for_each, try_for_each, workers};
use crate::random::{Key, Purpose};
use crate::schedule::plan::Plan;

/// The scenes that a batch is drawn from. With one, BatchNorm's statistics would follow the scene.
const SCENES: usize = 8;
/// The oldest scene is replaced after so many steps.
const STEPS_BETWEEN: usize = 4;

pub(super) struct Simulated {
    geometry: Geometry,
    shapes: [Vec<usize>; 1],
    seed: u64,
    batch: usize,
    step: usize,
    /// Each with how many came before it in its slot.
    scenes: [Option<(usize, ScanPair)>; SCENES],
}

impl Simulated {
    pub(super) fn new(geometry: Geometry, seed: u64, batch: usize) -> Self {
        Self {
            geometry,
            shapes: [vec![geometry.points, FEATURES]],
            seed,
            batch,
            step: 0,
            scenes: Default::default(),
        }
    }
}

impl Source for Simulated {
    fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn steps_per_epoch(&self) -> usize {
        SCENES * STEPS_BETWEEN
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let resident = SCENES * ScanPair::bytes();
        let generating = resident + workers(plan.threads, SCENES) * ScanPair::generating_bytes();
        let filling = workers(plan.threads, plan.chunk) * PatchMaker::bytes(&self.geometry);
        Footprint { opening: generating, resident, beginning: generating, filling }
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        log::info!("data: simulated rooms, streets and objects, each scanned from two poses");
        self.begin(PREVIEW_STEP).map(drop)
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        let (geometry, key) = (&self.geometry, Key::new(self.seed, Purpose::Scenes));
        let renew = |(): &mut (), (slot, scene): (usize, &mut Option<(usize, ScanPair)>)| {
            let generation = (step / STEPS_BETWEEN + slot) / SCENES;
            if scene.as_ref().is_none_or(|(held, _)| *held != generation) {
                *scene = None;
                let pair = ScanPair::generate(key.with(slot).with(generation), geometry).ok_or_else(|| {
                    Error::Usage("data.voxel leaves a simulated scan too few patches; set it to a tenth of data.radius or less".into())
                })?;
                *scene = Some((generation, pair));
            }
            Ok::<_, Error>(())
        };
        try_for_each(self.scenes.iter_mut().enumerate(), || (), renew)?;
        self.step = step;
        Ok(self.batch)
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        let [places, neighbours] = [Purpose::Keypoints, Purpose::Neighbours]
            .map(|purpose| Key::new(self.seed, purpose).with(self.step));
        let patches = piece.samples.clone().zip(values.chunks_exact_mut(self.geometry.points * FEATURES));
        for_each(
            patches,
            || (),
            |(), (index, patch)| {
                let (place, side) = (index / 2, index % 2);
                let (_, pair) =
                    self.scenes[place % SCENES].as_ref().expect("a batch begins before it is filled");
                let (centre, shared) =
                    (pair.place(places, place / SCENES)[side], places.with_name("view").with(place));
                PatchMaker::new(&pair.clouds[side], &self.geometry.of_patch(place / SCENES)).fill_seen(
                    centre,
                    shared,
                    neighbours.with(index),
                    patch,
                );
            },
        );
        Ok(())
    }
}
