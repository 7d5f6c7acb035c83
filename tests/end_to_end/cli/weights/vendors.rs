//! AWQ, GPTQ, compressed-tensors and NVIDIA's exports, each packed by its own library.

use std::fs;
use std::path::{Path, PathBuf};

use mlxcel::family::mlx_rs::{Array, Dtype, ops};
use mlxcel::{ErrorKind, Loader};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::arbitrary::{self, check};
use crate::support::convert::{PROMPT, convert, scores};
use crate::support::hub_mock::{Hub, files_of};
use crate::support::references::check_cases;
use crate::support::*;

const HELD: [&str; 8] = [
    "awq",
    "awq-gemv",
    "compressed",
    "compressed-floats",
    "gptq",
    "gptq-v2",
    "nvfp4",
    "nvfp4-with-fp8",
];
const NOT_HELD: [&str; 2] = ["compressed-small-groups", "gptq-act-order"];

fn vendor(name: &str) -> PathBuf {
    fixtures().join("vendors").join(name)
}

fn set_setting(model: &TempDir, key: &str, value: Value) {
    let mut settings = read_json(model.path().join("config.json"))["quantization_config"].take();
    settings[key] = value;
    set_field(model, "config.json", "quantization_config", settings);
}

fn converted(flags: &str, source: &Path) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let target = folder.path().join("model");
    convert(flags, source, &target);
    (folder, target)
}

#[test]
fn what_mlx_holds_loads_with_the_values_that_its_library_gives() {
    for name in HELD {
        for kernels in ["auto", "mlx"] {
            check_cases(&vendor(name), &vendor(name), kernels);
        }
    }
}

#[test]
fn every_type_of_activations_stays_near_the_exact_scores() {
    for name in HELD {
        let exact = floats(&scores(&vendor(name)));
        for (kernels, dtype) in [("auto", "auto"), ("mlx", "auto"), ("mlx", "f16"), ("mlx", "bf16")]
        {
            let words =
                format!("generate --dtype {dtype} -n 0 --prompt-logprobs --prompt-ids {PROMPT}");
            let got = mlxcel(&words, vendor(name)).env("MLXCEL_KERNELS", kernels).json();
            assert_close((name, kernels, dtype), &got["prompt_logprobs"], &json!(exact), 0.15);
        }
    }
}

#[test]
fn large_activations_do_not_overflow_f16_before_a_global_scale_applies() {
    let model = copy_of(vendor("nvfp4-with-fp8"));
    // The norm grows by as much as the layers after it shrink.
    map_tensors(&model, |name, tensor| {
        let factor = match () {
            () if name.ends_with("post_attention_layernorm.weight") => 64.0,
            () if name.ends_with("_scale_2") && !name.contains("down_proj") => 1.0 / 64.0,
            () => return (name, tensor),
        };
        (name, (&tensor * factor).as_dtype(tensor.dtype()).unwrap())
    });
    let words = format!("generate --dtype f16 -n 0 --prompt-logprobs --prompt-ids {PROMPT}");
    let got = mlxcel(&words, model.path()).env("MLXCEL_KERNELS", "mlx").json();
    assert_close("f16", &got["prompt_logprobs"], &scores(&vendor("nvfp4-with-fp8")), 0.05);
}

#[test]
fn every_format_converts_with_and_without_its_codes() {
    for name in HELD.into_iter().chain(NOT_HELD) {
        for flags in ["--dtype f32", "-d --dtype f32"] {
            let (_folder, model) = converted(flags, &vendor(name));
            check_cases(&model, &vendor(name), "auto");
            let has_codes = !flags.contains("-d ") && name != "gptq-act-order";
            let config = read_json(model.join("config.json"));
            assert_eq!(config["quantization"].is_object(), has_codes, "{name} {flags}");
            assert!(config["quantization_config"]["quant_method"].is_null(), "{name}");
        }
    }
}

#[test]
fn quantising_keeps_the_vendors_codes_and_rounds_the_rest() {
    const MODULE: &str = "model.layers.0.self_attn.q_proj";
    let tensors = |model: &Path| Array::load_safetensors(model.join("model.safetensors")).unwrap();
    let (_folder, model) = converted("-q --q-bits 8", &vendor("gptq"));
    let (ours, theirs) = (tensors(&model), tensors(&vendor("gptq")));
    let codes = theirs[&format!("{MODULE}.qweight")].t().as_dtype(Dtype::Uint32).unwrap();
    assert!(ours[&format!("{MODULE}.weight")].eq_values(&codes).unwrap());
    assert_eq!(ours["model.embed_tokens.weight"].shape(), [320, 64 * 8 / 32]);
    // Of AutoGPTQ's biases, only those that the model has are left.
    let biases = Vec::from_iter(ours.keys().filter(|name| name.ends_with(".bias")));
    assert_eq!(biases.len(), 3, "{biases:?}");
    assert_close("-q", &scores(&model), &scores(&vendor("gptq")), 0.1);
}

#[test]
fn a_bias_that_the_model_lacks_is_refused_unless_it_is_zero() {
    let model = copy_of(vendor("gptq"));
    map_tensors(&model, |name, tensor| {
        let is_made_up = name.ends_with("o_proj.bias");
        (name, if is_made_up { ops::ones_like(&tensor).unwrap() } else { tensor })
    });
    mlxcel("generate -p x", model.path()).fails(1, "o_proj.bias");
}

