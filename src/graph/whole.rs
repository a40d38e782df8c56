//! A graph on a whole batch, node by node, in ops that Burn's autodiff can follow.
//!
//! With Burn's own ops this is the `plain` strategy, which every schedule is held to.

use std::convert::Infallible;

use burn::tensor::Tensor;

use super::norm::dry_run_activation;
use super::{Activation, BatchStatistics, Call, Graph, Kernels, Node, NodeId, Op, deferred_activation};
use crate::error::Result;
use crate::memory::tape::{Tape, Value};
use crate::ops::deferred::{Deferred, NormAct, reference};
use crate::random::Key;
use crate::system::progress;

/// Only `is_fused` matters to a run that no schedule has planned.
fn call<'a>(samples: usize, shapes: &'a [Vec<usize>], id: NodeId, node: &Node, is_fused: bool) -> Call<'a> {
    Call::whole(
        samples,
        &node.input_shapes(shapes),
        &shapes[id],
        Kernels { is_fused, is_on_gpu: false, threads: 1 },
    )
}

/// A loss in training mode, and the statistics of each norm on the way, by Burn's own ops.
///
/// `arrays` are the shapes of one sample, and `load` gives an array of the batch. `dropout` is the step's key.
pub(crate) fn loss(
    graph: &Graph,
    end: NodeId,
    tensors: &[Tensor<1>],
    (samples, arrays): (usize, &[Vec<usize>]),
    dropout: Key,
    mut load: impl FnMut(usize) -> Result<Tensor<5>>,
) -> Result<(Tensor<1>, Vec<(NodeId, BatchStatistics)>)> {
    let (shapes, mut found) = (graph.shapes(end, arrays), Vec::new());
    let mean = graph.walk(end, |id, node, mut inputs: Vec<Tensor<5>>| -> Result<_> {
        crate::system::interrupt::check()?;
        // The second stage is Burn's backward pass, which says nothing.
        progress::report(progress::Stage { index: 0, count: 2, done: id as f64 / end as f64 });
        Ok(match &node.op {
            Op::Input(array) => load(*array)?,
            Op::Layer(layer) => {
                let call =
                    Call { dropout: Some(dropout.with(id)), ..call(samples, &shapes, id, node, false) };
                layer.reference(inputs, &node.own(tensors), &call)
            }
            Op::Norm(norm) => {
                let (output, statistics) = norm.reference(inputs.remove(0), &node.own(tensors));
                found.extend(statistics.map(|statistics| (id, statistics)));
                output
            }
            Op::LeakyRelu(slope) => reference::leaky_relu(inputs.remove(0), *slope),
            Op::Handover(_) => unreachable!("only a schedule pauses"),
            Op::Loss(loss) => {
                let [sum, weight] = loss.reference(inputs);
                // A batch without a label has a loss of 0.
                (sum / weight.clone().mask_fill(weight.equal_elem(0.0), 1.0)).unsqueeze()
            }
        })
    })?;
    Ok((mean.flatten(0, 4), found))
}

/// What [`loss`] does to memory, on so many `samples`.
pub(crate) fn dry_run(
    graph: &Graph,
    end: NodeId,
    tape: &mut Tape,
    samples: usize,
    arrays: &[Vec<usize>],
    load: impl Fn(usize) -> Value,
) -> Value {
    let shapes = graph.shapes(end, arrays);
    // A layer of several nodes has the shape of its last, and the parameters of all.
    graph.layers(end, &shapes, samples).into_iter().for_each(|layer| tape.ledger.record(layer));
    let Ok(root) = graph.walk(end, |id, node, mut inputs: Vec<Value>| {
        Ok::<_, Infallible>(match &node.op {
            Op::Input(array) => load(*array),
            Op::Layer(layer) => {
                layer.dry_run(tape, &node.name, inputs, &call(samples, &shapes, id, node, false))
            }
            Op::Norm(_) => tape.batch_norm(&node.name, inputs.remove(0)),
            Op::LeakyRelu(slope) => dry_run_activation(tape, &node.name, inputs.remove(0), *slope),
            Op::Loss(loss) => loss.dry_run(tape, inputs),
            Op::Handover(_) => unreachable!("only a schedule pauses"),
        })
    });
    root
}

/// An output on the fused kernels, by ops that autodiff can follow. A sample of `input` has so many `axes`.
///
/// `normalise` gives a norm's mean, scale and shift, from its node, its input and the axes of a sample of that.
pub(crate) fn fused_output<E>(
    graph: &Graph,
    end: NodeId,
    tensors: &[Tensor<1>],
    (input, axes): (Tensor<5>, usize),
    mut normalise: impl FnMut(&Node, &Tensor<5>, usize) -> Result<[Tensor<1>; 3], E>,
) -> Result<Tensor<5>, E> {
    let (dims, mut input) = (input.dims(), Some(input));
    let shapes = graph.shapes(end, &[dims[5 - axes..].into()]);
    let output = graph.walk(end, |id, node, mut inputs: Vec<Deferred>| {
        Ok(match &node.op {
            Op::Input(_) => input.take().expect("the graph has one input").into(),
            Op::Layer(layer) => {
                let (own, call) = (node.own(tensors), call(dims[0], &shapes, id, node, true));
                layer.tracked_forward(inputs, &own, &call).into()
            }
            Op::Norm(_) => {
                let raw = inputs.remove(0).activate();
                let [mean, scale, shift] = normalise(node, &raw, shapes[id].len())?;
                Deferred { raw, norm_act: Some(NormAct::new(mean, scale, shift, Activation::IDENTITY)) }
            }
            &Op::LeakyRelu(slope) => {
                let (input, activation) = (inputs.remove(0), Activation::leaky(slope));
                match (&graph.nodes[node.inputs[0]].op, input.norm_act.clone()) {
                    (Op::Norm(_), Some(norm)) => Deferred { norm_act: Some(norm.with(activation)), ..input },
                    _ => Deferred {
                        norm_act: Some(deferred_activation(&input.raw, activation)),
                        raw: input.activate(),
                    },
                }
            }
            Op::Loss(_) | Op::Handover(_) => unreachable!("no output depends on a loss"),
        })
    })?;
    Ok(output.activate())
}
