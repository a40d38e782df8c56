//! One JSON line for `compare.py`: a kernel's times at the size of the comparison, or the machine's limits.
//!
//!     cargo bench --bench kernels -- stream-max|window-count|limits [cpu|cuda|wgpu]

#[expect(dead_code, reason = "it serves the other benchmarks too")]
mod support;

use burn::tensor::{Device, Tensor};
use leanburn::ops::{Count, WindowOptions, list_max, window_count};
use serde_json::json;
use support::{assert_equal, check_windows, filled, reading, seconds};

const RUNS: usize = 7;

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let name = arguments.get(1).map_or("cpu", String::as_str);
    let device = leanburn::device(name).unwrap_or_else(|error| panic!("{error}"));
    let times = match arguments.first().map_or("limits", String::as_str) {
        "stream-max" => stream_max(&device),
        "window-count" => count_windows(&device),
        "limits" => return println!("{}", json!({ "multiply_add_gflops": multiply_adds() })),
        other => panic!("there is no case {other}"),
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak =
        status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<usize>().ok());
    let (all, reads): (Vec<_>, Vec<_>) = times.into_iter().unzip();
    println!(
        "{}",
        json!({ "seconds": all, "read_seconds": reads, "peak_rss_bytes": peak.map(|size| size * 1024) })
    );
}

/// Each run's time, and on the CPU that of a plain read of the input just before it.
type Times = Vec<(f64, Option<f64>)>;

fn timed<T, const D: usize>(input: &[Tensor<D>], device: &Device, mut work: impl FnMut() -> T) -> Times {
    let mut read = (*device == Device::flex()).then(|| reading(input));
    let mut synchronised = || (work(), device.sync().unwrap());
    let pair = |_| {
        let read = read.as_mut().map(seconds);
        (seconds(&mut synchronised), read)
    };
    (0..=RUNS).map(pair).skip(1).collect()
}

fn stream_max(device: &Device) -> Times {
    let map =
        |seed| filled(seed, [128, 256, 256], |draw| draw - 2.0).to_device(device).autodiff().require_grad();
    let maps: Vec<_> = (0..100).map(map).collect();
    let expected = maps.iter().map(|map| map.clone().without_autodiff()).reduce(Tensor::max_pair).unwrap();
    assert_equal(list_max(&maps).unwrap().without_autodiff(), expected);
    timed(&maps, device, || list_max(&maps))
}

fn count_windows(device: &Device) -> Times {
    let mask = filled(0, [1, 1600, 512, 512], |draw| f32::from(draw < 1e-3)).to_device(device);
    check_windows(&mask, 40, Count::Channels);
    timed(std::slice::from_ref(&mask), device, || window_count(mask.clone(), WindowOptions::new([40, 40])))
}

/// What all threads reach on multiply-adds in registers, which no matmul can beat. The best of several tries.
fn multiply_adds() -> f64 {
    const TURNS: usize = 20_000_000;
    let once = |_| {
        let start = std::time::Instant::now();
        let done: usize = rayon::broadcast(|_| spin(TURNS)).into_iter().sum();
        2e-9 * done as f64 / start.elapsed().as_secs_f64()
    };
    (0..9).map(once).fold(0.0, f64::max)
}

/// Returns how many it did, with the instruction set that the kernels use.
fn spin(turns: usize) -> usize {
    /// Enough independent sums to hide the latency, and few enough for the registers.
    #[inline(always)]
    fn chains<const LANES: usize>(turns: usize) -> usize {
        let (mut sums, factor) = std::hint::black_box(([0.5f32; LANES], 0.999f32));
        for _ in 0..turns {
            sums = sums.map(|sum| sum.mul_add(factor, factor));
        }
        std::hint::black_box(sums).len() * turns
    }
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512(turns: usize) -> usize {
            use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};
            let (mut sums, factor) = std::hint::black_box(([_mm512_set1_ps(0.5); 12], _mm512_set1_ps(0.999)));
            for _ in 0..turns {
                for sum in &mut sums {
                    *sum = _mm512_fmadd_ps(*sum, factor, factor);
                }
            }
            16 * std::hint::black_box(sums).len() * turns
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2(turns: usize) -> usize {
            use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_set1_ps};
            let (mut sums, factor) = std::hint::black_box(([_mm256_set1_ps(0.5); 12], _mm256_set1_ps(0.999)));
            for _ in 0..turns {
                for sum in &mut sums {
                    *sum = _mm256_fmadd_ps(*sum, factor, factor);
                }
            }
            8 * std::hint::black_box(sums).len() * turns
        }
        if is_x86_feature_detected!("avx512f") && std::env::var("LEANBURN_ISA").as_deref() != Ok("avx2") {
            // SAFETY: it was just detected.
            return unsafe { avx512(turns) };
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: likewise.
            return unsafe { avx2(turns) };
        }
    }
    chains::<64>(turns)
}
