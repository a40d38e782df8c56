//! What the benchmarks share. Each checks its answer at the size that it times.

use std::hint::black_box;
use std::time::Instant;

use burn::tensor::{Device, Tensor, TensorData};
use leanburn::memory::CountingAllocator;
use rayon::prelude::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Prints and returns the median of `runs` runs, after one to warm up.
pub fn time<T>(name: &str, runs: usize, mut work: impl FnMut() -> T) -> f64 {
    let mut once = |_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed().as_secs_f64()
    };
    let mut seconds: Vec<_> = (0..=runs).map(&mut once).skip(1).collect();
    seconds.sort_by(f64::total_cmp);
    let [least, median, most] = [0, runs / 2, runs - 1].map(|rank| 1e3 * seconds[rank]);
    println!("{name:64} {median:10.3} ms  ({least:.3} to {most:.3})");
    seconds[runs / 2]
}

/// `shape` filled with `value(draw)`, for draws that are uniform in 0..1.
pub fn filled<const D: usize>(seed: u64, shape: [usize; D], value: impl Fn(f32) -> f32 + Sync) -> Tensor<D> {
    let draw = |index: usize| {
        let bits = (index as u64 + (seed << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        value(((bits ^ (bits >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 24) as f32)
    };
    let values: Vec<_> = (0..shape.iter().product()).into_par_iter().map(draw).collect();
    Tensor::from_data(TensorData::new(values, shape), &Device::flex())
}

/// The floor for a kernel that must see all its input: every thread streams through a share of it.
pub fn time_one_read<const D: usize>(tensors: &[Tensor<D>]) -> f64 {
    let primitives: Vec<_> = tensors
        .iter()
        .map(|tensor| tensor.clone().without_autodiff().try_into_primitive::<burn_flex::Flex>().unwrap())
        .collect();
    let read = |words: &[u32]| words.iter().fold(0, |all, word| all | word);
    time("one read of the input", 9, || {
        primitives
            .par_iter()
            .flat_map(|tensor| bytemuck::cast_slice(tensor.bytes()).par_chunks(1 << 18))
            .map(read)
            .reduce(|| 0, |a, b| a | b)
    })
}

/// Fails on NaN.
pub fn assert_equal<const D: usize>(found: Tensor<D>, expected: Tensor<D>) {
    assert!(
        found.dims() == expected.dims() && found.equal(expected).all().into_scalar::<bool>(),
        "the answer is wrong"
    );
}
