//! Configs and weights as people have them, whole or not.

use std::fs;
use std::path::Path;

use mlx_rs::{Array, Dtype, ops};
use mlxcel_core::{Config, ErrorKind, KernelChoice, Precision, Weights};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_refused(folder: &Path, expected: &[&str]) -> ErrorKind {
    let error = try_load(folder, Precision::Auto, KernelChoice::Auto)
        .err()
        .unwrap_or_else(|| panic!("{expected:?} loaded"));
    assert!(
        expected.iter().all(|part| error.to_string().contains(part)),
        "{expected:?} is not in: {error}"
    );
    error.kind()
}

/// Converters write `quantization` twice.
fn set(config: &mut Value, key: &str, value: Value) {
    if key == "quantization" {
        config["quantization_config"] = value.clone();
    }
    config[key] = value;
}

fn take(object: &mut Value, key: &str) -> Value {
    object.as_object_mut().unwrap().remove(key).unwrap()
}

#[test]
fn every_spelling_of_rope_gives_the_same_logits() {
    let old = edited("llama", |config| {
        config["rope_scaling"]["type"] = take(&mut config["rope_scaling"], "rope_type")
    });
    let new = edited("llama", |config| {
        config["rope_parameters"] = take(config, "rope_scaling");
        config["rope_parameters"]["rope_theta"] = take(config, "rope_theta");
    });
    let (expected, unscaled) = (
        logits_of(&fixture("llama")),
        edited("llama", |config| drop(take(config, "rope_scaling"))),
    );
    assert_close("type", &logits_of(old.path()), &expected);
    assert_close("rope_parameters", &logits_of(new.path()), &expected);
    assert!(difference(&logits_of(unscaled.path()), &expected) > 0.1);
}

#[test]
fn an_override_under_another_prefix_still_applies() {
    let renamed = edited("llama-mlxbits", |config| {
        let overrides = config["quantization"].as_object().unwrap().clone();
        config["quantization"] = overrides
            .into_iter()
            .map(|(key, value)| (key.replace("model.", "language_model.model."), value))
            .collect();
    });
    assert_close("renamed", &logits_of(renamed.path()), &logits_of(&fixture("llama-mlxbits")));
}

fn unused_tensors(folder: &Path) -> Vec<String> {
    let config = Config::read(folder.join("config.json")).unwrap();
    let weights = Weights::open(folder, &config, Precision::Auto, KernelChoice::Auto).unwrap();
    mlxcel_models::load(&config, &weights).unwrap();
    weights.unused_tensors()
}

#[test]
fn only_tensors_that_no_layer_asks_for_are_reported_unused() {
    for name in table().into_iter().chain(DIFFUSION.map(String::from)) {
        assert_eq!(unused_tensors(&fixture(&name)), [""; 0], "{name}");
    }
    let stray = "model.layers.1.mlp.up_proj.global_scale";
    let folder = edited("llama", |_| {});
    edit_tensors(folder.path(), |tensors| {
        tensors.insert(stray.into(), Array::from_f32(2.0));
    });
    assert_eq!(unused_tensors(folder.path()), [stray]);
}

#[test]
fn a_quantised_kv_b_proj_equals_its_unpacked_values() {
    let [packed, unpacked] = [true, false].map(|packed| {
        let folder = edited("deepseek_v3", |config| {
            config["quantization"] = json!({"bits": 4, "group_size": 32})
        });
        edit_tensors(folder.path(), |tensors| {
            let name = |part: &str| format!("model.layers.0.self_attn.kv_b_proj.{part}");
            let (values, scales, biases) =
                ops::quantize(tensors[&name("weight")].as_dtype(Dtype::Float32).unwrap(), 32, 4)
                    .unwrap();
            if packed {
                tensors.extend([
                    (name("weight"), values),
                    (name("scales"), scales),
                    (name("biases"), biases),
                ]);
            } else {
                tensors.insert(
                    name("weight"),
                    ops::dequantize(values, scales, &biases, 32, 4).unwrap(),
                );
            }
        });
        logits_of(folder.path())
    });
    assert_close("kv_b_proj", &packed, &unpacked);
}

