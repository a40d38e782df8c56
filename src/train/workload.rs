//! A whole run on paper. The planner and `summary` both read this one forecast.

use super::{RunConfig, curve};
use crate::chunk::rehearsal::{self, Counts, PaperPass};
use crate::data::Source;
use crate::formats::BUFFER_BYTES;
use crate::memory::ledger::{Forecast, Kind, LayerUse, Ledger};
use crate::memory::plan::{Plan, Strategy};
use crate::memory::planner::Job;
use crate::memory::tape::Value;
use crate::memory::{process, stock};
use crate::models::Work;
use crate::size::{FLOAT, KIB};

/// A kept chunk's tensor handle, and the rounding of its block.
const PER_KEPT_CHUNK: usize = 5 * KIB;

pub(crate) struct Workload<'a> {
    config: &'a RunConfig,
    source: &'a dyn Source,
    work: Work,
    /// Of the whole model, whichever part runs.
    parameters: usize,
    largest_layer: usize,
    weight_bytes: usize,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(config: &'a RunConfig, source: &'a dyn Source, work: Work) -> Self {
        let blank = Self { config, source, work, parameters: 0, largest_layer: 0, weight_bytes: 0 };
        let layers = blank.one_sample(Work::Train).0;
        let parameters = layers.iter().map(|layer| layer.parameters).sum();
        Self {
            parameters,
            largest_layer: layers.iter().map(|layer| layer.parameters).max().unwrap_or(0),
            weight_bytes: parameters * FLOAT + layers.iter().map(|layer| layer.buffer_bytes).sum::<usize>(),
            ..blank
        }
    }

    pub(crate) fn parameters(&self) -> usize {
        self.parameters
    }

    /// Of one sample's output.
    pub(crate) fn output_shape(&self) -> Vec<usize> {
        self.one_sample(self.work).1
    }

    /// The layers that `work` runs, and the shape of what the last one makes of a sample.
    fn one_sample(&self, work: Work) -> (Vec<LayerUse>, Vec<usize>) {
        let ledger = Ledger::new("");
        let input = Value::constant(ledger.hold(Kind::Data, 0), self.shape(1));
        let mut pass = PaperPass::new(&ledger, &Plan::lean(Strategy::Plain, 1, 1), false);
        let (Ok(output) | Err(output)) = self.config.model.architecture.rehearse(&mut pass, work, input);
        (ledger.forecast().layers, output.shape[1..].into())
    }

    pub(crate) fn shape(&self, samples: usize) -> Vec<usize> {
        [&[samples], self.source.sample_shape()].concat()
    }

    pub(crate) fn forecast(&self, plan: &Plan) -> Forecast {
        let (ledger, data) = (Ledger::new("start"), self.source.footprint(plan));
        let _floor = ledger.hold(Kind::Floor, process::floor(plan));
        ledger.phase("open data");
        ledger.touch(Kind::Data, data.opening);
        let _data = ledger.hold(Kind::Data, data.resident);

        ledger.phase("load model");
        let _weights = ledger.hold(Kind::Weights, self.weight_bytes);
        // Loading makes each tensor anew while the old ones live.
        ledger.touch(Kind::Scratch, self.weight_bytes + self.largest_layer * FLOAT + BUFFER_BYTES);
        let _packing = (plan.strategy != Strategy::Fused)
            .then(|| ledger.hold(Kind::Scratch, stock::matmul_residue(plan.threads)));
        let is_training = self.work == Work::Train;
        let _last_good = is_training.then(|| ledger.hold(Kind::Weights, self.weight_bytes));
        let state = self.config.optimizer.state_floats() * self.parameters * FLOAT;
        let _state = is_training.then(|| ledger.hold(Kind::Optimizer, state));

        ledger.phase("next batch");
        ledger.touch(Kind::Data, data.beginning - data.resident);
        self.rehearse_batch(&ledger, plan, data.filling);
        if is_training {
            ledger.phase("save");
            ledger.touch(Kind::Scratch, 2 * self.largest_layer * FLOAT + BUFFER_BYTES);
        }
        let mut forecast = ledger.forecast();
        if is_training && self.config.train.pictures {
            ledger.phase("pictures");
            ledger.touch(Kind::Scratch, curve::drawing_bytes());
            let _filling = ledger.hold(Kind::Data, data.filling);
            self.config.model.architecture.rehearse_preview(&ledger, plan, &self.shape(self.source.batch()));
            forecast.timeline = ledger.forecast().timeline;
        }
        forecast
    }

    fn rehearse_batch(&self, ledger: &Ledger, plan: &Plan, filling: usize) {
        let (architecture, shape) = (&self.config.model.architecture, self.shape(plan.chunk));
        let chunk_bytes = shape.iter().product::<usize>() * FLOAT;
        let kept_bytes =
            (plan.kept_chunks * chunk_bytes).min(self.source.batch() * (chunk_bytes / plan.chunk));
        let kept = ledger.hold(Kind::Data, kept_bytes + plan.kept_chunks * PER_KEPT_CHUNK);
        let run = |pass: &mut PaperPass| {
            let is_kept = plan.kept_chunks * plan.chunk >= self.source.batch();
            let block = if is_kept { kept.clone() } else { ledger.hold(Kind::Data, chunk_bytes) };
            ledger.touch(Kind::Data, filling);
            architecture.rehearse(pass, self.work, Value::constant(block, shape.clone()))
        };
        if self.work != Work::Train {
            ledger.phase("forward");
            let _output = run(&mut PaperPass::new(ledger, plan, false));
            return ledger.touch(Kind::Scratch, BUFFER_BYTES);
        }
        for objective in architecture.objectives() {
            let counts = Counts {
                parameters: self.parameters,
                largest_layer: self.largest_layer,
                norm_calls: objective.norm_calls,
            };
            let _gradients = rehearsal::rehearse(ledger, plan, counts, run);
            ledger.phase("update");
            ledger.touch(Kind::Weights, self.weight_bytes);
        }
    }
}

impl Job for Workload<'_> {
    fn samples(&self) -> usize {
        self.source.batch()
    }

    fn preferred_chunk(&self, strategy: Strategy) -> usize {
        self.config.model.architecture.preferred_chunk(strategy, self.source.sample_shape())
    }

    fn chunk_overhead(&self) -> f64 {
        self.config.model.architecture.chunk_overhead(self.source.sample_shape())
    }

    fn replays(&self) -> bool {
        self.work == Work::Train
    }

    fn cacheable_files(&self) -> usize {
        self.source.cacheable_files()
    }

    fn peak_bytes(&self, plan: &Plan) -> usize {
        self.forecast(plan).peak_bytes()
    }
}
