//! Points from binary fields that lie at even steps, whether by row or by column.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use super::fields::Picker;
use super::{Facts, Point, Precision, Visitor};
use crate::error::{Error, Result};
use crate::formats::BUFFER_BYTES;
use crate::formats::element::Element;
use crate::size::MIB;

const BLOCK_ROWS: usize = 1024;
/// Of one point.
pub(super) const LARGEST_ROW: u64 = MIB as u64;

/// Its value in row `n` lies at `table + n * stride + offset`.
pub(super) struct Column {
    pub(super) name: String,
    pub(super) element: Element,
    pub(super) big_endian: bool,
    pub(super) table: u64,
    pub(super) stride: usize,
    pub(super) offset: usize,
}

pub(super) fn picker<'a>(path: &Path, names: impl IntoIterator<Item = &'a str> + Clone) -> Result<Picker> {
    Picker::new(names.clone()).ok_or_else(|| {
        let found: Vec<_> = names.into_iter().take(20).collect();
        Error::file(path, format_args!("its fields are {found:?}; expected x, y and z among them"))
    })
}

/// The caller has checked that the file is long enough.
pub(super) fn read(
    path: &Path,
    mut input: impl Read + Seek,
    columns: Vec<Column>,
    rows: u64,
    visit: Visitor,
) -> Result<Facts> {
    let picker = picker(path, columns.iter().map(|column| column.name.as_str()))?;
    let picked = picker.0.map(|place| place.map(|place| &columns[place]));
    let widest = picked.iter().flatten().map(|column| column.stride).fold(1, usize::max);
    let (block, mut bytes) = ((BUFFER_BYTES / widest).clamp(1, BLOCK_ROWS), Vec::new());
    let mut parts = vec![picked.map(|_| None); block];
    for first in (0..rows).step_by(block) {
        crate::interrupt::check()?;
        let (parts, mut held) = (&mut parts[..(rows - first).min(block as u64) as usize], None);
        for (part, column) in picked.iter().enumerate().filter_map(|(part, column)| Some((part, (*column)?)))
        {
            let mut load = || -> io::Result<()> {
                bytes.resize(parts.len() * column.stride, 0);
                input.seek(SeekFrom::Start(column.table + first * column.stride as u64))?;
                input.read_exact(&mut bytes)
            };
            if held.replace(column.table) != Some(column.table) {
                load().map_err(Error::reading(path))?;
            }
            for (parts, row) in parts.iter_mut().zip(bytes.chunks_exact(column.stride)) {
                parts[part] = Some(column.element.decode(&row[column.offset..], column.big_endian));
            }
        }
        parts.iter().for_each(|parts| visit(Point::of(*parts)));
    }
    Ok(Facts {
        precision: Precision::of(picker.position().map(|place| columns[place].element), None),
        has_normals: true,
        reading_bytes: block * widest + size_of_val(&parts[..]),
        fields: columns.into_iter().map(|column| column.name).collect(),
        ..Facts::default()
    })
}
