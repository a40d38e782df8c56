//! A model's outputs for a batch in pieces of a bounded size, and the classes that they stand for.

use std::ops::Range;

use super::state::values;
use super::{Model, Part, most_likely};
use crate::data::{Batch, Piece};
use crate::error::Result;
use crate::schedule::plan::Strategy;
use crate::size::FLOAT;

/// A piece has at most so many values, unless one slice has more.
const PIECE_VALUES: usize = 1 << 14;

/// Images and grids are handled slice by slice, and any other sample whole.
fn is_sliced(shape: &[usize]) -> bool {
    shape.len() > 2
}

/// The values of a slice, or of a sample that is handled whole.
fn unit_len(shape: &[usize]) -> usize {
    shape[usize::from(is_sliced(shape))..].iter().product()
}

/// What a piece's classes, its target and a slice of the input take, for arrays of these `shapes`.
pub(crate) fn piece_bytes(shapes: &[Vec<usize>]) -> usize {
    3 * FLOAT * shapes.iter().map(|shape| unit_len(shape)).fold(PIECE_VALUES, usize::max)
}

/// Some slices of one sample's output.
pub(crate) struct Output<'a> {
    /// Of the whole sample's output.
    shape: &'a [usize],
    pub(crate) sample: usize,
    pub(crate) slices: Range<usize>,
    pub(crate) values: &'a [f32],
}

impl Output<'_> {
    /// Whether no more of its sample follows.
    pub(crate) fn is_last(&self) -> bool {
        self.slices.end == self.shape[0]
    }

    /// The most likely class at each position, spelt as a label. A lone channel is the logit of class 1.
    pub(crate) fn classes(&self) -> Vec<f32> {
        let class = |logits: &[f32]| match logits {
            &[logit] => f32::from(logit > 0.0),
            _ => most_likely(logits) as f32,
        };
        let &[classes, positions] = self.shape else {
            return self.values.chunks_exact(self.shape[self.shape.len() - 1]).map(class).collect();
        };
        // A sequence has its classes first.
        let (mut logits, mut found) = (vec![0.0; classes], Vec::with_capacity(positions));
        for position in 0..positions {
            logits
                .iter_mut()
                .zip(self.values.chunks(positions))
                .for_each(|(logit, row)| *logit = row[position]);
            found.push(class(&logits));
        }
        found
    }

    /// The batch's target at the same positions.
    pub(crate) fn target(&self, batch: &Batch) -> Result<Vec<f32>> {
        let slices = if is_sliced(self.shape) { self.slices.clone() } else { 0..batch.shapes()[1][0] };
        batch.read(&Piece { array: 1, samples: self.sample..self.sample + 1, slices })
    }
}

/// Runs the whole model in eval mode, and hands `take` all its outputs in order. `shape` is that of one sample's.
pub(crate) fn for_each_output(
    model: &Model,
    batch: &mut Batch,
    strategy: Strategy,
    shape: &[usize],
    mut take: impl FnMut(&Batch, Output) -> Result<()>,
) -> Result<()> {
    let (sample_len, unit) = (shape.iter().product::<usize>(), unit_len(shape));
    let (slice_len, most, mut done) = (sample_len / shape[0], (PIECE_VALUES / unit).max(1) * unit, 0);
    for chunk in batch.split.chunks() {
        let outputs = values(model.infer(Part::Whole, batch, chunk, strategy)?);
        let mut rest = &outputs[..];
        while !rest.is_empty() {
            let (sample, start) = (done / sample_len, done % sample_len);
            let (values, later) = rest.split_at(rest.len().min(most).min(sample_len - start));
            take(
                batch,
                Output {
                    shape,
                    sample,
                    slices: start / slice_len..(start + values.len()) / slice_len,
                    values,
                },
            )?;
            (rest, done) = (later, done + values.len());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_lie_along_pytorchs_second_axis() {
        let values = [0.5, -1.0, 2.0, 1.0, -3.0, 0.0];
        let classes =
            |shape: &[usize]| Output { shape, sample: 0, slices: 0..shape[0], values: &values }.classes();
        assert_eq!(classes(&[6]), [2.0]);
        assert_eq!(classes(&[2, 3]), [1.0, 0.0, 0.0]);
        assert_eq!(classes(&[1, 2, 3]), [2.0, 0.0]);
        assert_eq!(classes(&[3, 2, 1]), [1.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    }
}
