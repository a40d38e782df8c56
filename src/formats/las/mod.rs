//! LAS 1.0 to 1.4 in all point formats, plain or compressed as LAZ.

mod header;
mod points;
mod relabel;
#[cfg(test)]
pub(super) mod tests;

use std::io::{self, ErrorKind, Read, Seek};
use std::path::Path;

use header::{Header, field};
use points::Points;
pub(super) use relabel::relabel;

use super::scan::{Attributes, Facts, Point, Precision};
use crate::error::{Error, Result};

pub(super) const SIGNATURE: &[u8] = b"LASF";

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::InvalidData => Error::file(path, format_args!("{error}; copy or export it again")),
        _ => Error::reading(path)(error),
    }
}

/// The caller counts the points.
pub(super) fn read(
    path: &Path,
    mut input: impl Read + Seek + Send + Sync,
    length: u64,
    visit: &mut dyn FnMut(Point),
) -> Result<Facts> {
    let header = Header::read(&mut input, length).map_err(unreadable(path))?;
    let (mut points, reading_bytes) = Points::new(input, &header, length).map_err(unreadable(path))?;
    let (mut record, mut has_strays) = (vec![0; header.point_bytes], false);
    for _ in 0..header.points {
        crate::interrupt::check()?;
        points.next(&mut record).map_err(unreadable(path))?;
        let point = header.point(&record);
        has_strays |= (0..3).any(|axis| {
            let ([most, least], slack) = (header.bounds[axis], 1.0 + header.scale[axis].abs());
            !(least - slack..=most + slack).contains(&point.position[axis])
        });
        visit(point);
    }
    Ok(Facts {
        precision: Precision {
            absolute: header.scale.iter().fold(0.0, |step, scale| scale.abs().max(step)),
            ..Precision::default()
        },
        doubt: has_strays.then_some("some points lie outside the bounds in its header, so it may be damaged"),
        fields: header.fields(),
        largest_class: header.class_field().1.into(),
        reading_bytes,
        compressing_bytes: points::codec_bytes(&header, None),
        ..Facts::default()
    })
}

impl Header {
    fn fields(&self) -> Vec<String> {
        let (is, always) = (
            |formats: &[u8]| formats.contains(&self.format),
            "x y z intensity return_number number_of_returns flags classification scan_angle user_data point_source_id",
        );
        let others = [
            ("gps_time", !is(&[0, 2])),
            ("red green blue", is(&[2, 3, 5, 7, 8, 10])),
            ("nir", is(&[8, 10])),
            ("wave_packet", is(&[4, 5, 9, 10])),
            ("extra_bytes", self.extra_bytes() > 0),
        ];
        [(always, true)]
            .iter()
            .chain(&others)
            .filter(|(_, has)| *has)
            .flat_map(|(names, _)| names.split(' '))
            .map(String::from)
            .collect()
    }

    fn point(&self, record: &[u8]) -> Point {
        let coordinate = |axis: usize| {
            f64::from(i32::from_le_bytes(field(record, 4 * axis))) * self.scale[axis] + self.offset[axis]
        };
        let ((class_at, class_bits), return_bits) = (self.class_field(), if self.format < 6 { 3 } else { 4 });
        let attributes = Attributes {
            // 0 is "never classified".
            class: Some(record[class_at] & class_bits).filter(|&class| class > 0).map(f64::from),
            intensity: u16::from_le_bytes(field(record, 12)).into(),
            returns: [0, return_bits].map(|shift| record[14] >> shift & ((1 << return_bits) - 1)),
        };
        Point { position: [0, 1, 2].map(coordinate), normal: [0.0; 3], attributes }
    }
}
