//! OpenAI's own client against `/v1/embeddings`.

use crate::support::http::Server;
use crate::support::retrieval::tiny;
use crate::support::*;

#[test]
#[ignore = "needs MLXCEL_PYTHON with openai"]
fn openais_python_client_gets_embeddings() {
    let server = Server::start(&mut mlxcel("serve --dtype f32 --api-key secret", tiny("bert")));
    let mut client = python("retrieval_clients.py");
    client.arg(format!("http://{}/v1", server.address)).arg(tiny("cases.json"));
    client.env("NO_PROXY", "127.0.0.1").stdout_text();
}
