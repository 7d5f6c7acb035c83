//! `/api/chat` and `/api/generate`.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{CHAT, GENERATE, fails, lines};
use crate::support::arbitrary::{check, text};
use crate::support::http::{self, Server};
use crate::support::scripted::Script;
use crate::support::*;

const TEMPLATE: &str = "{{ tools | tojson if tools }}{{ enable_thinking }}{{ reasoning_effort }}\
    {% for message in messages %}[{{ message.role }}]{{ message.content }}\
    {% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}\
    {% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}";

fn serve(flags: &str) -> Server {
    let template = file_with(TEMPLATE);
    let mut command = mlxcel(&format!("serve --dtype f32 {flags}"), checkpoint("llama"));
    Server::start(command.arg("--chat-template").arg(template.path()))
}

fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}

/// Checks that an Ollama request means the same as a chat completion, to the last bit.
#[track_caller]
fn assert_same(server: &Server, route: &str, ollama: Value, openai: Value) -> Value {
    let greedy = json!({"temperature": 0, "num_predict": 8});
    let options = with(greedy, ollama.get("options").cloned().unwrap_or(json!({})));
    let asked = json!({"stream": false, "logprobs": true, "options": options});
    let got = server.send(route, with(ollama, asked)).json();
    let asked = json!({"temperature": 0, "max_tokens": 8, "logprobs": true});
    let want = server.send(http::CHAT, with(asked, openai)).json();
    let scores = |all: &Value| {
        Value::from_iter(all.as_array().unwrap().iter().map(|one| one["logprob"].clone()))
    };
    let choice = &want["choices"][0];
    assert_close(
        "scores",
        &scores(&got["logprobs"]),
        &scores(&choice["logprobs"]["content"]),
        1e-4,
    );
    assert_eq!(
        got.get("response").unwrap_or(&got["message"]["content"]),
        &choice["message"]["content"]
    );
    assert_eq!(got["prompt_eval_count"], want["usage"]["prompt_tokens"]);
    assert_eq!(got["eval_count"], want["usage"]["completion_tokens"]);
    assert_eq!(got["done_reason"], choice["finish_reason"]);
    got
}

