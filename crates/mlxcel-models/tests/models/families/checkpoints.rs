//! Checkpoints that are odd in the ways that published ones are, and load all the same.

use std::fs;
use std::path::Path;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::join;
use mlxcel_core::{Config, ErrorKind, KernelChoice, Precision, Weights};
use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_same_as(folder: &Path, name: &str) {
    assert_close(name, &logits_of(folder), &logits_of(&fixture(name)));
}

#[test]
fn whole_shards_load_beside_a_stale_index_or_none() {
    let folder = edited("llama-mlxbits", |_| {});
    let index = folder.path().join("model.safetensors.index.json");
    let stale = json!({"weight_map": {"lm_head.weight": "model-00005-of-00005.safetensors"}});
    fs::write(&index, stale.to_string()).unwrap();
    assert_same_as(folder.path(), "llama-mlxbits");
    fs::remove_file(index).unwrap();
    assert_same_as(folder.path(), "llama-mlxbits");

    fs::remove_file(folder.path().join("model-00001-of-00002.safetensors")).unwrap();
    let error = try_load(folder.path(), Precision::Auto, KernelChoice::Auto).err().unwrap();
    assert!(error.to_string().ends_with("model-00001-of-00002.safetensors is missing"), "{error}");
}

#[test]
fn a_llama_4_without_experts_is_dense() {
    let parameters = |fields: Value| {
        let config = Config::read(fixture("llama4_text/config.json")).unwrap().with_fields(fields);
        let weights = Weights::blueprint(&config, Precision::Auto, KernelChoice::Auto).unwrap();
        mlxcel_models::load(&config, &weights).unwrap();
        weights.parameters()
    };
    let dense = parameters(json!({"moe_layers": [], "interleave_moe_layer_step": 1}));
    assert_ne!(dense, parameters(json!({})));
    for layers in [json!([]), json!(null)] {
        assert_eq!(
            parameters(json!({"moe_layers": layers, "interleave_moe_layer_step": 0})),
            dense
        );
    }
}

#[test]
fn shapes_decide_a_modules_format_whatever_the_config_names() {
    for settings in [json!({"bits": 4.0, "group_size": 32.0}), json!({"mode": "mxfp8"})] {
        let folder = edited("llama-mlxbits", |config| config["quantization"] = settings);
        assert_same_as(folder.path(), "llama-mlxbits");
    }
}

#[test]
fn a_tied_checkpoint_uses_a_stored_head_only_if_it_differs() {
    let with_head = |factor: f32| {
        let folder = edited("qwen2", |_| {});
        edit_tensors(folder.path(), |tensors| {
            let table = &tensors["model.embed_tokens.weight"];
            let head = table.multiply(Array::from_f32(factor)).unwrap();
            tensors.insert("lm_head.weight".into(), head.as_dtype(table.dtype()).unwrap());
        });
        folder
    };
    let bytes_of = |folder: &Path| {
        let config = Config::read(folder.join("config.json")).unwrap();
        let weights = Weights::open(folder, &config, Precision::Auto, KernelChoice::Auto).unwrap();
        mlxcel_models::load(&config, &weights).unwrap();
        assert_eq!(weights.unused_tensors(), [""; 0]);
        weights.bytes()
    };
    assert_eq!(bytes_of(with_head(1.0).path()), bytes_of(&fixture("qwen2")));
    let negated = logits_of(&fixture("qwen2")).negative().unwrap();
    assert_close("own head", &logits_of(with_head(-1.0).path()), &negated);
}

/// Adds a tensor of eight zero bytes, as MLX could not.
fn append_tensor(folder: &Path, name: &str, dtype: &str, shape: Value) {
    let path = folder.join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    let end = data.len();
    header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + 8]});
    let header = header.to_string().into_bytes();
    let length = (header.len() as u64).to_le_bytes();
    fs::write(path, [&length, &header[..], data, &[0; 8]].concat()).unwrap();
}

#[test]
fn a_type_that_mlx_lacks_matters_only_if_its_tensor_is_needed() {
    let folder = edited("llama", |_| {});
    append_tensor(folder.path(), "loss", "F64", json!([]));
    append_tensor(folder.path(), "codes", "F8_E5M2", json!([8]));
    assert_same_as(folder.path(), "llama");

    let folder = edited("llama", |_| {});
    edit_tensors(folder.path(), |tensors| drop(tensors.remove("model.norm.weight")));
    append_tensor(folder.path(), "model.norm.weight", "F64", json!([1]));
    let error = try_load(folder.path(), Precision::Auto, KernelChoice::Auto).err().unwrap();
    assert!(error.to_string().contains("model.norm.weight has type F64"), "{error}");
}

