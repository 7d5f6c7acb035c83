//! The plan of one step, and the pure function that makes it.

use super::input::{Extras, PlanInput, Stage, Start, Status};
use super::memory::{Memory, Running};
use super::prompts::{self, Chunk, FindStart};
use crate::cache::{Arrangement, UNDO};
use crate::{Layout, SequenceId};

/// Everything that a step does.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Plan {
    /// The sequences that lose their state and wait again.
    pub preempted: Vec<SequenceId>,
    pub admitted: Vec<SequenceId>,
    /// The sequences that go on without the draft model, since its cache does not fit.
    pub undrafted: Vec<SequenceId>,
    /// How many snapshots each running sequence has memory for.
    pub snapshot_room: Vec<(SequenceId, usize)>,
    pub starts: Vec<(SequenceId, Start)>,
    /// The memory that is left for the prefix cache.
    pub prefix_cache_bytes: u64,
    pub arrangement: Arrangement,
    pub passes: Vec<Pass>,
}

/// One forward pass.
#[derive(Debug, PartialEq)]
pub(crate) enum Pass {
    Decode(Vec<Decode>),
    Prefill(Vec<Chunk>),
    Denoise(SequenceId),
}

/// One sequence's rows in a decode pass: its next token, which may still be pending, and then
/// its draft. With no rows, that token is only reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decode {
    pub id: SequenceId,
    pub rows: usize,
}

pub(crate) fn plan(input: &PlanInput, find_start: FindStart) -> Plan {
    let mut memory = Memory::new(input);
    let preempted = memory.preempt();
    memory.assign_slots();
    let admitted = if preempted.is_empty() { memory.admit() } else { Vec::new() };
    memory.widen();
    memory.fit_drafts();

    let running: Vec<&Status> = memory.running.iter().map(|one| one.status).collect();
    let undrafted = memory.running.iter().filter(|one| one.status.has_draft && !one.has_draft);
    let mut plan = Plan {
        preempted,
        admitted,
        undrafted: undrafted.map(|one| one.status.id).collect(),
        arrangement: memory.arrangement(),
        ..Plan::default()
    };
    if input.layout.diffusion().is_some() {
        let unstarted = running.iter().filter(|status| status.stage != Stage::Prefilling);
        plan.starts = unstarted.map(|status| (status.id, Start::default())).collect();
        plan.passes = running.iter().map(|status| Pass::Denoise(status.id)).collect();
        return plan;
    }

    // A longer chunk may borrow half of the unused memory, but never evicts a cached prefix.
    let Extras { scratch_bytes, prefix_cache_bytes, .. } = input.extras;
    let spare = memory.spare_bytes();
    let unused = spare.saturating_sub(prefix_cache_bytes) / 2;
    let prefills =
        prompts::prefills(input, &running, find_start, scratch_bytes.saturating_add(unused));
    let borrowed = prompts::scratch_bytes(input, &prefills).saturating_sub(scratch_bytes);
    let prefill_passes = prompts::passes(input, &prefills);
    plan.starts = prefills
        .into_iter()
        .filter_map(|prefill| Some((prefill.status.id, prefill.start?)))
        .collect();

    // Snapshots and cached prefixes only save work, so they get what running sequences leave.
    let spare =
        plan.fit_snapshots(input, &running, &prefill_passes, spare.saturating_sub(borrowed));
    plan.prefix_cache_bytes =
        spare.saturating_add(memory.shared_bytes()).min(input.limits.prefix_cache_bytes);

    plan.passes = decode_passes(input, &memory.running);
    plan.passes.extend(prefill_passes.into_iter().map(Pass::Prefill));
    plan
}

impl Plan {
    /// Spends `spare` bytes on snapshots, old or new, one for each sequence in turn. Returns
    /// what is left.
    fn fit_snapshots(
        &mut self,
        input: &PlanInput,
        running: &[&Status],
        prefills: &[Vec<Chunk>],
        mut spare: u64,
    ) -> u64 {
        let wanted = |status: &&Status| {
            let start = self.starts.iter().find(|(id, _)| *id == status.id);
            let new = prefills
                .iter()
                .flatten()
                .filter(|chunk| chunk.id == status.id && chunk.takes_snapshot);
            start.map_or(status.snapshots, |(_, start)| start.inherited_snapshots) + new.count()
        };
        let wanted = Vec::from_iter(running.iter().map(wanted));
        self.snapshot_room = running.iter().map(|status| (status.id, 0)).collect();
        for round in 0..wanted.iter().copied().max().unwrap_or(0) {
            for (index, status) in running.iter().enumerate().filter(|(at, _)| wanted[*at] > round)
            {
                let each = |layout: &Layout| layout.snapshot_bytes(status.len, UNDO as usize);
                // The samples of a prompt each count its snapshots as their own.
                let bytes = input.layouts(true).map(each).sum::<u64>() * status.samples as u64;
                if bytes <= spare {
                    spare -= bytes;
                    self.snapshot_room[index].1 += 1;
                }
            }
        }
        spare
    }
}

fn decode_passes(input: &PlanInput, running: &[Running]) -> Vec<Pass> {
    let (alone, shared): (Vec<&Running>, Vec<_>) = (running.iter())
        .filter(|one| !one.status.is_prefilling())
        .partition(|one| one.status.is_isolated);
    let decode = |one: &&Running| Decode { id: one.status.id, rows: one.rows(input.layout) };
    let passes = [&shared[..]].into_iter().chain(alone.chunks(1)).filter(|pass| !pass.is_empty());
    passes.map(|pass| Pass::Decode(pass.iter().map(decode).collect())).collect()
}
