//! opencode's settings.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::endpoint::{Endpoint, PATIENCE_MS};
use crate::files::parse_json;

/// Its content outranks the user's and the project's files.
const CONFIG_VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";
/// opencode merges a provider with its namesake in the user's files, which may have an `mlxcel`.
const PROVIDER: &str = "mlxcel-launch";
/// The agents that are built in. The user's files may give each a model of its own.
const AGENTS: [&str; 7] = ["build", "compaction", "explore", "general", "plan", "summary", "title"];

pub fn configure(command: &mut Command, endpoint: &Endpoint) -> Result<()> {
    let ours = config_for(endpoint);
    let text = ours.to_string();
    ensure!(
        !text.contains("{env:") && !text.contains("{file:"),
        "opencode would expand the `{{env:` or `{{file:` in the model's name or in the key"
    );
    let theirs = env::var(CONFIG_VARIABLE).ok().filter(|text| !text.trim().is_empty());
    let theirs = theirs.map(|text| parse_json::<Map<String, Value>>(&text)).transpose();
    let theirs = theirs.with_context(|| format!("{CONFIG_VARIABLE} is not a JSON object"))?;
    let mut config = Value::from(theirs.unwrap_or_default());
    merge(&mut config, ours);
    command.env(CONFIG_VARIABLE, config.to_string()).env_remove("OPENCODE_AUTO_SHARE");
    Ok(())
}

fn config_for(endpoint: &Endpoint) -> Value {
    let model = format!("{PROVIDER}/{}", endpoint.model);
    let inputs = if endpoint.takes_images { &["text", "image"][..] } else { &["text"] };
    json!({
        "provider": {PROVIDER: {
            "name": "mlxcel",
            "npm": "@ai-sdk/openai-compatible",
            "options": {
                "baseURL": format!("{}/v1", endpoint.url),
                "apiKey": endpoint.key,
                "headerTimeout": PATIENCE_MS,
                "chunkTimeout": PATIENCE_MS,
            },
            "models": {&endpoint.model: {
                "tool_call": true,
                "attachment": endpoint.takes_images,
                "modalities": {"input": inputs, "output": ["text"]},
                "limit": {"context": endpoint.context_length, "output": endpoint.output_tokens()},
            }},
        }},
        "enabled_providers": [PROVIDER],
        "model": model,
        "small_model": model,
        "agent": Value::from_iter(AGENTS.map(|agent| (agent, json!({"model": model})))),
        // Sharing uploads the conversation.
        "share": "disabled",
    })
}

fn merge(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (name, value) in overlay {
                merge(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (base, overlay) => *base = overlay,
    }
}
