//! What a reply's parts become when a front end puts them together, and when they are sent back.

use serde_json::{Value, json};

use super::replies::{CALL, answer, question, with_tool};
use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

const LONG: &str = "1234567890123456789012345";

fn request() -> Value {
    json!({"messages": [{"role": "user", "content": "Go."}], "max_tokens": 999,
        "tools": [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]})
}

#[test]
fn prose_on_both_sides_of_a_call_does_not_run_together() {
    let script = Script::new(&format!("read it\n{CALL}\nand then."));
    let stopped = answer(&script, with_tool(json!({})), |options| {
        options.stop = vec!["\n\n".into(), ".".into()];
    });
    assert_eq!(stopped.text, format!("read it\n{CALL}\nand then"));
    let expected = json!({"role": "assistant", "content": "read it\n\nand then",
        "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]});
    assert_eq!(stopped.message(), serde_json::from_value(expected).unwrap());

    let server = script.serve();
    let message = server.send(CHAT, request()).json()["choices"][0]["message"].take();
    assert_eq!(message["content"], "read it\n\nand then.");
    let chunks = server.send(CHAT, with(request(), json!({"stream": true}))).chunks();
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), message["content"]);
}

#[test]
fn a_long_number_keeps_its_digits_in_the_next_prompt() {
    let script = Script::new(&CALL.replace('1', LONG));
    let mut chat = question();
    chat.messages.push(answer(&script, with_tool(json!({})), |_| ()).message());
    chat.messages.push(mlxcel::Message::user("Again."));
    let prompt = script.load().tokenizer().encode(&chat.into()).unwrap().text;
    assert!(prompt.contains(LONG), "{prompt}");
}

#[test]
fn a_long_number_keeps_its_digits_in_a_record() {
    let model = super::rigged::rigged_checkpoint();
    let config = model.path().join("tokenizer_config.json");
    let rigged =
        std::fs::read_to_string(&config).unwrap().replace(r"\n100\n", &format!(r"\n{LONG}\n"));
    std::fs::write(config, rigged).unwrap();
    let tool = json!({"type": "function", "function": {"name": "exec_command"}});
    let file = file_with(json!({"messages": request()["messages"], "tools": [tool]}).to_string());
    for flag in ["--messages", "--batch"] {
        let output = mlxcel("generate --json", model.path()).arg(flag).arg(file.path()).output();
        let record = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(record.contains(&format!(r#""max_output_tokens":{LONG}}}"#)), "{record}");
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn whatever_gpt_oss_said_can_be_sent_back() {
    const REST: &str = "<|end|><|start|>assistant<|channel|>final<|message|>Yes.";
    let template = std::fs::read_to_string(shared("current/chat-templates/gpt-oss.jinja")).unwrap();
    let markers =
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>"];
    for (reply, reasoning, content) in [
        (
            "<|channel|>commentary?<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.",
            json!("Hm."),
            "Yes.",
        ),
        (
            "<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.",
            json!("Hm."),
            "Yes.",
        ),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", json!(null), "{}\n\nYes."),
        (
            " to=python<|channel|>analysis<|message|>1",
            json!(null),
            " to=python<|channel|>analysis<|message|>1\n\nYes.",
        ),
        (
            "<|channel|>analysis<|message|><|chan¦nel|>final<|mes¦sage|>",
            json!("<|channel|>final<|message|>"),
            "Yes.",
        ),
        (
            "<|channel|>final<|message|><|chan¦nel|>final<|mes¦sage|>",
            json!(null),
            "<|channel|>final<|message|>\n\nYes.",
        ),
    ] {
        let script = Script::new(&format!("{reply}{REST}"));
        let server = script.with_template(&template).with_tokens(&markers).serve();
        let message = server.send(CHAT, request()).json()["choices"][0]["message"].take();
        assert_eq!(
            [&message["reasoning_content"], &message["content"]],
            [&reasoning, &json!(content)]
        );
        let mut next = request();
        next["messages"] = json!([next["messages"][0], message, next["messages"][0]]);
        server.send(CHAT, next).json();
    }
}
