//! The running max on a GPU. One launch offers several maps, so that the max is read and written less often.

use burn::backend::TensorMetadata;
use burn::tensor::{DType, IntDType};
use burn_cubecl::kernel::cast;
use cubecl::prelude::*;

use super::{Maps, StreamMaxOps};
use crate::ops::gpu::order::rank;
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch};

/// With the max and the winners, it is within the buffers that every device lets a kernel have.
const STREAMS: usize = 4;

impl StreamMaxOps for Cube {
    fn no_max(like: CubeTensor, index: IntDType) -> (CubeTensor, CubeTensor) {
        (like.zeros(like.len(), like.dtype).shaped(like.shape()), like.zeros(like.len(), index.into()))
    }

    fn raise_max(
        max: CubeTensor,
        winners: CubeTensor,
        maps: Maps<Self>,
        first: usize,
    ) -> (CubeTensor, CubeTensor) {
        let (dtype, max, winners) = (max.dtype, max.floats().own(), winners.own());
        for (group, number) in maps.0.chunks(STREAMS).zip((first + 1..).step_by(STREAMS)) {
            let group: Vec<_> = group.iter().cloned().map(Buffer::floats).collect();
            let [a, b, c, d] = [0, 1, 2, 3].map(|index| group[index.min(group.len() - 1)].arg());
            launch!(raise[max, max.len()](a, b, c, d, max.arg(), winners.arg(), max.len(), number as u32, group.len()));
        }
        (cast(max, dtype), winners)
    }

    fn max_share(values: CubeTensor, winners: CubeTensor, index: usize) -> CubeTensor {
        let (dtype, values) = (values.dtype, values.floats());
        let shares = values.empty(values.shape(), DType::F32);
        launch!(share[values, values.len()](values.arg(), winners.arg(), shares.arg(), values.len(), index as u32 + 1));
        cast(shares, dtype)
    }
}

/// Floats are passed as their bits.
#[cube(launch)]
fn raise(
    a: &[u32],
    b: &[u32],
    c: &[u32],
    d: &[u32],
    max: &mut [u32],
    winners: &mut [u32],
    len: usize,
    number: u32,
    #[comptime] count: usize,
) {
    let index = ABSOLUTE_POS;
    if index >= len {
        terminate!();
    }
    let (mut best, mut winner) = (max[index], winners[index]);
    #[unroll]
    for stream in 0..count {
        let value = match stream.comptime() {
            0 => a[index],
            1 => b[index],
            2 => c[index],
            _ => d[index],
        };
        let wins = winner == 0 || rank(value) > rank(best);
        best = select(wins, value, best);
        winner = select(wins, number + stream as u32, winner);
    }
    max[index] = best;
    winners[index] = winner;
}

#[cube(launch)]
fn share(values: &[u32], winners: &[u32], shares: &mut [u32], len: usize, number: u32) {
    if ABSOLUTE_POS < len {
        shares[ABSOLUTE_POS] = select(winners[ABSOLUTE_POS] == number, values[ABSOLUTE_POS], 0u32);
    }
}
