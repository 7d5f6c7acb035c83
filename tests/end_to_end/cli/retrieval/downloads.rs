//! Retrieval models from the Hub.

use std::collections::BTreeSet;

use crate::support::hub_mock::*;
use crate::support::retrieval::*;
use crate::support::*;

const NEEDLESS: [&str; 4] =
    ["onnx/model.onnx", "pytorch_model.bin", "2_Dense/pytorch_model.bin", "README.md"];

fn hub() -> Hub {
    let mut files = files_below("gemma3_text");
    files.extend(NEEDLESS.map(|file| (file.into(), file.into())));
    Hub::serving(files)
}

fn fetched(hub: &Hub) -> BTreeSet<String> {
    hub.state().gets.iter().map(|get| get.file.clone()).collect()
}

#[test]
fn the_modules_download_too_and_then_work_offline() {
    let hub = hub();
    hub.mlxcel("models pull test/model").stdout_text();
    let mut needed = BTreeSet::from_iter(files_below("gemma3_text").into_keys());
    needed.remove("4_Normalize/config.json");
    assert_eq!(fetched(&hub), needed);
    assert_eq!(hub.mlxcel("models list").json()[0]["has_weights"], true);

    let case = case_of("gemma3_text");
    let mut offline = hub.direct(command_for(&case, "test/model", "--dtype f32"));
    assert_matches(&offline.env("HF_HUB_OFFLINE", "1").json(), &case, TOLERANCE);
}

#[test]
fn no_weights_download_to_inspect_or_to_be_refused() {
    let hub = hub();
    assert_eq!(hub.mlxcel("inspect -m test/model").json()["dimensions"], 24);
    hub.mlxcel("generate -p a -m test/model").fails(1, "`mlxcel embed`");
    hub.mlxcel("rerank -q a b -m test/model").fails(1, "`mlxcel embed`");
    assert!(fetched(&hub).iter().all(|file| file.ends_with(".json")));
    assert!(!fetched(&hub).contains("tokenizer.json"));
}

#[test]
fn a_module_without_safetensors_is_named() {
    let mut files = files_below("gemma3_text");
    files.remove("3_Dense/model.safetensors");
    Hub::serving(files).mlxcel("embed a -m test/model").fails(1, "no 3_Dense/model.safetensors");
}
