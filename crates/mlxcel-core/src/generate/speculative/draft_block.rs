//! Drafts a whole block of tokens in one pass, with the model's [`BlockHead`].
//!
//! The pass runs on the model's own cache, and leaves it as it found it.

use mlx_rs::Array;

use super::draft_head::{latest_tokens, rewind};
use super::drafter::{Draft, DraftContext, Drafter};
use crate::backend::ops::{select_rows, token_row};
use crate::step::Segment;
use crate::{
    Batch, BlockHead, Cache, Error, LanguageModel, Layout, Result, Shortlist, Step, forward,
};

pub(super) struct BlockDrafter {
    /// The most rows of a block, of which all but the first are draft tokens.
    pub size: usize,
    pub mask_token: u32,
}

/// A block head between the target's embedding and LM head, as a model that [`forward()`] can run.
struct BlockPass<'a> {
    target: &'a dyn LanguageModel,
    block_head: &'a dyn BlockHead,
}

impl Drafter for BlockDrafter {
    fn draft(&self, drafts: &mut [Draft], context: &mut DraftContext) -> Result<()> {
        let target = context.target;
        let block_head = target
            .block_head()
            .ok_or_else(|| Error::input("the model was loaded without a block drafter"))?;
        let cache = &mut context.caches.target;
        drafts.iter_mut().for_each(|draft| draft.max_len = draft.max_len.min(self.size - 1));
        drafts.sort_by_key(|draft| cache.slot(draft.id));
        let mut batch = self.batch(drafts, cache)?;
        let sequences = drafts.iter().map(|draft| &draft.content.tokens[..]);
        batch.shortlist = Shortlist::new(target.layout().vocab_size(), sequences);
        let output = forward(&BlockPass { target, block_head }, &batch, cache)?;
        drafts.iter().try_for_each(|draft| rewind(draft, cache))?;

        let (logits, states) = (output.logits()?, output.hidden_states()?);
        // Tokens are sampled in order, since a grammar, a penalty and a selector need those before.
        loop {
            let (mut rows, mut unfilled, mut first_row) = (Vec::new(), Vec::new(), 0);
            for draft in drafts.iter_mut() {
                let row = first_row + draft.tokens.len();
                first_row += draft.max_len;
                if !draft.is_full() {
                    rows.push(row as i32);
                    unfilled.push(draft);
                }
            }
            if unfilled.is_empty() {
                return Ok(());
            }
            let (states, logits) =
                (select_rows(states, 1, &rows)?, select_rows(&logits, 1, &rows)?);
            let logits = block_head.logits_after(&latest_tokens(&unfilled)?, &states, &logits)?;
            context.sample(&logits.squeeze_axes(&[0])?, &mut unfilled)?;
        }
    }

    fn default_len(&self) -> usize {
        self.size - 1
    }
}

impl BlockDrafter {
    /// A block for each of `drafts`, with logits for its masks.
    fn batch(&self, drafts: &[Draft], cache: &Cache) -> Result<Batch> {
        let (mut segments, mut ids) = (Vec::new(), Vec::new());
        for &Draft { id, content, max_len, .. } in drafts {
            let segment = Segment::of(content, id, cache.len(id), 1 + max_len);
            segments.push(Segment { wanted: 1..segment.length, ..segment });
            ids.extend(content.tokens.last());
            ids.extend(std::iter::repeat_n(self.mask_token, max_len));
        }
        let mut batch = Batch::new(segments, Some(token_row(&ids)))?;
        batch.returns_hidden_states = true;
        Ok(batch)
    }
}

impl LanguageModel for BlockPass<'_> {
    fn layout(&self) -> &Layout {
        self.target.layout()
    }

    fn embed(&self, ids: &Array) -> Result<Array> {
        self.target.embed(ids)
    }

    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array> {
        self.block_head.block_states(embeddings, step)
    }

    fn head(&self, hidden: &Array) -> Result<Array> {
        self.block_head.block_logits(hidden, None)
    }

    fn shortlisted_head(&self, hidden: &Array, shortlist: &Shortlist) -> Result<Array> {
        self.block_head.block_logits(hidden, Some(shortlist))
    }
}
