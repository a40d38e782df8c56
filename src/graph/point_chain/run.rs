//! A chain on one chunk. Its norms are folded into its weights, and Burn's autodiff undoes that going back.
//!
//! The backward pass takes the statistics as constants. What reaches a norm's input through them is the backward pass
//! of the chain that measured them.

use std::ops::Range;

use burn::tensor::Tensor;

use super::{Level, PointChain};
use crate::graph::{Cost, Graph, Kernels, NodeId};
use crate::ops::deferred::rows;
use crate::ops::point_mlp::{self, LayerShape, PointLayer, REDONE_AT_ONCE, Reduce, Topology, small_linear};
use crate::size::{FLOAT, resident};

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

    /// Makes leaves of those that get a gradient. They come in the order of [`PointChain::gradient_layout`].
    fn leaves(&mut self) -> Vec<Tensor<1>> {
        let mut leaves = Vec::new();
        for LevelTensors { weight, bias, norm } in &mut self.0 {
            let of_norm = norm.iter_mut().flat_map(|[_, scale, shift]| [shift, scale]);
            for tensor in [weight].into_iter().chain(bias).chain(of_norm) {
                *tensor = tensor.clone().autodiff().require_grad();
                leaves.push(tensor.clone());
            }
        }
        leaves
    }
}

/// What a chain's backward pass starts from.
pub(crate) enum Upstream {
    /// The output's gradient, and for a max what [`PointChain::forward`] gave.
    Output(Tensor<5>, Option<Tensor<5>>),
    /// The coefficients of the norm that the chain measures, and its correction, as
    /// [`raw_gradient`](crate::ops::deferred::Deferred::raw_gradient) takes it.
    Statistics(Box<[Tensor<1>; 3]>, Tensor<2>),
}

