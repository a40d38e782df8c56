//! One streaming reader for scans in any format, with coordinates in f64.

mod array;
mod columns;
pub(super) mod copy;
mod e57;
mod facts;
pub(super) mod fields;
mod lzf;
mod mesh;
mod pcd;
mod ptx;
pub(super) mod record;
mod table;
#[cfg(test)]
mod tests;
pub(super) mod text;
mod units;

use std::io::{BufRead, BufReader, Cursor};
use std::path::{Path, PathBuf};

pub(crate) use array::holds_points;
pub(crate) use copy::{MergedCopy, Motion, MovedCopy};
pub(super) use facts::is_usable;
pub(crate) use facts::{
    Attributes, Facts, Format, MAX_CLASS, Point, Precision, Station, class_name, is_coordinate,
};
use record::{Value, Visitor};
pub(crate) use units::{COMMON_UNITS, Units};

use super::atomic::AtomicFile;
use super::las::Noise;
pub(crate) use super::las::{CoordinateSystem, NOISE_CLASSES};
use super::stamp::Stamp;
use super::{BUFFER_BYTES, Input, has_extension, las, ply};
use crate::error::{Error, Result};

/// The endings of each format's files.
pub(crate) const ENDINGS: [(Format, &[&str]); 11] = [
    (Format::Ply, &["ply"]),
    (Format::Las, &["las", "laz"]),
    (Format::Pcd, &["pcd"]),
    (Format::E57, &["e57"]),
    (Format::Ptx, &["ptx"]),
    (Format::Table, &["xyz", "xyzn", "xyzrgb", "xyzi", "txt", "csv", "tsv", "asc"]),
    (Format::Pts, &["pts"]),
    (Format::Npy, &["npy"]),
    (Format::Kitti, &["bin"]),
    (Format::Off, &["off"]),
    (Format::Obj, &["obj"]),
];

/// The new class of the next point, given its position. `None` leaves it as it is.
pub(super) type Classifier<'a> = &'a mut dyn FnMut([f64; 3]) -> Option<i16>;

#[derive(Clone)]
pub(crate) struct ScanFile {
    pub(crate) path: PathBuf,
    built_in: Option<&'static [u8]>,
    /// `None` if the file could not be opened, which reading it will report.
    stamp: Option<Stamp>,
    /// In place of those that the file states.
    units: Option<Units>,
    noise: Noise,
}

impl ScanFile {
    /// Reading it fails once the file has changed from what it is now.
    pub(crate) fn at(path: &Path) -> Self {
        let stamp = Stamp::open(path, None).ok().map(|(_, stamp)| stamp);
        Self { path: path.into(), built_in: None, stamp, units: None, noise: Noise::default() }
    }

    pub(crate) fn built_in(name: &str, bytes: &'static [u8]) -> Self {
        Self { path: name.into(), built_in: Some(bytes), stamp: None, units: None, noise: Noise::default() }
    }

    /// Takes the coordinates to be in these `units`, whatever the file says.
    pub(crate) fn in_units(&self, units: Units) -> Self {
        Self { units: Some(units), ..self.clone() }
    }

    /// Reads the points of any of these `classes` that LAS calls noise.
    pub(crate) fn with_classes(self, classes: &[i16]) -> Self {
        Self { noise: Noise(NOISE_CLASSES.map(|class| classes.contains(&class))), ..self }
    }

    pub(crate) fn check_unchanged(&self) -> Result<()> {
        self.stamp.map_or(Ok(()), |stamp| stamp.check(&self.path))
    }

    /// Only LAS has one.
    pub(crate) fn coordinate_system(&self) -> Result<CoordinateSystem> {
        match self.open()? {
            (mut input, length, Format::Las) => las::coordinate_system(&self.path, &mut input, length),
            _ => Ok(CoordinateSystem::default()),
        }
    }

    /// Those that the file's coordinate system states, or that its format prescribes.
    pub(crate) fn stated_units(&self) -> Result<Option<Units>> {
        Ok(if self.open()?.2 == Format::E57 {
            Some(Units::METRES)
        } else {
            self.coordinate_system()?.units()
        })
    }

    /// Shows `visit` every usable point that is no noise, in the file's order, and in metres if the file's
    /// units are known. A file with no such point is an error.
    pub(crate) fn read(&self, mut visit: impl FnMut(Point)) -> Result<Facts> {
        let units = match self.units {
            Some(units) => units,
            None => self.stated_units()?.unwrap_or_default(),
        };
        let mut facts = self.stream(self.noise, false, |point, _| {
            visit(Point { position: units.metres(point.position), ..point })
        })?;
        let viewpoint = facts.viewpoint.map(|place| units.metres(place));
        facts.stations.iter_mut().for_each(|station| station.position = units.metres(station.position));
        Ok(Facts { fields: Vec::new(), read_in: units, viewpoint, ..facts })
    }

    /// Shows `visit` every usable point as it is stored, noise too, and keeps the list of fields.
    pub(crate) fn inspect(&self, mut visit: impl FnMut(Point)) -> Result<Facts> {
        self.stream(Noise([true; 2]), false, |point, _| visit(point))
    }

    /// As [`inspect`](Self::inspect), with the values of all fields.
    fn read_values(&self, visit: impl FnMut(Point, &mut [Value])) -> Result<Facts> {
        self.stream(Noise([true; 2]), true, visit)
    }

