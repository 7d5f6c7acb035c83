//! MLX's converters keep `modules.json` or not, and drop the modules' folders.

use std::fs;

use mlxcel::family::mlx_rs::Array;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::hub_mock::Hub;
use crate::support::retrieval::*;
use crate::support::*;

const GEMMA: &str = "gemma3_text-plain-dense";

fn converted(name: &str) -> TempDir {
    let model = variant(name, &Value::Null);
    map_tensors(&model, |name, tensor| (format!("model.{name}"), tensor));
    for (index, module) in ["2_Dense", "3_Dense"].into_iter().enumerate() {
        let file = model.path().join(module).join("model.safetensors");
        if file.exists() {
            let weight = Array::load_safetensors(file).unwrap().remove("linear.weight").unwrap();
            edit_tensors(&model, |tensors| {
                drop(tensors.insert(format!("dense.{index}.weight"), weight))
            });
        }
    }
    for entry in fs::read_dir(&model)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir())
    {
        fs::remove_dir_all(entry).unwrap();
    }
    model
}

#[test]
fn a_conversion_gives_the_originals_vectors_from_a_folder_and_from_the_hub() {
    for name in [GEMMA, "qwen3"] {
        let (model, case) = (converted(name), case_of(name));
        assert_matches(&command_for(&case, &model, "--dtype f32").json(), &case, TOLERANCE);

        let read = |entry: fs::DirEntry| {
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        };
        let hub = Hub::serving(fs::read_dir(&model).unwrap().flatten().map(read).collect());
        for offline in ["0", "1"] {
            let mut command = hub.direct(command_for(&case, "test/model", "--dtype f32"));
            assert_matches(&command.env("HF_HUB_OFFLINE", offline).json(), &case, TOLERANCE);
        }
    }
}

#[test]
fn embeddinggemma_needs_no_list_of_modules_but_does_need_its_dense_layers() {
    let (model, case) = (converted(GEMMA), case_of(GEMMA));
    fs::remove_file(model.path().join("modules.json")).unwrap();
    assert_matches(&command_for(&case, &model, "--dtype f32").json(), &case, TOLERANCE);
    let bare = variant(GEMMA, &json!({"modules.json": null}));
    mlxcel("embed a", bare.path()).fails(1, "dense.0.weight");
}

#[test]
fn a_qwen3_language_model_without_modules_gives_its_last_token() {
    let (model, case) = (converted("qwen3"), case_of("qwen3"));
    fs::remove_file(model.path().join("modules.json")).unwrap();
    set_field(&model, "config.json", "architectures", json!(["Qwen3ForCausalLM"]));
    let result = command_for(&case, &model, "--dtype f32").json();
    // The original also lists `Normalize`.
    let normalised = result["embeddings"].as_array().unwrap().iter().map(floats).map(|vector| {
        let length = vector.iter().map(|value| value * value).sum::<f64>().sqrt();
        Vec::from_iter(vector.iter().map(|value| value / length))
    });
    assert_vectors("qwen3", &json!(Vec::from_iter(normalised)), &case["embeddings"], TOLERANCE);
}
