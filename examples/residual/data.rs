//! A toy task: which of four ways do the stripes of a noisy image run?

use std::ops::Range;

use burn::tensor::{Device, Int, Tensor, TensorData};

/// Upright, level, and the two diagonals.
pub const CLASSES: usize = 4;
const SIDE: usize = 16;

/// From -1 to 1.
fn noise(index: usize) -> f32 {
    ((index as f64 * 12.9898).sin() * 43_758.545_3).fract() as f32
}

/// Images `[samples, 1, 16, 16]` and their classes, made from their indices alone. They are sorted by
/// class in runs of 64, so a small part of a batch is unlike the whole.
pub fn load(samples: Range<usize>, device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
    let class = |sample: usize| sample / 64 % CLASSES;
    let pixel = |index: usize| {
        let (sample, y, x) = (index / SIDE / SIDE, index / SIDE % SIDE, index % SIDE);
        let along = [x, y, x + y, x + SIDE - y][class(sample)] as f32;
        (along + 3.0 * noise(sample)).sin() + 2.0 * noise(index)
    };
    let pixels = (samples.start * SIDE * SIDE..samples.end * SIDE * SIDE).map(pixel).collect();
    let images = Tensor::from_data(TensorData::new(pixels, [samples.len(), 1, SIDE, SIDE]), device);
    let classes: Vec<_> = samples.map(|sample| class(sample) as i32).collect();
    (images, Tensor::from_ints(&classes[..], device))
}
