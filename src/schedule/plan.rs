//! How a model is run: what the user asked for, and what was decided.

use std::path::PathBuf;

use serde::Serialize;

use crate::config::{Choice, Settings};
use crate::error::{Error, Result};
use crate::graph::Kernels;
use crate::system::device::Processor;

/// Samples in a batch or a chunk.
pub(crate) const MAX_SAMPLES: usize = 1 << 24;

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

/// What becomes of the values that more than one stage reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Boundaries {
    /// For each, whatever is fastest in the room.
    #[default]
    Auto,
    Keep,
    Spill,
    /// Each stage starts again from the input. A batch in one chunk still takes a single pass.
    Replay,
}

impl Choice for Boundaries {
    const ALL: &[Self] = &[Self::Auto, Self::Keep, Self::Spill, Self::Replay];

    fn name(self) -> &'static str {
        ["auto", "keep", "spill", "replay"][self as usize]
    }
}

/// Where boundaries can be spilled to, and how fast that is beside computing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spill {
    /// Bytes a second, writing and reading.
    pub(crate) rates: [usize; 2],
    /// Multiply-adds a second that one thread, or the GPU, keeps up over a step.
    pub(crate) speed: usize,
    /// The most bytes there at once.
    pub(crate) limit: usize,
    /// Whether it is a GPU's host, and not a folder.
    pub(crate) is_on_host: bool,
}

impl Spill {
    /// Of computing and moving bytes, the share of the shorter that fails to hide behind the longer.
    pub(super) const EXPOSED: f64 = 0.25;

    /// That of a common card. Only its ratio to the rates counts.
    pub(crate) const GPU_SPEED: usize = 10_000_000_000_000;

    /// For saying what a folder would save, where none is named.
    pub(crate) const USUAL_DISK: Self =
        Self { rates: [500_000_000; 2], speed: 50_000_000_000, limit: usize::MAX, is_on_host: false };

    pub(crate) fn to_host(limit: usize) -> Self {
        Self { rates: [4_000_000_000; 2], speed: Self::GPU_SPEED, limit, is_on_host: true }
    }

    /// The [time](crate::graph::Cost::time) of a stage that computes, and writes and reads so many bytes.
    pub(super) fn stage_time(self, computing: f64, traffic: [usize; 2], threads: usize) -> f64 {
        let seconds: f64 =
            traffic.into_iter().zip(self.rates).map(|(bytes, rate)| bytes as f64 / rate as f64).sum();
        let moving = seconds * self.speed as f64 * threads as f64;
        if self.is_on_host {
            computing + moving
        } else {
            computing.max(moving) + Self::EXPOSED * computing.min(moving)
        }
    }
}

/// What a training step's schedule follows from, besides the chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Storage {
    pub(crate) rule: Boundaries,
    /// The most bytes that the schedule may allocate.
    pub(crate) room: usize,
    pub(crate) spill: Option<Spill>,
    /// The most threads that the planner weighs. The search counts on those, so that one serves all its plans.
    pub(crate) threads: usize,
}

impl Storage {
    pub(crate) const REPLAY: Self = Self { rule: Boundaries::Replay, room: 0, spill: None, threads: 1 };
    pub(crate) const KEEP: Self = Self { rule: Boundaries::Keep, room: usize::MAX, ..Self::REPLAY };

    pub(crate) fn uses_folder(self) -> bool {
        self.spill.is_some_and(|spill| !spill.is_on_host)
    }
}

/// `[memory]`. What is `None` is left to the planner.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct MemoryConfig {
    pub(crate) strategy: Option<Strategy>,
    pub(crate) budget: Option<usize>,
    pub(crate) host_budget: Option<usize>,
    pub(crate) chunk: Option<usize>,
    pub(crate) boundaries: Boundaries,
    pub(crate) spill: Option<PathBuf>,
    pub(crate) spill_budget: Option<usize>,
}

impl MemoryConfig {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        Ok(Self {
            strategy: settings.choice::<Option<Strategy>>("memory.strategy")?.flatten(),
            budget: settings.size("memory.budget")?,
            host_budget: settings.size("memory.host_budget")?,
            chunk: settings.count("memory.chunk", 1..=MAX_SAMPLES)?,
            boundaries: settings.choice("memory.boundaries")?.unwrap_or_default(),
            spill: settings.path("memory.spill")?,
            spill_budget: settings.size("memory.spill_budget")?,
        })
    }
}

/// Strategy and chunk decide how sums are rounded. The rest changes only speed and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Plan {
    pub(crate) strategy: Strategy,
    /// Samples at a time, or their slices where the graph allows slabs; for `plain`, those of the batch.
    pub(crate) chunk: usize,
    pub(crate) threads: usize,
    /// Where the schedule cannot hold all inputs of a step, so many first chunks' are kept. The others are made again.
    pub(crate) kept_chunks: usize,
    /// The first data files are kept, prepared, between steps. The others are read again.
    pub(crate) cached_files: usize,
    #[serde(skip)]
    pub(crate) storage: Storage,
    /// With the largest buffer that the work takes there.
    #[serde(skip)]
    pub(crate) gpu: Option<(Processor, usize)>,
}

impl Plan {
    /// Keeps nothing.
    pub(crate) fn lean(strategy: Strategy, chunk: usize, threads: usize) -> Self {
        Self {
            strategy,
            chunk,
            threads,
            kept_chunks: 0,
            cached_files: 0,
            storage: Storage::REPLAY,
            gpu: None,
        }
    }

    pub(crate) fn keeping_nothing(self) -> Self {
        Self { kept_chunks: 0, cached_files: 0, ..self }
    }

    pub(crate) fn kernels(&self, is_on_gpu: bool) -> Kernels {
        Kernels {
            is_fused: self.strategy == Strategy::Fused,
            is_on_gpu,
            threads: if is_on_gpu { 1 } else { self.threads },
        }
    }

    /// Runs `work` on this plan's threads.
    pub(crate) fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if let Some((gpu, largest_buffer)) = self.gpu {
            let reserved = || {
                crate::system::device::reserve(gpu, largest_buffer);
                work()
            };
            return on_threads(self.threads, || crate::system::device::run(gpu, reserved));
        }
        crate::system::image::settle();
        crate::system::allocator::release_small_blocks();
        on_threads(self.threads, || {
            if self.strategy != Strategy::Fused {
                crate::memory::gemm::settle_residue();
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
