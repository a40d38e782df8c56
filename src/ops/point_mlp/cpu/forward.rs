//! The forward pass, keeping every point or each patch's max.

use super::moments;
use super::tile::{Network, Tile, tiles};
use crate::ops::kernel::{Scratch, column_max, for_each, padded, workers};
use crate::ops::point_mlp::{Reduce, Topology};

/// What the forward pass allocates and frees again.
pub(crate) fn scratch_bytes(topology: &Topology, patches: usize, threads: usize) -> usize {
    let (width, workers) = (topology.last().width, workers(threads, patches));
    let reduction = match topology.reduce {
        Reduce::None => 0,
        Reduce::Max => workers * 2 * Scratch::bytes(1, width),
        Reduce::Moments => moments::scratch_bytes(width, workers),
    };
    Network::bytes(topology, topology.layers.len()) + workers * Tile::bytes(topology) + reduction
}

pub(super) fn every_point(network: &Network) -> Vec<f32> {
    let width = network.width();
    let mut output = vec![0.0; network.patches * network.points_each * width];
    let patches = output.chunks_exact_mut(network.points_each * width).enumerate();
    let scratch = || Tile::new(network.topology);
    for_each(patches, scratch, |tile, (patch, output)| {
        for points in tiles(network.points_each) {
            tile.run(network, patch, points.clone());
            for (row, point) in points.enumerate() {
                output[point * width..][..width].copy_from_slice(tile.output().row(row));
            }
        }
    });
    output
}

/// The max of each patch and channel, and the point that holds it.
pub(super) fn max(network: &Network) -> (Vec<f32>, Vec<i32>) {
    let width = network.width();
    let (mut max, mut winners) = (vec![0.0; network.patches * width], vec![0; network.patches * width]);
    // Behind a ReLU, a channel that no point lifts above zero has no gradient, hence no winner.
    let (floor, nobody) = if network.topology.last().relu { (0.0, -1) } else { (f32::NEG_INFINITY, 0) };
    let patches = max.chunks_exact_mut(width).zip(winners.chunks_exact_mut(width)).enumerate();
    let scratch = || (Tile::new(network.topology), vec![0.0; padded(width)], vec![0; padded(width)]);
    for_each(patches, scratch, |(tile, best, leaders), (patch, (max, winners))| {
        best.fill(floor);
        leaders.fill(nobody);
        for points in tiles(network.points_each) {
            tile.run(network, patch, points.clone());
            column_max(network.isa, tile.output(), points.len(), points.start, best, leaders);
        }
        max.copy_from_slice(&best[..width]);
        winners.copy_from_slice(&leaders[..width]);
    });
    (max, winners)
}
