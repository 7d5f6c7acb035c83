//! The heavy operations, whoever computes them.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};

use super::{Activation, LowRank, Projection};
use crate::Result;
use crate::backend::Matrix;

/// The angles of a rotary embedding.
#[derive(Clone)]
pub(crate) struct Rotation {
    /// Radians a position, for each pair of features.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub frequencies: Arc<[f32]>,
    /// Their reciprocals, which MLX wants.
    pub periods: Array,
    /// Whether a pair is two neighbours, rather than one feature from each half.
    pub interleaved: bool,
}

impl Rotation {
    /// A pair whose frequency is 0 stays exactly as it is.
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
    /// The same as `[L]`, unless they simply count up from the first.
    pub offsets: Option<Array>,
}

impl Positions {
    pub fn new(values: Arc<[i32]>) -> Self {
        let counts_up = values.windows(2).all(|pair| pair[1] == pair[0] + 1);
        let offsets = (!counts_up).then(|| Array::from_slice(&values, &[values.len() as i32]));
        Self { values, offsets }
    }
}

/// How scores become weights.
#[derive(Clone)]
pub(crate) struct AttentionOptions {
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// `[H]`: a score for each head that takes its share of the softmax and has no value.
    pub sinks: Option<Array>,
}

impl AttentionOptions {
    pub fn scaled(scale: f32) -> Self {
        Self { scale, soft_cap: None, sinks: None }
    }
}

/// The keys that each query sees.
#[derive(Clone, Copy)]
pub(crate) enum Visible<'a> {
    /// A range for each query, the same in every batch row, and the first key's own position.
    Ranges(&'a [Range<i32>], #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))] i32),
    /// `[B, H, L, S]` booleans.
    Mask(&'a Array),
}

/// Keeps the `top_k` likeliest tokens, unless that is 0, and of those no more than the fewest that
/// hold `top_p` of all the probability.
#[derive(Clone, Copy)]
pub(crate) struct Filter {
    pub top_k: usize,
    pub top_p: f32,
}

/// The operands of a selective state-space scan. `H` heads of width `P` share `G` groups.
pub(crate) struct Scan {
    /// `[B, L, H, P]`.
    pub x: Array,
    /// `[B, L, H]`.
    pub dt: Array,
    /// Decay rates: `[H, N]`, or `[H, 1]` where a head has one.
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
    /// `[B, L, H]`, in `f32`.
    pub log_decay: Array,
    /// `[B, L, H]`: how far each token moves what its key recalls towards its value.
    pub beta: Array,
}

/// The weights of a gated delta layer between its projections.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(crate) struct DeltaLayer<'a> {
    pub taps: &'a Array,
    pub activation: Activation,
    pub length_epsilon: f32,
    pub rates: &'a Array,
    pub dt_bias: &'a Array,
    /// The weight and the epsilon of the last norm.
    pub norm: (&'a Array, f32),
}

/// The heavy operations. Each returns the type of its first operand unless it says otherwise.
pub(crate) trait Kernels {
    fn name(&self) -> &'static str;

    fn threads(&self) -> Option<usize>;

    /// Whether each operation is a launch on a device, so that sequences should share them.
    fn is_mlx(&self) -> bool;

    fn fastest_dtype(&self, checkpoint: Dtype) -> Dtype;

    /// The type to keep a matrix in that is stored as `stored` and multiplies `activations`.
    fn weight_dtype(&self, stored: Dtype, activations: Dtype) -> Dtype;

    /// `matrix`, whose row scales are ignored, in the form that these kernels multiply.
    fn arrange(&self, matrix: Matrix) -> Result<Rc<dyn Projection>>;

    /// Adapts each row of the `product` of `x`, which has these `outputs`, if these kernels have that
    /// as one operation. `owners` has the index of each row's adapter.
    fn add_low_rank(
        &self,
        _product: &Array,
        _x: &Array,
        _adapters: &[Option<&LowRank>],
        _owners: Arc<[Option<usize>]>,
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

    /// `activation(x)`, times `factor` if there is one.
    fn activate(&self, activation: Activation, x: &Array, factor: Option<&Array>) -> Result<Array>;

    /// Rotates `[B, H, L, D]`. `B` is 1 unless the positions count up.
    fn rope(&self, x: &Array, rotation: &Rotation, positions: &Positions) -> Result<Array>;

    /// The rotated queries and keys and the values that lie side by side in `x`, `[B, L, _]`, if
    /// these kernels have that as one operation. `heads` counts those of queries and of keys.
    fn rotated_heads(
        &self,
        _x: &Array,
        _heads: [i32; 2],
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
        seen: &[Matrix; 2],
        options: &AttentionOptions,
        visible: Visible,
    ) -> Result<Array>;

    /// `[B, H, W, C]` and `[out, K, K, C or 1]` to `[B, H', W', out]`, padded by `K / 2`.
    fn conv2d(&self, x: &Array, weight: &Array, stride: i32) -> Result<Array>;

    /// `[B, K − 1 + L, C]` and taps `[C, K, 1]` to `[B, L, C]`.
    fn depthwise_conv(&self, x: &Array, taps: &Array) -> Result<Array>;

    /// Runs `state = exp(dt · a) · state + dt · x · b` and `y = state · c` along `L`, from a state
    /// `[B, H, P, N]`. Returns `y` and the last state, both in `f32`.
    fn selective_scan(&self, scan: &Scan, state: &Array) -> Result<[Array; 2]>;

    /// All that a gated delta layer does between its projections, if these kernels have that as one
    /// operation. It takes what is convolved and the logits of beta and of the decay, and then the
    /// convolution's and the rule's states. It returns the normed outputs and both next states.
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

    /// For each row of `logprobs`, `[R, V]`, the least that its filter keeps: `[R, 1]`.
    fn filter_floor(&self, logprobs: &Array, filters: &[Filter]) -> Result<Array>;
}
