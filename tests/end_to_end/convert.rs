//! `mlxcel convert`.

use std::fs;
use std::path::Path;

use mlxcel::family::mlx_rs::{Array, Dtype};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

pub const PROMPT: &str = "60,200,131,77,301,95,64,250";

pub fn convert(flags: &str, source: &Path, target: &Path) {
    mlxcel(&format!("convert {flags}"), source).arg("--mlx-path").arg(target).stdout_text();
}

pub fn scores(model: &Path) -> Value {
    mlxcel(&format!("generate --dtype f32 -n 0 --prompt-logprobs --prompt-ids {PROMPT}"), model)
        .json()["prompt_logprobs"]
        .take()
}

fn tensors(model: &Path) -> std::collections::HashMap<String, Array> {
    Array::load_safetensors(model.join("model.safetensors")).unwrap()
}

#[test]
fn quantising_writes_the_tensors_that_mlx_lm_wrote() {
    for name in ["qwen2", "mixtral", "qwen3_moe", "nemotron_h"] {
        let folder = TempDir::new().unwrap();
        let target = folder.path().join("new/model");
        convert("-q --q-group-size 32", &checkpoint(name), &target);
        let (ours, theirs) = (tensors(&target), tensors(&checkpoint(&format!("{name}-mlx4"))));
        // The fixtures have 8 bits in their down projections.
        for (tensor, want) in theirs.iter().filter(|(tensor, _)| !tensor.contains("down_proj")) {
            let got = ours.get(tensor).expect(tensor).reshape(want.shape()).expect(tensor);
            assert!(
                got.eq(want).unwrap().all(None).unwrap().item_exact::<bool>(),
                "{name} {tensor}"
            );
        }
    }
}

#[test]
fn dequantising_keeps_the_scores() {
    for name in ["llama-mlxbits", "llama-mlxfp", "deepseek_v3-mlx4"] {
        let folder = TempDir::new().unwrap();
        let target = folder.path().join("model");
        convert("--dequantize --dtype float32", &checkpoint(name), &target);
        assert!(tensors(&target).values().all(|tensor| tensor.dtype() == Dtype::Float32));
        assert!(mlxcel("inspect", &target).json()["quantization"].is_null());
        assert_close(name, &scores(&target), &scores(&checkpoint(name)), 1e-3);
    }
}

#[test]
fn vision_and_diffusion_models_still_answer_in_8_bits() {
    for name in ["llama4", "fast_vlm", "llada"] {
        let folder = TempDir::new().unwrap();
        let target = folder.path().join("model");
        convert("-q --q-bits 8 --q-group-size 32", &checkpoint(name), &target);
        let [original, converted] = [checkpoint(name), target].map(|model| {
            let mut command = mlxcel("generate -p x -n 1", model);
            if name != "llada" {
                command.arg("--image").arg(checkpoint("llava/wide.png"));
            }
            command.json()
        });
        assert_eq!(converted["token_ids"], original["token_ids"], "{name}");
    }
}

#[test]
fn nothing_is_overwritten_and_a_failure_leaves_nothing() {
    let folder = TempDir::new().unwrap();
    let attempt = |flags: &str, source: &Path, target: &Path, message: &str| {
        mlxcel(&format!("convert {flags}"), source).arg("--mlx-path").arg(target).fails(1, message);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    };
    let (target, damaged) = (folder.path().join("model"), copy_of("llama"));
    set_field(&damaged, "config.json", "intermediate_size", 96);
    attempt("-q", &checkpoint("llama"), folder.path(), "exists already");
    attempt("-q", damaged.path(), &target, "has shape");
    attempt("-q --q-bits 7", &checkpoint("llama"), &target, "no such quantisation");
    attempt("-q", &checkpoint("llama-mlx4"), &target, "quantised already");
    attempt("-d", &checkpoint("llama"), &target, "not quantised");
}
