//! Brings the next piece of work into the cache while the current one is computed.

use super::PAD;
use crate::size::FLOAT;

const LINE: usize = PAD * FLOAT;
/// Bits after the point in a count of cache lines.
const FRACTION: u32 = 24;

/// Asks for the cache line at any `address`, for the second cache.
#[inline(always)]
pub(super) fn prefetch_line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch neither reads nor faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// For a loop that reads runs of memory in order: asks for as much as `run` holds, some way beyond it.
#[inline(always)]
pub(crate) fn prefetch_beyond(run: &[f32]) {
    const DISTANCE: usize = 4096;
    for offset in (0..run.len() * FLOAT).step_by(LINE) {
        prefetch_line(run.as_ptr().addr() + DISTANCE + offset);
    }
}

/// Evenly spaced runs of cache lines.
#[derive(Clone, Copy)]
struct Region {
    address: usize,
    runs: usize,
    stride_bytes: usize,
    run_lines: usize,
}

/// Memory to ask for at an even pace. Asking for all at once would stall just as reading it does.
#[derive(Default)]
pub(crate) struct Prefetch {
    regions: Vec<Region>,
    /// The region that the next run comes from.
    next: usize,
    /// The rest of the current run.
    address: usize,
    lines: usize,
    /// Lines for each unit of work, and those that are due, both with a [`FRACTION`].
    pace: u64,
    due: u64,
}

impl Prefetch {
    pub(crate) fn clear(&mut self) {
        self.regions.clear();
        (self.next, self.lines, self.pace) = (0, 0, 0);
    }

    pub(crate) fn add(&mut self, values: &[f32]) {
        self.add_runs(values, 1, 0, values.len());
    }

    /// So many `runs` of `len` values, a `stride` apart, from the start of `values`.
    pub(crate) fn add_runs(&mut self, values: &[f32], runs: usize, stride: usize, len: usize) {
        if runs > 0 && len > 0 {
            let (address, run_lines) = (values.as_ptr().addr(), len.div_ceil(PAD));
            self.regions.push(Region { address, runs, stride_bytes: stride * FLOAT, run_lines });
        }
    }

    /// Sets the pace so that all has been asked for after so many multiply-adds.
    pub(crate) fn spread_over(&mut self, work: usize) {
        let lines: usize = self.regions.iter().map(|region| region.runs * region.run_lines).sum();
        self.pace = ((lines as u64) << FRACTION).div_ceil(work.max(1) as u64);
    }

    /// Asks for the share of so many multiply-adds.
    #[inline(always)]
    pub(crate) fn advance(&mut self, work: usize) {
        self.due += work as u64 * self.pace;
        let mut count = (self.due >> FRACTION) as usize;
        self.due &= (1 << FRACTION) - 1;
        while count > 0 {
            if self.lines == 0 {
                let Some(region) = self.regions.get_mut(self.next) else { return self.pace = 0 };
                (self.address, self.lines) = (region.address, region.run_lines);
                (region.address, region.runs) = (region.address + region.stride_bytes, region.runs - 1);
                self.next += usize::from(region.runs == 0);
            }
            let now = count.min(self.lines);
            (0..now).for_each(|line| prefetch_line(self.address + line * LINE));
            (self.address, self.lines, count) = (self.address + now * LINE, self.lines - now, count - now);
        }
    }
}
