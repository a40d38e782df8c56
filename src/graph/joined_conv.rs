//! A convolution that reads the parts of a concatenation where they lie, so that nothing is copied.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::onnx::OnnxNode;
use super::{
    Call, Concat, Conv, Cost, Direction, GradientRule, Graph, Kernels, Layer, NodeId, Op, Reach, Shape,
};
use crate::formats::onnx::{Graph as OnnxGraph, Name};
use crate::ops::conv::{self, WeightCache, WeightGradient};
use crate::ops::deferred::{self, Deferred};
use crate::ops::gather::gather;
use crate::size::{FLOAT, resident};

impl Graph {
    /// The same graph, in which no concatenation of channels is made that only convolutions read. `None` if it has none.
    /// The nodes that are `spared` stay as they are.
    pub(crate) fn with_joined_convs(
        &self,
        end: NodeId,
        shapes: &[Vec<usize>],
        spared: &[bool],
    ) -> Option<Self> {
        let readers = self.readers(end);
        let is_plain_concat = |id: NodeId| {
            let (node, space) =
                (&self.nodes[id], |node: NodeId| shapes[node].split_last().map(|(_, space)| space));
            let is_of_channels = node.layer::<Concat>().is_some_and(|concat| concat.axis == 0);
            is_of_channels && node.inputs.iter().all(|&part| space(part) == space(id))
        };
        let (mut convs, mut conv_readers) = (Vec::new(), vec![0; self.nodes.len()]);
        for (id, node) in self.nodes.iter().enumerate().filter(|&(id, _)| readers[id] > 0 && !spared[id]) {
            if let Some(&whole) = node.layer::<Conv>().filter(|_| is_plain_concat(node.inputs[0])) {
                convs.push((id, whole, node.inputs[0]));
                conv_readers[node.inputs[0]] += 1;
            }
        }
        convs.retain(|&(.., concat)| conv_readers[concat] == readers[concat]);
        let mut graph = (!convs.is_empty()).then(|| self.clone())?;
        for (id, whole, concat) in convs {
            graph.nodes[id].op = Op::Layer(Arc::new(JoinedConv { whole }));
            graph.nodes[id].inputs.clone_from(&self.nodes[concat].inputs);
        }
        Some(graph)
    }
}

/// Its inputs are the parts. It runs on the CPU's fused kernels.
#[derive(Debug)]
struct JoinedConv {
    whole: Conv,
}

impl JoinedConv {
    /// An input's channels among all.
    fn channels(input: usize, call: &Call) -> Range<usize> {
        let first = call.inputs[..input].iter().map(|part| part.channels()).sum();
        first..first + call.inputs[input].channels()
    }

    /// The convolution of one input alone.
    fn of_part(&self, input: usize, call: &Call) -> Conv {
        Conv { channels: [call.inputs[input].channels(), self.whole.channels[1]], ..self.whole }
    }

    /// The first input's shape with the channels of all.
    fn joined_shape(inputs: &[&[usize]]) -> Shape {
        Concat::CHANNELS.shape(inputs)
    }
}

impl Layer for JoinedConv {
    fn shape(&self, inputs: &[&[usize]]) -> Shape {
        self.whole.shape(&[&Self::joined_shape(inputs)?])
    }

    fn reach(&self, inputs: &[&[usize]], output: &[usize]) -> Reach {
        self.whole.reach(inputs, output)
    }

    fn reads_deferred(&self, _: &[usize], _: Kernels) -> bool {
        true
    }

    fn reference(&self, inputs: Vec<Tensor<5>>, parameters: &[Tensor<1>], call: &Call) -> Tensor<5> {
        self.whole.reference(vec![Tensor::cat(inputs, 4)], parameters, call)
    }

    fn forward(
        &self,
        inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        conv::joined(
            inputs,
            parameters[0].clone(),
            parameters.get(1).cloned(),
            self.whole.geometry(call),
            cache,
        )
    }

    fn gradient_rule(&self, _: usize) -> GradientRule {
        GradientRule::Linear
    }

    fn input_gradient(
        &self,
        input: usize,
        operands: Vec<Tensor<5>>,
        parameters: &[Tensor<1>],
        call: &Call,
        cache: &WeightCache,
    ) -> Tensor<5> {
        let (geometry, axis) = (self.whole.geometry(call), usize::from(!self.whole.is_transposed));
        let weight = parameters[0].clone().reshape([
            geometry.coarse.channels,
            geometry.fine.channels,
            1,
            1,
            geometry.taps(),
        ]);
        let own = gather(vec![(weight, Self::channels(input, call))], axis).flatten(0, 4);
        self.of_part(input, call).input_gradient(0, operands, &[own], call, cache)
    }

    fn parameter_gradients(
        &self,
        gradient: Tensor<5>,
        inputs: Vec<Deferred>,
        parameters: &[Tensor<1>],
        call: &Call,
        sum: &mut WeightGradient,
    ) -> Vec<Option<Tensor<1>>> {
        self.whole.parameter_gradients(gradient, inputs, parameters, call, sum)
    }

    fn cost(&self, direction: Direction, call: &Call) -> Cost {
        let Direction::InputGradient(input) = direction else {
            let cost = self.whole.cost(direction, call);
            let of_parts =
                call.inputs.iter().map(|part| deferred::lanes_bytes(part.channels())).sum::<usize>();
            return Cost { scratch_bytes: cost.scratch_bytes + of_parts, ..cost };
        };
        let own = self.of_part(input, call);
        let (cost, weights) = (own.cost(direction, call), own.geometry(call).weights());
        Cost {
            time: cost.time + call.kernels.sweep_time(2 * weights),
            scratch_bytes: cost.scratch_bytes + resident(weights * FLOAT),
            ..cost
        }
    }

    fn onnx(&self, _: &mut OnnxGraph, _: &OnnxNode) -> Name {
        unreachable!("only a schedule's graph has joined convolutions")
    }
}
