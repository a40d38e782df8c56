//! Sources of training data. Each serves any range of any step's batch, the same every time.

mod arrays;
mod batch;
mod block_writer;
mod blocks;
mod cache;
mod cases;
mod class_folders;
mod config;
mod contents;
mod cover;
mod crops;
mod epochs;
mod fingerprint;
mod image_store;
mod images;
mod label_writer;
mod listing;
mod noise;
mod occupancy;
mod phantoms;
mod planes;
mod resize;
mod scans;
mod schema;
mod simulated;
mod stored_volume;
mod supervised;
mod synthetic;
mod tiles;
mod transpose;
mod varied;
mod vocabulary;
mod volumes;

use std::ops::Range;
use std::path::{Path, PathBuf};

pub(crate) use arrays::Arrays;
pub(crate) use batch::{Batch, DryBatch};
pub(crate) use blocks::{Blocks, check_labelled};
pub(crate) use cases::CasePaths;
pub(crate) use config::{DataConfig, MAX_CLASSES, MAX_POINTS, Preparation};
pub(crate) use contents::{Contents, MAX_OUTPUT_CLASSES};
pub(crate) use cover::Cover;
pub(crate) use fingerprint::Fingerprint;
pub(crate) use label_writer::LabelWriter;
pub(crate) use occupancy::Occupancy;
pub(crate) use scans::Scans;
pub(crate) use schema::{ArraySpec, Axis, Layout, Schema, ShapeRule, Values};
pub(crate) use supervised::{BuiltIn, SupervisedData};
pub(crate) use synthetic::Synthetic;
pub(crate) use transpose::{BLOCK_BYTES, Slab};
pub(crate) use vocabulary::{Feature, Vocabulary};

use crate::error::Result;
use crate::formats::scan::Facts;
use crate::schedule::plan::Plan;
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

/// A part of one array of a batch.
pub(crate) struct Piece {
    /// Its place in the model's [`Schema`].
    pub(crate) array: usize,
    pub(crate) samples: Range<usize>,
    /// Along each sample's first axis. Only images and grids are ever asked for less than all of it.
    pub(crate) slices: Range<usize>,
}

/// Making a source reads only what it takes to know its sizes. The work starts with `open`.
pub(crate) trait Source: Send + Sync {
    /// Of one sample of each array, with channels last.
    fn shapes(&self) -> &[Vec<usize>];

    /// Of the first array.
    fn sample_shape(&self) -> &[usize] {
        &self.shapes()[0]
    }

    /// Samples in a full batch.
    fn batch(&self) -> usize;

    /// That of an epoch's last step.
    fn smallest_batch(&self) -> usize {
        self.batch()
    }

    /// Leaves out an epoch's last batch if it holds just one sample.
    fn drop_lone_sample(&mut self) {}

    fn steps_per_epoch(&self) -> usize;

    /// Of the first tile, if the samples are cut from tiles.
    fn tile_facts(&self) -> Option<&Facts> {
        None
    }

    /// How many files [`Plan::cached_files`] may count.
    fn cacheable_files(&self) -> usize {
        0
    }

    fn footprint(&self, plan: &Plan) -> Footprint;

    /// Checks all of the data, so that nothing is refused in the middle of a run.
    fn open(&mut self, plan: &Plan) -> Result<()>;

    /// Moves to the batch of `step`, and returns its length.
    fn begin(&mut self, step: usize) -> Result<usize>;

    /// Writes a piece of the current batch over zeros, one sample after another.
    fn fill(&self, piece: &Piece, values: &mut [f32]) -> Result<()>;
}

/// What a source holds for each file: its record, and its path there and in the folder's listing.
pub(crate) fn listing_bytes<Record>(path: &Path) -> usize {
    size_of::<Record>() + 2 * path_bytes(path)
}

fn path_bytes(path: &Path) -> usize {
    size_of::<PathBuf>() + resident(path.as_os_str().len())
}
