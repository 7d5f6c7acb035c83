//! The trait that every model implements.

use mlx_rs::{Array, Dtype};

use crate::backend::ffi;
use crate::backend::ops::cast;
use crate::{Cache, Error, Layout, Result, SequenceId, Shortlist, Step};

/// A model that predicts the next token.
///
/// A family supplies the first four methods. The three `forward_last_logits` entry points choose
/// the sampled row before the head, and each delegates to the next, so overriding the last one
/// changes all three.
///
/// In every call `ids` is `[B, L]`, the `B` rows share one position, and the cache advances by all
/// `L` tokens. `last_pos` counts within the call. After an error from a layer, the sequence should
/// be removed from the cache.
pub trait LanguageModel {
    /// The vocabulary and the context length.
    fn layout(&self) -> &Layout;

    /// `[B, L]` ids to `[B, L, D]`.
    fn embed(&self, ids: &Array) -> Result<Array>;

    /// The layers and the final norm, over `[B, L, D]`. Returns either all `L` rows or only those
    /// that `step` wants.
    fn hidden_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array>;

    /// `[B, R, D]` hidden states to `[B, R, V]` logits.
    fn head(&self, hidden: &Array) -> Result<Array>;

    /// Whether the engine may prefill the ends of several prompts in one pass. That pass goes through
    /// [`Self::hidden_states`] and [`Self::head`], past the entry points, so a model that overrides
    /// an entry point should leave this false.
    fn shares_prompt_ends(&self) -> bool {
        false
    }

    /// The model's own network for drafting tokens, if it has one. A wrapper forwards this.
    fn draft_head(&self) -> Option<&dyn DraftHead> {
        None
    }

    /// The model's network for drafting a block of tokens at once, if it has one. A wrapper forwards
    /// this.
    fn block_head(&self) -> Option<&dyn BlockHead> {
        None
    }

    /// [`Self::head`] for a draft. A token that is not on `shortlist` may get any low logit.
    fn shortlisted_head(&self, hidden: &Array, _shortlist: &Shortlist) -> Result<Array> {
        self.head(hidden)
    }

    /// The logits of every row, `[B, L, V]`. For tests and baselines: the engine never needs them.
    fn forward(&self, ids: &Array, cache: &mut Cache) -> Result<Array> {
        let ids = checked_ids(self.layout(), ids)?;
        let embeddings = self.embed(&ids)?;
        let all = 0..ids.dim(1) as usize;
        let mut step = cache.step_with_ids(SequenceId::default(), &ids, &embeddings, all)?;
        self.head(&wanted_hidden_states(self, &embeddings, &mut step)?)
    }

    /// The logits of row `last_pos`, `[B, 1, V]`, for the default sequence.
    fn forward_last_logits(
        &self,
        ids: &Array,
        cache: &mut Cache,
        last_pos: usize,
    ) -> Result<Array> {
        self.forward_last_logits_with_sequence_id(ids, cache, SequenceId::default(), last_pos)
    }

    /// The logits of row `last_pos`, `[B, 1, V]`, for one of the cache's sequences.
    fn forward_last_logits_with_sequence_id(
        &self,
        ids: &Array,
        cache: &mut Cache,
        sequence: SequenceId,
        last_pos: usize,
    ) -> Result<Array> {
        self.forward_last_logits_with_embeddings_and_sequence_id(
            ids, None, cache, sequence, last_pos,
        )
    }

    /// The logits of row `last_pos`, with `embeddings`, `[B, L, D]`, in place of those of `ids` if they
    /// are given.
    fn forward_last_logits_with_embeddings_and_sequence_id(
        &self,
        ids: &Array,
        embeddings: Option<&Array>,
        cache: &mut Cache,
        sequence: SequenceId,
        last_pos: usize,
    ) -> Result<Array> {
        let (ids, embeddings) = match embeddings {
            Some(given) => (clamped_ids(self.layout(), ids)?, given.clone()),
            None => {
                let ids = checked_ids(self.layout(), ids)?;
                let embeddings = self.embed(&ids)?;
                (ids, embeddings)
            }
        };
        let wanted = last_pos..last_pos.saturating_add(1);
        let mut step = cache.step_with_ids(sequence, &ids, &embeddings, wanted)?;
        self.head(&wanted_hidden_states(self, &embeddings, &mut step)?)
    }
}

/// A small network that drafts the token after next, from the target model's last hidden state and
/// the next token: multi-token prediction layers, or an assistant.
pub trait DraftHead {
    /// Takes each row's embedding in the target model, and the hidden state before that row, both
    /// `[1, L, D]`. Returns the states that [`LanguageModel::head`] turns into a draft's logits.
    fn draft_states(&self, embeddings: &Array, previous: &Array, step: &mut Step) -> Result<Array>;

    /// Turns the result of [`Self::draft_states`] into `previous` for the following draft token.
    fn next_previous(&self, draft_states: &Array) -> Result<Array>;
}

/// A small network that drafts a whole block in one pass, such as DFlash. A block is a sequence's last
/// token, and then a mask token in the place of each draft token.
pub trait BlockHead {
    /// Takes the target model's embeddings of the blocks, `[1, L, D]`, and returns a state for each row.
    fn block_states(&self, embeddings: &Array, step: &mut Step) -> Result<Array>;

    /// `[1, R, D]` states to `[1, R, V]` logits, which know nothing of the other draft tokens.
    fn block_logits(&self, states: &Array, shortlist: Option<&Shortlist>) -> Result<Array>;

    /// Corrects the `logits` of some `states`, now that the token before each is known. `previous` is
    /// `[1, R]`.
    fn logits_after(&self, previous: &Array, states: &Array, logits: &Array) -> Result<Array>;
}

/// The hidden states of the rows that `step` wants, whether or not the model dropped the others.
pub(crate) fn wanted_hidden_states<M: LanguageModel + ?Sized>(
    model: &M,
    embeddings: &Array,
    step: &mut Step,
) -> Result<Array> {
    let hidden = model.hidden_states(embeddings, step)?;
    if hidden.ndim() != 3 {
        return Err(Error::model(format!(
            "hidden_states returned shape {:?}, not [batch, rows, width]",
            hidden.shape()
        )));
    }
    if hidden.dim(1) == embeddings.dim(1) { step.wanted_rows(&hidden) } else { Ok(hidden) }
}

/// `[B, L]` ids that are safe to look up. Ids that the device is still computing cannot be
/// checked without waiting for it, so those are clamped.
fn checked_ids(layout: &Layout, ids: &Array) -> Result<Array> {
    if ids.ndim() != 2 || ids.size() == 0 || ids.dtype().is_inexact() {
        return Err(Error::input(format!(
            "token ids must be integers of shape [batch, length], not {:?} {:?}",
            ids.dtype(),
            ids.shape()
        )));
    }
    if ffi::is_ready(ids) {
        if let Ok(values) = ids.try_as_slice::<u32>() {
            for &id in values {
                layout.check_token(id.into())?;
            }
            return Ok(ids.clone());
        }
        if let Ok(values) = ids.try_as_slice::<i32>() {
            for &id in values {
                layout.check_token(id.into())?;
            }
            return Ok(ids.clone());
        }
    }
    clamped_ids(layout, ids)
}

/// `ids`, with any beyond the vocabulary replaced by its last.
pub(crate) fn clamped_ids(layout: &Layout, ids: &Array) -> Result<Array> {
    let highest = Array::from_slice(&[layout.vocab_size().saturating_sub(1) as u32], &[]);
    Ok(mlx_rs::ops::minimum(cast(ids, Dtype::Uint32)?, highest)?)
}
