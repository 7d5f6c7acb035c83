//! A cached model starts with no request to the Hub, and stays at its commit until it is pulled.

use std::fs;

use crate::support::hub_mock::*;
use crate::support::retrieval::files_below;
use crate::support::*;

const GENERATE: &str = "generate -p hello -n 4 -m test/model";

fn answer_of(name: &str) -> String {
    mlxcel("generate -p hello -n 4", checkpoint(name)).stdout_text()
}

fn serving(files: Files, is_simple_mirror: bool) -> Hub {
    let hub = Hub::serving(files);
    hub.state().is_simple_mirror = is_simple_mirror;
    hub
}

#[track_caller]
fn assert_no_request(hub: &Hub, words: &str) {
    assert_eq!(hub.requests_during(|| hub.mlxcel(words).stdout_text()), 0, "{words}");
}

#[test]
fn no_command_asks_the_hub_about_a_cached_model() {
    for is_simple_mirror in [false, true] {
        let hub = serving(files_of("llama"), is_simple_mirror);
        hub.mlxcel(&format!("{GENERATE} --draft-model test/draft")).stdout_text();
        let output = hub.home.path().join("converted");
        for words in [
            GENERATE,
            &format!("{GENERATE} --draft-model test/draft"),
            "generate model hello -n 1",
            "tokenize test/model hello",
            "inspect test/model",
            &format!("convert test/model --mlx-path {}", output.display()),
        ] {
            assert_no_request(&hub, words);
        }

        for name in ["gemma3_text", "bert"] {
            let hub = serving(files_below(name), is_simple_mirror);
            hub.mlxcel("embed test/model a").stdout_text();
            assert_no_request(&hub, "embed test/model a");
        }
    }
}

#[test]
fn a_model_stays_at_its_commit_until_it_is_pulled() {
    for is_simple_mirror in [false, true] {
        let hub = serving(files_of("llama"), is_simple_mirror);
        hub.mlxcel(GENERATE).stdout_text();
        hub.state().commits.push(files_of("qwen2"));
        assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
        assert!(hub.mlxcel("models pull test/model").stdout_text().trim().ends_with(&commit(1)));
        assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("qwen2"));
        assert_no_request(&hub, GENERATE);
    }
}

#[test]
fn a_pull_that_cannot_reach_the_hub_says_so() {
    let hub = Hub::serving(files_of("llama"));
    let folder = hub.mlxcel("models pull test/model").stdout_text();
    hub.state().is_down = true;
    let output = hub.mlxcel("models pull test/model").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), folder);
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot look for a newer commit"));
}

#[test]
fn each_revision_has_a_commit_of_its_own() {
    let hub = Hub::serving(files_of("llama"));
    hub.state().commits.push(files_of("qwen2"));
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("qwen2"));
    for revision in ["v0", &commit(0)] {
        let words = format!("{GENERATE}@{revision}");
        assert_eq!(hub.mlxcel(&words).stdout_text(), answer_of("llama"));
        assert_no_request(&hub, &words);
    }
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("qwen2"));
}

#[test]
fn a_part_of_a_model_is_completed_from_its_own_commit() {
    let hub = Hub::serving(files_of("llama"));
    hub.mlxcel("tokenize test/model hello").stdout_text();
    assert_no_request(&hub, "tokenize test/model hello");
    hub.state().commits.push(files_of("qwen2"));
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
    assert!(!hub.repository().join("snapshots").join(commit(1)).exists());

    // Another program may have fetched the weights and the vocabulary, and asked for no template.
    let template = hub.repository().join("snapshots").join(commit(0)).join("chat_template.jinja");
    fs::remove_file(&template).unwrap();
    hub.state().is_down = true;
    assert_eq!(hub.requests_during(|| hub.mlxcel(GENERATE).stdout_text()), 1);
    hub.state().is_down = false;
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
    assert_eq!(fs::read(template).unwrap(), files_of("llama")["chat_template.jinja"]);
    assert_no_request(&hub, GENERATE);
}

#[test]
fn a_commit_that_a_mirror_has_dropped_is_not_completed_from_another() {
    let hub = serving(files_of("llama"), true);
    hub.mlxcel("inspect test/model").stdout_text();
    hub.state().commits.push(files_of("qwen2"));
    hub.mlxcel(GENERATE).fails(1, "`mlxcel models pull test/model` fetches the newest");
    hub.mlxcel("models pull test/model").stdout_text();
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("qwen2"));
}
