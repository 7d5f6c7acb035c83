//! `keep_alive` and `/api/ps`, and the commands `ps` and `stop` that ask the same of a server.

use std::process::Command;

use serde_json::{Value, json};

use super::{CHAT, EMBED, GENERATE, fails};
use crate::server::policies::trainer::*;
use crate::support::adapters::adapter;
use crate::support::http::{Server, TEXT};
use crate::support::retrieval::tiny;
use crate::support::*;

fn loaded(server: &Server) -> Value {
    let models = server.send("GET /api/ps", "").json()["models"].take();
    models.as_array().unwrap().iter().map(|model| model["name"].clone()).collect()
}

fn ask(words: &str, server: &Server) -> Command {
    let mut command = bare_mlxcel();
    let port = server.address.rsplit(':').next().unwrap();
    command.args(words.split_whitespace()).args(["--port", port]).env_remove("MLXCEL_API_KEY");
    command
}

fn short(model: &str, keep_alive: impl Into<Value>) -> Value {
    let keep_alive = keep_alive.into();
    json!({"model": model, "prompt": "a", "stream": false, "options": {"num_predict": 2, "temperature": 0}, "keep_alive": keep_alive})
}

#[test]
fn a_request_loads_a_model_keeps_it_or_drops_it() {
    let (llama, bert) = (checkpoint("llama"), tiny("bert"));
    let server = Server::start(&mut serve("--idle-timeout 1000", &[("a", &llama), ("b", &bert)]));
    assert_eq!(
        server.send(CHAT, json!({"model": "a", "messages": []})).json()["done_reason"],
        "load"
    );
    server.send(EMBED, json!({"model": "b", "input": "a"})).json();
    assert_eq!(loaded(&server), json!(["a", "b"]));

    let seconds_left = |keep_alive: Value| {
        server.send(GENERATE, short("a", keep_alive)).json();
        let status = server.send("GET /status", "").json();
        status["models"][0]["unloads_in_seconds"]
            .as_f64()
            .map(|left| (left / 100.0).round() * 100.0)
    };
    for (keep_alive, want) in [
        (Value::Null, Some(1000.0)),
        (json!("5m"), Some(300.0)),
        (Value::Null, Some(300.0)),
        (json!("1h30m"), Some(5400.0)),
        (json!("1.5h"), Some(5400.0)),
        (json!(600.5), Some(600.0)),
        (json!("600"), Some(600.0)),
        (json!(-1), None),
        (json!("-1m"), None),
        (json!(1e300), None),
    ] {
        assert_eq!(seconds_left(keep_alive.clone()), want, "{keep_alive}");
    }
    server.send(GENERATE, short("a", 1e18)).json();
    assert!(
        server.send("GET /api/ps", "").json()["models"][0]["expires_at"].as_str().unwrap() > "2100"
    );

    for keep_alive in [json!(0), json!("0s"), json!("50ms")] {
        assert_eq!(server.send(GENERATE, short("a", keep_alive)).json()["eval_count"], 2);
        server.await_metric("loaded_models", 1.0);
    }
    // A model that is not loaded stays so.
    let loads = server.metric("model_loads_total");
    for name in ["a", "b"] {
        let reply = server.send(GENERATE, json!({"model": name, "keep_alive": 0})).json();
        assert_eq!(reply["done_reason"], "unload");
    }
    assert_eq!((loaded(&server), server.metric("model_loads_total")), (json!([]), loads));
}

#[test]
fn ps_shows_what_is_loaded_and_stop_lets_running_requests_end() {
    let trainer = Trainer::start(ONE_AT_A_TIME, &[("small", &checkpoint("llama"))]);
    let server = &trainer.server;
    let table = ask("ps", server).stdout_text();
    let rows =
        Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    assert_eq!(rows[0], "MODEL WEIGHTS CONTEXT STATE REQUESTS STAYS");
    assert!(
        rows[1].starts_with("small ")
            && rows[1].ends_with("1000000000 ready 0 until room is needed"),
        "{table}"
    );
    ask("stop smal", server).fails(1, "`smal` is not loaded; these are: small");

    let busy = trainer.keep_busy();
    let said = ask("stop small", server).output().unwrap().stderr;
    assert!(String::from_utf8(said).unwrap().contains("when its requests have ended"));
    let status = ask("ps", server).json();
    assert_eq!(
        (&status["models"][0]["requests"], &status["models"][0]["running"]),
        (&json!(1), &json!(1))
    );
    assert!(status["memory"]["used_bytes"].as_u64() < status["memory"]["budget_bytes"].as_u64());
    drop(busy);
    server.await_metric("loaded_models", 0.0);

    server.send(TEXT, json!({"prompt": "a", "max_tokens": 1})).json();
    ask("stop small", server).stdout_text();
    assert_eq!(ask("ps", server).json()["models"], json!([]));
}

#[test]
fn ps_says_when_there_is_no_server_or_no_key() {
    let server = Server::start(&mut mlxcel("serve --api-key secret", checkpoint("llama")));
    ask("ps", &server).fails(1, "MLXCEL_API_KEY");
    ask("ps --api-key secret", &server).stdout_text();
    let mut command = ask("ps", &server);
    drop(server);
    command.fails(1, "no server runs at http://127.0.0.1:");
}

#[test]
fn new_weights_and_adapters_are_never_dropped() {
    let (llama, start) = (checkpoint("llama"), untrained());
    let trainer = Trainer::start("", &[("updated", start.path()), ("adapted", &llama)]);
    let server = &trainer.server;
    let step = trainer.save("step", &llama, &[WEIGHTS]);
    server.send("POST /update_weights", json!({"model": "updated", "weight_dir": step})).json();
    let lora = trainer.save("lora", &adapter("peft-llama"), &[]);
    let request = json!({"model": "adapted", "lora_name": "terse", "lora_path": lora});
    assert_eq!(server.send("POST /v1/load_lora_adapter", request).status, 200);
    destroy(&step);
    destroy(&lora);

    for (name, reason) in [
        ("updated", "new weights"),
        ("adapted", "first unload terse"),
        ("terse", "first unload terse"),
    ] {
        ask(&format!("stop {name}"), server).fails(1, reason);
        fails(&server.send(CHAT, json!({"model": name, "keep_alive": 0})), 409, reason);
        server.send(GENERATE, short(name, 0)).json();
    }
    trainer.expect("updated", &Policy::recorded(&llama));
    trainer.expect("terse", &Policy::recorded(&adapter("peft-llama")));
    assert_eq!(ask("ps", server).stdout_text().matches("always").count(), 2);
    assert_eq!(server.metric("model_loads_total"), 3.0);
}
