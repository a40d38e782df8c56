//! What pooling, upsampling, padding and slicing do along one axis, by PyTorch's definitions.

use std::ops::Range;

use crate::graph::{Reach, Sliding};
use crate::ops::resample::Tap;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    /// With `is_ceil` a last window may reach past the padding.
    Pool {
        window: Sliding,
        is_ceil: bool,
        divisor: Divisor,
    },
    /// Windows that cover the axis evenly, so many in all. A sum over one is a mean.
    Adaptive(usize),
    /// The whole axis, to one position.
    Reduce {
        is_mean: bool,
    },
    /// `is_exact` goes by the centres of the positions.
    Nearest {
        size: Size,
        is_exact: bool,
    },
    Linear {
        size: Size,
        aligns_corners: bool,
    },
    /// Before and after. A negative amount crops.
    Pad {
        amounts: [isize; 2],
        padding: Padding,
    },
    /// As in Python: a negative bound counts from the end.
    Slice {
        start: isize,
        end: isize,
        step: usize,
    },
    /// One of so many equal parts.
    Part {
        index: usize,
        count: usize,
    },
    Flip,
    Roll(isize),
    /// The whole axis so many times over.
    Repeat(usize),
}

/// What a window's sum is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Divisor {
    One,
    /// Its positions on the axis.
    Inside,
    /// Those and the ones in the padding.
    Padded,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Size {
    Fixed(usize),
    Scale(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Padding {
    Zeros,
    Reflect,
    Replicate,
    Circular,
}

impl Size {
    fn of(self, len: usize) -> usize {
        match self {
            Self::Fixed(size) => size,
            Self::Scale(scale) => (len as f64 * scale) as usize,
        }
    }

    /// The input positions between two output positions.
    fn step(self, len: usize) -> f64 {
        match self {
            Self::Scale(scale) if self.of(len) != len => scale.recip(),
            _ => len as f64 / self.of(len) as f64,
        }
    }

    /// The whole number that it scales by, if it is one.
    pub(super) fn factor(self, len: usize) -> Option<usize> {
        let is_whole =
            self.of(len).is_multiple_of(len) && !matches!(self, Self::Scale(scale) if scale.fract() != 0.0);
        is_whole.then(|| self.of(len) / len)
    }
}

fn bounds(start: isize, end: isize, len: usize) -> Range<usize> {
    let place =
        |bound: isize| if bound < 0 { len.saturating_add_signed(bound) } else { len.min(bound as usize) };
    place(start)..place(end)
}

impl Rule {
    /// The output's length, from the input's.
    pub(in crate::graph) fn output_len(self, len: usize) -> Result<usize, String> {
        Ok(match self {
            Self::Pool { window, is_ceil: false, .. } => window.travel(len)? / window.stride + 1,
            Self::Pool { window, .. } => {
                let count = window.travel(len + window.stride - 1)? / window.stride + 1;
                // No window starts behind the axis.
                count
                    - usize::from((count - 1) * window.stride >= len.saturating_add_signed(window.padding[0]))
            }
            Self::Adaptive(count) => count,
            Self::Reduce { .. } => 1,
            Self::Nearest { size, .. } | Self::Linear { size, .. } => size.of(len),
            Self::Pad { amounts: [before, after], padding } => {
                let most = match padding {
                    Padding::Reflect => len as isize - 1,
                    Padding::Circular => len as isize,
                    Padding::Zeros | Padding::Replicate => isize::MAX,
                };
                if before.max(after) > most {
                    return Err(format!("a side of {len} is too short to pad by {}", before.max(after)));
                }
                len.saturating_add_signed(before + after)
            }
            Self::Slice { start, end, step } => bounds(start, end, len).len().div_ceil(step),
            Self::Part { count, .. } if !len.is_multiple_of(count) => {
                return Err(format!("a side of {len} has no {count} equal parts"));
            }
            Self::Part { count, .. } => len / count,
            Self::Flip | Self::Roll(_) => len,
            Self::Repeat(count) => len.saturating_mul(count),
        })
    }

    /// The most taps that an output has.
    pub(super) fn width(self, len: usize) -> usize {
        match self {
            Self::Pool { window, .. } => window.kernel,
            Self::Adaptive(count) => len.min(len.div_ceil(count) + 1),
            Self::Reduce { .. } => len,
            Self::Linear { .. } => 2,
            _ => 1,
        }
    }

    /// At least as many as the taps that fall on any one input.
    pub(in crate::graph) fn readers(self, len: usize) -> usize {
        match self {
            Self::Pool { window, .. } => window.kernel,
            Self::Pad { amounts: [before, after], padding: Padding::Replicate } => {
                1 + (before.max(0) + after.max(0)) as usize
            }
            _ => self.width(len) * (self.output_len(len).unwrap_or(0).div_ceil(len) + 2),
        }
    }

    /// Lists the taps of one `output`, on an axis of this length.
    pub(in crate::graph) fn taps(self, len: usize, output: usize, add: &mut dyn FnMut(Tap)) {
        let mut evenly = |indices: &mut dyn Iterator<Item = usize>, count: usize| {
            indices.for_each(|index| add(Tap { index, weight: 1.0 / count as f32 }));
        };
        let (place, last) = (output as isize, len as isize - 1);
        let index = match self {
            Self::Pool { window, divisor, .. } => {
                let first = place * window.stride as isize - window.padding[0];
                let places = (first..).step_by(window.dilation).take(window.kernel);
                let inside = places.clone().filter(|place| (0..=last).contains(place));
                let count = match divisor {
                    Divisor::One => 1,
                    Divisor::Inside => inside.clone().count(),
                    Divisor::Padded => places.filter(|&place| place <= last + window.padding[1]).count(),
                };
                return evenly(&mut inside.map(|place| place as usize), count);
            }
            Self::Adaptive(count) => {
                let window = output * len / count..((output + 1) * len).div_ceil(count);
                return evenly(&mut window.clone(), window.len());
            }
            Self::Reduce { is_mean } => return evenly(&mut (0..len), if is_mean { len } else { 1 }),
            Self::Linear { size, aligns_corners } => {
                let source = match aligns_corners {
                    true => output as f64 * last as f64 / (size.of(len) - 1).max(1) as f64,
                    false => ((output as f64 + 0.5) * size.step(len) - 0.5).clamp(0.0, last as f64),
                };
                let (index, weight) = (source as usize, source.fract() as f32);
                add(Tap { index, weight: 1.0 - weight });
                return (weight > 0.0).then_some(Tap { index: index + 1, weight }).into_iter().for_each(add);
            }
            // PyTorch rounds this product to f32, which decides where a tie falls.
            Self::Nearest { size, is_exact } => (((output as f32 + if is_exact { 0.5 } else { 0.0 })
                * size.step(len) as f32) as isize)
                .min(last),
            Self::Pad { amounts: [before, _], padding } => match (place - before, padding) {
                (place, Padding::Zeros) if !(0..=last).contains(&place) => return,
                (place, Padding::Reflect) => last - (last - place.abs()).abs(),
                (place, Padding::Circular) => place.rem_euclid(len as isize),
                (place, _) => place.clamp(0, last),
            },
            Self::Slice { start, end, step } => (bounds(start, end, len).start + output * step) as isize,
            Self::Part { index, count } => (index * (len / count) + output) as isize,
            Self::Flip => last - place,
            Self::Roll(shift) => (place - shift).rem_euclid(len as isize),
            Self::Repeat(_) => (output % len) as isize,
        };
        add(Tap { index: index as usize, weight: 1.0 });
    }

    /// On a sample's first axis.
    pub(super) fn reach(self, len: usize, is_sum: bool) -> Reach {
        // An input slice is read by its own `stride` outputs, and by so many `more` on either side.
        let finer = |size: Size, more: fn(usize) -> usize| match size.factor(len) {
            Some(stride) => {
                Reach::Finer { stride, before: more(stride) as isize, span: stride + 2 * more(stride) }
            }
            None => Reach::Whole,
        };
        match self {
            Self::Pool { window, .. } => window.reach(),
            Self::Reduce { .. } | Self::Adaptive(1) if is_sum => Reach::Total,
            Self::Nearest { size, .. } => finer(size, |_| 0),
            Self::Linear { size, aligns_corners: false } => finer(size, |stride| stride / 2),
            Self::Linear { size, aligns_corners: true } => finer(size, |stride| stride),
            Self::Pad { amounts: [before, _], padding: Padding::Zeros } => {
                Reach::Coarser { stride: 1, before, span: 1 }
            }
            Self::Pad { amounts: [before, after], padding: Padding::Reflect | Padding::Replicate } => {
                // A reflected slice lies up to twice the padding from its place.
                let farthest = 2 * before.max(after).max(0);
                Reach::Coarser { stride: 1, before: before + farthest, span: 2 * farthest as usize + 1 }
            }
            Self::Slice { start, end, step } => {
                Reach::Coarser { stride: step, before: -(bounds(start, end, len).start as isize), span: 1 }
            }
            _ => Reach::Whole,
        }
    }
}
