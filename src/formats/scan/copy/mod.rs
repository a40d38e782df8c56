//! A copy of a scan with all its fields, moved or with new classes, in any format that can be written.

mod colour;
mod column;
mod merged;
#[cfg(test)]
mod tests;
mod write;

use std::path::Path;

pub(in crate::formats) use column::Column;
use column::{Range, Source};
pub(crate) use merged::MergedCopy;
use nalgebra::{Matrix3, Matrix4, Vector3};

use super::fields::{Picker, is_class};
use super::record::Value;
use super::{Format, ScanFile, is_usable};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::las::{self, CoordinateSystem};
use crate::formats::{BUFFER_BYTES, has_extension, ply};

/// What a conversion holds for each value of a point.
pub(super) const COLUMN_BYTES: usize = 768;

/// Takes a point's new position and the values of its [`Column`]s.
type RowSink<'a> = &'a mut dyn FnMut([f64; 3], &[Value]) -> Result<()>;
/// Shows its argument every point.
pub(in crate::formats) type Rows<'a> = &'a dyn Fn(RowSink) -> Result<()>;

/// From a scan's stored coordinates to those of its copy.
pub(crate) struct Motion {
    /// It is rigid, but for any change of units.
    pub(crate) transform: Matrix4<f64>,
    pub(crate) rotation: Matrix3<f64>,
    /// That of the new coordinates. With `None`, a copy of a LAS file keeps its own.
    pub(crate) system: Option<CoordinateSystem>,
}

impl Motion {
    fn still(system: Option<CoordinateSystem>) -> Self {
        Self { transform: Matrix4::identity(), rotation: Matrix3::identity(), system }
    }

    pub(in crate::formats) fn place(&self, position: [f64; 3]) -> [f64; 3] {
        self.transform.transform_point(&position.into()).into()
    }

    pub(in crate::formats) fn direction(&self, direction: [f64; 3]) -> [f64; 3] {
        (self.rotation * Vector3::from(direction)).into()
    }

    /// What it multiplies lengths along x by.
    pub(in crate::formats) fn stretch(&self) -> f64 {
        self.transform.column(0).xyz().norm()
    }
}

/// The format of a copy.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ply,
    Pcd,
    Las,
    /// With what parts the cells.
    Text(char),
}

const KINDS: [(&str, Kind); 8] = [
    ("ply", Kind::Ply),
    ("pcd", Kind::Pcd),
    ("las", Kind::Las),
    ("laz", Kind::Las),
    ("xyz", Kind::Text(' ')),
    ("txt", Kind::Text(' ')),
    ("csv", Kind::Text(',')),
    ("tsv", Kind::Text('\t')),
];

impl Kind {
    fn of(path: &Path) -> Result<Self> {
        let kind = KINDS.iter().find(|(ending, _)| has_extension(path, ending)).map(|&(_, kind)| kind);
        kind.ok_or_else(|| {
            let endings = KINDS.map(|(ending, _)| ending).join(", .");
            Error::file(path, format_args!("a scan cannot be written so; end the name in one of .{endings}"))
        })
    }
}

/// A copy that is known to be possible, and waits for its [`Motion`].
pub(crate) struct MovedCopy {
    file: ScanFile,
    out: AtomicFile,
    /// `None` from LAS to LAS and from PLY to PLY, where all else passes through as bytes.
    conversion: Option<Conversion>,
    /// What writing it will hold, besides reading the scan.
    pub(crate) bytes: usize,
}

impl MovedCopy {
    pub(crate) fn create(file: &ScanFile, path: &Path) -> Result<Self> {
        let kind = Kind::of(path)?;
        let (out, facts) = (AtomicFile::create(path)?, file.inspect(|_| ())?);
        let conversion = match (facts.format, kind) {
            (Format::Las, Kind::Las) | (Format::Ply, Kind::Ply) => None,
            _ => Some(Conversion::new(file, path, kind)?),
        };
        let compressing = match conversion.as_ref().and_then(|conversion| conversion.layout.as_ref()) {
            _ if !has_extension(path, "laz") => 0,
            Some(layout) => layout.compressing_bytes(facts.points),
            None => facts.compressing_bytes,
        };
        let bytes = 3 * BUFFER_BYTES + facts.converting_bytes() + compressing;
        Ok(Self { file: file.clone(), out, conversion, bytes })
    }

    pub(crate) fn write(self, motion: &Motion) -> Result<()> {
        let Self { file, mut out, conversion, .. } = self;
        let written = match (conversion, file.open()?) {
            (Some(conversion), _) => conversion.write(&file, &mut out, motion, &[]),
            (None, (input, length, Format::Las)) => {
                if motion.system.is_none() && file.coordinate_system()?.is_known() {
                    let path = out.path().display();
                    log::warn!(
                        "{path}: it names the source's coordinate system, since the target names none"
                    );
                }
                las::Original::open(&file.path, input, length)?.displace(&mut out, motion)
            }
            (None, (mut input, ..)) => ply::displace(&file.path, &mut input, &mut out, motion),
        };
        file.check_unchanged().and(written).and_then(|()| out.commit())
    }
}

