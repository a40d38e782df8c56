//! The files that `data.path` names.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::formats::scan::{ENDINGS, ScanFile, holds_points};
use crate::formats::{has_extension, nifti, run_files};

const MAX_FILES: usize = 1_000_000;
const ARRAYS: [&str; 2] = ["npy", "npz"];

/// The files, besides arrays, that a model takes from a folder.
pub(super) struct Kind {
    is_read: fn(&Path) -> bool,
    names: &'static str,
    /// The endings of files of the same sort that are not read.
    unread: &'static [&'static str],
    /// Datasets of images often have a folder for each class.
    is_nested: bool,
}

pub(super) const SCANS: Kind = Kind {
    is_read: |path| ENDINGS.iter().any(|(_, endings)| is_one_of(path, endings)) && !is_a_note(path),
    names: "scan",
    unread: &["stl", "rcp"],
    is_nested: false,
};

pub(super) const IMAGES: Kind = Kind {
    // MNIST's images are `idx3`, and the labels beside them `idx1`.
    is_read: |path| {
        is_one_of(path, &["png", "jpg", "jpeg", "jpe", "jfif", "idx"])
            || path.file_name().is_some_and(|name| name.to_string_lossy().contains("idx3"))
    },
    names: ".png, .jpg, .jpeg, idx3",
    unread: &["bmp", "gif", "tif", "tiff", "webp", "heic", "avif", "ppm", "pgm"],
    is_nested: true,
};

pub(super) const VOLUMES: Kind = Kind {
    is_read: |path| nifti::stem(path).is_some(),
    names: ".nii, .nii.gz",
    unread: &["hdr", "img", "mha", "mhd", "nrrd", "mgz", "dcm"],
    is_nested: false,
};

/// A link may lead in a circle.
const MAX_DEPTH: usize = 8;

/// Beside scans there often lie notes and lists with the same endings as tables of points.
fn is_a_note(path: &Path) -> bool {
    let mut has_points = false;
    let is_small = is_one_of(path, &["txt", "csv"]) && path.metadata().is_ok_and(|file| file.len() < 1 << 16);
    let is_a_note = is_small
        && ScanFile::at(path).read(|_| has_points = true).map_or(!has_points, |facts| facts.points <= 4);
    if is_a_note {
        log::warn!("{} is left out: it holds no table of points", path.display());
    }
    is_a_note
}

fn is_one_of(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|extension| has_extension(path, extension))
}

/// Whether the files are arrays of samples, which they must then all be. An array of points is a scan to a model
/// that `takes_scans`.
pub(super) fn holds_arrays(files: &[PathBuf], takes_scans: bool) -> Result<bool> {
    let is_array = |file: &&PathBuf| is_one_of(file, &ARRAYS) && !(takes_scans && holds_points(file));
    let Some(array) = files.iter().find(is_array) else { return Ok(false) };
    match files.iter().find(|file| !is_array(file)) {
        Some(other) => Err(Error::file(
            other,
            format_args!("data.path holds both this and the array {}; name only one kind", array.display()),
        )),
        None => Ok(true),
    }
}

/// Files as given. Folders as their files of that `kind` and their arrays, by name.
///
/// Hidden files are left out, and so are a run's own: a subfolder that is a run, and the pictures of one that is named.
pub(super) fn list_files(paths: &[PathBuf], kind: &Kind) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        let first = files.len();
        if path.is_dir() {
            list_folder(path, kind, 0, &mut files)?;
            if run_files::is_run(path) {
                let pictures: HashSet<_> = run_files::pictures(path).into_iter().collect();
                files.extract_if(first.., |file| pictures.contains(file)).for_each(drop);
            }
        } else {
            files.push(path.clone())
        }
        if files.len() == first {
            let note = if kind.is_nested { "" } else { "; subfolders are not searched" };
            return Err(Error::file(
                path,
                format_args!("the folder holds no {}, .npy or .npz file{note}", kind.names),
            ));
        }
        files[first..].sort();
    }
    Ok(files)
}

fn list_folder(folder: &Path, kind: &Kind, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Error::file(
            folder,
            format_args!("it lies over {MAX_DEPTH} folders deep; check for a link that leads in a circle"),
        ));
    }
    for entry in folder.read_dir().map_err(Error::reading(folder))? {
        let entry = entry.map_err(Error::reading(folder))?;
        let (path, is_hidden) = (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
        match path.is_dir() {
            _ if is_hidden => {}
            true if run_files::is_run(&path) => {}
            // Datasets are often unpacked beside their archives.
            false if has_extension(&path, "gz") && path.with_extension("").is_file() => {}
            true if kind.is_nested => list_folder(&path, kind, depth + 1, files)?,
            // A copy has no spare capacity.
            false if is_one_of(&path, &ARRAYS) || (kind.is_read)(&path) => files.push(path.as_path().into()),
            false if is_one_of(&path, kind.unread) => {
                log::warn!("{} is left out: files of that kind are not read", path.display())
            }
            _ => {}
        }
        if files.len() > MAX_FILES {
            return Err(Error::file(folder, "the folder holds over a million data files; merge them"));
        }
    }
    Ok(())
}
