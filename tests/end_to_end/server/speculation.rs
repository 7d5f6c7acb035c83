//! What the server and the library draft from, and how drafts are reported.

use mlxcel::{Chat, Completion, GenerateOptions, Loader, Message, Model, Prompt, ReplyPart};
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::scripted::Script;
use crate::support::*;

const ANSWER: &str = "Jackdaws love my big sphinx of quartz; 0123456789";

fn serve(flags: &str) -> Server {
    Server::start(&mut mlxcel(&format!("serve --dtype f32 {flags}"), checkpoint("llama")))
}

fn accepted(reply: &Value) -> u64 {
    reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"].as_u64().unwrap_or(0)
}

/// With a fixed length, drafts do not depend on how fast this machine is.
fn answer(model: &Model, prompt: impl Into<Prompt>, edit: fn(&mut GenerateOptions)) -> Completion {
    let mut options = GenerateOptions::default();
    options.num_draft_tokens = Some(16);
    edit(&mut options);
    model.generate(prompt, &options).unwrap().finish().unwrap()
}

#[test]
fn usage_and_metrics_count_the_draft_tokens() {
    let twin = checkpoint("llama");
    let server = serve(&format!("--draft-model {} --num-draft-tokens 3", twin.display()));
    let request = json!({"prompt": "x", "max_tokens": 9, "n": 2, "ignore_eos": true, "seed": 1});
    assert_eq!(
        server.send(TEXT, request).json()["usage"]["completion_tokens_details"],
        json!({"reasoning_tokens": 0, "accepted_prediction_tokens": 12, "rejected_prediction_tokens": 0})
    );
    assert_eq!(server.metric("draft_tokens_total"), 12.0);
    assert_eq!(server.metric("accepted_draft_tokens_total"), 12.0);
}

#[test]
fn an_earlier_answer_is_drafted_unless_speculation_is_off() {
    let request = json!({"prompt": "x", "max_tokens": 60, "ignore_eos": true, "temperature": 0});
    let [drafting, plain] = ["--num-draft-tokens 8", "--no-speculation"].map(|flags| {
        let server = serve(flags);
        server.send(TEXT, &request).json();
        server.send(TEXT, &request).json()
    });
    assert_eq!(drafting["choices"], plain["choices"]);
    assert!(accepted(&drafting) > 45 && accepted(&plain) == 0, "{drafting} {plain}");
}

#[test]
fn a_prediction_is_drafted_as_a_text_or_as_parts() {
    let server = serve("--num-draft-tokens 8 --prefix-cache-size 0");
    let send = |prediction: Value| {
        let messages = json!([{"role": "user", "content": "x"}]);
        let request = json!({"messages": messages, "max_tokens": 40, "temperature": 0,
            "frequency_penalty": 2, "structured_outputs": {"regex": "[A-Z0-9]{36}"},
            "prediction": prediction});
        server.send(CHAT, request)
    };
    let unaided = send(Value::Null).json();
    let text = unaided["choices"][0]["message"]["content"].as_str().unwrap();
    let (start, end) = text.split_at(9);
    let parts = [start, end].map(|text| json!({"type": "text", "text": text}));
    for content in [json!(text), json!(parts)] {
        let aided = send(json!({"type": "content", "content": content})).json();
        assert_eq!(aided["choices"], unaided["choices"]);
        assert!(accepted(&aided) >= accepted(&unaided) + 15, "{aided} {unaided}");
    }
    send(json!({"type": "content", "content": 1})).fails(400, "prediction");
}

#[test]
fn text_that_a_grammar_forces_is_drafted() {
    let model = Script::new(ANSWER).load();
    let free = answer(&model, Prompt::Text("xy".into()), |_| {});
    let forced =
        answer(&model, Prompt::Text("xy".into()), |options| options.regex = Some(ANSWER.into()));
    let tokens = forced.token_ids.len();
    assert!(free.accepted_draft_tokens < 3, "{free:?}");
    assert!(forced.text == ANSWER && forced.accepted_draft_tokens >= tokens * 3 / 4, "{forced:?}");
}

#[test]
fn the_markup_of_a_call_is_drafted_with_no_grammar() {
    let call = "<tool_call>\n{\"name\": \"forecast\", \"arguments\": {\"village\": \"Q\", \"nights\": 7}}\n</tool_call>";
    // The template shows nothing of the tools, so the prompt has none of this text.
    let script = Script::new(call).with_template("{% if tools %}with tools{% endif %} answer:");
    let properties = json!({"village": {"type": "string"}, "nights": {"type": "integer"}});
    let function = json!({"name": "forecast", "parameters": {"properties": properties}});
    let mut chat = Chat::new([Message::user("x")]);
    chat.tools = Some(vec![json!({"type": "function", "function": function})]);
    let called = answer(&script.load(), chat, |_| {});
    assert!(
        called.parts.iter().any(|part| matches!(part, ReplyPart::ToolCall { .. })),
        "{called:?}"
    );
    assert!(called.accepted_draft_tokens >= called.token_ids.len() * 3 / 4, "{called:?}");
}

#[test]
fn options_that_need_speculation_are_refused_without_it() {
    let model = Loader::new(checkpoint("llama")).no_speculation().load().unwrap();
    let edits: [fn(&mut GenerateOptions); 2] =
        [|options| options.prompt_lookup = true, |options| options.num_draft_tokens = Some(2)];
    for edit in edits {
        let mut options = GenerateOptions::default();
        edit(&mut options);
        let error = model
            .generate(Prompt::Text("x".into()), &options)
            .and_then(|answer| answer.finish())
            .unwrap_err();
        assert!(error.to_string().contains("speculation is switched off"), "{error}");
    }
}
