//! The plan and the forecast of a call: a forward pass, the caller's loss, and a backward pass.

use std::cell::OnceCell;
use std::sync::Arc;

use super::error::{Error, Result};
use super::module::{Module, Resources};
use crate::chunk::Split;
use crate::config::Choice;
use crate::graph::{Graph, NodeId};
use crate::memory::ledger::{Block, Forecast, GpuNeeds, Kind, Ledger};
use crate::models::Part;
use crate::schedule::plan::{Plan, Spill, Storage, Strategy};
use crate::schedule::planner::{CostModel, Job, Request, ScheduledJob};
use crate::schedule::{Estimate, Schedule, Scheduler, Setting, Target, spill};
use crate::size::{FLOAT, KIB, MIB};
use crate::system::allocator;
use crate::system::device::Precision;

/// Small allocations of ours and of the caller's glue, and the search for a later batch's plan.
const SMALL_CHANGE: usize = 4 * MIB;
const PER_THREAD: usize = 128 * KIB;
/// The handles of a tensor of the state and of its gradient, on both sides.
const PER_TENSOR: usize = 4 * KIB;

/// What a plan is made for, besides the batch.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    /// Which of the inputs, and then of the state, get a gradient.
    pub(super) tracked: Vec<bool>,
    pub(super) threads: usize,
}

pub(super) struct Planned {
    /// The most in a batch.
    pub(super) samples: usize,
    slices: usize,
    /// With all tensors frozen that get no gradient.
    pub(super) graph: Arc<Graph>,
    pub(super) end: NodeId,
    pub(super) plan: Plan,
    pub(super) schedule: Schedule,
    pub(super) estimate: Estimate,
    pub(super) peak_bytes: usize,
    /// Its layers, and no timeline.
    pub(super) forecast: Forecast,
    /// The counted operations, over those of a single pass.
    pub(super) arithmetic: f64,
}

impl Planned {
    pub(super) fn new(module: &Module, wanted: &Wanted, samples: usize) -> Result<Self> {
        let (imported, resources) = (&module.imported, &*module.resources);
        let (mut graph, shapes) = (imported.graph.clone(), imported.input_shapes());
        if wanted.tracked.len() != shapes.len() + graph.tensors.len() {
            return Err(Error::value(
                "model: its inputs or its state are not those that it was exported with",
            ));
        }
        let (of_inputs, of_state) = wanted.tracked.split_at(shapes.len());
        graph.tensors.iter_mut().zip(of_state).for_each(|(spec, &is_tracked)| spec.is_frozen = !is_tracked);
        let outputs: Vec<_> = imported.outputs.iter().map(|output| output.node).collect();
        let mut slices = 1;
        if let ([input], &[output]) = (&shapes[..], &outputs[..]) {
            graph.add_output(Part::Whole.name(), output);
            slices = graph.slices(input);
        }
        let end = graph.add_handover(&outputs, of_inputs.into());
        if samples == 1 && graph.normalised_values(end, &shapes) == 1 {
            return Err(one_value());
        }
        let target = Target { loss: end, trained: "", follows_another: false, shares_outputs: false };
        let scheduler = Scheduler::new(graph);
        let job = CallJob { scheduler, target, shapes, samples, slices, resources, disk: OnceCell::new() };
        let plan = Request::on_this_machine(
            resources.memory.clone(),
            Some(wanted.threads),
            resources.device,
            Precision::F32,
        )
        .plan(&job)?;
        let ((schedule, estimate), forecast) = (job.schedule(&plan), job.forecast(&plan));
        let (_, single_pass) = job.schedule(&Plan { chunk: job.units(), storage: Storage::KEEP, ..plan });
        let graph = job.scheduler.graph.clone();
        drop(job);
        allocator::release_small_blocks();
        Ok(Self {
            samples,
            slices,
            graph,
            end,
            plan,
            schedule,
            estimate,
            peak_bytes: forecast.peak_bytes(),
            forecast: Forecast { timeline: Vec::new(), ..forecast },
            arithmetic: estimate.arithmetic / single_pass.arithmetic.max(1.0),
        })
    }

    pub(super) fn split(&self, samples: usize) -> Split {
        split(samples, self.slices, self.plan.chunk, self.samples)
    }
}

/// Refuses a batch that gives a norm one value a channel.
pub(super) fn one_value() -> Error {
    Error::value(
        "input: a batch of 1 gives BatchNorm one value a channel, which has no variance; drop that batch",
    )
}

