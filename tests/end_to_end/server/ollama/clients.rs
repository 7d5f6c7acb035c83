//! Ollama's own Python client and LangChain's.

use crate::server::agents::rigged::rigged_checkpoint;
use crate::server::policies::trainer::serve;
use crate::support::http::Server;
use crate::support::retrieval::tiny;
use crate::support::*;

#[test]
#[ignore = "needs MLXCEL_PYTHON with ollama and langchain-ollama"]
fn ollamas_and_langchains_clients_chat_call_tools_and_embed() {
    let (rigged, seer, embedder) = (rigged_checkpoint(), checkpoint("gemma3"), tiny("bert"));
    let models = [("rigged", rigged.path()), ("seer", &seer), ("bert", &embedder)];
    let server = Server::start(&mut serve("--api-key secret", &models));
    let home = tempfile::TempDir::new().unwrap();
    let mut clients = python("ollama_clients.py");
    clients.arg(format!("http://{}", server.address)).arg(fixtures());
    clients.env("HOME", home.path()).env("NO_PROXY", "127.0.0.1").stdout_text();
}
