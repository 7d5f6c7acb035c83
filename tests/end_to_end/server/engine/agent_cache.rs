//! How much of an agent's conversation comes from the prefix cache.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::http::*;
use crate::support::*;

const FAMILIES: [&str; 3] = ["llama", "gemma3_text", "qwen3_5_text"];
/// Those after the first make the template drop the reasoning of the tool calls before them.
const QUESTION_TURNS: [usize; 3] = [0, 4, 9];

/// Ten requests, each the one before with a tool call and its result, or with a new question.
fn turns() -> Vec<Value> {
    let tools = &read_json(fixtures().join("conversations/agent.json"))["tools"];
    let mut messages = vec![json!({"role": "system", "content": "Use the tools. ".repeat(20)})];
    let mut requests = Vec::new();
    for turn in 0..10 {
        let reasoning = format!("Step {turn} comes next.");
        let mut reply = json!({"role": "assistant", "content": "", "reasoning_content": reasoning});
        if QUESTION_TURNS.contains(&turn) {
            reply["content"] = "It will rain.".into();
            messages.extend((turn > 0).then_some(reply));
            messages.push(json!({"role": "user", "content": format!("And on day {turn}?")}));
        } else {
            let function =
                json!({"name": "forecast", "arguments": format!("{{\"days\": {turn}}}")});
            let id = format!("call{turn:05}");
            reply["tool_calls"] = json!([{"id": id, "type": "function", "function": function}]);
            let result = format!("Day {turn} is wet. ").repeat(40);
            messages
                .extend([reply, json!({"role": "tool", "tool_call_id": id, "content": result})]);
        }
        requests.push(json!({"messages": messages, "tools": tools}));
    }
    requests
}

fn with_template(words: &str, name: &str) -> Command {
    let mut command = mlxcel(words, checkpoint(name));
    command.arg("--chat-template").arg(fixtures().join("agent.jinja"));
    command
}

/// `send` answers a request. A token has been seen if the prompt before began the same up to it.
fn assert_reuse(name: &str, send: impl Fn(&Value) -> Value) {
    let mut before = Vec::new();
    let mut counts = Vec::new();
    for mut request in turns() {
        let file = file_with(request.to_string());
        let record = with_template("tokenize", name).arg("--messages").arg(file.path()).json();
        let prompt = record["prompt_token_ids"].as_array().unwrap().clone();
        let seen = prompt.iter().zip(&before).take_while(|(a, b)| a == b).count();
        // More than a window can take back.
        request["max_tokens"] = 300.into();
        request["ignore_eos"] = true.into();
        let usage = &send(&request)["usage"];
        assert_eq!(usage["prompt_tokens"], prompt.len());
        let cached = usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize;
        counts.push((cached.min(seen), seen));
        before = prompt;
    }
    // Every turn alone, so that a longer conversation cannot fall short either.
    let is_reused = |&(cached, seen): &(usize, usize)| seen > 500 && 100 * cached >= 95 * seen;
    assert!(counts[1..].iter().all(is_reused), "{name}: {counts:?}");
}

#[test]
fn ten_turns_read_again_at_most_a_twentieth_of_what_was_seen() {
    for name in FAMILIES {
        let server = Server::start(&mut with_template("serve --context-length 16000", name));
        assert_reuse(name, |request| server.send(CHAT, request).json());
    }
}

#[test]
fn so_do_ten_turns_with_a_restart_before_each() {
    for name in FAMILIES {
        let folder = TempDir::new().unwrap();
        assert_reuse(name, |request| {
            let mut command = with_template("serve --context-length 16000", name);
            let server = Server::start(command.arg("--prefix-cache-dir").arg(folder.path()));
            let reply = server.send(CHAT, request).json();
            server.stop("TERM");
            reply
        });
    }
}
