//! Turns a graph's nodes into a program's steps, and gives each the first stage that can run it.

mod chains;

use std::collections::HashMap;

use super::program::{DeferredNodes, Operand, Program, Sharing, Step, StepId, Task, in_chains, stages_of};
use crate::graph::{Activation, Conv, Direction, GradientRule, Layer, NodeId, NormWork, Op, Reach};

/// Gives a program its steps.
pub(super) fn lower(program: &mut Program) {
    let count = program.graph.nodes.len();
    let mut lowering = Lowering {
        program,
        steps: Vec::new(),
        has_halo: Vec::new(),
        nodes: vec![None; count],
        known_from: vec![0; count],
        is_in_chain: in_chains(&program.graph, &program.chains),
        chain_ending: program.chains.iter().zip(0..).map(|(chain, index)| (chain.end, index)).collect(),
        chain_steps: vec![chains::ChainSteps::default(); program.chains.len()],
        packed_shapes: Vec::new(),
    };
    lowering.add_forward_steps();
    let first_backward = lowering.steps.len();
    if program.target.is_some() {
        lowering.add_backward_steps();
    }
    lowering.delay_sources();
    if program.target.is_some_and(|target| target.shares_outputs) {
        lowering.share_outputs();
    }
    let Lowering { steps, chain_steps, packed_shapes, .. } = lowering;
    (program.steps, program.first_backward) = (steps, first_backward);
    program.tracked = chain_steps.into_iter().map(|steps| steps.tracked).collect();
    program.shapes.extend(packed_shapes);
}

/// What the forward steps have made of a node.
#[derive(Clone, Copy)]
struct Lowered {
    /// As its readers get it.
    output: Operand,
    /// For a norm or an activation: its input, with itself deferred.
    raw: Option<Operand>,
    needs_gradient: bool,
}

struct Lowering<'a> {
    program: &'a Program,
    steps: Vec<Step>,
    /// For each step, whether it or one before it in its stage reads beyond a slab.
    has_halo: Vec<bool>,
    nodes: Vec<Option<Lowered>>,
    /// For each norm, the first stage that knows its statistics.
    known_from: Vec<usize>,
    is_in_chain: Vec<bool>,
    /// The place of the chain that a node is the end of.
    chain_ending: HashMap<NodeId, usize>,
    chain_steps: Vec<chains::ChainSteps>,
    /// Of results that are no node's, in the places after the nodes'.
    packed_shapes: Vec<Vec<usize>>,
}

fn of_output(operand: impl Into<Operand>) -> Operand {
    Operand { is_of_output: true, ..operand.into() }
}

