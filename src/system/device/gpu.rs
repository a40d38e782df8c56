//! Finding a GPU through CubeCL, and watching its memory pool and its launches.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use burn::backend::DispatchDevice;
use burn::tensor::Device;
use cubecl::logging::{LaunchObservation, LaunchObserver};
use cubecl::prelude::Client;

use super::{Facts, Processor, Runtime, driver};
use crate::ops::gpu::tile::Fragment;
use crate::ops::gpu_layout::MAX_ELEMENTS;
use crate::size::FLOAT;
use crate::system::lock;
use crate::system::process;

/// That of the GPU that this process computes on.
static ACTIVE: OnceLock<Client> = OnceLock::new();

struct Found {
    device: cubecl::Device,
    is_software: bool,
    shares_memory: bool,
}

fn find(runtime: Runtime, index: usize) -> Option<Found> {
    match runtime {
        _ if runtime.problem().is_some() => None,
        #[cfg(feature = "cuda")]
        Runtime::Cuda => Some(Found {
            device: cubecl::Device::cuda(index).ok()?,
            is_software: false,
            shares_memory: false,
        }),
        #[cfg(feature = "wgpu")]
        Runtime::Wgpu => {
            use cubecl::wgpu::WgpuDeviceKind::{self, Cpu, DiscreteGpu, IntegratedGpu, VirtualGpu};
            let adapter = |kind: WgpuDeviceKind| {
                let (is_software, shares_memory) = (kind == Cpu, matches!(kind, Cpu | IntegratedGpu(_)));
                Some(Found { device: cubecl::Device::wgpu(kind).ok()?, is_software, shares_memory })
            };
            let cards = [DiscreteGpu, IntegratedGpu, VirtualGpu]
                .into_iter()
                .flat_map(|kind| (0..).map(kind).map_while(adapter));
            cards.chain([Cpu].into_iter().flat_map(adapter)).nth(index)
        }
        #[cfg(not(all(feature = "cuda", feature = "wgpu")))]
        _ => None,
    }
}

/// Looking for adapters takes a while, and every batch asks for its device.
fn found<T>(runtime: Runtime, index: usize, read: impl FnOnce(&Found) -> T) -> Option<T> {
    static KNOWN: Mutex<Vec<(Processor, Found)>> = Mutex::new(Vec::new());
    let (mut known, wanted) = (lock(&KNOWN), Processor::Gpu(runtime, index));
    if known.iter().all(|(processor, _)| *processor != wanted) {
        known.push((wanted, find(runtime, index)?));
    }
    known.iter().find(|(processor, _)| *processor == wanted).map(|(_, found)| read(found))
}

pub(super) fn facts(runtime: Runtime, index: usize) -> Option<Facts> {
    found(runtime, index, |&Found { ref device, is_software, shares_memory }| {
        let client = device.client();
        let (name, largest) =
            (client.properties().identity.name.clone(), client.properties().memory.max_page_size);
        Facts {
            device: Processor::Gpu(runtime, index),
            free_bytes: driver::free_bytes(runtime, index, &name)
                .or(process::available().filter(|_| shares_memory)),
            largest_buffer_bytes: Some((largest as usize).min(MAX_ELEMENTS * FLOAT)),
            tensor_cores: Fragment::of(&client).map(|fragment| fragment.element.to_string()),
            name,
            is_software,
            shares_memory,
        }
    })
}

/// None of them is opened.
pub(super) fn cards(runtime: Runtime) -> usize {
    (0..).take_while(|&index| found(runtime, index, |found| !found.is_software) == Some(true)).count()
}

pub(super) fn device(runtime: Runtime, index: usize) -> Device {
    let device = found(runtime, index, |found| found.device.clone());
    Device::new(DispatchDevice::Cube(device.expect("reading the config has checked that it is here")))
}

/// The pool's pages are as large as the largest buffer so far, and smaller ones linger. Asking for the largest
/// first gives it one size of page, which the forecast knows.
pub(crate) fn reserve(processor: Processor, largest_buffer: usize) {
    if let Processor::Gpu(runtime, index) = processor {
        found(runtime, index, |found| {
            drop(ACTIVE.get_or_init(|| found.device.client()).empty(largest_buffer))
        });
    }
}

/// The most that the pools have reserved, as seen by this call and earlier ones. They give back only outgrown pages.
pub(crate) fn peak_bytes() -> Option<usize> {
    static PEAK: AtomicUsize = AtomicUsize::new(0);
    if super::failure::has_failed() {
        return Some(PEAK.load(Ordering::Relaxed));
    }
    let now = ACTIVE.get()?.memory_report(cubecl::MemoryScope::Device).usage().bytes_reserved as usize;
    Some(PEAK.fetch_max(now, Ordering::Relaxed).max(now))
}

pub(crate) fn count_launches<T>(work: impl FnOnce() -> T) -> (T, usize) {
    struct Counter(AtomicUsize);

    impl LaunchObserver for Counter {
        fn launched(&self, _: &'static str) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    let counter = Arc::new(Counter(AtomicUsize::new(0)));
    let _observation = LaunchObservation::new(counter.clone());
    (work(), counter.0.load(Ordering::Relaxed))
}
