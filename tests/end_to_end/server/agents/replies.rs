//! A chat's reasoning, text and calls, through the library and the command line.

use mlxcel::{Chat, Completion, FinishReason, GenerateOptions, Message, ReplyPart, ToolChoice};
use serde_json::{Value, json};

use super::rigged::rigged_checkpoint;
use crate::support::scripted::Script;
use crate::support::*;

const OPENS_REASONING: &str =
    "{% for message in messages %}{{ message.content }};{% endfor %}<think>\n";
pub(super) const CALL: &str =
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>";

pub(super) fn question() -> Chat {
    Chat::new([Message::user("Go.")])
}

pub(super) fn with_tool(function: Value) -> Chat {
    let mut chat = question();
    chat.tools =
        Some(vec![json!({"type": "function", "function": with(json!({"name": "f"}), function)})]);
    chat
}

pub(super) fn answer(
    script: &Script,
    chat: Chat,
    change: impl FnOnce(&mut GenerateOptions),
) -> Completion {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(300);
    change(&mut options);
    let mut answer = script.load().generate(chat, &options).unwrap();
    let streamed: String = answer.by_ref().map(Result::unwrap).collect();
    let completion = answer.finish().unwrap();
    assert_eq!(streamed, completion.text);
    completion
}

/// Each part in a few characters.
pub(super) fn outline(completion: &Completion) -> Vec<String> {
    let describe = |part: &ReplyPart| match part {
        ReplyPart::Reasoning(text) => format!("({text})"),
        ReplyPart::Text(text) => text.clone(),
        ReplyPart::ToolCall { name, arguments, .. } => format!("{name}{arguments}"),
        other => panic!("{other:?}"),
    };
    completion.parts.iter().map(describe).collect()
}

