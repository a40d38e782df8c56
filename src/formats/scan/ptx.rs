//! Leica's PTX: for each station, a header with its pose, then a grid of points in the station's own frame.

use nalgebra::{Matrix4, Vector3};

use super::record::{Field, Value, Visitor};
use super::text::{Lines, number};
use super::{Attributes, Facts, Point, Precision, Station, is_usable};
use crate::error::{Error, Result};
use crate::formats::element::Element;

/// A point's line holds the first 3, 4, 7 or 10 of these.
const NAMES: [&str; 10] = ["x", "y", "z", "intensity", "red", "green", "blue", "nx", "ny", "nz"];
const WIDTHS: [usize; 4] = [3, 4, 7, 10];

type Row = [f64; NAMES.len()];

pub(super) fn read<'a>(open: &dyn Fn() -> Result<Lines<'a>>, visitor: &mut Visitor) -> Result<Facts> {
    // A copy gives every point the fields of the station that has most. The last field is the station.
    let width = if visitor.wants_values() { read_rows(open()?, |_, _| ())?.fields.len() - 1 } else { 0 };
    read_rows(open()?, |row, station| {
        let [x, y, z, intensity, .., nx, ny, nz] = row;
        let attributes = Attributes { intensity: intensity as f32, ..Attributes::default() };
        visitor.visit(Point { position: [x, y, z], normal: [nx, ny, nz], attributes }, |values| {
            values.extend(row[..width].iter().copied().map(Value::Real));
            values.push(Value::Whole(station as i128));
        });
    })
}

/// Shows `visit` each point in the common frame, with zeros for what its line lacks, and its station's index.
fn read_rows(mut lines: Lines, mut visit: impl FnMut(Row, usize)) -> Result<Facts> {
    let (mut stations, mut points, mut widest) = (Vec::new(), 0, WIDTHS[0]);
    while lines.advance()? {
        let ((promised, pose), index) = (read_header(&mut lines)?, stations.len());
        Station::add(&mut stations, lines.path, points, pose.column(3).xyz().into())?;
        let mut first_width = None;
        for done in 0..promised {
            if !lines.advance()? {
                return Err(lines.cut_off(done, promised, &format!("points of station {}", index + 1)));
            }
            let (mut row, width) = numbers(&lines)?;
            // The grid is full: a ray without a return is written as the origin.
            let is_missing = row[..3] == [0.0; 3];
            if !WIDTHS.contains(&width) || !is_missing && *first_width.get_or_insert(width) != width {
                let expected = first_width.map_or("3, 4, 7 or 10".into(), |width| width.to_string());
                return Err(lines.refuse(format_args!(
                    "has {width} values where a point has {expected}; check it, and the station's columns and rows"
                )));
            }
            if is_missing {
                visit([f64::NAN; NAMES.len()], index);
                continue;
            }
            let position: [f64; 3] = pose.transform_point(&[row[0], row[1], row[2]].into()).into();
            let normal = pose.transform_vector(&Vector3::from_column_slice(&row[7..]));
            row[..3].copy_from_slice(&position);
            row[7..].copy_from_slice(normal.as_slice());
            (points, widest) = (points + usize::from(is_usable(position)), widest.max(width));
            visit(row, index);
        }
    }
    let fields = NAMES[..widest].iter().copied().chain(["station"]).map(Field::untyped).collect();
    // The digits that are printed belong to a station's own frame, so they say nothing of the moved points.
    let precision = Precision::of([Element::F64; 3], None);
    Ok(Facts { stations, precision, ..lines.facts([Element::F64; 3], fields) })
}

