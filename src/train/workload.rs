//! The dry run of a whole command. The planner and `summary` both read this one forecast.

use std::sync::OnceLock;

use super::{RunConfig, curve};
use crate::chunk::{ParameterGradients, Split};
use crate::data::{BLOCK_BYTES, DryBatch, Footprint, Source};
use crate::error::Result;
use crate::formats::{BUFFER_BYTES, has_extension};
use crate::graph::whole;
use crate::memory::gemm;
use crate::memory::ledger::{Block, Forecast, GpuNeeds, Kind, LayerUse, Ledger};
use crate::memory::tape::Tape;
use crate::models::{Objective, Part, Work};
use crate::schedule::plan::{Plan, Spill, Storage, Strategy};
use crate::schedule::planner::{CostModel, Job, ScheduledJob};
use crate::schedule::{Estimate, Memo, Schedule, Setting, spill};
use crate::size::{FLOAT, KIB};
use crate::system::process;
use crate::system::ranks::Share;

/// A kept chunk's tensor handle, and the rounding of its block.
const PER_KEPT_CHUNK: usize = 5 * KIB;
/// The names, handles and schedule entries of one node or tensor of a graph. The process's floor covers the first ones.
const PER_GRAPH_ITEM: usize = 7 * KIB;
const GRAPH_ITEMS_IN_FLOOR: usize = 100;

