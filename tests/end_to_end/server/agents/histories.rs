//! What the model gets to see of the blocks and items that clients send.

use serde_json::{Value, json};

use crate::library::fitting::says;
use crate::support::http::*;
use crate::support::scripted::{Script, ScriptServer};
use crate::support::*;

/// With the variable `show`, it fails with the prompt as its complaint.
const TEMPLATE: &str = "{% set prompt %}{{ reasoning_effort }}\
    {% for t in tools or [] %}({{ t.function.name }}){% endfor %}\
    {% for m in messages %}{{ m.role }}:{{ m.content }}\
    {% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]{% endfor %}|\
    {% endfor %}{% endset %}{{ raise_exception('>>' ~ prompt) if show else prompt }}";
const CALL_OF_G: &str = r#"<tool_call>{"name": "g", "arguments": {}}</tool_call>"#;
const DEFINITION: &str = "You now have this tool:\n{\"name\":\"g\",\"parameters\":{}}";

fn serve() -> ScriptServer {
    Script::new(CALL_OF_G).with_template(TEMPLATE).serve()
}

/// The number 7777 in `body` is sent as one of 25 digits.
#[track_caller]
fn prompt(server: &ScriptServer, route: &str, body: Value) -> String {
    let body = with(body, json!({"max_tokens": 1, "chat_template_kwargs": {"show": true}}));
    let reply = server.send(route, body.to_string().replace("7777", "1234567890123456789012345"));
    let error: Value = serde_json::from_str(&reply.body).unwrap();
    let message = error["error"]["message"].as_str().expect(&reply.body);
    message.split_once(">>").expect(message).1.into()
}

fn tool_use(name: &str, input: Value) -> Value {
    json!({"type": "tool_use", "id": "1", "name": name, "input": input})
}

