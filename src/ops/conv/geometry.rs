//! The sizes of a convolution.

/// Relates a fine grid to a coarse one, both `[samples, depth, height, width, channels]`. On each axis,
/// tap `t` of coarse position `c` lies on fine position `c * stride + t - before`, or on a zero beyond the grid.
///
/// A convolution goes from fine to coarse, and a transposed one back. Either way the weight is
/// `[coarse channels, fine channels, ..kernel]`, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) samples: usize,
    pub(crate) fine: Side,
    pub(crate) coarse: Side,
    pub(crate) kernel: [usize; 3],
    pub(crate) stride: [usize; 3],
    /// Less than the kernel.
    pub(crate) before: [usize; 3],
    pub(crate) is_transposed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Side {
    pub(crate) size: [usize; 3],
    pub(crate) channels: usize,
}

impl Side {
    pub(crate) fn volume(self) -> usize {
        self.size.iter().product()
    }

    pub(crate) fn shape(self, samples: usize) -> [usize; 5] {
        [samples, self.size[0], self.size[1], self.size[2], self.channels]
    }

    /// The values of so many samples.
    pub(crate) fn len(self, samples: usize) -> usize {
        samples * self.volume() * self.channels
    }
}

impl Geometry {
    pub(crate) fn input(&self) -> Side {
        if self.is_transposed { self.coarse } else { self.fine }
    }

    pub(crate) fn output(&self) -> Side {
        if self.is_transposed { self.fine } else { self.coarse }
    }

    pub(crate) fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    /// The fine values that one coarse value depends on.
    pub(crate) fn terms(&self) -> usize {
        self.taps() * self.fine.channels
    }

    pub(crate) fn weights(&self) -> usize {
        self.terms() * self.coarse.channels
    }

    /// The coarse positions of all samples.
    pub(crate) fn rows(&self) -> usize {
        self.samples * self.coarse.volume()
    }

    /// With a stride of 1, the way back is a convolution too, with the kernel mirrored.
    pub(super) fn reversed(&self) -> Self {
        let before = [0, 1, 2].map(|axis| self.kernel[axis] - 1 - self.before[axis]);
        Self { fine: self.coarse, coarse: self.fine, before, ..*self }
    }

    /// Where tap 0 of a coarse position lies on an axis of the fine grid.
    #[inline(always)]
    pub(super) fn corner(&self, axis: usize, position: usize) -> isize {
        (position * self.stride[axis]) as isize - self.before[axis] as isize
    }
}
