//! Every front end answers over several hosts as it does on one.

use std::fs;
use std::process::Command;

use mlxcel::{ErrorKind, GenerateOptions, Loader, Model, Precision, Prompt};
use serde_json::{Value, json};

use super::support::*;
use crate::support::http::{CHAT, Server, TEXT};
use crate::support::references::check_case;
use crate::support::*;

/// Checks one case of each family: the last with an image, or else the last.
fn check_families(count: usize, kernels: &str) {
    for entry in fs::read_dir(checkpoint("")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name.contains('-') || name.ends_with("llada") {
            continue;
        }
        let cases = read_json(entry.path().join("cases.json"));
        let has_image = |case: &&Value| case["args"].to_string().contains("--image");
        let case = cases.as_array().unwrap().iter().max_by_key(has_image).unwrap();
        check_case(&entry.path(), &entry.path(), case, |generate, model| {
            let hosts = Hosts::new(count);
            let start = |rank| {
                let mut worker = hosts.worker(rank, "--dtype f32", model);
                Process::start(worker.env("MLXCEL_KERNELS", kernels))
            };
            let workers = (1..count).map(start).collect();
            generate.args(["--hosts", &hosts.0.join(",")]).env("MLXCEL_KERNELS", kernels);
            let record = generate.json();
            all_end_well(workers);
            record
        });
    }
}

#[test]
fn every_family_gives_its_recorded_results_on_two_hosts() {
    check_families(2, "auto");
}

#[test]
fn every_family_gives_its_recorded_results_on_three_hosts_with_mlx_operations() {
    check_families(3, "mlx");
}

/// What a command prints for `input`: on one host, and on three.
fn on_one_and_three(words: &str, loading: &str, model: &str, input: &str) -> [String; 2] {
    let words = format!("{words} {loading}");
    let hosts = Hosts::new(3);
    let workers = hosts.start_workers(loading, checkpoint(model));
    let commands = [mlxcel(&words, checkpoint(model)), hosts.command(&words, checkpoint(model))];
    let outputs = commands.map(|mut command| {
        let output = command.with_stdin(input.as_bytes());
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    });
    all_end_well(workers);
    outputs
}

#[test]
fn a_batch_has_its_scores_samples_schemas_and_draft_tokens() {
    let schema = json!({"type": "array", "items": {"enum": [1, 22]}, "minItems": 2, "maxItems": 3});
    let lines = [
        json!({"prompt": "one two one two one two", "max_tokens": 30, "ignore_eos": true}),
        json!({"prompt_ids": vec![61; 200], "prompt_logprobs": true, "logprobs": true}),
        json!({"prompt": "three", "n": 3, "temperature": 1, "seed": 7}),
        json!({"prompt": "four", "json_schema": schema}),
    ];
    let input = lines.map(|line| format!("{line}\n")).concat();
    let draft = format!("--draft-model {}", checkpoint("llama").display());
    for (model, drafting, loading) in [
        ("jamba", "--prompt-lookup", "--dtype f32"),
        ("gemma4_text", "--prompt-lookup", "--dtype bf16 --kv-bits 8"),
        ("llama", &draft, "--dtype f32"),
    ] {
        let words = format!("generate --batch - -n 12 {drafting}");
        let [alone, split] = on_one_and_three(&words, loading, model, &input).map(|output| {
            let keys = ["token_ids", "logprobs", "prompt_logprobs", "finish_reason"];
            let records = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            Vec::from_iter(records.map(|record| keys.map(|key| record[key].clone())))
        });
        assert_eq!(alone.len(), 6);
        assert_eq!(split, alone, "{model}");
    }
}

#[test]
fn a_chat_has_the_same_turns() {
    let words = "chat -n 8 --temp 0 --ignore-eos";
    let [alone, split] = on_one_and_three(words, "--dtype f32", "gemma2", "one\ntwo\n");
    assert!(!alone.trim().is_empty());
    assert_eq!(split, alone);
}

