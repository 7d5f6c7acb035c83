//! The threads that share a kernel's work.
//!
//! A decode step is hundreds of kernels of some microseconds each. A general pool would put the
//! caller to sleep for every one; here the caller works too, helpers spin between kernels, and
//! nobody waits for a helper that has not joined in.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{hint, ptr, slice};

use crate::forecast::Fetcher;

/// How long an idle helper stays awake.
const PATIENCE: Duration = Duration::from_micros(500);
/// The fewest values worth handing to another thread in an element-wise kernel.
const VALUES_PER_TASK: usize = 16 * 1024;

static THREADS: LazyLock<AtomicUsize> = LazyLock::new(|| {
    AtomicUsize::new(thread::available_parallelism().map_or(1, NonZeroUsize::get))
});
/// Locked by the one caller whose job is on offer.
static HELPERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
static OFFER: AtomicPtr<Job<'static>> = AtomicPtr::new(ptr::null_mut());
static OFFERS_MADE: AtomicUsize = AtomicUsize::new(0);
/// Helpers that may be holding the pointer in `OFFER`.
static VISITORS: AtomicUsize = AtomicUsize::new(0);

/// Sets how many threads the kernels of this process use.
pub fn set_threads(count: NonZeroUsize) {
    THREADS.store(count.get(), Relaxed);
}

/// How many threads the kernels use.
pub fn threads() -> usize {
    THREADS.load(Relaxed)
}

struct Job<'a> {
    shares: Vec<Share>,
    work: &'a (dyn Fn(usize) + Sync),
}

/// Neighbouring tasks that one thread starts on, so that the thread uses what it prefetches. Each
/// share has a pair of cache lines to itself.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl<'a> Job<'a> {
    fn new(tasks: usize, threads: usize, work: &'a (dyn Fn(usize) + Sync)) -> Self {
        let share = |rank: usize| Share {
            next: AtomicUsize::new(rank * tasks / threads),
            end: (rank + 1) * tasks / threads,
        };
        Self { shares: (0..threads).map(share).collect(), work }
    }

    /// Works through the share of thread `rank`, and then through what is left of the others.
    fn drain(&self, rank: usize) {
        let (earlier, later) = self.shares.split_at(rank % self.shares.len());
        for share in later.iter().chain(earlier) {
            loop {
                let task = share.next.fetch_add(1, Relaxed);
                if task >= share.end {
                    break;
                }
                (self.work)(task);
            }
        }
    }
}

/// Calls `work` once with each number below `tasks`, and waits for all the calls.
pub(crate) fn for_each(tasks: usize, work: impl Fn(usize) + Sync) {
    let wanted = threads().min(tasks).saturating_sub(1);
    // If another model has the helpers, the cores are busy anyway.
    let Some(mut helpers) = (wanted > 0).then(|| HELPERS.try_lock().ok()).flatten() else {
        return (0..tasks).for_each(work);
    };
    while helpers.len() < wanted {
        let rank = helpers.len() + 1;
        let Ok(helper) = thread::Builder::new().name("mlxcel-cpu".into()).spawn(move || help(rank))
        else {
            break;
        };
        helpers.push(helper.thread().clone());
    }
    let job = Job::new(tasks, wanted + 1, &work);
    let _offer = Offer::new(&job);
    helpers.iter().take(wanted).for_each(Thread::unpark);
    job.drain(0);
}

/// Keeps a job in `OFFER`, and alive until the last helper has left it.
struct Offer<'a>(PhantomData<&'a Job<'a>>);

impl<'a> Offer<'a> {
    fn new(job: &'a Job<'a>) -> Self {
        OFFER.store(ptr::from_ref(job).cast_mut().cast(), SeqCst);
        OFFERS_MADE.fetch_add(1, SeqCst);
        Self(PhantomData)
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        OFFER.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| VISITORS.load(SeqCst) == 0) {}
    }
}

fn help(rank: usize) {
    let (mut seen, mut fetcher) = (0, Fetcher::default());
    loop {
        fetcher.aim(rank, threads());
        while OFFERS_MADE.load(SeqCst) == seen && fetcher.advance() {}
        let idle_since = Instant::now();
        while !spin_until(|| OFFERS_MADE.load(SeqCst) != seen && rank < threads()) {
            if idle_since.elapsed() > PATIENCE {
                thread::park();
            }
        }
        seen = OFFERS_MADE.load(SeqCst);
        VISITORS.fetch_add(1, SeqCst);
        // SAFETY: the job's owner withdraws the pointer and then waits for `VISITORS` to reach
        // zero, so a pointer read after counting in stays valid until counting out.
        if let Some(job) = unsafe { OFFER.load(SeqCst).as_ref() } {
            // The owner would wait for ever on a helper that unwound.
            let drained =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| job.drain(rank)));
            drained.unwrap_or_else(|_| std::process::abort());
        }
        VISITORS.fetch_sub(1, SeqCst);
    }
}

/// Spins briefly. On failure it yields, since the thread that builds the graph needs a core too.
fn spin_until(done: impl Fn() -> bool) -> bool {
    for _ in 0..64 {
        if done() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

/// Calls `work` with the number and the values of each row of `output`.
#[inline]
pub(crate) fn for_each_row(
    output: &mut [f32],
    width: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) {
    for_each_costly_row(output, width, width, work);
}

/// Like [`for_each_row`], for rows that each take as long as `cost` values of an element-wise kernel.
#[inline]
pub(crate) fn for_each_costly_row<T: Send>(
    output: &mut [T],
    width: usize,
    cost: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) {
    let (rows, rows_per_task) = (output.len() / width, VALUES_PER_TASK.div_ceil(cost));
    let output = SharedOutput::new(output);
    for_each(rows.div_ceil(rows_per_task), |task| {
        for row in task * rows_per_task..rows.min((task + 1) * rows_per_task) {
            // SAFETY: each row belongs to one task.
            work(row, unsafe { output.part(row * width..(row + 1) * width) });
        }
    });
}

/// An output of which several tasks write separate parts.
pub(crate) struct SharedOutput<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is through `part`, whose callers keep their ranges apart.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live part overlaps `range`.
    #[inline]
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: in bounds by the assertion, and exclusive by the contract.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_while_callers_compete_for_the_helpers() {
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for tasks in (0..40).cycle().take(4000) {
                        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                        for_each(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
                        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
                    }
                });
            }
        });
    }
}
