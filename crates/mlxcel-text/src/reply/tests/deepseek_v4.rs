//! DeepSeek V4's tags, which say whether a value is a string.

use super::*;

/// Each argument is a key, its `string` attribute and its text.
fn invoke(arguments: &[(&str, bool, &str)]) -> String {
    let parameter = |(key, is_string, text): &(&str, bool, &str)| {
        format!(
            "<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{text}</｜DSML｜parameter>\n"
        )
    };
    let parameters = String::from_iter(arguments.iter().map(parameter));
    format!("<｜DSML｜invoke name=\"f\">\n{parameters}</｜DSML｜invoke>\n")
}

fn wrapped(invokes: &str) -> String {
    format!("<｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls>")
}

#[test]
fn calls_are_read_with_or_without_the_tags_around_them() {
    let invokes = invoke(&[("a", true, "x\n"), ("b", false, "[1, \"y\"]")]) + &invoke(&[]);
    let parts = [
        Reasoning("Hm.".into()),
        Text("Wait.".into()),
        call("f", json!({"a": "x\n", "b": [1, "y"]})),
        call("f", json!({})),
    ];
    for calls in [wrapped(&invokes), format!("{invokes}</｜DSML｜tool_calls>"), invokes] {
        assert_parts(
            "<｜Assistant｜><think>",
            &["f"],
            &format!("Hm.</think>Wait.\n\n{calls}"),
            &parts,
        );
    }
}

#[test]
fn the_attribute_gives_the_type_unless_the_schema_forbids_it() {
    for (schema, is_string, text, expected) in [
        (json!({}), true, "12", json!("12")),
        (json!({}), true, "null", json!("null")),
        (json!({}), true, "\"x\"", json!("\"x\"")),
        (json!({}), false, "12", json!(12)),
        (json!({}), false, "\"x\\n\"", json!("x\n")),
        (json!({}), false, "no JSON", json!("no JSON")),
        (json!({"type": ["string", "array"]}), true, "[1]", json!("[1]")),
        (json!({"type": "array"}), true, "[1]", json!([1])),
        (json!({"type": "string"}), false, "12", json!("12")),
    ] {
        for size in [1, 1000] {
            let reply = wrapped(&invoke(&[("a", is_string, text)]));
            let parts = feed(with_schemas(json!({"a": schema})), &reply, size);
            assert_eq!(parts.last(), Some(&call("f", json!({"a": expected}))), "{schema} {text}");
        }
    }
}

#[test]
fn tags_without_the_token_are_text() {
    let tools = Vec::from_iter(Tool::read(&json!({"name": "f"}))).into();
    let tokens = MarkerTokens::among([(1, "｜DSML｜")]);
    let mut parser = ReplyParser::of_tokens(None, tools, CALL_FORMATS.iter().collect(), tokens);
    let quoted = wrapped(&invoke(&[("a", true, "x")]));
    let mut parts = parser.push_token(9, &quoted);
    for piece in wrapped(&invoke(&[("a", true, "QUOTED")])).split_inclusive("｜DSML｜") {
        parts.extend(parser.push_token(1, &piece.replace("QUOTED", &quoted)));
    }
    parts.extend(parser.end("", false));
    let parts = joined(parts.into_iter().map(|(part, _)| part).collect());
    assert_eq!([&parts[0], &parts[3]], [&Text(quoted.clone()), &call("f", json!({"a": quoted}))]);
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_arguments_come_back_as_they_were_written(
        values in prop::collection::vec(argument(), 0..4),
        size in 1..9_usize,
    ) {
        let keys = ["a", "b c", "é"];
        let texts = Vec::from_iter(values.iter().map(|value| value.as_str().map_or(value.to_string(), String::from)));
        let written = Vec::from_iter((0..values.len()).map(|index| (keys[index], values[index].is_string(), &*texts[index])));
        let expected = call("f", keys.into_iter().zip(values.clone()).collect());
        prop_assert_eq!(parse("", &["f"], &wrapped(&invoke(&written)), size), [expected]);
    }
}
