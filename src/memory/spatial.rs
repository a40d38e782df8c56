//! What the layers of convolutional models allocate: Burn's own on Flex, as read in the source of
//! Burn 0.22.1, and the fused ones.

use super::gemm::{self, Left};
use super::tape::{InputGradients, Op, Tape, Value};
use crate::ops::conv::{self, Direction, Geometry};
use crate::ops::{gate, voxelize};
use crate::size::{FLOAT, MIB};

/// The output positions that Flex unfolds at a time.
const UNFOLDED: usize = 512;
/// The most that its transposed convolution folds at a time.
const FOLDED_BYTES: usize = 8 * MIB;

/// Flex copies an operand to put its channels first, and again to put them last. Each thread then unfolds
/// a tile of `positions`, which for a weight's gradient holds the whole grid once for every tap.
fn unfolding(samples: usize, positions: usize, terms: usize, outputs: usize, threads: usize) -> usize {
    let (tile, tiles) = (positions.min(UNFOLDED), samples * positions.div_ceil(UNFOLDED));
    let bytes =
        |tile| tile * (terms + outputs) * FLOAT + gemm::packing(Left::RowMajor, [outputs, terms, tile]);
    // Only a narrow tile is packed whole, so a smaller chunk's, or a grid's last, can take more.
    threads.min(tiles) * (16..tile).step_by(16).map(bytes).fold(bytes(tile), usize::max)
}

/// Besides the output: from fine to coarse, back, and for the weight.
fn stock_scratch(geometry: &Geometry, is_slab: bool, threads: usize) -> [usize; 3] {
    let Geometry { samples, fine, mut coarse, .. } = *geometry;
    // One slab stands for all. That at an end of the grid is padded at both, and drops the slices this adds.
    let added = if is_slab { geometry.kernel[0] / 2 } else { 0 };
    let dropped = added * coarse.len(samples) / coarse.size[0] * FLOAT;
    if is_slab {
        coarse.size[0] = (coarse.size[0] + added).min(fine.size[0]);
    }
    let [fine_bytes, coarse_bytes] = [fine, coarse].map(|side| side.len(samples) * FLOAT);
    let (terms, weights) = (geometry.terms(), geometry.weights() * FLOAT);
    let tile = coarse.volume().min((FOLDED_BYTES / FLOAT / terms).max(1));
    let folding = tile * terms * FLOAT + gemm::packing(Left::Transposed, [terms, coarse.channels, tile]);
    // The gradient of slices that were dropped is padded into a tensor of its own.
    let padded = if dropped > 0 { coarse_bytes } else { 0 };
    [
        dropped
            + 2 * fine_bytes
            + weights
            + unfolding(samples, coarse.volume(), terms, coarse.channels, threads),
        padded + coarse_bytes + threads.min(samples) * folding,
        padded
            + 2 * (fine_bytes + coarse_bytes)
            + unfolding(fine.channels, geometry.taps(), samples * coarse.volume(), coarse.channels, threads),
    ]
}

impl Tape {
    /// Its output and its input's gradient come with channels first, and are copied once more.
    pub(crate) fn conv(
        &mut self,
        layer: &str,
        input: Value,
        geometry: &Geometry,
        is_slab: bool,
        shape: Vec<usize>,
        parameters: usize,
    ) -> Value {
        let [coarsening, refining, of_weight] = stock_scratch(geometry, is_slab, self.threads);
        let (forward, back) =
            if geometry.is_transposed { (refining, coarsening) } else { (coarsening, refining) };
        let of_input = if input.is_tracked() { back.max(input.bytes()) } else { 0 };
        let of_weight = if self.trains(layer) { of_weight } else { 0 };
        let op = Op {
            forward_scratch: forward.max(shape.iter().product::<usize>() * FLOAT),
            backward_scratch: of_input.max(of_weight).max(geometry.weights() * FLOAT),
            shape,
            parameters,
            saves_inputs: true,
            ..Op::default()
        };
        self.apply(layer, vec![input], op)
    }

    pub(crate) fn fused_conv(
        &mut self,
        layer: &str,
        input: Value,
        geometry: &Geometry,
        shape: Vec<usize>,
        parameters: usize,
    ) -> Value {
        let of_gate = gate::scratch_bytes(geometry.fine.channels.max(geometry.coarse.channels), self.threads);
        let [of_values, of_weight] = super::gpu::conv(geometry);
        self.ledger.buffer(if self.has_gradients() { of_weight - geometry.weights() * FLOAT } else { 0 });
        let scratch = |direction| match (self.ledger.is_on_gpu(), direction) {
            (true, Direction::WeightGradient) => of_weight,
            (true, _) => of_values,
            (false, direction) => conv::scratch_bytes(geometry, direction, self.threads) + of_gate,
        };
        let of_input = if input.is_tracked() { scratch(Direction::InputGradient) } else { 0 };
        let op = Op {
            shape,
            parameters,
            saves_inputs: true,
            forward_scratch: scratch(Direction::Output),
            weight_scratch: scratch(Direction::WeightGradient),
            backward_scratch: of_input,
            ..Op::default()
        };
        self.apply(layer, vec![input], op)
    }

