//! The bodies of requests to `mlxcel serve`.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::TestCaseResult;
use serde_json::{Value, json};

use crate::support::arbitrary::{self, check, text};
use crate::support::http::*;
use crate::support::*;

fn serve() -> Server {
    let flags = "serve --dtype f32 --context-length 500 --batch-size 4 --max-queue 4";
    Server::start(&mut mlxcel(flags, checkpoint("llama")))
}

fn sampling_fields() -> Vec<(String, Value)> {
    let fields = json!({
        "temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.01, "presence_penalty": 0.5,
        "frequency_penalty": 0.5, "repetition_penalty": 1.2, "logit_bias": {"120": 4},
        "stop_token_ids": [121], "ignore_eos": true,
    });
    fields.as_object().unwrap().clone().into_iter().collect()
}

/// For each route, a valid body with nearly every parameter.
fn full_bodies() -> Vec<(&'static str, Value)> {
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}});
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": {}}});
    let chat = json!({
        "messages": [
            {"role": "developer", "content": "a"},
            {"role": "user", "content": [{"type": "text", "text": "b"}]},
            {"role": "assistant", "content": null, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [tool], "tool_choice": tool, "parallel_tool_calls": false,
        "chat_template_kwargs": {"bos_token": ""}, "logprobs": true, "top_logprobs": 1,
        "max_completion_tokens": 2,
    });
    let text = json!({
        "prompt": [[60, 61], [62]], "echo": true, "logprobs": 1, "best_of": 1, "max_tokens": 2,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}},
        "stream": true, "stream_options": {"include_usage": true},
    });
    let mut bodies = vec![(CHAT, chat), (TEXT, text)];
    for (_, body) in &mut bodies {
        body.as_object_mut().unwrap().extend(sampling_fields());
        body["n"] = 2.into();
        body["seed"] = 1.into();
        body["stop"] = json!(["zz"]);
    }
    bodies
}

/// The same for the other routes, with a tool that is held to its schema in a format of bare text.
fn other_bodies() -> Vec<(&'static str, Value)> {
    let list =
        json!({"type": "array", "items": {"$ref": "#/$defs/a"}, "minItems": 1, "maxItems": 2});
    let schema = json!({"type": "object", "required": ["a"], "additionalProperties": false,
        "properties": {"a": list, "b": {"type": "string", "pattern": "a", "maxLength": 3}},
        "$defs": {"a": {"anyOf": [{"enum": [1, "a"]}, {"type": ["null", "number"], "minimum": 1}]}}});
    let text = json!({"type": "text", "text": "a"});
    let messages = json!({
        "max_tokens": 2, "system": [text], "stop_sequences": ["zz"], "stream": true,
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "a", "source": {"type": "content", "content": [text]}}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a", "signature": "mlxcel.1.YQ=="},
                {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": [text]}]},
        ],
        "tools": [{"name": "f", "strict": true, "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": true},
        "thinking": {"type": "enabled", "budget_tokens": 1}, "output_config": {"effort": "low"},
    });
    let custom =
        json!({"type": "custom", "name": "g", "format": {"syntax": "regex", "definition": "a"}});
    let responses = json!({
        "max_output_tokens": 2, "instructions": "a", "reasoning": {"effort": "low"}, "top_logprobs": 1,
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [text]},
            {"type": "custom_tool_call", "call_id": "1", "namespace": "n", "name": "g", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "1", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [custom]}, {"type": "function", "name": "f", "strict": true, "parameters": schema}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": {"type": "boolean"}}},
    });
    let parameters = json!({"max_tokens": 2, "min_tokens": 1, "n": 2, "logprobs": 1, "prompt_logprobs": 1,
        "structured_outputs": {"regex": "a+"}});
    let tokens = json!({"request_id": "a", "token_ids": [60, 61], "sampling_params": parameters});
    let options =
        json!({"num_predict": 2, "repeat_penalty": 1.1, "repeat_last_n": 4, "stop": ["zz"]});
    let call = json!({"function": {"index": 0, "name": "f", "arguments": {"a": 1}}});
    let ollama = json!({
        "messages": [{"role": "user", "content": "a", "images": []}, {"role": "assistant", "thinking": "a", "tool_calls": [call]},
            {"role": "tool", "tool_name": "f", "content": "a"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "think": "low", "truncate": true, "keep_alive": "1h", "logprobs": true, "options": options,
    });
    let generate = json!({"prompt": "a", "system": "a", "format": {"type": "boolean"}, "context": [],
        "raw": false, "template": "", "images": [], "options": options});
    vec![
        ("POST /api/chat", ollama),
        ("POST /api/generate", generate),
        (MESSAGES, messages),
        (RESPONSES, responses),
        ("POST /inference/v1/generate", tokens),
        (
            "POST /tokenize",
            json!({"prompt": "a", "add_special_tokens": false, "return_token_strs": true}),
        ),
        ("POST /detokenize", json!({"tokens": [60]})),
    ]
}

/// The JSON pointer of `value`, which is `own`, and of everything in it.
fn pointers(value: &Value, prefix: String) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let mut all = vec![prefix.clone()];
    for (key, child) in children {
        all.extend(pointers(child, format!("{prefix}/{key}")));
    }
    all
}

