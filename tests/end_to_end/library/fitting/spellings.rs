//! Other clients' spellings of a message.

use mlxcel::Image;

use super::templates::*;
use super::*;

#[test]
fn other_names_for_roles_are_read() {
    let names = ["SYSTEM", "User", "ai", "human", "gpt", "user", "model", "ipython"];
    assert_eq!(
        render(NO_CALLS, names.map(|name| says(name, "")).into()),
        "system:|user:|assistant:|user:|assistant:|user:|assistant:|ipython:|"
    );
}

#[test]
fn a_role_that_the_template_does_not_know_is_refused() {
    let with_narrator = "{% for m in messages %}{{ '*' if m.role == 'narrator' else m.role }}:{{ m.content }}|{% endfor %}";
    assert_eq!(render(with_narrator, json!([says("narrator", "a")])), "*:a|");
    for (template, role) in
        [(with_narrator, "usr"), (NO_CALLS, "narrator"), (HOISTING, "ipython"), (with_narrator, "")]
    {
        let error = encode("llama", chat(template, json!([says(role, "a")]))).unwrap_err();
        assert!(error.to_string().contains(&format!("has the role `{role}`")), "{error}");
    }
}

#[test]
fn older_and_newer_kinds_of_call_are_read() {
    let custom = json!({"id": "1", "type": "custom", "custom": {"name": "g", "input": "{x"}});
    let messages = json!([
        {"role": "assistant", "content": null, "function_call": {"name": "f", "arguments": "{\"a\": 1}"}},
        {"role": "function", "name": "f", "content": "F"},
        calls("", [custom, json!({"name": "h", "args": {"b": 2}})]),
        {"role": "tool", "tool_name": "h", "content": {"c": 3}},
        result("1", Value::Null),
    ]);
    assert_eq!(render(SINGLE_CALLS, messages), r#"[f a=1]|f>F|[g input={x]|g>|[h b=2]|h>{"c":3}|"#);
}

#[test]
fn refusals_and_other_kinds_of_text_are_read() {
    let cached = json!({"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}});
    let messages = json!([
        says("user", json!([{"type": "input_text", "text": "a"}, cached, "c"])),
        says("assistant", json!([{"type": "output_text", "text": "d"}, {"type": "refusal", "refusal": "e"}])),
        {"role": "assistant", "content": null, "refusal": "No."},
    ]);
    assert_eq!(render(NO_CALLS, messages), "user:abc|assistant:de|assistant:No.|");
}

#[test]
fn images_are_read_in_each_clients_spelling() {
    let ids = |message| encode("llava", Chat::new([message])).unwrap().token_ids;
    let image = Image::open(checkpoint("llava/wide.png")).unwrap();
    let expected = ids(Message::user("q").with_image(image));
    let data = base64_of("llava/wide.png");
    let url = format!("data:image/png;base64,{data}");
    for message in [
        json!({"role": "user", "content": "q", "images": [data]}),
        json!({"role": "user", "content": "q", "images": [url]}),
        says(
            "user",
            json!([{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "q"}]),
        ),
    ] {
        let message: Message = serde_json::from_value(message).unwrap();
        assert_eq!(ids(message.clone()), expected);
        let error = encode("llama", Chat::new([message])).unwrap_err();
        assert!(error.to_string().contains("reads only text"), "{error}");
    }
}

#[test]
fn calls_and_images_of_no_known_shape_are_refused() {
    for (field, value) in [
        ("tool_calls", json!("f")),
        ("tool_calls", json!([1])),
        ("tool_calls", json!([{"function": "f"}])),
        ("images", json!([1])),
    ] {
        let message = json!({"role": "assistant", "content": "", field: value});
        let error = serde_json::from_value::<Message>(message).unwrap_err();
        assert!(error.to_string().contains(&format!("`{field}` must")), "{error}");
    }
}
