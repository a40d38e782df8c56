//! The counting itself, on packed words from a tensor or a file.
//!
//! It goes through an image in bands of rows, and through a band in slabs of channels, so that its memory
//! depends on neither the height nor the channels.

use std::ops::Range;

use super::pack::WORD;
use super::{Count, Windows};
use crate::ops::kernel::{Isa, dispatch, for_each, try_for_each};
use crate::size::MIB;

/// Packed words of a band, unless two windows are taller.
const BAND_BYTES: usize = 16 * MIB;
/// Words that a thread packs at a time.
pub(crate) const PIECE: usize = 8 * 1024;

pub(crate) trait Mask: Sync {
    type Error: Send;
    /// One for each thread.
    type Scratch: Send;

    fn scratch(&self) -> Self::Scratch;

    /// How many words of a pixel to pack at once: more than one where a pixel's channels lie together.
    fn words_at_once(&self) -> usize {
        1
    }

    /// Sets the bits of `words`, which is `[pixels, interleaved, channels / 64]` and zero.
    fn pack(&self, scratch: &mut Self::Scratch, part: Part, words: &mut [u64]) -> Result<(), Self::Error>;
}

pub(crate) struct Part {
    pub(crate) image: usize,
    pub(crate) channels: Range<usize>,
    /// In row-major order.
    pub(crate) pixels: Range<usize>,
}

/// How the work is divided.
struct Bands {
    /// Channels that are packed at once.
    slab: usize,
    /// Words of a row of pixels.
    row_words: usize,
    /// Rows of output.
    band: usize,
}

impl Bands {
    fn new(windows: Windows, words_at_once: usize) -> Self {
        let slab = windows.channels.min(words_at_once * WORD);
        let row_words = windows.image[1] * windows.interleaved * slab.div_ceil(WORD);
        let tallest =
            (BAND_BYTES / size_of::<u64>() / row_words).max(2 * windows.size[0]).min(windows.image[0]);
        Self { slab, row_words, band: (tallest - windows.size[0]) / windows.stride[0] + 1 }
    }
}

/// About what [`count`] holds: the packed rows, as much again for ones or for the threads, and the counts.
pub(crate) fn bytes(mask: &impl Mask, windows: Windows) -> usize {
    let Bands { row_words, band, .. } = Bands::new(windows, mask.words_at_once());
    let rows = (band - 1) * windows.stride[0] + windows.size[0];
    (2 * rows * row_words + band * windows.outputs()[1] * windows.interleaved) * size_of::<u64>()
}

/// Hands `emit` the counts in row-major order, some whole rows of one image at a time.
pub(crate) fn count<M: Mask>(
    mask: &M,
    windows: Windows,
    mut emit: impl FnMut(&[u64]) -> Result<(), M::Error>,
) -> Result<(), M::Error> {
    let Windows { image: [_, width], size: [height, _], stride: [stride, _], interleaved, .. } = windows;
    let (isa, [rows, columns], Bands { slab, band, .. }) =
        (Isa::current(), windows.outputs(), Bands::new(windows, mask.words_at_once()));
    let (mut words, mut ones, mut counts) = (Vec::new(), Vec::new(), Vec::new());
    let zero = |values: &mut Vec<u64>, len: usize| {
        values.clear();
        values.resize(len, 0);
    };

    for (image, first_row) in
        (0..windows.images).flat_map(|image| (0..rows).step_by(band).map(move |row| (image, row)))
    {
        let band = band.min(rows - first_row);
        let (first_pixel, pixels) = (first_row * stride * width, ((band - 1) * stride + height) * width);
        zero(&mut counts, band * columns * interleaved);
        zero(&mut ones, if windows.count == Count::Ones { pixels * interleaved } else { 0 });
        for first in (0..windows.channels).step_by(slab) {
            let channels = first..windows.channels.min(first + slab);
            let per_image = channels.len().div_ceil(WORD);
            let (per_pixel, piece) = (interleaved * per_image, PIECE.div_ceil(interleaved * per_image));
            words.resize(pixels * per_pixel, 0);
            let mut sums = ones.chunks_mut(piece * interleaved);
            let pieces = words
                .chunks_mut(piece * per_pixel)
                .enumerate()
                .map(|(index, words)| (index, words, sums.next()));
            try_for_each(
                pieces,
                || mask.scratch(),
                |scratch, (index, words, sums)| {
                    let start = first_pixel + index * piece;
                    words.fill(0);
                    mask.pack(
                        scratch,
                        Part {
                            image,
                            channels: channels.clone(),
                            pixels: start..start + words.len() / per_pixel,
                        },
                        words,
                    )?;
                    if let Some(sums) = sums {
                        dispatch!(isa, |_| (0..per_image)
                            .for_each(|word| add_bits((sums, 1), (&words[word..], per_image))));
                    }
                    Ok(())
                },
            )?;
            if windows.count == Count::Channels {
                add_channels(isa, windows, &words, per_pixel, &mut counts);
            }
        }
        if windows.count == Count::Ones {
            box_sums(windows, &mut ones, &mut counts);
        }
        emit(&counts)?;
    }
    Ok(())
}

