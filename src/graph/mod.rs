//! A model as data: its layers, how they are joined, and its state dictionary.
//!
//! Execution in every strategy, the memory forecast and ONNX export all read this one description. Each kind of
//! node has a file that holds all that is known of it. Values have their channels last, and while they are
//! computed they have five axes; see [`widened`].

mod binary;
mod call;
mod concat;
mod contrastive;
mod conv;
mod dropout;
mod function;
mod grouped_conv;
mod joined_conv;
mod kinds;
mod layer;
mod loss;
mod loss_kind;
mod matmul;
mod norm;
pub(crate) mod onnx;
mod point_chain;
mod primitives;
mod reach;
mod resample;
mod saved;
mod shapes;
mod source;
mod tensors;
#[cfg(test)]
mod tests;
mod views;
mod voxelize;
pub(crate) mod whole;

use std::any::Any;
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

pub(crate) use binary::{Add, Binary};
pub(crate) use call::{Call, Extent, widened};
pub(crate) use concat::{Concat, LeadingChannels};
pub(crate) use contrastive::{Contrastive, similarities};
pub(crate) use conv::{Conv, Sliding};
pub(crate) use dropout::Dropout;
pub(crate) use grouped_conv::GroupedConv;
pub(crate) use layer::{Cost, Direction, GradientRule, Kernels, Layer, Shape};
pub(crate) use loss::{Chamfer, CrossEntropy, Loss, Softplus, SquaredError};
pub(crate) use loss_kind::LossKind;
pub(crate) use matmul::Matmul;
pub(crate) use norm::{BatchNorm, BatchStatistics, NormWork, Statistics, deferred_activation};
pub(crate) use point_chain::{ChainTensors, PointChain, Upstream};
pub(crate) use reach::Reach;
pub(crate) use resample::{Divisor, Padding, Resample, Rule, Size};
pub(crate) use saved::Saved;
pub(crate) use shapes::slices_of;
pub(crate) use source::{Constant, Stored};
pub(crate) use tensors::{Init, Role, TensorSpec};
pub(crate) use views::{Reshape, Transpose};
pub(crate) use voxelize::Transfer;

pub(crate) use crate::ops::deferred::Activation;
pub(crate) use crate::ops::elementwise::{Function, Operation};
pub(crate) use crate::ops::resample::Reduction;

/// A node's place in [`Graph::nodes`].
pub(crate) type NodeId = usize;

