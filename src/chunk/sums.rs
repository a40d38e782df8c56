//! The one accumulator that everything crossing chunks passes through, in chunk order.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Device, Gradients, Tensor};

use super::Error;
use super::norm::{Moments, Statistics, narrowed};

/// An element-wise sum in f64. It takes its length from the first term.
#[derive(Clone, Default)]
pub(crate) struct Sum(Vec<f64>);

impl Sum {
    pub(super) fn add<const D: usize>(&mut self, term: Tensor<D>) {
        let term = term.into_data();
        self.add_values(
            term.as_slice::<f32>().expect("models compute in f32").iter().map(|&value| value.into()),
        );
    }

    fn add_values(&mut self, term: impl ExactSizeIterator<Item = f64>) {
        self.0.resize(term.len(), 0.0);
        self.0.iter_mut().zip(term).for_each(|(sum, value)| *sum += value);
    }

    /// The sum over the whole batch. Chunks run by other processes would be joined here.
    pub(super) fn finish(self) -> Vec<f64> {
        self.0
    }
}

/// Counts, sums and sums of squares. In f64 the squares of f32 values do not cancel.
#[derive(Default)]
pub(super) struct MomentSums {
    sums: [Sum; 3],
    /// The norm, and where it lives.
    owner: Option<(ParamId, Device)>,
}

impl MomentSums {
    pub(super) fn add(&mut self, norm: ParamId, chunk: Moments) -> Result<(), Error> {
        if self.owner.get_or_insert_with(|| (norm, chunk.mean.device().without_autodiff())).0 != norm {
            return Err(Error::UnevenCalls);
        }
        let [mean, squares] =
            [chunk.mean, chunk.squares].map(|values| values.into_data().iter::<f64>().collect::<Vec<_>>());
        let (count, [counts, first, second]) = (chunk.count as f64, &mut self.sums);
        counts.add_values([count].into_iter());
        first.add_values(mean.iter().map(|mean| count * mean));
        second.add_values(mean.iter().zip(squares).map(|(mean, squares)| squares + count * mean * mean));
        Ok(())
    }

    pub(super) fn finish(self) -> Statistics {
        let ((norm, device), [counts, first, second]) =
            (self.owner.expect("a batch has a chunk"), self.sums.map(Sum::finish));
        let mean: Vec<_> = first.iter().map(|sum| sum / counts[0]).collect();
        // Unlike `max`, `clamp` keeps a NaN.
        let spread = |(sum, mean): (&f64, &f64)| (sum / counts[0] - mean * mean).clamp(0.0, f64::INFINITY);
        let variance: Vec<_> = second.iter().zip(&mean).map(spread).collect();
        Statistics {
            norm,
            count: counts[0] as usize,
            mean: narrowed(&mean, &device),
            variance: narrowed(&variance, &device),
        }
    }
}

/// The gradient of every parameter that takes one, flattened.
pub(crate) struct ParameterGradients<T = Vec<f64>> {
    sums: HashMap<ParamId, T>,
    /// Those that the loss depends on. The others' sums are zeros.
    reached: HashSet<ParamId>,
}

impl ParameterGradients {
    pub(crate) fn of(&self, id: ParamId) -> Option<&[f64]> {
        self.sums.get(&id).map(Vec::as_slice)
    }

    /// The L2 norm of those of `parameters`, summed in their order.
    pub(crate) fn norm(&self, parameters: impl Iterator<Item = ParamId>) -> f64 {
        let mut lanes = [0.0; 8];
        for values in parameters.filter_map(|id| self.of(id)).flat_map(|gradient| gradient.chunks(8)) {
            lanes.iter_mut().zip(values).for_each(|(lane, value)| *lane += value * value);
        }
        lanes.iter().sum::<f64>().sqrt()
    }

    pub(crate) fn bytes(parameters: usize) -> usize {
        parameters * size_of::<f64>()
    }

    /// `other` is of the same parameters.
    pub(super) fn add_all(&mut self, other: Self) {
        for (id, sum) in &mut self.sums {
            sum.iter_mut().zip(&other.sums[id]).for_each(|(sum, term)| *sum += term);
        }
        self.reached.extend(other.reached);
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
        if let Some(sum) = self.0.sums.remove(&param.id).filter(|_| self.0.reached.contains(&param.id)) {
            self.1
                .register(param.id, narrowed(&sum, &param.device().without_autodiff()).reshape(param.dims()));
        }
    }
}

impl ParameterGradients<Sum> {
    pub(super) fn zeros(model: &impl Module) -> Self {
        let mut sums = Self { sums: HashMap::new(), reached: HashSet::new() };
        model.visit(&mut Collector { sums: &mut sums, found: None });
        sums
    }

    pub(super) fn add(&mut self, model: &impl Module, found: &mut Gradients) {
        model.visit(&mut Collector { sums: self, found: Some(found) });
    }

    pub(super) fn finish(self) -> ParameterGradients {
        let sums = self.sums.into_iter().map(|(id, sum)| (id, sum.finish())).collect();
        ParameterGradients { sums, reached: self.reached }
    }
}

struct Collector<'a> {
    sums: &'a mut ParameterGradients<Sum>,
    found: Option<&'a mut Gradients>,
}

impl ModuleVisitor for Collector<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad() {
            let sum = self
                .sums
                .sums
                .entry(param.id)
                .or_insert_with(|| Sum(vec![0.0; param.shape().num_elements()]));
            // Removing it counts a shared parameter once.
            if let Some(gradient) = self.found.as_mut().and_then(|found| param.grad_remove(found)) {
                sum.add(gradient);
                self.sums.reached.insert(param.id);
            }
        }
    }
}
