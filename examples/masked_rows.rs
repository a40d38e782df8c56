//! The max over those rows of `[300, 1024]` that a mask selects, without copying them.
//!
//!     cargo run --release --example masked_rows

use burn::tensor::{Device, Distribution, Tensor};
use leanburn::memory::{CountingAllocator, Profiler};
use leanburn::ops::masked_max;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (device, profiler) = (Device::flex().autodiff(), Profiler::new()?);
    // All negative: multiplying by the mask would wrongly make the max 0.
    let rows = Tensor::<2>::random([300, 1024], Distribution::Uniform(-2.0, -1.0), &device).require_grad();
    let chosen = Tensor::<1>::random([300], Distribution::Default, &device).greater_elem(0.5);

    let max = profiler.measure("forward", || masked_max(rows.clone(), chosen, 0))?;
    let gradients = profiler.measure("backward", || max.clone().sum().backward());
    let winners = rows.grad(&gradients).expect("the rows need a gradient").sum().into_scalar::<f32>();
    println!(
        "{:?}, at most {}; {winners} elements got a gradient",
        max.dims(),
        max.clone().max().into_scalar::<f32>()
    );
    println!("\nThe rows are 1.2 MiB.\n{profiler}");
    Ok(())
}
