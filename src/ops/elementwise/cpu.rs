//! The kernels on Flex. The result is walked in short runs, and a strided operand's run is gathered first.

use burn::backend::TensorMetadata;
use burn_flex::{Flex, FlexTensor};

use super::{Function, FunctionKernels, MAX_AXES, Mask, Operation, Strided, StridedKernels, math};
use crate::ops::kernel::{Dense, Isa, RUN, dispatch, for_each, overwrite, to_flex, unfilled};
use crate::size::FLOAT;

/// The values of a run, which stay in the first cache.
const SHORT: usize = 1024;

pub(crate) fn scratch_bytes(threads: usize) -> usize {
    threads * 2 * SHORT * FLOAT
}

struct Operand {
    values: Dense<f32>,
    /// Lengths and strides, innermost first, with neighbours merged where they can be. Empty if it is read as it lies.
    axes: Vec<[usize; 2]>,
}

impl Operand {
    fn new(tensor: FlexTensor, view: Option<&Strided>) -> Self {
        let mut merged = Vec::<[usize; 2]>::new();
        if let Some(Strided { shape, axes }) = view.filter(|view| !view.is_identity()) {
            for &(len, axis) in axes.iter().rev().filter(|(len, _)| *len > 1) {
                let stride = axis.map_or(0, |axis| shape[axis + 1..].iter().product());
                match merged.last_mut() {
                    Some([inner, step]) if *inner * *step == stride => *inner *= len,
                    _ => merged.push([len, stride]),
                }
            }
        }
        Self { values: Dense::new(tensor), axes: merged }
    }

    /// Fills `run` with the values from `start` on.
    fn read(&self, start: usize, mut run: &mut [f32]) {
        let Some(&[width, step]) = self.axes.first() else {
            return run.copy_from_slice(&self.values[start..][..run.len()]);
        };
        let (mut place, mut rest, mut offset) = ([0; MAX_AXES], start, 0);
        for (place, [len, stride]) in place.iter_mut().zip(&self.axes) {
            (*place, rest) = (rest % len, rest / len);
            offset += *place * stride;
        }
        while !run.is_empty() {
            let row;
            (row, run) = run.split_at_mut(run.len().min(width - place[0]));
            match step {
                0 => row.fill(self.values[offset]),
                1 => row.copy_from_slice(&self.values[offset..][..row.len()]),
                _ => row
                    .iter_mut()
                    .zip(self.values[offset..].iter().step_by(step))
                    .for_each(|(to, from)| *to = *from),
            }
            offset -= std::mem::take(&mut place[0]) * step;
            for (place, &[len, stride]) in place.iter_mut().zip(&self.axes).skip(1) {
                (*place, offset) = (*place + 1, offset + stride);
                if *place < len {
                    break;
                }
                (*place, offset) = (0, offset - len * stride);
            }
        }
    }

    fn run<'a>(&'a self, start: usize, room: &'a mut [f32]) -> &'a [f32] {
        if self.axes.is_empty() {
            return &self.values[start..][..room.len()];
        }
        self.read(start, room);
        room
    }
}

/// `change` gets each run of the `first` operand's values to overwrite, and the same runs of the `others`.
fn sweep<const N: usize>(
    (first, view): (FlexTensor, Option<&Strided>),
    others: [Operand; N],
    dims: [usize; 5],
    change: impl Fn(&mut [f32], [&[f32]; N]) + Sync,
) -> FlexTensor {
    let walk = |output: &mut [f32], first: Option<Operand>| {
        for_each(
            output.chunks_mut(RUN / 4).enumerate(),
            || [[0.0; SHORT]; N],
            |rooms, (piece, output)| {
                for (run, start) in output.chunks_mut(SHORT).zip((piece * RUN / 4..).step_by(SHORT)) {
                    first.iter().for_each(|first| first.read(start, run));
                    let mut operands = others.iter();
                    let runs = rooms.each_mut().map(|room| {
                        operands.next().expect("one for each room").run(start, &mut room[..run.len()])
                    });
                    change(run, runs);
                }
            },
        );
    };
    if first.is_unique() && view.is_none_or(Strided::is_identity) && first.shape().dims() == dims {
        return overwrite(first, |values| walk(values, None));
    }
    let mut output = unfilled(dims.iter().product());
    walk(&mut output, Some(Operand::new(first, view)));
    to_flex(output, dims)
}

pub(super) fn mask(&Mask { key, first, probability }: &Mask, len: usize) -> Vec<f32> {
    let (isa, kept, mut factors) = (Isa::current(), (1.0 - probability).recip(), unfilled(len));
    for_each(
        factors.chunks_mut(RUN).enumerate(),
        || (),
        |(), (piece, factors)| {
            dispatch!(isa, |_| for (factor, index) in factors.iter_mut().zip(first + piece * RUN..) {
                *factor = if key.with(index).unit() < probability { 0.0 } else { kept };
            });
        },
    );
    factors
}

impl FunctionKernels for Flex {
    fn apply(input: FlexTensor, function: Function) -> FlexTensor {
        let (isa, dims) = (Isa::current(), input.shape().dims());
        sweep((input, None), [], dims, |run, []| dispatch!(isa, |_| math::apply(function, run)))
    }

    fn times_slope(gradient: FlexTensor, at: FlexTensor, function: Function) -> FlexTensor {
        let (isa, dims) = (Isa::current(), gradient.shape().dims());
        sweep((gradient, None), [Operand::new(at, None)], dims, |run, [at]| {
            dispatch!(isa, |_| math::times_slope(function, run, at))
        })
    }
}

impl StridedKernels for Flex {
    fn strided_copy(input: FlexTensor, view: Strided, dims: [usize; 5]) -> FlexTensor {
        sweep((input, Some(&view)), [], dims, |_, []| ())
    }

    fn combine(
        left: FlexTensor,
        right: FlexTensor,
        operation: Operation,
        views: [Strided; 2],
        dims: [usize; 5],
    ) -> FlexTensor {
        let isa = Isa::current();
        sweep((left, Some(&views[0])), [Operand::new(right, Some(&views[1]))], dims, |run, [right]| {
            dispatch!(isa, |_| math::combine(operation, run, right))
        })
    }

    fn times_partial(
        gradient: FlexTensor,
        left: FlexTensor,
        right: FlexTensor,
        operation: Operation,
        side: usize,
        views: [Strided; 2],
    ) -> FlexTensor {
        let (isa, dims) = (Isa::current(), gradient.shape().dims());
        let values = [Operand::new(left, Some(&views[0])), Operand::new(right, Some(&views[1]))];
        sweep((gradient, None), values, dims, |run, values| {
            dispatch!(isa, |_| math::times_partial(operation, side, run, values))
        })
    }
}
