//! The points of a PLY file: ASCII or either byte order, any property order and type, meshes too.

mod header;
mod records;
mod relabel;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};
use std::path::Path;

use super::element::Element;
use super::scan::fields::Picker;
use super::scan::text::Digits;
use super::scan::{Facts, MOST_CLASS, Point, Precision};
use crate::error::{Error, Result};
use header::{Encoding, Header, Table};
use records::Records;
pub(super) use relabel::relabel;

/// Reads all tables, so that a cut anywhere is found. The caller counts the points.
pub(super) fn read(
    path: &Path,
    input: &mut dyn BufRead,
    length: u64,
    visit: &mut dyn FnMut(Point),
) -> Result<Facts> {
    let header = header::read(input).map_err(|problem| Error::file(path, problem))?;
    let (vertices, picker) = vertices(path, &header)?;
    let (position, class) = (picker.position(), picker.class());
    check_length(path, &header, length.saturating_sub(header.bytes))?;

    let mut records = Records::new(input, &header);
    let (mut viewpoint, mut finest) = (None, None);
    for table in header.tables.iter().filter(|table| !table.properties.is_empty()) {
        // PCL stores the sensor's place in a `camera` element.
        let camera = table.find(["view_px", "view_py", "view_pz"]);
        for row in 0..table.rows {
            crate::interrupt::check()?;
            records.next(table).map_err(|error| bad_record(path, table, row, &error))?;
            let pick = |places: [usize; 3]| places.map(|place| records.values[place]);
            if std::ptr::eq(table, vertices) {
                visit(picker.point(|place| records.values[place]));
                let printed = position.iter().filter_map(|&place| records.digits.get(place).copied());
                finest = printed.chain(finest).reduce(Digits::finest);
            } else if let Some(camera) = camera {
                viewpoint.get_or_insert(pick(camera));
            }
        }
    }
    let precision = Precision::of(position.map(|place| vertices.properties[place].element), finest);
    Ok(Facts {
        viewpoint,
        has_normals: true,
        fields: vertices.properties.iter().map(|property| property.name.clone()).collect(),
        precision,
        doubt: records.doubt().map_err(Error::reading(path))?,
        largest_class: match class.map(|class| vertices.properties[class].element) {
            Some(Element::I8) => i8::MAX.into(),
            Some(Element::U8) => u8::MAX.into(),
            Some(Element::F16) => 2048,
            _ => MOST_CLASS,
        },
        ..Facts::default()
    })
}

fn vertices<'a>(path: &Path, header: &'a Header) -> Result<(&'a Table, Picker)> {
    let vertices = header.tables.iter().find(|table| table.name == "vertex");
    let found = vertices.and_then(|table| {
        Some((
            table,
            Picker::new(
                table
                    .properties
                    .iter()
                    .map(|property| if property.length.is_none() { &property.name[..] } else { "" }),
            )?,
        ))
    });
    found
        .ok_or_else(|| Error::file(path, "the header has no `vertex` element with the properties x, y and z"))
}

/// Refuses a binary file that is plainly too short, without reading it.
fn check_length(path: &Path, header: &Header, held: u64) -> Result<()> {
    let least: u128 =
        header.tables.iter().map(|table| u128::from(table.rows) * table.least_row_bytes() as u128).sum();
    if header.encoding != Encoding::Ascii && least > u128::from(held) {
        return Err(super::cut_off(path, least, held));
    }
    Ok(())
}

fn bad_record(path: &Path, table: &Table, row: u64, error: &io::Error) -> Error {
    let problem = match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            format!("the file is cut off after {row} of its {} `{}` records", table.rows, table.name)
        }
        _ => error.to_string(),
    };
    Error::file(path, format_args!("{problem}; copy or export it again"))
}
