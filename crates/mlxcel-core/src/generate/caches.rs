//! A model's cache and its draft model's, which hold the same sequences under the same ids.

use std::rc::Rc;

use crate::cache::{Arrangement, Place, Sequence};
use crate::{Cache, LanguageModel, Layout, Result, SequenceId};

/// A draft model. Its sequences may lag behind the model's, or be empty.
pub(super) struct Draft {
    pub model: Rc<dyn LanguageModel>,
    pub layout: Layout,
    pub cache: Cache,
}

pub(super) struct Caches<'a> {
    pub target: &'a mut Cache,
    pub draft: Option<&'a mut Draft>,
}

impl Caches<'_> {
    pub fn remove(&mut self, id: SequenceId) {
        self.each().for_each(|cache| cache.remove(id));
    }

    pub fn remove_draft(&mut self, id: SequenceId) {
        if let Some(draft) = &mut self.draft {
            draft.cache.remove(id);
        }
    }

    /// Whether the model's own sequence could go back to `len` tokens.
    pub fn rewind(&mut self, id: SequenceId, len: usize) -> bool {
        if let Some(Draft { cache, .. }) = &mut self.draft
            && !cache.rewind(id, len.min(cache.len(id)))
        {
            cache.remove(id);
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
        self.target.arrange(&arrangement)?;
        let Some(draft) = &mut self.draft else {
            return Ok(());
        };
        if !draft.layout.uses_slabs() {
            arrangement.slots.clear();
            for place in arrangement.places.values_mut() {
                if let Place::Slab { class } = *place {
                    *place = Place::Own { capacity: class };
                }
            }
        }
        draft.cache.arrange(&arrangement)
    }

    /// The sequence in each cache that has it.
    pub fn sequences(&self, id: SequenceId) -> impl Iterator<Item = &Sequence> {
        let draft = self.draft.as_ref().and_then(|draft| draft.cache.get(id));
        self.target.get(id).into_iter().chain(draft)
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Cache> {
        [&mut *self.target].into_iter().chain(self.draft.as_mut().map(|draft| &mut draft.cache))
    }
}
