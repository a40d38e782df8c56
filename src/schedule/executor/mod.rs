//! Runs a schedule's instructions on tensors.
//!
//! Another rank is just more chunks: each sum over the batch is joined with the others' as its stage ends.

mod chains;

use std::collections::HashMap;
use std::ops::Range;

use burn::tensor::{Device, Tensor};

use super::extents::Extents;
use super::instructions::{Action, Instruction, Schedule, Stage};
use super::program::{ChainPass, DeferredNodes, Program, Sharing, StepId, Task};
use super::spill::SpillFile;
use super::store::{Part, Shelves, Store};
use super::totals::Totals;
use super::window::Window;
use crate::chunk::{self, MomentSums, Moments, Split, Sum, join_sums};
use crate::error::Result;
use crate::graph::{BatchStatistics, Call, Direction, Graph, NodeId, NormWork, deferred_activation};
use crate::ops::conv::{WeightCache, WeightGradient};
use crate::ops::deferred::{Deferred, NormAct};
use crate::ops::elementwise;
use crate::ops::gather::gather;
use crate::random::Key;
use crate::system::progress;

/// Gives an array's samples, and the range of each one's first axis, flat.
pub(crate) type Load<'a> = &'a mut dyn FnMut(usize, Range<usize>, Range<usize>) -> Result<Tensor<1>>;

/// Takes the [output](Task::Output) with some place: its samples, the range of each one's first axis, and the values.
pub(crate) type Emit<'a> = &'a mut dyn FnMut(usize, Range<usize>, Range<usize>, Tensor<5>);

/// What a loss leaves for a later one that runs the same nodes.
#[derive(Default)]
pub(crate) struct Shared {
    /// Of the norms that have run in this step.
    pub(crate) statistics: HashMap<NodeId, BatchStatistics>,
    /// By the node and the chunk's first sample; see [`Target::shares_outputs`](super::Target::shares_outputs).
    outputs: HashMap<(NodeId, usize), Tensor<5>>,
}

/// What the losses of one step read and leave behind.
pub(crate) struct StepState {
    /// The graph's. A loss takes its batch into the running statistics among them.
    pub(crate) tensors: Vec<Tensor<1>>,
    /// For each of those, this rank's share of the gradient of the losses so far.
    pub(crate) gradients: Vec<Option<Tensor<1>>>,
    pub(crate) shared: Shared,
    /// Of the step's masks. `None` in eval mode.
    pub(crate) dropout: Option<Key>,
}

impl StepState {
    pub(crate) fn new(tensors: Vec<Tensor<1>>) -> Self {
        Self { gradients: vec![None; tensors.len()], tensors, shared: Shared::default(), dropout: None }
    }

    pub(crate) fn add_gradient(&mut self, tensor: usize, term: Tensor<1>) {
        self.gradients[tensor] = Some(self.gradients[tensor].take().into_iter().fold(term, Tensor::add));
    }

    /// Takes a norm's batch into its running statistics.
    pub(crate) fn observe(&mut self, graph: &Graph, norm: NodeId, statistics: BatchStatistics) -> Result<()> {
        if statistics.count < 2 {
            return Err(chunk::Error::OneValue.into());
        }
        graph.norm_at(norm).update(&graph.nodes[norm].tensors, &statistics, &mut self.tensors);
        self.shared.statistics.insert(norm, statistics);
        Ok(())
    }
}

/// What one instruction carries from chunk to chunk.
#[derive(Default)]
struct Carried {
    weights: WeightCache,
    weight_gradient: WeightGradient,
    sums: [Sum; 2],
    /// Those of `sums` that have had their last term.
    totals: [Option<Tensor<1>>; 2],
    moments: Option<MomentSums>,
}

/// What a running stage takes for each of its instructions: that, a register, the instruction itself and its extents.
pub(super) const PER_INSTRUCTION: usize = size_of::<Carried>() + size_of::<Option<Tensor<5>>>() + 512;

