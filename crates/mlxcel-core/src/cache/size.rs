//! How much memory one layer's state takes.

use super::AttentionPattern;
use crate::backend::FusedAttention;

/// The memory that one layer keeps for a sequence.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateSize {
    pub(crate) bytes_per_token: u64,
    pub(crate) pattern: AttentionPattern,
    /// The size of recurrent state, which does not grow with the sequence.
    pub(crate) fixed_bytes: u64,
    /// Whether a pass over several tokens forms the recurrent state for each of them.
    pub(crate) unrolls: bool,
    /// The length beyond which LongRoPE rotates a sequence by its long table.
    pub(crate) rope_switch: Option<usize>,
    /// Set if the layer attends with MLX's operations.
    pub(crate) mlx_attention: Option<MlxAttention>,
}

/// What limits a layer's attention with MLX's operations.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MlxAttention {
    /// The memory of one query's scores for one key, where no fused kernel runs.
    pub score_bytes: u64,
    /// The multiplications and additions of one query with one key and its value.
    pub pair_operations: u64,
    pub fused: FusedAttention,
}

impl MlxAttention {
    /// The memory of one query's scores for one key, in a pass of any shape.
    pub fn stored_bytes(&self) -> u64 {
        if self.fused.takes_every_chunk() { 0 } else { self.score_bytes }
    }
}

impl StateSize {
    /// Recurrent state of so many bytes.
    pub(crate) fn fixed(fixed_bytes: u64) -> Self {
        Self { fixed_bytes, ..Self::default() }
    }

    /// Whether two states grow alike, and can go back to the same lengths.
    pub(crate) fn is_same_kind(&self, other: &Self) -> bool {
        self.pattern == other.pattern && self.is_recurrent() == other.is_recurrent()
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.fixed_bytes > 0
    }

    /// The most tokens that the layer attends to, if there is a limit.
    pub(crate) fn window(&self) -> Option<usize> {
        self.pattern.limit().map(|tokens| tokens as usize)
    }

    /// Whether the state cannot rewind far, and so needs snapshots to be reused.
    pub(crate) fn needs_snapshots(&self) -> bool {
        self.is_recurrent() || self.window().is_some()
    }

    /// The memory for `tokens` tokens, where a window of `w` tokens has `room(w)` more.
    pub(crate) fn bytes(&self, tokens: usize, room: impl Fn(usize) -> usize) -> u64 {
        let most = self.window().map(|window| window.saturating_add(room(window)));
        let kept = tokens.min(most.unwrap_or(tokens));
        self.bytes_per_token.saturating_mul(kept as u64).saturating_add(self.fixed_bytes)
    }
}
