//! The point MLP on a GPU. A tile of points stays on chip through all layers, so the forward pass stores no activation.

mod backward;
mod chip;
mod forward;
mod weights;
mod winners;

use std::ops::Range;

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use chip::WorkLaunch;
use cubecl::prelude::*;

use super::gradient::Saved;
use super::{Kept, Operands, PointMlpKernels, PointMlpOps, Reduce, Topology};
use crate::ops::deferred::gpu::centring;
use crate::ops::gpu::matmul::{Matrix, Product, ProductSum};
use crate::ops::gpu::sums::{Destination, Sums, Term};
use crate::ops::gpu::{Buffer, Cube, CubeTensor, launch, wrap};
use crate::ops::gpu_layout::group_patches;

impl PointMlpOps for Cube {
    fn point_mlp(
        points: CubeTensor,
        weights: CubeTensor,
        biases: CubeTensor,
        topology: Topology,
    ) -> CubeTensor {
        Self::forward(Operands { points, weights, biases }, &topology).0
    }
}

impl PointMlpKernels for Cube {
    fn forward(operands: Operands<CubeTensor>, topology: &Topology) -> (CubeTensor, Kept<Self>) {
        let network = Network::new(operands, topology);
        match topology.reduce {
            Reduce::None => (
                network
                    .outputs(&(0..network.patches))
                    .shaped(topology.output_shape(network.patches, network.points_each)),
                Kept::Nothing,
            ),
            Reduce::Max => {
                let (max, winners) = network.max();
                (max, Kept::Winners(winners))
            }
            Reduce::Moments => {
                let moments = network.moments();
                (moments.clone(), Kept::Moments(moments))
            }
        }
    }

    fn backward(saved: Saved<Self>, gradient: CubeTensor, with_points: bool) -> Operands<Option<CubeTensor>> {
        backward::run(
            &Network::new(saved.operands, &saved.topology),
            saved.kept,
            gradient.dense(),
            with_points,
        )
    }
}

struct Network<'a> {
    topology: &'a Topology,
    table: CubeTensor,
    operands: Operands<CubeTensor>,
    patches: usize,
    points_each: usize,
}

impl<'a> Network<'a> {
    fn new(Operands { points, weights, biases }: Operands<CubeTensor>, topology: &'a Topology) -> Self {
        let (patches, points_each) = (points.shape()[0], points.shape()[1]);
        let operands = Operands { points: points.dense(), weights: weights.dense(), biases: biases.dense() };
        Self { topology, table: chip::table(topology, &operands.points), operands, patches, points_each }
    }

    /// Of so many patches each.
    fn groups(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.patches).step_by(len).map(move |first| first..self.patches.min(first + len))
    }

    fn work(&self, patches: &Range<usize>, runs: usize, pitch: usize) -> WorkLaunch {
        let Topology { features, layers, .. } = self.topology;
        WorkLaunch::new(
            patches.start,
            patches.len(),
            runs,
            self.points_each,
            *features,
            layers.len(),
            self.topology.bias_count(),
            pitch,
        )
    }

    /// Sums are taken about the first group's mean: about zero they would cancel.
    fn moments(&self) -> CubeTensor {
        let (width, on) = (self.topology.last().width, &self.operands.points);
        let (first, second) = (on.empty([2 * width], DType::F32), Matrix::empty(on, [width; 2]));
        let (mut scatter, mut centre) = (ProductSum::new(second.clone()), None);
        for patches in
            self.groups(group_patches(self.patches, self.points_each, 2 * self.points_each * width))
        {
            let output = Matrix::new(&self.outputs(&patches), 0, [patches.len() * self.points_each, width]);
            let sums = || Sums::of(&output.tensor, 0, [1, output.shape[0], width]);
            let norm_act =
                &*centre.get_or_insert_with(|| centring(wrap::<1>(sums().total()) / output.shape[0] as f32));
            Sums { term: Term::Centred, norm_act: Some((norm_act, 1.0)), ..sums() }.write(Destination {
                tensor: &first,
                start: 0,
                stride: 0,
                adds: patches.start > 0,
            });
            let centred = output.clone().behind(Some((norm_act.clone(), 1.0)));
            scatter.add(Product::new(centred.clone().transposed(), centred));
        }
        scatter.finish();
        let (centre, output) = (centre.expect("there is a patch"), on.empty([1 + width, width], DType::F32));
        let count = (self.patches * self.points_each) as f32;
        launch!(recentre[on, output.len()](centre.arg(), first.arg(), second.tensor.arg(), output.arg(), width, count));
        output
    }
}

/// From the sums of so many values about a `centre` to their mean, followed by their scatter matrix.
#[cube(launch)]
fn recentre(centre: &[f32], first: &[f32], second: &[f32], output: &mut [f32], width: usize, count: f32) {
    let (row, column) = (ABSOLUTE_POS / width, ABSOLUTE_POS % width);
    if row == 0 {
        output[column] = centre[column] + first[column] / count;
    } else if row <= width {
        output[ABSOLUTE_POS] = second[ABSOLUTE_POS - width] - first[row - 1] * (first[column] / count);
    }
}
