//! The window count of a tensor in memory.
//!
//!     cargo bench --bench window_count

mod support;

use leanburn::ops::{Count, WindowOptions, window_count};
use support::{check_windows, filled, time, time_in_reads};

fn main() {
    for (channels, one_in) in [(160, 1000), (1600, 1000), (1600, 2)] {
        println!("float32 [1, {channels}, 512, 512], 1 in {one_in} set");
        let mask = filled(0, [1, channels, 512, 512], |draw| f32::from(draw * (one_in as f32) < 1.0));
        for (side, count) in
            [(40, Count::Channels), (11, Count::Channels), (101, Count::Channels), (40, Count::Ones)]
        {
            check_windows(&mask, side, count);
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
