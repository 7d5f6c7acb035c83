//! Pooled keys: every few tokens become one entry of a cache.
//!
//! A second cache, a short sliding window, holds what the last tokens add to their pool. So an unfinished
//! pool rewinds, and goes into snapshots and onto the disk, as any window does.

use mlx_rs::{Array, Dtype, ops};

use super::Rope;
use super::kv_format::KvFormat;
use crate::backend::ops::{cast, join, narrow, split};
use crate::cache::{AttentionPattern, MlxAttention, zeros};
use crate::layers::basic::{Linear, Norm, bytes_per_value, normed};
use crate::step::Side;
use crate::{Result, StateSize, Step, Weights};

/// Makes a key of each pool of tokens, and caches it.
pub(super) struct KeyPool {
    pub keys: Linear,
    /// Normalises each token's key.
    pub token_norm: Option<Norm>,
    /// Without gates, a pool is the mean of its tokens.
    pub gates: Option<PoolGates>,
    /// Normalises each pool's key.
    pub norm: Option<Norm>,
    /// Turns a key by the position of its pool's first token.
    pub rope: Option<Rope>,
    /// The number of tokens in a pool.
    pub size: i32,
    /// Whether a pool also takes in the tokens of the pool before it. Each token then has two keys and two
    /// gates: the first for the next pool, and the second for its own.
    pub overlaps: bool,
    /// The width of a key.
    pub width: i32,
    pub format: KvFormat,
    /// The type of activations.
    pub dtype: Dtype,
}

/// Each feature of a pool's key weighs its tokens by a softmax of their gates.
pub(super) struct PoolGates {
    pub logits: Linear,
    /// `[tokens, width]` in `f32`: added to the logits, by each token's place in the pool.
    pub biases: Array,
}

impl KeyPool {
    /// Pools of single tokens, with no norm and no rotation.
    pub fn new(keys: Linear, width: i32, weights: &Weights) -> Self {
        let (format, dtype) = (KvFormat::new(width, weights), weights.dtype());
        Self {
            keys,
            token_norm: None,
            gates: None,
            norm: None,
            rope: None,
            size: 1,
            overlaps: false,
            width,
            format,
            dtype,
        }
    }

    /// Loads DeepSeek V4's compressor. Its `rope` must suit keys of `width`.
    pub fn compressor(
        [inputs, width, size]: [i32; 3],
        overlaps: bool,
        rope: Rope,
        epsilon: f32,
        weights: &Weights,
    ) -> Result<Self> {
        let outputs = if overlaps { 2 * width } else { width };
        let linear = |name| Linear::load(&weights.at(name), inputs, outputs, false);
        let mut biases = weights.tensor_as("ape", &[size, outputs], Dtype::Float32)?;
        if overlaps {
            biases = join(&split(&biases, 1, [width; 2])?, 0)?;
        }
        Ok(Self {
            gates: Some(PoolGates { logits: linear("wgate")?, biases }),
            norm: Some(Norm::rms(&weights.at("norm"), width, epsilon)?),
            rope: Some(rope),
            size,
            overlaps,
            ..Self::new(linear("wkv")?, width, weights)
        })
    }

    /// The number of tokens that one key is made from.
    fn span(&self) -> i32 {
        if self.overlaps { 2 * self.size } else { self.size }
    }

    /// The keys, and then the window if there is one. Each query has `score_bytes` of scores for a key.
    pub fn states(&self, score_bytes: u64) -> Vec<StateSize> {
        let size = self.size as u64;
        let scores =
            MlxAttention { score_bytes: score_bytes.div_ceil(size), ..MlxAttention::default() };
        let keys = StateSize {
            bytes_per_token: self.format.entry_bytes.div_ceil(size),
            mlx_attention: self.format.kernels.is_mlx().then_some(scores),
            ..StateSize::default()
        };
        if self.span() == 1 {
            return vec![keys];
        }
        let parts = (self.span() / self.size) << u8::from(self.gates.is_some());
        let window = StateSize {
            bytes_per_token: (parts * self.width) as u64 * bytes_per_value(self.dtype),
            pattern: AttentionPattern::Window(self.span()),
            ..StateSize::default()
        };
        vec![StateSize { pattern: AttentionPattern::Pooled(self.size), ..keys }, window]
    }

