//! Pooling, upsampling, padding, slicing and reductions, as one op: each output position is a weighted sum, or the
//! max, of the input positions that a map for each axis names.

mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod max_pool;
pub(crate) mod reference;

use std::ops::Range;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
pub(crate) use cpu::scratch_bytes;

use super::deferred::{Activation, Deferred};
use super::is_on_gpu;
use super::kernel::PAD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    Sum,
    /// Of equal values the first gets the gradient. A NaN wins.
    Max,
    /// Equal values share the gradient.
    SharedMax,
}

/// An input position along an axis, and its weight in a sum.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tap {
    pub(crate) index: usize,
    pub(crate) weight: f32,
}

/// The taps of each output position along one axis.
#[derive(Clone, Debug)]
pub(crate) struct AxisMap {
    inputs: usize,
    /// Where each output's taps start, and the last one's end.
    starts: Vec<usize>,
    taps: Vec<Tap>,
}

impl AxisMap {
    /// `add` lists an output's taps. Only the `inputs` are at hand, and the taps on any others are left out.
    pub(crate) fn new(
        inputs: Range<usize>,
        outputs: Range<usize>,
        add: impl Fn(usize, &mut dyn FnMut(Tap)),
    ) -> Self {
        let (mut starts, mut taps) = (vec![0], Vec::new());
        for output in outputs {
            add(output, &mut |tap| {
                taps.extend(
                    inputs.contains(&tap.index).then(|| Tap { index: tap.index - inputs.start, ..tap }),
                );
            });
            starts.push(taps.len());
        }
        Self { inputs: inputs.len(), starts, taps }
    }

    pub(crate) fn identity(len: usize) -> Self {
        Self::new(0..len, 0..len, |index, add| add(Tap { index, weight: 1.0 }))
    }

    /// To one position.
    pub(crate) fn sum(len: usize) -> Self {
        Self::new(0..len, 0..1, |_, add| (0..len).for_each(|index| add(Tap { index, weight: 1.0 })))
    }

    /// What one with so many outputs and taps holds, while its transpose is made too.
    pub(crate) fn bytes(inputs: usize, outputs: usize, taps: usize) -> usize {
        2 * (inputs + outputs) * size_of::<usize>() + 3 * taps * size_of::<Tap>()
    }

    pub(crate) fn outputs(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline(always)]
    pub(crate) fn row(&self, output: usize) -> &[Tap] {
        &self.taps[self.starts[output]..self.starts[output + 1]]
    }

    pub(crate) fn widest(&self) -> usize {
        (0..self.outputs()).map(|output| self.row(output).len()).max().unwrap_or(0)
    }

    fn is_identity(&self) -> bool {
        let keeps = |output| matches!(self.row(output), &[Tap { index, weight: 1.0 }] if index == output);
        self.inputs == self.outputs() && (0..self.inputs).all(keeps)
    }

    fn transposed(&self) -> Self {
        let mut starts = vec![0; self.inputs + 1];
        self.taps.iter().for_each(|tap| starts[tap.index + 1] += 1);
        (0..self.inputs).for_each(|input| starts[input + 1] += starts[input]);
        let (mut next, mut taps) = (starts.clone(), self.taps.clone());
        for output in 0..self.outputs() {
            for tap in self.row(output) {
                taps[next[tap.index]] = Tap { index: output, ..*tap };
                next[tap.index] += 1;
            }
        }
        Self { inputs: self.outputs(), starts, taps }
    }
}

/// Of a tensor seen as `[outer, three mapped axes, inner]`.
#[derive(Clone, Debug)]
pub(crate) struct Resampling {
    outer: usize,
    maps: [AxisMap; 3],
    inner: usize,
    reduction: Reduction,
}

impl Resampling {
    /// With up to three `maps`.
    pub(crate) fn new(outer: usize, mut maps: Vec<AxisMap>, inner: usize, reduction: Reduction) -> Self {
        // The kernels go fastest along the last.
        while maps.len() < 3 {
            maps.insert(0, AxisMap::identity(1));
        }
        Self { outer, maps: maps.try_into().expect("at most three axes are mapped"), inner, reduction }
    }

    fn input_dims(&self) -> [usize; 5] {
        [self.outer, self.maps[0].inputs, self.maps[1].inputs, self.maps[2].inputs, self.inner]
    }

    fn output_dims(&self) -> [usize; 5] {
        [self.outer, self.maps[0].outputs(), self.maps[1].outputs(), self.maps[2].outputs(), self.inner]
    }

    /// The most taps that an output has.
    fn widest(&self) -> usize {
        self.maps.iter().map(|map| map.widest().max(1)).product()
    }

    fn transposed(self) -> Self {
        Self { maps: self.maps.map(|map| map.transposed()), ..self }
    }

    /// Whether an op of this kind keeps its winners in registers. Only such a one takes a deferred input, whose channels
    /// must be the inner axis.
    pub(crate) fn is_max_pool(reduction: Reduction, taps: usize, inner: usize, is_on_gpu: bool) -> bool {
        // The CPU's kernel takes whole vectors, and counts taps in floats.
        reduction == Reduction::Max
            && (is_on_gpu || inner.is_multiple_of(PAD) && taps <= 1 << f32::MANTISSA_DIGITS)
    }

    fn is_max_pool_of(&self, input: &Deferred) -> bool {
        Self::is_max_pool(self.reduction, self.widest(), self.inner, is_on_gpu(&input.raw.device()))
    }

    /// The output, as a tensor of `dims`.
    pub(crate) fn apply(self, input: impl Into<Deferred>, dims: [usize; 5]) -> Tensor<5> {
        let input = input.into();
        if !self.is_max_pool_of(&input) {
            return Tensor::from_dispatch(Dispatch::resample(input.raw.into_dispatch(), self, dims));
        }
        let (raw, coefficients, activation) = input.into_operands();
        Tensor::from_dispatch(Dispatch::max_pool(raw, coefficients, activation, self, dims))
    }

    /// The gradient of the activated input, as a tensor of `dims`. Only a max needs the `input`.
    pub(crate) fn input_gradient(
        self,
        gradient: Tensor<5>,
        input: Option<Deferred>,
        dims: [usize; 5],
    ) -> Tensor<5> {
        let Some(input) = input else {
            return self.transposed().apply(gradient, dims);
        };
        let is_max_pool = self.is_max_pool_of(&input);
        let (gradient, (raw, coefficients, activation)) = (gradient.into_dispatch(), input.into_operands());
        Tensor::from_dispatch(match is_max_pool {
            true => Dispatch::max_pool_gradient(gradient, raw, coefficients, activation, self),
            false => Dispatch::max_gradient(gradient, raw, self),
        })
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait MaxPoolKernels: Backend {
    fn max_pool(
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        activation: Option<Activation>,
        resampling: Resampling,
        dims: [usize; 5],
    ) -> FloatTensor<Self>;

    fn max_pool_gradient(
        gradient: FloatTensor<Self>,
        raw: FloatTensor<Self>,
        coefficients: FloatTensor<Self>,
        activation: Option<Activation>,
        resampling: Resampling,
    ) -> FloatTensor<Self>;
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"))]
trait ResampleKernels: Backend {
    fn resample(input: FloatTensor<Self>, resampling: Resampling, dims: [usize; 5]) -> FloatTensor<Self>;

    fn max_gradient(
        gradient: FloatTensor<Self>,
        input: FloatTensor<Self>,
        resampling: Resampling,
    ) -> FloatTensor<Self>;
}
