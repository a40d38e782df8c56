//! What Burn's own layers allocate on Flex, as read in the source of Burn 0.22.1. Channels are last.

use super::tape::{InputGradients, Op, Tape, Value};
use crate::size::{FLOAT, KIB};

/// The most terms that the `gemm` crate sums in one block, and the most rows that it packs a thread.
const GEMM_DEPTH: usize = 1024;
const GEMM_ROWS: usize = 512;
/// With more outputs than this it also packs a block of the input.
const GEMM_PACKS_INPUT_ABOVE: usize = 2048;

/// The packing buffers that stay with the threads once they have run Burn's matmul.
pub(crate) fn matmul_residue(threads: usize) -> usize {
    threads * gemm_common::cache::CACHE_INFO[1].cache_bytes
}

impl Tape {
    pub(crate) fn linear(&mut self, layer: &str, input: Value, outputs: usize) -> Value {
        let (inputs, shape) = (input.width(), input.widened(outputs));
        let rows = input.bytes() / FLOAT / inputs;
        let packed = |depth: usize, width: usize| depth.min(GEMM_DEPTH) * width.next_multiple_of(64) * FLOAT;
        let packed_input =
            |depth, width| if width > GEMM_PACKS_INPUT_ABOVE { packed(depth, rows.min(64 * KIB)) } else { 0 };
        let op = Op {
            shape,
            parameters: (inputs + 1) * outputs,
            saves_inputs: true,
            forward_scratch: packed(inputs, outputs.min(2 * GEMM_ROWS)).max(packed_input(inputs, outputs)),
            backward_scratch: packed(rows, inputs)
                .max(packed(outputs, inputs))
                .max(packed_input(outputs, inputs)),
            ..Op::default()
        };
        self.apply(layer, vec![input], op)
    }

    /// Burn saves the input, not the output that the next layer saves anyway.
    pub(crate) fn relu(&mut self, layer: &str, input: Value) -> Value {
        let (shape, input_gradients) = (input.shape.clone(), InputGradients::InPlace);
        self.apply(
            layer,
            vec![input],
            Op { shape, in_place: true, saves_inputs: true, input_gradients, ..Op::default() },
        )
    }

    /// `own_statistics` is Burn's training form. Otherwise the mean and variance are given.
    pub(crate) fn batch_norm(&mut self, layer: &str, input: Value, own_statistics: bool) -> Value {
        let op = Op {
            shape: input.shape.clone(),
            parameters: 2 * input.width(),
            buffer_bytes: 2 * input.width() * FLOAT + size_of::<u64>(),
            in_place: true,
            saves_inputs: true,
            forward_scratch: if own_statistics { 2 * input.bytes() } else { 0 },
            backward_scratch: if own_statistics { 3 * input.bytes() } else { input.bytes() },
            input_gradients: InputGradients::InPlace,
            ..Op::default()
        };
        self.apply(layer, vec![input], op)
    }

    /// Over the middle axis of three. The indices are 64 bits.
    pub(crate) fn max(&mut self, layer: &str, input: Value) -> Value {
        let shape = vec![input.shape[0], input.width()];
        let saves = shape[0] * shape[1] * size_of::<i64>();
        self.apply(layer, vec![input], Op { shape, saves, ..Op::default() })
    }

    /// Along the last axis, to `shape`. An input with fewer axes is broadcast, which copies it once.
    pub(crate) fn concatenate(&mut self, layer: &str, inputs: Vec<Value>, shape: Vec<usize>) -> Value {
        let rows: usize = shape[..shape.len() - 1].iter().product();
        let broadcast = inputs.iter().filter(|input| input.shape.len() < shape.len());
        let copy = broadcast.map(|input| rows * input.width() * FLOAT).max().unwrap_or(0);
        let input_gradients = InputGradients::Views;
        self.apply(
            layer,
            inputs,
            Op { shape, forward_scratch: copy, backward_scratch: copy, input_gradients, ..Op::default() },
        )
    }
}
