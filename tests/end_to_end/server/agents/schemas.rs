//! Schemas that a grammar cannot hold an answer to in full, and schemas that are large.

use mlxcel::{BatchRequest, Completion, GenerateOptions, Prompt, ToolChoice};
use serde_json::{Value, json};

use super::replies::{answer, outline, question, with_tool};
use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

/// As pydantic writes it.
const DECIMAL: &str = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";

fn loosely(schema: &Value) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    options.json_schema = Some(schema.clone());
    options.best_effort_schema = true;
    options.max_tokens = Some(60);
    options
}

fn say(text: &str, schema: &Value) -> mlxcel::Result<Completion> {
    Script::new(text).load().generate(question(), &loosely(schema))?.finish()
}

fn strings(count: usize) -> Value {
    let properties: Value =
        (0..count).map(|i| (format!("p{i}"), json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn request(schema: &Value) -> Value {
    json!({"messages": [{"role": "user", "content": "Go."}], "max_tokens": 60,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}})
}

#[test]
fn an_answer_that_breaks_a_keyword_is_an_error_that_names_it() {
    let decimal = json!({"anyOf": [{"type": "number"}, {"type": "string", "pattern": DECIMAL}]});
    let object = |more| with(json!({"type": "object", "description": null}), more);
    for (keyword, schema, right, wrong) in [
        (
            "uniqueItems",
            json!({"items": {"type": "string"}, "uniqueItems": true}),
            r#"["a", "b"]"#,
            r#"["a", "a"]"#,
        ),
        ("uniqueItems", json!({"items": [{}, {}], "uniqueItems": true}), "[1, 2]", "[1, 1]"),
        ("pattern", decimal, r#""12.50""#, r#""-.""#),
        ("pattern", json!({"type": "string", "pattern": r"^(\w)\1\b"}), r#""aa""#, r#""ab""#),
        ("oneOf", json!({"oneOf": [{"type": "integer"}, {"minimum": 5}]}), "3", "7"),
        ("format", json!({"type": "string", "format": "json-pointer"}), r#""/a""#, r#""a""#),
        ("not", json!({"not": {"const": 1}}), "2", "1"),
        ("contains", json!({"contains": {"const": 1}}), "[1]", "[2]"),
        (
            "maxLength",
            object(json!({"propertyNames": {"maxLength": 1}})),
            r#"{"a": 1}"#,
            r#"{"ab": 1}"#,
        ),
        (
            "dependentRequired",
            object(json!({"dependentRequired": {"a": ["b"]}})),
            "{}",
            r#"{"a": 1}"#,
        ),
        (
            "minProperties",
            with(strings(3), json!({"minProperties": 2})),
            r#"{"p0": "", "p2": ""}"#,
            "{}",
        ),
        ("then", json!({"if": {"const": 1}, "then": false}), "2", "1"),
    ] {
        assert_eq!(say(right, &schema).unwrap().text, right);
        let error = say(wrong, &schema).unwrap_err().to_string();
        assert!(error.contains("answer breaks") && error.contains(keyword), "{error}");
    }
}

#[test]
fn a_pattern_is_enforced_without_its_look_ahead() {
    let schema = json!({"type": "string", "pattern": DECIMAL});
    let mut options = loosely(&schema);
    options.max_tokens = Some(8);
    let model = Script::new(r#""12 dollars""#).load();
    let text = model.generate(question(), &options).unwrap().finish().unwrap().text;
    assert!(text.starts_with("\"12") && !text.contains(char::is_alphabetic), "{text}");
}

#[test]
fn every_front_end_gets_the_error_and_a_call_gets_none() {
    let schema = json!({"type": "array", "uniqueItems": true});
    let script = Script::new("[1, 1]");
    let text = BatchRequest::new(Prompt::Text("Go on".into()), loosely(&schema));
    let outcome = script.load().generate_batch([text]).next().unwrap();
    assert!(outcome.unwrap_err().to_string().contains("`uniqueItems`"));
    let server = script.serve();
    server.send(CHAT, request(&schema)).fails(400, "`uniqueItems`");
    let streamed = server.send(CHAT, with(request(&schema), json!({"stream": true}))).body;
    assert!(streamed.contains("`uniqueItems`") && !streamed.contains(r#""stop""#), "{streamed}");

    let script =
        Script::new("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [1, 1]}}\n</tool_call>");
    let parameters = json!({"properties": {"a": schema}, "additionalProperties": false});
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let called = answer(&script, with_tool(json!({"parameters": parameters})), |options| {
            *options = loosely(&schema);
            (options.tool_choice, options.max_tokens) = (choice, Some(200));
        });
        assert_eq!(outline(&called), [r#"f{"a":[1,1]}"#]);
    }
}

#[test]
fn a_schema_that_no_answer_can_be_checked_against_is_refused_at_once() {
    let model = Script::new("1").load();
    for schema in [json!({"not": {"$ref": "elsewhere.json"}}), json!({"pattern": "(("})] {
        let error = model.generate(question(), &loosely(&schema)).err().unwrap().to_string();
        assert!(error.contains("cannot be checked"), "{error}");
    }
}

#[test]
fn optional_properties_are_served_up_to_their_limit() {
    let reply = r#"{"p7": "a", "p1999": "b"}"#;
    let server = Script::new(reply).serve();
    let served = server.send(CHAT, request(&strings(2000))).json();
    assert_eq!(served["choices"][0]["message"]["content"], reply);
    server.send(CHAT, request(&strings(2001))).fails(400, "optional properties; the limit is 2000");
}

#[test]
fn a_batch_counts_what_it_takes_ahead_with_its_tools() {
    let model =
        Script::new("a").with_template("{{ messages[0].content }}{{ tools | length }}").load();
    let chat = with_tool(json!({"parameters": {"default": vec![0; 250_000]}}));
    let taken = std::cell::Cell::new(0);
    let requests = std::iter::repeat_with(|| {
        taken.set(taken.get() + 1);
        BatchRequest::new(chat.clone(), GenerateOptions::default())
    });
    model.generate_batch(requests).next().unwrap().unwrap();
    assert!(taken.get() * 250_000 * size_of::<Value>() < 160 << 20, "{}", taken.get());
}
