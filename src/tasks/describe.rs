//! `leanburn describe`: keypoints of scans, each with a descriptor.

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use crate::cloud::{Cloud, Geometry, Vector};
use crate::data::{Batch, DataConfig, Footprint, Preparation, Scans, Source};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::formats::element::Element;
use crate::formats::scan::ScanFile;
use crate::formats::{BUFFER_BYTES, npz};
use crate::models::state::values;
use crate::models::{Part, Work};
use crate::schedule::plan::{Plan, Strategy};
use crate::schedule::planner::Job;
use crate::size::{Bytes, FLOAT};
use crate::system::process;
use crate::train::{Progress, RunConfig, Workload};

const WORK: Work = Work::Infer(Part::Encoder);

pub(super) struct Description {
    /// Of a descriptor.
    pub(super) width: usize,
    /// In the scan's own frame, in the units that it is read in.
    pub(super) keypoints: Vec<Vector>,
    /// A row of unit length for each: the codewords of its patches, which count alike. A last row may be unfinished.
    pub(super) descriptors: Vec<f32>,
}

/// Of a [`Description`].
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub(super) keypoints: usize,
    /// Of a descriptor.
    pub(super) width: usize,
}

impl Size {
    pub(super) fn bytes(self) -> usize {
        self.keypoints * (self.width * FLOAT + size_of::<Vector>())
    }
}

/// A prepared scan, and the description of its first keypoints.
pub(super) struct OpenScan {
    scan: Scans,
    /// The keypoints that it can have.
    pub(super) most: usize,
    pub(super) description: Description,
}

impl OpenScan {
    pub(super) fn cloud(&self) -> &Cloud {
        self.scan.cloud()
    }
}

/// Describes scans, one after another.
pub(super) struct Describer<'a> {
    config: &'a RunConfig,
    pub(super) plan: Plan,
    /// Of a descriptor.
    pub(super) width: usize,
}

pub(super) fn geometry(config: &RunConfig) -> Result<Geometry> {
    match config.data.preparation {
        Preparation::Patches(geometry) => Ok(geometry),
        _ => Err(Error::Usage(format!(
            "this is a {} model, which describes no patches; use a ppf-foldnet",
            config.model.kind
        ))),
    }
}

/// Each file by itself, as a batch of its keypoints. It has no more of them than points.
pub(super) fn survey(
    config: &RunConfig,
    geometry: Geometry,
    files: impl IntoIterator<Item = ScanFile>,
    keypoints: usize,
) -> Result<Vec<Scans>> {
    let survey = |file| {
        let scan = Scans::survey([file].into_iter(), geometry, config.seed, keypoints)?;
        let keypoints = keypoints.min(scan.most_points());
        Ok(scan.with_keypoints(keypoints))
    };
    files.into_iter().map(survey).collect()
}

/// What a scan holds when it is read by itself.
pub(super) fn footprint(scan: &Scans) -> Footprint {
    scan.footprint(&Plan::lean(Strategy::Fused, 1, 1))
}

impl<'a> Describer<'a> {
    /// With one plan that fits all `scans`. `spare` is what the caller will hold, given the largest description.
    pub(super) fn plan(
        config: &'a RunConfig,
        scans: &[Scans],
        spare: impl Fn(Size) -> usize,
    ) -> Result<Self> {
        let most = |of: fn(&Scans) -> usize| scans.iter().map(of).max().expect("there is a scan");
        let keypoints = most(Scans::keypoints);
        let largest = scans.iter().max_by_key(|scan| footprint(scan).opening).expect("there is a scan");
        let largest = largest.unprepared().with_keypoints(keypoints);
        // The scan that takes most to prepare need not be the one that takes most to keep.
        let besides =
            most(|scan| footprint(scan).resident) - footprint(&largest).resident + 2048 * scans.len();
        let workload = Workload::new(config, &largest, WORK);
        let width = workload.output_shape()[0] * largest.radii();
        let size = Size { keypoints, width };
        let workload = workload.holding(size.bytes() + spare(size) + besides);
        let plan = config.request().plan(&workload)?;
        log::info!("plan: {plan}; predicted peak {}", Bytes(workload.peak_bytes(&plan)));
        Ok(Self { config, plan, width })
    }

    /// Prepares a scan, and describes none of it yet. Call this and the methods below on the plan's threads.
    pub(super) fn open(&self, mut scan: Scans) -> Result<OpenScan> {
        scan.open(&Plan { cached_files: 1, ..self.plan })?;
        let most = scan.select(0, 1)?.centres().min(scan.keypoints());
        let description = Description {
            width: self.width,
            keypoints: Vec::with_capacity(most),
            descriptors: Vec::with_capacity(most * self.width),
        };
        Ok(OpenScan { scan, most, description })
    }