    fn stream(
        &self,
        noise: Noise,
        wants_values: bool,
        mut visit: impl FnMut(Point, &mut [Value]),
    ) -> Result<Facts> {
        let (mut points, mut skipped, mut good_normals, mut bits) = (0, 0, 0, 0u128);
        let mut screen = |point: Point, values: &mut [Value]| {
            if !is_usable(point.position) {
                skipped += 1;
                return;
            }
            points += 1;
            good_normals += usize::from(point.normal.iter().map(|axis| axis * axis).sum::<f64>().is_normal());
            // A float's bits are nearly its logarithm.
            bits += u128::from(
                point.position.iter().fold(1e-9, |largest, axis| axis.abs().max(largest)).to_bits(),
            );
            visit(point, values);
        };
        let (path, (mut input, length, format)) = (&self.path, self.open()?);
        let visitor = &mut Visitor::new(wants_values, &mut screen);
        let facts = match format {
            Format::Ply => ply::read(path, &mut input, length, visitor),
            Format::Las => las::read(path, input, length, noise, visitor),
            Format::Pcd => pcd::read(path, input, length, visitor),
            Format::E57 => e57::read(path, Stamp::open(path, self.stamp)?.0, visitor),
            Format::Ptx => ptx::read(&|| text::Lines::decoding(path, self.open()?.0), visitor),
            Format::Table | Format::Pts => table::read(text::Lines::decoding(path, input)?, visitor),
            Format::Npy => array::read_npy(path, input, length, visitor),
            Format::Kitti => array::read_kitti(path, input, length, visitor),
            Format::Off => mesh::read_off(text::Lines::decoding(path, input)?, visitor),
            Format::Obj => mesh::read_obj(&|| text::Lines::decoding(path, self.open()?.0), visitor),
        };
        let facts = self.check_unchanged().and(facts)?;
        if points == 0 {
            return Err(Error::file(
                path,
                match facts.left_out() {
                    Some(left_out) => format!("it holds no point but {left_out}; use another scan"),
                    None => format!(
                        "it holds no point with finite coordinates ({skipped} without); export it again"
                    ),
                },
            ));
        }
        let lone_station = if let [only] = facts.stations[..] { Some(only.position) } else { None };
        Ok(Facts {
            points,
            skipped,
            format,
            width: facts.fields.iter().map(|field| field.count).sum(),
            has_normals: facts.has_normals && good_normals > 0,
            bad_normals: if facts.has_normals { points - good_normals } else { 0 },
            magnitude: f64::from_bits((bits / points as u128) as u64),
            // PCL and most other writers put the origin there, whether or not they know the sensor.
            viewpoint: facts
                .viewpoint
                .or(lone_station)
                .filter(|&place| is_usable(place) && place != [0.0; 3]),
            ..facts
        })
    }

    /// Writes the file to `out` with a class for each point that [`read`](Self::read) shows. LAS and PLY keep
    /// all else as it is, and any other scan becomes a PLY.
    pub(crate) fn relabel(&self, classes: &[i16], out: &mut AtomicFile) -> Result<()> {
        let mut rest = classes.iter().copied();
        let class_at = &mut |position| is_usable(position).then(|| rest.next()).flatten();
        let written = match self.open()? {
            (input, length, Format::Las) => {
                las::Original::open(&self.path, input, length)?.relabel(out, self.noise, class_at)
            }
            (mut input, _, Format::Ply) => ply::relabel(&self.path, &mut input, out, class_at),
            _ => copy::write_labelled(self, out, classes),
        };
        self.check_unchanged().and(written)
    }

    /// With its length. A signature decides the format, and only without one does the name.
    fn open(&self) -> Result<(Box<dyn Input>, u64, Format)> {
        let (mut input, length): (Box<dyn Input>, _) = match self.built_in {
            Some(bytes) => (Box::new(Cursor::new(bytes)), bytes.len() as u64),
            None => {
                let (file, stamp) = Stamp::open(&self.path, self.stamp)?;
                (Box::new(BufReader::with_capacity(BUFFER_BYTES, file)), stamp.length)
            }
        };
        let named = || {
            ENDINGS.iter().find(|(_, endings)| endings.iter().any(|ending| has_extension(&self.path, ending)))
        };
        let format = match input.fill_buf().map_err(Error::reading(&self.path))? {
            start if start.starts_with(las::SIGNATURE) => Some(Format::Las),
            start if start.starts_with(e57::SIGNATURE) => Some(Format::E57),
            start if starts_with_ply(start) => Some(Format::Ply),
            start if start.starts_with(b"\x93NUMPY") => Some(Format::Npy),
            start if start.starts_with(b"# .PCD") || start.starts_with(b"VERSION ") => Some(Format::Pcd),
            _ => named().map(|(format, _)| *format),
        };
        let unknown = "this is not a PLY, PCD, LAS, LAZ, E57, PTX, XYZ, TXT, CSV, PTS, NPY, KITTI .bin, OFF or OBJ file; convert it to one, or give it that ending";
        Ok((input, length, format.ok_or_else(|| Error::file(&self.path, unknown))?))
    }
}

fn starts_with_ply(start: &[u8]) -> bool {
    let line = start.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii().eq_ignore_ascii_case(b"ply")
}
