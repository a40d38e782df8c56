//! Spreads work over rayon's current pool, so that the result does not depend on the thread count.

use std::sync::{Condvar, Mutex, PoisonError};

use rayon::prelude::*;

use crate::system::lock;

/// How many sets of scratch a kernel allocates for `items` pieces of work.
pub(crate) fn workers(threads: usize, items: usize) -> usize {
    threads.min(items)
}

/// Into how many parts to cut each of so many `items`, for all threads to have some. Only for cuts that change no sum.
pub(crate) fn parts(threads: usize, items: usize) -> usize {
    (2 * threads).div_ceil(items)
}

/// Elements of plain work that are worth waking a thread for.
pub(crate) const RUN: usize = 1 << 16;

/// As `vec![value; len]`, on all threads. On one, clearing buffers would be a tenth of a convolutional model's step.
pub(crate) fn filled<T: Clone + Send>(value: T, len: usize) -> Vec<T> {
    if len < 4 * RUN {
        return vec![value; len];
    }
    let mut all = Vec::with_capacity(len);
    rayon::iter::repeat_n(value, len).with_min_len(RUN).collect_into_vec(&mut all);
    all
}

/// Arbitrary values, for a kernel that writes all of them. Tests get NaNs, which show any that it misses.
pub(crate) fn unfilled(len: usize) -> Vec<f32> {
    #[cfg(all(not(test), any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        let mut values = Vec::<f32>::with_capacity(len);
        // SAFETY: the assembly may write the buffer, so the compiler takes it as initialised. Any bits are a float.
        unsafe {
            std::arch::asm!("/* {} */", in(reg) values.as_mut_ptr(), options(nostack, preserves_flags));
            values.set_len(len);
        }
        values
    }
    #[cfg(not(all(not(test), any(target_arch = "x86_64", target_arch = "aarch64"))))]
    vec![f32::NAN; len]
}

/// Runs `work` on every item, handed out in order, with one `scratch()` for each worker.
pub(crate) fn for_each<Item: Send, Scratch: Send>(
    items: impl ExactSizeIterator<Item = Item> + Send,
    scratch: impl Fn() -> Scratch,
    work: impl Fn(&mut Scratch, Item) + Sync,
) {
    // All scratch exists from start to end, so the peak does not depend on scheduling.
    let count = workers(rayon::current_num_threads(), items.len());
    let mut scratches: Vec<_> = (0..count).map(|_| scratch()).collect();
    for_each_with(&mut scratches, items, work);
}

/// The same with a worker for each of these `scratches`. A lone one is the calling thread.
pub(crate) fn for_each_with<Item: Send, Scratch: Send>(
    scratches: &mut [Scratch],
    items: impl Iterator<Item = Item> + Send,
    work: impl Fn(&mut Scratch, Item) + Sync,
) {
    if let [only] = scratches {
        return items.for_each(|item| work(only, item));
    }
    let items = Mutex::new(items);
    let next = || lock(&items).next();
    rayon::scope(|scope| {
        for scratch in scratches {
            scope.spawn(|_| {
                while let Some(item) = next() {
                    work(scratch, item);
                }
            });
        }
    });
}

/// As [`for_each`], until one item fails.
pub(crate) fn try_for_each<Item: Send, Scratch: Send, Error: Send>(
    items: impl ExactSizeIterator<Item = Item> + Send,
    scratch: impl Fn() -> Scratch,
    work: impl Fn(&mut Scratch, Item) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let outcome = Mutex::new(Ok(()));
    for_each(items, scratch, |scratch, item| {
        if lock(&outcome).is_ok()
            && let Err(error) = work(scratch, item)
        {
            *lock(&outcome) = Err(error);
        }
    });
    outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
}

/// As [`for_each`], and after each item `merge` takes its result out of the scratch, in item order.
///
/// `work` must not use rayon: a worker that stole a later item would wait for itself.
pub(crate) fn for_each_then_merge<Item: Send, Scratch: Send>(
    items: impl ExactSizeIterator<Item = Item> + Send,
    scratch: impl Fn() -> Scratch,
    work: impl Fn(&mut Scratch, Item) + Sync,
    merge: impl FnMut(&mut Scratch) + Send,
) {
    let (queue, merge) = (Queue::default(), Mutex::new(merge));
    for_each(items.enumerate(), scratch, |scratch, (index, item)| {
        let ticket = Ticket { queue: &queue, index };
        work(scratch, item);
        ticket.wait();
        lock(&merge)(scratch);
    });
}

#[derive(Default)]
struct Queue {
    serving: Mutex<usize>,
    moved: Condvar,
}

/// A place in the queue. Dropping it serves the next one, also when its work panics.
struct Ticket<'a> {
    queue: &'a Queue,
    index: usize,
}

impl Ticket<'_> {
    fn wait(&self) {
        drop(self.queue.moved.wait_while(lock(&self.queue.serving), |serving| *serving != self.index));
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.wait();
        *lock(&self.queue.serving) += 1;
        self.queue.moved.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::with_threads;

    #[test]
    fn merges_in_item_order_when_later_items_finish_first() {
        let mut merged = Vec::new();
        let work = |result: &mut u64, item: usize| {
            std::thread::sleep(std::time::Duration::from_micros(400 - 10 * item as u64));
            *result = item as u64;
        };
        with_threads(8, || for_each_then_merge(0..40, || 0, work, |result| merged.push(*result)));
        assert_eq!(merged, (0..40).collect::<Vec<_>>());
    }

    #[test]
    #[should_panic(expected = "item 3")]
    fn a_panic_reaches_the_caller_instead_of_blocking_the_queue() {
        let work = |(): &mut (), item: usize| assert!(item != 3, "item 3");
        with_threads(4, || for_each_then_merge(0..20, || (), work, |()| ()));
    }
}
