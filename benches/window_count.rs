//! The window count of a tensor in memory. The peer is `reference/peer.py window-count --variant opencv`.
//!
//!     cargo bench --bench window_count

mod support;

use burn::tensor::Tensor;
use leanburn::ops::{Count, WindowOptions, window_count};
use support::{assert_equal, filled, time, time_in_reads};

fn main() {
    for (channels, one_in) in [(160, 1000), (1600, 1000), (1600, 2)] {
        println!("float32 [1, {channels}, 512, 512], 1 in {one_in} set");
        let mask = filled(0, [1, channels, 512, 512], |draw| f32::from(draw * (one_in as f32) < 1.0));
        for (side, count) in
            [(40, Count::Channels), (11, Count::Channels), (101, Count::Channels), (40, Count::Ones)]
        {
            check(&mask, side, count);
            let work = || window_count(mask.clone(), WindowOptions::new([side; 2]).with_count(count));
            time_in_reads(&format!("{count:?} in {side}x{side}"), std::slice::from_ref(&mask), work);
        }
        println!();
    }
    println!("a single 1 in [1, 1, 512, 512]");
    let mask = filled(0, [1, 1, 512, 512], |_| 0.0).slice_fill([0..1, 0..1, 256..257, 256..257], 1.0);
    for side in [11, 101] {
        let count = || window_count(mask.clone(), WindowOptions::new([side; 2])).unwrap();
        assert_eq!(count().sum().into_scalar::<i64>(), (side * side) as i64);
        time(&format!("Channels in {side}x{side}"), 101, count);
    }
}

/// Against the definition, at both corners and at windows spread between them.
fn check(mask: &Tensor<4>, side: usize, count: Count) {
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
