//! A GPU's failure as an error with its cause.

use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once};

use burn::tensor::StreamId;

use super::Processor;
use crate::error::{Error, Result};
use crate::system::lock;

static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether a device has failed. It must then be asked nothing more.
pub(super) fn has_failed() -> bool {
    HAS_FAILED.load(Ordering::Relaxed)
}

/// Each stream has a memory pool of its own, and left alone each thread would have its own stream.
const STREAM: StreamId = StreamId { value: 0 };
const CAUSED_BY: &str = "Caused by:";

/// Runs `work` that computes on `processor`. CubeCL and Burn panic when a GPU runs out of memory, is
/// lost, or cannot compile a kernel, often first on another thread. The first such panic becomes the error.
pub(crate) fn run<T>(processor: Processor, work: impl FnOnce() -> Result<T>) -> Result<T> {
    static CAUSE: Mutex<Option<String>> = Mutex::new(None);
    static HOOK: Once = Once::new();
    if !processor.is_gpu() {
        return work();
    }
    let cause = || lock(&CAUSE);
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            // A failed read is placed at its caller, and lists CubeCL's causes.
            let (file, message) = (
                panic.location().map_or("", Location::file),
                panic.payload_as_str().unwrap_or("no cause was given"),
            );
            let is_of_device = ["cubecl", "cudarc", "wgpu", "burn-"].iter().any(|name| file.contains(name))
                || message.contains(CAUSED_BY);
            match is_of_device && (IS_RUNNING.load(Ordering::Relaxed) || has_failed()) {
                true => drop(cause().get_or_insert_with(|| message.into())),
                false => earlier(panic),
            }
        }));
    });
    let was_running = IS_RUNNING.swap(true, Ordering::Relaxed);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| STREAM.executes(work)));
    IS_RUNNING.store(was_running, Ordering::Relaxed);
    let first = cause().take();
    outcome.unwrap_or_else(|payload| match first {
        Some(cause) => {
            HAS_FAILED.store(true, Ordering::Relaxed);
            Err(failure(processor, &cause))
        }
        None => panic::resume_unwind(payload),
    })
}

fn failure(processor: Processor, cause: &str) -> Error {
    const LINES: usize = 12;
    let says = |words: [&str; 3]| words.iter().any(|word| cause.to_lowercase().contains(word));
    let (what, advice) = match () {
        () if says(["out_of_memory", "out of memory", "out of device memory"]) => {
            ("ran out of memory", "Lower memory.budget, or stop what else uses the card")
        }
        () if says(["compilation", "nvrtc", "shader"]) => (
            "could not compile a kernel",
            "Check that NVRTC knows this card and has no newer major version than the driver, or else report this",
        ),
        () => ("failed or was lost", "Check the card and its driver"),
    };
    // A compiler's message ends in the kernel's source, and others in a backtrace.
    let lines = cause
        .lines()
        .map(str::trim)
        .take_while(|line| !line.contains("[Source]") && !line.to_lowercase().contains("backtrace"));
    let lines = lines.filter(|line| !line.is_empty() && *line != CAUSED_BY).take(LINES);
    let lines: Vec<String> = lines.map(|line| line.chars().take(400).collect()).collect();
    Error::Device(format!("{processor} {what}. {advice}. It says:\n    {}", lines.join("\n    ")))
}
