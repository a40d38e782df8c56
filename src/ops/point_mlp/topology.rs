//! The shape of a point MLP, from which its kernels and their memory both follow.

use std::ops::Range;

use crate::ops::gpu_layout::{FEWEST_TILE_ROWS, SMALL_TILE, splits_of_tiles};

/// What becomes of the last layer's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduce {
    /// `[patches, points, width]`.
    None,
    /// `[patches, width]`: the max over each patch's points.
    Max,
    /// `[1 + width, width]`: the mean over all points, then the sum of the centred outer products.
    Moments,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerShape {
    pub(crate) width: usize,
    /// How many of the latest activations the layer reads, joined oldest first. 1 is a plain chain.
    pub(crate) reads: usize,
    pub(crate) relu: bool,
}

/// Activation 0 is the points; activation `i + 1` is the output of layer `i`.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    pub(crate) features: usize,
    pub(crate) layers: Vec<LayerShape>,
    pub(crate) reduce: Reduce,
}

/// The rows of a layer's weight that multiply one activation. Nothing is ever concatenated: a layer
/// is the sum of its links.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub(super) layer: usize,
    pub(super) source: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Where its `[inputs, outputs]` lie among the flattened weights.
    pub(super) weights: Range<usize>,
}

impl Topology {
    /// The width of every activation.
    pub(super) fn widths(&self) -> impl Iterator<Item = usize> {
        std::iter::once(self.features).chain(self.layers.iter().map(|layer| layer.width))
    }

    pub(crate) fn last(&self) -> LayerShape {
        *self.layers.last().expect("a point MLP has a layer")
    }

    /// In the order of the flattened weights.
    pub(super) fn links(&self) -> Vec<Link> {
        let widths: Vec<_> = self.widths().collect();
        let (mut links, mut end) = (Vec::new(), 0);
        for (layer, shape) in self.layers.iter().enumerate() {
            for (source, &inputs) in widths.iter().enumerate().take(layer + 1).skip(layer + 1 - shape.reads) {
                let start = end;
                end += inputs * shape.width;
                links.push(Link { layer, source, inputs, outputs: shape.width, weights: start..end });
            }
        }
        links
    }

    pub(crate) fn weight_count(&self) -> usize {
        self.links().iter().map(|link| link.weights.len()).sum()
    }

    /// Biases of one patch, all layers together.
    pub(crate) fn bias_count(&self) -> usize {
        self.widths().skip(1).sum()
    }

    pub(super) fn output_shape(&self, patches: usize, points: usize) -> Vec<usize> {
        let width = self.last().width;
        match self.reduce {
            Reduce::None => vec![patches, points, width],
            Reduce::Max => vec![patches, width],
            Reduce::Moments => vec![1 + width, width],
        }
    }

    /// The widths of the activations before the last, together.
    pub(crate) fn inner_width(&self) -> usize {
        self.widths().take(self.layers.len()).sum()
    }

    /// Those of the activations whose gradient a GPU's backward pass stores. That of a max's input is never made.
    pub(crate) fn gradient_width(&self) -> usize {
        self.bias_count() - if self.reduce == Reduce::Max { self.last().width } else { 0 }
    }

    /// The rows that a patch of so many `points` has in that pass: one for each point, or for each that can win.
    pub(crate) fn backward_rows(&self, points: usize) -> usize {
        if self.reduce == Reduce::Max {
            points.min(self.last().width).next_multiple_of(FEWEST_TILE_ROWS)
        } else {
            points
        }
    }

    /// The floats that a patch holds in that pass. The moments' output and its gradient are stored too.
    pub(crate) fn backward_floats(&self, points: usize) -> usize {
        let of_moments = if self.reduce == Reduce::Moments { 2 * self.last().width } else { 0 };
        self.backward_rows(points) * (self.inner_width() + self.gradient_width() + of_moments)
    }

    /// The inputs and the outputs of each layer.
    pub(crate) fn layer_sides(&self) -> Vec<[usize; 2]> {
        let widths: Vec<_> = self.widths().collect();
        let sides = |(layer, shape): (usize, &LayerShape)| {
            [widths[layer + 1 - shape.reads..=layer].iter().sum(), shape.width]
        };
        self.layers.iter().enumerate().map(sides).collect()
    }

    /// The tiles of this `shape` that cover the weights of the [recomputed layers](Self::recomputed_layers).
    pub(super) fn weight_tiles(&self, shape: [usize; 2]) -> usize {
        let sides = self.layer_sides().into_iter().take(self.recomputed_layers());
        sides.map(|[inputs, width]| inputs.div_ceil(shape[0]) * width.div_ceil(shape[1])).sum()
    }

    /// The shape of the sums that a GPU keeps of those layers' gradients, for groups of so many `rows`: splits by weights.
    pub(crate) fn weight_sums(&self, rows: usize) -> [usize; 2] {
        let weights = self
            .layer_sides()
            .into_iter()
            .take(self.recomputed_layers())
            .map(|[inputs, width]| inputs * width);
        [splits_of_tiles(self.weight_tiles([SMALL_TILE; 2]).max(1), rows), weights.sum()]
    }

    /// Whether the backward pass reaches this link through one winning point a channel.
    pub(super) fn is_sparse(&self, link: &Link) -> bool {
        self.reduce == Reduce::Max && link.layer + 1 == self.layers.len()
    }

    /// How many layers the backward pass runs forward again. A max already knows its last layer's result.
    pub(super) fn recomputed_layers(&self) -> usize {
        self.layers.len() - usize::from(self.reduce == Reduce::Max)
    }
}