/// Adds the set bits of words to sums. Each comes with its step.
#[inline(always)]
fn add_bits(sums: (&mut [u64], usize), words: (&[u64], usize)) {
    let add = |(sum, word): (&mut u64, &u64)| *sum += u64::from(word.count_ones());
    match (sums.1, words.1) {
        (1, 1) => sums.0.iter_mut().zip(words.0).for_each(add),
        _ => sums.0.iter_mut().step_by(sums.1).zip(words.0.iter().step_by(words.1)).for_each(add),
    }
}

#[inline(always)]
fn or_into(sum: &mut [u64], words: &[u64]) {
    for (sum, word) in sum.iter_mut().zip(words) {
        *sum |= word;
    }
}

/// Van Herk's method down the rows. The windows that start within one window's height all contain the
/// row above a common pivot, so each is an OR upwards from the pivot and an OR downwards from it.
fn add_channels(isa: Isa, windows: Windows, words: &[u64], per_pixel: usize, counts: &mut [u64]) {
    let (Windows { image: [_, width], size: [height, _], stride: [stride, _], .. }, columns) =
        (windows, windows.outputs()[1] * windows.interleaved);
    let (row_words, group) = (width * per_pixel, height.div_ceil(stride).min(counts.len() / columns));
    let scratch = || (vec![0; group * row_words], vec![0; row_words], vec![0; width]);
    for_each(
        counts.chunks_mut(group * columns).enumerate(),
        scratch,
        |(tall, running, wide), (index, counts)| {
            let (outputs, top) = (counts.len() / columns, index * group * stride);
            let row = |row: usize| &words[(top + row) * row_words..][..row_words];
            dispatch!(isa, |_| {
                running.fill(0);
                for above in (0..height).rev() {
                    or_into(running, row(above));
                    if above % stride == 0 && above / stride < outputs {
                        tall[above / stride * row_words..][..row_words].copy_from_slice(running);
                    }
                }
                running.fill(0);
                for (output, (tall, counts)) in
                    tall.chunks_mut(row_words).zip(counts.chunks_mut(columns)).enumerate()
                {
                    for below in output.saturating_sub(1) * stride..output * stride {
                        or_into(running, row(height + below));
                    }
                    or_into(tall, running);
                    for word in 0..per_pixel {
                        slide_along(windows.size[1], &tall[word..], per_pixel, wide);
                        let image = word * windows.interleaved / per_pixel;
                        add_bits((&mut counts[image..], windows.interleaved), (wide, windows.stride[1]));
                    }
                }
            });
        },
    );
}

/// The same along a row, which is every `step`th word: `wide[x]` becomes the OR of `size` words from `x`.
#[inline(always)]
fn slide_along(size: usize, row: &[u64], step: usize, wide: &mut [u64]) {
    let starts = wide.len() - size + 1;
    for block in (0..starts).step_by(size) {
        let mut running = 0;
        for column in (block..block + size).rev() {
            running |= row[column * step];
            wide[column] = running;
        }
        running = 0;
        for column in block + 1..starts.min(block + size) {
            running |= row[(column + size - 1) * step];
            wide[column] |= running;
        }
    }
}

/// Turns `ones` into its summed-area table, and reads each window's sum from four corners.
fn box_sums(windows: Windows, ones: &mut [u64], counts: &mut [u64]) {
    let Windows { image: [_, width], size, stride, interleaved, .. } = windows;
    let mut above: &[u64] = &vec![0; width * interleaved];
    for row in ones.chunks_mut(width * interleaved) {
        (interleaved..row.len()).for_each(|index| row[index] += row[index - interleaved]);
        row.iter_mut().zip(above).for_each(|(value, above)| *value += above);
        above = row;
    }
    for (row, counts) in counts.chunks_mut(windows.outputs()[1] * interleaved).enumerate() {
        for (column, counts) in counts.chunks_mut(interleaved).enumerate() {
            let (top, left) = (row * stride[0], column * stride[1]);
            let (bottom, right) = (top + size[0], left + size[1]);
            for (image, count) in counts.iter_mut().enumerate() {
                let before = |row: usize, column: usize| match row * column {
                    0 => 0,
                    _ => ones[((row - 1) * width + column - 1) * interleaved + image],
                };
                *count =
                    before(bottom, right) + before(top, left) - before(top, right) - before(bottom, left);
            }
        }
    }
}