/// macOS has no such names.
#[cfg(target_os = "linux")]
#[test]
fn a_folders_name_need_not_be_utf_8() {
    use std::os::unix::ffi::OsStrExt;
    let parent = tempfile::TempDir::new().unwrap();
    let folder = parent.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    fs::rename(edited("llama", |_| {}).path(), &folder).unwrap();
    assert_same_as(&folder, "llama");
}

#[test]
fn a_file_that_is_cut_during_loading_is_named() {
    let folder = edited("llama", |_| {});
    let config = Config::read(folder.path().join("config.json")).unwrap();
    let weights = Weights::open(folder.path(), &config, Precision::Auto, KernelChoice::Auto);
    let path = folder.path().join("model.safetensors");
    fs::File::options().write(true).open(path).unwrap().set_len(4000).unwrap();
    let error = mlxcel_models::load(&config, &weights.unwrap()).err().unwrap();
    assert!(
        error.to_string().contains("model.safetensors is damaged: it has 4000 bytes"),
        "{error}"
    );
    assert_eq!(error.kind(), ErrorKind::InvalidModel);
}

#[test]
fn a_text_model_loads_from_within_mlx_vlms_wrapper() {
    for name in ["llama", "lfm2", "gpt_oss", "qwen3_moe-mlx4"] {
        let folder = edited(name, |_| {});
        edit_tensors(folder.path(), |tensors| {
            let wrap = |(name, tensor)| (format!("language_model.{name}"), tensor);
            *tensors = tensors.drain().map(wrap).collect();
        });
        assert_same_as(folder.path(), name);
    }
}

#[test]
fn modules_load_under_the_names_that_transformers_has_for_them() {
    for (name, published, other) in [
        ("flint", "softmax_offset", "sinks"),
        ("laguna", "experts.e_score", "gate.e_score"),
        ("laguna", "shared_expert.", "shared_experts."),
        ("lfm3", "self_attn.gate_proj", "self_attn.g_proj"),
    ] {
        let folder = edited(name, |_| {});
        edit_tensors(folder.path(), |tensors| {
            assert!(tensors.keys().any(|tensor| tensor.contains(published)), "{name}");
            let rename = |(name, tensor): (String, _)| (name.replace(published, other), tensor);
            *tensors = tensors.drain().map(rename).collect();
        });
        assert_same_as(folder.path(), name);
    }
}

#[test]
fn codes_may_be_stored_as_bytes() {
    let folder = edited("laguna-mlx4", |_| {});
    edit_tensors(folder.path(), |tensors| {
        for codes in tensors.values_mut().filter(|tensor| tensor.dtype() == Dtype::Uint32) {
            *codes = codes.view_dtype(Dtype::Uint8).unwrap();
        }
    });
    assert_same_as(folder.path(), "laguna-mlx4");
}

#[test]
fn stacked_experts_may_have_their_gate_and_up_joined() {
    let folder = edited("laguna-mlx4", |_| {});
    edit_tensors(folder.path(), |tensors| {
        for part in ["weight", "scales", "biases"] {
            let name = |projection| format!("model.layers.1.mlp.switch_mlp.{projection}.{part}");
            let halves = ["gate_proj", "up_proj"].map(|half| tensors.remove(&name(half)).unwrap());
            tensors.insert(name("gate_up_proj"), join(&halves, 1).unwrap());
        }
    });
    assert_same_as(folder.path(), "laguna-mlx4");
}

#[test]
fn a_bias_in_a_conversion_of_flint_steers_its_router() {
    let with_bias = |bias: [f32; 3]| {
        let folder = edited("flint", |_| {});
        edit_tensors(folder.path(), |tensors| {
            tensors.insert("model.layers.1.mlp.expert_bias".into(), Array::from_slice(&bias, &[3]));
        });
        difference(&logits_of(folder.path()), &logits_of(&fixture("flint")))
    };
    assert_eq!(with_bias([0.0; 3]), 0.0);
    assert!(with_bias([0.0, -1.0, 0.0]) > 0.01);
}
