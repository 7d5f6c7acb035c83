//! Self-attention over whole texts.

use mlx_rs::Array;

use super::EncoderPattern;
use super::grouping::Grouping;
use crate::backend::ops::{select_rows, split_heads};
use crate::backend::{AttentionOptions, Kernels, Positions};
use crate::layers::attention::AttentionSpec;
use crate::layers::basic::{FusedLinear, Linear, Norm, UnloadedLinear, normed_heads};
use crate::lora::NO_LORA;
use crate::{Result, Weights};

/// An encoder layer's attention. It uses only the shapes, the scale, the biases and the RoPE of its
/// spec.
pub struct EncoderAttention {
    pub(super) spec: AttentionSpec,
    pub(super) pattern: EncoderPattern,
    /// Queries, keys and values.
    projections: FusedLinear,
    /// The norm of each query head, and that of each key head.
    head_norms: Option<[Norm; 2]>,
    output: Linear,
    kernels: &'static dyn Kernels,
}

/// A layer's input rows and output rows.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub positions: &'a Positions,
    /// The output rows and their positions, if those are fewer than the input rows.
    pub outputs: Option<(&'a [i32], &'a Positions)>,
    pub grouping: &'a Grouping,
}

impl EncoderAttention {
    /// Loads `q_proj`, `k_proj`, `v_proj` and `o_proj`.
    pub fn load(spec: &AttentionSpec, pattern: EncoderPattern, weights: &Weights) -> Result<Self> {
        let queries = spec.heads * spec.head_dim;
        let keys = spec.kv_heads * spec.head_dim;
        let find = |name, outputs| {
            UnloadedLinear::find(&weights.at(name), spec.width, outputs, spec.qkv_bias)
        };
        let parts = [find("q_proj", queries)?, find("k_proj", keys)?, find("v_proj", keys)?];
        Ok(Self {
            spec: spec.clone(),
            pattern,
            projections: FusedLinear::join(parts, weights)?,
            head_norms: None,
            output: Linear::load(&weights.at("o_proj"), queries, spec.width, spec.output_bias)?,
            kernels: weights.kernels(),
        })
    }

    /// Normalises each query head and each key head before RoPE.
    pub fn with_head_norms(self, queries: Norm, keys: Norm) -> Self {
        Self { head_norms: Some([queries, keys]), ..self }
    }

    pub(super) fn forward(&self, x: &Array, rows: Rows) -> Result<Array> {
        let parts = &self.projections.parts;
        let [queries, keys, values] = match rows.outputs {
            None if self.head_norms.is_some() => {
                self.projections.apply_unsliced(x, NO_LORA, self.kernels)?
            }
            None => self.projections.apply(|linear| linear.forward(x, NO_LORA))?,
            Some((outputs, _)) => [
                parts[0].forward(&select_rows(x, 1, outputs)?, NO_LORA)?,
                parts[1].forward(x, NO_LORA)?,
                parts[2].forward(x, NO_LORA)?,
            ],
        };
        let norm = |index: usize| self.head_norms.as_ref().map(|norms| &norms[index]);
        let mut queries = normed_heads(&queries, self.spec.heads, norm(0))?;
        let mut keys = normed_heads(&keys, self.spec.kv_heads, norm(1))?;
        let values = split_heads(&values, self.spec.kv_heads)?;
        if let Some(rope) = &self.spec.rope {
            queries =
                rope.at(&queries, rows.outputs.map_or(rows.positions, |(_, positions)| positions))?;
            keys = rope.at(&keys, rows.positions)?;
        }
        let options = AttentionOptions::scaled(self.spec.scale);
        let mixed = rows.grouping.attend([&queries, &keys, &values], &options, self.kernels)?;
        self.output.forward(&mixed, NO_LORA)
    }
}