#[test]
fn gemma_survives_a_residual_stream_beyond_f16() {
    let loud = edited("gemma3_text", |_| {});
    edit_tensors(loud.path(), |tensors| {
        tensors.insert(
            "model.layers.0.post_feedforward_layernorm.weight".into(),
            Array::from_slice(&[200_000.0_f32; 64], &[64]),
        );
    });
    let half = try_load(loud.path(), Precision::F16, KernelChoice::Mlx).unwrap();
    assert!(difference(&full_logits(half.as_ref(), &prompt(40)), &logits_of(loud.path())) < 0.05);
}

#[test]
fn options_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("llama", "model_type", json!("rwkv"), "`rwkv`"),
        ("llama", "rope_scaling", json!({"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        ("llama", "hidden_act", json!("mish"), "hidden_act"),
        ("llama", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama", "quantization_config", json!({"quant_method": "hqq", "bits": 4}), "hqq"),
        ("llama", "quantization", json!({"bits": 7, "group_size": 64}), "quantization.bits"),
        ("llama", "quantization", json!({"mode": "ternary"}), "ternary"),
        ("qwen3", "layer_types", json!(["full_attention", "linear_attention"]), "layer_types"),
        ("cohere2", "use_qk_norm", json!(true), "use_qk_norm"),
        ("phi3", "lm_head_bias", json!(true), "lm_head_bias"),
        ("gemma3_text", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("deepseek_v3", "scoring_func", json!("softmax"), "scoring_func"),
        ("deepseek_v3", "quantization_config", json!({"quant_method": "fp8"}), "mlxcel convert"),
        ("llama", "quantization_config", json!({"quant_method": "hqq"}), "MLX conversion"),
        ("nemotron_h", "hybrid_override_pattern", json!("M-*MX"), "hybrid_override_pattern"),
        ("bailing_hybrid", "architectures", json!(["BailingMoeV2_5ForCausalLM"]), "BailingMoeV2_5"),
        ("qwen4_exp_text", "ple_storage", json!({"manifest": "table.json"}), "ple_storage"),
        ("glm5_next_text", "index_kpool_always_select_tail", json!(false), "select_tail"),
    ];
    for (name, key, value, expected) in cases {
        assert_eq!(
            assert_refused(edited(name, |config| config[key] = value).path(), &[expected]),
            ErrorKind::Unsupported
        );
    }
}

#[test]
fn a_config_that_contradicts_itself_or_its_weights_is_refused_by_name() {
    let cases: [(_, _, _, &[&str]); 13] = [
        ("llama", "hidden_size", json!(0), &["hidden_size"]),
        ("llama", "num_hidden_layers", json!(1_000_000_000), &["num_hidden_layers"]),
        ("llama", "num_key_value_heads", json!(3), &["num_key_value_heads"]),
        (
            "llama",
            "num_hidden_layers",
            json!(3),
            &["model.layers.2.self_attn.q_proj.weight is missing"],
        ),
        (
            "llama",
            "intermediate_size",
            json!(96),
            &["model.layers.0.mlp.gate_proj.weight", "[128, 64]", "[96, 64]"],
        ),
        ("llama-mlx4", "quantization", json!(null), &["embed_tokens.weight", "no quantization"]),
        ("mixtral", "num_experts_per_tok", json!(5), &["num_experts_per_tok"]),
        ("deepseek_v3", "n_group", json!(3), &["n_group"]),
        ("deepseek_v4", "compress_ratios", json!([0, 64, 4]), &["compress_ratios"]),
        ("qwen4_exp_text", "ple_layer_ids", json!([0]), &["ple_layer_ids", "from 1 to 2"]),
        ("qwen4_exp_text", "indexer_budget", json!(15), &["indexer_budget", "pools of 4"]),
        ("glm_moe_dsa", "indexer_types", json!(["shared", "full"]), &["indexer_types", "layer 0"]),
        (
            "inkling2_loop_text",
            "loop_config",
            json!({"core_start": 3, "core_end": 5}),
            &["loop_layer"],
        ),
    ];
    for (name, key, value, expected) in cases {
        assert_eq!(
            assert_refused(edited(name, |config| set(config, key, value)).path(), expected),
            ErrorKind::InvalidModel
        );
    }
}

#[test]
fn no_value_of_any_config_field_panics() {
    for name in mlxcel_models::model_types() {
        let original: Value =
            serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
        let folder = edited(name, |_| {});
        for key in original.as_object().unwrap().keys() {
            for value in [
                json!(null),
                json!(0),
                json!(1),
                json!(-1),
                json!(4096),
                json!(1e30),
                json!("x"),
                json!([]),
                json!({}),
            ] {
                let mut config = original.clone();
                config[key] = value;
                fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
                match try_load(folder.path(), Precision::Auto, KernelChoice::Auto) {
                    Ok(model) => assert_eq!(
                        full_logits(model.as_ref(), &[0; 3]).to_vec_exact::<f32>().unwrap().len(),
                        if key == "unpadded_vocab_size" { 3 } else { 3 * 320 }
                    ),
                    Err(error) => assert_ne!(
                        error.kind(),
                        ErrorKind::Backend,
                        "{name} {key} {}: {error}",
                        config[key]
                    ),
                }
            }
        }
    }
}

#[test]
fn a_damaged_file_is_refused_by_name() {
    let whole = fs::read(fixture("llama/model.safetensors")).unwrap();
    let cases: [(&str, &[u8], &str); 6] = [
        ("model.safetensors", &whole[..whole.len() - 1], "damaged"),
        ("model.safetensors", &whole[..100], "damaged"),
        ("model.safetensors", b"", "damaged"),
        ("model.safetensors", b"\x04\0\0\0\0\0\0\0junk", "damaged"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("config.json", b"{\"model_type\": ", "not a JSON object"),
    ];
    for (file, content, expected) in cases {
        let folder = edited("llama", |_| {});
        fs::write(folder.path().join(file), content).unwrap();
        assert_eq!(assert_refused(folder.path(), &[file, expected]), ErrorKind::InvalidModel);
    }
}

#[test]
fn a_missing_file_is_refused_by_name() {
    for (name, file) in [
        ("llama", "config.json"),
        ("llama", "model.safetensors"),
        ("llama-mlxbits", "model-00002-of-00002.safetensors"),
    ] {
        let folder = edited(name, |_| {});
        fs::remove_file(folder.path().join(file)).unwrap();
        assert_eq!(assert_refused(folder.path(), &[file, "missing"]), ErrorKind::NotFound);
    }
}

#[test]
fn a_shard_outside_the_folder_is_refused() {
    let folder = edited("llama-mlxbits", |_| {});
    let index = json!({"weight_map": {"lm_head.weight": "../model.safetensors"}});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(folder.path(), &["../model.safetensors", "outside"]);
}

#[test]
fn the_named_families_answer_as_the_registry_does() {
    fn check<M: mlxcel_core::LanguageModel>(
        name: &str,
        load_named: fn(&Config, &Weights) -> mlxcel_core::Result<M>,
    ) {
        let folder = fixture(name);
        let config = Config::read(folder.join("config.json")).unwrap();
        let weights = Weights::open(&folder, &config, Precision::F32, KernelChoice::Auto).unwrap();
        let named = load_named(&config, &weights).unwrap();
        let registered = load(&folder, KernelChoice::Auto);
        assert!(named.shares_prompt_ends() && registered.shares_prompt_ends(), "{name}");
        assert_close(
            name,
            &full_logits(&named, &prompt(8)),
            &full_logits(&*registered, &prompt(8)),
        );
    }
    check("cohere2", mlxcel_models::Cohere2Model::load);
    check("llama", mlxcel_models::Llama3Model::load);
    check("qwen3", mlxcel_models::Qwen3Model::load);
}
