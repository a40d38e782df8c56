//! What the operating system says of this process and of the machine. Only Linux is asked; elsewhere
//! the readings are `None`.

use std::fs::read_to_string;

use crate::error::{Error, Result};
use crate::size::{KIB, MIB};
use crate::system::limits::{self, field};

/// Small allocations, the main thread's stack, and the threads that watch signals and draw progress.
const SMALL_CHANGE: usize = 3 * MIB / 2;
/// The stack of a thread that only waits.
const PER_THREAD: usize = 40 * KIB;
/// What one that works adds to its stack and to its arena of small allocations.
const PER_BUSY_THREAD: usize = 88 * KIB;

pub(crate) fn rss() -> Option<usize> {
    field("/proc/self/status", "VmRSS:").map(|size| size * KIB)
}

/// The part of the RSS that is no file's.
pub(crate) fn anonymous_bytes() -> usize {
    field("/proc/self/status", "RssAnon:").unwrap_or(0) * KIB
}

pub(crate) fn machine_name() -> String {
    read_to_string("/proc/sys/kernel/hostname").unwrap_or_default()
}

/// As the kernel lists them.
pub(crate) fn allowed_cores() -> String {
    let status = read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default().into()
}

/// The freed pages that the allocator will hand out again.
fn reusable() -> usize {
    #[cfg(target_os = "linux")]
    return super::pages::kept();
    #[cfg(not(target_os = "linux"))]
    return 0;
}

/// The RSS without the [`reusable`] pages. Where the RSS cannot be read, an estimate.
pub(crate) fn held() -> usize {
    rss().map_or_else(|| floor(1, 1) + super::allocator::live(), |rss| rss.saturating_sub(reusable()))
}

/// Of this program alone: `getrusage` would also count what ran before `exec`.
pub(crate) fn peak_rss() -> Option<usize> {
    field("/proc/self/status", "VmHWM:").map(|size| size * KIB)
}

/// What the process takes before any tensor: its code, small allocations and threads.
pub(crate) fn floor(threads: usize, busy: usize) -> usize {
    super::image::bytes()
        + crate::system::ranks::world().bytes
        + super::host::get().map_or(0, |host| host.bytes)
        + SMALL_CHANGE
        + threads * PER_THREAD
        + busy * PER_BUSY_THREAD
}

/// As [`floor`] beside a GPU, whose driver is as large as it is. It is first asked once the device is open.
pub(crate) fn gpu_floor() -> usize {
    /// What the driver and the kernels' compiler may add to the RSS once the device is open.
    const DRIVER_BYTES: usize = 256 * MIB;
    static OPEN: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    OPEN.get_or_init(|| rss().unwrap_or(0).next_multiple_of(32 * MIB)) + DRIVER_BYTES
}

/// [`available`] in a message.
pub(crate) const AVAILABLE: &str = "the free memory of this machine, its ulimit or its cgroup";

/// What this process may still take, on the threads of rayon's current pool.
pub(crate) fn available() -> Option<usize> {
    // Outside a pool, the work would start rayon's global one.
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    available_share(1, if rayon::current_thread_index().is_some() { 0 } else { cores() })
}

/// What this process may still take if it starts so many `threads`. The machine and the cgroups are divided among
/// so many `processes`, and a `ulimit` is each one's own.
pub(crate) fn available_share(processes: usize, threads: usize) -> Option<usize> {
    let machine = field("/proc/meminfo", "MemAvailable:")? * KIB;
    let shared = limits::cgroup_room().map_or(machine, |room| room.min(machine)) / processes;
    limits::spare_address_space();
    Some(limits::ulimit_room(threads).map_or(shared, |room| shared.min(room + reusable())))
}

/// Refuses work without a plan that the machine cannot hold, instead of being killed in it.
pub(crate) fn check_available(needed: usize, advice: &str) -> Result<()> {
    match available() {
        Some(allowed) if allowed < needed => {
            Err(Error::Budget { needed, allowed, limit: AVAILABLE, advice: advice.into() })
        }
        _ => Ok(()),
    }
}
