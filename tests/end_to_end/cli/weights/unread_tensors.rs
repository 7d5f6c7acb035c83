//! Tensors that no layer reads: refused where the model may need them, and otherwise left alone.

use mlxcel::family::mlx_rs::{Array, ops};
use tempfile::TempDir;

use crate::support::convert::{PROMPT, scores};
use crate::support::*;

fn with_tensor(model: impl AsRef<std::path::Path>, name: &str) -> TempDir {
    let copy = copy_of(model);
    edit_tensors(&copy, |tensors| {
        assert!(tensors.insert(name.into(), ops::ones::<f32>(&[64]).unwrap()).is_none());
    });
    copy
}

/// It gives the scores of `original`. Returns what it wrote to stderr.
fn notes_of(model: &TempDir, original: &str) -> String {
    assert_close(original, &scores(model.path()), &scores(&checkpoint(original)), 0.0);
    let mut command = mlxcel(&format!("generate -n 1 --prompt-ids {PROMPT}"), model.path());
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn one_within_the_model_is_refused_by_name() {
    for (model, name) in [
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "model.layers.1.self_attn.sinks"),
        ("llama", "model.layers.2.input_layernorm.weight"),
        ("llama", "model.embedding_norm.weight"),
        ("qwen2", "lm_head.bias"),
        ("gemma3_text", "dense.0.weight"),
        ("gemma4", "model.vision_tower.extra_norm.weight"),
    ] {
        let model = with_tensor(model, name);
        mlxcel("generate -p x -n 1", model.path()).fails(1, name);
        let target = model.path().join("converted");
        mlxcel("convert", model.path()).arg("--mlx-path").arg(target).fails(1, name);
    }
    let name = "bert.encoder.layer.0.attention.self.distance_embedding.weight";
    mlxcel("rerank -q a b", with_tensor(fixtures().join("retrieval/bert-reranker"), name).path())
        .fails(1, name);
}

#[test]
fn optional_parts_and_buffers_pass_without_a_word() {
    for (model, name) in [
        ("qwen3_5", "language_model.mtp.norm.weight"),
        ("qwen3_5_text", "model.visual.merger.norm.weight"),
        ("nemotron_h", "mtp.layers.0.enorm.weight"),
        ("llama", "model.layers.0.self_attn.k_scale"),
        ("ministral3", "model.layers.0.mlp.up_proj.activation_scale"),
        ("gemma4_text", "model.layers.0.mlp.up_proj.input_max"),
    ] {
        let notes = notes_of(&with_tensor(model, name), model);
        assert!(!notes.contains("tensors"), "{notes}");
    }
}

#[test]
fn a_projector_without_its_tower_leaves_a_text_model() {
    for keeps_config in [true, false] {
        let model = copy_of("gemma4");
        edit_tensors(&model, |tensors| tensors.retain(|name, _| !name.contains("vision_tower")));
        let left = Array::load_safetensors(model.path().join("model.safetensors")).unwrap();
        assert!(left.keys().any(|name| name.contains("embed_vision")));
        if !keeps_config {
            set_field(&model, "config.json", "vision_config", ());
        }
        let notes = notes_of(&model, "gemma4");
        assert!(!notes.contains("tensors"), "{notes}");
    }
}

#[test]
fn a_trainers_value_head_is_named_and_changes_nothing() {
    let notes = notes_of(&with_tensor("llama", "v_head.summary.weight"), "llama");
    assert!(notes.contains("no part of the model") && notes.contains("v_head"), "{notes}");
}
