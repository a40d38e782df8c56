//! Several scans in one file, each moved, with the fields that all of them have.

use std::collections::BTreeSet;
use std::path::Path;

use super::colour::CHANNELS;
use super::column::{Column, Range, Source};
use super::{COLUMN_BYTES, Conversion, Kind, Motion};
use crate::error::Result;
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::las::{self, CoordinateSystem};
use crate::formats::scan::ScanFile;
use crate::formats::scan::record::Value;
use crate::formats::{BUFFER_BYTES, has_extension};

/// The field that says which scan a point came from.
const INDEX_FIELD: &str = "scan";

/// A merged file that is known to be possible, and waits for its scans' [`Motion`]s.
pub(crate) struct MergedCopy {
    out: AtomicFile,
    kind: Kind,
    parts: Vec<(ScanFile, Conversion)>,
    /// What it holds and what writing it will, besides reading a scan.
    pub(crate) bytes: usize,
}

impl MergedCopy {
    pub(crate) fn create(files: &[ScanFile], path: &Path) -> Result<Self> {
        let (kind, out, mut parts) = (Kind::of(path)?, AtomicFile::create(path)?, Vec::new());
        for file in files {
            let mut conversion = Conversion::new(file, path, kind)?;
            conversion.columns.retain(|column| column.name != INDEX_FIELD);
            conversion.columns.push(Column::new(INDEX_FIELD, Element::U16, Source::Given));
            parts.push((file.clone(), conversion));
        }
        let points = parts.iter().map(|(_, part)| part.points).sum();
        let layouts =
            parts.iter().filter_map(|(_, part)| part.layout.as_ref()).filter(|_| has_extension(path, "laz"));
        let compressing = layouts.map(|layout| layout.compressing_bytes(points)).max().unwrap_or(0);
        let columns: usize = parts.iter().map(|(_, part)| part.columns.len() + 3).sum();
        // The index and any widened field are more for a compressor to model.
        Ok(Self { out, kind, parts, bytes: 3 * BUFFER_BYTES + columns * COLUMN_BYTES + 2 * compressing })
    }

    /// Leaves out each scan that has no motion. At least one has. Returns the points that it wrote.
    pub(crate) fn write(self, motions: Vec<Option<Motion>>, system: CoordinateSystem) -> Result<usize> {
        let Self { mut out, kind, parts, .. } = self;
        let mut parts: Vec<_> = (0..)
            .zip(parts)
            .zip(motions)
            .filter_map(|((index, (file, part)), motion)| Some((index, file, part, motion?)))
            .collect();
        let columns = common_columns(
            parts.iter_mut().map(|(_, _, part, _)| &mut part.columns).collect(),
            kind,
            out.path(),
        );
        let mut bounds = [Range::EMPTY; 3];
        for (_, _, part, motion) in &parts {
            for corner in 0..8 {
                let place = motion.place([0, 1, 2].map(|axis| part.bounds[axis].ends[corner >> axis & 1]));
                bounds.iter_mut().zip(place).for_each(|(range, axis)| range.include(&Value::Real(axis)));
            }
        }
        let points = parts.iter().map(|(_, _, part, _)| part.points).sum();
        let layout = (kind == Kind::Las).then(|| las::Layout::new(out.path(), &columns)).transpose()?;
        let whole = Conversion { kind, columns, normal: None, bounds, points, viewpoint: None, layout };
        whole.write_rows(&mut out, &Motion::still(Some(system)), &|take| {
            for (index, file, part, motion) in &parts {
                part.for_each_row(file, motion, std::iter::repeat(*index), take)?;
            }
            Ok(())
        })?;
        out.commit().map(|()| points)
    }
}

/// The columns that all `parts` have, in types that hold them all. Each part is left with its own of those, in that order.
fn common_columns(mut parts: Vec<&mut Vec<Column>>, kind: Kind, out: &Path) -> Vec<Column> {
    let place_in = |part: &[Column], wanted: &Column| {
        // A colour's type says what full brightness is.
        let is_alike = |own: &Column| {
            own.element == wanted.element
                || !CHANNELS.contains(&&own.name[..])
                || matches!(kind, Kind::Text(_))
        };
        part.iter().position(|own| own.name == wanted.name && own.part == wanted.part && is_alike(own))
    };
    let mut common = parts[0].clone();
    common.retain(|column| parts.iter().all(|part| place_in(part, column).is_some()));
    let mut lost = BTreeSet::new();
    for part in &mut parts {
        let mut kept = Vec::with_capacity(common.len());
        for column in &mut common {
            let own = part.remove(place_in(part, column).expect("every part has it"));
            column.range.join(&own.range);
            column.element =
                column.element.zip(own.element).map(|(a, b)| Element::common([a, b].into_iter()));
            kept.push(own);
        }
        lost.extend(std::mem::replace(&mut **part, kept).into_iter().map(|column| column.name));
    }
    if !lost.is_empty() {
        log::warn!("{}: it lacks the fields {lost:?}, which not all scans have alike", out.display());
    }
    common.iter_mut().for_each(|column| column.choose_type(kind, out));
    common
}