    /// Goes on until at least `wanted` keypoints are described, or all that the scan has.
    pub(super) fn extend(
        &self,
        open: &mut OpenScan,
        wanted: usize,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let (Self { config, plan, width }, OpenScan { scan, most, description }) = (self, open);
        let (radii, wanted) = (scan.radii(), wanted.min(*most));
        let (codeword_len, done) = (width / radii, description.descriptors.len() * radii / width);
        let model = config.model.build(config.seed, Part::Encoder, &config.device())?;
        let mut batch = Batch::begun(&*scan, *most * radii, 1, plan, &config.device());
        progress.start(wanted, "keypoint");
        for chunk in batch.split.chunks().filter(|chunk| (done..wanted * radii).contains(&chunk.start)) {
            for codeword in values(model.infer(Part::Encoder, &mut batch, chunk.clone(), plan.strategy)?)
                .chunks(codeword_len)
            {
                let length = (radii as f32 * codeword.iter().map(|value| value * value).sum::<f32>()).sqrt();
                if !length.is_finite() {
                    return Err(super::overflow(
                        config.model.weights.as_deref().unwrap_or(Path::new("the scan")),
                    ));
                }
                description
                    .descriptors
                    .extend(codeword.iter().map(|value| value / length.max(f32::MIN_POSITIVE)));
            }
            progress.advance((chunk.end / radii).min(wanted), "");
            description
                .keypoints
                .extend((chunk.start / radii..chunk.end / radii).map(|index| scan.keypoint(index)));
        }
        Ok(())
    }

    /// A scan with fewer points than keypoints gives all of them.
    pub(super) fn run(&self, scan: Scans, progress: &mut dyn Progress) -> Result<(Description, Cloud)> {
        let mut open = self.open(scan)?;
        self.extend(&mut open, usize::MAX, progress)?;
        Ok((open.description, open.scan.into_cloud()))
    }

    /// The keypoints of [`run`](Self::run) in the scan's stored coordinates, and their descriptors.
    fn run_stored(&self, scan: Scans, progress: &mut dyn Progress) -> Result<(Vec<[f64; 3]>, Vec<f32>)> {
        let (units, (Description { keypoints, descriptors, .. }, _)) =
            (scan.units(), self.run(scan, progress)?);
        Ok((keypoints.iter().map(|&point| units.stored(point.into())).collect(), descriptors))
    }
}

#[derive(Serialize)]
pub(crate) struct Described {
    #[serde(serialize_with = "crate::system::paths::lossy")]
    pub(crate) files: Vec<PathBuf>,
    /// Of all scans.
    pub(crate) keypoints: usize,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
}

/// The file in the folder `out` for a scan's descriptors.
pub(crate) fn output_of(scan: &Path, out: &Path) -> PathBuf {
    out.join(scan.file_name().unwrap_or_default()).with_extension("npz")
}

pub(crate) fn describe(
    config: &RunConfig,
    scans: Vec<PathBuf>,
    out: &Path,
    keypoints: usize,
    progress: &mut dyn Progress,
) -> Result<Described> {
    let (start, geometry, first) = (Instant::now(), geometry(config)?, scans[0].clone());
    let listed = DataConfig { path: Some(scans), ..config.data.clone() }.scan_files()?;
    let inputs: Vec<_> = listed
        .ok_or_else(|| Error::file(&first, "expected scans, found arrays of another shape"))?
        .map(|file| file.path)
        .collect();
    let files: Vec<_> = inputs.iter().map(|input| output_of(input, out)).collect();
    let mut names = std::collections::HashMap::new();
    if let Some((input, earlier)) =
        files.iter().zip(&inputs).find_map(|(file, input)| Some((input, names.insert(file, input)?)))
    {
        return Err(Error::file(
            input,
            format_args!(
                "its descriptors would replace those of {}; rename one, or run twice with another --out",
                earlier.display()
            ),
        ));
    }
    let scans = survey(config, geometry, inputs.iter().map(|path| ScanFile::at(path)), keypoints)?;
    let (describer, mut total) =
        (Describer::plan(config, &scans, |size| BUFFER_BYTES + size.keypoints * size_of::<Vector>())?, 0);
    describer.plan.run(|| {
        scans.into_iter().zip(&files).try_for_each(|(scan, path)| {
            let (file, (coordinates, descriptors)) =
                (AtomicFile::create(path)?, describer.run_stored(scan, progress)?);
            let count = coordinates.len();
            total += count;
            npz::write(
                file,
                &[
                    ("keypoints", Element::F64, &[count, 3], bytemuck::cast_slice(&coordinates)),
                    (
                        "descriptors",
                        Element::F32,
                        &[count, describer.width],
                        bytemuck::cast_slice(&descriptors),
                    ),
                ],
                "",
            )
        })
    })?;
    Ok(Described {
        files,
        keypoints: total,
        seconds: start.elapsed().as_secs_f64(),
        peak_rss_bytes: process::peak_rss(),
    })
}

/// The keypoints of one scan, in its stored coordinates, and their descriptors.
pub(crate) fn in_memory(
    config: &RunConfig,
    scan: &Path,
    keypoints: usize,
) -> Result<(Vec<[f64; 3]>, Vec<f32>)> {
    let mut scans = survey(config, geometry(config)?, [ScanFile::at(scan)], keypoints)?;
    let describer = Describer::plan(config, &scans, |size| size.keypoints * size_of::<Vector>())?;
    describer.plan.run(|| describer.run_stored(scans.remove(0), &mut ()))
}