impl Lowering<'_> {
    fn lowered(&self, node: NodeId) -> Lowered {
        self.nodes[node].expect("a node on the way to the end has been lowered")
    }

    /// Halos add up within a stage. So on slabs a second one starts a new stage, even where no sum ends one.
    fn push(&mut self, task: Task, node: NodeId, operands: Vec<Operand>, result_of: NodeId) -> StepId {
        let is_of_layer = matches!(task, Task::Layer(_) | Task::AddToTotal(_));
        let reach =
            if is_of_layer { self.program.graph.reach(node, &self.program.shapes) } else { Reach::Same };
        let widens = |operand: &Operand| {
            let is_summed = task == Task::Layer(Direction::ParameterGradients) && operand.is_of_output;
            self.program.has_slabs && reach.overlaps() && !is_summed
        };
        let mut stage = 0;
        for operand in &operands {
            let is_second_halo = widens(operand) && self.has_halo[operand.value];
            stage = stage.max(self.steps[operand.value].stage + usize::from(is_second_halo));
            if let Some(norm) = operand.deferred.and_then(|deferred| deferred.norm) {
                stage = stage.max(self.known_from[norm]);
            }
        }
        let inherits =
            |operand: &Operand| self.has_halo[operand.value] && self.steps[operand.value].stage == stage;
        self.has_halo.push(operands.iter().any(|operand| widens(operand) || inherits(operand)));
        self.steps.push(Step { task, node, operands, result_of, reach, stage, sharing: None });
        self.steps.len() - 1
    }

    /// Makes a step wait for the end of the stage of a `sum`.
    fn delay(&mut self, step: StepId, sum: StepId) {
        (self.steps[step].stage, self.has_halo[step]) = (self.steps[sum].stage + 1, false);
    }

    /// A layer's output or an input's gradient, which is that of `result_of` and may be a sum over the slices of `from`.
    fn push_layer(
        &mut self,
        direction: Direction,
        node: NodeId,
        operands: Vec<Operand>,
        [from, result_of]: [NodeId; 2],
    ) -> StepId {
        let program = self.program;
        let sums = if direction == Direction::Forward { Reach::Total } else { Reach::Same };
        let is_total = program.has_slabs
            && program.node_slices(from) > program.node_slices(result_of)
            && program.graph.reach(node, &program.shapes) == sums;
        if !is_total {
            return self.push(Task::Layer(direction), node, operands, result_of);
        }
        let sum = self.push(Task::AddToTotal(direction), node, operands, from);
        self.push_total(sum, result_of)
    }

    /// Reads the total of a `sum`, once its stage has ended.
    fn push_total(&mut self, sum: StepId, result_of: NodeId) -> StepId {
        let total = self.push(Task::ReadTotal(sum), self.steps[sum].node, Vec::new(), result_of);
        self.delay(total, sum);
        total
    }

    /// An array or a constant is made when it is first read.
    fn delay_sources(&mut self) {
        let mut first_read = vec![usize::MAX; self.steps.len()];
        for (id, step) in self.steps.iter_mut().enumerate().rev() {
            if step.operands.is_empty() && first_read[id] < usize::MAX {
                step.stage = first_read[id];
            }
            for read in &step.operands {
                first_read[read.value] = first_read[read.value].min(step.stage);
            }
        }
    }

    /// Marks the convolutions that exactly one other loss reads too.
    fn share_outputs(&mut self) {
        let Program { graph, source, end, .. } = self.program;
        let (losses, is_repeated) = (source.reading_losses(), source.repeated_nodes(*end));
        for step in self.steps.iter_mut().filter(|step| step.task == Task::Layer(Direction::Forward)) {
            if losses[step.node] == 2 && graph.nodes[step.node].layer::<Conv>().is_some() {
                step.sharing = Some(if is_repeated[step.node] { Sharing::Takes } else { Sharing::Leaves });
            }
        }
    }

    /// For each node, whether all its readers apply a deferred norm and activation themselves.
    fn deferrable(&self, readers: &[usize]) -> Vec<bool> {
        let Program { graph, end, kernels, shapes, .. } = self.program;
        let mut is_deferrable: Vec<_> = (0..readers.len()).map(|node| node != *end).collect();
        for (id, node) in graph.nodes.iter().enumerate().filter(|(id, _)| readers[*id] > 0) {
            for (place, &input) in node.inputs.iter().enumerate() {
                is_deferrable[input] &= match &node.op {
                    _ if self.is_in_chain[id] => false,
                    _ if node.activation(*kernels).is_some() => {
                        matches!(graph.nodes[input].op, Op::Norm(_)) && readers[input] == 1
                    }
                    Op::Layer(layer) => kernels.is_fused && layer.reads_deferred(&shapes[input], *kernels),
                    Op::Loss(loss) => kernels.is_fused && place == 0 && loss.reads_deferred(),
                    Op::Input(_) | Op::Norm(_) | Op::LeakyRelu(_) | Op::Handover(_) => false,
                };
            }
        }
        is_deferrable
    }

    fn add_forward_steps(&mut self) {
        let (program, graph, end) = (self.program, &self.program.graph, self.program.end);
        let readers = graph.readers(end);
        let (is_deferrable, is_repeated) = (self.deferrable(&readers), graph.repeated_nodes(end));
        for (id, node) in graph.nodes.iter().enumerate().filter(|(id, _)| readers[*id] > 0) {
            let is_measured = program.uses_batch(id) && !(program.target.is_some() && is_repeated[id]);
            if self.is_in_chain[id] {
                self.add_chain_forward(id, is_measured);
                continue;
            }
            let inputs: Vec<_> = node.inputs.iter().map(|&input| self.lowered(input)).collect();
            let operands: Vec<_> = inputs.iter().map(|input| input.output).collect();
            let (mut output, mut raw) = (None, None);
            match (&node.op, node.activation(program.kernels)) {
                (_, Some(activation)) => {
                    let norm = operands[0].deferred.and_then(|deferred| deferred.norm);
                    raw = Some(Operand {
                        deferred: Some(DeferredNodes { node: id, norm, activation }),
                        ..operands[0]
                    });
                }
                (Op::Input(array), _) => output = Some(self.push(Task::Load(*array), id, operands, id)),
                (Op::Layer(_), _) => {
                    let from = node.inputs.first().copied().unwrap_or(id);
                    output = Some(self.push_layer(Direction::Forward, id, operands, [from, id]));
                }
                (Op::Loss(loss), _) => {
                    let task = if loss.ties_samples() { Task::GatherForLoss } else { Task::Loss };
                    output = Some(self.push(task, id, operands, node.inputs[0]));
                }
                (Op::Handover(_), _) => {
                    for (place, (operand, &input)) in operands.into_iter().zip(&node.inputs).enumerate() {
                        self.push(Task::Output(place), id, vec![operand], input);
                    }
                }
                (Op::Norm(_), _) => {
                    let deferred =
                        Some(DeferredNodes { node: id, norm: Some(id), activation: Activation::IDENTITY });
                    raw = Some(Operand { deferred, ..operands[0] });
                    if is_measured {
                        let moments = self.push(Task::Norm(NormWork::Moments), id, operands, id);
                        self.known_from[id] = self.steps[moments].stage + 1;
                    }
                }
                (Op::LeakyRelu(_), None) => unreachable!("all kernels apply a leaky ReLU"),
            }
            if let Some(raw) = raw.filter(|_| !is_deferrable[id]) {
                output = Some(self.push(Task::Norm(NormWork::Activate), id, vec![raw], id));
            }
            let passes_on = |(place, input): (usize, &Lowered)| {
                input.needs_gradient
                    && !matches!(&node.op, Op::Layer(layer) if layer.gradient_rule(place) == GradientRule::Constant)
            };
            let needs_gradient = graph.is_tracked_input(id, end)
                || program.trains(node)
                || inputs.iter().enumerate().any(passes_on);
            self.nodes[id] =
                output.map(Operand::from).or(raw).map(|output| Lowered { output, raw, needs_gradient });
        }
        if !matches!(graph.nodes[end].op, Op::Loss(_) | Op::Handover(_)) {
            self.push(Task::Output(0), end, vec![self.lowered(end).output], end);
        }
    }

    fn add_backward_steps(&mut self) {
        let (graph, end) = (&self.program.graph, self.program.end);
        // For each node, the gradient of its output so far.
        let mut gradients: Vec<Option<StepId>> = vec![None; graph.nodes.len()];
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            let found = match (&node.op, gradients[id].map(|gradient| (gradient, self.lowered(id)))) {
                _ if id == end => self.first_gradients(),
                _ if self.is_in_chain[id] => self.add_chain_backward(id, gradients[id]),
                (_, None | Some((_, Lowered { needs_gradient: false, .. }))) => continue,
                (_, Some((gradient, Lowered { raw: Some(raw), .. }))) => {
                    self.add_norm_gradients(raw, gradient).into_iter().collect()
                }
                (Op::Layer(layer), Some((gradient, _))) => self.add_layer_gradients(id, &**layer, gradient),
                (&Op::Input(array), Some((gradient, _))) => {
                    self.push(Task::Output(array), id, vec![gradient.into()], id);
                    continue;
                }
                _ => unreachable!("any other node is the end, or has a deferred form"),
            };
            for (input, term) in found {
                gradients[input] = Some(match gradients[input] {
                    Some(earlier) => {
                        self.push(Task::AddGradients, input, vec![term.into(), earlier.into()], input)
                    }
                    None => term,
                });
            }
        }
    }

    /// Each input of the end that gets a gradient, with that gradient.
    fn first_gradients(&mut self) -> Vec<(NodeId, StepId)> {
        let (end, mut found) = (self.program.end, Vec::new());
        let node = &self.program.graph.nodes[end];
        let Op::Handover(arrays) = &node.op else {
            let (loss, input) = (self.lowered(end).output.value, node.inputs[0]);
            let is_gathered = self.steps[loss].task == Task::GatherForLoss;
            return vec![(input, if is_gathered { self.push_total(loss, input) } else { loss })];
        };
        let pause = stages_of(&self.steps);
        for (place, &output) in node.inputs.iter().enumerate() {
            if self.lowered(output).needs_gradient {
                let load = self.push(Task::Load(arrays.len() + place), end, Vec::new(), output);
                self.steps[load].stage = pause;
                found.push((output, load));
            }
        }
        found
    }

    /// Returns each input that gets a gradient, with that gradient.
    fn add_layer_gradients(
        &mut self,
        id: NodeId,
        layer: &dyn Layer,
        gradient: StepId,
    ) -> Vec<(NodeId, StepId)> {
        let (program, mut found) = (self.program, Vec::new());
        let inputs = &program.graph.nodes[id].inputs;
        if program.trains(&program.graph.nodes[id]) {
            let values = inputs.iter().map(|&input| self.lowered(input).output);
            let operands = [of_output(gradient)].into_iter().chain(values).collect();
            self.push(Task::Layer(Direction::ParameterGradients), id, operands, id);
        }
        for (place, &input) in inputs.iter().enumerate() {
            let mut operands = vec![of_output(gradient)];
            match layer.gradient_rule(place) {
                _ if !self.lowered(input).needs_gradient => continue,
                GradientRule::Constant => continue,
                GradientRule::Identity => {
                    found.push((input, gradient));
                    continue;
                }
                GradientRule::Linear => {}
                GradientRule::WithInput(other) => operands.push(self.lowered(inputs[other]).output),
                GradientRule::WithInputs => {
                    operands.extend(inputs.iter().map(|&input| self.lowered(input).output))
                }
                GradientRule::WithOutput => operands.push(of_output(self.lowered(id).output)),
            }
            found.push((input, self.push_layer(Direction::InputGradient(place), id, operands, [id, input])));
        }
        found
    }

    /// For a norm, an activation or both. Returns their input and its gradient, if it gets one.
    fn add_norm_gradients(&mut self, raw: Operand, gradient: StepId) -> Option<(NodeId, StepId)> {
        let DeferredNodes { node, norm, .. } = raw.deferred.expect("it is a norm's or an activation's");
        let (program, first, operands) = (self.program, norm.unwrap_or(node), vec![gradient.into(), raw]);
        let summed =
            norm.filter(|&norm| program.uses_batch(norm) || program.trains(&program.graph.nodes[norm]));
        let sums =
            summed.map(|norm| self.push(Task::Norm(NormWork::GradientSums), norm, operands.clone(), norm));
        let input =
            Some(program.graph.nodes[first].inputs[0]).filter(|&input| self.lowered(input).needs_gradient)?;
        let step = self.push(Task::Norm(NormWork::RawGradient), first, operands, input);
        if let Some(sums) = sums.filter(|_| program.uses_batch(first)) {
            self.delay(step, sums);
        }
        Some((input, step))
    }
}
