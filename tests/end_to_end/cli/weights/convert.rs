//! `mlxcel convert`.

use std::fs;
use std::path::{Path, PathBuf};

use mlxcel::family::mlx_rs::{Array, Dtype};
use serde_json::json;
use tempfile::TempDir;

use crate::support::convert::{convert, scores};
use crate::support::references::check_cases;
use crate::support::*;

fn tensors(model: &Path) -> std::collections::HashMap<String, Array> {
    Array::load_safetensors(model.join("model.safetensors")).unwrap()
}

#[test]
fn quantising_writes_the_tensors_that_mlx_lm_wrote() {
    for name in [
        "qwen2",
        "mixtral",
        "qwen3_moe",
        "nemotron_h",
        "glm4_moe",
        "gpt_oss-original",
        "granitemoe",
        "granitemoehybrid",
        "granitemoehybrid-dense",
        "lfm2_moe",
        "minimax_m2",
        "qwen3_next",
        "smollm3",
    ] {
        let folder = TempDir::new().unwrap();
        let target = folder.path().join("new/model");
        convert("-q --q-group-size 32", &checkpoint(name), &target);
        let (ours, theirs) = (tensors(&target), tensors(&checkpoint(format!("{name}-mlx4"))));
        // The fixtures have 8 bits in their down projections, and quantise some routers.
        let differs = |tensor: &str| {
            ["down_proj", ".router.", "shared_expert_gate"].iter().any(|part| tensor.contains(part))
        };
        for (tensor, want) in theirs.iter().filter(|(tensor, _)| !differs(tensor)) {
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
    for name in [
        "llama-mlxbits",
        "llama-mlxfp",
        "deepseek_v3-mlx4",
        "gpt_oss-original",
        "gpt_oss-original-mlx4",
        "gemma4-mlxvlm",
        "qwen3_5_moe-mlxvlm",
        "kimi_k25-mlx4",
        "laguna-mlx4",
        "prism_hadamard_qwen35",
        "prism_hadamard_qwen35-other",
    ] {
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
fn every_layout_of_experts_and_every_tower_survives_8_bits() {
    for name in [
        "cohere2_moe",
        "flint",
        "gemma4",
        "gemma4-moe",
        "gemma4_unified",
        "glm4_moe_lite",
        "gpt_oss",
        "gpt_oss-original",
        "kimi_k25",
        "laguna",
        "lfm2",
        "lfm3",
        "mistral3",
        "mistral4",
        "qwen3_5",
        "qwen3_5_moe",
        "qwen3_5_moe-other",
        "qwen3_vl_moe",
        "qwen3_vl_moe-other",
    ] {
        let folder = TempDir::new().unwrap();
        let target = folder.path().join("model");
        convert("-q --q-bits 8 --q-group-size 32 --dtype f32", &checkpoint(name), &target);
        let [original, converted] = [checkpoint(name), target].map(|model| {
            let mut command =
                mlxcel("generate -p 0123456789abcdef -n 0 --dtype f32 --prompt-logprobs", model);
            if checkpoint(name).join("wide.png").exists() {
                command.arg("--image").arg(checkpoint(name).join("wide.png"));
            }
            floats(&command.json()["prompt_logprobs"])
        });
        let mut errors =
            Vec::from_iter(original.iter().zip(&converted).map(|(a, b)| (a - b).abs()));
        errors.sort_by(f64::total_cmp);
        // The median, since rounding now and then sends a token to another expert.
        assert!(errors[errors.len() / 2] < 0.05, "{name}: {errors:?}");
    }
}

fn fp8(name: &str) -> PathBuf {
    fixtures().join("fp8").join(name)
}

#[test]
fn fp8_originals_convert_to_the_products_of_their_weights_and_scales() {
    for name in ["blocks", "rows", "tensor", "stacked", "stacked-transposed"] {
        let folder = TempDir::new().unwrap();
        let [exact, quantised] = ["exact", "quantised"].map(|name| folder.path().join(name));
        convert("--dtype f32", &fp8(name), &exact);
        check_cases(&exact, &fp8(name), "auto");

        convert("-q --q-group-size 32 --dtype f32", &fp8(name), &quantised);
        let in_two_steps = folder.path().join("again");
        convert("-q --q-group-size 32", &exact, &in_two_steps);
        assert_close(name, &scores(&quantised), &scores(&in_two_steps), 0.0);
    }
}

#[test]
fn experts_in_fp4_keep_their_values_and_under_quantisation_their_bits() {
    const EXPERT: &str = "layers.0.ffn.experts.1.w2.weight";
    const STACK: &str = "layers.0.ffn.switch_mlp.down_proj.weight";
    let (original, folder) = (fp8("fp4-experts"), TempDir::new().unwrap());
    let [exact, quantised, back] =
        ["exact", "quantised", "back"].map(|name| folder.path().join(name));
    convert("--dtype f32", &original, &exact);
    check_cases(&exact, &original, "auto");

    convert("-q --q-bits 8 --q-group-size 32 --dtype f32", &original, &quantised);
    assert_close("8 bits", &scores(&quantised), &scores(&exact), 0.2);
    convert("-d --dtype f32", &quantised, &back);
    let tensor = |model: &Path, name: &str| {
        let tensor = &Array::load_safetensors(model.join("model.safetensors")).unwrap()[name];
        tensor.to_vec_exact::<f32>().unwrap()
    };
    let expert = tensor(&exact, EXPERT);
    assert_eq!(tensor(&back, STACK)[expert.len()..][..expert.len()], expert);

    let damaged = copy_of(&original);
    edit_tensors(&damaged, |tensors| {
        tensors.insert(EXPERT.replace("weight", "scale"), Array::from_slice(&[127_u8], &[1, 1]));
    });
    let mut command = mlxcel("convert", damaged.path());
    command.arg("--mlx-path").arg(damaged.path().join("out")).fails(1, "w2.weight is in FP4");
}

#[test]
fn fp8_is_measured_and_loading_it_says_to_convert() {
    assert_eq!(mlxcel("inspect", fp8("blocks")).json()["quantization"], "fp8");
    mlxcel("generate -p x", fp8("blocks")).fails(1, "mlxcel convert");
}

#[test]
fn fp8_scales_that_do_not_fit_are_named() {
    let model = copy_of(fp8("blocks"));
    let attempt = |message: &str| {
        let mut command = mlxcel("convert", model.path());
        command.arg("--mlx-path").arg(model.path().join("out")).fails(1, message);
    };
    for block in [json!([128, 128]), json!([0, -1]), json!(null)] {
        let settings = json!({"quant_method": "fp8", "weight_block_size": block});
        set_field(&model, "config.json", "quantization_config", settings);
        attempt("do not cover");
    }
    edit_tensors(&model, |tensors| tensors.retain(|name, _| !name.ends_with("_scale_inv")));
    attempt("has no scales");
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
