//! `/api/embed` and `/api/embeddings`.

use serde_json::{Value, json};

use super::{EMBED, fails};
use crate::support::http::Server;
use crate::support::retrieval::*;
use crate::support::*;

#[test]
fn vectors_are_those_of_sentence_transformers_and_of_length_one_on_the_newer_route() {
    let mut has_rescaled = false;
    for name in ["bert", "xlm-roberta", "modernbert", "nomic_bert"] {
        let server = Server::start(&mut mlxcel("serve --dtype f32", tiny(name)));
        let want = case_of(name)["embeddings"].take();
        let unit = |vector: &Value| {
            let length = floats(vector).iter().map(|value| value * value).sum::<f64>().sqrt();
            has_rescaled |= (length - 1.0).abs() > 0.1;
            Value::from_iter(floats(vector).iter().map(|value| value / length))
        };
        let units = Value::from_iter(want.as_array().unwrap().iter().map(unit));
        let reply =
            server.send(EMBED, json!({"input": texts(), "options": {"top_k": null}})).json();
        assert_vectors(name, &reply["embeddings"], &units, TOLERANCE);
        let one = server.send("POST /api/embeddings", json!({"prompt": texts()[0]})).json();
        assert_close(name, &one["embedding"], &want[0], TOLERANCE);
    }
    assert!(has_rescaled, "one of these models must not normalise");
}

#[test]
fn empty_and_long_inputs_are_treated_as_ollama_does() {
    let server = Server::start(&mut mlxcel("serve", tiny("bert")));
    for input in [json!(""), json!([]), Value::Null] {
        assert_eq!(server.send(EMBED, json!({"input": input})).json()["embeddings"], json!([]));
    }
    assert_eq!(server.send("POST /api/embeddings", "{}").json(), json!({"embedding": []}));
    let long = json!({"input": ["a", "a b ".repeat(2000)], "dimensions": 4});
    assert_eq!(floats(&server.send(EMBED, &long).json()["embeddings"][1]).len(), 4);
    fails(&server.send(EMBED, with(long, json!({"truncate": false}))), 400, "input 1 exceeds");
    fails(&server.send(EMBED, json!({"input": [1]})), 400, "`input` is wrong");
}
