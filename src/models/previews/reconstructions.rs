//! Patches beside their reconstructions, and how much the codewords matter.

use burn::tensor::Tensor;
use plotters::prelude::*;

use crate::cloud::FEATURES;
use crate::data::{Batch, DryBatch};
use crate::error::Result;
use crate::memory::ledger::Kind;
use crate::models::state::values;
use crate::models::{Definition, Model, Part, Preview};
use crate::ops::chamfer;
use crate::render::plot::{self, Canvas, Drawn, FONT, Figure, PALETTE};
use crate::schedule::plan::{Plan, Strategy};
use crate::size::FLOAT;

const SCORED_PATCHES: usize = 32;
const DRAWN_PATCHES: usize = 4;
const DRAWN_POINTS: usize = 256;
const ANGLES: [&str; 3] = ["centre normal to offset", "point normal to offset", "between normals"];

pub(in crate::models) fn preview(model: &Model, batch: Batch) -> Result<Preview> {
    let mut batch = batch.truncated(SCORED_PATCHES);
    let (mut patches, mut rebuilt) = (Vec::new(), Vec::new());
    for samples in batch.split.chunks() {
        let flat = model.infer(Part::Whole, &mut batch, samples.clone(), Strategy::Fused)?;
        rebuilt.push(flat.reshape([samples.len() as i64, -1, FEATURES as i64]));
        patches.push(batch.load::<3>(samples)?);
    }
    let (patches, rebuilt) = (Tensor::cat(patches, 0), Tensor::cat(rebuilt, 0));
    let loss = |rebuilt: Tensor<3>| chamfer::fused(rebuilt, patches.clone()).mean().into_scalar::<f64>();
    // The decoder sees only the codeword, so passing reconstructions along is passing codewords along.
    let (own, shuffled) = (loss(rebuilt.clone()), loss(rebuilt.clone().roll(&[1], &[0])));
    let title = format!(
        "Loss on {} patches: {own:.4}; with their codewords shuffled: {shuffled:.4}",
        batch.split.samples
    );
    let picture = SideBySide { title, sets: [patches, rebuilt].map(thinned) }.to_svg()?.into_bytes();
    Ok(Preview {
        figures: vec![("eval_loss", own), ("eval_loss_shuffled", shuffled)],
        file_name: "reconstructions.svg",
        is_kept: false,
        picture,
    })
}

/// A reconstruction has `sheet` points.
pub(in crate::models) fn dry_run(sheet: usize, definition: &Definition, plan: &Plan, mut batch: DryBatch) {
    batch.split.samples = batch.split.samples.min(SCORED_PATCHES);
    let (ledger, scored, points) = (batch.ledger, batch.split.samples, batch.shapes[0][0]);
    let both = scored * (points + sheet) * FEATURES * FLOAT;
    let _all = ledger.hold(Kind::Data, both);
    drop(definition.dry_run_inference(plan, Part::Whole, &batch));
    ledger.layer("");
    // The joined and the shuffled copies, and the nearest indices.
    ledger.touch(
        Kind::Scratch,
        both + both / FEATURES + chamfer::scratch_bytes(scored, points.max(sheet), plan.threads),
    );
    ledger.touch(Kind::Scratch, plot::svg_bytes(2 * DRAWN_PATCHES * ANGLES.len() * DRAWN_POINTS));
}

/// The first patches, each with evenly spaced points.
fn thinned(sets: Tensor<3>) -> Vec<Vec<[f32; FEATURES]>> {
    let [count, points, _] = sets.dims();
    let patch = |index| {
        let features = values(sets.clone().narrow(0, index, 1));
        let drawn = points.min(DRAWN_POINTS);
        (0..drawn).map(|point| features.as_chunks().0[point * points / drawn]).collect()
    };
    (0..count.min(DRAWN_PATCHES)).map(patch).collect()
}

/// A row a patch. For each angle, the real points and beside them the rebuilt ones, against distance.
struct SideBySide {
    title: String,
    sets: [Vec<Vec<[f32; FEATURES]>>; 2],
}

impl Figure for SideBySide {
    fn size(&self) -> (u32, u32) {
        (1320, 50 + 200 * self.sets[0].len() as u32)
    }

    fn title(&self) -> String {
        self.title.clone()
    }

    fn draw<B: DrawingBackend>(&self, canvas: &Canvas<B>) -> Drawn<B> {
        let (sets, rows) = (&self.sets, self.sets[0].len());
        for (index, panel) in canvas.split_evenly((rows, 2 * ANGLES.len())).iter().enumerate() {
            let (patch, angle, side) = (index / (2 * ANGLES.len()), index / 2 % ANGLES.len(), index % 2);
            let mut chart = ChartBuilder::on(panel)
                .caption(format!("patch {}, {}", patch + 1, ["real", "rebuilt"][side]), (FONT, 14))
                .margin(6)
                .x_label_area_size(30)
                .y_label_area_size(42)
                .build_cartesian_2d(-0.05f32..1.05, -0.05f32..1.05)?;
            let mut axes = chart.configure_mesh();
            axes.disable_mesh()
                .x_labels(3)
                .y_labels(3)
                .x_desc("distance / radius")
                .y_desc(ANGLES[angle])
                .draw()?;
            let dot = |point: &[f32; FEATURES]| {
                Circle::new((point[3], point[angle]), 2, PALETTE[side].mix(0.6).filled())
            };
            chart.draw_series(
                sets[side][patch].iter().filter(|point| point.iter().all(|value| value.is_finite())).map(dot),
            )?;
        }
        Ok(())
    }
}
