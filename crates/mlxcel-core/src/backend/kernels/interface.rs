//! The [`Kernels`] trait, and the operands of its methods.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};

use super::{Activation, EmptyStack, LowRank, Projection};
use crate::Result;
use crate::backend::ops::{cast, overwrite};
use crate::backend::{Hadamard, Matrix, Optimization};

/// The angles of a rotary embedding.
#[derive(Clone)]
pub(crate) struct Rotation {
    /// The radians that each pair of features turns by for each position.
    pub frequencies: Arc<[f32]>,
    /// The reciprocals of the frequencies, which MLX takes.
    pub periods: Array,
    /// Whether a pair is two neighbours, rather than one feature from each half.
    pub interleaved: bool,
}

impl Rotation {
    /// A pair whose frequency is 0 is not rotated.
    pub fn new(frequencies: Vec<f32>, interleaved: bool) -> Self {
        let periods = frequencies.iter().map(|frequency| frequency.recip());
        let periods = Array::from_iter(periods, &[frequencies.len() as i32]);
        Self { frequencies: frequencies.into(), periods, interleaved }
    }
}

/// The position of each row of a step, within its own sequence.
#[derive(Clone, Default)]
pub(crate) struct Positions {
    pub values: Arc<[i32]>,
    /// `values` as an array `[L]`, or `None` if they are consecutive.
    pub offsets: Option<Array>,
}

impl Positions {
    pub fn new(values: Arc<[i32]>) -> Self {
        let counts_up = values.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let offsets = (!counts_up).then(|| Array::from_slice(&values, &[values.len() as i32]));
        Self { values, offsets }
    }
}

