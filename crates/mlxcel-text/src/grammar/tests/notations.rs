//! Arguments that are not JSON: keys that a schema does not name, lengths, and tags that are left out.

use super::*;

#[test]
fn keys_beyond_the_named_ones_fit_their_schemas_in_every_notation() {
    let digits = json!({"type": "string", "pattern": "^[0-9]{2}$"});
    let schema = json!({"type": "object", "required": ["a"], "properties": {"a": {"const": 1}},
        "patternProperties": {"^[a-c]$": {"type": "integer", "minimum": 0, "maximum": 3}},
        "additionalProperties": digits});
    let validator = jsonschema::validator_for(&schema).unwrap();
    for vocabulary in [false, true].map(Vocabulary::new) {
        for name in ["Qwen3-Coder", "GLM-4.5", "MiniMax", "DeepSeek-V4", "Gemma 4", "LFM2"] {
            let shape = vocabulary.forced_call(family(name), &schema);
            let markup = shape.markup.clone();
            let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
            let babble = |seed| vocabulary.babble(grammar.clone(), seed);
            let calls: Vec<_> = (0..12)
                .flat_map(|seed| vocabulary.arguments(&markup, &schema, &babble(seed)))
                .collect();
            for call in &calls {
                assert!(validator.is_valid(call), "{name}: {call}");
            }
            assert!(calls.iter().any(|call| call.as_object().unwrap().len() > 1), "{name}");
        }
    }
}

#[test]
fn a_strict_tool_lets_a_model_make_the_slips_that_the_parser_reads() {
    let schema = json!({"type": "object", "required": ["a", "b"],
        "properties": {"a": {"type": "string"}, "b": {"type": "string"}}});
    let arguments = "<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</function>\n</tool_call>";
    for vocabulary in [false, true].map(Vocabulary::new) {
        let shape = ReplyShape {
            answer: Some(AnswerShape::Text),
            ..vocabulary.forced_call(family("Qwen3-Coder"), &schema)
        };
        let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
        let allows = |text: &str| vocabulary.allows(grammar.clone(), text);
        for opener in ["<tool_call>\n", "So:\n"] {
            assert!(allows(&format!("{opener}{arguments}")));
            assert!(!allows(&format!("{opener}{}", arguments.replace("=b", "=c"))));
            assert!(!allows(&format!("{opener}{}", arguments.replace("<parameter=b>\ny\n", ""))));
        }
    }
}

#[test]
fn a_string_between_tags_keeps_to_its_lengths() {
    let schema = json!({"type": "object", "required": ["a"],
        "properties": {"a": {"type": "string", "minLength": 2, "maxLength": 40}}});
    for vocabulary in [false, true].map(Vocabulary::new) {
        let shape = vocabulary.forced_call(family("Qwen3-Coder"), &schema);
        let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
        for (length, fits) in [(0, false), (1, false), (2, true), (40, true), (41, false)] {
            let value = "x".repeat(length);
            let call = format!(
                "<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
            );
            assert_eq!(vocabulary.allows(grammar.clone(), &call), fits, "{length}");
        }
    }
}

#[test]
fn deepseek_v4_must_label_each_value_with_its_type() {
    let schema = json!({"type": "object", "required": ["a"],
        "properties": {"a": {"type": ["string", "integer"]}, "b": {"type": "boolean"}}});
    for vocabulary in [false, true].map(Vocabulary::new) {
        let shape = ReplyShape {
            answer: Some(AnswerShape::Text),
            ..vocabulary.forced_call(family("DeepSeek-V4"), &schema)
        };
        let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
        for (a, b, fits) in [
            ("\"true\">x </y", "\"false\">true", true),
            ("\"false\">12", "\"false\">true", true),
            ("\"false\">x", "\"false\">true", false),
            ("\"true\">x", "\"true\">true", false),
        ] {
            let parameter = |(key, rest)| {
                format!("<｜DSML｜parameter name=\"{key}\" string={rest}</｜DSML｜parameter>\n")
            };
            let parameters = [("a", a), ("b", b)].map(parameter).concat();
            let invoke = format!("<｜DSML｜invoke name=\"f\">\n{parameters}</｜DSML｜invoke>\n");
            let reply =
                format!("So <b>.\n\n<｜DSML｜tool_calls>\n{invoke}{invoke}</｜DSML｜tool_calls>");
            assert_eq!(vocabulary.allows(grammar.clone(), &reply), fits, "{reply}");
        }
        assert!(vocabulary.allows(grammar, "So <"));
    }
}

#[test]
fn inkling_writes_compact_sorted_json_and_may_speak_before_it() {
    let schema = json!({"type": "object", "required": ["z"], "additionalProperties": false,
        "properties": {"z": {"type": "array"}, "a": {"type": "integer"}}});
    let vocabulary = Vocabulary::new(true);
    let reasoning = REASONING_FORMATS.last().unwrap();
    let mut shape = ReplyShape {
        header: reasoning.next_message,
        reasoning: ReasoningShape::Optional(reasoning),
        answer: Some(AnswerShape::Text),
        answer_opener: Some(reasoning.answer_openers[0]),
        ..vocabulary.forced_call(family("Inkling"), &schema)
    };
    shape.markup.reasoning = reasoning;
    let grammar = vocabulary.compiler.compile_reply(shape).unwrap();
    let allows = |messages: &[&str]| {
        let framed = messages.iter().map(|body| format!("<|message_model|>{body}<|end_message|>"));
        vocabulary.allows(grammar.clone(), &String::from_iter(framed))
    };
    let [thought, text] = ["<|content_thinking|>Hm.", "<|content_text|>So."];
    let call = r#"f<|content_invoke_tool_json|>{"name":"f","args":{"a":1,"z":[1,2]}}"#;
    for messages in [&[text][..], &[call], &[thought, text], &[thought, text, call, call]] {
        assert!(allows(messages), "{messages:?}");
    }
    assert!(!allows(&[text, &call.replace(":1", ":true")]));
    assert!(!allows(&[&call.replacen('f', "g", 1)]));
    assert!(!vocabulary.allows(grammar.clone(), text));
}
