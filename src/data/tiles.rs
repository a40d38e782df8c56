//! Fresh squares for every step, cut from tiles that are loaded a few at a time.

use std::collections::BTreeMap;

use super::{Footprint, Piece, Source, listing_bytes};
use crate::cloud::{Square, Tile, TileSurvey};
use crate::error::Result;
use crate::formats::scan::Facts;
use crate::ops::kernel::{for_each, workers};
use crate::random::{Key, Purpose};
use crate::schedule::plan::Plan;
use crate::size::counted;

/// A batch is drawn from a group of tiles with up to so many points, or from one larger tile.
const GROUP_POINTS: usize = 8_000_000;
const LARGEST_GROUP: usize = 8;

/// Makes a model's samples of tiles.
pub(super) trait Cutter: Send + Sync {
    /// What it needs to know of a tile besides the points.
    type Notes: Send + Sync;

    fn shapes(&self) -> Vec<Vec<usize>>;

    /// About how many points a sample uses up, which sets the length of an epoch.
    fn points(&self) -> usize;

    /// The points that a sample may be centred near.
    fn centres(&self, survey: &TileSurvey) -> usize;

    /// Refuses a tile that cannot be used, and says what will be.
    fn announce(&self, surveys: &[TileSurvey]) -> Result<()>;

    fn notes(&self, tile: &Tile) -> Self::Notes;

    /// Of the notes, and of what making them holds besides.
    fn notes_bytes(&self, survey: &TileSurvey) -> [usize; 2];

    /// What cutting one sample holds.
    fn cutting_bytes(&self) -> usize {
        0
    }

    /// `values` is one sample of `piece`, zeroed. The same `key` must give the same square for every array.
    fn cut(&self, tile: &Tile, notes: &Self::Notes, key: Key, piece: &Piece, values: &mut [f32]);
}

/// A square that holds `place`, turned and mirrored at random.
pub(super) fn random_square(place: [f64; 2], side: f64, key: Key) -> Square {
    let draw = |name| f64::from(key.with_name(name).unit());
    let ((sin, cos), mirror) =
        ((std::f64::consts::TAU * draw("turn")).sin_cos(), (draw("mirror") - 0.5).signum());
    let centre = [(0, "y"), (1, "x")].map(|(axis, name)| place[axis] + (draw(name) - 0.5) * side / 2.0);
    Square { centre, side, axes: [[cos, sin], [-sin * mirror, cos * mirror]] }
}

/// Fills each sample of `piece` from the tile that `choose` gives for its key, which follows from the `step`'s.
pub(super) fn cut_each<'a, C: Cutter<Notes: 'a>>(
    cutter: &C,
    step: Key,
    piece: &Piece,
    values: &mut [f32],
    choose: impl Fn(Key) -> &'a (Tile, C::Notes) + Sync,
) {
    let samples = piece.samples.clone().zip(values.chunks_exact_mut(values.len() / piece.samples.len()));
    for_each(
        samples,
        || (),
        |(), (sample, values)| {
            let (tile, notes) = choose(step.with(sample));
            cutter.cut(tile, notes, step.with(sample), piece, values);
        },
    );
}

pub(super) struct Tiles<C: Cutter> {
    surveys: Vec<TileSurvey>,
    cutter: C,
    shapes: Vec<Vec<usize>>,
    seed: u64,
    batch: usize,
    group_len: usize,
    /// A group lasts until its points are used up about once, so that loading it is worth the time.
    group_steps: usize,
    /// By index in `surveys`.
    group: BTreeMap<usize, (Tile, C::Notes)>,
    step: usize,
}

impl<C: Cutter> Tiles<C> {
    pub(super) fn new(surveys: Vec<TileSurvey>, cutter: C, seed: u64, batch: usize) -> Self {
        let points = surveys.iter().map(|survey| survey.facts.points);
        let group_len =
            (GROUP_POINTS / points.clone().max().unwrap_or(1)).clamp(1, LARGEST_GROUP).min(surveys.len());
        let group_steps =
            (points.sum::<usize>() * group_len / surveys.len()).div_ceil(batch * cutter.points());
        Self {
            shapes: cutter.shapes(),
            surveys,
            cutter,
            seed,
            batch,
            group_len,
            group_steps,
            group: BTreeMap::new(),
            step: 0,
        }
    }

