//! The element-wise functions between projections.

use crate::{Config, Result};

/// An element-wise function.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    QuickGelu,
    Relu,
    SquaredRelu,
    Sigmoid,
    /// gpt-oss's gate: `x · σ(alpha · x)` with `x` at most `limit`. What it multiplies is kept
    /// within `±limit`, and then raised by 1.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

impl Activation {
    /// The function that `key` names, in transformers' spelling.
    pub fn read(config: &Config, key: &str) -> Result<Self> {
        match config.get::<String>(key)?.as_str() {
            "silu" | "swish" => Ok(Self::Silu),
            "gelu" => Ok(Self::Gelu),
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Self::GeluTanh),
            "quick_gelu" => Ok(Self::QuickGelu),
            "relu" => Ok(Self::Relu),
            "relu2" => Ok(Self::SquaredRelu),
            _ => Err(config.unsupported(key)),
        }
    }
}
