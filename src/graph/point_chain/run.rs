//! A chain on one chunk. Its norms are folded into its weights, and Burn's autodiff undoes that going back.
//!
//! The backward pass takes the statistics as constants. What reaches a norm's input through them is the backward pass
//! of the chain that measured them.

use std::ops::Range;

use burn::tensor::Tensor;

use super::{Level, PointChain};
use crate::graph::{Graph, NodeId};
use crate::ops::custom_gradient::with_gradient;
use crate::ops::deferred::rows;
use crate::ops::elementwise::{self, Strided};
use crate::ops::gather::{gather, join};
use crate::ops::point_mlp::{self, PointLayer, Reduce, small_linear};

/// For each level: its weight, any bias, and the mean, scale and shift of any norm.
pub(crate) struct ChainTensors(Vec<LevelTensors>);

struct LevelTensors {
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    norm: Option<[Tensor<1>; 3]>,
}

impl ChainTensors {
    /// From the graph's `tensors`, and each norm's `coefficients`.
    pub(crate) fn new(
        chain: &PointChain,
        graph: &Graph,
        tensors: &[Tensor<1>],
        coefficients: impl Fn(NodeId) -> [Tensor<1>; 3],
    ) -> Self {
        let of_level = |level: &Level| {
            let mut own = graph.nodes[level.linear].own(tensors);
            LevelTensors { weight: own.remove(0), bias: own.pop(), norm: level.norm.map(&coefficients) }
        };
        Self(chain.levels.iter().map(of_level).collect())
    }
}

/// The leaves of a backward pass, in the order of [`PointChain::gradient_layout`], and the zero that they are all views
/// of. A forward pass has none.
struct Leaves(Option<(Vec<Tensor<1>>, Tensor<1>)>);

impl Leaves {
    /// The leaf only stands in for the `value`, which can thus be freed once the kernel has its own copy.
    fn track<const D: usize>(&mut self, value: Tensor<D>) -> Tensor<D> {
        let Some((leaves, zero)) = &mut self.0 else { return value };
        let leaf = zero.clone().expand([value.shape().num_elements()]);
        with_gradient(leaves.push_mut(leaf.autodiff().require_grad()).clone(), value, |gradient| gradient)
    }
}

/// A flat matrix with so many `rows`, transposed: `[1, 1, 1, columns, rows]`.
fn transposed(flat: Tensor<1>, rows: usize) -> Tensor<5> {
    let columns = flat.dims()[0] / rows;
    elementwise::copy(
        flat.unsqueeze(),
        Strided::permuted(vec![rows, columns], [1, 0].into_iter()),
        [1, 1, 1, columns, rows],
    )
}

impl Level {
    /// The weight's columns for each point's own inputs, and then those for each shared vector.
    fn column_groups(&self) -> Vec<Vec<Range<usize>>> {
        let own = self.own.iter().map(|(_, columns)| columns.clone()).collect();
        [own].into_iter().chain(self.shared.iter().map(|(_, columns)| vec![columns.clone()])).collect()
    }

    /// `[inputs, width]` for each of those groups, from the flat `weight` in PyTorch's order.
    fn weight_parts(&self, weight: Tensor<1>) -> Vec<Tensor<2>> {
        let all = transposed(weight, self.width);
        if self.shared.is_empty() {
            return vec![all.flatten(0, 3)];
        }
        let part =
            |group: Vec<Range<usize>>| gather(group.into_iter().map(|rows| (all.clone(), rows)).collect(), 3);
        self.column_groups().into_iter().map(|group| part(group).flatten(0, 3)).collect()
    }

    /// The inverse of [`weight_parts`](Self::weight_parts), from those parts one after another.
    pub(crate) fn joined_weight(&self, parts: Tensor<1>) -> Tensor<1> {
        let (parts, mut places, mut inputs) =
            (parts.reshape([1, 1, 1, -1, self.width as i64]), Vec::new(), 0);
        for columns in self.column_groups().into_iter().flatten() {
            places.push((columns.start, inputs..inputs + columns.len()));
            inputs += columns.len();
        }
        places.sort_by_key(|(column, _)| *column);
        let in_order = gather(places.into_iter().map(|(_, rows)| (parts.clone(), rows)).collect(), 3);
        transposed(in_order.flatten(0, 4), inputs).flatten(0, 4)
    }
}

/// What a chain's backward pass starts from.
pub(crate) enum Upstream {
    /// The output's gradient, and for a max what [`PointChain::forward`] gave.
    Output(Tensor<5>, Option<Box<Tensor<5>>>),
    /// The coefficients of the norm that the chain measures, and its correction, as
    /// [`raw_gradient`](crate::ops::deferred::Deferred::raw_gradient) takes it.
    Statistics(Box<[Tensor<1>; 3]>, Tensor<2>),
}

