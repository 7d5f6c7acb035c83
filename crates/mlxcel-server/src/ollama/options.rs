//! The parameters that say how to generate, as Ollama spells them.

use mlxcel::{Chat, GenerateOptions};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::request::{
    Fields, GenerationParams, set_effort, set_thinking, take_limit, take_logprobs,
};

/// Options that tell llama.cpp how to load or run a model, or that tune a sampler which is off. The
/// model's whole context is always there, so `num_ctx` is one of them.
const HINTS: [&str; 19] = [
    "draft_num_predict",
    "embedding_only",
    "f16_kv",
    "logits_all",
    "low_vram",
    "main_gpu",
    "mirostat_eta",
    "mirostat_tau",
    "num_batch",
    "num_ctx",
    "num_gpu",
    "num_keep",
    "num_thread",
    "numa",
    "penalize_newline",
    "shift",
    "use_mlock",
    "use_mmap",
    "vocab_only",
];
/// How many of the latest tokens Ollama's `repeat_penalty` looks at by default.
const REPEAT_LAST_N: usize = 64;

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected true, false, or a level such as "high""#)]
enum Think {
    Switch(bool),
    Level(String),
}

pub(super) fn take_think(fields: &mut Fields, chat: &mut Chat) -> Result<()> {
    match fields.take("think")? {
        Some(Think::Switch(is_on)) => set_thinking(chat, is_on),
        Some(Think::Level(level)) => set_effort(chat, Some(level)),
        None => {}
    }
    Ok(())
}

/// Takes `options`, `format`, `stream` and the parameters for log-probabilities.
pub(super) fn take_generation(
    fields: &mut Fields,
    mut options: GenerateOptions,
) -> Result<GenerationParams> {
    let stream = fields.take("stream")?.unwrap_or(true);
    fields.flatten("options")?;
    fields.ignore(&HINTS);
    fields.accept_only("mirostat", &[json!(0)])?;
    fields.accept_only("tfs_z", &[json!(1)])?;
    fields.accept_only("typical_p", &[json!(1)])?;
    // -1 is no limit, and -2 is until the context is full, which is the same.
    if let Some(count) = fields.take::<i64>("num_predict")? {
        options.max_tokens = count.try_into().ok();
    }
    take_limit(fields, &["max_output_tokens"], &mut options)?;
    if fields.has("repeat_penalty") {
        options.sampling.repetition_context_size = Some(REPEAT_LAST_N);
    }
    take_logprobs(fields, &mut options)?;
    options.best_effort_schema = true;
    options.json_schema = match fields.take("format")? {
        None => None,
        Some(Value::String(name)) if name.is_empty() => None,
        Some(Value::String(name)) if name == "json" => Some(json!({"type": "object"})),
        Some(schema @ Value::Object(_)) => Some(schema),
        Some(_) => return Err(ApiError::invalid("format", r#"must be "json" or a JSON schema"#)),
    };
    Ok(GenerationParams { stream, ..GenerationParams::take(fields, options, 1)? })
}
