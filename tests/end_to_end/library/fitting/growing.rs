//! What agents add to a conversation, which must leave its start as it was.

use super::templates::LENIENT;
use super::*;

/// It takes no late system message, and shows reasoning only since the user last spoke.
const FORGETFUL: &str = "{% set ns = namespace(last=0) %}\
    {% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}\
    {% for t in tools or [] %}({{ t.function.name }}){% endfor %}{% for m in messages %}\
    {% if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}\
    {{ m.role }}:{{ m.reasoning_content if loop.index > ns.last }}{{ m.content }}\
    {% for c in m.tool_calls %}[{{ c.function.arguments | tojson }}]{% endfor %}|{% endfor %}";

/// It moves every system message to the start, and shows calls but no tools.
const CALLS_ONLY: &str = "{% for m in messages if m.role == 'system' %}{{ m.content }}#{% endfor %}\
    {% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}\
    [TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}|{% endfor %}";

const REMINDER: &str = "<system-reminder>\nMind.\n</system-reminder>";

pub fn round_and(more: impl IntoIterator<Item = Value>) -> Value {
    let thinking =
        with(calls("", [call("1", "f", r#"{"a": 1}"#)]), json!({"reasoning_content": "Hm."}));
    [says("system", "S"), says("user", "q"), thinking, result("1", "r")]
        .into_iter()
        .chain(more)
        .collect()
}

#[test]
fn a_reminder_joins_the_result_where_a_turn_of_its_own_would_rewrite_the_loop() {
    for aside in
        [says("system", "Mind."), says("developer", texts(&["Mind."])), says("user", REMINDER)]
    {
        assert_eq!(
            render_with_tools(FORGETFUL, round_and([aside])),
            format!("(f)system:S|user:q|assistant:Hm.[{{\"a\": 1}}]|tool:r\n\n{REMINDER}|")
        );
    }
    let text = render_with_tools(LENIENT, round_and([says("system", "Mind.")]));
    assert!(text.ends_with("|tool:r|system:Mind.|assistant:"), "{text}");
}

#[test]
fn the_users_own_words_stay_the_users() {
    for words in ["Stop.".into(), format!("{REMINDER}Stop.{REMINDER}")] {
        let text = render_with_tools(FORGETFUL, round_and([says("user", words.as_str())]));
        assert!(text.ends_with(&format!("|tool:r|user:{words}|")), "{text}");
    }
}

#[test]
fn tools_are_described_for_a_template_that_shows_only_calls() {
    let later = [says("system", "Mind."), says("assistant", "a"), says("system", "Late.")];
    assert_eq!(
        render_with_tools(CALLS_ONLY, round_and(later)),
        "S\n\nYou have these tools:\n{\"name\":\"f\"}\n\
         To use one, reply with [TOOL_CALLS]NAME[ARGS]{...}#\
         user:q|assistant:[TOOL_CALLS]f[ARGS]{\"a\": 1}|tool:r|user:Mind.|assistant:a|user:Late.|"
    );
}

fn deferred(name: &str, description: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description}, "defer_loading": true})
}

fn reference(name: &str) -> Value {
    json!([{"type": "tool_reference", "tool_name": name}])
}

#[test]
fn a_deferred_tool_is_shown_where_it_is_first_referred_to() {
    let round = |id| [calls("", [call(id, "f", "")]), result(id, reference("g"))];
    let mut chat = chat(
        LENIENT,
        [says("user", "q")].into_iter().chain(round("1")).chain(round("2")).collect(),
    );
    let listed = json!({"type": "function", "function": {"name": "f"}, "defer_loading": false});
    chat.tools = Some(vec![deferred("g", "G"), listed, deferred("h", "H")]);
    assert_eq!(
        encode("llama", chat).unwrap().text,
        "(f)user:q|assistant:[f{}]|tool:You now have this tool:\n{\"name\":\"g\",\"description\":\"G\"}|\
         assistant:[f{}]|tool:You have the tool `g`.|assistant:"
    );
}

#[test]
fn a_definition_in_a_system_message_stays_text_and_says_how_to_call_if_nothing_else_does() {
    let mut chat = chat(LENIENT, json!([says("user", "q"), says("system", reference("g"))]));
    chat.tools = Some(vec![deferred("g", "</s>")]);
    let prompt = encode("llama", chat).unwrap();
    assert!(
        prompt.text.contains("\"</s>\"}\nTo use one, reply with <tool_call>"),
        "{}",
        prompt.text
    );
    assert!(!prompt.token_ids.contains(&2));
}

#[test]
fn no_template_sees_a_cache_mark() {
    let render = |mark: Value| {
        let marked = |value| with(value, mark.clone());
        let part = marked(json!({"type": "text", "text": "q "}));
        let messages = [
            says("user", json!([part, "r"])),
            calls("", [marked(call("1", "f", ""))]),
            marked(result("1", "r")),
        ];
        let mut chat = chat("{{ tools | tojson }}{{ messages | tojson }}", messages.into());
        chat.tools = Some(vec![marked(json!({"type": "function", "function": {"name": "f"}}))]);
        encode("llama", chat).unwrap().token_ids
    };
    assert_eq!(render(json!({"cache_control": {"type": "ephemeral"}})), render(json!({})));
}

#[test]
fn a_file_that_a_late_system_message_quotes_stays_text() {
    let ends = |messages| encode("llama", chat(LENIENT, messages)).unwrap().token_ids.contains(&2);
    assert!(ends(json!([says("system", "</s>"), says("user", "q")])));
    assert!(!ends(json!([says("user", "q"), says("system", "</s>")])));
}
