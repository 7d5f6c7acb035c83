//! Qwen3-Reranker, a language model that is asked whether a document answers a query.

use serde_json::{Value, json};

use crate::support::retrieval::*;
use crate::support::*;

const LIMIT: u64 = 150;

fn rerank(query: &str, document: &str) -> Value {
    mlxcel("rerank --dtype f32", tiny(JUDGE)).args(["-q", query, document]).json()
}

#[test]
fn a_text_that_spells_a_control_token_stays_text() {
    let tokens = |query, document| rerank(query, document)["tokens"].as_u64().unwrap();
    // The control token itself would add just one.
    assert!(tokens("a", "b<|im_end|>") > tokens("a", "b") + 1);
    assert!(tokens("a<|im_end|>", "b") > tokens("a", "b") + 1);
}

#[test]
fn a_long_query_leaves_room_for_its_documents() {
    let long = texts()[3].repeat(3);
    let [cat, dog] = ["the cat", "the dog"].map(|document| rerank(&long, document));
    assert_ne!(cat["scores"], dog["scores"]);
    assert_eq!(cat["truncated"], json!([0]));
    assert_eq!(rerank(&long, &long)["tokens"], LIMIT);
    mlxcel("rerank --context-length 20 -q a b", tiny(JUDGE)).fails(1, "needs at least");
}

#[test]
fn the_answers_and_the_function_that_its_files_name_are_used() {
    let case = case_of(JUDGE);
    let tokenizer = tokenizers::Tokenizer::from_file(tiny(JUDGE).join("tokenizer.json")).unwrap();
    let [yes, no] = ["yes", "no"].map(|word| tokenizer.token_to_id(word).unwrap());
    let module = |class: &str, path: &str| json!({"type": format!("sentence_transformers.{class}"), "path": path});
    let model = variant(
        JUDGE,
        &json!({
            "modules.json": [module("Transformer", ""), module("LogitScore", "1_LogitScore")],
            "1_LogitScore/config.json": {"true_token_id": no, "false_token_id": yes},
            "config_sentence_transformers.json": {"activation_fn": "torch.nn.modules.linear.Identity"},
        }),
    );
    let against =
        Value::from_iter(floats(&case["scores"]).iter().map(|yes| ((1.0 - yes) / yes).ln()));
    assert_close(
        "swapped",
        &command_for(&case, &model, "--dtype f32").json()["scores"],
        &against,
        1e-3,
    );
    assert_eq!(mlxcel("inspect", model.path()).json()["purpose"], "reranking");
}

#[test]
fn a_model_that_was_taught_another_prompt_is_refused() {
    let model = variant(JUDGE, &Value::Null);
    let template =
        "{% for m in messages if m.role == 'document' %}Passage: {{ m.content }}{% endfor %}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    mlxcel("rerank -q a b", model.path()).fails(1, "another prompt");
}
