//! `mlxcel serve`, on the loopback interface.

use std::process::Command;

use base64::Engine;
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

/// The window keeps an endless answer's memory flat.
const ENDLESS: &str = "--context-length 1000000000";

fn serve(name: &str, flags: &str) -> Server {
    Server::start(&mut mlxcel(&format!("serve --dtype f32 {flags}"), checkpoint(name)))
}

fn chat(more: Value) -> Value {
    with(
        json!({"model": "any", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 8,
            "temperature": 0}),
        more,
    )
}

fn picture(url: &str) -> Value {
    let image = json!({"type": "image_url", "image_url": {"url": url}});
    json!({"messages": [{"role": "user", "content": [image, {"type": "text", "text": "x"}]}]})
}

fn endless(stream: bool) -> Value {
    chat(json!({"max_tokens": null, "ignore_eos": true, "stream": stream}))
}

#[test]
fn a_chat_answers_as_the_command_line_does_streamed_or_not() {
    let (server, expected) = (
        serve("llama", ""),
        mlxcel("generate --dtype f32 -p hello -n 8 --logprobs", checkpoint("llama")).json(),
    );
    let prompt_tokens = expected["prompt_token_ids"].as_array().unwrap().len();
    let whole = server.send(CHAT, chat(json!({"logprobs": true, "top_logprobs": 2}))).json();
    let (choice, scores) =
        (&whole["choices"][0], whole["choices"][0]["logprobs"]["content"].as_array().unwrap());
    assert_eq!(
        (&choice["message"]["content"], &choice["finish_reason"]),
        (&expected["text"], &json!("length"))
    );
    assert_close(
        "logprobs",
        &scores.iter().map(|score| score["logprob"].clone()).collect(),
        &expected["logprobs"],
        1e-4,
    );
    assert!(scores.iter().all(|score| score["top_logprobs"][0]["bytes"] == score["bytes"]
        && score["top_logprobs"][2].is_null()));

    let streamed =
        json!({"logprobs": true, "stream": true, "stream_options": {"include_usage": true}});
    let chunks = server.send(CHAT, chat(streamed)).chunks();
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), expected["text"]);
    assert_eq!(
        (joined(&chunks, "/choices/0/delta/role"), joined(&chunks, "/choices/0/finish_reason")),
        ("assistant".into(), "length".into())
    );
    assert_eq!(
        chunks
            .iter()
            .filter_map(|chunk| chunk["choices"][0]["logprobs"]["content"].as_array())
            .flatten()
            .count(),
        8
    );
    // How much is drafted depends on the machine's speed.
    let mut usage = chunks.last().unwrap()["usage"].clone();
    let details = usage["completion_tokens_details"].as_object_mut().unwrap();
    details.retain(|name, _| !name.ends_with("_prediction_tokens"));
    assert_eq!(
        usage,
        json!({"prompt_tokens": prompt_tokens, "completion_tokens": 8,
            "total_tokens": prompt_tokens + 8,
            "prompt_tokens_details": {"cached_tokens": prompt_tokens - 1},
            "completion_tokens_details": {"reasoning_tokens": 0}})
    );
    assert_eq!(server.metric("generated_tokens_total"), 16.0);
    assert_eq!(server.metric(r#"requests_total{route="/v1/chat/completions",status="200"}"#), 2.0);
}

#[test]
fn echo_scores_each_prompt_token_and_one_more() {
    let (server, expected) = (
        serve("llama", ""),
        mlxcel(
            "generate --dtype f32 --prompt-ids 130,131,132 -n 1 --logprobs --prompt-logprobs",
            checkpoint("llama"),
        )
        .json(),
    );
    for max_tokens in [1, 0] {
        let request = json!({
            "prompt": [130, 131, 132], "echo": true, "logprobs": 1, "max_tokens": max_tokens,
            "temperature": 0,
        });
        let reply = server.send(TEXT, request).json();
        let logprobs = &reply["choices"][0]["logprobs"];
        let scores = [floats(&expected["prompt_logprobs"]), floats(&expected["logprobs"])].concat();
        assert_close("scores", &logprobs["token_logprobs"], &json!(scores[..2 + max_tokens]), 1e-4);
        assert!(
            logprobs["token_logprobs"][0].is_null()
                && logprobs["top_logprobs"][0].is_null()
                && logprobs["top_logprobs"][1].is_object()
        );
        assert_eq!(logprobs["text_offset"], Value::from_iter(0..3 + max_tokens));
        assert!(
            reply["choices"][0]["text"]
                .as_str()
                .unwrap()
                .starts_with(&joined(&logprobs["tokens"].as_array().unwrap()[..3], ""))
        );
    }
}

#[test]
fn prompts_and_samples_are_numbered_in_order_and_seeded_in_turn() {
    let server = serve("llama", "");
    let text = |prompt: &str, seed: u64| {
        server.send(TEXT, json!({"prompt": prompt, "seed": seed})).json()["choices"][0]["text"]
            .take()
    };
    let reply = server.send(TEXT, json!({"prompt": ["one", "two"], "n": 2, "seed": 5})).json();
    let choices: Value = reply["choices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|choice| json!([choice["index"], choice["text"]]))
        .collect();
    assert_eq!(
        choices,
        json!([[0, text("one", 5)], [1, text("one", 6)], [2, text("two", 5)], [3, text("two", 6)]])
    );
    assert_ne!(text("one", 5), text("one", 6));
}

#[test]
fn a_seed_of_minus_one_is_no_seed() {
    let server = serve("llama", "");
    let repeats = |seed: Value| {
        let body = json!({"prompt": "one", "seed": seed, "max_tokens": 64, "ignore_eos": true});
        let text = || server.send(TEXT, body.clone()).json()["choices"][0]["text"].take();
        text() == text()
    };
    assert!(!repeats(json!(-1)));
    assert!(repeats(json!(-2)) && repeats(json!(u64::MAX)));
}

#[test]
fn what_cannot_be_honoured_is_a_400() {
    let server = serve("llama", "--max-request-size 100KB");
    for (more, message) in [
        (json!({"frobnicate": 1}), "`frobnicate` is not a supported"),
        (json!({"modalities": ["audio"]}), "`modalities`"),
        (json!({"web_search_options": {}}), "`web_search_options`"),
        (json!({"temperature": 3}), "`temperature` is 3"),
        (json!({"max_tokens": -2}), "`max_tokens`"),
        (json!({"n": 0}), "n is 0"),
        (json!({"n": 100000}), "`n`"),
        (json!({"top_logprobs": 2}), "needs logprobs"),
        (json!({"logprobs": true, "top_logprobs": 21}), "at most 20"),
        (json!({"logit_bias": {"320": 1}}), "token id 320"),
        (json!({"stop": [""]}), "stop string is empty"),
        (json!({"tool_choice": "required"}), "`tool_choice`"),
        (json!({"response_format": {"type": "xml"}}), "`response_format`"),
        (json!({"messages": []}), "no messages"),
        (json!({"messages": [{"content": "x"}]}), "`messages[0]`"),
        (
            json!({"messages": [{"role": "user", "content": "x".repeat(2000)}], "stream": true}),
            "prompt is too long: 2018 tokens > 1023 maximum",
        ),
        (picture("data:image/png;base64,AAAA"), "reads only text"),
    ] {
        server.send(CHAT, chat(more)).fails(400, message);
    }
    server.send(CHAT, "{").fails(400, "not a JSON object");
    server.send(TEXT, json!({"prompt": "x", "suffix": "y"})).fails(400, "filling in the middle");
    server.send(TEXT, json!({"prompt": [[60], []]})).fails(400, "empty");
    server.send(TEXT, " ".repeat(100_001)).fails(413, "100000 bytes");
    server.send("GET /v1/completions", "").fails(405, "method");
    server.send("GET /v2", "").fails(404, "route");
    assert_eq!(
        server.send(CHAT, chat(json!({"user": "u", "store": false, "tools": null}))).status,
        200
    );
}

#[test]
fn images_come_as_data_urls_and_no_name_is_opened() {
    let (server, path) = (serve("llava", ""), checkpoint("llava/wide.png"));
    let ask = |url: String| server.send(CHAT, chat(picture(&url)));
    let data = base64::engine::general_purpose::STANDARD.encode(std::fs::read(&path).unwrap());
    let expected = mlxcel("generate --dtype f32 -p x -n 8", checkpoint("llava"))
        .arg("--image")
        .arg(&path)
        .json();
    assert_eq!(
        ask(format!("data:image/png;base64,{data}")).json()["choices"][0]["message"]["content"],
        expected["text"]
    );
    ask(format!("data:image/png;base64,{}", &data[..400])).fails(400, "damaged");
    for name in [
        path.display().to_string(),
        format!("file://{}", path.display()),
        format!("http://{}/health", server.address),
    ] {
        ask(name).fails(400, "must be a data URL");
    }
    assert!(!server.send("GET /metrics", "").body.contains("/health"));
}

#[test]
fn keys_and_origins_are_checked() {
    let server = serve("llama", "--api-key secret --allow-origin http://localhost:3000");
    let get = |route: &str, headers: &str| Reply::read(server.open(route, headers, ""));
    assert!(server.address.starts_with("127.0.0.1:") && get("GET /health", "").status == 200);
    for headers in [
        "",
        "Authorization: Bearer secre\r\n",
        "Authorization: Bearer secrets\r\n",
        "Authorization: secret\r\n",
    ] {
        get("GET /metrics", headers).fails(401, "API key");
        get(CHAT, headers).fails(401, "API key");
    }
    let from = |origin: &str| {
        get("GET /v1/models", &format!("Authorization: Bearer secret\r\nOrigin: {origin}\r\n"))
    };
    assert!(
        from("http://localhost:3000")
            .head
            .contains("access-control-allow-origin: http://localhost:3000")
    );
    from("http://localhost:4000").fails(403, "--allow-origin");
    let preflight = |origin: &str| {
        get(
            "OPTIONS /v1/completions",
            &format!("Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\n"),
        )
        .head
    };
    assert_eq!(
        ["http://localhost:3000", "http://localhost:4000"]
            .map(|origin| preflight(origin).contains("allow-origin")),
        [true, false]
    );
}

#[test]
fn a_full_queue_is_a_429_and_hanging_up_frees_it() {
    let server =
        serve("mistral", &format!("--batch-size 1 --max-queue 1 --prefill-step-size 1 {ENDLESS}"));
    let long_prompt =
        chat(json!({"messages": [{"role": "user", "content": "x".repeat(1_000_000)}]}));
    for request in [
        endless(true),
        endless(false),
        long_prompt.clone(),
        with(long_prompt, json!({"stream": true})),
    ] {
        let running = server.open(CHAT, "", request);
        server.await_metric("running_sequences", 1.0);
        let waiting = server.open(CHAT, "", chat(json!({})));
        server.await_metric("waiting_sequences", 1.0);
        server.send(CHAT, chat(json!({}))).fails(429, "queue is full");
        drop(running);
        assert_eq!(Reply::read(waiting).json()["usage"]["completion_tokens"], 8);
        server.await_metric("running_sequences", 0.0);
    }
}

#[test]
fn sigterm_lets_a_running_request_finish() {
    let mut server = serve("mistral", &format!("--batch-size 1 {ENDLESS}"));
    let blocker = server.open(CHAT, "", endless(false));
    server.await_metric("running_sequences", 1.0);
    let request = server.open(CHAT, "", chat(json!({"max_tokens": 300, "ignore_eos": true})));
    server.await_metric("waiting_sequences", 1.0);
    let mut process = server.process.take().unwrap();
    Command::new("sh").args(["-c", &format!("kill -TERM {}", process.id())]).stdout_text();
    while std::net::TcpStream::connect(&server.address).is_ok() {}
    drop(blocker);
    assert_eq!(Reply::read(request).json()["usage"]["completion_tokens"], 300);
    assert!(process.wait().unwrap().success());
}

#[test]
fn a_forced_tool_call_fits_its_schema() {
    let parameters = json!({"$defs": {"unit": {"enum": ["C", "F"]}},
        "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"],
        "additionalProperties": false});
    let tool = |function: Value| json!({"type": "function", "function": function});
    let tools =
        [json!({"name": "other"}), json!({"name": "weather", "parameters": parameters})].map(tool);
    let forced = tool(json!({"name": "weather"}));
    let request = chat(json!({"max_tokens": 999, "tools": tools, "tool_choice": forced}));
    let choice = serve("llama", "--prompt-lookup").send(CHAT, request).json()["choices"][0].take();
    let call = &choice["message"]["tool_calls"][0]["function"];
    assert!(
        choice["finish_reason"] == "tool_calls"
            && choice["message"]["content"].is_null()
            && call["name"] == "weather",
        "{choice}"
    );
    assert!([r#"{"unit":"C"}"#, r#"{"unit":"F"}"#].contains(&call["arguments"].as_str().unwrap()));
}

#[test]
fn reasoning_and_tool_calls_are_split_out_and_a_broken_call_is_kept() {
    let (call, broken) = (
        r#"<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"#,
        r#"<tool_call>{"name": "add", "arguments": {"a": }</tool_call>"#,
    );
    let server = Script::new(&format!("<think>\nHm.\n</think>\n\n{call}\n{broken}")).serve();
    let request = chat(
        json!({"max_tokens": 999, "tools": [{"type": "function", "function": {"name": "add"}}]}),
    );
    let choice = server.send(CHAT, &request).json()["choices"][0].take();
    let message = &choice["message"];
    assert_eq!(
        (&message["reasoning_content"], &message["content"], &choice["finish_reason"]),
        (&json!("Hm."), &json!(broken), &json!("tool_calls"))
    );
    assert_eq!(
        message["tool_calls"][0]["function"],
        json!({"name": "add", "arguments": r#"{"a":1}"#})
    );

    let chunks = server.send(CHAT, with(request, json!({"stream": true}))).chunks();
    let streamed = ["reasoning_content", "content", "tool_calls/0/function/arguments"]
        .map(|part| joined(&chunks, &format!("/choices/0/delta/{part}")));
    assert_eq!(streamed, ["Hm.", broken, r#"{"a":1}"#]);
}
