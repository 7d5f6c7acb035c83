//! Ollama's API.

mod answers;
mod clients;
mod embeddings;
mod keep_alive;
mod models;

use serde_json::Value;

use crate::support::http::Reply;

const CHAT: &str = "POST /api/chat";
const GENERATE: &str = "POST /api/generate";
const EMBED: &str = "POST /api/embed";

/// The lines of a stream, of which only the last may be `done`.
#[track_caller]
fn lines(reply: &Reply) -> Vec<Value> {
    assert!(reply.head.contains("application/x-ndjson"), "{}", reply.body);
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let lines = Vec::from_iter(reply.body.strip_suffix('\n').unwrap().split('\n').map(parse));
    assert_eq!(lines.iter().position(|line| line["done"] == true), Some(lines.len() - 1));
    lines
}

#[track_caller]
fn fails(reply: &Reply, status: u16, expected: &str) {
    let error: Value = serde_json::from_str(&reply.body).expect(&reply.body);
    let message = error["error"].as_str().expect(&reply.body);
    assert!(reply.status == status && message.contains(expected), "{}: {message}", reply.status);
}
