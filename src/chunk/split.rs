//! How a batch is divided.

use std::ops::Range;

use burn::tensor::{Tensor, TensorData};

use crate::system::ranks::{self, Share};

/// Chunks count units: the slices along a sample's first axis where a graph allows slabs, or else whole samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    pub(crate) samples: usize,
    /// The units of one sample.
    pub(crate) slices: usize,
    /// The most units at a time.
    pub(crate) chunk: usize,
    /// Whether every batch of the run is one chunk.
    pub(crate) is_whole: bool,
    /// The other ranks take the other units.
    pub(crate) share: Share,
}

impl Split {
    pub(crate) fn by_samples(samples: usize, chunk: usize) -> Self {
        Self::new(samples, 1, chunk, chunk >= samples)
    }

    pub(crate) fn new(samples: usize, slices: usize, chunk: usize, is_whole: bool) -> Self {
        Self { samples, slices, chunk, is_whole, share: Share::ALONE }
    }

    /// Among several ranks no chunk is the whole batch.
    pub(crate) fn shared(self, share: Share) -> Self {
        Self { share, is_whole: self.is_whole && share.is_alone(), ..self }
    }

    /// Whether a chunk can be part of a sample. A rank's share can end inside one, however large the chunk.
    pub(crate) fn has_slabs(self) -> bool {
        self.slices > 1 && (self.chunk < self.slices || !self.share.is_alone())
    }

    /// A rank that has no units runs the first all the same, which tells it the shapes of what is summed.
    pub(crate) fn is_idle(self) -> bool {
        self.share.of(self.samples * self.slices).is_empty()
    }

    /// This rank's units.
    pub(crate) fn own(self) -> Range<usize> {
        if self.is_idle() { 0..1 } else { self.share.of(self.samples * self.slices) }
    }

    /// This rank's. Each is a slab of one sample, or whole samples.
    pub(crate) fn chunks(self) -> impl Iterator<Item = Range<usize>> {
        self.chunks_from(self.own().start)
    }

    /// This rank's chunks from about `count` of them before the `unit` that ends a sample or the share.
    pub(crate) fn chunks_near(self, unit: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
        let (start, wanted) = (self.own().start, unit.saturating_sub((count + 1) * self.chunk));
        // From the first whole sample on, a chunk starts at every multiple of this.
        let (first_whole, period) = (start.next_multiple_of(self.slices), self.whole_samples() * self.slices);
        let known =
            wanted.checked_sub(first_whole).map_or(start, |past| first_whole + past / period * period);
        self.chunks_from(known).skip_while(move |chunk| chunk.end <= wanted)
    }

    /// The first unit of the chunk that has `unit`, or of the share if that starts later.
    pub(crate) fn chunk_start(self, unit: usize) -> usize {
        let own = self.own();
        let (first_whole, unit) = (own.start.next_multiple_of(self.slices), unit.max(own.start));
        let (from, len) = match self.chunk < self.slices || unit < first_whole {
            true => ((unit - unit % self.slices).max(own.start), self.chunk),
            // A share's last sample may be a slab.
            false if unit >= own.end - own.end % self.slices => (own.end - own.end % self.slices, self.chunk),
            false => (first_whole, self.chunk - self.chunk % self.slices),
        };
        unit - (unit - from) % len
    }

    /// No rank has more chunks.
    pub(crate) fn max_chunks(self) -> usize {
        let samples = self.share.largest(self.samples) + 2;
        samples.div_ceil(self.whole_samples()) * self.slices.div_ceil(self.chunk) + 2
    }

    /// This rank's chunks from the one that begins at `start`.
    pub(crate) fn chunks_from(self, start: usize) -> impl Iterator<Item = Range<usize>> {
        let own = self.own();
        let from = move |first: usize| {
            let most = self.chunk.min(own.end - first);
            let len = match first % self.slices {
                0 if most >= self.slices => most - most % self.slices,
                done => most.min(self.slices - done),
            };
            (len > 0).then(|| first..first + len)
        };
        std::iter::successors(from(start), move |chunk| from(chunk.end))
    }

