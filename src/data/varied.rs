//! Blocks from a changing stock of small tiles: parts of the user's, which may be varied, and simulated ones.

use super::block_writer::Surroundings;
use super::blocks::Blocks;
use super::tiles::{Cutter, Tiles, cut_each};
use super::{Footprint, Piece, Source};
use crate::cloud::{Tile, aerial};
use crate::error::{Error, Result};
use crate::formats::scan::Facts;
use crate::ops::kernel::{for_each, workers};
use crate::random::{Key, Purpose};
use crate::schedule::plan::Plan;

/// The tiles in stock. Each step replaces the oldest.
const STOCK: usize = 16;
/// Of those, with `data.simulated`.
const SIMULATED: usize = 6;

type Entry = (Tile, (Surroundings, Vec<u32>));

pub(super) struct Varied {
    real: Tiles<Blocks>,
    seed: u64,
    step: usize,
    /// Each with the turn of the real tiles and the generation that it was made in.
    stock: [Option<([usize; 2], Entry)>; STOCK],
}

impl Varied {
    pub(super) fn new(real: Tiles<Blocks>, seed: u64) -> Result<Self> {
        let classes = &real.cutter().vocabulary.classes;
        if real.cutter().is_simulating && !aerial::CLASSES.into_iter().all(|class| classes.contains(&class)) {
            return Err(Error::Usage(format!(
                "data.simulated: simulated tiles have LAS's classes, 2 to 6, and model.classes is {classes:?}; drop data.simulated"
            )));
        }
        Ok(Self { real, seed, step: 0, stock: Default::default() })
    }
}

/// A tile with at least one point of the model's classes.
fn make(real: &Tiles<Blocks>, is_simulated: bool, key: Key) -> Entry {
    let blocks = real.cutter();
    let growth = |points_a_square| blocks.growth(points_a_square);
    let attempt = |attempt: usize| {
        let key = key.with(attempt);
        let tile = if is_simulated && attempt == 0 {
            aerial::simulated(key, blocks.block, growth)
        } else {
            // Every tile counts alike, or a dense wood would crowd out a town.
            let (survey, (tile, (_, centres))) = real.member(key.with_name("tile"));
            let centre = centres[key.with_name("centre").below(centres.len())] as usize;
            aerial::part(tile, centre, survey.points_a_square(), blocks.augment, key, growth)
        };
        let notes = blocks.notes(&tile);
        (!notes.1.is_empty()).then_some((tile, notes))
    };
    (0..).find_map(attempt).expect("the attempts have no end")
}

impl Source for Varied {
    fn shapes(&self) -> &[Vec<usize>] {
        self.real.shapes()
    }

    fn batch(&self) -> usize {
        self.real.batch()
    }

    fn tile_facts(&self) -> Option<&Facts> {
        self.real.tile_facts()
    }

    fn steps_per_epoch(&self) -> usize {
        self.real.steps_per_epoch()
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let (real, [notes, noting]) = (
            self.real.footprint(plan),
            self.real.cutter().notes_bytes_of(aerial::MAX_CELLS, aerial::MAX_POINTS),
        );
        let stock = STOCK * (Tile::bytes(aerial::MAX_POINTS, aerial::MAX_CELLS) + notes);
        let making = real.resident + workers(plan.threads, STOCK) * (aerial::MAKING_BYTES + noting);
        Footprint { resident: real.resident + stock, beginning: real.beginning.max(making) + stock, ..real }
    }

    fn open(&mut self, plan: &Plan) -> Result<()> {
        self.real.open(plan)?;
        if self.real.cutter().is_simulating {
            log::info!("data: {SIMULATED} of {STOCK} blocks are from simulated landscapes");
        }
        Ok(())
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        let batch = self.real.begin(step)?;
        let (real, is_simulating, key) =
            (&self.real, self.real.cutter().is_simulating, Key::new(self.seed, Purpose::Scenes));
        for_each(
            self.stock.iter_mut().enumerate(),
            || (),
            |(), (slot, entry)| {
                // Simulated tiles take turns with the others, so that each step has about the same work.
                let is_simulated = is_simulating && slot * SIMULATED % STOCK < SIMULATED;
                let birth = [if is_simulated { 0 } else { real.turn(step) }, (step + slot) / STOCK];
                if entry.as_ref().is_none_or(|(held, _)| *held != birth) {
                    *entry = None;
                    *entry =
                        Some((birth, make(real, is_simulated, key.with(slot).with(birth[0]).with(birth[1]))));
                }
            },
        );
        self.step = step;
        Ok(batch)
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        cut_each(
            self.real.cutter(),
            Key::new(self.seed, Purpose::Squares).with(self.step),
            piece,
            values,
            |key| {
                &self.stock[key.with_name("tile").below(STOCK)]
                    .as_ref()
                    .expect("a batch begins before it is filled")
                    .1
            },
        );
        Ok(())
    }
}
