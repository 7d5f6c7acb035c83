//! All that a plan is made from: plain numbers, with no array among them.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backend::Device;
use crate::cache::Place;
use crate::{Layout, SequenceId};

/// What the scheduler may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most sequences that run at once. The samples of one request may exceed this together.
    pub batch_size: usize,
    /// The memory for all state: of running and finished sequences, with spare room and draft caches.
    pub cache_bytes: u64,
    /// The part of that memory that finished sequences may take.
    pub prefix_cache_bytes: u64,
}

impl Default for Limits {
    /// One sequence at a time, with no memory budget and no prefix cache.
    fn default() -> Self {
        Self { batch_size: 1, cache_bytes: u64::MAX, prefix_cache_bytes: 0 }
    }
}

/// The memory that is no running sequence's state.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    /// What a layer's temporary arrays may take outside the budget. Any more must fit in it.
    pub scratch_bytes: u64,
    /// The state of finished sequences that waits to be written to the disk.
    pub unwritten_bytes: u64,
    /// The part of `unwritten_bytes` that the prefix cache in memory holds too.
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
    /// The layout of the draft model, if there is one with a cache.
    pub draft: Option<&'a Layout>,
    /// Whether the ends of several prompts may share a pass.
    pub shares_prompt_ends: bool,
    pub device: Device,
    /// The running sequences and as many waiting ones as could be admitted, the oldest first.
    pub sequences: Vec<Status<'a>>,
    /// The slots of each slab, by length class.
    pub slots: BTreeMap<usize, usize>,
}

/// One sequence, and any samples that wait for its prefill.
#[derive(Clone)]
pub(crate) struct Status<'a> {
    pub id: SequenceId,
    pub stage: Stage,
    /// The number of tokens that the host knows.
    pub len: usize,
    /// How many of them are in the cache.
    pub cached: usize,
    pub max_len: usize,
    pub samples: usize,
    pub chunking: &'a Chunking,
    pub place: Option<Place>,
    /// The sequence's memory outside any slab, without its snapshots.
    pub bytes: u64,
    pub snapshots: usize,
    /// Whether the sequence has state in the draft model's cache too.
    pub has_draft: bool,
    /// Whether sampling needs more than the largest logit.
    pub needs_probabilities: bool,
    /// Set for a while after a pass with this sequence has failed.
    pub is_isolated: bool,
}

/// A task's phase, without the arrays.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Stage {
    Waiting,
    Admitted,
    Prefilling,
    Decoding,
    Speculating { draft_len: usize },
}

/// How a prompt may be cut into chunks.
#[derive(Clone, Default)]
pub(crate) struct Chunking {
    /// The most tokens in a chunk.
    pub size: usize,
    /// Where a chunk must end, so that a snapshot can be taken there.
    pub snapshots: Vec<usize>,
    /// The images with bidirectional attention, within which no chunk may end.
    pub bidirectional: Vec<Range<usize>>,
    /// Whether the prompt's log-probabilities are still to be computed.
    pub is_scored: bool,
}

/// How a sequence would begin if it began now.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Start {
    /// The sequence whose first `reused` tokens it starts from.
    pub source: Option<SequenceId>,
    pub reused: usize,
    /// How many snapshots come with that prefix.
    pub inherited_snapshots: usize,
    /// Whether the prompt is a later turn of the sequence that it shares the most with.
    pub continues: bool,
    /// See [`Chunking::snapshots`].
    pub snapshots: Vec<usize>,
}

impl PlanInput<'_> {
    /// The model's layout, and then the draft model's if `has_draft`.
    pub fn layouts(&self, has_draft: bool) -> impl Iterator<Item = &Layout> {
        [self.layout].into_iter().chain(self.draft.filter(|_| has_draft))
    }
}

impl Status<'_> {
    /// Whether the sequence still has prompt to prefill, now or once it is admitted.
    pub fn is_prefilling(&self) -> bool {
        matches!(self.stage, Stage::Waiting | Stage::Admitted | Stage::Prefilling)
    }

    /// The sequence's rows in a decode pass, without a draft.
    pub fn plain_rows(&self, layout: &Layout) -> usize {
        match self.stage {
            Stage::Decoding => self.room(layout).min(1),
            Stage::Speculating { .. } => 1,
            _ => 0,
        }
    }

    /// The draft tokens that the sequence asks for.
    pub fn wanted_draft_len(&self, layout: &Layout) -> usize {
        match self.stage {
            Stage::Speculating { draft_len } => draft_len.min(self.room(layout)),
            _ => 0,
        }
    }

    /// At the end of the output, or of LongRoPE's short table, nobody would read more logits.
    fn room(&self, layout: &Layout) -> usize {
        self.max_len.saturating_sub(self.len + 1).min(layout.room_in_rope_table(self.len))
    }
}
