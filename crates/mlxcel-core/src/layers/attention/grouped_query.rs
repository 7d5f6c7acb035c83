//! Grouped-query attention.

use mlx_rs::Array;

use super::kv_format::KvFormat;
use super::qkv::{Heads, Qkv, QueryKeyNorms};
use super::{AttentionSpec, Indexer, Rope};
use crate::backend::{AttentionOptions, FusedAttention};
use crate::layers::basic::{Layer, Linear, Norm, normed, normed_heads};
use crate::step::{Reach, Side, View};
use crate::{Result, StateSize, Step, Weights};

/// Grouped-query attention with a KV cache.
pub struct Attention {
    spec: AttentionSpec,
    qkv: Qkv,
    reader: KvReader,
    output: Linear,
    indexer: Option<Indexer>,
    state: StateSize,
}

impl Attention {
    /// Loads `q_proj`, `k_proj` and `v_proj`, or a fused `qkv_proj`, and `o_proj`.
    pub fn load(spec: &AttentionSpec, weights: &Weights) -> Result<Self> {
        let entry_bytes = KvFormat::new(spec.head_dim, weights).entry_bytes;
        let state = StateSize {
            bytes_per_token: 2 * spec.kv_heads as u64 * entry_bytes,
            pattern: spec.pattern,
            fixed_bytes: 0,
            unrolls: false,
            rope_switch: spec.rope.as_ref().and_then(Rope::switch),
            mlx_attention: weights.kernels().is_mlx().then(|| spec.on_metal(weights)),
        };
        Ok(Self {
            spec: spec.clone(),
            qkv: Qkv::load(spec, weights)?,
            reader: KvReader::new(spec, None, weights),
            output: load_output(spec, weights)?,
            indexer: None,
            state,
        })
    }

    /// Normalises each query head and each key head before RoPE.
    pub fn with_head_norms(mut self, queries: Norm, keys: Norm) -> Self {
        self.qkv.norms = Some(QueryKeyNorms::EachHead { queries, keys });
        self
    }

    /// Normalises all of a token's query heads as one vector, and all of its key heads as another.
    pub fn with_norms_over_all_heads(mut self, queries: Norm, keys: Norm) -> Self {
        self.qkv.norms = Some(QueryKeyNorms::AllHeads { queries, keys });
        self
    }

    /// Normalises each value head.
    pub fn with_value_norm(mut self, norm: Norm) -> Self {
        self.qkv.value_norm = Some(norm);
        self
    }

    /// Adds attention sinks, `[H]`: a score for each head that takes part in its softmax and has no
    /// value.
    pub fn with_sinks(mut self, sinks: Array) -> Self {
        self.reader.options.sinks = Some(sinks);
        self
    }

    /// Lets each query see only the keys that `indexer` chooses.
    pub fn with_indexer(mut self, indexer: Indexer) -> Self {
        // Metal's kernels take no mask for every shape that they take without one.
        if let Some(attention) = &mut self.state.mlx_attention {
            attention.fused = FusedAttention {
                up_to_queries: attention.fused.up_to_queries,
                ..FusedAttention::default()
            };
        }
        Self { indexer: Some(indexer), ..self }
    }

    /// Lets each of a sequence's rows in a pass see all the others, and the window of the first.
    pub fn within_blocks(mut self) -> Self {
        self.reader.view.reach = Reach::Block;
        self
    }

    /// Appends the keys and values of `x` to the KV cache, and attends to nothing.
    pub(crate) fn append_kv(&self, x: &Array, step: &mut Step) -> Result<()> {
        let Heads { keys, values, .. } = self.qkv.forward_apart(x, step)?;
        self.append(keys, values, step)
    }

    fn append(&self, keys: Array, values: Array, step: &mut Step) -> Result<()> {
        let format = self.reader.format;
        let entries = [format.encode(&keys)?, format.encode(&values)?].concat();
        step.append_kv(&entries, self.spec.pattern, format.kernels)
    }

