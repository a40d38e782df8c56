//! `leanburn segment` for a NIfTI volume: a label for every voxel, slab by slab.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::Serialize;

use super::infer::Evaluator;
use crate::data::{CasePaths, LabelWriter, Source, SupervisedData};
use crate::error::{Error, Result};
use crate::formats::atomic::AtomicFile;
use crate::models::{Part, Supervised, Work, piece_bytes, section_of};
use crate::render::picture::{Frame, Panels};
use crate::render::plot::Figure;
use crate::render::section::{Section, foreground_legend, section_size};
use crate::schedule::planner::Job;
use crate::size::Bytes;
use crate::system::{paths, process};
use crate::train::{Progress, RunConfig, Workload};

/// The longer side of a panel of the picture, at most.
const SIDE: usize = 300;
/// Where the planes of the picture lie along z.
const DEPTHS: [f64; 3] = [0.3, 0.5, 0.7];

#[derive(Serialize)]
pub(crate) struct SegmentedVolume {
    pub(crate) shape: [usize; 3],
    pub(crate) voxels: usize,
    /// The voxels of each class.
    pub(crate) classes: BTreeMap<usize, usize>,
    pub(crate) seconds: f64,
    pub(crate) peak_rss_bytes: Option<usize>,
    #[serde(serialize_with = "paths::lossy")]
    pub(crate) out: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "paths::lossy")]
    pub(crate) png: Option<PathBuf>,
}

pub(crate) fn segment_volume(
    config: &RunConfig,
    (model, data): (&Supervised, &SupervisedData),
    [volume, out]: [&Path; 2],
    png: Option<&Path>,
    progress: &mut dyn Progress,
) -> Result<SegmentedVolume> {
    let start = Instant::now();
    model.check_loss()?;
    let Some(classes) = model.classes().filter(|_| model.maps_volumes()) else {
        return Err(Error::Usage(
            "this model gives no class for each voxel of a volume, which segment needs; infer writes its outputs".into(),
        ));
    };
    png.map_or(Ok(()), super::segment::check_picture)?;
    let case = CasePaths::unlabelled(volume).open()?;
    let file = case.first().clone();
    let source = data.whole_volumes(vec![case], &config.model.architecture.schema(Work::Score))?.remove(0);
    let padded = [0, 1, 2].map(|axis| source.sample_shape()[axis]);
    let (mut writer, picture) =
        (LabelWriter::create(out, &file, padded, classes)?, png.map(AtomicFile::create).transpose()?);

    let (legend, raster) = (foreground_legend(classes), section_size(&padded, SIDE));
    let frame = Frame { panels: [1, DEPTHS.len()], raster, side: SIDE, legend_entries: legend.len() };
    // Cropped to the volume, a panel may be zoomed to a full square.
    let square = Frame { raster: [1; 2], ..frame };
    let drawing =
        frame.bytes().max(square.bytes()) + (DEPTHS.len() + 2) * raster[0] * raster[1] * Section::PIXEL_BYTES;
    let held = writer.bytes() + piece_bytes(source.shapes()) + png.map_or(0, |_| drawing);
    let workload = Workload::new(config, &source, Work::Infer(Part::Whole)).holding(held);
    let plan = config.request().plan(&workload)?;
    log::info!("plan: {plan}; predicted peak {}", Bytes(workload.peak_bytes(&plan)));

    let (window, zs) = ([writer.window(0), writer.window(1)], writer.window(2));
    let depths = DEPTHS.map(|depth| (zs.start as f64 + depth * zs.len() as f64) / padded[2] as f64);
    let mut sections = Vec::new();
    if png.is_some() {
        sections.extend(depths.map(|depth| Section::new(&[&padded[..], &[1]].concat(), depth, raster)));
    }
    let mut rasters = Vec::new();
    progress.start(padded[0], "slice");
    plan.run(|| {
        Evaluator::open(config, Box::new(source), plan, Part::Whole)?.for_each_output(
            model,
            1,
            volume,
            |batch, output| {
                let labels = output.classes();
                for (slice, labels) in output.slices.clone().zip(labels.chunks(padded[1] * padded[2])) {
                    writer.add(slice, labels)?;
                }
                sections.iter_mut().for_each(|section| section.add(output.slices.start, &labels));
                if output.is_last() {
                    for (depth, labels) in depths.into_iter().zip(sections.drain(..)) {
                        let image = section_of(batch, (0, 0), depth, raster)?.cropped(&window);
                        rasters.push(image.paint_under(&labels.cropped(&window), &legend));
                    }
                }
                progress.advance(output.slices.end, "");
                Ok(())
            },
        )
    })?;
    let title = volume.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let captions = DEPTHS.iter().map(|depth| format!("{:.0}% along z", 100.0 * depth)).collect();
    let drawn = png
        .map(|_| Panels { title, captions, rasters, side: SIDE, legend, scale: None }.to_png())
        .transpose()?;
    let counts = writer.commit()?;
    picture.into_iter().zip(drawn).try_for_each(|(file, bytes)| file.finish_with(bytes))?;
    Ok(SegmentedVolume {
        shape: file.size,
        voxels: counts.iter().sum(),
        classes: counts.into_iter().enumerate().collect(),
        seconds: start.elapsed().as_secs_f64(),
        peak_rss_bytes: process::peak_rss(),
        out: out.into(),
        png: png.map(Into::into),
    })
}
