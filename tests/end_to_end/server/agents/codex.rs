//! The real Codex CLI against `mlxcel serve`.

use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::rigged::rigged_checkpoint;
use crate::support::http::Server;
use crate::support::*;

#[test]
#[ignore = "needs MLXCEL_CODEX and no network but loopback; see scripts/check-codex"]
fn runs_a_call_and_returns_its_result() {
    let model = rigged_checkpoint();
    let server = Server::start(&mut mlxcel("serve --api-key made-up", model.path()));
    let [home, work] = [(); 2].map(|()| TempDir::new().unwrap());
    // The settings of the manual, at this server's address.
    let manual = std::fs::read_to_string(fixtures().join("../../docs/agents.md")).unwrap();
    let settings = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    std::fs::create_dir(home.path().join(".codex")).unwrap();
    let settings = settings.replace("127.0.0.1:8080", &server.address);
    std::fs::write(home.path().join(".codex/config.toml"), settings).unwrap();

    let mut codex =
        Command::new(std::env::var_os("MLXCEL_CODEX").expect("MLXCEL_CODEX is not set"));
    codex.env_clear().env("HOME", home.path()).env("MLXCEL_API_KEY", "made-up");
    codex.current_dir(work.path()).stdin(Stdio::null());
    let output = codex.args(["exec", "--json", "--skip-git-repo-check", "Go."]).stdout_text();
    let events: Vec<Value> =
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(joined(&events, "/item/aggregated_output").contains("forty-two"), "{output}");
    assert!(joined(&events, "/item/text").ends_with("The result came back."), "{output}");
    assert!(
        events.last().unwrap()["usage"]["cached_input_tokens"].as_u64() > Some(1000),
        "{output}"
    );
}