/// How the output of a joined QKV projection becomes heads.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) struct HeadsSpec<'a> {
    /// The number of query heads, and of key heads.
    pub counts: [i32; 2],
    /// For queries, keys and values: the weight and the epsilon of an RMS norm on each head.
    pub norms: [Option<(Option<&'a Array>, f32)>; 3],
    /// The type that keys and values are rounded to.
    pub kv_dtype: Dtype,
}

/// What attention does to its scores before the softmax.
#[derive(Clone)]
pub(crate) struct AttentionOptions {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// Attention sinks, `[H]`: for each head, a score that joins the softmax and has no value.
    pub sinks: Option<Array>,
    /// `[H, 2R + 1]`: for each head, what is added to the score of a key from `R` tokens before its query
    /// to `R` after it. Queries and keys must be the same tokens, at most `R + 1` of them.
    pub distance_bias: Option<Array>,
    /// `[B, H, L, E]`: for each query, what is added to the score of its own key, of the one before that, and
    /// so on. The last value also serves all earlier keys.
    pub age_bias: Option<Array>,
}

impl AttentionOptions {
    pub fn scaled(scale: f32) -> Self {
        Self { scale, soft_cap: None, sinks: None, distance_bias: None, age_bias: None }
    }
}

/// The keys that each query sees.
#[derive(Clone, Copy)]
pub(crate) enum Visible<'a> {
    /// A range of keys for each query, shared by all batch rows, and the first key's position in
    /// its sequence.
    Ranges(&'a [Range<i32>], #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))] i32),
    /// `[B, H, L, S]` booleans, and perhaps `[B, 1, L, S]`: how many tokens each key lies before the query.
    Mask(&'a Array, Option<&'a Array>),
    /// `[B, L, K]` in `i32`: the keys that each query sees, none twice, with negative numbers for gaps.
    Chosen(&'a Array),
}

/// Which tokens a row may draw, and how evenly. A token must pass all three filters, and each sees
/// the unfiltered probabilities. A `top_k` of 0 is no limit.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub temperature: f32,
}

/// The operands of a selective state-space scan. `H` heads of width `P` share `G` groups.
pub(crate) struct Scan {
    /// `[B, L, H, P]`.
    pub x: Array,
    /// `[B, L, H]`.
    pub dt: Array,
    /// Decay rates: `[H, N]`, or `[H, 1]` where each head has a single rate.
    pub a: Array,
    /// `[B, L, G, N]`.
    pub b: Array,
    /// `[B, L, G, N]`.
    pub c: Array,
}

/// The operands of the gated delta rule. `H` value heads share `G` heads of queries and keys.
pub(crate) struct Delta {
    /// `[B, L, G, N]`.
    pub queries: Array,
    /// `[B, L, G, N]`, each of length 1.
    pub keys: Array,
    /// `[B, L, H, P]`.
    pub values: Array,
    /// In `f32`: `[B, L, H]`, or `[B, L, H, N]` where each of a key's features has a decay of its own.
    pub log_decay: Array,
    /// `exp(log_decay)`.
    pub decay: Array,
    /// `[B, L, H]`: the update rate, or how far the state moves towards the value for this key.
    pub beta: Array,
}

/// The weights of a gated delta layer between its projections.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) struct DeltaLayer<'a> {
    /// The kernel of the short convolution.
    pub taps: &'a Array,
    pub activation: Activation,
    /// The epsilon of the L2 norm on queries and keys.
    pub length_epsilon: f32,
    /// The decay rate of each head, or of each feature of each head's keys.
    pub rates: &'a Array,
    pub dt_bias: &'a Array,
    /// The least log of a decay, if a sigmoid bounds it.
    pub decay_bound: Option<f32>,
    /// The weight and the epsilon of the last norm.
    pub norm: (&'a Array, f32),
}

/// The heavy operations. Each returns the type of its first operand unless it says otherwise.
pub(crate) trait Kernels {
    fn name(&self) -> &'static str;

    fn threads(&self) -> Option<usize>;

    /// Whether these are MLX's operations. Each of those is a launch on the device, so a batch
    /// should use as few as it can.
    fn is_mlx(&self) -> bool;

    /// Whether chains of element-wise operations are compiled into one launch.
    fn compiles(&self) -> bool {
        false
    }

    /// Whether a layer should take more or wider launches to avoid slices of several rows. Metal's
    /// norms, RoPE and recurrences copy those, and the next launch waits for the copy.
    fn avoids_slices(&self) -> bool {
        self.is_mlx() && Optimization::UncopiedSlices.is_on()
    }

    /// The type of activations for `Precision::Auto`, given the type of the weights.
    fn fastest_dtype(&self, checkpoint: Dtype) -> Dtype;

    /// The type in which to keep a matrix, given its `stored` type and that of the `activations`.
    fn weight_dtype(&self, stored: Dtype, activations: Dtype) -> Dtype;

    /// The kernels for the vision tower of a checkpoint of this type, if they differ from these.
    fn for_tower(&self, _checkpoint: Dtype) -> Option<&'static dyn Kernels> {
        None
    }

    /// The type of an unquantised KV cache, given the types of the activations and of the weights.
    fn kv_dtype(&self, activations: Dtype, _checkpoint: Dtype) -> Dtype {
        activations
    }

    /// `x` in `dtype`.
    fn cast(&self, x: &Array, dtype: Dtype) -> Result<Array> {
        cast(x, dtype)
    }

    /// Writes `entries`, each `[B, H, L, D]`, into the `buffers` of a KV cache from column `start` on.
    fn write_entries(
        &self,
        buffers: &[Array],
        entries: &[Array],
        start: i32,
    ) -> Result<Vec<Array>> {
        let write = |(buffer, entries)| overwrite(buffer, 2, start, entries);
        buffers.iter().zip(entries).map(write).collect()
    }

    /// `parts`, each `[B, H, L, D]`, and then zeros for `room` tokens, in a buffer that holds nothing
    /// else. `None` if these kernels have no operation for that.
    fn join_entries(&self, _parts: &[Array], _room: i32) -> Option<Result<Array>> {
        None
    }

    /// Lays `matrix` out in the form that these kernels multiply. Its row scales are ignored.
    fn arrange(&self, matrix: Matrix) -> Result<Rc<dyn Projection>>;

    /// [`Self::arrange`] for a stack of `zeros`, whose matrices are written later.
    fn empty_stack(&self, zeros: Matrix) -> Result<EmptyStack> {
        Ok((Rc::new(zeros), None))
    }

    /// Adds each row's LoRA update to `base`, a linear layer's output for `x`, in one operation.
    /// `None` if these kernels have no such operation. `row_adapters` indexes `adapters`, and
    /// `outputs` says which of the layer's outputs `base` has.
    fn add_low_rank(
        &self,
        _base: &Array,
        _x: &Array,
        _adapters: &[Option<&LowRank>],
        _row_adapters: Arc<[Option<usize>]>,
        _outputs: &Range<i32>,
    ) -> Option<Result<Array>> {
        None
    }

    fn rms_norm(&self, x: &Array, weight: Option<&Array>, epsilon: f32) -> Result<Array>;

    fn layer_norm(
        &self,
        x: &Array,
        weight: &Array,
        bias: Option<&Array>,
        epsilon: f32,
    ) -> Result<Array>;

    /// Rotates the last axis of `x`, in `f32` whatever its type.
    fn hadamard(&self, x: &Array, hadamard: &Hadamard) -> Result<Array>;

    /// `activation(x)`, times `factor` if there is one.
    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array>;

    /// Rotates `[B, H, L, D]`. `B` is 1 unless the positions are consecutive.
    fn rope(&self, x: &Array, rotation: &Rotation, positions: &Positions) -> Result<Array>;

    /// Splits a joined QKV output `[B, L, _]` into heads, norms them and applies RoPE, in one operation.
    /// `None` if these kernels have no such operation.
    fn rotated_heads(
        &self,
        _x: &Array,
        _heads: HeadsSpec,
        _rotation: &Rotation,
        _positions: &Positions,
    ) -> Option<Result<[Array; 3]>> {
        None
    }

    /// Queries `[B, H, L, D]`, keys and values `[B, Hk, S, _]`, to `[B, L, H · Dv]`. Keys and
    /// values may both be quantised along their last axis.
    fn attention(
        &self,
        queries: &Array,
        kv: &[Matrix; 2],
        options: &AttentionOptions,
        visible: Visible,
    ) -> Result<Array>;

    /// An indexer's choice: for queries `[B, H, L, D]` and keys `[B, 1, S, D]`, the `budget` keys with the
    /// highest `Σₕ weightₕ · max(queryₕ · key, 0)`, as `[B, L, budget]` in `i32`. Ties go to the earlier key.
    ///
    /// `weights` are `[B, L, H]`, or all 1. A query may choose from as many keys as `counts` says, which is
    /// `[B or 1, L]`. If that is less than the budget, the result has those first, and then anything.
    fn top_keys(
        &self,
        queries_and_keys: [&Array; 2],
        weights: Option<&Array>,
        counts: &[i32],
        budget: i32,
    ) -> Result<Array>;

    /// Makes the square matrices of `f32` `logits`, `[.., N, N]`, doubly stochastic: a softmax of each row,
    /// and then so many `rounds` that divide by the sums of the columns, with those of the rows in between.
    fn sinkhorn(&self, logits: &Array, rounds: i32, epsilon: f32) -> Result<Array>;

    /// `[B, H, W, C]` and `[out, K, K, C or 1]` to `[B, H', W', out]`, padded by `K / 2`.
    fn conv2d(&self, x: &Array, weight: &Array, stride: i32) -> Result<Array>;

    /// `[B, K − 1 + L, C]` and taps `[C, K, 1]` to `[B, L, C]`.
    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array>;

    /// Runs `state = exp(dt · a) · state + dt · x · b` and `y = state · c` along `L`, from a state
    /// `[B, H, P, N]`. Returns `y` and the last state, both in `f32`.
    fn selective_scan(&self, scan: &Scan, state: &Array) -> Result<[Array; 2]>;

    /// Everything between a gated delta layer's projections, in one operation. `None` if these
    /// kernels have no such operation.
    ///
    /// `inputs` are the convolution's input and the logits of beta and of the decay. `state` is the
    /// convolution's state and the recurrent state. It returns the normed output and both new states.
    fn fused_delta(
        &self,
        _layer: DeltaLayer,
        _inputs: &[Array],
        _state: &[Array],
    ) -> Option<Result<[Array; 3]>> {
        None
    }

    /// `ln Σ exp(x)` over the last axis, which is kept with length 1. The result is `f32`.
    fn log_sum_exp(&self, x: &Array) -> Result<Array>;

    /// The `f32` log-probabilities of `tokens`, `[.., K]`, under `logits`, `[.., V]`.
    fn logprobs_of(&self, logits: &Array, tokens: &Array) -> Result<Array> {
        Ok(logits.take_along_axis(tokens, -1)?.subtract(self.log_sum_exp(logits)?)?)
    }

    /// The first index of the largest value along the last axis, which is kept with length 1.
    fn argmax(&self, x: &Array) -> Result<Array>;

    /// The largest value along the last axis, which is kept with length 1, or NaN if there is one.
    /// The result is `f32`.
    fn max(&self, x: &Array) -> Result<Array>;

    /// `logits` in `f32`, with −∞ wherever `allowed` is false.
    fn mask(&self, logits: &Array, allowed: &Array) -> Result<Array>;

    /// What each row of `logits`, `[R, V]`, is drawn from: its distance from the row's `best`, over the
    /// temperature, and −∞ for the tokens that its filter drops. The result is `f32`.
    fn temper(&self, logits: &Array, best: &Array, filters: &[Filter]) -> Result<Array>;
}
