//! A graph's forward and backward pass, as steps that each need only one chunk and the finished sums of earlier stages.

use std::sync::Arc;

use super::Setting;
use super::lowering::lower;
use crate::chunk::Split;
use crate::graph::{
    Activation, Direction, Graph, Kernels, Layer, Loss, Node, NodeId, NormWork, Op, PointChain, Reach,
};
use crate::ops::gpu_layout::padded_len;
use crate::size::{FLOAT, resident};

/// A step's place in [`Program::steps`]. It also names the step's result.
pub(super) type StepId = usize;

/// A loss to differentiate.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) loss: NodeId,
    /// The names of the tensors that get gradients start with this.
    pub(crate) trained: &'static str,
    /// Whether an earlier loss has left gradients that this one adds to.
    pub(crate) follows_another: bool,
    /// Whether a convolution that two losses read runs only for the first, which leaves its output in memory. Both
    /// must then keep every boundary, so that each step runs once.
    pub(crate) shares_outputs: bool,
}

/// What a step does with an output that another loss reads too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharing {
    Leaves,
    Takes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Load(usize),
    Layer(Direction),
    /// A layer's result that is a sum over each sample's slices. Each slab adds its share.
    AddToTotal(Direction),
    /// Collects the outputs of all samples for a loss that ties them together. As its stage ends, it takes that loss,
    /// and its total becomes their gradient.
    GatherForLoss,
    /// Gives the finished total of that step.
    ReadTotal(StepId),
    Norm(NormWork),
    /// A pass of the chain at this place in [`Program::chains`].
    Chain(usize, ChainPass),
    /// Takes its result from each sample of its operand, from this value on.
    Unpack(usize),
    /// Ends the two sums of a norm's gradient, which the chains' backward passes have added to.
    FinishSums,
    /// Adds to the loss in its first stage. Its result is the gradient of the loss's input.
    Loss,
    /// Of a value with several readers.
    AddGradients,
    /// Hands the caller the output with this place. Going back, it hands over the gradient of that array.
    Output(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChainPass {
    Output,
    Moments,
    /// Adds to the gradients of the chain's tensors in its first stage. Its result has those of the inputs.
    Backward,
}

/// A norm, an activation or both, which are still to be applied to a value.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeferredNodes {
    /// The node whose output that gives.
    pub(super) node: NodeId,
    pub(super) norm: Option<NodeId>,
    pub(super) activation: Activation,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub(super) value: StepId,
    /// Whether it is the output of the step's layer or that output's gradient, and not an input.
    pub(super) is_of_output: bool,
    pub(super) deferred: Option<DeferredNodes>,
}

impl From<StepId> for Operand {
    fn from(value: StepId) -> Self {
        Self { value, is_of_output: false, deferred: None }
    }
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) task: Task,
    pub(super) node: NodeId,
    pub(super) operands: Vec<Operand>,
    /// The node whose output its result is, or is the gradient of. For a sum, the node whose slices it goes over.
    /// A chain's packed result has a place beyond the nodes', in [`Program::shapes`].
    pub(super) result_of: NodeId,
    /// That of its layer. Any other step works slice by slice.
    pub(super) reach: Reach,
    /// The first in which it can run.
    pub(super) stage: usize,
    pub(super) sharing: Option<Sharing>,
}

impl Step {
    /// Whether it adds to a sum over chunks, or gives the output. Such a step runs in its first stage.
    pub(super) fn is_sink(&self) -> bool {
        matches!(self.task, Task::Loss | Task::Chain(_, ChainPass::Backward)) || !self.has_result()
    }

    pub(super) fn has_result(&self) -> bool {
        !self.finishes_gradients()
            && !matches!(
                self.task,
                Task::AddToTotal(_)
                    | Task::GatherForLoss
                    | Task::Norm(NormWork::Moments)
                    | Task::Chain(_, ChainPass::Moments)
                    | Task::Output(_)
            )
    }

    fn finishes_gradients(&self) -> bool {
        matches!(
            self.task,
            Task::Layer(Direction::ParameterGradients)
                | Task::Norm(NormWork::GradientSums)
                | Task::FinishSums
        )
    }
}

/// Every step comes after its operands.
pub(super) struct Program {
    /// The model's own graph, and the one that runs, whose nodes have the same places.
    pub(super) source: Arc<Graph>,
    pub(super) graph: Arc<Graph>,
    /// They run in the place of their nodes.
    pub(super) chains: Vec<PointChain>,
    /// For each chain, which of its inputs get a gradient.
    pub(super) tracked: Vec<Vec<bool>>,
    pub(super) end: NodeId,
    /// `None` in eval mode.
    pub(super) target: Option<Target>,
    pub(super) kernels: Kernels,
    /// Of one sample, for each node.
    pub(super) shapes: Vec<Vec<usize>>,
    /// Of a full batch.
    pub(super) samples: usize,
    /// The units of a sample.
    pub(super) depth: usize,
    /// Whether its chunks can be parts of samples.
    pub(super) has_slabs: bool,
    pub(super) steps: Vec<Step>,
    /// The steps from this one on belong to the backward pass.
    pub(super) first_backward: StepId,
    /// For each step.
    sizes: Vec<Sizes>,
    stages: Vec<StageFacts>,
}

