//! What the operating system says of this process and of the machine. Only Linux is asked; elsewhere
//! the readings are `None`.

use std::fs::read_to_string;
use std::path::Path;

use crate::error::{Error, Result};
use crate::size::{KIB, MIB};

/// Small allocations, the main thread's stack, and the threads that watch signals and draw progress.
const SMALL_CHANGE: usize = 3 * MIB / 2;
/// The stack of a thread that only waits.
const PER_THREAD: usize = 40 * KIB;
/// What one that works adds to its stack and to its arena of small allocations.
const PER_BUSY_THREAD: usize = 88 * KIB;

/// The number after `name` in a file of `name value` lines.
fn field(file: impl AsRef<Path>, name: &str) -> Option<usize> {
    let text = read_to_string(file).ok()?;
    let mut words =
        text.lines().map(str::split_whitespace).find(|words| words.clone().next() == Some(name))?;
    words.nth(1)?.parse().ok()
}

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

/// The RSS without the freed pages that the allocator will hand out again. Elsewhere, an estimate.
pub(crate) fn held() -> usize {
    #[cfg(target_os = "linux")]
    if let Some(rss) = rss() {
        return rss.saturating_sub(super::pages::kept());
    }
    floor(1, 1) + super::live_bytes()
}

/// Of this program alone: `getrusage` would also count what ran before `exec`.
pub(crate) fn peak_rss() -> Option<usize> {
    field("/proc/self/status", "VmHWM:").map(|size| size * KIB)
}

/// What the process takes before any tensor: its code, small allocations and threads.
pub(crate) fn floor(threads: usize, busy: usize) -> usize {
    super::image::bytes()
        + crate::ranks::world().bytes
        + SMALL_CHANGE
        + threads * PER_THREAD
        + busy * PER_BUSY_THREAD
}

/// As [`floor`] beside a GPU, whose driver is as large as it is. It is first asked once the device is open.
pub(crate) fn gpu_floor() -> usize {
    static OPEN: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    OPEN.get_or_init(|| rss().unwrap_or(0).next_multiple_of(32 * MIB)) + super::gpu::DRIVER_BYTES
}

/// [`available`] in a message.
pub(super) const AVAILABLE: &str = "the free memory of this machine or its cgroup";

/// The RSS that this process could reach, within the machine and every cgroup above it.
pub(crate) fn available() -> Option<usize> {
    let machine = field("/proc/meminfo", "MemAvailable:")? * KIB;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    Some(cgroup_room(Path::new("/sys/fs/cgroup"), &groups).map_or(machine, |room| room.min(machine)))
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

/// The least room under any limit. Cached files count as room, since the kernel drops them first.
fn cgroup_room(root: &Path, groups: &str) -> Option<usize> {
    let room = |line: &str| {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { return None };
        let (root, limit, usage, prefix) = match controllers {
            "" => (root.to_path_buf(), "memory.max", "memory.current", ""),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            }
            _ => return None,
        };
        let room_in = |group: &Path| {
            let folder = root.join(group);
            let number = |file| read_to_string(folder.join(file)).ok()?.trim().parse::<usize>().ok();
            let cached = ["inactive_file", "active_file"]
                .map(|name| field(folder.join("memory.stat"), &format!("{prefix}{name}")));
            let used = number(usage).unwrap_or(0).saturating_sub(cached.into_iter().flatten().sum());
            Some(number(limit)?.saturating_sub(used))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(room_in).min()
    };
    groups.lines().filter_map(room).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            ("job/memory.stat", "anon 200\ninactive_file 400\nactive_file 100\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "100\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_room(root.path(), "0::/job/step\n"), Some(800));
        // In a container, version 1 names a group that is mounted as the root.
        assert_eq!(cgroup_room(root.path(), "3:cpu:/\n4:memory:/docker/abc\n0::/\n"), Some(400));
        assert_eq!(cgroup_room(root.path(), "0::/\n"), None);
    }
}
