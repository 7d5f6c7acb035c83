//! Frees the rows that sequences leave behind in a stack of recurrent state.
//!
//! Sequences that decode together keep their recurrent state in one array, a stack. One member keeps
//! the whole stack alive, while the memory budget counts only that member's rows.

use std::collections::{BTreeMap, HashSet};

use mlx_rs::transforms;

use super::recurrent::RecurrentState;
use super::sequence::{Sequence, State};
use super::{Cache, SequenceId};
use crate::Result;

/// Abandoned rows that take less than this together are not worth a copy.
const SLACK_BYTES: u64 = 16 << 20;
/// Layers are moved a few at a time, so that only about this much exists twice.
const BYTES_AT_ONCE: u64 = 32 << 20;

/// Some members of one stack, in the order of their rows.
pub(super) type Members = Vec<SequenceId>;

/// Separates the sequences of a pass from any others in their stacks. Those others would keep the
/// old state of the whole stack alive beside the new.
pub(crate) fn separate_stacks(cache: &mut Cache, ids: &[SequenceId]) -> Result<()> {
    let mut groups = thinned_stacks(cache, ids.iter().copied());
    if groups.is_empty() {
        return Ok(());
    }
    let stack_of = |id: &SequenceId| Some(cache.get(*id)?.stacked_state()?.stack);
    let stacks = HashSet::<u64>::from_iter(ids.iter().filter_map(stack_of));
    let shares_one = |id: &&SequenceId| stack_of(id).is_some_and(|stack| stacks.contains(&stack));
    let others = cache.sequences.keys().filter(shares_one).filter(|id| !ids.contains(id));
    let others = by_stack(cache, others.copied());
    if others.is_empty() {
        return Ok(());
    }
    groups.extend(others);
    for layers in layers_at_once(cache, groups.iter().flatten().copied()) {
        restack(cache, &layers, &groups)?;
    }
    Ok(())
}

/// The groups of `ids` that use only a part of their stack, if the unused parts are worth freeing.
pub(super) fn thinned_stacks(cache: &Cache, ids: impl Iterator<Item = SequenceId>) -> Vec<Members> {
    let unused_bytes = |members: &Members| -> u64 {
        let states = cache.sequences[&members[0]].recurrent_states();
        states.map(|state| state.bytes_beyond(members.len())).sum()
    };
    let mut stacks = by_stack(cache, ids);
    stacks.retain(|members| unused_bytes(members) > 0);
    if stacks.iter().map(unused_bytes).sum::<u64>() < SLACK_BYTES { Vec::new() } else { stacks }
}

/// Gives each group a stack of its own.
pub(super) fn restack(cache: &mut Cache, layers: &[usize], groups: &[Members]) -> Result<()> {
    let mut copies = Vec::new();
    for &layer in layers {
        for ids in groups {
            let state = |id| match cache.sequences[id].layers.get(layer) {
                Some(State::Recurrent(state)) => Some(state),
                _ => None,
            };
            let Some(states) = ids.iter().map(state).collect::<Option<Vec<_>>>() else {
                continue;
            };
            let states = RecurrentState::restacked(&states)?;
            copies.extend_from_slice(&states[0].arrays);
            for (&id, state) in ids.iter().zip(states) {
                cache.sequence(id).layers[layer] = State::Recurrent(state);
            }
        }
    }
    Ok(transforms::eval(&copies)?)
}

/// The indices of all layers, in the groups in which to move the state of `ids` and the slabs.
pub(super) fn layers_at_once(
    cache: &Cache,
    ids: impl Iterator<Item = SequenceId>,
) -> Vec<Vec<usize>> {
    let layers = cache.sequences.values().map(|sequence| sequence.layers.len()).max().unwrap_or(0);
    let at_once = (BYTES_AT_ONCE * layers as u64 / cache.bytes(ids).max(1)).max(1) as usize;
    Vec::from_iter(0..layers).chunks(at_once).map(Vec::from).collect()
}

fn by_stack(cache: &Cache, ids: impl Iterator<Item = SequenceId>) -> Vec<Members> {
    let mut stacks: BTreeMap<u64, Vec<(i32, SequenceId)>> = BTreeMap::new();
    for id in ids {
        if let Some(state) = cache.get(id).and_then(Sequence::stacked_state) {
            stacks.entry(state.stack).or_default().push((state.rows.start, id));
        }
    }
    let in_order = |mut members: Vec<(i32, SequenceId)>| {
        members.sort_unstable();
        members.into_iter().map(|(_, id)| id).collect()
    };
    stacks.into_values().map(in_order).collect()
}
