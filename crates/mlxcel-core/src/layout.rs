//! A model's sizes, and the memory that its sequences take.

use crate::backend::Device;
use crate::cache::StateSize;
use crate::{Error, Result};

/// The most memory for one layer's attention scores, where those are stored.
const MAX_SCORE_BYTES: u64 = 1 << 30;
/// The most arithmetic in one fused attention. macOS ends a dispatch that takes about five seconds,
/// and the slowest Macs need most of that for this much.
const MAX_FUSED_OPERATIONS: u64 = 1 << 42;
/// The most queries that verify a draft by default. More would take the kernel that is made for chunks.
const MAX_VERIFIED: usize = 8;
/// A shorter chunk would spend a pass over the weights on too few tokens.
const MIN_CHUNK: usize = 32;
/// How many arrays as large as its state, or as its scores, a layer holds at once with MLX's
/// operations.
const STATE_COPIES: u64 = 4;
const UNROLLED_COPIES: u64 = 6;
const SCORE_COPIES: u64 = 3;
/// A recurrent layer's inputs and outputs for this many tokens are about as large as its state.
const TOKENS_TO_A_STATE: u64 = 8;

/// What the engine must know about a model to run it.
#[derive(Clone, Debug)]
pub struct Layout {
    vocab_size: usize,
    context_length: usize,
    states: Vec<StateSize>,
    /// Empty for an application's own family.
    layers: Vec<LayerSize>,
    /// How many hosts a pass goes through.
    hosts: usize,
    rope_switch: Option<usize>,
    diffusion: Option<Diffusion>,
    prediction: Option<Prediction>,
    /// What the experts of a layer hold for each token of a chunk, if they are read from the disk.
    streamed_row_bytes: Option<u64>,
}

/// How a masked-diffusion model is decoded.
#[derive(Clone, Copy, Debug)]
pub struct Diffusion {
    /// `None` if only the tokenizer knows it.
    pub mask_token: Option<u32>,
    /// Whether every mask is there from the start, rather than added a block at a time.
    pub fixed_canvas: bool,
}

/// The kind of [`DraftHead`](crate::DraftHead) or [`BlockHead`](crate::BlockHead) that a model has.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Prediction {
    /// Multi-token prediction layers, which keep their own entries in the model's cache.
    OwnLayers,
    /// The whole model only drafts for another. It attends to that model's KV cache, and keeps none.
    Assistant,
    /// Layers that draft a block at once, and keep their own entries in the model's cache.
    Block {
        /// The most rows of a block, of which all but the first are draft tokens.
        size: usize,
        /// The token in the rows that are to be drafted.
        mask_token: u32,
    },
}

/// What one of a decoder's numbered layers takes.
#[derive(Clone, Debug, Default)]
pub(crate) struct LayerSize {
    pub weight_bytes: u64,
    pub states: Vec<StateSize>,
    /// The earlier layer whose keys and values this one uses.
    pub source: Option<usize>,
}

