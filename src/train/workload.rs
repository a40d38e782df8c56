//! A whole run on paper. The planner and `summary` both read this one forecast.

use super::{RunConfig, curve};
use crate::chunk::Split;
use crate::chunk::rehearsal::{self, PaperLoss, PaperPass};
use crate::data::{BLOCK_BYTES, PaperBatch, Source};
use crate::formats::{BUFFER_BYTES, has_extension};
use crate::memory::ledger::{Block, Forecast, GpuNeeds, Kind, LayerUse, Ledger};
use crate::memory::plan::{Plan, Strategy};
use crate::memory::planner::{Job, Pace};
use crate::memory::{gemm, process};
use crate::models::{Objective, Part, Work};
use crate::size::{FLOAT, KIB};

/// A kept chunk's tensor handle, and the rounding of its block.
const PER_KEPT_CHUNK: usize = 5 * KIB;

pub(crate) struct Workload<'a> {
    config: &'a RunConfig,
    source: &'a dyn Source,
    validation: Option<&'a dyn Source>,
    work: Work,
    /// Of the whole model, whichever part runs.
    layers: Vec<LayerUse>,
    largest_layer: usize,
    weight_bytes: usize,
    /// What the command holds throughout, besides.
    held_bytes: usize,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(config: &'a RunConfig, source: &'a dyn Source, work: Work) -> Self {
        let blank = Self {
            config,
            source,
            validation: None,
            work,
            layers: Vec::new(),
            largest_layer: 0,
            weight_bytes: 0,
            held_bytes: 0,
        };
        let (ledger, architecture) = (Ledger::new("", false), &config.model.architecture);
        let whole = Work::Infer(Part::Whole);
        blank.one_sample(&ledger, whole, &architecture.schema(whole).smallest_shapes());
        let layers = ledger.forecast().layers;
        Self {
            largest_layer: layers.iter().map(|layer| layer.parameters).max().unwrap_or(0),
            weight_bytes: layers.iter().map(|layer| layer.parameters * FLOAT + layer.buffer_bytes).sum(),
            layers,
            ..blank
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
        self.one_sample(&Ledger::new("", false), self.work, self.source.shapes())
    }

    /// Enters the layers that `work` runs, and returns the shape of what the last one makes of a sample.
    fn one_sample(&self, ledger: &Ledger, work: Work, shapes: &[Vec<usize>]) -> Vec<usize> {
        let architecture = &self.config.model.architecture;
        let slices = architecture.slices(&shapes[0]);
        let split = Split::new(1, slices, slices, true);
        let mut pass = PaperPass::new(ledger, &Plan::lean(Strategy::Plain, slices, 1), false);
        let batch = PaperBatch { ledger, shapes, split, filling: 0, kept: None };
        let (Ok(output) | Err(output)) = architecture.rehearse(&mut pass, work, &batch);
        output.shape[1..].into()
    }

    /// Of a whole batch of input, as users see it.
    pub(crate) fn input_shape(&self) -> Vec<usize> {
        [vec![self.source.batch()], self.config.data.preparation.layout().outer(self.source.sample_shape())]
            .concat()
    }

    /// What a chunk counts in one sample.
    pub(crate) fn slices(&self) -> usize {
        self.config.model.architecture.slices(self.source.sample_shape())
    }

    fn batch<'b>(&'b self, ledger: &'b Ledger, plan: &Plan, kept: Option<Block>) -> PaperBatch<'b> {
        let (samples, slices) = (self.source.batch(), self.slices());
        let split = Split::new(
            samples,
            slices,
            plan.chunk,
            plan.chunk >= samples * slices && self.config.share.is_alone(),
        );
        PaperBatch {
            ledger,
            shapes: self.source.shapes(),
            split,
            filling: self.source.footprint(plan).filling,
            kept,
        }
    }

    pub(crate) fn forecast(&self, plan: &Plan) -> Forecast {
        let (ledger, data) = (Ledger::new("start", self.config.device.is_gpu()), self.source.footprint(plan));
        let is_by_sample = plan.strategy == Strategy::Fused && self.pace(plan.strategy).is_by_sample;
        let busy = if is_by_sample { plan.threads.min(plan.chunk) } else { plan.threads };
        let floor = if ledger.is_on_gpu() {
            process::gpu_floor() + 2 * self.weight_bytes
        } else {
            process::floor(plan.threads, busy)
        };
        let _floor = ledger.hold(Kind::Floor, floor);
        let buffers = if self.work == Work::Train { self.config.optimizer.buffers().len().max(1) } else { 1 };
        ledger.buffer(buffers * self.largest_layer * FLOAT);
        let _held = ledger.hold(Kind::Data, self.held_bytes);
        ledger.phase("open data");
        ledger.touch(Kind::Data, data.opening);
        let _data = ledger.hold(Kind::Data, data.resident);

        ledger.phase("load model");
        let _weights = ledger.hold(Kind::Weights, self.weight_bytes);
        // Loading a file makes each tensor anew while the old ones live.
        let loaded = self.config.model.weights.as_ref().map_or(0, |_| self.weight_bytes + BUFFER_BYTES);
        // Only safetensors are decoded piece by piece; another file's tensor may be f64.
        let is_streamed =
            self.config.model.weights.as_ref().is_none_or(|path| has_extension(path, "safetensors"));
        ledger.touch(Kind::Scratch, loaded + if is_streamed { 1 } else { 3 } * self.largest_layer * FLOAT);
        let _packing = (plan.strategy != Strategy::Fused && !ledger.is_on_gpu())
            .then(|| ledger.hold(Kind::Scratch, gemm::residue(plan.threads)));
        let is_training = self.work == Work::Train;
        let _last_good = is_training.then(|| ledger.hold(Kind::Weights, self.weight_bytes));
        let state = self.config.optimizer.buffers().len() * self.parameters("") * FLOAT;
        let _state = is_training.then(|| ledger.hold(Kind::Optimizer, state));

        let held_out = self.validation.map(|source| (source, source.footprint(&plan.keeping_nothing())));
        let _held_out = held_out.map(|(_, footprint)| {
            ledger.phase("open validation");
            ledger.touch(Kind::Data, footprint.opening);
            ledger.hold(Kind::Data, footprint.resident)
        });

        ledger.phase("next batch");
        ledger.touch(Kind::Data, data.beginning - data.resident);
        if !is_training {
            ledger.phase("forward");
        }
        self.rehearse_batch(&ledger, plan);
        if is_training {
            ledger.phase("save");
            ledger.touch(Kind::Scratch, 2 * self.largest_layer * FLOAT + BUFFER_BYTES);
        }
        let mut forecast = ledger.forecast();
        if let Some((source, footprint)) = held_out {
            ledger.phase("validate");
            ledger.touch(Kind::Data, footprint.beginning - footprint.resident);
            Self { source, work: Work::Score, layers: Vec::new(), ..*self }
                .rehearse_batch(&ledger, &plan.keeping_nothing());
        }
        if is_training && self.config.train.pictures {
            ledger.phase("pictures");
            ledger.touch(Kind::Scratch, curve::drawing_bytes());
            self.config.model.architecture.rehearse_preview(plan, self.batch(&ledger, plan, None));
        }
        if is_training {
            forecast = Forecast { layers: forecast.layers, ..ledger.forecast() };
        }
        forecast
    }

    fn rehearse_batch(&self, ledger: &Ledger, plan: &Plan) {
        let architecture = &self.config.model.architecture;
        let own_samples = self.config.share.largest(self.source.batch());
        let kept_samples = (plan.kept_chunks * plan.chunk).min(own_samples);
        let kept_bytes = kept_samples * self.source.sample_shape().iter().product::<usize>() * FLOAT;
        let kept = ledger.hold_inputs(kept_bytes + plan.kept_chunks * PER_KEPT_CHUNK);
        ledger.buffer(kept_bytes / plan.kept_chunks.max(1));
        let batch = self.batch(ledger, plan, (kept_samples == own_samples).then(|| kept.clone()));
        let run = |pass: &mut PaperPass| architecture.rehearse(pass, self.work, &batch);
        if self.work != Work::Train {
            for loss in architecture.objectives()[0].losses {
                let mut pass = PaperPass::new(ledger, plan, false);
                pass.loss = loss;
                let _output = run(&mut pass);
                ledger.touch(Kind::Scratch, BUFFER_BYTES + BLOCK_BYTES);
            }
            return;
        }
        let is_whole = plan.strategy == Strategy::Plain && self.config.share.is_alone()
            || batch.split.is_whole && !self.pace(plan.strategy).is_by_sample;
        for &Objective { parameters: trained, losses, .. } in architecture.objectives() {
            let whole = PaperLoss {
                name: trained,
                trained,
                parameters: self.parameters(trained),
                largest_layer: self.largest_layer,
                norm_calls: None,
            };
            let of_loss = |&name: &&'static str| PaperLoss {
                name,
                norm_calls: (!is_whole).then(|| architecture.norm_calls(name)),
                ..whole
            };
            let mut gradients: Vec<_> =
                losses.iter().map(|name| rehearsal::rehearse(ledger, plan, of_loss(name), run)).collect();
            gradients.truncate(1);
            ledger.phase(whole.phase("update"));
            ledger.touch(Kind::Weights, self.weight_bytes);
        }
    }
}

impl Job for Workload<'_> {
    fn units(&self) -> usize {
        self.config.share.largest(self.source.batch() * self.slices())
    }

    fn pace(&self, strategy: Strategy) -> Pace {
        self.config.model.architecture.pace(strategy, self.work, self.source.sample_shape())
    }

    fn replays(&self) -> usize {
        let architecture = &self.config.model.architecture;
        if self.work == Work::Train {
            architecture.norm_calls(architecture.objectives()[0].losses[0])
        } else {
            0
        }
    }

    fn cacheable_files(&self) -> usize {
        self.source.cacheable_files()
    }

    fn peak_bytes(&self, plan: &Plan) -> usize {
        self.forecast(plan).peak_bytes()
    }

    fn gpu_needs(&self, plan: &Plan) -> GpuNeeds {
        self.forecast(plan).gpu.unwrap_or_default()
    }
}
