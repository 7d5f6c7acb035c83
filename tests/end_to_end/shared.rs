//! Other people's configs and chat templates, which the repository does not hold. These tests run on
//! request, with `MLXCEL_SHARED` naming a folder that has `hub-configs/` and `chat-templates/`.

use std::path::PathBuf;

use serde_json::json;

use crate::support::*;

fn shared(folder: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MLXCEL_SHARED").expect("MLXCEL_SHARED is not set")).join(folder)
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_templates_render_exactly() {
    let folder = shared("chat-templates");
    for (template, conversations) in read_json(folder.join("expected.json")).as_object().unwrap() {
        for (conversation, expected) in conversations.as_object().unwrap() {
            let mut command = mlxcel("tokenize", checkpoint("llama"));
            command
                .arg("--chat-template")
                .arg(folder.join(format!("{template}.jinja")))
                .arg("--messages")
                .arg(folder.join(format!("{conversation}.json")));
            // transformers shows these templates' models no tools. We spell them out.
            let hides_tools =
                conversation == "tools" && !expected.to_string().contains("How many days");
            match expected["error"].as_str() {
                _ if hides_tools => {
                    let prompt = command.json()["prompt"].to_string();
                    assert!(prompt.contains("How many days") && prompt.contains("4.5"), "{prompt}");
                }
                Some(message) => command.fails(1, message),
                None => {
                    assert_eq!(command.json()["prompt"], *expected, "{template} {conversation}")
                }
            }
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn published_configs_have_the_parameters_that_transformers_counts() {
    let folder = shared("hub-configs");
    for (name, expected) in read_json(folder.join("parameters.json")).as_object().unwrap() {
        let counted = mlxcel("inspect", folder.join(name)).json()["parameters"].as_f64().unwrap();
        assert!(
            (counted / expected.as_f64().unwrap() - 1.0).abs() < 0.01,
            "{name}: {counted}, not {expected}"
        );
    }
}

#[test]
#[ignore = "needs MLXCEL_SHARED"]
fn chats_end_where_published_templates_end_them() {
    for (template, token) in [
        ("current/chat-templates/cohere2.jinja", "<|END_RESPONSE|>"),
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