#[test]
fn a_server_reuses_prefixes_and_lets_its_workers_go() {
    let hosts = Hosts::new(2);
    let model = checkpoint("qwen3_next");
    let workers = hosts.start_workers("--dtype f32", &model);
    let split = Server::start(&mut hosts.command("serve --dtype f32", &model));
    let alone = Server::start(&mut mlxcel("serve --dtype f32", &model));
    let question = json!({"role": "user", "content": "a question that is worth keeping"});
    let answer = json!({"role": "assistant", "content": "yes"});
    let mut cached = Value::Null;
    for messages in [json!([question]), json!([question, answer, question])] {
        let body = json!({"messages": messages, "max_tokens": 6, "seed": 3, "logprobs": true});
        let [split, alone] = [&split, &alone].map(|server| server.send(CHAT, &body).json());
        assert_eq!([&split["choices"], &split["usage"]], [&alone["choices"], &alone["usage"]]);
        cached = split["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    }
    assert!(cached.as_u64().unwrap() > 0);

    // The workers serve one load only.
    let unloading = split.send("POST /api/generate", json!({"keep_alive": 0}));
    assert!(unloading.status == 409 && unloading.body.contains("split over several hosts"));

    drop(split.open(TEXT, "", json!({"prompt": vec![61; 200], "stream": true})));
    assert!(split.stop("TERM").status.success());
    all_end_well(workers);
}

#[test]
fn layers_and_caches_are_dealt_by_each_host_s_memory() {
    let model = checkpoint("gemma2");
    let loading = "--dtype f32 --context-length 64";
    let inspect = |limit: u64| mlxcel(&format!("inspect {loading} --memory-limit {limit}"), &model);
    let size = inspect(1).json();
    let needed = ["weight_bytes", "cache_bytes_at_full_context"].map(|key| size[key].as_u64());
    let needed: u64 = needed.into_iter().flatten().sum();
    assert_eq!(size["machines"], Value::Null);
    assert_eq!(inspect(needed).json()["machines"], 1);
    let limit = needed * 3 / 4;
    assert!(inspect(limit).stdout_text().contains("machines      2 like this one"));

    let limited = |limit: u64| format!("{loading} --memory-limit {limit}");
    let generate = "generate --prompt-ids 60,61,62 -n 60 --ignore-eos";
    let alone = mlxcel(&format!("{generate} {loading}"), &model).json();
    mlxcel(&format!("{generate} {}", limited(limit)), &model).fails(1, "split it with --hosts");
    let split = |first: u64, second: u64| {
        let hosts = Hosts::new(2);
        let mut workers = hosts.start_workers(&limited(second), &model);
        let record = hosts.command(&format!("{generate} {}", limited(first)), &model).json();
        assert_eq!(record["token_ids"], alone["token_ids"]);
        workers.remove(0).ends(0)
    };
    split(limit, limit);
    assert!(split(1 << 30, 3 << 30).contains("runs layers 1 to 3"));
    assert!(split(3 << 30, 1 << 30).contains("runs layers 3 to 3"));

    let hosts = Hosts::new(2);
    let mut workers = hosts.start_workers(&limited(needed / 3), &model);
    let words = format!("{generate} {}", limited(needed / 3));
    hosts.command(&words, &model).fails(1, "the model does not fit these hosts");
    workers.remove(0).fails("the model does not fit these hosts");
}

#[test]
fn a_program_splits_a_model_once() {
    // Joining changes the environment, so it gets a process with no other test in it.
    const INNER: &str = "MLXCEL_TEST_ALONE";
    if std::env::var_os(INNER).is_none() {
        let mut inner = Command::new(std::env::current_exe().unwrap());
        let log = inner.arg("a_program_splits_a_model_once").env(INNER, "1").stdout_text();
        return assert!(log.contains("1 passed"), "{log}");
    }
    let hosts = Hosts::new(2);
    let workers = hosts.start_workers("--dtype f32", checkpoint("llama"));
    let loader = Loader::new(checkpoint("llama")).precision(Precision::F32);
    let tokens = |model: &Model| {
        let mut options = GenerateOptions::default();
        options.max_tokens = Some(9);
        model.generate(Prompt::Tokens(vec![60; 5]), &options).unwrap().finish().unwrap().token_ids
    };
    let split = loader.clone().hosts(&hosts.0).load().unwrap();
    assert_eq!(tokens(&split), tokens(&loader.load().unwrap()));
    let refusal = split.load_adapter(fixtures().join("adapters")).err().unwrap();
    assert!(refusal.to_string().contains("cannot be used with --hosts"));
    drop(split);
    all_end_well(workers);

    let refusal = loader.hosts(&hosts.0).load().err().unwrap();
    assert!(refusal.kind() == ErrorKind::Unsupported && refusal.to_string().contains("only once"));
}
