//! The one accumulator that everything crossing chunks passes through, in chunk order.

use burn::module::ParamId;
use burn::tensor::{Device, Tensor, TensorData};

use super::norm::{Moments, Statistics};
use super::{Error, Split};
use crate::graph::BatchStatistics;
use crate::ops::deferred::rows;
use crate::ops::gather::on_host;
#[cfg(feature = "gpu")]
use crate::ops::gpu::norm::{Formula, per_channel};
#[cfg(feature = "gpu")]
use crate::ops::gpu::update::add_compensated;
use crate::ops::is_on_gpu;
use crate::ops::kernel::{RUN, filled, for_each};

/// An element-wise sum. It takes its length and its device from the first term.
#[derive(Clone, Default)]
pub(crate) enum Sum {
    #[default]
    Empty,
    Host(Vec<f64>),
    /// Compensated: the sum, and from the second term on what it holds too much.
    #[cfg(feature = "gpu")]
    Gpu(Box<(Tensor<1>, Option<Tensor<1>>)>),
}

impl Sum {
    pub(crate) fn zeros(len: usize, device: &Device) -> Self {
        match is_on_gpu(device) {
            #[cfg(feature = "gpu")]
            true => Self::Gpu((Tensor::zeros([len], &device.clone().without_autodiff()), None).into()),
            _ => Self::Host(filled(0.0, len)),
        }
    }

    pub(crate) fn add<const D: usize>(&mut self, term: Tensor<D>) {
        if matches!(self, Self::Empty) {
            #[cfg(feature = "gpu")]
            if is_on_gpu(&term.device()) {
                *self = Self::Gpu((term.without_autodiff().flatten(0, D - 1), None).into());
                return;
            }
            *self = Self::zeros(term.shape().num_elements(), &term.device());
        }
        self.add_at(0, term);
    }

    /// Adds to a part of a sum that has its length already.
    pub(crate) fn add_at<const D: usize>(&mut self, start: usize, term: Tensor<D>) {
        let term = term.without_autodiff();
        *self = match std::mem::take(self) {
            Self::Empty => unreachable!("it was made of zeros"),
            Self::Host(mut sums) => {
                add_all(&mut sums[start..], &on_host(term));
                Self::Host(sums)
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(compensated) => {
                let (sum, excess) = *compensated;
                let excess = excess.unwrap_or_else(|| sum.zeros_like());
                let [sum, excess] = add_compensated([sum, excess], start, term.flatten(0, D - 1));
                Self::Gpu((sum, Some(excess)).into())
            }
        }
    }

    /// Its values from `start` on, as a tensor of `dims`.
    pub(crate) fn part(&self, start: usize, dims: [usize; 5], device: &Device) -> Tensor<5> {
        let len = dims.iter().product();
        match self {
            Self::Empty => unreachable!("it was made of zeros"),
            Self::Host(sums) => narrowed(&sums[start..][..len], device).reshape(dims),
            #[cfg(feature = "gpu")]
            Self::Gpu(sum) => sum.0.clone().narrow(0, start, len).reshape(dims),
        }
    }

    /// Adds a chunk's term, and after the last gives the sum. A lone term is its own sum, and is not copied.
    pub(crate) fn add_or_finish(&mut self, term: Tensor<1>, is_last: bool) -> Option<Tensor<1>> {
        if is_last && matches!(self, Self::Empty) {
            return Some(term);
        }
        let device = term.device();
        self.add(term);
        if is_last { std::mem::take(self).tensor(&device) } else { None }
    }

    /// The sum of each rank's `own`.
    pub(crate) fn of_all_ranks(own: Tensor<1>, split: Split) -> Tensor<1> {
        if split.share.is_alone() {
            return own;
        }
        let (device, mut sum) = (own.device(), Self::Empty);
        sum.add(own);
        join(split, [&mut sum]);
        sum.tensor(&device).expect("it has a term")
    }

    /// `other` is on the same device.
    pub(super) fn add_sum(&mut self, other: &Self) {
        match (&mut *self, other) {
            (Self::Host(sums), Self::Host(terms)) => add_all(sums, terms),
            #[cfg(feature = "gpu")]
            (_, Self::Gpu(term)) => self.add(term.0.clone()),
            _ => unreachable!("both have terms, on one device"),
        }
    }

    /// `None` if it has no term. One on a GPU stays there.
    pub(crate) fn tensor(&self, device: &Device) -> Option<Tensor<1>> {
        match self {
            Self::Empty => None,
            Self::Host(sums) => Some(narrowed(sums, device)),
            #[cfg(feature = "gpu")]
            Self::Gpu(sum) => Some(sum.0.clone()),
        }
    }

    /// One on a GPU is read back.
    pub(crate) fn values(&self) -> std::borrow::Cow<'_, [f64]> {
        match self {
            Self::Empty => Vec::new().into(),
            Self::Host(sums) => sums.into(),
            #[cfg(feature = "gpu")]
            Self::Gpu(sum) => sum.0.to_data().iter::<f64>().collect::<Vec<_>>().into(),
        }
    }
}

