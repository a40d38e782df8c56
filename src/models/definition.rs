//! What a model is made of, and what follows from that: its weights, its schedules and its dry runs.

use std::sync::Arc;

use burn::tensor::Device;

use super::config::starts_with_any;
use super::{Model, Objective, Part, Work};
use crate::config::Choice;
use crate::data::DryBatch;
use crate::graph::{Graph, slices_of};
use crate::memory::gemm;
use crate::memory::ledger::{LayerUse, Ledger};
use crate::memory::tape::Value;
use crate::schedule::plan::{Boundaries, Plan, Storage, Strategy};
use crate::schedule::{Estimate, Schedule, Scheduler, Setting, Target};
use crate::size::FLOAT;

pub(crate) struct Definition {
    pub(crate) scheduler: Scheduler,
}

impl From<Graph> for Definition {
    fn from(graph: Graph) -> Self {
        Self { scheduler: Scheduler::new(graph) }
    }
}

impl Objective {
    /// One for each of its losses.
    pub(crate) fn targets(&self, graph: &Graph, storage: Storage) -> impl Iterator<Item = Target> {
        let target = move |(index, name): (usize, &&str)| Target {
            loss: graph.loss(name),
            trained: self.parameters,
            follows_another: index > 0,
            shares_outputs: storage.rule == Boundaries::Keep,
        };
        self.losses.iter().enumerate().map(target)
    }
}

impl From<Arc<Graph>> for Definition {
    fn from(graph: Arc<Graph>) -> Self {
        Arc::unwrap_or_clone(graph).into()
    }
}

impl Definition {
    /// It then computes no gradient for the parameters whose names start with one of these.
    pub(super) fn freezing(self, prefixes: &[String]) -> Self {
        let mut graph = Arc::unwrap_or_clone(self.scheduler.graph);
        graph.tensors.iter_mut().for_each(|spec| spec.is_frozen |= starts_with_any(&spec.name, prefixes));
        graph.into()
    }

    pub(crate) fn graph(&self) -> &Graph {
        &self.scheduler.graph
    }

    pub(super) fn build(&self, objectives: &'static [Objective], seed: u64, device: &Device) -> Model {
        if self.graph().has_tiled_matmuls() {
            gemm::keep_matmuls_on_their_threads();
        }
        Model::new(self.scheduler.graph.clone(), objectives, seed, device)
    }

    /// What a chunk counts in one sample.
    pub(crate) fn slices(&self, sample_shape: &[usize]) -> usize {
        self.scheduler.slices(sample_shape)
    }

    /// `None` if a training step runs without it. Ranks cannot share Burn's own BatchNorm.
    pub(crate) fn scheduler(&self, strategy: Strategy, is_alone: bool) -> Option<&Scheduler> {
        (strategy != Strategy::Plain || !is_alone).then_some(&self.scheduler)
    }

    /// Those of an objective's losses, or none.
    pub(crate) fn schedules(
        &self,
        objective: &Objective,
        plan: &Plan,
        setting: Setting,
    ) -> Vec<(Schedule, Estimate)> {
        let Some(scheduler) = self.scheduler(plan.strategy, setting.split.share.is_alone()) else {
            return Vec::new();
        };
        objective
            .targets(&scheduler.graph, plan.storage)
            .map(|target| scheduler.training(target, setting, plan.storage))
            .collect()
    }

    /// Enters one chunk in eval mode, to the part's output or to the `loss`. Returns that value.
    pub(crate) fn dry_run_evaluation(&self, plan: &Plan, work: Work, loss: &str, batch: &DryBatch) -> Value {
        let (scheduler, graph) = (&self.scheduler, self.graph());
        let end = if let Work::Infer(part) = work { graph.output(part.name()) } else { graph.loss(loss) };
        let setting = Setting {
            shapes: batch.shapes,
            split: batch.split,
            kernels: plan.kernels(batch.ledger.is_on_gpu()),
        };
        let (samples, own) = batch.split.locate(batch.split.largest_chunk());
        let mut shape = [vec![samples.len()], graph.shapes(end, batch.shapes).swap_remove(end)].concat();
        if slices_of(&shape[1..]) > 1 {
            shape[1] = (own.len() * shape[1]).div_ceil(batch.split.slices);
        }
        let output_bytes = shape.iter().product::<usize>() * FLOAT;
        Value::constant(
            scheduler.evaluation(end, setting).forecast(batch.ledger, batch.filling, output_bytes),
            shape,
        )
    }

    /// The same for a part on the fused kernels, as previews run.
    pub(super) fn dry_run_inference(&self, plan: &Plan, part: Part, batch: &DryBatch) -> Value {
        self.dry_run_evaluation(&Plan { strategy: Strategy::Fused, ..*plan }, Work::Infer(part), "", batch)
    }

    /// The layers that a part runs, and the shape that it makes of one sample with arrays of these `shapes`.
    pub(crate) fn layers(&self, part: Part, shapes: &[Vec<usize>]) -> (Vec<LayerUse>, Vec<usize>) {
        let (ledger, slices) = (Ledger::new("", false), self.slices(&shapes[0]));
        let split = crate::chunk::Split::new(1, slices, slices, true);
        let batch = DryBatch { ledger: &ledger, shapes, split, filling: 0 };
        let output =
            self.dry_run_evaluation(&Plan::lean(Strategy::Plain, slices, 1), Work::Infer(part), "", &batch);
        (ledger.forecast().layers, output.shape[1..].into())
    }
}
