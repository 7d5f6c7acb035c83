//! Whatever a grammar allows, the parser must read as a call that fits the schema.

mod notations;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::*;
use crate::formats::{CALL_FORMATS, CallFormat, MarkerTokens, Markup, REASONING_FORMATS, Tool};
use crate::{ReplyParser, ReplyPart};

const END: u32 = 128;
const TAGS: &str = r#"<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value>
    </arg_value> <minimax:tool_call> </minimax:tool_call> <|tool_call> <tool_call|> <|"|> [ARGS]
    <|tool_call_start|> <|tool_call_end|> [TOOL_CALLS] <|channel|> <|message|> <|constrain|> <|end|>
    <|start|> <｜tool▁sep｜> <｜tool▁calls▁begin｜> <|START_ACTION|> <|python_tag|> </parameter> ｜DSML｜
    <|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> <|end_message|>"#;

/// ASCII, an end token, a few longer words, and perhaps tokens for markers.
struct Vocabulary {
    words: Vec<String>,
    tokens: MarkerTokens,
    compiler: GrammarCompiler,
}

impl Vocabulary {
    fn new(has_markers: bool) -> Self {
        let mut words = Vec::from_iter((0..=127).map(|byte| char::from(byte).to_string()));
        words.extend(["", "｜", "▁", "\n<", "\"}", ">\n", "</"].map(String::from));
        let first_tag = words.len();
        words.extend(TAGS.split_whitespace().filter(|_| has_markers).map(String::from));
        let tokens =
            MarkerTokens::among((0..).zip(words.iter().map(String::as_str)).skip(first_tag));
        let mut bytes = Vec::from_iter(words.iter().map(|word| word.as_bytes().to_vec()));
        bytes[END as usize] = b"\xFF<end>".into();
        Self { compiler: GrammarCompiler::new(&bytes, &[END], &tokens).unwrap(), words, tokens }
    }

    fn forced_call(&self, calls: &'static CallFormat, root: &Value) -> ReplyShape {
        let schema = Schema { root: root.clone(), is_strict: true, title: "it".into() };
        ReplyShape {
            markup: Markup { calls, reasoning: &REASONING_FORMATS[0], tokens: self.tokens.clone() },
            header: None,
            reasoning: ReasoningShape::Absent,
            answer: None,
            answer_opener: None,
            tools: vec![("f".into(), schema)],
            allows_several_calls: true,
        }
    }

    /// Random tokens of those that the grammar allows, up to its end.
    fn babble(&self, mut grammar: Grammar, seed: u64) -> Vec<u32> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut ids = Vec::new();
        loop {
            let mask = grammar.allowed(self.words.len()).unwrap();
            let id = rng
                .choice(Vec::from_iter((0..).zip(mask).filter(|(_, allowed)| *allowed)))
                .unwrap()
                .0;
            ids.push(id);
            if id == END || grammar.accept(id).unwrap() {
                return ids;
            }
            assert!(ids.len() < 20_000, "{}", self.text(&ids));
        }
    }

    /// Whether the grammar allows `text`, cut at its markers and then into its longest tokens.
    fn allows(&self, mut grammar: Grammar, mut text: &str) -> bool {
        while !text.is_empty() {
            let markers = self.tokens.within(text).map(|(start, ..)| start);
            let piece = &text[..markers.filter(|&start| start > 0).min().unwrap_or(text.len())];
            let fitting = (0..).zip(&self.words).filter(|(_, word)| piece.starts_with(*word));
            let (id, word) = fitting.max_by_key(|(_, word)| word.len()).unwrap();
            if !grammar.allowed(self.words.len()).unwrap()[id as usize] {
                return false;
            }
            grammar.accept(id).unwrap();
            text = &text[word.len()..];
        }
        grammar.allowed(self.words.len()).unwrap()[END as usize]
    }

    fn text(&self, ids: &[u32]) -> String {
        ids.iter().map(|&id| self.words[id as usize].as_str()).collect()
    }

    /// The arguments of each call. There must be nothing else.
    fn arguments(&self, markup: &Markup, parameters: &Value, ids: &[u32]) -> Vec<Value> {
        let tools =
            [Tool { parameters: parameters.clone(), name: "f".into(), is_strict: false }].into();
        let mut parser =
            ReplyParser::of_tokens(None, tools, markup.family_call_formats(), self.tokens.clone());
        let mut parts: Vec<_> =
            ids.iter().flat_map(|&id| parser.push_token(id, &self.words[id as usize])).collect();
        parts.extend(parser.end("", false));
        let arguments = |(part, _)| match part {
            ReplyPart::ToolCall { arguments, .. } => Some(arguments),
            ReplyPart::ToolCallStarted(_) | ReplyPart::ToolCallArguments(_) => None,
            other => panic!("{other:?} in {:?}", self.text(ids)),
        };
        parts.into_iter().filter_map(arguments).collect()
    }
}

