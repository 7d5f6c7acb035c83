//! The states of finished sequences, kept under a byte budget for prompts that start alike.

use std::collections::VecDeque;

use crate::{Cache, SequenceId};

/// Each is searched for every prompt, and holds at least one allocation's worth of tokens.
const MAX_ENTRIES: usize = 64;

/// The sequences of a cache that belong to no request, with their bytes, the least recently used first.
#[derive(Default)]
pub(super) struct PrefixCache(VecDeque<(SequenceId, u64)>);

impl PrefixCache {
    pub fn ids(&self) -> impl Iterator<Item = SequenceId> {
        self.0.iter().map(|(id, _)| *id)
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(_, bytes)| bytes).sum()
    }

    pub fn touch(&mut self, id: SequenceId) {
        let place = self.ids().position(|own| own == id);
        if let Some(entry) = place.and_then(|place| self.0.remove(place)) {
            self.0.push_back(entry);
        }
    }

    /// Keeps `id`, and drops the entries that it makes redundant.
    pub fn keep(&mut self, cache: &mut Cache, id: SequenceId) {
        let Some(new) = cache.get(id).filter(|new| !new.content.tokens.is_empty()) else {
            return cache.remove(id);
        };
        let is_redundant = |old: &SequenceId| {
            cache.get(*old).is_none_or(|old| {
                old.long_rope == new.long_rope
                    && new.content.shared_len(&old.content, usize::MAX) == old.content.tokens.len()
                    && new.can_rewind(old.content.tokens.len())
            })
        };
        let redundant: Vec<SequenceId> = self.ids().filter(is_redundant).collect();
        self.0.retain(|(id, _)| !redundant.contains(id));
        self.0.push_back((id, new.bytes()));
        redundant.into_iter().for_each(|id| cache.remove(id));
    }

    pub fn shrink_to(&mut self, cache: &mut Cache, budget: u64) {
        while self.bytes() > budget || self.0.len() > MAX_ENTRIES {
            // An entry that cannot stay must not push out those that can.
            let place = self.0.iter().position(|(_, bytes)| *bytes > budget).unwrap_or(0);
            self.0.remove(place).into_iter().for_each(|(id, _)| cache.remove(id));
        }
    }
}
