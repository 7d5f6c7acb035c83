//! One file for each text family. A family is a function from a config and weights to a `Decoder`.

pub(crate) mod bailing_hybrid;
pub(crate) mod cohere2;
pub(crate) mod deepseek_v3;
pub(crate) mod deepseek_v4;
pub(crate) mod flint;
pub(crate) mod gemma;
pub(crate) mod glm4_moe;
pub(crate) mod glm5;
pub(crate) mod glm_ocr;
pub(crate) mod gpt_oss;
pub(crate) mod granite;
pub(crate) mod inkling2;
pub(crate) mod jamba;
pub(crate) mod laguna;
pub(crate) mod lfm2;
pub(crate) mod lfm3;
pub(crate) mod llada;
pub(crate) mod llama;
pub(crate) mod minimax_m2;
pub(crate) mod mistral;
pub(crate) mod muse_glimmer;
pub(crate) mod nemotron_h;
pub(crate) mod phi3;
pub(crate) mod qwen;
