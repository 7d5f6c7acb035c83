use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::ReplyPart::{Reasoning, Text};
use super::*;

/// The parts of a reply that arrives `size` characters at a time, with neighbours joined.
fn parse(prompt: &str, tools: &[&str], reply: &str, size: usize) -> Vec<ReplyPart> {
    let mut parser = ReplyParser::new(prompt, tools.iter().map(|name| name.to_string()));
    let characters: Vec<char> = reply.chars().collect();
    let mut parts: Vec<_> =
        characters.chunks(size).flat_map(|piece| parser.push(&String::from_iter(piece))).collect();
    parts.extend(parser.finish());
    parts.dedup_by(|later, earlier| match (earlier, later) {
        (Text(a), Text(b)) | (Reasoning(a), Reasoning(b)) => {
            *a += b;
            true
        }
        _ => false,
    });
    parts
}

fn call(name: &str, arguments: Value) -> ReplyPart {
    ReplyPart::ToolCall { name: name.into(), arguments }
}

#[track_caller]
fn assert_parts(prompt: &str, tools: &[&str], reply: &str, expected: &[ReplyPart]) {
    for size in [1, 2, 5, 1000] {
        assert_eq!(parse(prompt, tools, reply, size), expected, "{reply} in pieces of {size}");
    }
}

#[test]
fn reasoning_is_opened_by_the_reply_or_by_the_prompt() {
    let both = [Reasoning("Hm, é.".into()), Text("Yes. ".into())];
    assert_parts("", &[], "\n<think>\nHm, é.\n</think>\n\nYes. ", &both);
    assert_parts("assistant\n<think>\n", &[], "Hm, é.</think>Yes. ", &both);
    assert_parts("", &[], "<think>Cut o", &[Reasoning("Cut o".into())]);
    assert_parts("", &[], " Say <think> it", &[Text(" Say <think> it".into())]);
}

#[test]
fn each_format_gives_the_same_calls() {
    let calls = [call("add", json!({"a": "</tool_call>;"})), call("now", json!({}))];
    for reply in [
        "<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": \"</tool_call>;\"}}\n</tool_call>\n<tool_call>{\"name\": \"now\"}",
        r#"{"name": "add", "parameters": {"a": "</tool_call>;"}}; {"name": "now", "parameters": {}}"#,
        r#"<|python_tag|>{"name": "add", "parameters": {"a": "</tool_call>;"}}{"name": "now", "parameters": "{}"}"#,
        r#"[TOOL_CALLS] [{"name": "add", "arguments": {"a": "</tool_call>;"}}, {"name": "now", "arguments": {}}]"#,
        r#"[TOOL_CALLS]add[CALL_ID]123456789[ARGS]{"a": "</tool_call>;"}[TOOL_CALLS]now[ARGS]{}"#,
    ] {
        assert_parts("", &["add", "now"], reply, &calls);
        assert_parts("", &[], reply, &[Text(reply.into())]);
    }
    let reply = "<think>a</think>Wait.\n<tool_call>{\"name\": \"now\"}</tool_call>\n";
    assert_parts(
        "",
        &["now"],
        reply,
        &[Reasoning("a".into()), Text("Wait.".into()), calls[1].clone()],
    );
}

#[test]
fn a_broken_call_stays_in_the_text() {
    for reply in [
        "So:\n<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": }</tool_call> done",
        "<tool_call>{\"name\": \"add\", \"argu",
        "[TOOL_CALLS] [{\"name\": \"add\"",
        "<|python_tag|>print(1)",
        "{\"name\": \"Ada\"} ",
    ] {
        assert_parts("", &["add"], reply, &[Text(reply.into())]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 2000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn parts_do_not_depend_on_the_pieces_and_only_tags_are_lost(
        fragments in prop::collection::vec(prop::sample::select(vec![
            "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]",
            "<|python_tag|>", "<tool", "<",
            "{\"name\": \"f\"}", "{\"name\": \"f\", \"arguments\": {\"x\": \"", "\"}}", "{}", "f",
            "é", " ", "\n", ";",
        ]), 0..9),
        size in 1..9_usize,
    ) {
        let reply = fragments.concat();
        let whole = parse("", &["f"], &reply, 1000);
        prop_assert_eq!(&parse("", &["f"], &reply, size), &whole);
        if !reply.trim_start().starts_with("<think>")
            && whole.iter().all(|part| matches!(part, Text(_)))
        {
            prop_assert_eq!(whole, Vec::from_iter((!reply.is_empty()).then_some(Text(reply))));
        }
    }
}
