//! Your own model on several processes, with the losses and weights that it has on one.
//!
//!     cargo build --release --features mpi --example ranks
//!     mpirun -n 3 target/release/examples/ranks

use burn::module::{Module, Param};
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::tensor::{Device, Tensor};
use leanburn::chunk::{BatchNorm, Chunks, Dropout, Error, Ranks};

const BATCH: usize = 50;

#[derive(Module, Debug)]
struct Net {
    linear: Linear,
    norm: BatchNorm,
    dropout: Dropout,
    /// Only the loss reads it.
    target: Param<Tensor<1>>,
}

fn main() -> Result<(), Error> {
    let (ranks, device) = (Ranks::join()?, Device::flex().autodiff());
    device.seed(ranks.rank() as u64);
    let mut net = ranks.broadcast(Net {
        linear: LinearConfig::new(6, 4).init(&device),
        norm: BatchNorm::new(4, &device),
        dropout: Dropout::new(0.2),
        target: Param::from_tensor(Tensor::from_floats([0.3], &device)),
    });
    let (chunks, mut optimizer) = (Chunks::new(BATCH, 8).across(&ranks), SgdConfig::new().init());
    for step in 1..=4 {
        let outcome = chunks.outputs(
            &net,
            // A rank is asked only for its own samples.
            |net, samples, pass| {
                let places = Tensor::arange(6 * samples.start as i64..6 * samples.end as i64, &device);
                let inputs = places.float().sqrt().sin().reshape([-1, 6]);
                Ok(net.dropout.forward(net.norm.forward(net.linear.forward(inputs), pass)?, pass))
            },
            // Every pair of samples is to be alike by `target`.
            |all| (all.clone().matmul(all.transpose()).tanh() - net.target.val().unsqueeze()).square().mean(),
        )?;
        if ranks.rank() == 0 {
            println!("step {step}: loss {:.6}", outcome.loss());
        }
        let gradients = outcome.finish(&net);
        net = optimizer.step(0.2, net, gradients);
    }
    ranks.finish();
    Ok(())
}
