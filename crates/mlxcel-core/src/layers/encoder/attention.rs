//! Self-attention over whole texts.

use mlx_rs::Array;

use super::Sight;
use super::grouping::Grouping;
use crate::backend::ops::{select_rows, split_heads};
use crate::backend::{AttentionOptions, Kernels, Positions};
use crate::layers::attention::AttentionSpec;
use crate::layers::basic::{Fused, Linear, Norm, UnreadLinear};
use crate::lora::NO_LORA;
use crate::{Result, Weights};

/// One layer's attention. Of its spec it takes the shapes, the scale, the biases and the RoPE.
pub struct EncoderAttention {
    pub(super) spec: AttentionSpec,
    pub(super) sight: Sight,
    /// Queries, keys and values.
    projections: Fused,
    /// For each head of queries, and of keys.
    head_norms: Option<[Norm; 2]>,
    output: Linear,
    kernels: &'static dyn Kernels,
}

/// The rows that a layer takes, and those that it yields.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub positions: &'a Positions,
    /// The rows that it yields and their positions, unless that is all of them.
    pub yielded: Option<(&'a [i32], &'a Positions)>,
    pub grouping: &'a Grouping,
}

impl EncoderAttention {
    pub fn load(spec: &AttentionSpec, sight: Sight, weights: &Weights) -> Result<Self> {
        let queries = spec.heads * spec.head_dim;
        let keys = spec.kv_heads * spec.head_dim;
        let take = |name, outputs| {
            UnreadLinear::take(&weights.at(name), spec.width, outputs, spec.qkv_bias)
        };
        let parts = [take("q_proj", queries)?, take("k_proj", keys)?, take("v_proj", keys)?];
        Ok(Self {
            spec: spec.clone(),
            sight,
            projections: Fused::join(parts, weights)?,
            head_norms: None,
            output: Linear::load(&weights.at("o_proj"), queries, spec.width, spec.output_bias)?,
            kernels: weights.kernels(),
        })
    }

    pub fn with_head_norms(self, queries: Norm, keys: Norm) -> Self {
        Self { head_norms: Some([queries, keys]), ..self }
    }

    pub(super) fn forward(&self, x: &Array, rows: Rows) -> Result<Array> {
        let parts = &self.projections.parts;
        let [queries, keys, values] = match rows.yielded {
            None => self.projections.apply(|linear| linear.forward(x, NO_LORA))?,
            Some((yielded, _)) => [
                parts[0].forward(&select_rows(x, 1, yielded)?, NO_LORA)?,
                parts[1].forward(x, NO_LORA)?,
                parts[2].forward(x, NO_LORA)?,
            ],
        };
        let mut queries = split_heads(&queries, self.spec.heads)?;
        let mut keys = split_heads(&keys, self.spec.kv_heads)?;
        let values = split_heads(&values, self.spec.kv_heads)?;
        if let Some([of_queries, of_keys]) = &self.head_norms {
            queries = of_queries.forward(&queries)?;
            keys = of_keys.forward(&keys)?;
        }
        if let Some(rope) = &self.spec.rope {
            queries = rope.at(&queries, rows.yielded.map_or(rows.positions, |(_, own)| own))?;
            keys = rope.at(&keys, rows.positions)?;
        }
        let options = AttentionOptions::scaled(self.spec.scale);
        let mixed = rows.grouping.attend([&queries, &keys, &values], &options, self.kernels)?;
        self.output.forward(&mixed, NO_LORA)
    }
}
