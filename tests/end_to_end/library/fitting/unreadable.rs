//! Parts that the model cannot be shown.

use super::templates::LENIENT;
use super::*;

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn good_image() -> Value {
    image(&format!("data:image/png;base64,{}", base64_of("llava/wide.png")))
}

fn file(url: &str) -> Value {
    json!({"type": "file", "file": {"filename": "a", "file_data": url}})
}

fn with_result(parts: impl Into<Value>) -> Value {
    json!([says("user", "q"), calls("", [call("1", "f", "")]), result("1", parts)])
}

#[test]
fn the_model_is_told_what_was_left_out_of_a_result() {
    let parts = json!(["seen", good_image(), file("data:application/pdf;base64,AAAA"), "end"]);
    assert_eq!(
        render_with_tools(LENIENT, with_result(parts)),
        "(f)user:q|assistant:[f{}]|tool:seen\n\n\
         [An image was left out here: this model reads only text.]\n\n\
         [A PDF document, a, was left out here: this model reads only text.]\n\nend|assistant:"
    );
}

#[test]
fn only_the_users_last_message_is_refused() {
    let audio = json!({"type": "input_audio", "input_audio": {"data": "AAAA"}});
    let stored = json!({"type": "input_image", "file_id": "file-1"});
    for (model, part, complaint) in [
        ("llama", good_image(), "reads only text"),
        ("llava", audio, "reads only text and images"),
        ("llava", file("data:application/pdf;base64,AAAA"), "reads only text and images"),
        ("llava", image("data:image/png;base64,AAAA"), "image"),
        ("llava", image("data:image/png;base64,?"), "not base64"),
        ("llava", image("cat.png"), "must be a data URL"),
        ("llava", stored, "no image for it"),
    ] {
        let encode = |messages| encode(model, chat(LENIENT, messages));
        let shown = says("user", json!([part]));
        for messages in [
            json!([shown]),
            json!([shown, says("system", "s")]),
            json!([shown, says("assistant", "a")]),
        ] {
            let error = encode(messages).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        for messages in [
            json!([shown, says("user", "q")]),
            json!([shown, says("assistant", "a"), says("user", "q")]),
            with_result(json!([part])),
        ] {
            assert_eq!(encode(messages).unwrap().text.matches("was left out here").count(), 1);
        }
    }
}

#[test]
fn images_beside_a_damaged_one_are_still_seen() {
    let note =
        "[An image was left out here: it is damaged, or of a kind or size that cannot be read.]";
    let [with_damaged, with_note] =
        [image("data:image/png;base64,AAAA"), note.into()].map(|part| {
            encode("llava", chat(LENIENT, with_result(json!([part, good_image()])))).unwrap()
        });
    assert!(with_note.text.contains("<image>"));
    assert_eq!(with_damaged.token_ids, with_note.token_ids);
}

#[test]
fn a_text_file_and_a_list_of_records_are_read() {
    for (content, expected) in [
        (json!([file("data:text/plain;base64,aGVsbG8=")]), "a\n\nhello"),
        (json!([{"type": "file", "size": 1}, {"id": 2}]), r#"[{"type":"file","size":1},{"id":2}]"#),
    ] {
        let text = render_with_tools(LENIENT, with_result(content));
        assert!(text.ends_with(&format!("tool:{expected}|assistant:")), "{text}");
    }
}
