//! Chamfer distance on a GPU. A unit follows one point past the other set, which its cube shares tile by tile.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use cubecl::prelude::*;

use super::gradient::Saved;
use super::{ChamferKernels, ChamferOps};
use crate::ops::gpu::sums::Sums;
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch};
use crate::ops::gpu_layout::UNITS;

/// From one set to the other. Each has its points, and where they start in a row of `[sets, n + m]`.
#[derive(CubeLaunch, CubeType)]
struct Way {
    sets: usize,
    own: usize,
    own_start: usize,
    other: usize,
    other_start: usize,
}

/// Both ways, each with its units.
fn ways([a, b]: &[CubeTensor; 2]) -> [(&CubeTensor, &CubeTensor, WayLaunch, usize); 2] {
    let (sets, n, m) = (a.shape()[0], a.shape()[1], b.shape()[1]);
    [(a, b, [n, 0, m, n]), (b, a, [m, n, n, 0])].map(|(from, to, [own, own_start, other, other_start])| {
        (
            from,
            to,
            WayLaunch::new(sets, own, own_start, other, other_start),
            sets * own.next_multiple_of(UNITS),
        )
    })
}

impl ChamferOps for Cube {
    fn chamfer(a: CubeTensor, b: CubeTensor) -> CubeTensor {
        Self::forward([a, b]).0
    }
}

impl ChamferKernels for Cube {
    fn forward(sets: [CubeTensor; 2]) -> (CubeTensor, CubeTensor) {
        let sets = sets.map(Buffer::dense);
        let ([count, n, dimensions], m) = (sets[0].shape().dims(), sets[1].shape()[1]);
        let [shares, nearest] = [DType::F32, DType::I32].map(|dtype| sets[0].empty([count, n + m], dtype));
        for (from, to, way, units) in ways(&sets) {
            launch!(find_nearest[from, units](from.arg(), to.arg(), shares.arg(), nearest.arg(), way, dimensions));
        }
        (Sums::of(&shares, 0, [count, n + m, 1]).total(), nearest)
    }

    fn backward(saved: Saved<Self>, output_gradient: CubeTensor) -> [CubeTensor; 2] {
        let (sets, nearest, upstream) =
            (saved.sets.map(Buffer::dense), saved.nearest, output_gradient.dense());
        ways(&sets).map(|(from, to, way, units)| {
            let found = from.empty(from.shape(), DType::F32);
            launch!(pull[from, units](from.arg(), to.arg(), nearest.arg(), upstream.arg(), found.arg(), way, from.shape()[2]));
            found
        })
    }
}

/// This unit's set and point. One past the end stands in for the last, and writes nothing.
#[cube]
fn place(way: &Way) -> (usize, usize, bool) {
    let tiles = way.own.div_ceil(UNITS);
    let point = CUBE_POS % tiles * UNITS + UNIT_POS as usize;
    (CUBE_POS / tiles, point.min(way.own - 1), point < way.own)
}

#[cube]
fn squared_distance(query: &Array<f32>, points: &[f32], point: usize, #[comptime] dimensions: usize) -> f32 {
    let mut squared = 0.0f32;
    #[unroll]
    for axis in 0..dimensions {
        let difference = query[axis] - points[point * dimensions + axis];
        squared = fma(difference, difference, squared);
    }
    squared
}

/// The query's squared distance to `point` less that to `anchor`, without forming either.
#[cube]
fn squared_excess(
    query: &Array<f32>,
    points: &[f32],
    point: usize,
    anchor: usize,
    #[comptime] dimensions: usize,
) -> f32 {
    let mut excess = 0.0f32;
    #[unroll]
    for axis in 0..dimensions {
        let own = points[point * dimensions + axis];
        let other = points[anchor * dimensions + axis];
        excess = fma(other - own, (query[axis] - own) + (query[axis] - other), excess);
    }
    excess
}

