//! Describes the tasks and their caches to the planner and to the speculator.

use std::collections::HashMap;

use super::plan::{Stage, Status};
use super::speculative::{BatchClass, Candidate};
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
        needs_probabilities: task.needs_probabilities(),
        is_isolated: task.isolated_passes > 0,
    }
}

/// The class of the sequences that decode.
pub(super) fn batch_class(tasks: &Tasks) -> BatchClass {
    let decodes = |task: &&Task| matches!(task.phase(), Phase::Decoding(_) | Phase::Speculating);
    let lens = || tasks.values().filter(decodes).map(Task::len);
    BatchClass::new(lens().count(), lens().sum())
}

/// The sequences that speculate, among the `chosen` ones.
pub(super) fn candidates(
    tasks: &mut Tasks,
    chosen: impl Fn(SequenceId, &Task) -> bool,
) -> Vec<Candidate<'_>> {
    let chosen = tasks.iter_mut().filter(|(id, task)| chosen(**id, task));
    chosen.filter_map(|(_, task)| task.candidate()).collect()
}
