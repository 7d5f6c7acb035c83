//! Claude Code's settings.

use std::env;
use std::process::Command;

use serde_json::json;

use super::endpoint::{Endpoint, PATIENCE_MS};

/// The starts of the variables that choose another provider, or hold the user's credentials.
const OUTRANKED: [&str; 9] = [
    "ANTHROPIC_",
    "CLAUDE_CODE_API_KEY",
    "CLAUDE_CODE_OAUTH_",
    "CLAUDE_CODE_USE_ANTHROPIC_",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
];
/// The main model, those that the aliases and background tasks mean, and the subagents'.
const MODELS: [&str; 7] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];

pub fn configure(command: &mut Command, endpoint: &Endpoint) {
    for (name, _) in env::vars_os() {
        if OUTRANKED.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())) {
            command.env_remove(name);
        }
    }
    // Without this, an address or a key in the user's settings.json outranks the environment.
    command.env("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1");
    command.env("ANTHROPIC_BASE_URL", &endpoint.url).env("ANTHROPIC_AUTH_TOKEN", &endpoint.key);
    command.envs(MODELS.map(|name| (name, &endpoint.model)));
    command.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    command.env("API_TIMEOUT_MS", PATIENCE_MS.to_string());
    if env::var_os("ENABLE_TOOL_SEARCH").is_none() {
        command.env("ENABLE_TOOL_SEARCH", "true");
    }
    let limits = [
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", endpoint.context_length.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", endpoint.output_tokens().to_string()),
    ];
    // For these two, only the flag outranks settings.json. The user's own flag would replace it.
    command.envs(limits.clone());
    let settings = json!({"env": serde_json::Value::from_iter(limits)});
    command.arg("--settings").arg(settings.to_string());
}
