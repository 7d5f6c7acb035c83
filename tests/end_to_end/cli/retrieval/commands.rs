//! `mlxcel embed` and `mlxcel rerank`.

use serde_json::{Value, json};

use crate::support::retrieval::*;
use crate::support::*;

#[test]
fn texts_come_from_a_file_or_stdin_and_a_cut_is_reported() {
    let case = case_of("bert");
    let lines = texts().iter().map(|text| format!("{}\n", json!(text))).collect::<String>();
    let file = file_with(&lines);
    let from_file =
        mlxcel("embed --dtype f32 --jsonl", tiny("bert")).arg("-f").arg(file.path()).json();
    assert_matches(&from_file, &case, TOLERANCE);

    let input = texts()[..5].join("\r\n");
    let output = mlxcel("embed --dtype f32", tiny("bert")).with_stdin(input.as_bytes());
    let row =
        |line: &str| json!(Vec::from_iter(line.split(' ').map(|x| x.parse::<f64>().unwrap())));
    let rows = Value::from_iter(String::from_utf8(output.stdout).unwrap().lines().map(row));
    let expected = json!(case["embeddings"].as_array().unwrap()[..5]);
    assert_vectors("stdin", &rows, &expected, TOLERANCE);
    let warning = "warning: cut 1 of 5 texts at 48 tokens; counting from 0: 3\n";
    assert_eq!(String::from_utf8_lossy(&output.stderr), warning);
}

#[test]
fn a_ranking_has_the_best_document_first() {
    let case = case_of(RERANKER);
    let scores = floats(&case["scores"]);
    let mut expected = Vec::from_iter(0..scores.len());
    expected.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let ranking = command_for(&case, tiny(RERANKER), "--dtype f32").stdout_text();
    let index = |line: &str| line.split('\t').nth(1).unwrap().parse::<usize>().unwrap();
    assert_eq!(Vec::from_iter(ranking.lines().map(index)), expected);
}

#[test]
fn a_prompt_is_text_and_fewer_dimensions_are_normalised_again() {
    let embed = |words: &[&str]| {
        mlxcel("embed --dtype f32", tiny("qwen3")).args(words).json()["embeddings"][0].take()
    };
    let whole = embed(&["Find: a cat"]);
    assert_eq!(embed(&["--prompt-name", "query", "a cat"]), whole);
    assert_eq!(embed(&["--prompt", "Find: a", " cat"]), whole);
    let start = &floats(&whole)[..8];
    let length = start.iter().map(|x| x * x).sum::<f64>().sqrt();
    let expected = Value::from_iter(start.iter().map(|x| x / length));
    assert_close("dimensions", &embed(&["--dimensions", "8", "Find: a cat"]), &expected, 1e-6);
}

#[test]
fn the_context_length_moves_the_cut_within_the_positions() {
    let embed = |tokens: u32| {
        let mut command = mlxcel(&format!("embed --context-length {tokens}"), tiny("bert"));
        command.arg(&texts()[3]);
        command
    };
    assert_eq!(embed(64).json()["tokens"], 64);
    assert_eq!(embed(3).json()["tokens"], 3);
    embed(65).fails(1, "has positions for 64 tokens");
    embed(2).fails(1, "needs at least 3");
}

#[test]
fn a_model_of_another_kind_names_its_command() {
    for (words, model, command) in [
        ("generate -p a", tiny("bert"), "`mlxcel embed`"),
        ("generate -p a", tiny("qwen3"), "`mlxcel embed`"),
        ("bench", tiny(RERANKER), "`mlxcel rerank`"),
        (
            "embed a",
            checkpoint("gemma3_text"),
            "no Pooling module in a modules.json; use `mlxcel generate`",
        ),
        ("embed a", checkpoint("llama"), "`mlxcel generate`"),
        ("embed a", tiny(RERANKER), "`mlxcel rerank`"),
        ("rerank -q a b", tiny("bert"), "`mlxcel embed`"),
        ("rerank -q a b", checkpoint("llama"), "`mlxcel generate`"),
    ] {
        mlxcel(words, model).fails(1, command);
    }
}

