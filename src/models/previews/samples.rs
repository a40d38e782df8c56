//! A grid of images from noise that is the same at every step.

use crate::chunk::Split;
use crate::data::{Batch, DryBatch, Synthetic};
use crate::error::Result;
use crate::memory::ledger::Kind;
use crate::models::gan::Gan;
use crate::models::state::values;
use crate::models::{Architecture, Definition, Model, Part, Preview, Work};
use crate::render::contact_sheet::ContactSheet;
use crate::schedule::plan::{Plan, Strategy};

const WORK: Work = Work::Infer(Part::Generator);

/// Large images are slow, so fewer of them are drawn.
fn count(side: usize) -> usize {
    (512 / side).clamp(4, 8).pow(2)
}

pub(in crate::models) fn preview(
    gan: &Gan,
    [side, channels]: [usize; 2],
    model: &Model,
    training: &Batch,
) -> Result<Preview> {
    let schema = gan.schema(WORK);
    let noise = Synthetic::new(&schema, schema.smallest_shapes(), count(side), 0);
    let mut batch = training.like(&noise);
    let mut sheet = ContactSheet::new(count(side), side, channels);
    for chunk in batch.split.chunks() {
        sheet.add(&values(model.infer(Part::Generator, &mut batch, chunk, Strategy::Fused)?));
    }
    Ok(Preview { figures: Vec::new(), file_name: "samples.png", is_kept: true, picture: sheet.to_png()? })
}

pub(in crate::models) fn dry_run(
    gan: &Gan,
    [side, channels]: [usize; 2],
    definition: &Definition,
    plan: &Plan,
    training: DryBatch,
) {
    let (shapes, count) = (&gan.schema(WORK).smallest_shapes(), count(side));
    let batch = DryBatch { shapes, split: Split::by_samples(count, plan.chunk), filling: 0, ..training };
    let [sheet, encoding] = ContactSheet::bytes(count, side, channels);
    let _sheet = batch.ledger.hold(Kind::Scratch, sheet);
    drop(definition.dry_run_inference(plan, Part::Generator, &batch));
    batch.ledger.layer("");
    batch.ledger.touch(Kind::Scratch, encoding);
}
