//! Convolutional models, each written once as a [`Design`].
//!
//! A design lists its units, and joins them through an [`Engine`]. One engine computes with tensors. Others
//! run the same code on paper for the memory forecast and into an ONNX graph, so the three cannot drift apart.

mod live;
mod paper;
mod traced;
mod unit;

use std::ops::Range;
use std::path::Path;

use burn::module::Module;
use burn::tensor::{Device, Tensor};
pub(super) use paper::{rehearse, rehearse_inference};
pub(super) use traced::trace;
use unit::Unit;
pub(super) use unit::{Slab, UnitSpec};

use super::state::{Change, Layout, Slot, State, Twin};
use super::{Architecture, Model, Part, Preview, stored};
use crate::chunk::{self, Chunks, Flow, Outcome, Pass};
use crate::data::{Batch, Preparation};
use crate::error::Result;
use crate::memory::gemm;
use crate::memory::plan::Strategy;
use crate::ops::gate::Gated;
use crate::random::{Key, Purpose};
use crate::settings::Settings;
use live::Live;

/// One pass over one chunk. A `Value` is points, images or grids, with channels last. Layers without
/// parameters take the `name` that `summary` shows.
pub(super) trait Engine {
    type Value: Clone;
    /// Why the pass ended early.
    type Stop;

    /// The chunk's depth slices, and how many a grid has.
    fn slices(&self) -> (Range<usize>, usize);

    /// The chunk's samples of an array: these depth slices of them, or all.
    fn load(&mut self, array: usize, slices: Option<Range<usize>>) -> Result<Self::Value, Self::Stop>;

    fn unit(
        &mut self,
        index: usize,
        input: Self::Value,
        slab: Option<&Slab>,
    ) -> Result<Self::Value, Self::Stop>;

    /// Units and losses take a unit's output as it is. Every other layer needs it activated first.
    fn activate(&mut self, value: Self::Value) -> Self::Value;

    /// The first three channels.
    fn positions(&mut self, points: Self::Value) -> Self::Value;

    fn voxelize(
        &mut self,
        name: &str,
        features: Self::Value,
        positions: Self::Value,
        side: usize,
    ) -> Self::Value;

    fn devoxelize(&mut self, name: &str, grid: Self::Value, positions: Self::Value) -> Self::Value;

    fn add(&mut self, name: &str, terms: [Self::Value; 2]) -> Self::Value;

    /// Along the channels.
    fn join(&mut self, name: &str, parts: Vec<Self::Value>) -> Self::Value;

    fn tanh(&mut self, name: &str, value: Self::Value) -> Self::Value;
}

/// An engine that has losses too.
pub(super) trait Scorer: Engine {
    /// A sum over the chunk.
    type Loss;

    /// Of `sign` times the logits.
    fn softplus(&mut self, name: &str, logits: Self::Value, sign: f32) -> Self::Loss;

    fn squared_error(&mut self, output: Self::Value, target: Self::Value) -> Self::Loss;

    /// A label of -1 adds nothing.
    fn cross_entropy(&mut self, logits: Self::Value, labels: Self::Value, weights: &[f64]) -> Self::Loss;
}

pub(super) trait Design: Architecture + Clone + 'static {
    fn units(&self) -> Vec<UnitSpec>;

    fn output<E: Engine>(&self, part: Part, engine: &mut E) -> Result<E::Value, E::Stop>;

    fn loss<E: Scorer>(&self, loss: &str, engine: &mut E) -> Result<E::Loss, E::Stop>;

    /// How many of a loss's first norm calls repeat those of an earlier loss of the step.
    fn repeated_norm_calls(&self, _loss: &str) -> usize {
        0
    }

    /// How many terms of the whole batch the loss is the mean of, by weight.
    fn terms(&self, batch: &mut Batch) -> Result<f64>;

    fn preview(model: &Built<Self>, batch: Batch, preparation: &Preparation) -> Result<Preview>;
}

#[derive(Module, Debug)]
pub(super) struct Network {
    units: Vec<Unit>,
}

impl Network {
    pub(super) fn new(design: &impl Design, seed: u64, device: &Device) -> Self {
        let key = Key::new(seed, Purpose::Weights);
        Self { units: design.units().into_iter().map(|spec| Unit::new(spec, key, device)).collect() }
    }

    /// The units whose names start with `prefix`, in a row, in eval mode on the fused kernels.
    pub(super) fn chain(&self, prefix: &str, input: Tensor<5>) -> Tensor<5> {
        let mut units = self.units.iter().filter(|unit| unit.spec.name.starts_with(prefix));
        Pass::infallible(|pass| {
            units
                .try_fold(input.into(), |input: Gated, unit| unit.forward(input, None, Strategy::Fused, pass))
        })
        .activate()
    }

