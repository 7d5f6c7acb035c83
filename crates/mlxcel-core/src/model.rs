//! The trait that every model implements.

use mlx_rs::{Array, Dtype};

use crate::ops::cast;
use crate::{Cache, Error, Result, SequenceId, Step, ffi};

/// What the engine must know about a model to run it.
#[derive(Clone, Debug)]
pub struct Layout {
    vocab_size: usize,
    context_length: usize,
    states: Vec<StateSize>,
    rope_switch: Option<usize>,
    diffusion: Option<Diffusion>,
}

/// How a masked-diffusion model is decoded.
#[derive(Clone, Copy, Debug)]
pub struct Diffusion {
    /// `None` if only the tokenizer knows it.
    pub mask_token: Option<u32>,
    /// Whether every mask is there from the start, rather than added a block at a time.
    pub fixed_canvas: bool,
}

/// The memory that one layer keeps for a sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateSize {
    pub(crate) bytes_per_token: u64,
    /// The most tokens that it remembers.
    pub(crate) window: Option<i32>,
    pub(crate) fixed_bytes: u64,
    /// See [`Layout::rope_switch`].
    pub(crate) rope_switch: Option<usize>,
}

impl Layout {
    /// The layout of a model that reads ids below `vocab_size`, up to `context_length` of them.
    pub fn new(vocab_size: usize, context_length: usize) -> Self {
        Self { vocab_size, context_length, states: Vec::new(), rope_switch: None, diffusion: None }
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    #[doc(hidden)]
    pub fn with_states(mut self, states: Vec<StateSize>) -> Self {
        self.rope_switch = states.iter().find_map(|state| state.rope_switch);
        self.states = states;
        self
    }

    #[doc(hidden)]
    pub fn diffusion(&self) -> Option<Diffusion> {
        self.diffusion
    }

    pub(crate) fn with_diffusion(self, diffusion: Diffusion) -> Self {
        Self { diffusion: Some(diffusion), ..self }
    }

    /// Whether some state can never take a token back.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.states.iter().any(|state| state.fixed_bytes > 0)
    }

    /// Whether some state may be unable to rewind far.
    pub(crate) fn forgets(&self) -> bool {
        self.is_recurrent() || self.states.iter().any(|state| state.window.is_some())
    }

    /// The cache that `tokens` tokens need, not counting room allocated ahead.
    #[doc(hidden)]
    pub fn cache_bytes(&self, tokens: usize) -> u64 {
        let layer = |state: &StateSize| {
            let kept = state.window.map_or(tokens, |window| tokens.min(window as usize));
            state.bytes_per_token.saturating_mul(kept as u64).saturating_add(state.fixed_bytes)
        };
        self.states.iter().map(layer).fold(0, u64::saturating_add)
    }

    /// The longest sequence whose cache fits in `bytes`.
    pub(crate) fn tokens_within(&self, bytes: u64) -> usize {
        let with_bit = |tokens: usize, bit: u32| match tokens | 1 << bit {
            more if self.cache_bytes(more) <= bytes => more,
            _ => tokens,
        };
        (0..usize::BITS).rev().fold(0, with_bit)
    }

    /// Sequences longer than this use another RoPE table for all of their tokens (LongRoPE).
    pub(crate) fn rope_switch(&self) -> Option<usize> {
        self.rope_switch
    }

    pub(crate) fn check_token(&self, id: i64) -> Result<()> {
        if (0..self.vocab_size as i64).contains(&id) {
            return Ok(());
        }
        Err(Error::input(format!(
            "token id {id} is out of range: this model's ids are 0 to {}",
            self.vocab_size.saturating_sub(1)
        )))
    }

    /// `[B, L]` ids that are safe to look up. Ids that the device is still computing cannot be
    /// checked without waiting for it, so those are clamped.
    fn checked_ids(&self, ids: &Array) -> Result<Array> {
        if ids.ndim() != 2 || ids.size() == 0 || ids.dtype().is_inexact() {
            return Err(Error::input(format!(
                "token ids must be integers of shape [batch, length], not {:?} {:?}",
                ids.dtype(),
                ids.shape()
            )));
        }
        if ffi::is_ready(ids) {
            if let Ok(values) = ids.try_as_slice::<u32>() {
                return values
                    .iter()
                    .try_for_each(|&id| self.check_token(id.into()))
                    .map(|()| ids.clone());
            }
            if let Ok(values) = ids.try_as_slice::<i32>() {
                return values
                    .iter()
                    .try_for_each(|&id| self.check_token(id.into()))
                    .map(|()| ids.clone());
            }
        }
        let highest = Array::from_slice(&[self.vocab_size.saturating_sub(1) as u32], &[]);
        Ok(mlx_rs::ops::minimum(cast(ids, Dtype::Uint32)?, highest)?)
    }
}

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

    /// The logits of every row, `[B, L, V]`. For tests and baselines: the engine never needs them.
    fn forward(&self, ids: &Array, cache: &mut Cache) -> Result<Array> {
        let embeddings = embed_checked(self, ids)?;
        let mut step = cache.step(SequenceId::default(), &embeddings, 0..ids.dim(1) as usize)?;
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

    /// The same, reading `embeddings`, `[B, L, D]`, in place of those of `ids` if they are given.
    fn forward_last_logits_with_embeddings_and_sequence_id(
        &self,
        ids: &Array,
        embeddings: Option<&Array>,
        cache: &mut Cache,
        sequence: SequenceId,
        last_pos: usize,
    ) -> Result<Array> {
        let embeddings = match embeddings {
            Some(given) if given.ndim() == 3 && given.shape()[..2] == *ids.shape() => given.clone(),
            Some(given) => {
                return Err(Error::input(format!(
                    "embeddings of shape {:?} do not match ids of shape {:?}",
                    given.shape(),
                    ids.shape()
                )));
            }
            None => embed_checked(self, ids)?,
        };
        let mut step = cache.step(sequence, &embeddings, last_pos..last_pos.saturating_add(1))?;
        self.head(&wanted_hidden_states(self, &embeddings, &mut step)?)
    }
}

/// The logits after the last of `ids`, through the simplest entry point that takes these arguments.
pub(crate) fn last_logits(
    model: &dyn LanguageModel,
    ids: &Array,
    embeddings: Option<&Array>,
    cache: &mut Cache,
    id: SequenceId,
) -> Result<Array> {
    let last = ids.dim(1) as usize - 1;
    let logits = match embeddings {
        Some(_) => model
            .forward_last_logits_with_embeddings_and_sequence_id(ids, embeddings, cache, id, last),
        None if id == SequenceId::default() => model.forward_last_logits(ids, cache, last),
        None => model.forward_last_logits_with_sequence_id(ids, cache, id, last),
    }?;
    let expected = [1, 1, model.layout().vocab_size as i32];
    if logits.shape() != expected {
        return Err(Error::model(format!(
            "the model returned logits of shape {:?}, not {expected:?}",
            logits.shape()
        )));
    }
    Ok(logits)
}

pub(crate) fn embed_checked<M: LanguageModel + ?Sized>(model: &M, ids: &Array) -> Result<Array> {
    model.embed(&model.layout().checked_ids(ids)?)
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
