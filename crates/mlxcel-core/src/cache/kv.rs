//! One layer's KV cache for one sequence: an entry a token, written in place.
//!
//! An entry is a token's keys and values, their quantised parts, or its latent. A pooled cache has one
//! entry for every few tokens.
//!
//! A sliding window is the same buffer with its old end dropped whenever it fills. Entries stay in
//! order, so a decode step needs no mask and no rotation of the buffer.

use std::ops::Range;

use mlx_rs::{Array, ops};

use super::AttentionPattern;
use crate::Result;
use crate::backend::Kernels;
use crate::backend::ops::{join, narrow};

/// The most tokens of room that a sliding window has beyond its size.
pub(crate) const WINDOW_ROOM: i32 = 256;
/// The axis of a buffer that counts tokens.
pub(crate) const TIME: i32 = 2;

#[derive(Clone)]
pub(crate) struct KvCache {
    /// Each is `[B, H, capacity, D]`. There are none while a slab holds the entries.
    pub buffers: Vec<Array>,
    /// The position of the oldest entry.
    pub start: i32,
    pub pattern: AttentionPattern,
    pub bytes_per_token: u64,
}

impl KvCache {
    /// An empty cache for entries like `entries`, each `[B, H, L, D]`.
    pub fn new(pattern: AttentionPattern, entries: &[Array]) -> Self {
        let bytes = |entry: &Array| (entry.nbytes() / entry.dim(TIME) as usize) as u64;
        let bytes_per_token =
            entries.iter().map(bytes).sum::<u64>().div_ceil(pattern.pool() as u64);
        Self { buffers: Vec::new(), start: 0, pattern, bytes_per_token }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_per_token * self.capacity() as u64
    }

    pub fn resumes_at(&self, position: i32) -> bool {
        self.start <= self.pattern.first_visible(position)
    }

    /// The entries that a sequence of `len` tokens needs, to go on or to rewind `undo` tokens.
    pub fn needed(&self, len: i32, undo: i32) -> Range<i32> {
        self.pattern.first_visible((len - undo).max(0)).max(self.start)..len
    }

    /// Writes `entries` from `position` on. If they do not fit, the cache keeps enough to rewind
    /// `undo` earlier tokens, and makes room for a sequence of `capacity` tokens.
    pub fn write(
        &mut self,
        entries: &[Array],
        position: i32,
        undo: i32,
        capacity: i32,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        let end = position + entries[0].dim(TIME);
        if end > self.end_of_room() {
            return self.grow(entries, self.needed(position, undo), capacity, kernels);
        }
        self.buffers = kernels.write_entries(&self.buffers, entries, position - self.start)?;
        Ok(())
    }

    /// Writes the `entries` of the pools that the tokens at `positions` finish, if they finish any.
    /// `blank` is an entry of zeros.
    pub fn write_pools(
        &mut self,
        entries: &[Array],
        blank: &[Array],
        positions: Range<i32>,
        capacity: i32,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        if positions.end > self.end_of_room() {
            let kept = positions.start.max(1);
            let old = if self.buffers.is_empty() { blank.to_vec() } else { self.entries(0..kept)? };
            *self = self.with_copy_of(old, 0..kept, capacity.max(positions.end))?;
        }
        if !entries.is_empty() {
            let first = positions.start / self.pattern.pool();
            self.buffers = kernels.write_entries(&self.buffers, entries, first)?;
        }
        Ok(())
    }

    /// The entries at `positions`, as views.
    pub fn entries(&self, positions: Range<i32>) -> Result<Vec<Array>> {
        let columns =
            self.pattern.entries(positions.start - self.start..positions.end - self.start);
        self.buffers.iter().map(|buffer| narrow(buffer, TIME, columns.clone())).collect()
    }

    /// A cache that holds a copy of the `entries` at `positions`, with room to grow to a sequence of
    /// `capacity` tokens.
    pub fn with_copy_of(
        &self,
        entries: Vec<Array>,
        positions: Range<i32>,
        capacity: i32,
    ) -> Result<Self> {
        let end = |tokens| self.pattern.entries(0..tokens).end;
        let room = end(positions.end + self.room(positions.end, capacity)) - end(positions.end);
        let buffers = entries.into_iter().map(|entries| join_with_room(vec![entries], room));
        Ok(Self { buffers: buffers.collect::<Result<_>>()?, start: positions.start, ..*self })
    }

    pub fn end_of_room(&self) -> i32 {
        if self.buffers.is_empty() { 0 } else { self.start + self.capacity() }
    }

    /// How many tokens the buffers have room for.
    fn capacity(&self) -> i32 {
        self.buffers
            .first()
            .map_or(0, |buffer| buffer.dim(TIME).saturating_mul(self.pattern.pool()))
    }

    fn grow(
        &mut self,
        entries: &[Array],
        kept: Range<i32>,
        capacity: i32,
        kernels: &dyn Kernels,
    ) -> Result<()> {
        let old = self.entries(kept.clone())?;
        let room = self.room(kept.end + entries[0].dim(TIME), capacity);
        let mut buffers = Vec::new();
        for (index, entry) in entries.iter().enumerate() {
            let mut parts = Vec::from_iter(old.get(index).cloned());
            parts.push(entry.clone());
            let joined = kernels.join_entries(&parts, room);
            buffers.push(joined.unwrap_or_else(|| join_with_room(parts, room))?);
        }
        self.buffers = buffers;
        self.start = kept.start;
        Ok(())
    }

    fn room(&self, len: i32, capacity: i32) -> i32 {
        let most = self.pattern.limit().map_or(i32::MAX, |window| window.min(WINDOW_ROOM));
        (capacity - len).clamp(0, most)
    }
}

/// `parts` and then `room` zeros along the time axis, in a buffer that holds nothing else.
pub(super) fn join_with_room(mut parts: Vec<Array>, room: i32) -> Result<Array> {
    if room > 0 {
        let like = &parts[0];
        parts.push(zeros(&[like.dim(0), like.dim(1), room, like.dim(3)], like)?);
    }
    match &parts[..] {
        [only] => Ok(only.contiguous()?),
        _ => join(&parts, TIME),
    }
}

/// Zeros in the type of `like`, which take no memory until they are copied.
pub(crate) fn zeros(shape: &[i32], like: &Array) -> Result<Array> {
    Ok(ops::broadcast_to(ops::zeros_dtype(&[1], like.dtype())?, shape)?)
}
