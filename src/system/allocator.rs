//! The allocator that makes memory countable, and the process's RSS follow the count.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(target_os = "linux")]
use super::pages;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// A global allocator that counts live bytes, for the [`Profiler`](crate::memory::Profiler).
///
/// On Linux it also takes blocks of 32 KiB and more straight from the kernel and reuses their pages,
/// never holding more than the most that was live at once. Fragmentation then cannot raise the peak
/// RSS. In return, large blocks are resident from the start, and the RSS does not fall after a peak.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: leanburn::memory::CountingAllocator = leanburn::memory::CountingAllocator;
///
/// assert!(leanburn::memory::Profiler::new().is_ok());
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct CountingAllocator;

pub(crate) fn live() -> usize {
    LIVE.load(Relaxed)
}

/// Returns freed small blocks to the system. The C library would keep them for the thread that freed them.
pub(crate) fn release_small_blocks() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only releases pages that hold no allocation.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Returns the pages that are kept for later large blocks to the system.
pub(crate) fn release_large_blocks() {
    #[cfg(target_os = "linux")]
    pages::release();
}

/// For a process that forks while other threads allocate. Call it once.
pub(crate) fn survive_forks() {
    #[cfg(target_os = "linux")]
    pages::lock_across_forks();
}

/// Returns the peak so far, and starts a new one at what is live.
pub(crate) fn restart_peak() -> usize {
    PEAK.swap(live(), Relaxed)
}

/// Returns the peak so far, and makes it at least `earlier` again.
pub(crate) fn resume_peak(earlier: usize) -> usize {
    PEAK.fetch_max(earlier, Relaxed)
}

/// # Safety
/// As [`GlobalAlloc::alloc`].
unsafe fn allocate(layout: Layout, zeroed: bool) -> *mut u8 {
    let block = match layout {
        #[cfg(target_os = "linux")]
        _ if pages::serves(layout) => pages::take(layout.size(), zeroed),
        // SAFETY: the caller's guarantees are passed on.
        _ if zeroed => unsafe { System.alloc_zeroed(layout) },
        // SAFETY: likewise.
        _ => unsafe { System.alloc(layout) },
    };
    if !block.is_null() {
        let live = LIVE.fetch_add(layout.size(), Relaxed) + layout.size();
        if live > PEAK.load(Relaxed) {
            PEAK.fetch_max(live, Relaxed);
        }
    }
    block
}

// SAFETY: a layout decides which of two sound allocators serves it, the same way for every method.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's guarantees are passed on.
        unsafe { allocate(layout, false) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { allocate(layout, true) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        match layout {
            #[cfg(target_os = "linux")]
            // SAFETY: a block of this layout came from `pages::take`.
            _ if pages::serves(layout) => unsafe { pages::give_back(block, layout.size()) },
            // SAFETY: a block of this layout came from `System`.
            _ => unsafe { System.dealloc(block, layout) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::mix;

    #[test]
    fn reused_blocks_are_zeroed_aligned_and_never_overlap() {
        let mut held: Vec<(*mut u8, Layout, u8)> = Vec::new();
        for round in 0..2000 {
            let draw = mix(round) as usize;
            let layout = Layout::from_size_align(1 + draw % 300_000, 1 << ((draw >> 20) % 15)).unwrap();
            // SAFETY: each block is used within its layout and freed once, with that layout.
            unsafe {
                let block = CountingAllocator.alloc_zeroed(layout);
                let bytes = std::slice::from_raw_parts_mut(block, layout.size());
                assert!(block.addr().is_multiple_of(layout.align()) && bytes.iter().all(|&byte| byte == 0));
                bytes.fill(round as u8 | 1);
                held.push((block, layout, round as u8 | 1));
                while held.len() > if round == 1999 { 0 } else { (draw >> 40) % 40 } {
                    let (block, layout, mark) = held.swap_remove((draw >> 30) % held.len());
                    assert!(
                        std::slice::from_raw_parts(block, layout.size()).iter().all(|&byte| byte == mark)
                    );
                    CountingAllocator.dealloc(block, layout);
                }
            }
        }
    }
}
