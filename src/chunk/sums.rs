//! The one accumulator that everything crossing chunks passes through, in chunk order.

use burn::module::ParamId;
use burn::tensor::{Device, Tensor, TensorData};

use super::Error;
use super::norm::{Moments, Statistics};
#[cfg(feature = "gpu")]
use crate::ops::gpu::update::add_compensated;
use crate::ops::is_on_gpu;

/// An element-wise sum. It takes its length and its device from the first term.
#[derive(Clone, Default)]
pub(crate) enum Sum {
    #[default]
    Empty,
    Host(Vec<f64>),
    /// Compensated: the sum, and what it holds too much.
    #[cfg(feature = "gpu")]
    Gpu(Box<[Tensor<1>; 2]>),
}

impl Sum {
    pub(super) fn zeros(len: usize, device: &Device) -> Self {
        match is_on_gpu(device) {
            #[cfg(feature = "gpu")]
            true => {
                Self::Gpu([(); 2].map(|()| Tensor::zeros([len], &device.clone().without_autodiff())).into())
            }
            _ => Self::Host(vec![0.0; len]),
        }
    }

    pub(super) fn add<const D: usize>(&mut self, term: Tensor<D>) {
        *self = match std::mem::take(self) {
            Self::Empty => {
                *self = Self::zeros(term.shape().num_elements(), &term.device());
                return self.add(term);
            }
            Self::Host(mut sums) => {
                let term = term.into_data();
                let values = term.as_slice::<f32>().expect("models compute in f32");
                sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value));
                Self::Host(sums)
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(sum) => {
                Self::Gpu(add_compensated(*sum, term.without_autodiff().flatten(0, D - 1)).into())
            }
        }
    }

    /// `other` is on the same device.
    pub(super) fn add_sum(&mut self, other: &Self) {
        match (&mut *self, other) {
            (Self::Host(sums), Self::Host(terms)) => {
                sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term)
            }
            #[cfg(feature = "gpu")]
            (_, Self::Gpu(term)) => self.add(term[0].clone()),
            _ => unreachable!("both have terms, on one device"),
        }
    }

    /// `None` if it has no term. One on a GPU stays there.
    pub(crate) fn tensor(&self, device: &Device) -> Option<Tensor<1>> {
        match self {
            Self::Empty => None,
            Self::Host(sums) => Some(narrowed(sums, device)),
            #[cfg(feature = "gpu")]
            Self::Gpu(sum) => Some(sum[0].clone()),
        }
    }

    /// One on a GPU is read back.
    pub(crate) fn values(&self) -> std::borrow::Cow<'_, [f64]> {
        match self {
            Self::Empty => Vec::new().into(),
            Self::Host(sums) => sums.into(),
            #[cfg(feature = "gpu")]
            Self::Gpu(sum) => sum[0].to_data().iter::<f64>().collect::<Vec<_>>().into(),
        }
    }
}

fn narrowed(values: &[f64], device: &Device) -> Tensor<1> {
    Tensor::from_data(
        TensorData::new(values.iter().map(|&value| value as f32).collect(), [values.len()]),
        device,
    )
}

/// The count, sum and sum of squares of each channel.
#[derive(Default)]
pub(super) struct MomentSums {
    count: usize,
    sums: [Sum; 2],
    /// On a GPU the sums are about the first chunk's mean. In f64, the squares of f32 values do not cancel.
    centre: Option<Tensor<1>>,
    /// The norm, and where it lives.
    owner: Option<(ParamId, Device)>,
}

impl MomentSums {
    pub(super) fn add(&mut self, norm: ParamId, chunk: Moments) -> Result<(), Error> {
        let (owner, device) =
            self.owner.get_or_insert_with(|| (norm, chunk.mean.device().without_autodiff()));
        if *owner != norm {
            return Err(Error::UnevenCalls);
        }
        self.count += chunk.count;
        let (count, [first, second]) = (chunk.count as f64, &mut self.sums);
        if is_on_gpu(device) {
            let gap = chunk.mean.clone() - self.centre.get_or_insert(chunk.mean).clone();
            first.add(gap.clone() * count);
            second.add(chunk.squares + gap.square() * count);
            return Ok(());
        }
        let [mean, squares] =
            [chunk.mean, chunk.squares].map(|values| values.into_data().iter::<f64>().collect::<Vec<_>>());
        let squares = mean.iter().zip(squares).map(|(mean, squares)| squares + count * mean * mean).collect();
        for (sum, term) in [(first, mean.iter().map(|mean| count * mean).collect()), (second, squares)] {
            match sum {
                Sum::Empty => *sum = Sum::Host(term),
                _ => sum.add_sum(&Sum::Host(term)),
            }
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Statistics {
        let ((norm, device), count) = (self.owner.expect("a batch has a chunk"), self.count);
        let (mean, variance) = match self.centre {
            Some(centre) => {
                let [gap, square] =
                    self.sums.map(|sum| sum.tensor(&device).expect("it has a term") / count as f64);
                (centre + gap.clone(), (square - gap.square()).abs())
            }
            None => {
                let mean: Vec<_> = self.sums[0].values().iter().map(|sum| sum / count as f64).collect();
                // Unlike `max`, `clamp` keeps a NaN.
                let spread =
                    |(sum, mean): (&f64, &f64)| (sum / count as f64 - mean * mean).clamp(0.0, f64::INFINITY);
                let variance: Vec<_> = self.sums[1].values().iter().zip(&mean).map(spread).collect();
                (narrowed(&mean, &device), narrowed(&variance, &device))
            }
        };
        Statistics { norm, count, mean, variance }
    }
}
