//! The packed network, and a tile of points on its way through it.

use std::ops::Range;

use burn_flex::FlexTensor;
use rayon::prelude::*;

use crate::ops::kernel::{Dense, Isa, Matrix, Packed, Scratch, Start, matmul};
use crate::ops::point_mlp::topology::Link;
use crate::ops::point_mlp::{Operands, Topology};

/// Points in a tile: enough to pay for fetching a weight panel, few enough to stay in the L2 cache.
pub(super) const TILE: usize = 132;

/// `0..count` in tiles.
pub(super) fn tiles(count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(TILE).map(move |first| first..count.min(first + TILE))
}

/// What all threads read.
pub(super) struct Network<'a> {
    pub(super) isa: Isa,
    pub(super) topology: &'a Topology,
    pub(super) links: Vec<Link>,
    pub(super) patches: usize,
    pub(super) points_each: usize,
    pub(super) points: Dense<f32>,
    pub(super) weights: Dense<f32>,
    pub(super) biases: Dense<f32>,
    /// One for each link of the layers that run forward.
    packed: Vec<Packed>,
}

impl<'a> Network<'a> {
    /// Ready to run the first `layers` layers.
    pub(super) fn new(operands: Operands<FlexTensor>, topology: &'a Topology, layers: usize) -> Self {
        let points = Dense::new(operands.points);
        let mut network = Self {
            isa: Isa::current(),
            topology,
            links: topology.links(),
            patches: points.shape()[0],
            points_each: points.shape()[1],
            points,
            weights: Dense::new(operands.weights),
            biases: Dense::new(operands.biases),
            packed: Vec::new(),
        };
        let running = network.links.par_iter().filter(|link| link.layer < layers);
        network.packed = running.map(|link| Packed::new(network.isa, network.weight(link))).collect();
        network
    }

    pub(super) fn bytes(topology: &Topology, layers: usize) -> usize {
        let links = topology.links().into_iter().filter(|link| link.layer < layers);
        links.map(|link| Packed::bytes(link.inputs, link.outputs)).sum()
    }

    pub(super) fn weight(&self, link: &Link) -> Matrix<'_> {
        Matrix::row_major(&self.weights[link.weights.clone()], link.outputs)
    }

    /// The last layer's width.
    pub(super) fn width(&self) -> usize {
        self.topology.last().width
    }
}

/// `rows` rows of every activation's width.
pub(super) fn for_activations(topology: &Topology, rows: usize) -> Vec<Scratch> {
    topology.widths().map(|width| Scratch::zeros(rows, width)).collect()
}

pub(super) fn bytes_for_activations(topology: &Topology, rows: usize) -> usize {
    topology.widths().map(|width| Scratch::bytes(rows, width)).sum()
}

/// One thread's activations.
pub(super) struct Tile {
    pub(super) activations: Vec<Scratch>,
    /// The patch's bias for each activation; the points' is unused.
    biases: Vec<Scratch>,
}

impl Tile {
    pub(super) fn new(topology: &Topology) -> Self {
        Self { activations: for_activations(topology, TILE), biases: for_activations(topology, 1) }
    }

    pub(super) fn bytes(topology: &Topology) -> usize {
        bytes_for_activations(topology, TILE) + bytes_for_activations(topology, 1)
    }

    /// Runs at most [`TILE`] of a patch's points through the packed layers, a row each.
    pub(super) fn run(
        &mut self,
        network: &Network,
        patch: usize,
        points: impl ExactSizeIterator<Item = usize>,
    ) {
        let (topology, rows) = (network.topology, points.len());
        let features = topology.features;
        let patch_points = &network.points[patch * network.points_each * features..];
        for (row, point) in points.enumerate() {
            self.activations[0].row_mut(row).copy_from_slice(&patch_points[point * features..][..features]);
        }
        let mut biases = &network.biases[patch * topology.bias_count()..];
        for (bias, layer) in self.biases[1..].iter_mut().zip(&topology.layers) {
            bias.row_mut(0).copy_from_slice(&biases[..layer.width]);
            biases = &biases[layer.width..];
        }
        for (link, packed) in network.links.iter().zip(&network.packed) {
            let (layer, target) = (topology.layers[link.layer], link.layer + 1);
            let (is_first, is_last) = (link.source + layer.reads == target, link.source + 1 == target);
            let start = if is_first { Start::Bias(self.biases[target].padded_row(0)) } else { Start::Output };
            let (earlier, later) = self.activations.split_at_mut(target);
            matmul(
                network.isa,
                &mut later[0],
                start,
                earlier[link.source].top(rows),
                packed,
                layer.relu && is_last,
            );
        }
    }

    pub(super) fn output(&mut self) -> &mut Scratch {
        self.activations.last_mut().expect("the points are an activation")
    }
}
