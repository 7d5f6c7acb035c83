//! `mlxcel generate`: stops, sampling, output and errors.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

fn llama(flags: &str) -> Command {
    mlxcel(&format!("generate {flags}"), checkpoint("llama"))
}

#[test]
fn the_streamed_text_is_the_text_of_the_json() {
    let record = llama("-p hello -n 60").json();
    assert_eq!(
        llama("-p hello -n 60").stdout_text(),
        format!("{}\n", record["text"].as_str().unwrap())
    );
    assert_eq!(record["finish_reason"], "length");
    assert!(record.get("logprobs").is_none() && record.get("prompt_logprobs").is_none());
}

#[test]
fn an_end_token_from_any_file_stops() {
    let free = llama("-p hello -n 8").json();
    let tokens = free["token_ids"].as_array().unwrap();
    let vocab = read_json(checkpoint("llama/tokenizer.json"))["model"]["vocab"].clone();
    let spelling = vocab.as_object().unwrap().iter().find(|(_, id)| **id == tokens[2]).unwrap().0;
    let places = [
        ("config.json", "eos_token_id", tokens[2].clone()),
        ("generation_config.json", "eos_token_id", json!([2, tokens[2]])),
        ("tokenizer_config.json", "eos_token", json!({"content": spelling})),
    ];
    for (file, key, value) in places {
        let model = copy_of("llama");
        set_field(&model, file, key, value);
        let record = mlxcel("generate -p hello -n 8", model.path()).json();
        assert_eq!(
            (&record["token_ids"], &record["finish_reason"]),
            (&json!(tokens[..3]), &json!("stop")),
            "{file}"
        );
        assert_eq!(record["text"], llama("-p hello -n 2").json()["text"]);
        assert_eq!(
            mlxcel("generate -p hello -n 8 --ignore-eos", model.path()).json()["token_ids"],
            free["token_ids"]
        );
    }
}

#[test]
fn a_stop_string_over_several_tokens_is_cut_streamed_or_not() {
    let whole = llama("-p hello -n 200").json()["text"].as_str().unwrap().to_owned();
    let characters: Vec<char> = whole.chars().collect();
    let stop = String::from_iter(
        characters[4..].windows(2).find(|pair| pair.iter().all(char::is_ascii_graphic)).unwrap(),
    );
    let before = &whole[..whole.find(&stop).unwrap()];
    let stopped = || {
        let mut command = llama("-p hello -n 200 --stop never");
        command.args(["--stop", &stop]);
        command
    };
    let record = stopped().json();
    assert_eq!(
        (record["text"].as_str(), record["finish_reason"].as_str()),
        (Some(before), Some("stop"))
    );
    assert_eq!(stopped().stdout_text(), format!("{before}\n"));
}

#[test]
fn a_seed_repeats_and_logprobs_ignore_the_sampler() {
    let draw =
        |flags: &str| llama(&format!("-p hello -n 12 --ignore-eos --logprobs {flags}")).json();
    let tokens = |flags: &str| draw(flags)["token_ids"].clone();
    assert_eq!(tokens("--temp 1 --seed 1"), tokens("--temp 1 --seed 1"));
    assert_ne!(tokens("--temp 1 --seed 1"), tokens("--temp 1 --seed 2"));
    for only_the_best in ["--top-k 1", "--top-p 0.0001", "--min-p 1"] {
        assert_eq!(draw(&format!("--temp 5 {only_the_best}"))["logprobs"], draw("")["logprobs"]);
    }
    for penalty in
        ["--repetition-penalty 0.01", "--presence-penalty -50", "--frequency-penalty -50"]
    {
        assert_ne!(tokens(penalty), tokens(""), "{penalty}");
    }
}

#[test]
fn without_a_limit_generation_fills_the_context() {
    let record = llama("--prompt-ids 60,61 --ignore-eos").json();
    assert_eq!(
        (record["token_ids"].as_array().unwrap().len(), &record["finish_reason"]),
        (1022, &json!("length"))
    );
    assert_eq!(
        llama("--prompt-ids 60,61 -n 0 --prompt-logprobs").json()["prompt_logprobs"][0],
        Value::Null
    );
}

#[test]
fn bad_input_is_named() {
    let cases = [
        ("--prompt-ids 1,320", 1, "token id 320"),
        ("-p hello --context-length 8", 1, "context of 8"),
        ("-p hello --stop=", 1, "stop string is empty"),
        ("--prompt-file absent.txt", 1, "absent.txt"),
        ("-p hello --prompt-ids 1", 2, "cannot be used with"),
        ("--prompt-ids 1 --system-prompt x", 2, "cannot be used with"),
        ("-p hello --logprobs", 2, "--json"),
        ("-p hello --prefill-step-size 0", 2, "--prefill-step-size"),
        ("", 2, "--prompt"),
    ];
    for (flags, status, expected) in cases {
        llama(flags).fails(status, expected);
    }
    llama("-p hello").env("MLXCEL_KERNELS", "cuda").fails(1, "MLXCEL_KERNELS");
    llama("-p hello --threads 1").env("MLXCEL_KERNELS", "mlx").fails(1, "thread count");
    bare_mlxcel().args(["generate", "-p", "hello"]).fails(1, "SmolLM2");
    mlxcel("generate -p hello", "./no/such/folder").fails(1, "./no/such/folder");
    mlxcel("generate -p hello", checkpoint("llama/config.json")).fails(1, "is a file");
}

#[test]
fn a_missing_or_damaged_tokenizer_is_named() {
    let model = copy_of("llama");
    fs::write(model.path().join("tokenizer.json"), "{").unwrap();
    mlxcel("generate -p hello", model.path()).fails(1, "tokenizer.json is damaged");
    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    mlxcel("generate -p hello", model.path()).fails(1, "tokenizer.json is missing");
}
