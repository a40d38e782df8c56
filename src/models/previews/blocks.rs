//! A few blocks from above, with their labels and with the model's classes.

use crate::data::{Batch, DryBatch, Piece};
use crate::error::Result;
use crate::memory::ledger::Kind;
use crate::models::state::values;
use crate::models::{Definition, Model, Part, Preview, most_likely};
use crate::render::picture::{Frame, Panels, TopView, class_legend};
use crate::render::plot::Figure;
use crate::schedule::plan::{Plan, Strategy};

const DRAWN_BLOCKS: usize = 3;
const SIDE: usize = 300;

/// Along the side of a block of so many points.
fn pixels(points: usize) -> usize {
    (points / 3).isqrt().clamp(1, SIDE)
}

pub(in crate::models) fn preview(classes: &[i16], model: &Model, batch: Batch) -> Result<Preview> {
    let mut batch = batch.truncated(DRAWN_BLOCKS);
    let (count, width) = (batch.shapes()[0][0], batch.shapes()[0][1]);
    let (legend, pixels) = (class_legend(classes, batch.has_las_classes()), pixels(count));
    let (mut rasters, mut right, mut labelled) = (Vec::new(), 0, 0);
    for samples in batch.split.chunks() {
        let logits = values(model.infer(Part::Whole, &mut batch, samples.clone(), Strategy::Fused)?);
        let mut load =
            |array| batch.flat(Piece { array, samples: samples.clone(), slices: 0..count }).map(values);
        let (points, labels) = (load(0)?, load(1)?);
        let mut all = points.chunks(width).zip(labels).zip(logits.chunks(classes.len()));
        for _ in samples {
            let mut views = [(); 2].map(|()| TopView::new([pixels; 2]));
            for ((point, label), logits) in all.by_ref().take(count) {
                let (label, found) = ((label >= 0.0).then_some(label as usize), Some(most_likely(logits)));
                (right, labelled) =
                    (right + usize::from(label == found), labelled + usize::from(label.is_some()));
                views
                    .iter_mut()
                    .zip([label, found])
                    .for_each(|(view, label)| view.add([point[1].into(), point[2].into()], point[0], label));
            }
            rasters.extend(views.map(|view| view.paint(&legend)));
        }
    }
    let accuracy = right as f64 / labelled.max(1) as f64;
    let title = format!("Blocks of the training data: {:.1}% of the labels match", 100.0 * accuracy);
    let panels = Panels {
        title,
        captions: vec!["labels".into(), "model".into()],
        rasters,
        side: SIDE,
        legend,
        scale: None,
    };
    Ok(Preview {
        figures: vec![("eval_accuracy", accuracy)],
        file_name: "blocks.png",
        is_kept: false,
        picture: panels.to_png()?,
    })
}

pub(in crate::models) fn dry_run(classes: usize, definition: &Definition, plan: &Plan, mut batch: DryBatch) {
    batch.split.samples = batch.split.samples.min(DRAWN_BLOCKS);
    drop([definition.dry_run_inference(plan, Part::Whole, &batch), batch.load(0, None), batch.load(1, None)]);
    batch.ledger.layer("");
    let (panels, raster) = ([batch.split.samples, 2], [pixels(batch.shapes[0][0]); 2]);
    let frame = Frame { panels, raster, side: SIDE, legend_entries: classes };
    batch.ledger.touch(Kind::Scratch, frame.bytes());
}
