//! Anthropic's and OpenAI's own clients against `mlxcel serve`.

mod damaged;

use super::rigged::rigged_checkpoint;
use crate::support::http::Server;
use crate::support::*;

#[test]
#[ignore = "needs MLXCEL_PYTHON with anthropic and openai"]
fn the_makers_python_clients_run_a_tool_loop_on_each_api() {
    let model = rigged_checkpoint();
    let server = Server::start(&mut mlxcel("serve --api-key secret", model.path()));
    let mut clients = python("agent_clients.py");
    clients.arg(format!("http://{}", server.address)).env("NO_PROXY", "127.0.0.1").stdout_text();
}

#[test]
#[ignore = "downloads 700 MB, and needs MLXCEL_PYTHON with anthropic and openai"]
fn granite_runs_a_real_tool_loop_on_each_api() {
    // Downloads first, as the server's first line must be its address.
    bare_mlxcel().args(["models", "pull", GRANITE]).stdout_text();
    let server = Server::start(&mut mlxcel("serve --temp 0", GRANITE));
    let mut clients = python("real_loop.py");
    clients.arg(format!("http://{}", server.address)).env("NO_PROXY", "127.0.0.1").stdout_text();
}

#[test]
#[ignore = "needs MLXCEL_PYTHON"]
fn a_terminal_shows_reasoning_dimmed_and_without_its_markers() {
    let model = rigged_checkpoint();
    let mut chat = python("on_terminal.py");
    let shown = chat.args([env!("CARGO_BIN_EXE_mlxcel"), "chat"]).arg(model.path()).stdout_text();
    assert!(
        shown.starts_with("\x1b[2mIt needs\x1b[0m\x1b[2m a command.\x1b[0m\r\n\r\nRunning it."),
        "{shown:?}"
    );
}
