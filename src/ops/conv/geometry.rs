//! The sizes of a convolution.

/// Relates a fine grid to a coarse one, both `[samples, depth, height, width, channels]`. On each axis,
/// tap `t` of coarse position `c` lies on fine position `c * stride + t * dilation - before`, or on a zero
/// beyond the grid.
///
/// A convolution goes from fine to coarse, and a transposed one back. Either way the weight is
/// `[coarse channels, fine channels, ..kernel]`, as in PyTorch, or `[channels, 1, ..kernel]` if it is depthwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) samples: usize,
    pub(crate) fine: Side,
    pub(crate) coarse: Side,
    pub(crate) kernel: [usize; 3],
    pub(crate) stride: [usize; 3],
    pub(crate) dilation: [usize; 3],
    pub(crate) before: [isize; 3],
    pub(crate) is_transposed: bool,
    /// Whether each channel is convolved by itself.
    pub(crate) is_depthwise: bool,
    /// Whether the calls that share its packed weight or its sums can have other sizes and another `before`.
    pub(crate) has_slabs: bool,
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
        self.taps() * if self.is_depthwise { 1 } else { self.fine.channels }
    }

    pub(crate) fn weights(&self) -> usize {
        self.terms() * self.coarse.channels
    }

    /// The coarse positions of all samples.
    pub(crate) fn rows(&self) -> usize {
        self.samples * self.coarse.volume()
    }

    /// The fine positions from a kernel's first tap to its last.
    pub(super) fn span(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilation[axis] + 1
    }

    /// How far the last coarse position's taps reach past the fine grid's end.
    pub(super) fn after(&self, axis: usize) -> isize {
        self.corner(axis, self.coarse.size[axis] - 1) + self.span(axis) as isize
            - self.fine.size[axis] as isize
    }

    /// With a stride of 1, the way back is a convolution too, with the kernel mirrored.
    pub(super) fn reversed(&self) -> Self {
        let before = [0, 1, 2].map(|axis| self.span(axis) as isize - 1 - self.before[axis]);
        Self { fine: self.coarse, coarse: self.fine, before, ..*self }
    }

    /// Where tap 0 of a coarse position lies on an axis of the fine grid.
    #[inline(always)]
    pub(super) fn corner(&self, axis: usize, position: usize) -> isize {
        (position * self.stride[axis]) as isize - self.before[axis]
    }
}
