//! `/v1/messages` and `/v1/responses`.

use std::io::{BufRead, BufReader};

use base64::Engine;
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

const COUNT: &str = "POST /v1/messages/count_tokens";

fn messages(more: Value) -> Value {
    with(
        json!({"model": "any", "max_tokens": 200, "messages": [{"role": "user", "content": "Go."}]}),
        more,
    )
}

fn types(events: &[Value]) -> Vec<&str> {
    let mut types = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    types.dedup();
    types
}

/// All but the last token come from the cache only if the prompt is the very same.
#[test]
fn the_three_apis_make_one_prompt_of_one_conversation() {
    let server = Server::start(&mut mlxcel("serve --dtype f32", checkpoint("llava")));
    let data = base64::engine::general_purpose::STANDARD
        .encode(std::fs::read(checkpoint("llava/wide.png")).unwrap());
    let url = format!("data:image/png;base64,{data}");
    let schema = json!({"type": "object"});
    let function = json!({"name": "f", "description": "d", "parameters": schema});
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": r#"{"a": 1}"#}});
    let chat = json!({"max_tokens": 1, "tools": [{"type": "function", "function": function}], "messages": [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "So:", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}]},
        {"role": "user", "content": "Well?"},
    ]});
    let length = server.send(CHAT, chat).json()["usage"]["prompt_tokens"].as_u64().unwrap();

    let text =
        |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let image = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}});
    let of_claude_code = json!({
        "model": "claude", "max_tokens": 1, "metadata": {"user_id": "a"},
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=1a2b3;"), text("One."), text("Two.")],
        "tools": [{"name": "f", "description": "d", "input_schema": schema}, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "enabled", "budget_tokens": 31999}, "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "messages": [
            {"role": "user", "content": [text("Go.")]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "a"}, text("So:"),
                {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [text("See"), image]}, text("Well?")]},
        ],
    });
    let usage = server.send("POST /v1/messages?beta=true", &of_claude_code).json()["usage"].take();
    assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [1, length - 1]);
    assert_eq!(server.send(COUNT, of_claude_code).json(), json!({"input_tokens": length}));

    let text = |text: &str| json!({"type": "input_text", "text": text});
    let namespace = json!({"type": "namespace", "name": "n", "tools": [with(function, json!({"type": "function", "strict": false}))]});
    let of_codex = json!({
        "max_output_tokens": 1, "tools": [namespace, {"type": "web_search"}], "store": false,
        "reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "client_metadata": {},
        "input": [
            {"type": "message", "role": "developer", "content": [text("One."), text("Two.")]},
            {"role": "user", "content": "Go."},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So:"}]},
            {"type": "function_call", "call_id": "c", "namespace": "n", "name": "f", "arguments": r#"{"a":1}"#},
            {"type": "function_call_output", "call_id": "c", "output": [text("See"), {"type": "input_image", "image_url": url}]},
            {"role": "user", "content": "Well?"},
        ],
    });
    let response = server.send(RESPONSES, of_codex).json();
    assert_eq!(response["usage"]["input_tokens_details"]["cached_tokens"], length - 1);
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    assert_eq!(log.matches("only a provider").count(), 1, "{log}");
}

#[test]
fn a_message_says_why_it_stopped_and_goes_on_from_a_prefill() {
    let server = Script::new("One. Two.").serve();
    let ask = |more| {
        let reply = server.send(MESSAGES, messages(more)).json();
        json!([reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]])
    };
    assert_eq!(ask(json!({})), json!(["One. Two.", "end_turn", null]));
    assert_eq!(ask(json!({"max_tokens": 1})), json!(["O", "max_tokens", null]));
    assert_eq!(
        ask(json!({"stop_sequences": ["x", "Tw"]})),
        json!(["One. ", "stop_sequence", "Tw"])
    );
    let format = json!({"type": "json_schema", "schema": {"const": 7}});
    assert_eq!(ask(json!({"output_config": {"format": format}})), json!(["7", "end_turn", null]));

    let begun = json!([{"role": "user", "content": "Go."}, {"role": "assistant", "content": "A"}]);
    let continued =
        server.send(CHAT, json!({"messages": begun, "continue_final_message": true})).json();
    let counted = server.send(COUNT, json!({"messages": begun})).json();
    assert_eq!(counted["input_tokens"], continued["usage"]["prompt_tokens"]);
    let long = json!({"messages": [{"role": "user", "content": "x".repeat(100_000)}]});
    assert!(server.send(COUNT, long).json()["input_tokens"].as_u64() > Some(100_000));
}