/// What dry runs look up again and again.
struct Sizes {
    slices: usize,
    slice_bytes: usize,
    /// The same where one of Burn's ops has made it, which on CUDA pads its rows.
    padded_slice_bytes: usize,
    gradient_bytes: usize,
}

#[derive(Clone, Default)]
struct StageFacts {
    sinks: Vec<StepId>,
    finished_bytes: usize,
    total_bytes: usize,
    shared: (usize, usize),
}

/// How many stages these steps take.
pub(super) fn stages_of(steps: &[Step]) -> usize {
    steps.iter().filter(|step| step.is_sink()).map(|step| step.stage + 1).max().unwrap_or(0)
}

/// For each node, whether one of the `chains` stands for it.
pub(super) fn in_chains(graph: &Graph, chains: &[PointChain]) -> Vec<bool> {
    let mut is_in_chain = vec![false; graph.nodes.len()];
    chains.iter().flat_map(PointChain::nodes).for_each(|node| is_in_chain[node] = true);
    is_in_chain
}

impl Program {
    pub(super) fn new(graph: Arc<Graph>, end: NodeId, target: Option<Target>, setting: Setting) -> Self {
        let (shapes, kernels) = (graph.shapes(end, setting.shapes), setting.kernels);
        let chains = if kernels.is_fused && setting.split.slices == 1 {
            graph.point_chains(end, &shapes)
        } else {
            Vec::new()
        };
        let joined = kernels
            .is_fused_on_cpu()
            .then(|| graph.with_joined_convs(end, &shapes, &in_chains(&graph, &chains)));
        let mut program = Self {
            graph: joined.flatten().map_or_else(|| graph.clone(), Arc::new),
            source: graph,
            shapes,
            chains,
            tracked: Vec::new(),
            end,
            target,
            kernels,
            samples: setting.split.samples,
            depth: setting.split.slices,
            has_slabs: setting.split.has_slabs(),
            steps: Vec::new(),
            first_backward: 0,
            sizes: Vec::new(),
            stages: Vec::new(),
        };
        lower(&mut program);
        program.sizes = program.steps.iter().map(|step| program.sizes_of(step)).collect();
        program.stages = program.stage_facts(setting.split);
        program
    }

    fn sizes_of(&self, step: &Step) -> Sizes {
        // A sum that needs whole samples is added to once for each.
        let is_whole = step.reach == Reach::Whole && step.is_sink();
        let slices = if is_whole { 1 } else { self.node_slices(step.result_of) };
        let node = &self.graph.nodes[step.node];
        let gradients = match step.task {
            Task::Chain(chain, ChainPass::Backward) => {
                self.chains[chain].gradient_layout(&self.graph).into_iter().flat_map(|(_, lens)| lens).sum()
            }
            _ if step.finishes_gradients() && self.trains(node) => self.graph.stored(node).0,
            _ => 0,
        };
        Sizes {
            slices,
            slice_bytes: self.shapes[step.result_of].iter().product::<usize>() / slices * FLOAT,
            padded_slice_bytes: padded_len(&self.shapes[step.result_of]) / slices * FLOAT,
            gradient_bytes: if gradients > 0 { resident(gradients * FLOAT) } else { 0 },
        }
    }

    fn stage_facts(&self, split: Split) -> Vec<StageFacts> {
        let mut stages = vec![StageFacts::default(); stages_of(&self.steps)];
        let follows_another = self.target.is_some_and(|target| target.follows_another);
        for (id, step) in self.steps.iter().enumerate().filter(|(_, step)| step.is_sink()) {
            stages[step.stage].sinks.push(id);
            for later in &mut stages[if follows_another { 0 } else { step.stage + 1 }..] {
                later.finished_bytes += self.gradient_bytes(id);
            }
            let total_bytes =
                self.total_len(id).map_or(0, |len| resident(self.samples * len * size_of::<f64>()));
            stages[step.stage..].iter_mut().for_each(|stage| stage.total_bytes += total_bytes);
        }
        for (id, step) in self.steps.iter().enumerate() {
            let holding = match step.sharing {
                Some(Sharing::Leaves) => &mut stages[step.stage..],
                Some(Sharing::Takes) => &mut stages[..=step.stage],
                None => continue,
            };
            let bytes = self.unit_bytes(id, split.share.largest(self.samples));
            holding.iter_mut().for_each(|stage| stage.shared = (stage.shared.0 + bytes, stage.shared.1 + 1));
        }
        stages
    }

