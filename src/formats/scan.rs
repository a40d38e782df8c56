//! One streaming reader for scans, with coordinates in f64.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use super::{BUFFER_BYTES, ply};
use crate::error::{Error, Result};

/// Beyond this, a coordinate is a placeholder for "no return", and its square could overflow.
const FARTHEST: f64 = 1e12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    pub(crate) position: [f64; 3],
    /// Zero where the file has none.
    pub(crate) normal: [f64; 3],
}

/// The step between neighbouring values that a file can store for a coordinate.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Precision {
    pub(crate) absolute: f64,
    /// Of the coordinate's power of two: a float's.
    pub(crate) binary: f64,
    /// Of the coordinate's power of ten: that of text with so many significant digits.
    pub(crate) decimal: f64,
}

impl Precision {
    pub(crate) fn at(self, magnitude: f64) -> f64 {
        let decimal = self.decimal * 10f64.powf(magnitude.log10().floor());
        // Without the noise of these products, which a message would show.
        let decimal = format!("{decimal:.0e}").parse().unwrap_or(decimal);
        self.absolute.max(self.binary * magnitude.log2().floor().exp2()).max(decimal)
    }
}

/// What a file says besides its points.
#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    pub(crate) points: usize,
    /// Points left out for a coordinate that is NaN, infinite or absurd.
    pub(crate) skipped: usize,
    pub(crate) viewpoint: Option<[f64; 3]>,
    pub(crate) precision: Precision,
    /// A sign that the file may be damaged, though it could be read.
    pub(crate) doubt: Option<&'static str>,
}

#[derive(Clone)]
pub(crate) struct ScanFile {
    pub(crate) path: PathBuf,
    built_in: Option<&'static [u8]>,
}

impl ScanFile {
    pub(crate) fn at(path: &Path) -> Self {
        Self { path: path.into(), built_in: None }
    }

    pub(crate) fn built_in(name: &str, bytes: &'static [u8]) -> Self {
        Self { path: name.into(), built_in: Some(bytes) }
    }

    /// Shows `visit` every usable point, in the file's order. A file with none is an error.
    pub(crate) fn read(&self, mut visit: impl FnMut(Point)) -> Result<Facts> {
        let (mut points, mut skipped) = (0, 0);
        let mut screen = |point: Point| {
            if is_usable(point.position) {
                points += 1;
                visit(point);
            } else {
                skipped += 1;
            }
        };
        let facts = match self.built_in {
            Some(mut bytes) => {
                let length = bytes.len() as u64;
                ply::read(&self.path, &mut bytes, length, &mut screen)?
            }
            None => {
                let (file, length) = super::open(&self.path)?;
                ply::read(&self.path, &mut BufReader::with_capacity(BUFFER_BYTES, file), length, &mut screen)?
            }
        };
        if points == 0 {
            let problem =
                format!("it holds no point with finite coordinates ({skipped} without); export it again");
            return Err(Error::file(&self.path, problem));
        }
        Ok(Facts { points, skipped, viewpoint: facts.viewpoint.filter(|&place| is_usable(place)), ..facts })
    }
}

pub(crate) fn is_coordinate(value: f64) -> bool {
    value.abs() <= FARTHEST
}

fn is_usable(position: [f64; 3]) -> bool {
    position.into_iter().all(is_coordinate)
}
