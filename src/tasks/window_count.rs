//! `leanburn window-count`: the op, streaming from an `.npy` file.

use std::path::Path;
use std::time::Instant;

use burn::tensor::{Int, Tensor, TensorData};

use super::ArrayReport;
use super::bits::Bits;
use crate::config::Choice;
use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::element::Element;
use crate::formats::npy::{self, NpyFile, NpyReader};
use crate::ops::window_count::pack::{NonZero, WORD};
use crate::ops::window_count::slide::{self, Mask, Part};
use crate::ops::window_count::{Count, WindowOptions, Windows};
use crate::render::heat_map::HeatMap;
use crate::system::device::{self, Processor};
use crate::system::process;

/// In Fortran order, a pixel's channels are read this many words at a time.
const WORDS_OF_A_PIXEL: usize = 32;

/// On a GPU at a time.
const GPU_VALUES: usize = 1 << 24;

impl Choice for Count {
    const ALL: &[Self] = &[Self::Channels, Self::Ones];

    fn name(self) -> &'static str {
        ["channels", "ones"][self as usize]
    }
}

pub(crate) struct Request<'a> {
    pub(crate) mask: &'a Path,
    pub(crate) window: WindowOptions,
    pub(crate) out: &'a Path,
    pub(crate) png: Option<&'a Path>,
    pub(crate) device: Processor,
}

/// `[N, C, H, W]` gives `[N, H', W']`. `[C, H, W]` and `[H, W]` give `[H', W']`.
pub(crate) fn window_count(request: &Request) -> Result<ArrayReport> {
    let (start, file) = (Instant::now(), NpyFile::open(request.mask)?);
    let refuse = |problem: &dyn std::fmt::Display| {
        Error::file(&file.path, format_args!("its shape is {:?}: {problem}", file.shape))
    };
    let full = match file.shape[..] {
        [height, width] => [1, 1, height, width],
        [channels, height, width] => [1, channels, height, width],
        [images, channels, height, width] => [images, channels, height, width],
        _ => return Err(refuse(&"expected [H, W], [C, H, W] or [N, C, H, W]")),
    };
    let windows = Windows::new(full, request.window).map_err(|error| refuse(&error))?;
    let [rows, columns] = windows.outputs();
    let shape = [windows.images, rows, columns][usize::from(file.shape.len() < 4)..].to_vec();

    let fortran_order = file.fortran_order && !request.device.is_gpu();
    let windows = if fortran_order { windows.in_fortran_order() } else { windows };
    let test = NonZero::new(file.element.size(), file.element.is_float(), file.is_swapped());
    let stored = Stored { file: &file, test, windows };
    process::check_available(slide::bytes(&stored, windows), "Use a smaller window, or split the mask.")?;

    let mut out = npy::create(request.out, Element::I64, &shape, fortran_order)?;
    let mut picture = request.png.map(|path| HeatMap::create(path, &shape, fortran_order)).transpose()?;
    let mut take = |counts: &[u64]| {
        picture.iter_mut().for_each(|picture| picture.add(counts.iter().map(|&count| count as f64)));
        out.append(bytemuck::cast_slice(counts))
    };
    match request.device {
        Processor::Cpu => slide::count(&stored, windows, take)?,
        gpu => {
            device::run(gpu, || (0..windows.images).try_for_each(on_gpu(&file, full, request, &mut take)?))?
        }
    }
    out.commit()?;
    ArrayReport::new(shape, start, request.out).with_picture(picture, request.png)
}

