//! The draft model's passes, which all sequences that use it share.

use std::collections::HashMap;

use mlx_rs::{Array, ops, transforms};

use super::forward;
use super::guesser::Guesser;
use super::runner::Runner;
use crate::backend::ops::{join, narrow, scalar, token_row};
use crate::cache::{Input, MAX_DRAFT_TOKENS};
use crate::generate::caches::Draft;
use crate::generate::draw::{NextToken, pack};
use crate::generate::plan::Decode;
use crate::generate::task::Method;
use crate::model::clamped_ids;
use crate::{Result, SequenceId};

/// After a round in which every guess was right, the draft has read neither of the last two tokens.
const USUAL_LAG: usize = 2;

impl Runner<'_> {
    /// The guesses of each sequence that has a draft, the last of them still on the device.
    pub(super) fn draft_guesses(
        &mut self,
        decodes: &[Decode],
    ) -> Result<HashMap<SequenceId, Vec<NextToken>>> {
        let mut guessers = Vec::new();
        for &Decode { id, rows } in decodes.iter().filter(|decode| decode.rows > 1) {
            guessers.extend(self.guesser(id, rows - 1)?);
        }
        if let Some(draft) = &self.caches.draft {
            guessers.sort_by_key(|guesser| draft.cache.seat(guesser.id));
        }
        for turn in 0..guessers.iter().map(|guesser| guesser.count).max().unwrap_or(0) {
            self.guess(&mut Vec::from_iter(
                guessers.iter_mut().filter(|guesser| guesser.count > turn),
            ))?;
        }
        Ok(guessers.into_iter().map(|guesser| (guesser.id, guesser.guesses)).collect())
    }

    /// Has the draft read a sequence's first `len` tokens, if it has one. No head runs.
    pub(super) fn catch_up(&mut self, id: SequenceId, len: usize) -> Result<()> {
        let task = &self.tasks[&id];
        let Some(Draft { model, layout, cache }) =
            self.caches.draft.as_mut().filter(|_| task.has_draft())
        else {
            return Ok(());
        };
        if cache.len(id) > 0 && cache.sequence(id).long_rope != layout.needs_long_rope(task.len()) {
            cache.remove(id);
        }
        let tokens = &task.content.tokens;
        // Models of one tokenizer can pad their vocabularies differently.
        if tokens[cache.len(id)..].iter().any(|&token| token as usize >= layout.vocab_size()) {
            self.drop_draft(id);
            return Ok(());
        }
        cache.expect_len(id, task.len());
        while cache.len(id) < len {
            let start = cache.len(id);
            // A draft that has rested may be far behind, and a slab's rings have little room.
            let most = if cache.seat(id).is_some() { MAX_DRAFT_TOKENS } else { task.prompt.chunk };
            let length = layout.affordable_chunk(most.min(len - start), start);
            let ids = token_row(&tokens[start..start + length]);
            forward::hidden_states(
                model.as_ref(),
                cache,
                vec![(id, Input::last_of(length))],
                &ids,
                None,
            )?;
            transforms::eval(cache.arrays(id).chain(cache.slab_arrays()))?;
        }
        Ok(())
    }

    pub fn drop_draft(&mut self, id: SequenceId) {
        self.caches.remove_draft(id);
        self.task(id).method = Method::OneByOne;
    }

    fn guesser(&mut self, id: SequenceId, most: usize) -> Result<Option<Guesser>> {
        self.catch_up(id, self.tasks[&id].len().saturating_sub(USUAL_LAG))?;
        let task = &self.tasks[&id];
        let Some(draft) = self.caches.draft.as_mut().filter(|_| task.has_draft()) else {
            return Ok(None);
        };
        let count = most.min(draft.layout.room_in_rope_table(task.len()).saturating_add(1));
        let sequence = draft.cache.sequence(id);
        sequence.tentative = count;
        let unread =
            task.content.tokens[sequence.len..].iter().copied().map(NextToken::Known).collect();
        Ok(Some(Guesser::new(id, count, unread)))
    }

    /// One more guess for each of `guessers`.
    fn guess(&mut self, guessers: &mut [&mut Guesser]) -> Result<()> {
        let Some(Draft { model, layout, cache }) = &mut self.caches.draft else {
            return Ok(());
        };
        let mut ids = pack(guessers.iter().flat_map(|guesser| &guesser.unread))?;
        if layout.vocab_size() < self.layout.vocab_size() {
            ids = clamped_ids(layout, &ids)?;
        }
        for guesser in guessers.iter() {
            cache.sequence(guesser.id).is_guessing = !guesser.guesses.is_empty();
        }
        let inputs =
            guessers.iter().map(|guesser| (guesser.id, Input::last_of(guesser.unread.len())));
        let logits = forward::logits(model.as_ref(), cache, inputs.collect(), &ids)?;
        let logits = resize(&logits, self.layout.vocab_size() as i32)?;
        self.draw_guesses(&logits, guessers)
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