    /// The place among [`chunks`](Self::chunks) of the one that starts at `sample`, if they are of whole samples.
    pub(crate) fn place(self, sample: usize) -> usize {
        sample.saturating_sub(self.own().start) / self.chunk
    }

    /// Replaces each of this rank's sums by that of the whole batch.
    pub(crate) fn join<'a>(self, sums: impl IntoIterator<Item = &'a mut [f64]>) {
        if !self.share.is_alone() {
            let mut sums: Vec<_> = sums.into_iter().collect();
            sums.iter_mut().filter(|_| self.is_idle()).for_each(|values| values.fill(0.0));
            ranks::sum(sums);
        }
    }

    /// As [`join`](Self::join), for one number.
    pub(super) fn total(self, mut own: f64) -> f64 {
        self.join([std::slice::from_mut(&mut own)]);
        own
    }

    /// The rows of all ranks, in order, from this one's. Returns where its own start too.
    pub(crate) fn gather<const D: usize>(self, own: Tensor<D>) -> (Tensor<D>, usize) {
        if self.share.is_alone() {
            return (own, 0);
        }
        let (mut shape, device) = (own.dims(), own.device());
        let rows = ranks::gather(if self.is_idle() { 0.0 } else { shape[0] as f64 });
        let first = if self.is_idle() { 0 } else { rows[..self.share.rank].iter().sum::<f64>() as usize };
        let width: usize = shape[1..].iter().product();
        shape[0] = rows.iter().sum::<f64>() as usize;
        let mut all = vec![0.0; shape[0] * width];
        all[first * width..].iter_mut().zip(own.into_data().iter()).for_each(|(place, value)| *place = value);
        self.join([&mut all[..]]);
        (
            Tensor::from_data(
                TensorData::new(all.into_iter().map(|value| value as f32).collect(), shape),
                &device,
            ),
            first,
        )
    }

    fn whole_samples(self) -> usize {
        (self.chunk / self.slices).clamp(1, self.samples)
    }

    /// A chunk's samples, and its slices of each.
    pub(crate) fn locate(self, units: Range<usize>) -> (Range<usize>, Range<usize>) {
        let first = units.start % self.slices;
        (
            units.start / self.slices..units.end.div_ceil(self.slices),
            first..first + units.len().min(self.slices),
        )
    }

    /// One that costs no less than any other. A slab lies in the middle, where it has most halo.
    pub(crate) fn largest_chunk(self) -> Range<usize> {
        match self.slices.saturating_sub(self.chunk) {
            0 => 0..self.whole_samples() * self.slices,
            spare => spare / 2..spare / 2 + self.chunk,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_ranks_chunks_cover_every_slice_once_and_in_order(samples in 1..6usize, slices in 1..9usize, chunk in 1..50usize, ranks in 1..8usize) {
            let (split, mut seen) = (Split::new(samples, slices, chunk, false), Vec::new());
            let shares = (0..ranks).map(|rank| split.shared(Share { rank, ranks })).filter(|split| !split.is_idle());
            for units in shares.flat_map(Split::chunks) {
                prop_assert!(units.len() <= split.largest_chunk().len().min(chunk));
                let (samples, own) = split.locate(units);
                seen.extend(samples.flat_map(|sample| own.clone().map(move |slice| sample * slices + slice)));
            }
            for split in (0..ranks).map(|rank| split.shared(Share { rank, ranks })) {
                let (all, last): (Vec<_>, Vec<_>) = (split.chunks().collect(), split.chunks_near(split.own().end, 2).collect());
                prop_assert!(all.iter().all(|chunk| chunk.clone().all(|unit| split.chunk_start(unit) == chunk.start)));
                prop_assert!(all.ends_with(&last) && last.len() >= all.len().min(2) && all.len() <= split.max_chunks());
            }
            prop_assert_eq!(seen, (0..samples * slices).collect::<Vec<_>>());
        }
    }
}
