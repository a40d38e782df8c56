//! The points of a PLY file: ASCII or either byte order, any property order and type, meshes too.

mod header;
mod records;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};
use std::path::Path;

use super::element::Element;
use super::scan::{Facts, Point, Precision};
use crate::error::{Error, Result};
use header::{Encoding, Header, Table};
use records::Records;

/// Reads all tables, so that a cut anywhere is found. The caller counts the points.
pub(super) fn read(
    path: &Path,
    input: &mut dyn BufRead,
    length: u64,
    visit: &mut dyn FnMut(Point),
) -> Result<Facts> {
    let header = header::read(input).map_err(|problem| Error::file(path, problem))?;
    let vertices = header.tables.iter().find(|table| table.name == "vertex");
    let Some((vertices, position)) = vertices.and_then(|table| Some((table, table.find(["x", "y", "z"])?)))
    else {
        return Err(Error::file(path, "the header has no `vertex` element with the properties x, y and z"));
    };
    let normal = vertices.find(["nx", "ny", "nz"]).or(vertices.find(["normal_x", "normal_y", "normal_z"]));
    check_length(path, &header, length.saturating_sub(header.bytes))?;

    let mut records = Records::new(input, &header);
    let (mut viewpoint, mut finest_digit) = (None, [i32::MAX; 3]);
    for table in header.tables.iter().filter(|table| !table.properties.is_empty()) {
        // PCL stores the sensor's place in a `camera` element.
        let camera = table.find(["view_px", "view_py", "view_pz"]);
        for row in 0..table.rows {
            crate::interrupt::check()?;
            records.next(table).map_err(|error| bad_record(path, table, row, &error))?;
            let pick = |places: [usize; 3]| places.map(|place| records.values[place]);
            if std::ptr::eq(table, vertices) {
                visit(Point { position: pick(position), normal: normal.map_or([0.0; 3], pick) });
                for (finest, place) in finest_digit.iter_mut().zip(position) {
                    *finest = records.last_digits.get(place).map_or(*finest, |&digit| digit.min(*finest));
                }
            } else if let Some(camera) = camera {
                viewpoint.get_or_insert(pick(camera));
            }
        }
    }
    let precision = precision(position.map(|place| vertices.properties[place].element), finest_digit);
    let has_surplus = records.has_more().map_err(Error::reading(path))?;
    Ok(Facts { viewpoint, precision, has_surplus, ..Facts::default() })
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

/// The coarsest of the three axes' types and, in a text file, of their printed digits.
fn precision(elements: [Element; 3], finest_digit: [i32; 3]) -> Precision {
    let relative = elements.map(|element| match element {
        Element::F16 => f64::from(half::f16::EPSILON),
        Element::F32 => f64::from(f32::EPSILON),
        _ => f64::EPSILON,
    });
    // An axis of whole numbers may be a flat scan's constant, so it counts only if all are, or it skips digits.
    let (finest, coarsest) = (
        finest_digit.into_iter().fold(i32::MAX, i32::min),
        finest_digit.into_iter().fold(i32::MIN, i32::max),
    );
    let printed = match coarsest {
        i32::MAX => 0.0,
        0 => 10f64.powi(finest),
        _ => 10f64.powi(coarsest),
    };
    let whole = if elements.iter().all(|element| element.is_float()) { 0.0 } else { 1.0 };
    Precision { absolute: printed.max(whole), relative: relative.into_iter().fold(0.0, f64::max) }
}
