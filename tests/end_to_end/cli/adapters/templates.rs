//! The chat template that an adapter was trained with.

use std::fs;

use mlxcel::{Chat, Loader, Message, Model, Prompt};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::adapters::*;
use crate::support::http::*;
use crate::support::*;

const TEMPLATE: &str = "{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %} A:";
const TRAINED: &str = "Q: hi</s> A:";
const BASE: &str = "<s>user: hi|assistant:";

fn adapter_with(file: &str, text: &str) -> TempDir {
    let folder = copy_of(adapter("peft-llama"));
    fs::write(folder.path().join(file), text).unwrap();
    folder
}

/// Each with the prompt that it makes of "hi".
fn adapters() -> [(TempDir, &'static str); 3] {
    let settings = json!({"chat_template": TEMPLATE, "eos_token": {"content": "<unk>"}});
    [
        (adapter_with("chat_template.jinja", TEMPLATE), TRAINED),
        (adapter_with("tokenizer_config.json", &settings.to_string()), "Q: hi<unk> A:"),
        (adapter_with("tokenizer_config.json", "{}"), BASE),
    ]
}

fn hi() -> Chat {
    Chat::new([Message::user("hi")])
}

fn prompt_of(model: &Model, chat: Chat, adapter: Option<&mlxcel::Adapter>) -> String {
    model.generate(chat, &options(adapter, 1)).unwrap().prompt().text.clone()
}

#[test]
fn each_request_is_rendered_with_its_own_adapters_template() {
    let default = adapter_with("chat_template.jinja", "default");
    for (loader, unnamed) in [(llama(), BASE), (llama().adapter(default.path()), "default")] {
        let model = loader.load().unwrap();
        // All have the same weights.
        let loaded = adapters().map(|(folder, text)| (model.load_adapter(folder).unwrap(), text));
        for (adapter, expected) in &loaded {
            assert_eq!(prompt_of(&model, hi(), Some(adapter)), *expected);
            let encoded = model.tokenizer().encode(&Prompt::from(hi()).for_adapter(Some(adapter)));
            assert_eq!(encoded.unwrap().text, *expected);
            let mut with_template = hi();
            with_template.template = Some("own".into());
            assert_eq!(prompt_of(&model, with_template, Some(adapter)), "own");
        }
        assert_eq!(prompt_of(&model, hi(), None), unnamed);
    }
}

#[test]
fn the_commands_use_it_and_a_fused_model_keeps_it() {
    for (folder, expected) in adapters() {
        let mut tokenize = mlxcel("tokenize -p hi", checkpoint("llama"));
        assert_eq!(tokenize.arg("--adapter-path").arg(folder.path()).json()["prompt"], expected);

        let base = copy_of("llama");
        fs::create_dir(base.path().join("additional_chat_templates")).unwrap();
        fs::write(base.path().join("additional_chat_templates/tool_use.jinja"), "base").unwrap();
        let fused = base.path().join("fused");
        let mut convert = mlxcel("convert", base.path());
        convert
            .arg("--adapter-path")
            .arg(folder.path())
            .arg("--mlx-path")
            .arg(&fused)
            .stdout_text();
        let tokenizer = Loader::new(&fused).load_tokenizer().unwrap();
        let mut chat = hi();
        assert_eq!(tokenizer.encode(&chat.clone().into()).unwrap().text, expected);
        chat.tools = Some(Vec::new());
        let with_tools = if expected == BASE { "base" } else { expected };
        assert_eq!(tokenizer.encode(&chat.into()).unwrap().text, with_tools);
    }
    mlxcel("tokenize -p hi --adapter-path no-such-folder", checkpoint("llama"))
        .fails(1, "no-such-folder");
}

#[test]
fn the_server_answers_and_counts_with_it() {
    let folder = adapter_with("chat_template.jinja", TEMPLATE);
    let mut command = mlxcel("serve", checkpoint("llama"));
    let server = Server::start(command.arg(format!("--adapter=tuned={}", folder.path().display())));
    let tokenizer = llama().load_tokenizer().unwrap();
    for (model, expected) in [("tuned", TRAINED), (checkpoint("llama").to_str().unwrap(), BASE)] {
        let ids = tokenizer.plain_ids(expected).unwrap();
        let body = json!({"model": model, "messages": [{"role": "user", "content": "hi"}]});
        let short = with(body.clone(), json!({"max_tokens": 1}));
        assert_eq!(server.send("POST /tokenize", &body).json()["tokens"], Value::from(ids.clone()));
        assert_eq!(
            server.send("POST /v1/messages/count_tokens", &body).json()["input_tokens"],
            ids.len()
        );
        assert_eq!(server.send(CHAT, &short).json()["usage"]["prompt_tokens"], ids.len());
    }
}
