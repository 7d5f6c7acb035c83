//! What models get slightly wrong, and what only looks like that.

use super::*;

fn parser(parameters: Value) -> ReplyParser {
    ReplyParser::with_tools("", &[json!({"name": "f", "parameters": parameters})])
}

fn strings() -> ReplyParser {
    parser(json!({"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}))
}

/// The whole parts, which must not depend on the pieces.
#[track_caller]
fn read(parser: &ReplyParser, reply: &str) -> Vec<ReplyPart> {
    let mut parts = feed(parser.clone(), reply, 1);
    assert_eq!(parts, feed(parser.clone(), reply, 10_000), "{reply}");
    parts.retain(|part| matches!(part, Text(_) | Reasoning(_) | ReplyPart::ToolCall { .. }));
    joined(parts)
}

#[test]
fn a_call_whose_meaning_is_plain_is_read() {
    for reply in [
        "<tool_call><function=f><parameter=a>x, z<parameter=b>y</parameter></function></tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx, z\n<parameter=b>\ny\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx, z\n</parameter>\n<parameter=b>\ny\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx, z\n<parameter=b>\ny\n</function>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx, z\n</parameter/>\n<parameter=b\ny\n</parameter>\n</tool_call>",
        "<function=f>\n<parameter=a>\nx, z\n</parameter>\n<parameter=b>\ny\n</parameter>\n</function>\n</tool_call>",
        "<function=f><parameter=a>x, z</parameter><parameter=b>y</parameter></function>",
        "<tool_call>f<arg_key>a</arg_key><arg_value>x, z<arg_key>b</arg_key><arg_value>y</tool_call>",
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>x, z\n<arg_key>b</arg_key>\n<arg_value>y\n</tool_call>",
        "<tool_call>f<arg_key>a</arg_key>x, z</arg_value><arg_key>b</arg_key>y</arg_value></tool_call>",
        "<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"a\">x, z\n<parameter name=\"b\">y\n</invoke>\n</minimax:tool_call>",
        "<invoke name=\"f\">\n<parameter name=\"a\">x, z</parameter>\n<parameter name=\"b\">y</parameter>\n</invoke>",
        "<|tool_call>call:f{a: 'x, z', b: 'y'}<tool_call|>",
        "<|tool_call>call:acme:mcp:f{a:<|\"|>x, z<|\"|>,b=\"y\",}<tool_call|>",
        "<|tool_call>call:f(a=<|\"|>x, z<|\"|>, b='y')<tool_call|>",
        r#"<tool_call>{"name": "functions.f", "args": {"a": "x, z", "b": "y",}}}</tool_call>"#,
        "<tool_call>{'name': 'f', 'arguments': {'a': 'x, z', 'b': 'y'}}</tool_call>",
        r#"[TOOL_CALLS]f{"a": "x, z", "b": "y"}"#,
        r#"<|tool_calls_section_begin|><|tool_call_begin|>f:0<|tool_call_argument_begin|>{"a": "x, z", "b": "y"}<|tool_call_end|>"#,
        r#"<|channel|>commentary? to=functions.f <|constrain|>JSON<|message|>{"a": "x, z", "b": "y"}"#,
        r#"<|channel|>commentary to=f<|channel|>commentary<|message|>{"a": "x, z", "b": "y"}"#,
    ] {
        for parser in [strings(), parser(json!({"required": ["b"], "properties": {"a": {}}}))] {
            assert_eq!(
                read(&parser, reply),
                [call("f", json!({"a": "x, z", "b": "y"}))],
                "{reply}"
            );
        }
    }
    let unclosed = "<tool_call><function=f><parameter=a>x<parameter=b>1</function></tool_call>";
    let both = call("f", json!({"a": "x", "b": 1}));
    assert_parts("", &["f"], &unclosed.repeat(2), &[both.clone(), both]);
}

#[test]
fn a_value_keeps_the_tags_that_it_quotes() {
    for value in [
        "Write `<parameter=b>` there.",
        "<parameter=c>\nx",
        "<parameter=a>\nx",
        "<parameter=b>\nx\n</parameter>\nand so on",
        "<function>\n<parameter>x</parameter>\n<parameter>y</parameter>\n<b>z</b>\n</function>\n<more/>",
        "<tool_call>\n<function=f>\n<parameter=b>\nx\n</parameter>\n</function>\n</tool_call>",
        "</function>",
    ] {
        let reply = format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(read(&strings(), &reply), [call("f", json!({"a": value}))]);
        for (cut, _) in reply.char_indices().take(reply.rfind("</parameter>").unwrap()) {
            let parts = strings().end(&reply[..cut], true);
            assert!(!parts.iter().any(|(part, _)| matches!(part, ReplyPart::ToolCall { .. })));
        }
    }
    let given_later = "<tool_call><function=f><parameter=a>x<parameter=b>z</parameter><parameter=b>y</parameter></function>";
    assert_eq!(
        read(&strings(), given_later),
        [call("f", json!({"a": "x<parameter=b>z", "b": "y"}))]
    );
}

#[test]
fn what_is_in_doubt_stays_text() {
    for reply in [
        "<function=g><parameter=a>x</parameter></function>",
        "Like `<function=f></function>`.",
        "```\n<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n```",
        "<tool_call><function=f><parameter=a>x</paramter></function></tool_call>",
        "<tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value>b</arg_key><arg_value>y</arg_value></tool_call>",
        r#"<tool_call>{"name": "f", "a": "x"}</tool_call>"#,
        r#"<tool_call>{"name": "f", "arguments": {"a": "x"}, "b": "y"}</tool_call>"#,
        r#"[TOOL_CALLS]f[ARGS]{"a": "x"}, "b": "y"}"#,
        "<|tool_call_start|>[f(a='x, b='y')]<|tool_call_end|>",
        "<|tool_call_start|>[f(a='x')7, f(a='y', b='z')]<|tool_call_end|>",
        "to=be or not",
    ] {
        assert_eq!(read(&strings(), reply), [Text(reply.into())]);
    }
}

#[test]
fn a_garbled_header_loses_neither_the_reasoning_nor_the_answer() {
    const NEXT: &str = "<|end|><|start|>assistant";
    let usual = format!("<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>final<|message|>Yes.");
    let reasons = |header| usual.replace("<|channel|>analysis<|message|>", header);
    let answers = |header| usual.replace("<|channel|>final<|message|>", header);
    for reply in [
        format!("<|channel|>commentary?{NEXT}{usual}"),
        format!("<|channel|>commentary to=assistant<|channel|>commentary 2?{NEXT}{usual}"),
        format!("<|channel|>??{usual}"),
        format!(" to=assistant{usual}"),
        format!("<|start|><|start|>assistant{usual}"),
        usual.replace(NEXT, ""),
        usual.replace("<|end|>", ""),
        reasons("<|channel|>commentary?<|message|>"),
        reasons("<|channel|>commentary to=assistant<|message|>"),
        reasons("<|channel|>analysis to=assistant code<|message|>"),
        reasons("<|channel|><|message|>"),
        reasons("<|channel|>analysis "),
        answers("<|channel|>final <|constrain|>JSON<|message|>"),
        answers(" to=user<|channel|>final json<|message|>"),
        answers("<|channel|>commentary?<|message|>"),
        answers("<|channel|>final "),
    ] {
        for parser in [strings(), by_name("", &[])] {
            assert_eq!(
                read(&parser, &reply),
                [Reasoning("Hm.".into()), Text("Yes.".into())],
                "{reply}"
            );
        }
    }
    let broken = r#"<|channel|>commentary to=functions.f<|message|>{"a": *}"#;
    assert_eq!(
        read(&strings(), &format!("{broken}{NEXT}{usual}")),
        [Text(broken.into()), Reasoning("Hm.".into()), Text("\n\nYes.".into())]
    );
}

#[test]
fn prose_that_goes_on_after_markup_is_set_apart() {
    assert_eq!(
        read(&strings(), "read it\n<tool_call>{\"name\": \"f\"}</tool_call>\nand then"),
        [Text("read it".into()), call("f", json!({})), Text("\n\nand then".into())]
    );
    let two = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Yes.";
    assert_eq!(read(&strings(), two), [Text("So.\n\nYes.".into())]);
}

#[test]
fn digits_are_a_string_wherever_the_schema_allows_only_that() {
    let string = json!({"type": "string"});
    let of_a = |schema: Value| json!({"properties": {"a": schema}, "$defs": {"s": string}});
    let tagged = |kind, a| json!({"properties": {"kind": {"const": kind}, "a": {"type": a}}});
    for (parameters, is_string) in [
        (json!({"additionalProperties": string}), true),
        (json!({"unevaluatedProperties": string}), true),
        (
            json!({"patternProperties": {"^a$": string}, "additionalProperties": {"type": "number"}}),
            true,
        ),
        (json!({"patternProperties": {"^b$": string}}), false),
        (json!({"properties": {"a": {"type": "integer"}}, "additionalProperties": string}), false),
        (json!({"$ref": "#/$defs/o", "$defs": {"o": {"additionalProperties": string}}}), true),
        (json!({"oneOf": [tagged("j", "integer"), tagged("k", "string")]}), true),
        (json!({"oneOf": [tagged("k", "integer"), tagged("j", "string")]}), false),
        (of_a(json!({"enum": ["12345", 7]})), true),
        (of_a(json!({"enum": ["7", 12345]})), false),
        (of_a(json!({"const": "12345"})), true),
        (of_a(json!({"pattern": "^[0-9]+$"})), true),
        (of_a(json!({"anyOf": [{"$ref": "#/$defs/s"}, {"type": "null"}]})), true),
        (of_a(json!({"anyOf": [string, {"type": "integer", "maximum": 9}]})), true),
        (of_a(json!({"anyOf": [string, {"const": 7}]})), true),
        (of_a(json!({"allOf": [{"type": ["string", "integer"]}, string]})), true),
        (of_a(json!({"$ref": "#/properties/a"})), false),
    ] {
        let a = if is_string { json!("12345") } else { json!(12345) };
        for reply in [
            "<tool_call><function=f><parameter=kind>k</parameter><parameter=a>\n12345\n</parameter></function>",
            "<tool_call>f<arg_key>kind</arg_key><arg_value>k</arg_value><arg_key>a</arg_key><arg_value>12345</arg_value></tool_call>",
            "<minimax:tool_call><invoke name=\"f\"><parameter name=\"kind\">k</parameter><parameter name=\"a\">12345</parameter></invoke>",
        ] {
            let expected = [call("f", json!({"kind": "k", "a": a}))];
            assert_eq!(read(&parser(parameters.clone()), reply), expected, "{parameters}");
        }
    }
}
