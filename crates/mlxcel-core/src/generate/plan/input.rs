//! All that a plan is made from: plain numbers, with no array among them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::cache::Place;
use crate::{Layout, SequenceId};

/// What the scheduler may use.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Limits {
    /// Sequences that run at once. The samples of one request may exceed it together.
    pub batch_size: usize,
    /// For the states of running and of finished sequences together, with their spare room and drafts.
    pub cache_bytes: u64,
    /// For those of finished ones.
    pub prefix_cache_bytes: u64,
}

/// The memory that is no running sequence's state.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    /// What a layer's temporary arrays may take outside the budget. Any more must fit in it.
    pub scratch_bytes: u64,
    /// Finished sequences that wait for the disk, and the part of them that the prefix cache has too.
    pub unwritten_bytes: u64,
    pub shared_bytes: u64,
    pub prefix_cache_bytes: u64,
}

impl Default for Extras {
    fn default() -> Self {
        Self { scratch_bytes: u64::MAX, unwritten_bytes: 0, shared_bytes: 0, prefix_cache_bytes: 0 }
    }
}

pub(crate) struct PlanInput<'a> {
    pub limits: Limits,
    pub extras: Extras,
    pub layout: &'a Layout,
    pub draft: Option<&'a Layout>,
    /// Whether the ends of several prompts may share a pass.
    pub shares_prompt_ends: bool,
    /// The most prompt tokens in a step while other sequences decode.
    pub busy_chunk: usize,
    /// The oldest first. Of those that wait, only as many as could be admitted.
    pub sequences: Vec<Status<'a>>,
    /// The slots of each slab, by length class.
    pub slots: BTreeMap<usize, usize>,
}

/// One sequence, and any samples that wait for its prompt to be read.
#[derive(Clone)]
pub(crate) struct Status<'a> {
    pub id: SequenceId,
    pub stage: Stage,
    /// The tokens that the host knows, and how many of them the model has read.
    pub len: usize,
    pub read: usize,
    pub max_len: usize,
    pub samples: usize,
    pub prompt: &'a Prompt,
    pub place: Option<Place>,
    /// The memory that it holds outside any slab, without that of its snapshots.
    pub bytes: u64,
    pub snapshots: usize,
    pub has_draft: bool,
    pub decoding: Decoding,
    /// Set for a while after a pass that it shared has failed.
    pub runs_alone: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Stage {
    Waiting,
    Admitted,
    Prefilling,
    Decoding,
    Speculating { guesses: usize },
}

/// What decides the memory of a sequence's decode passes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Decoding {
    /// The most tokens that it may ever guess ahead.
    pub most_guesses: usize,
    /// Whether a draw is more than the largest of its logits.
    pub needs_probabilities: bool,
}

/// How a prompt may be cut into chunks.
#[derive(Clone, Default)]
pub(crate) struct Prompt {
    /// The most tokens in one.
    pub chunk: usize,
    /// Where one must end, so that the state there can be kept.
    pub snapshots: Vec<usize>,
    /// Where none may end.
    pub bidirectional: Vec<Range<usize>>,
    pub is_scored: bool,
}

/// How a sequence would begin if it began now.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Start {
    /// The sequence whose first `reused` tokens it takes over.
    pub source: Option<SequenceId>,
    pub reused: usize,
    /// How many snapshots come with those.
    pub inherited_snapshots: usize,
    /// Whether it is a later turn of the sequence that it shares the most with.
    pub continues: bool,
    /// See [`Prompt::snapshots`].
    pub snapshots: Vec<usize>,
}

impl PlanInput<'_> {
    /// The model's, and then its draft's if that is wanted.
    pub fn layouts(&self, has_draft: bool) -> impl Iterator<Item = &Layout> {
        [self.layout].into_iter().chain(self.draft.filter(|_| has_draft))
    }
}

impl Status<'_> {
    pub fn is_reading(&self) -> bool {
        matches!(self.stage, Stage::Waiting | Stage::Admitted | Stage::Prefilling)
    }

    /// How many tokens the model reads for it in a decode pass, at most.
    pub fn decode_rows(&self, layout: &Layout) -> usize {
        // At the end of the output, or of LongRoPE's short table, nobody would read more logits.
        let room =
            self.max_len.saturating_sub(self.len + 1).min(layout.room_in_rope_table(self.len));
        match self.stage {
            Stage::Decoding => room.min(1),
            Stage::Speculating { guesses } => 1 + room.min(guesses),
            _ => 0,
        }
    }
}
