//! Samples between a file's order and the program's, a cache-sized block at a time.

use std::ops::Range;

use super::Layout;
use crate::error::Result;
use crate::formats::BUFFER_BYTES;
use crate::formats::npy::{NpyFile, NpyReader};
use crate::ops::kernel::{PAD, try_for_each, workers};
use crate::size::FLOAT;

/// A block is so many positions of a cache line of channels.
const POSITIONS: usize = 2048;
/// Its rows are an odd number of cache lines apart.
const PITCH: usize = POSITIONS + PAD;
pub(crate) const BLOCK_BYTES: usize = PAD * PITCH * FLOAT;

/// Some slices of one sample of an array.
pub(crate) struct Slab<'a> {
    /// The sample's, channels last.
    pub(crate) shape: &'a [usize],
    pub(crate) layout: Layout,
    pub(crate) sample: usize,
    pub(crate) slices: Range<usize>,
}

/// What [`Slab::read`] holds for up to so many values.
pub(super) fn reading_bytes(shape: &[usize], layout: Layout, threads: usize) -> usize {
    let positions: usize = shape[..shape.len() - 1].iter().product();
    let each = BLOCK_BYTES + POSITIONS * size_of::<f64>();
    BUFFER_BYTES
        + if moves(shape, layout) { workers(threads, positions.div_ceil(POSITIONS)) * each } else { 0 }
}

fn moves(shape: &[usize], layout: Layout) -> bool {
    layout.moves_channels(shape.len()) && shape[shape.len() - 1] > 1
}

impl Slab<'_> {
    fn channels(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Where the slab starts in a file with channels last.
    fn start(&self) -> usize {
        (self.sample * self.shape[0] + self.slices.start) * self.shape[1..].iter().product::<usize>()
    }

    /// Where a channel of the slab starts in a file with channels first.
    fn channel_start(&self, channel: usize) -> usize {
        let plane: usize = self.shape[1..self.shape.len() - 1].iter().product();
        ((self.sample * self.channels() + channel) * self.shape[0] + self.slices.start) * plane
    }

    pub(super) fn read(&self, file: &NpyFile, reader: &mut NpyReader, values: &mut [f32]) -> Result<()> {
        if !moves(self.shape, self.layout) {
            return reader.read_row_major(self.start(), values);
        }
        let channels = self.channels();
        let pieces = values.chunks_mut(POSITIONS * channels).enumerate();
        try_for_each(
            pieces,
            || (file.reader().ok(), vec![0.0; PAD * PITCH]),
            |(reader, block), (piece, values)| {
                let reader = match reader {
                    Some(reader) => reader,
                    none => none.insert(file.reader()?),
                };
                for first in (0..channels).step_by(PAD) {
                    let lines = first..channels.min(first + PAD);
                    for (channel, row) in lines.clone().zip(block.chunks_mut(PITCH)) {
                        reader.read_row_major(
                            self.channel_start(channel) + piece * POSITIONS,
                            &mut row[..values.len() / channels],
                        )?;
                    }
                    for (position, values) in values.chunks_exact_mut(channels).enumerate() {
                        values[lines.clone()]
                            .iter_mut()
                            .zip(block.chunks(PITCH))
                            .for_each(|(value, row)| *value = row[position]);
                    }
                }
                Ok(())
            },
        )
    }

    /// Hands `write` runs of `values`, each with its first element's place in the file.
    pub(crate) fn write(
        &self,
        values: &[f32],
        mut write: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        if !moves(self.shape, self.layout) {
            return write(self.start(), values);
        }
        let (channels, mut block) = (self.channels(), vec![0.0; PAD * PITCH]);
        for (piece, values) in values.chunks(POSITIONS * channels).enumerate() {
            for first in (0..channels).step_by(PAD) {
                let lines = first..channels.min(first + PAD);
                for (position, values) in values.chunks_exact(channels).enumerate() {
                    values[lines.clone()]
                        .iter()
                        .zip(block.chunks_mut(PITCH))
                        .for_each(|(value, row)| row[position] = *value);
                }
                for (channel, row) in lines.zip(block.chunks(PITCH)) {
                    write(self.channel_start(channel) + piece * POSITIONS, &row[..values.len() / channels])?;
                }
            }
        }
        Ok(())
    }
}
