//! A chat that ends with the assistant's words.

use super::templates::*;
use super::*;

fn counting(text: impl Into<Value>) -> Value {
    json!([says("user", "Count."), says("assistant", text)])
}

fn continued(template: &str, messages: Value) -> Chat {
    let mut chat = chat(template, messages);
    chat.continue_final_message = true;
    chat
}

#[test]
fn the_last_message_is_left_open_with_the_blanks_that_its_template_keeps() {
    for (template, content, expected) in [
        (LENIENT, json!("One, two, "), "One, two, "),
        (ALTERNATING, json!("One, two, "), "One, two,"),
        (LENIENT, texts(&["One, ", "two,"]), "One, two,"),
        (LENIENT, json!("Count."), "Count."),
        (LENIENT, json!("</s> <"), "</s> <"),
        (SHORT_IDS, json!(""), ""),
    ] {
        let prompt = encode("llama", continued(template, counting(content))).unwrap();
        assert_eq!(prompt.text, format!("user:Count.|assistant:{expected}"));
    }
}

#[test]
fn what_cannot_be_continued_is_refused() {
    let mut both = continued(LENIENT, counting("One,"));
    both.variables.insert("add_generation_prompt".into(), true.into());
    for (chat, expected) in [
        (both, "choose one of them"),
        (continued(LENIENT, json!([says("user", "q")])), "not `user`"),
        (continued(LENIENT, json!([calls("a", [call("1", "f", "")])])), "has tool calls"),
        (
            continued("{{ messages[0].content }}", counting("One,")),
            "does not show the last message",
        ),
    ] {
        let error = encode("llama", chat).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn files_and_batch_lines_continue_or_score_the_last_message() {
    let tokenize = |request: &Value, flags: &str| {
        let file = file_with(request.to_string());
        let mut command = mlxcel(&format!("tokenize {flags}"), checkpoint("llama"));
        command.arg("--messages").arg(file.path()).json()
    };
    let open = "<s>user: Count.|assistant: One, two,";
    assert_eq!(tokenize(&counting("One, two,"), "--continue-final-message")["prompt"], open);
    for (field, value, expected) in [
        ("continue_final_message", true, open.to_owned()),
        ("add_generation_prompt", false, format!("{open}|")),
    ] {
        let request = json!({"messages": counting("One, two,"), field: value});
        let tokenized = tokenize(&request, "");
        assert_eq!(tokenized["prompt"], expected);
        let generate = |line: &Value| {
            let file = file_with(line.to_string());
            let mut command = mlxcel("generate --max-tokens 6", checkpoint("llama"));
            command.arg("--batch").arg(file.path()).json()["token_ids"].take()
        };
        let of_ids = generate(&json!({"prompt_ids": tokenized["prompt_token_ids"]}));
        assert_eq!(generate(&request), of_ids);
        assert_ne!(generate(&json!({"messages": request["messages"]})), of_ids);
    }
}

#[test]
fn a_continued_message_keeps_the_space_before_its_next_word() {
    let model = crate::library::tokenizers::folder_of("not legacy");
    for file in ["config.json", "model.safetensors"] {
        std::fs::copy(checkpoint("llama").join(file), model.path().join(file)).unwrap();
    }
    let vocabulary = tokenizers::Tokenizer::from_file(model.path().join("tokenizer.json")).unwrap();
    let bias = json!({vocabulary.token_to_id("▁").unwrap().to_string(): 100});
    let template = file_with("{{ '<s>' + messages[-1].content }}");
    for (continues, expected) in [(true, "  "), (false, " ")] {
        let line = json!({"messages": counting("a"), "continue_final_message": continues, "logit_bias": bias});
        let line = file_with(line.to_string());
        let mut command = mlxcel("generate --max-tokens 2", model.path());
        command.arg("--chat-template").arg(template.path()).arg("--batch").arg(line.path());
        assert_eq!(command.json()["text"], expected);
    }
}
