//! What a stranger can get wrong. Each case runs under a memory cap, and must name its cause.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::*;

/// macOS does not enforce the cap.
fn capped(words: &str, model: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"ulimit -d 2000000 2>/dev/null; exec "$@""#,
        "sh",
        env!("CARGO_BIN_EXE_mlxcel"),
    ]);
    command.args(words.split_whitespace()).arg("--model").arg(model).env_remove("MLXCEL_KERNELS");
    command
}

#[test]
fn damaged_and_foreign_files_are_named() {
    const WEIGHTS: &str = "model.safetensors";
    let whole = fs::read(checkpoint("llama").join(WEIGHTS)).unwrap();
    let index =
        |shard: &str| json!({"weight_map": {"lm_head.weight": shard}}).to_string().into_bytes();
    for (removed, file, content, message) in [
        (WEIGHTS, WEIGHTS, whole[..whole.len() / 2].to_vec(), "model.safetensors is damaged"),
        (
            WEIGHTS,
            WEIGHTS,
            b"version https://git-lfs.github.com/spec/v1\n".to_vec(),
            "Git LFS pointer",
        ),
        (
            WEIGHTS,
            "model.safetensors.index.json",
            index("model-2.safetensors"),
            "model-2.safetensors is missing",
        ),
        (
            WEIGHTS,
            "model.safetensors.index.json",
            index("../model.safetensors"),
            "outside the model's folder",
        ),
        (WEIGHTS, "pytorch_model.bin", Vec::new(), "pytorch_model.bin is a GGUF or PyTorch file"),
        ("config.json", "model.gguf", Vec::new(), "model.gguf is a GGUF"),
        ("tokenizer.json", "tokenizer.json", b"{".to_vec(), "tokenizer.json is damaged"),
        (
            "chat_template.jinja",
            "chat_template.jinja",
            b"{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
                .to_vec(),
            "does not end",
        ),
        (
            "chat_template.jinja",
            "chat_template.jinja",
            b"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".to_vec(),
            "chat template failed",
        ),
        (
            "chat_template.jinja",
            "chat_template.jinja",
            b"{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}".to_vec(),
            "chat template failed",
        ),
    ] {
        let copy = copy_of("llama");
        fs::remove_file(copy.path().join(removed)).unwrap();
        fs::write(copy.path().join(file), content).unwrap();
        capped("generate -p x", copy.path()).fails(1, message);
    }
}

#[test]
fn zero_and_absurd_sizes_are_named() {
    for key in [
        "hidden_size",
        "vocab_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "max_position_embeddings",
    ] {
        for value in [0_u64, 1 << 40] {
            let copy = copy_of("llama");
            set_field(&copy, "config.json", key, value);
            capped("generate -p x", copy.path()).fails(1, key);
        }
    }
    for (name, key) in [
        ("llava", "patch_size"),
        ("gemma3", "image_size"),
        ("idefics3", "hidden_size"),
        ("llama4", "num_attention_heads"),
    ] {
        for value in [0_u64, 1 << 40] {
            let (copy, mut vision) = (
                copy_of(name),
                read_json(checkpoint(name).join("config.json"))["vision_config"].take(),
            );
            vision[key] = value.into();
            set_field(&copy, "config.json", "vision_config", vision);
            capped("generate -p x", copy.path()).fails(1, &format!("vision_config.{key}"));
        }
    }
}

#[test]
fn a_model_that_cannot_fit_is_refused_with_both_figures_until_the_limit_is_raised() {
    capped("generate -p x --memory-limit 100KB", &checkpoint("llama"))
        .fails(1, "bytes of memory, but the memory limit is 100000 bytes");
    let copy = copy_of("llama");
    for (key, value) in [("vocab_size", 1 << 22), ("hidden_size", 1 << 22), ("head_dim", 16)] {
        set_field(&copy, "config.json", key, value);
    }
    capped("generate -p x", copy.path()).fails(1, "GB of memory, but this machine has");
    capped("generate -p x --memory-limit 999TB", copy.path()).fails(1, "has shape");
}

#[test]
fn impossible_options_and_an_empty_prompt_are_named() {
    for (flags, message) in [
        ("-p x --temp NaN", "temperature is NaN"),
        ("-p x --top-p 1.5", "top-p is 1.5"),
        ("-p x --min-p -1", "min-p is -1"),
        ("-p x --frequency-penalty inf", "frequency-penalty is inf"),
        ("--prompt=", "the prompt is empty"),
    ] {
        capped(&format!("generate {flags}"), &checkpoint("llama")).fails(1, message);
    }
    let huge = file_with("word ".repeat(10_000_000));
    capped("generate", &checkpoint("llama"))
        .arg("--prompt-file")
        .arg(huge.path())
        .fails(1, "context of 1024");
}

#[test]
fn a_request_to_compile_that_cannot_be_met_is_refused() {
    let with = |value: &str, kernels: &str| {
        let mut command = mlxcel("generate -p x -n 1", checkpoint("llama"));
        command.env("MLXCEL_COMPILE", value).env("MLXCEL_KERNELS", kernels);
        command
    };
    with("yes", "mlx").fails(1, "MLXCEL_COMPILE is `yes`");
    with("1", "mlx").env("MLX_DISABLE_COMPILE", "1").fails(1, "MLX does not compile");
    if cfg!(all(target_arch = "x86_64", target_os = "linux")) {
        with("1", "mlx").env("PATH", "").fails(1, "`g++` is missing");
        with("1", "auto").fails(1, "set MLXCEL_KERNELS=mlx too");
        with("0", "auto").json();
    }
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let lines = file_with(r#"{"prompt": "x"}"#);
    let [mut batch, mut completions] =
        [mlxcel("generate -n 2", checkpoint("llama")), bare_mlxcel()];
    batch.arg("--batch").arg(lines.path());
    completions.args(["completions", "zsh"]);
    let others = ["generate -p x", "generate -p hello --ignore-eos", "inspect", "tokenize -p x"]
        .map(|words| mlxcel(words, checkpoint("llama")));
    for mut command in others.into_iter().chain([batch, completions]) {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{command:?}: {output:?}");
    }
}
