//! Tools, calls and results.

use super::templates::*;
use super::*;

fn round(arguments: impl Into<Value>) -> Value {
    json!([
        says("user", "q"),
        calls("", [call("abcdefghi", "f", arguments)]),
        result("abcdefghi", "r")
    ])
}

fn two_calls() -> Vec<Value> {
    let made = [call("call_1", "f", r#"{"a": 1}"#), call("toolu_2", "g", r#"{"b": 2}"#)];
    vec![says("user", "q"), calls("Both.", made), result("toolu_2", "G"), result("call_1", "F")]
}

#[test]
fn arguments_reach_a_template_in_the_form_that_it_takes() {
    for (given, as_json, as_items, as_text) in [
        (json!(""), "{}", "", "{}"),
        (json!(" \n"), "{}", "", "{}"),
        (json!(null), "{}", "", "{}"),
        (json!("null"), "{}", "", "{}"),
        (json!({"a": 1}), r#"{"a": 1}"#, " a=1", r#"{"a": 1}"#),
        (json!("{a"), r#""{a""#, " arguments={a", "{a"),
        (json!("[1, 2]"), "[1, 2]", " arguments=[1, 2]", "[1, 2]"),
    ] {
        for (template, expected) in
            [(LENIENT, as_json), (SINGLE_CALLS, as_items), (SHORT_IDS, as_text)]
        {
            let text = render_with_tools(template, round(given.clone()));
            assert!(text.contains(&format!("f{expected}]")), "{given}: {text}");
        }
    }
    let missing = calls("", [json!({"function": {"name": "f"}})]);
    assert!(render(LENIENT, json!([missing])).contains("[f{}]"));
}

#[test]
fn numbers_in_a_call_keep_their_spelling() {
    let numbers =
        "94.95886283158103 1.50 1e5 1E-7 0.00001 -0 2.0 7 123456789012345678901234567890 1e999";
    for number in numbers.split(' ') {
        let arguments = format!(r#"{{"s": "\\\"1.0e0\\", "n": {number}}}"#);
        for (template, expected) in [
            (LENIENT, arguments.clone()),
            (SHORT_IDS, arguments.clone()),
            (SINGLE_CALLS, format!(r#" s=\"1.0e0\ n={number}]"#)),
            (ALTERNATING, format!(r#""n":{number}}}"#)),
        ] {
            let text = render_with_tools(template, round(arguments.as_str()));
            assert!(text.contains(&expected), "{expected} is not in {text}");
        }
    }
}

#[test]
fn two_calls_with_a_text_and_results_out_of_order() {
    for (template, expected) in [
        (LENIENT, r#"(f)user:q|assistant:Both.[f{"a": 1}][g{"b": 2}]|tool:F|tool:G|assistant:"#),
        (SINGLE_CALLS, "(f)user:q|assistant:Both.|[f a=1]|f>F|[g b=2]|g>G|"),
        (
            NO_CALLS,
            r#"(f)user:q|assistant:Both.<tool_call>{"name":"f","arguments":{"a":1}}</tool_call><tool_call>{"name":"g","arguments":{"b":2}}</tool_call>|tool:F|tool:G|"#,
        ),
    ] {
        assert_eq!(render_with_tools(template, two_calls().into()), expected);
    }
    // Without tools, there is nothing to tell the model of.
    let text = render(ALTERNATING, two_calls().into());
    assert!(text.starts_with("user:q|assistant:Both.<tool_call>"), "{text}");
    assert!(
        text.ends_with(
            "|user:<tool_response>F</tool_response>\n\n<tool_response>G</tool_response>|"
        )
    );
}

#[test]
fn foreign_ids_are_replaced_in_calls_and_results_alike_and_on_every_turn() {
    let mut messages = two_calls();
    let first = render_with_tools(SHORT_IDS, messages.clone().into());
    let id_before =
        |after: &str| &first[..first.find(after).unwrap()][first.find(after).unwrap() - 9..];
    let [f, g] = [" f{", " g{"].map(id_before);
    assert_ne!(f, g);
    assert_eq!(
        first,
        format!(
            r#"(f)user:q|assistant:Both.|user:Continue.|[{f} f{{"a": 1}}][{g} g{{"b": 2}}]|{g}>G|{f}>F|"#
        )
    );
    messages.push(says("user", "And?"));
    assert_eq!(
        render_with_tools(SHORT_IDS, messages.into()),
        format!("{first}assistant:Noted.|user:And?|")
    );
}

#[test]
fn a_result_goes_behind_its_call_past_other_messages() {
    let messages = json!([
        says("user", "q"),
        calls("", [call("1", "f", "")]),
        calls("", [call("2", "g", "")]),
        says("user", "wait"),
        result("1", "F"),
        result("2", "G"),
    ]);
    assert_eq!(render(SINGLE_CALLS, messages), "user:q|[f]|f>F|[g]|g>G|user:wait|");
}

#[test]
fn a_text_that_would_close_the_last_turn_goes_before_its_call() {
    let template = "{% for m in messages if m.role != 'tool' %}{% if m.tool_calls %}\
        [{{ m.tool_calls[0].function.arguments.a }}]{{ messages[loop.index].content }}{% endif %}\
        {{ m.content }}|{% endfor %}";
    let messages =
        json!([says("user", "q"), calls("T", [call("1", "f", json!({"a": 1}))]), result("1", "r")]);
    assert_eq!(render(template, messages), "q|T|[1]r|");
}

#[test]
fn an_image_in_a_result_moves_to_a_user_turn_where_results_are_only_text() {
    let parts = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}\
        {{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}";
    let template = |of_result: &str| {
        format!(
            "{{% for m in messages %}}{{{{ m.role }}}}:{{% for c in m.tool_calls %}}\
            {{{{ c.function.arguments | tojson }}}}{{% endfor %}}\
            {{% if m.role == 'tool' %}}{of_result}{{% else %}}{parts}{{% endif %}}|{{% endfor %}}"
        )
    };
    let source =
        json!({"type": "base64", "media_type": "image/png", "data": base64_of("llava/wide.png")});
    let content = json!([{"type": "text", "text": "r"}, {"type": "image", "source": source}]);
    let made = [call("1", "f", ""), call("2", "f", "")];
    let messages = json!([
        says("user", "q"),
        calls("", made),
        result("1", content),
        result("2", texts(&["s", "t"]))
    ]);
    for (of_result, before, after) in
        [("{{ m.content }}", "tool:r|tool:st|user:", "|"), (parts, "tool:r", "|tool:st|")]
    {
        let text = encode("llava", chat(&template(of_result), messages.clone())).unwrap().text;
        let (start, rest) = text.split_once("<image>").unwrap();
        assert_eq!(start, format!("user:q|assistant:{{}}{{}}|{before}"));
        assert_eq!(rest.trim_start_matches("<image>"), after);
    }
}

#[test]
fn tools_that_a_template_only_mentions_are_spelt_out() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\
        {% if m.role == 'system' and 'tools' in m %}{{ m.tools }}{% endif %}|{% endfor %}";
    let text = render_with_tools(template, json!([says("user", "q")]));
    assert!(text.starts_with("user:You have these tools:\n{\"name\":\"f\"}\n"), "{text}");
}

/// Parameters as Claude Code, Codex, Pydantic and Zod write them. Each has a `wanted` one.
pub fn awkward_tools() -> Vec<Value> {
    let schemas = [
        json!({"type": ["string", "null"]}),
        json!({"anyOf": [{"type": "integer"}, {"type": "null"}], "default": null, "title": "A"}),
        json!({"oneOf": [{"const": 1}, {"type": "object"}], "default": 1}),
        json!({"$ref": "#/$defs/Node"}),
        json!({"allOf": [{"$ref": "#/$defs/Node"}], "description": null}),
        json!({"type": "integer", "enum": [1, 2], "default": 1}),
        json!({"enum": ["a", null], "default": null}),
        json!({"type": "array"}),
        json!({"type": "array", "items": [{"type": "string"}, {"type": "number"}]}),
        json!({"type": "array", "items": {"type": ["string", "number"]}}),
        json!({"type": "object", "additionalProperties": {"type": "string"}, "propertyNames": {"pattern": "a"}}),
        json!({"type": "object", "additionalProperties": false, "properties": {"type": {}, "items": true}}),
        json!({}),
        json!(true),
    ];
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}});
    let tool = |schema| {
        let parameters =
            json!({"type": "object", "properties": {"wanted": schema}, "$defs": {"Node": node}});
        json!({"type": "function", "function": {"name": "offered", "parameters": parameters}})
    };
    let mut tools = Vec::from(schemas.map(tool));
    tools.extend([
        json!({"name": "offered", "input_schema": {"properties": {"wanted": {}}}}),
        json!({"type": "function", "function": {"name": "offered", "description": "wanted"}}),
        json!({"type": "function", "function": {"name": "offered", "description": "wanted", "parameters": {"type": "object"}}}),
        json!({"type": "function", "function": {"name": "offered", "description": "wanted", "parameters": null}}),
    ]);
    tools
}

#[test]
fn schemas_are_made_plainer_for_a_template_that_fails_on_them() {
    let typed = "{% macro show(s) %}{{ s.type + '/' + s.description }}\
        {% if s.type == 'array' %}<{{ show(s['items']) }}>{% endif %}{% endmacro %}\
        {% for t in tools %}{{ t.function.name + ':' + t.function.description }}\
        {% for name, s in t.function.parameters.properties.items() %} {{ name }}={{ show(s) }}{% endfor %}\
        {% endfor %}";
    let flat = typed.replace("<{{ show(s['items']) }}>", "{{ raise_exception('no lists') }}");
    let shown = |template: &str, tool: &Value| {
        let mut chat = chat(template, json!([says("user", "q")]));
        chat.tools = Some(vec![tool.clone()]);
        encode("llama", chat).unwrap().text
    };
    let tools = awkward_tools();
    for tool in &tools {
        for text in [shown(typed, tool), shown(&flat, tool)] {
            assert!(text.starts_with("offered:") && text.contains("wanted"), "{text}");
        }
    }
    assert_eq!(shown(typed, &tools[0]), r#"offered: wanted=string/{"type":["string","null"]}"#);
    assert!(shown(typed, &tools[1]).starts_with(r#"offered: wanted=integer/{"anyOf":[{"#));
    assert!(shown(&flat, &tools[9]).contains(r#"wanted=string/{"type":"array","items":"#));
}

#[test]
fn a_template_may_queue_values_in_its_namespace() {
    let template = "{% set ns = namespace(ids=[], n=1) %}{{ 'empty' if not ns.ids }}\
        {% for id in 'abc' %}{% set _ = ns.ids.append(id) %}{% endfor %}\
        {{ ns.ids.pop(0) }}{{ ns.ids.pop() }}{{ (ns.ids + ['d']) | tojson }}{{ ns.n }}";
    assert_eq!(render(template, json!([says("user", "q")])), r#"emptyac["b", "d"]1"#);
}