    /// A norm that the next kernel applies as it reads.
    pub(crate) fn gate(&mut self, layer: &str, raw: Value) -> Value {
        let op = Op { forward_scratch: gate::scratch_bytes(raw.width(), self.threads), ..Op::norm(&raw) };
        self.apply(layer, vec![raw], op)
    }

    pub(crate) fn moments(&mut self, layer: &str, raw: Value) -> Value {
        let (shape, forward_scratch) = (vec![2, raw.width()], gate::scratch_bytes(raw.width(), self.threads));
        self.apply(layer, vec![raw], Op { shape, saves_inputs: true, forward_scratch, ..Op::default() })
    }

    /// With autodiff, Burn makes it of a mask, a scaled copy and a choice between the two.
    pub(crate) fn leaky_relu(&mut self, layer: &str, input: Value) -> Value {
        let copy = if input.is_tracked() { input.bytes() } else { 0 };
        let op = Op {
            shape: input.shape.clone(),
            in_place: true,
            saves: copy / FLOAT,
            forward_scratch: copy,
            backward_scratch: 3 * copy,
            input_gradients: InputGradients::InPlace,
            ..Op::default()
        };
        self.apply(layer, vec![input], op)
    }

    pub(crate) fn tanh(&mut self, layer: &str, input: Value) -> Value {
        let (shape, backward_scratch) = (input.shape.clone(), input.bytes());
        self.apply(
            layer,
            vec![input],
            Op { shape, in_place: true, saves_inputs: true, backward_scratch, ..Op::default() },
        )
    }

    pub(crate) fn add(&mut self, layer: &str, terms: [Value; 2]) -> Value {
        let op = Op {
            shape: terms[0].shape.clone(),
            in_place: true,
            input_gradients: InputGradients::Views,
            ..Op::default()
        };
        self.apply(layer, terms.into(), op)
    }

    /// From points to a grid of `shape`, or from a grid to points.
    pub(crate) fn transfer(
        &mut self,
        layer: &str,
        [input, positions]: [Value; 2],
        shape: Vec<usize>,
        is_fused: bool,
    ) -> Value {
        let (to_grid, output) = (shape.len() == 5, shape.iter().product::<usize>() * FLOAT);
        let (side, column) = (if to_grid { shape[1] } else { input.shape[1] }, positions.bytes() / 3);
        // A point's row is 64 bits and its weight 32, for each voxel that it touches.
        let (saves, forward_scratch, backward_scratch) = match (is_fused, to_grid) {
            (true, _) if self.ledger.is_on_gpu() => {
                let sorted = 2 * column + shape[0] * (side.pow(3) + 1) * size_of::<u32>();
                (0, sorted, sorted)
            }
            (true, _) => {
                let scratch = voxelize::scratch_bytes(shape[0], side, self.threads);
                (0, scratch, scratch)
            }
            (false, true) => (3 * column, input.bytes() + output + 6 * column, input.bytes()),
            (false, false) => (8 * 3 * column, output + 18 * column, 8 * output + 2 * input.bytes()),
        };
        self.apply(
            layer,
            vec![input],
            Op { shape, saves, forward_scratch, backward_scratch, ..Op::default() },
        )
    }

    /// The fused op keeps the differences in the target's place, and the gradient in theirs.
    pub(crate) fn squared_error(
        &mut self,
        layer: &str,
        [output, target]: [Value; 2],
        is_fused: bool,
    ) -> Value {
        let op = match is_fused {
            true => Op { saves_inputs: true, input_gradients: InputGradients::InLastInput, ..Op::default() },
            false if output.is_tracked() => {
                Op { saves: output.bytes(), backward_scratch: output.bytes(), ..Op::default() }
            }
            false => Op::default(),
        };
        self.apply(layer, vec![output, target], Op { shape: vec![1], ..op })
    }

    pub(crate) fn cross_entropy(&mut self, layer: &str, inputs: [Value; 2]) -> Value {
        let logits = inputs[0].bytes();
        let op = Op {
            shape: vec![1],
            saves: 3 * logits,
            forward_scratch: 2 * logits,
            backward_scratch: 2 * logits,
            ..Op::default()
        };
        self.apply(layer, inputs.into(), op)
    }
}
