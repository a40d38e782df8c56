//! What follows from the shapes of a batch's samples: those of all nodes, their slabs, and the rows of `summary`.

use std::collections::HashMap;

use super::{Graph, Node, NodeId, Op, Reach};
use crate::memory::ledger::LayerUse;

/// In one sample of any node. With the largest batch, every size stays within 64 bits.
const MAX_VALUES: usize = 1 << 36;
/// With slabs, a value that is needed whole has at most one part in so many of the largest value.
const MAX_WHOLE_SHARE: usize = 4;

impl Graph {
    /// The shape of one sample at each node on the way to `end`, from those of the batch's `arrays`. A loss has no
    /// axes. The error names the layer that cannot take its inputs.
    pub(crate) fn try_shapes(&self, end: NodeId, arrays: &[Vec<usize>]) -> Result<Vec<Vec<usize>>, String> {
        let (mut shapes, readers) = (Vec::<Vec<usize>>::new(), self.readers(end));
        for (id, node) in self.nodes.iter().enumerate() {
            let shape = if readers[id] == 0 { Ok(Vec::new()) } else { node.shape(&shapes, arrays) };
            shapes.push(shape.map_err(|problem| {
                // A node without a name belongs to the next that has one.
                let named = self.nodes[id..].iter().find(|node| !node.name.is_empty());
                format!("{}: {problem}", named.map_or("the output", |node| &node.name))
            })?);
        }
        Ok(shapes)
    }

    /// The same for arrays that are known to fit.
    pub(crate) fn shapes(&self, end: NodeId, arrays: &[Vec<usize>]) -> Vec<Vec<usize>> {
        self.try_shapes(end, arrays).unwrap_or_else(|problem| panic!("the input does not fit {problem}"))
    }

    /// Into how many slices a sample of this shape can be split, along its first axis.
    ///
    /// Grids are split, and so are images that the model maps to images. Neither is if slabs would save little, because
    /// a layer needs the whole of a large value.
    pub(crate) fn slices(&self, sample_shape: &[usize]) -> usize {
        let (&[(_, end)], ..=1) = (&self.outputs[..], self.losses.len()) else { return 1 };
        let Ok(shapes) = self.try_shapes(end, &[sample_shape.into()]) else { return 1 };
        let len = |node: NodeId| shapes[node].iter().product::<usize>();
        let largest = (0..=end).map(len).max().unwrap_or(0);
        let is_large = |node: NodeId| len(node) > largest / MAX_WHOLE_SHARE;
        let allows_slabs = |(id, node): (NodeId, &Node)| match &node.op {
            Op::Layer(_) if !shapes[id].is_empty() && self.reach(id, &shapes) == Reach::Whole => {
                !is_large(id) && !node.inputs.iter().copied().any(is_large)
            }
            Op::Loss(loss) => loss.allows_slabs(),
            _ => true,
        };
        let is_dense = sample_shape.len() > 3 || slices_of(&shapes[end]) > 1;
        if is_dense && self.nodes.iter().enumerate().all(allows_slabs) { slices_of(sample_shape) } else { 1 }
    }

    /// That of a layer, given the nodes' [`shapes`](Self::shapes).
    pub(crate) fn reach(&self, id: NodeId, shapes: &[Vec<usize>]) -> Reach {
        let (node, inputs) = (&self.nodes[id], self.nodes[id].input_shapes(shapes));
        match &node.op {
            Op::Layer(layer) if is_sliced(&shapes[id]) && inputs.iter().all(|shape| is_sliced(shape)) => {
                layer.reach(&inputs, &shapes[id])
            }
            _ => Reach::Whole,
        }
    }

    /// A row for each name on the way to `end`, given the nodes' [`shapes`](Self::shapes), and one for each layer that
    /// the model has but never runs. A tensor counts in the first row that uses it.
    pub(crate) fn layers(&self, end: NodeId, shapes: &[Vec<usize>], samples: usize) -> Vec<LayerUse> {
        let (mut layers, mut places) = (Vec::<LayerUse>::new(), HashMap::new());
        let mut is_counted = vec![false; self.tensors.len()];
        let mut enter = |name, shape: &[usize], tensors: &[usize]| {
            let place = *places.entry(name).or_insert(layers.len());
            if place == layers.len() {
                layers.push(LayerUse { name: String::from(name), shape: vec![1], ..LayerUse::default() });
            }
            if !shape.is_empty() {
                layers[place].shape = [&[samples], shape].concat();
            }
            for &tensor in tensors.iter().filter(|&&tensor| !std::mem::replace(&mut is_counted[tensor], true))
            {
                let (parameters, buffer_bytes) = self.tensors[tensor].stored();
                layers[place].parameters += parameters;
                layers[place].buffer_bytes += buffer_bytes;
            }
        };
        for ((node, readers), shape) in self.nodes.iter().zip(self.readers(end)).zip(shapes) {
            if readers > 0 && !node.name.is_empty() {
                enter(&*node.name, shape, &node.tensors);
            }
        }
        let mut is_used = vec![false; self.tensors.len()];
        self.nodes.iter().flat_map(|node| &node.tensors).for_each(|&tensor| is_used[tensor] = true);
        for tensor in (0..self.tensors.len()).filter(|&tensor| !is_used[tensor]) {
            enter(self.tensors[tensor].layer(), &[], &[tensor]);
        }
        layers
    }

    /// The shape of one of those rows, with its axes in the order that the model's own code has them in.
    pub(crate) fn shown_shape(&self, layer: &LayerUse) -> Vec<usize> {
        let Some(axes) = self.shown_axes.get(&layer.name) else { return layer.shape.clone() };
        let len =
            |axis: &Option<usize>| axis.and_then(|axis| layer.shape.get(axis + 1)).copied().unwrap_or(1);
        [layer.shape[0]].into_iter().chain(axes.iter().map(len)).collect()
    }
}

/// Only images and grids have slices.
fn is_sliced(shape: &[usize]) -> bool {
    shape.len() > 2
}

/// A value of any other `shape` counts as one slice.
pub(crate) fn slices_of(shape: &[usize]) -> usize {
    if is_sliced(shape) { shape[0] } else { 1 }
}

impl Node {
    /// From the `shapes` of the nodes before it.
    pub(crate) fn shape(&self, shapes: &[Vec<usize>], arrays: &[Vec<usize>]) -> super::Shape {
        let inputs = self.input_shapes(shapes);
        let shape = match &self.op {
            Op::Input(array) => arrays[*array].clone(),
            Op::Layer(layer) => layer.shape(&inputs)?,
            Op::Norm(norm) if inputs[0].last() != Some(&norm.channels) => {
                return Err(format!(
                    "it takes {} channels, and gets {}",
                    norm.channels,
                    inputs[0][inputs[0].len() - 1]
                ));
            }
            Op::Norm(_) | Op::LeakyRelu(_) => inputs[0].into(),
            Op::Loss(_) | Op::Handover(_) => Vec::new(),
        };
        match shape.iter().try_fold(1usize, |values, &len| values.checked_mul(len)) {
            Some(0) => Err("its output is empty".into()),
            Some(..=MAX_VALUES) => Ok(shape),
            _ => Err("its output has over 2^36 values in one sample".into()),
        }
    }
}
