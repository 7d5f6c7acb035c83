//! The prefix cache's two tiers, and how state moves between memory and the disk.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::disk::{self, DiskCache, Found, Lookup, Removal, Save};
use super::memory::MemoryTier;
use crate::cache::{Caches, Content, RawState, compact};
use crate::guard::guarded;
use crate::{Cache, Digest, Layout, Result, SequenceId};

/// State that waits to be written may take one part in so many of the memory for caches.
const UNWRITTEN_DIVISOR: u64 = 4;

pub(crate) struct PrefixCache {
    pub memory: MemoryTier,
    disk: Option<DiskCache>,
}

/// One sequence's search for the start of its prompt on the disk.
pub(crate) enum DiskLookup {
    Unasked,
    /// The reply has the model's state, and then the draft model's.
    Pending(Receiver<[Found; 2]>),
    /// Some entry has `shared` tokens in common with the prompt.
    Done {
        shared: usize,
    },
}

/// What the disk had for a prompt: the model's state, and then the draft model's.
pub(crate) struct FromDisk([Found; 2]);

impl PrefixCache {
    pub fn new(disk: Option<DiskCache>, after_evictions: Option<fn()>) -> Self {
        Self { memory: MemoryTier::new(after_evictions), disk }
    }

    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// The memory of the states that wait to be written, and how much of it the memory tier shares.
    pub fn unwritten_bytes(&self) -> (u64, u64) {
        let unwritten = self.disk.as_ref().map(DiskCache::unwritten).unwrap_or_default();
        // Once the memory tier has cut a sequence short, it holds a copy.
        let shared = unwritten.iter().filter(|(id, bytes)| self.memory.bytes_of(*id) >= *bytes);
        (unwritten.iter().map(|(_, bytes)| bytes).sum(), shared.map(|(_, bytes)| bytes).sum())
    }

    pub fn wait_for_a_write(&self, wait: Duration) {
        if let Some(disk) = &self.disk {
            disk.wait_for_a_write(wait);
        }
    }

    pub fn remove_from_disk(&self, adapter: Option<Digest>) -> Option<Removal> {
        self.disk.as_ref().map(|disk| disk.remove(adapter))
    }

    /// Has the disk look for more of `prompt` than the `known` tokens that are in memory, and load it
    /// into buffers for `capacity` tokens.
    pub fn look_up(
        &self,
        prompt: &Content,
        known: usize,
        capacity: usize,
        layout: &Layout,
        draft: Option<&Layout>,
    ) -> DiskLookup {
        let Some(disk) = &self.disk else { return DiskLookup::Done { shared: 0 } };
        let len = prompt.tokens.len();
        let draft_root = draft.zip(disk.keys.draft).map(|(layout, key)| {
            disk::root(&key.name, &prompt.tokens_only(), layout.needs_long_rope(len))
        });
        let lookup = Lookup {
            root: disk::root(&disk.keys.model.name, prompt, layout.needs_long_rope(len)),
            weights: disk.keys.model.weights,
            content: prompt.clone(),
            // The last token is always prefilled, since its logits were not kept.
            limit: len - 1,
            known,
            capacity,
        };
        DiskLookup::Pending(disk.look_up(lookup, draft_root))
    }

    /// Hands `finished` sequences, each with its history's length, to the disk's writer. The caches
    /// hold `held_bytes` of their `budget`. After an error, no state in `caches` is usable.
    pub fn save_to_disk(
        &self,
        caches: &mut Caches,
        finished: &[(SequenceId, usize)],
        held_bytes: u64,
        budget: u64,
    ) -> Result<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        let mut saved = Vec::new();
        let mut bytes = held_bytes + self.unwritten_bytes().0;
        for &(id, history_len) in finished {
            let Some(sequence) = caches.target.get(id) else { continue };
            let len = sequence.restorable_len(sequence.content.tokens.len());
            if disk::is_worth_reading(len, 0) {
                caches.restore(id, len);
                let copies = caches.sequences(id).map(|state| state.compact_bytes(state.len, 0));
                bytes += copies.sum::<u64>();
                saved.push((id, history_len));
            }
        }
        // Compacting now, and not in the next step, lets the writer and the memory tier share one copy.
        let ids = Vec::from_iter(saved.iter().map(|(id, _)| *id));
        let is_short = !ids.is_empty() && bytes > budget;
        guarded(|| caches.each().try_for_each(|cache| compact(cache, &ids, is_short)))?;
        for (id, history_len) in saved {
            hand_over(disk, caches, id, history_len, budget / UNWRITTEN_DIVISOR);
        }
        Ok(())
    }
}

impl DiskLookup {
    /// The reply to a pending lookup, if it comes within `wait`. The lookup is then done.
    pub fn receive(&mut self, wait: Duration) -> Option<FromDisk> {
        let Self::Pending(reply) = self else { return None };
        let found = match reply.recv_timeout(wait) {
            Ok(found) => found,
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) => Default::default(),
        };
        *self = Self::Done { shared: found[0].shared };
        Some(FromDisk(found))
    }
}

impl FromDisk {
    /// Puts the state into `caches` under the sequence's own id, where the next plan compares it with
    /// the prefixes in memory.
    pub fn restore(
        self,
        caches: &mut Caches,
        id: SequenceId,
        prompt: &Content,
        layout: &Layout,
        draft: Option<&Layout>,
    ) {
        let Self([of_model, of_draft]) = self;
        restore(&mut caches.target, layout, id, prompt, of_model);
        if let (Some(cache), Some(layout)) = (&mut caches.draft, draft) {
            restore(cache, layout, id, &prompt.tokens_only(), of_draft);
        }
    }
}

fn restore(cache: &mut Cache, layout: &Layout, id: SequenceId, prompt: &Content, found: Found) {
    let Some((len, state)) = found.state else { return };
    let mut content = prompt.clone();
    content.truncate(len);
    match guarded(|| state.into_sequence(content)) {
        Ok(mut sequence) => {
            sequence.long_rope = layout.needs_long_rope(prompt.tokens.len());
            sequence.capacity = cache.sequence(id).capacity;
            *cache.sequence(id) = sequence;
        }
        Err(error) => tracing::warn!("cannot restore a prefix from the disk: {error}"),
    }
}

/// Queues one compacted sequence for writing. All that is queued may take `budget` bytes.
fn hand_over(
    disk: &DiskCache,
    caches: &mut Caches,
    id: SequenceId,
    history_len: usize,
    budget: u64,
) {
    let pins = caches.target.sequence(id).pins.clone();
    let content = caches.target.sequence(id).content.clone();
    let contents = [content.clone(), content.tokens_only()];
    let keys = [disk.keys.model].into_iter().chain(disk.keys.draft);
    for ((sequence, key), mut content) in caches.sequences(id).zip(keys).zip(contents) {
        if !disk::is_worth_reading(sequence.len, 0) {
            continue;
        }
        content.truncate(sequence.len);
        let root = disk::root(&key.name, &content, sequence.long_rope);
        let (weights, pins) = (key.weights, pins.clone());
        match guarded(|| RawState::of(sequence)) {
            Ok(state) => {
                disk.save(Save { id, root, weights, content, history_len, pins, state }, budget)
            }
            Err(error) => tracing::warn!("cannot keep a prefix on the disk: {error}"),
        }
    }
}
