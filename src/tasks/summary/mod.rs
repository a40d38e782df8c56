//! `leanburn summary`: memory by layer and the process's peak, from shapes alone.

mod plot;

use std::path::Path;

use serde::Serialize;
use serde_json::Map;

use super::Subject;
use super::infer::Evaluator;
use crate::chunk::ParameterGradients;
use crate::data::Source;
use crate::error::{Error, Result};
use crate::memory::ledger::{Forecast, Kind, LayerUse};
use crate::models::Work;
use crate::render::plot::PlotFile;
use crate::schedule::BoundaryUse;
use crate::schedule::plan::{Plan, Storage, Strategy};
use crate::schedule::planner::Job;
use crate::size::FLOAT;
use crate::system::process;
use crate::train::{Destination, Effort, Start, Training, WithSpill, Workload};

#[derive(Serialize)]
pub(crate) struct Summary {
    pub(crate) model: &'static str,
    pub(crate) input: Vec<usize>,
    pub(crate) inference: bool,
    /// On a GPU, sizes are of its memory.
    pub(crate) device: crate::system::device::Processor,
    pub(crate) parameters: usize,
    #[serde(flatten)]
    pub(crate) chosen: Variant,
    /// Whether the plan fits the budget and the machine. If not, it is the plan for a machine without limit.
    pub(crate) fits: bool,
    pub(crate) budget_bytes: Option<usize>,
    /// The smallest budget that any plan fits.
    pub(crate) least_peak_bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) measured_peak_bytes: Option<usize>,
    /// Writing and reading, of the folder that `memory.spill` names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) disk_bytes_per_second: Option<[usize; 2]>,
    pub(crate) with_spill: Option<WithSpill>,
    pub(crate) boundaries: Vec<BoundaryUse>,
    pub(crate) plain: Variant,
    /// What PyTorch's autograd would save for the backward pass of the same batch, without the weights.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pytorch_saved_bytes: Option<usize>,
    pub(crate) layers: Vec<Layer>,
    /// The sums of each network's layers, if the model has several.
    pub(crate) networks: Vec<Layer>,
}

/// The most that is live in a phase. Passes that differ only in their number count as one.
#[derive(Serialize)]
pub(crate) struct Phase {
    pub(crate) name: String,
    pub(crate) peak_bytes: usize,
}

/// A plan and its peak.
#[derive(Serialize)]
pub(crate) struct Variant {
    #[serde(flatten)]
    pub(crate) plan: Plan,
    #[serde(flatten)]
    pub(crate) effort: Effort,
    pub(crate) peak_bytes: usize,
    pub(crate) peak_phase: String,
    pub(crate) peak_layer: String,
    /// Bytes by what they are for.
    pub(crate) at_peak: Map<String, serde_json::Value>,
    pub(crate) phases: Vec<Phase>,
}

/// Shape and output are the whole batch's. Saved and scratch bytes are what a plan holds at once.
#[derive(Serialize)]
pub(crate) struct Layer {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) parameters: usize,
    pub(crate) weight_bytes: usize,
    pub(crate) gradient_bytes: usize,
    pub(crate) optimizer_bytes: usize,
    pub(crate) buffer_bytes: usize,
    pub(crate) output_bytes: usize,
    pub(crate) saved_bytes: usize,
    pub(crate) scratch_bytes: usize,
    pub(crate) plain_saved_bytes: usize,
    pub(crate) plain_scratch_bytes: usize,
    /// Whether the fused strategy runs some of it by Burn's ops.
    pub(crate) falls_back: bool,
}