#[test]
fn a_chat_means_what_its_chat_completion_does() {
    let server = serve("");
    let messages = json!({"messages": [user("hello hello")]});
    let sampled = json!({"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 3,
        "presence_penalty": 0.5, "frequency_penalty": 0.5, "stop": ["zz"]});
    let penalty = |size| json!({"repetition_penalty": 9, "repetition_context_size": size});
    let schema = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 9});
    for (ollama, openai) in [
        (
            json!({"format": "", "tools": [], "options": {"num_ctx": 2, "mirostat": 0, "seed": null}}),
            json!({}),
        ),
        (json!({"options": sampled}), sampled.clone()),
        (json!({"options": {"repeat_penalty": 9}}), penalty(64)),
        (json!({"options": {"repeat_penalty": 9, "repeat_last_n": 0}}), json!({})),
        (
            json!({"options": {"repeat_penalty": 9, "repeat_last_n": -1}}),
            json!({"repetition_penalty": 9}),
        ),
        (json!({"tool_choice": "auto", "max_output_tokens": 3}), json!({"max_tokens": 3})),
        (json!({"think": false}), json!({"enable_thinking": false})),
        (json!({"think": "high"}), json!({"reasoning_effort": "high"})),
        (json!({"format": "json"}), json!({"response_format": {"type": "json_object"}})),
        (json!({"format": schema}), json!({"json_schema": schema})),
    ] {
        assert_same(&server, CHAT, with(messages.clone(), ollama), with(messages.clone(), openai));
    }

    let function = json!({"name": "f", "parameters": {"type": "object"}});
    let call = json!({"function": {"index": 0, "name": "f", "arguments": {"a": 1}}});
    let ollama = json!({"tools": [{"function": function}], "messages": [user("a"),
        {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_name": "f", "content": "b"}]});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": r#"{"a": 1}"#}});
    let openai = json!({"tools": [{"function": function, "type": "function"}], "messages": [user("a"),
        {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "b"}]});
    assert_same(&server, CHAT, ollama, openai);

    let begun = json!({"messages": [user("a"), {"role": "assistant", "content": "b"}]});
    assert_same(&server, CHAT, begun.clone(), with(begun, json!({"continue_final_message": true})));
}

#[test]
fn a_context_carries_any_conversation_on() {
    let server = serve("--context-length 4000");
    check(12, (text(), text()), |(system, first)| {
        let (system, first) = (format!("s{system}"), format!("q{first}"));
        let mut messages = vec![json!({"role": "system", "content": system}), user(&first)];
        let opening = json!({"system": system, "prompt": first});
        let reply = assert_same(&server, GENERATE, opening, json!({"messages": messages}));
        messages.extend([json!({"role": "assistant", "content": reply["response"]}), user("more")]);
        let next = json!({"prompt": "more", "context": reply["context"]});
        assert_same(&server, GENERATE, next, json!({"messages": messages}));
        Ok(())
    });
    check(100, prop::collection::vec(prop_oneof![0..3_u32, any::<u32>()], 1..9), |context| {
        let reply = server.send(GENERATE, json!({"prompt": "a", "context": context}));
        fails(&reply, 400, "was not made by this server");
        Ok(())
    });
}

#[test]
fn a_raw_prompt_and_a_model_with_no_template_continue_the_text() {
    let folder = copy_of("llama");
    _ = std::fs::remove_file(folder.path().join("chat_template.jinja"));
    set_field(&folder, "tokenizer_config.json", "chat_template", Value::Null);
    let base = Server::start(&mut mlxcel("serve --dtype f32", folder.path()));
    let flags = "generate --dtype f32 --ignore-chat-template -p hello -n 6";
    let want = mlxcel(flags, checkpoint("llama")).json()["text"].take();
    let server = serve("");
    let request = json!({"prompt": "hello", "options": {"temperature": 0, "num_predict": 6}});
    for (server, more) in [
        (&server, json!({"raw": true})),
        (&server, json!({"template": "{{ .Prompt }}"})),
        (&base, json!({})),
    ] {
        let lines = lines(&server.send(GENERATE, with(request.clone(), more)));
        assert_eq!(joined(&lines, "/response"), want);
        assert!(lines.last().unwrap().get("context").is_none());
    }
}

#[test]
fn reasoning_and_whole_calls_arrive_apart_from_the_text() {
    let call = |arguments| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}");
    let digits = "1234567890123456789012345";
    let whole = call(format!("{{\n\"a\": {digits}}}}}\n</tool_call>"));
    let script =
        Script::new(&format!("<think>Hm.</think>Here.{whole}{whole}{}", call("{\"a\": [1".into())));
    let server = script.with_template(TEMPLATE).serve();
    let request = json!({"messages": [user("a")], "tools": [{"type": "function", "function": {"name": "f"}}]});

    let reply = server.send(CHAT, &request);
    let streamed = lines(&reply);
    assert_eq!(reply.body.matches(digits).count(), 2, "{}", reply.body);
    let message =
        server.send(CHAT, with(request, json!({"stream": false}))).json()["message"].take();
    assert_eq!(
        [joined(&streamed, "/message/thinking"), "Hm.".into()],
        [message["thinking"].as_str().unwrap(); 2]
    );
    let content = joined(&streamed, "/message/content");
    assert!(
        content.starts_with("Here.") && content.ends_with("[1") && content == message["content"],
        "{content}"
    );
    let functions = |calls: &Value| {
        Vec::from_iter(calls.as_array().into_iter().flatten().map(|call| call["function"].clone()))
    };
    let calls =
        Vec::from_iter(streamed.iter().flat_map(|line| functions(&line["message"]["tool_calls"])));
    assert_eq!(calls, functions(&message["tool_calls"]));
    assert_eq!(
        Value::from_iter(calls.iter().map(|call| json!([call["index"], call["name"]]))),
        json!([[0, "f"], [1, "f"]])
    );

    let last = streamed.last().unwrap();
    for name in ["total_duration", "prompt_eval_duration", "eval_duration", "eval_count"] {
        assert!(last[name].as_u64().unwrap() > 0, "{last}");
    }
    assert_eq!((&last["done_reason"], &last["model"]), (&json!("stop"), &json!("script")));
}

#[test]
fn images_are_seen_on_both_routes() {
    let server = Server::start(&mut mlxcel("serve --dtype f32", checkpoint("gemma3")));
    let bytes = std::fs::read(fixtures().join("cat.png")).unwrap();
    let image = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, bytes);
    let url = json!({"url": format!("data:image/png;base64,{image}")});
    let parts = json!([{"type": "image_url", "image_url": url}, {"type": "text", "text": "a"}]);
    let openai = json!({"messages": [{"role": "user", "content": parts}]});
    let chat = json!({"messages": [with(user("a"), json!({"images": [image]}))]});
    assert_same(&server, CHAT, chat, openai.clone());
    assert_same(&server, GENERATE, json!({"prompt": "a", "images": [image]}), openai);
    let path = json!({"prompt": "a", "images": [fixtures().join("cat.png")]});
    fails(&server.send(GENERATE, path), 400, "file names are not read");
}

#[test]
fn a_long_conversation_loses_its_oldest_turns_and_never_its_last() {
    let server = serve("--context-length 200");
    let old = [user(&"x".repeat(300)), json!({"role": "assistant", "content": "b"})];
    let request = json!({"messages": [old[0], old[1], user("c")]});
    assert_same(&server, CHAT, request.clone(), json!({"messages": [user("c")]}));
    fails(&server.send(CHAT, with(request, json!({"truncate": false}))), 400, "too long");
    fails(&server.send(CHAT, json!({"messages": [user("c"), old[1], old[0]]})), 400, "too long");
}

#[test]
fn what_cannot_be_honoured_is_refused_in_ollamas_shape() {
    let server = serve("");
    for (more, expected) in [
        (json!({"options": {"temprature": 1}}), "is `temperature` meant?"),
        (json!({"options": {"mirostat": 2}}), "`mirostat` is 2"),
        (json!({"options": 3}), "`options` is wrong"),
        (json!({"format": "yaml"}), "`format` must be"),
        (json!({"keep_alive": "soon"}), "`keep_alive` must be"),
        (json!({"template": "{{ .System }}"}), "Go template"),
        (json!({"raw": true, "system": "a"}), "`raw`"),
        (json!({"raw": true, "think": true}), "`think`"),
        (json!({"suffix": "b"}), "no tokens for filling in the middle"),
    ] {
        fails(&server.send(GENERATE, with(json!({"prompt": "a"}), more)), 400, expected);
    }
    fails(&server.send(CHAT, json!({"mesages": [user("a")]})), 400, "is `messages` meant?");
    fails(&server.send(CHAT, "{"), 400, "not a JSON object");
    fails(&server.send("GET /api/chat", ""), 405, "method");
    server.send("POST /v1/api/chat", "{}").fails(404, "no /v1");
    for (route, command) in [
        ("POST /api/pull", "mlxcel models pull"),
        ("DELETE /api/delete", "mlxcel models rm"),
        ("POST /api/create", "--config"),
        ("POST /api/copy", "--config"),
        ("POST /api/push", "mlxcel convert"),
    ] {
        fails(&server.send(route, json!({"model": "a/b"})), 400, command);
    }
}

#[test]
fn a_stream_that_fails_ends_with_the_error_and_is_never_done() {
    let server = Script::new("[1, 1]").serve();
    let format = json!({"type": "array", "items": [{}, {}], "uniqueItems": true});
    let body = server.send(GENERATE, json!({"prompt": "a", "format": format})).body;
    let last: Value = serde_json::from_str(body.lines().last().unwrap()).unwrap();
    assert!(
        last["error"].as_str().expect(&body).contains("uniqueItems")
            && !body.contains(r#""done":true"#),
        "{body}"
    );
}
