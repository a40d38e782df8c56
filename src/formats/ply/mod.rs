//! The points of a PLY file: ASCII or either byte order, any property order and type, meshes too.

mod header;
mod records;
mod relabel;
#[cfg(test)]
mod tests;

use std::io::{self, BufRead};
use std::path::Path;

use super::element::Element;
use super::scan::{Attributes, Facts, MOST_CLASS, Point, Precision};
use crate::error::{Error, Result};
use header::{Encoding, Header, Table};
use records::{Digits, Records};
pub(super) use relabel::relabel;

// As CGAL, PDAL, CloudCompare and the common datasets name them, in lower case.
const CLASS: [&str; 7] = [
    "label",
    "class",
    "classification",
    "scalar_label",
    "scalar_class",
    "scalar_classification",
    "sem_class",
];
const INTENSITY: [&str; 3] = ["intensity", "scalar_intensity", "reflectance"];
const RETURNS: [[&str; 4]; 2] = [
    ["return_number", "returnnumber", "scalar_return_number", "scalar_returnnumber"],
    ["number_of_returns", "numberofreturns", "scalar_number_of_returns", "scalar_numberofreturns"],
];

/// Reads all tables, so that a cut anywhere is found. The caller counts the points.
pub(super) fn read(
    path: &Path,
    input: &mut dyn BufRead,
    length: u64,
    visit: &mut dyn FnMut(Point),
) -> Result<Facts> {
    let header = header::read(input).map_err(|problem| Error::file(path, problem))?;
    let (vertices, position) = vertices(path, &header)?;
    let (class, intensity) = (vertices.find_any(&CLASS), vertices.find_any(&INTENSITY));
    let returns = RETURNS.map(|names| vertices.find_any(&names));
    let normal = vertices.find(["nx", "ny", "nz"]).or(vertices.find(["normal_x", "normal_y", "normal_z"]));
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
                let value = |place: Option<usize>| place.map(|place| records.values[place]);
                let attributes = Attributes {
                    class: value(class),
                    intensity: value(intensity).unwrap_or(0.0) as f32,
                    returns: returns.map(|place| value(place).unwrap_or(0.0) as u8),
                };
                visit(Point { position: pick(position), normal: normal.map_or([0.0; 3], pick), attributes });
                let printed = position.iter().filter_map(|&place| records.digits.get(place).copied());
                finest = printed.chain(finest).reduce(Digits::finest);
            } else if let Some(camera) = camera {
                viewpoint.get_or_insert(pick(camera));
            }
        }
    }
    let precision = precision(position.map(|place| vertices.properties[place].element), finest);
    Ok(Facts {
        viewpoint,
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

/// With the places of x, y and z.
fn vertices<'a>(path: &Path, header: &'a Header) -> Result<(&'a Table, [usize; 3])> {
    let vertices = header.tables.iter().find(|table| table.name == "vertex");
    let found = vertices.and_then(|table| Some((table, table.find(["x", "y", "z"])?)));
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

/// That of the coarsest axis's type and, in a text file, of the most finely printed coordinates.
fn precision(elements: [Element; 3], printed: Option<Digits>) -> Precision {
    let binary = elements.map(|element| match element {
        Element::F16 => f64::from(half::f16::EPSILON),
        Element::F32 => f64::from(f32::EPSILON),
        _ => f64::EPSILON,
    });
    let whole = if elements.iter().all(|element| element.is_float()) { 0.0 } else { 1.0 };
    Precision {
        absolute: printed.map_or(0.0, |digits| 10f64.powi(digits.last)).max(whole),
        binary: binary.into_iter().fold(0.0, f64::max),
        decimal: printed.map_or(0.0, |digits| 10f64.powi(1 - digits.significant)),
    }
}
