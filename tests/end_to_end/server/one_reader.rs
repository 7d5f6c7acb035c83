//! The server and a batch file read a request in the same way.

use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

/// It shows the variables that it gets.
const TEMPLATE: &str = "{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }} \
    {{ documents | tojson }} {{ tools | tojson }}{% for message in messages %}\
    {{ message.content }};{% endfor %}{% if add_generation_prompt %}>{% endif %}";
const FLAGS: &str = "--dtype f32 --temp 0 -n 12 --context-length 2000";

fn chat(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Go."}]}), more)
}

fn records(words: &str, model: &std::path::Path, lines: &[Value]) -> Vec<Value> {
    let lines: String = lines.iter().map(|line| format!("{line}\n")).collect();
    let output = mlxcel(words, model).args(["--batch", "-"]).with_stdin(lines.as_bytes());
    let printed = String::from_utf8(output.stdout).unwrap();
    printed.lines().map(|record| serde_json::from_str(record).unwrap()).collect()
}

#[test]
fn a_body_gives_the_same_tokens_and_text_from_both() {
    let model = copy_of("llama");
    std::fs::write(model.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let generate = format!("generate {FLAGS}");
    let plain = records(&generate, model.path(), &[chat(json!({}))]).remove(0);
    let stop: String = plain["text"].as_str().unwrap().chars().skip(2).take(1).collect();
    let ends = json!({"logit_bias": {"2": 100}, "include_stop_str_in_output": true});
    let [f, g] = ["f", "g"].map(|name| json!({"type": "function", "function": {"name": name}}));
    let allowed =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [g]}});
    let bodies = [
        json!({"stop_sequences": [stop]}),
        json!({"stop": stop, "include_stop_str_in_output": true}),
        ends.clone(),
        with(ends, json!({"skip_special_tokens": false})),
        json!({"structured_outputs": {"choice": ["yes", "no"]}}),
        json!({"structured_outputs": {"regex": "a+b"}}),
        json!({"structured_outputs": {"json": r#"{"const": 7}"#}}),
        json!({"guided_choice": ["yes"]}),
        json!({"json_schema": {"const": 8}}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 9}}}}),
        json!({"max_tokens": 3.0}),
        json!({"max_new_tokens": 2, "temp": 1, "seed": 3, "top_k": 5.0}),
        json!({"max_tokens": 5, "max_completion_tokens": 4}),
        json!({"repeat_penalty": 0.01}),
        json!({"enable_thinking": false}),
        json!({"thinking": {"type": "enabled"}, "reasoning": {"effort": "low"}}),
        json!({"documents": [{"text": "a"}], "add_generation_prompt": false}),
        json!({"truncate_prompt_tokens": 4}),
        json!({"functions": [{"name": "f"}], "function_call": "none"}),
        json!({"tools": [f, g], "tool_choice": allowed, "max_tokens": 80}),
    ]
    .map(|more| chat(with(more, json!({"return_token_ids": true}))));
    let server = Server::start(&mut mlxcel(&format!("serve {FLAGS}"), model.path()));
    let records = records(&generate, model.path(), &bodies);
    assert_eq!(records.len(), bodies.len());
    for (body, record) in bodies.into_iter().zip(records) {
        let reply = server.send(CHAT, &body).json();
        let choice = &reply["choices"][0];
        let content = choice["message"]["content"].as_str().unwrap_or_default().into();
        let result = |record: &Value| {
            let text = record.get("content").unwrap_or(&record["text"]);
            [&record["prompt_token_ids"], &record["token_ids"], text].map(Value::clone)
        };
        let served = [reply["prompt_token_ids"].clone(), choice["token_ids"].clone(), content];
        assert_eq!(result(&record), served, "{body}: {record}");
        assert_ne!(result(&record), result(&plain), "{body} changes nothing");
    }
}

#[test]
fn a_wrong_body_gets_the_same_message_from_both() {
    let bodies = [
        json!({"max_token": 1}),
        json!({"max_tokens": 2.5}),
        json!({"max_tokens": 1, "max_new_tokens": 2}),
        json!({"top_k": -2}),
        json!({"structured_outputs": {"grammar": "a"}}),
        json!({"regex": "a", "response_format": {"type": "json_object"}}),
        json!({"tool_choice": "required"}),
        json!({"messages": [{"content": "a"}]}),
    ]
    .map(chat);
    let server = Server::start(&mut mlxcel("serve", checkpoint("llama")));
    for (body, record) in bodies.iter().zip(records("generate", &checkpoint("llama"), &bodies)) {
        server.send(CHAT, body).fails(400, record["error"].as_str().unwrap());
    }
}

