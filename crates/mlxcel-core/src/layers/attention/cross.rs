//! Attention to the output of an encoder.

use mlx_rs::{Array, Dtype, ops};

use super::AttentionSpec;
use super::qkv::find_keys;
use crate::backend::ops::{cast, narrow, scale, split_heads};
use crate::backend::{AttentionOptions, Kernels, Matrix, Visible};
use crate::cache::TIME;
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, UnloadedLinear, bytes_per_value};
use crate::lora::NO_LORA;
use crate::{CrossKv, Result, Step, Weights};

/// A decoder's attention to the [`CrossKv`] of each sequence.
///
/// It has no state, so after the last block that writes state it runs only for the wanted rows.
pub struct CrossAttention {
    /// Its place among the layers of a [`CrossKv`].
    index: usize,
    heads: i32,
    query: Linear,
    output: Linear,
    options: AttentionOptions,
    kernels: &'static dyn Kernels,
}

impl CrossAttention {
    /// Loads `q_proj` and `o_proj` of the layer that [`CrossProjections::push`] gave this `index`.
    pub fn load(spec: &AttentionSpec, index: usize, weights: &Weights) -> Result<Self> {
        let queries = spec.heads * spec.head_dim;
        Ok(Self {
            index,
            heads: spec.heads,
            query: Linear::load(&weights.at("q_proj"), spec.width, queries, spec.qkv_bias)?,
            output: Linear::load(&weights.at("o_proj"), queries, spec.width, spec.output_bias)?,
            options: AttentionOptions::scaled(spec.scale),
            kernels: weights.kernels(),
        })
    }

    fn attend(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let queries = split_heads(&self.query.forward(x, &step.lora())?, self.heads)?;
        step.attend_across(&queries, |queries, cross_kv| {
            let kv = cross_kv.layers[self.index].clone().map(Matrix::dense);
            let all = vec![0..kv[0].values.dim(TIME); queries.dim(TIME) as usize];
            self.kernels.attention(queries, &kv, &self.options, Visible::Ranges(&all, 0))
        })
    }
}

impl Layer for CrossAttention {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.output.forward(&self.attend(x, step)?, &step.lora())
    }

    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        let attended = self.attend(&norm.forward(x)?, step)?;
        self.output.forward_onto(&attended, Some(residual), &step.lora())
    }
}

/// The key and value projections of every [`CrossAttention`] of a decoder.
pub struct CrossProjections {
    spec: AttentionSpec,
    layers: Vec<FusedLinear>,
    dtype: Dtype,
    kernels: &'static dyn Kernels,
}

impl CrossProjections {
    /// No layers yet. Each will have this `spec`.
    pub fn new(spec: &AttentionSpec, weights: &Weights) -> Self {
        let (dtype, kernels) = (weights.kv_dtype(), weights.kernels());
        Self { spec: spec.clone(), layers: Vec::new(), dtype, kernels }
    }

    /// Loads the next layer's `k_proj` and `v_proj`, and returns that layer's index.
    pub fn push(&mut self, weights: &Weights) -> Result<usize> {
        let AttentionSpec { width, kv_heads, head_dim, qkv_bias, .. } = self.spec;
        let keys = find_keys(&self.spec, weights)?;
        let values =
            UnloadedLinear::find(&weights.at("v_proj"), width, kv_heads * head_dim, qkv_bias)?;
        self.layers.push(FusedLinear::join([keys, values], weights)?);
        Ok(self.layers.len() - 1)
    }

    /// The memory of a [`CrossKv`] for so many `rows` of the encoder's output.
    pub fn bytes(&self, rows: usize) -> u64 {
        let values = 2 * self.spec.kv_heads as u64 * self.spec.head_dim as u64;
        values * bytes_per_value(self.dtype) * self.layers.len() as u64 * rows as u64
    }

    /// The keys and values for an encoder's output, `[1, S, D]`. They are still to be evaluated.
    pub fn forward(&self, encoded: &Array) -> Result<CrossKv> {
        // Each head is read again for every token, so it gets memory of its own.
        let by_head = |x: Array| -> Result<Array> {
            let heads = split_heads(&x, self.spec.kv_heads)?;
            Ok(self.kernels.cast(&heads, self.dtype)?.contiguous()?)
        };
        let of_layer = |layer: &FusedLinear| {
            let [keys, values] = layer.apply(|linear| linear.forward(encoded, NO_LORA))?;
            Ok([by_head(keys)?, by_head(values)?])
        };
        Ok(CrossKv::new(self.layers.iter().map(of_layer).collect::<Result<_>>()?))
    }

    /// How much each of the `queries` of a layer, `[1, H, L, D]`, attends to each key with one `head`:
    /// `[L, S]` in `f32`.
    pub fn attention_weights(
        &self,
        cross_kv: &CrossKv,
        queries: &Array,
        [layer, head]: [usize; 2],
    ) -> Result<Array> {
        let of_head = |x: &Array| {
            let head = narrow(x, 1, head as i32..head as i32 + 1)?.squeeze_axes(&[0, 1])?;
            cast(&head, Dtype::Float32)
        };
        let queries = scale(&of_head(queries)?, self.spec.scale)?;
        let scores = queries.matmul(of_head(&cross_kv.layers[layer][0])?.t())?;
        Ok(ops::softmax_axis(scores, -1, true)?)
    }
}