#[test]
fn bad_flags_are_refused() {
    for (words, expected) in [
        ("embed", "there is no text"),
        ("embed a -f -", "not both"),
        ("embed a --jsonl", "--jsonl is for a file"),
        ("embed a --kv-bits 8", "kv-bits is set, but applies to generation only"),
        ("embed a --adapter-path unused", "an adapter is set, but applies to generation only"),
        ("embed a --prompt-name passage", "it has document, query"),
        ("embed a --dimensions 33", "from 1 to the model's 32"),
        ("embed a --dimensions 0", "from 1 to the model's 32"),
        ("embed a --memory-limit 10kB", "but the memory limit is"),
    ] {
        mlxcel(words, tiny("bert")).fails(1, expected);
    }
    let file = file_with("\"a\"\nb\n");
    mlxcel("embed --jsonl", tiny("bert")).arg("-f").arg(file.path()).fails(1, "line 2 of");
}

#[test]
fn what_is_not_implemented_or_damaged_is_refused() {
    let module = |class: &str, path: &str| json!({"type": format!("sentence_transformers.models.{class}"), "path": path});
    let modules = |last: Value| json!({"modules.json": [module("Transformer", ""), module("Pooling", "1_Pooling"), last]});
    let changed = |name: &str, file: &str, fields: Value| json!({file: with(read_json(tiny(name).join(file)), fields)});
    let dense = |fields| changed("gemma3_text", "2_Dense/config.json", fields);
    let config = |fields| changed("bert", "config.json", fields);
    for (name, files, expected) in [
        ("bert", modules(module("LSTM", "2_LSTM")), "the module `LSTM`"),
        ("bert", modules(module("Dense", "../other")), "not within the model's folder"),
        ("bert", json!({"modules.json": {}}), "modules.json is damaged"),
        ("bert", json!({"1_Pooling/config.json": null}), "1_Pooling/config.json"),
        ("bert", json!({"1_Pooling/config.json": {"pooling_mode": "median"}}), "pooling_mode"),
        ("bert", json!({"sentence_bert_config.json": {"query_length": 8}}), "query_length"),
        ("bert", json!({"config_sentence_transformers.json": {"truncate_dim": 8}}), "truncate_dim"),
        ("bert", config(json!({"position_embedding_type": "relative_key"})), "relative_key"),
        ("bert", config(json!({"model_type": "deberta"})), "supported for retrieval: bert"),
        ("gemma3_text", dense(json!({"in_features": 31})), "in_features"),
        ("gemma3_text", dense(json!({"activation_function": "own.Tanh"})), "activation_function"),
    ] {
        mlxcel("embed a", variant(name, &files).path()).fails(1, expected);
    }
    let labels = changed(RERANKER, "config.json", json!({"id2label": {"0": "no", "1": "yes"}}));
    mlxcel("rerank -q a b", variant(RERANKER, &labels).path()).fails(1, "with 2 labels");

    let diverged = variant("bert", &Value::Null);
    map_tensors(&diverged, |name, tensor| (name, &tensor * f32::NAN));
    mlxcel("embed a", diverged.path()).fails(1, "not finite");
}

#[test]
fn a_memory_limit_halves_passes_and_refuses_a_text_that_cannot_fit() {
    let case = case_of("bert");
    let weights =
        mlxcel("inspect --dtype f32", tiny("bert")).json()["weight_bytes"].as_u64().unwrap();
    let within = |bytes: u64| {
        command_for(&case, tiny("bert"), &format!("--dtype f32 --memory-limit {}", weights + bytes))
    };
    assert_matches(&within(150_000).json(), &case, TOLERANCE);
    within(20_000).fails(1, "a text of 48 tokens needs");
}

#[test]
fn inspect_describes_them() {
    let described = mlxcel("inspect", tiny("gemma3_text")).json();
    let stored = |(file, bytes): (String, Vec<u8>)| {
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
        if file.ends_with(".safetensors") { (bytes.len() as u64 - 8 - header) / 2 } else { 0 }
    };
    assert_eq!(
        described["parameters"],
        files_below("gemma3_text").into_iter().map(stored).sum::<u64>()
    );
    let fields = ["purpose", "dimensions", "context_length"].map(|key| &described[key]);
    assert_eq!(json!(fields), json!(["embedding", 24, 48]));

    let mut config = read_json(tiny("bert/config.json"));
    config.as_object_mut().unwrap().remove("dtype");
    let untyped = variant("bert", &json!({"config.json": config}));
    let older = mlxcel("inspect", untyped.path()).json();
    assert_eq!(older["weight_bytes"], 4 * older["parameters"].as_u64().unwrap());
    assert!(mlxcel("inspect", tiny(RERANKER)).stdout_text().contains("a query with a document"));
}
