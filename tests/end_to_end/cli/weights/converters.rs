//! Checkpoints as OptiQ and NVIDIA's Model Optimizer publish them.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use mlxcel::family::mlx_rs::Array;
use serde_json::json;
use tempfile::TempDir;

use crate::support::hub_mock::*;
use crate::support::*;

const CONVERSION: &str = "qwen3_5-mlxvlm";
const SIDECAR: &str = "optiq/optiq_vision.safetensors";

/// The conversion, with its tower moved to `file`.
fn optiq(file: &str) -> TempDir {
    let model = copy_of(CONVERSION);
    fs::create_dir(model.path().join("optiq")).unwrap();
    edit_tensors(&model, |tensors| {
        let tower: HashMap<_, _> =
            tensors.extract_if(|name, _| name.starts_with("vision_tower.")).collect();
        assert!(!tower.is_empty());
        Array::save_safetensors(&tower, None, model.path().join(file)).unwrap();
    });
    set_field(&model, "config.json", "optiq_vision", json!({"sidecar": SIDECAR}));
    model
}

fn describe(model: impl AsRef<Path>) -> std::process::Command {
    let mut command =
        mlxcel("generate --dtype f32 -n 5 --ignore-eos --logprobs -p x", model.as_ref());
    command.arg("--image").arg(checkpoint("llava/wide.png"));
    command
}

fn files_of(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = names.chain([SIDECAR.into()]);
    names.filter_map(|name| Some((name.clone(), fs::read(folder.join(name)).ok()?))).collect()
}

#[test]
fn a_tower_in_a_sidecar_is_read_and_downloaded() {
    let expected = &describe(checkpoint(CONVERSION)).json()["logprobs"];
    assert!(expected.is_array());
    for file in [SIDECAR, "optiq_vision.safetensors"] {
        let model = optiq(file);
        assert_eq!(&describe(&model).json()["logprobs"], expected, "{file}");
    }
    let hub = Hub::serving(files_of(optiq(SIDECAR).path()));
    assert_eq!(&hub.direct(describe("test/model")).json()["logprobs"], expected);
}

#[test]
fn a_sidecar_outside_the_folder_is_refused() {
    for (key, value) in [("optiq_vision", json!({"sidecar": "../a"})), ("mtp_file", json!("/a"))] {
        let model = copy_of(CONVERSION);
        set_field(&model, "config.json", key, value);
        mlxcel("generate -p x", model.path()).fails(1, "outside the model's folder");
    }
}

#[test]
fn an_unsupported_format_of_nvidias_is_named_before_its_weights_download() {
    let state = |model: &TempDir, algorithm: Option<&str>| {
        let settings =
            json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}});
        fs::write(model.path().join("hf_quant_config.json"), settings.to_string()).unwrap();
    };
    let model = copy_of("llama");
    state(&model, Some("W4A8_AWQ"));
    assert_eq!(mlxcel("inspect", model.path()).json()["quantization"], "modelopt W4A8_AWQ");
    let mut convert = mlxcel("convert", model.path());
    convert.arg("--mlx-path").arg(model.path().join("out")).fails(1, "`modelopt W4A8_AWQ`");
    let hub = Hub::serving(files_of(model.path()));
    hub.mlxcel("generate -p x -m test/model").fails(1, "`modelopt W4A8_AWQ`");
    assert!(hub.state().gets.iter().all(|get| get.file.ends_with(".json")));

    // The file says nothing of weights if only the KV cache is quantised, or if they were converted since.
    for (name, algorithm) in [("llama", None), ("llama-mlx4", Some("NVFP4"))] {
        let model = copy_of(name);
        state(&model, algorithm);
        let tokens = |model: &Path| mlxcel("generate -p x -n 4", model).json()["token_ids"].take();
        assert_eq!(tokens(model.path()), tokens(&checkpoint(name)));
    }
}
