//! The mean and scatter matrix of the last activation, and their gradient.

use super::tile::{Network, TILE, Tile, tiles};
use crate::ops::kernel::{
    Matrix, Packed, Scratch, Start, column_sums, for_each_then_merge, matmul, subtract_from_rows,
};

pub(super) fn scratch_bytes(width: usize, workers: usize) -> usize {
    let patch = Scratch::bytes(width, width) + 2 * Scratch::bytes(1, width);
    workers * patch + (width + 3) * width * size_of::<f64>()
}

/// One patch's sums about `shift`, the mean of its first tile: squares about zero would cancel in f32.
struct PatchSums {
    shift: Scratch,
    first: Scratch,
    second: Scratch,
}

/// `[1 + width, width]`: the mean, then the scatter matrix.
pub(super) fn forward(network: &Network) -> Vec<f32> {
    let (isa, width) = (network.isa, network.width());
    let scratch = || {
        let [shift, first] = [(); 2].map(|()| Scratch::zeros(1, width));
        (Tile::new(network.topology), PatchSums { shift, first, second: Scratch::zeros(width, width) })
    };
    let sum_patch = |(tile, sums): &mut (Tile, PatchSums), patch| {
        sums.shift.clear(1);
        sums.first.clear(1);
        for points in tiles(network.points_each) {
            let (rows, is_first) = (points.len(), points.start == 0);
            tile.run(network, patch, points);
            let output = tile.output();
            if is_first {
                column_sums(isa, output, rows, sums.shift.padded_row_mut(0));
                sums.shift.row_mut(0).iter_mut().for_each(|sum| *sum /= rows as f32);
            }
            subtract_from_rows(isa, output, rows, sums.shift.padded_row(0));
            column_sums(isa, output, rows, sums.first.padded_row_mut(0));
            let start = if is_first { Start::Zero } else { Start::Output };
            matmul(isa, &mut sums.second, start, output.top(rows).transposed(), &*output, false);
        }
    };
    let mut total = Total { count: 0.0, mean: vec![0.0; width], scatter: vec![0.0; width * width] };
    let merge = |(_, sums): &mut (Tile, PatchSums)| total.merge(sums, network.points_each as f64);
    for_each_then_merge(0..network.patches, scratch, sum_patch, merge);
    total.mean.iter().chain(&total.scatter).map(|&value| value as f32).collect()
}

struct Total {
    count: f64,
    mean: Vec<f64>,
    scatter: Vec<f64>,
}

impl Total {
    /// The pairwise update of Chan, Golub and LeVeque.
    fn merge(&mut self, patch: &PatchSums, count: f64) {
        let width = self.mean.len();
        let offset: Vec<f64> = patch.first.row(0).iter().map(|&sum| f64::from(sum) / count).collect();
        let gap: Vec<f64> = (0..width)
            .map(|column| f64::from(patch.shift.row(0)[column]) + offset[column] - self.mean[column])
            .collect();
        let share = count / (self.count + count);
        for (row, scatter) in self.scatter.chunks_exact_mut(width).enumerate() {
            let (within, between) = (count * offset[row], self.count * share * gap[row]);
            let terms = patch.second.row(row).iter().zip(offset.iter().zip(&gap));
            for (scatter, (&second, (offset, gap))) in scatter.iter_mut().zip(terms) {
                *scatter += f64::from(second) - within * offset + between * gap;
            }
            self.mean[row] += share * gap[row];
        }
        self.count += count;
    }
}

/// The gradient of the last activation `h`, which is affine in it: `offset + (h - mean) · slope`.
pub(super) struct Adjoint {
    mean: Scratch,
    offset: Scratch,
    slope: Packed,
}

impl Adjoint {
    pub(super) fn new(network: &Network, output: &[f32], gradient: &[f32]) -> Self {
        let (width, count) = (network.width(), (network.patches * network.points_each) as f32);
        let (of_mean, of_scatter) = gradient.split_at(width);
        let offset: Vec<f32> = of_mean.iter().map(|gradient| gradient / count).collect();
        let mirrored = |index: usize| of_scatter[index % width * width + index / width];
        let slope: Vec<f32> = (0..width * width).map(|index| of_scatter[index] + mirrored(index)).collect();
        Self {
            mean: Scratch::from_matrix(Matrix::row_major(&output[..width], width)),
            offset: Scratch::from_matrix(Matrix::row_major(&offset, width)),
            slope: Packed::new(network.isa, Matrix::row_major(&slope, width)),
        }
    }

    pub(super) fn bytes(width: usize, workers: usize) -> usize {
        2 * Scratch::bytes(1, width) + Packed::bytes(width, width) + workers * Scratch::bytes(TILE, width)
    }

    /// Fills `gradient` for `rows` rows of `output`. `centred` is scratch of the same shape.
    pub(super) fn seed(
        &self,
        network: &Network,
        output: &Scratch,
        rows: usize,
        centred: &mut Scratch,
        gradient: &mut Scratch,
    ) {
        for row in 0..rows {
            centred.row_mut(row).copy_from_slice(output.row(row));
        }
        subtract_from_rows(network.isa, centred, rows, self.mean.padded_row(0));
        let offset = Start::Bias(self.offset.padded_row(0));
        matmul(network.isa, gradient, offset, centred.top(rows), &self.slope, false);
    }
}