    fn groups(&self) -> usize {
        self.surveys.len().div_ceil(self.group_len)
    }

    pub(super) fn cutter(&self) -> &C {
        &self.cutter
    }

    /// How many groups came before that of `step`.
    pub(super) fn turn(&self, step: usize) -> usize {
        step.saturating_sub(1) / self.group_steps
    }

    /// Any tile of the group, each as likely as another.
    pub(super) fn member(&self, key: Key) -> (&TileSurvey, &(Tile, C::Notes)) {
        let (&index, member) =
            self.group.iter().nth(key.below(self.group.len())).expect("the draw is below the count");
        (&self.surveys[index], member)
    }

    /// A tile of the group, by its share of the centres.
    fn choose(&self, key: Key) -> &(Tile, C::Notes) {
        let centres = |index: &usize| self.cutter.centres(&self.surveys[*index]);
        let mut rest = key.with_name("tile").below(self.group.keys().map(centres).sum());
        let is_chosen =
            |(index, _): &(&usize, _)| rest.checked_sub(centres(index)).map(|less| rest = less).is_none();
        self.group.iter().find(is_chosen).expect("the draw is below the sum").1
    }
}

impl<C: Cutter> Source for Tiles<C> {
    fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn tile_facts(&self) -> Option<&Facts> {
        Some(&self.surveys[0].facts)
    }

    fn steps_per_epoch(&self) -> usize {
        self.groups() * self.group_steps
    }

    fn footprint(&self, plan: &Plan) -> Footprint {
        let mut sizes: Vec<_> =
            self.surveys.iter().map(|survey| survey.bytes() + self.cutter.notes_bytes(survey)[0]).collect();
        sizes.sort_unstable();
        let listing = self
            .surveys
            .iter()
            .map(|survey| listing_bytes::<TileSurvey>(&survey.file.path) + survey.own_bytes());
        let resident = sizes.iter().rev().take(self.group_len).sum::<usize>() + listing.sum::<usize>();
        let most = |bytes: &dyn Fn(&TileSurvey) -> usize| self.surveys.iter().map(bytes).max().unwrap_or(0);
        // A decoder's small blocks come on top of the pages that the allocator keeps from any earlier peak.
        let resident = resident + most(&TileSurvey::reading_bytes);
        let beginning = resident + most(&|survey| self.cutter.notes_bytes(survey)[1]);
        let filling = workers(plan.threads, plan.chunk) * self.cutter.cutting_bytes();
        Footprint { opening: resident, resident, beginning, filling }
    }

    fn open(&mut self, _: &Plan) -> Result<()> {
        self.cutter.announce(&self.surveys)?;
        self.surveys.iter().for_each(TileSurvey::warn);
        let points = counted(self.surveys.iter().map(|survey| survey.facts.points).sum(), "point");
        match &self.surveys[..] {
            [survey] => log::info!("data: {}, {points}", survey.file.path.display()),
            surveys => log::info!(
                "data: {}, {points}; a batch is drawn from {}",
                counted(surveys.len(), "tile"),
                self.group_len
            ),
        }
        Ok(())
    }

    fn begin(&mut self, step: usize) -> Result<usize> {
        let (turn, count) = (self.turn(step), self.surveys.len());
        let order = Key::new(self.seed, Purpose::EpochOrder).with(turn / self.groups());
        // The last group of an epoch is filled up from the first.
        let members: Vec<_> = (turn % self.groups() * self.group_len..)
            .take(self.group_len)
            .map(|place| order.shuffled(place % count, count))
            .collect();
        self.group.retain(|index, _| members.contains(index));
        for index in members {
            self.surveys[index].file.check_unchanged()?;
            if !self.group.contains_key(&index) {
                let tile = self.surveys[index].load()?;
                let notes = self.cutter.notes(&tile);
                self.group.insert(index, (tile, notes));
            }
        }
        self.step = step;
        Ok(self.batch)
    }

    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()> {
        let step = Key::new(self.seed, Purpose::Squares).with(self.step);
        cut_each(&self.cutter, step, piece, values, |key| self.choose(key));
        Ok(())
    }
}
