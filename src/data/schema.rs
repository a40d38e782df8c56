//! The arrays that a model takes, as plain data: for checking files, and for making up random batches.
//!
//! Inside the program channels are last. Only files and what users read or type have a [`Layout`].

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Serialize;

use crate::config::Choice;
use crate::size::grouped;

/// The label of a position that a loss leaves out.
pub(super) const NO_LABEL: f32 = -1.0;
/// PyTorch's `ignore_index`. Sources turn it into [`NO_LABEL`].
const PYTORCH_NO_LABEL: f32 = -100.0;
/// In one sample. It keeps every size that a graph derives from a shape within 64 bits.
const MAX_SAMPLE_VALUES: usize = 1 << 38;

/// Where images and grids have their channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Layout {
    #[default]
    ChannelsFirst,
    ChannelsLast,
}

impl Choice for Layout {
    const ALL: &[Self] = &[Self::ChannelsFirst, Self::ChannelsLast];

    fn name(self) -> &'static str {
        ["channels-first", "channels-last"][self as usize]
    }
}

impl Layout {
    fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }

    /// Whether a sample of so many axes has its channels moved. A list of points never has.
    pub(crate) fn moves_channels(self, axes: usize) -> bool {
        self == Self::ChannelsFirst && axes > 2
    }

    /// A sample's axes as users see them.
    pub(crate) fn outer<T: Clone>(self, inner: &[T]) -> Vec<T> {
        let mut axes = inner.to_vec();
        axes.rotate_right(usize::from(self.moves_channels(inner.len())));
        axes
    }

    /// As [`outer`](Self::outer), for a shape that starts with the samples.
    pub(crate) fn outer_batch(self, inner: &[usize]) -> Vec<usize> {
        [&inner[..1], &self.outer(&inner[1..])].concat()
    }

    pub(crate) fn inner(self, outer: &[usize]) -> Vec<usize> {
        let mut axes = outer.to_vec();
        axes.rotate_left(usize::from(self.moves_channels(outer.len())));
        axes
    }
}