fn tool_result(content: Value) -> Value {
    json!({"type": "tool_result", "tool_use_id": "1", "content": content})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn anthropic_tool(name: &str) -> Value {
    json!({"name": name, "input_schema": {}})
}

fn function(name: &str) -> Value {
    json!({"type": "function", "name": name, "parameters": {}})
}

/// A question, a call of `f` with `arguments`, and its result in each API's spelling.
fn rounds(arguments: Value, results: [Value; 3]) -> [(&'static str, Value); 3] {
    let question = says("user", "q");
    let call = json!({"id": "1", "function": {"name": "f", "arguments": arguments}});
    let [of_chat, of_messages, of_responses] = results;
    [
        (
            CHAT,
            json!({"messages": [question, {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": of_chat}]}),
        ),
        (
            MESSAGES,
            json!({"messages": [question, says("assistant", [tool_use("f", arguments.clone())]),
            says("user", [tool_result(of_messages)])]}),
        ),
        (
            RESPONSES,
            json!({"input": [question,
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": of_responses}]}),
        ),
    ]
}

#[test]
fn long_numbers_keep_their_digits_in_calls_and_results() {
    let server = serve();
    for (route, body) in rounds(json!({"id": [7777]}), [(); 3].map(|()| json!({"got": 7777}))) {
        assert_eq!(
            prompt(&server, route, body),
            r#"user:q|assistant:[f{"id": [1234567890123456789012345]}]|tool:{"got":1234567890123456789012345}|"#
        );
    }
}

#[test]
fn other_numbers_in_an_object_print_as_in_python() {
    let server = serve();
    for (route, body) in rounds(json!({"x": 1e-7}), [(); 3].map(|()| "r".into())) {
        assert_eq!(prompt(&server, route, body), r#"user:q|assistant:[f{"x": 1e-07}]|tool:r|"#);
    }
}

#[test]
fn an_image_and_a_pdf_in_a_result_become_notes() {
    let server = serve();
    let [image, pdf] = ["data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"];
    let source = |kind| json!({"type": "base64", "media_type": kind, "data": "AAAA"});
    let results = [
        json!([{"type": "image_url", "image_url": {"url": image}}, {"type": "file", "file": {"file_data": pdf}}]),
        json!([{"type": "image", "source": source("image/png")}, {"type": "document", "source": source("application/pdf")}]),
        json!([{"type": "input_image", "image_url": image}, {"type": "input_file", "file_data": pdf}]),
    ];
    for (route, body) in rounds(json!({}), results) {
        assert_eq!(
            prompt(&server, route, body),
            "user:q|assistant:[f{}]|tool:[An image was left out here: this model reads only text.]\n\n\
             [A PDF document was left out here: this model reads only text.]|"
        );
    }
}

#[test]
fn anthropics_own_tools_are_earlier_calls_and_results() {
    let used = |kind, name| json!({"type": kind, "id": "1", "name": name, "input": {}, "server_name": "s"});
    let gave = |kind, content| json!({"type": kind, "tool_use_id": "1", "content": content});
    let page = json!({"type": "document", "source": {"type": "text", "data": "Page."}});
    let blocks = json!([
        text("So:"),
        used("server_tool_use", "web_search"),
        gave("web_search_tool_result", json!([{"type": "web_search_result", "title": "T", "encrypted_content": "x"}])),
        used("server_tool_use", "web_fetch"),
        gave("web_fetch_tool_result", json!({"type": "web_fetch_result", "url": "u", "content": page})),
        {"type": "mcp_tool_listing", "mcp_server_name": "s", "tools": []},
        used("mcp_tool_use", "m"),
        gave("mcp_tool_result", json!([text("M")])),
        {"type": "fallback"},
        text("Done."),
    ]);
    let body = json!({"messages": [says("user", "q"), says("assistant", blocks), says("user", "r")],
        "fallbacks": "default", "container": "c", "mcp_servers": []});
    assert_eq!(
        prompt(&serve(), MESSAGES, body),
        "user:q|assistant:So:[web_search{}]|tool:{\"type\":\"web_search_result\",\"title\":\"T\"}|\
         assistant:[web_fetch{}]|tool:u\n\nPage.|assistant:[m{}]|tool:M|assistant:Done.|user:r|"
    );
}

#[test]
fn a_summary_replaces_what_came_before_it_and_a_passing_message_goes() {
    let server = serve();
    let passing =
        |text| json!({"role": "system", "content": text, "clear_at": "next_user_message"});
    let compacted = |summary: Value| {
        json!({"system": "S", "output_config": {"effort": "high"}, "messages": [
            says("user", "old"), {"role": "system", "output_config": {"effort": "low"}},
            says("assistant", [json!({"type": "compaction", "content": summary}), text("a")]),
            says("user", "q"), passing("gone"), says("assistant", "b"), says("user", "r"), passing("shown"),
        ]})
    };
    let rest = "assistant:a|user:q|assistant:b|user:r|system:shown|";
    assert_eq!(
        prompt(&server, MESSAGES, compacted("Sum.".into())),
        format!("lowsystem:S|user:A summary of the conversation so far:\n\nSum.|{rest}")
    );
    assert_eq!(
        prompt(&server, MESSAGES, compacted(Value::Null)),
        format!("lowsystem:S|user:old|{rest}")
    );
}

#[test]
fn a_tool_that_messages_bring_is_shown_there_and_callable_until_it_is_removed() {
    let server = serve();
    let deferred = with(anthropic_tool("g"), json!({"defer_loading": true}));
    let reference = json!({"type": "tool_reference", "name": "g"});
    let change = |kind, tool: &Value| says("system", [json!({"type": kind, "tool": tool})]);
    let body = |tools: Value, more: &[Value]| json!({"max_tokens": 80, "tools": tools, "messages": ([&[says("user", "q")], more].concat())});
    let both = json!([anthropic_tool("f"), deferred]);
    let found = [
        says("assistant", [tool_use("f", json!({}))]),
        says(
            "user",
            [
                tool_result(json!([{"type": "tool_reference", "tool_name": "g"}])),
                text("Tool loaded."),
            ],
        ),
    ];
    let defined = change(
        "tool_addition",
        &json!({"type": "tool_definition", "definition": anthropic_tool("g")}),
    );
    for (body, before) in [
        (body(both.clone(), &found), "assistant:[f{}]|tool"),
        (body(both.clone(), &[change("tool_addition", &reference)]), "system"),
        (body(json!([anthropic_tool("f")]), std::slice::from_ref(&defined)), "system"),
    ] {
        assert_eq!(server.send(MESSAGES, &body).json()["content"][0]["name"], "g");
        assert_eq!(prompt(&server, MESSAGES, body), format!("(f)user:q|{before}:{DEFINITION}|"));
    }
    let removed = body(both, &[defined, change("tool_removal", &reference)]);
    assert_ne!(server.send(MESSAGES, &removed).json()["content"][0]["name"], "g");
    assert!(
        prompt(&server, MESSAGES, removed).ends_with("|system:You no longer have the tool `g`.|")
    );
}

#[test]
fn tools_that_anthropic_defines_and_the_client_runs_are_offered() {
    let tools = json!([{"type": "bash_20250124", "name": "bash"}, {"type": "memory_20250818", "name": "memory"},
        {"type": "text_editor_20250728", "name": "edit"}, {"type": "web_search_20250305", "name": "web_search"}]);
    let body = json!({"tools": tools, "messages": [says("user", "q")]});
    assert_eq!(prompt(&serve(), MESSAGES, body), "(bash)(memory)(edit)user:q|");
}

#[test]
fn the_items_of_built_in_tools_are_calls_and_results() {
    let server = serve();
    let output = |kind, more| with(json!({"type": kind, "call_id": "1"}), more);
    for (items, expected) in [
        (
            json!([
                output("apply_patch_call", json!({"operation": {"path": "a"}})),
                output("apply_patch_call_output", json!({"status": "failed", "output": "No a."}))
            ]),
            "assistant:[apply_patch{\"path\": \"a\"}]|tool:The patch failed.\n\nNo a.|",
        ),
        (
            json!([
                output("shell_call", json!({"action": {"commands": ["ls"]}})),
                output("shell_call_output", json!({"output": [{"stdout": "a"}]}))
            ]),
            r#"assistant:[shell{"commands": ["ls"]}]|tool:[{"stdout":"a"}]|"#,
        ),
        (
            json!([output("local_shell_call", json!({"action": {}})), {"type": "local_shell_call_output", "id": "1", "output": "a"}]),
            "assistant:[local_shell{}]|tool:a|",
        ),
        (
            json!([{"type": "mcp_list_tools"}, {"type": "mcp_call", "id": "1", "name": "m", "arguments": "{}", "output": "a"}]),
            "assistant:[m{}]|tool:a|",
        ),
        (
            json!([{"type": "code_interpreter_call", "id": "1", "code": "1", "outputs": [{"type": "logs", "logs": "a"}]}]),
            r#"assistant:[code_interpreter{"code": "1"}]|tool:a|"#,
        ),
        (
            json!([
                output("computer_call", json!({})),
                output("computer_call_output", json!({"output": {"file_id": "a"}}))
            ]),
            "assistant:[computer{}]|tool:[An image was left out here: this model reads only text.]|",
        ),
        (
            json!([{"type": "function_call", "call_id": "1", "name": "f", "arguments": ""}, {"type": "function_call_output", "output": "a"}]),
            "assistant:[f{}]|tool:a|",
        ),
        (
            json!([{"type": "current_time_reminder", "current_time": "noon"}]),
            "system:The time is noon.|",
        ),
    ] {
        let input = [&[says("user", "q")], &items.as_array().unwrap()[..]].concat();
        assert_eq!(
            prompt(&server, RESPONSES, json!({"input": input})),
            format!("user:q|{expected}")
        );
    }
}

#[test]
fn a_tool_that_items_bring_is_shown_there_and_callable_until_it_is_removed() {
    let server = serve();
    let namespace = json!({"type": "namespace", "name": "n", "tools": [with(function("g"), json!({"defer_loading": true}))]});
    let search = [
        json!({"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"q": "g"}}),
        json!({"type": "tool_search_output", "call_id": "1", "execution": "client", "tools": [namespace]}),
    ];
    let update = |tools| json!({"type": "configuration_update", "tools": tools});
    let body = |tools: Value, more: &[Value]| json!({"tools": tools, "input": ([&[says("user", "q")], more].concat())});
    let searched = r#"assistant:[tool_search{"q": "g"}]|tool"#;
    let added = [
        says("assistant", "a"),
        json!({"type": "additional_tools", "role": "developer", "tools": [function("g")]}),
    ];
    for (body, before) in [
        (body(json!([function("f")]), &search), searched),
        (body(json!([function("f"), namespace]), &search), searched),
        (body(json!([function("f")]), &added), "assistant:a|system"),
        (
            body(
                json!([function("f")]),
                &[update(json!({"add": [{"definition": function("g")}]}))],
            ),
            "system",
        ),
    ] {
        assert_eq!(server.send(RESPONSES, &body).json()["output"][0]["name"], "g");
        assert_eq!(prompt(&server, RESPONSES, body), format!("(f)user:q|{before}:{DEFINITION}|"));
    }
    for change in [json!({"remove": [{"type": "namespace", "name": "n"}]}), json!({"replace": []})]
    {
        let removed = body(json!([function("f"), namespace]), &[update(change)]);
        assert_ne!(server.send(RESPONSES, &removed).json()["output"][0]["name"], "g");
        assert!(prompt(&server, RESPONSES, removed).ends_with("You no longer have the tool `g`.|"));
    }
}

#[test]
fn the_last_update_of_a_setting_outranks_the_requests() {
    let server = serve();
    let update = |settings| with(json!({"type": "configuration_update"}), settings);
    let format = json!({"type": "json_schema", "name": "a", "schema": {"const": 5}});
    let body = json!({"reasoning": {"effort": "high"}, "input": [
        update(json!({"reasoning": {"effort": "low"}, "text": {"format": format}})),
        update(json!({"reasoning": {"effort": "none"}})), says("user", "q"),
    ]});
    assert_eq!(server.send(RESPONSES, &body).json()["output"][0]["content"][0]["text"], "5");
    assert_eq!(prompt(&server, RESPONSES, body), "noneuser:q|");
}

mod clients {
    use super::*;

    #[test]
    #[ignore = "needs MLXCEL_PYTHON with openai and anthropic"]
    fn every_block_and_item_that_the_sdks_define_is_read() {
        let server = serve();
        let requests = python("typed_requests.py").stdout_text();
        let requests: Vec<(String, Value)> = serde_json::from_str(&requests).unwrap();
        assert!(requests.len() > 1000);
        for (route, body) in requests {
            let reply = server.send(&route, &body);
            assert_eq!(reply.status, 200, "{body}: {}", reply.body);
        }
    }
}
