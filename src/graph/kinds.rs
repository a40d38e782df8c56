//! The type that `summary` shows for each layer, in PyTorch's words where it has them.

use std::collections::HashMap;

use super::{
    Add, Binary, Concat, Conv, Dropout, Function, Graph, GroupedConv, Matmul, Node, Op, Reduction, Resample,
    Rule, Transfer,
};

impl Graph {
    /// By the layer's name. A layer of several nodes is called after its convolution or norm, if it has one.
    pub(crate) fn layer_kinds(&self) -> HashMap<&str, String> {
        let mut kinds = HashMap::<&str, (String, bool)>::new();
        for node in &self.nodes {
            let Some(kind) = node.kind() else { continue };
            let is_main = !node.tensors.is_empty() || matches!(node.op, Op::Norm(_) | Op::Loss(_));
            let (known, is_known_main) = kinds.entry(&node.name).or_insert((kind.clone(), is_main));
            if !*is_known_main && *known != kind {
                (*known, *is_known_main) = (if is_main { kind } else { "Composite".into() }, is_main);
            }
        }
        kinds.into_iter().map(|(name, (kind, _))| (name, kind)).collect()
    }
}

impl Node {
    /// `None` for a node that only holds or rearranges values.
    fn kind(&self) -> Option<String> {
        if let Some(conv) = self.layer::<Conv>().or(self.layer::<GroupedConv>().map(|grouped| &grouped.whole))
        {
            return Some(match (conv.axes, conv.is_transposed) {
                (0, _) => "Linear".into(),
                (axes, false) => format!("Conv{axes}d"),
                (axes, true) => format!("ConvTranspose{axes}d"),
            });
        }
        if let Some(function) = self.layer::<Function>() {
            return Some(variant(function));
        }
        if let Some(Binary(operation)) = self.layer() {
            return Some(variant(operation));
        }
        let kind = match &self.op {
            Op::Norm(_) => "BatchNorm",
            Op::LeakyRelu(0.0) => "ReLU",
            Op::LeakyRelu(_) => "LeakyReLU",
            Op::Loss(_) => "Loss",
            _ if let Some(resample) = self.layer::<Resample>() => resample.kind(),
            _ if let Some(Transfer(link)) = self.layer() => {
                ["Devoxelize", "Voxelize"][usize::from(link.to_grid)]
            }
            _ if self.layer::<Add>().is_some() => "Add",
            _ if self.layer::<Concat>().is_some() => "Concat",
            _ if self.layer::<Dropout>().is_some() => "Dropout",
            _ if self.layer::<Matmul>().is_some() => "Matmul",
            _ => return None,
        };
        Some(kind.into())
    }
}

impl Resample {
    fn kind(&self) -> &'static str {
        match (self.rules[0].1, self.reduction == Reduction::Sum) {
            (Rule::Pool { .. } | Rule::Adaptive(_), true) => "AvgPool",
            (Rule::Pool { .. } | Rule::Adaptive(_), false) => "MaxPool",
            (Rule::Reduce { .. }, false) => "Max",
            (Rule::Reduce { is_mean: true }, _) => "Mean",
            (Rule::Reduce { .. }, _) => "Sum",
            (Rule::Nearest { .. } | Rule::Linear { .. }, _) => "Upsample",
            (Rule::Pad { .. }, _) => "Pad",
            (Rule::Slice { .. } | Rule::Part { .. }, _) => "Slice",
            (Rule::Flip, _) => "Flip",
            (Rule::Roll(_), _) => "Roll",
            (Rule::Repeat(_), _) => "Repeat",
        }
    }
}

/// The name of an enum's variant, without its fields.
fn variant(value: &impl std::fmt::Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
}
