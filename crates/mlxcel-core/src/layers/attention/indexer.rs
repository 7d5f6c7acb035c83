//! An indexer: a small scorer with a cache of its own, which chooses the keys that attention may see.

use mlx_rs::{Array, Dtype, ops};

use super::pool::{KeyPool, PoolGates};
use super::{AttentionSpec, Rope};
use crate::backend::ops::join;
use crate::layers::basic::{FusedLinear, Linear, Norm, normed_heads};
use crate::step::Side;
use crate::{Config, Result, StateSize, Step, Weights};

/// The epsilon of GLM's norm on the keys, whatever the config says.
const LAYER_NORM_EPSILON: f32 = 1e-6;

/// Scores pools of tokens for each query, and keeps the best. Only the order of the scores matters, so
/// their positive factors are left out.
pub struct Indexer {
    queries: Linear,
    heads: i32,
    query_norm: Option<Norm>,
    /// Gives the weight of each head's score, which is otherwise 1.
    head_weights: Option<Linear>,
    keys: KeyPool,
    /// How many pools a query sees.
    budget: i32,
}

impl Indexer {
    /// Loads Qwen4's, whose pools are means, and which rotates as `attention` does. `norm` loads a norm of a width.
    pub fn load_qwen(
        config: &Config,
        weights: &Weights,
        attention: &AttentionSpec,
        norm: impl Fn(Weights, i32) -> Result<Norm>,
    ) -> Result<Self> {
        config.only("indexer_kv_heads", 1)?;
        let weights = &weights.with_cache_bits(None);
        let (heads, width) = (config.count("indexer_n_heads")?, config.count("indexer_head_dim")?);
        let size = config.count("indexer_compress_ratio")?;
        let both = Linear::load(
            &weights.at("index_qk_proj"),
            config.size("hidden_size")?,
            (heads + 1) * width,
            false,
        )?;
        let mut parts = FusedLinear::split(both, [heads * width, width])?.parts;
        let keys = KeyPool {
            norm: Some(norm(weights.at("k_layernorm"), width)?),
            rope: attention.rope.as_ref().map(|rope| rope.for_heads_of(width)).transpose()?,
            size,
            ..KeyPool::new(parts.remove(1), width, weights)
        };
        Ok(Self {
            queries: parts.remove(0),
            heads,
            query_norm: Some(norm(weights.at("q_layernorm"), width)?),
            head_weights: None,
            keys,
            budget: pools_in(config, "indexer_budget", size)?,
        })
    }

    /// Loads GLM-5's, which scores single tokens. `rope` is its attention's.
    pub fn load_glm(config: &Config, weights: &Weights, rope: &Rope) -> Result<Self> {
        let keys = glm_keys(config, weights)?;
        let keys = KeyPool { rope: Some(rope.for_heads_of(keys.width)?), ..keys };
        Self::weighted(config, weights, keys, config.size("index_topk")?)
    }

    /// Loads GLM-5.3's, which has gated pools and no positions.
    pub fn load_glm_pooled(config: &Config, weights: &Weights) -> Result<Self> {
        // Without the tail, the first tokens would see no key at all.
        config.only("index_kpool_always_select_tail", true)?;
        config.only("index_kpool_compress", true)?;
        let (keys, size) = (glm_keys(config, weights)?, config.count("index_kpool")?);
        const GATE: &str = "index_kpool_compress_gate";
        let logits = weights.tensor(GATE, &[keys.width, config.size("hidden_size")?])?;
        let gates = PoolGates {
            logits: Linear::from_floats(logits, None, &weights.at(GATE))?,
            biases: weights.tensor_as(
                "index_kpool_compress_ape",
                &[size, keys.width],
                Dtype::Float32,
            )?,
        };
        let keys = KeyPool { gates: Some(gates), size, ..keys };
        Self::weighted(config, weights, keys, pools_in(config, "index_topk", size)?)
    }

    /// Loads DeepSeek V4's, whose pools of `size` overlap. `rope` is its attention's.
    pub(super) fn load_deepseek(
        config: &Config,
        weights: &Weights,
        rope: &Rope,
        size: i32,
    ) -> Result<Self> {
        let width = config.count("index_head_dim")?;
        let keys = KeyPool::compressor(
            [config.size("hidden_size")?, width, size],
            true,
            rope.at_end_of(width)?,
            config.positive("rms_norm_eps")?,
            &weights.with_cache_bits(None).at("compressor"),
        )?;
        Self::weighted(config, weights, keys, config.size("index_topk")?)
    }

    /// An indexer whose queries come from attention's low-rank ones, and whose heads have weights.
    fn weighted(config: &Config, weights: &Weights, keys: KeyPool, budget: i32) -> Result<Self> {
        let heads = config.count("index_n_heads")?;
        let queries = Linear::load(
            &weights.at("wq_b"),
            config.size("q_lora_rank")?,
            heads * keys.width,
            false,
        )?;
        let head_weights =
            Linear::load(&weights.at("weights_proj"), config.size("hidden_size")?, heads, false)?;
        Ok(Self {
            queries,
            heads,
            query_norm: None,
            head_weights: Some(head_weights),
            keys,
            budget,
        })
    }

    pub(super) fn states(&self) -> Vec<StateSize> {
        self.keys.states(self.heads as u64 * size_of::<f32>() as u64)
    }

