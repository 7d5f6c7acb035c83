//! Codex CLI's settings.

use std::process::Command;

use serde_json::Value;

use super::endpoint::{Endpoint, PATIENCE_MS};

/// Codex merges a provider with its namesake in config.toml, where the user may have an `mlxcel`.
const PROVIDER: &str = "mlxcel-launch";
const KEY_VARIABLE: &str = "MLXCEL_LAUNCH_KEY";
/// The main model, and those for reviews and background work.
const MODELS: [&str; 4] =
    ["model", "review_model", "memories.extract_model", "memories.consolidation_model"];

pub fn configure(command: &mut Command, endpoint: &Endpoint) {
    command.env(KEY_VARIABLE, &endpoint.key);
    let mut set = |name: &str, value: String| _ = command.arg("-c").arg(format!("{name}={value}"));
    let provider = [
        ("name", quoted("mlxcel")),
        ("base_url", quoted(&format!("{}/v1", endpoint.url))),
        ("wire_api", quoted("responses")),
        ("env_key", quoted(KEY_VARIABLE)),
        ("stream_idle_timeout_ms", PATIENCE_MS.to_string()),
    ];
    for (name, value) in provider {
        set(&format!("model_providers.{PROVIDER}.{name}"), value);
    }
    set("model_provider", quoted(PROVIDER));
    for name in MODELS {
        set(name, quoted(&endpoint.model));
    }
    set("model_context_window", endpoint.context_length.to_string());
    // Only OpenAI can run it.
    set("web_search", quoted("disabled"));
}

/// A string of TOML's. It has JSON's escapes, and one more character needs one.
fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', r"\u007f")
}
