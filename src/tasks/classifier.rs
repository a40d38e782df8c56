//! A class for every point of a tile, by the votes of the overlapping blocks that hold it.

use std::ops::RangeInclusive;

use crate::cloud::{SQUARE, Tile, TileSurvey};
use crate::data::{Batch, Blocks, Cover, Source};
use crate::error::Result;
use crate::models::state::values;
use crate::models::{Part, Work, most_likely};
use crate::pretrained;
use crate::render::plot::short;
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::planner::Job;
use crate::size::{Bytes, counted};
use crate::train::{Progress, RunConfig, Workload};

/// A point is unsure if no class has this share of its votes.
const SURE_SHARE: f32 = 0.6;
/// The built-in model is unsure of fewer points than this share in each tile that it was trained on.
const MAX_UNSURE: f64 = 0.15;
/// The points a square metre that it was trained on, with some room.
const KNOWN_DENSITIES: RangeInclusive<f64> = 0.2..=150.0;

pub(super) fn is_built_in(config: &RunConfig) -> bool {
    config.model.weights.as_deref().and_then(pretrained::find).is_some()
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

    /// The side of a tile's cell, in which its points' places are given.
    pub(super) fn cell(&self, tile: &Tile) -> f64 {
        cell(tile, self.blocks.block)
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
        if is_built_in(config)
            && let Some(reason) = unfamiliarity(cover.tile(), blocks.block, votes.chunks(classes))
        {
            log::warn!(
                "{}: this is unlike the aerial lidar that the model was trained on, since {reason}. Check that its units are metres \
                 or are stated, look at the result, or fine-tune the model on a labelled tile",
                path.display()
            );
        }
        for votes in votes.chunks_mut(classes) {
            votes
                .iter_mut()
                .zip(&blocks.vocabulary.vote_weights)
                .for_each(|(vote, &weight)| *vote *= weight as f32);
        }
        let labels = votes.chunks(classes).map(|votes| most_likely(votes) as u16).collect();
        drop(votes);
        Ok(take(cover.tile(), labels))
    }
}

fn cell(tile: &Tile, block: f64) -> f64 {
    block * tile.growth / f64::from(SQUARE)
}

/// What sets a tile apart from the built-in model's training data, given the side of a `block` and each point's `votes`.
fn unfamiliarity<'a>(tile: &Tile, block: f64, votes: impl Iterator<Item = &'a [f32]>) -> Option<String> {
    let (cell, points) = (cell(tile, block), tile.points.len() as f64);
    let area = tile.cells.len() as f64 * cell * cell;
    // Of a sparse tile's cells many are empty, so its density follows from its blocks.
    let density =
        points / if tile.growth > 1.0 { tile.squares() as f64 * (block * tile.growth).powi(2) } else { area };
    let is_unsure = |votes: &[f32]| votes[most_likely(votes)] < SURE_SHARE * votes.iter().sum::<f32>();
    let own = tile.points.iter().zip(votes).filter(|(point, _)| tile.owns(point));
    let unsure = own.filter(|(_, votes)| is_unsure(votes)).count() as f64 / tile.own_points as f64;
    if !KNOWN_DENSITIES.contains(&density) {
        Some(format!("it has {} points a square metre", short(density)))
    } else if area < block * block / 2.0 {
        Some(format!("it covers only {} square metres", short(area)))
    } else {
        (unsure > MAX_UNSURE).then(|| format!("the model is unsure of {:.0}% of its points", 100.0 * unsure))
    }
}

/// Adds the softmax of `logits`, times `weight`.
fn vote(logits: &[f32], weight: f32, votes: &mut [f32]) {
    let highest = logits[most_likely(logits)];
    let odds = logits.iter().map(|logit| (logit - highest).exp());
    let scale = weight / odds.clone().sum::<f32>();
    votes.iter_mut().zip(odds).for_each(|(vote, odds)| *vote += scale * odds);
}