fn family(name: &str) -> &'static CallFormat {
    CALL_FORMATS.iter().find(|format| format.family == name).unwrap()
}

#[test]
fn a_forced_call_fits_its_schema_in_every_format() {
    let schema = json!({
        "type": "object", "additionalProperties": false,
        "required": ["text", "code", "count", "tree", "tags", "day"],
        "properties": {
            "text": {"type": "string", "maxLength": 5},
            "unit": {"enum": ["1", "it's"]},
            "code": {"type": "string", "pattern": "^[a-c]{2}\\d$"},
            "count": {"anyOf": [{"type": "integer", "minimum": 3, "maximum": 12}, {"type": "null"}]},
            "tree": {"$ref": "#/$defs/tree"},
            "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true, "minItems": 2},
            "day": {"type": "string", "format": "date"},
        },
        "$defs": {"tree": {"type": "object", "additionalProperties": false, "required": ["leaf"],
            "properties": {"leaf": {"type": "boolean"},
                "more": {"type": "array", "maxItems": 1, "items": {"$ref": "#/$defs/tree"}}}}},
    });
    fn is_tree(tree: &Value) -> bool {
        let more = tree.get("more").map(|more| more.as_array().unwrap().as_slice());
        tree["leaf"].is_boolean()
            && more.is_none_or(|more| more.len() < 2 && more.iter().all(is_tree))
    }
    for vocabulary in [false, true].map(Vocabulary::new) {
        for format in &CALL_FORMATS {
            let shape = vocabulary.forced_call(format, &schema);
            let markup = shape.markup.clone();
            let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
            let mut units = BTreeSet::new();
            for seed in 0..12 {
                let ids = vocabulary.babble(grammar.clone(), seed);
                let calls = vocabulary.arguments(&markup, &schema, &ids);
                assert!(!calls.is_empty());
                for call in calls {
                    let text = |name: &str| call[name].as_str().unwrap_or_else(|| panic!("{call}"));
                    let count = call.get("count").unwrap();
                    let fits = text("text").chars().count() <= 5
                        && matches!(
                            text("code").as_bytes(),
                            [b'a'..=b'c', b'a'..=b'c', b'0'..=b'9']
                        )
                        && (count.is_null() || (3..=12).contains(&count.as_i64().unwrap()))
                        && is_tree(&call["tree"])
                        && [json!(["a", "b"]), json!(["b", "a"])].contains(&call["tags"])
                        && text("day").len() == 10;
                    assert!(fits, "{call} from {:?}", vocabulary.text(&ids));
                    units.insert(call["unit"].to_string());
                }
            }
            assert!(
                units.len() > 1
                    && units.is_subset(&["null", "\"1\"", "\"it's\""].map(String::from).into())
            );
        }
    }
}