    /// Attention over `norm(x)`, before the output projection.
    fn attend(&self, x: &Array, norm: Option<&Norm>, step: &mut Step) -> Result<Array> {
        let Heads { mut queries, keys, values, gate } = self.qkv.forward(x, norm, step)?;
        if let Some(temperature) = self.spec.temperature {
            queries = temperature.apply(&queries, &step.positions_of(Side::Output).values)?;
        }
        self.append(keys, values, step)?;
        let mut chosen = None;
        if let Some(indexer) = &self.indexer {
            let x = normed(x, norm)?;
            chosen = indexer.choose_tokens(1, &x, &step.output_rows(&x)?, step)?;
            queries = indexer.after_writing(1, &queries, step)?;
        }
        let attended = self.reader.attend(&queries, chosen.as_ref(), step)?;
        match self.spec.output_gate.zip(gate) {
            Some((gate, logits)) => gate.apply(&attended, &logits, self.reader.format.kernels),
            None => Ok(attended),
        }
    }
}

impl Layer for Attention {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        self.output.forward(&self.attend(x, None, step)?, &step.lora())
    }

    fn forward_residual(
        &self,
        x: &Array,
        norm: &Norm,
        residual: &Array,
        step: &mut Step,
    ) -> Result<Array> {
        self.output.forward_onto(&self.attend(x, Some(norm), step)?, Some(residual), &step.lora())
    }

    fn states(&self) -> Vec<StateSize> {
        [self.state].into_iter().chain(self.indexer.iter().flat_map(Indexer::states)).collect()
    }
}

/// Attention to the keys and values of an earlier block (KV sharing).
///
/// It has no state, so after the last block that writes state it runs only for the wanted rows.
pub struct SharedAttention {
    query: Linear,
    norm: Norm,
    rope: Option<Rope>,
    heads: i32,
    reader: KvReader,
    output: Linear,
}

impl SharedAttention {
    /// `source` is the index of the block whose keys and values are shared, and `spec` is that
    /// block's spec. `norm` is for each query head.
    pub fn load(
        spec: &AttentionSpec,
        source: usize,
        norm: Norm,
        weights: &Weights,
    ) -> Result<Self> {
        let queries = spec.heads * spec.head_dim;
        Ok(Self {
            query: Linear::load(&weights.at("q_proj"), spec.width, queries, spec.qkv_bias)?,
            norm,
            rope: spec.rope.clone(),
            heads: spec.heads,
            reader: KvReader::new(spec, Some(source), weights),
            output: load_output(spec, weights)?,
        })
    }

    /// For an assistant's layer, whose source is in the target model. The source has no keys yet
    /// for the queries' own tokens.
    pub fn ahead_of_source(mut self) -> Self {
        self.reader.view.reach = Reach::Previous;
        self
    }
}

impl Layer for SharedAttention {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let mut queries =
            normed_heads(&self.query.forward(x, &step.lora())?, self.heads, Some(&self.norm))?;
        if let Some(rope) = &self.rope {
            queries = rope.forward(&queries, step, Side::Output)?;
        }
        self.output.forward(&self.reader.attend(&queries, None, step)?, &step.lora())
    }

    fn source(&self) -> Option<usize> {
        self.reader.view.source
    }
}

fn load_output(spec: &AttentionSpec, weights: &Weights) -> Result<Linear> {
    Linear::load(&weights.at("o_proj"), spec.heads * spec.head_dim, spec.width, spec.output_bias)
}

/// Attends to the KV cache, whether that is quantised or not.
struct KvReader {
    view: View<'static>,
    options: AttentionOptions,
    format: KvFormat,
}

impl KvReader {
    fn new(spec: &AttentionSpec, source: Option<usize>, weights: &Weights) -> Self {
        let takes_whole_buffers = !weights.kernels().is_mlx();
        Self {
            view: View { source, images: spec.image_sight, takes_whole_buffers, ..View::default() },
            options: AttentionOptions {
                soft_cap: spec.soft_cap,
                ..AttentionOptions::scaled(spec.scale)
            },
            format: KvFormat::new(spec.head_dim, weights),
        }
    }

    fn attend(&self, queries: &Array, chosen: Option<&Array>, step: &mut Step) -> Result<Array> {
        step.attend_to(View { chosen, ..self.view }, queries, &|queries, kv, visible| {
            self.format.attend(queries, kv.split_at(kv.len() / 2).into(), &self.options, visible)
        })
    }
}
