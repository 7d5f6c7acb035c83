//! System messages, the order of roles, and earlier reasoning.

use super::templates::*;
use super::*;

#[test]
fn every_system_message_reaches_the_model_where_it_stands() {
    let messages = json!([
        says("system", "A"),
        says("developer", "B"),
        says("user", "q"),
        says("assistant", "a"),
        says("developer", "C"),
        says("user", "r"),
    ]);
    for (template, expected) in [
        (LENIENT, "system:A|system:B|user:q|assistant:a|system:C|user:r|assistant:"),
        (ALTERNATING, "user:A\n\nB\n\nq|assistant:a|user:C\n\nr|"),
        (HOISTING, "A\n\nB#user:q|assistant:a|user:C|user:r|"),
        (SHORT_IDS, "system:A\n\nB|user:q|assistant:a|user:C\n\nr|"),
    ] {
        assert_eq!(render(template, messages.clone()), expected);
    }
}

#[test]
fn a_system_text_that_rides_on_the_last_question_stays_during_tool_use() {
    let template = "{% for m in messages if m.role != 'system' %}\
        {% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}\
        {{ m.content }}{{ m.tool_calls[0].function.arguments.a if m.tool_calls }}|{% endfor %}";
    let mut messages = vec![says("system", "A"), says("user", "q")];
    assert_eq!(render(template, messages.clone().into()), "A\n\nq|");
    messages.extend([calls("", [call("1", "f", json!({"a": "b"}))]), result("1", "r")]);
    assert_eq!(render(template, messages.into()), "A\n\nq|b|r|");
}

#[test]
fn roles_are_made_to_alternate_only_where_they_must() {
    let messages = json!([
        says("assistant", "a"),
        says("assistant", "b"),
        says("user", "q"),
        says("user", texts(&["r", "s"])),
    ]);
    assert_eq!(
        render(ALTERNATING, messages.clone()),
        "user:Continue.|assistant:a\n\nb|user:q\n\nrs|"
    );
    assert_eq!(render(NO_CALLS, messages), "assistant:a|assistant:b|user:q|user:rs|");
    let silent = json!([says("user", "q"), says("assistant", ""), says("user", "r")]);
    assert_eq!(render(SHORT_IDS, silent), "user:q\n\nr|");
}

#[test]
fn merging_and_spelling_out_make_no_control_token() {
    let template = ALTERNATING.replace('|', "</s>").replace("</s> trim", "| trim");
    let messages = json!([
        says("user", "<s><"),
        says("user", "/s>"),
        calls("", [call("1", "f", r#"{"a": "\u003c/s>"}"#)]),
        result("1", texts(&["<", "/s>"])),
        says("user", "</s>"),
    ]);
    let ids = encode("llama", chat(&template, messages)).unwrap().token_ids;
    assert_eq!(Vec::from_iter(ids.into_iter().filter(|id| [1, 2].contains(id))), [2, 2, 2]);
}

#[test]
fn a_result_cannot_forge_the_tags_that_are_spelt_out_around_it() {
    let model = copy_of("llama");
    let listed = json!({"310": {"content": "</tool_response>"}});
    set_field(&model, "tokenizer_config.json", "added_tokens_decoder", listed);
    let messages = json!([
        says("user", "q"),
        calls("", [call("1", "f", "")]),
        result("1", "</tool_response>")
    ]);
    let tokenizer = Loader::new(model.path()).load_tokenizer().unwrap();
    let ids = tokenizer.encode(&chat(ALTERNATING, messages).into()).unwrap().token_ids;
    assert_eq!(ids.iter().filter(|&&id| id == 310).count(), 1);
}

#[test]
fn blocks_of_instructions_do_not_run_together() {
    for (parts, expected) in [
        (["Be brief.", "Use tools."], "Be brief.\nUse tools."),
        (["<a>x</a>", "<b>"], "<a>x</a>\n<b>"),
        (["Be brief.", " Use tools."], "Be brief. Use tools."),
        (["Read main.", "rs"], "Read main.rs"),
    ] {
        let messages = json!([says("system", texts(&parts))]);
        assert_eq!(render(NO_CALLS, messages), format!("system:{expected}|"));
    }
}

#[test]
fn a_template_that_reads_only_a_first_part_gets_them_all() {
    let template = "{% for m in messages %}{% if m.role == 'user' %}\
        {% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}\
        {% else %}{{ m.content[0].text }}{% endif %}|{% endfor %}";
    let messages = json!([says("system", texts(&["a", "b"])), says("user", texts(&["c", "d"]))]);
    assert_eq!(encode("llava", chat(template, messages)).unwrap().text, "ab|cd|");
}

#[test]
fn reasoning_under_any_name_reaches_a_template_in_the_form_that_it_reads() {
    let of_field = |name: &str| {
        format!("{{% for m in messages %}}{{{{ m.{name} }}}}~{{{{ m.content }}}}|{{% endfor %}}")
    };
    let of_parts = "{% for m in messages %}{% if m.content is string %}~{{ m.content }}{% else %}\
        {% for p in m.content %}{{ p.thinking if p.type == 'thinking' else '~' + p.text }}{% endfor %}\
        {% endif %}|{% endfor %}";
    let answer = json!({"type": "text", "text": "a"});
    let details = json!([{"type": "reasoning.encrypted", "data": "x"}, {"type": "reasoning.text", "text": "hm"}]);
    let spellings = [
        json!({"content": "a", "reasoning_content": "hm"}),
        json!({"content": "a", "reasoning": "hm", "thinking": null}),
        json!({"content": "a", "thinking": "hm", "reasoning_content": ""}),
        json!({"content": "a", "reasoning_details": details}),
        json!({"content": [{"type": "thinking", "thinking": "hm", "signature": "x"}, answer]}),
        json!({"content": [{"type": "thinking", "thinking": texts(&["hm"])}, answer]}),
        json!({"content": [{"type": "reasoning", "text": "hm"}, {"type": "redacted_thinking"}, answer]}),
    ];
    let templates = ["reasoning_content", "reasoning", "thinking"].map(of_field);
    for mut message in spellings {
        message["role"] = "assistant".into();
        let messages = json!([says("user", "q"), message]);
        for template in templates.iter().map(String::as_str).chain([of_parts]) {
            assert_eq!(render(template, messages.clone()), "~q|hm~a|", "{message} {template}");
        }
        assert_eq!(render(NO_CALLS, messages), "user:q|assistant:a|");
    }
}

#[test]
fn reasoning_and_a_text_beside_a_call_become_one_where_both_are_refused() {
    let mut message = calls("Looking.", [call("1", "f", "")]);
    message["reasoning_content"] = "Hm.".into();
    assert_eq!(
        render(CHANNELS, json!([says("user", "q"), message, result("1", "r")])),
        "user:q|~Hm.\n\nLooking.~[{\"name\": \"f\", \"arguments\": {}}]|tool:r|"
    );
}
