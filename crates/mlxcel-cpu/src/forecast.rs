//! Predicts which weights are multiplied next, so that an idle thread can prefetch them.
//!
//! Decoding multiplies the same matrices in the same order at every step, and between two matmuls
//! the memory bus would be idle. Addresses here are only ever prefetched, so a stale one does no harm.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::read_ahead::{CACHE_LINE, ReadAhead};

/// The cache lines that a thread prefetches between two checks for work.
const LINES_AT_ONCE: usize = 16;
/// The most that a thread prefetches of one matrix, so that it all stays in the L2 cache.
const MOST_BYTES: usize = 512 << 10;

static NEXT: Span = Span { start: AtomicUsize::new(0), len: AtomicUsize::new(0) };
thread_local!(static LAST: Cell<Option<Successor>> = const { Cell::new(None) });

#[derive(Default)]
struct Span {
    start: AtomicUsize,
    len: AtomicUsize,
}

impl Span {
    fn get(&self) -> [usize; 2] {
        [self.start.load(Relaxed), self.len.load(Relaxed)]
    }

    fn set(&self, [start, len]: [usize; 2]) {
        self.start.store(start, Relaxed);
        self.len.store(len, Relaxed);
    }
}

/// The weights that followed a matrix when it was last multiplied.
#[derive(Clone, Default)]
pub(crate) struct Successor(Arc<Span>);

impl Successor {
    /// Records that `weights`, the matrix that this belongs to, is being multiplied now.
    pub fn announce(&self, weights: &[u8]) {
        if let Some(last) = LAST.replace(Some(self.clone())) {
            last.0.set([weights.as_ptr().addr(), weights.len()]);
        }
        NEXT.set(self.0.get());
    }
}

/// How far one thread has come in its share of the next weights.
#[derive(Default)]
pub(crate) struct Fetcher {
    weights: [usize; 2],
    next: usize,
    end: usize,
}

impl Fetcher {
    pub fn aim(&mut self, rank: usize, threads: usize) {
        let weights @ [start, len] = NEXT.get();
        if weights != self.weights {
            let next = start + len / threads * rank;
            *self = Self { weights, next, end: next + (len / threads).min(MOST_BYTES) };
        }
    }

    /// Prefetches a few lines. False if there were none left.
    pub fn advance(&mut self) -> bool {
        if self.next >= self.end {
            return false;
        }
        ReadAhead::new(ptr::without_provenance(self.next), CACHE_LINE, 1).request(LINES_AT_ONCE);
        self.next += LINES_AT_ONCE * CACHE_LINE;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_the_second_step_on_a_thread_aims_at_its_share_of_the_next_matrix() {
        let matrices = [3000, 6000, 9000].map(|len| (Successor::default(), vec![0_u8; len]));
        matrices.iter().for_each(|(successor, weights)| successor.announce(weights));
        let mut fetcher = Fetcher::default();
        for (index, (successor, weights)) in matrices.iter().enumerate() {
            successor.announce(weights);
            fetcher.aim(1, 3);
            let next = &matrices[(index + 1) % 3].1;
            let share = next[next.len() / 3..2 * next.len() / 3].as_ptr_range();
            assert_eq!(fetcher.next..fetcher.end, share.start.addr()..share.end.addr());
            while fetcher.advance() {}
            fetcher.aim(1, 3);
            assert!(!fetcher.advance(), "the same weights were fetched twice");
        }
    }
}
