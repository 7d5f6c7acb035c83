//! Chunked prefill: which prompt tokens a step computes, and in which passes.

use std::ops::Range;

use super::input::{PlanInput, Stage, Start, Status};
use crate::{Layout, SequenceId};

/// The most prompt tokens in a step while other sequences decode, where the usual chunk is long and would
/// stall them.
const BUSY_CHUNK: usize = 512;
/// The most prompt tokens in a step over several hosts, which bounds the size of a message.
const MAX_PIPELINED_STEP: usize = 4096;
/// The fewest tokens that are worth a pass of their own over several hosts.
const MIN_PIPELINED_CHUNK: usize = 128;
/// The fewest prompt tokens that a step prefills, however little memory there is.
const MIN_STEP: u64 = 16;

/// Says how a sequence would begin, given the older ones that are still in prefill. `None`
/// has it wait, since one of those is about to compute a prefix that it can reuse.
pub(crate) type FindStart<'a> = &'a dyn Fn(SequenceId, &[SequenceId]) -> Option<Start>;

/// Part of one prompt.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chunk {
    pub id: SequenceId,
    pub tokens: Range<usize>,
    /// Whether to take a snapshot before the chunk, for later prompts to go back to.
    pub takes_snapshot: bool,
}

/// A sequence that has prompt left, and its share of this step.
pub(super) struct Prefill<'a> {
    pub status: &'a Status<'a>,
    /// Set if this is its first chunk.
    pub start: Option<Start>,
    share: usize,
}

/// Divides one chunk's worth of tokens among the prompts. The oldest gets at least half, and
/// shorter prompts may pass it with the rest: so none starves, and a short one never waits for a
/// long one. The chunk is shorter if its temporary arrays would exceed `scratch_bytes`.
pub(super) fn prefills<'a>(
    input: &PlanInput,
    running: &[&'a Status<'a>],
    find_start: FindStart,
    scratch_bytes: u64,
) -> Vec<Prefill<'a>> {
    let mut older = Vec::new();
    let mut prefills = Vec::new();
    for &status in running.iter().filter(|status| status.is_prefilling()) {
        if status.stage == Stage::Prefilling {
            prefills.push(Prefill { status, start: None, share: 0 });
        } else if let Some(start) = find_start(status.id, &older) {
            prefills.push(Prefill { status, start: Some(start), share: 0 });
        }
        older.push(status.id);
    }
    let Some(oldest) = prefills.first() else {
        return prefills;
    };
    let mut left = oldest.status.chunking.size;
    if input.layout.wants_long_chunks(input.device)
        && running.iter().any(|status| !status.is_prefilling())
    {
        left = left.min(BUSY_CHUNK);
    }
    if input.layout.hosts() > 1 {
        left = left.min(MAX_PIPELINED_STEP);
    }
    if let Some(rows) = scratch_bytes.checked_div(row_bytes(input, &prefills)) {
        left = left.min(rows.max(MIN_STEP) as usize);
    }
    let remaining = oldest.remaining();
    let reserved = remaining.min(left.div_ceil(2));

    let mut shorter: Vec<_> =
        prefills.iter_mut().filter(|prefill| prefill.remaining() < remaining).collect();
    shorter.sort_by_key(|prefill| prefill.remaining());
    for prefill in shorter {
        left -= prefill.take(input, left - reserved);
    }
    for prefill in &mut prefills {
        left -= prefill.take(input, left);
    }
    prefills.retain(|prefill| prefill.share > 0);
    prefills
}

/// The memory of one layer's temporary arrays for the shares of `prefills`.
pub(super) fn scratch_bytes(input: &PlanInput, prefills: &[Prefill]) -> u64 {
    let rows: usize = prefills.iter().map(|prefill| prefill.share).sum();
    row_bytes(input, prefills).saturating_mul(rows as u64)
}

fn row_bytes(input: &PlanInput, prefills: &[Prefill]) -> u64 {
    let each = |prefill: &Prefill| {
        let Status { len, chunking, has_draft, .. } = *prefill.status;
        let end = len.min(prefill.cached().saturating_add(chunking.size));
        input
            .layouts(has_draft)
            .map(|layout| layout.row_bytes(end, chunking.size))
            .fold(0, u64::max)
    };
    prefills.iter().map(each).fold(0, u64::max)
}

/// Chunks share a pass where they can. A sequence's second chunk comes after everyone's first.
pub(super) fn passes(input: &PlanInput, prefills: &[Prefill]) -> Vec<Vec<Chunk>> {
    let mut chunks =
        Vec::from_iter(prefills.iter().map(|prefill| prefill.chunks(input.layout).into_iter()));
    let mut passes: Vec<Vec<Chunk>> = Vec::new();
    while chunks.iter().any(|left| left.len() > 0) {
        let mut shared: Option<usize> = None;
        for (Prefill { status, .. }, left) in prefills.iter().zip(&mut chunks) {
            let Some(chunk) = left.next() else { continue };
            let needs_entry_point = chunk.tokens.end == status.len && !input.shares_prompt_ends;
            if status.is_isolated || status.chunking.is_scored || needs_entry_point {
                passes.push(vec![chunk]);
            } else if let Some(shared) = shared {
                passes[shared].push(chunk);
            } else {
                shared = Some(passes.len());
                passes.push(vec![chunk]);
            }
        }
    }
    passes
}

impl Prefill<'_> {
    fn cached(&self) -> usize {
        self.start.as_ref().map_or(self.status.cached, |start| start.reused)
    }

    fn remaining(&self) -> usize {
        self.status.len - self.cached()
    }

    /// Adds up to `offered` tokens to its share, and says how many.
    fn take(&mut self, input: &PlanInput, offered: usize) -> usize {
        let most = self.status.chunking.size.min(self.remaining());
        let wanted = most.min(self.share.saturating_add(offered));
        let taken = self.affordable(input.layout, self.cached(), wanted).saturating_sub(self.share);
        self.share += taken;
        taken
    }

    /// How many of so many `tokens` from `start` on one pass can take.
    fn affordable(&self, layout: &Layout, start: usize, tokens: usize) -> usize {
        let images = &self.status.chunking.bidirectional;
        let is_masked =
            images.iter().any(|image| image.start < start + tokens && start < image.end);
        layout.affordable_chunk(tokens, start, is_masked)
    }

    /// Cuts the share into chunks: at least one for each host, so that they all have work even
    /// within one step.
    fn chunks(&self, layout: &Layout) -> Vec<Chunk> {
        let Status { id, len, chunking, .. } = *self.status;
        let snapshots = self.start.as_ref().map_or(&chunking.snapshots, |start| &start.snapshots);
        // Scoring needs the logits of every row but the last, which then goes through an entry
        // point on its own.
        let pauses = snapshots.iter().copied().chain(chunking.is_scored.then_some(len - 1));
        let share_end = self.cached() + self.share;
        let longest = self.share.div_ceil(layout.hosts()).max(MIN_PIPELINED_CHUNK);
        let mut chunks = Vec::new();
        let mut start = self.cached();
        while start < share_end {
            let end = share_end.min(start + longest);
            let end = pauses.clone().filter(|&pause| pause > start).fold(end, usize::min);
            // A part of the share may be too short for the fused kernel that the whole would take.
            let end = start + self.affordable(layout, start, end - start);
            let split = chunking.bidirectional.iter().find(|run| run.start < end && end < run.end);
            let end = split.map_or(end, |run| run.end);
            chunks.push(Chunk {
                id,
                tokens: start..end,
                takes_snapshot: start > 0 && snapshots.contains(&start),
            });
            start = end;
        }
        chunks
    }
}