    /// Only the units whose names start with `prefix` get gradients. All norms still take the batch's statistics.
    fn training(&self, prefix: &str) -> Self {
        let unit = |unit: &Unit| {
            if unit.spec.name.starts_with(prefix) { unit.clone() } else { unit.clone().no_grad() }
        };
        Self { units: self.units.iter().map(unit).collect() }
    }

    /// From a weights file, with the settings that it carries or else the defaults.
    pub(super) fn load<D: Design>(
        path: &Path,
        device: &Device,
        read: fn(&mut Settings) -> Result<D>,
    ) -> Result<Self> {
        let mut network =
            Self::new(&read(&mut stored::carried_settings(path)?.unwrap_or_default())?, 0, device);
        stored::load(&mut network, path, Part::Whole).map(|()| network)
    }
}

impl Twin for Network {
    fn twin(&self, path: &[String]) -> (String, Layout) {
        let spec = &self.units[path[1].parse::<usize>().expect("Burn names a list's items by number")].spec;
        match (&path[2..], &spec.norm) {
            ([_, tensor], Some((norm, _))) => (
                format!("{norm}.{tensor}"),
                if tensor == "num_batches_tracked" { Layout::Counter } else { Layout::Same },
            ),
            ([tensor], _) if tensor == "weight" => {
                (format!("{}.weight", spec.name), Layout::Flat(spec.weight_shape()))
            }
            _ => (format!("{}.bias", spec.name), Layout::Same),
        }
    }
}

/// A design with its weights.
pub(super) struct Built<D> {
    pub(super) design: D,
    network: Network,
}

impl<D: Design> Built<D> {
    pub(super) fn boxed(design: &D, seed: u64, device: &Device) -> Box<dyn Model> {
        gemm::keep_matmuls_on_their_threads();
        Box::new(Self { design: design.clone(), network: Network::new(design, seed, device) })
    }

    /// A chunk's share of a loss, as a function that the chunk engine can replay.
    fn share<'a>(
        &'a self,
        loss: &'a str,
        batch: &'a mut Batch,
        strategy: Strategy,
    ) -> Result<impl FnMut(&Network, Range<usize>, &mut Pass) -> Flow<Tensor<1>>> {
        let terms = Some(self.design.terms(batch)?).filter(|&terms| terms > 0.0).unwrap_or(1.0);
        Ok(move |network: &Network, chunk, pass: &mut Pass| {
            Ok(self.design.loss(loss, &mut Live { network, batch, chunk, strategy, pass })? / terms)
        })
    }
}

impl<D> State for Built<D> {
    fn tensors(&self) -> Vec<(Slot, Tensor<1>)> {
        self.network.tensors()
    }

    fn replace(&mut self, change: Change) {
        self.network.replace(change);
    }
}

impl<D: Design> Model for Built<D> {
    fn differentiate(&self, objective: usize, batch: &mut Batch, strategy: Strategy) -> Result<Outcome> {
        let (split, objective) = (batch.split, &self.design.objectives()[objective]);
        let (network, mut sum) = (self.network.training(objective.parameters), None::<Outcome>);
        for loss in objective.losses {
            let outcome = Chunks::declared(split, self.design.norm_calls(loss))
                .sum(&network, self.share(loss, batch, strategy)?)?
                .repeating(self.design.repeated_norm_calls(loss));
            sum = Some(match sum {
                Some(earlier) => earlier.plus(outcome),
                None => outcome,
            });
        }
        Ok(sum.expect("an objective has a loss"))
    }

    fn score(&self, batch: &mut Batch, strategy: Strategy) -> Result<(f64, f64)> {
        let (split, mut sum) = (batch.split, 0.0);
        for loss in self.design.objectives()[0].losses {
            sum += chunk::evaluate(&self.network, split, self.share(loss, batch, strategy)?)?;
        }
        Ok((sum, self.design.terms(batch)?))
    }

    fn infer(
        &self,
        part: Part,
        batch: &mut Batch,
        chunk: Range<usize>,
        strategy: Strategy,
    ) -> Result<Tensor<2>> {
        let network = &self.network.valid();
        let output =
            Pass::eval(|pass| self.design.output(part, &mut Live { network, batch, chunk, strategy, pass }))?;
        Ok(output.activate().flatten(1, 4))
    }

    fn preview(&self, batch: Batch, preparation: &Preparation) -> Result<Preview> {
        D::preview(self, batch, preparation)
    }
}
