//! Inkling's replies, which are made of messages.

use super::*;
use crate::formats::Markup;

const NEXT: &str = "<|end_message|><|message_model|>";

fn invoke(recipient: &str, arguments: &Value) -> String {
    format!(r#"{recipient}<|content_invoke_tool_json|>{{"name":"f","args":{arguments}}}"#)
}

#[test]
fn another_familys_markers_stay_in_the_text() {
    let text = "Write <|end|> or <|start|>assistant.";
    let reply = format!("<|content_text|>{text}<|end_message|>");
    assert_parts("", &["f"], &reply, &[Text(text.into())]);
}

#[test]
fn a_continued_or_broken_message_ends_at_its_marker() {
    let markup = Markup::learn("<|content_thinking|>", "f", true, MarkerTokens::default());
    for text in ["and so on.", r#"f<|content_invoke_tool_json|>{"name":"f","args":{"a":1,"b":}}"#] {
        let reply = format!("{text}{NEXT}{}<|end_message|>", invoke("f", &json!({})));
        let mut parts = feed(by_name("", &["f"]).with_model_reasoning(markup.reasoning), &reply, 1);
        parts.retain(|part| matches!(part, Text(_) | ReplyPart::ToolCall { .. }));
        assert_eq!(parts, [Text(text.into()), call("f", json!({}))]);
    }
}

#[test]
fn other_models_do_not_wait_to_see_whether_a_word_is_a_recipient() {
    let formats = Markup::learn("", "f", true, MarkerTokens::default()).likely_call_formats();
    let tools = Vec::from_iter(Tool::read(&json!({"name": "f"}))).into();
    let mut parser = ReplyParser::of_tokens(None, tools, formats, MarkerTokens::default());
    assert_eq!(parser.push("f"), [Text("f".into())]);
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn messages_are_read_in_any_order_whoever_writes_the_first_header(
        messages in prop::collection::vec((0..4, argument()), 1..6),
        header in prop::sample::select(vec!["", "<|message_model|>"]),
        size in 1..9_usize,
    ) {
        let mut written = Vec::new();
        let mut expected = Vec::new();
        for (kind, value) in messages {
            let is_prose = kind < 2;
            let has_come = expected.iter().any(|part| matches!((kind, part), (0, Reasoning(_)) | (1, Text(_))));
            let prose = format!("{}{value}", if has_come { "\n\n" } else { "" });
            let arguments = json!({"a": value});
            written.push(match kind {
                0 => format!("<|content_thinking|>{value}"),
                1 => format!("<|content_text|>{value}"),
                2 => invoke("f", &arguments),
                _ => invoke("", &arguments),
            });
            expected.push(if is_prose { [Reasoning, Text][kind as usize](prose) } else { call("f", arguments) });
        }
        let reply = format!("{header}{}<|end_message|>", written.join(NEXT));
        prop_assert_eq!(parse("", &["f"], &reply, size), joined(expected));
    }
}