#[test]
fn loading_what_mlx_cannot_hold_says_to_convert_before_any_weights_download() {
    for name in NOT_HELD {
        let hub = Hub::serving(files_of(&format!("../vendors/{name}")));
        hub.mlxcel("generate -p x -m test/model").fails(1, "mlxcel convert");
        assert!(hub.state().gets.iter().all(|get| get.file.ends_with(".json")), "{name}");
        assert!(mlxcel("inspect", vendor(name)).json()["load_error"].is_string());
    }
    // The tensors decide, whatever the config says.
    let model = copy_of(vendor("gptq-act-order"));
    set_setting(&model, "desc_act", json!(false));
    mlxcel("generate -p x", model.path()).fails(1, "act-order");
}

#[test]
fn variants_that_would_be_misread_are_refused() {
    let online = json!({"config_groups": {"a": {"apply": [{"location": "input"}]}}});
    for (name, key, value) in [
        ("awq", "version", json!("gemv_fast")),
        ("awq", "bits", json!(3)),
        ("gptq", "checkpoint_format", json!("marlin")),
        ("gptq", "pack_dtype", json!("int16")),
        ("gptq", "bits", json!(6)),
        ("compressed", "format", json!("marlin-24")),
        ("compressed", "sparsity_config", json!({"format": "sparse-24-bitmask"})),
        ("compressed", "transform_config", online),
        ("nvfp4-with-fp8", "quant_algo", json!("NVFP4_AWQ")),
    ] {
        let model = copy_of(vendor(name));
        set_setting(&model, key, value);
        mlxcel("generate -p x", model.path()).fails(1, "not supported");
        let mut convert = mlxcel("convert", model.path());
        convert.arg("--mlx-path").arg(model.path().join("out")).fails(1, "not supported");
    }
}

#[test]
fn the_config_alone_gives_the_size_that_the_files_have() {
    for name in HELD {
        let model = copy_of(vendor(name));
        let bits = || mlxcel("inspect", model.path()).json()["bits_per_weight"].as_f64().unwrap();
        let of_files = bits();
        fs::remove_file(model.path().join("model.safetensors")).unwrap();
        assert!((bits() / of_files - 1.0).abs() < 0.04, "{name}: {} for {of_files}", bits());
    }
}

#[test]
fn experts_that_are_rewritten_as_they_load_are_never_left_on_the_disk() {
    let in_least_memory = |model: &Path| {
        let least = mlxcel("inspect --dtype f32", model).json()["least_memory_bytes"].take();
        let flags =
            format!("--dtype f32 --memory-limit {least} --prompt-logprobs --prompt-ids {PROMPT}");
        let answer = mlxcel(&format!("generate -n 0 {flags}"), model).json();
        assert_close(model, &answer["prompt_logprobs"], &scores(model), 1e-4);
        answer["expert_misses"].is_number()
    };
    let (_folder, model) = converted("", &vendor("awq"));
    assert_eq!([in_least_memory(&vendor("awq")), in_least_memory(&model)], [false, true]);
}

#[test]
fn any_tensor_may_be_missing_or_misshapen() {
    let shapes =
        [&[][..], &[0], &[1], &[2], &[1, 1], &[0, 8], &[3, 5], &[8, 8], &[64, 1], &[2, 4, 8]];
    let types = [Dtype::Int32, Dtype::Int8, Dtype::Uint8, Dtype::Float16, Dtype::Int64];
    let stand_in = proptest::option::weighted(
        0.9,
        (select(shapes.to_vec()), proptest::option::of(select(types.to_vec()))),
    );
    check(400, (select(HELD.to_vec()), any::<Index>(), stand_in), |(name, index, stand_in)| {
        let model = copy_of(vendor(name));
        edit_tensors(&model, |tensors| {
            let mut names =
                Vec::from_iter(tensors.keys().filter(|name| name.contains("layers")).cloned());
            names.sort();
            let name = index.get(&names);
            let old = tensors.remove(name).unwrap();
            if let Some((shape, dtype)) = stand_in {
                tensors.insert(
                    name.clone(),
                    ops::ones_dtype(shape, dtype.unwrap_or(old.dtype())).unwrap(),
                );
            }
        });
        if let Err(error) = Loader::new(model.path()).load() {
            prop_assert!(
                matches!(error.kind(), ErrorKind::InvalidModel | ErrorKind::Unsupported),
                "{error}"
            );
        }
        Ok(())
    });
}

#[test]
fn any_setting_is_read_or_refused() {
    const KEYS: &str = "bits group_size version desc_act dynamic config_groups ignore format quant_algo \
        quantized_layers modules_to_not_convert transform_config sparsity_config lm_head";
    let edges = select(vec![
        json!(0),
        json!(-1),
        json!(i32::MAX),
        json!(["re:(?<=", "*"]),
        json!({"+:.*": {"bits": 0}}),
    ]);
    let names = Vec::from_iter(HELD.into_iter().filter(|name| *name != "nvfp4"));
    let change = (
        select(names),
        select(Vec::from_iter(KEYS.split_whitespace())),
        prop_oneof![edges, arbitrary::json()],
    );
    check(300, change, |(name, key, value)| {
        let model = copy_of(vendor(name));
        set_setting(&model, key, value);
        if let Err(error) = Loader::new(model.path()).load() {
            prop_assert!(
                matches!(error.kind(), ErrorKind::InvalidModel | ErrorKind::Unsupported),
                "{error}"
            );
        }
        Ok(())
    });
}