/// Writes a scan as a PLY whose `label` has a class for each usable point.
pub(super) fn write_labelled(file: &ScanFile, out: &mut AtomicFile, classes: &[i16]) -> Result<()> {
    let mut conversion = Conversion::new(file, out.path(), Kind::Ply)?;
    if let Some(old) = conversion
        .columns
        .iter()
        .position(|column| column.name == "label")
        .or_else(|| conversion.columns.iter().position(|column| is_class(&column.name)))
    {
        conversion.columns.remove(old);
    }
    conversion.columns.push(Column::new("label", Element::I32, Source::Given));
    conversion.write(file, out, &Motion::still(None), classes)
}

/// How a scan's fields are written in another format.
struct Conversion {
    kind: Kind,
    /// After x, y and z.
    columns: Vec<Column>,
    /// The places of the normal among a point's values.
    normal: Option<[usize; 3]>,
    /// Of each coordinate.
    bounds: [Range; 3],
    points: usize,
    viewpoint: Option<[f64; 3]>,
    layout: Option<las::Layout>,
}

impl Conversion {
    /// Reads the scan once, since the values of its fields decide their types.
    fn new(file: &ScanFile, out: &Path, kind: Kind) -> Result<Self> {
        let (mut bounds, mut ranges) = ([Range::EMPTY; 3], Vec::new());
        let facts = file.read_values(|point, values| {
            bounds.iter_mut().zip(point.position).for_each(|(range, axis)| range.include(&Value::Real(axis)));
            ranges.resize(values.len(), Range::EMPTY);
            ranges.iter_mut().zip(&*values).for_each(|(range, value)| range.include(value));
        })?;
        let all = Column::of_fields(&facts.fields, &ranges);
        let names: Vec<_> = all.iter().map(Column::flat_name).collect();
        let picker = Picker::new(names.iter().map(String::as_str)).expect("a scan has x, y and z");
        let (position, normal) = (picker.position(), picker.normal());

        let is_other =
            |place: &usize| !position.contains(place) && normal.is_none_or(|normal| !normal.contains(place));
        let mut columns: Vec<_> = (0..all.len()).filter(is_other).map(|place| all[place].clone()).collect();
        colour::convert(&mut columns, kind);
        let normals =
            normal.iter().flatten().enumerate().map(|(axis, &place)| all[place].as_normal(axis, kind));
        columns.splice(..0, normals);

        let mut lost: Vec<_> =
            facts.fields.iter().filter(|field| field.count == 0).map(|field| field.name.clone()).collect();
        let is_text = matches!(kind, Kind::Text(_));
        lost.extend(
            columns.extract_if(.., |column| column.range.has_text && !is_text).map(|column| column.name),
        );
        if !lost.is_empty() {
            log::warn!("{}: it cannot hold text or lists, so it lacks the fields {lost:?}", out.display());
        }
        columns.iter_mut().for_each(|column| column.choose_type(kind, out));
        let layout = (kind == Kind::Las).then(|| las::Layout::new(out, &columns)).transpose()?;
        Ok(Self { kind, columns, normal, bounds, points: facts.points, viewpoint: facts.viewpoint, layout })
    }

    fn write(&self, file: &ScanFile, out: &mut AtomicFile, motion: &Motion, classes: &[i16]) -> Result<()> {
        self.write_rows(out, motion, &|take| self.for_each_row(file, motion, classes.iter().copied(), take))
    }

    /// As [`Rows`]. `given` has the value of [`Source::Given`] for each point.
    fn for_each_row(
        &self,
        file: &ScanFile,
        motion: &Motion,
        mut given: impl Iterator<Item = i16>,
        take: RowSink,
    ) -> Result<()> {
        let (mut row, mut outcome) = (Vec::new(), Ok(()));
        file.read_values(|point, values| {
            if let Some(places) = self.normal {
                let turned = motion.direction(places.map(|place| values[place].real()));
                places.into_iter().zip(turned).for_each(|(place, axis)| values[place] = Value::Real(axis));
            }
            let given = given.next().unwrap_or_default();
            row.clear();
            row.extend(self.columns.iter().map(|column| column.source.value(values, given)));
            if outcome.is_ok() {
                outcome = take(motion.place(point.position), &row);
            }
        })?;
        outcome
    }

    /// The `rows` have been moved by `motion`.
    fn write_rows(&self, out: &mut AtomicFile, motion: &Motion, rows: Rows) -> Result<()> {
        let viewpoint = self.viewpoint.map(|place| motion.place(place)).filter(|&place| is_usable(place));
        match (&self.layout, self.kind) {
            (Some(layout), _) => layout.write(out, motion.system.as_ref(), rows),
            (_, Kind::Text(delimiter)) => write::text(out, &self.columns, delimiter, rows),
            (_, Kind::Pcd) => {
                write::pcd(out, &self.columns, self.points, viewpoint, self.coordinate_type(motion), rows)
            }
            _ => write::ply(out, &self.columns, self.points, viewpoint, rows),
        }
    }

    /// PCL reads coordinates only as float32, which keeps a millionth of the scan's size unless the scan lies
    /// far from the origin.
    fn coordinate_type(&self, motion: &Motion) -> Element {
        let [low, high] =
            [0, 1].map(|end| Vector3::from(motion.place(self.bounds.map(|range| range.ends[end]))));
        if (low + high).norm() / 2.0 <= 8.0 * (high - low).norm() { Element::F32 } else { Element::F64 }
    }
}