impl Layout {
    /// The layout of a model that takes ids below `vocab_size`, up to `context_length` of them.
    pub fn new(vocab_size: usize, context_length: usize) -> Self {
        Self {
            vocab_size,
            context_length,
            states: Vec::new(),
            layers: Vec::new(),
            hosts: 1,
            rope_switch: None,
            diffusion: None,
            prediction: None,
            streamed_row_bytes: None,
        }
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The most tokens that a sequence can have.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// Says what each layer with state keeps for a sequence.
    pub fn with_states(mut self, states: Vec<StateSize>) -> Self {
        self.rope_switch = states.iter().find_map(|state| state.rope_switch);
        self.states = states;
        self
    }

    pub(crate) fn with_layers(self, layers: Vec<LayerSize>) -> Self {
        Self { layers, ..self }
    }

    pub(crate) fn layers(&self) -> &[LayerSize] {
        &self.layers
    }

    pub(crate) fn with_streamed_rows(self, streamed_row_bytes: Option<u64>) -> Self {
        Self { streamed_row_bytes, ..self }
    }

    /// Whether a prefill chunk should be long. A GPU needs that to be busy, and streamed experts are read
    /// again for each chunk. Otherwise a long chunk only takes memory.
    pub(crate) fn wants_long_chunks(&self, device: Device) -> bool {
        device.is_metal() || self.streamed_row_bytes.is_some()
    }

    pub(crate) fn with_hosts(self, hosts: usize) -> Self {
        Self { hosts, ..self }
    }

    pub(crate) fn hosts(&self) -> usize {
        self.hosts
    }

    /// Set for a model that decodes by masked diffusion.
    pub fn diffusion(&self) -> Option<Diffusion> {
        self.diffusion
    }

    /// Set for a model that can draft tokens from hidden states.
    pub fn prediction(&self) -> Option<Prediction> {
        self.prediction
    }

    pub(crate) fn with_prediction(self, prediction: Prediction) -> Self {
        Self { prediction: Some(prediction), ..self }
    }

    pub(crate) fn with_diffusion(self, diffusion: Diffusion) -> Self {
        Self { diffusion: Some(diffusion), ..self }
    }

    /// The memory that is kept while `draft_tokens` are verified: the recurrent state before them,
    /// and their inputs.
    pub(crate) fn rollback_bytes(&self, draft_tokens: usize) -> u64 {
        let state = self.states.iter().map(|state| state.fixed_bytes).fold(0, u64::saturating_add);
        match draft_tokens as u64 {
            0 => 0,
            draft_tokens => {
                state.saturating_add((state / TOKENS_TO_A_STATE).saturating_mul(draft_tokens + 1))
            }
        }
    }

    /// The extra memory for a sequence while one layer's state is replaced, grown or moved.
    pub(crate) fn copy_bytes(&self, capacity: usize) -> u64 {
        let copies = |state: &StateSize| match state.fixed_bytes {
            0 => state.bytes(capacity, |_| 0),
            bytes => bytes.saturating_mul(STATE_COPIES),
        };
        self.states.iter().map(copies).fold(0, u64::max)
    }

    /// The memory of one layer's temporary arrays for each token of a chunk that ends at `len`.
    pub(crate) fn row_bytes(&self, len: usize, chunk: usize) -> u64 {
        let row = |state: &StateSize| match state.mlx_attention {
            Some(attention) => {
                let keys =
                    state.window().map_or(len, |window| len.min(chunk.saturating_add(window)));
                attention.stored_bytes().saturating_mul(keys as u64 * SCORE_COPIES)
            }
            None if state.unrolls => state.fixed_bytes.saturating_mul(UNROLLED_COPIES),
            None => state.fixed_bytes.saturating_mul(2) / TOKENS_TO_A_STATE,
        };
        self.states.iter().map(row).chain(self.streamed_row_bytes).fold(0, u64::max)
    }

    /// Whether some state cannot rewind far, and so needs snapshots to be reused.
    pub(crate) fn needs_snapshots(&self) -> bool {
        self.states.iter().any(StateSize::needs_snapshots)
    }

    /// The cache that `tokens` tokens need, not counting room allocated ahead.
    pub fn cache_bytes(&self, tokens: usize) -> u64 {
        self.allocated_bytes(tokens, |_| 0)
    }

    /// The cache for `capacity` tokens, where a window of `w` tokens has `room(w)` more.
    pub(crate) fn allocated_bytes(&self, capacity: usize, room: impl Fn(usize) -> usize) -> u64 {
        self.states.iter().map(|state| state.bytes(capacity, &room)).fold(0, u64::saturating_add)
    }

    /// The memory of a snapshot at `len` tokens, whose windows have `room` more.
    pub(crate) fn snapshot_bytes(&self, len: usize, room: usize) -> u64 {
        let states = self.states.iter().filter(|state| state.needs_snapshots());
        states.map(|state| state.bytes(len, |_| room)).sum()
    }

    pub(crate) fn knows_its_states(&self) -> bool {
        !self.states.is_empty()
    }

    /// Whether sequences should share slabs, and so the launches of their attention.
    pub(crate) fn uses_slabs(&self) -> bool {
        self.states.iter().any(|state| state.mlx_attention.is_some())
    }

    /// The most draft tokens that one pass verifies with fused attention, in the layers that have it.
    pub(crate) fn fused_draft_tokens(&self) -> usize {
        let layers = self.states.iter().filter_map(|state| state.mlx_attention);
        let queries = layers.map(|layer| layer.fused.up_to_queries.unwrap_or(MAX_VERIFIED));
        queries.min().map_or(usize::MAX, |queries| queries - 1)
    }

    /// `chunk`, or fewer tokens if their attention after `cached` others would store too many scores,
    /// or take too long. A chunk `is_masked` if it has an image whose tokens see each other.
    pub(crate) fn affordable_chunk(&self, chunk: usize, cached: usize, is_masked: bool) -> usize {
        let in_layer = |state: &StateSize| {
            let layer = state.mlx_attention?;
            let before = state.window().map_or(cached, |window| cached.min(window));
            let keys = before.saturating_add(chunk) as u64;
            let within = |most: u64, each: u64| most.checked_div(each.saturating_mul(keys));
            let from =
                if is_masked { layer.fused.from_masked_chunk } else { layer.fused.from_chunk };
            match from.filter(|&from| from <= chunk) {
                // The kernels that want long chunks work in blocks, or on the quickest chips.
                Some(from) => {
                    Some(within(MAX_FUSED_OPERATIONS, layer.pair_operations)?.max(from as u64))
                }
                None => within(MAX_SCORE_BYTES, layer.score_bytes),
            }
        };
        match self.states.iter().filter_map(in_layer).min().map(|most| MIN_CHUNK.max(most as usize))
        {
            // A shorter chunk may be too short for another layer's fused kernel.
            Some(most) if most < chunk => self.affordable_chunk(most, cached, is_masked),
            _ => chunk,
        }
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

    /// How many tokens can follow `len` before LongRoPE changes its table.
    pub(crate) fn room_in_rope_table(&self, len: usize) -> usize {
        self.rope_switch.and_then(|limit| limit.checked_sub(len)).unwrap_or(usize::MAX)
    }

    pub(crate) fn needs_long_rope(&self, len: usize) -> bool {
        self.rope_switch.is_some_and(|limit| len > limit)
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
