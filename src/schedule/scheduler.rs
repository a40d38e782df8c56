//! Chooses a training step's schedule, for one chunk and one amount of memory.
//!
//! The [search](super::search) ignores the chunk, so its placements are only candidates. They are timed in full
//! in the order of a bound on their time, until no other can be faster.

use std::sync::Arc;

use super::dry_run::Costs;
use super::evaluation::Evaluation;
use super::placement::{Draft, Hold, Placement, StepLoad};
use super::plan::{Boundaries, Spill, Storage};
use super::program::{Program, Target};
use super::search::{Breadth, frontier};
use super::{Estimate, Memo, Schedule, Setting};
use crate::chunk::Split;
use crate::graph::{Graph, Kernels, NodeId};

/// With slabs, the placements of one search that are compared have about so many steps in all.
const COMPARED_STEPS: usize = 10_000;
/// A program of whole samples with at most so many steps gets a second, wider search without spilling.
const SMALL_PROGRAM: usize = 200;
/// The share of the chunks' own time that a bound counts. It is estimated from one chunk, and others can take less.
const CERTAIN: f64 = 0.9;

/// A loss or an output, and the [`Setting`] of its schedule.
#[derive(PartialEq)]
struct Key {
    end: NodeId,
    shapes: Vec<Vec<usize>>,
    split: Split,
    kernels: Kernels,
}

impl Key {
    fn new(end: NodeId, Setting { shapes, split, kernels }: Setting) -> Self {
        Self { end, shapes: shapes.into(), split, kernels }
    }
}

/// What all chunks and budgets share.
struct Study {
    program: Arc<Program>,
    /// With the whole batch as its chunk.
    whole: Split,
    /// Of each step, on this rank's share.
    times: Vec<f64>,
    all_kept: Placement,
    frontiers: Memo<Option<Spill>, Arc<[Placement]>>,
}

/// Keeps every value of a program. Its times are those of the `whole` batch in one chunk.
pub(super) fn draft(program: &Program, whole: Split, spill: Option<Spill>) -> Draft {
    let units = whole.samples * whole.slices;
    let times = program.times(Split { chunk: units, ..whole });
    let load = |(id, time): (usize, f64)| StepLoad {
        operands: program.steps[id].operands.iter().map(|operand| operand.value).collect(),
        stage: program.steps[id].stage,
        is_sink: program.steps[id].is_sink(),
        time,
        bytes: program.unit_bytes(id, units) / whole.share.ranks,
    };
    let spill = spill.map(|spill| (spill, program.kernels.threads));
    Draft::new(times.into_iter().enumerate().map(load).collect(), program.stages(), spill)
}

impl Study {
    /// Every value is kept, spilled or left to be computed again, as `rule` says.
    fn by_rule(&self, rule: Boundaries) -> Placement {
        let mut draft = draft(&self.program, self.whole, None);
        for value in 0..self.program.steps.len() {
            // The batch's arrays are loaded again, and never spilled.
            let is_dropped =
                rule == Boundaries::Replay || rule == Boundaries::Spill && self.program.is_data(value);
            draft.allow(value, 0..draft.stages, !is_dropped);
            draft.spill(value, rule == Boundaries::Spill);
        }
        draft.settle();
        draft.placement()
    }
}

/// A graph, and what has been found out about its schedules.
pub(crate) struct Scheduler {
    pub(crate) graph: Arc<Graph>,
    /// Also by whether chunks can be slabs, and whether losses share outputs.
    studies: Memo<(Key, [bool; 2]), Arc<Study>>,
    chosen: Memo<(Key, Storage), (Schedule, Estimate)>,
    /// What evaluations in slabs keep.
    kept: Memo<Key, Vec<Hold>>,
    slices: Memo<Vec<usize>, usize>,
}

impl Scheduler {
    pub(crate) fn new(graph: impl Into<Arc<Graph>>) -> Self {
        Self {
            graph: graph.into(),
            studies: Memo::new(),
            chosen: Memo::new(),
            kept: Memo::new(),
            slices: Memo::new(),
        }
    }

    /// Frees what planning has left, which no forecast counts.
    pub(crate) fn forget(&self) {
        self.studies.clear();
        self.chosen.clear();
        self.kept.clear();
    }

    /// As [`Graph::slices`].
    pub(crate) fn slices(&self, sample_shape: &[usize]) -> usize {
        self.slices.get(sample_shape.into(), || self.graph.slices(sample_shape))
    }

    /// In eval mode, to an output or to a loss.
    pub(crate) fn evaluation(&self, end: NodeId, setting: Setting) -> Evaluation {
        let evaluation = Evaluation::new(&self.graph, end, setting);
        if !setting.split.has_slabs() {
            return evaluation;
        }
        // One choice serves any number of threads.
        let setting = Setting { kernels: Kernels { threads: 1, ..setting.kernels }, ..setting };
        let leanest = || Evaluation::new(&self.graph, end, setting).leanest_holds();
        evaluation.holding(&self.kept.get(Key::new(end, setting), leanest))
    }

