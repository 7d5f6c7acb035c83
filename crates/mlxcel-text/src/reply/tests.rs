mod damage;
mod deepseek_v4;
mod inkling;
mod slips;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::ReplyPart::{Reasoning, Text, ToolCallAbandoned, ToolCallArguments, ToolCallStarted};
use super::*;
use crate::formats::{CALL_FORMATS, MarkerTokens, Tool};

/// The parts of a reply that arrives `size` characters at a time, with neighbours joined.
fn feed(mut parser: ReplyParser, reply: &str, size: usize) -> Vec<ReplyPart> {
    let characters: Vec<char> = reply.chars().collect();
    let mut parts: Vec<_> =
        characters.chunks(size).flat_map(|piece| parser.push(&String::from_iter(piece))).collect();
    parts.extend(parser.finish());
    joined(parts)
}

fn joined(mut parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
    parts.dedup_by(|later, earlier| match (earlier, later) {
        (Text(a), Text(b))
        | (Reasoning(a), Reasoning(b))
        | (ToolCallArguments(a), ToolCallArguments(b)) => {
            *a += b;
            true
        }
        _ => false,
    });
    parts
}

/// For tools that have no schemas.
fn by_name(prompt: &str, tools: &[&str]) -> ReplyParser {
    ReplyParser::with_tools(prompt, &Vec::from_iter(tools.iter().map(|name| json!({"name": name}))))
}

/// The parts of a reply, without the reports of calls that are still being written.
fn parse(prompt: &str, tools: &[&str], reply: &str, size: usize) -> Vec<ReplyPart> {
    let mut parts = feed(by_name(prompt, tools), reply, size);
    parts.retain(|part| {
        !matches!(part, ToolCallStarted { .. } | ToolCallArguments(_) | ToolCallAbandoned)
    });
    joined(parts)
}

/// For the tool `f`, whose arguments have the schemas `properties`.
fn with_schemas(properties: Value) -> ReplyParser {
    let parameters = json!({"properties": properties, "$defs": {"text": {"type": "string"}}});
    ReplyParser::with_tools("", &[json!({"function": {"name": "f", "parameters": parameters}})])
}

