//! Which checkpoints transcribe speech.

use std::path::Path;

use serde_json::json;

use crate::Config;

/// The `model_type` of the one family that does.
const MODEL_TYPE: &str = "whisper";

/// Whether `config` is Whisper's. The first conversions for MLX name no `model_type`.
pub fn is_whisper(config: &Config) -> bool {
    match config.raw("model_type") {
        Some(model_type) => model_type == MODEL_TYPE,
        None => config.raw("n_audio_ctx").is_some(),
    }
}

/// `config`, with the `model_type` that such a conversion lacks.
pub fn with_model_type(config: Config) -> Config {
    if is_whisper(&config) { config.with_fields(json!({"model_type": MODEL_TYPE})) } else { config }
}

/// Whether `folder` holds the config of such a model.
pub fn is_in(folder: &Path) -> bool {
    Config::read(folder.join("config.json")).is_ok_and(|config| is_whisper(&config))
}