impl Carried {
    fn add(&mut self, sum: usize, term: Tensor<1>, window: &Window) {
        self.totals[sum] = self.sums[sum].add_or_finish(term, window.is_last());
    }

    /// Of so many values in each channel.
    fn add_moments(&mut self, count: usize, [mean, squares]: [Tensor<1>; 2], split: Split) {
        self.moments.get_or_insert_with(|| MomentSums::new(split)).add_chunk(Moments {
            count,
            mean,
            squares,
        });
    }

    /// `None` if it has had no term.
    fn total(&mut self, sum: usize, device: &Device) -> Option<Tensor<1>> {
        self.totals[sum].take().or_else(|| self.sums[sum].tensor(device))
    }
}

/// What some stages have left for the later ones.
pub(crate) struct Paused(Shelves, Totals);

pub(crate) struct Executor<'a> {
    schedule: &'a Schedule,
    program: &'a Program,
    state: &'a mut StepState,
    split: Split,
    load: Load<'a>,
    store: Store<'a>,
    totals: Totals,
    /// By the node whose output they give.
    deferred: HashMap<NodeId, NormAct>,
    /// For each norm whose gradient's sums are complete.
    corrections: HashMap<NodeId, Tensor<2>>,
    /// For each norm in a chain, this rank's share of those sums so far, flat.
    chain_sums: HashMap<NodeId, Tensor<1>>,
    /// The sum of the loss's terms and that of their weights, once they are complete.
    loss: [f64; 2],
    /// The latest output's place and values, until they are handed on.
    output: Option<(usize, Tensor<5>)>,
}

impl<'a> Executor<'a> {
    /// `split` may have fewer samples than the schedule was made for.
    pub(crate) fn new(
        schedule: &'a Schedule,
        state: &'a mut StepState,
        split: Split,
        load: Load<'a>,
        file: Option<&'a SpillFile>,
    ) -> Self {
        let (program, store) = (&*schedule.program, Store::new(schedule, file));
        let (totals, deferred, corrections, chain_sums) = Default::default();
        Self {
            schedule,
            program,
            state,
            split,
            load,
            store,
            totals,
            deferred,
            corrections,
            chain_sums,
            loss: [0.0; 2],
            output: None,
        }
    }

    /// Runs all stages on all chunks. Returns the loss, and the sum of the weights that it is the mean over.
    pub(crate) fn loss(mut self) -> Result<(f64, f64)> {
        for index in 0..self.program.stages() {
            self.run_stage(index, self.split.chunks(), &mut |_, _, _, _| ())?;
        }
        Ok((self.loss[0] / self.total_weight(), self.loss[1]))
    }

    /// Runs the stages before a [handover](crate::graph::Op::Handover).
    pub(crate) fn forward(mut self, emit: Emit) -> Result<Paused> {
        (0..self.program.forward_stages())
            .try_for_each(|index| self.run_stage(index, self.split.chunks(), emit))?;
        Ok(Paused(self.store.shelves, self.totals))
    }

    /// Runs the stages after it.
    pub(crate) fn backward(mut self, paused: Paused, emit: Emit) -> Result<()> {
        Paused(self.store.shelves, self.totals) = paused;
        let mut stages = self.program.forward_stages()..self.program.stages();
        stages.try_for_each(|index| self.run_stage(index, self.split.chunks(), emit))
    }

    /// Runs an evaluation's last stage on one chunk. Before the first, the other stages go over all chunks.
    pub(super) fn output(
        mut self,
        units: Range<usize>,
        paused: &mut Option<Paused>,
    ) -> Result<Option<Tensor<5>>> {
        let (last, mut output) = (self.program.stages() - 1, None);
        let emit: Emit = &mut |_, _, _, values| output = Some(values);
        match paused.take() {
            Some(left) => Paused(self.store.shelves, self.totals) = left,
            None => (0..last).try_for_each(|index| self.run_stage(index, self.split.chunks(), emit))?,
        }
        self.run_stage(last, [units].into_iter(), emit)?;
        *paused = Some(Paused(self.store.shelves, self.totals));
        Ok(output)
    }

