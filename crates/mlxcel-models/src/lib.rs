//! The text model families of mlxcel, and the registry that picks one by `model_type`.

mod cohere2;
mod deepseek_v3;
mod gemma;
mod gemma4;
mod gemma4_assistant;
mod gemma4_config;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod jamba;
mod lfm2;
mod llada;
mod llama3;
mod llama4;
mod minimax_m2;
mod ministral3;
mod mixtral;
mod nemotron_h;
mod phi3;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_vl;
mod registry;
#[doc(hidden)]
pub mod retrieval;

#[doc(hidden)]
pub use gemma4_assistant::{is_assistant, load_assistant};
pub use registry::*;