#[test]
fn events_come_in_each_apis_order() {
    let server = Script::new(r#"<think>Hm.</think>So:[TOOL_CALLS]f[ARGS]{"a": 1.10}"#).serve();
    let request = messages(json!({"tools": [{"name": "f", "input_schema": {}}]}));
    assert!(server.send(MESSAGES, &request).body.contains(r#""input":{"a":1.10}"#));
    let events = server.send(MESSAGES, with(request, json!({"stream": true}))).events();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        types(&events),
        [&["message_start"][..], &block.repeat(3), &["message_delta", "message_stop"]].concat()
    );

    let inner = json!({"type": "function", "name": "f"});
    let request = json!({"input": "Go.", "stream": true, "tools": [{"type": "namespace", "name": "n", "tools": [inner]}],
        "include": ["message.output_text.logprobs"]});
    let events = server.send(RESPONSES, request).events();
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(
        types(&events),
        Vec::from_iter(expected.split(' ').map(|name| format!("response.{name}")))
    );
    let output = &events.last().unwrap()["response"]["output"];
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(*output, done.map(|event| event["item"].clone()).collect::<Value>());
    assert_eq!([&output[2]["namespace"], &output[2]["name"]], ["n", "f"]);
    assert!(
        joined(output[1]["content"][0]["logprobs"].as_array().unwrap(), "/token").ends_with("So:")
    );
}

#[test]
fn tools_of_one_name_in_two_namespaces_stay_apart() {
    let server = Script::new(r#"[TOOL_CALLS]b__f[ARGS]{"input": "x"}"#).serve();
    let tools = ["a", "b"].map(|name| json!({"type": "namespace", "name": name, "tools": [{"type": "custom", "name": "f"}]}));
    let call =
        server.send(RESPONSES, json!({"input": "Go.", "tools": tools})).json()["output"][0].take();
    assert_eq!(
        ["type", "namespace", "name", "input"].map(|name| &call[name]),
        ["custom_tool_call", "b", "f", "x"]
    );
}

#[test]
fn a_call_that_is_cut_off_is_never_whole_and_its_text_is_kept() {
    let written = r#"[TOOL_CALLS]f[ARGS]{"a": "b"#;
    let server = Script::new(written).serve();
    let reply = server.send(MESSAGES, messages(json!({"tools": [{"name": "f"}]}))).json();
    assert_eq!(
        [&reply["content"], &reply["stop_reason"]],
        [&json!([{"type": "text", "text": written}]), &json!("end_turn")]
    );
    let request =
        json!({"input": "Go.", "stream": true, "tools": [{"type": "function", "name": "f"}]});
    let output =
        server.send(RESPONSES, request).events().pop().unwrap()["response"]["output"].take();
    assert_eq!([&output[0]["content"][0]["text"], &output[1]], [&json!(written), &Value::Null]);
}

#[test]
fn a_stream_that_waits_is_kept_alive_with_events() {
    let server = Server::start(&mut mlxcel(
        "serve --batch-size 1 --context-length 1000000000",
        checkpoint("mistral"),
    ));
    let _blocker =
        server.open(TEXT, "", json!({"prompt": "x", "max_tokens": -1, "ignore_eos": true}));
    server.await_metric("running_sequences", 1.0);
    let waiting = [(MESSAGES, messages(json!({}))), (RESPONSES, json!({"input": "Go."}))]
        .map(|(route, request)| server.open(route, "", with(request, json!({"stream": true}))));
    let names = |connection, count| {
        let lines = BufReader::new(connection).lines().map(Result::unwrap);
        Vec::from_iter(
            lines.filter_map(|line| Some(line.strip_prefix("event: ")?.to_owned())).take(count),
        )
    };
    assert_eq!(names(&waiting[0], 2), ["message_start", "ping"]);
    assert_eq!(
        names(&waiting[1], 3),
        ["response.created", "response.in_progress", "response.in_progress"]
    );
}

#[test]
fn errors_name_their_cause_in_each_apis_shape() {
    let server = Server::start(&mut mlxcel("serve --api-key secret", checkpoint("llama")));
    let send = |route, body: Value| Reply::read(server.open(route, "X-Api-Key: secret\r\n", body));
    let saying = |block: Value| json!({"messages": [{"role": "user", "content": [block]}]});
    for (more, message) in [
        (json!({"max_tokens": null}), "`max_tokens` is missing"),
        (json!({"thread": {"type": "create"}}), "nothing is stored"),
        (json!({"thinking": {"type": "hard"}}), "`thinking`"),
        (json!({"tool_choice": {"type": "tool", "name": "f"}}), "`tool_choice`"),
        (json!({"messages": [{"role": "tool", "content": "a"}]}), "`messages[0]` needs the `role`"),
        (saying(json!({"type": "tool_result"})), "`tool_use_id`"),
        (saying(json!({"type": "document", "source": {"type": "base64"}})), "reads only text"),
        (saying(json!({"type": "text", "text": "x".repeat(2000)})), "prompt is too long"),
    ] {
        let reply = send(MESSAGES, messages(more));
        reply.fails(400, message);
        assert!(
            reply.body.starts_with(r#"{"type":"error","error":{"type":"invalid_request_error""#)
        );
    }
    assert!(server.send(MESSAGES, "").body.contains("authentication_error"));
    assert!(send("POST /v1/messages/batches", json!({})).body.contains("not_found_error"));
    for (more, message) in [
        (json!({"conversation": "a"}), "nothing is stored"),
        (json!({"input": [{"type": "item_reference", "id": "a"}]}), "nothing is stored"),
        (json!({"input": [{"type": "compaction_trigger"}]}), "is of type `compaction_trigger`"),
        (json!({"input": [{"type": "function_call", "name": "f"}]}), "`call_id`"),
        (json!({"background": true}), "`background`"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}), "`tool_choice`"),
    ] {
        let reply = send(RESPONSES, with(json!({"input": "Go."}), more));
        reply.fails(400, message);
        assert!(reply.body.contains(r#""param":"#));
    }
}
