//! Batch lines and safetensors headers.

use std::fs;

use mlxcel::{ErrorKind, Loader};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::support::arbitrary::{self, check};
use crate::support::*;

#[test]
fn every_batch_line_gets_its_own_answer_or_error() {
    const FIELDS: &str = "prompt messages conversations tools prompt_ids images n stop stop_token_ids seed \
        logprobs top_logprobs prompt_logprobs temperature top_k top_p logit_bias json_schema body \
        response_format chat_template_kwargs custom_id é語é語 max_token";
    let field = (select(Vec::from_iter(FIELDS.split_whitespace())), arbitrary::json());
    let line = (vec(field, 0..3), any::<Index>(), 0..8).prop_map(|(fields, end, damage)| {
        let mut line = json!({"prompt": "a"});
        for (name, value) in fields {
            line[name] = value;
        }
        let mut bytes = line.to_string().into_bytes();
        if damage == 0 {
            bytes.truncate(2 + end.index(bytes.len() - 1));
        }
        bytes
    });
    check(4, vec(line, 300), |lines| {
        let file = file_with(lines.join(&b'\n'));
        let output = mlxcel("generate -n 1", checkpoint("llama"))
            .arg("--batch")
            .arg(file.path())
            .output()?;
        prop_assert!(matches!(output.status.code(), Some(0 | 1)), "{:?}", output.status);
        let records = String::from_utf8(output.stdout)?;
        let records: Vec<Value> =
            records.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        prop_assert!(
            records.iter().all(|record| record["text"].is_string() != record["error"].is_string())
        );
        let mut numbers =
            Vec::from_iter(records.iter().filter_map(|record| record["line"].as_u64()));
        numbers.dedup();
        prop_assert_eq!(numbers, Vec::from_iter(1..=300));
        Ok(())
    });
}

#[test]
fn any_safetensors_header_loads_or_is_called_invalid() {
    let model = copy_of("llama");
    let path = model.path().join("model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header: Value = serde_json::from_slice(header).unwrap();
    let names = Vec::from_iter(header.as_object().unwrap().keys().cloned());
    let edges = json!([
        "F64",
        "I16",
        "F4",
        "BOOL",
        [],
        [0],
        [64, 1],
        [1_u64 << 32, 0],
        [u64::MAX, 2],
        [0, 0],
        [8, 0]
    ]);
    let value = prop_oneof![3 => select(edges.as_array().unwrap().clone()), 1 => arbitrary::json()];
    let change = (select(names), select(&["dtype", "shape", "data_offsets", "a"][..]), value);
    check(200, change, |(name, key, value)| {
        let mut header = header.clone();
        header[name][key] = value;
        let header = header.to_string().into_bytes();
        fs::write(&path, [&(header.len() as u64).to_le_bytes(), &header[..], data].concat())?;
        if let Err(error) = Loader::new(model.path()).load() {
            prop_assert_eq!(error.kind(), ErrorKind::InvalidModel, "{}", error);
        }
        Ok(())
    });
}