#[test]
fn a_strict_tool_leaves_reasoning_and_prose_free() {
    let schema = json!({"type": "object", "required": ["a", "b"],
        "properties": {"a": {"type": "string"}, "b": {"type": "object"}}});
    for vocabulary in [false, true].map(Vocabulary::new) {
        for (name, call) in [
            (
                "Hermes",
                "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"x\", \"b\": {\"c\": [1]}}}\n</tool_call>",
            ),
            (
                "Qwen3-Coder",
                "<tool_call>\n<function=f>\n<parameter=a>\nx <y\n\n</parameter>\n<parameter=b>\n{\"c\": [1]}\n</parameter>\n</function>\n</tool_call>",
            ),
            (
                "GLM-4.7",
                "<tool_call>f<arg_key>a</arg_key><arg_value></arg_value><arg_key>b</arg_key><arg_value>{\"c\": [1]}</arg_value></tool_call>",
            ),
            ("Gemma 4", "<|tool_call>call:f{a:<|\"|>x\"<|\"|>,b:{c:[1,<|\"|><|\"|>]}}<tool_call|>"),
            (
                "LFM2",
                "<|tool_call_start|>[f(a='x\n\"', b={\"c\": [1, True, 'd']})]<|tool_call_end|>",
            ),
        ] {
            let shape = ReplyShape {
                reasoning: ReasoningShape::Optional(&REASONING_FORMATS[0]),
                answer: Some(AnswerShape::Text),
                ..vocabulary.forced_call(family(name), &schema)
            };
            let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
            let allows = |text: &str| vocabulary.allows(grammar.clone(), text);
            let musing = "\n<think>\nHm < 1.\n</think>\n\n";
            for reply in [
                "",
                "No <tool.",
                call,
                &format!("{musing}Yes."),
                &format!("{musing}So:\n{call}\n{call}"),
            ] {
                assert!(allows(reply), "{name}: {reply}");
            }
            assert!(!allows(&format!("So: {}", call.replace("[1", "[x"))), "{name}");
            assert!(!allows(&call.replacen('f', "g", 1)), "{name}");
        }
    }
}

#[test]
fn what_cannot_be_enforced_is_named_if_strict_and_otherwise_passed_over() {
    let vocabulary = Vocabulary::new(false);
    let compile = |part: &Value, is_strict| {
        let root = json!({"type": "object", "properties": {"a": part}, "required": ["a"]});
        vocabulary.compiler.compile_json(Schema { root, is_strict, title: "it".into() })
    };
    for (keyword, part, value) in [
        ("uniqueItems", json!({"type": "array", "uniqueItems": true}), "[1]"),
        ("propertyNames", json!({"type": "object", "propertyNames": {"maxLength": 1}}), "{}"),
        ("format", json!({"type": "string", "format": "path"}), "\"a\""),
        ("pattern", json!({"type": "string", "pattern": "^(?!\\.).+$"}), "\"a\""),
        ("oneOf", json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "1.5"),
        ("not", json!({"not": {"const": 1}}), "2"),
    ] {
        let error = compile(&part, true).err().unwrap().to_string();
        assert!(error.contains(&format!("`{keyword}` at #/properties/a")), "{error}");
        assert!(vocabulary.allows(compile(&part, false).unwrap(), &format!("{{\"a\": {value}}}")));
    }
    for (part, right, wrong) in [
        (
            json!({"type": "array", "uniqueItems": true, "items": {"enum": [1, 2]}}),
            "[2, 1]",
            "[1, 1]",
        ),
        (json!({"type": "object", "propertyNames": {"enum": ["x"]}}), r#"{"x": 1}"#, r#"{"y": 1}"#),
        (
            json!({"type": "object", "propertyNames": {"pattern": "^x"}}),
            r#"{"xy": 1}"#,
            r#"{"y": 1}"#,
        ),
        (json!({"type": "object", "propertyNames": {"type": "string"}}), r#"{"y": 1}"#, "1"),
    ] {
        let allows = |value| {
            vocabulary.allows(compile(&part, true).unwrap(), &format!("{{\"a\": {value}}}"))
        };
        assert!(allows(right) && !allows(wrong), "{part}");
    }
}
