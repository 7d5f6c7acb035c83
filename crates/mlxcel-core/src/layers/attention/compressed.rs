//! DeepSeek V4's attention: one head that is both key and value, over a short window and pools of all before.

use mlx_rs::{Array, Dtype, ops};

use super::indexer::without_gaps;
use super::kv_format::KvFormat;
use super::pool::KeyPool;
use super::{Indexer, Rope};
use crate::backend::ops::{cast, gather_entries, join, merge_heads, narrow, split_heads};
use crate::backend::{AttentionOptions, Visible};
use crate::cache::{AttentionPattern, MlxAttention, TIME};
use crate::layers::basic::{Layer, Linear, Norm, bytes_per_value, normed_heads};
use crate::lora::{Origin, TargetKind};
use crate::step::{Readers, Side, View};
use crate::{Config, Result, StateSize, Step, Weights};

/// The index of the pools among the layer's states. The window comes before them.
const POOLS: usize = 1;

/// What a layer sees beyond its window.
#[derive(Clone, Copy)]
pub enum Compression {
    /// Nothing.
    None,
    /// Every pool of this many tokens.
    Dense(i32),
    /// The overlapping pools of this many tokens that an indexer chooses.
    Indexed(i32),
}

/// Attention to a sliding window and to pooled keys.
pub struct CompressedAttention {
    query_compression: Linear,
    query_compression_norm: Norm,
    query: Linear,
    query_norm: Norm,
    key: Linear,
    key_norm: Norm,
    rope: Rope,
    /// Keys are also values, so the output has their rotation, which this takes back.
    reverse_rope: Rope,
    pool: Option<KeyPool>,
    indexer: Option<Indexer>,
    /// A matrix for each group of heads.
    group_output: Linear,
    output: Linear,
    heads: i32,
    groups: i32,
    window: i32,
    options: AttentionOptions,
    format: KvFormat,
    /// The memory of one query's scores for one key.
    score_bytes: u64,
}

impl CompressedAttention {
    /// Loads the layer under `weights`. `rope` is for the last features of a head.
    pub fn load(
        config: &Config,
        weights: &Weights,
        rope: &Rope,
        compression: Compression,
    ) -> Result<Self> {
        let (width, rank) = (config.size("hidden_size")?, config.size("q_lora_rank")?);
        let (heads, head_dim) = (config.count("num_attention_heads")?, config.count("head_dim")?);
        let (groups, group_rank) = (config.count("o_groups")?, config.count("o_lora_rank")?);
        if heads * head_dim % groups != 0 {
            return Err(config.invalid("o_groups", "does not divide the features of all heads"));
        }
        let epsilon = config.positive("rms_norm_eps")?;
        let linear =
            |name: &str, inputs, outputs| Linear::load(&weights.at(name), inputs, outputs, false);
        let head_rope = rope.at_end_of(head_dim)?;
        let pool = |size, overlaps| {
            KeyPool::compressor(
                [width, head_dim, size],
                overlaps,
                head_rope.clone(),
                epsilon,
                &weights.at("compressor"),
            )
        };
        let (pool, indexer) = match compression {
            Compression::None => (None, None),
            Compression::Dense(size) => (Some(pool(size, false)?), None),
            Compression::Indexed(size) => (
                Some(pool(size, true)?),
                Some(Indexer::load_deepseek(config, &weights.at("indexer"), rope, size)?),
            ),
        };
        let sinks =
            cast(&weights.tensor_as("attn_sink", &[heads], Dtype::Float32)?, weights.dtype())?;
        Ok(Self {
            query_compression: linear("wq_a", width, rank)?,
            query_compression_norm: Norm::rms(&weights.at("q_norm"), rank, epsilon)?,
            query: linear("wq_b", rank, heads * head_dim)?,
            query_norm: Norm::weightless(weights, epsilon),
            key: linear("wkv", width, head_dim)?,
            key_norm: Norm::rms(&weights.at("kv_norm"), head_dim, epsilon)?,
            reverse_rope: head_rope.reversed(),
            rope: head_rope,
            pool,
            indexer,
            group_output: load_groups(
                &weights.at("wo_a"),
                [groups, group_rank, heads * head_dim / groups],
            )?,
            output: linear("wo_b", groups * group_rank, width)?,
            heads,
            groups,
            window: config.size("sliding_window")?,
            options: AttentionOptions {
                sinks: Some(sinks),
                ..AttentionOptions::scaled((head_dim as f32).powf(-0.5))
            },
            format: KvFormat::new(head_dim, weights),
            score_bytes: heads as u64 * bytes_per_value(weights.dtype()),
        })
    }

