//! How a batch is divided.

use std::ops::Range;

/// Chunks count units: the depth slices of grids, and whole samples of any other kind.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    pub(crate) samples: usize,
    /// The units of one sample.
    pub(crate) slices: usize,
    /// The most units at a time.
    pub(crate) chunk: usize,
    /// Whether every batch of the run is one chunk.
    pub(crate) is_whole: bool,
}

impl Split {
    pub(crate) fn by_samples(samples: usize, chunk: usize) -> Self {
        Self { samples, slices: 1, chunk, is_whole: chunk >= samples }
    }

    /// Each is a slab of one sample, or whole samples.
    pub(crate) fn chunks(self) -> impl Iterator<Item = Range<usize>> {
        let cut = |units: Range<usize>, step: usize| {
            units.clone().step_by(step).map(move |first| first..units.end.min(first + step))
        };
        cut(0..self.samples * self.slices, self.whole_samples() * self.slices)
            .flat_map(move |samples| cut(samples, self.chunk))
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
        fn chunks_cover_every_slice_once_and_in_order(samples in 1..6usize, slices in 1..9usize, chunk in 1..50usize) {
            let (split, mut seen) = (Split { samples, slices, chunk, is_whole: false }, Vec::new());
            for units in split.chunks() {
                prop_assert!(units.len() <= split.largest_chunk().len().min(chunk));
                let (samples, own) = split.locate(units);
                seen.extend(samples.flat_map(|sample| own.clone().map(move |slice| sample * slices + slice)));
            }
            prop_assert_eq!(seen, (0..samples * slices).collect::<Vec<_>>());
        }
    }
}