pub(crate) struct Workload<'a> {
    pub(super) config: &'a RunConfig,
    pub(super) source: &'a dyn Source,
    validation: Option<&'a dyn Source>,
    pub(super) work: Work,
    /// Of the whole model, whichever part runs.
    layers: Vec<LayerUse>,
    largest_layer: usize,
    weight_bytes: usize,
    /// What the command holds throughout, besides.
    held_bytes: usize,
    /// What `memory.spill` names, once it has been timed.
    disk: OnceLock<Result<Spill, String>>,
    /// Of the plans that have been forecast. The planner asks for some again and again.
    peaks: Memo<Plan, usize>,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(config: &'a RunConfig, source: &'a dyn Source, work: Work) -> Self {
        let shapes = config.model.architecture.schema(Work::Infer(Part::Whole)).smallest_shapes();
        let (layers, _) = config.model.definition.layers(Part::Whole, &shapes);
        Self {
            config,
            source,
            validation: None,
            work,
            largest_layer: layers
                .iter()
                .map(|layer| layer.parameters.max(layer.buffer_bytes / FLOAT))
                .max()
                .unwrap_or(0),
            weight_bytes: layers.iter().map(|layer| layer.parameters * FLOAT + layer.buffer_bytes).sum(),
            layers,
            held_bytes: 0,
            disk: OnceLock::new(),
            peaks: Memo::new(),
        }
    }

    pub(crate) fn holding(self, held_bytes: usize) -> Self {
        Self { held_bytes, ..self }
    }

    pub(crate) fn validating(self, validation: Option<&'a (dyn Source + 'static)>) -> Self {
        Self { validation: validation.map(|source| source as _), ..self }
    }

    /// Of the layers whose names start with `prefix`.
    pub(crate) fn parameters(&self, prefix: &str) -> usize {
        self.layers.iter().filter(|layer| layer.name.starts_with(prefix)).map(|layer| layer.parameters).sum()
    }

    /// Of one sample's output, with channels last.
    pub(crate) fn output_shape(&self) -> Vec<usize> {
        self.config.model.definition.layers(self.work.part(), self.source.shapes()).1
    }

    /// Of a whole batch of input, as users see it.
    pub(crate) fn input_shape(&self) -> Vec<usize> {
        [vec![self.source.batch()], self.config.data.preparation.layout().outer(self.source.sample_shape())]
            .concat()
    }

    /// What a chunk counts in one sample.
    pub(crate) fn slices(&self) -> usize {
        self.config.model.definition.slices(self.source.sample_shape())
    }

    /// Of a full batch.
    pub(super) fn setting(&self, plan: &Plan) -> Setting<'a> {
        let (samples, slices) = (self.source.batch(), self.slices());
        let split =
            Split::new(samples, slices, plan.chunk, plan.chunk >= samples * slices).shared(self.config.share);
        Setting { shapes: self.source.shapes(), split, kernels: plan.kernels(self.config.device.is_gpu()) }
    }

    /// For each objective, those of its losses. A step that follows no schedule has none for any.
    pub(super) fn schedules(&self, plan: &Plan) -> Vec<Vec<(Schedule, Estimate)>> {
        let of_objective =
            |objective| self.config.model.definition.schedules(objective, plan, self.setting(plan));
        self.config.model.architecture.objectives().iter().map(of_objective).collect()
    }

    pub(super) fn estimates(&self, plan: &Plan) -> impl Iterator<Item = Estimate> + use<> {
        self.schedules(plan).into_iter().flatten().map(|(_, estimate)| estimate)
    }

    fn batch<'b>(&'b self, ledger: &'b Ledger, plan: &Plan) -> DryBatch<'b> {
        let (Setting { shapes, split, .. }, filling) =
            (self.setting(plan), self.source.footprint(plan).filling);
        DryBatch { ledger, shapes, split, filling }
    }

    /// Enters all that comes before the first batch. Returns what stays from then on.
    fn dry_run_start(&self, ledger: &Ledger, plan: &Plan) -> Vec<Block> {
        let (is_training, data) = (self.work == Work::Train, self.source.footprint(plan));
        let is_by_sample = plan.strategy == Strategy::Fused && self.cost_model(plan.strategy).is_by_sample;
        let busy = if is_by_sample { plan.threads.min(plan.chunk) } else { plan.threads };
        let floor = if ledger.is_on_gpu() {
            process::gpu_floor() + 2 * self.weight_bytes
        } else {
            process::floor(plan.threads, busy)
        };
        let graph = self.config.model.definition.graph();
        let items = (graph.nodes.len() + graph.tensors.len()).saturating_sub(GRAPH_ITEMS_IN_FLOOR);
        let mut held =
            vec![ledger.hold(Kind::Floor, floor + items * PER_GRAPH_ITEM + graph.constant_bytes())];
        if self.config.memory.spill.is_some() && self.scheduled(Strategy::Fused).is_some() {
            // Timing the disk takes as much as spilling does.
            let spilling = ledger.hold(Kind::Floor, spill::RESIDENT_BYTES);
            held.extend(plan.storage.uses_folder().then_some(spilling));
        }
        if plan.strategy != Strategy::Fused && !ledger.is_on_gpu() {
            held.push(ledger.hold(Kind::Scratch, gemm::residue(plan.threads)));
        }
        let buffers = if is_training { self.config.optimizer.buffers().len().max(1) } else { 1 };
        ledger.buffer(buffers * self.largest_layer * FLOAT);
        held.push(ledger.hold(Kind::Data, self.held_bytes));
        ledger.phase("open data");
        ledger.touch(Kind::Data, data.opening);
        held.push(ledger.hold(Kind::Data, data.resident));

        ledger.phase("load model");
        held.push(ledger.hold(Kind::Weights, self.weight_bytes));
        let files = self.config.model.loaded_files();
        let loaded = if files.is_empty() { 0 } else { self.replaced_bytes() + BUFFER_BYTES };
        // Only safetensors are decoded piece by piece; another file's tensor may be f64.
        let is_streamed = files.iter().all(|path| has_extension(path, "safetensors"));
        ledger.touch(Kind::Scratch, loaded + if is_streamed { 1 } else { 3 } * self.largest_layer * FLOAT);
        if is_training {
            // The last good weights, and the optimiser's state.
            held.push(ledger.hold(Kind::Weights, self.weight_bytes));
            held.push(
                ledger.hold(
                    Kind::Optimizer,
                    self.config.optimizer.buffers().len() * self.parameters("") * FLOAT,
                ),
            );
        }
        if let Some((_, footprint)) = self.held_out(plan) {
            ledger.phase("open validation");
            ledger.touch(Kind::Data, footprint.opening);
            held.push(ledger.hold(Kind::Data, footprint.resident));
        }
        held
    }

    /// What is there twice while all tensors are made anew. On the CPU each old one is freed at once.
    fn replaced_bytes(&self) -> usize {
        if self.config.device.is_gpu() { self.weight_bytes } else { self.largest_layer * FLOAT }
    }

    fn held_out(&self, plan: &Plan) -> Option<(&'a dyn Source, Footprint)> {
        self.validation.map(|source| (source, source.footprint(&plan.keeping_nothing())))
    }

    pub(crate) fn forecast(&self, plan: &Plan) -> Forecast {
        let (ledger, data) = (Ledger::new("start", self.config.device.is_gpu()), self.source.footprint(plan));
        let _held = self.dry_run_start(&ledger, plan);
        if self.work != Work::Train {
            ledger.phase("next batch");
            ledger.touch(Kind::Data, data.beginning - data.resident);
            ledger.phase("forward");
            self.dry_run_evaluation(&ledger, plan);
            return ledger.forecast();
        }
        let schedules = self.schedules(plan);
        let most = |bytes: fn(&Estimate) -> usize| {
            schedules.iter().flatten().map(|(_, estimate)| bytes(estimate)).max().unwrap_or(0)
        };
        ledger.phase("next batch");
        let _lingering = ledger.hold_many(Kind::Activations, most(|estimate| estimate.lingering_bytes));
        let is_on_host = plan.storage.spill.is_some_and(|spill| spill.is_on_host);
        let _spilled = is_on_host.then(|| ledger.hold(Kind::Data, most(|estimate| estimate.file_bytes)));
        ledger.touch(Kind::Data, data.beginning - data.resident);
        self.dry_run_step(&ledger, plan, &schedules);
        ledger.phase("save");
        ledger.touch(Kind::Scratch, 2 * self.largest_layer * FLOAT + BUFFER_BYTES);
        let layers = ledger.forecast().layers;
        if let Some((source, footprint)) = self.held_out(plan) {
            ledger.phase("validate");
            ledger.touch(Kind::Data, footprint.beginning - footprint.resident);
            let scoring = Self {
                source,
                work: Work::Score,
                layers: Vec::new(),
                disk: OnceLock::new(),
                peaks: Memo::new(),
                ..*self
            };
            scoring.dry_run_evaluation(&ledger, &plan.keeping_nothing());
        }
        if self.config.train.pictures {
            ledger.phase("pictures");
            ledger.touch(Kind::Scratch, curve::drawing_bytes());
            // The first rank draws by itself.
            let mut batch = self.batch(&ledger, plan);
            batch.split.share = Share::ALONE;
            self.config.model.architecture.dry_run_preview(&self.config.model.definition, plan, batch);
        }
        Forecast { layers, ..ledger.forecast() }
    }

    fn dry_run_evaluation(&self, ledger: &Ledger, plan: &Plan) {
        for loss in self.config.model.architecture.objectives()[0].losses {
            let _output = self.config.model.definition.dry_run_evaluation(
                plan,
                self.work,
                loss,
                &self.batch(ledger, plan),
            );
            ledger.touch(Kind::Scratch, BUFFER_BYTES + BLOCK_BYTES);
        }
    }

    fn dry_run_step(&self, ledger: &Ledger, plan: &Plan, schedules: &[Vec<(Schedule, Estimate)>]) {
        let own_samples = self.config.share.largest(self.source.batch());
        let kept_samples = (plan.kept_chunks * plan.chunk).min(own_samples);
        let kept_bytes = kept_samples * self.source.sample_shape().iter().product::<usize>() * FLOAT;
        let _kept = ledger.hold_many(Kind::Data, kept_bytes + plan.kept_chunks * PER_KEPT_CHUNK);
        ledger.buffer(kept_bytes / plan.kept_chunks.max(1));
        let batch = self.batch(ledger, plan);
        for (objective, schedules) in self.config.model.architecture.objectives().iter().zip(schedules) {
            let _sums = self.dry_run_objective(objective, schedules, plan, &batch);
            ledger.phase(phase(objective.parameters, "update"));
            let left_bytes = schedules.iter().map(|(_, estimate)| estimate.left_bytes).sum();
            let _left = ledger.hold_many(Kind::Activations, left_bytes);
            ledger.touch(Kind::Weights, self.replaced_bytes());
        }
    }

    /// Returns the summed gradients.
    fn dry_run_objective(
        &self,
        objective: &Objective,
        schedules: &[(Schedule, Estimate)],
        plan: &Plan,
        batch: &DryBatch,
    ) -> Block {
        let (ledger, parameters) = (batch.ledger, self.parameters(objective.parameters));
        let graph = self.config.model.definition.graph();
        for (index, loss) in objective.losses.iter().enumerate() {
            if let Some((schedule, _)) = schedules.get(index) {
                schedule.forecast(ledger, batch.split, batch.filling, |stage| phase(loss, stage));
                continue;
            }
            let mut tape = Tape::new(ledger, plan.threads, objective.parameters);
            ledger.phase(phase(loss, "forward"));
            let _earlier = (index > 0).then(|| ledger.hold(Kind::Gradients, parameters * FLOAT));
            let root = whole::dry_run(
                graph,
                graph.loss(loss),
                &mut tape,
                batch.split.samples,
                batch.shapes,
                |array| batch.load(array, None),
            );
            ledger.phase(phase(loss, "backward"));
            drop(tape.backward(root));
        }
        // One by one, the gradients turn into sums in f64.
        ledger.phase(phase(objective.parameters, "update"));
        ledger.hold(Kind::Gradients, ParameterGradients::bytes(parameters))
    }
}