#[test]
fn a_chats_stops_apply_to_its_answer() {
    let script = Script::new("<think>a\n\nb</think>\n\nc\n\nd");
    let stopped =
        answer(&script, question(), |options| options.stop = vec!["x".into(), "\n\n".into()]);
    assert_eq!(outline(&stopped), ["(a\n\nb)", "c"]);
    assert_eq!(stopped.text, "<think>a\n\nb</think>\n\nc");
    assert_eq!(stopped.stop_string.as_deref(), Some("\n\n"));

    let script = Script::new(&format!("ab{CALL}aab"));
    let stopped = answer(&script, with_tool(json!({})), |options| {
        options.stop = vec!["ba".into(), "1".into(), "aab".into()]
    });
    assert_eq!(outline(&stopped), ["ab", r#"f{"a":1}"#]);
    assert_eq!(stopped.text, format!("ab{CALL}"));
}

#[test]
fn only_a_markers_token_is_the_marker() {
    let spelt = CALL.replace("<tool_", "<tool_¦");
    let text = format!("<think>a</th¦ink>b</think>{spelt} or [TOOL_CALLS]f[ARGS]{{}} {CALL}");
    let script =
        Script::new(&text).with_tokens(&["<think>", "</think>", "<tool_call>", "</tool_call>"]);
    let completion = answer(&script, with_tool(json!({})), |_| ());
    assert_eq!(
        outline(&completion),
        ["(a</think>b)", &format!("{CALL} or [TOOL_CALLS]f[ARGS]{{}}"), r#"f{"a":1}"#]
    );
}

#[test]
fn a_continued_message_may_be_in_the_middle_of_its_reasoning() {
    for (begun, parts) in [("<think>So", &["(b)", "c"][..]), ("<think>a</think>", &["b</think>c"])]
    {
        let mut chat = Chat::new([Message::user("Go."), Message::assistant(begun)]);
        chat.continue_final_message = true;
        assert_eq!(outline(&answer(&Script::new("b</think>c"), chat, |_| ())), parts);
    }
}

#[test]
fn json_follows_reasoning_only_where_thinking_is_asked_for() {
    let script = Script::new("Hm.</think>\n\n7").with_template(OPENS_REASONING);
    let schema = |options: &mut GenerateOptions| options.json_schema = Some(json!({"const": 7}));
    assert_eq!(answer(&script, question(), schema).text, "7");
    assert_eq!(outline(&answer(&script, question(), schema)), ["7"]);
    for (name, value) in [("enable_thinking", json!(true)), ("reasoning_effort", json!("low"))] {
        let mut chat = question();
        chat.variables.insert(name.into(), value);
        assert_eq!(outline(&answer(&script, chat, schema)), ["(Hm.)", "7"]);
    }
}

#[test]
fn a_chat_with_tools_and_a_schema_gives_a_call_or_the_json() {
    for (text, expected) in [(CALL, r#"f{"a":1}"#), ("Prose", "7")] {
        let schema =
            |options: &mut GenerateOptions| options.json_schema = Some(json!({"const": 7}));
        assert_eq!(outline(&answer(&Script::new(text), with_tool(json!({})), schema)), [expected]);
    }
}

#[test]
fn a_strict_tool_holds_its_calls_to_the_schema_and_nothing_else() {
    let script = Script::new(&format!("<think>Hm.</think>So: {CALL}"));
    let parameters = json!({"properties": {"a": {"const": 2}}, "required": ["a"], "additionalProperties": false});
    for (strict, call) in [(false, r#"f{"a":1}"#), (true, r#"f{"a":2}"#)] {
        let chat = with_tool(json!({"parameters": parameters, "strict": strict}));
        assert_eq!(outline(&answer(&script, chat, |_| ())), ["(Hm.)", "So:", call]);
    }
}

#[test]
fn the_choice_of_tools_says_how_many_calls_there_are() {
    let script = Script::new(&format!("{CALL}\n{CALL}"));
    for (choice, parallel, calls) in [
        (ToolChoice::Auto, None, 2),
        (ToolChoice::Auto, Some(false), 1),
        (ToolChoice::None, None, 0),
        (ToolChoice::Required, None, 1),
        (ToolChoice::Required, Some(true), 2),
        (ToolChoice::Named("f".into()), Some(true), 1),
    ] {
        let completion = answer(&script, with_tool(json!({"parameters": {}})), |options| {
            options.tool_choice = choice.clone();
            options.parallel_tool_calls = parallel;
        });
        let made = outline(&completion).iter().filter(|part| *part == r#"f{"a":1}"#).count();
        assert_eq!((made, completion.finish_reason), (calls, FinishReason::Stop), "{choice:?}");
    }
}

#[test]
fn a_forced_call_closes_the_reasoning_that_the_prompt_opened() {
    let script = Script::new("Hm.").with_template(OPENS_REASONING);
    let completion =
        answer(&script, with_tool(json!({})), |options| options.tool_choice = ToolChoice::Required);
    assert_eq!(outline(&completion), ["f{}"]);
    assert!(completion.text.starts_with("</think>"), "{}", completion.text);
}

#[test]
fn reasoning_ends_with_its_budget_and_an_answer_not_before_its_least_length() {
    let script = Script::new("<think>abcdef").with_tokens(&["<think>", "</think>"]);
    let completion = answer(&script, question(), |options| options.max_reasoning_tokens = Some(3));
    assert_eq!(
        (completion.text.as_str(), completion.reasoning_tokens),
        ("<think>ab</think>def", 4)
    );

    let completion = answer(&Script::new("a.b."), question(), |options| {
        options.min_tokens = 2;
        options.stop = vec![".".into()];
    });
    assert_eq!(completion.text, "a.b");
    let completion = answer(&Script::new("a"), question(), |options| options.min_tokens = 5);
    assert_eq!(completion.token_ids.len(), 6);
}

#[test]
fn the_command_line_splits_a_reply_too() {
    let model = rigged_checkpoint();
    let tool = json!({"type": "function", "function": {"name": "exec_command"}});
    let messages = json!({"messages": [{"role": "user", "content": "Go."}], "tools": [tool]});
    let file = file_with(messages.to_string());
    let record = mlxcel("generate", model.path()).arg("--messages").arg(file.path()).json();
    let arguments = json!({"cmd": "echo forty'-'two", "max_output_tokens": 100});
    assert_eq!(
        [&record["reasoning_content"], &record["content"], &record["tool_calls"]],
        [
            &json!("It needs a command."),
            &json!("Running it."),
            &json!([{"name": "exec_command", "arguments": arguments}])
        ]
    );
    assert!(mlxcel("generate -p Go. -n 3", checkpoint("llama")).json().get("content").is_none());
}
