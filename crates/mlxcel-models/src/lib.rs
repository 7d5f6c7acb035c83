//! The text model families of mlxcel, and the registry that picks one by `model_type`.

mod cohere2;
mod deepseek_v3;
mod gemma;
mod jamba;
mod llada;
mod llama3;
mod llama4;
mod mixtral;
mod nemotron_h;
mod phi3;
mod qwen3;
mod qwen3_moe;
mod registry;

registry::families! {
    cohere2::Cohere2Model: "cohere2";
    deepseek_v3::DeepSeekV3Model: "deepseek_v3";
    gemma::Gemma2Model: "gemma2";
    gemma::Gemma3TextModel: "gemma3_text";
    jamba::JambaModel: "jamba";
    llada::ILladaModel: "illada";
    llada::LladaModel: "llada";
    llama3::Llama3Model: "llama", "mistral", "qwen2";
    llama4::Llama4TextModel: "llama4_text";
    mixtral::MixtralModel: "mixtral";
    nemotron_h::NemotronHModel: "nemotron_h";
    phi3::Phi3Model: "phi3";
    qwen3::Qwen3Model: "qwen3";
    qwen3_moe::Qwen3MoeModel: "qwen3_moe";
}

pub use registry::{load, model_types};
