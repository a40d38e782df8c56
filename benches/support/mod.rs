//! What the benchmarks share. Each checks its answer at the size that it times.

use std::hint::black_box;
use std::time::Instant;

use burn::tensor::{Device, Tensor, TensorData};
use burn_flex::Flex;
use leanburn::memory::CountingAllocator;
use leanburn::ops::{Count, WindowOptions, window_count};
use rayon::prelude::*;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

pub fn seconds<T>(work: &mut impl FnMut() -> T) -> f64 {
    let start = Instant::now();
    black_box(work());
    start.elapsed().as_secs_f64()
}

/// The median, and in brackets the least and the most.
fn spread(mut figures: Vec<f64>, unit: &str) -> String {
    figures.sort_by(f64::total_cmp);
    format!(
        "{:9.3} {unit} ({:.3} to {:.3})",
        figures[figures.len() / 2],
        figures[0],
        figures[figures.len() - 1]
    )
}

/// Prints the time of `runs` runs, after one to warm up.
pub fn time<T>(name: &str, runs: usize, mut work: impl FnMut() -> T) {
    println!("{name:36}{}", spread((0..=runs).map(|_| 1e3 * seconds(&mut work)).skip(1).collect(), "ms"));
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

/// The floor for any kernel that must see all of `input`: every thread streaming through a share of it.
pub fn reading<const D: usize>(input: &[Tensor<D>]) -> impl FnMut() -> u32 + use<D> {
    let storage =
        |tensor: &Tensor<D>| tensor.clone().without_autodiff().try_into_primitive::<Flex>().unwrap();
    let input: Vec<_> = input.iter().map(storage).collect();
    move || {
        let pieces = input
            .par_iter()
            .flat_map(|tensor| bytemuck::cast_slice::<u8, u32>(tensor.bytes()).par_chunks(1 << 18));
        pieces.map(|words| words.iter().fold(0, |all, word| all | word)).reduce(|| 0, |a, b| a | b)
    }
}

/// As [`time`], and as a multiple of [`reading`]. The two take turns, since memory speed drifts on a shared machine.
pub fn time_in_reads<T, const D: usize>(name: &str, input: &[Tensor<D>], mut work: impl FnMut() -> T) {
    let mut read = reading(input);
    let pair = |_| {
        let (read, work) = (seconds(&mut read), seconds(&mut work));
        (1e3 * work, work / read)
    };
    let (times, ratios) = (0..=15).map(pair).skip(1).unzip();
    println!("{name:36}{}{}", spread(times, "ms"), spread(ratios, "reads"));
}

/// Fails on NaN.
pub fn assert_equal<const D: usize>(found: Tensor<D>, expected: Tensor<D>) {
    assert!(
        found.dims() == expected.dims() && found.equal(expected).all().into_scalar::<bool>(),
        "the answer is wrong"
    );
}

/// Against the definition, at both corners and at windows spread between them.
pub fn check_windows(mask: &Tensor<4>, side: usize, count: Count) {
    let (counts, last) = (
        window_count(mask.clone(), WindowOptions::new([side; 2]).with_count(count)).unwrap().float(),
        512 - side,
    );
    for (top, left) in (0..=16).map(|step| (step * last / 16, step * step * last / 256)) {
        let ones: Tensor<2> =
            mask.clone().narrow(2, top, side).narrow(3, left, side).sum_dim(3).sum_dim(2).flatten(1, 3);
        let expected = if count == Count::Ones { ones.sum() } else { ones.clamp_max(1.0).sum() };
        assert_equal(counts.clone().narrow(1, top, 1).narrow(2, left, 1).flatten(0, 2), expected);
    }
}
