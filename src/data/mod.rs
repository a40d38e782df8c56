//! Sources of training data. Each serves any range of any step's batch, the same every time.

mod arrays;
mod batch;
mod config;
mod scans;
mod synthetic;

use std::ops::Range;
use std::path::{Path, PathBuf};

pub(crate) use arrays::Arrays;
pub(crate) use batch::Batch;
pub(crate) use config::{DataConfig, MOST_POINTS};
pub(crate) use scans::Scans;
pub(crate) use synthetic::Synthetic;

use crate::error::Result;
use crate::memory::plan::Plan;
use crate::size::resident;

/// The step whose batch is shown in pictures and never trained on as such. Training counts from 1.
pub(crate) const PREVIEW_STEP: usize = 0;

/// What a source holds under a plan, besides the samples that it fills in.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    /// The peak of [`Source::open`].
    pub(crate) opening: usize,
    /// Between calls.
    pub(crate) resident: usize,
    /// The peak of [`Source::begin`], `resident` included.
    pub(crate) beginning: usize,
    /// On top of `resident`, during [`Source::fill`].
    pub(crate) filling: usize,
}

/// Making a source reads only what it takes to know its sizes. The work starts with `open`.
pub(crate) trait Source: Send + Sync {
    fn sample_shape(&self) -> &[usize];

    /// Samples in a full batch.
    fn batch(&self) -> usize;

    fn steps_per_epoch(&self) -> usize;

    /// How many files [`Plan::cached_files`] may count.
    fn cacheable_files(&self) -> usize {
        0
    }

    fn footprint(&self, plan: &Plan) -> Footprint;

    /// Checks all of the data, so that nothing is refused in the middle of a run.
    fn open(&mut self, plan: &Plan) -> Result<()>;

    /// Moves to the batch of `step`, and returns its length.
    fn begin(&mut self, step: usize) -> Result<usize>;

    /// Writes these samples of the current batch, one after another.
    fn fill(&self, samples: Range<usize>, values: &mut [f32]) -> Result<()>;
}

/// What a model takes as a sample. The error says what it expects.
pub(crate) type SampleCheck<'a> = &'a dyn Fn(&[usize]) -> Result<(), String>;

/// What a source holds for each file: its record, and its path there and in the folder's listing.
fn listing_bytes<Record>(path: &Path) -> usize {
    size_of::<Record>() + 2 * (size_of::<PathBuf>() + resident(path.as_os_str().len()))
}
