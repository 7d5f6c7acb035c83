//! Mistral's families. The original Mistral is loaded by `llama::llama3`.

pub(crate) mod ministral3;
pub(crate) mod mistral4;
pub(crate) mod mixtral;