fn add_all<T: Copy + Sync + Into<f64>>(sums: &mut [f64], terms: &[T]) {
    for_each(
        sums.chunks_mut(RUN).zip(terms.chunks(RUN)),
        || (),
        |(), (sums, terms)| {
            sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term.into());
        },
    );
}

/// Replaces each of this rank's sums by that of the whole batch. One on a GPU goes through the host.
pub(crate) fn join<'a>(split: Split, sums: impl IntoIterator<Item = &'a mut Sum>) {
    if split.share.is_alone() {
        return;
    }
    let take = |sum: &'a mut Sum| match sum {
        Sum::Host(values) => (std::mem::take(values), sum),
        _ => (sum.values().into_owned(), sum),
    };
    let mut all: Vec<_> = sums.into_iter().map(take).collect();
    split.join(all.iter_mut().map(|(values, _)| &mut values[..]));
    for (values, sum) in all {
        match sum {
            Sum::Empty => {}
            Sum::Host(own) => *own = values,
            #[cfg(feature = "gpu")]
            Sum::Gpu(own) => **own = (narrowed(&values, &own.0.device()), None),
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
pub(crate) struct MomentSums {
    split: Split,
    count: usize,
    sums: [Sum; 2],
    /// On a GPU that has the whole batch: the first chunk's mean and its sum of squares. The first of `sums` then has both
    /// sums of the other chunks, about that mean. In f64, the squares of f32 values do not cancel.
    first_chunk: Option<[Tensor<1>; 2]>,
    device: Option<Device>,
    /// The norm, where a closure may call another for each chunk.
    owner: Option<ParamId>,
}

impl MomentSums {
    pub(crate) fn new(split: Split) -> Self {
        Self { split, count: 0, sums: Default::default(), first_chunk: None, device: None, owner: None }
    }

    pub(super) fn add(&mut self, norm: ParamId, chunk: Moments) -> Result<(), Error> {
        if *self.owner.get_or_insert(norm) != norm {
            return Err(Error::UnevenCalls);
        }
        self.add_chunk(chunk);
        Ok(())
    }

    pub(crate) fn add_chunk(&mut self, chunk: Moments) {
        self.device.get_or_insert_with(|| chunk.mean.device().without_autodiff());
        self.count += chunk.count;
        let (count, [first, second]) = (chunk.count as f64, &mut self.sums);
        #[cfg(feature = "gpu")]
        if is_on_gpu(&chunk.mean.device()) && self.split.share.is_alone() {
            match &self.first_chunk {
                None => self.first_chunk = Some([chunk.mean, chunk.squares].map(Tensor::without_autodiff)),
                Some([centre, _]) => first.add(per_channel(
                    Formula::Recentring,
                    [&chunk.mean, &chunk.squares, centre],
                    [count, 0.0],
                )),
            }
            return;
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
    }

    pub(super) fn finish(self) -> Statistics {
        let norm = self.owner.expect("a batch has a chunk");
        let BatchStatistics { count, mean, variance } = self.statistics();
        Statistics { norm, count, mean, variance }
    }

    /// Of all ranks' chunks.
    pub(crate) fn statistics(mut self) -> BatchStatistics {
        let mut count = Sum::Host(vec![self.count as f64]);
        join(self.split, self.sums.iter_mut().chain([&mut count]));
        let (device, count) = (self.device.expect("a batch has a chunk"), count.values()[0] as usize);
        let (mean, variance) = match self.first_chunk {
            Some([centre, squares]) => match self.sums[0].tensor(&device) {
                None => (centre, squares / count as f64),
                Some(others) => {
                    let [gap, of_others] = rows(others.reshape([2, -1]) / count as f64);
                    (centre + gap.clone(), (squares / count as f64 + of_others - gap.square()).abs())
                }
            },
            None => {
                let mean: Vec<_> = self.sums[0].values().iter().map(|sum| sum / count as f64).collect();
                // Unlike `max`, `clamp` keeps a NaN.
                let spread =
                    |(sum, mean): (&f64, &f64)| (sum / count as f64 - mean * mean).clamp(0.0, f64::INFINITY);
                let variance: Vec<_> = self.sums[1].values().iter().zip(&mean).map(spread).collect();
                (narrowed(&mean, &device), narrowed(&variance, &device))
            }
        };
        BatchStatistics { count, mean, variance }
    }
}