/// The name of a `stage` of a loss or an objective, whose own `name` is empty if the step has no other.
fn phase(name: &str, stage: &str) -> String {
    if name.is_empty() { stage.into() } else { format!("{name}: {stage}") }
}

impl Job for Workload<'_> {
    fn units(&self) -> usize {
        self.config.share.largest(self.source.batch() * self.slices())
    }

    fn cost_model(&self, strategy: Strategy) -> CostModel {
        self.config.model.architecture.cost_model(strategy, self.source.sample_shape())
    }

    fn replays(&self, plan: &Plan) -> bool {
        self.work == Work::Train
            && self.cost_model(plan.strategy).is_by_sample
            && !self.schedules(plan).iter().flatten().any(|(schedule, _)| schedule.holds_data())
    }

    fn cacheable_files(&self) -> usize {
        self.source.cacheable_files()
    }

    fn peak_bytes(&self, plan: &Plan) -> usize {
        self.peaks.get(*plan, || self.forecast(plan).peak_bytes())
    }

    fn gpu_needs(&self, plan: &Plan) -> GpuNeeds {
        self.forecast(plan).gpu.unwrap_or_default()
    }

    fn scheduled(&self, strategy: Strategy) -> Option<&dyn ScheduledJob> {
        let scheduler = self.config.model.definition.scheduler(strategy, self.config.share.is_alone());
        scheduler.filter(|_| self.work == Work::Train).map(|_| self as _)
    }
}

