//! The states of finished sequences, kept under a byte budget for prompts that start alike.

use std::collections::VecDeque;

use crate::{Cache, SequenceId};

/// Which of a cache's sequences belong to no request, the least recently used first.
#[derive(Default)]
pub(super) struct PrefixCache(VecDeque<SequenceId>);

/// Each is searched for every prompt.
const MAX_ENTRIES: usize = 256;

impl PrefixCache {
    pub fn ids(&self) -> impl Iterator<Item = SequenceId> {
        self.0.iter().copied()
    }

    pub fn bytes(&self, cache: &Cache) -> u64 {
        self.ids().filter_map(|id| Some(cache.get(id)?.bytes())).sum()
    }

    pub fn touch(&mut self, id: SequenceId) {
        if let Some(place) = self.0.iter().position(|&own| own == id) {
            self.0.remove(place);
            self.0.push_back(id);
        }
    }

    /// Keeps `id`, and drops the entries that it makes redundant.
    pub fn keep(&mut self, cache: &mut Cache, id: SequenceId) {
        let Some(new) = cache.get(id).filter(|new| !new.marks.is_empty()) else {
            return cache.remove(id);
        };
        let is_redundant = |old: &SequenceId| {
            cache.get(*old).is_none_or(|old| {
                old.long_rope == new.long_rope
                    && new.marks.starts_with(&old.marks)
                    && new.can_rewind(old.marks.len())
            })
        };
        let redundant: Vec<SequenceId> = self.ids().filter(is_redundant).collect();
        self.0.retain(|id| !redundant.contains(id));
        redundant.into_iter().for_each(|id| cache.remove(id));
        self.0.push_back(id);
    }

    pub fn shrink_to(&mut self, cache: &mut Cache, budget: u64) {
        let size = |cache: &Cache, id| cache.get(id).map_or(0, |sequence| sequence.bytes());
        // An entry that cannot stay must not push out those that can.
        if let Some(id) = self.0.pop_back_if(|id| size(cache, *id) > budget) {
            cache.remove(id);
        }
        let mut bytes = self.bytes(cache);
        while (bytes > budget || self.0.len() > MAX_ENTRIES)
            && let Some(id) = self.0.pop_front()
        {
            bytes -= size(cache, id);
            cache.remove(id);
        }
    }
}
