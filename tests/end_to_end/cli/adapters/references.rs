//! Each adapter gives what the library that saved it computes, whether it is loaded or fused.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use mlxcel::family::mlx_rs::{Array, Dtype};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::adapters::*;
use crate::support::convert::{PROMPT, convert};
use crate::support::references::check_cases;
use crate::support::*;

/// Each with its base.
fn all() -> Vec<(PathBuf, PathBuf)> {
    let folders = fs::read_dir(adapter("")).unwrap().map(|entry| entry.unwrap().path());
    let base = |folder: &Path| {
        folder.join(read_json(folder.join("cases.json"))[0]["base"].as_str().unwrap())
    };
    folders.map(|folder| (base(&folder), folder)).collect()
}

fn check_loaded(kernels: &str) {
    for (base, folder) in all() {
        let mut cases = read_json(folder.join("cases.json"));
        for case in cases.as_array_mut().unwrap() {
            case["args"].as_array_mut().unwrap().extend([json!("--adapter-path"), json!(folder)]);
        }
        let recorded = TempDir::new().unwrap();
        fs::write(recorded.path().join("cases.json"), cases.to_string()).unwrap();
        check_cases(&base, recorded.path(), kernels);
    }
}

/// The fused model is `model` in the folder that is returned.
fn fuse(base: &Path, adapter: &Path) -> TempDir {
    let parent = TempDir::new().unwrap();
    let mut command = mlxcel("convert", base);
    command.arg("--adapter-path").arg(adapter).arg("--mlx-path").arg(parent.path().join("model"));
    command.stdout_text();
    parent
}

#[test]
fn with_the_default_kernels() {
    check_loaded("auto");
}

#[test]
fn with_mlx_operations() {
    check_loaded("mlx");
}

#[test]
fn when_fused() {
    for (base, folder) in all() {
        check_cases(&fuse(&base, &folder).path().join("model"), &folder, "auto");
    }
}

/// Granite's gate and up are one module as published, and two in mlx-lm's layout.
#[test]
fn one_that_was_trained_on_the_original_fits_its_conversion() {
    for (base, name) in [
        ("granitemoehybrid-dense", "peft-dora-joined"),
        ("granitemoehybrid-dense", "mlx-dora-apart"),
        ("granitemoe", "peft-granitemoe"),
    ] {
        let folder = TempDir::new().unwrap();
        let converted = folder.path().join("model");
        convert("-q --q-bits 8 --q-group-size 32 --dtype f32", &checkpoint(base), &converted);
        let scores = |model: &Path| {
            let words =
                format!("generate --dtype f32 -n 0 --prompt-logprobs --prompt-ids {PROMPT}");
            let mut command = mlxcel(&words, model);
            command.arg("--adapter-path").arg(adapter(name)).json()["prompt_logprobs"].take()
        };
        assert_close(name, &scores(&converted), &scores(&checkpoint(base)), 0.05);
        let fused = fuse(&converted, &adapter(name));
        let fused = crate::support::convert::scores(&fused.path().join("model"));
        assert_close(name, &fused, &scores(&converted), 2e-3);
    }
}

#[test]
fn a_fused_model_is_not_rounded() {
    for flags in ["-q", "--dtype bf16"] {
        let target = TempDir::new().unwrap();
        let mut command = mlxcel(&format!("convert {flags}"), checkpoint("llama"));
        command.arg("--adapter-path").arg(adapter("peft-llama"));
        command.arg("--mlx-path").arg(target.path().join("model")).fails(1, "written in f32");
    }
}

/// `run` gives the same with `adapter` as with it fused, and something else without.
fn assert_like_fused(base: &Path, adapter: &Path, run: impl Fn(&Path, &[&Path]) -> Value) {
    let loaded = run(base, &[Path::new("--adapter-path"), adapter]);
    assert_close(base, &loaded, &run(&fuse(base, adapter).path().join("model"), &[]), 2e-3);
    assert_ne!(loaded, run(base, &[]));
}

#[test]
fn a_prompt_with_an_image_is_adapted() {
    for name in ["gemma4", "llava", "qwen3_vl_moe"] {
        assert_like_fused(&checkpoint(name), &adapter(&format!("peft-{name}")), |model, more| {
            let mut command =
                mlxcel("generate --dtype f32 --logprobs --ignore-eos -n 3 --prompt Hi", model);
            command.arg("--image").arg(checkpoint(name).join("wide.png")).args(more);
            command.json()["logprobs"].clone()
        });
    }
}

#[test]
fn so_are_a_diffusion_model_and_a_perplexity() {
    let folder = copy_of(adapter("peft-llama"));
    let (base, weights) = (checkpoint("llada"), checkpoint("llada/model.safetensors"));
    let mut factors = HashMap::new();
    for (name, matrix) in Array::load_safetensors(weights).unwrap() {
        let Some(module) = name.strip_suffix("_proj.weight") else { continue };
        let noise = |shape: [i32; 2]| {
            let values = (0..shape[0] * shape[1]).map(|index| 0.3 * (index as f32 * 1.7).sin());
            Array::from_iter(values, &shape).as_dtype(Dtype::Float16).unwrap()
        };
        factors.insert(format!("{module}_proj.lora_A.weight"), noise([2, matrix.dim(1)]));
        factors.insert(format!("{module}_proj.lora_B.weight"), noise([matrix.dim(0), 2]));
    }
    edit_adapter(folder.path(), |tensors| *tensors = factors);
    assert_like_fused(&base, folder.path(), |model, more| {
        let words = "generate --dtype f32 --ignore-eos -n 8 --prompt-ids 60,70,80";
        mlxcel(words, model).args(more).json()["token_ids"].clone()
    });

    let text = file_with("The quick brown fox jumps over the lazy dog.");
    assert_like_fused(&checkpoint("llama"), &adapter("peft-llama"), |model, more| {
        let mut command = mlxcel("perplexity --dtype f32", model);
        json!([command.arg(text.path()).args(more).json()["perplexity"].as_f64().unwrap().ln()])
    });
}

#[test]
fn bench_runs_the_adapter() {
    let primitives = |more: &[&Path]| {
        let words = "bench --prompt-tokens 4 --generation-tokens 2 --num-trials 1 --batch-size 2";
        let step = &mlxcel(words, checkpoint("llama")).args(more).json()["decode_step"];
        ["primitives", "batch_primitives"].map(|key| step[key].as_u64().unwrap())
    };
    let adapted = primitives(&[Path::new("--adapter-path"), &adapter("peft-llama")]);
    assert!(adapted.iter().zip(primitives(&[])).all(|(adapted, base)| *adapted > base));
}
