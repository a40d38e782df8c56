//! One streaming reader for scans in any format, with coordinates in f64.

mod array;
mod columns;
mod facts;
pub(super) mod fields;
mod lzf;
mod mesh;
mod pcd;
mod table;
#[cfg(test)]
mod tests;
pub(super) mod text;
mod write;

use std::io::{BufRead, BufReader, Cursor};
use std::path::{Path, PathBuf};

pub(crate) use array::holds_points;
use facts::is_usable;
pub(crate) use facts::{Attributes, Facts, Format, MOST_CLASS, Point, Precision, class_name, is_coordinate};
pub(crate) use write::create_scan;

use super::atomic::AtomicFile;
use super::{BUFFER_BYTES, Input, has_extension, las, ply};
use crate::error::{Error, Result};

/// The endings of each format's files.
pub(crate) const ENDINGS: [(Format, &[&str]); 9] = [
    (Format::Ply, &["ply"]),
    (Format::Las, &["las", "laz"]),
    (Format::Pcd, &["pcd"]),
    (Format::Table, &["xyz", "xyzn", "xyzrgb", "xyzi", "txt", "csv", "tsv", "asc"]),
    (Format::Pts, &["pts"]),
    (Format::Npy, &["npy"]),
    (Format::Kitti, &["bin"]),
    (Format::Off, &["off"]),
    (Format::Obj, &["obj"]),
];

/// The new class of the next point, given its position. `None` leaves it as it is.
pub(super) type Classifier<'a> = &'a mut dyn FnMut([f64; 3]) -> Option<i16>;
type Visitor<'a> = &'a mut dyn FnMut(Point);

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
    pub(crate) fn read(&self, visit: impl FnMut(Point)) -> Result<Facts> {
        self.inspect(visit).map(|facts| Facts { fields: Vec::new(), ..facts })
    }

    /// As [`read`](Self::read), with the names of the fields.
    pub(crate) fn inspect(&self, mut visit: impl FnMut(Point)) -> Result<Facts> {
        let (mut points, mut skipped, mut bits, mut has_normals) = (0, 0, 0u128, false);
        let screen = &mut |point: Point| {
            if is_usable(point.position) {
                (points, has_normals) =
                    (points + 1, has_normals || point.normal.iter().any(|axis| axis.is_normal()));
                // A float's bits are nearly its logarithm.
                bits += u128::from(
                    point.position.iter().fold(1e-9, |largest, axis| axis.abs().max(largest)).to_bits(),
                );
                visit(point);
            } else {
                skipped += 1;
            }
        };
        let (path, (mut input, length, format)) = (&self.path, self.open()?);
        let facts = match format {
            Format::Ply => ply::read(path, &mut input, length, screen),
            Format::Las => las::read(path, input, length, screen),
            Format::Pcd => pcd::read(path, input, length, screen),
            Format::Table | Format::Pts => table::read(text::Lines::decoding(path, input)?, screen),
            Format::Npy => array::read_npy(path, input, length, screen),
            Format::Kitti => array::read_kitti(path, input, length, screen),
            Format::Off => mesh::read_off(text::Lines::decoding(path, input)?, screen),
            Format::Obj => mesh::read_obj(&|| text::Lines::decoding(path, self.open()?.0), screen),
        }?;
        if points == 0 {
            let problem =
                format!("it holds no point with finite coordinates ({skipped} without); export it again");
            return Err(Error::file(path, problem));
        }
        Ok(Facts {
            points,
            skipped,
            format,
            has_normals: has_normals && facts.has_normals,
            magnitude: f64::from_bits((bits / points as u128) as u64),
            viewpoint: facts.viewpoint.filter(|&place| is_usable(place)),
            ..facts
        })
    }

    /// Writes the file to `out` with a class for each usable point. LAS and PLY keep all else as it is.
    pub(crate) fn relabel(&self, classes: &[i16], out: &mut AtomicFile) -> Result<()> {
        let mut classes = classes.iter().copied();
        let class_at = &mut |position| is_usable(position).then(|| classes.next()).flatten();
        match self.open()? {
            (input, length, Format::Las) => las::relabel(&self.path, input, length, out, class_at),
            (mut input, _, Format::Ply) => ply::relabel(&self.path, &mut input, out, class_at),
            _ => self.rewrite(out, |point| point.attributes.class = class_at(point.position).map(f64::from)),
        }
    }

    /// With its length. A signature decides the format, and only without one does the name.
    fn open(&self) -> Result<(Box<dyn Input>, u64, Format)> {
        let (mut input, length): (Box<dyn Input>, _) = match self.built_in {
            Some(bytes) => (Box::new(Cursor::new(bytes)), bytes.len() as u64),
            None => {
                let (file, length) = super::open(&self.path)?;
                (Box::new(BufReader::with_capacity(BUFFER_BYTES, file)), length)
            }
        };
        let named = || {
            ENDINGS.iter().find(|(_, endings)| endings.iter().any(|ending| has_extension(&self.path, ending)))
        };
        let format = match input.fill_buf().map_err(Error::reading(&self.path))? {
            start if start.starts_with(las::SIGNATURE) => Some(Format::Las),
            start if starts_with_ply(start) => Some(Format::Ply),
            start if start.starts_with(b"\x93NUMPY") => Some(Format::Npy),
            start if start.starts_with(b"# .PCD") || start.starts_with(b"VERSION ") => Some(Format::Pcd),
            _ => named().map(|(format, _)| *format),
        };
        let unknown = "this is not a PLY, PCD, LAS, LAZ, XYZ, TXT, CSV, PTS, NPY, KITTI .bin, OFF or OBJ file; convert it to one, or give it that ending";
        Ok((input, length, format.ok_or_else(|| Error::file(&self.path, unknown))?))
    }
}

fn starts_with_ply(start: &[u8]) -> bool {
    let line = start.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii().eq_ignore_ascii_case(b"ply")
}