/// Of so many `samples`, where a batch has at `most` so many.
fn split(samples: usize, slices: usize, chunk: usize, most: usize) -> Split {
    Split::new(samples, slices, chunk, chunk >= most * slices)
}

struct CallJob<'a> {
    scheduler: Scheduler,
    target: Target,
    /// Of one sample of each input.
    shapes: Vec<Vec<usize>>,
    samples: usize,
    slices: usize,
    resources: &'a Resources,
    /// The spill folder, once it has been timed.
    disk: OnceCell<std::result::Result<Spill, String>>,
}

impl CallJob<'_> {
    fn setting(&self, plan: &Plan) -> Setting<'_> {
        let split = split(self.samples, self.slices, plan.chunk, self.samples);
        Setting { shapes: &self.shapes, split, kernels: plan.kernels(self.resources.device.is_gpu()) }
    }

    fn schedule(&self, plan: &Plan) -> (Schedule, Estimate) {
        self.scheduler.training(self.target, self.setting(plan), plan.storage)
    }

    /// With what a call holds besides its schedule's values. On the CPU the weights are the caller's own.
    fn ledger(&self, plan: &Plan) -> (Ledger, [Block; 2]) {
        let (ledger, tensors) =
            (Ledger::new("", self.resources.device.is_gpu()), &self.scheduler.graph.tensors);
        let spilling = if plan.storage.uses_folder() { spill::RESIDENT_BYTES } else { 0 };
        // If a loss comes of several calls, the caller holds the sum of the others' gradients.
        let summed: usize =
            tensors.iter().filter(|spec| !spec.is_frozen).map(|spec| spec.len() * FLOAT).sum();
        let floor = SMALL_CHANGE + plan.threads * PER_THREAD + tensors.len() * PER_TENSOR + spilling + summed;
        let copied = tensors.iter().filter(|_| ledger.is_on_gpu()).map(|spec| spec.len() * FLOAT);
        ledger.buffer(copied.clone().max().unwrap_or(0));
        let held = [ledger.hold(Kind::Floor, floor), ledger.hold_many(Kind::Weights, copied.sum())];
        (ledger, held)
    }

    fn forecast(&self, plan: &Plan) -> Forecast {
        let ((ledger, _held), (schedule, estimate)) = (self.ledger(plan), self.schedule(plan));
        let _lingering = ledger.hold_many(Kind::Activations, estimate.lingering_bytes);
        let is_on_host = plan.storage.spill.is_some_and(|spill| spill.is_on_host);
        let _spilled = is_on_host.then(|| ledger.hold(Kind::Data, estimate.file_bytes));
        schedule.forecast(&ledger, self.setting(plan).split, 0, str::to_owned);
        ledger.forecast()
    }
}

impl Job for CallJob<'_> {
    fn units(&self) -> usize {
        self.samples * self.slices
    }

    fn cost_model(&self, _: Strategy) -> CostModel {
        CostModel::convolutional(self.units(), 0.0)
    }

    fn replays(&self, _: &Plan) -> bool {
        false
    }

    fn cacheable_files(&self) -> usize {
        0
    }

    fn peak_bytes(&self, plan: &Plan) -> usize {
        self.forecast(plan).peak_bytes()
    }

    fn gpu_needs(&self, plan: &Plan) -> GpuNeeds {
        self.forecast(plan).gpu.unwrap_or_default()
    }

    fn scheduled(&self, _: Strategy) -> Option<&dyn ScheduledJob> {
        Some(self)
    }
}

impl ScheduledJob for CallJob<'_> {
    fn slices(&self) -> usize {
        self.slices
    }

    fn disk(&self) -> crate::error::Result<Option<Spill>> {
        let Some(folder) = &self.resources.memory.spill else { return Ok(None) };
        let measured = self.disk.get_or_init(|| spill::measure(folder, None, self.resources.device));
        measured.clone().map(Some).map_err(|problem| self.refuse_folder(folder, &problem, self.units()))
    }

    fn file_bytes(&self, plan: &Plan) -> usize {
        self.schedule(plan).1.file_bytes
    }

    fn room(&self, plan: &Plan, limit: usize) -> usize {
        let (ledger, _held) = self.ledger(plan);
        if ledger.is_on_gpu() {
            ledger.buffer(self.schedule(&Plan { storage: Storage::REPLAY, ..*plan }).1.largest_buffer);
        }
        ledger.room(limit)
    }

    fn time(&self, plan: &Plan, to_beat: f64) -> Option<f64> {
        self.scheduler.time(self.target, self.setting(plan), plan.storage, to_beat)
    }
}
