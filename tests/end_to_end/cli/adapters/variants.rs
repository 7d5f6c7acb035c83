//! Options and tensors that only training reads change nothing.

use std::path::Path;

use mlxcel::family::mlx_rs::{Array, ops};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::adapters::*;
use crate::support::convert::{self, PROMPT};
use crate::support::*;

fn scores(base: &str, folder: &Path) -> Value {
    let words = format!("generate --dtype f32 -n 0 --prompt-logprobs --prompt-ids {PROMPT}");
    let mut command = mlxcel(&words, checkpoint(base));
    command.arg("--adapter-path").arg(folder).json()["prompt_logprobs"].take()
}

#[test]
fn options_of_training() {
    let expected = scores("llama", &adapter("peft-llama"));
    for (key, value) in [
        ("init_lora_weights", json!("nora")),
        ("init_lora_weights", json!("MiCA")),
        // PEFT leaves this behind when it converts a CorDA to a plain LoRA.
        ("corda_config", json!({"corda_method": "ipm"})),
    ] {
        let folder = copy_of(adapter("peft-llama"));
        set_field(&folder, "adapter_config.json", key, value);
        assert_eq!(scores("llama", folder.path()), expected, "{key}");
    }
    let folder = copy_of(adapter("mlx-dora"));
    let settings = json!({"rank": 2, "scale": 10.0, "alpha": 64, "dropout": 0.1});
    set_field(&folder, "adapter_config.json", "lora_parameters", settings);
    assert_eq!(scores("qwen2-mlx4", folder.path()), scores("qwen2-mlx4", &adapter("mlx-dora")));
}

#[test]
fn a_tower_that_training_never_reached() {
    let expected = scores("llava", &adapter("peft-llava"));
    // MiCA starts with A at zero, and all others with B.
    for (a, b) in [(1.0, 0.0), (0.0, 1.0)] {
        let folder = copy_of(adapter("peft-llava"));
        edit_adapter(folder.path(), |tensors| {
            let module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj";
            for (factor, shape, value) in [("A", [2, 32], a), ("B", [32, 2], b)] {
                let values = ops::full::<f32>(&shape, Array::from_f32(value));
                tensors.insert(format!("{module}.lora_{factor}.weight"), values.unwrap());
            }
        });
        assert_eq!(scores("llava", folder.path()), expected);
        let parent = TempDir::new().unwrap();
        let fused = parent.path().join("model");
        let mut command = mlxcel("convert", checkpoint("llava"));
        command
            .arg("--adapter-path")
            .arg(folder.path())
            .arg("--mlx-path")
            .arg(&fused)
            .stdout_text();
        assert_close("fused", &convert::scores(&fused), &expected, 2e-3);
    }
}