    /// The fastest schedule that `storage` allows, or the smallest if none fits its room.
    pub(crate) fn training(
        &self,
        target: Target,
        setting: Setting,
        storage: Storage,
    ) -> (Schedule, Estimate) {
        self.chosen.get((Key::new(target.loss, setting), storage), || {
            let mut contest = Contest::new(self, target, setting, storage);
            contest.by_rule().or_else(|| contest.fastest(f64::INFINITY)).unwrap_or_else(|| contest.smallest())
        })
    }

    /// The time of that schedule, if it fits the room and is below `to_beat`.
    pub(crate) fn time(
        &self,
        target: Target,
        setting: Setting,
        storage: Storage,
        to_beat: f64,
    ) -> Option<f64> {
        let mut contest = Contest::new(self, target, setting, storage);
        let (_, estimate) = contest.by_rule().or_else(|| contest.fastest(to_beat))?;
        (estimate.peak_bytes <= storage.room && estimate.time < to_beat).then_some(estimate.time)
    }

    fn study(&self, target: Target, setting: Setting) -> Arc<Study> {
        let whole =
            Split { chunk: setting.split.samples * setting.split.slices, is_whole: true, ..setting.split };
        let key = Key::new(target.loss, Setting { split: whole, ..setting });
        self.studies.get((key, [setting.split.has_slabs(), target.shares_outputs]), || {
            let program = Arc::new(Program::new(self.graph.clone(), target.loss, Some(target), setting));
            let mut draft = draft(&program, whole, None);
            let (times, all_kept) = (draft.steps.iter().map(|step| step.time).collect(), draft.placement());
            Arc::new(Study { program, whole, times, all_kept, frontiers: Memo::new() })
        })
    }
}

/// The comparison of placements for one chunk and one room.
struct Contest<'a> {
    scheduler: &'a Scheduler,
    target: Target,
    setting: Setting<'a>,
    storage: Storage,
    study: Arc<Study>,
    costs: Costs,
    /// The stage with the highest peak in the last schedule that was added up.
    highest_stage: usize,
}

impl<'a> Contest<'a> {
    fn new(scheduler: &'a Scheduler, target: Target, setting: Setting<'a>, storage: Storage) -> Self {
        let study = scheduler.study(target, setting);
        let highest_stage = study.program.stages() - 1;
        Self { scheduler, target, setting, storage, study, costs: Costs::default(), highest_stage }
    }

    fn schedule(&self, placement: &Placement) -> Schedule {
        Schedule::new(self.study.program.clone(), &placement.holds, self.setting.split)
    }

    fn add_up(&mut self, mut schedule: Schedule, room: usize) -> (Schedule, Estimate) {
        let estimate = schedule.fit_with(self.setting.split, Storage { room, ..self.storage }, &self.costs);
        self.highest_stage = estimate.highest_stage;
        (schedule, estimate)
    }

    /// `None` if the choice is the planner's.
    fn by_rule(&mut self) -> Option<(Schedule, Estimate)> {
        let is_one_chunk = self.setting.split.chunks().nth(1).is_none();
        let schedule = match self.storage.rule {
            Boundaries::Auto => return None,
            Boundaries::Keep => self.schedule(&self.study.all_kept),
            Boundaries::Replay if is_one_chunk => self.schedule(&self.study.all_kept),
            rule => self.schedule(&self.study.by_rule(rule)),
        };
        Some(self.add_up(schedule, self.storage.room))
    }

    /// Without spilling, and with it if the storage allows.
    fn frontiers(&self) -> Vec<Arc<[Placement]>> {
        let Setting { kernels, .. } = self.setting;
        let kernels =
            Kernels { threads: if kernels.is_on_gpu { 1 } else { self.storage.threads }, ..kernels };
        let [own, of_whole] = [self.setting.split, self.study.whole]
            .map(|split| self.scheduler.study(self.target, Setting { kernels, split, ..self.setting }));
        // Slabs often leave the stages as they are.
        let stages = |study: &Study| study.program.steps.iter().map(|step| step.stage).collect::<Vec<_>>();
        let study = if stages(&own) == stages(&of_whole) { of_whole } else { own };
        let search = |spill: Option<Spill>| {
            let is_small =
                spill.is_none() && study.program.depth == 1 && study.program.steps.len() <= SMALL_PROGRAM;
            let mut found = frontier(draft(&study.program, study.whole, spill), Breadth::NARROW);
            if is_small {
                found.extend(frontier(draft(&study.program, study.whole, spill), Breadth::WIDE));
            }
            found.into()
        };
        let spills = [None].into_iter().chain(self.storage.spill.map(Some));
        spills.map(|spill| study.frontiers.get(spill, || search(spill))).collect()
    }

