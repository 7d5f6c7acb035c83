//! Describes the tasks and their caches to the planner, in plain numbers.

use std::collections::HashMap;

use super::plan::{Stage, Status};
use super::task::{Phase, Task, Tasks};
use crate::SequenceId;
use crate::cache::{Caches, Place, Sequence};

/// The running sequences, and as many waiting ones as a batch of `batch_size` could admit.
pub(super) fn statuses<'a>(
    tasks: &'a Tasks,
    caches: &Caches,
    batch_size: usize,
) -> Vec<Status<'a>> {
    let mut followers: HashMap<SequenceId, usize> = HashMap::new();
    for task in tasks.values() {
        if let Phase::Following(leader) = task.phase() {
            *followers.entry(*leader).or_default() += 1;
        }
    }
    let mut statuses = Vec::new();
    let mut waiting = 0;
    for (&id, task) in tasks {
        let stage = match task.phase() {
            Phase::Waiting if waiting > batch_size => continue,
            Phase::Following(_) | Phase::Finished(_) => continue,
            Phase::Waiting => Stage::Waiting,
            Phase::Admitted => Stage::Admitted,
            Phase::Prefilling => Stage::Prefilling,
            Phase::Decoding(_) => Stage::Decoding,
            Phase::Speculating => Stage::Speculating { draft_len: task.planned_draft_len() },
        };
        waiting += usize::from(stage == Stage::Waiting);
        let samples = 1 + followers.get(&id).unwrap_or(&0);
        statuses.push(status(id, task, stage, samples, caches));
    }
    statuses
}

fn status<'a>(
    id: SequenceId,
    task: &'a Task,
    stage: Stage,
    samples: usize,
    caches: &Caches,
) -> Status<'a> {
    let place = |sequence: &Sequence| match sequence.slot {
        Some(slot) => Place::Slab { class: slot.class },
        None => Place::Own { capacity: sequence.capacity },
    };
    Status {
        id,
        stage,
        len: task.len(),
        cached: caches.target.len(id),
        max_len: task.max_len,
        samples,
        chunking: &task.chunking,
        place: caches.target.get(id).map(place),
        bytes: caches.sequences(id).map(Sequence::bytes).sum(),
        snapshots: caches.snapshot_count(id),
        has_draft: task.has_draft_cache(),
        decoding: task.decoding(),
        is_isolated: task.isolated_passes > 0,
    }
}
