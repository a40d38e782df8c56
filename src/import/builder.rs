//! PyTorch's tensors as views of a graph's nodes.
//!
//! A node holds one sample, in whichever order of axes its layer needs. A view says which of those axes each of
//! PyTorch's is, so permuting and expanding add no node, and values move only when a layer needs another order.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{Device, Tensor, TensorData};

use crate::data::Layout;
use crate::graph::{
    Call, Constant, Direction, Graph, Kernels, Layer, NodeId, Op, Reduction, Rule, Stored, Transpose, widened,
};

/// The error says what is wrong with a call, without naming it.
pub(super) type Lowered<T> = Result<T, String>;

/// In all constants that are made or computed ahead. Later ones are computed in each step.
const MAX_CONSTANT_VALUES: usize = 1 << 24;

pub(super) fn mixes_samples<T>() -> Lowered<T> {
    Err("it mixes the samples of a batch, which only BatchNorm may do".into())
}

/// One of PyTorch's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axis {
    /// In one sample of the example.
    pub(super) len: usize,
    /// The node's axis. Without one, all positions have the same value.
    pub(super) place: Option<usize>,
    /// If it runs over the samples, with `len` positions for each: how many times it does so. That is 1 unless it is
    /// the merger of an earlier axis with the batch's.
    pub(super) batch_rounds: Option<usize>,
}

impl Axis {
    pub(super) const BATCH: Self = Self { len: 1, place: None, batch_rounds: Some(1) };

    pub(super) fn repeated(len: usize) -> Self {
        Self { len, place: None, batch_rounds: None }
    }

    pub(super) fn is_batch(self) -> bool {
        self.batch_rounds.is_some()
    }
}

/// Any axis of the node that it leaves out has length 1.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub(super) node: NodeId,
    pub(super) axes: Vec<Axis>,
}

impl View {
    pub(super) fn rank(&self) -> usize {
        self.axes.len()
    }

    pub(super) fn batch_axis(&self) -> Option<usize> {
        self.axes.iter().position(|axis| axis.is_batch())
    }

    /// Its axes that the node has, in the node's order.
    pub(super) fn stored_order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| self.axes[axis].place.is_some()).collect();
        order.sort_by_key(|&axis| self.axes[axis].place);
        order
    }

    /// The same order, but ending in `axis`.
    pub(super) fn order_ending_in(&self, axis: usize) -> Vec<usize> {
        self.stored_order().into_iter().filter(|&own| own != axis).chain([axis]).collect()
    }

    /// Refuses to compute along any of these axes if it runs over the samples.
    pub(super) fn check_within_sample(&self, axes: &[usize]) -> Lowered<()> {
        if axes.iter().any(|&axis| self.axes[axis].is_batch()) { mixes_samples() } else { Ok(()) }
    }
}

pub(super) struct Builder {
    pub(super) graph: Graph,
    /// Of one sample of the example, for each node.
    pub(super) shapes: Vec<Vec<usize>>,
    /// The example's samples.
    pub(super) batch: usize,
    /// What new nodes are called.
    pub(super) name: String,
    constants: HashMap<NodeId, Arc<[f32]>>,
    constant_values: usize,
    transposes: HashMap<(NodeId, Vec<Option<usize>>), NodeId>,
}

impl Builder {
    pub(super) fn new(graph: Graph, batch: usize) -> Self {
        let (constants, transposes) = Default::default();
        Self {
            graph,
            shapes: Vec::new(),
            batch,
            name: String::new(),
            constants,
            constant_values: 0,
            transposes,
        }
    }

    /// PyTorch's, for the example.
    pub(super) fn shape(&self, view: &View) -> Vec<usize> {
        view.axes
            .iter()
            .map(|axis| axis.len.saturating_mul(if axis.is_batch() { self.batch } else { 1 }))
            .collect()
    }

    /// A batch that nothing is known of but its shape. Images and grids have their channels last.
    pub(super) fn input(&mut self, array: usize, shape: &[usize]) -> View {
        let mut axes: Vec<_> = shape.iter().map(|&len| Axis::repeated(len)).collect();
        let has_batch = shape.first().is_some_and(|len| len.is_multiple_of(self.batch));
        if has_batch {
            axes[0] = Axis { len: shape[0] / self.batch, ..Axis::BATCH };
        }
        let mut order = array_order(shape.len());
        if axes.first().is_some_and(|first| *first != Axis::BATCH) {
            order.insert(0, 0);
        }
        self.shapes.push(if order.is_empty() {
            vec![1]
        } else {
            order.iter().map(|&axis| axes[axis].len).collect()
        });
        let node = self.graph.input(array);
        self.view_of(node, axes, &order)
    }

