// `mlxcel-core` includes this file where it does not depend on this crate, so it imports nothing.

/// An element-wise function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x · σ(x)`.
    Silu,
    /// `x · Φ(x)`.
    Gelu,
    /// GELU by its tanh approximation.
    GeluTanh,
    /// `x · σ(1.702 x)`.
    QuickGelu,
    /// `max(x, 0)`.
    Relu,
    /// `max(x, 0)²`.
    SquaredRelu,
    /// `σ(x)`.
    Sigmoid,
    /// `tanh(x)`.
    Tanh,
    /// gpt-oss's gate: `x · σ(alpha · x)` with `x` at most `limit`. What it multiplies is kept
    /// within `±limit`, and then raised by 1.
    ClampedSwiglu {
        /// The slope within the sigmoid.
        alpha: f32,
        /// The upper bound of `x`, and of the factor's magnitude.
        limit: f32,
    },
    /// Ling's gate: `x · σ(x)`, and at most this limit. What it multiplies is kept within `±limit`.
    CappedSilu(f32),
    /// DeepSeek V4's gate: `x · σ(x)` with `x` at most this limit. What it multiplies is kept within
    /// `±limit`.
    ClampedSilu(f32),
    /// Inkling's gate: `cap · tanh(x / cap) · σ(x)`.
    SoftCappedSilu {
        /// The soft cap on `x`.
        cap: f32,
        /// The soft cap on what it multiplies.
        factor_cap: f32,
    },
}
