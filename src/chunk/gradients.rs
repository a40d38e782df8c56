//! The parameters' gradients, summed over chunks.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Gradients, Tensor};

use super::Split;
use super::sums::{self, Sum};

/// The gradient of every parameter that takes one, flattened.
#[derive(Default)]
pub(crate) struct ParameterGradients {
    sums: HashMap<ParamId, Sum>,
    /// As the model lists them. Their ids differ between ranks.
    order: Vec<ParamId>,
    /// Those that the loss depends on. The others' sums are zeros.
    reached: HashSet<ParamId>,
}

impl ParameterGradients {
    pub(super) fn zeros(model: &impl Module) -> Self {
        let mut sums = Self::default();
        model.visit(&mut Collector { sums: &mut sums, found: None });
        sums
    }

    pub(super) fn add(&mut self, model: &impl Module, found: &mut Gradients) {
        model.visit(&mut Collector { sums: self, found: Some(found) });
    }

    /// From each parameter's gradient on this rank, in the model's order.
    pub(crate) fn of_all_ranks(own: impl Iterator<Item = (ParamId, Tensor<1>)>, split: Split) -> Self {
        let (mut order, mut all) = (Vec::new(), Vec::new());
        for (id, gradient) in own {
            order.push(id);
            all.push_mut(Sum::Empty).add(gradient);
        }
        sums::join(split, &mut all);
        Self {
            sums: order.iter().copied().zip(all).collect(),
            reached: order.iter().copied().collect(),
            order,
        }
    }

    /// From this rank's, and its `loss`, to those of the whole batch.
    pub(super) fn join(&mut self, split: Split, loss: &mut Sum) {
        let mut reached = Sum::Host(self.order.iter().map(|id| self.reached.contains(id).into()).collect());
        let mut by_id: HashMap<_, _> = self.sums.iter_mut().collect();
        sums::join(split, self.order.iter().filter_map(|id| by_id.remove(id)).chain([loss, &mut reached]));
        let ranks = reached.values();
        self.reached =
            self.order.iter().zip(&*ranks).filter(|(_, ranks)| **ranks > 0.0).map(|(id, _)| *id).collect();
    }

    /// `None` for a parameter that the loss never reaches, which an optimiser must leave as it is.
    pub(crate) fn of(&self, id: ParamId) -> Option<&Sum> {
        self.sums.get(&id).filter(|_| self.reached.contains(&id))
    }

    /// The L2 norm of those of `parameters`, summed in their order.
    pub(crate) fn norm(&self, parameters: impl Iterator<Item = ParamId>) -> f64 {
        let (sums, mut lanes) = (parameters.filter_map(|id| self.of(id)).collect::<Vec<_>>(), [0.0; 8]);
        #[cfg(feature = "gpu")]
        if let Some(Sum::Gpu(first)) = sums.first() {
            let tensors = sums.iter().filter_map(|sum| sum.tensor(&first.0.device())).collect();
            return crate::ops::gpu::update::sum_of_squares(tensors).into_scalar::<f64>().sqrt();
        }
        for sum in sums {
            let values = sum.values();
            let (whole, rest) = values.as_chunks::<8>();
            whole.iter().for_each(|values| {
                lanes = std::array::from_fn(|lane| lanes[lane] + values[lane] * values[lane])
            });
            lanes.iter_mut().zip(rest).for_each(|(lane, value)| *lane += value * value);
        }
        lanes.iter().sum::<f64>().sqrt()
    }

    /// Of f64, or of f32 with its compensation.
    pub(crate) fn bytes(parameters: usize) -> usize {
        parameters * size_of::<f64>()
    }

    pub(super) fn into_burn(self, model: &impl Module) -> GradientsParams {
        let mut converter = Converter(self, GradientsParams::new());
        model.visit(&mut converter);
        converter.1
    }
}

struct Converter(ParameterGradients, GradientsParams);

impl ModuleVisitor for Converter {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let sum = self.0.sums.remove(&param.id).filter(|_| self.0.reached.contains(&param.id));
        if let Some(gradient) = sum.and_then(|sum| sum.tensor(&param.device().without_autodiff())) {
            self.1.register(param.id, gradient.reshape(param.dims()));
        }
    }
}

struct Collector<'a> {
    sums: &'a mut ParameterGradients,
    found: Option<&'a mut Gradients>,
}

impl ModuleVisitor for Collector<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad() {
            if !self.sums.sums.contains_key(&param.id) {
                self.sums.order.push(param.id);
            }
            let zeros = || Sum::zeros(param.shape().num_elements(), &param.device());
            let sum = self.sums.sums.entry(param.id).or_insert_with(zeros);
            // Removing it counts a shared parameter once.
            if let Some(gradient) = self.found.as_mut().and_then(|found| param.grad_remove(found)) {
                sum.add(gradient);
                self.sums.reached.insert(param.id);
            }
        }
    }
}

/// Frees what autodiff saved for forward passes whose results have been dropped.
///
/// Burn frees that only at the end of a backward pass in the same graph. So this joins every parameter's graph to a
/// leaf, and goes back from the leaf alone.
pub(super) fn free_graphs(model: &impl Module) {
    struct Joiner(Option<Tensor<1>>);

    impl ModuleVisitor for Joiner {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if param.is_require_grad() && param.shape().num_elements() > 0 {
                let first = param.val().flatten::<1>(0, D - 1).narrow(0, 0, 1);
                let leaf = self.0.get_or_insert_with(|| first.clone().detach().zeros_like().require_grad());
                drop(first.to_device(&leaf.device()) + leaf.clone());
            }
        }
    }

    let mut joiner = Joiner(None);
    model.visit(&mut joiner);
    drop(joiner.0.map(|leaf| leaf.neg().backward()));
}