/// From the current line on. Returns the station's points, and the matrix into the common frame.
fn read_header(lines: &mut Lines) -> Result<(u64, Matrix4<f64>)> {
    const PARTS: [(usize, usize, &str); 3] = [
        (2, 1, "a station's count of columns or rows"),
        (4, 3, "the scanner's position or one of its axes"),
        (4, 4, "a row of the station's 4x4 matrix"),
    ];
    let mut values = Vec::<f64>::new();
    for (count, expected, what) in PARTS {
        for _ in 0..count {
            if !values.is_empty() && !lines.advance()? {
                return Err(Error::file(
                    lines.path,
                    "the file is cut off in a header; copy or export it again",
                ));
            }
            let (row, width) = numbers(lines)?;
            let is_count = row[0] >= 0.0 && row[0].fract() == 0.0;
            if width != expected || !row.iter().all(|value| value.is_finite()) || expected == 1 && !is_count {
                return Err(lines.refuse(format_args!("is not {what}; export the scan as PTX again")));
            }
            values.extend(&row[..width]);
        }
    }
    // PTX multiplies points from the left, so its rows are our columns. Unlike the scanner's position above it,
    // the matrix includes any user coordinate system.
    let mut pose = Matrix4::from_column_slice(&values[values.len() - 16..]);
    let turn = pose.fixed_view::<3, 3>(0, 0).determinant();
    if pose.row(3).transpose().xyz() != Vector3::zeros() || !turn.is_normal() {
        return Err(lines.refuse(
            "ends a matrix that is no pose: expected three axes that each end in 0, and then the translation",
        ));
    }
    // Only the axes and the translation count, as in other readers.
    pose[(3, 3)] = 1.0;
    Ok(((values[0] as u64).saturating_mul(values[1] as u64), pose))
}

/// The first numbers of the current line, and how many it has. A comma is a decimal mark.
fn numbers(lines: &Lines) -> Result<(Row, usize)> {
    let (mut row, mut width) = (Row::default(), 0);
    for word in lines.text().split_whitespace() {
        let value = number(word).or_else(|| number(&word.replace(',', ".")));
        let value = value.ok_or_else(|| lines.not_a_number(word, &format!("value {}", width + 1)))?;
        if let Some(slot) = row.get_mut(width) {
            *slot = value;
        }
        width += 1;
    }
    Ok((row, width))
}

#[cfg(test)]
mod tests {
    use crate::formats::scan::tests::read;

    /// Two points and a miss, turned a quarter about z and then shifted; and one point with a colour and a normal.
    const STATIONS: &str = "3\n1\n9 9 9\n1 0 0\n0 1 0\n0 0 1\n0 1 0 0\n-1 0 0 0\n0 0 1 0\n100 200 5 1\n\
                            1 2 3 0,25\n0 0 0 0.5 0 0 0\n2 0 0 0.75\n\
                            1\n1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n-1 0 0 0\n0 -1 0 0\n0 0 1 0\n0 0 7 1\n1 1 1 0.5 9 8 7 1 0 0\n";

    #[test]
    fn each_station_is_moved_by_its_matrix_and_is_the_sensor_of_its_points() {
        let (points, facts) = read("a.ptx", STATIONS).unwrap();
        let positions: Vec<_> = points.iter().map(|point| point.position).collect();
        assert_eq!(positions, [[98.0, 201.0, 8.0], [100.0, 202.0, 5.0], [-1.0, -1.0, 8.0]]);
        assert_eq!((points[0].attributes.intensity, points[2].normal), (0.25, [-1.0, 0.0, 0.0]));
        let stations: Vec<_> =
            facts.stations.iter().map(|found| (found.first_point, found.position)).collect();
        assert_eq!(stations, [(0, [100.0, 200.0, 5.0]), (2, [0.0, 0.0, 7.0])]);
        assert_eq!((facts.skipped, facts.width, facts.viewpoint), (1, 11, None));
    }

    #[test]
    fn a_wrong_count_or_matrix_is_refused_with_its_line() {
        for (old, new, cause) in [
            ("3\n1\n9", "4\n1\n9", "line 14 has 1 values"),
            ("3\n1\n9", "2\n1\n9", "line 13 is not a station's count"),
            ("\n0 1 0 0\n", "\n0 1 0 100\n", "line 10 ends a matrix"),
            ("2 0 0 0.75", "2 0 0", "line 13 has 3 values where a point has 4"),
            ("2 0 0 0.75", "2 0 O 0.75", "`O` for value 3"),
        ] {
            let message = read("a.ptx", STATIONS.replacen(old, new, 1)).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
