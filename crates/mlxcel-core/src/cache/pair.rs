//! A model's cache and its draft model's, which hold the same sequences under the same ids.

use super::{Arrangement, Cache, Place, Sequence, SequenceId, arrange};
use crate::Result;

#[derive(Default)]
pub(crate) struct Caches {
    pub target: Cache,
    /// A sequence here may lag behind the one in `target`, or be empty.
    pub draft: Option<Cache>,
    pub draft_uses_slabs: bool,
}

impl Caches {
    pub fn remove(&mut self, id: SequenceId) {
        self.each().for_each(|cache| cache.remove(id));
    }

    pub fn remove_draft(&mut self, id: SequenceId) {
        if let Some(draft) = &mut self.draft {
            draft.remove(id);
        }
    }

    /// Goes back to `len` tokens, and says whether the target could. A draft that cannot is removed.
    pub fn rewind(&mut self, id: SequenceId, len: usize) -> bool {
        if let Some(draft) = &mut self.draft
            && !draft.rewind(id, len.min(draft.len(id)))
        {
            draft.remove(id);
        }
        self.target.rewind(id, len)
    }

    /// Goes back as near to `len` tokens as each cache can.
    pub fn restore(&mut self, id: SequenceId, len: usize) {
        for cache in self.each() {
            let sequence = cache.sequence(id);
            let len = sequence.restorable_len(len.min(sequence.len));
            cache.restore(id, len);
        }
    }

    pub fn thin_snapshots(&mut self, id: SequenceId, count: usize) {
        self.each().for_each(|cache| cache.thin_snapshots(id, count));
    }

    pub fn copy(&mut self, from: SequenceId, to: SequenceId) {
        self.each().for_each(|cache| cache.copy(from, to));
    }

    pub fn fork(&mut self, from: SequenceId, to: SequenceId, len: usize) -> Result<()> {
        for cache in self.each() {
            let source = cache.sequence(from);
            let len = source.restorable_len(len.min(source.len));
            cache.fork(from, to, len)?;
        }
        Ok(())
    }

    pub fn arrange(&mut self, mut arrangement: Arrangement) -> Result<()> {
        arrange(&mut self.target, &arrangement)?;
        let Some(draft) = &mut self.draft else {
            return Ok(());
        };
        if !self.draft_uses_slabs {
            arrangement.slots.clear();
            for place in arrangement.places.values_mut() {
                if let Place::Slab { class } = *place {
                    *place = Place::Own { capacity: class };
                }
            }
        }
        arrange(draft, &arrangement)
    }

    /// The sequence in each cache that has it.
    pub fn sequences(&self, id: SequenceId) -> impl Iterator<Item = &Sequence> {
        self.iter().filter_map(move |cache| cache.get(id))
    }

    /// The most snapshots that either cache has of a sequence.
    pub fn snapshot_count(&self, id: SequenceId) -> usize {
        self.sequences(id).map(|sequence| sequence.snapshot_lens().count()).max().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Cache> {
        [&self.target].into_iter().chain(&self.draft)
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Cache> {
        [&mut self.target].into_iter().chain(&mut self.draft)
    }
}
