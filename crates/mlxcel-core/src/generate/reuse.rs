//! Finds the longest cached prefix that a prompt can start from.

use super::plan::Start;
use super::task::{Phase, Task, Tasks};
use crate::cache::{Caches, Sequence, WORTH_SHARING};
use crate::prefix_cache::{DiskLookup, is_worth_reading};
use crate::{Layout, SequenceId};

/// An estimate of the most tokens in the question that ends a first prompt.
const QUESTION: usize = 256;

pub(super) struct Reuse<'a> {
    pub layout: &'a Layout,
    pub caches: &'a Caches,
    pub tasks: &'a Tasks,
    /// Every sequence that may hold state, finished or not.
    pub sources: Vec<SequenceId>,
    /// Whether state that cannot rewind gets snapshots, for later prompts to start from.
    pub takes_snapshots: bool,
    pub has_disk: bool,
}

impl Reuse<'_> {
    /// Starts from the longest prefix that any sequence has. `None` if one of `older` is about to
    /// prefill a longer one, or if the disk may yet bring one.
    pub fn find_start(&self, id: SequenceId, older: &[SequenceId]) -> Option<Start> {
        let task = &self.tasks[&id];
        if matches!(task.disk, DiskLookup::Pending(_)) {
            return None;
        }
        self.start_in_memory(id, older).filter(|start| !self.should_ask_disk(task, start))
    }

    /// The sequences that should ask the disk now, each with the tokens that memory has for it.
    pub fn disk_lookups(&self) -> Vec<(SequenceId, usize)> {
        let mut older = Vec::new();
        let mut lookups = Vec::new();
        for (&id, task) in self.tasks {
            if let (Phase::Admitted, DiskLookup::Unasked) = (task.phase(), &task.disk)
                && let Some(start) = self.start_in_memory(id, &older)
                && self.should_ask_disk(task, &start)
            {
                lookups.push((id, start.reused));
            }
            if matches!(task.phase(), Phase::Admitted | Phase::Prefilling) {
                older.push(id);
            }
        }
        lookups
    }

    fn should_ask_disk(&self, task: &Task, start: &Start) -> bool {
        self.has_disk
            && matches!(task.disk, DiskLookup::Unasked)
            && !task.chunking.is_scored
            && self.layout.diffusion().is_none()
            && is_worth_reading(task.len() - 1, start.reused)
    }

    fn start_in_memory(&self, id: SequenceId, older: &[SequenceId]) -> Option<Start> {
        let task = &self.tasks[&id];
        let mut start = Start::default();
        let mut fork = if let DiskLookup::Done { shared } = task.disk { shared } else { 0 };
        for &source in &self.sources {
            let Some(sequence) = self.caches.target.get(source) else { continue };
            let shared = shared_len(task, sequence, self.layout);
            let reused = sequence.restorable_len(shared);
            (fork, start.continues) =
                (fork, start.continues).max((shared, sequence.is_continued_by(shared)));
            if reused > 0 && reused >= start.reused {
                start = Start { source: Some(source), reused, ..start };
            }
        }
        let will_prefill_more = |other: &SequenceId| {
            let shared = self.tasks[other].content.shared_len(&task.content, task.len() - 1);
            shared >= start.reused + WORTH_SHARING && shared > self.caches.target.len(*other)
        };
        if !task.chunking.is_scored && older.iter().any(will_prefill_more) {
            return None;
        }
        let inherited = start.source.into_iter().flat_map(|source| self.caches.sequences(source));
        let count =
            |state: &Sequence| state.snapshot_lens().filter(|&at| at <= start.reused).count();
        start.inherited_snapshots = inherited.map(count).max().unwrap_or(0);
        // A later prompt is likely to branch off where this prompt did, or where its history ends.
        if self.takes_snapshots {
            start.snapshots = vec![start.reused, task.history_len];
            start.snapshots.extend(&task.pins);
            start.snapshots.extend((fork >= start.reused + WORTH_SHARING).then_some(fork));
            // The next process may ask another question after the same text. Only a first prompt
            // gets that snapshot, since a snapshot on the disk is as large as many tokens.
            if self.has_disk && task.history_len >= (2 * fork).max(QUESTION / 2) {
                let text = task.history_len - QUESTION.min(task.history_len / 4);
                start.snapshots.push(task.content.whole_images_in(text));
            }
        }
        Some(start)
    }
}

/// How many of its first tokens `task` has in common with `sequence`, and needs no logits of.
fn shared_len(task: &Task, sequence: &Sequence, layout: &Layout) -> usize {
    let is_usable = !task.chunking.is_scored
        && layout.diffusion().is_none()
        && sequence.long_rope == layout.needs_long_rope(task.len());
    // The last token is always prefilled, since its logits were not kept.
    if is_usable { sequence.content.shared_len(&task.content, task.len() - 1) } else { 0 }
}
