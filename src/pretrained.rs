//! The trained models that are built into the binary. docs/models.md has a card for each.

use std::path::Path;

use serde::Serialize;

use crate::samples::{CLASSIFIER, DESCRIPTORS, Sample};

pub(crate) const DEFAULT_DESCRIPTORS: &str = "ppf-descriptors";
pub(crate) const DEFAULT_CLASSIFIER: &str = "pvcnn-aerial";

#[derive(Serialize)]
pub(crate) struct Pretrained {
    pub(crate) name: &'static str,
    pub(crate) kind: &'static str,
    pub(crate) purpose: &'static str,
    /// The preset that trains it.
    pub(crate) recipe: &'static str,
    /// A safetensors file.
    #[serde(skip)]
    pub(crate) weights: &'static Sample,
}

pub(crate) static ALL: [Pretrained; 2] = [
    Pretrained {
        name: DEFAULT_DESCRIPTORS,
        kind: "ppf-foldnet",
        purpose: "matching and aligning scans",
        recipe: "ppf-descriptors.toml",
        weights: &DESCRIPTORS,
    },
    Pretrained {
        name: DEFAULT_CLASSIFIER,
        kind: "pvcnn",
        purpose: "classifying aerial lidar",
        recipe: "pvcnn-aerial.toml",
        weights: &CLASSIFIER,
    },
];

/// The model that `path` names, unless a file or a folder has that name.
pub(crate) fn find(path: &Path) -> Option<&'static Pretrained> {
    ALL.iter().find(|model| path.as_os_str() == model.name && !path.exists())
}
