//! A class for every point of a tile, by the votes of the overlapping blocks that hold it.

use crate::cloud::{Tile, TileSurvey};
use crate::data::{Batch, Blocks, Cover, Source};
use crate::error::Result;
use crate::models::state::values;
use crate::models::{Part, Work, most_likely};
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::planner::Job;
use crate::size::{Bytes, counted};
use crate::train::{Progress, RunConfig, Workload};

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
        let labels = votes.chunks(classes).map(|votes| most_likely(votes) as u16).collect();
        drop(votes);
        Ok(take(cover.tile(), labels))
    }
}

/// Adds the softmax of `logits`, times `weight`.
fn vote(logits: &[f32], weight: f32, votes: &mut [f32]) {
    let highest = logits[most_likely(logits)];
    let odds = logits.iter().map(|logit| (logit - highest).exp());
    let scale = weight / odds.clone().sum::<f32>();
    votes.iter_mut().zip(odds).for_each(|(vote, odds)| *vote += scale * odds);
}
