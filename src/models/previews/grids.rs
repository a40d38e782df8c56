//! Input, output and target of a few grids, seen from above.

use plotters::style::colors::colormaps::ViridisRGB;
use plotters::style::{RGBColor, WHITE};

use crate::data::{Batch, DryBatch, Piece, Preparation};
use crate::error::Result;
use crate::memory::ledger::Kind;
use crate::models::state::values;
use crate::models::{Definition, Model, Part, Preview, most_likely};
use crate::render::picture::{Frame, Panels, Raster};
use crate::render::plot::{Figure, short};
use crate::render::scale::Scale;
use crate::schedule::plan::{Plan, Strategy};
use crate::size::FLOAT;

const DRAWN_GRIDS: usize = 3;
/// Large grids are slow, so fewer of them are drawn.
const DRAWN_VOXELS: usize = 1 << 16;
const SIDE: usize = 200;

fn drawn_grids(shape: &[usize]) -> usize {
    (DRAWN_VOXELS / shape[..3].iter().product::<usize>()).clamp(1, DRAWN_GRIDS)
}

fn view_size(shape: &[usize], parts: usize) -> [usize; 2] {
    [1, 2].map(|axis| (shape[axis] * parts).min(SIDE))
}

/// One grid from above. An occupancy shows its highest occupied part, and any other grid its mean over depth.
struct View {
    shape: [usize; 4],
    /// Along a voxel's side, of an occupancy.
    parts: Option<usize>,
    size: [usize; 2],
    pixels: Vec<f32>,
    /// The mean over depth of each voxel's strongest channel. One-hot grids show this, since their values' mean is flat.
    strongest: Vec<f32>,
}

impl View {
    fn new(shape: &[usize], parts: Option<usize>, finest: usize) -> Self {
        let size = view_size(shape, finest);
        Self {
            shape: shape.try_into().expect("a grid"),
            parts,
            size,
            pixels: vec![if parts.is_some() { f32::NAN } else { 0.0 }; size[0] * size[1]],
            strongest: vec![0.0; size[0] * size[1]],
        }
    }

    fn add(&mut self, slice: usize, values: &[f32]) {
        let ([depth, height, width, channels], parts) = (self.shape, self.parts.unwrap_or(1));
        for (index, pixel) in self.pixels.iter_mut().enumerate() {
            let (y, x) = (
                (self.size[0] - 1 - index / self.size[1]) * height * parts / self.size[0],
                index % self.size[1] * width * parts / self.size[1],
            );
            let voxel = &values[(y / parts * width + x / parts) * channels..][..channels];
            if self.parts.is_none() {
                *pixel += voxel.iter().sum::<f32>() / (channels * depth) as f32;
                self.strongest[index] += most_likely(voxel) as f32 / depth as f32;
            } else if let Some(top) =
                (0..parts).rfind(|z| voxel[(z * parts + y % parts) * parts + x % parts] > 0.5)
            {
                *pixel = (slice * parts + top) as f32 / parts as f32;
            }
        }
    }

    fn paint(&self, [low, high]: [f32; 2]) -> Raster {
        let colour = |&value: &f32| -> RGBColor {
            let share = (value - low) / (high - low).max(f32::MIN_POSITIVE);
            if share.is_nan() { WHITE } else { ViridisRGB::get_color(share.clamp(0.0, 1.0)) }
        };
        Raster { width: self.size[1], pixels: self.pixels.iter().map(colour).collect() }
    }
}

/// Over all grids, in one `column` of the picture.
fn range(views: &[[View; 3]], column: usize) -> [f32; 2] {
    [f32::min, f32::max]
        .map(|pick| views.iter().flat_map(|row| &row[column].pixels).copied().fold(f32::NAN, pick))
}

/// If the mean is flat in the last of these `columns`, they show the strongest channel instead. Returns whether they do.
fn reveal_one_hot(views: &mut [[View; 3]], columns: &[usize]) -> bool {
    let last = columns[columns.len() - 1];
    let ([low, high], first) = (range(views, last), &views[0][last]);
    let is_flat = first.parts.is_none() && first.shape[3] > 1 && high - low <= 1e-4 * high.abs();
    for row in views.iter_mut().filter(|_| is_flat) {
        columns.iter().for_each(|&column| row[column].pixels = std::mem::take(&mut row[column].strongest));
    }
    is_flat
}

/// The parts that both and that either of two occupancies hold.
fn overlap(a: &[f32], b: &[f32], counts: &mut [f64; 2]) {
    for (a, b) in a.iter().zip(b).map(|(&a, &b)| (a > 0.5, b > 0.5)) {
        *counts = [counts[0] + f64::from(a && b), counts[1] + f64::from(a || b)];
    }
}

