//! Other people's configs and chat templates, which the repository does not hold. These tests run on
//! request, with `MLXCEL_SHARED` naming a folder that has `hub-configs/` and `chat-templates/`, and
//! both again under `current/`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

fn shared(folder: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MLXCEL_SHARED").expect("MLXCEL_SHARED is not set")).join(folder)
}

/// `expected` has, by template and conversation, a prompt, a refusal, or null where Python crashes.
fn assert_renderings(expected: &Value, templates: &Path, conversations: &Path) {
    let expected = expected.as_object().unwrap();
    assert!(!expected.is_empty());
    let mut failures = Vec::new();
    for (template, renderings) in expected {
        for (conversation, expected) in
            renderings.as_object().unwrap().iter().filter(|(_, expected)| !expected.is_null())
        {
            let file = conversations.join(format!("{conversation}.json"));
            let mut command = mlxcel("tokenize", checkpoint("llama"));
            command.arg("--chat-template").arg(templates.join(format!("{template}.jinja")));
            command.arg("--messages").arg(&file);
            // transformers shows these templates' models no tools. We spell them out.
            let hides_tools = read_json(file)["tools"].is_array()
                && !expected.to_string().contains("How many days");
            let output = command.arg("--json").output().unwrap();
            let got = match serde_json::from_slice::<Value>(&output.stdout) {
                Ok(record) => record["prompt"].as_str().unwrap().to_owned(),
                Err(_) => String::from_utf8(output.stderr).unwrap(),
            };
            let agrees = match expected["error"].as_str() {
                _ if hides_tools && output.status.success() => {
                    got.contains("How many days") && got.contains("4.5")
                }
                Some(message) => output.status.code() == Some(1) && got.contains(message),
                None => got == *expected,
            };
            if !agrees {
                failures.push(format!("{template} {conversation}: {got:?}, not {expected}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_render_exactly() {
    let folder = shared("chat-templates");
    assert_renderings(&read_json(folder.join("expected.json")), &folder, &folder);
}

#[test]
#[ignore = "needs MLXCEL_SHARED, and MLXCEL_PYTHON with transformers"]
fn current_templates_render_as_transformers_renders_them() {
    let templates = shared("current/chat-templates");
    for conversations in [shared("chat-templates"), fixtures().join("conversations")] {
        let folders = [&checkpoint("llama"), &templates, &conversations];
        let expected = python("render_templates.py").args(folders).stdout_text();
        assert_renderings(&serde_json::from_str(&expected).unwrap(), &templates, &conversations);
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_configs_have_the_parameters_that_transformers_counts() {
    for folder in ["hub-configs", "current/hub-configs"].map(shared) {
        let counts = read_json(folder.join("parameters.json"));
        // An assistant drafts for another model, and is not supported.
        for (name, expected) in
            counts.as_object().unwrap().iter().filter(|(name, _)| !name.ends_with("-assistant"))
        {
            let counted =
                mlxcel("inspect", folder.join(name)).json()["parameters"].as_f64().unwrap();
            assert!(
                (counted / expected.as_f64().unwrap() - 1.0).abs() < 0.01,
                "{name}: {counted}, not {expected}"
            );
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn chats_end_where_published_templates_end_them() {
    for (template, token) in [
        ("current/chat-templates/cohere2.jinja", "<|END_RESPONSE|>"),
        ("current/chat-templates/gemma-4-31b.jinja", "<turn|>"),
        ("current/chat-templates/gemma-4-e2b.jinja", "<turn|>"),
        ("current/chat-templates/gpt-oss.jinja", "<|return|>"),
        ("current/chat-templates/lfm2.jinja", "<|im_end|>"),
        ("current/chat-templates/lfm2.5.jinja", "<|im_end|>"),
        ("current/chat-templates/minimax-m2.jinja", "[e~["),
        ("current/chat-templates/qwen3-vl.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.5.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.5-small.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.6.jinja", "<|im_end|>"),
        ("current/chat-templates/qwen3.8.jinja", "<|im_end|>"),
        ("current/chat-templates/Qwen3-Coder.jinja", "<|im_end|>"),
        ("chat-templates/CohereForAI-c4ai-command-r7b-12-2024-tool_use.jinja", "<|END_RESPONSE|>"),
        ("chat-templates/google-gemma-2-2b-it.jinja", "<end_of_turn>"),
        ("chat-templates/microsoft-Phi-3.5-mini-instruct.jinja", "<|end|>"),
    ] {
        let model = copy_of("llama");
        set_field(
            &model,
            "tokenizer_config.json",
            "added_tokens_decoder",
            json!({"310": {"content": token}}),
        );
        let line = file_with(r#"{"prompt": "hi", "max_tokens": 2, "logit_bias": {"310": 100}}"#);
        let mut command = mlxcel("generate --context-length 8000", model.path());
        command.arg("--chat-template").arg(shared(template)).arg("--batch").arg(line.path());
        let record = command.json();
        assert_eq!(
            (&record["text"], &record["token_ids"]),
            (&json!(""), &json!([310])),
            "{template}"
        );
    }
}