pub(crate) fn summary(subject: &Subject, measure: bool, plot: Option<&Path>) -> Result<Summary> {
    let plot = plot.map(PlotFile::create).transpose()?;
    let (config, source) = (&subject.config, subject.source()?);
    let validation =
        if subject.inference || subject.input.is_some() { None } else { config.validation_source()? };
    let (workload, request) =
        (Workload::new(config, &*source, subject.work()).validating(validation.as_deref()), config.request());
    let least = || workload.peak_bytes(&request.unpinned().smallest(&workload));
    let (plan, fits) = match request.plan(&workload) {
        Ok(plan) => (plan, true),
        Err(refusal @ Error::Usage(_)) if !config.device.is_gpu() => return Err(refusal),
        Err(refusal) => {
            // A plan that does not fit is still worth seeing. A budget that no plan fits is a mistake.
            if measure || config.memory.budget.is_some_and(|budget| budget < least()) {
                return Err(refusal);
            }
            log::warn!("a run would be refused: {refusal}");
            (request.unlimited().plan(&workload)?, false)
        }
    };
    let plain_plan = Plan {
        strategy: Strategy::Plain,
        chunk: workload.units(),
        kept_chunks: 0,
        storage: Storage::REPLAY,
        ..plan
    };
    let (forecast, plain) = (workload.forecast(&plan), workload.forecast(&plain_plan));
    let mut kinds = config.model.definition.graph().layer_kinds();
    let layer = |layer: &LayerUse| {
        Layer::new(subject, layer, kinds.remove(&*layer.name).unwrap_or_default(), &forecast)
    };
    let mut layers: Vec<_> = plain.layers.iter().map(layer).collect();
    // The data flows from the last objective's network to the first's.
    let names: Vec<_> =
        config.model.architecture.objectives().iter().rev().map(|objective| objective.parameters).collect();
    layers.sort_by_key(|layer| {
        names.iter().position(|name| layer.name.starts_with(name)).unwrap_or(names.len())
    });
    let networks = names
        .iter()
        .filter(|name| !name.is_empty())
        .map(|name| Layer::total(name, layers.iter().filter(|layer| layer.name.starts_with(name))));
    let mut summary = Summary {
        networks: networks.filter(|network| network.parameters > 0).collect(),
        model: config.model.kind,
        input: workload.input_shape(),
        inference: subject.inference,
        device: config.device,
        parameters: workload.parameters(""),
        chosen: Variant::new(plan, workload.effort(&plan), &forecast),
        fits,
        budget_bytes: config.memory.budget,
        least_peak_bytes: least(),
        measured_peak_bytes: None,
        disk_bytes_per_second: plan.storage.spill.filter(|spill| !spill.is_on_host).map(|spill| spill.rates),
        with_spill: workload.with_spill(&request, &plan),
        boundaries: workload.boundaries(&plan),
        plain: Variant::new(plain_plan, workload.effort(&plain_plan), &plain),
        pytorch_saved_bytes: saved_by_pytorch(subject, &*source),
        layers,
    };
    if measure {
        summary.measured_peak_bytes = Some(run_once(subject, source, validation, plan)?);
    }
    if let Some(file) = plot {
        file.write(&plot::Timelines { summary: &summary, chosen: &forecast, plain: &plain })?;
    }
    Ok(summary)
}

/// For the loss that saves most.
fn saved_by_pytorch(subject: &Subject, source: &dyn Source) -> Option<usize> {
    let model = &subject.config.model;
    let (graph, mut most) = ((!subject.inference).then(|| model.definition.graph())?, 0);
    for objective in model.architecture.objectives() {
        for loss in objective.losses {
            let by_node = graph.saved_by_pytorch(graph.loss(loss), source.shapes(), objective.parameters);
            most = most.max(by_node.into_iter().sum());
        }
    }
    Some(most * source.batch())
}

/// The peak of the RSS, or of a GPU's memory, after one real step, saving and pictures included.
fn run_once(
    subject: &Subject,
    source: Box<dyn Source>,
    validation: Option<Box<dyn Source>>,
    plan: Plan,
) -> Result<usize> {
    let mut config = subject.config.clone();
    match subject.work() {
        Work::Infer(part) => {
            plan.run(|| Evaluator::open(&config, source, plan, part)?.run(&mut |_, _| Ok(())))?
        }
        Work::Train | Work::Score => {
            config.train = config.train.for_one_step();
            // With `--input` no data is read, not even for its fingerprint.
            config.data.path.take_if(|_| subject.input.is_some());
            let start = Start::New(Some(Destination::Discarded));
            // There is no folder, so no message may point into one.
            Training { config: &config, source, validation, plan, start, stop_after: None }
                .run(&mut ())
                .map_err(|error| match error {
                    Error::Stopped { cause, .. } => *cause,
                    other => other,
                })?;
        }
    }
    crate::system::device::peak_bytes()
        .or(process::peak_rss())
        .ok_or_else(|| Error::Failed("--measure needs Linux, to read the peak RSS".into()))
}

