//! Limits on which tools may be called, which leave the prompt as it is.

use mlxcel::{Chat, GenerateOptions, ToolChoice};
use serde_json::json;

use super::replies::{CALL, answer, outline, question};
use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

fn with_f_and_g() -> Chat {
    let mut chat = question();
    let tool = |name| json!({"type": "function", "function": {"name": name}});
    chat.tools = Some(["f", "g"].map(tool).into());
    chat
}

#[test]
fn a_model_that_may_call_nothing_cannot_open_a_call() {
    for tokens in [&[][..], &["<tool_call>", "</tool_call>"]] {
        let script = Script::new(&format!("<think>Hm.</think>So: {CALL}")).with_tokens(tokens);
        let free = answer(&script, with_f_and_g(), |_| ());
        assert_eq!(outline(&free), ["(Hm.)", "So:", r#"f{"a":1}"#]);
        let limits: [fn(&mut GenerateOptions); 2] = [
            |options| options.tool_choice = ToolChoice::None,
            |options| options.allowed_tools = Some(Vec::new()),
        ];
        for limit in limits {
            let held = answer(&script, with_f_and_g(), limit);
            assert_eq!(held.prompt_token_ids, free.prompt_token_ids);
            assert!(held.text.starts_with("<think>Hm.</think>So: "), "{}", held.text);
            assert!(!held.text.contains("<tool_call>"), "{}", held.text);
        }
        let unparsed =
            answer(&script, with_f_and_g(), |options| options.tool_choice = ToolChoice::Unparsed);
        assert_eq!(outline(&unparsed), ["(Hm.)", &format!("So: {CALL}")]);
    }
}

#[test]
fn only_an_allowed_tool_is_called() {
    let script = Script::new(CALL);
    let free = answer(&script, with_f_and_g(), |_| ());
    for name in ["f", "g"] {
        let held = answer(&script, with_f_and_g(), |options| {
            options.allowed_tools = Some(vec![name.into()]);
        });
        assert_eq!(outline(&held), [format!(r#"{name}{{"a":1}}"#)]);
        assert_eq!(held.prompt_token_ids, free.prompt_token_ids);
    }
    let required = answer(&Script::new("No."), with_f_and_g(), |options| {
        options.allowed_tools = Some(vec!["g".into()]);
        options.tool_choice = ToolChoice::Required;
    });
    assert_eq!(outline(&required), ["g{}"]);
}

#[test]
fn a_choice_that_cannot_be_met_is_refused() {
    let model = Script::new("").load();
    for (allowed, choice, complaint) in [
        (&["h"][..], ToolChoice::Auto, "`h` is allowed"),
        (&[], ToolChoice::Required, "no tools to call"),
        (&["g"], ToolChoice::Named("f".into()), "`f` is required"),
        (&["g"], ToolChoice::Unparsed, "unparsed"),
    ] {
        let mut options = GenerateOptions::default();
        options.allowed_tools = Some(allowed.iter().map(|name| name.to_string()).collect());
        options.tool_choice = choice;
        let error = model.generate(with_f_and_g(), &options).err().unwrap().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn a_diffusion_model_is_not_shown_what_it_may_not_call() {
    let model = mlxcel::Model::load(checkpoint("llada")).unwrap();
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(4);
    let plain = model.generate(question(), &options).unwrap().finish().unwrap();
    options.tool_choice = ToolChoice::None;
    let barred = model.generate(with_f_and_g(), &options).unwrap().finish().unwrap();
    assert_eq!(barred.prompt_token_ids, plain.prompt_token_ids);
}

#[test]
fn a_custom_tools_input_is_held_to_its_grammar() {
    let server = Script::new(&CALL.replace(r#""a": 1"#, r#""input": "a\nc""#)).serve();
    let ask = |syntax, definition| {
        let format =
            json!({"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}});
        let tool = json!({"type": "custom", "custom": {"name": "f", "format": format}});
        let messages = json!([{"role": "user", "content": "Go."}]);
        server.send(CHAT, json!({"messages": messages, "tools": [tool], "max_tokens": 200}))
    };
    for (syntax, definition, input) in [
        ("lark", "start: /.+/ LF \"c\"\n%import common.LF", "a\nc"),
        ("lark", "start: \"a\" LF \"b\"\n%import common.LF", "a\nb"),
        ("regex", r"^a\nd$", "a\nd"),
    ] {
        let message = ask(syntax, definition).json()["choices"][0]["message"].take();
        assert_eq!(message["tool_calls"][0]["custom"]["input"], input, "{message}");
    }
    ask("lark", "start: other").fails(400, "`other` is not defined");
}