#[derive(Clone)]
pub(crate) enum Axis {
    /// With the key that sets it, if there is one.
    Fixed(usize, Option<&'static str>),
    /// Named. The first array decides it for the others.
    Free(&'static str, RangeInclusive<usize>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Values {
    Finite,
    /// From -1 to 1.
    Pixels,
    /// Finite. After the first array it is optional, and drawn from a standard normal if absent.
    Noise,
    /// Whole numbers below this, or -1 for no label.
    Labels(usize),
    /// The same for a model whose classes are its output's channels. Files may also have -100 for no label.
    Classes(usize),
    /// From 0 to 1.
    Probabilities,
}

#[derive(Clone)]
pub(crate) struct ArraySpec {
    /// In an `.npz`.
    pub(crate) name: &'static str,
    /// Of a sample.
    pub(crate) axes: Vec<Axis>,
    pub(crate) values: Values,
}

#[derive(Clone)]
pub(crate) struct Schema {
    /// What the samples are called.
    pub(crate) samples: &'static str,
    /// Whether samples `2i` and `2i + 1` must be views of one place.
    pub(crate) is_paired: bool,
    /// The input first.
    pub(crate) arrays: Vec<ArraySpec>,
    /// If there is one, it decides the shapes in place of the arrays' axes.
    pub(crate) rule: Option<ShapeRule>,
}

/// Each array's sample shape, given the input's. The error names the layer that refuses it.
type ShapesOfInput = dyn Fn(&[usize]) -> Result<Vec<Vec<usize>>, String> + Send + Sync;

/// The shapes of a model that takes whatever its layers do.
#[derive(Clone)]
pub(crate) struct ShapeRule {
    /// Each array's sample shape, for one input that the model takes.
    pub(crate) example: Vec<Vec<usize>>,
    pub(crate) shapes: Arc<ShapesOfInput>,
    /// Whether the target is a set of points, of which a file may hold any number.
    pub(crate) has_free_target_length: bool,
}

impl ShapeRule {
    /// As [`Schema::shapes`], for an input with channels last. The error says why the model refuses it.
    pub(super) fn apply(&self, input: &[usize]) -> Result<Vec<Vec<usize>>, String> {
        if input.len() != self.example[0].len() {
            return Err(format!("a sample needs {} axes", self.example[0].len()));
        }
        match input.iter().try_fold(1usize, |values, &axis| values.checked_mul(axis)) {
            Some(1..=MAX_SAMPLE_VALUES) => (self.shapes)(input),
            _ => Err("a sample needs from 1 to 2^38 values".into()),
        }
    }

    fn of_outer(&self, outer: &[usize], layout: Layout) -> Result<Vec<Vec<usize>>, String> {
        self.apply(&layout.inner(outer)).map_err(|problem| {
            let (example, other) = (layout.outer(&self.example[0]), layout.other());
            let hint = match self.apply(&other.inner(outer)) {
                Ok(_) => format!(", or data.layout = \"{}\"", other.name()),
                Err(_) => String::new(),
            };
            format!("samples that the model takes, such as {example:?}{hint} ({problem})")
        })
    }
}

impl Schema {
    /// How many axes of an input of this `shape` count its samples: one or two, and just one if the schema has a rule. A
    /// lone grid or image needs none.
    pub(crate) fn leading_axes(&self, shape: &[usize]) -> usize {
        let (axes, most) = (self.arrays[0].axes.len(), if self.rule.is_some() { 1 } else { 2 });
        shape.len().saturating_sub(axes).clamp(usize::from(axes < 3), most).min(shape.len())
    }

    /// Each array's sample shape, given the `outer` shape of the first's. The error says what is expected.
    pub(crate) fn shapes(&self, outer: &[usize], layout: Layout) -> Result<Vec<Vec<usize>>, String> {
        if let Some(rule) = &self.rule {
            return rule.of_outer(outer, layout);
        }
        let fits = |shape: &[usize]| {
            let fits_axis = |(axis, len): (&Axis, &usize)| match axis {
                Axis::Fixed(fixed, _) => fixed == len,
                Axis::Free(_, range) => range.contains(len),
            };
            shape.len() == self.arrays[0].axes.len() && self.arrays[0].axes.iter().zip(shape).all(fits_axis)
        };
        let first = layout.inner(outer);
        if fits(&first) {
            return Ok(self.given(&first));
        }
        let other = layout.other();
        let hint = if fits(&other.inner(outer)) {
            format!(", or data.layout = \"{}\"", other.name())
        } else {
            String::new()
        };
        Err(self.describe(0, layout) + &hint)
    }

    pub(super) fn without_noise(&self) -> Self {
        let wanted = self
            .arrays
            .iter()
            .enumerate()
            .filter(|(index, array)| *index == 0 || array.values != Values::Noise);
        Self { arrays: wanted.map(|(_, array)| array.clone()).collect(), ..self.clone() }
    }

    /// With every free axis at its least, or else those of the rule's example.
    pub(crate) fn smallest_shapes(&self) -> Vec<Vec<usize>> {
        self.rule.as_ref().map_or_else(|| self.given(&[]), |rule| rule.example.clone())
    }

    fn given(&self, first: &[usize]) -> Vec<Vec<usize>> {
        let len = |axis: &Axis| match axis {
            Axis::Fixed(len, _) => *len,
            Axis::Free(name, range) => {
                let is_same =
                    |(axis, _): &(&Axis, &usize)| matches!(axis, Axis::Free(other, _) if other == name);
                *self.arrays[0].axes.iter().zip(first).find(is_same).map_or(range.start(), |(_, len)| len)
            }
        };
        self.arrays.iter().map(|array| array.axes.iter().map(len).collect()).collect()
    }

    /// As in `[grids, 19, depth, height, width] with 19 from model.in_channels`.
    pub(crate) fn describe(&self, array: usize, layout: Layout) -> String {
        let (mut names, mut notes) = (vec![self.samples.to_string()], Vec::new());
        for axis in layout.outer(&self.arrays[array].axes) {
            let (name, note) = match axis {
                Axis::Fixed(len, key) => (len.to_string(), key.map(|key| format!("{len} from {key}"))),
                Axis::Free(name, range) => {
                    (name.into(), Some(format!("{} to {} {name}", range.start(), grouped(*range.end()))))
                }
            };
            names.push(name);
            notes.extend(note.filter(|note| !notes.contains(note)));
        }
        format!("[{}] with {}", names.join(", "), notes.join(", "))
    }
}

impl Values {
    /// The error says what is expected.
    pub(super) fn check(self, value: f32) -> Result<(), String> {
        match self {
            Self::Pixels if !(-1.001..=1.001).contains(&value) => {
                Err("pixels run from -1 to 1; for bytes, use x / 127.5 - 1".into())
            }
            Self::Finite | Self::Noise if !value.is_finite() => {
                Err("every value must be finite as a float32".into())
            }
            Self::Labels(count) if value.fract() != 0.0 || !(-1.0..count as f32).contains(&value) => {
                Err(format!("a label is a place in model.classes, from 0 to {}, or -1 for none", count - 1))
            }
            Self::Classes(count)
                if value != PYTORCH_NO_LABEL && Self::Labels(count).check(value).is_err() =>
            {
                Err(format!("the model's classes run from 0 to {}, and -1 or -100 means no label", count - 1))
            }
            Self::Probabilities if !(0.0..=1.0).contains(&value) => {
                Err("a target of binary-cross-entropy runs from 0 to 1".into())
            }
            _ => Ok(()),
        }
    }

    /// Turns checked values of a file into those that a graph takes.
    pub(super) fn translate(self, values: &mut [f32]) {
        if let Self::Classes(_) = self {
            values.iter_mut().for_each(|label| *label = label.max(NO_LABEL));
        }
    }
}
