//! `--adapter`, and the routes that load and unload one.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::trainer::*;
use crate::support::http::*;
use crate::support::*;

/// Both are for the `llama` fixture.
fn adapters() -> [PathBuf; 2] {
    ["peft-llama", "peft-patterns"].map(|name| fixtures().join("adapters").join(name))
}

fn load(trainer: &Trainer, name: &str, folder: &Path, more: Value) -> Reply {
    let body = with(json!({"lora_name": name, "lora_path": folder}), more);
    trainer.server.send("POST /v1/load_lora_adapter", body)
}

/// Loads a copy of `source`, which is gone right after.
#[track_caller]
fn swap_in(trainer: &Trainer, name: &str, source: &Path) {
    let step = trainer.save("secret-step", source, &[]);
    load(trainer, name, &step, json!({})).json();
    destroy(&step);
}

fn unload(trainer: &Trainer, name: &str) -> Reply {
    trainer.server.send("POST /v1/unload_lora_adapter", json!({"lora_name": name}))
}

fn listed(server: &Server) -> Value {
    let list = server.send("GET /v1/models", "").json();
    let describe = |model: &Value| json!([model["id"], model["parent"], model["max_model_len"]]);
    list["data"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn a_name_chooses_an_adapter_or_the_base_or_is_refused() {
    let llama = checkpoint("llama");
    let folders = adapters();
    let mut command = serve("--context-length 200", &[("base", &llama)]);
    for (name, folder) in ["one", "team/two"].iter().zip(&folders) {
        command.arg("--adapter").arg(format!("{name}={}", folder.display()));
    }
    let server = Server::start(&mut command);
    let [one, two] = folders.each_ref().map(|folder| Policy::recorded(folder));
    let base = Policy::recorded(&llama);
    let cases =
        [(Some("one"), &one), (Some("team/two"), &two), (Some("base"), &base), (None, &base)];
    let sent = cases.map(|(name, policy)| server.open(TEXT, "", policy.request(name)));
    for ((name, policy), connection) in cases.into_iter().zip(sent) {
        let reply = Reply::read(connection);
        assert_eq!(reply.json()["model"], name.unwrap_or("base"));
        policy.check(reply);
    }
    server.send(TEXT, base.request("on")).fails(404, "the models are base, one, team/two");
    let expected = json!([["base", null, 200], ["one", "base", 200], ["team/two", "base", 200]]);
    assert_eq!(listed(&server), expected);
    assert_eq!(server.send("GET /v1/models/team/two", "").json()["parent"], "base");
    server.send("GET /v1/models/on", "").fails(404, "names no model");
}

#[test]
fn a_mistake_in_the_flag_stops_the_server() {
    let [folder, _] = adapters();
    let start = |model: &str, prefix: &str| {
        let mut command = serve("", &[("base", &checkpoint(model))]);
        command.arg("--adapter").arg(format!("{prefix}{}", folder.display()));
        command
    };
    start("llama", "").fails(2, "a name and a folder");
    start("llama", "base=").fails(1, "are called `base`");
    start("llama-head64", "mine=").fails(1, "--adapter mine: ");
    serve("--adapter a=b", &[]).fails(1, "needs the --model");
}

#[test]
fn a_request_keeps_its_adapter_when_that_is_replaced_or_unloaded() {
    let llama = checkpoint("llama");
    let folders = adapters();
    let policies = folders.each_ref().map(|folder| Policy::recorded(folder));
    let base = Policy::recorded(&llama);
    let trainer = Trainer::start(ONE_AT_A_TIME, &[("base", &llama)]);
    let server = &trainer.server;
    trainer.expect("secret", &base);

    let busy = trainer.keep_busy();
    let mut begun = Vec::new();
    for (folder, policy) in folders.iter().zip(&policies) {
        swap_in(&trainer, "secret", folder);
        begun.push((policy, server.open(TEXT, "", policy.request("secret"))));
        server.await_metric("waiting_sequences", begun.len() as f64);
    }
    unload(&trainer, "secret").json();
    server.send(TEXT, base.request("secret")).fails(404, "the models are base");
    unload(&trainer, "secret").fails(404, "names no loaded adapter");
    drop(busy);
    for (policy, connection) in begun {
        policy.check(Reply::read(connection));
    }
    trainer.expect(Value::Null, &base);

    let log = trainer.server.stop("TERM");
    assert!(log.status.success() && !String::from_utf8_lossy(&log.stderr).contains("secret"));
}

#[test]
fn a_bad_adapter_leaves_the_old_one_serving() {
    let [first, second] = adapters();
    let trainer = Trainer::start("", &[("base", &checkpoint("llama"))]);
    swap_in(&trainer, "policy", &second);
    let step = trainer.save("step", &first, &[]);
    load(&trainer, "base", &step, json!({})).fails(409, "the name of a model");
    load(&trainer, "", &step, json!({})).fails(400, "`lora_name` is empty");
    load(&trainer, "policy", &step, json!({"load_inplace": false})).fails(409, "load_inplace");

    let tensors = step.join("adapter_model.safetensors");
    let bytes = fs::read(&tensors).unwrap();
    fs::write(&tensors, &bytes[..bytes.len() - 1]).unwrap();
    load(&trainer, "policy", &step, json!({})).fails(400, "adapter_model.safetensors");
    destroy(&step);
    load(&trainer, "policy", &step, json!({})).fails(404, "is missing");
    trainer.expect("policy", &Policy::recorded(&second));
}

#[test]
fn new_weights_wait_until_the_adapters_are_unloaded() {
    let [folder, _] = adapters();
    let start = untrained();
    let trainer = Trainer::start("", &[("base", start.path())]);
    let step = trainer.save("weights", &checkpoint("llama"), &[WEIGHTS]);
    swap_in(&trainer, "policy", &folder);
    trainer.update(&step).fails(409, "first unload policy");
    unload(&trainer, "policy").json();
    trainer.update(&step).json();
    swap_in(&trainer, "policy", &folder);
    trainer.expect("policy", &Policy::recorded(&folder));

    let flags = format!("--adapter-path {}", folder.display());
    let trainer = Trainer::start(&flags, &[("base", &checkpoint("llama"))]);
    trainer.update(trainer.save("weights", start.path(), &[])).fails(400, "--adapter-path");
    trainer.expect("base", &Policy::recorded(&folder));
}

#[test]
fn a_model_stays_in_memory_while_it_has_an_adapter() {
    let [first, second] = adapters();
    let llama = checkpoint("llama");
    let other = checkpoint("qwen2");
    let trainer = Trainer::start("--idle-timeout 1", &[("other", &other), ("base", &llama)]);
    load(&trainer, "policy", &trainer.save("step", &first, &[]), json!({"model": "base"})).json();
    swap_in(&trainer, "policy", &second);
    assert_eq!(listed(&trainer.server)[2][1], "base");
    // It is used later than the adapter's model, and so would go later.
    trainer.expect("other", &Policy::recorded(&other));
    trainer.server.await_metric("loaded_models", 1.0);
    trainer.expect("policy", &Policy::recorded(&second));
    unload(&trainer, "policy").json();
    trainer.server.await_metric("loaded_models", 0.0);
}

#[test]
fn no_prefix_outlives_its_adapter() {
    let [first, second] = adapters();
    let disk = TempDir::new().unwrap();
    let flags = format!("--prefix-cache-dir {}", disk.path().display());
    let trainer = Trainer::start(&flags, &[("base", &checkpoint("llama"))]);
    trainer.cached_tokens("base");
    let of_base = await_entries(disk.path(), 1);
    let files_of_base = files_in(disk.path());

    swap_in(&trainer, "policy", &first);
    assert_eq!([(); 2].map(|()| trainer.cached_tokens("policy")), [0, 59]);
    await_entries(disk.path(), of_base.len() + 1);
    swap_in(&trainer, "policy", &second);
    assert_eq!([(); 2].map(|()| trainer.cached_tokens("policy")), [0, 59]);
    unload(&trainer, "policy").json();
    assert_eq!(trainer.cached_tokens("base"), 59);
    assert!(trainer.server.stop("TERM").status.success());
    assert_eq!(files_in(disk.path()), files_of_base);
}
