//! Qwen3 and its successors. Qwen2 is loaded by `llama::llama3`.

pub(crate) mod qwen2_vl;
pub(crate) mod qwen3;
pub(crate) mod qwen3_5;
pub(crate) mod qwen3_moe;
pub(crate) mod qwen3_vl;
pub(crate) mod qwen4;
