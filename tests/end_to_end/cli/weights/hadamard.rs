//! Prism's packs. One that is misread would load all the same, and answer nonsense.

use mlxcel::family::mlx_rs::Array;
use serde_json::json;

use crate::support::*;

const PACK: &str = "prism_hadamard_qwen35";
const MODULE: &str = "language_model.model.layers.1.self_attn.k_proj";

/// Loading and dequantising must both fail.
fn assert_refused(model: &tempfile::TempDir, message: &str) {
    mlxcel("generate -p x", model.path()).fails(1, message);
    let mut command = mlxcel("convert -d", model.path());
    command.arg("--mlx-path").arg(model.path().join("out")).fails(1, message);
}

#[test]
fn signs_that_are_missing_or_are_no_signs_are_named() {
    let name = format!("{MODULE}.signs");
    let model = copy_of(PACK);
    edit_tensors(&model, |tensors| {
        tensors.insert(name.clone(), Array::from_slice(&[0.5_f32; 128], &[128]));
    });
    assert_refused(&model, &format!("{name} holds other numbers than 1 and -1"));
    edit_tensors(&model, |tensors| drop(tensors.remove(&name)));
    assert_refused(&model, &format!("{name} is missing"));
}

#[test]
fn a_list_of_modules_that_does_not_fit_the_weights_is_refused() {
    for (block, message) in [
        (json!(96), "blocks of 96, which is no power of two"),
        (json!(-128), "blocks of -128"),
        (json!(512), "does not divide into blocks of 512"),
        (json!("128"), "modules is wrong"),
        // The signs are then left over.
        (json!(0), "signs"),
    ] {
        let model = copy_of(PACK);
        let mut modules = read_json(model.path().join("config.json"))["modules"].take();
        modules[1]["block"] = block;
        set_field(&model, "config.json", "modules", modules);
        mlxcel("generate -p x", model.path()).fails(1, message);
    }
}

#[test]
fn a_pack_is_never_read_as_another_layout() {
    for (key, value, message) in [
        ("schema_version", json!(3), "schema_version is 3"),
        ("gdn_activation_layout", json!("tiled"), "gdn_activation_layout"),
        ("model_type", json!("qwen3_5"), "signs"),
    ] {
        let model = copy_of(PACK);
        set_field(&model, "config.json", key, value);
        assert_refused(&model, message);
    }
}
