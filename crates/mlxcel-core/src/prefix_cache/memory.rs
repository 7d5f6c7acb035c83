//! The states of finished sequences, kept under a byte budget for prompts that start alike.

use std::collections::VecDeque;

use crate::SequenceId;
use crate::cache::{Caches, Content, Sequence};

/// The most arrays in all entries. Metal allows a process about four times as many buffers.
const MAX_ARRAYS: usize = 1 << 17;
/// The memory that an array takes beyond its values: the rest of a page, and room that a view keeps.
const ARRAY_OVERHEAD: u64 = 8 << 10;
/// The overhead of this many arrays is too small to count.
const FEW_ARRAYS: usize = 1 << 12;
/// `after_evictions` is called each time that this much more has been evicted.
const REPORTED_BYTES: u64 = 32 << 20;

/// The sequences of a cache that belong to no request, the least recently used first.
pub(crate) struct MemoryTier {
    entries: VecDeque<Entry>,
    /// Called whenever [`REPORTED_BYTES`] more have been preempted.
    after_evictions: Option<fn()>,
    evicted_bytes: u64,
}

struct Entry {
    id: SequenceId,
    /// The sequence's memory once it has been compacted.
    bytes: u64,
    arrays: usize,
    is_compact: bool,
}

impl MemoryTier {
    pub fn new(after_evictions: Option<fn()>) -> Self {
        Self { entries: VecDeque::new(), after_evictions, evicted_bytes: 0 }
    }

    pub fn ids(&self) -> impl Iterator<Item = SequenceId> {
        self.entries.iter().map(|entry| entry.id)
    }

    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes).sum()
    }

    pub fn bytes_of(&self, id: SequenceId) -> u64 {
        self.entries.iter().rfind(|entry| entry.id == id).map_or(0, |entry| entry.bytes)
    }

    /// What the entries hold now: the bytes of the compact ones, and the ids of the others.
    pub fn held(&self) -> (u64, Vec<SequenceId>) {
        let (compact, others): (Vec<_>, Vec<_>) =
            self.entries.iter().partition(|entry| entry.is_compact);
        (
            compact.iter().map(|entry| entry.bytes).sum(),
            others.iter().map(|entry| entry.id).collect(),
        )
    }

    /// Marks an entry as the most recently used.
    pub fn touch(&mut self, id: SequenceId) {
        let place = self.ids().position(|other| other == id);
        if let Some(entry) = place.and_then(|place| self.entries.remove(place)) {
            self.entries.push_back(entry);
        }
    }

    /// Keeps as much of `id` as fits in `budget`, and drops the entries that it makes redundant.
    pub fn keep(&mut self, caches: &mut Caches, id: SequenceId, budget: u64) {
        let Some(new) = Entry::within(caches, id, budget) else {
            return;
        };
        let covers = |old: &Entry| match [id, old.id].map(|id| caches.target.get(id)) {
            [Some(new), Some(old)] => covers(new, old),
            _ => true,
        };
        let (redundant, others): (VecDeque<_>, _) = self.entries.drain(..).partition(covers);
        redundant.iter().for_each(|old| caches.remove(old.id));
        self.entries = others;
        self.entries.push_back(new);
        self.shrink_to(caches, budget);
    }

    /// Evicts the least recently used entries until the rest fit. The last entry is cut short instead.
    pub fn shrink_to(&mut self, caches: &mut Caches, budget: u64) {
        let mut bytes = self.bytes();
        let mut arrays: usize = self.entries.iter().map(|entry| entry.arrays).sum();
        let overhead = |arrays: usize| arrays.saturating_sub(FEW_ARRAYS) as u64 * ARRAY_OVERHEAD;
        while (bytes + overhead(arrays) > budget || arrays > MAX_ARRAYS)
            && let Some(oldest) = self.entries.pop_front()
        {
            if self.entries.is_empty() {
                self.entries.extend(Entry::within(caches, oldest.id, budget));
                break;
            }
            caches.remove(oldest.id);
            bytes -= oldest.bytes;
            arrays -= oldest.arrays;
            self.evicted_bytes += oldest.bytes;
        }
        if let Some(report) = self.after_evictions.filter(|_| self.evicted_bytes >= REPORTED_BYTES)
        {
            self.evicted_bytes = 0;
            report();
        }
    }

    pub fn remove_if(&mut self, caches: &mut Caches, is_stale: impl Fn(&Content) -> bool) {
        self.entries.retain(|entry| {
            let is_removed =
                caches.target.get(entry.id).is_none_or(|sequence| is_stale(&sequence.content));
            if is_removed {
                caches.remove(entry.id);
            }
            !is_removed
        });
    }

    /// The entries that still hold spare room or a slot in a slab. The caller must compact them.
    pub fn take_uncompacted(&mut self) -> Vec<SequenceId> {
        let uncompacted = self.entries.iter_mut().filter(|entry| !entry.is_compact);
        let compact = |entry: &mut Entry| {
            entry.is_compact = true;
            entry.id
        };
        uncompacted.map(compact).collect()
    }
}

impl Entry {
    /// Cuts a sequence down to the longest prefix that fits in `budget`, with as many snapshots
    /// as then fit, or removes it.
    fn within(caches: &mut Caches, id: SequenceId, budget: u64) -> Option<Self> {
        let bytes = |caches: &Caches, len: usize, snapshots: usize| -> u64 {
            caches
                .sequences(id)
                .map(|state| state.compact_bytes(len.min(state.len), snapshots))
                .sum()
        };
        let len = caches.target.get(id).map_or(0, |sequence| {
            // One snapshot serves the next turn, and a pinned one the next conversation.
            let snapshots = 1 + usize::from(!sequence.pins.is_empty());
            let fits = |len: &usize| bytes(caches, *len, snapshots) <= budget;
            let known = sequence.content.tokens.len();
            if fits(&known) {
                return sequence.restorable_len(known);
            }
            let fitting = Vec::from_iter(1..=known).partition_point(fits);
            sequence.restorable_len(sequence.content.whole_images_in(fitting))
        });
        if len == 0 {
            caches.remove(id);
            return None;
        }
        caches.restore(id, len);
        let held = caches.snapshot_count(id);
        let count = (0..=held).rfind(|&count| bytes(caches, len, count) <= budget).unwrap_or(0);
        caches.thin_snapshots(id, count);
        let arrays = caches.sequences(id).map(Sequence::array_count).sum();
        Some(Self { id, bytes: bytes(caches, len, count), arrays, is_compact: false })
    }
}

/// Whether `new` can serve every prompt that `old` could.
fn covers(new: &Sequence, old: &Sequence) -> bool {
    new.long_rope == old.long_rope
        && new.content.shared_len(&old.content, old.len) == old.len
        && new.restorable_len(old.len) == old.len
}
