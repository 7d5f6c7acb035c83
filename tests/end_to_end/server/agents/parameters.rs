//! What clients of chat completions send beside the usual.

use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

fn chat(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Go."}], "temperature": 0}), more)
}

#[test]
fn hints_change_nothing_and_other_engines_spellings_are_read() {
    let server = Server::start(&mut mlxcel(
        "serve --dtype f32 -n 6 --context-length 60",
        checkpoint("llama"),
    ));
    let ask = |more| server.send(CHAT, chat(more)).json()["choices"].take();
    let hints = json!({
        "verbosity": "low", "prediction": {"type": "content", "content": "a"}, "store": true,
        "cache_prompt": true, "keep_alive": "5m", "prompt_cache_retention": "24h", "service_tier": "flex",
        "stream_options": {"include_obfuscation": false}, "top_k": -1,
    });
    assert_eq!(ask(hints), ask(json!({})));
    assert_eq!(ask(json!({"repeat_penalty": 0.01})), ask(json!({"repetition_penalty": 0.01})));
    assert_ne!(ask(json!({"repeat_penalty": 0.01})), ask(json!({})));
    let unlimited = server.send(CHAT, chat(json!({"max_tokens": -1, "ignore_eos": true})));
    assert_eq!(unlimited.json()["usage"]["total_tokens"], 60);
    assert!(unlimited.head.contains("x-request-id: req_"));
    server.send(CHAT, chat(json!({"min_tokens": 7}))).fails(400, "min_tokens is 7");
}

#[test]
fn the_template_gets_the_effort_and_leaves_a_message_open() {
    let template = "{{ reasoning_effort }} {{ enable_thinking }} {% for message in messages %}\
        {{ message.content }};{% endfor %}{% if add_generation_prompt %}>{% endif %}";
    let server = Script::new("").with_template(template).serve();
    let begun = json!([{"role": "user", "content": "Go."}, {"role": "assistant", "content": "1,"}]);
    for (more, prompt) in [
        (json!({"reasoning_effort": "high"}), "high True Go.;>"),
        (json!({"reasoning_effort": "none"}), "none False Go.;>"),
        (json!({"messages": begun, "continue_final_message": true}), "  Go.;1,"),
        (json!({"messages": begun, "add_generation_prompt": false}), "  Go.;1,;"),
    ] {
        let as_text = server.send(TEXT, json!({"prompt": prompt})).json();
        // A text gets a start token.
        let expected = as_text["usage"]["prompt_tokens"].as_u64().unwrap() - 1;
        assert_eq!(
            server.send(CHAT, chat(more)).json()["usage"]["prompt_tokens"],
            expected,
            "{prompt}"
        );
    }
}

#[test]
fn a_schema_is_refused_only_if_strict() {
    let server = Script::new("[1, 2]").serve();
    let ask = |described: Value| {
        server.send(CHAT, chat(json!({"response_format": {"type": "json_schema", "json_schema": described}, "max_tokens": 6})))
    };
    let schema = json!({"type": "array", "uniqueItems": true});
    assert_eq!(ask(json!({"schema": schema})).json()["choices"][0]["message"]["content"], "[1, 2]");
    ask(json!({"schema": schema, "strict": true})).fails(400, "`uniqueItems` at #");
    assert!(
        ask(json!({"name": "a"})).json()["choices"][0]["message"]["content"]
            .as_str()
            .unwrap()
            .starts_with('{')
    );
    let function =
        json!({"name": "f", "strict": true, "parameters": {"properties": {"a": schema}}});
    server
        .send(CHAT, chat(json!({"tools": [{"type": "function", "function": function}]})))
        .fails(400, "the tool `f` has `uniqueItems` at #/properties/a");
}

#[test]
fn older_and_newer_kinds_of_tools_get_their_own_kinds_of_calls() {
    let server = Script::new(r#"[TOOL_CALLS]f[ARGS]{"input": "a\"\nb", "n": 1.10} Done."#).serve();
    let ask = |more: Value| {
        let chunks = server.send(CHAT, chat(with(more.clone(), json!({"stream": true})))).chunks();
        (server.send(CHAT, chat(more)).json()["choices"][0].take(), chunks)
    };
    let arguments = r#"{"input":"a\"\nb","n":1.10}"#;
    let (choice, chunks) = ask(json!({"functions": [{"name": "f"}], "function_call": "auto"}));
    assert_eq!(choice["message"]["function_call"], json!({"name": "f", "arguments": arguments}));
    assert_eq!(choice["finish_reason"], "function_call");
    assert_eq!(joined(&chunks, "/choices/0/delta/function_call/arguments"), arguments);

    let (choice, chunks) = ask(json!({"tools": [{"type": "custom", "custom": {"name": "f"}}]}));
    assert_eq!(
        choice["message"]["tool_calls"][0]["custom"],
        json!({"name": "f", "input": "a\"\nb"})
    );
    assert_eq!(choice["message"]["content"], "Done.");
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/custom/input"), "a\"\nb");

    let [f, g] = ["f", "g"].map(|name| json!({"type": "function", "function": {"name": name}}));
    let only_g =
        json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [g]}});
    let (choice, _) = ask(json!({"tools": [f, g], "tool_choice": only_g}));
    assert_eq!(
        choice["message"]["tool_calls"][0]["function"],
        json!({"name": "g", "arguments": "{}"})
    );
    server.send(CHAT, chat(json!({"tools": [f], "tool_choice": only_g}))).fails(400, "allows `g`");
}

#[test]
fn a_long_number_among_a_schemas_values_is_never_rounded() {
    let server = Script::new("").serve();
    let ask = |said: &str, is_strict: bool| {
        server.say(said);
        let schema = json!({"type": "integer", "enum": [9_007_199_254_740_993_u64, 1]});
        let format =
            json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": is_strict}});
        server.send(CHAT, chat(json!({"response_format": format})))
    };
    let right = ask("9007199254740993", false).json();
    assert_eq!(right["choices"][0]["message"]["content"], "9007199254740993");
    ask("9007199254740992", false).fails(400, "`enum`");
    ask("9007199254740993", true).fails(400, "`enum` at #");
}
