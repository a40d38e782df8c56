//! The window count on a GPU. Channels are packed 32 to a word, a few words at a time, and the mask is read once.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{BoolDType, DType};
use cubecl::prelude::*;

use super::{Count, WindowCountOps, Windows};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch};

const BITS: usize = 32;
/// Of each pixel, at a time.
const WORDS: usize = 8;

impl WindowCountOps for Cube {
    fn count_in_floats(mask: CubeTensor, windows: Windows) -> CubeTensor {
        match mask.dtype {
            // By its bits, since a device may flush a subnormal number to zero.
            DType::F32 => count(mask.dense(), DType::U32, true, windows),
            DType::F64 => {
                Self::count_in_booleans(Self::float_not_equal_elem(mask, 0.0.into(), BoolDType::U32), windows)
            }
            _ => Self::count_in_floats(mask.floats(), windows),
        }
    }

    fn count_in_integers(mask: CubeTensor, windows: Windows) -> CubeTensor {
        count(mask.clone().dense(), mask.dtype(), false, windows)
    }

    fn count_in_booleans(mask: CubeTensor, windows: Windows) -> CubeTensor {
        let dtype = if mask.dtype.size() == 1 { DType::U8 } else { DType::U32 };
        count(mask.dense(), dtype, false, windows)
    }
}

/// `mask` is read as `dtype`.
fn count(mask: CubeTensor, dtype: DType, has_sign_bit: bool, windows: Windows) -> CubeTensor {
    let (Windows { images, channels, image: [height, width], .. }, [rows, columns]) =
        (windows, windows.outputs());
    let (counts, is_sum) = (mask.zeros(images * rows * columns, DType::I32), windows.count == Count::Ones);
    for first in (0..channels).step_by(WORDS * BITS) {
        let (words, pixels) = ((channels - first).div_ceil(BITS).min(WORDS), height * width);
        let mut planes = mask.empty([images * words * pixels], DType::U32);
        let part = PartLaunch::new(planes.len(), channels, first, words, pixels);
        launch!(pack[mask, planes.len()](mask.arg(), planes.arg(), part, has_sign_bit, dtype_to_storage_type(dtype)));
        let mut words = words;
        if is_sum {
            let ones = mask.zeros(images * pixels, DType::U32);
            launch!(add_bits[ones, ones.len()](planes.arg(), ones.arg(), ones.len(), words, pixels, true));
            (planes, words) = (ones, 1);
        }
        planes = slide(slide(planes, windows, 0, width, is_sum), windows, 1, 1, is_sum);
        launch!(add_bits[counts, counts.len()](planes.arg(), counts.arg(), counts.len(), words, rows * columns, !is_sum));
    }
    counts.shaped([images, rows, columns])
}

/// Along the middle axis of `[_, length, inner]`. An OR may overlap, so it takes two passes of the window's root.
fn slide(planes: CubeTensor, windows: Windows, axis: usize, inner: usize, is_sum: bool) -> CubeTensor {
    let (length, size) = (windows.image[axis], windows.size[axis]);
    let pass = |input: CubeTensor, length: usize, [outputs, stride, step, last]: [usize; 4]| {
        let output = input.empty([input.len() / length * outputs], DType::U32);
        let taps = TapsLaunch::new(output.len(), length, inner, outputs, stride, step, last);
        launch!(combine[output, output.len()](input.arg(), output.arg(), taps, is_sum));
        output
    };
    let run = if is_sum || size < 8 { 1 } else { size.isqrt() };
    let runs = if run > 1 { pass(planes, length, [length + 1 - run, 1, 1, run - 1]) } else { planes };
    pass(runs, length + 1 - run, [windows.outputs()[axis], windows.stride[axis], run, size - run])
}

/// The `words` of every image that start at the channel `first`.
#[derive(CubeLaunch, CubeType)]
struct Part {
    len: usize,
    channels: usize,
    first: usize,
    words: usize,
    pixels: usize,
}

/// From an output's first element to the `last` after it, `step` apart.
#[derive(CubeLaunch, CubeType)]
struct Taps {
    len: usize,
    length: usize,
    inner: usize,
    outputs: usize,
    stride: usize,
    step: usize,
    last: usize,
}

#[cube(launch)]
fn pack<T: Int>(
    mask: &[T],
    planes: &mut [u32],
    part: Part,
    #[comptime] has_sign_bit: bool,
    #[define(T)] _element: ElemType,
) {
    if ABSOLUTE_POS >= part.len {
        terminate!();
    }
    let plane = ABSOLUTE_POS / part.pixels;
    let first = part.first + plane % part.words * BITS;
    let start = (plane / part.words * part.channels + first) * part.pixels + ABSOLUTE_POS % part.pixels;
    let mut word = 0u32;
    for bit in 0..(part.channels - first).min(BITS) {
        let value = mask[start + bit * part.pixels];
        let is_set = if has_sign_bit { u32::cast_from(value) << 1 != 0 } else { value != T::from_int(0) };
        word |= u32::cast_from(is_set) << bit as u32;
    }
    planes[ABSOLUTE_POS] = word;
}

#[cube(launch)]
fn combine(input: &[u32], output: &mut [u32], taps: Taps, #[comptime] is_sum: bool) {
    if ABSOLUTE_POS >= taps.len {
        terminate!();
    }
    let row = ABSOLUTE_POS / taps.inner;
    let start = (row / taps.outputs * taps.length + row % taps.outputs * taps.stride) * taps.inner
        + ABSOLUTE_POS % taps.inner;
    let mut total = 0u32;
    for tap in 0..taps.last.div_ceil(taps.step) + 1 {
        let value = input[start + (tap * taps.step).min(taps.last) * taps.inner];
        total = if is_sum { total + value } else { total | value };
    }
    output[ABSOLUTE_POS] = total;
}

/// Adds `[images, words, pixels]` to `[images, pixels]`: each word's set bits, or the word itself.
#[cube(launch)]
fn add_bits(
    planes: &[u32],
    counts: &mut [u32],
    len: usize,
    words: usize,
    pixels: usize,
    #[comptime] are_bits: bool,
) {
    if ABSOLUTE_POS < len {
        let mut count = counts[ABSOLUTE_POS];
        for word in 0..words {
            let value = planes[(ABSOLUTE_POS / pixels * words + word) * pixels + ABSOLUTE_POS % pixels];
            count += if are_bits { value.count_ones() } else { value };
        }
        counts[ABSOLUTE_POS] = count;
    }
}
