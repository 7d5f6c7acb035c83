//! Drafts from a smaller model, which runs one pass for each draft token of the whole batch.

use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::drafter::{Draft, DraftContext, Drafter};
use crate::backend::ops::{join, narrow, scalar, token_row};
use crate::backend::sharing;
use crate::cache::{Caches, MAX_DRAFT_TOKENS};
use crate::model::clamped_ids;
use crate::sampling::{NextToken, pack};
use crate::step::Segment;
use crate::{Batch, Cache, LanguageModel, Layout, Result, Shortlist, forward};

/// The draft model's cache falls behind while other drafts are used, or none. Up to this many tokens
/// are caught up within its first pass, since a pass of their own would cost as much as a draft token.
const MAX_LAG: usize = 16;

pub(super) struct DraftModel {
    pub model: Rc<dyn LanguageModel>,
    pub layout: Layout,
}

impl Drafter for DraftModel {
    fn draft(&self, drafts: &mut [Draft], context: &mut DraftContext) -> Result<()> {
        for draft in drafts.iter_mut() {
            let len = draft.content.tokens.len();
            self.prefill(draft, len.saturating_sub(MAX_LAG), context.caches)?;
            draft.max_len =
                draft.max_len.min(self.layout.room_in_rope_table(len).saturating_add(1));
        }
        let mut unfilled = Vec::from_iter(drafts.iter_mut().filter(|draft| !draft.is_abandoned));
        unfilled.sort_by_key(|draft| cache_of(context.caches).slot(draft.id));
        let vocab_size = context.target.layout().vocab_size();
        let sequences = unfilled.iter().map(|draft| &draft.content.tokens[..]);
        let shortlist = Shortlist::new(self.layout.vocab_size(), sequences);
        while !unfilled.is_empty() {
            let cache = cache_of(context.caches);
            let logits = self.next_logits(&unfilled, vocab_size, shortlist.clone(), cache)?;
            context.sample(&logits, &mut unfilled)?;
            unfilled.retain(|draft| !draft.is_full());
        }
        Ok(())
    }

    fn cache_layout(&self) -> Option<&Layout> {
        Some(&self.layout)
    }

    fn prefill(&self, draft: &mut Draft, len: usize, caches: &mut Caches) -> Result<()> {
        let (id, tokens, cache) = (draft.id, &draft.content.tokens, cache_of(caches));
        let long_rope = self.layout.needs_long_rope(tokens.len());
        if cache.len(id) > 0 && cache.sequence(id).long_rope != long_rope {
            cache.remove(id);
        }
        // Two models with one tokenizer can pad their vocabularies differently.
        if tokens[cache.len(id)..].iter().any(|&token| token as usize >= self.layout.vocab_size()) {
            draft.is_abandoned = true;
            return Ok(());
        }
        while cache.len(id) < len {
            let start = cache.len(id);
            // A drafter that has rested may be far behind, and a window in a slab has little room.
            let most = if cache.slot(id).is_some() { MAX_DRAFT_TOKENS } else { draft.chunk_size };
            let length = self.layout.affordable_chunk(most.min(len - start), start, false);
            let segment = Segment { needs_logits: false, ..segment(draft, cache, length) };
            let batch = Batch::new(vec![segment], Some(token_row(&tokens[start..start + length])))?;
            forward(self.model.as_ref(), &batch, cache)?;
            sharing::eval(cache.arrays(id).chain(cache.slab_arrays()), length)?;
        }
        Ok(())
    }
}

impl DraftModel {
    /// `[R, vocab_size]`: the logits of the next token of each of `drafts`.
    fn next_logits(
        &self,
        drafts: &[&mut Draft],
        vocab_size: usize,
        shortlist: Option<Shortlist>,
        cache: &mut Cache,
    ) -> Result<Array> {
        let mut segments = Vec::new();
        let mut tokens = Vec::new();
        for draft in drafts {
            let first_row = tokens.len();
            match draft.tokens.last() {
                Some(latest) => tokens.push(latest.clone()),
                None => {
                    let uncached = &draft.content.tokens[cache.len(draft.id)..];
                    tokens.extend(uncached.iter().copied().map(NextToken::Known));
                }
            }
            segments.push(segment(draft, cache, tokens.len() - first_row));
        }
        let mut ids = pack(&tokens)?;
        if self.layout.vocab_size() < vocab_size {
            ids = clamped_ids(&self.layout, &ids)?;
        }
        let mut batch = Batch::new(segments, Some(ids))?;
        batch.shortlist = shortlist;
        let output = forward(self.model.as_ref(), &batch, cache)?;
        resize(&output.logits()?.squeeze_axes(&[0])?, vocab_size as i32)
    }
}

fn cache_of(caches: &mut Caches) -> &mut Cache {
    caches.draft.get_or_insert_default()
}

/// The next `length` rows of a sequence. A draft model has neither the images nor the adapter.
fn segment(draft: &Draft, cache: &Cache, length: usize) -> Segment {
    Segment {
        draft_tokens: draft.tokens.len(),
        expected_len: draft.content.tokens.len(),
        ..Segment::new(draft.id, cache.len(draft.id), length)
    }
}

/// `logits` for a vocabulary of `size`, in which any added token is impossible.
fn resize(logits: &Array, size: i32) -> Result<Array> {
    let missing = size - logits.dim(1);
    if missing <= 0 {
        return narrow(logits, 1, 0..size);
    }
    let impossible =
        ops::broadcast_to(scalar(f32::NEG_INFINITY, logits)?, &[logits.dim(0), missing])?;
    join(&[logits.clone(), impossible], 1)
}
