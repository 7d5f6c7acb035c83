//! Moves sequences into slabs, out of them, and into smaller buffers. Nothing else copies a slab.

use mlx_rs::{Array, transforms};

use super::kv::{TIME, zeros};
use super::sequence::{Sequence, State};
use super::slab::{self, Slot};
use super::snapshot::UNDO;
use super::{Arrangement, Cache, Edit, Place, SequenceId};
use crate::Result;
use crate::backend::device;
use crate::backend::ops::{join, narrow, overwrite};

/// A slab that gains members, or changes its size.
struct SlabChange {
    class: usize,
    slots: usize,
    /// The slots of those who stay, if the slab is made anew. They then come first, in this order.
    rebuilt_from: Option<Vec<i32>>,
    joining: Vec<(SequenceId, i32)>,
}

impl Cache {
    /// After an error, the sequences that `arrangement` names must be removed.
    pub(crate) fn arrange(&mut self, arrangement: &Arrangement) -> Result<()> {
        self.note(|| Edit::Arrange(arrangement.clone()));
        let mut moving = Vec::new();
        for (&id, &place) in &arrangement.places {
            let sequence = self.sequence(id);
            if sequence.must_move_for(place) {
                moving.push((id, place));
            }
            match place {
                Place::Own { capacity } => sequence.capacity = capacity,
                Place::Compact => sequence.hidden = None,
                Place::Slab { .. } => {}
            }
        }
        let changes = arrangement
            .slots
            .iter()
            .filter_map(|(&class, &slots)| self.change(arrangement, class, slots));
        let changes: Vec<SlabChange> = changes.collect();
        let ids = || arrangement.places.keys().copied();
        let thinned =
            self.thinned_stacks(ids().filter(|id| moving.iter().all(|(own, _)| own != id)));
        if moving.is_empty() && changes.is_empty() && thinned.is_empty() {
            self.drop_empty_slabs();
            return Ok(());
        }

        // A buffer that the device is still reading would be copied whole by a write.
        device::synchronize()?;
        for layers in &self.layers_at_once(ids()) {
            self.move_out(layers, &moving)?;
            self.restack(layers, &thinned)?;
            self.move_in(layers, &changes, arrangement)?;
        }
        self.note_seats(&moving, changes);
        Ok(())
    }

    /// Gives sequences that have ended their [`Place::Compact`] now. The others stay where they are,
    /// in slabs with no empty slot if memory `is_short`. An error is as for [`Self::arrange`].
    pub(crate) fn compact(&mut self, ids: &[SequenceId], is_short: bool) -> Result<()> {
        let mut arrangement = Arrangement::default();
        for (&id, sequence) in &self.sequences {
            if ids.contains(&id) {
                arrangement.places.insert(id, Place::Compact);
            } else if let Some(Slot { class, .. }) = sequence.seat {
                arrangement.places.insert(id, Place::Slab { class });
                let slots = arrangement.slots.entry(class).or_default();
                *slots = if is_short { *slots + 1 } else { self.slabs[&class].slots };
            } else if sequence.stacked_state().is_some() {
                arrangement.places.insert(id, Place::Own { capacity: sequence.capacity });
            }
        }
        self.arrange(&arrangement)
    }

    fn change(&self, arrangement: &Arrangement, class: usize, slots: usize) -> Option<SlabChange> {
        let mut staying = Vec::new();
        let mut joining = Vec::new();
        for (id, _) in
            arrangement.places.iter().filter(|(_, place)| **place == Place::Slab { class })
        {
            match &self.sequences[id] {
                Sequence { seat: Some(seat), .. } if seat.class == class => {
                    staying.push(seat.index)
                }
                Sequence { len: 1.., .. } => joining.push(*id),
                _ => {}
            }
        }
        staying.sort_unstable();
        if self.slabs.get(&class).is_some_and(|slab| slab.slots == slots) {
            let free = (0..).filter(|slot| !staying.contains(slot));
            let joining = Vec::from_iter(joining.into_iter().zip(free));
            return (!joining.is_empty()).then_some(SlabChange {
                class,
                slots,
                rebuilt_from: None,
                joining,
            });
        }
        let joining = Vec::from_iter(joining.into_iter().zip(staying.len() as i32..));
        let has_members = !staying.is_empty() || !joining.is_empty();
        has_members.then_some(SlabChange { class, slots, rebuilt_from: Some(staying), joining })
    }

