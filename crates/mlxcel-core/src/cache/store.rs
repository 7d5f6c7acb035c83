//! The sequences of one model, by id.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use mlx_rs::Array;

use super::kv::KvCache;
use super::sequence::{Sequence, State};
use super::slab::{Slab, Slot};
use super::step::{Input, Step};
use super::{AttentionPattern, Edit, Journal, SequenceId};
use crate::{Digest, Error, Result};

/// The state of any number of sequences of one model. A sequence starts when its id is first used.
#[derive(Default)]
pub struct Cache {
    pub(super) sequences: HashMap<SequenceId, Sequence>,
    /// By length class. Only a scheduler makes them.
    pub(super) slabs: BTreeMap<usize, Slab>,
    /// Set on the first of several hosts.
    pub(crate) journal: Option<Journal>,
}

impl Cache {
    /// An empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many tokens of `id` the model has read.
    pub fn len(&self, id: SequenceId) -> usize {
        self.sequences.get(&id).map_or(0, |sequence| sequence.len)
    }

    /// Forgets a sequence and frees its memory.
    pub fn remove(&mut self, id: SequenceId) {
        self.note(|| Edit::Remove(id));
        if self.sequences.remove(&id).is_some_and(|sequence| sequence.seat.is_some()) {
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

    /// Announces the length of a prompt that will arrive in pieces, so that its memory is allocated
    /// once. Phi-3's LongRoPE needs it to rotate the first piece as it will the last.
    pub fn expect_len(&mut self, id: SequenceId, len: usize) {
        self.sequence(id).expected_len = len;
    }

    /// Has the layers apply `adapter` to a sequence that is still empty.
    pub fn set_adapter(&mut self, id: SequenceId, adapter: Option<Digest>) {
        self.sequence(id).content.adapter = adapter;
    }

    /// Starts a forward pass over `embeddings`, `[B, L, D]`, of which the rows in `wanted` will be
    /// read. The sequence advances by `L`.
    pub fn step(
        &mut self,
        id: SequenceId,
        embeddings: &Array,
        wanted: Range<usize>,
    ) -> Result<Step<'_>> {
        let &[batch, length, _] = embeddings.shape() else {
            return Err(Error::input(format!(
                "embeddings must be [batch, length, width], not {:?}",
                embeddings.shape()
            )));
        };
        self.part_stacks(&[id])?;
        let input = Input::new(length as usize, wanted);
        Step::new(vec![(id, self.sequences.entry(id).or_default(), input)], batch, &mut self.slabs)
    }

    /// The same, with the `ids`, `[B, L]`, that some families read beside their embeddings.
    pub fn step_with_ids(
        &mut self,
        id: SequenceId,
        ids: &Array,
        embeddings: &Array,
        wanted: Range<usize>,
    ) -> Result<Step<'_>> {
        if embeddings.ndim() != 3 || embeddings.shape()[..2] != *ids.shape() {
            return Err(Error::input(format!(
                "embeddings of shape {:?} do not match ids of shape {:?}",
                embeddings.shape(),
                ids.shape()
            )));
        }
        let mut step = self.step(id, embeddings, wanted)?;
        step.token_ids = Some(ids.clone());
        Ok(step)
    }

    /// The arrays that hold a sequence.
    #[doc(hidden)]
    pub fn arrays(&self, id: SequenceId) -> impl Iterator<Item = &Array> {
        self.sequences.get(&id).into_iter().flat_map(Sequence::arrays)
    }

    pub(crate) fn sequence(&mut self, id: SequenceId) -> &mut Sequence {
        self.sequences.entry(id).or_default()
    }

    pub(crate) fn get(&self, id: SequenceId) -> Option<&Sequence> {
        self.sequences.get(&id)
    }

    pub(crate) fn seat(&self, id: SequenceId) -> Option<Slot> {
        self.get(id)?.seat
    }

    /// Goes back to a length that the sequence says is restorable.
    pub(crate) fn restore(&mut self, id: SequenceId, len: usize) {
        self.note(|| Edit::Restore { id, len });
        self.sequence(id).restore(len);
    }

    pub(crate) fn add_snapshot(&mut self, id: SequenceId) -> Result<()> {
        self.note(|| Edit::AddSnapshot(id));
        self.sequence(id).add_snapshot()
    }

    /// Keeps at most `count` of a sequence's snapshots, and no more than any sequence may have.
    pub(crate) fn thin_snapshots(&mut self, id: SequenceId, count: usize) {
        let Some(sequence) = self.get(id) else { return };
        let lens = sequence.best_snapshots(usize::MAX, count);
        if lens.len() < sequence.snapshots.len() {
            self.keep_snapshots(id, &lens);
        }
    }