impl PointChain {
    /// The points `[samples, points, features]` and the layers, from the values of [`inputs`](Self::inputs).
    fn layers(
        &self,
        tensors: ChainTensors,
        inputs: &[Tensor<5>],
        leaves: &mut Leaves,
    ) -> (Tensor<3>, Vec<PointLayer>) {
        let (mut vectors, mut layers) = (inputs[1..].iter(), Vec::new());
        for (level, LevelTensors { weight, bias, norm }) in self.levels.iter().zip(tensors.0) {
            let device = weight.device();
            let zeros = || Tensor::zeros([1, level.width], &device);
            let mut parts: Vec<_> =
                level.weight_parts(weight).into_iter().map(|part| leaves.track(part)).collect();
            let mut weight = parts.remove(0);
            let mut bias = bias.map_or_else(zeros, |bias| leaves.track(bias.unsqueeze()));
            for (part, vector) in parts.into_iter().zip(&mut vectors) {
                bias = small_linear(vector.clone().flatten(0, 3), part, zeros()) + bias;
            }
            if let Some([mean, scale, shift]) = norm.map(|norm| norm.map(Tensor::unsqueeze::<2>)) {
                let [shift, scale] = [shift, scale].map(|coefficient| leaves.track(coefficient));
                (weight, bias) = (weight * scale.clone(), (bias - mean) * scale + shift);
            }
            layers.push(PointLayer { weight, bias, reads: level.own.len(), relu: level.has_relu });
        }
        (inputs[0].clone().flatten(0, 2), layers)
    }

    /// Of one sample of [`forward`](Self::forward)'s result.
    pub(crate) fn output_shape(&self) -> Vec<usize> {
        vec![
            if self.reduce == Reduce::Max { 2 } else { self.points },
            self.levels[self.levels.len() - 1].width,
        ]
    }

    /// Each point's output, or each sample's max followed by the points that won it.
    pub(crate) fn forward(&self, tensors: ChainTensors, inputs: &[Tensor<5>]) -> Tensor<5> {
        let (points, layers) = self.layers(tensors, inputs, &mut Leaves(None));
        let output = match self.reduce {
            Reduce::Max => point_mlp::max_and_winners(points, layers),
            _ => point_mlp::point_mlp(points, &layers),
        };
        output.unsqueeze_dims(&[1, 2])
    }

    /// Each channel's mean, and its sum of squares about that mean.
    pub(crate) fn moments(&self, tensors: ChainTensors, inputs: &[Tensor<5>]) -> [Tensor<1>; 2] {
        let (points, layers) = self.layers(tensors, inputs, &mut Leaves(None));
        point_mlp::last_layer_moments(&points, &layers)
    }

    /// How the flat gradients of [`backward`](Self::backward) divide: a length for each tensor of a linear layer, and
    /// for a norm one of its two [sums](crate::ops::deferred::Deferred::gradient_sums). A weight's is in [parts](Level::joined_weight).
    pub(crate) fn gradient_layout(&self, graph: &Graph) -> Vec<(NodeId, Vec<usize>)> {
        let mut layout = Vec::new();
        for level in &self.levels {
            let own = graph.nodes[level.linear].tensors.iter().map(|&tensor| graph.tensors[tensor].len());
            layout.push((level.linear, own.collect()));
            layout.extend(level.norm.map(|norm| (norm, vec![2 * level.width])));
        }
        layout
    }

    /// The chunk's flat gradients of the `tensors`, and for each sample those of the inputs that are `tracked`, one
    /// after the other, followed by a zero.
    pub(crate) fn backward(
        &self,
        tensors: ChainTensors,
        (inputs, tracked): (Vec<Tensor<5>>, &[bool]),
        upstream: Upstream,
    ) -> (Tensor<1>, Tensor<5>) {
        let (samples, device) = (inputs[0].dims()[0], inputs[0].device());
        let mut leaves = Leaves(Some((Vec::new(), Tensor::zeros([1], &device))));
        let leaf = |(input, &is_tracked): (Tensor<5>, _)| input.autodiff().set_require_grad(is_tracked);
        let inputs: Vec<_> = inputs.into_iter().zip(tracked).map(leaf).collect();
        let (points, layers) = self.layers(tensors, &inputs, &mut leaves);
        let root = match upstream {
            Upstream::Output(gradient, output) => point_mlp::pull_back(
                points,
                layers,
                gradient.flatten(0, 2),
                output.map(|output| output.flatten(0, 2)),
            ),
            Upstream::Statistics(coefficients, correction) => {
                let [batch_mean, scale, _] = *coefficients;
                let ([mean, squares], [offset, tilt]) =
                    (point_mlp::last_layer_moments(&points, &layers), rows(correction));
                let (gap, count) = (mean - batch_mean, (samples * self.points) as f64);
                let spread = squares + gap.clone().square() * count;
                drop(layers);
                -((gap * offset * count + spread * tilt / 2.0) * scale).sum()
            }
        };
        let mut found = root.backward();
        let mut of_inputs = Vec::new();
        for input in inputs.iter().filter(|input| input.is_require_grad()) {
            of_inputs.push(input.grad_remove(&mut found).expect("each input counts").flatten::<2>(1, 4));
        }
        of_inputs.push(Tensor::zeros([samples, 1], &device));
        let of_leaves = leaves
            .0
            .iter()
            .flat_map(|(leaves, _)| leaves)
            .map(|leaf| leaf.grad_remove(&mut found).expect("each leaf counts"));
        (join(of_leaves.collect()), Tensor::cat(of_inputs, 1).unsqueeze_dims(&[1, 2, 3]))
    }
}
