//! Checkpoints as other converters leave them.

use std::fs;

use mlxcel::family::mlx_rs::Array;
use tempfile::TempDir;

use crate::support::convert::{convert, scores};
use crate::support::*;

#[test]
fn a_vision_family_without_its_tower_is_a_text_model() {
    for name in ["gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_vl"] {
        let model = copy_of(name);
        edit_tensors(&model, |tensors| {
            tensors.retain(|name, _| {
                !["vision", "visual", "projector"].iter().any(|part| name.contains(part))
            })
        });
        for keeps_config in [true, false] {
            if !keeps_config {
                set_field(&model, "config.json", "vision_config", ());
                fs::remove_file(model.path().join("processor_config.json")).unwrap();
            }
            assert_close(name, &scores(model.path()), &scores(&checkpoint(name)), 0.0);
            let mut command = mlxcel("generate -p x", model.path());
            command
                .arg("--image")
                .arg(checkpoint(name).join("wide.png"))
                .fails(1, "reads only text");
        }
    }
}

#[test]
fn a_tensor_that_nothing_reads_is_a_warning_and_survives_conversion() {
    let model = copy_of("llama");
    edit_tensors(&model, |tensors| {
        tensors.insert("model.extra".into(), Array::from_slice(&[-1_i8, 2], &[2]));
        tensors.insert("model.rotary_emb.inv_freq".into(), Array::from_f32(1.0));
    });
    let converted = model.path().join("converted");
    convert("--dtype f16", model.path(), &converted);
    let notes =
        String::from_utf8(mlxcel("generate -p x -n 1", &converted).output().unwrap().stderr)
            .unwrap();
    let warning = notes.lines().next().unwrap();
    assert!(
        warning.starts_with("warning: 1 of the tensors") && warning.ends_with(": model.extra"),
        "{notes}"
    );
    let tensors = Array::load_safetensors(converted.join("model.safetensors")).unwrap();
    assert_eq!(tensors["model.extra"].as_slice::<i8>(), [-1, 2]);
}

#[test]
fn prediction_layers_and_audio_towers_are_no_cause_for_a_warning() {
    for (name, part) in [
        ("qwen3_5-other", "mtp."),
        ("qwen3_next-other", "mtp."),
        ("glm4_moe-other", "eh_proj"),
        ("gemma4-other", "audio_tower"),
    ] {
        let tensors = Array::load_safetensors(checkpoint(name).join("model.safetensors")).unwrap();
        assert!(tensors.keys().any(|tensor| tensor.contains(part)), "{name}");
        let output = mlxcel("generate -p x -n 1", checkpoint(name)).output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && !notes.contains("warning"), "{name}: {notes}");
    }
}

#[test]
fn the_next_conversion_removes_what_a_killed_one_left() {
    let parent = TempDir::new().unwrap();
    let [dead, live] = [1, 2].map(|process| parent.path().join(format!(".out.partial-{process}")));
    for folder in [&dead, &live] {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("model.safetensors"), "half").unwrap();
    }
    let in_use = fs::File::open(&live).unwrap();
    in_use.lock().unwrap();
    let mut command = mlxcel("convert --mlx-path out", checkpoint("llama"));
    command.current_dir(parent.path()).stdout_text();
    assert_eq!((dead.exists(), live.exists()), (false, true));
}
