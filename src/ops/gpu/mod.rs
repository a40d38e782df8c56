//! What the GPU kernels share. They are written once in CubeCL, for CUDA and wgpu alike.
//!
//! No kernel adds floats atomically, and work is split by shape alone, so a result has the same bits every time.

pub(super) mod matmul;
pub(crate) mod norm;
pub(super) mod order;
pub(super) mod sums;
#[cfg(test)]
mod tests;
pub(crate) mod tile;
pub(crate) mod update;

use burn::backend::TensorMetadata;
use burn::tensor::{DType, Shape, Tensor};
pub(super) use burn_cubecl::Cube;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::ops::numeric::{empty_device_contiguous_dtype, zeros_client};
pub(super) use burn_cubecl::tensor::CubeTensor;
use cubecl::calculate_cube_count_elemwise;
use cubecl::prelude::{BufferArg, CubeCount, CubeDim};

use super::gpu_layout::{MAX_ELEMENTS, UNITS};

pub(super) trait Buffer {
    fn len(&self) -> usize;
    fn arg(&self) -> BufferArg;
    /// In row-major order without gaps, copied only if it is not so already.
    fn dense(self) -> Self;
    /// Dense, and of f32.
    fn floats(self) -> Self;
    /// Dense, and held by nobody else, so that a kernel may overwrite it.
    fn own(self) -> Self;
    /// The result of a kernel that reads this dense tensor as its buffer at `position`, and that result as an argument. It
    /// takes this tensor's place unless someone else holds that, so a unit may write only the element that it has read.
    fn overwritten(&self, position: usize) -> (Self, BufferArg)
    where
        Self: Sized;
    /// A dense tensor in another shape.
    fn shaped(self, shape: impl Into<Shape>) -> Self;
    /// A dense tensor on the same device, with any values.
    fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> Self;
    fn zeros(&self, len: usize, dtype: DType) -> Self;
}

impl Buffer for CubeTensor {
    fn len(&self) -> usize {
        self.shape().num_elements()
    }

    fn arg(&self) -> BufferArg {
        assert!(self.len() <= MAX_ELEMENTS, "a fused op on a GPU takes at most 2^31 values in a tensor");
        self.clone().into_buffer_arg()
    }

    fn dense(self) -> Self {
        into_contiguous(self)
    }

    fn floats(self) -> Self {
        cast(self, DType::F32).dense()
    }

    fn own(self) -> Self {
        let dense = self.dense();
        if dense.can_mut() { dense } else { dense.copy().dense() }
    }

    fn overwritten(&self, position: usize) -> (Self, BufferArg) {
        if self.can_mut() {
            return (self.clone(), BufferArg::alias(position, self.len()));
        }
        let result = self.empty(self.shape(), self.dtype);
        (result.clone(), result.arg())
    }

    fn shaped(self, shape: impl Into<Shape>) -> Self {
        Self::new_contiguous(self.client, self.device, shape.into(), self.handle, self.dtype)
    }

    fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> Self {
        empty_device_contiguous_dtype(self.client.clone(), self.device.clone(), shape.into(), dtype)
    }

    fn zeros(&self, len: usize, dtype: DType) -> Self {
        zeros_client(self.client.clone(), self.device.clone(), Shape::new([len]), dtype)
    }
}

/// For Burn's own ops on small tensors between two kernels.
pub(super) fn wrap<const D: usize>(tensor: CubeTensor) -> Tensor<D> {
    Tensor::from_primitive::<Cube>(tensor)
}

pub(super) fn unwrap<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    tensor.without_autodiff().try_into_primitive::<Cube>().expect("the tensor is on a GPU").dense()
}

/// At least so many units, in cubes of [`UNITS`], spread over the axes that the device allows.
pub(super) fn grid(on: &CubeTensor, units: usize) -> (CubeCount, CubeDim) {
    let dim = CubeDim::new_1d(UNITS as u32);
    (calculate_cube_count_elemwise(&on.client, units, dim), dim)
}

/// `launch!(kernel[on, units](arguments))` runs a kernel with bounds checks, on the device of the tensor `on`.
macro_rules! launch {
    ($kernel:ident[$on:expr, $units:expr]($($argument:expr),* $(,)?)) => {{
        let (count, dim) = $crate::ops::gpu::grid(&$on, $units);
        $kernel::launch(&$on.client, count, dim, $($argument),*)
    }};
}
pub(super) use launch;
