//! Gives a value that a kernel computed outside Burn's graph its place in that graph.
//!
//! A rule maps the flattened gradient of the value to that of an input. What its closure captures is
//! all that the op saves; if the input needs no gradient, it is dropped at once.

use std::fmt;
use std::sync::{Arc, OnceLock};

use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Backend, Dispatch, DispatchKindConversion, DispatchTensor, TensorMetadata, backend_extension,
};
use burn::tensor::{Shape, Tensor};
use burn_autodiff::Autodiff;
use burn_autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn_autodiff::grads::Gradients;
use burn_autodiff::ops::{Backward, Ops, unary};
use burn_flex::{Flex, FlexTensor};

use super::graph::{finish, primitive};

/// `value`, as a function of `input` whose gradient is `rule`.
pub(crate) fn with_gradient<const I: usize, const D: usize>(
    input: Tensor<I>,
    value: Tensor<D>,
    rule: impl Fn(Tensor<1>) -> Tensor<1> + Send + Sync + 'static,
) -> Tensor<D> {
    Tensor::from_dispatch(Dispatch::with_gradient(
        input.into_dispatch(),
        value.into_dispatch(),
        Rule(Arc::new(rule)),
    ))
}

/// A value with any number of inputs, which need not be alive together.
///
/// A node of Burn's graph has a fixed number of parents, `cat` aside. So each input leaves a one-element
/// token, and the value hangs from their concatenation. Going back, the value's rule runs first and
/// leaves a `T` for the inputs' rules.
pub(super) struct FanIn<T> {
    tokens: Vec<Tensor<1>>,
    shared: Arc<OnceLock<T>>,
}

impl<T: Send + Sync + 'static> FanIn<T> {
    pub(super) fn new() -> Self {
        Self { tokens: Vec::new(), shared: Arc::default() }
    }

    pub(super) fn add<const I: usize>(
        &mut self,
        input: Tensor<I>,
        rule: impl Fn(&T) -> Tensor<1> + Send + Sync + 'static,
    ) {
        let (token, shared) = (Tensor::zeros([1], &input.device().without_autodiff()), self.shared.clone());
        self.tokens.push(with_gradient(input, token, move |_| {
            rule(shared.get().expect("the value's rule runs first"))
        }));
    }

    pub(super) fn finish<const D: usize>(
        self,
        value: Tensor<D>,
        rule: impl Fn(Tensor<1>) -> T + Send + Sync + 'static,
    ) -> Tensor<D> {
        let Self { tokens, shared } = self;
        if tokens.is_empty() {
            return value;
        }
        let count = tokens.len();
        with_gradient(Tensor::cat(tokens, 0), value, move |gradient| {
            let zeros = Tensor::zeros([count], &gradient.device());
            shared.get_or_init(|| rule(gradient));
            zeros
        })
    }
}

#[derive(Clone)]
struct Rule(Arc<dyn Fn(Tensor<1>) -> Tensor<1> + Send + Sync>);

impl fmt::Debug for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Rule")
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "gpu"), Autodiff)]
trait CustomGradientOps: Backend {
    fn with_gradient(input: FloatTensor<Self>, value: FloatTensor<Self>, rule: Rule) -> FloatTensor<Self>;
}

impl CustomGradientOps for Flex {
    fn with_gradient(_: FlexTensor, value: FlexTensor, _: Rule) -> FlexTensor {
        value
    }
}

#[cfg(feature = "gpu")]
impl CustomGradientOps for super::gpu::Cube {
    fn with_gradient(_: FloatTensor<Self>, value: FloatTensor<Self>, _: Rule) -> FloatTensor<Self> {
        value
    }
}

#[derive(Debug)]
struct RuleBackward;

impl<B: Backend> Backward<B, 1> for RuleBackward
where
    DispatchTensor: DispatchKindConversion<B>,
{
    /// The rule, and the input's shape.
    type State = (Rule, Shape);

    fn backward(self, ops: Ops<Self::State, 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let (Rule(rule), shape) = ops.state;
        unary::<B, _>(ops.parents, ops.node, gradients, |gradient| {
            let flat = Shape::new([gradient.shape().num_elements()]);
            let found = rule(Tensor::from_primitive::<B>(B::float_reshape(gradient, flat)));
            B::float_reshape(primitive::<B, 1>(found), shape)
        });
    }
}

impl<B: Backend, C: CheckpointStrategy> CustomGradientOps for Autodiff<B, C>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    fn with_gradient(input: FloatTensor<Self>, value: FloatTensor<Self>, rule: Rule) -> FloatTensor<Self> {
        finish::<B, C, _, 1>(RuleBackward, [input.node()], (rule, input.shape()), value.into_primitive())
    }
}
