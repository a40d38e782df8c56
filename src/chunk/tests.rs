//! The engine on a model that is not the zoo's: a residual path, a norm called twice, a frozen layer.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::activation::{log_softmax, tanh};
use burn::tensor::{Device, Tensor, TensorData};
use proptest::prelude::*;

use super::*;
use crate::testing::{assert_close, relative_error, tracked, uniform, values};

const WIDTH: usize = 5;
const NORM_CALLS: usize = 3;

#[derive(Module, Debug)]
struct Toy {
    frozen: Param<Tensor<2>>,
    weights: Vec<Param<Tensor<2>>>,
    once: BatchNorm,
    twice: BatchNorm,
}

impl Toy {
    fn new() -> Self {
        let weight = |seed| Param::from_tensor(tracked(uniform(seed, WIDTH * WIDTH), [WIDTH, WIDTH]));
        let norm = || BatchNorm::new(WIDTH, 1e-5, &Device::flex().autodiff());
        Self {
            frozen: weight(0).set_require_grad(false),
            weights: vec![weight(1), weight(2)],
            once: norm(),
            twice: norm(),
        }
    }

    /// Later samples lie further out, so statistics taken per chunk are wrong.
    fn outputs(&self, samples: Range<usize>, pass: &mut Pass) -> Flow<Tensor<2>> {
        let shape = [samples.len(), WIDTH];
        let sample = |index: usize| {
            uniform(index as u64, WIDTH).into_iter().map(move |value| value + index as f32 / 4.0)
        };
        let input =
            Tensor::from_data(TensorData::new(samples.flat_map(sample).collect(), shape), &Device::flex());
        let mut hidden = self.once.forward(input.matmul(self.frozen.val()), pass)?;
        for weight in &self.weights {
            hidden = hidden.clone() + tanh(self.twice.forward(hidden.matmul(weight.val()), pass)?);
        }
        Ok(hidden)
    }

    fn share(&self, samples: Range<usize>, pass: &mut Pass) -> Flow<Tensor<1>> {
        Ok((self.outputs(samples, pass)? - 0.3).square().sum())
    }

    /// The loss, the gradients, and the running statistics after the outcome is applied.
    fn results(&self, outcome: &Outcome) -> [Vec<f64>; 3] {
        struct Results<'a>(&'a Outcome, [Vec<f64>; 3]);
        impl ModuleVisitor for Results<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                match self.0.gradients.of(param.id) {
                    Some(gradient) => self.1[1].extend(gradient),
                    None => self.1[2].extend(values(param.val()).into_iter().map(f64::from)),
                }
            }
        }
        outcome.update_running_statistics();
        let mut results = Results(outcome, [vec![outcome.loss], Vec::new(), Vec::new()]);
        self.visit(&mut results);
        results.1
    }
}

fn run(step: impl FnOnce(&Toy) -> Result<Outcome>) -> [Vec<f64>; 3] {
    let toy = Toy::new();
    toy.results(&step(&toy).unwrap())
}

fn assert_same(found: [Vec<f64>; 3], expected: [Vec<f64>; 3]) {
    for ((found, expected), what) in found.iter().zip(expected).zip(["loss", "gradients", "statistics"]) {
        assert_close(found, &expected, 2e-5, what);
    }
}

/// Every sample against every other, as in contrastive learning.
fn contrast(outputs: Tensor<2>) -> Tensor<1> {
    log_softmax(outputs.clone().matmul(outputs.transpose()) / 8.0, 1).mean().neg()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn shares_add_up_to_the_whole_batch(samples in 6..30usize, chunk in 1..32usize) {
        let found = run(|toy| by_shares(toy, Split::by_samples(samples, chunk), NORM_CALLS, Toy::share));
        assert_same(found, run(|toy| whole(toy, |toy, pass| toy.share(0..samples, pass))));
    }

    #[test]
    fn a_loss_over_all_outputs_equals_the_whole_batch(samples in 6..30usize, chunk in 1..32usize) {
        let found = run(|toy| by_outputs(toy, Split::by_samples(samples, chunk), NORM_CALLS, Toy::outputs, contrast));
        assert_same(found, run(|toy| whole(toy, |toy, pass| Ok(contrast(toy.outputs(0..samples, pass)?)))));
    }
}

#[test]
fn gradient_accumulation_fails_the_same_comparison() {
    let gradients =
        |samples: Range<usize>| run(|toy| whole(toy, |toy, pass| toy.share(samples, pass)))[1].clone();
    let accumulated: Vec<_> = gradients(0..8).iter().zip(gradients(8..16)).map(|(a, b)| a + b).collect();
    assert!(relative_error(&accumulated, &gradients(0..16)) > 0.05);
}

#[test]
fn running_statistics_follow_pytorch() {
    let norm = BatchNorm::new(1, 1e-5, &Device::flex().autodiff());
    let input = Tensor::<2>::from_floats([[1.0], [2.0], [6.0]], &Device::flex());
    let share = |norm: &BatchNorm, rows, pass: &mut Pass| {
        Ok(norm.forward(input.clone().slice_dim(0, rows), pass)?.sum())
    };
    by_shares(&norm, Split::by_samples(3, 2), 1, share).unwrap().update_running_statistics();
    // Mean 3 and unbiased variance 7, a tenth of the way from 0 and 1, once.
    let expected = [1.0f32, 2.0, 6.0].map(|value| (value - 0.3) / (1.6f32 + 1e-5).sqrt());
    assert_close(
        &values(Pass::eval(|pass| norm.valid().forward(input, pass))),
        &expected,
        1e-6,
        "eval output",
    );
}