    /// A batch without a label has a loss of 0.
    fn total_weight(&self) -> f64 {
        if self.loss[1] == 0.0 { 1.0 } else { self.loss[1] }
    }

    fn run_stage(
        &mut self,
        index: usize,
        chunks: impl Iterator<Item = Range<usize>>,
        emit: Emit,
    ) -> Result<()> {
        let (schedule, split, stage) = (self.schedule, self.split, &self.schedule.stage(index));
        let weights =
            || if schedule.caches_weights[index] { WeightCache::shared() } else { WeightCache::default() };
        let mut carried: Vec<_> =
            stage.instructions.iter().map(|_| Carried { weights: weights(), ..Carried::default() }).collect();
        self.totals.begin(self.program, index, split.samples, &self.device());
        let windows = chunks.map(|units| Window::new(split, units));
        let mut windows = windows.map(|window| (schedule.extents(stage, &window), window)).peekable();
        for (place, instruction) in stage.instructions.iter().enumerate() {
            if let (Action::Fetch(boundary), Some((extents, first))) = (instruction.action, windows.peek()) {
                self.store.prefetch(boundary, Part(first, &extents.results[place]), &[]);
            }
        }
        while let Some((extents, window)) = windows.next() {
            let needs = schedule.needs(stage, &window, window.units.end);
            let mut registers = Vec::with_capacity(stage.instructions.len());
            for (place, (instruction, carried)) in stage.instructions.iter().zip(&mut carried).enumerate() {
                crate::system::interrupt::check()?;
                let within = (window.units.len() * place) as f64 / stage.instructions.len() as f64;
                let units = window.units.start.saturating_sub(split.own().start) as f64 + within;
                progress::report(progress::Stage {
                    index,
                    count: self.program.stages(),
                    done: units / split.own().len().max(1) as f64,
                });
                let (id, part) = (instruction.value, Part(&window, &extents.results[place]));
                let (mut operands, _viewed) =
                    self.take_operands(stage, instruction, part, &extents, &mut registers);
                let result = match instruction.action {
                    Action::Fetch(boundary) => {
                        let next = windows.peek().map(|(extents, next)| Part(next, &extents.results[place]));
                        let fetched = self.store.fetch(boundary, part, next)?;
                        if index == schedule.boundaries[boundary].last_read_in {
                            self.store.free_before(
                                boundary,
                                needs.first_row(&window, place, self.program.slices(id)),
                            );
                        }
                        fetched
                    }
                    _ if part.1.is_empty() => None,
                    Action::Compute => self.compute(id, index, part, operands, carried)?,
                    Action::Store(boundary) => {
                        let is_view = extents.is_view(stage, instruction.operands.start);
                        self.store.put(boundary, part, operands.remove(0), is_view).map(|()| None)?
                    }
                };
                if let Some((place, output)) = self.output.take() {
                    emit(place, window.samples.clone(), self.program.extent(id, part.1).slices(), output);
                }
                registers.push(result.filter(|_| instruction.is_read));
                if window.is_last() {
                    let carried = std::mem::take(carried);
                    if matches!(instruction.action, Action::Compute) && self.program.steps[id].stage == index
                    {
                        self.finish(id, carried)?;
                    }
                }
            }
        }
        self.store.finish_writing()
    }