    /// `add` adds nodes by the name that it is given, and returns the last.
    pub(super) fn nodes(&mut self, add: impl FnOnce(&mut Graph, &str) -> NodeId) -> Lowered<NodeId> {
        let last = add(&mut self.graph, &self.name);
        for node in self.shapes.len()..self.graph.nodes.len() {
            let shape = self.graph.nodes[node].shape(&self.shapes, &[]);
            self.shapes.push(shape.inspect_err(|_| self.graph.nodes.truncate(node))?);
            self.fold(node);
        }
        Ok(last)
    }

    pub(super) fn layer(
        &mut self,
        layer: impl Layer + 'static,
        inputs: &[NodeId],
        tensors: Vec<usize>,
    ) -> Lowered<NodeId> {
        self.nodes(|graph, name| graph.add_node(name, Op::Layer(Arc::new(layer)), inputs, tensors))
    }

    /// Makes a constant of a node that only constants lead to.
    fn fold(&mut self, id: NodeId) {
        let (node, shape) = (&self.graph.nodes[id], &self.shapes[id]);
        let Op::Layer(layer) = &node.op else { return };
        let is_constant =
            !node.inputs.is_empty() && node.inputs.iter().all(|input| self.constants.contains_key(input));
        if !is_constant || layer.is_random() || !node.tensors.is_empty() {
            return;
        }
        let kernels = Kernels { is_fused: false, is_on_gpu: false, threads: 1 };
        let call = Call::whole(1, &node.input_shapes(&self.shapes), shape, kernels);
        let work = layer.cost(Direction::Forward, &call).arithmetic as usize;
        if self.constant_values.saturating_add(work.max(call.output_len())) > MAX_CONSTANT_VALUES {
            return;
        }
        let tensor = |input: &NodeId| {
            let data = TensorData::new(self.constants[input].to_vec(), widened(1, &self.shapes[*input]));
            Tensor::from_data(data, &Device::flex())
        };
        let output = layer.reference(node.inputs.iter().map(tensor).collect(), &[], &call);
        let values: Arc<[f32]> = output.into_data().iter::<f32>().collect();
        self.constant_values += work.max(values.len());
        self.constants.insert(id, values.clone());
        let node = &mut self.graph.nodes[id];
        node.op = Op::Layer(Arc::new(Constant { shape: shape.clone(), values }));
        (node.name, node.inputs) = Default::default();
    }

    /// `value` gives each in row-major order.
    pub(super) fn constant(&mut self, shape: &[usize], value: impl Fn(usize) -> f32) -> Lowered<View> {
        let len = shape.iter().fold(1usize, |len, &side| len.saturating_mul(side));
        if len > MAX_CONSTANT_VALUES {
            return Err("its constant has over 2^24 values".into());
        }
        let values: Arc<[f32]> = (0..len).map(value).collect();
        let layer = Constant { shape: at_least_one_axis(shape), values: values.clone() };
        let node = self.nodes(|graph, _| graph.layer("", layer, &[]))?;
        self.constants.insert(node, values);
        Ok(whole_view(node, shape))
    }

    pub(super) fn full(&mut self, shape: &[usize], value: f32) -> Lowered<View> {
        let axes = shape.iter().map(|&len| Axis::repeated(len)).collect();
        Ok(View { axes, ..self.constant(&[], |_| value)? })
    }

    /// The value of a view that is the same constant everywhere.
    pub(super) fn scalar(&self, view: &View) -> Option<f32> {
        self.constants.get(&view.node).filter(|values| values.len() == 1).map(|values| values[0])
    }

    /// A tensor of the state dictionary. Its node is called `name`.
    pub(super) fn stored(&mut self, name: &str, tensor: usize) -> Lowered<View> {
        let shape = self.graph.tensors[tensor].shape.clone();
        let op = Op::Layer(Arc::new(Stored(at_least_one_axis(&shape))));
        Ok(whole_view(self.nodes(|graph, _| graph.add_node(name, op, &[], vec![tensor]))?, &shape))
    }

    /// The tensor of the state dictionary that a view is, with nothing changed.
    pub(super) fn stored_tensor(&self, view: &View) -> Option<usize> {
        let node = &self.graph.nodes[view.node];
        let &tensor = node.tensors.first().filter(|_| node.inputs.is_empty())?;
        (view.axes == whole_view(view.node, &self.graph.tensors[tensor].shape).axes).then_some(tensor)
    }

