//! How a model is run: what the user asked for, and what was decided.

use serde::Serialize;

use crate::device::Processor;
use crate::error::{Error, Result};
use crate::settings::{Choice, Settings};

/// Samples in a batch or a chunk.
pub(crate) const MOST_SAMPLES: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Strategy {
    /// Burn's own layers on the whole batch.
    Plain,
    /// Burn's own layers, a chunk at a time.
    Chunked,
    /// Our kernels, a chunk at a time.
    Fused,
}

impl Choice for Strategy {
    const ALL: &[Self] = &[Self::Plain, Self::Chunked, Self::Fused];

    fn name(self) -> &'static str {
        ["plain", "chunked", "fused"][self as usize]
    }
}

/// `None` is `auto`.
impl Choice for Option<Strategy> {
    const ALL: &[Self] = &[None, Some(Strategy::Plain), Some(Strategy::Chunked), Some(Strategy::Fused)];

    fn name(self) -> &'static str {
        self.map_or("auto", Strategy::name)
    }
}

/// `[memory]`. What is `None` is left to the planner.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct MemoryConfig {
    pub(crate) strategy: Option<Strategy>,
    pub(crate) budget: Option<usize>,
    pub(crate) host_budget: Option<usize>,
    pub(crate) chunk: Option<usize>,
}

impl MemoryConfig {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            strategy: settings.choice::<Option<Strategy>>("memory.strategy")?.flatten(),
            budget: settings.size("memory.budget")?,
            host_budget: settings.size("memory.host_budget")?,
            chunk: settings.count("memory.chunk", 1..=MOST_SAMPLES)?,
        })
    }
}

/// Strategy and chunk decide how sums are rounded. The rest changes only speed and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Plan {
    pub(crate) strategy: Strategy,
    /// Samples at a time, or depth slices of grids; for `plain`, those of the batch.
    pub(crate) chunk: usize,
    pub(crate) threads: usize,
    /// The first chunks' inputs are kept between the passes of a step. The others are made again.
    pub(crate) kept_chunks: usize,
    /// The first data files are kept, prepared, between steps. The others are read again.
    pub(crate) cached_files: usize,
    /// With the largest buffer that the work takes there.
    #[serde(skip)]
    pub(crate) gpu: Option<(Processor, usize)>,
}

impl Plan {
    /// Keeps nothing.
    pub(crate) fn lean(strategy: Strategy, chunk: usize, threads: usize) -> Self {
        Self { strategy, chunk, threads, kept_chunks: 0, cached_files: 0, gpu: None }
    }

    pub(crate) fn keeping_nothing(self) -> Self {
        Self { kept_chunks: 0, cached_files: 0, ..self }
    }

    /// Runs `work` on this plan's threads.
    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if let Some((gpu, largest_buffer)) = self.gpu {
            return on_threads(self.threads, || {
                crate::device::reserve(gpu, largest_buffer);
                work()
            });
        }
        super::image::settle();
        on_threads(self.threads, || {
            if self.strategy != Strategy::Fused {
                super::gemm::settle_residue();
            }
            work()
        })
    }
}

pub(crate) fn on_threads<T: Send>(threads: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.map_err(|error| Error::Failed(format!("cannot start {threads} threads: {error}")))?.install(work)
}

impl std::fmt::Display for Plan {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let threads = crate::size::counted(self.threads, "thread");
        let threads = self.gpu.map_or(threads, |(gpu, _)| format!("on {gpu}"));
        match self.strategy {
            Strategy::Plain => write!(formatter, "plain, {threads}"),
            strategy => write!(formatter, "{}, chunks of {}, {threads}", strategy.name(), self.chunk),
        }
    }
}
