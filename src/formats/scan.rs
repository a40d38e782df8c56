//! One streaming reader for scans, with coordinates in f64.

use std::io::{BufRead, BufReader, Cursor};
use std::path::{Path, PathBuf};

use super::atomic::AtomicFile;
use super::{BUFFER_BYTES, Input, has_extension, las, ply};
use crate::error::{Error, Result};
use crate::size::counted;

/// Beyond this, a coordinate is a placeholder for "no return", and its square could overflow.
const FARTHEST: f64 = 1e12;
pub(crate) const MOST_CLASS: i16 = i16::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    pub(crate) position: [f64; 3],
    /// Zero where the file has none.
    pub(crate) normal: [f64; 3],
    pub(crate) attributes: Attributes,
}

/// Zero where the file has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Attributes {
    pub(crate) class: Option<f64>,
    pub(crate) intensity: f32,
    /// Which return of its pulse the point is, and of how many.
    pub(crate) returns: [u8; 2],
}

/// The new class of the next point, given its position. `None` leaves it as it is.
pub(super) type Classifier<'a> = &'a mut dyn FnMut([f64; 3]) -> Option<i16>;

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
    /// The geometric mean of each point's largest coordinate, which strays do not move.
    pub(crate) magnitude: f64,
    /// A sign that the file may be damaged, though it could be read.
    pub(crate) doubt: Option<&'static str>,
    /// Then its classes are the ASPRS's.
    pub(crate) is_las: bool,
    /// That a copy of the file could store.
    pub(crate) largest_class: i16,
    /// What a decoder holds.
    pub(crate) reading_bytes: usize,
    /// What an encoder would hold.
    pub(crate) compressing_bytes: usize,
}

impl Facts {
    /// `finest` is the length that must be told apart, and `what` its name.
    pub(crate) fn warn(&self, path: &Path, finest: f64, what: &str) {
        let precision = self.precision.at(self.magnitude);
        if precision > finest {
            let advice = "export it in doubles with more digits, or nearer to the origin";
            log::warn!(
                "{}: its precision is {precision}, coarser than {what} ({finest}), so features will be noisy; {advice}",
                path.display()
            );
        }
        if self.skipped > 0 {
            log::warn!(
                "{}: skipped {} without finite coordinates",
                path.display(),
                counted(self.skipped, "point")
            );
        }
        if let Some(doubt) = self.doubt {
            log::warn!("{}: {doubt}", path.display());
        }
    }

    /// Starts the copy of this file that [`ScanFile::relabel`] writes, if it can hold these classes.
    pub(crate) fn create_copy(&self, out: &Path, classes: &[i16]) -> Result<AtomicFile> {
        let endings: &[&str] = if self.is_las { &["las", "laz"] } else { &["ply"] };
        if !endings.iter().any(|ending| has_extension(out, ending)) {
            let endings = endings.join(" or .");
            return Err(Error::file(
                out,
                format_args!("the scan keeps its format and all its fields; end the name in .{endings}"),
            ));
        }
        if let Some(class) = classes.iter().find(|&&class| class > self.largest_class) {
            let advice = if self.is_las {
                "LAS 1.4 with a point format from 6 on holds up to 255"
            } else {
                "give that property a wider type"
            };
            let problem = format!(
                "the model has the class {class}, but the scan's classes end at {}",
                self.largest_class
            );
            return Err(Error::file(
                out,
                format_args!("{problem}; {advice}, or train without it in model.classes"),
            ));
        }
        AtomicFile::create(out)
    }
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
        let (mut points, mut skipped, mut bits) = (0, 0, 0u128);
        let mut screen = |point: Point| {
            if is_usable(point.position) {
                points += 1;
                // A float's bits are nearly its logarithm.
                bits += u128::from(
                    point.position.iter().fold(1e-9, |largest, axis| axis.abs().max(largest)).to_bits(),
                );
                visit(point);
            } else {
                skipped += 1;
            }
        };
        let facts = match self.open()? {
            (input, length, true) => las::read(&self.path, input, length, &mut screen)?,
            (mut input, length, false) => ply::read(&self.path, &mut input, length, &mut screen)?,
        };
        if points == 0 {
            let problem =
                format!("it holds no point with finite coordinates ({skipped} without); export it again");
            return Err(Error::file(&self.path, problem));
        }
        Ok(Facts {
            points,
            skipped,
            magnitude: f64::from_bits((bits / points as u128) as u64),
            viewpoint: facts.viewpoint.filter(|&place| is_usable(place)),
            ..facts
        })
    }

    /// Writes the file to `out` with a class for each usable point, and all else as it is.
    pub(crate) fn relabel(&self, classes: &[i16], out: &mut AtomicFile) -> Result<()> {
        let mut classes = classes.iter().copied();
        let class_at = &mut |position| is_usable(position).then(|| classes.next()).flatten();
        match self.open()? {
            (input, length, true) => las::relabel(&self.path, input, length, out, class_at),
            (mut input, _, false) => ply::relabel(&self.path, &mut input, out, class_at),
        }
    }

    /// With its length, and whether it is LAS. The content decides that, not the name.
    fn open(&self) -> Result<(Box<dyn Input>, u64, bool)> {
        let (mut input, length): (Box<dyn Input>, _) = match self.built_in {
            Some(bytes) => (Box::new(Cursor::new(bytes)), bytes.len() as u64),
            None => {
                let (file, length) = super::open(&self.path)?;
                (Box::new(BufReader::with_capacity(BUFFER_BYTES, file)), length)
            }
        };
        let is_las = input.fill_buf().map_err(Error::reading(&self.path))?.starts_with(las::SIGNATURE);
        if !is_las && ["las", "laz"].iter().any(|ending| has_extension(&self.path, ending)) {
            return Err(Error::file(
                &self.path,
                "this is not a LAS file: it does not start with `LASF`; copy or export it again",
            ));
        }
        Ok((input, length, is_las))
    }
}

/// The code, and in LAS what the ASPRS calls it.
pub(crate) fn class_name(class: i16, is_las: bool) -> String {
    const NAMES: [&str; 19] = [
        "never classified",
        "unassigned",
        "ground",
        "low vegetation",
        "medium vegetation",
        "high vegetation",
        "building",
        "low noise",
        "key point",
        "water",
        "rail",
        "road surface",
        "overlap",
        "wire guard",
        "wire conductor",
        "transmission tower",
        "wire connector",
        "bridge deck",
        "high noise",
    ];
    NAMES.get(class as usize).filter(|_| is_las).map_or(class.to_string(), |name| format!("{class} {name}"))
}

pub(crate) fn is_coordinate(value: f64) -> bool {
    value.abs() <= FARTHEST
}

fn is_usable(position: [f64; 3]) -> bool {
    position.into_iter().all(is_coordinate)
}
