//! Describes the tasks and their caches to the planner.

use std::collections::HashMap;

use super::Runner;
use crate::SequenceId;
use crate::backend::Device;
use crate::cache::{Place, Sequence};
use crate::generate::Limits;
use crate::generate::plan::{Extras, PlanInput, Stage, Status};
use crate::generate::task::{Phase, Task};

/// A GPU's usual chunk would stall the decoding sequences for long. A processor's is shorter anyway.
const BUSY_CHUNK: usize = if Device::CURRENT.is_metal() { 512 } else { usize::MAX };

impl Runner<'_> {
    pub fn snapshot(&self, limits: Limits, extras: Extras) -> PlanInput<'_> {
        let mut followers: HashMap<SequenceId, usize> = HashMap::new();
        for task in self.tasks.values() {
            if let Phase::Following(leader) = task.phase {
                *followers.entry(leader).or_default() += 1;
            }
        }
        let mut sequences = Vec::new();
        let mut waiting = 0;
        for (&id, task) in self.tasks.iter() {
            let stage = match task.phase {
                Phase::Waiting if waiting > limits.batch_size => continue,
                Phase::Following(_) | Phase::Finished(_) => continue,
                Phase::Waiting => Stage::Waiting,
                Phase::Admitted => Stage::Admitted,
                Phase::Prefilling => Stage::Prefilling,
                Phase::Decoding(_) => Stage::Decoding,
                Phase::Speculating => Stage::Speculating { guesses: task.guesses() },
            };
            waiting += usize::from(stage == Stage::Waiting);
            let samples = 1 + followers.get(&id).unwrap_or(&0);
            sequences.push(Status { stage, samples, ..self.status(id, task) });
        }
        PlanInput {
            limits,
            extras,
            layout: self.layout,
            draft: self.caches.draft.as_ref().map(|draft| &draft.layout),
            shares_prompt_ends: self.model.shares_prompt_ends(),
            busy_chunk: BUSY_CHUNK,
            sequences,
            slots: self.caches.target.slab_slots(),
        }
    }

    /// As if the task waited, with no other samples.
    fn status<'b>(&self, id: SequenceId, task: &'b Task) -> Status<'b> {
        let place = |sequence: &Sequence| match sequence.seat {
            Some(seat) => Place::Slab { class: seat.class },
            None => Place::Own { capacity: sequence.capacity },
        };
        let sequences = || self.caches.sequences(id);
        Status {
            id,
            stage: Stage::Waiting,
            len: task.len(),
            read: self.caches.target.len(id),
            max_len: task.max_len,
            samples: 1,
            prompt: &task.prompt,
            place: self.caches.target.get(id).map(place),
            bytes: sequences().map(Sequence::bytes).sum(),
            snapshots: sequences().map(|own| own.snapshot_lens().count()).max().unwrap_or(0),
            has_draft: task.has_draft(),
            decoding: task.decoding(),
            runs_alone: task.solo_passes > 0,
        }
    }
}