#[test]
fn a_prompts_alternatives_are_the_same_from_both() {
    let body = chat(json!({"prompt_logprobs": 2, "logprobs": true, "max_tokens": 1}));
    let model = checkpoint("llama");
    let record = records("generate --dtype f32", &model, std::slice::from_ref(&body)).remove(0);
    let reply = Server::start(&mut mlxcel("serve --dtype f32", model)).send(CHAT, body).json();
    assert!(record["top_logprobs"].is_null() && record["prompt_top_logprobs"][0].is_null());
    let alternatives = record["prompt_top_logprobs"][1].as_array().unwrap();
    assert_eq!(alternatives.len(), 2);
    for (rank, pair) in (1..).zip(alternatives) {
        let served = &reply["prompt_logprobs"][1][pair[0].to_string()];
        assert_eq!(served["rank"], rank);
        assert_close(rank, &json!([served["logprob"]]), &json!([pair[1]]), 1e-6);
    }
}

#[test]
fn a_data_sets_column_is_not_taken_for_a_parameter_of_its_name() {
    let columns =
        json!({"reasoning": "Since", "thinking": "Hm", "documents": ["a"], "functions": 1});
    let lines = [chat(json!({})), chat(columns)];
    let records = records("generate -n 3", &checkpoint("llama"), &lines);
    assert_eq!(records[1]["token_ids"], records[0]["token_ids"], "{}", records[1]);
}

#[test]
fn each_way_to_switch_thinking_reaches_the_template() {
    let template =
        "{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }}{{ messages[0].content }}";
    let server = Script::new("<think>a</think>b").with_template(template).serve();
    for (more, expected) in [
        (json!({"enable_thinking": true}), "True True "),
        (json!({"thinking": false}), "False False "),
        (json!({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}), "False False low"),
        (json!({"reasoning": {"effort": "high"}}), "True True high"),
        (json!({"reasoning": {"enabled": false}}), "False False "),
        (
            json!({"thinking": true, "chat_template_kwargs": {"enable_thinking": false}}),
            "False False ",
        ),
    ] {
        let ids = server.send("POST /tokenize", chat(more)).json()["tokens"].take();
        let text = server.send("POST /detokenize", json!({"tokens": ids})).json();
        assert_eq!(text["prompt"], format!("{expected}Go."));
    }
    for hiding in [json!({"include_reasoning": false}), json!({"reasoning": {"exclude": true}})] {
        let message = server.send(CHAT, chat(hiding)).json()["choices"][0]["message"].take();
        assert_eq!(
            [&message["content"], &message["reasoning_content"]],
            [&json!("b"), &Value::Null]
        );
    }
}

#[test]
fn a_prompt_loses_its_start_or_its_start_token_only_on_request() {
    let server = Server::start(&mut mlxcel("serve --context-length 20", checkpoint("llama")));
    let read = |more: Value| {
        let body = with(json!({"max_tokens": 5, "return_token_ids": true}), more);
        server.send(TEXT, body).json()["choices"][0]["prompt_token_ids"].take()
    };
    let long = Vec::from_iter(60..100);
    server.send(TEXT, json!({"prompt": long})).fails(400, "prompt is too long");
    assert_eq!(read(json!({"prompt": long, "truncate_prompt_tokens": 3})), json!([97, 98, 99]));
    assert_eq!(
        read(json!({"prompt": long, "truncate_prompt_tokens": -1})),
        Value::from_iter(85..100)
    );
    let framed = read(json!({"prompt": "ab"}));
    let bare = read(json!({"prompt": "ab", "add_special_tokens": false}));
    assert_eq!(framed.as_array().unwrap()[1..], bare.as_array().unwrap()[..]);
}

#[test]
fn json_inside_a_string_counts_against_the_limit_on_values() {
    let server = Server::start(&mut mlxcel("serve", checkpoint("llama")));
    // Each is below the limit alone.
    let many = json!({"a": vec![0; 150_000]}).to_string();
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": many}});
    let item = json!({"type": "function_call", "call_id": "c", "name": "f", "arguments": many});
    let called = json!([{"role": "assistant", "tool_calls": [call]}]);
    for (route, body) in [
        (CHAT, json!({"messages": [{"role": "assistant", "tool_calls": [call, call]}]})),
        (CHAT, json!({"messages": called, "structured_outputs": {"json": many}})),
        ("POST /tokenize", json!({"messages": [called[0], called[0]]})),
        (RESPONSES, json!({"input": [item, item]})),
    ] {
        server.send(route, body).fails(400, "more than 250000 JSON values");
    }
    let tools = [
        json!({"type": "namespace", "name": "n".repeat(300), "tools": [{"type": "function", "name": "f"}]}),
    ];
    server.send(RESPONSES, json!({"input": "a", "tools": tools})).fails(400, "over 256 bytes");
}

#[test]
fn a_stream_can_have_the_usage_so_far_in_each_chunk() {
    let server = Script::new("a¦b").serve();
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let chunks =
        server.send(CHAT, chat(json!({"stream": true, "stream_options": options}))).chunks();
    let counts = chunks.iter().map(|chunk| chunk["usage"]["completion_tokens"].clone());
    assert_eq!(Value::from_iter(counts), json!([0, 1, 2, 3, 3]));
}
