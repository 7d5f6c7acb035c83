//! The tiny retrieval models, and what sentence-transformers gives for them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

pub const EMBEDDERS: [&str; 8] = [
    "bert",
    "xlm-roberta",
    "qwen3",
    "gemma3_text",
    "modernbert",
    "nomic_bert",
    "mpnet",
    "embedding_gemma2_text",
];
pub const RERANKER: &str = "bert-reranker";
pub const JUDGE: &str = "qwen3-reranker";
/// The references have five decimals.
pub const TOLERANCE: f64 = 5e-5;

pub fn tiny(name: &str) -> PathBuf {
    fixtures().join("retrieval").join(name)
}

pub fn texts() -> Vec<String> {
    serde_json::from_value(read_json(tiny("cases.json"))["texts"].take()).unwrap()
}

pub fn cases() -> Vec<Value> {
    serde_json::from_value(read_json(tiny("cases.json"))["cases"].take()).unwrap()
}

/// The first case of a folder, which leaves it as it is.
pub fn case_of(name: &str) -> Value {
    cases().into_iter().find(|case| case["folder"] == name).unwrap()
}

/// Every file of a tiny model, by its path within the folder.
pub fn files_below(name: &str) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(tiny(name)).unwrap().flatten() {
        let entry_name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            let below = files_below(&format!("{name}/{entry_name}")).into_iter();
            files.extend(below.map(|(file, bytes)| (format!("{entry_name}/{file}"), bytes)));
        } else {
            files.insert(entry_name, fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// A copy in which `files` replace the JSON files of their names, or delete them if they are null.
pub fn variant(name: &str, files: &Value) -> TempDir {
    let copy = TempDir::new().unwrap();
    for (file, bytes) in files_below(name) {
        let path = copy.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    for (file, content) in files.as_object().into_iter().flatten() {
        let path = copy.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content {
            Value::Null => fs::remove_file(path).unwrap(),
            _ => fs::write(path, content.to_string()).unwrap(),
        }
    }
    copy
}

/// `embed` or `rerank`, as the case asks, with all the texts.
pub fn command_for(case: &Value, model: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = match case["query"].as_str() {
        Some(query) => {
            let mut command = mlxcel(&format!("rerank {flags}"), model.as_ref());
            command.args(["--query", query]);
            command
        }
        None => mlxcel(&format!("embed {flags}"), model.as_ref()),
    };
    command.args(case["prompt_name"].as_str().iter().flat_map(|name| ["--prompt-name", name]));
    command.args(texts());
    command
}

#[track_caller]
pub fn assert_vectors(case: impl std::fmt::Debug, got: &Value, want: &Value, tolerance: f64) {
    let [got, want] = [got, want].map(|rows| rows.as_array().unwrap());
    assert_eq!(got.len(), want.len(), "{case:?}");
    for (text, (got, want)) in got.iter().zip(want).enumerate() {
        assert_close((&case, text), got, want, tolerance);
    }
}

/// `result` is the output of `--json`.
#[track_caller]
pub fn assert_matches(result: &Value, case: &Value, tolerance: f64) {
    let name = ["folder", "model", "files", "query"].map(|key| case[key].to_string());
    match case.get("scores") {
        Some(scores) => assert_close(&name, &result["scores"], scores, tolerance),
        None => assert_vectors(&name, &result["embeddings"], &case["embeddings"], tolerance),
    }
    assert_eq!(result["truncated"], case["truncated"], "{name:?}");
    assert_eq!(result["tokens"], case["tokens"], "{name:?}");
}
