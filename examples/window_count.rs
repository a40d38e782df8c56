//! For each 40x40 window of a sparse `[1, 1600, 512, 512]` mask, how many channels have a 1 in it.
//!
//!     cargo run --release --example window_count

use std::time::Instant;

use burn::tensor::{Bool, Device, Tensor, TensorData};
use leanburn::ops::{OpError, WindowOptions, window_count};

fn main() -> Result<(), OpError> {
    let shape = [1, 1600, 512, 512];
    // About one in a thousand.
    let flags = (0..shape.iter().product::<usize>()).map(|index| index % 1009 == 0).collect();
    let mask = Tensor::<4, Bool>::from_data(TensorData::new(flags, shape), &Device::flex());

    let start = Instant::now();
    let counts = window_count(mask, WindowOptions::new([40, 40]))?;
    println!("{:?} in {:.3} s", counts.dims(), start.elapsed().as_secs_f64());
    println!(
        "from {} to {} channels a window",
        counts.clone().min().into_scalar::<i32>(),
        counts.max().into_scalar::<i32>()
    );
    Ok(())
}
