//! `leanburn info`: what a file holds, as it was read.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use crate::cloud::{Scale, VOXELS_IN_RADIUS, Vector};
use crate::error::Result;
use crate::formats::element::Element;
use crate::formats::has_extension;
use crate::formats::nifti::{self, NiftiFile};
use crate::formats::npy::NpyFile;
use crate::formats::npz::NpzFile;
use crate::formats::scan::{Format, NOISE_CLASSES, ScanFile, Units, holds_points};
use crate::formats::weights::{Entry, WeightsFile};
use crate::train::WEIGHTS_FILE;

/// Deeper modules are not listed.
const MAX_DEPTH: usize = 32;

#[derive(Serialize)]
pub(crate) struct Info {
    #[serde(flatten)]
    pub(crate) scan: Option<Scan>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) arrays: Vec<Array>,
    /// Of weights: the bytes of each module at every depth, by name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) modules: Vec<Module>,
    /// Of all arrays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) bytes: Option<usize>,
}

#[derive(Serialize)]
pub(crate) struct Module {
    pub(crate) name: String,
    pub(crate) bytes: usize,
}

impl Info {
    fn new(scan: Option<Scan>, arrays: Vec<Array>) -> Self {
        let (mut modules, mut total) = (BTreeMap::<Vec<&str>, usize>::new(), 0usize);
        for array in &arrays {
            let (parts, bytes) = (array.name.split('.').collect::<Vec<_>>(), array.bytes.unwrap_or(0));
            total = total.saturating_add(bytes);
            for depth in (1..parts.len().min(MAX_DEPTH)).filter(|_| arrays.len() > 1) {
                let sum = modules.entry(parts[..depth].into()).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
        let modules =
            modules.into_iter().map(|(parts, bytes)| Module { name: parts.join("."), bytes }).collect();
        Self { scan, modules, bytes: (!arrays.is_empty()).then_some(total), arrays }
    }
}

#[derive(Serialize)]
pub(crate) struct Scan {
    pub(crate) format: Format,
    /// With finite coordinates, and not withheld.
    pub(crate) points: usize,
    pub(crate) skipped: usize,
    pub(crate) withheld: usize,
    /// Those that the file states. Positions are in them, and `spacing` and `radius` are then in metres.
    pub(crate) units: Option<Units>,
    pub(crate) centroid: [f64; 3],
    pub(crate) min: [f64; 3],
    pub(crate) max: [f64; 3],
    pub(crate) fields: Vec<String>,
    pub(crate) has_normals: bool,
    pub(crate) viewpoint: Option<[f64; 3]>,
    /// The position of each scanner of an E57 or PTX file.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) stations: Vec<[f64; 3]>,
    pub(crate) spacing: Option<f64>,
    /// That of the patches that suit it.
    pub(crate) radius: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct Array {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    #[serde(rename = "type")]
    pub(crate) element: String,
    /// `None` for a type that is not read.
    pub(crate) bytes: Option<usize>,
}

fn bytes(shape: &[usize], element: Element) -> Option<usize> {
    shape.iter().try_fold(element.size(), |bytes, &axis| bytes.checked_mul(axis))
}

impl Array {
    fn new(name: String, shape: Vec<usize>, element: Element) -> Self {
        Self { name, bytes: bytes(&shape, element), shape, element: element.name() }
    }

    fn of(name: String, file: NpyFile) -> Self {
        Self::new(name, file.shape, file.element)
    }
}

pub(crate) fn info(path: &Path) -> Result<Info> {
    let name = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let is_weights =
        ["safetensors", "bpk", "pt", "pth", "ckpt", "onnx"].iter().any(|ending| has_extension(path, ending));
    let arrays = if path.join(WEIGHTS_FILE).exists() || is_weights || crate::pretrained::find(path).is_some()
    {
        let file = WeightsFile::open(&if path.is_dir() { path.join(WEIGHTS_FILE) } else { path.into() })?;
        let array = |entry: Entry| Array {
            element: entry.type_name(),
            bytes: entry.element.ok().and_then(|element| bytes(&entry.shape, element)),
            name: entry.name,
            shape: entry.shape,
        };
        file.entries.into_iter().map(array).collect()
    } else if let Some(name) = nifti::stem(path) {
        let file = NiftiFile::open(path)?;
        let channels = (file.channels > 1).then_some(file.channels);
        vec![Array::new(name, file.size.into_iter().chain(channels).collect(), file.element)]
    } else if has_extension(path, "npz") {
        let mut file = NpzFile::open(path)?;
        file.names()
            .into_iter()
            .filter_map(|name| file.array(&name).transpose().map(|array| Ok(Array::of(name, array?))))
            .collect::<Result<_>>()?
    } else if has_extension(path, "npy") && !holds_points(path) {
        vec![Array::of(name(), NpyFile::open(path)?)]
    } else {
        let plain = has_extension(path, "npy").then(|| NpyFile::open(path).ok()).flatten();
        return Ok(Info::new(
            Some(scan(path)?),
            plain.map(|file| Array::of(name(), file)).into_iter().collect(),
        ));
    };
    Ok(Info::new(None, arrays))
}

fn scan(path: &Path) -> Result<Scan> {
    let (file, mut first, mut sum) = (ScanFile::at(path), None, Vector::zeros());
    let (mut min, mut max) = (Vector::repeat(f64::INFINITY), Vector::repeat(f64::NEG_INFINITY));
    let facts = file.inspect(|point| {
        let position = Vector::from(point.position);
        // From the first point, so that map coordinates do not round the sum.
        sum += position - *first.get_or_insert(position);
        (min, max) = (min.inf(&position), max.sup(&position));
    })?;
    let scale = Scale::of(&file.with_classes(&NOISE_CLASSES))?;
    let unit = facts.units.unwrap_or_default().horizontal;
    facts.warn(path, scale.map_or(f64::INFINITY, |scale| 2.0 * scale.spacing / unit), "twice its spacing");
    Ok(Scan {
        format: facts.format,
        points: facts.points,
        skipped: facts.skipped,
        withheld: facts.withheld,
        units: facts.units,
        centroid: (first.unwrap_or_default() + sum / facts.points as f64).into(),
        min: min.into(),
        max: max.into(),
        fields: facts.fields.into_iter().map(|field| field.name).collect(),
        has_normals: facts.has_normals,
        viewpoint: facts.viewpoint,
        stations: facts.stations.iter().map(|station| station.position).collect(),
        spacing: scale.map(|scale| scale.spacing),
        radius: scale
            .and_then(|scale| crate::render::plot::short(VOXELS_IN_RADIUS * scale.voxel).parse().ok()),
    })
}
