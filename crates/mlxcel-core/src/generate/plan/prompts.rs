//! Which prompt tokens a step reads, and in which passes.

use std::ops::Range;

use super::input::{PlanInput, Stage, Start, Status};
use crate::SequenceId;

/// Over several hosts: the most prompt tokens in a step, which bounds a message, and the fewest
/// that are worth a pass of their own.
const MAX_PIPELINED_STEP: usize = 4096;
const MIN_PIPELINED_CHUNK: usize = 128;
/// The fewest prompt tokens that a step reads, however little memory there is.
const MIN_STEP: u64 = 16;

/// Says how a sequence would begin, given the older ones whose prompts are unread. `None` has it
/// wait, since one of those is about to read a prefix that it can reuse.
pub(crate) type FindStart<'a> = &'a dyn Fn(SequenceId, &[SequenceId]) -> Option<Start>;

/// Part of one prompt.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chunk {
    pub id: SequenceId,
    pub tokens: Range<usize>,
    /// Whether to keep the state before the chunk, for later prompts to go back to.
    pub snapshot: bool,
}

/// A sequence that has prompt left, and its share of this step.
pub(super) struct Reader<'a> {
    pub status: &'a Status<'a>,
    /// Set if this is its first chunk.
    pub start: Option<Start>,
    share: usize,
}

/// Deals one chunk's worth of tokens out. The oldest gets at least half, and shorter prompts may
/// pass it with the rest: so none starves, and a short one never waits for a long one. The chunk is
/// shorter if its temporary arrays would exceed `scratch_bytes`.
pub(super) fn readers<'a>(
    input: &PlanInput,
    running: &[&'a Status<'a>],
    find_start: FindStart,
    scratch_bytes: u64,
) -> Vec<Reader<'a>> {
    let mut older = Vec::new();
    let mut readers = Vec::new();
    for &status in running.iter().filter(|status| status.is_reading()) {
        if status.stage == Stage::Prefilling {
            readers.push(Reader { status, start: None, share: 0 });
        } else if let Some(start) = find_start(status.id, &older) {
            readers.push(Reader { status, start: Some(start), share: 0 });
        }
        older.push(status.id);
    }
    let Some(oldest) = readers.first() else {
        return readers;
    };
    let mut left = oldest.status.prompt.chunk;
    if running.iter().any(|status| !status.is_reading()) {
        left = left.min(input.busy_chunk);
    }
    if input.layout.hosts() > 1 {
        left = left.min(MAX_PIPELINED_STEP);
    }
    if let Some(rows) = scratch_bytes.checked_div(row_bytes(input, &readers)) {
        left = left.min(rows.max(MIN_STEP) as usize);
    }
    let unread = oldest.unread();
    let reserved = unread.min(left.div_ceil(2));

    let mut shorter: Vec<_> =
        readers.iter_mut().filter(|reader| reader.unread() < unread).collect();
    shorter.sort_by_key(|reader| reader.unread());
    for reader in shorter {
        left -= reader.take(input, left - reserved);
    }
    for reader in &mut readers {
        left -= reader.take(input, left);
    }
    readers.retain(|reader| reader.share > 0);
    readers
}

/// What the `readers`' shares take in one layer's temporary arrays.
pub(super) fn scratch_bytes(input: &PlanInput, readers: &[Reader]) -> u64 {
    let rows: usize = readers.iter().map(|reader| reader.share).sum();
    row_bytes(input, readers).saturating_mul(rows as u64)
}

fn row_bytes(input: &PlanInput, readers: &[Reader]) -> u64 {
    let each = |reader: &Reader| {
        let Status { len, prompt, has_draft, .. } = *reader.status;
        let end = len.min(reader.read().saturating_add(prompt.chunk));
        input.layouts(has_draft).map(|layout| layout.row_bytes(end, prompt.chunk)).fold(0, u64::max)
    };
    readers.iter().map(each).fold(0, u64::max)
}

/// Chunks share a pass where they can. A sequence's second chunk comes after everyone's first.
pub(super) fn passes(input: &PlanInput, readers: &[Reader]) -> Vec<Vec<Chunk>> {
    let hosts = input.layout.hosts();
    let mut chunks = Vec::from_iter(readers.iter().map(|reader| reader.chunks(hosts).into_iter()));
    let mut passes: Vec<Vec<Chunk>> = Vec::new();
    while chunks.iter().any(|own| own.len() > 0) {
        let mut shared: Option<usize> = None;
        for (Reader { status, .. }, own) in readers.iter().zip(&mut chunks) {
            let Some(chunk) = own.next() else { continue };
            let needs_entry_point = chunk.tokens.end == status.len && !input.shares_prompt_ends;
            if status.runs_alone || status.prompt.is_scored || needs_entry_point {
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

impl Reader<'_> {
    fn read(&self) -> usize {
        self.start.as_ref().map_or(self.status.read, |start| start.reused)
    }

    fn unread(&self) -> usize {
        self.status.len - self.read()
    }

    /// Adds up to `offered` tokens to its share, and says how many.
    fn take(&mut self, input: &PlanInput, offered: usize) -> usize {
        let chunk = self.status.prompt.chunk.min(self.unread());
        let taken = offered.min(input.layout.affordable_chunk(chunk, self.read()) - self.share);
        self.share += taken;
        taken
    }

    /// A chunk for each of the `hosts`, so that they all have work even within one step.
    fn chunks(&self, hosts: usize) -> Vec<Chunk> {
        let Status { id, len, prompt, .. } = *self.status;
        let snapshots = self.start.as_ref().map_or(&prompt.snapshots, |start| &start.snapshots);
        // Scoring reads every row but the last, which then goes through an entry point on its own.
        let pauses = snapshots.iter().copied().chain(prompt.is_scored.then_some(len - 1));
        let share_end = self.read() + self.share;
        let longest = self.share.div_ceil(hosts).max(MIN_PIPELINED_CHUNK);
        let mut chunks = Vec::new();
        let mut start = self.read();
        while start < share_end {
            let end = share_end.min(start + longest);
            let end = pauses.clone().filter(|&pause| pause > start).fold(end, usize::min);
            let split = prompt.bidirectional.iter().find(|run| run.start < end && end < run.end);
            let end = split.map_or(end, |run| run.end);
            chunks.push(Chunk {
                id,
                tokens: start..end,
                snapshot: start > 0 && snapshots.contains(&start),
            });
            start = end;
        }
        chunks
    }
}
