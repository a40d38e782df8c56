//! A graph with its weights.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::module::ParamId;
use burn::tensor::{Device, Tensor, TensorData};

use super::state::{Change, Layout, State, StateEntry};
use super::{Architecture, Objective, Part};
use crate::chunk::ParameterGradients;
use crate::config::Choice;
use crate::data::{Batch, Piece};
use crate::error::Result;
use crate::graph::{Graph, NodeId, Role, TensorSpec, whole, widened};
use crate::ops::is_on_gpu;
use crate::random::{Key, Purpose};
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::spill::SpillFile;
use crate::schedule::{Evaluation, Executor, Progress, Schedule, Scheduler, Setting, Shared, StepState};
use crate::system::lock;

/// How to differentiate one objective of a step.
pub(crate) struct Step<'a> {
    /// Its place among the architecture's.
    pub(crate) objective: usize,
    /// Of dropout's masks. All objectives of a step share it, since they may run the same node again.
    pub(crate) dropout: Key,
    /// One for each loss, or none where the strategy needs none.
    pub(crate) schedules: &'a [Schedule],
    pub(crate) spill: Option<&'a SpillFile>,
    /// What the step's earlier objectives have left.
    pub(crate) shared: &'a mut Shared,
}

/// What an objective has found on the whole batch. The model is still unchanged.
pub(crate) struct Update {
    pub(crate) loss: f64,
    pub(crate) gradients: ParameterGradients,
    /// New values for the tensors that are not trained.
    pub(crate) buffers: HashMap<ParamId, Tensor<1>>,
}

pub(crate) struct Model {
    scheduler: Scheduler,
    objectives: &'static [Objective],
    /// Both in the order of the graph's tensors. None has autodiff.
    entries: Vec<StateEntry>,
    tensors: Vec<Tensor<1>>,
    /// Of the batch that inference is in.
    progress: Mutex<Progress>,
}

impl Model {
    pub(super) fn new(
        graph: Arc<Graph>,
        objectives: &'static [Objective],
        seed: u64,
        device: &Device,
    ) -> Self {
        let (key, device) = (Key::new(seed, Purpose::Weights), device.clone().without_autodiff());
        let entry = |spec: &TensorSpec| StateEntry {
            name: spec.name.clone(),
            aliases: spec.aliases.clone(),
            id: ParamId::new(),
            is_trained: spec.is_trained(),
            is_of_norm: spec.role == Role::NormParameter,
            layout: match (spec.role, spec.shape.len()) {
                (Role::Counter, _) => Layout::Counter,
                (_, 1) => Layout::Same,
                _ => Layout::Flat(spec.shape.clone()),
            },
            shape: vec![spec.len()],
        };
        let tensor = |spec: &TensorSpec| {
            Tensor::from_data(TensorData::new(spec.initial_values(key), [spec.len()]), &device)
        };
        let (entries, tensors) = graph.tensors.iter().map(|spec| (entry(spec), tensor(spec))).unzip();
        Self { scheduler: Scheduler::new(graph), objectives, entries, tensors, progress: Mutex::default() }
    }

    /// With its initial weights.
    pub(super) fn of(architecture: &dyn Architecture, seed: u64, device: &Device) -> Self {
        Self::new(architecture.definition().scheduler.graph, architecture.objectives(), seed, device)
    }

    pub(super) fn graph(&self) -> &Arc<Graph> {
        &self.scheduler.graph
    }

    /// One loss by Burn's autodiff, on the whole batch.
    fn differentiate_plainly(
        &self,
        end: NodeId,
        trained: &str,
        state: &mut StepState,
        batch: &mut Batch,
    ) -> Result<f64> {
        let is_leaf = |entry: &StateEntry| entry.is_trained && entry.name.starts_with(trained);
        let leaf = |(entry, tensor): (&StateEntry, &Tensor<1>)| {
            tensor.clone().autodiff().set_require_grad(is_leaf(entry))
        };
        let tensors: Vec<_> = self.entries.iter().zip(&self.tensors).map(leaf).collect();
        let (samples, shapes) = (batch.split.samples, batch.shapes().to_vec());
        let dropout = state.dropout.expect("a training step has a key");
        let load = |array: usize| {
            let flat = batch.flat(Piece { array, samples: 0..samples, slices: 0..shapes[array][0] })?;
            Ok(flat.reshape(widened(samples, &shapes[array])))
        };
        let (loss, statistics) =
            whole::loss(&self.scheduler.graph, end, &tensors, (samples, &shapes), dropout, load)?;
        let mut found = loss.backward();
        for (index, leaf) in tensors.iter().enumerate().filter(|(index, _)| is_leaf(&self.entries[*index])) {
            leaf.grad_remove(&mut found).into_iter().for_each(|gradient| state.add_gradient(index, gradient));
        }
        for (norm, statistics) in statistics {
            if !state.shared.statistics.contains_key(&norm) {
                state.observe(&self.scheduler.graph, norm, statistics)?;
            }
        }
        Ok(loss.into_scalar())
    }

