//! `/pause` and `/resume`.

use std::io::ErrorKind;

use serde_json::json;

use super::trainer::*;
use crate::support::http::*;
use crate::support::*;

fn is_paused(server: &Server) -> bool {
    server.send("GET /is_paused", "").json()["is_paused"] == true
}

#[test]
fn a_request_that_arrives_in_a_pause_gets_the_weights_that_follow_it() {
    let start = untrained();
    let trained = Policy::recorded(&checkpoint("llama"));
    let trainer = Trainer::start("--batch-size 1 --max-queue 0", &[("base", start.path())]);
    let server = &trainer.server;
    let reply = server.send("POST /pause?mode=keep&clear_cache=false", "");
    assert_eq!(reply.json(), json!({"status": "paused"}));
    let held = server.open(TEXT, "", trained.request("base"));
    server.await_metric("requests_awaiting_model", 1.0);
    server.send(TEXT, trained.request("base")).fails(429, "the queue is full");
    server.send("GET /health", "").json();
    server.send("GET /v1/models", "").json();

    trainer.update(trainer.save("step", &checkpoint("llama"), &[WEIGHTS])).json();
    assert!(is_paused(server));
    assert_eq!(server.send("POST /resume", "").json(), json!({"status": "resumed"}));
    trained.check(Reply::read(held));

    for query in ["mode=abort", "clear_cache=perhaps", "level=1"] {
        let name = query.split('=').next().unwrap();
        server.send(&format!("POST /pause?{query}"), "").fails(400, name);
    }
    assert!(!is_paused(server));
}

#[test]
fn a_pause_that_waits_is_answered_when_no_request_runs() {
    let trainer = Trainer::start(ONE_AT_A_TIME, &[("base", &checkpoint("llama"))]);
    let server = &trainer.server;
    let busy = trainer.keep_busy();
    let begin_pause = || {
        let pause = server.open("POST /pause?mode=wait", "", "");
        while !is_paused(server) {}
        pause
    };
    let pause = begin_pause();
    server.send("POST /resume", "").json();
    Reply::read(pause).fails(409, "resumed");

    let pause = begin_pause();
    pause.set_nonblocking(true).unwrap();
    assert_eq!(pause.peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    pause.set_nonblocking(false).unwrap();
    drop(busy);
    Reply::read(pause).json();
}

#[test]
fn a_paused_server_stops_and_answers_those_it_held() {
    let policy = Policy::recorded(&checkpoint("llama"));
    let trainer = Trainer::start("", &[("base", &checkpoint("llama"))]);
    trainer.server.send("POST /pause", "").json();
    let held = trainer.server.open(TEXT, "", policy.request("base"));
    trainer.server.await_metric("requests_awaiting_model", 1.0);
    assert!(trainer.server.stop("TERM").status.success());
    policy.check(Reply::read(held));
}
