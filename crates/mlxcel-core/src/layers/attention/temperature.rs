//! A factor on the queries that grows with their position.

use mlx_rs::Array;

use super::RopeSpec;
use crate::Result;
use crate::backend::ops::cast;

/// Attention temperature tuning, as in Llama 4: a query is multiplied by
/// `1 + strength · ln(1 + ⌊(position + offset) / period⌋)`.
#[derive(Clone, Copy)]
pub struct Temperature {
    /// The number of positions between two rises of the factor.
    pub period: f32,
    /// The weight of the logarithm.
    pub strength: f32,
    /// Added to each position.
    pub offset: i32,
}

impl Temperature {
    /// The tuning that Mistral's configs state among their RoPE settings, if `rope` has one.
    pub fn of(rope: &RopeSpec) -> Result<Option<Self>> {
        let Some(strength) = rope.parameters.optional("llama_4_scaling_beta")? else {
            return Ok(None);
        };
        let period = rope.parameters.length("original_max_position_embeddings")? as f32;
        Ok(Some(Self { period, strength, offset: 0 }))
    }

    /// Multiplies each of `queries`, `[B, H, L, D]`, by the factor of its position.
    pub(super) fn apply(self, queries: &Array, positions: &[i32]) -> Result<Array> {
        let gains: Vec<f32> = positions.iter().map(|&position| self.gain(position)).collect();
        if gains.iter().all(|&gain| gain == 1.0) {
            return Ok(queries.clone());
        }
        let gains = Array::from_slice(&gains, &[queries.dim(2), 1]);
        Ok(queries.multiply(cast(&gains, queries.dtype())?)?)
    }

    fn gain(self, position: i32) -> f32 {
        ((position + self.offset) as f32 / self.period).floor().ln_1p() * self.strength + 1.0
    }
}
