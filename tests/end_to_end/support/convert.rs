//! Converting a checkpoint, and scoring one prompt to compare the result with the original.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Run, assert_close, mlxcel, python};

pub const PROMPT: &str = "60,200,131,77,301,95,64,250";

pub fn convert(flags: &str, source: &Path, target: &Path) {
    mlxcel(&format!("convert {flags}"), source).arg("--mlx-path").arg(target).stdout_text();
}

pub fn scores(model: &Path) -> Value {
    mlxcel(&format!("generate --dtype f32 -n 0 --prompt-logprobs --prompt-ids {PROMPT}"), model)
        .json()["prompt_logprobs"]
        .take()
}

/// mlx-lm must load each of `models`, and score the prompt as we do.
pub fn check_scores_in_mlx_lm(models: &[PathBuf]) {
    let theirs = python("mlx_lm_scores.py").arg(PROMPT).args(models).stdout_text();
    assert_eq!(theirs.lines().count(), models.len());
    for (model, line) in models.iter().zip(theirs.lines()) {
        assert_close(model, &scores(model), &serde_json::from_str(line).unwrap(), 2e-3);
    }
}
