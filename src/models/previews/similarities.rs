//! How alike the codewords of some paired views are.

use burn::tensor::Tensor;
use plotters::style::colors::colormaps::ViridisRGB;

use crate::data::{Batch, DryBatch};
use crate::error::Result;
use crate::graph::similarities;
use crate::memory::ledger::Kind;
use crate::models::state::values;
use crate::models::{Definition, Model, Part, Preview, most_likely};
use crate::render::picture::{Frame, Panels, Raster};
use crate::render::plot::Figure;
use crate::render::scale::Scale;
use crate::schedule::plan::{Plan, Strategy};

const DRAWN_VIEWS: usize = 32;
const SIDE: usize = 400;

pub(in crate::models) fn preview(model: &Model, batch: Batch) -> Result<Preview> {
    let mut batch = batch.truncated(DRAWN_VIEWS);
    let parts =
        batch.split.chunks().map(|samples| model.infer(Part::Encoder, &mut batch, samples, Strategy::Fused));
    let codewords = Tensor::cat(parts.collect::<Result<_>>()?, 0);
    let (views, cosines) = (codewords.dims()[0], values(similarities(codewords)));
    let found = cosines.chunks(views).enumerate().filter(|(view, row)| most_likely(row) == view ^ 1).count();
    let pixels = cosines
        .iter()
        .map(|cosine| ViridisRGB::get_color(if *cosine > 0.0 { cosine.min(1.0) } else { 0.0 }))
        .collect();
    let panels = Panels {
        title: format!("{found} of {views} views are nearest to their partner"),
        captions: vec!["Partners are neighbours, and a view is not compared with itself".into()],
        rasters: vec![Raster { width: views, pixels }],
        side: SIDE,
        legend: Vec::new(),
        scale: Some(Scale::Colours([0.0, 1.0], "cosine".into())),
    };
    Ok(Preview {
        figures: vec![("eval_matched", found as f64 / views as f64)],
        file_name: "similarities.png",
        is_kept: false,
        picture: panels.to_png()?,
    })
}

pub(in crate::models) fn dry_run(definition: &Definition, plan: &Plan, mut batch: DryBatch) {
    batch.split.samples = batch.split.samples.min(DRAWN_VIEWS);
    drop(definition.dry_run_inference(plan, Part::Encoder, &batch));
    batch.ledger.touch(
        Kind::Scratch,
        Frame { panels: [1, 1], raster: [DRAWN_VIEWS; 2], side: SIDE, legend_entries: 0 }.bytes(),
    );
}