    /// A node with the view's axes in this order. An axis that the view repeats has length 1 there.
    pub(super) fn arranged(&mut self, view: &View, order: &[usize]) -> Lowered<NodeId> {
        let mut places: Vec<_> = order.iter().map(|&axis| view.axes[axis].place).collect();
        if places.is_empty() {
            places.push(None);
        }
        let (own, node) = (&self.shapes[view.node], &self.graph.nodes[view.node]);
        let is_source = node.inputs.is_empty() && !matches!(node.op, Op::Input(_));
        let stays = |(axis, place): (usize, &Option<usize>)| match place {
            Some(place) => *place == axis,
            // A computed axis may have length 1 for the example alone, which a transpose checks for other inputs.
            None => is_source && own[axis] == 1,
        };
        if places.len() == own.len() && places.iter().enumerate().all(stays) {
            return Ok(view.node);
        }
        let key = (view.node, places.clone());
        if !self.transposes.contains_key(&key) {
            let node = self.layer(Transpose(places), &[view.node], Vec::new())?;
            self.transposes.insert(key.clone(), node);
        }
        Ok(self.transposes[&key])
    }

    /// The same with every axis at its full length.
    pub(super) fn dense(&mut self, view: &View, order: &[usize]) -> Lowered<NodeId> {
        let (node, mut rules) = (self.arranged(view, order)?, Vec::new());
        for (place, &axis) in order.iter().enumerate() {
            if let Axis { len: len @ 2.., place: None, .. } = view.axes[axis] {
                rules.push((place, Rule::Repeat(len)));
            }
        }
        self.nodes(|graph, name| graph.resample(name, rules, Reduction::Sum, node))
    }

    /// The same value on a node that has these axes, and the places of them there.
    pub(super) fn with_stored(&mut self, view: &View, axes: &[usize]) -> Lowered<(View, Vec<usize>)> {
        let mut order: Vec<_> =
            axes.iter().copied().filter(|&axis| view.axes[axis].place.is_none()).collect();
        let mut view = view.clone();
        if !order.is_empty() {
            order.extend(view.stored_order());
            let node = self.dense(&view, &order)?;
            view = self.view_of(node, view.axes, &order);
        }
        let places = axes.iter().filter_map(|&axis| view.axes[axis].place).collect();
        Ok((view, places))
    }

    /// The view of a node that has these `axes` in this order. Where the node is shorter, the view repeats it.
    pub(super) fn view_of(&self, node: NodeId, mut axes: Vec<Axis>, order: &[usize]) -> View {
        axes.iter_mut().for_each(|axis| axis.place = None);
        for (place, &axis) in order.iter().enumerate() {
            axes[axis].place = Some(place).filter(|_| self.shapes[node][place] == axes[axis].len);
        }
        View { node, axes }
    }

    /// The same for a layer's output, whose lengths may differ from those of its `input`.
    pub(super) fn output_of(&self, node: NodeId, input: &View, order: &[usize]) -> View {
        let mut axes = input.axes.clone();
        order.iter().zip(&self.shapes[node]).for_each(|(&axis, &len)| axes[axis].len = len);
        self.view_of(node, axes, order)
    }

    /// The view with its first axis as the batch's. A constant that has been repeated for each sample has one too.
    pub(super) fn batched(&self, view: &View) -> Lowered<View> {
        let mut view = view.clone();
        match (view.batch_axis(), view.axes.first()) {
            (Some(0), _) => {}
            (Some(_), _) => return mixes_samples(),
            (None, Some(&Axis { len, place: None, .. })) if len == self.batch => view.axes[0] = Axis::BATCH,
            (None, _) => return Err("its input has no axis for the samples".into()),
        }
        Ok(view)
    }
}

/// PyTorch's axes of a batch of this rank, in the order that the model's input and output have them.
pub(crate) fn array_order(rank: usize) -> Vec<usize> {
    Layout::ChannelsFirst.inner(&(1..rank).collect::<Vec<_>>())
}

fn at_least_one_axis(shape: &[usize]) -> Vec<usize> {
    if shape.is_empty() { vec![1] } else { shape.into() }
}

/// Of a node that is the same for every sample.
fn whole_view(node: NodeId, shape: &[usize]) -> View {
    let axis =
        |(place, &len): (usize, &usize)| Axis { len, place: (len > 1).then_some(place), batch_rounds: None };
    View { node, axes: shape.iter().enumerate().map(axis).collect() }
}