    pub(super) fn stages(&self) -> usize {
        self.stages.len()
    }

    /// How many stages come before a [handover](Op::Handover) has given the caller all outputs.
    pub(super) fn forward_stages(&self) -> usize {
        stages_of(&self.steps[..self.first_backward])
    }

    pub(super) fn sinks(&self, stage: usize) -> &[StepId] {
        &self.stages[stage].sinks
    }

    /// Of the gradients that are there when a stage starts.
    pub(super) fn finished_bytes(&self, stage: usize) -> usize {
        self.stages[stage].finished_bytes
    }

    /// Of the totals that are there when a stage ends.
    pub(super) fn total_bytes(&self, stage: usize) -> usize {
        self.stages[stage].total_bytes
    }

    /// The bytes of the outputs that another loss shares and that are there in a stage, and how many those are.
    pub(super) fn shared(&self, stage: usize) -> (usize, usize) {
        self.stages[stage].shared
    }

    /// The values in one sample's total, if the step adds to one.
    pub(super) fn total_len(&self, step: StepId) -> Option<usize> {
        let node = match self.steps[step].task {
            Task::AddToTotal(Direction::InputGradient(input)) => self.node(step).inputs[input],
            Task::AddToTotal(_) => self.steps[step].node,
            Task::GatherForLoss => self.steps[step].result_of,
            _ => return None,
        };
        Some(self.shapes[node].iter().product())
    }

    /// Of the gradients that a step finishes.
    pub(super) fn gradient_bytes(&self, step: StepId) -> usize {
        self.sizes[step].gradient_bytes
    }

    pub(super) fn node(&self, step: StepId) -> &Node {
        &self.graph.nodes[self.steps[step].node]
    }

    pub(super) fn trains(&self, node: &Node) -> bool {
        node.tensors.iter().any(|&tensor| self.trains_tensor(tensor))
    }

    pub(super) fn trains_tensor(&self, tensor: usize) -> bool {
        let spec = &self.graph.tensors[tensor];
        spec.is_trained() && self.target.is_some_and(|target| spec.name.starts_with(target.trained))
    }

    /// Whether a node is a norm that takes its statistics from the batch.
    pub(super) fn uses_batch(&self, node: NodeId) -> bool {
        matches!(&self.graph.nodes[node].op, Op::Norm(norm) if norm.uses_batch(self.target.is_some()))
    }

    pub(super) fn layer(&self, step: StepId) -> &dyn Layer {
        let Op::Layer(layer) = &self.node(step).op else { unreachable!("a layer's step is of a layer") };
        &**layer
    }

    pub(super) fn loss(&self) -> &dyn Loss {
        let Op::Loss(loss) = &self.graph.nodes[self.end].op else {
            unreachable!("a loss's step is of the end")
        };
        &**loss
    }

    /// Whether it ends in a [handover](Op::Handover).
    pub(super) fn hands_over(&self) -> bool {
        matches!(self.graph.nodes[self.end].op, Op::Handover(_))
    }

    /// Whether a step's result is an array of the batch.
    pub(super) fn is_data(&self, step: StepId) -> bool {
        matches!(self.steps[step].task, Task::Load(_))
    }

    pub(super) fn is_gradient(&self, step: StepId) -> bool {
        step >= self.first_backward || self.steps[step].task == Task::Loss
    }

    /// For each step, whether a later stage than its first reads its result.
    pub(super) fn cuts(&self) -> Vec<bool> {
        let mut is_cut = vec![false; self.steps.len()];
        for step in &self.steps {
            for read in &step.operands {
                is_cut[read.value] |= self.steps[read.value].stage < step.stage;
            }
        }
        is_cut
    }

    /// Of each sample of a node's output. One that is never divided counts as one slice.
    pub(super) fn node_slices(&self, node: NodeId) -> usize {
        if self.depth > 1 { crate::graph::slices_of(&self.shapes[node]) } else { 1 }
    }

    /// The same for a step's result, or for what a sink sums over.
    pub(super) fn slices(&self, step: StepId) -> usize {
        self.sizes[step].slices
    }

    pub(super) fn slice_bytes(&self, step: StepId) -> usize {
        self.sizes[step].slice_bytes
    }

    /// What a slice may take in the device's memory.
    pub(super) fn padded_slice_bytes(&self, step: StepId) -> usize {
        self.sizes[step].padded_slice_bytes
    }

    /// The most slices of a step's result that so many `units` in a row own.
    pub(super) fn rows(&self, step: StepId, units: usize) -> usize {
        let slices = self.slices(step);
        units / self.depth * slices + (units % self.depth * slices).div_ceil(self.depth)
    }

    pub(super) fn unit_bytes(&self, step: StepId, units: usize) -> usize {
        self.rows(step, units) * self.padded_slice_bytes(step)
    }
}
