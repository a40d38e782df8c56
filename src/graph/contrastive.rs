//! The contrastive loss (Chen, Kornblith, Norouzi and Hinton 2020): each view is to pick its partner out of the batch.

use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::activation::log_softmax;

use super::{Call, Cost, Loss};
use crate::memory::tape::{Op, Tape, Value};
use crate::ops::deferred::Deferred;
use crate::ops::point_mlp::small_linear;
use crate::size::{FLOAT, MIB};

/// Of one codeword for each sample. Samples `2i` and `2i + 1` are partners.
#[derive(Debug)]
pub(crate) struct Contrastive {
    pub(crate) temperature: f64,
}

/// The cosines between all `codewords`, with -2 on the diagonal.
pub(crate) fn similarities(codewords: Tensor<2>) -> Tensor<2> {
    let (views, device) = (codewords.dims()[0], codewords.device().without_autodiff());
    let unit = codewords.clone() / (codewords.square().sum_dim(1) + 1e-12).sqrt();
    small_linear(unit.clone(), unit.transpose(), Tensor::zeros([1, views], &device))
        - Tensor::eye(views, &device) * 3.0
}

/// Similarities and copies of the codewords: in the softmax, and going back through the product.
fn scratch_bytes(views: usize, width: usize) -> usize {
    (3 * views + 4 * width).max(views + 10 * width) * views * FLOAT + MIB
}

impl Loss for Contrastive {
    fn name(&self) -> &'static str {
        "contrast"
    }

    fn ties_samples(&self) -> bool {
        true
    }

    fn has_kernel(&self) -> bool {
        false
    }

    fn reference(&self, mut inputs: Vec<Tensor<5>>) -> [Tensor<1>; 2] {
        let codewords = inputs.remove(0).flatten::<2>(1, 4);
        let (views, device) = (codewords.dims()[0], codewords.device().without_autodiff());
        let partners: Vec<_> = (0..views as i32).map(|view| view ^ 1).collect();
        // Whatever the temperature, a view is no candidate for itself.
        let logits = similarities(codewords) / self.temperature - Tensor::eye(views, &device) * 1e4;
        let partners = Tensor::<1, _>::from_ints(&partners[..], &device).unsqueeze_dim(1);
        [-log_softmax(logits, 1).gather(1, partners).sum(), Tensor::full([1], views as f32, &device)]
    }

    fn dry_run(&self, tape: &mut Tape, inputs: Vec<Value>) -> Value {
        let backward_scratch = scratch_bytes(inputs[0].shape[0], inputs[0].width());
        tape.apply(self.name(), inputs, Op { shape: vec![1], backward_scratch, ..Op::default() })
    }

    fn with_gradient(
        &self,
        mut inputs: Vec<Deferred>,
        _: Range<usize>,
        _: &Call,
    ) -> ([Tensor<1>; 2], Tensor<5>) {
        let codewords = inputs.remove(0).raw.autodiff().require_grad();
        let [sum, weight] = self.reference(vec![codewords.clone()]);
        let gradient = codewords.grad_remove(&mut sum.backward()).expect("the loss depends on the codewords");
        ([sum.without_autodiff(), weight], gradient)
    }

    fn cost(&self, call: &Call) -> Cost {
        let (views, width) = (call.samples, call.inputs[0].channels());
        let arithmetic = 3.0 * (views * views) as f64 * width as f64;
        Cost {
            arithmetic,
            time: 3.0 * arithmetic + 30.0 * call.kernels.serial_sweep_time(views * views),
            scratch_bytes: scratch_bytes(views, width),
            ..Cost::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;
    use crate::testing::{assert_close, values};

    #[test]
    fn the_loss_is_the_cross_entropy_of_the_partner_among_the_others() {
        let codewords =
            Tensor::<2>::from_floats([[2.0, 0.0], [5.0, 0.0], [0.0, 1.0], [0.0, 3.0]], &Device::flex());
        let [sum, weight] =
            Contrastive { temperature: 0.5 }.reference(vec![codewords.reshape([4, 1, 1, 1, 2])]);
        assert_close(&values(sum / weight), &[(1.0 + 2.0 * (-2f32).exp()).ln()], 1e-6, "loss");
    }
}
