//! The kernel on Flex, a block to a thread.

use burn_flex::{Flex, FlexTensor};

use super::{Link, TransferOps, Weights};
use crate::ops::kernel::{Dense, Isa, dispatch, filled, for_each, to_flex, workers};
use crate::size::resident;

pub(crate) fn scratch_bytes(blocks: usize, side: usize, threads: usize) -> usize {
    workers(threads, blocks) * resident(side.pow(3) * size_of::<u32>())
}

impl Link {
    #[inline(always)]
    fn voxel(self, position: &[f32; 3]) -> usize {
        let on_axis = |place: f32| ((place * self.side as f32) as usize).min(self.side - 1);
        position.iter().fold(0, |voxel, &place| voxel * self.side + on_axis(place))
    }

    /// Shows `visit` each entry of the matrix: its point, its voxel and its weight.
    #[inline(always)]
    fn for_each_entry(
        self,
        positions: &[[f32; 3]],
        counts: &mut [u32],
        mut visit: impl FnMut(usize, usize, f32),
    ) {
        if self.weights == Weights::Mean {
            counts.fill(0);
            positions.iter().for_each(|position| counts[self.voxel(position)] += 1);
            for (point, position) in positions.iter().enumerate() {
                let voxel = self.voxel(position);
                visit(point, voxel, (counts[voxel] as f32).recip());
            }
            return;
        }
        let neighbours = |place: f32| {
            let place = (place * self.side as f32 - 0.5).clamp(0.0, (self.side - 1) as f32);
            let (below, part) = (place as usize, place - place.floor());
            [(below, 1.0 - part), ((below + 1).min(self.side - 1), part)]
        };
        for (point, position) in positions.iter().enumerate() {
            let [depths, heights, widths] = position.map(neighbours);
            for corner in 0..8 {
                let (z, y, x) = (depths[corner >> 2], heights[corner >> 1 & 1], widths[corner & 1]);
                visit(point, (z.0 * self.side + y.0) * self.side + x.0, z.1 * y.1 * x.1);
            }
        }
    }
}

impl TransferOps for Flex {
    fn transfer(values: FlexTensor, positions: FlexTensor, link: Link) -> FlexTensor {
        let (isa, [values, positions]) = (Isa::current(), [values, positions].map(Dense::<f32>::new));
        let ([blocks, points, _], side) = (positions.shape().dims(), link.side);
        let channels = values.shape()[values.shape().num_dims() - 1];
        let shape = if link.to_grid {
            vec![blocks, side, side, side, channels]
        } else {
            vec![blocks, points, channels]
        };
        let (block_len, inputs) = (shape[1..].iter().product(), values.chunks(values.len() / blocks));
        let mut output = filled(0.0, blocks * block_len);
        let pieces = output.chunks_mut(block_len).zip(inputs).zip(positions.as_chunks().0.chunks(points));
        for_each(
            pieces,
            || vec![0; side.pow(3)],
            |counts, ((output, input), positions)| {
                dispatch!(isa, |_| link.for_each_entry(
                    positions,
                    counts,
                    #[inline(always)]
                    |point, voxel, weight| {
                        let (from, to) = if link.to_grid { (point, voxel) } else { (voxel, point) };
                        let terms =
                            output[to * channels..][..channels].iter_mut().zip(&input[from * channels..]);
                        terms.for_each(|(sum, value)| *sum += weight * value);
                    }
                ));
            },
        );
        to_flex(output, shape)
    }
}
