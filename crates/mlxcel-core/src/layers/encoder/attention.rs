//! Self-attention over whole texts.

use mlx_rs::Array;

use super::EncoderPattern;
use super::grouping::Grouping;
use crate::backend::ops::{join, select_rows};
use crate::backend::{AttentionOptions, Kernels, Positions};
use crate::layers::attention::{AttentionSpec, load_projections};
use crate::layers::basic::{FusedLinear, Linear, Norm, normed_heads};
use crate::lora::NO_LORA;
use crate::{Result, Weights};

/// An encoder layer's attention. It uses only the shapes, the scale, the biases and the RoPE of its
/// spec.
pub struct EncoderAttention {
    pub(super) spec: AttentionSpec,
    pub(super) pattern: EncoderPattern,
    /// Queries, keys and values.
    projections: FusedLinear,
    /// The norm of each query head, of each key head and of each value head.
    norms: [Option<Norm>; 3],
    options: AttentionOptions,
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
    /// The keys and values of the tokens that come before every text.
    pub prefix: Option<&'a [Array; 2]>,
}

impl EncoderAttention {
    /// Loads `q_proj`, `k_proj` and `v_proj`, or a fused `qkv_proj`, and `o_proj`.
    pub fn load(spec: &AttentionSpec, pattern: EncoderPattern, weights: &Weights) -> Result<Self> {
        let queries = spec.heads * spec.head_dim;
        Ok(Self {
            spec: spec.clone(),
            pattern,
            projections: load_projections(spec, weights)?,
            norms: [None, None, None],
            options: AttentionOptions::scaled(spec.scale),
            output: Linear::load(&weights.at("o_proj"), queries, spec.width, spec.output_bias)?,
            kernels: weights.kernels(),
        })
    }

    /// Normalises each query head and each key head before RoPE.
    pub fn with_head_norms(mut self, queries: Norm, keys: Norm) -> Self {
        [self.norms[0], self.norms[1]] = [Some(queries), Some(keys)];
        self
    }

    /// Normalises each value head.
    pub fn with_value_norm(mut self, norm: Norm) -> Self {
        self.norms[2] = Some(norm);
        self
    }

    /// Adds a bias to each score. `table`, `[H, 2R + 1]`, has it for the keys from `R` tokens before the
    /// query to `R` after it. No text may then have more than `R + 1` tokens.
    pub fn with_distance_bias(mut self, table: Array) -> Self {
        self.options.distance_bias = Some(table);
        self
    }

    pub(super) fn has_distance_bias(&self) -> bool {
        self.options.distance_bias.is_some()
    }

    /// Also returns the keys and the values of the input rows.
    pub(super) fn forward(&self, x: &Array, rows: Rows) -> Result<(Array, [Array; 2])> {
        let parts = &self.projections.parts;
        let [queries, keys, values] = match rows.outputs {
            None if self.norms[0].is_some() => {
                self.projections.apply_unsliced(x, NO_LORA, self.kernels)?
            }
            None => self.projections.apply(|linear| linear.forward(x, NO_LORA))?,
            Some((outputs, _)) => [
                parts[0].forward(&select_rows(x, 1, outputs)?, NO_LORA)?,
                parts[1].forward(x, NO_LORA)?,
                parts[2].forward(x, NO_LORA)?,
            ],
        };
        let mut queries = normed_heads(&queries, self.spec.heads, self.norms[0].as_ref())?;
        let mut keys = normed_heads(&keys, self.spec.kv_heads, self.norms[1].as_ref())?;
        let values = normed_heads(&values, self.spec.kv_heads, self.norms[2].as_ref())?;
        if let Some(rope) = &self.spec.rope {
            queries =
                rope.at(&queries, rows.outputs.map_or(rows.positions, |(_, positions)| positions))?;
            keys = rope.at(&keys, rows.positions)?;
        }
        let own = [keys, values];
        let [keys, values] = [0, 1].map(|side| match rows.prefix {
            Some(prefix) => join(&[prefix[side].clone(), own[side].clone()], 2),
            None => Ok(own[side].clone()),
        });
        let mixed =
            rows.grouping.attend([&queries, &keys?, &values?], &self.options, self.kernels)?;
        Ok((self.output.forward(&mixed, NO_LORA)?, own))
    }
}