impl PointChain {
    /// The points `[samples, points, features]` and the layers, from the values of [`inputs`](Self::inputs).
    fn layers(&self, tensors: &ChainTensors, inputs: &[Tensor<5>]) -> (Tensor<3>, Vec<PointLayer>) {
        let (mut vectors, mut layers) = (inputs[1..].iter(), Vec::new());
        for (level, LevelTensors { weight, bias, norm }) in self.levels.iter().zip(&tensors.0) {
            let all = weight.clone().reshape([level.width as i64, -1]).transpose();
            let part = |columns: &Range<usize>| all.clone().slice_dim(0, columns.clone());
            let mut weight = match level.shared.is_empty() {
                true => all.clone(),
                false => Tensor::cat(level.own.iter().map(|(_, columns)| part(columns)).collect(), 0),
            };
            let zeros = || Tensor::zeros([1, level.width], &inputs[0].device().without_autodiff());
            let mut bias = bias.clone().map_or_else(zeros, Tensor::unsqueeze);
            for ((_, columns), vector) in level.shared.iter().zip(&mut vectors) {
                bias = small_linear(vector.clone().flatten(0, 3), part(columns), zeros()) + bias;
            }
            if let Some([mean, scale, shift]) = norm.clone().map(|norm| norm.map(Tensor::unsqueeze::<2>)) {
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
    pub(crate) fn forward(&self, tensors: &ChainTensors, inputs: &[Tensor<5>]) -> Tensor<5> {
        let (points, layers) = self.layers(tensors, inputs);
        let op = if self.reduce == Reduce::Max { point_mlp::max_and_winners } else { point_mlp::point_mlp };
        op(points, &layers).unsqueeze_dims(&[1, 2])
    }

    /// Each channel's mean, and its sum of squares about that mean.
    pub(crate) fn moments(&self, tensors: &ChainTensors, inputs: &[Tensor<5>]) -> [Tensor<1>; 2] {
        let (points, layers) = self.layers(tensors, inputs);
        point_mlp::last_layer_moments(&points, &layers)
    }

    /// How the flat gradients of [`backward`](Self::backward) divide: a length for each tensor of a linear layer, and
    /// for a norm one of its two [sums](crate::ops::deferred::Deferred::gradient_sums).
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
        mut tensors: ChainTensors,
        (inputs, tracked): (Vec<Tensor<5>>, &[bool]),
        upstream: Upstream,
    ) -> (Tensor<1>, Tensor<5>) {
        let (leaves, samples, device) = (tensors.leaves(), inputs[0].dims()[0], inputs[0].device());
        let leaf = |(input, &is_tracked): (Tensor<5>, _)| input.autodiff().set_require_grad(is_tracked);
        let inputs: Vec<_> = inputs.into_iter().zip(tracked).map(leaf).collect();
        let (points, layers) = self.layers(&tensors, &inputs);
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
        let of_leaves = leaves.iter().map(|leaf| leaf.grad_remove(&mut found).expect("each leaf counts"));
        (Tensor::cat(of_leaves.collect(), 0), Tensor::cat(of_inputs, 1).unsqueeze_dims(&[1, 2, 3]))
    }

    fn topology(&self) -> Topology {
        let shape =
            |level: &Level| LayerShape { width: level.width, reads: level.own.len(), relu: level.has_relu };
        let features = self.levels[0].own[0].1.len();
        Topology { features, layers: self.levels.iter().map(shape).collect(), reduce: self.reduce }
    }

    /// Of a pass over so many `samples`. A backward pass knows which inputs are `tracked`.
    pub(crate) fn cost(&self, tracked: Option<&[bool]>, samples: usize, kernels: Kernels) -> Cost {
        let (whole, is_backward) = (self.topology(), tracked.is_some());
        let last = &self.levels[self.levels.len() - 1];
        let last_inputs: usize = last.own.iter().map(|(_, columns)| columns.len()).sum();
        let shared = |level: &Level| {
            level.shared.iter().map(|(_, columns)| columns.len() * level.width).sum::<usize>()
        };
        let (own, shared) = (whole.weight_count(), self.levels.iter().map(shared).sum::<usize>());
        let before_last = (own - last_inputs * last.width) as f64;
        // Multiply-adds for each point.
        let work = match (self.reduce, is_backward) {
            (Reduce::Moments, false) => before_last + last_inputs.pow(2) as f64,
            (Reduce::Moments, true) => 4.0 * before_last + 2.0 * last_inputs.pow(2) as f64,
            (_, false) => own as f64,
            (Reduce::None, true) => 3.0 * own as f64,
            // About so many of the points win a channel.
            (Reduce::Max, true) => {
                3.0 * before_last * (last.width as f64 / 2.0 / self.points as f64).min(1.0)
            }
        };
        let (rows, sweeps) = ((samples * self.points) as f64, if is_backward { 50.0 } else { 20.0 });
        let time = rows * (1.3 * work + 2.0 * whole.bias_count() as f64)
            + sweeps * kernels.serial_sweep_time(own + shared);

        // One call of the kernel holds its folded and its flattened weights, or those and their gradient.
        let operands =
            |topology: &Topology| (2 * topology.weight_count() + samples * topology.bias_count()) * FLOAT;
        let call = |topology: &Topology| {
            let scratch = if is_backward {
                point_mlp::backward_scratch_bytes
            } else {
                point_mlp::forward_scratch_bytes
            };
            scratch(topology, samples, kernels.threads)
                + operands(topology)
                + 2 * samples * topology.bias_count() * FLOAT
        };
        let mut scratch_bytes = call(&whole);
        if self.reduce == Reduce::Moments {
            // The kernel measures the last layer's input, and may then measure its output, a few channels at a time.
            let [measured, redone] = [last_inputs, last.width.min(REDONE_AT_ONCE)].map(|width| {
                let mut topology = whole.clone();
                topology.layers[self.levels.len() - 1].width = width;
                topology
            });
            let saved = if is_backward { last.width.div_ceil(REDONE_AT_ONCE) * operands(&redone) } else { 0 };
            let algebra =
                (if is_backward { 8 } else { 4 } * last.width + 4 * last_inputs) * last_inputs * FLOAT;
            scratch_bytes = saved + call(&measured).max(call(&redone)) + algebra;
        }
        // Autodiff then takes the gradients apart, and goes back through the shared vectors' own layers.
        scratch_bytes =
            scratch_bytes.max((4 * own + 8 * shared) * FLOAT * usize::from(is_backward)) + 2 * shared * FLOAT;
        if tracked.is_some_and(|tracked| tracked[0]) {
            scratch_bytes += 2 * resident(samples * self.points * whole.features * FLOAT);
        }
        Cost { arithmetic: rows * work, time, scratch_bytes, ..Cost::default() }
    }
}
