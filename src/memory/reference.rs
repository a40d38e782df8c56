//! What Burn's own layers allocate on Flex, as read in the source of Burn 0.22.1. Channels are last.

use super::gemm::{self, Left};
use super::tape::{InputGradients, Op, Tape, Value};
use crate::size::FLOAT;

/// For `[rows, depth]` by `[depth, columns]`. Flex makes an empty tensor as bytes and then copies them
/// to align them, so the output exists twice before `gemm` packs its operands.
pub(crate) fn matmul_scratch(left: Left, sizes @ [rows, _, columns]: [usize; 3]) -> usize {
    (rows * columns * FLOAT).max(gemm::packing(left, sizes))
}

impl Tape {
    pub(crate) fn linear(&mut self, layer: &str, input: Value, outputs: usize, parameters: usize) -> Value {
        let (inputs, shape) = (input.width(), input.widened(outputs));
        let rows = input.bytes() / FLOAT / inputs;
        let op = Op {
            shape,
            parameters,
            saves_inputs: true,
            forward_scratch: matmul_scratch(Left::RowMajor, [rows, inputs, outputs]),
            backward_scratch: matmul_scratch(Left::RowMajor, [rows, outputs, inputs])
                .max(matmul_scratch(Left::Transposed, [inputs, rows, outputs])),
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

    /// In training mode.
    pub(crate) fn batch_norm(&mut self, layer: &str, input: Value) -> Value {
        let op = Op {
            shape: input.shape.clone(),
            parameters: 2 * input.width(),
            buffer_bytes: 2 * input.width() * FLOAT + size_of::<u64>(),
            in_place: true,
            saves_inputs: true,
            forward_scratch: input.bytes(),
            backward_scratch: 3 * input.bytes(),
            input_gradients: InputGradients::InPlace,
            ..Op::default()
        };
        self.apply(layer, vec![input], op)
    }
}