/// Hands `take` an image's counts. They add up over its channels, so only a few are on the device at a time.
fn on_gpu(
    file: &NpyFile,
    [_, channels, height, width]: [usize; 4],
    request: &Request,
    mut take: impl FnMut(&[u64]) -> Result<()>,
) -> Result<impl FnMut(usize) -> Result<()>> {
    let (bits, strides) = (Bits::read(file)?, [vec![0; 4 - file.shape.len()], file.strides()].concat());
    let (group, window, device) =
        ((GPU_VALUES / (height * width)).clamp(1, channels), request.window, request.device.device());
    let (bytes, facts) = (group * height * width * size_of::<i32>(), request.device.facts());
    if facts.and_then(|facts| facts.largest_buffer_bytes).is_some_and(|largest| bytes > largest) {
        return Err(Error::file(
            &file.path,
            "one channel is larger than the device's largest buffer; use --device cpu",
        ));
    }
    device::reserve(request.device, bytes);
    Ok(move |image: usize| {
        let mut totals = Vec::new();
        for first in (0..channels).step_by(group) {
            crate::system::interrupt::check()?;
            let shape = [1, group.min(channels - first), height, width];
            let rows = (0..shape[1] * height).map(|row| {
                image * strides[0] + (first + row / height) * strides[1] + row % height * strides[2]
            });
            let ones = rows.flat_map(|start| (0..width).map(move |column| (start, column)));
            let ones =
                ones.map(|(start, column)| i32::from(bits.is_set(start + column * strides[3]))).collect();
            let counts = crate::ops::window_count(
                Tensor::<4, Int>::from_data(TensorData::new(ones, shape), &device),
                window,
            );
            let counts = counts.expect("the window was checked").into_data();
            totals.resize(counts.num_elements(), 0);
            totals.iter_mut().zip(counts.iter::<u64>()).for_each(|(total, count)| *total += count);
        }
        take(&totals)
    })
}

struct Stored<'a> {
    file: &'a NpyFile,
    test: NonZero,
    windows: Windows,
}

#[derive(Default)]
struct Buffers {
    /// Of words, so that it is aligned for any element.
    read: Vec<u64>,
    halves: Vec<u32>,
}

impl<'a> Mask for Stored<'a> {
    type Error = Error;
    type Scratch = (Option<NpyReader<'a>>, Buffers);

    fn words_at_once(&self) -> usize {
        if self.file.fortran_order { WORDS_OF_A_PIXEL.div_ceil(self.windows.interleaved) } else { 1 }
    }

    fn pack(&self, (reader, buffers): &mut Self::Scratch, part: Part, words: &mut [u64]) -> Result<()> {
        let reader = match reader {
            Some(reader) => reader,
            None => reader.insert(self.file.reader()?),
        };
        if self.file.fortran_order {
            self.pack_pixels(reader, &mut buffers.read, part, words)
        } else {
            self.pack_planes(reader, buffers, part, words)
        }
    }
}

fn as_bytes(buffer: &mut Vec<u64>, len: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(len.div_ceil(size_of::<u64>())), 0);
    &mut bytemuck::cast_slice_mut(buffer)[..len]
}

impl Stored<'_> {
    fn pack_planes(
        &self,
        reader: &mut NpyReader,
        buffers: &mut Buffers,
        part: Part,
        words: &mut [u64],
    ) -> Result<()> {
        let plane = words.len() * self.test.size;
        self.test.pack_channels(
            part.channels.clone(),
            words,
            &mut buffers.halves,
            |channels, first_bit, halves| {
                let bytes = as_bytes(&mut buffers.read, channels.len() * plane);
                for (bytes, channel) in bytes.chunks_mut(plane).zip(channels) {
                    reader.read_bytes(self.windows.position(&part, channel), bytes)?;
                }
                self.test.pack_planes(&bytes.chunks(plane).collect::<Vec<_>>(), first_bit, halves);
                Ok(())
            },
        )
    }

    fn pack_pixels(
        &self,
        reader: &mut NpyReader,
        buffer: &mut Vec<u64>,
        part: Part,
        words: &mut [u64],
    ) -> Result<()> {
        let (Windows { interleaved: images, channels, .. }, size) = (self.windows, self.test.size);
        let (per_image, wanted) = (part.channels.len().div_ceil(WORD), part.channels.len() * images);
        // If all their channels are wanted, neighbouring pixels are read in one go.
        let together =
            if part.channels.len() == channels { (4 * BUFFER_BYTES).div_ceil(wanted * size) } else { 1 };
        for (words, first) in
            words.chunks_mut(together * images * per_image).zip(part.pixels.step_by(together))
        {
            let bytes = as_bytes(buffer, words.len() / (images * per_image) * wanted * size);
            reader.read_bytes((first * channels + part.channels.start) * images, bytes)?;
            for (words, pixel) in words.chunks_mut(images * per_image).zip(bytes.chunks(wanted * size)) {
                for (image, words) in words.chunks_mut(per_image).enumerate() {
                    self.test.pack_pixel(&pixel[image * size..], images, words);
                }
            }
        }
        Ok(())
    }
}
