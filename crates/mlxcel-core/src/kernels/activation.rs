//! The element-wise functions between projections.

use crate::{Config, Result};

/// An element-wise function.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[doc(hidden)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    QuickGelu,
    Relu,
    SquaredRelu,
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
