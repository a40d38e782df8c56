//! The files that `data.path` names.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::formats::has_extension;

const MOST_FILES: usize = 1_000_000;
pub(super) const ARRAYS: [&str; 2] = ["npy", "npz"];
const SCANS: [&str; 3] = ["ply", "las", "laz"];
const UNREAD_SCANS: [&str; 4] = ["pcd", "xyz", "pts", "e57"];

pub(super) fn is_one_of(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|extension| has_extension(path, extension))
}

/// Files as given. Folders as the scans and arrays directly in them, by name, hidden ones aside.
pub(super) fn list_files(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() { files.extend(list_folder(path)?) } else { files.push(path.clone()) }
    }
    Ok(files)
}

fn list_folder(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::<PathBuf>::new();
    for entry in folder.read_dir().map_err(Error::reading(folder))? {
        let entry = entry.map_err(Error::reading(folder))?;
        let (path, is_hidden) = (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"."));
        if is_hidden || path.is_dir() {
            continue;
        }
        if is_one_of(&path, &SCANS) || is_one_of(&path, &ARRAYS) {
            // A copy has no spare capacity.
            files.push(path.as_path().into());
        } else if is_one_of(&path, &UNREAD_SCANS) {
            log::warn!("{} is left out: only PLY, LAS and LAZ scans are read", path.display());
        }
        if files.len() > MOST_FILES {
            return Err(Error::file(folder, "the folder holds over a million data files; merge them"));
        }
    }
    if files.is_empty() {
        return Err(Error::file(
            folder,
            "the folder holds no .ply, .las, .laz, .npy or .npz file; subfolders are not searched",
        ));
    }
    files.sort();
    Ok(files)
}
