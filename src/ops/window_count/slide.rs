//! The counting itself, on packed words from a tensor or a file.
//!
//! It goes through an image in bands of rows, and through a band in slabs of channels, so that its memory
//! depends on neither the height nor the channels.

use std::iter::repeat_with;
use std::ops::{Range, RangeInclusive};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::pack::WORD;
use super::{Count, Windows};
use crate::ops::kernel::{Isa, dispatch, for_each, try_for_each};
use crate::size::MIB;

/// Packed words of a band, unless two windows are taller.
const BAND_BYTES: usize = 16 * MIB;
/// Words that a thread packs at a time. Long pieces are read fastest; short ones serve more threads.
const PIECE: RangeInclusive<usize> = 4 * 1024..=64 * 1024;

pub(crate) trait Mask: Sync {
    type Error: Send;
    /// One for each thread.
    type Scratch: Default + Send;

    /// How many words of a pixel to pack at once: more than one where a pixel's channels lie together.
    fn words_at_once(&self) -> usize {
        1
    }

    /// Overwrites `words`, which is `[pixels, interleaved, channels / 64]`.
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
    /// Slabs worked on at once. With two, threads that wait for the end of one phase find work in the other slab.
    in_flight: usize,
}

impl Bands {
    fn new(windows: Windows, words_at_once: usize) -> Self {
        let slab = windows.channels.min(words_at_once * WORD);
        let row_words = windows.image[1] * windows.interleaved * slab.div_ceil(WORD);
        let tallest =
            (BAND_BYTES / size_of::<u64>() / row_words).max(2 * windows.size[0]).min(windows.image[0]);
        let in_flight = windows.channels.div_ceil(slab).min(rayon::current_num_threads()).min(2);
        Self { slab, row_words, in_flight, band: (tallest - windows.size[0]) / windows.stride[0] + 1 }
    }
}

/// About what [`count`] holds for each slab in flight: the packed rows, as much again for ones or for the
/// threads, and the counts.
pub(crate) fn bytes(mask: &impl Mask, windows: Windows) -> usize {
    let Bands { row_words, band, in_flight, .. } = Bands::new(windows, mask.words_at_once());
    let rows = (band - 1) * windows.stride[0] + windows.size[0];
    in_flight * (2 * rows * row_words + band * windows.outputs()[1] * windows.interleaved) * size_of::<u64>()
}

/// Hands `emit` the counts in row-major order, some whole rows of one image at a time.
pub(crate) fn count<M: Mask>(
    mask: &M,
    windows: Windows,
    mut emit: impl FnMut(&[u64]) -> Result<(), M::Error>,
) -> Result<(), M::Error> {
    let Windows { image: [_, width], size: [height, _], stride: [stride, _], interleaved, .. } = windows;
    let (isa, [rows, columns]) = (Isa::current(), windows.outputs());
    let Bands { slab, band, in_flight, .. } = Bands::new(windows, mask.words_at_once());
    let (mut tallies, mut counts) = (vec![Tally::default(); in_flight], Vec::new());

    for (image, first_row) in
        (0..windows.images).flat_map(|image| (0..rows).step_by(band).map(move |row| (image, row)))
    {
        let (band, first_pixel) = (band.min(rows - first_row), first_row * stride * width);
        let pixels = first_pixel..first_pixel + ((band - 1) * stride + height) * width;
        let (outputs, next_channel) = (band * columns * interleaved, AtomicUsize::new(0));
        try_for_each(
            tallies.iter_mut(),
            || (),
            |(), tally| {
                tally.sums.clear();
                tally.sums.resize(
                    if windows.count == Count::Ones { pixels.len() * interleaved } else { outputs },
                    0,
                );
                let firsts = repeat_with(|| next_channel.fetch_add(slab, Ordering::Relaxed));
                firsts.take_while(|&first| first < windows.channels).try_for_each(|first| {
                    let channels = first..windows.channels.min(first + slab);
                    tally.add(isa, mask, windows, Part { image, channels, pixels: pixels.clone() })
                })
            },
        )?;
        let (Tally { sums, .. }, others) = tallies.split_first_mut().expect("a mask has a channel");
        for other in others {
            sums.iter_mut().zip(&other.sums).for_each(|(sum, other)| *sum += other);
        }
        if windows.count == Count::Ones {
            counts.resize(outputs, 0);
            box_sums(windows, sums, &mut counts);
        }
        emit(if windows.count == Count::Ones { &counts } else { sums })?;
    }
    Ok(())
}

/// Some of a band's slabs, summed.
#[derive(Clone, Default)]
struct Tally {
    /// The latest slab, packed.
    words: Vec<u64>,
    /// Channels for each window, or ones for each pixel.
    sums: Vec<u64>,
}

impl Tally {
    fn add<M: Mask>(&mut self, isa: Isa, mask: &M, windows: Windows, slab: Part) -> Result<(), M::Error> {
        let per_image = slab.channels.len().div_ceil(WORD);
        let per_pixel = windows.interleaved * per_image;
        self.words.resize(slab.pixels.len() * per_pixel, 0);
        let share = self.words.len() / rayon::current_num_threads();
        let piece = share.clamp(*PIECE.start(), *PIECE.end()).div_ceil(per_pixel);

        let mut ones =
            (windows.count == Count::Ones).then(|| self.sums.chunks_mut(piece * windows.interleaved));
        let pieces = self.words.chunks_mut(piece * per_pixel).zip(slab.pixels.clone().step_by(piece));
        let pieces = pieces.map(|piece| (piece, ones.as_mut().and_then(Iterator::next)));
        try_for_each(pieces, M::Scratch::default, |scratch, ((words, start), ones)| {
            let pixels = start..start + words.len() / per_pixel;
            mask.pack(scratch, Part { image: slab.image, channels: slab.channels.clone(), pixels }, words)?;
            if let Some(ones) = ones {
                dispatch!(isa, |_| (0..per_image)
                    .for_each(|word| add_bits((ones, 1), (&words[word..], per_image))));
            }
            Ok(())
        })?;
        if windows.count == Count::Channels {
            add_channels(isa, windows, &self.words, per_pixel, &mut self.sums);
        }
        Ok(())
    }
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
    let scratch = || (vec![0; group * row_words], vec![0; row_words], vec![0; row_words]);
    for_each(
        counts.chunks_mut(group * columns).enumerate(),
        scratch,
        |(tall, running, spare), (index, counts)| {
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
                    let wide = slide_along(windows.size[1], per_pixel, tall, spare);
                    for word in 0..per_pixel {
                        let image = word * windows.interleaved / per_pixel;
                        add_bits(
                            (&mut counts[image..], windows.interleaved),
                            (&wide[word..], windows.stride[1] * per_pixel),
                        );
                    }
                }
            });
        },
    );
}

/// The OR of `size` pixels from each pixel of `row`, where that many follow. The reach doubles with each
/// pass: along a row van Herk's method is scalar, and slower than these few vector passes.
#[inline(always)]
fn slide_along<'a>(
    size: usize,
    per_pixel: usize,
    mut row: &'a mut [u64],
    mut spare: &'a mut [u64],
) -> &'a [u64] {
    let mut reach = 1;
    while reach < size {
        let shift = reach.min(size - reach);
        for ((wider, near), far) in spare.iter_mut().zip(&*row).zip(&row[shift * per_pixel..]) {
            *wider = near | far;
        }
        (row, spare, reach) = (spare, row, reach + shift);
    }
    row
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
