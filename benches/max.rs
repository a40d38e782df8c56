//! The max ops beside what Burn offers.
//!
//!     cargo bench --bench max

#[expect(dead_code, reason = "it serves the other benchmarks too")]
mod support;

use burn::tensor::Tensor;
use burn::tensor::module::max_pool2d;
use burn::tensor::ops::MaxPoolOptions;
use leanburn::memory::Profiler;
use leanburn::ops::{list_max, masked_max, sliding_max, stream_max};
use support::{assert_equal, filled, time, time_in_reads};

fn main() {
    many_maps();
    masked_rows();
    sliding();
}

fn many_maps() {
    println!("100 maps of [128, 256, 256] that need gradients, forward");
    let maps: Vec<_> = (0..100)
        .map(|seed| filled(seed, [128, 256, 256], |draw| draw - 2.0).autodiff().require_grad())
        .collect();
    let expected = maps.iter().map(|map| map.clone().without_autodiff()).reduce(Tensor::max_pair).unwrap();
    let profiler = Profiler::new().unwrap();
    assert_equal(
        profiler.measure("list_max", || list_max(&maps).unwrap()).without_autodiff(),
        expected.clone(),
    );
    assert_equal(
        profiler.measure("stream_max", || stream_max(maps.iter().cloned()).unwrap()).without_autodiff(),
        expected,
    );
    time_in_reads("list_max", &maps, || list_max(&maps));
    time_in_reads("stream_max", &maps, || stream_max(maps.iter().cloned()));
    println!("{profiler}");
}

fn masked_rows() {
    println!("\nhalf the rows of [300, 1024]");
    let (rows, mask) =
        (filled(0, [300, 1024], |draw| draw - 2.0), filled(1, [300, 1], |draw| draw).greater_elem(0.5));
    let filling =
        || rows.clone().mask_fill(mask.clone().bool_not().expand([300, 1024]), f32::NEG_INFINITY).max_dim(0);
    assert_equal(masked_max(rows.clone(), mask.clone(), 0).unwrap(), filling());
    time("masked_max", 101, || masked_max(rows.clone(), mask.clone(), 0));
    time("Burn's mask_fill and max_dim", 101, filling);
}

fn sliding() {
    println!("\nsliding over [1, 16, 512, 512]");
    let image = filled(0, [1, 16, 512, 512], |draw| draw - 2.0);
    for (side, stride) in [(2, 2), (3, 1), (11, 1), (40, 1), (101, 1)] {
        let options = MaxPoolOptions::new([side; 2]).with_stride([stride; 2]);
        let pool = |size| max_pool2d(image.clone(), MaxPoolOptions::new(size).with_stride([stride, 1]));
        let by_axes = max_pool2d(pool([side, 1]), MaxPoolOptions::new([1, side]).with_stride([1, stride]));
        assert_equal(sliding_max(image.clone(), options.clone()).unwrap(), by_axes);
        time(&format!("sliding_max, {side}x{side}, stride {stride}"), 21, || {
            sliding_max(image.clone(), options.clone())
        });
        if side <= 40 {
            time("  Burn's max_pool2d", 3, || max_pool2d(image.clone(), options.clone()));
        }
    }
}
