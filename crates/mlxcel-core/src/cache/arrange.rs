//! Moves sequences into slabs, out of them, and into smaller buffers. Nothing else copies a slab.

use mlx_rs::{Array, transforms};

use super::kv::{TIME, zeros};
use super::sequence::{Sequence, State, UNDO};
use super::slab::{self, Slot};
use super::stacks::{layers_at_once, restack, thinned_stacks};
use super::{Arrangement, Cache, Edit, Place, SequenceId};
use crate::Result;
use crate::backend::device;
use crate::backend::ops::{join, narrow, overwrite};

/// A slab that gains members, or changes its size.
struct SlabChange {
    class: usize,
    slots: usize,
    /// If the slab is made anew: the old slots of the members that stay, which then come first.
    rebuilt_from: Option<Vec<i32>>,
    joining: Vec<(SequenceId, i32)>,
}

/// Puts each sequence where `arrangement` wants it. After an error, those sequences must be removed.
pub(crate) fn arrange(cache: &mut Cache, arrangement: &Arrangement) -> Result<()> {
    cache.note(|| Edit::Arrange(arrangement.clone()));
    let mut moving = Vec::new();
    for (&id, &place) in &arrangement.places {
        let sequence = cache.sequence(id);
        if must_move(sequence, place) {
            moving.push((id, place));
        }
        if let Place::Own { capacity } = place {
            sequence.capacity = capacity;
        }
    }
    let changes = arrangement
        .slots
        .iter()
        .filter_map(|(&class, &slots)| change(cache, arrangement, class, slots));
    let changes: Vec<SlabChange> = changes.collect();
    let ids = || arrangement.places.keys().copied();
    let thinned =
        thinned_stacks(cache, ids().filter(|id| moving.iter().all(|(other, _)| other != id)));
    if moving.is_empty() && changes.is_empty() && thinned.is_empty() {
        cache.drop_empty_slabs();
        return Ok(());
    }

    // A buffer that the device is still reading would be copied whole by a write.
    device::synchronize()?;
    for layers in &layers_at_once(cache, ids()) {
        move_out(cache, layers, &moving)?;
        restack(cache, layers, &thinned)?;
        move_in(cache, layers, &changes, arrangement)?;
    }
    note_slots(cache, &moving, changes);
    Ok(())
}

/// Moves the finished sequences `ids` to [`Place::Compact`]. The others stay where they are, but if
/// memory `is_short`, slabs give up their empty slots. An error is as for [`arrange`].
pub(crate) fn compact(cache: &mut Cache, ids: &[SequenceId], is_short: bool) -> Result<()> {
    let mut arrangement = Arrangement::default();
    for (&id, sequence) in &cache.sequences {
        if ids.contains(&id) {
            arrangement.places.insert(id, Place::Compact);
        } else if let Some(Slot { class, .. }) = sequence.slot {
            arrangement.places.insert(id, Place::Slab { class });
            let slots = arrangement.slots.entry(class).or_default();
            *slots = if is_short { *slots + 1 } else { cache.slabs[&class].slots };
        } else if sequence.stacked_state().is_some() {
            arrangement.places.insert(id, Place::Own { capacity: sequence.capacity });
        }
    }
    arrange(cache, &arrangement)
}

