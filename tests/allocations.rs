//! What the ops allocate, by the profiler. One test, because the counts are the whole process's.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::tensor::{Bool, Device, Distribution, Tensor};
use leanburn::memory::{CountingAllocator, Measurement, Output, Profiler};
use leanburn::ops::{WindowOptions, list_max, masked_max, recomputed_max, stream_max, window_count};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const MAP: usize = 16 * 128 * 128 * 4;

fn measure<T: Output>(work: impl FnOnce() -> T) -> (T, Measurement) {
    let profiler = Profiler::new().unwrap();
    (profiler.measure("work", work), profiler.measurements().remove(0))
}

fn random<const D: usize>(shape: [usize; D]) -> Tensor<D> {
    Tensor::random(shape, Distribution::Default, &Device::flex().autodiff())
}

#[test]
fn ops_allocate_what_they_promise() {
    // With one thread, the peak inside Burn's convolution does not depend on scheduling.
    rayon::ThreadPoolBuilder::new().num_threads(1).build_global().unwrap();
    the_profiler_tells_output_retained_and_peak_apart();
    a_max_of_many_takes_under_two_maps();
    a_masked_max_copies_nothing();
    recomputing_takes_the_same_for_any_number_of_maps();
    a_window_count_takes_the_same_for_any_number_of_channels();
}

fn the_profiler_tells_output_retained_and_peak_apart() {
    let (profiler, mut kept) = (Profiler::new().unwrap(), Vec::new());
    profiler.measure("outer", || {
        drop(std::hint::black_box(vec![0u8; 5 * MAP]));
        profiler.measure("inner", || kept = vec![0u8; MAP]);
        random([MAP / 2])
    });
    profiler.measure("freeing", || drop(std::mem::take(&mut kept)));
    let in_maps = |bytes: f64| (bytes / MAP as f64).round() as i32;
    let row = |work: &Measurement| {
        (
            work.depth,
            [work.output_bytes as f64, work.retained_bytes as f64, work.peak_bytes as f64].map(in_maps),
        )
    };
    assert_eq!(
        profiler.measurements().iter().map(row).collect::<Vec<_>>(),
        [(0, [2, 3, 5]), (1, [0, 1, 1]), (0, [0, -1, 0])]
    );
}

fn a_max_of_many_takes_under_two_maps() {
    let maps: Vec<_> = (0..100).map(|_| random([16, 128, 128]).require_grad()).collect();
    for work in
        [measure(|| list_max(&maps).unwrap()).1, measure(|| stream_max(maps.iter().cloned()).unwrap()).1]
    {
        assert!((MAP..2 * MAP).contains(&work.peak_bytes), "{work:?}");
    }
    let (_, made_on_the_way) = measure(|| stream_max(maps.iter().map(|map| map.clone() + 1.0)).unwrap());
    assert!(made_on_the_way.peak_bytes < 3 * MAP, "{made_on_the_way:?}");
}

fn a_masked_max_copies_nothing() {
    let (rows, size) = (random([300, 1024]).require_grad(), 300 * 1024 * 4);
    let mask: Tensor<1, Bool> = random([300]).greater_elem(0.5);
    let (max, forward) = measure(|| masked_max(rows.clone(), mask.clone(), 0).unwrap());
    let (_, backward) = measure(|| max.sum().backward());
    let (_, transposed) =
        measure(|| masked_max(rows.clone().transpose(), mask.expand([1024, 300]), 1).unwrap());
    assert!(forward.peak_bytes.max(transposed.peak_bytes) < size / 20, "{forward:?} {transposed:?}");
    assert!((size..size + size / 20).contains(&(backward.peak_bytes + size / 100)), "{backward:?}");
}

fn recomputing_takes_the_same_for_any_number_of_maps() {
    let conv = Conv2dConfig::new([2, 16], [3, 3]).init(&Device::flex().autodiff());
    let peak = |count| {
        let image = random([1, 2, 130, 130]);
        let map = move |conv: &Conv2d, index| conv.forward(image.clone() + index as f32);
        measure(|| recomputed_max(&conv, count, map).unwrap().sum().backward()).1.peak_bytes as f64
    };
    // The first run leaves the matmul's buffers with the threads.
    let [_, few, many] = [10, 10, 100].map(peak);
    assert!((many / few - 1.0).abs() < 0.01, "{few} and {many}");
}

fn a_window_count_takes_the_same_for_any_number_of_channels() {
    let [few, many] = [128, 1280].map(|channels| {
        let mask = Tensor::<4>::ones([1, channels, 128, 128], &Device::flex());
        measure(|| window_count(mask.clone(), WindowOptions::new([9, 9])).unwrap()).1.peak_bytes
    });
    assert!(many < few + few / 10, "{few} and {many}");
}