impl ScheduledJob for Workload<'_> {
    fn slices(&self) -> usize {
        Workload::slices(self)
    }

    fn disk(&self) -> Result<Option<Spill>> {
        let Some(folder) = &self.config.memory.spill else { return Ok(None) };
        let (memory, device) = (&self.config.memory, self.config.device);
        let measured = self.disk.get_or_init(|| spill::measure(folder, memory.spill_budget, device));
        let chunk = memory.chunk.unwrap_or(self.units());
        measured.clone().map(Some).map_err(|problem| self.refuse_folder(folder, &problem, chunk))
    }

    fn file_bytes(&self, plan: &Plan) -> usize {
        self.estimates(plan).map(|estimate| estimate.file_bytes).max().unwrap_or(0)
    }

    fn room(&self, plan: &Plan, limit: usize) -> usize {
        let ledger = Ledger::new("", self.config.device.is_gpu());
        let _held = self.dry_run_start(&ledger, plan);
        let _filling = ledger.hold(Kind::Data, self.source.footprint(plan).filling);
        if ledger.is_on_gpu() {
            self.estimates(&Plan { storage: Storage::REPLAY, ..*plan })
                .for_each(|estimate| ledger.buffer(estimate.largest_buffer));
        }
        ledger.room(limit)
    }

    fn time(&self, plan: &Plan, to_beat: f64) -> Option<f64> {
        let scheduler =
            self.config.model.definition.scheduler(plan.strategy, self.config.share.is_alone())?;
        let (mut time, setting) = (0.0, self.setting(plan));
        for objective in self.config.model.architecture.objectives() {
            for target in objective.targets(&scheduler.graph, plan.storage) {
                time += scheduler.time(target, setting, plan.storage, to_beat - time)?;
            }
        }
        Some(time)
    }
}
