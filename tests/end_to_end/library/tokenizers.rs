//! Ids and decoded text against transformers', for each kind of tokenizer and each of its files.

use std::fs;
use std::path::Path;

use base64::prelude::*;
use mlxcel::{Chat, Loader, Message, Prompt, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub fn folder_of(variant: &str) -> TempDir {
    let record = read_json(fixtures().join("tokenizers.json"));
    let variant = &record["variants"][variant];
    let folder = TempDir::new().unwrap();
    for name in variant["shared"].as_array().unwrap().iter().filter_map(Value::as_str) {
        let path = folder.path().join(Path::new(name).file_name().unwrap());
        let text = record["files"][name].as_str().unwrap();
        let bytes = if name.ends_with(".model") {
            BASE64_STANDARD.decode(text).unwrap()
        } else {
            text.into()
        };
        fs::write(path, bytes).unwrap();
    }
    for (name, content) in variant["own"].as_object().unwrap() {
        fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    folder
}

pub fn tokenizer_of(variant: &str) -> Tokenizer {
    Loader::new(folder_of(variant).path()).load_tokenizer().unwrap()
}

pub fn ids_of(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(&Prompt::Text(text.into())).unwrap().token_ids
}

#[test]
fn every_file_has_the_effect_that_it_has_in_transformers() {
    let record = read_json(fixtures().join("tokenizers.json"));
    for (name, variant) in record["variants"].as_object().unwrap() {
        let tokenizer = tokenizer_of(name);
        for (index, text) in record["texts"].as_array().unwrap().iter().enumerate() {
            let mut expected: Vec<u32> =
                serde_json::from_value(variant["ids"][index].clone()).unwrap();
            assert_eq!(
                tokenizer.decode(&expected).unwrap(),
                variant["decoded"][index],
                "{name}: {text}"
            );
            // A text that has the start token gets no second one here.
            if text.as_str().unwrap().starts_with("<s>") && expected.starts_with(&[1, 1]) {
                expected.remove(0);
            }
            assert_eq!(ids_of(&tokenizer, text.as_str().unwrap()), expected, "{name}: {text}");
        }
        let mut chat = Chat::new([Message::user("")]);
        chat.template = Some("{{ eos_token }}".into());
        let end = tokenizer.encode(&chat.into()).unwrap().text;
        assert_eq!(end, variant["end"].as_str().unwrap_or_default(), "{name}");
    }
}

#[test]
fn kimis_vocabulary_gives_the_tokens_that_tiktoken_gives() {
    let (record, folder) = (read_json(fixtures().join("tiktoken.json")), TempDir::new().unwrap());
    for (name, text) in record["files"].as_object().unwrap() {
        fs::write(folder.path().join(name), text.as_str().unwrap()).unwrap();
    }
    let tokenizer = Loader::new(folder.path()).load_tokenizer().unwrap();
    for (text, expected) in record["ids"].as_object().unwrap() {
        let ids = ids_of(&tokenizer, text);
        assert_eq!((&json!(ids), &tokenizer.decode(&ids).unwrap()), (expected, text));
    }
}

#[test]
fn a_long_text_has_the_tokens_that_it_has_in_one_piece() {
    let page = fs::read_to_string(fixtures().join("page.txt")).unwrap();
    let prose = format!("{page} 語🌍 </s> ").repeat(200_000 / page.len());
    for variant in ["as written", "pieces as written"] {
        let folder = folder_of(variant);
        let whole = tokenizers::Tokenizer::from_file(folder.path().join("tokenizer.json")).unwrap();
        let tokenizer = tokenizer_of(variant);
        for text in [prose.clone(), format!("a{}", "in".repeat(70_001)), " ".repeat(140_001)] {
            let expected = whole.encode(text.as_str(), true).unwrap();
            assert!(ids_of(&tokenizer, &text) == expected.get_ids(), "{variant}: {:.20}", text);
        }
    }
}

#[test]
fn a_continuation_keeps_the_space_before_its_first_word() {
    let model = folder_of("not legacy");
    for file in ["config.json", "model.safetensors"] {
        fs::copy(checkpoint("llama").join(file), model.path().join(file)).unwrap();
    }
    // Within the model's vocabulary, the piece for a space alone.
    let space = ids_of(&tokenizer_of("not legacy"), "\u{1}")[1];
    let body = json!({"prompt": [[1, 100]], "echo": true, "max_tokens": 2, "logit_bias": {space.to_string(): 100}});
    let server = crate::support::http::Server::start(&mut mlxcel("serve", model.path()));
    assert_eq!(
        server.send(crate::support::http::TEXT, body).json()["choices"][0]["text"],
        "<s>a  "
    );
}