    /// Adds the tokens of `x` to their pools, and caches the key of each pool that they finish.
    pub fn append(&self, x: &Array, step: &mut Step) -> Result<()> {
        let (kernels, lora) = (self.format.kernels, &step.lora());
        let keys = normed(&self.keys.forward(x, lora)?, self.token_norm.as_ref())?;
        if self.span() == 1 {
            let mut keys = normed(&keys, self.norm.as_ref())?.expand_dims(1)?;
            if let Some(rope) = &self.rope {
                keys = rope.forward(&keys, step, Side::Input)?;
            }
            return step.append_kv(&self.format.encode(&keys)?, AttentionPattern::Causal, kernels);
        }
        let gates = self.gates.as_ref().map(|gates| gates.logits.forward(x, lora)).transpose()?;
        let tokens = join(&Vec::from_iter([keys].into_iter().chain(gates)), -1)?.expand_dims(1)?;
        step.at_state(1, |step| {
            step.append_kv(&[tokens], AttentionPattern::Window(self.span()), kernels)
        })?;

        let pools = step.finished_pools(self.size);
        let mut entries = Vec::new();
        if !pools.in_sequence.values.is_empty() {
            let tokens = step.at_state(1, |step| step.entries_of_pools(self.size, self.span()))?;
            let tokens = tokens.reshape(&[x.dim(0), -1, self.span(), tokens.dim(2)])?;
            // As heads, the rows of a batch may have positions that do not count up by one.
            let mut keys =
                normed(&self.pooled(&tokens, &pools.in_sequence.values)?, self.norm.as_ref())?
                    .expand_dims(0)?;
            if let Some(rope) = &self.rope {
                keys = rope.at_rows(&keys, &pools)?;
            }
            entries = self.format.encode(&keys.swap_axes(0, 1)?)?;
        }
        let blank = self.format.encode(&zeros(&[x.dim(0), 1, 1, self.width], x)?)?;
        step.append_pools([&entries, &blank], self.size, kernels)
    }

    /// `[B, pools, span, _]` to `[B, pools, width]`. The pools begin at `starts`.
    fn pooled(&self, tokens: &Array, starts: &[i32]) -> Result<Array> {
        let tokens = cast(tokens, Dtype::Float32)?;
        let Some(PoolGates { biases, .. }) = &self.gates else {
            return cast(&tokens.mean_axis(2, false)?, self.dtype);
        };
        let [mut keys, mut logits] = split(&tokens, 3, [tokens.dim(3) / 2; 2])?;
        if self.overlaps {
            let own_halves = |x: &Array| {
                let [earlier, own] = split(x, 2, [self.size; 2])?;
                join(
                    &[
                        narrow(&earlier, 3, 0..self.width)?,
                        narrow(&own, 3, self.width..2 * self.width)?,
                    ],
                    2,
                )
            };
            (keys, logits) = (own_halves(&keys)?, own_halves(&logits)?);
        }
        logits = logits.add(biases)?;
        if self.overlaps && starts.contains(&0) {
            let exists = starts
                .iter()
                .flat_map(|start| (-self.size..self.size).map(move |offset| start + offset >= 0));
            let exists = Array::from_iter(exists, &[starts.len() as i32, self.span(), 1]);
            logits = ops::select(exists, logits, Array::from_f32(f32::NEG_INFINITY))?;
        }
        cast(&ops::softmax_axis(logits, 2, true)?.multiply(keys)?.sum_axis(2, false)?, self.dtype)
    }
}
