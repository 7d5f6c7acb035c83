//! A model's sizes, and the memory that its sequences take.

use crate::{Error, Result};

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
}