    /// A bound on a placement's peak, from the stages that are likeliest to set it. `None` if the disk cannot hold it.
    fn least_peak(&self, placement: &Placement, schedule: &Schedule) -> Option<usize> {
        let stages = [placement.score.fullest_stage, self.highest_stage];
        let is_on_disk = schedule.file_bytes <= self.storage.spill.map_or(0, |spill| spill.limit);
        is_on_disk.then(|| schedule.peak_in(&stages, self.setting.split, &self.costs))
    }

    fn fastest(&mut self, mut to_beat: f64) -> Option<(Schedule, Estimate)> {
        let (study, room) = (self.study.clone(), self.storage.room);
        let (chunked, shares) = (study.program.times(self.setting.split), study.program.least_shares());
        let thread_share = (self.setting.kernels.threads as f64 / self.storage.threads as f64).min(1.0);
        let least_time = |placement: &Placement| {
            let (mut computing, mut chunking) = (0.0, 0.0);
            for (step, &stages) in placement.computed.iter().enumerate() {
                let (calls, whole) = (f64::from(stages) * shares[step], study.times[step].min(chunked[step]));
                computing += calls * whole;
                chunking += calls * CERTAIN * (chunked[step] - whole);
            }
            // Most of what chunks add can hide behind the disk.
            let waiting = placement.score.waiting * thread_share - chunking * (1.0 - Spill::EXPOSED);
            computing + chunking + waiting.max(0.0)
        };
        if room == 0 || least_time(&study.all_kept) >= to_beat {
            return None;
        }
        let (split, has_slabs) = (self.setting.split, study.program.has_slabs);
        if !has_slabs && study.program.least_peak(split.chunk.min(split.own().len()) / split.slices) > room {
            return None;
        }
        // With slabs, computing a value again can be faster than joining its pieces.
        if !has_slabs && study.all_kept.score.kept_bytes <= room {
            let ideal = self.add_up(self.schedule(&study.all_kept), usize::MAX);
            if ideal.1.peak_bytes <= room {
                return Some(ideal);
            }
        }
        let frontiers = self.frontiers();
        let placements = [&study.all_kept].into_iter().chain(compared(&study.program, &frontiers));
        let within = placements.filter(|placement| placement.score.kept_bytes <= room);
        let mut candidates: Vec<_> = within.map(|placement| (least_time(placement), placement)).collect();
        candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut best = None;
        for (least_time, placement) in candidates {
            if least_time >= to_beat {
                break;
            }
            let schedule = self.schedule(placement);
            if self.least_peak(placement, &schedule).is_none_or(|peak| peak > room) {
                continue;
            }
            let found = self.add_up(schedule, room);
            if found.1.peak_bytes <= room && found.1.time < to_beat {
                (to_beat, best) = (found.1.time, Some(found));
            }
        }
        best
    }

    fn smallest(&mut self) -> (Schedule, Estimate) {
        let (study, frontiers, room) = (self.study.clone(), self.frontiers(), self.storage.room);
        let mut best = self.add_up(self.schedule(&study.all_kept), room);
        let mut placements: Vec<_> = compared(&study.program, &frontiers).collect();
        placements.sort_by_key(|placement| placement.score.kept_bytes);
        // Each with a bound on its peak. The lowest bound is tried next, unless a placement yet unseen may be lower.
        let (mut unseen, mut seen) = (placements.into_iter().peekable(), Vec::<(usize, &Placement)>::new());
        loop {
            let lowest = seen.last().map_or(usize::MAX, |lowest| lowest.0).min(best.1.peak_bytes);
            if let Some(placement) = unseen.next_if(|placement| placement.score.kept_bytes < lowest) {
                seen.extend(
                    self.least_peak(placement, &self.schedule(placement)).map(|peak| (peak, placement)),
                );
                seen.sort_by_key(|&(peak, _)| std::cmp::Reverse(peak));
                continue;
            }
            let Some((_, placement)) = seen.pop().filter(|&(peak, _)| peak < best.1.peak_bytes) else {
                return best;
            };
            let schedule = self.schedule(placement);
            if self.least_peak(placement, &schedule).is_some_and(|peak| peak < best.1.peak_bytes) {
                let found = self.add_up(schedule, room);
                best = if found.1.peak_bytes < best.1.peak_bytes { found } else { best };
            }
        }
    }
}

/// The bound on a placement's time knows no halos, so with slabs it rules out few. A large program then compares only
/// some. They are the same for every room, or else a larger one could be slower.
fn compared<'a>(
    program: &'a Program,
    frontiers: &'a [Arc<[Placement]>],
) -> impl Iterator<Item = &'a Placement> {
    let steps = if program.has_slabs { program.steps.len() } else { 0 };
    frontiers
        .iter()
        .flat_map(move |all| all.iter().step_by((all.len() * steps).div_ceil(COMPARED_STEPS).max(1)))
}
