//! Where `serve` and `chat` get their defaults for sampling. `generate`, told each setting, is the
//! reference.

use std::fs;

use mlxcel::{Model, Sampling};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::http::*;
use crate::support::*;

const STATED: &str = r#"{"do_sample": true, "temperature": 1.7, "top_k": 40, "top_p": 0.9,
    "min_p": 0.1, "repetition_penalty": 1.3}"#;
const STATED_AS_FLAGS: &str = "--top-k 40 --top-p 0.9 --min-p 0.1 --repetition-penalty 1.3";

fn with_config(fixture: &str, config: &str) -> TempDir {
    let model = copy_of(fixture);
    fs::write(model.path().join("generation_config.json"), config).unwrap();
    model
}

fn generated(flags: &str) -> String {
    let words = format!("generate -p hello -n 24 --seed 5 {flags}");
    mlxcel(&words, checkpoint("llama")).json()["text"].as_str().unwrap().into()
}

fn served(model: &TempDir, flags: &str, mut request: Value) -> String {
    let server = Server::start(&mut mlxcel(&format!("serve -n 24 {flags}"), model.path()));
    request["messages"] = json!([{"role": "user", "content": "hello"}]);
    request["seed"] = 5.into();
    server.send(CHAT, request).json()["choices"][0]["message"]["content"].as_str().unwrap().into()
}

/// The answer, and the warnings.
fn chatted(model: &TempDir, flags: &str) -> (String, String) {
    let output =
        mlxcel(&format!("chat -n 24 --seed 5 {flags}"), model.path()).with_stdin(b"hello\n");
    let [answer, notes] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (answer.strip_suffix('\n').expect(&notes).into(), notes)
}

#[test]
fn a_request_outranks_a_flag_which_outranks_the_checkpoint() {
    let model = with_config("llama", STATED);
    let flags = "--temp 3 --top-k 3 --top-p 0.5 --min-p 0.01";
    let all =
        json!({"temperature": 0.6, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1});
    let cases = [
        ("", json!({}), format!("--temp 1.7 {STATED_AS_FLAGS}")),
        ("", json!({"temperature": 0}), "--repetition-penalty 1.3".into()),
        (flags, json!({}), format!("{flags} --repetition-penalty 1.3")),
        (flags, all, "--temp 0.6".into()),
        ("--ignore-generation-config", json!({}), "--temp 1".into()),
    ];
    let mut seen = Vec::new();
    for (flags, request, meaning) in cases {
        let expected = generated(&meaning);
        assert_eq!(served(&model, flags, request), expected, "{meaning}");
        assert!(!seen.contains(&expected), "{meaning} tells nothing apart");
        seen.push(expected);
    }
}

#[test]
fn chat_samples_as_the_checkpoint_says_and_generate_stays_greedy() {
    let model = with_config("llama", STATED);
    let greedy = generated("");
    assert_eq!(chatted(&model, "").0, generated(&format!("--temp 1.7 {STATED_AS_FLAGS}")));
    let (answer, notes) = chatted(&model, "--top-k 2 --repetition-penalty 1");
    assert_eq!(answer, generated("--temp 1.7 --top-k 2 --top-p 0.9 --min-p 0.1"));
    assert!(!notes.contains("warning"), "{notes}");
    assert_eq!(chatted(&model, "--ignore-generation-config").0, greedy);
    assert_eq!(mlxcel("generate -p hello -n 24", model.path()).json()["text"], greedy);
}

#[test]
fn odd_values_are_left_out_with_a_warning() {
    let odd = r#"{"temperature": "hot", "top_p": 7, "top_k": 2.5, "repetition_penalty": 0,
        "min_p": Infinity, "do_sample": true}"#;
    let (answer, notes) = chatted(&with_config("llama", odd), "");
    assert_eq!(answer, generated("--temp 1"));
    for key in ["temperature", "top_p", "top_k", "repetition_penalty", "min_p"] {
        assert!(notes.contains(&format!("generation_config.json: {key} is ")), "{notes}");
    }
}

#[test]
fn the_library_reads_only_what_the_file_states() {
    let mut fallback = Sampling::default();
    fallback.temperature = 0.25;
    fallback.top_k = 9;
    for (fixture, config, temperature, top_k) in [
        ("llama", "{}", 0.25, 9),
        ("llama", r#"{"do_sample": null, "temperature": null, "top_k": NaN}"#, 0.25, 9),
        ("llama", r#"{"do_sample": true}"#, 1.0, 9),
        ("llama", r#"{"do_sample": false, "temperature": 0.7, "top_k": 20.0}"#, 0.0, 20),
        ("llama", r#"{"temperature": 0.7, "top_k": -1}"#, 0.7, 0),
        // A diffusion model would refuse a top-k.
        ("llada", r#"{"temperature": 0.7, "top_k": 20}"#, 0.7, 9),
    ] {
        let model = Model::load(with_config(fixture, config).path()).unwrap();
        let sampling = model.recommended_sampling(fallback.clone());
        assert_eq!((sampling.temperature, sampling.top_k), (temperature, top_k), "{config}");
    }
}

#[test]
fn each_model_of_a_server_has_its_own_defaults() {
    let greedy = with_config("llama", r#"{"do_sample": false}"#);
    let silent = with_config("llama", "{}");
    let server = Server::start(mlxcel("serve -n 24", greedy.path()).arg("-m").arg(silent.path()));
    for (model, meaning) in [(&greedy, ""), (&silent, "--temp 1")] {
        let request = json!({"model": model.path(), "seed": 5,
            "messages": [{"role": "user", "content": "hello"}]});
        let reply = server.send(CHAT, request).json();
        assert_eq!(reply["choices"][0]["message"]["content"], generated(meaning));
    }
}
