//! The real Codex CLI.

use std::process::Command;

use super::launched::{User, manual_for};
use super::rigged::rigged_checkpoint;
use crate::support::http::Server;
use crate::support::*;

const SETTINGS: &str = r#"
model = "theirs"
model_provider = "mlxcel"

[model_providers.mlxcel]
name = "theirs"
base_url = "ELSEWHERE/v1"
experimental_bearer_token = "theirs"
"#;

fn assert_runs_a_call(user: &User, codex: &mut Command) {
    // A `-c` after the subcommand must add to those before it.
    codex.args(["exec", "-c", "hide_agent_reasoning=false"]);
    let events = user.events_of(codex.args(["--json", "--skip-git-repo-check", "Go."]));
    assert!(joined(&events, "/item/aggregated_output").contains("forty-two"), "{events:?}");
    assert!(joined(&events, "/item/text").ends_with("The result came back."), "{events:?}");
    let cached = &events.last().unwrap()["usage"]["cached_input_tokens"];
    assert!(cached.as_u64() > Some(1000), "{events:?}");
}

#[test]
#[ignore = "needs MLXCEL_CODEX and no network but loopback; see scripts/check-codex"]
fn launched_it_runs_a_call_and_returns_its_result() {
    let model = rigged_checkpoint();
    let user = User::new("MLXCEL_CODEX").with_settings(".codex/config.toml", SETTINGS);
    assert_runs_a_call(&user, user.launch("--port 0").env("MLXCEL_MODEL", model.path()));
}

#[test]
#[ignore = "needs MLXCEL_CODEX and no network but loopback; see scripts/check-codex"]
fn the_settings_of_the_manual_work_too() {
    let model = rigged_checkpoint();
    let server = Server::start(&mut mlxcel("serve --api-key made-up", model.path()));
    let manual = manual_for(&server.address);
    let settings = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let user = User::new("MLXCEL_CODEX").with_settings(".codex/config.toml", settings);
    assert_runs_a_call(&user, user.agent().env("MLXCEL_API_KEY", "made-up"));
}
