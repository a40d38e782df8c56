//! Chamfer distance on Flex. Threads take whole pairs of sets.

use burn_flex::{Flex, FlexTensor};

use super::gradient::Saved;
use super::{ChamferKernels, ChamferOps, MAX_DIMENSIONS};
use crate::ops::kernel::{Dense, Isa, PAD, Simd, dispatch, for_each, to_flex, workers};

/// Vectors of queries in flight: enough to hide the latency of compare and select.
const VECTORS: usize = 2;

/// Missing dimensions are zero.
type Point = [f32; MAX_DIMENSIONS];

/// What the forward pass allocates and frees again, for `points` in the larger set.
pub(crate) fn scratch_bytes(sets: usize, points: usize, threads: usize) -> usize {
    workers(threads, sets) * points * size_of::<Point>()
}

impl ChamferOps for Flex {
    fn chamfer(a: FlexTensor, b: FlexTensor) -> FlexTensor {
        Self::forward([a, b]).0
    }
}

impl ChamferKernels for Flex {
    fn forward(sets: [FlexTensor; 2]) -> (FlexTensor, FlexTensor) {
        let (isa, [a, b]) = (Isa::current(), sets.map(Dense::<f32>::new));
        let ([sets, n, dimensions], m) = (a.shape().dims(), b.shape()[1]);
        let (mut distances, mut nearest) = (vec![0.0; sets], vec![0; sets * (n + m)]);
        let pairs = a.chunks_exact(n * dimensions).zip(b.chunks_exact(m * dimensions));
        let items = pairs.zip(distances.iter_mut().zip(nearest.chunks_exact_mut(n + m)));
        let scratch = || Vec::with_capacity(n.max(m));
        for_each(items, scratch, |targets, ((a, b), (distance, nearest))| {
            let (in_b, in_a) = nearest.split_at_mut(n);
            let there = one_way(isa, a, b, dimensions, targets, in_b);
            *distance = (there + one_way(isa, b, a, dimensions, targets, in_a)) as f32;
        });
        (to_flex(distances, [sets]), to_flex(nearest, [sets, n + m]))
    }

    fn backward(saved: Saved<Self>, output_gradient: FlexTensor) -> [FlexTensor; 2] {
        let [a, b] = saved.sets.map(Dense::<f32>::new);
        let (nearest, upstream) = (Dense::<i32>::new(saved.nearest), Dense::<f32>::new(output_gradient));
        let ([_, n, dimensions], m) = (a.shape().dims(), b.shape()[1]);
        let (mut of_a, mut of_b) = (vec![0.0; a.len()], vec![0.0; b.len()]);
        let firsts = a.chunks_exact(n * dimensions).zip(of_a.chunks_exact_mut(n * dimensions));
        let seconds = b.chunks_exact(m * dimensions).zip(of_b.chunks_exact_mut(m * dimensions));
        let items = firsts.zip(seconds).zip(nearest.chunks_exact(n + m).zip(&*upstream));
        for_each(
            items,
            || (),
            |(), (((a, of_a), (b, of_b)), (nearest, &upstream))| {
                pull((a, of_a), (b, of_b), &nearest[..n], upstream);
                pull((b, of_b), (a, of_a), &nearest[n..], upstream);
            },
        );
        [to_flex(of_a, a.shape().clone()), to_flex(of_b, b.shape().clone())]
    }
}

/// Fills `nearest`, and returns the mean squared distance to those points.
fn one_way(
    isa: Isa,
    from: &[f32],
    to: &[f32],
    dimensions: usize,
    targets: &mut Vec<Point>,
    nearest: &mut [i32],
) -> f64 {
    targets.clear();
    let widen = |point: &[f32]| std::array::from_fn(|axis| point.get(axis).copied().unwrap_or(0.0));
    targets.extend(to.chunks_exact(dimensions).map(widen));
    dispatch!(isa, |simd| find_nearest(simd, from, dimensions, targets, nearest));
    let squares = from.chunks_exact(dimensions).zip(&*nearest).flat_map(|(point, &index)| {
        point.iter().zip(targets[index as usize]).map(|(&own, other)| f64::from(own - other).powi(2))
    });
    squares.sum::<f64>() / nearest.len() as f64
}

/// Each lane follows one query past all targets, so no lanes are ever compared with each other.
#[inline(always)]
fn find_nearest<S: Simd>(
    simd: S,
    queries: &[f32],
    dimensions: usize,
    targets: &[Point],
    nearest: &mut [i32],
) {
    let block = VECTORS * S::LANES;
    for (queries, nearest) in queries.chunks(block * dimensions).zip(nearest.chunks_mut(block)) {
        let mut by_axis = [[0.0; VECTORS * PAD]; MAX_DIMENSIONS];
        for (lane, query) in queries.chunks_exact(dimensions).enumerate() {
            for (axis, &value) in query.iter().enumerate() {
                by_axis[axis][lane] = value;
            }
        }
        let mut leaders = [(simd.splat(f32::INFINITY), simd.splat_index(0)); VECTORS];
        for (index, target) in targets.iter().enumerate() {
            for (vector, (least, leader)) in leaders.iter_mut().enumerate() {
                let mut squared = simd.splat(0.0);
                for (own, &other) in by_axis.iter().zip(target) {
                    let difference = simd.sub(simd.load(&own[vector * S::LANES..]), simd.splat(other));
                    squared = simd.mul_add(difference, difference, squared);
                }
                let is_nearer = simd.less(squared, *least);
                *least = simd.select(is_nearer, squared, *least);
                *leader = simd.select(is_nearer, simd.splat_index(index), *leader);
            }
        }
        let mut found = [0.0; VECTORS * PAD];
        for (vector, (_, leader)) in leaders.iter().enumerate() {
            simd.store(&mut found[vector * S::LANES..], *leader);
        }
        nearest.copy_from_slice(&bytemuck::cast_slice(&found)[..nearest.len()]);
    }
}

/// Adds one direction's gradient. Each set comes with its gradient.
fn pull(from: (&[f32], &mut [f32]), to: (&[f32], &mut [f32]), nearest: &[i32], upstream: f32) {
    let (dimensions, factor) = (from.0.len() / nearest.len(), 2.0 * upstream / nearest.len() as f32);
    for (point, &partner) in nearest.iter().enumerate() {
        for axis in 0..dimensions {
            let (own, other) = (point * dimensions + axis, partner as usize * dimensions + axis);
            let force = factor * (from.0[own] - to.0[other]);
            from.1[own] += force;
            to.1[other] -= force;
        }
    }
}
