//! Where a command computes, and what this build and this machine offer.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "gpu")]
mod driver;
#[cfg(feature = "gpu")]
mod failure;
#[cfg(feature = "gpu")]
mod gpu;
mod precision;

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::tensor::Device;
pub(crate) use precision::Precision;
use serde::Serialize;
#[cfg(feature = "gpu")]
pub(crate) use {
    failure::run,
    gpu::{count_launches, peak_bytes, reserve},
};

use crate::config::Settings;
use crate::error::Result;
use crate::system::process;
use crate::system::ranks;

/// The `device` key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Processor {
    #[default]
    Cpu,
    /// By its place among those of `leanburn devices`, the best first.
    Gpu(Runtime, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Runtime {
    Cuda,
    Wgpu,
}

impl Runtime {
    pub(crate) const ALL: [Self; 2] = [Self::Cuda, Self::Wgpu];

    /// Also that of its cargo feature.
    pub(crate) fn name(self) -> &'static str {
        ["cuda", "wgpu"][self as usize]
    }

    pub(crate) fn is_built_in(self) -> bool {
        [cfg!(feature = "cuda"), cfg!(feature = "wgpu")][self as usize]
    }

    /// What it lacks on this machine, if that is known, with the cure.
    pub(crate) fn problem(self) -> Option<&'static str> {
        #[cfg(feature = "cuda")]
        if self == Self::Cuda {
            return cuda::problem();
        }
        None
    }
}

/// Why [`device`] has none of a name, with the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(String);

/// The Burn device that `--device` names: `cpu`, `cuda`, `cuda:N`, `wgpu` or `wgpu:N`.
///
/// For CUDA it also finds NVRTC and the headers, those of PyTorch's wheels included, which Burn's own `Device::cuda` does
/// not. It may set `CUDA_PATH`, so call it before other threads read the environment.
///
/// ```
/// assert_eq!(leanburn::device("cpu")?, burn::tensor::Device::flex());
/// assert!(leanburn::device("tpu").unwrap_err().to_string().contains("expected cpu, cuda"));
/// # Ok::<(), leanburn::DeviceError>(())
/// ```
///
/// # Errors
/// If this build or this machine has no such device, or lacks what it needs.
pub fn device(name: &str) -> Result<Device, DeviceError> {
    Processor::named(name).map(Processor::device).map_err(DeviceError)
}

/// The command that installs a build with a cargo `feature`.
pub(crate) fn install_command(feature: &str) -> String {
    format!("cargo install --locked --path . --features {feature}")
}

/// A line of `leanburn devices`.
#[derive(Clone, Serialize)]
pub(crate) struct Facts {
    pub(crate) device: Processor,
    pub(crate) name: String,
    /// `None` if it cannot be asked.
    pub(crate) free_bytes: Option<usize>,
    pub(crate) largest_buffer_bytes: Option<usize>,
    /// What its tensor cores round their inputs to, if it has any that we can use.
    pub(crate) tensor_cores: Option<String>,
    /// Whether it is a GPU that the CPU imitates.
    pub(crate) is_software: bool,
    /// Whether its memory is the machine's.
    pub(crate) shares_memory: bool,
}

impl Processor {
    pub(crate) fn read(settings: &mut Settings) -> Result<Self> {
        let Some(text) = settings.text("device")? else { return Ok(Self::Cpu) };
        Self::named(&text).map_err(|problem| settings.refuse("device", problem))
    }