    pub(super) fn keep_snapshots(&mut self, id: SequenceId, lens: &[usize]) {
        self.note(|| Edit::KeepSnapshots { id, lens: lens.to_vec() });
        self.sequence(id).snapshots.retain(|snapshot| lens.contains(&snapshot.len));
    }

    /// The two share their arrays until one of them writes. `from` must not be in a slab.
    pub(crate) fn copy(&mut self, from: SequenceId, to: SequenceId) {
        self.note(|| Edit::Copy { from, to });
        *self.sequence(to) = self.sequence(from).clone();
    }

    /// Starts `to` from the first `len` tokens of `from`, which must be restorable. It holds views
    /// of just those, which the next arrangement copies.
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
        fork.seat = None;
        fork.hidden = None;
        fork.tentative = 0;
        fork.capacity = usize::MAX;
        *self.sequence(to) = fork;
        Ok(())
    }

    /// Starts a forward pass over several sequences, those in a slab in the order of their seats.
    pub(crate) fn packed_step(
        &mut self,
        inputs: Vec<(SequenceId, Input)>,
        ids: Option<&Array>,
    ) -> Result<Step<'_>> {
        self.part_stacks(&Vec::from_iter(inputs.iter().map(|(id, _)| *id)))?;
        for (id, _) in &inputs {
            self.sequence(*id);
        }
        let mut sequences: HashMap<_, _> = self.sequences.iter_mut().collect();
        let inputs =
            inputs.into_iter().filter_map(|(id, input)| Some((id, sequences.remove(&id)?, input)));
        let mut step = Step::new(inputs.collect(), 1, &mut self.slabs)?;
        step.token_ids = ids.cloned();
        Ok(step)
    }

    /// The length class and the number of slots of each slab.
    pub(crate) fn slab_slots(&self) -> BTreeMap<usize, usize> {
        self.slabs.iter().map(|(&class, slab)| (class, slab.slots)).collect()
    }

    pub(crate) fn slab_arrays(&self) -> impl Iterator<Item = &Array> {
        self.slabs.values().flat_map(|slab| &slab.layers).flatten()
    }

    /// The state of `ids` that the logits of a pass do not depend on. A slab's may come repeatedly.
    pub(crate) fn arrays_beside_logits(&self, ids: &[SequenceId]) -> Vec<&Array> {
        let mut arrays = Vec::new();
        for sequence in ids.iter().filter_map(|&id| self.get(id)) {
            for (layer, state) in sequence.layers.iter().enumerate() {
                match (state, sequence.seat) {
                    (State::Kv(kv), _) if kv.pattern != AttentionPattern::AfterFirst => {}
                    (State::Kv(_), Some(seat)) => {
                        arrays.extend(&self.slabs[&seat.class].layers[layer])
                    }
                    _ => arrays.extend(state.arrays()),
                }
            }
        }
        arrays
    }

    /// The memory of the slabs and of `ids`, with their spare room.
    pub(crate) fn bytes(&self, ids: impl IntoIterator<Item = SequenceId>) -> u64 {
        let own = |sequence: &Sequence| {
            sequence.bytes() + sequence.snapshot_bytes(usize::MAX, usize::MAX)
        };
        let slabs = self.slab_arrays().map(Array::nbytes).sum::<usize>() as u64;
        slabs + ids.into_iter().filter_map(|id| self.get(id)).map(own).sum::<u64>()
    }

    /// One layer's entries at `positions`, wherever they lie.
    pub(super) fn entries(
        &self,
        sequence: &Sequence,
        layer: usize,
        positions: Range<i32>,
    ) -> Result<Vec<Array>> {
        match (&sequence.layers[layer], sequence.seat) {
            (State::Kv(kv), Some(seat)) if kv.buffers.is_empty() => {
                self.slabs[&seat.class].read(layer, seat.index, positions)
            }
            (State::Kv(kv), _) => kv.read(positions),
            _ => Ok(Vec::new()),
        }
    }

    pub(super) fn note(&self, edit: impl FnOnce() -> Edit) {
        if let Some(journal) = &self.journal {
            journal.push(edit());
        }
    }

    pub(super) fn drop_empty_slabs(&mut self) {
        let seats = || self.sequences.values().filter_map(|sequence| sequence.seat);
        self.slabs.retain(|&class, _| seats().any(|seat| seat.class == class));
    }
}
