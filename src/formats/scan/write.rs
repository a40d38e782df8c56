//! A scan's points as a new PLY or XYZ file.

use std::path::Path;

use super::{Point, ScanFile};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::has_extension;

const TEXT: [&str; 2] = ["xyz", "txt"];

/// Starts a file for [`ScanFile::rewrite`].
pub(crate) fn create_scan(path: &Path) -> Result<AtomicFile> {
    match TEXT.iter().chain(&["ply"]).any(|ending| has_extension(path, ending)) {
        true => AtomicFile::create(path),
        false => {
            Err(Error::file(path, "a scan is written as PLY or as text; end the name in .ply, .xyz or .txt"))
        }
    }
}

impl ScanFile {
    /// Writes every usable point after `change`: in doubles, with any normal, and in PLY its intensity and class.
    pub(crate) fn rewrite(&self, out: &mut AtomicFile, mut change: impl FnMut(&mut Point)) -> Result<()> {
        let (facts, is_text) =
            (self.read(|_| ())?, TEXT.iter().any(|ending| has_extension(out.path(), ending)));
        let vectors = &["x", "y", "z", "nx", "ny", "nz"][..if facts.has_normals { 6 } else { 3 }];
        if !is_text {
            let properties: String = vectors.iter().map(|name| format!("property double {name}\n")).collect();
            let start = format!(
                "ply\nformat binary_little_endian 1.0\nelement vertex {}\n{properties}",
                facts.points
            );
            out.append((start + "property float intensity\nproperty int label\nend_header\n").as_bytes())?;
        }
        let (mut record, mut written) = (Vec::new(), Ok(()));
        self.read(|mut point| {
            change(&mut point);
            let values = point.position.into_iter().chain(point.normal).take(vectors.len());
            record.clear();
            if is_text {
                record.extend(
                    (values.map(|value| value.to_string()).collect::<Vec<_>>().join(" ") + "\n").bytes(),
                );
            } else {
                let class =
                    point.attributes.class.filter(|class| class.is_finite()).map_or(-1, |class| class as i32);
                record.extend(
                    values
                        .flat_map(f64::to_le_bytes)
                        .chain(point.attributes.intensity.to_le_bytes())
                        .chain(class.to_le_bytes()),
                );
            }
            if written.is_ok() {
                written = out.append(&record);
            }
        })?;
        written
    }
}
