//! Converting a checkpoint, and scoring one prompt to compare the result with the original.

use std::path::Path;

use serde_json::Value;

use super::{Run, mlxcel};

pub const PROMPT: &str = "60,200,131,77,301,95,64,250";

pub fn convert(flags: &str, source: &Path, target: &Path) {
    mlxcel(&format!("convert {flags}"), source).arg("--mlx-path").arg(target).stdout_text();
}

pub fn scores(model: &Path) -> Value {
    mlxcel(&format!("generate --dtype f32 -n 0 --prompt-logprobs --prompt-ids {PROMPT}"), model)
        .json()["prompt_logprobs"]
        .take()
}
