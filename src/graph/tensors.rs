//! A graph's state dictionary.

use std::sync::Arc;

use super::{Graph, Node};
use crate::random::Key;
use crate::size::FLOAT;

/// An entry of the state dictionary.
#[derive(Clone, Debug)]
pub(crate) struct TensorSpec {
    /// PyTorch's, such as `layer1.0.conv1.weight`.
    pub(crate) name: String,
    /// The other names of a tied tensor.
    pub(crate) aliases: Vec<String>,
    /// In PyTorch's layout. The tensor itself is flat.
    pub(crate) shape: Vec<usize>,
    pub(crate) role: Role,
    /// Of a parameter that is not trained.
    pub(crate) is_frozen: bool,
    pub(crate) init: Init,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Parameter,
    NormParameter,
    /// A running statistic, or any other tensor that is never trained.
    Buffer,
    /// `num_batches_tracked`.
    Counter,
}

#[derive(Clone, Debug)]
pub(crate) enum Init {
    Constant(f32),
    /// From `-bound` to `bound`. A layer's tensors have different streams of draws.
    Uniform {
        bound: f32,
        stream: usize,
    },
    Custom(Sampler),
}

/// Makes all values of a tensor from the key of the model's weights.
#[derive(Clone)]
pub(crate) struct Sampler(Arc<dyn Fn(Key) -> Vec<f32> + Send + Sync>);

impl std::fmt::Debug for Sampler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Sampler")
    }
}

impl Init {
    pub(crate) fn custom(values: impl Fn(Key) -> Vec<f32> + Send + Sync + 'static) -> Self {
        Self::Custom(Sampler(Arc::new(values)))
    }
}

impl TensorSpec {
    pub(crate) fn new(name: String, shape: Vec<usize>, role: Role, init: Init) -> Self {
        Self { name, aliases: Vec::new(), shape, role, is_frozen: false, init }
    }

    /// The module that holds it, or its own name if that is the model itself.
    pub(crate) fn layer(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(layer, _)| layer)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn is_trained(&self) -> bool {
        matches!(self.role, Role::Parameter | Role::NormParameter) && !self.is_frozen
    }

    /// Its trainable values, and else its bytes in a file.
    pub(super) fn stored(&self) -> (usize, usize) {
        match self.role {
            _ if self.is_trained() => (self.len(), 0),
            Role::Counter => (0, size_of::<u64>()),
            _ => (0, self.len() * FLOAT),
        }
    }

    /// They depend on the key and the layer's name alone.
    pub(crate) fn initial_values(&self, key: Key) -> Vec<f32> {
        match self.init {
            Init::Constant(value) => vec![value; self.len()],
            Init::Custom(Sampler(ref values)) => values(key),
            Init::Uniform { bound, stream } => {
                let key = key.with_name(self.layer()).with(stream);
                (0..self.len()).map(|index| bound * (2.0 * key.with(index).unit() - 1.0)).collect()
            }
        }
    }
}

impl Graph {
    /// A node's trainable values, and the bytes of its other tensors in a file.
    pub(crate) fn stored(&self, node: &Node) -> (usize, usize) {
        let each = node.tensors.iter().map(|&tensor| self.tensors[tensor].stored());
        each.fold((0, 0), |sum, own| (sum.0 + own.0, sum.1 + own.1))
    }
}
