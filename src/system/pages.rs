//! Large blocks, mapped from the kernel and reused.
//!
//! Fresh pages cost a fault and a clearing each, so freed ones are kept. The one rule is that pages in
//! use and pages kept together never exceed the most that was in use at once.

use std::alloc::Layout;
use std::cell::Cell;
use std::ptr;
use std::sync::{Mutex, MutexGuard};

use crate::size::{KIB, LARGE_BLOCK, MIB, page_size};
use crate::system::lock;

const HUGE_PAGE: usize = 2 * MIB;
const MAX_SPANS: usize = 256;

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    len: usize,
}

struct Pool {
    /// The first `count` are kept, and none touches another.
    spans: [Span; MAX_SPANS],
    count: usize,
    in_use: usize,
    most_in_use: usize,
}

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: Mutex<Pool> = Mutex::new(Pool {
        spans: [Span { start: 0, len: 0 }; MAX_SPANS],
        count: 0,
        in_use: 0,
        most_in_use: 0,
    });
    lock(&POOL)
}

pub(super) fn serves(layout: Layout) -> bool {
    layout.size() >= LARGE_BLOCK && layout.align() <= 4 * KIB
}

pub(super) fn kept() -> usize {
    pool().kept()
}

/// Unmaps all kept pages, and forgets the peak.
pub(super) fn release() {
    let mut pool = pool();
    pool.most_in_use = pool.in_use;
    pool.trim();
}

/// A child has only the thread that forked, so no other may hold the pool at that moment.
pub(super) fn lock_across_forks() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, Pool>>> = const { Cell::new(None) });
    extern "C" fn hold() {
        HELD.set(Some(pool()));
    }
    extern "C" fn let_go() {
        HELD.take();
    }
    // SAFETY: the handlers run on the forking thread, and only take and release a lock.
    unsafe { libc::pthread_atfork(Some(hold), Some(let_go), Some(let_go)) };
}

/// Null if the kernel refuses.
pub(super) fn take(size: usize, zeroed: bool) -> *mut u8 {
    let len = size.next_multiple_of(page_size());
    let mut pool = pool();
    pool.in_use += len;
    if let Some(span) = pool.cut_best_fit(len) {
        drop(pool);
        let block = ptr::with_exposed_provenance_mut::<u8>(span.start);
        if zeroed {
            // SAFETY: the span is mapped, and has just become the caller's alone.
            unsafe { block.write_bytes(0, size) };
        }
        return block;
    }
    // Kept pages go first, since `ulimit -v` counts them and the new ones together.
    let most_before = pool.most_in_use;
    pool.most_in_use = most_before.max(pool.in_use);
    pool.trim();
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping touches no existing memory.
    let block = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
    if block == libc::MAP_FAILED {
        (pool.in_use, pool.most_in_use) = (pool.in_use - len, most_before);
        return ptr::null_mut();
    }
    drop(pool);
    // SAFETY: advice on our own new mapping. A kernel that does not know it faults the pages in later.
    unsafe {
        if len >= HUGE_PAGE {
            libc::madvise(block, len, libc::MADV_HUGEPAGE);
        }
        libc::madvise(block, len, libc::MADV_POPULATE_WRITE);
    }
    block.cast()
}

/// # Safety
/// `block` came from [`take`] with this `size`, and is not used again.
pub(super) unsafe fn give_back(block: *mut u8, size: usize) {
    let mut span = Span { start: block.expose_provenance(), len: size.next_multiple_of(page_size()) };
    let mut pool = pool();
    pool.in_use -= span.len;
    for index in (0..pool.count).rev() {
        let other = pool.spans[index];
        if other.start + other.len == span.start || span.start + span.len == other.start {
            pool.cut(index, other.len);
            span = Span { start: span.start.min(other.start), len: span.len + other.len };
        }
    }
    match pool.count {
        MAX_SPANS => unmap(span),
        count => (pool.spans[count], pool.count) = (span, count + 1),
    }
}

impl Pool {
    fn kept(&self) -> usize {
        self.spans[..self.count].iter().map(|span| span.len).sum()
    }

    fn smallest(&self, at_least: usize) -> Option<usize> {
        (0..self.count)
            .filter(|&index| self.spans[index].len >= at_least)
            .min_by_key(|&index| self.spans[index].len)
    }

    fn cut_best_fit(&mut self, len: usize) -> Option<Span> {
        self.smallest(len).map(|index| self.cut(index, len))
    }

    /// Takes the first `len` bytes of a kept span.
    fn cut(&mut self, index: usize, len: usize) -> Span {
        let Span { start, len: whole } = self.spans[index];
        self.spans[index] = Span { start: start + len, len: whole - len };
        if len == whole {
            self.count -= 1;
            self.spans[index] = self.spans[self.count];
        }
        Span { start, len }
    }

    /// Restores the rule, giving up the smallest spans first.
    fn trim(&mut self) {
        let mut excess = (self.in_use + self.kept()).saturating_sub(self.most_in_use);
        while excess > 0
            && let Some(index) = self.smallest(0)
        {
            let span = self.cut(index, excess.min(self.spans[index].len));
            excess -= span.len;
            unmap(span);
        }
    }
}

fn unmap(span: Span) {
    // SAFETY: the span is whole pages that we mapped, and that neither a caller nor the pool holds.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(span.start), span.len) };
}
