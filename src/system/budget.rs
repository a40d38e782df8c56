//! The budget of the running command, held against what the process really takes.

use std::sync::{Mutex, MutexGuard};

use crate::size::Bytes;
use crate::system::device;
use crate::system::lock;
use crate::system::process;
use crate::system::ranks::EVERY_RANK;

/// A bound, with the key that set it.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) key: &'static str,
    pub(crate) bytes: usize,
}

struct Watch {
    /// Of the RSS, then of a GPU's pool.
    limits: [Option<Limit>; 2],
    are_passed: [bool; 2],
    /// The most that temporary files have held in memory at once.
    file_bytes: usize,
}

fn state() -> MutexGuard<'static, Watch> {
    static WATCH: Mutex<Watch> =
        Mutex::new(Watch { limits: [None; 2], are_passed: [false; 2], file_bytes: 0 });
    lock(&WATCH)
}

/// From now on, [`check`] holds the process to these.
pub(crate) fn watch(host: Option<Limit>, device: Option<Limit>) {
    state().limits = [host, device];
}

/// Whether a peak has passed its limit. The first call that finds so gives a warning.
pub(crate) fn check() -> bool {
    let mut watch = state();
    let host = match watch.file_bytes {
        0 => "the peak RSS",
        _ => "the peak RSS, with temporary files in memory,",
    };
    let peaks = [
        (host, watch.limits[0].and_then(|_| Some(process::peak_rss()? + watch.file_bytes))),
        ("the device's pool", device::peak_bytes()),
    ];
    for (index, (memory, peak)) in peaks.into_iter().enumerate() {
        if let (Some(peak), Some(Limit { key, bytes })) = (peak, watch.limits[index])
            && peak > bytes
            && !watch.are_passed[index]
        {
            watch.are_passed[index] = true;
            log::warn!(
                target: EVERY_RANK,
                "{memory} has reached {}, past {key} of {}; lower memory.chunk, or allow that much",
                Bytes(peak),
                Bytes(bytes)
            );
        }
    }
    watch.are_passed.contains(&true)
}

/// Whether temporary files that `hold` so much memory may take `more`. If so, the peak counts them.
pub(super) fn admit_files(hold: usize, more: usize) -> bool {
    let (mut watch, all) = (state(), hold.saturating_add(more));
    let fits = watch.limits[0].is_none_or(|limit| all.saturating_add(process::held()) <= limit.bytes)
        && process::available().is_none_or(|free| more <= free);
    if fits {
        watch.file_bytes = watch.file_bytes.max(all);
    }
    fits
}
