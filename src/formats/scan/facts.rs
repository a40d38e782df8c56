//! What a scan holds, whatever its format.

use std::path::Path;

use super::Units;
use super::record::Field;
use super::text::Digits;
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::has_extension;
use crate::size::{counted, grouped};

/// Beyond this, a coordinate is a placeholder for "no return", and its square could overflow.
const FARTHEST: f64 = 1e12;
const MAX_STATIONS: usize = 100_000;
pub(crate) const MAX_CLASS: i16 = i16::MAX;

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

/// One setup of a terrestrial scanner. Its points follow each other in the file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Station {
    /// Among the file's usable points.
    pub(crate) first_point: usize,
    /// Of the scanner, in the frame of all stations.
    pub(crate) position: [f64; 3],
}

impl Station {
    pub(super) fn add(
        stations: &mut Vec<Self>,
        path: &Path,
        first_point: usize,
        position: [f64; 3],
    ) -> Result<()> {
        if stations.len() == MAX_STATIONS {
            return Err(Error::file(
                path,
                format_args!("it has over {} stations; split it", grouped(MAX_STATIONS)),
            ));
        }
        stations.push(Self { first_point, position });
        Ok(())
    }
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
    /// That of the coarsest axis's type and, in a text file, of the most finely printed coordinates.
    pub(in crate::formats) fn of(elements: [Element; 3], printed: Option<Digits>) -> Self {
        let binary = elements.map(|element| match element {
            Element::F16 => f64::from(half::f16::EPSILON),
            Element::F32 => f64::from(f32::EPSILON),
            _ => f64::EPSILON,
        });
        let whole = if elements.iter().all(|element| element.is_float()) { 0.0 } else { 1.0 };
        Self {
            absolute: printed.map_or(0.0, |digits| 10f64.powi(digits.last)).max(whole),
            binary: binary.into_iter().fold(0.0, f64::max),
            decimal: printed.map_or(0.0, |digits| 10f64.powi(1 - digits.significant)),
        }
    }

    pub(crate) fn at(self, magnitude: f64) -> f64 {
        let decimal = self.decimal * 10f64.powf(magnitude.log10().floor());
        // Without the noise of these products, which a message would show.
        let decimal = format!("{decimal:.0e}").parse().unwrap_or(decimal);
        self.absolute.max(self.binary * magnitude.log2().floor().exp2()).max(decimal)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    #[default]
    Ply,
    Las,
    Pcd,
    E57,
    Ptx,
    /// XYZ, TXT and CSV.
    Table,
    /// A table whose blocks start with their counts.
    Pts,
    Npy,
    Kitti,
    Off,
    Obj,
}

/// What a file says besides its points.
#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    pub(crate) points: usize,
    /// Points left out for a coordinate that is NaN, infinite or absurd.
    pub(crate) skipped: usize,
    /// Points that LAS marks as withheld, which count as deleted.
    pub(crate) withheld: usize,
    /// Points left out for being of each of the [`NOISE_CLASSES`](super::NOISE_CLASSES).
    pub(crate) noise: [usize; 2],
    /// Those that the file states.
    pub(crate) units: Option<Units>,
    /// What the points and the viewpoint were converted from.
    pub(crate) read_in: Units,
    pub(crate) viewpoint: Option<[f64; 3]>,
    /// Only E57 and PTX have them.
    pub(crate) stations: Vec<Station>,
    /// Of the stored coordinates.
    pub(crate) precision: Precision,
    /// The geometric mean of each point's largest coordinate, which strays do not move.
    pub(crate) magnitude: f64,
    /// A sign that the file may be damaged, though it could be read.
    pub(crate) doubt: Option<&'static str>,
    pub(crate) format: Format,
    /// Whether the points' normals are the file's. If not, they are to be ignored.
    pub(crate) has_normals: bool,
    /// Points whose normal is zero or not finite, in a file that has normals.
    pub(crate) bad_normals: usize,
    /// As the file names them. Only [`ScanFile::inspect`](super::ScanFile::inspect) keeps them.
    pub(crate) fields: Vec<Field>,
    /// The values of a point, in all fields.
    pub(crate) width: usize,
    /// That a copy of the file could store.
    pub(crate) largest_class: i16,
    /// What a decoder holds.
    pub(crate) reading_bytes: usize,
    /// What an encoder would hold.
    pub(crate) compressing_bytes: usize,
}

impl Facts {
    /// Then its classes are the ASPRS's.
    pub(crate) fn is_las(&self) -> bool {
        self.format == Format::Las
    }

    /// What writing the scan in another format holds, besides reading it.
    pub(crate) fn converting_bytes(&self) -> usize {
        self.width * super::copy::COLUMN_BYTES
    }

    /// The withheld points and the noise in words, if there are any.
    pub(crate) fn left_out(&self) -> Option<String> {
        let counts = [(self.withheld, "withheld"), (self.noise.iter().sum(), "classed as noise")];
        let parts: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, why)| format!("{} {why}", grouped(*count)))
            .collect();
        (!parts.is_empty()).then(|| parts.join(" and "))
    }

    /// `finest` is the length that must be told apart, and `what` its name.
    pub(crate) fn warn(&self, path: &Path, finest: f64, what: &str) {
        let precision = self.precision.at(self.magnitude) * self.read_in.horizontal;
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
        if let Some(left_out) = self.left_out() {
            log::info!("{}: points left out: {left_out}", path.display());
        }
        // Without the path, so that it is said once for a folder of tiles.
        if let Some(units) = self.units.filter(|&units| units != Units::METRES && units == self.read_in) {
            log::warn!(
                "coordinates in {units} are read as metres, the unit of data.block, data.radius and data.voxel"
            );
        }
        if let Some(doubt) = self.doubt {
            log::warn!("{}: {doubt}", path.display());
        }
    }

    /// Starts the copy of this file that [`ScanFile::relabel`](super::ScanFile::relabel) writes, if it can hold these classes.
    pub(crate) fn create_copy(&self, out: &Path, classes: &[i16]) -> Result<AtomicFile> {
        let endings: &[&str] = if self.is_las() { &["las", "laz"] } else { &["ply"] };
        if !endings.iter().any(|ending| has_extension(out, ending)) {
            let endings = endings.join(" or .");
            return Err(Error::file(
                out,
                format_args!(
                    "LAS is written as LAS or LAZ, and any other scan as PLY; end the name in .{endings}"
                ),
            ));
        }
        let keeps_its_type = [Format::Ply, Format::Las].contains(&self.format);
        if let Some(class) = classes.iter().find(|&&class| keeps_its_type && class > self.largest_class) {
            let advice = if self.is_las() {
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

pub(in crate::formats) fn is_usable(position: [f64; 3]) -> bool {
    position.into_iter().all(is_coordinate)
}
