//! The sequences of one model, by id.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use mlx_rs::Array;

use super::kv::KvCache;
use super::sequence::{Sequence, State};
use super::slab::{Slab, Slot};
use super::{AttentionPattern, Edit, Journal, SequenceId};
use crate::Result;

/// The state of any number of sequences of one model. A sequence starts when its id is first used.
#[derive(Default)]
pub struct Cache {
    pub(crate) sequences: HashMap<SequenceId, Sequence>,
    /// By length class. Only a scheduler makes slabs.
    pub(crate) slabs: BTreeMap<usize, Slab>,
    /// Records this cache's edits for other hosts, if the model is split over several.
    pub(crate) journal: Option<Journal>,
}

impl Cache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many tokens of `id` are in the cache.
    pub fn len(&self, id: SequenceId) -> usize {
        self.sequences.get(&id).map_or(0, |sequence| sequence.len)
    }

    /// Forgets a sequence and frees its memory.
    pub fn remove(&mut self, id: SequenceId) {
        self.note(|| Edit::Remove(id));
        if self.sequences.remove(&id).is_some_and(|sequence| sequence.slot.is_some()) {
            self.drop_empty_slabs();
        }
    }

    /// Forgets all but the first `len` tokens of a sequence. Returns `false` and changes nothing if
    /// that is impossible: recurrent state cannot rewind, nor can a window that has moved on.
    #[must_use]
    pub fn rewind(&mut self, id: SequenceId, len: usize) -> bool {
        let has_rewound = self.sequence(id).rewind(len);
        if has_rewound {
            self.note(|| Edit::Rewind { id, len });
        }
        has_rewound
    }

    /// Announces the length of a prompt that will arrive in chunks, so that its memory is allocated
    /// once. Phi-3's LongRoPE needs the length to rotate the first chunk as it will the last.
    pub fn expect_len(&mut self, id: SequenceId, len: usize) {
        self.sequence(id).expected_len = len;
    }

    /// The arrays that hold a sequence's state, for a caller that evaluates them.
    pub fn arrays(&self, id: SequenceId) -> impl Iterator<Item = &Array> {
        self.sequences.get(&id).into_iter().flat_map(Sequence::arrays)
    }

    pub(crate) fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.entry(id).or_default()
    }

    pub(crate) fn get(&self, id: SequenceId) -> Option<&Sequence> {
        self.sequences.get(&id)
    }

    pub(crate) fn slot(&self, id: SequenceId) -> Option<Slot> {
        self.get(id)?.slot
    }

    /// Goes back to a length that [`Sequence::restorable_len`] gave.
    pub(crate) fn restore(&mut self, id: SequenceId, len: usize) {
        self.note(|| Edit::Restore { id, len });
        self.sequence(id).restore(len);
    }

    pub(crate) fn add_snapshot(&mut self, id: SequenceId) -> Result<()> {
        self.note(|| Edit::AddSnapshot(id));
        self.sequence(id).add_snapshot()
    }

    /// Drops all but the `count` most useful snapshots of a sequence.
    pub(crate) fn thin_snapshots(&mut self, id: SequenceId, count: usize) {
        let Some(sequence) = self.get(id) else { return };
        let lens = sequence.best_snapshots(usize::MAX, count);
        if lens.len() < sequence.snapshots.len() {
            self.keep_snapshots(id, &lens);
        }
    }

    pub(crate) fn keep_snapshots(&mut self, id: SequenceId, lens: &[usize]) {
        self.note(|| Edit::KeepSnapshots { id, lens: lens.to_vec() });
        self.sequence(id).snapshots.retain(|snapshot| lens.contains(&snapshot.len));
    }

    /// Makes `to` a copy of `from`, which must not be in a slab. The two share their arrays until
    /// one of them writes.
    pub(crate) fn copy(&mut self, from: SequenceId, to: SequenceId) {
        self.note(|| Edit::Copy { from, to });
        *self.sequence(to) = self.sequence(from).clone();
    }

    /// Starts `to` from the first `len` tokens of `from`, which must be a restorable length. The fork
    /// holds views of those tokens, and the next arrangement copies them.
    pub(crate) fn fork(&mut self, from: SequenceId, to: SequenceId, len: usize) -> Result<()> {
        self.note(|| Edit::Fork { from, to, len });
        let mut fork = self.sequence(from).clone();
        fork.restore(len);
        for layer in 0..fork.layers.len() {
            if let State::Kv(kv) = &fork.layers[layer] {
                let buffers = self.entries(&fork, layer, kv.start..len as i32)?;
                fork.layers[layer] = State::Kv(KvCache { buffers, ..*kv });
            }
        }
        fork.slot = None;
        fork.capacity = usize::MAX;
        *self.sequence(to) = fork;
        Ok(())
    }

    /// The length class and the number of slots of each slab.
    pub(crate) fn slab_slots(&self) -> BTreeMap<usize, usize> {
        self.slabs.iter().map(|(&class, slab)| (class, slab.slots)).collect()
    }

    pub(crate) fn slab_arrays(&self) -> impl Iterator<Item = &Array> {
        self.slabs.values().flat_map(|slab| &slab.layers).flatten()
    }

    /// The state of `ids` that evaluating a pass's logits would not compute. A slab's arrays may
    /// be listed more than once.
    pub(crate) fn arrays_beside_logits(&self, ids: &[SequenceId]) -> Vec<&Array> {
        let mut arrays = Vec::new();
        for sequence in ids.iter().filter_map(|&id| self.get(id)) {
            for (layer, state) in sequence.layers.iter().enumerate() {
                match (state, sequence.slot) {
                    (State::Kv(kv), _) if kv.pattern != AttentionPattern::AfterFirst => {}
                    (State::Kv(_), Some(slot)) => {
                        arrays.extend(&self.slabs[&slot.class].layers[layer])
                    }
                    _ => arrays.extend(state.arrays()),
                }
            }
        }
        arrays
    }

    /// The memory of the slabs and of `ids`, with their spare room.
    pub(crate) fn bytes(&self, ids: impl IntoIterator<Item = SequenceId>) -> u64 {
        let with_snapshots = |sequence: &Sequence| {
            sequence.bytes() + sequence.snapshot_bytes(usize::MAX, usize::MAX)
        };
        let slabs = self.slab_arrays().map(Array::nbytes).sum::<usize>() as u64;
        slabs + ids.into_iter().filter_map(|id| self.get(id)).map(with_snapshots).sum::<u64>()
    }

    /// One layer's keys and values at `positions`, from a slab or from the sequence's own buffers.
    pub(super) fn entries(
        &self,
        sequence: &Sequence,
        layer: usize,
        positions: Range<i32>,
    ) -> Result<Vec<Array>> {
        match (&sequence.layers[layer], sequence.slot) {
            (State::Kv(kv), Some(slot)) if kv.buffers.is_empty() => {
                self.slabs[&slot.class].entries(layer, slot.index, kv.pattern.entries(positions))
            }
            (State::Kv(kv), _) => kv.entries(positions),
            _ => Ok(Vec::new()),
        }
    }

    pub(super) fn note(&self, edit: impl FnOnce() -> Edit) {
        if let Some(journal) = &self.journal {
            journal.push(edit());
        }
    }

    pub(super) fn drop_empty_slabs(&mut self) {
        let slots = || self.sequences.values().filter_map(|sequence| sequence.slot);
        self.slabs.retain(|&class, _| slots().any(|slot| slot.class == class));
    }
}