    /// Also returns the tensors of which an operand is a view. While they are held, no kernel overwrites such a view,
    /// which would keep its whole buffer alive.
    fn take_operands(
        &self,
        stage: &Stage,
        instruction: &Instruction,
        Part(window, slices): Part,
        extents: &Extents,
        registers: &mut [Option<Tensor<5>>],
    ) -> (Vec<Tensor<5>>, Vec<Tensor<5>>) {
        let (mut operands, mut viewed) = (Vec::new(), Vec::new());
        for place in instruction.operands.clone() {
            let (operand, wanted) = (stage.operands[place], &extents.operands[place]);
            let register = &mut registers[operand.instruction];
            let tensor = if operand.is_last_use { register.take() } else { register.clone() };
            let Some(tensor) = tensor.filter(|_| !wanted.is_empty()) else { continue };
            if !extents.is_view(stage, place) {
                operands.push(tensor);
                continue;
            }
            let axis = self.program.axis(stage.instructions[operand.instruction].value);
            let first = wanted.start - extents.results[operand.instruction].start;
            let (id, is_computed) = (instruction.value, matches!(instruction.action, Action::Compute));
            let is_of_layer = is_computed && matches!(self.program.steps[id].task, Task::Layer(_));
            // A layer such as a reshape would hand the view on as its result.
            if is_of_layer
                && self.program.cost(id, window.samples.len(), slices).overwrites == Some(operands.len())
            {
                operands.push(gather(vec![(tensor, first..first + wanted.len())], axis));
                continue;
            }
            operands.push(tensor.clone().narrow(axis, first, wanted.len()));
            viewed.push(tensor);
        }
        (operands, viewed)
    }

    fn compute(
        &mut self,
        id: StepId,
        stage: usize,
        part @ Part(window, slices): Part,
        operands: Vec<Tensor<5>>,
        carried: &mut Carried,
    ) -> Result<Option<Tensor<5>>> {
        let (program, samples) = (self.program, window.samples.len());
        let (step, node, kernels) = (&program.steps[id], program.node(id), program.kernels);
        let mut inputs = Vec::new();
        for (raw, operand) in operands.into_iter().zip(&step.operands) {
            inputs.push(Deferred {
                norm_act: operand.deferred.map(|deferred| self.norm_act(deferred, &raw)),
                raw,
            });
        }
        Ok(match step.task {
            Task::Load(array) => {
                let extent = program.extent(id, slices);
                Some(
                    (self.load)(array, window.samples.clone(), extent.slices())?
                        .reshape(extent.dims(samples)),
                )
            }
            Task::Layer(Direction::ParameterGradients) => {
                let (gradient, sum) = (inputs.remove(0).raw, &mut carried.weight_gradient);
                let is_last = window.finishes(program.slices(id)) || !self.schedule.carries_weight_sums;
                let (parameters, call) =
                    (node.own(&self.state.tensors), Call { is_last, ..self.call(id, part) });
                let terms = program.layer(id).parameter_gradients(gradient, inputs, &parameters, &call, sum);
                for (index, term) in terms.into_iter().enumerate() {
                    term.into_iter().for_each(|term| carried.add(index, term, window));
                }
                None
            }
            Task::Layer(direction) if step.sharing == Some(Sharing::Leaves) => {
                let output = self.run_layer(id, direction, part, inputs, &carried.weights);
                self.state.shared.outputs.insert((step.node, window.samples.start), output.clone());
                Some(output)
            }
            Task::Layer(_) if step.sharing == Some(Sharing::Takes) => {
                let left = self.state.shared.outputs.remove(&(step.node, window.samples.start));
                Some(left.expect("an earlier loss has left it"))
            }
            Task::Layer(direction) => {
                let result = self.run_layer(id, direction, part, inputs, &carried.weights);
                let computed = program.computes(id, slices);
                let wanted = slices.start - computed.start..slices.end - computed.start;
                Some(if computed == *slices {
                    result
                } else {
                    gather(vec![(result, wanted)], program.axis(id))
                })
            }
            Task::AddToTotal(direction) => {
                let terms = self.run_layer(id, direction, part, inputs, &carried.weights);
                self.totals.add(id, &window.samples, terms);
                None
            }
            Task::GatherForLoss => {
                self.totals.add(id, &window.samples, inputs.remove(0).raw);
                None
            }
            Task::ReadTotal(sum) => {
                let (dims, device) = (program.extent(id, slices).dims(samples), self.device());
                Some(self.totals.read(sum, window.samples.start, dims, &device))
            }
            Task::Norm(NormWork::Moments) => {
                let count = inputs[0].raw.dims()[..4].iter().product();
                carried.add_moments(count, NormWork::moments(inputs.remove(0).raw, kernels), self.split);
                None
            }
            Task::Chain(chain, pass) => {
                let operands = inputs.into_iter().map(|input| input.raw).collect();
                self.run_chain(chain, pass, operands, (stage == step.stage).then_some((carried, window)))
            }
            Task::Unpack(first) => {
                let dims = program.extent(id, slices).dims(samples);
                let packed = inputs.remove(0).raw.flatten::<2>(1, 4).unsqueeze_dims(&[1, 2, 3]);
                Some(
                    gather(vec![(packed, first..first + dims[1..].iter().product::<usize>())], 4)
                        .reshape(dims),
                )
            }
            Task::FinishSums => None,
            Task::Norm(NormWork::Activate) => Some(NormWork::activate(inputs.remove(0), kernels)),
            Task::Norm(NormWork::GradientSums) => {
                let (gradient, input) = (inputs.remove(0).raw, inputs.remove(0));
                let term = NormWork::gradient_sums(input, gradient, kernels).flatten(0, 1);
                carried.add(0, term, window);
                None
            }
            Task::Norm(NormWork::RawGradient) => {
                let (gradient, input) = (inputs.remove(0).raw, inputs.remove(0));
                let none = || Tensor::zeros([2, gradient.dims()[4]], &gradient.device());
                let correction = self.corrections.get(&step.node).cloned().unwrap_or_else(none);
                Some(NormWork::raw_gradient(input, gradient, correction, kernels))
            }
            Task::Loss => {
                let (call, own) = (self.call(id, part), window.own(program.slices(id)));
                let is_counted = stage == step.stage && !own.is_empty();
                let counted = program.extent(id, if is_counted { &own } else { slices }).slices();
                let counted = counted.start - call.inputs[0].start..counted.end - call.inputs[0].start;
                let (sums, gradient) = program.loss().with_gradient(inputs, counted, &call);
                if is_counted {
                    carried.sums[0].add(crate::ops::gather::join(sums.into()));
                }
                Some(gradient)
            }
            Task::AddGradients => Some(elementwise::add(inputs.remove(0).raw, inputs.remove(0).raw)),
            Task::Output(place) => {
                self.output = Some((place, inputs.remove(0).raw));
                None
            }
        })
    }

