//! The engine that only counts memory. It follows `live.rs` and `unit.rs`.

use std::ops::Range;

use super::unit::widened;
use super::{Design, Engine, Scorer, Slab, UnitSpec};
use crate::chunk::Split;
use crate::chunk::rehearsal::{PaperFlow, PaperPass};
use crate::data::PaperBatch;
use crate::memory::plan::{Plan, Strategy};
use crate::memory::tape::{Op, Tape, Value};
use crate::models::{Part, Work};
use crate::size::FLOAT;

pub(in crate::models) fn rehearse(
    design: &impl Design,
    pass: &mut PaperPass,
    work: Work,
    batch: &PaperBatch,
) -> PaperFlow {
    let loss = pass.loss;
    let mut paper = Paper { units: design.units(), batch, pass };
    match work {
        Work::Train | Work::Score => design.loss(loss, &mut paper),
        Work::Infer(part) => design.output(part, &mut paper).map(|output| paper.activate(output).raw),
    }
}

/// One chunk in eval mode on the fused kernels, as previews run.
pub(in crate::models) fn rehearse_inference(
    design: &impl Design,
    plan: &Plan,
    part: Part,
    batch: &PaperBatch,
) -> Value {
    let mut pass = PaperPass::new(batch.ledger, &Plan { strategy: Strategy::Fused, ..*plan }, false);
    let (Ok(output) | Err(output)) = rehearse(design, &mut pass, Work::Infer(part), batch);
    output
}

/// The paper twin of [`Gated`](crate::ops::gate::Gated), with the name of the activation that is still due.
#[derive(Clone)]
struct Gated {
    raw: Value,
    gate: Option<String>,
}

impl From<Value> for Gated {
    fn from(raw: Value) -> Self {
        Self { raw, gate: None }
    }
}

struct Paper<'a> {
    units: Vec<UnitSpec>,
    batch: &'a PaperBatch<'a>,
    pass: &'a mut PaperPass,
}

impl Paper<'_> {
    fn is_fused(&self) -> bool {
        self.pass.strategy == Strategy::Fused
    }

    fn layer<const N: usize>(
        &mut self,
        inputs: [Gated; N],
        op: impl FnOnce(&mut Tape, [Value; N], bool) -> Value,
    ) -> Value {
        let (inputs, is_fused) = (inputs.map(|input| self.activate(input).raw), self.is_fused());
        op(&mut self.pass.tape, inputs, is_fused)
    }
}

impl Engine for Paper<'_> {
    type Value = Gated;
    type Stop = Value;

    fn slices(&self) -> (Range<usize>, usize) {
        let split = self.batch.split;
        (split.locate(split.largest_chunk()).1, split.slices)
    }

    fn load(&mut self, array: usize, slices: Option<Range<usize>>) -> Result<Gated, Value> {
        Ok(self.batch.load(array, slices.map(|slices| slices.len())).into())
    }

    fn unit(&mut self, index: usize, input: Gated, slab: Option<&Slab>) -> Result<Gated, Value> {
        let (spec, is_fused) = (&self.units[index], self.is_fused());
        // A rank's share can end inside a grid, however large the chunk.
        let Split { slices, chunk, share, .. } = self.batch.split;
        let is_slab = slices > 1 && (chunk < slices || !share.is_alone());
        let (geometry, tape) = (spec.geometry(widened(&input.raw.shape), slab), &mut self.pass.tape);
        let output = geometry.output().shape(geometry.samples);
        let (shape, name) = ([&output[..1], &output[4 - spec.axes..]].concat(), &spec.name);
        let parameters = geometry.weights() + if spec.has_bias { spec.channels[1] } else { 0 };
        let mut raw = match spec.axes {
            _ if is_fused => tape.fused_conv(name, input.raw, &geometry, shape, parameters),
            1 => tape.linear_with(name, input.raw, spec.channels[1], parameters),
            _ => tape.conv(name, input.raw, &geometry, is_slab, shape, parameters),
        };
        if let Some((name, _)) = &spec.norm {
            raw = if is_fused { self.pass.gate(name, raw) } else { self.pass.batch_norm(name, raw) }?;
        }
        Ok(match &spec.activation {
            None => raw.into(),
            Some((name, _)) if is_fused => Gated { raw, gate: Some(name.clone()) },
            Some((name, 0.0)) => self.pass.tape.relu(name, raw).into(),
            Some((name, _)) => self.pass.tape.leaky_relu(name, raw).into(),
        })
    }

    fn activate(&mut self, Gated { raw, gate }: Gated) -> Gated {
        match gate {
            Some(name) => self.pass.tape.relu(&name, raw).into(),
            None => raw.into(),
        }
    }

    fn positions(&mut self, points: Gated) -> Gated {
        let shape = points.raw.widened(3);
        Value::constant(self.batch.ledger.hold_input(shape.iter().product::<usize>() * FLOAT), shape).into()
    }

    fn voxelize(&mut self, name: &str, features: Gated, positions: Gated, side: usize) -> Gated {
        let shape = vec![features.raw.shape[0], side, side, side, features.raw.width()];
        self.layer([features, positions], |tape, inputs, is_fused| {
            tape.transfer(name, inputs, shape, is_fused)
        })
        .into()
    }

    fn devoxelize(&mut self, name: &str, grid: Gated, positions: Gated) -> Gated {
        let shape = positions.raw.widened(grid.raw.width());
        self.layer([grid, positions], |tape, inputs, is_fused| tape.transfer(name, inputs, shape, is_fused))
            .into()
    }

    fn add(&mut self, name: &str, terms: [Gated; 2]) -> Gated {
        self.layer(terms, |tape, terms, _| tape.add(name, terms)).into()
    }

    fn join(&mut self, name: &str, parts: Vec<Gated>) -> Gated {
        let parts: Vec<_> = parts.into_iter().map(|part| self.activate(part).raw).collect();
        let shape = parts[0].widened(parts.iter().map(Value::width).sum());
        self.pass.tape.concatenate(name, parts, shape).into()
    }

    fn tanh(&mut self, name: &str, value: Gated) -> Gated {
        self.layer([value], |tape, [value], _| tape.tanh(name, value)).into()
    }
}

impl Scorer for Paper<'_> {
    type Loss = Value;

    fn softplus(&mut self, name: &str, logits: Gated, _: f32) -> Value {
        self.layer([logits], |tape, inputs, _| {
            tape.apply(name, inputs.into(), Op { shape: vec![1], ..Op::default() })
        })
    }

    fn squared_error(&mut self, output: Gated, target: Gated) -> Value {
        self.layer([output.raw.into(), target], |tape, inputs, is_fused| {
            tape.squared_error("squared_error", inputs, is_fused)
        })
    }

    fn cross_entropy(&mut self, logits: Gated, labels: Gated, _: &[f64]) -> Value {
        self.layer([logits, labels], |tape, inputs, _| tape.cross_entropy("cross_entropy", inputs))
    }
}
