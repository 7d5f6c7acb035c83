//! An adapter that would not compute what it was trained to is refused, with the cause.

use std::fs;
use std::path::Path;

use mlxcel::family::mlx_rs::{Array, ops};
use serde_json::json;

use crate::support::adapters::*;
use crate::support::*;

const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";

#[track_caller]
fn assert_refused(base: &str, folder: &Path, expected: &str) {
    let mut command = mlxcel("generate --prompt-ids 60 -n 1", checkpoint(base));
    command.arg("--adapter-path").arg(folder).fails(1, expected);
}

#[test]
fn one_of_another_model() {
    assert_refused("qwen3", &adapter("peft-llama"), "q_proj.lora_B.weight has shape [64, 2]");
    assert_refused("llama", &adapter("mlx-experts"), "tensor model.layers.0.");
}

#[test]
fn options_that_would_be_ignored() {
    for (key, value, expected) in [
        ("peft_type", json!("IA3"), "peft_type is \"IA3\""),
        ("layer_replication", json!([[0, 2]]), "layer_replication"),
        ("alora_invocation_tokens", json!([5]), "alora_invocation_tokens"),
        ("fan_in_fan_out", json!(true), "fan_in_fan_out"),
        ("an_option_of_next_year", json!(1), "an_option_of_next_year"),
        ("init_lora_weights", json!("pissa"), "changes the base's weights"),
        ("use_dora", json!(true), "has no magnitudes"),
        ("r", json!(0), "r is 0"),
        ("r", json!(4), "imply [4, "),
        ("lora_alpha", json!(1e300), "is not finite"),
        ("rank_pattern", json!({"(": 2}), "is not a regular expression"),
    ] {
        let folder = copy_of(adapter("peft-llama"));
        set_field(&folder, "adapter_config.json", key, value);
        assert_refused("llama", folder.path(), expected);
    }
    for (key, value, expected) in [
        ("fine_tune_type", json!("full"), "fine_tune_type"),
        ("fine_tune_type", json!("lora"), "does not ask for DoRA"),
        ("lora_parameters", json!({"rank": 2, "alpha": 4}), "scale"),
    ] {
        let folder = copy_of(adapter("mlx-dora"));
        set_field(&folder, "adapter_config.json", key, value);
        assert_refused("qwen2-mlx4", folder.path(), expected);
    }
}

#[test]
fn tensors_that_would_be_ignored_or_are_broken() {
    let ones = |shape: &[i32]| Some(ops::ones::<f32>(shape).unwrap());
    let nans = Array::from_slice(&[f32::NAN; 128], &[2, 64]);
    let a = format!("{QUERY}.lora_A.weight");
    for (name, tensor, expected) in [
        ("base_model.model.model.norm.weight", ones(&[64]), "model.norm.weight fits nothing"),
        (&format!("{QUERY}.lora_E"), ones(&[2]), "lora_E is no part"),
        (&format!("{QUERY}.weight"), ones(&[64, 64]), "is joined with others"),
        ("base_model.model.lm_head.weight", ones(&[321, 64]), "lm_head.weight has shape"),
        (&a, None, "lora_B.weight belongs to a module that lacks"),
        (&a, ones(&[]), "lora_A.weight has shape []"),
        (&a, Some(nans), "lora_A.weight holds a value that is not finite"),
        (&a, Some(ops::ones::<i32>(&[2, 64]).unwrap()), "lora_A.weight has type I32"),
    ] {
        let folder = copy_of(adapter("peft-llama"));
        edit_adapter(folder.path(), |tensors| {
            tensors.remove(name);
            tensors.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
        });
        assert_refused("llama", folder.path(), expected);
    }
}

#[test]
fn one_for_a_vision_tower() {
    let folder = copy_of(adapter("peft-llava"));
    let stored = Array::load_safetensors(checkpoint("llava/model.safetensors")).unwrap();
    let is_in_tower = |name: &str| name.contains("vision") && name.ends_with("0.mlp.fc1.weight");
    let (name, matrix) = stored.iter().find(|(name, _)| is_in_tower(name)).unwrap();
    edit_adapter(folder.path(), |tensors| {
        for (factor, shape) in [("A", [2, matrix.dim(1)]), ("B", [matrix.dim(0), 2])] {
            let name = name.replace(".weight", &format!(".lora_{factor}.weight"));
            tensors.insert(name, ops::ones::<f32>(&shape).unwrap());
        }
    });
    assert_refused("llava", folder.path(), "fc1.lora_A.weight fits nothing");
}

#[test]
fn one_for_an_embedding_that_a_norm_follows() {
    let folder = copy_of(adapter("peft-muse_glimmer"));
    edit_adapter(folder.path(), |tensors| {
        for (factor, shape) in [("A", [2, 320]), ("B", [32, 2])] {
            let name = format!("base_model.model.model.embed_tokens.lora_embedding_{factor}");
            tensors.insert(name, ops::ones::<f32>(&shape).unwrap());
        }
    });
    assert_refused("muse_glimmer_text", folder.path(), "lora_embedding_A fits nothing");
}

#[test]
fn files_that_are_missing_or_half_written() {
    let folder = copy_of(adapter("peft-llama"));
    let weights = folder.path().join("adapter_model.safetensors");
    let bytes = fs::read(&weights).unwrap();
    for length in [bytes.len() - 1, 100, 0] {
        fs::write(&weights, &bytes[..length]).unwrap();
        assert_refused("llama", folder.path(), "adapter_model.safetensors is damaged");
    }
    fs::remove_file(&weights).unwrap();
    assert_refused("llama", folder.path(), "adapter_model.safetensors is missing");
    fs::write(folder.path().join("adapter_model.bin"), "").unwrap();
    assert_refused("llama", folder.path(), "safe_serialization");
    assert_refused("llama", &folder.path().join("nowhere"), "adapter_config.json is missing");
}
