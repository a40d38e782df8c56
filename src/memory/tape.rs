//! A dry run of Burn's autodiff: shapes in place of tensors, with the same lifetimes.

use super::ledger::{Block, Kind, LayerUse, Ledger};
use crate::ops::gpu_layout::padded_len;
use crate::size::FLOAT;

/// A tensor of f32 that was never allocated.
#[derive(Clone)]
pub(crate) struct Value {
    pub(crate) shape: Vec<usize>,
    block: Block,
    /// Its step on the tape, if it needs a gradient.
    step: Option<usize>,
}

impl Value {
    /// A tensor that needs no gradient.
    pub(crate) fn constant(block: Block, shape: Vec<usize>) -> Self {
        Self { shape, block, step: None }
    }

    pub(crate) fn bytes(&self) -> usize {
        padded_len(&self.shape) * FLOAT
    }

    pub(crate) fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    pub(crate) fn is_tracked(&self) -> bool {
        self.step.is_some()
    }

    /// The shape with another last axis.
    pub(crate) fn widened(&self, width: usize) -> Vec<usize> {
        [&self.shape[..self.shape.len() - 1], &[width]].concat()
    }
}

/// Where the gradients of an op's inputs live.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum InputGradients {
    #[default]
    Fresh,
    /// In the buffer of the output's gradient or of a saved input.
    InPlace,
    /// They are views of the output's gradient.
    Views,
}

/// What one op does to memory. Sizes are bytes.
#[derive(Default)]
pub(crate) struct Op {
    pub(crate) shape: Vec<usize>,
    /// A count. Their gradients stay until the backward pass ends.
    pub(crate) parameters: usize,
    pub(crate) buffer_bytes: usize,
    /// The output overwrites the first input, unless someone else holds that.
    pub(crate) in_place: bool,
    pub(crate) saves_inputs: bool,
    /// What it makes in the forward pass and keeps for the backward pass.
    pub(crate) saves: usize,
    pub(crate) forward_scratch: usize,
    pub(crate) backward_scratch: usize,
    pub(crate) input_gradients: InputGradients,
}

struct Step {
    layer: String,
    op: Op,
    /// The step and size of each input that needs a gradient.
    inputs: Vec<(usize, usize)>,
    saved: Vec<Block>,
}

/// One pass over a whole batch.
pub(crate) struct Tape {
    pub(crate) ledger: Ledger,
    pub(crate) threads: usize,
    /// The names of the layers whose parameters get gradients start with this.
    trained: &'static str,
    steps: Vec<Step>,
    /// The layer of the latest op, and what that layer's ops have saved since another's ran.
    latest: (String, usize),
}

impl Tape {
    pub(crate) fn new(ledger: &Ledger, threads: usize, trained: &'static str) -> Self {
        Self { ledger: ledger.clone(), threads, trained, steps: Vec::new(), latest: Default::default() }
    }

    pub(crate) fn trains(&self, layer: &str) -> bool {
        layer.starts_with(self.trained)
    }

    pub(crate) fn apply(&mut self, layer: &str, inputs: Vec<Value>, op: Op) -> Value {
        let Op { parameters, buffer_bytes, .. } = op;
        let op = if self.trains(layer) { op } else { Op { parameters: 0, ..op } };
        let tracked: Vec<_> = inputs.iter().filter_map(|input| Some((input.step?, input.bytes()))).collect();
        let is_tracked = op.parameters > 0 || !tracked.is_empty();
        let kept_inputs = if is_tracked && op.saves_inputs { &inputs[..] } else { &[] };
        let mut saved: Vec<_> = kept_inputs.iter().map(|input| input.block.clone()).collect();
        let newly_saved = kept_inputs.iter().filter(|input| input.block.is_newly_saved());
        let (saved_bytes, scratch_bytes) = match is_tracked {
            true => (
                op.saves + newly_saved.map(Value::bytes).sum::<usize>(),
                op.forward_scratch.max(op.backward_scratch),
            ),
            false => (0, op.saves + op.forward_scratch),
        };
        let saved_bytes = saved_bytes + if self.latest.0 == layer { self.latest.1 } else { 0 };
        self.latest = (layer.into(), saved_bytes);
        let (name, shape) = (layer.into(), op.shape.clone());
        self.ledger.record(LayerUse {
            name,
            shape,
            parameters,
            buffer_bytes,
            saved_bytes,
            scratch_bytes,
            falls_back: false,
        });

        self.ledger.layer(layer);
        let block = match inputs.first() {
            Some(first) if op.in_place && first.block.is_unique() => first.block.clone(),
            _ => self.ledger.hold(Kind::Activations, padded_len(&op.shape) * FLOAT),
        };
        saved.push(self.ledger.hold(Kind::Activations, op.saves));
        self.ledger.touch(Kind::Scratch, op.forward_scratch);

        let shape = op.shape.clone();
        let step = is_tracked.then(|| {
            self.steps.push(Step { layer: layer.into(), op, inputs: tracked, saved });
            self.steps.len() - 1
        });
        Value { shape, block, step }
    }

    /// Returns the parameters' gradients.
    pub(crate) fn backward(self, root: Value) -> Vec<Block> {
        let (ledger, mut steps) = (self.ledger, self.steps);
        let (mut gradients, mut of_parameters) = (vec![None; steps.len()], Vec::new());
        if let Some(step) = root.step {
            gradients[step] = Some(ledger.hold(Kind::Activations, root.bytes()));
        }
        while let Some(Step { layer, op, inputs, saved }) = steps.pop() {
            let Some(gradient) = gradients[steps.len()].take() else { continue };
            ledger.layer(&layer);
            of_parameters.push(ledger.hold(Kind::Gradients, op.parameters * FLOAT));
            let place = |&(_, bytes): &(usize, usize)| match op.input_gradients {
                InputGradients::Fresh => ledger.hold(Kind::Activations, bytes),
                InputGradients::InPlace if gradient.is_unique() => gradient.clone(),
                InputGradients::InPlace => ledger.hold(Kind::Activations, bytes),
                InputGradients::Views => gradient.clone(),
            };
            let found: Vec<_> = inputs.iter().map(place).collect();
            ledger.touch(Kind::Scratch, op.backward_scratch);
            drop((gradient, saved));
            // A second gradient for the same tensor is added into the new buffer.
            for ((step, _), found) in inputs.into_iter().zip(found) {
                gradients[step] = Some(found);
            }
        }
        of_parameters
    }
}