/// Every node comes after its inputs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub(crate) nodes: Vec<Node>,
    /// The state dictionary.
    pub(crate) tensors: Vec<TensorSpec>,
    losses: Vec<(&'static str, NodeId)>,
    /// What inference can run to.
    outputs: Vec<(&'static str, NodeId)>,
    /// The leaky ReLUs that do not work in place in PyTorch, and so save their input there.
    pub(crate) out_of_place: Vec<NodeId>,
    /// For a layer's name, the order in which `summary` shows the axes of its output. `None` is an axis of length 1.
    pub(crate) shown_axes: HashMap<String, Vec<Option<usize>>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// The layer's name in PyTorch. `summary` has a row for each name, and leaves out a node without one.
    pub(crate) name: String,
    pub(crate) op: Op,
    pub(crate) inputs: Vec<NodeId>,
    /// Places in [`Graph::tensors`].
    pub(crate) tensors: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// An array of the batch, by its place in the model's schema.
    Input(usize),
    Layer(Arc<dyn Layer>),
    /// The only op before the loss that ties a batch's samples together.
    Norm(BatchNorm),
    /// With its slope below zero.
    LeakyRelu(f32),
    Loss(Arc<dyn Loss>),
    /// In the place of a loss: the caller takes the node's inputs, and later gives their gradients as further arrays.
    /// It has a flag for each of the batch's own arrays, which says whether the caller wants that array's gradient.
    Handover(Vec<bool>),
}

impl Graph {
    pub(crate) fn input(&mut self, array: usize) -> NodeId {
        self.push("", Op::Input(array), &[], Vec::new())
    }

    pub(crate) fn layer(&mut self, name: &str, layer: impl Layer + 'static, inputs: &[NodeId]) -> NodeId {
        let tensors = layer.tensors(name);
        self.push(name, Op::Layer(Arc::new(layer)), inputs, tensors)
    }

    pub(crate) fn norm(&mut self, name: &str, norm: BatchNorm, input: NodeId) -> NodeId {
        self.push(name, Op::Norm(norm), &[input], norm.tensors(name))
    }

    pub(crate) fn leaky_relu(&mut self, name: &str, slope: f32, input: NodeId) -> NodeId {
        self.push(name, Op::LeakyRelu(slope), &[input], Vec::new())
    }

    /// Ends the loss called `name`, which is empty if the model has no other.
    pub(crate) fn add_loss(&mut self, name: &'static str, loss: impl Loss + 'static, inputs: &[NodeId]) {
        let node = self.push(loss.name(), Op::Loss(Arc::new(loss)), inputs, Vec::new());
        self.losses.push((name, node));
    }

    /// See [`Op::Handover`].
    pub(crate) fn add_handover(&mut self, outputs: &[NodeId], tracked: Vec<bool>) -> NodeId {
        self.push("", Op::Handover(tracked), outputs, Vec::new())
    }

    /// Whether a node is an array of the batch whose gradient the handover at `end` asks for.
    pub(crate) fn is_tracked_input(&self, node: NodeId, end: NodeId) -> bool {
        matches!((&self.nodes[node].op, &self.nodes[end].op), (&Op::Input(array), Op::Handover(tracked)) if tracked[array])
    }

    pub(crate) fn add_output(&mut self, name: &'static str, node: NodeId) {
        self.outputs.push((name, node));
    }

    /// Layers of one name share their tensors.
    fn push(&mut self, name: &str, op: Op, inputs: &[NodeId], specs: Vec<TensorSpec>) -> NodeId {
        let mut tensors = Vec::new();
        for spec in specs {
            let shared = self.tensors.iter().position(|known| known.name == spec.name);
            tensors.push(shared.unwrap_or(self.tensors.len()));
            self.tensors.extend(shared.is_none().then_some(spec));
        }
        self.add_node(name, op, inputs, tensors)
    }

    /// With `tensors` that the graph has already.
    pub(crate) fn add_node(&mut self, name: &str, op: Op, inputs: &[NodeId], tensors: Vec<usize>) -> NodeId {
        self.nodes.push(Node { name: name.into(), op, inputs: inputs.into(), tensors });
        self.nodes.len() - 1
    }

    /// Adds all tensors of `other`, and the nodes from its one input to `end`, with `prefix` before their names. They
    /// read `input`. Returns the new place of `end`.
    pub(crate) fn append(&mut self, other: &Self, end: NodeId, prefix: &str, input: NodeId) -> NodeId {
        let named = |name: &String| if name.is_empty() { String::new() } else { format!("{prefix}{name}") };
        let known = self.tensors.iter().position(|spec| spec.name == named(&other.tensors[0].name));
        let first_tensor = known.unwrap_or(self.tensors.len());
        for spec in other.tensors.iter().filter(|_| known.is_none()) {
            let aliases = spec.aliases.iter().map(named).collect();
            self.tensors.push(TensorSpec { name: named(&spec.name), aliases, ..spec.clone() });
        }
        self.shown_axes.extend(other.shown_axes.iter().map(|(name, axes)| (named(name), axes.clone())));
        let Ok(end) = other.walk(end, |id, node, inputs: Vec<NodeId>| {
            if let Op::Input(_) = node.op {
                return Ok::<_, Infallible>(input);
            }
            self.out_of_place.extend(other.out_of_place.contains(&id).then_some(self.nodes.len()));
            let tensors = node.tensors.iter().map(|tensor| first_tensor + tensor).collect();
            Ok(self.add_node(&named(&node.name), node.op.clone(), &inputs, tensors))
        });
        end
    }

    pub(crate) fn norm_at(&self, node: NodeId) -> &BatchNorm {
        let Op::Norm(norm) = &self.nodes[node].op else { unreachable!("the node is a norm") };
        norm
    }

    pub(crate) fn loss(&self, name: &str) -> NodeId {
        self.losses.iter().find(|loss| loss.0 == name).expect("a model's graph has each of its losses").1
    }

    pub(crate) fn output(&self, name: &str) -> NodeId {
        self.outputs.iter().find(|output| output.0 == name).expect("a model's graph has each of its parts").1
    }

    /// Whether a node is on the way to a loss that was added before `loss`. A step runs its losses in that order.
    ///
    /// Such a node stands for the same values both times, as if PyTorch had kept its graph. So its norm counts the
    /// batch once, and no update between the two losses may change it.
    pub(crate) fn repeated_nodes(&self, loss: NodeId) -> Vec<bool> {
        let mut is_repeated = vec![false; self.nodes.len()];
        for &(_, earlier) in self.losses.iter().filter(|(_, other)| *other < loss) {
            for (node, readers) in self.readers(earlier).into_iter().enumerate() {
                is_repeated[node] |= readers > 0;
            }
        }
        is_repeated
    }

    /// For each node, how many losses depend on it.
    pub(crate) fn reading_losses(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        for &(_, loss) in &self.losses {
            counts.iter_mut().zip(self.readers(loss)).for_each(|(count, readers)| *count += readers.min(1));
        }
        counts
    }

    /// Whether Burn's own ops would run some layer as many matmuls at once.
    pub(crate) fn has_tiled_matmuls(&self) -> bool {
        self.nodes.iter().any(|node| {
            node.layer::<Conv>().is_some_and(|conv| !conv.is_linear())
                || node.layer::<GroupedConv>().is_some()
                || node.layer::<Matmul>().is_some()
        })
    }

    /// What its constants take.
    pub(crate) fn constant_bytes(&self) -> usize {
        self.nodes
            .iter()
            .filter_map(Node::layer::<Constant>)
            .map(|constant| size_of_val(&*constant.values))
            .sum()
    }

    /// How often each node is read on the way to `end`, which counts as read once.
    pub(crate) fn readers(&self, end: NodeId) -> Vec<usize> {
        let mut readers = vec![0; self.nodes.len()];
        readers[end] = 1;
        for node in (0..=end).rev() {
            if readers[node] > 0 {
                self.nodes[node].inputs.iter().for_each(|&input| readers[input] += 1);
            }
        }
        readers
    }

    /// Gives each node on the way to `end` the values of its inputs. A value's last reader gets it by move.
    pub(crate) fn walk<T: Clone, E>(
        &self,
        end: NodeId,
        mut visit: impl FnMut(NodeId, &Node, Vec<T>) -> Result<T, E>,
    ) -> Result<T, E> {
        let (mut unread, mut values) = (self.readers(end), vec![None; end + 1]);
        for (id, node) in self.nodes[..=end].iter().enumerate() {
            if unread[id] == 0 {
                continue;
            }
            let mut inputs = Vec::new();
            for &input in &node.inputs {
                unread[input] -= 1;
                inputs.extend(if unread[input] == 0 { values[input].take() } else { values[input].clone() });
            }
            values[id] = Some(visit(id, node, inputs)?);
        }
        Ok(values[end].take().expect("the end counts as read"))
    }
}

impl Node {
    /// Its layer, if that is of this kind.
    pub(crate) fn layer<L: Layer>(&self) -> Option<&L> {
        let Op::Layer(layer) = &self.op else { return None };
        (&**layer as &dyn Any).downcast_ref()
    }

    /// Whether these kernels are the fused ones, and have none for it.
    pub(crate) fn falls_back(&self, kernels: Kernels) -> bool {
        kernels.is_fused
            && match &self.op {
                Op::Layer(layer) => !layer.has_kernel(kernels),
                Op::Loss(loss) => !loss.has_kernel(),
                Op::Input(_) | Op::Norm(_) | Op::LeakyRelu(_) | Op::Handover(_) => false,
            }
    }

    /// What it does, if it is an activation that these kernels can apply as they read.
    pub(crate) fn activation(&self, kernels: Kernels) -> Option<Activation> {
        match (&self.op, self.layer()) {
            (&Op::LeakyRelu(slope), _) => Some(Activation::leaky(slope)),
            (_, Some(&Function::HardTanh { min: 0.0, max })) if max > 0.0 && kernels.is_fused_on_cpu() => {
                Some(Activation { slope: 0.0, ceiling: max })
            }
            _ => None,
        }
    }

    /// The shapes of its inputs, among those of all nodes.
    pub(crate) fn input_shapes<'a>(&self, shapes: &'a [Vec<usize>]) -> Vec<&'a [usize]> {
        self.inputs.iter().map(|&input| &shapes[input][..]).collect()
    }

    /// Its own among the values of [`Graph::tensors`]. A constant gets the first of all, which tells it the device.
    pub(crate) fn own<T: Clone>(&self, all: &[T]) -> Vec<T> {
        if self.inputs.is_empty() && self.tensors.is_empty() {
            return all.iter().take(1).cloned().collect();
        }
        self.tensors.iter().map(|&tensor| all[tensor].clone()).collect()
    }
}