    /// Gives each of `moving` buffers of its own. No view of a slab may outlive this.
    fn move_out(&mut self, layers: &[usize], moving: &[(SequenceId, Place)]) -> Result<()> {
        let mut copies = Vec::new();
        for (&layer, &(id, place)) in
            layers.iter().flat_map(|layer| moving.iter().map(move |one| (layer, one)))
        {
            let sequence = &self.sequences[&id];
            let (undo, capacity) = match place {
                Place::Own { capacity } => (1, capacity as i32),
                Place::Slab { .. } => (1, 0),
                Place::Compact => (UNDO, 0),
            };
            let copy = match sequence.layers.get(layer) {
                Some(State::Kv(kv)) => {
                    let kept = kv.needed(sequence.len as i32, undo);
                    let entries = self.entries(sequence, layer, kept.clone())?;
                    State::Kv(kv.with_copy_of(entries, kept, capacity)?)
                }
                Some(State::Recurrent(recurrent)) => State::Recurrent(recurrent.alone()?),
                _ => continue,
            };
            copies.extend(copy.arrays().cloned());
            self.sequence(id).layers[layer] = copy;
        }
        Ok(transforms::eval(&copies)?)
    }

    fn move_in(
        &mut self,
        layers: &[usize],
        changes: &[SlabChange],
        arrangement: &Arrangement,
    ) -> Result<()> {
        let mut written = Vec::new();
        for &layer in layers {
            for change in changes {
                let rows =
                    change.joining.iter().map(|&(id, _)| self.take_row(id, layer, change.class));
                let rows = rows.collect::<Result<Vec<_>>>()?;
                let slab = self.slabs.entry(change.class).or_default();
                slab.layers.resize_with(slab.layers.len().max(layer + 1), Vec::new);
                change.apply(&mut slab.layers[layer], &rows)?;
                written.extend_from_slice(&slab.layers[layer]);
            }
            for (_, slab) in
                self.slabs.iter_mut().filter(|(class, _)| !arrangement.slots.contains_key(class))
            {
                slab.layers.get_mut(layer).map(std::mem::take);
            }
        }
        Ok(transforms::eval(&written)?)
    }

    /// Turns a sequence's own buffers into whole rows for a slab.
    fn take_row(&mut self, id: SequenceId, layer: usize, class: usize) -> Result<Vec<Array>> {
        let Sequence { len, layers, .. } = self.sequence(id);
        let Some(State::Kv(kv)) = layers.get_mut(layer) else {
            return Ok(Vec::new());
        };
        let columns = slab::columns(class, kv.pattern);
        let start = kv.start.max(*len as i32 - columns);
        let entries = kv.read(start..*len as i32)?;
        kv.buffers.clear();
        kv.start = start;
        entries.iter().map(|entries| slab::row(entries, start, columns)).collect()
    }

    fn note_seats(&mut self, moving: &[(SequenceId, Place)], changes: Vec<SlabChange>) {
        for (id, _) in moving {
            self.sequence(*id).seat = None;
        }
        for SlabChange { class, slots, rebuilt_from, joining } in changes {
            let seats = self.sequences.values_mut().filter_map(|sequence| sequence.seat.as_mut());
            for seat in seats.filter(|seat| seat.class == class) {
                if let Some(old_slots) = &rebuilt_from {
                    seat.index = old_slots.partition_point(|&old| old < seat.index) as i32;
                }
            }
            for (id, slot) in joining {
                self.sequence(id).seat = Some(Slot { class, index: slot });
            }
            self.slabs.entry(class).or_default().slots = slots;
        }
        self.drop_empty_slabs();
    }
}

impl Sequence {
    /// Buffers that are too small are not moved here: the write that outgrows them does that.
    fn must_move_for(&self, place: Place) -> bool {
        match (place, self.seat) {
            _ if self.len == 0 => false,
            (Place::Slab { class }, seat) => seat.is_some_and(|seat| seat.class != class),
            (Place::Own { capacity }, None) => capacity < self.capacity,
            _ => true,
        }
    }
}

impl SlabChange {
    /// `rows` has each joining sequence's row for each buffer.
    fn apply(&self, buffers: &mut Vec<Array>, rows: &[Vec<Array>]) -> Result<()> {
        let Some(staying) = &self.rebuilt_from else {
            for (rows, (_, slot)) in rows.iter().zip(&self.joining) {
                for (buffer, row) in buffers.iter_mut().zip(rows) {
                    *buffer = overwrite(buffer, 0, *slot, row)?;
                }
            }
            return Ok(());
        };
        let rebuild = |index: usize| {
            let stayed = staying.iter().map(|&slot| narrow(&buffers[index], 0, slot..slot + 1));
            let mut parts = stayed.collect::<Result<Vec<_>>>()?;
            parts.extend(rows.iter().map(|rows| rows[index].clone()));
            let like = &parts[0];
            let free = (self.slots - parts.len()) as i32;
            parts.push(zeros(&[free, like.dim(1), like.dim(TIME), like.dim(3)], like)?);
            join(&parts, 0)
        };
        let count = rows.first().map_or(buffers.len(), Vec::len);
        *buffers = (0..count).map(rebuild).collect::<Result<_>>()?;
        Ok(())
    }
}
