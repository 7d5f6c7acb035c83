//! Which server an agent gets.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use super::stand_in::*;
use crate::support::http::{MESSAGES, Server};
use crate::support::hub_mock::{Hub, files_of};
use crate::support::*;

#[test]
fn its_own_has_a_key_says_nothing_and_ends_with_it() {
    let agents = Agents::new();
    let (port, _kept) = closed_port();
    let [mut first, mut second] =
        [(); 2].map(|()| agents.start(&mut agents.command(&format!("claude llama --port {port}"))));
    let key = |launched: &Launched| launched.environment["ANTHROPIC_AUTH_TOKEN"].clone();
    assert_eq!(first.ask().json()["model"], "llama");
    assert_eq!(send(&first.url(), MESSAGES, &key(&second), "llama").status, 401);

    let output = first.end("exit 42");
    assert_eq!(output.status.code(), Some(42));
    let notes = String::from_utf8(output.stderr).unwrap();
    let last = format!("starting claude with llama, on a server of its own at {}\n", first.url());
    assert!(output.stdout.is_empty() && notes.ends_with(&last), "{notes}");
    assert!(notes.starts_with("warning: the context has") && notes.lines().count() == 2, "{notes}");
    assert!(!is_listening(&first.url()));
    second.ask().json();
    assert!(second.end("exit").status.success() && is_empty(&agents.home));
}

#[test]
fn flags_reach_its_own() {
    let agents = Agents::new();
    let words =
        "claude -m llama --port 0 --context-length 50000 --no-speculation --api-key made-up";
    let launched = agents.start(&mut agents.command(words));
    assert_eq!(launched.environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], "50000");
    let tokens = |launched: &Launched| {
        let reply = send(&launched.url(), MESSAGES, "made-up", "llama").json();
        reply["usage"]["input_tokens"].as_u64().unwrap()
    };
    let with_system = agents.start(agents.command(words).args(["--system-prompt", "-- a, b"]));
    assert!(tokens(&with_system) > tokens(&launched));
}

#[test]
fn one_that_runs_is_used_and_left_running() {
    let server = Server::start(&mut mlxcel("serve", checkpoint("llama")));
    let agents = Agents::new();
    let command =
        |more: &str| agents.command(&format!("claude --port {} {more}", port_of(&server)));
    for model in ["", "-m ./llama/"] {
        let mut launched = agents.start(&mut command(model));
        assert_eq!(launched.url(), format!("http://{}", server.address));
        assert!(launched.end("exit").status.success());
        launched.ask().json();
    }
    command("qwen3").fails(1, "but not qwen3\nname a model that it has, or pass --port 0");
    command("llama --kv-bits 8").fails(1, "--kv-bits=8 cannot change the server");
}

#[test]
fn a_missing_key_or_choice_is_asked_for() {
    let mut serve = mlxcel("serve --api-key made-up -m llama", "qwen3");
    let server = Server::start(serve.current_dir(checkpoint("")));
    let agents = Agents::new();
    let command =
        |more: &str| agents.command(&format!("claude --port {} {more}", port_of(&server)));
    command("llama").fails(1, "MLXCEL_API_KEY");
    command("llama --api-key wrong").fails(1, "MLXCEL_API_KEY");
    command("--api-key made-up").fails(1, "has llama, qwen3; choose one with --model");
    agents.command("claude --port 0").fails(1, "no model was named");
}

#[test]
fn another_program_is_told_apart_and_gets_no_key() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let request = thread::spawn(move || {
        let (mut connection, _) = listener.accept().unwrap();
        let lines = BufReader::new(&connection).lines().map(Result::unwrap);
        let head = String::from_iter(lines.take_while(|line| !line.is_empty()));
        connection.write_all(b"HTTP/1.1 401 No\r\nContent-Length: 2\r\n\r\n{}").unwrap();
        head
    });
    let agents = Agents::new();
    agents
        .command(&format!("codex llama --port {port} --api-key made-up"))
        .fails(1, "is not mlxcel");
    assert!(!request.join().unwrap().contains("made-up"));
}

#[test]
fn a_missing_agent_is_found_before_any_download() {
    let hub = Hub::serving(files_of("llama"));
    let agents = Agents::new();
    let command = |agent: &str| hub.direct(agents.command(&format!("{agent} test/model --port 0")));
    for (agent, package) in [
        ("claude", "@anthropic-ai/claude-code"),
        ("codex", "@openai/codex"),
        ("opencode", "opencode-ai"),
    ] {
        command(agent)
            .env("PATH", agents.home.path())
            .fails(1, &format!("npm install -g {package}"));
    }
    assert_eq!(hub.state().requests, 0);
    assert_eq!(agents.start(&mut command("claude")).ask().json()["model"], "test/model");
}

#[test]
fn a_failure_to_load_shows_its_cause() {
    let agents = Agents::new();
    let damaged = copy_of("llama");
    fs::write(damaged.path().join("tokenizer.json"), "{").unwrap();
    let command = |more: &str| agents.command(&format!("claude --port 0 {more}"));
    command("").arg(damaged.path()).fails(1, "tokenizer.json");
    command("qwen3 --adapter-path ../adapters/peft-llama").fails(1, "lora_B.weight has shape");
    command("").arg(retrieval::tiny("bert")).fails(1, "is not a language model");
}
