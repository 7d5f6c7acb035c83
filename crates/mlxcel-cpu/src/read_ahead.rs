//! Prefetching that overlaps memory with arithmetic.

#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

pub(crate) const CACHE_LINE: usize = 64;

/// Prefetches bytes that will be needed soon. The processor's own prefetch stops at each page, and
/// asking for many lines at once stalls it, so the requests are spread evenly among the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct ReadAhead {
    next: *const u8,
    stride: usize,
}

impl ReadAhead {
    /// Covers `bytes` from `start`, which need not exist, in that many `requests`.
    pub fn new(start: *const u8, bytes: usize, requests: usize) -> Self {
        Self { next: start, stride: bytes.div_ceil(requests) }
    }

    #[inline(always)]
    pub fn request(&mut self, count: usize) {
        for _ in 0..count {
            // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(self.next.cast()) };
            self.next = self.next.wrapping_add(self.stride);
        }
    }
}
