//! Frees the rows that sequences leave behind in a stack of recurrent state.
//!
//! One member keeps a whole stack alive, while the budget counts only its own rows.

use std::collections::{BTreeMap, HashSet};

use mlx_rs::transforms;

use super::recurrent::RecurrentState;
use super::sequence::{Sequence, State};
use super::{Cache, SequenceId};
use crate::Result;

/// Rows that are left behind may stay if they take less than this together.
const SLACK_BYTES: u64 = 16 << 20;
/// Layers are moved a few at a time, so that about this much exists twice.
const BYTES_AT_ONCE: u64 = 32 << 20;

/// Some members of one stack, in the order of their rows.
pub(super) type Members = Vec<SequenceId>;

impl Cache {
    /// Parts the sequences of a pass from those that share their stacks and sit it out, which would
    /// otherwise keep the old state of all alive beside the new.
    pub(super) fn part_stacks(&mut self, ids: &[SequenceId]) -> Result<()> {
        let mut groups = self.thinned_stacks(ids.iter().copied());
        if groups.is_empty() {
            return Ok(());
        }
        let stack = |id: &SequenceId| Some(self.get(*id)?.stacked_state()?.stack);
        let stacks = HashSet::<u64>::from_iter(ids.iter().filter_map(stack));
        let shares_one = |id: &&SequenceId| stack(id).is_some_and(|own| stacks.contains(&own));
        let others = self.sequences.keys().filter(shares_one).filter(|id| !ids.contains(id));
        let others = self.by_stack(others.copied());
        if others.is_empty() {
            return Ok(());
        }
        groups.extend(others);
        for layers in self.layers_at_once(groups.iter().flatten().copied()) {
            self.restack(&layers, &groups)?;
        }
        Ok(())
    }

    /// Those of `ids` that use only a part of their stack, if the other parts are worth freeing.
    pub(super) fn thinned_stacks(&self, ids: impl Iterator<Item = SequenceId>) -> Vec<Members> {
        let unused_bytes = |members: &Members| -> u64 {
            let states = self.sequences[&members[0]].recurrent_states();
            states.map(|state| state.bytes_beyond(members.len())).sum()
        };
        let mut stacks = self.by_stack(ids);
        stacks.retain(|members| unused_bytes(members) > 0);
        if stacks.iter().map(unused_bytes).sum::<u64>() < SLACK_BYTES { Vec::new() } else { stacks }
    }

    /// Gives each group a stack of its own.
    pub(super) fn restack(&mut self, layers: &[usize], groups: &[Members]) -> Result<()> {
        let mut copies = Vec::new();
        for &layer in layers {
            for ids in groups {
                let state = |id| match self.sequences[id].layers.get(layer) {
                    Some(State::Recurrent(state)) => Some(state),
                    _ => None,
                };
                let Some(states) = ids.iter().map(state).collect::<Option<Vec<_>>>() else {
                    continue;
                };
                let states = RecurrentState::restacked(&states)?;
                copies.extend_from_slice(&states[0].arrays);
                for (&id, state) in ids.iter().zip(states) {
                    self.sequence(id).layers[layer] = State::Recurrent(state);
                }
            }
        }
        Ok(transforms::eval(&copies)?)
    }

    /// All layers, in the portions in which the state of `ids` and the slabs is moved.
    pub(super) fn layers_at_once(&self, ids: impl Iterator<Item = SequenceId>) -> Vec<Vec<usize>> {
        let layers = self.sequences.values().map(|own| own.layers.len()).max().unwrap_or(0);
        let at_once = (BYTES_AT_ONCE * layers as u64 / self.bytes(ids).max(1)).max(1) as usize;
        Vec::from_iter(0..layers).chunks(at_once).map(Vec::from).collect()
    }

    fn by_stack(&self, ids: impl Iterator<Item = SequenceId>) -> Vec<Members> {
        let mut stacks: BTreeMap<u64, Vec<(i32, SequenceId)>> = BTreeMap::new();
        for id in ids {
            if let Some(state) = self.get(id).and_then(Sequence::stacked_state) {
                stacks.entry(state.stack).or_default().push((state.rows.start, id));
            }
        }
        let in_order = |mut members: Vec<(i32, SequenceId)>| {
            members.sort_unstable();
            members.into_iter().map(|(_, id)| id).collect()
        };
        stacks.into_values().map(in_order).collect()
    }
}

impl Sequence {
    /// Its first recurrent state, if that shares its arrays. All its layers are stacked alike.
    pub(super) fn stacked_state(&self) -> Option<&RecurrentState> {
        self.recurrent_states().next().filter(|state| !state.is_alone())
    }

    fn recurrent_states(&self) -> impl Iterator<Item = &RecurrentState> {
        self.layers.iter().filter_map(|state| match state {
            State::Recurrent(recurrent) => Some(recurrent),
            _ => None,
        })
    }
}