    fn evaluation(&self, end: NodeId, batch: &Batch, strategy: Strategy) -> Evaluation {
        let plan = Plan::lean(strategy, batch.split.chunk, rayon::current_num_threads());
        let kernels = plan.kernels(is_on_gpu(batch.device()));
        self.scheduler.evaluation(end, Setting { shapes: batch.shapes(), split: batch.split, kernels })
    }

    pub(crate) fn differentiate(&self, batch: &mut Batch, step: Step) -> Result<Update> {
        let (split, Objective { parameters: trained, losses, .. }) =
            (batch.split, &self.objectives[step.objective]);
        let (mut state, mut loss) = (StepState::new(self.tensors.clone()), 0.0);
        (state.shared, state.dropout) = (std::mem::take(step.shared), Some(step.dropout));
        for (index, name) in losses.iter().enumerate() {
            loss += match step.schedules.get(index) {
                Some(schedule) => {
                    Executor::new(schedule, &mut state, split, &mut loader(batch), step.spill).loss()?.0
                }
                None => {
                    self.differentiate_plainly(self.scheduler.graph.loss(name), trained, &mut state, batch)?
                }
            };
        }
        let StepState { tensors, gradients, shared, .. } = state;
        *step.shared = shared;
        let own =
            self.entries.iter().zip(gradients).filter_map(|(entry, gradient)| Some((entry.id, gradient?)));
        let buffers = self.entries.iter().zip(tensors).filter(|(entry, _)| !entry.is_trained);
        Ok(Update {
            loss,
            gradients: ParameterGradients::of_all_ranks(own, split),
            buffers: buffers.map(|(entry, tensor)| (entry.id, tensor)).collect(),
        })
    }

    /// The first objective's loss in eval mode, and how many terms it is the mean of.
    pub(crate) fn score(&self, batch: &mut Batch, strategy: Strategy) -> Result<(f64, f64)> {
        let (mut sum, mut terms) = (0.0, 0.0);
        for name in self.objectives[0].losses {
            let evaluation = self.evaluation(self.scheduler.graph.loss(name), batch, strategy);
            let (loss, weight) = evaluation.loss(&self.tensors, &mut loader(batch))?;
            (sum, terms) = (sum + loss, weight);
        }
        Ok((sum, terms))
    }

    /// In eval mode: `[samples, values of an output]`, for one chunk.
    pub(crate) fn infer(
        &self,
        part: Part,
        batch: &mut Batch,
        chunk: Range<usize>,
        strategy: Strategy,
    ) -> Result<Tensor<2>> {
        let progress = &mut *lock(&self.progress);
        let evaluation = self.evaluation(self.scheduler.graph.output(part.name()), batch, strategy);
        Ok(match evaluation.output(&self.tensors, progress, chunk, &mut loader(batch))? {
            Some(output) => output.flatten(1, 4),
            None => Tensor::zeros([1, 0], &Device::flex()),
        })
    }
}

fn loader(batch: &mut Batch) -> impl FnMut(usize, Range<usize>, Range<usize>) -> Result<Tensor<1>> {
    |array, samples, slices| batch.flat(Piece { array, samples, slices })
}

impl State for Model {
    fn tensors(&self) -> Vec<(StateEntry, Tensor<1>)> {
        self.entries.iter().cloned().zip(self.tensors.iter().cloned()).collect()
    }

    fn replace(&mut self, change: Change) {
        let old = std::mem::take(&mut self.tensors);
        self.tensors = self.entries.iter().zip(old).map(|(entry, tensor)| change(entry, tensor)).collect();
    }
}