fn change(
    cache: &Cache,
    arrangement: &Arrangement,
    class: usize,
    slots: usize,
) -> Option<SlabChange> {
    let mut staying = Vec::new();
    let mut joining = Vec::new();
    for (id, _) in arrangement.places.iter().filter(|(_, place)| **place == Place::Slab { class }) {
        match &cache.sequences[id] {
            Sequence { slot: Some(slot), .. } if slot.class == class => staying.push(slot.index),
            Sequence { len: 1.., .. } => joining.push(*id),
            _ => {}
        }
    }
    staying.sort_unstable();
    if cache.slabs.get(&class).is_some_and(|slab| slab.slots == slots) {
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

/// Gives each of `moving` buffers of its own. No view of a slab outlives the call.
fn move_out(cache: &mut Cache, layers: &[usize], moving: &[(SequenceId, Place)]) -> Result<()> {
    let mut copies = Vec::new();
    for (&layer, &(id, place)) in
        layers.iter().flat_map(|layer| moving.iter().map(move |one| (layer, one)))
    {
        let sequence = &cache.sequences[&id];
        let (undo, capacity) = match place {
            Place::Own { capacity } => (1, capacity as i32),
            Place::Slab { .. } => (1, 0),
            Place::Compact => (UNDO, 0),
        };
        let copy = match sequence.layers.get(layer) {
            Some(State::Kv(kv)) => {
                let kept = kv.needed(sequence.len as i32, undo);
                let entries = cache.entries(sequence, layer, kept.clone())?;
                State::Kv(kv.with_copy_of(entries, kept, capacity)?)
            }
            Some(State::Recurrent(recurrent)) => State::Recurrent(recurrent.alone()?),
            _ => continue,
        };
        copies.extend(copy.arrays().cloned());
        cache.sequence(id).layers[layer] = copy;
    }
    Ok(transforms::eval(&copies)?)
}

fn move_in(
    cache: &mut Cache,
    layers: &[usize],
    changes: &[SlabChange],
    arrangement: &Arrangement,
) -> Result<()> {
    let mut written = Vec::new();
    for &layer in layers {
        for change in changes {
            let rows =
                change.joining.iter().map(|&(id, _)| take_row(cache, id, layer, change.class));
            let rows = rows.collect::<Result<Vec<_>>>()?;
            let slab = cache.slabs.entry(change.class).or_default();
            slab.layers.resize_with(slab.layers.len().max(layer + 1), Vec::new);
            change.apply(&mut slab.layers[layer], &rows)?;
            written.extend_from_slice(&slab.layers[layer]);
        }
        for (_, slab) in
            cache.slabs.iter_mut().filter(|(class, _)| !arrangement.slots.contains_key(class))
        {
            slab.layers.get_mut(layer).map(std::mem::take);
        }
    }
    Ok(transforms::eval(&written)?)
}

/// Turns a sequence's own buffers into whole rows for a slab.
fn take_row(cache: &mut Cache, id: SequenceId, layer: usize, class: usize) -> Result<Vec<Array>> {
    let Sequence { len, layers, .. } = cache.sequence(id);
    let Some(State::Kv(kv)) = layers.get_mut(layer) else {
        return Ok(Vec::new());
    };
    let columns = slab::columns(class, kv.pattern);
    let start = kv.start.max(*len as i32 - columns * kv.pattern.pool());
    let entries = kv.entries(start..*len as i32)?;
    kv.buffers.clear();
    kv.start = start;
    entries.iter().map(|entries| slab::row(entries, start, columns)).collect()
}

fn note_slots(cache: &mut Cache, moving: &[(SequenceId, Place)], changes: Vec<SlabChange>) {
    for (id, _) in moving {
        cache.sequence(*id).slot = None;
    }
    for SlabChange { class, slots, rebuilt_from, joining } in changes {
        let held = cache.sequences.values_mut().filter_map(|sequence| sequence.slot.as_mut());
        for slot in held.filter(|slot| slot.class == class) {
            if let Some(old_slots) = &rebuilt_from {
                slot.index = old_slots.partition_point(|&old| old < slot.index) as i32;
            }
        }
        for (id, slot) in joining {
            cache.sequence(id).slot = Some(Slot { class, index: slot });
        }
        cache.slabs.entry(class).or_default().slots = slots;
    }
    cache.drop_empty_slabs();
}

/// Buffers that are too small need no move: the write that outgrows them replaces them.
fn must_move(sequence: &Sequence, place: Place) -> bool {
    match (place, sequence.slot) {
        _ if sequence.len == 0 => false,
        (Place::Slab { class }, slot) => slot.is_some_and(|slot| slot.class != class),
        (Place::Own { capacity }, None) => capacity < sequence.capacity,
        _ => true,
    }
}

impl SlabChange {
    /// Changes one layer's `buffers`. `rows` has, for each joining sequence, a row for each buffer.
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
