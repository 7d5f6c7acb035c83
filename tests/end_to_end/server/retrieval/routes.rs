//! `/v1/embeddings` and `/v1/rerank`.

use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::support::http::*;
use crate::support::hub_mock::Hub;
use crate::support::retrieval::*;
use crate::support::*;

const EMBED: &str = "POST /v1/embeddings";
const RERANK: &str = "POST /v1/rerank";

fn serve(flags: &str, models: &[(&str, PathBuf)]) -> Server {
    let mut command = bare_mlxcel();
    command.args(["serve", "--dtype", "f32"]).args(flags.split_whitespace());
    for (name, folder) in models {
        command.arg("-m").arg(folder).args(["--served-model-name", name]);
    }
    Server::start(&mut command)
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

fn vectors(server: &Server, request: Value) -> Value {
    column(&server.send(EMBED, request).json()["data"], "embedding")
}

fn loaded(server: &Server) -> Value {
    column(&server.send("GET /v1/models", "").json()["data"], "loaded")
}

#[test]
fn every_form_of_input_and_of_output_is_embedded() {
    let server = serve("", &[("own", tiny("bert"))]);
    let case = case_of("bert");
    let expected = |text: usize| json!([case["embeddings"][text]]);
    let reply = server.send(EMBED, json!({"model": "any", "input": texts(), "user": "a"})).json();
    assert_vectors("texts", &column(&reply["data"], "embedding"), &case["embeddings"], TOLERANCE);
    assert_eq!(column(&reply["data"], "index"), Value::from_iter(0..texts().len()));
    assert_eq!(
        reply["usage"],
        json!({"prompt_tokens": case["tokens"], "total_tokens": case["tokens"]})
    );
    assert_eq!(
        [&reply["model"], &reply["object"], &reply["data"][0]["object"]],
        ["own", "list", "embedding"]
    );
    assert_eq!(reply["truncated"], case["truncated"]);
    assert_eq!(json!(server.metric("prompt_tokens_total") as u64), case["tokens"]);

    let tokenizer = tokenizers::Tokenizer::from_file(tiny("bert/tokenizer.json")).unwrap();
    let ids =
        |text: usize| tokenizer.encode(texts()[text].as_str(), true).unwrap().get_ids().to_vec();
    assert!(ids(3).len() > 48);
    for (input, text) in [(json!(texts()[0]), 0), (json!(ids(0)), 0), (json!([ids(3)]), 3)] {
        assert_vectors(
            &input,
            &vectors(&server, json!({"input": input})),
            &expected(text),
            TOLERANCE,
        );
    }

    let request = json!({"input": texts()[0], "encoding_format": "base64", "dimensions": 5});
    let bytes = STANDARD.decode(vectors(&server, request)[0].as_str().unwrap()).unwrap();
    let values = Value::from_iter(bytes.as_chunks().0.iter().map(|four| f32::from_le_bytes(*four)));
    assert_close("base64", &values, &json!(floats(&expected(0)[0])[..5]), TOLERANCE);

    let named = vectors(&server, json!({"input": "a", "prompt_name": "query"}));
    assert_eq!(named, vectors(&server, json!({"input": "Find: a"})));
}

#[test]
fn documents_come_back_with_the_best_first() {
    let server = serve("", &[("own", tiny(RERANKER))]);
    let case = case_of(RERANKER);
    let scores = floats(&case["scores"]);
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let reply = server.send(RERANK, json!({"query": case["query"], "documents": texts()})).json();
    assert_eq!(column(&reply["results"], "index"), json!(order));
    let sorted = Value::from_iter(order.iter().map(|&index| scores[index]));
    assert_close("scores", &column(&reply["results"], "relevance_score"), &sorted, TOLERANCE);
    assert_eq!(
        [&reply["truncated"], &reply["usage"]["total_tokens"]],
        [&case["truncated"], &case["tokens"]]
    );

    let documents = Vec::from_iter(texts().iter().map(|text| json!({"text": text})));
    let request = json!({"query": case["query"], "documents": documents, "top_n": 2, "return_documents": true});
    let results = server.send(RERANK, request).json()["results"].take();
    assert_eq!(column(&results, "document"), json!([documents[order[0]], documents[order[1]]]));
}

#[test]
fn bad_requests_name_their_fault() {
    let server = serve("", &[("embedder", tiny("bert")), ("reranker", tiny(RERANKER))]);
    let rerank = |more| with(json!({"query": "a", "documents": ["b"]}), more);
    for (route, request, expected) in [
        (EMBED, json!({}), "`input` is missing"),
        (EMBED, json!({"input": []}), "`input` is empty"),
        (EMBED, json!({"input": ["a", 1]}), "expected a text"),
        (EMBED, json!({"input": [-1]}), "expected a text"),
        (EMBED, json!({"input": [[2, 3], []]}), "text 1: a text has no tokens"),
        (EMBED, json!({"input": [160]}), "outside the model's vocabulary of 160"),
        (EMBED, json!({"input": vec!["a"; 2049]}), "the most is 2048"),
        (EMBED, json!({"input": "a", "encoding_format": "int8"}), "`encoding_format`"),
        (EMBED, json!({"input": "a", "dimensions": 33}), "from 1 to the model's 32"),
        (EMBED, json!({"input": "a", "prompt_name": "b"}), "no prompt called `b`"),
        (EMBED, json!({"input": [1], "prompt_name": "query"}), "cannot go before token ids"),
        (EMBED, json!({"input": "a", "temperature": 1}), "not a supported parameter"),
        (RERANK, json!({"documents": ["a"]}), "`query` is missing"),
        (RERANK, rerank(json!({"documents": []})), "`documents` is empty"),
        (RERANK, rerank(json!({"documents": [{"title": "a"}]})), "only a `text`"),
        (RERANK, rerank(json!({"top_n": -1})), "`top_n`"),
    ] {
        server.send(route, request).fails(400, expected);
    }
    mlxcel("serve --kv-bits 8", tiny("bert")).fails(1, "applies to generation only");
    mlxcel("serve --temp 0.5", tiny("bert")).fails(1, "applies to generation only");
}

#[test]
fn each_route_takes_a_model_of_its_own_kind() {
    let models = [
        ("first", tiny("bert")),
        ("chat", checkpoint("llama")),
        ("second", tiny("qwen3")),
        ("reranker", tiny(RERANKER)),
    ];
    let server = serve("--kv-bits 8", &models);
    let send = |route: &str, model: Value| {
        let request = match route {
            EMBED => json!({"input": "a"}),
            RERANK => json!({"query": "a", "documents": ["b"]}),
            _ => json!({"prompt": "a", "max_tokens": 1}),
        };
        server.send(route, with(request, json!({"model": model})))
    };
    send(TEXT, json!("first")).fails(400, "first is an embedding model; use /v1/embeddings");
    send(EMBED, json!("chat")).fails(400, "/v1/chat/completions");
    send(EMBED, json!("reranker")).fails(400, "/v1/rerank");
    send(EMBED, json!("other")).fails(404, "first, chat, second, reranker");
    assert_eq!(loaded(&server), json!([false, false, false, false]));
    for (route, model, name) in [
        (EMBED, Value::Null, "first"),
        (EMBED, json!("second"), "second"),
        (TEXT, Value::Null, "chat"),
        (RERANK, json!("other"), "reranker"),
    ] {
        assert_eq!(send(route, model).json()["model"], name);
    }
    assert_eq!(loaded(&server), json!([true, true, true, true]));
    send(TEXT, json!("first")).fails(400, "/v1/embeddings");

    let alone = serve("", &[("chat", checkpoint("llama"))]);
    alone.send(EMBED, json!({"input": "a"})).fails(400, "chat is a language model");
}

#[test]
fn an_embedder_and_a_language_model_make_room_for_each_other() {
    // The language model's weights take 280 kB, and the embedding model's with a pass at least 100 kB.
    let models = [("chat", checkpoint("mistral")), ("embedder", tiny("bert"))];
    let server = serve("--memory-limit 350kB", &models);
    for _ in 0..2 {
        server.send(TEXT, json!({"prompt": "a", "max_tokens": 1})).json();
        assert_eq!(loaded(&server), json!([true, false]));
        let got = vectors(&server, json!({"input": texts()}));
        assert_vectors("again", &got, &case_of("bert")["embeddings"], TOLERANCE);
        assert_eq!(loaded(&server), json!([false, true]));
    }
}

#[test]
fn the_download_cache_is_served() {
    let hub = Hub::serving(files_below("gemma3_text"));
    hub.mlxcel("models pull test/model").stdout_text();
    let server = Server::start(&mut hub.mlxcel("serve --dtype f32"));
    let got = vectors(&server, json!({"model": "test/model", "input": texts()}));
    assert_vectors("cache", &got, &case_of("gemma3_text")["embeddings"], TOLERANCE);
    server.send(EMBED, json!({"model": "test/other", "input": "a"})).fails(404, "names no model");
}

#[test]
fn another_tokenizers_ids_are_refused_with_langchains_switch() {
    for name in EMBEDDERS {
        let server = serve("", &[("own", tiny(name))]);
        for ids in [json!([[40, 41, 42]]), json!([40]), json!([[99_000, 41]])] {
            server
                .send(EMBED, json!({"input": ids}))
                .fails(400, "check_embedding_ctx_length=False");
        }
    }
}

/// Each of these letters is one token.
#[test]
fn texts_are_cut_where_vllms_parameters_say() {
    let server = serve("", &[("embedder", tiny("bert")), ("reranker", tiny(RERANKER))]);
    let cut = server.send(EMBED, json!({"input": "a b c d", "truncate_prompt_tokens": 4})).json();
    assert_eq!(column(&cut["data"], "embedding"), vectors(&server, json!({"input": "a b"})));
    assert_eq!(cut["truncated"], json!([0]));
    server.send(EMBED, json!({"input": "a", "truncate_prompt_tokens": 1})).fails(400, "no room");

    let score = |route: &str, request: Value| {
        server.send(route, request).json()["results"][0]["relevance_score"].as_f64().unwrap()
    };
    let whole = json!({"query": "a b", "documents": ["c d e f"]});
    for (more, query, document) in [
        (
            json!({"top_n": 0, "max_tokens_per_doc": 0, "truncate_prompt_tokens": -1}),
            "a b",
            "c d e f",
        ),
        (json!({"max_tokens_per_doc": 1}), "a b", "c"),
        (json!({"max_tokens_per_query": 1}), "a", "c d e f"),
        (json!({"truncate_prompt_tokens": 8}), "a b", "c d e"),
    ] {
        let expected = score(RERANK, json!({"query": query, "documents": document}));
        for route in [RERANK, "POST /rerank", "POST /v2/rerank"] {
            assert_eq!(score(route, with(whole.clone(), more.clone())), expected, "{more}");
        }
    }
}

#[test]
fn a_qwen3_with_no_sign_of_its_kind_goes_by_its_name() {
    let case = case_of(JUDGE);
    let server = serve("", &[("judge", tiny(JUDGE)), ("plain", checkpoint("qwen3"))]);
    let request =
        |model: &str| json!({"model": model, "query": case["query"], "documents": texts()});
    for result in server.send(RERANK, request("judge")).json()["results"].as_array().unwrap() {
        let expected = &case["scores"][result["index"].as_u64().unwrap() as usize];
        assert_close("scores", &json!([result["relevance_score"]]), &json!([expected]), TOLERANCE);
    }
    server.send(RERANK, request("plain")).fails(400, "/v1/chat/completions");
}