    /// `x`, which now waits for the writes to this indexer's states. Those begin at `state`.
    pub(super) fn after_writing(&self, state: usize, x: &Array, step: &mut Step) -> Result<Array> {
        step.after_writing(x, state..state + self.states().len())
    }

    /// Caches the keys of `x`, and chooses the pools of each row to yield: `[B, L, budget]`. A row with too
    /// few pools has those first, and then anything. `None` if every row may see all of its pools.
    pub(super) fn choose_pools(
        &self,
        state: usize,
        x: &Array,
        query_input: &Array,
        step: &mut Step,
    ) -> Result<Option<Array>> {
        step.at_state(state, |step| self.keys.append(x, step))?;
        let pools = |position: &i32| (position + 1) / self.keys.size;
        if step
            .positions_of(Side::Output)
            .values
            .iter()
            .all(|position| pools(position) <= self.budget)
        {
            return Ok(None);
        }
        let lora = &step.lora();
        let mut queries = normed_heads(
            &self.queries.forward(query_input, lora)?,
            self.heads,
            self.query_norm.as_ref(),
        )?;
        if let Some(rope) = &self.keys.rope {
            queries = rope.forward(&queries, step, Side::Output)?;
        }
        let weights =
            self.head_weights.as_ref().map(|linear| linear.forward(&step.output_rows(x)?, lora));
        let weights = weights.transpose()?;
        let chosen = step.read_caches(|readers| {
            let counts = Vec::from_iter(readers.cells.positions.iter().map(pools));
            let queries = readers.cells.heads(&queries)?;
            if counts.iter().all(|&count| count <= self.budget) {
                let all = Array::from_iter(0..self.budget, &[self.budget]);
                return Ok(ops::broadcast_to(all, &[queries.dim(0), queries.dim(2), self.budget])?);
            }
            let weights =
                weights.as_ref().map(|weights| readers.cells.rows(weights)).transpose()?;
            let keys = &readers.entries(state)?.buffers[0];
            self.keys.format.kernels.top_keys(
                [&queries, keys],
                weights.as_ref(),
                &counts,
                self.budget,
            )
        })?;
        Ok(Some(chosen))
    }

    /// Like [`Self::choose_pools`], but gives the positions of the pools' tokens and of the unfinished pool's,
    /// with −1 for gaps.
    pub(super) fn choose_tokens(
        &self,
        state: usize,
        x: &Array,
        query_input: &Array,
        step: &mut Step,
    ) -> Result<Option<Array>> {
        let Some(pools) = self.choose_pools(state, x, query_input, step)? else {
            return Ok(None);
        };
        let (size, positions) = (self.keys.size, &step.positions_of(Side::Output).values);
        let pools = without_gaps(pools, positions.iter().map(|position| (position + 1) / size))?;
        if size == 1 {
            return Ok(Some(pools));
        }
        let (batch, length) = (pools.dim(0), pools.dim(1));
        let operands = [&pools.expand_dims(3)?, &Array::from_iter(0..size, &[size])];
        let [tokens] = self.keys.format.kernels.elementwise(
            size,
            operands,
            [],
            |size, [pools, offsets], []| {
                Ok([pools.multiply(Array::from_int(size))?.add(offsets)?])
            },
        )?;
        let tail = |&position: &i32| {
            let first = (position + 1) / size * size;
            (first..first + size - 1).map(move |token| if token <= position { token } else { -1 })
        };
        let tails = Array::from_iter(positions.iter().flat_map(tail), &[length, size - 1]);
        join(&[tokens.flatten(2, 3)?, ops::broadcast_to(tails, &[batch, length, size - 1])?], 2)
            .map(Some)
    }
}

/// `chosen`, `[B, L, K]`, with −1 after as many entries of each row as `counts` says.
pub(super) fn without_gaps(chosen: Array, counts: impl Iterator<Item = i32>) -> Result<Array> {
    let (counts, budget) = (Vec::from_iter(counts), chosen.dim(2));
    if counts.iter().all(|&count| count >= budget) {
        return Ok(chosen);
    }
    let counts =
        Array::from_slice(&counts, &[counts.len() as i32 / chosen.dim(1), chosen.dim(1), 1]);
    Ok(ops::select(
        Array::from_iter(0..budget, &[budget]).lt(counts)?,
        chosen,
        Array::from_int(-1),
    )?)
}

fn glm_keys(config: &Config, weights: &Weights) -> Result<KeyPool> {
    let width = config.count("index_head_dim")?;
    let keys = Linear::load(&weights.at("wk"), config.size("hidden_size")?, width, false)?;
    let token_norm = Some(Norm::layer(&weights.at("k_norm"), width, LAYER_NORM_EPSILON, true)?);
    Ok(KeyPool { token_norm, ..KeyPool::new(keys, width, &weights.with_cache_bits(None)) })
}

/// The budget of `config[key]` tokens, in pools of `size`.
fn pools_in(config: &Config, key: &str, size: i32) -> Result<i32> {
    match config.size(key)? {
        tokens if tokens % size == 0 => Ok(tokens / size),
        tokens => {
            Err(config.invalid(key, format!("is {tokens}, which pools of {size} do not divide")))
        }
    }
}
