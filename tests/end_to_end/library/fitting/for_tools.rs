//! A model's second template, for chats with tools.

use std::fs;

use super::*;

#[test]
fn a_template_for_tools_is_never_rendered_without_any() {
    let model = copy_of("llama");
    let folder = model.path().join("additional_chat_templates");
    fs::create_dir(&folder).unwrap();
    let template = "{{ tools | length }} {{ reasoning_effort }}\
        {% if reasoning_effort == 'max' %}{{ raise_exception('too much') }}{% endif %}\
        {% for m in messages %} {{ m.content }}{% endfor %}";
    fs::write(folder.join("tool_use.jinja"), template).unwrap();
    let tokenizer = Loader::new(model.path()).load_tokenizer().unwrap();
    let mut chat = Chat::new([Message::user("hi")]);
    chat.variables.insert("reasoning_effort".into(), "max".into());
    for count in [0, 2] {
        chat.tools = Some(vec![json!({"type": "function", "function": {"name": "f"}}); count]);
        assert_eq!(
            tokenizer.encode(&chat.clone().into()).unwrap().text,
            format!("{count} xhigh hi")
        );
    }
    let counting = "{{ tools | length }} {{ messages[0].content }}";
    assert_eq!(render_with_tools(counting, json!([says("user", "hi")])), "1 hi");
}
