//! A few images, or a plane of each of a few volumes, with the target and with the model's output.

use crate::data::{Batch, DryBatch, Piece};
use crate::error::Result;
use crate::formats::run_files::PREDICTIONS_FILE;
use crate::memory::ledger::Kind;
use crate::models::outputs::{for_each_output, piece_bytes};
use crate::models::{Definition, Model, Part, Preview, Tally};
use crate::render::picture::{Frame, Panels};
use crate::render::plot::Figure;
use crate::render::section::{Section, foreground_legend, section_size};
use crate::schedule::plan::{Plan, Strategy};

const DRAWN_SAMPLES: usize = 3;
/// Large samples are slow, so fewer of them are drawn.
const DRAWN_POSITIONS: usize = 1 << 19;
const SIDE: usize = 200;

fn drawn_samples(shape: &[usize]) -> usize {
    (DRAWN_POSITIONS / shape[..shape.len() - 1].iter().product::<usize>()).clamp(1, DRAWN_SAMPLES)
}

fn read_slice(batch: &Batch, (array, sample): (usize, usize), slice: usize) -> Result<Vec<f32>> {
    batch.read(&Piece { array, samples: sample..sample + 1, slices: slice..slice + 1 })
}

/// Of one array of one sample. See [`Section::new`].
pub(crate) fn section_of(
    batch: &Batch,
    (array, sample): (usize, usize),
    depth: f64,
    size: [usize; 2],
) -> Result<Section> {
    let mut section = Section::new(&batch.shapes()[array], depth, size);
    for slice in section.slices() {
        section.add(slice, &read_slice(batch, (array, sample), slice)?);
    }
    Ok(section)
}

/// Where along z a volume's labels have most foreground, from 0 to below 1.
fn richest_depth(batch: &Batch, sample: usize) -> Result<f64> {
    let [slices, _, planes, 1] = batch.shapes()[1][..] else { return Ok(0.5) };
    let mut counts = vec![0usize; planes];
    for slice in 0..slices {
        for (place, label) in read_slice(batch, (1, sample), slice)?.into_iter().enumerate() {
            counts[place % planes] += usize::from(label >= 0.5);
        }
    }
    let richest = (0..planes).fold(planes / 2, |best, z| if counts[z] > counts[best] { z } else { best });
    Ok((richest as f64 + 0.5) / planes as f64)
}

/// `output` is the shape of one sample's. Without `classes` its values are drawn as they are.
pub(in crate::models) fn preview(
    model: &Model,
    batch: Batch,
    output: &[usize],
    classes: Option<usize>,
) -> Result<Preview> {
    let shapes = batch.shapes().to_vec();
    let (mut batch, size) = (batch.truncated(drawn_samples(&shapes[0])), section_size(&shapes[0], SIDE));
    let mut rows = Vec::new();
    for sample in 0..batch.split.samples {
        let depth = if classes.is_some() { richest_depth(&batch, sample)? } else { 0.5 };
        let [input, target] = [0, 1].map(|array| section_of(&batch, (array, sample), depth, size));
        rows.push([
            input?,
            target?,
            Section::new(if classes.is_some() { &shapes[1] } else { output }, depth, size),
        ]);
    }
    let mut tally = classes.map(Tally::new);
    for_each_output(model, &mut batch, Strategy::Fused, output, |batch, output| {
        let [.., section] = &mut rows[output.sample];
        let Some(tally) = &mut tally else {
            section.add(output.slices.start, output.values);
            return Ok(());
        };
        let (labels, mut predicted) = (output.target(batch)?, output.classes());
        tally.add(&labels, &predicted);
        // No loss sees a position without a label, such as padding, so the model's class there is arbitrary.
        for (class, _) in predicted.iter_mut().zip(&labels).filter(|(_, label)| **label < 0.0) {
            *class = 0.0;
        }
        section.add(output.slices.start, &predicted);
        if output.is_last() {
            tally.end_sample();
        }
        Ok(())
    })?;
    let (dice, legend) = (tally.and_then(|tally| tally.mean_dice()), foreground_legend(classes.unwrap_or(0)));
    let paint = |[input, target, output]: &[Section; 3]| match classes {
        Some(_) => {
            [input.paint(input), input.paint_under(target, &legend), input.paint_under(output, &legend)]
        }
        None => [input.paint(input), target.paint(target), output.paint(target)],
    };
    let panels = Panels {
        title: format!(
            "Samples of the training data{}",
            dice.map_or(String::new(), |dice| format!(": mean Dice {dice:.3}"))
        ),
        captions: ["input", "target", "model"].map(String::from).into(),
        rasters: rows.into_iter().flat_map(|row| paint(&row)).collect(),
        side: SIDE,
        legend,
        scale: None,
    };
    Ok(Preview {
        figures: dice.map(|dice| ("eval_dice", dice)).into_iter().collect(),
        file_name: PREDICTIONS_FILE,
        is_kept: false,
        picture: panels.to_png()?,
    })
}

pub(in crate::models) fn dry_run(
    classes: Option<usize>,
    definition: &Definition,
    plan: &Plan,
    mut batch: DryBatch,
) {
    batch.split.samples = batch.split.samples.min(drawn_samples(&batch.shapes[0]));
    let (panels, raster) = ([batch.split.samples, 3], section_size(&batch.shapes[0], SIDE));
    let sections = panels.iter().chain(&raster).product::<usize>() * Section::PIXEL_BYTES;
    let tally = classes.unwrap_or(0) * Tally::CLASS_BYTES;
    let _held = batch.ledger.hold(Kind::Scratch, sections + tally + piece_bytes(batch.shapes));
    drop([definition.dry_run_inference(plan, Part::Whole, &batch), batch.load(1, Some(1))]);
    batch.ledger.layer("");
    let legend_entries = foreground_legend(classes.unwrap_or(0)).len();
    batch.ledger.touch(Kind::Scratch, Frame { panels, raster, side: SIDE, legend_entries }.bytes());
}