    /// Attends some sequences' `queries` to their pools of `size` tokens, all or the `chosen`, and to their
    /// windows.
    fn attend(
        &self,
        readers: &Readers,
        queries: &Array,
        chosen: Option<&Array>,
        size: i32,
    ) -> Result<Array> {
        let Readers { cells, .. } = readers;
        let (queries, window) = (cells.heads(queries)?, readers.entries(0)?);
        let counts = Vec::from_iter(cells.positions.iter().map(|position| (position + 1) / size));
        let most = counts.iter().copied().max().unwrap_or(0);
        let chosen = chosen
            .filter(|chosen| chosen.dim(2) < most)
            .map(|chosen| cells.rows(chosen))
            .transpose()?;
        let by_cell = |columns: Vec<i32>| {
            let shape = [
                counts.len() as i32 / cells.depth,
                cells.depth,
                (columns.len() / counts.len()) as i32,
            ];
            ops::broadcast_to(
                Array::from_slice(&columns, &shape),
                &[queries.dim(0), shape[1], shape[2]],
            )
        };
        // Each query has `each` places for its pools, the first of which is at `stride` times its own index.
        let listed = |each: i32, stride: i32| {
            let of_cell =
                move |(cell, &count): (i32, &i32)| {
                    (0..each).map(move |place| {
                        if place < count { cell % cells.depth * stride + place } else { -1 }
                    })
                };
            by_cell((0..).zip(&counts).flat_map(of_cell).collect())
        };
        let mut pools = readers.entries(POOLS)?.buffers;
        let pool_columns = match chosen {
            // Copying the window beside all the pools would cost more than copying these.
            Some(chosen) if i64::from(cells.depth) * i64::from(chosen.dim(2)) < most.into() => {
                let copied = pools.iter().map(|all| gather_entries(all, &chosen.flatten(1, 2)?));
                pools = copied.collect::<Result<_>>()?;
                listed(chosen.dim(2), chosen.dim(2))?
            }
            Some(chosen) => without_gaps(chosen, counts.iter().copied())?,
            None => {
                pools = pools
                    .iter()
                    .map(|all| narrow(all, TIME, 0..most.max(1)))
                    .collect::<Result<_>>()?;
                listed(most.max(1), 0)?
            }
        };
        let (first, window) = (pools[0].dim(TIME), &window);
        let reach = self.window.min(window.buffers[0].dim(TIME));
        let recent = |&position: &i32| {
            (position + 1 - reach..=position)
                .map(move |token| if token < 0 { -1 } else { first + window.column(token) })
        };
        let columns =
            join(&[pool_columns, by_cell(cells.positions.iter().flat_map(recent).collect())?], 2)?;
        let both = pools
            .into_iter()
            .zip(&window.buffers)
            .map(|(pools, recent)| join(&[pools, recent.clone()], TIME));
        let both = both.collect::<Result<Vec<_>>>()?;
        self.format.attend(&queries, [&both, &both], &self.options, Visible::Chosen(&columns))
    }
}

/// A stack of matrices of this `shape`, which originals store as one.
fn load_groups(weights: &Weights, shape @ [groups, outputs, inputs]: [i32; 3]) -> Result<Linear> {
    let matrix = weights.locate(|| match weights.shape_of("weight") {
        Some(stored) if stored.len() == 3 => weights.matrix(&shape),
        _ => weights
            .matrix(&[groups * outputs, inputs])?
            .map(|array| Ok(array.reshape(&[groups, outputs, -1])?)),
    })?;
    let origin = Origin::new(
        weights.path(),
        TargetKind::LatentValues { heads: groups },
        inputs,
        groups * outputs,
    );
    Ok(Linear::new(weights.arrange(matrix)?, None, origin, weights))
}

impl Layer for CompressedAttention {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let lora = &step.lora();
        let query_input = self.query_compression.forward(&step.output_rows(x)?, lora)?;
        let query_input = self.query_compression_norm.forward(&query_input)?;
        let queries = normed_heads(
            &self.query.forward(&query_input, lora)?,
            self.heads,
            Some(&self.query_norm),
        )?;
        let queries = self.rope.forward(&queries, step, Side::Output)?;
        let keys = self.key_norm.forward(&self.key.forward(x, lora)?)?.expand_dims(1)?;
        let entries = self.format.encode(&self.rope.forward(&keys, step, Side::Input)?)?;
        step.append_kv(&entries, AttentionPattern::Window(self.window), self.format.kernels)?;

        let attended = match &self.pool {
            None => step.attend_to(View::default(), &queries, &|queries, entries, visible| {
                self.format.attend(queries, [entries; 2], &self.options, visible)
            })?,
            Some(pool) => {
                step.at_state(POOLS, |step| pool.append(x, step))?;
                let next_state = POOLS + pool.states(0).len();
                let chosen = self
                    .indexer
                    .as_ref()
                    .map(|indexer| indexer.choose_pools(next_state, x, &query_input, step));
                let chosen = chosen.transpose()?.flatten();
                let queries = step.after_writing(&queries, POOLS..self.states().len())?;
                step.read_caches(|readers| {
                    self.attend(readers, &queries, chosen.as_ref(), pool.size)
                })?
            }
        };
        let attended =
            self.reverse_rope.forward(&split_heads(&attended, self.heads)?, step, Side::Output)?;
        let by_group = self
            .group_output
            .forward(&split_heads(&merge_heads(&attended)?, self.groups)?, lora)?;
        self.output.forward(&merge_heads(&by_group)?, lora)
    }

    fn states(&self) -> Vec<StateSize> {
        let scores = MlxAttention { score_bytes: self.score_bytes, ..MlxAttention::default() };
        let window = StateSize {
            bytes_per_token: self.format.entry_bytes,
            pattern: AttentionPattern::Window(self.window),
            mlx_attention: self.format.kernels.is_mlx().then_some(scores),
            ..StateSize::default()
        };
        let pools = self.pool.iter().flat_map(|pool| pool.states(self.score_bytes));
        [window]
            .into_iter()
            .chain(pools)
            .chain(self.indexer.iter().flat_map(Indexer::states))
            .collect()
    }
}
