//! One value of each point of a copy: its name, its type, and where it comes from.

use std::path::Path;

use super::Kind;
use crate::formats::element::Element::{self, *};
use crate::formats::scan::record::{Field, Value};

/// What a column's values are like.
#[derive(Clone, Copy)]
pub(in crate::formats) struct Range {
    /// The least and the greatest.
    pub(in crate::formats) ends: [f64; 2],
    pub(in crate::formats) is_whole: bool,
    pub(super) has_text: bool,
    /// Each is a byte times 256 or 257, as 8-bit colours are in LAS.
    pub(super) is_widened_byte: bool,
}

impl Range {
    pub(super) const EMPTY: Self = Self {
        ends: [f64::INFINITY, f64::NEG_INFINITY],
        is_whole: true,
        has_text: false,
        is_widened_byte: true,
    };

    pub(super) fn include(&mut self, value: &Value) {
        let number = value.real();
        self.ends = [self.ends[0].min(number), self.ends[1].max(number)];
        self.is_whole &= number.fract() == 0.0;
        self.has_text |= matches!(value, Value::Text(_));
        self.is_widened_byte &= number % 256.0 == 0.0 || number % 257.0 == 0.0;
    }

    pub(super) fn join(&mut self, other: &Self) {
        self.ends = [self.ends[0].min(other.ends[0]), self.ends[1].max(other.ends[1])];
        self.is_whole &= other.is_whole;
        self.has_text |= other.has_text;
        self.is_widened_byte &= other.is_widened_byte;
    }
}

#[derive(Clone)]
pub(super) enum Source {
    /// The point's value at this place.
    Value(usize),
    /// The byte of an integer that starts at this bit.
    Byte(Box<Source>, u8),
    /// Times a factor, and rounded.
    Scaled(Box<Source>, f64),
    /// Red, green and blue bytes as PCL packs them.
    Packed(Box<[Source; 3]>),
    /// A number that the file does not hold: the point's new class, or its scan's index.
    Given,
}

impl Source {
    pub(super) fn value(&self, values: &[Value], given: i16) -> Value {
        let number = |source: &Self| source.value(values, given).real();
        match self {
            Self::Value(place) => values[*place].clone(),
            Self::Byte(source, bit) => Value::Whole(number(source) as i128 >> bit & 0xff),
            Self::Scaled(source, factor) => Value::Whole((number(source) * factor).round() as i128),
            Self::Packed(bytes) => {
                Value::Whole(bytes.iter().fold(0, |bits, byte| bits << 8 | number(byte) as i128))
            }
            Self::Given => Value::Whole(given.into()),
        }
    }
}

#[derive(Clone)]
pub(in crate::formats) struct Column {
    /// Its field's, in letters that every format takes.
    pub(in crate::formats) name: String,
    /// Its place in a field of several values.
    pub(super) part: Option<usize>,
    /// `None` in text, and until a type is chosen for a field that declares none.
    pub(in crate::formats) element: Option<Element>,
    pub(in crate::formats) range: Range,
    pub(super) source: Source,
}

impl Column {
    /// A column of whole numbers that the scan does not have as such.
    pub(super) fn new(name: &str, element: Element, source: Source) -> Self {
        let range = Range { ends: [0.0; 2], ..Range::EMPTY };
        Self { name: name.into(), part: None, element: Some(element), range, source }
    }

    /// One for each of a point's values, which have these `ranges`. No two fields get the same name.
    pub(super) fn of_fields(fields: &[Field], ranges: &[Range]) -> Vec<Self> {
        let (mut columns, mut names) = (Vec::new(), std::collections::HashSet::new());
        for (field, number) in fields.iter().zip(1..) {
            let words: Vec<_> =
                field.name.split(|letter: char| !letter.is_alphanumeric() && letter != '_').collect();
            let mut name = words.join("_").trim_matches('_').to_string();
            if name.is_empty() || !names.insert(name.clone()) {
                name = format!("{}_{number}", if name.is_empty() { "column" } else { &name });
            }
            for part in 0..field.count {
                columns.push(Self {
                    name: name.clone(),
                    part: (field.count > 1).then_some(part),
                    element: field.element,
                    range: ranges[columns.len()],
                    source: Source::Value(columns.len()),
                });
            }
        }
        columns
    }

    /// For a format without fields of several values.
    pub(in crate::formats) fn flat_name(&self) -> String {
        self.part.map_or(self.name.clone(), |part| format!("{}_{part}", self.name))
    }

    /// As that `axis` of a turned normal, under the name that the format's readers look for.
    pub(super) fn as_normal(&self, axis: usize, kind: Kind) -> Self {
        let name =
            if kind == Kind::Pcd { ["normal_x", "normal_y", "normal_z"] } else { ["nx", "ny", "nz"] }[axis];
        let element = if kind == Kind::Pcd || self.element == Some(F32) { F32 } else { F64 };
        let range = Range { is_whole: false, has_text: false, ..self.range };
        Self { name: name.into(), part: None, element: Some(element), range, source: self.source.clone() }
    }

    /// Takes a type that the format has and that holds the values.
    pub(super) fn choose_type(&mut self, kind: Kind, out: &Path) {
        let Range { ends, is_whole, .. } = self.range;
        let first_of = |types: &[Element]| types.iter().copied().find(|known| is_whole && known.holds(ends));
        let element = match self.element {
            _ if matches!(kind, Kind::Text(_)) => return,
            None => first_of(&[U8, I32, I64]).unwrap_or(F64),
            Some(Bool) => U8,
            Some(F16 | Bf16) => F32,
            Some(element) => element,
        };
        let is_too_wide = kind == Kind::Ply && matches!(element, I64 | U64);
        if is_too_wide && ends.iter().any(|end| end.abs() > 2f64.powi(53)) {
            log::warn!(
                "{}: PLY has no 64-bit integers, so `{}` is rounded to doubles",
                out.display(),
                self.name
            );
        }
        self.element = Some(if is_too_wide { first_of(&[I32, U32]).unwrap_or(F64) } else { element });
    }
}
