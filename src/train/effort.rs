//! What a plan costs beside a single pass: its arithmetic, its traffic to the disk, and each boundary's fate.

use serde::{Deserialize, Serialize};

use super::Workload;
use crate::config::Choice;
use crate::models::Work;
use crate::schedule::BoundaryUse;
use crate::schedule::plan::{Boundaries, Plan, Spill, Storage};
use crate::schedule::planner::{Job, Request};

/// Of one step, or of inference on one batch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Effort {
    /// The counted operations, over those of a single pass.
    pub(crate) arithmetic: f64,
    /// What is written to the spill folder, or to a GPU's host.
    pub(crate) spilled_bytes: usize,
    pub(crate) read_back_bytes: usize,
}

/// The plan that the same budget would get with a spill folder on a usual disk.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct WithSpill {
    #[serde(flatten)]
    pub(crate) effort: Effort,
    /// Estimated, over that of the plan without a folder.
    pub(crate) time: f64,
    pub(crate) assumed_bytes_per_second: usize,
}

impl Workload<'_> {
    fn single_pass(&self, plan: &Plan) -> Plan {
        Plan { chunk: self.units(), storage: Storage::KEEP, ..*plan }
    }

    pub(crate) fn effort(&self, plan: &Plan) -> Effort {
        let mut effort = Effort { arithmetic: 1.0, spilled_bytes: 0, read_back_bytes: 0 };
        let scheduler = &self.config.model.definition.scheduler;
        match self.work {
            Work::Infer(part) => {
                let count = |plan: &Plan| {
                    let (setting, end) = (self.setting(plan), scheduler.graph.output(part.name()));
                    scheduler.evaluation(end, setting).arithmetic()
                };
                effort.arithmetic = count(plan) / count(&self.single_pass(plan));
            }
            Work::Train if self.scheduled(plan.strategy).is_some() => {
                let mut counted = 0.0;
                for estimate in self.estimates(plan) {
                    counted += estimate.arithmetic;
                    effort.spilled_bytes += estimate.traffic[0];
                    effort.read_back_bytes += estimate.traffic[1];
                }
                let single: f64 =
                    self.estimates(&self.single_pass(plan)).map(|estimate| estimate.arithmetic).sum();
                effort.arithmetic = counted / single;
            }
            _ => {}
        }
        Effort { arithmetic: (effort.arithmetic * 1000.0).round() / 1000.0, ..effort }
    }

    /// Of each loss in turn.
    pub(crate) fn boundaries(&self, plan: &Plan) -> Vec<BoundaryUse> {
        if self.scheduled(plan.strategy).is_none() {
            return Vec::new();
        }
        let losses =
            self.config.model.architecture.objectives().iter().flat_map(|objective| objective.losses);
        let (split, mut found) = (self.setting(plan).split, Vec::new());
        for (loss, (schedule, _)) in losses.zip(self.schedules(plan).into_iter().flatten()) {
            found.extend(schedule.boundaries(split, loss));
        }
        found
    }

    /// `None` if a folder is named already, or if the planner would not use one.
    pub(crate) fn with_spill(&self, request: &Request, plan: &Plan) -> Option<WithSpill> {
        let is_open =
            request.memory.spill.is_none() && request.gpu.is_none() && plan.storage.rule == Boundaries::Auto;
        let other = is_open.then(|| request.plan_spilling(self, Some(Spill::USUAL_DISK)).ok()).flatten()?;
        let effort = Some(self.effort(&other)).filter(|effort| effort.spilled_bytes > 0)?;
        let time = |plan: &Plan| {
            self.estimates(plan).map(|estimate| estimate.time).sum::<f64>() / plan.threads as f64
        };
        Some(WithSpill {
            effort,
            time: time(&other) / time(plan),
            assumed_bytes_per_second: Spill::USUAL_DISK.rates[0],
        })
    }
}
