//! Activation functions.

use crate::{Config, Result};

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub use mlxcel_cpu::Activation;
// On other targets `mlxcel-cpu` is not a dependency, so its enum is included as source.
#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
include!("../../../../mlxcel-cpu/src/activation/function.rs");

/// The function that `key` names, in transformers' spelling.
pub fn named_activation(config: &Config, key: &str) -> Result<Activation> {
    match config.get::<String>(key)?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Activation::GeluTanh),
        "quick_gelu" => Ok(Activation::QuickGelu),
        "relu" => Ok(Activation::Relu),
        "relu2" => Ok(Activation::SquaredRelu),
        _ => Err(config.unsupported(key)),
    }
}
