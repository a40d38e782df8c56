//! One step of an optimiser on one parameter, with every factor worked out.

use burn::tensor::Tensor;
use burn_flex::Flex;

use super::kernel::{Dense, RUN, filled, for_each, overwrite, to_flex};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Descent {
    /// What clipping multiplies the gradient by.
    pub(crate) scale: f64,
    /// Weight decay that joins the gradient, and the factor of the kind that does not.
    pub(crate) coupled: f32,
    pub(crate) shrink: f32,
    pub(crate) rate: f32,
    pub(crate) momentum: Momentum,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Momentum {
    None,
    Sgd { momentum: f32, intake: f32, nesterov: bool },
    Adam { first_intake: f32, second_decay: f32, second_intake: f32, unbias: f32, eps: f32, amsgrad: bool },
}

impl Descent {
    /// The new values, and the new state in the place of the old: each of the rule's buffers, one after another.
    pub(crate) fn on_flex(&self, values: Tensor<1>, gradient: &[f64], state: Tensor<1>) -> [Tensor<1>; 2] {
        let ([old, state], len) = ([values, state].map(on_flex), gradient.len());
        let (old, mut values) = (Dense::<f32>::new(old), filled(0.0, len));
        let state = overwrite(state, |state| {
            let mut buffers: Vec<_> =
                state.chunks_exact_mut(len).map(|buffer| buffer.chunks_mut(RUN)).collect();
            let runs = values.chunks_mut(RUN).zip(old.chunks(RUN).zip(gradient.chunks(RUN))).map(|run| {
                (
                    run,
                    [0, 1, 2]
                        .map(|index| buffers.get_mut(index).and_then(Iterator::next).unwrap_or_default()),
                )
            });
            for_each(
                runs,
                || (),
                |(), ((values, (old, gradient)), state)| {
                    values.copy_from_slice(old);
                    self.apply(values, gradient, state);
                },
            );
        });
        [to_flex(values, [len]), state].map(Tensor::from_primitive::<Flex>)
    }

    /// `state` is each of the rule's buffers.
    fn apply(&self, values: &mut [f32], gradient: &[f64], [means, squares, highest]: [&mut [f32]; 3]) {
        let Self { scale, coupled, shrink, rate, momentum } = *self;
        let decayed = values.iter_mut().zip(gradient);
        let decayed = decayed.map(|(value, &gradient)| ((gradient * scale) as f32 + coupled * *value, value));
        match momentum {
            Momentum::None => decayed.for_each(|(gradient, value)| *value -= rate * gradient),
            Momentum::Sgd { momentum, intake, nesterov } => {
                for ((gradient, value), velocity) in decayed.zip(means) {
                    *velocity = flushed(momentum * *velocity + intake * gradient);
                    *value -= rate * if nesterov { gradient + momentum * *velocity } else { *velocity };
                }
            }
            Momentum::Adam { first_intake, second_decay, second_intake, unbias, eps, amsgrad } => {
                for (((gradient, _), mean), square) in decayed.zip(&mut *means).zip(&mut *squares) {
                    *mean = flushed(*mean + first_intake * (gradient - *mean));
                    *square = flushed(second_decay * *square + second_intake * gradient * gradient);
                }
                highest
                    .iter_mut()
                    .zip(&*squares)
                    .for_each(|(highest, square)| *highest = highest.max(*square));
                for ((value, mean), square) in
                    values.iter_mut().zip(means).zip(if amsgrad { highest } else { squares })
                {
                    *value = *value * shrink - rate * *mean / (square.sqrt() * unbias + eps);
                }
            }
        }
    }
}

fn on_flex(tensor: Tensor<1>) -> burn_flex::FlexTensor {
    tensor.try_into_primitive::<Flex>().expect("the tensor is on the CPU")
}

/// The place of one of these tensors that holds a value that is not finite.
pub(crate) fn find_non_finite(tensors: Vec<Tensor<1>>) -> Option<usize> {
    #[cfg(feature = "gpu")]
    if super::is_on_gpu(&tensors.first()?.device()) {
        return super::gpu::update::find_non_finite(tensors);
    }
    tensors.into_iter().position(|tensor| !all_finite(&Dense::new(on_flex(tensor))))
}

pub(crate) fn all_finite(values: &[f32]) -> bool {
    // `fold` vectorises; `all` does not.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// The state of a dead unit decays into subnormal numbers, which are a hundred times slower on some processors.
fn flushed(value: f32) -> f32 {
    if value.abs() < 1e-35 { 0.0 } else { value }
}
