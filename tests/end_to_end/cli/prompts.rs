//! From flags and files to the tokens that a model sees.

use std::fs;
use std::process::Command;

use mlxcel::{Chat, ErrorKind, Loader, Message};
use serde_json::{Value, json};

use crate::support::*;

fn tokenize(flags: &str) -> Command {
    mlxcel(&format!("tokenize {flags}"), checkpoint("llama"))
}

fn render(template: &str, messages: Vec<Message>) -> mlxcel::Result<String> {
    let mut chat = Chat::new(messages);
    chat.template = Some(template.into());
    Ok(Loader::new(checkpoint("llama")).load_tokenizer()?.encode(&chat.into())?.text)
}

#[test]
fn there_is_exactly_one_start_token() {
    for flags in ["-p hi", "-p hi --ignore-chat-template", "-p <s>hi --ignore-chat-template"] {
        let ids = tokenize(flags).json()["prompt_token_ids"].clone();
        assert!(ids[0] == 1 && ids[1] != 1, "{flags}: {ids}");
    }
    assert_eq!(tokenize("--prompt-ids 1,1,60").json()["prompt_token_ids"], json!([1, 1, 60]));
}

#[test]
fn templates_render_as_in_transformers() {
    let record = read_json(fixtures().join("templates.json"));
    let messages: Vec<Message> = serde_json::from_value(record["messages"].clone()).unwrap();
    for (template, expected) in record["rendered"].as_object().unwrap() {
        let rendered = render(template, messages.clone());
        assert_eq!(rendered.as_deref().ok(), expected.as_str(), "{template}: {rendered:?}");
    }
}

#[test]
fn strftime_now_tells_the_time() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, told) =
        (now(), render("{{ strftime_now('%s') }}", vec![Message::user("")]).unwrap());
    assert!((before..=now()).contains(&told.parse().unwrap()));
}

#[test]
fn a_failing_template_is_an_error_that_says_why() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (template, expected) in [
        ("\n{{ raise_exception('Roles must alternate') }}", "line 2: Roles must alternate"),
        (endless, "does not end"),
        ("{{ strftime_now('%') }}", "time format"),
    ] {
        let error = render(template, vec![Message::user("")]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Template && error.to_string().contains(expected),
            "{error}"
        );
    }
}

#[test]
fn files_and_stdin_work_in_any_unicode_encoding() {
    let encodings = |text: &str| {
        let marked = format!("\u{feff}{text}");
        [
            text.into(),
            marked.clone().into_bytes(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<u8>>(),
        ]
    };
    let expected = tokenize("-p héllo").json();
    assert_eq!(expected["prompt"], "<s>user: héllo|assistant:");
    for bytes in encodings("héllo") {
        assert_eq!(
            tokenize("").arg("--prompt-file").arg(file_with(&bytes).path()).json(),
            expected
        );
        assert_eq!(
            serde_json::from_slice::<Value>(&tokenize("-p - --json").with_stdin(&bytes).stdout)
                .unwrap(),
            expected
        );
    }
    for bytes in encodings("[\r\n{\"role\": \"user\", \"content\": \"héllo\"}\r\n]\r\n") {
        assert_eq!(tokenize("").arg("--messages").arg(file_with(bytes).path()).json(), expected);
    }
}

#[test]
fn template_flags_reach_the_template() {
    let template = file_with(
        "{{ mood }} {{ messages | map(attribute='content') | join('+') }} {{ tools | tojson }}",
    );
    let messages = file_with(
        r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}], "tools": [{"a": 1}]}"#,
    );
    let mut command = tokenize(r#"--system-prompt rules --chat-template-config {"mood":"calm"}"#);
    command.arg("--chat-template").arg(template.path()).arg("--messages").arg(messages.path());
    assert_eq!(command.json()["prompt"], r#"calm rules+hi [{"a": 1}]"#);
}

#[test]
fn the_template_is_found_wherever_it_is_stored() {
    let model = copy_of("llama");
    let prompt =
        |flags: &str| mlxcel(&format!("tokenize {flags}"), model.path()).json()["prompt"].clone();
    fs::remove_file(model.path().join("chat_template.jinja")).unwrap();
    assert_eq!(prompt("-p hi"), "hi");
    mlxcel("tokenize -p hi --system-prompt rules", model.path()).fails(1, "no chat template");

    set_field(&model, "tokenizer_config.json", "chat_template", "one");
    assert_eq!(prompt("-p hi"), "one");
    set_field(
        &model,
        "tokenizer_config.json",
        "chat_template",
        json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]),
    );
    let with_tools = file_with(r#"{"messages": [{"role": "user", "content": ""}], "tools": [{}]}"#);
    assert_eq!(
        [prompt("-p hi"), prompt(&format!("--messages {}", with_tools.path().display()))],
        ["plain", "tools"]
    );
    fs::write(model.path().join("chat_template.json"), r#"{"chat_template": "json"}"#).unwrap();
    assert_eq!(prompt("-p hi"), "json");
}

#[test]
fn a_bad_conversation_is_named() {
    let cases = [
        ("[]", "no messages"),
        ("[{\"content\": \"hi\"}]", "`role`"),
        ("[{\"role\": \"user\"}]", "`content`"),
        ("{\"mesages\": []}", "mesages"),
        ("[{\"role\": \"user\", \"content\": [{\"type\": \"image\"}]}]", "reads only text"),
    ];
    for (content, expected) in cases {
        tokenize("").arg("--messages").arg(file_with(content).path()).fails(1, expected);
    }
}
