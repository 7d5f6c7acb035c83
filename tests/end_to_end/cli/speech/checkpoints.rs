//! Whisper as transformers and mlx-whisper store it, against transformers.

use std::fs;

use mlxcel::family::mlx_rs::Array;
use serde_json::json;
use tempfile::TempDir;

use crate::support::convert::convert;
use crate::support::hub_mock::{Hub, files_of};
use crate::support::speech::{assert_segments, cases, command_for, speech, text_of};
use crate::support::{Run, checkpoint, copy_of, mlxcel, set_field};

const LAYOUTS: [&str; 3] = ["whisper", "whisper-mlx", "whisper-mlx-4bit"];

#[test]
fn every_layout_gives_transformers_segments_on_both_kernels() {
    for (model, kernels) in LAYOUTS.into_iter().flat_map(|model| [(model, "auto"), (model, "mlx")])
    {
        for case in cases("tiny.json", model) {
            let transcript =
                command_for(&case, speech(model)).env("MLXCEL_KERNELS", kernels).json();
            assert_eq!(transcript["language"], case["language"], "{model} on {kernels}");
            assert_segments(&transcript["segments"], &case);
        }
    }
}

#[test]
fn half_precision_begins_as_f32_does_on_both_kernels() {
    let case = &cases("tiny.json", "whisper")[0];
    for (dtype, kernels) in [("auto", "auto"), ("auto", "mlx"), ("bf16", "mlx")] {
        let mut command =
            mlxcel(&format!("transcribe --word-timestamps --dtype {dtype}"), speech("whisper"));
        let transcript = command.arg(speech("en-short.flac")).env("MLXCEL_KERNELS", kernels).json();
        let [got, want] = [&transcript, case].map(|one| &one["segments"][0]["tokens"]);
        assert_eq!([&got[0], &got[1]], [&want[0], &want[1]], "{dtype} on {kernels}");
    }
}

#[test]
fn a_conversion_quantises_as_mlx_does_from_either_layout() {
    let folder = TempDir::new().unwrap();
    for source in ["whisper", "whisper-mlx"] {
        let target = folder.path().join(source);
        convert("-q --q-bits 4 --q-group-size 32", &speech(source), &target);
        let case = &cases("tiny.json", "whisper-mlx-4bit")[0];
        assert_segments(&command_for(case, &target).json()["segments"], case);
    }
}

#[test]
fn mlx_whispers_files_download_and_then_need_no_hub() {
    for model in ["whisper-mlx", "whisper-mlx-4bit"] {
        let hub = Hub::serving(files_of(speech(model).to_str().unwrap()));
        let case = &cases("tiny.json", model)[0];
        let transcribe = || hub.direct(command_for(case, "test/model")).json();
        assert_eq!(transcribe()["text"], text_of(case));
        assert_eq!(hub.requests_during(transcribe), 0);
    }
}

#[test]
fn inspect_counts_the_weights_and_the_memory_that_a_limit_must_leave() {
    let model = mlxcel("inspect --dtype f32", speech("whisper")).json();
    assert_eq!([&model["model_type"], &model["purpose"]], ["whisper", "transcription"]);
    let stored = Array::load_safetensors(speech("whisper/model.safetensors")).unwrap();
    assert_eq!(model["parameters"], stored.values().map(Array::size).sum::<usize>());
    // Two layers of keys and values, 32 wide, for 100 steps and for 24 tokens.
    assert_eq!(model["cache_bytes_at_full_context"], 2 * 2 * 32 * 4 * (100 + 24));

    let (least, case) =
        (model["least_memory_bytes"].as_u64().unwrap(), &cases("tiny.json", "whisper")[0]);
    let under = |limit: u64| {
        let mut command = command_for(case, speech("whisper"));
        command.arg(speech("en-short.flac")).arg(format!("--memory-limit={limit}"));
        command
    };
    assert_eq!(under(least).stdout_text(), under(1 << 30).stdout_text());
    under(least - 1).fails(1, "of memory, but the memory limit is");
}

#[test]
fn a_damaged_checkpoint_is_named() {
    let transcribe = |folder: &TempDir, expected| {
        mlxcel("transcribe", folder.path()).arg(speech("en-short.flac")).fails(1, expected);
    };
    let archive = fs::read(speech("whisper-mlx-4bit/weights.npz")).unwrap();
    for kept in [0, 100, archive.len() / 2, archive.len() - 1] {
        let copy = copy_of(speech("whisper-mlx-4bit"));
        fs::write(copy.path().join("weights.npz"), &archive[..kept]).unwrap();
        transcribe(&copy, "weights.npz is damaged");
    }
    for (key, value, expected) in [
        ("decoder_layers", json!(3), "tensor model.decoder.layers.2.self_attn"),
        ("encoder_layers", json!(1), "have no place in the model"),
        (
            "encoder_attention_heads",
            json!(5),
            "encoder_attention_heads is 5, which does not divide 32",
        ),
        ("scale_embedding", json!(true), "scale_embedding is true, which is not supported"),
    ] {
        let copy = copy_of(speech("whisper"));
        set_field(&copy, "config.json", key, value);
        transcribe(&copy, expected);
    }
    let copy = copy_of(speech("whisper"));
    fs::copy(checkpoint("llama/tokenizer.json"), copy.path().join("tokenizer.json")).unwrap();
    transcribe(&copy, "lacks Whisper's token");
}

#[test]
fn a_model_of_the_wrong_kind_is_told_where_to_go() {
    for model in LAYOUTS {
        mlxcel("generate --prompt hi", speech(model))
            .fails(1, "this is a speech model, which only transcribes; use `mlxcel transcribe`");
        mlxcel("embed hi", speech(model)).fails(1, "use `mlxcel transcribe`");
    }
    mlxcel("transcribe", checkpoint("llama"))
        .arg(speech("en-short.flac"))
        .fails(1, "this is a language model, not Whisper");
}