    fn call(&self, id: StepId, Part(window, slices): Part) -> Call<'a> {
        Call {
            first_sample: window.samples.start,
            dropout: self.state.dropout.map(|key| key.with(self.program.steps[id].node)),
            ..self.program.call(id, window.samples.len(), slices)
        }
    }

    /// A layer's output, or the gradient of an input.
    fn run_layer(
        &self,
        id: StepId,
        direction: Direction,
        part: Part,
        inputs: Vec<Deferred>,
        weights: &WeightCache,
    ) -> Tensor<5> {
        let (layer, parameters) = (self.program.layer(id), self.program.node(id).own(&self.state.tensors));
        let Direction::InputGradient(input) = direction else {
            return layer.forward(inputs, &parameters, &self.call(id, part), weights);
        };
        layer.deferred_input_gradient(input, inputs, &parameters, &self.call(id, part), weights)
    }

    fn norm_act(
        &mut self,
        DeferredNodes { node, norm, activation }: DeferredNodes,
        raw: &Tensor<5>,
    ) -> NormAct {
        if !self.deferred.contains_key(&node) {
            let norm_act = match norm {
                Some(norm) => {
                    let own = self.program.graph.nodes[norm].own(&self.state.tensors);
                    let statistics =
                        self.program.uses_batch(norm).then(|| &self.state.shared.statistics[&norm]);
                    self.program.graph.norm_at(norm).deferred(&own, statistics, activation)
                }
                None => deferred_activation(raw, activation),
            };
            self.deferred.insert(node, norm_act);
        }
        self.deferred[&node].clone()
    }

    /// Ends any sum that a step has added to in each chunk. A rank that owns none of its slices adds zeros.
    fn finish(&mut self, id: StepId, mut carried: Carried) -> Result<()> {
        let (program, device) = (self.program, self.device());
        let (step, zeros) = (&program.steps[id], |len: usize| Tensor::zeros([len], &device));
        match step.task {
            Task::Layer(Direction::ParameterGradients) => {
                for (index, &tensor) in program.node(id).tensors.iter().enumerate() {
                    let total = carried.total(index, &device);
                    self.add_gradient(
                        tensor,
                        total.unwrap_or_else(|| zeros(program.graph.tensors[tensor].len())),
                    );
                }
            }
            Task::AddToTotal(_) => self.totals.finish(id, self.split),
            Task::GatherForLoss => {
                self.totals.finish(id, self.split);
                let call = program.call(id, self.split.samples, &(0..1));
                self.totals.replace(id, call.input_dims(0), &device, |outputs| {
                    let (sums, gradient) = program.loss().with_gradient(vec![outputs.into()], 0..1, &call);
                    self.loss = sums.map(Tensor::into_scalar);
                    gradient
                });
            }
            Task::Chain(chain, ChainPass::Backward) => {
                self.finish_chain(chain, carried.total(0, &device).expect("a rank has a chunk"));
            }
            Task::FinishSums => {
                let own = self.chain_sums.remove(&step.node).expect("a chain has added to them");
                self.finish_gradient_sums(id, own);
            }
            Task::Norm(NormWork::Moments) | Task::Chain(_, ChainPass::Moments) => {
                let sums = carried.moments.unwrap_or_else(|| {
                    let [mean, squares] = [program.graph.norm_at(step.node).channels; 2].map(zeros);
                    let mut sums = MomentSums::new(self.split);
                    sums.add_chunk(Moments { count: 0, mean, squares });
                    sums
                });
                self.state.observe(&program.graph, step.node, sums.statistics())?;
            }
            Task::Norm(NormWork::GradientSums) => {
                let (own, channels) = (carried.total(0, &device), program.graph.norm_at(step.node).channels);
                self.finish_gradient_sums(id, own.unwrap_or_else(|| zeros(2 * channels)));
            }
            Task::Loss => {
                let [mut sums, _] = carried.sums;
                if matches!(sums, Sum::Empty) {
                    sums = Sum::Host(vec![0.0; 2]);
                }
                join_sums(self.split, [&mut sums]);
                self.loss.copy_from_slice(&sums.values());
            }
            _ => {}
        }
        Ok(())
    }

    fn device(&self) -> Device {
        self.state.tensors.first().map_or_else(Device::flex, Tensor::device)
    }

    /// `own` is this rank's share of a norm's two sums, flat.
    fn finish_gradient_sums(&mut self, step: StepId, own: Tensor<1>) {
        let (id, node) = (self.program.steps[step].node, self.program.node(step));
        let norm = self.program.graph.norm_at(id);
        let statistics = self.program.uses_batch(id).then(|| self.state.shared.statistics[&id].clone());
        if let Some(statistics) = &statistics {
            let whole = Sum::of_all_ranks(own.clone(), self.split);
            self.corrections.insert(id, norm.correction(whole.reshape([2, -1]), statistics));
        }
        let found = norm.parameter_gradients(
            own.reshape([2, -1]),
            &node.own(&self.state.tensors),
            statistics.as_ref(),
        );
        node.tensors.iter().zip(found).for_each(|(&tensor, gradient)| self.add_gradient(tensor, gradient));
    }

    /// The backward pass is of the sum of the loss's terms. Every gradient is finished after their weights are.
    fn add_gradient(&mut self, tensor: usize, unscaled: Tensor<1>) {
        if !self.program.trains_tensor(tensor) {
            return;
        }
        let gradient = match self.program.hands_over() {
            true => unscaled,
            false => unscaled * (self.program.loss().gradient_factor() / self.total_weight()),
        };
        self.state.add_gradient(tensor, gradient);
    }
}