pub(in crate::models) fn preview(model: &Model, batch: Batch, preparation: &Preparation) -> Result<Preview> {
    let shapes = batch.shapes().to_vec();
    let mut batch = batch.truncated(drawn_grids(&shapes[0]));
    let parts = match preparation {
        Preparation::Grids { occupancy, .. } if batch.is_of_scans() => Some(occupancy.parts()),
        _ => None,
    };
    let finest = parts.map_or(1, |parts| parts[0].max(parts[1]));
    let of_grid =
        || [0, 1, 1].map(|array| View::new(&shapes[array], parts.map(|parts| parts[array]), finest));
    let mut views: Vec<_> = (0..batch.split.samples).map(|_| of_grid()).collect();
    let (mut error, mut overlaps) = (0.0, [[0.0; 2]; 2]);
    for chunk in batch.split.chunks() {
        let outputs = values(model.infer(Part::Whole, &mut batch, chunk.clone(), Strategy::Fused)?);
        for (unit, output) in chunk.clone().zip(outputs.chunks(outputs.len() / chunk.len())) {
            let (samples, slices) = batch.split.locate(unit..unit + 1);
            let mut load = |array| {
                batch.flat(Piece { array, samples: samples.clone(), slices: slices.clone() }).map(values)
            };
            let (input, target) = (load(0)?, load(1)?);
            error += output
                .iter()
                .zip(&target)
                .map(|(output, target)| f64::from(output - target).powi(2))
                .sum::<f64>();
            overlap(output, &target, &mut overlaps[0]);
            overlap(&input, &target, &mut overlaps[1]);
            views[samples.start]
                .iter_mut()
                .zip([&input, output, &target])
                .for_each(|(view, slice)| view.add(slices.start, slice));
        }
    }
    let mut figures = vec![("eval_loss", error / (views.len() * shapes[1].iter().product::<usize>()) as f64)];
    let ious =
        ["eval_iou", "input_iou"].into_iter().zip(overlaps.map(|[both, either]| both / either.max(1.0)));
    figures.extend(ious.take(parts.map_or(0, |[input, target]| if input == target { 2 } else { 1 })));
    let scores: Vec<_> = figures.iter().map(|(name, value)| format!("{name} {}", short(*value))).collect();
    reveal_one_hot(&mut views, &[0]);
    let quantity = match reveal_one_hot(&mut views, &[1, 2]) {
        _ if parts.is_some() => "height in voxels",
        true => "strongest channel, mean over depth",
        false => "mean over depth and channels",
    };
    let shared = range(&views, 2);
    let (of_input, input) =
        if parts.is_some() { (shared, "input") } else { (range(&views, 0), "input, on its own scale") };
    let panels = Panels {
        title: scores.join(", "),
        captions: [input, "output", "target"].map(String::from).into(),
        rasters: views
            .iter()
            .flat_map(|[input, output, target]| {
                [input.paint(of_input), output.paint(shared), target.paint(shared)]
            })
            .collect(),
        side: SIDE,
        legend: Vec::new(),
        scale: Some(Scale::Colours(shared.map(f64::from), quantity.into())),
    };
    Ok(Preview { figures, file_name: "grids.png", is_kept: false, picture: panels.to_png()? })
}

pub(in crate::models) fn dry_run(definition: &Definition, plan: &Plan, mut batch: DryBatch) {
    let (ledger, grids) = (batch.ledger, drawn_grids(&batch.shapes[0]).min(batch.split.samples));
    batch.split.samples = grids;
    let most_parts = batch.shapes.iter().map(|shape| (shape[3] as f64).cbrt().round() as usize).max();
    let raster = view_size(&batch.shapes[0], most_parts.unwrap_or(1));
    let _views = ledger.hold(Kind::Scratch, grids * 6 * raster[0] * raster[1] * FLOAT);
    let outputs = definition.dry_run_inference(plan, Part::Whole, &batch);
    drop([outputs, batch.load(0, Some(1)), batch.load(1, Some(1))]);
    ledger.layer("");
    ledger.touch(Kind::Scratch, Frame { panels: [grids, 3], raster, side: SIDE, legend_entries: 0 }.bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_one_hot_grid_shows_its_classes() {
        let mut views = [[(); 3].map(|()| View::new(&[1, 1, 2, 3], None, 1))];
        views[0].iter_mut().for_each(|view| view.add(0, &[1.0, 0.0, 0.0, 0.0, 0.0, 1.0]));
        assert!(reveal_one_hot(&mut views, &[1, 2]));
        assert_eq!([range(&views, 1), range(&views, 2)], [[0.0, 2.0]; 2]);
    }
}
