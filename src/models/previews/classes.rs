//! A few images, each with its label and the model's class.

use super::slices::section_of;
use crate::data::{Batch, DryBatch};
use crate::error::Result;
use crate::formats::run_files::PREDICTIONS_FILE;
use crate::memory::ledger::Kind;
use crate::models::outputs::{for_each_output, piece_bytes};
use crate::models::{Definition, Model, Part, Preview};
use crate::render::gallery::{Exhibit, Gallery};
use crate::render::plot::Figure;
use crate::render::section::{Section, section_size};
use crate::schedule::plan::{Plan, Strategy};

const DRAWN_IMAGES: usize = 12;

/// `output` is the shape of one sample's, and a class that `names` lacks is shown by its number.
pub(in crate::models) fn preview(
    model: &Model,
    batch: Batch,
    output: &[usize],
    names: &[String],
) -> Result<Preview> {
    let (mut batch, mut verdicts) = (batch.truncated(DRAWN_IMAGES), Vec::new());
    for_each_output(model, &mut batch, Strategy::Fused, output, |batch, output| {
        verdicts.push([output.target(batch)?[0].round(), output.classes()[0]]);
        Ok(())
    })?;
    let name = |class: f32| match class {
        ..0.0 => "none".into(),
        _ => names.get(class as usize).cloned().unwrap_or_else(|| class.to_string()),
    };
    let (size, mut exhibits) = (section_size(&batch.shapes()[0], Gallery::SIDE), Vec::new());
    for (sample, &[label, predicted]) in verdicts.iter().enumerate() {
        let image = section_of(&batch, (0, sample), 0.5, size)?;
        exhibits.push(Exhibit {
            raster: image.paint(&image),
            label: name(label),
            predicted: name(predicted),
        });
    }
    let right = verdicts.iter().filter(|[label, predicted]| label == predicted).count();
    let labelled = verdicts.iter().filter(|[label, _]| *label >= 0.0).count();
    Ok(Preview {
        figures: vec![("eval_accuracy", right as f64 / labelled.max(1) as f64)],
        file_name: PREDICTIONS_FILE,
        is_kept: false,
        picture: Gallery {
            title: format!("Samples of the training data: {right} of {labelled} right"),
            exhibits,
        }
        .to_png()?,
    })
}

pub(in crate::models) fn dry_run(definition: &Definition, plan: &Plan, mut batch: DryBatch) {
    batch.split.samples = batch.split.samples.min(DRAWN_IMAGES);
    let _pieces = batch.ledger.hold(Kind::Scratch, piece_bytes(batch.shapes));
    drop([definition.dry_run_inference(plan, Part::Whole, &batch), batch.load(1, None)]);
    batch.ledger.layer("");
    let section = Gallery::SIDE * Gallery::SIDE * Section::PIXEL_BYTES;
    batch.ledger.touch(Kind::Scratch, batch.filling + section + Gallery::bytes(batch.split.samples));
}
