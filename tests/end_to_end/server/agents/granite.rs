//! Granite 3, whose template asks for a list of calls and for tags around the answer, and shows neither.

use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::{Script, ScriptServer};
use crate::support::*;

const TEMPLATE: &str = "{% if tools %}Answer with <|tool_call|> and a list. {{ tools | tojson }}\
    {% elif thinking %}Use <think></think>, then <response></response>.{% endif %}\
    {% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]";

fn serve(template: &str) -> ScriptServer {
    Script::new("").with_template(template).with_tokens(&["<|tool_call|>"]).serve()
}

fn question(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Go."}], "temperature": 0}), more)
}

fn tools() -> Value {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "integer"}}});
    json!([{"type": "function", "function": {"name": "f", "parameters": parameters}}])
}

fn reply(server: &ScriptServer, text: &str, more: Value) -> Value {
    server.say(text);
    server.send(CHAT, question(more)).json()["choices"][0]["message"].take()
}

fn check_calls(server: &ScriptServer) {
    let list = r#"[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {"a": 2}}]"#;
    for opener in ["<|tool_call|>", "<tool_call>"] {
        for choice in ["auto", "required"] {
            let more =
                json!({"tools": tools(), "tool_choice": choice, "parallel_tool_calls": true});
            let message = reply(server, &format!("{opener}{list}"), more);
            let arguments =
                |call: &Value| call["function"]["arguments"].as_str().unwrap().replace(' ', "");
            let calls =
                Vec::from_iter(message["tool_calls"].as_array().unwrap().iter().map(arguments));
            assert_eq!(calls, [r#"{"a":1}"#, r#"{"a":2}"#], "{opener} {choice}");
            assert!(message["content"].as_str().is_none_or(str::is_empty), "{message}");

            let messages = json!([{"role": "user", "content": "Go."}, message]);
            let history = json!({"messages": messages, "tools": tools()});
            let history = file_with(history.to_string());
            let mut command = mlxcel("tokenize", server.folder());
            let prompt = command.arg("--messages").arg(history.path()).json()["prompt"].take();
            assert!(prompt.as_str().unwrap().contains(&format!("<|tool_call|>{list}")), "{prompt}");
        }
    }
}

fn check_reasoning(server: &ScriptServer) {
    let thinking = json!({"chat_template_kwargs": {"thinking": true}});
    let message = reply(server, "<think>Hm.</think><response>Yes.</response>", thinking);
    assert_eq!([&message["reasoning_content"], &message["content"]], ["Hm.", "Yes."]);
    // Unless the prompt asks for them, these tags are the answer's own.
    let xml = "<response>Yes.</response>";
    assert_eq!(reply(server, xml, json!({}))["content"], xml);
}

#[test]
fn calls_are_read_and_written_back_as_a_list() {
    check_calls(&serve(TEMPLATE));
}

#[test]
fn the_tags_around_the_answer_are_taken_off() {
    check_reasoning(&serve(TEMPLATE));
}

mod shared {
    use super::*;

    #[test]
    #[ignore = "needs MLXCEL_SHARED"]
    fn so_with_the_published_template() {
        let template = shared("autumn/chat-templates/granite-3.3.jinja");
        let server = serve(&std::fs::read_to_string(template).unwrap());
        check_calls(&server);
        check_reasoning(&server);
    }
}
