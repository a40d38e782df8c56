//! The one accumulator that everything crossing chunks passes through, in chunk order.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Device, Gradients, Tensor};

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
    device: Option<Device>,
}

impl MomentSums {
    pub(super) fn add(&mut self, chunk: Moments) {
        self.device = Some(chunk.mean.device());
        let [mean, squares] =
            [chunk.mean, chunk.squares].map(|values| values.into_data().iter::<f64>().collect::<Vec<_>>());
        let (count, [counts, first, second]) = (chunk.count as f64, &mut self.sums);
        counts.add_values([count].into_iter());
        first.add_values(mean.iter().map(|mean| count * mean));
        second.add_values(mean.iter().zip(squares).map(|(mean, squares)| squares + count * mean * mean));
    }

    pub(super) fn finish(self) -> Statistics {
        let (device, [counts, first, second]) =
            (self.device.expect("a batch has a chunk"), self.sums.map(Sum::finish));
        let mean: Vec<_> = first.iter().map(|sum| sum / counts[0]).collect();
        // Unlike `max`, `clamp` keeps a NaN.
        let spread = |(sum, mean): (&f64, &f64)| (sum / counts[0] - mean * mean).clamp(0.0, f64::INFINITY);
        let variance: Vec<_> = second.iter().zip(&mean).map(spread).collect();
        Statistics {
            count: counts[0] as usize,
            mean: narrowed(&mean, &device),
            variance: narrowed(&variance, &device),
        }
    }
}

/// The gradient of every parameter that takes one, flattened.
pub(crate) struct ParameterGradients<T = Vec<f64>>(HashMap<ParamId, T>);

impl ParameterGradients {
    pub(crate) fn of(&self, id: ParamId) -> Option<&[f64]> {
        self.0.get(&id).map(Vec::as_slice)
    }

    pub(crate) fn bytes(parameters: usize) -> usize {
        parameters * size_of::<f64>()
    }
}

impl ParameterGradients<Sum> {
    pub(super) fn zeros(model: &impl Module) -> Self {
        let mut sums = Self(HashMap::new());
        model.visit(&mut Collector { sums: &mut sums, found: None });
        sums
    }

    pub(super) fn add(&mut self, model: &impl Module, found: &mut Gradients) {
        model.visit(&mut Collector { sums: self, found: Some(found) });
    }

    pub(super) fn finish(self) -> ParameterGradients {
        ParameterGradients(self.0.into_iter().map(|(id, sum)| (id, sum.finish())).collect())
    }
}

struct Collector<'a> {
    sums: &'a mut ParameterGradients<Sum>,
    found: Option<&'a mut Gradients>,
}

impl ModuleVisitor for Collector<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad() {
            let sum =
                self.sums.0.entry(param.id).or_insert_with(|| Sum(vec![0.0; param.shape().num_elements()]));
            // Removing it counts a shared parameter once.
            if let Some(gradient) = self.found.as_mut().and_then(|found| param.grad_remove(found)) {
                sum.add(gradient);
            }
        }
    }
}