#[cube(launch)]
fn find_nearest(
    from: &[f32],
    to: &[f32],
    shares: &mut [f32],
    nearest: &mut [i32],
    way: Way,
    #[comptime] dimensions: usize,
) {
    let (set, point, is_real) = place(&way);
    if set >= way.sets {
        terminate!();
    }
    let (mut query, mut targets) =
        (Array::<f32>::new(dimensions), Shared::<[f32]>::new_slice(UNITS * dimensions));
    #[unroll]
    for axis in 0..dimensions {
        query[axis] = from[(set * way.own + point) * dimensions + axis];
    }
    let (mut least, mut leader) =
        (squared_distance(&query, to, set * way.other, dimensions), 0usize.runtime());
    let mut most = 0.0f32.runtime();
    for tile in 0..way.other.div_ceil(UNITS) {
        let count = (way.other - tile * UNITS).min(UNITS);
        #[unroll]
        for turn in 0..dimensions {
            let index = turn * UNITS + UNIT_POS as usize;
            if index < count * dimensions {
                targets[index] = to[(set * way.other + tile * UNITS) * dimensions + index];
            }
        }
        sync_cube();
        for target in 0..count {
            let squared = squared_distance(&query, &targets, target, dimensions);
            leader = select(squared < least, tile * UNITS + target, leader);
            least = select(squared < least, squared, least);
            most = select(squared > most, squared, most);
        }
        sync_cube();
    }
    // Seen from far away, the squared distances are all alike, and rounding may have chosen the leader.
    if most < least * 1.125f32 {
        let anchor = set * way.other + leader;
        let mut lowest = 0.0f32.runtime();
        for target in 0..way.other {
            let excess = squared_excess(&query, to, set * way.other + target, anchor, dimensions);
            leader = select(excess < lowest, target, leader);
            lowest = select(excess < lowest, excess, lowest);
        }
    }
    if is_real {
        let index = set * (way.own + way.other) + way.own_start + point;
        shares[index] =
            squared_distance(&query, to, set * way.other + leader, dimensions) / f32::cast_from(way.own);
        nearest[index] = leader as i32;
    }
}

/// A point is pulled by its nearest, and by all whose nearest it is. Looking for those spares atomic sums.
#[cube(launch)]
fn pull(
    from: &[f32],
    to: &[f32],
    nearest: &[i32],
    upstream: &[f32],
    found: &mut [f32],
    way: Way,
    #[comptime] dimensions: usize,
) {
    let (set, point, is_real) = place(&way);
    if set >= way.sets {
        terminate!();
    }
    let (own, row) = ((set * way.own + point) * dimensions, set * (way.own + way.other));
    let (mut force, mut chosen) = (Array::<f32>::new(dimensions), Shared::<[i32]>::new_slice(UNITS));
    #[unroll]
    for axis in 0..dimensions {
        force[axis] = 0.0;
    }
    for tile in 0..way.other.div_ceil(UNITS) {
        let count = (way.other - tile * UNITS).min(UNITS);
        if (UNIT_POS as usize) < count {
            chosen[UNIT_POS as usize] = nearest[row + way.other_start + tile * UNITS + UNIT_POS as usize];
        }
        sync_cube();
        for other in 0..count {
            if chosen[other] == point as i32 {
                #[unroll]
                for axis in 0..dimensions {
                    force[axis] +=
                        from[own + axis] - to[(set * way.other + tile * UNITS + other) * dimensions + axis];
                }
            }
        }
        sync_cube();
    }
    if is_real {
        let partner = (set * way.other + nearest[row + way.own_start + point] as usize) * dimensions;
        #[unroll]
        for axis in 0..dimensions {
            let towards = (from[own + axis] - to[partner + axis]) / f32::cast_from(way.own);
            found[own + axis] = 2.0 * upstream[set] * (towards + force[axis] / f32::cast_from(way.other));
        }
    }
}