fn any_value() -> impl Strategy<Value = Value> {
    let edges = json!([null, 0, 1, -1, 320, 1e-40, 1e39, u32::MAX, u64::MAX, "", [], [[]], {}]);
    prop_oneof![3 => select(edges.as_array().unwrap().clone()), 1 => arbitrary::json()]
}

fn is_answered_or_refused(reply: &Reply) -> TestCaseResult {
    if reply.status == 400 {
        let body: Value = serde_json::from_str(&reply.body)?;
        prop_assert_eq!(&body["error"]["type"], "invalid_request_error");
        prop_assert!(body["error"]["message"].as_str().is_some_and(|text| !text.is_empty()));
        return Ok(());
    }
    prop_assert_eq!(reply.status, 200, "{}", reply.body);
    let is_stream = reply.head.contains("text/event-stream");
    for part in if is_stream { reply.chunks() } else { vec![reply.json()] } {
        prop_assert!(part["choices"].is_array(), "{part}");
    }
    Ok(())
}

#[test]
fn a_body_with_any_value_anywhere_is_answered_or_refused() {
    let server = serve();
    for (route, body) in full_bodies() {
        let reply = server.send(route, &body);
        assert_eq!(reply.status, 200, "{}", reply.body);

        check(400, (select(pointers(&body, String::new())), any_value()), |(pointer, value)| {
            let mut body = body.clone();
            *body.pointer_mut(&pointer).unwrap() = value;
            is_answered_or_refused(&server.send(route, body))
        });
    }
    assert_eq!(server.send("GET /health", "").status, 200);
}

#[test]
fn so_is_a_body_for_any_other_route() {
    let template = "{{ tools | tojson }}{% for message in messages %}{{ message.content }}\
        {% for call in message.tool_calls %}<tool_call>\n<function={{ call.function.name }}>\n\
        <parameter={{ call.function.arguments | tojson }}{% endfor %}{% endfor %}";
    let template = file_with(template);
    let mut command =
        mlxcel("serve --context-length 2000 --batch-size 4 --max-queue 4", checkpoint("mistral"));
    let server = Server::start(command.arg("--chat-template").arg(template.path()));
    for (route, body) in other_bodies() {
        let reply = server.send(route, &body);
        assert_eq!(reply.status, 200, "{}", reply.body);
        check(400, (select(pointers(&body, String::new())), any_value()), |(pointer, value)| {
            let mut body = body.clone();
            *body.pointer_mut(&pointer).unwrap() = value;
            let reply = server.send(route, body);
            prop_assert!([200, 400].contains(&reply.status), "{}", reply.body);
            prop_assert_eq!(
                reply.body.contains("invalid_request_error")
                    || reply.body.starts_with(r#"{"error":""#),
                reply.status == 400,
                "{}",
                reply.body
            );
            prop_assert!(!reply.body.contains("takes more than 5 s"), "{}", reply.body);
            Ok(())
        });
    }
}

#[test]
fn a_body_that_is_cut_short_is_refused() {
    let server = serve();
    check(50, (select(full_bodies()), any::<Index>()), |((route, body), end)| {
        let body = body.to_string();
        server.send(route, &body[..end.index(body.len())]).fails(400, "not a JSON object");
        Ok(())
    });
}

/// The strings at `pointer` in every choice numbered `index`, joined.
fn joined(parts: &[Value], index: usize, pointer: &str) -> String {
    let choices = parts.iter().flat_map(|part| part["choices"].as_array().unwrap());
    let matching = choices.filter(|choice| choice["index"] == index);
    matching.filter_map(|choice| choice.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_stream_adds_up_to_the_whole_reply_which_keeps_its_limits() {
    let server = serve();
    let routes = [(CHAT, "/message/content", "/delta/content"), (TEXT, "/text", "/text")];
    let settings = subsequence(sampling_fields(), 0..=sampling_fields().len());
    let limits = (1..4_usize, 1..30_usize, vec("[a-z]", 0..8));
    let requests = (select(routes.to_vec()), text(), any::<u32>(), settings, limits);
    check(60, requests, |((route, whole_text, delta_text), prompt, seed, settings, limits)| {
        let (samples, max_tokens, stops) = limits;
        let mut body = json!({"seed": seed, "n": samples, "max_tokens": max_tokens, "stop": stops});
        body.as_object_mut().unwrap().extend(settings);
        if route == CHAT {
            body["messages"] = json!([{"role": "user", "content": prompt}]);
        } else {
            body["prompt"] = format!("a{prompt}").into();
        }
        let whole = [server.send(route, &body).json()];
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        let chunks = server.send(route, &body).chunks();

        prop_assert_eq!(whole[0]["choices"].as_array().unwrap().len(), samples);
        for index in 0..samples {
            let text = joined(&whole, index, whole_text);
            prop_assert_eq!(&joined(&chunks, index, delta_text), &text);
            prop_assert!(!stops.iter().any(|stop| text.contains(stop)), "{text}");
            let reason = joined(&whole, index, "/finish_reason");
            prop_assert_eq!(joined(&chunks, index, "/finish_reason"), reason);
        }
        let generated = &whole[0]["usage"]["completion_tokens"];
        prop_assert_eq!(&chunks.last().unwrap()["usage"]["completion_tokens"], generated);
        prop_assert!(generated.as_u64().unwrap() as usize <= samples * max_tokens);
        Ok(())
    });
}
