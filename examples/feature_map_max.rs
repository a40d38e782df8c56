//! The max of 100 feature maps of `[128, 256, 256]`, with gradients, without holding them.
//!
//!     cargo run --release --example feature_map_max

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::tensor::{Device, Distribution, Tensor};
use leanburn::memory::{CountingAllocator, Profiler};
use leanburn::ops::{recomputed_max, stream_max};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (device, profiler) = (Device::flex().autodiff(), Profiler::new()?);
    let conv = Conv2dConfig::new([3, 128], [3, 3]).init(&device);
    let views: Vec<Tensor<4>> =
        (0..100).map(|_| Tensor::random([1, 3, 258, 258], Distribution::Default, &device)).collect();

    // One map at a time going forward. Going back, Burn holds all their gradients at once.
    let streamed = stream_max(views.iter().map(|view| conv.forward(view.clone())))?.mean();
    println!("streamed: the mean of the max is {}", streamed.into_scalar::<f32>());

    // One map at a time in both directions, so the peak is the same for any number of them.
    for count in [10, 100] {
        let views = views.clone();
        let gradients = profiler.measure(&format!("{count} maps, forward and backward"), || {
            let map = move |conv: &Conv2d, index: usize| conv.forward(views[index].clone());
            recomputed_max(&conv, count, map).expect("the maps have one shape").mean().backward()
        });
        let size = conv.weight.grad(&gradients).expect("the weight made the maps").square().sum().sqrt();
        println!("{count} maps: the weight's gradient has the norm {}", size.into_scalar::<f32>());
    }
    println!("\nOne map is 32 MiB.\n{profiler}");
    Ok(())
}
