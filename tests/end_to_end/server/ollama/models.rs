//! `/api/tags`, `/api/show` and `/api/version`.

use serde_json::{Value, json};

use super::{GENERATE, fails};
use crate::server::policies::trainer::serve;
use crate::support::http::Server;
use crate::support::retrieval::{RERANKER, tiny};
use crate::support::*;

#[test]
fn models_are_described_without_being_loaded() {
    let coder = copy_of("llama");
    let token = |name| json!({"content": name, "special": true});
    let added = json!({"310": token("<fim_prefix>"), "311": token("<fim_suffix>"), "312": token("<fim_middle>")});
    set_field(&coder, "tokenizer_config.json", "added_tokens_decoder", added);
    let template =
        "{{ enable_thinking }}{% for message in messages %}{{ message.content }}{% endfor %}";
    std::fs::write(coder.path().join("chat_template.jinja"), template).unwrap();
    let (seer, embedder, reranker) = (checkpoint("gemma3"), tiny("bert"), tiny(RERANKER));
    let models = [
        ("coder", coder.path()),
        ("seer:latest", &seer),
        ("bert", &embedder),
        ("ranker", &reranker),
    ];
    let server = Server::start(&mut serve("", &models));

    let tags = server.send("GET /api/tags", "").json()["models"].take();
    let column =
        |name: &str| Value::from_iter(tags.as_array().unwrap().iter().map(|tag| tag[name].clone()));
    assert_eq!(
        [column("name"), column("model")],
        [(); 2].map(|()| json!(["coder", "seer:latest", "bert"]))
    );
    assert!(
        tags[0]["digest"] != tags[1]["digest"] && tags[0]["digest"].as_str().unwrap().len() == 64
    );
    assert_eq!(tags[0]["size"], mlxcel("inspect --dtype f32", coder.path()).json()["weight_bytes"]);

    let show = |request: Value| server.send("POST /api/show", request);
    for (request, capabilities) in [
        (json!({"model": "coder:latest"}), json!(["completion", "tools", "insert", "thinking"])),
        (json!({"name": "seer", "verbose": true}), json!(["completion", "tools", "vision"])),
        (json!({"model": "bert"}), json!(["embedding"])),
    ] {
        assert_eq!(show(request).json()["capabilities"], capabilities);
    }
    let shown = show(json!({"model": "coder"})).json();
    let config = read_json(coder.path().join("config.json"));
    assert_eq!(shown["model_info"]["llama.context_length"], config["max_position_embeddings"]);
    assert_eq!(
        (&shown["template"], &shown["details"]["family"]),
        (&json!(template), &json!("llama"))
    );
    assert_eq!(server.metric("model_loads_total"), 0.0);

    fails(&show(json!({"model": "other"})), 404, "the models are coder");
    fails(
        &server.send(GENERATE, json!({"model": "other", "prompt": "a"})),
        404,
        "the models are coder",
    );
    let version = server.send("GET /api/version", "").json();
    assert_eq!(version["mlxcel_version"], env!("CARGO_PKG_VERSION"));
}