impl Variant {
    fn new(plan: Plan, effort: Effort, forecast: &Forecast) -> Self {
        let (peak, mut phases) = (forecast.peak(), Vec::<Phase>::new());
        for moment in &forecast.timeline[1..] {
            let name = moment.phase.trim_end_matches(|letter: char| letter.is_ascii_digit()).trim_end();
            match phases.last_mut().filter(|phase| phase.name == name) {
                Some(phase) => phase.peak_bytes = phase.peak_bytes.max(moment.total()),
                None => phases.push(Phase { name: name.into(), peak_bytes: moment.total() }),
            }
        }
        Self {
            phases,
            plan,
            effort,
            peak_bytes: peak.total(),
            peak_phase: peak.phase.clone(),
            peak_layer: peak.layer.clone(),
            at_peak: Kind::ALL
                .iter()
                .zip(peak.bytes)
                .map(|(kind, bytes)| (kind.name().into(), bytes.into()))
                .collect(),
        }
    }
}

impl Layer {
    /// What the chosen plan holds for it at most: its state, what it saves, and its scratch.
    pub(crate) fn held_bytes(&self) -> usize {
        self.weight_bytes
            + self.gradient_bytes
            + self.optimizer_bytes
            + self.buffer_bytes
            + self.saved_bytes
            + self.scratch_bytes
    }

    /// Scratch is freed between layers, so its largest counts and not its sum.
    pub(crate) fn total<'a>(name: &str, layers: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let sum = |field: fn(&Self) -> usize| layers.clone().map(field).sum();
        let largest = |field: fn(&Self) -> usize| layers.clone().map(field).max().unwrap_or(0);
        Self {
            name: name.into(),
            kind: String::new(),
            shape: Vec::new(),
            parameters: sum(|layer| layer.parameters),
            weight_bytes: sum(|layer| layer.weight_bytes),
            gradient_bytes: sum(|layer| layer.gradient_bytes),
            optimizer_bytes: sum(|layer| layer.optimizer_bytes),
            buffer_bytes: sum(|layer| layer.buffer_bytes),
            output_bytes: sum(|layer| layer.output_bytes),
            saved_bytes: sum(|layer| layer.saved_bytes),
            scratch_bytes: largest(|layer| layer.scratch_bytes),
            plain_saved_bytes: sum(|layer| layer.plain_saved_bytes),
            plain_scratch_bytes: largest(|layer| layer.plain_scratch_bytes),
            falls_back: false,
        }
    }

    fn new(subject: &Subject, plain: &LayerUse, kind: String, chosen: &Forecast) -> Self {
        let chosen = chosen.layers.iter().find(|layer| layer.name == plain.name).cloned().unwrap_or_default();
        let trained = if subject.inference { 0 } else { plain.parameters };
        let shape = subject.config.model.definition.graph().shown_shape(plain);
        Self {
            name: plain.name.clone(),
            kind,
            shape: subject.config.data.preparation.layout().outer_batch(&shape),
            parameters: plain.parameters,
            weight_bytes: plain.parameters * FLOAT,
            gradient_bytes: trained * FLOAT + ParameterGradients::bytes(trained),
            optimizer_bytes: trained * subject.config.optimizer.buffers().len() * FLOAT,
            buffer_bytes: plain.buffer_bytes,
            output_bytes: plain.shape.iter().product::<usize>() * FLOAT,
            saved_bytes: chosen.saved_bytes,
            scratch_bytes: chosen.scratch_bytes,
            plain_saved_bytes: plain.saved_bytes,
            plain_scratch_bytes: plain.scratch_bytes,
            falls_back: chosen.falls_back,
        }
    }
}