fn call(name: &str, arguments: Value) -> ReplyPart {
    ReplyPart::ToolCall { name: name.into(), arguments_json: arguments.to_string(), arguments }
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
fn muses_messages_are_reasoning_text_and_calls_in_any_order() {
    let invoke = |a: u32| {
        format!(
            "<atem:invoke name=\"f\">\n<atem:parameter name=\"a\">{a}</atem:parameter>\n</atem:invoke>\n"
        )
    };
    let calls = |invokes: String| {
        format!("f<|message|><atem:function_calls>\n{invokes}</atem:function_calls>")
    };
    let messages = [
        calls(invoke(1)),
        "self<|message|>Hm.".into(),
        "user<|message|>Wait.".into(),
        calls(invoke(2) + &invoke(3)),
        calls(invoke(4)),
    ];
    let reply = format!(" to={}", messages.join("<|eom|><|start|>assistant to="));
    let [one, two, three, four] = [1, 2, 3, 4].map(|a| call("f", json!({"a": a})));
    assert_parts(
        "",
        &["f"],
        &reply,
        &[one, Reasoning("Hm.".into()), Text("Wait.".into()), two, three, four],
    );
    assert_parts("", &["f"], "to=f is no call", &[Text("to=f is no call".into())]);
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
fn each_family_of_reasoning_is_read() {
    let both = [Reasoning("Hm.".into()), Text("Yes.".into())];
    for reply in [
        "[THINK]Hm.[/THINK]Yes.",
        "<|channel>thought\nHm.\n<channel|>Yes.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>",
    ] {
        assert_parts("", &[], reply, &both);
        assert_parts("", &["f"], reply, &both);
    }
    assert_parts("<|channel>thought\n", &[], "Hm.<channel|>Yes.", &both);
}

#[test]
fn each_family_of_calls_is_read() {
    let calls =
        [call("add", json!({"a": "it's \"x\"\n", "b": [1.5, true]})), call("now", json!({}))];
    let json = r#"{"a": "it's \"x\"\n", "b": [1.5, true]}"#;
    for reply in [
        "<tool_call>\n<function=add>\n<parameter=a>\nit's \"x\"\n\n</parameter>\n<parameter=b>\n[1.5, True]\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>it's \"x\"\n</arg_value>\n<arg_key>b</arg_key><arg_value>[1.5, true]</arg_value></tool_call><tool_call>now</tool_call>",
        "<minimax:tool_call>\n<invoke name=\"add\">\n<parameter name=\"a\">it's \"x\"\n</parameter>\n<parameter name=\"b\">[1.5, true]</parameter>\n</invoke>\n<invoke name=\"now\">\n</invoke>\n</minimax:tool_call>",
        "<|tool_call>call:add{a:<|\"|>it's \"x\"\n<|\"|>,b:[1.5,true]}<tool_call|><|tool_call>call:now{}<tool_call|>",
        "<|tool_call_start|>[add(a='it's \"x\"\n', b=[1.5, True]), now()]<|tool_call_end|>",
        r#"<|tool_call_start|>[add(a="it\'s \x22x\"\n", b=(1.5, True,),), now()]<|tool_call_end|>"#,
        " to=functions.add<|channel|>commentary json<|message|>JSON<|start|>assistant<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>JSON<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\nJSON\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>JSON<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        r#"<|START_ACTION|>[{"tool_call_id": "0", "parameters": JSON, "tool_name": "add"}, {"tool_name": "now"}]<|END_ACTION|>"#,
    ] {
        assert_parts("", &["add", "now"], &reply.replace("JSON", json), &calls);
    }
}

#[test]
fn prose_around_calls_is_kept_and_a_quoted_marker_is_text() {
    let one = || call("f", json!({"a": 1}));
    assert_parts(
        "",
        &["f"],
        r#"[TOOL_CALLS]f[ARGS]{"a": 1} Done."#,
        &[one(), Text("Done.".into())],
    );
    for marker in CALL_FORMATS.iter().map(|format| format.opener().trim()) {
        let prose = format!("I write `{marker}` or {marker} tags at times.");
        let reply =
            format!(r#"{prose} <tool_call>{{"name": "f", "arguments": {{"a": 1}}}}</tool_call>"#);
        assert_parts("", &["f"], &reply, &[Text(prose.clone()), one()]);
        let streamed = by_name("", &["f"]).push(&prose);
        assert_eq!(joined(streamed), [Text(prose)]);
    }
}

#[test]
fn a_call_within_reasoning_counts_only_if_that_never_closes() {
    let written = r#"<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#;
    let unclosed =
        [Reasoning("So:".into()), call("f", json!({"a": 1})), Reasoning("\n\nHm.".into())];
    assert_parts("", &["f"], &format!("<think>So: {written} Hm."), &unclosed);
    let closed = [Reasoning(format!("So: {written} No.")), Text("Yes.".into())];
    assert_parts("", &["f"], &format!("<think>So: {written} No.</think>Yes."), &closed);

    let mut cut_off = by_name("<think>", &["f"]);
    assert_eq!(cut_off.push(written), []);
    assert_eq!(cut_off.end("", true), [(Reasoning(written.into()), 0..written.len())]);
}

#[test]
fn bare_values_take_their_types_from_the_schema() {
    for (schema, written, expected) in [
        (json!({"type": "string"}), "12", r#""12""#),
        (json!({"$ref": "#/$defs/text"}), "[true]", r#""[true]""#),
        (json!({"enum": ["1", "2"]}), "1", r#""1""#),
        (json!({"type": "string"}), " a\n</parameter> b\n", r#"" a\n</parameter> b\n""#),
        (json!({"type": "string"}), "", r#""""#),
        (json!({"type": ["string", "null"]}), "None", "null"),
        (json!({"type": ["string", "null"]}), "None of it", r#""None of it""#),
        (json!({"anyOf": [{"type": "string"}, {"type": "integer"}]}), "12", "12"),
        (json!({"anyOf": [{"type": "string"}, {"type": "integer"}]}), "007", r#""007""#),
        (json!({"type": "number"}), "94.95886283158103", "94.95886283158103"),
        (
            json!({"type": "integer"}),
            "123456789012345678901234567890",
            "123456789012345678901234567890",
        ),
        (json!({"type": "integer"}), "three", r#""three""#),
        (json!({"type": "boolean"}), "False", "false"),
        (json!({"type": "object"}), "{'a': None}", r#"{"a":null}"#),
        (json!({}), "1.50", "1.50"),
    ] {
        let reply =
            format!("<tool_call><function=f><parameter=a>\n{written}\n</parameter></function>");
        for size in [1, 1000] {
            let parts = feed(with_schemas(json!({"a": schema})), &reply, size);
            assert_eq!(parts[1], ToolCallArguments(format!(r#"{{"a":{expected}}}"#)), "{schema}");
        }
    }
}

#[test]
fn arguments_stream_as_they_are_written() {
    for beginning in [
        r#"<tool_call>{"name": "f", "arguments": {"n": 1.10, "a": "x\u00e9\ud83d\ude00"#,
        "<tool_call><function=f><parameter=n>1.10</parameter><parameter=a>\nxé😀",
        "<|tool_call>call:f{n:1.10,a:<|\"|>xé😀",
        "<|tool_call_start|>[f(n=1.10, a='xé😀",
    ] {
        let mut parser = with_schemas(json!({"a": {"type": "string"}}));
        let so_far =
            [ToolCallStarted("f".into()), ToolCallArguments(r#"{"n":1.10,"a":"xé😀"#.into())];
        assert_eq!(parser.push(beginning), so_far);
        assert_eq!(parser.finish(), [ToolCallAbandoned, Text(beginning.into())]);
    }
}

#[test]
fn where_a_marker_has_a_token_its_spelling_is_text() {
    let added = [(1, "<tool_call>"), (2, "</think>"), (3, "<think>"), (4, "</arg_value>")];
    let read = |pieces: &[(u32, &str)]| {
        let tools = Vec::from_iter(Tool::read(&json!({"name": "f"}))).into();
        let formats = CALL_FORMATS.iter().collect();
        let mut parser = ReplyParser::of_tokens(None, tools, formats, MarkerTokens::among(added));
        let mut parts: Vec<_> =
            pieces.iter().flat_map(|(id, piece)| parser.push_token(*id, piece)).collect();
        parts.extend(parser.end("", false));
        let is_whole =
            |part: &ReplyPart| !matches!(part, ToolCallStarted(_) | ToolCallArguments(_));
        joined(parts.into_iter().map(|(part, _)| part).filter(is_whole).collect())
    };
    let rest = (9, r#"{"name": "f"}"#);
    assert_eq!(read(&[added[0], rest]), [call("f", json!({}))]);
    assert_eq!(
        read(&[(9, "<tool_"), (9, "call>"), rest]),
        [Text(format!("<tool_call>{}", rest.1))]
    );
    assert_eq!(
        read(&[added[2], (9, "a</think>b"), added[1], (9, "c")]),
        [Reasoning("a</think>b".into()), Text("c".into())]
    );
    let quoting = (9, "f<arg_key>a</arg_key><arg_value></arg_value></tool_call>");
    assert_eq!(
        read(&[added[0], quoting, added[3], (9, "</tool_call>")]),
        [call("f", json!({"a": "</arg_value></tool_call>"}))]
    );
}

#[test]
fn a_broken_call_stays_in_the_text() {
    for reply in [
        "So:\n<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": }</tool_call> done",
        "<tool_call>{\"name\": \"add\", \"argu",
        "[TOOL_CALLS] [{\"name\": \"add\"",
        "<|python_tag|>print(1)",
        "<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": 1, \"b\": }}</tool_call>",
        "<tool_call>{\"name\": \"add\", \"arguments\": {\"a\": 1}</tool_call>",
        "<tool_call><function=add><parameter=a>[TOOL_CALLS]add[ARGS]{}",
        &format!("[TOOL_CALLS]add[ARGS]{{\"a\": {}", "[".repeat(100_000)),
        "{\"name\": \"Ada\"} ",
    ] {
        assert_parts("", &["add"], reply, &[Text(reply.into())]);
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases,
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// A value of any type, whose strings look like other types or like the beginnings of tags.
fn argument() -> impl Strategy<Value = Value> {
    let fragments = vec![
        "1", "true", "null", "[", "]", "{}", "\"", "\\", " ", "\n", "é", "<", "</", "｜", "<|", ">",
    ];
    let string = prop::collection::vec(prop::sample::select(fragments), 0..5);
    (string, -9..99, 0..7_usize).prop_map(|(string, number, kind)| {
        let text = string.concat();
        let others = [json!(number), json!(number > 0), Value::Null, json!({"k": [text, 1.5]})];
        others.get(kind).cloned().unwrap_or(text.into())
    })
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn parts_do_not_depend_on_the_pieces_and_only_tags_are_lost(
        fragments in prop::collection::vec(prop::sample::select(vec![
            "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]",
            "<|python_tag|>", "<tool", "<",
            "{\"name\": \"f\"}", "{\"name\": \"f\", \"arguments\": {\"x\": \"", "\"}}", "{}", "f",
            "é", " ", "\n", ";", "\\", "\\ud83d", "1", "'", ")]", ",", "<function=f>", "<parameter=x>",
            "</parameter>", "</function>", "<tool_call>f<arg_key>x</arg_key><arg_value>", "</arg_value>",
            "<|tool_call>call:f{x:", "<|\"|>", "}", "<|tool_call_start|>[f(x=",
            "<｜DSML｜invoke name=\"f\"><｜DSML｜parameter name=\"x\" string=\"true\">",
            "<｜DSML｜parameter name=\"y\" string=\"false\">", "</｜DSML｜parameter>", "</｜DSML｜invoke>",
            "</｜", "<|content_invoke_tool_json|>",
        ]), 0..12),
        size in 1..9_usize,
    ) {
        let reply = fragments.concat();
        let whole = parse("", &["f"], &reply, 1000);
        prop_assert_eq!(&parse("", &["f"], &reply, size), &whole);
        let streamed = |size| feed(with_schemas(json!({})), &reply, size);
        prop_assert_eq!(streamed(size), streamed(1000));
        for pair in streamed(size).windows(2) {
            if let [ToolCallArguments(json), last] = pair {
                let is_whole = matches!(last, ReplyPart::ToolCall { arguments_json, .. } if arguments_json == json);
                let is_valid = serde_json::from_str::<Value>(json).is_ok();
                prop_assert_eq!((is_whole, *last == ToolCallAbandoned), (is_valid, !is_valid));
            }
        }
        if !reply.trim_start().starts_with("<think>")
            && whole.iter().all(|part| matches!(part, Text(_)))
        {
            prop_assert_eq!(whole, Vec::from_iter((!reply.is_empty()).then_some(Text(reply))));
        }
    }
}
