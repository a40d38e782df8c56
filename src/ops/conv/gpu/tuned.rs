//! Convolutions on tensor cores by cubek's implicit GEMM, which was tuned on real cards.
//!
//! It serves the usual convolution with enough channels. Each method gives `None` where it does not, and ours runs.

use burn::backend::ops::ConvOptions;
use burn_cubecl::kernel::conv::{ConvStrategy, conv_data_backward, conv_forward_nhwc, conv_weight_backward};
use burn_cubecl::ops::permute;
use cubecl::ir::{ElemType, FloatKind};

use super::{Geometry, NormAct};
use crate::ops::deferred::gpu::activated_copy;
use crate::ops::gpu::tile::Fragment;
use crate::ops::gpu::{Buffer, CubeTensor};
use crate::ops::gpu_layout::{padded, splits};

const CHANNELS_FIRST: [usize; 5] = [0, 4, 1, 2, 3];
const CHANNELS_LAST: [usize; 5] = [0, 2, 3, 4, 1];

pub(super) struct Tuned<'a> {
    geometry: &'a Geometry,
    options: ConvOptions<3>,
}

impl<'a> Tuned<'a> {
    /// On the device of the tensor `on`. cubek reads f32 only as TF32.
    pub(super) fn of(geometry: &'a Geometry, on: &CubeTensor) -> Option<Self> {
        let has_tf32 = Fragment::in_use(&on.client)?.element == ElemType::Float(FloatKind::TF32);
        // Other widths would be copied into padded rows and back.
        let has_whole_rows = [geometry.fine, geometry.coarse]
            .iter()
            .all(|side| side.channels >= 16 && padded(side.channels) == side.channels);
        let is_symmetric = (0..3).all(|axis| {
            let room = (geometry.fine.size[axis] as isize + 2 * geometry.before[axis])
                - geometry.span(axis) as isize;
            geometry.before[axis] >= 0
                && room >= 0
                && room as usize / geometry.stride[axis] + 1 == geometry.coarse.size[axis]
        });
        (has_tf32 && has_whole_rows && is_symmetric).then(|| Self {
            geometry,
            options: ConvOptions::new(
                geometry.stride,
                geometry.before.map(|before| before as usize),
                geometry.dilation,
                1,
            ),
        })
    }

    fn fine(&self, (raw, norm_act): (&CubeTensor, &NormAct)) -> CubeTensor {
        let values = norm_act
            .as_ref()
            .map_or_else(|| raw.clone(), |(coefficients, slope)| activated_copy(raw, coefficients, *slope));
        values.shaped(self.geometry.fine.shape(self.geometry.samples))
    }

    fn coarse(&self, values: &CubeTensor) -> CubeTensor {
        permute(
            values.clone().dense().shaped(self.geometry.coarse.shape(self.geometry.samples)),
            &CHANNELS_FIRST,
        )
    }

    /// With channels last.
    fn weight_shape(&self) -> [usize; 5] {
        let Geometry { kernel, coarse, fine, .. } = self.geometry;
        [coarse.channels, kernel[0], kernel[1], kernel[2], fine.channels]
    }

    /// The `weight` has its channels last.
    pub(super) fn conv(
        self,
        fine: (&CubeTensor, &NormAct),
        weight: &CubeTensor,
        bias: &Option<CubeTensor>,
    ) -> Option<CubeTensor> {
        let weight = weight.clone().shaped(self.weight_shape());
        conv_forward_nhwc(self.fine(fine), weight, bias.clone(), self.options, ConvStrategy::ImplicitGemm)
            .ok()
            .map(Buffer::dense)
    }

    /// Likewise.
    pub(super) fn input_gradient(
        self,
        gradient: &CubeTensor,
        weight: impl FnOnce() -> CubeTensor,
    ) -> Option<CubeTensor> {
        if self.geometry.stride != [1; 3] {
            return None;
        }
        let (weight, shape) = (
            permute(weight().shaped(self.weight_shape()), &CHANNELS_FIRST),
            self.geometry.fine.shape(self.geometry.samples),
        );
        let shape = CHANNELS_FIRST.map(|axis| shape[axis]).into();
        let found = conv_data_backward(
            self.coarse(gradient),
            weight,
            shape,
            self.options,
            ConvStrategy::ImplicitGemm,
        )
        .ok()?;
        Some(permute(found, &CHANNELS_LAST).dense())
    }

    /// With channels last. cubek does not split the depth, so a small weight would leave most of a card idle.
    pub(super) fn weight_gradient(
        self,
        fine: (&CubeTensor, &NormAct),
        gradient: &CubeTensor,
    ) -> Option<CubeTensor> {
        if splits(self.geometry.coarse.channels, self.geometry.rows(), self.geometry.terms()) > 1 {
            return None;
        }
        let (input, shape) =
            (permute(self.fine(fine), &CHANNELS_FIRST), CHANNELS_FIRST.map(|axis| self.weight_shape()[axis]));
        let found = conv_weight_backward(
            input,
            self.coarse(gradient),
            shape.into(),
            self.options,
            ConvStrategy::ImplicitGemm,
        )
        .ok()?;
        Some(permute(found, &CHANNELS_LAST).dense())
    }
}
