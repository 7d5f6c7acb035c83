//! Llama 2, 3 and 4, and SmolLM3. Most other families build on `llama3::llama_like`.

pub(crate) mod llama3;
pub(crate) mod llama4;
pub(crate) mod smollm3;