    /// One that is here and ready, or else the problem with its cure.
    fn named(text: &str) -> Result<Self, String> {
        let problem = match Self::parse(text) {
            Some(Self::Gpu(runtime, _)) if !runtime.is_built_in() => {
                format!(
                    "is not in this build; in leanburn's source, run `{}`",
                    install_command(runtime.name())
                )
            }
            Some(Self::Gpu(runtime, _)) if let Some(problem) = runtime.problem() => {
                format!("cannot be used: {problem}")
            }
            // Without a number, the ranks on a machine take its cards in turn.
            Some(first @ Self::Gpu(runtime, _)) if !text.contains(':') && first.facts().is_some() => {
                return Ok(Self::Gpu(runtime, ranks::world().local.rank % first.siblings()));
            }
            Some(found) if found.facts().is_some() => return Ok(found),
            Some(_) => "is not on this machine; check its driver, or choose another".into(),
            None => "is no device; expected cpu, cuda, cuda:N, wgpu or wgpu:N".into(),
        };
        let here: Vec<_> = list().iter().map(|facts| facts.device.to_string()).collect();
        Err(format!("\"{text}\" {problem}. The devices here are: {}", here.join(", ")))
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let (name, index) = text.split_once(':').unwrap_or((&text, "0"));
        match Runtime::ALL.into_iter().find(|runtime| runtime.name() == name) {
            Some(runtime) => Some(Self::Gpu(runtime, index.parse().ok()?)),
            None => (text == "cpu").then_some(Self::Cpu),
        }
    }

    pub(crate) fn is_gpu(self) -> bool {
        self != Self::Cpu
    }

    pub(crate) fn is_cuda(self) -> bool {
        matches!(self, Self::Gpu(Runtime::Cuda, _))
    }

    /// How many cards there are of its runtime, and at least 1.
    fn siblings(self) -> usize {
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu(runtime, _) => gpu::cards(runtime).max(1),
            _ => 1,
        }
    }

    /// Equal for the ranks on a machine that compute on one card. Its number alone does not tell: under
    /// `--gpus-per-task=1`, each rank has another card 0.
    fn card(self) -> String {
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu(runtime, index) => driver::card_id(runtime, index).unwrap_or_else(|| self.to_string()),
            _ => self.to_string(),
        }
    }

    /// `None` if it is not here.
    pub(crate) fn facts(self) -> Option<Facts> {
        match self {
            Self::Cpu => Some(Facts {
                device: self,
                name: crate::ops::kernel::Isa::current().name().into(),
                free_bytes: process::available(),
                largest_buffer_bytes: None,
                tensor_cores: None,
                is_software: false,
                shares_memory: true,
            }),
            #[cfg(feature = "gpu")]
            Self::Gpu(runtime, index) => gpu::facts(runtime, index),
            #[cfg(not(feature = "gpu"))]
            Self::Gpu(..) => None,
        }
    }

    /// Of one that is here.
    pub(crate) fn device(self) -> Device {
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu(runtime, index) => gpu::device(runtime, index),
            _ => Device::flex(),
        }
    }
}

static SHARING_RANKS: AtomicUsize = AtomicUsize::new(1);

/// Finds the ranks that compute on the same card as this one. All ranks call this together, before they plan.
pub(crate) fn share_among_ranks(processor: Processor) {
    if !ranks::world().share.is_alone() {
        SHARING_RANKS.store(ranks::count_alike(&processor.card()), Ordering::Relaxed);
    }
}

/// How many ranks divide this one's card, itself included.
pub(crate) fn sharing_ranks() -> usize {
    SHARING_RANKS.load(Ordering::Relaxed)
}

pub(crate) fn list() -> Vec<Facts> {
    let of_runtime = |runtime| (0..).map_while(move |index| Processor::Gpu(runtime, index).facts());
    Processor::Cpu.facts().into_iter().chain(Runtime::ALL.into_iter().flat_map(of_runtime)).collect()
}

#[cfg(not(feature = "gpu"))]
pub(crate) use absent::{count_launches, peak_bytes, reserve, run};

/// In a build without a GPU.
#[cfg(not(feature = "gpu"))]
mod absent {
    pub(crate) fn reserve(_: super::Processor, _: usize) {}

    pub(crate) fn run<T>(_: super::Processor, work: impl FnOnce() -> super::Result<T>) -> super::Result<T> {
        work()
    }

    pub(crate) fn peak_bytes() -> Option<usize> {
        None
    }

    pub(crate) fn count_launches<T>(work: impl FnOnce() -> T) -> (T, usize) {
        (work(), 0)
    }
}

impl fmt::Display for Processor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::Gpu(runtime, 0) => formatter.write_str(runtime.name()),
            Self::Gpu(runtime, index) => write!(formatter, "{}:{index}", runtime.name()),
        }
    }
}

impl Serialize for Processor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
