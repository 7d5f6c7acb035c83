//! Downloads, and the cache that they go to.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::json;

use crate::support::hub_mock::*;
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";
const GENERATE: &str = "generate -p hello -n 4 -m test/model";
const CUT: Fault = Fault::Cuts { states_length: true };

fn answer_of(name: &str) -> String {
    mlxcel("generate -p hello -n 4", checkpoint(name)).stdout_text()
}

fn offline(hub: &Hub) -> Command {
    let mut command = hub.mlxcel(GENERATE);
    command.env("HF_HUB_OFFLINE", "1");
    command
}

/// It gives up after three seconds without progress.
fn impatient(hub: &Hub, words: &str) -> Command {
    let mut command = hub.mlxcel(words);
    command.env("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    command
}

#[test]
fn a_sharded_model_downloads_once_and_then_works_offline() {
    let hub = Hub::serving(files_of("llama-mlxbits"));
    let expected = answer_of("llama-mlxbits");
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), expected);
    let shard = format!("snapshots/{}/model-00002-of-00002.safetensors", commit(0));
    assert!(hub.repository().join(shard).is_file());
    let downloads = hub.state().gets.len();
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), expected);
    assert_eq!(offline(&hub).stdout_text(), expected);
    hub.state().is_down = true;
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), expected);
    assert_eq!(hub.mlxcel("generate -p hello -n 4 -m Model").stdout_text(), expected);
    assert_eq!(hub.state().gets.len(), downloads);
}

#[test]
fn shards_are_found_although_the_index_names_others() {
    let mut files = files_of("llama-mlxbits");
    let stale = json!({"weight_map": {"lm_head.weight": "model-00001-of-00005.safetensors"}});
    files.insert("model.safetensors.index.json".into(), stale.to_string().into());
    let hub = Hub::serving(files);
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama-mlxbits"));
    assert_eq!(offline(&hub).stdout_text(), answer_of("llama-mlxbits"));
}

#[test]
fn a_broken_download_goes_on_at_its_byte() {
    let size = files_of("llama")[WEIGHTS].len();
    for fault in [CUT, Fault::Cuts { states_length: false }, Fault::Stalls] {
        let hub = Hub::serving(files_of("llama"));
        hub.plan(WEIGHTS, [fault]);
        assert_eq!(impatient(&hub, GENERATE).stdout_text(), answer_of("llama"));
        let starts = Vec::from_iter(hub.gets_of(WEIGHTS).iter().map(|get| get.from));
        assert_eq!(starts, [0, size / 2], "{fault:?}");
    }
    let hub = Hub::serving(files_of("llama"));
    hub.plan(WEIGHTS, [CUT, Fault::IgnoresRange]);
    hub.plan("config.json", [CUT, Fault::Garbles]);
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
}

#[test]
fn the_next_run_goes_on_where_one_gave_up() {
    let hub = Hub::serving(files_of("llama"));
    hub.plan(WEIGHTS, [CUT, Fault::Busy(Some(3600))]);
    hub.mlxcel(GENERATE).fails(1, "try again in 3600 s");
    offline(&hub).fails(1, "not wholly in the cache");
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
    assert_eq!(hub.gets_of(WEIGHTS)[2].from, files_of("llama")[WEIGHTS].len() / 2);
}

#[test]
fn a_retry_waits_as_long_as_it_is_asked_to() {
    let hub = Hub::serving(files_of("llama"));
    hub.plan("config.json", [Fault::Busy(Some(1))]);
    hub.mlxcel("inspect test/model").stdout_text();
    let gets = hub.gets_of("config.json");
    assert!(gets[1].time - gets[0].time >= Duration::from_secs(1));
}

#[test]
fn what_is_not_the_file_is_never_kept() {
    for (file, fault, message) in [
        ("chat_template.jinja", Fault::Busy(None), "status 503"),
        ("tokenizer_config.json", Fault::Garbles, "hash"),
        (WEIGHTS, Fault::Garbles, "hash"),
    ] {
        let files = files_of("llama");
        let blob = etag(file, &files[file]);
        let hub = Hub::serving(files);
        hub.plan(file, [fault; 100]);
        impatient(&hub, GENERATE).fails(1, message);
        assert!(!hub.repository().join("blobs").join(blob).exists());
        offline(&hub).fails(1, "not wholly in the cache");
        hub.plan(file, []);
        assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
    }
}

#[test]
fn a_new_commit_replaces_the_cached_one_only_when_it_is_whole() {
    let hub = Hub::serving(files_of("llama"));
    hub.mlxcel(GENERATE).stdout_text();
    hub.state().commits.push(files_of("qwen2"));
    assert_ne!(answer_of("llama"), answer_of("qwen2"));
    for file in ["config.json", WEIGHTS] {
        hub.plan(file, [Fault::Busy(Some(3600))]);
        hub.mlxcel("models pull test/model").fails(1, "status 503");
        assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
    }
    assert_eq!(offline(&hub).stdout_text(), answer_of("llama"));
    assert_eq!(fs::read_to_string(hub.repository().join("refs/main")).unwrap(), commit(0));
    // As Python, or the first release, would have left it.
    fs::write(hub.repository().join("refs/main"), commit(1)).unwrap();
    assert_eq!(offline(&hub).stdout_text(), answer_of("llama"));
    hub.plan(WEIGHTS, [Fault::Busy(Some(3600))]);
    let output = hub.mlxcel(GENERATE).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), answer_of("llama"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning: using the cached copy"));

    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("qwen2"));
    assert_eq!(offline(&hub).stdout_text(), answer_of("qwen2"));
}

#[test]
fn a_commit_that_keeps_the_config_is_fetched_and_older_ones_can_be_named() {
    let hub = Hub::serving(files_of("llama"));
    let prompt = |name: &str| hub.mlxcel(&format!("tokenize -p hi -m {name}"));
    let old = prompt("test/model").json()["prompt"].take();
    let mut files = files_of("llama");
    files.insert("chat_template.jinja".into(), "new".into());
    hub.state().commits.push(files);
    hub.mlxcel("models pull test/model").stdout_text();
    assert_eq!(prompt("test/model").json()["prompt"], "new");
    assert_eq!(hub.gets_of("tokenizer.json").len(), 1);
    prompt("test/model@v7").fails(1, "no branch, tag or commit `v7`");
    for is_down in [false, true] {
        hub.state().is_down = is_down;
        assert_eq!(prompt("test/model@v0").json()["prompt"], old);
        assert_eq!(prompt(&format!("test/model@{}", commit(0))).json()["prompt"], old);
        assert_eq!(prompt("https://huggingface.co/test/model/tree/v0").json()["prompt"], old);
        assert_eq!(prompt("test/model").json()["prompt"], "new");
    }
}

#[test]
fn a_branch_that_moves_during_a_download_does_not_mix_commits() {
    let hub = Hub::serving(files_of("llama"));
    hub.plan("tokenizer.json", [Fault::Moves]);
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
}

#[test]
fn first_runs_at_once_share_one_download() {
    let hub = Hub::serving(files_of("llama"));
    let start =
        |_| hub.mlxcel(GENERATE).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    for run in Vec::from_iter((0..8).map(start)) {
        assert_eq!(
            String::from_utf8(run.wait_with_output().unwrap().stdout).unwrap(),
            answer_of("llama")
        );
    }
    assert_eq!(hub.gets_of(WEIGHTS).len(), 1);
}

#[test]
fn each_command_fetches_only_what_it_needs() {
    let mut files = files_of("llama");
    files.insert("additional_chat_templates/tool_use.jinja".into(), "for tools".into());
    let hub = Hub::serving(files);
    hub.mlxcel("inspect test/model").stdout_text();
    assert_eq!(hub.state().gets.len(), 1);
    hub.mlxcel("tokenize test/model hello").stdout_text();
    assert_eq!(hub.gets_of("additional_chat_templates/tool_use.jinja").len(), 1);
    assert!(hub.gets_of(WEIGHTS).is_empty());
}

#[test]
fn refusals_name_their_remedy() {
    let hub = Hub::serving(files_of("llama"));
    hub.mlxcel("inspect tset/model").fails(1, "check the spelling");
    hub.mlxcel("inspect llama3.2:1b").fails(1, "mlx-community/");
    hub.mlxcel(GENERATE).env("HF_ENDPOINT", "mirror").fails(1, "HF_ENDPOINT");
    hub.mlxcel(GENERATE).env("HF_TOKEN", "a\nb").fails(1, "HF_TOKEN holds characters");
    hub.state().is_down = true;
    hub.mlxcel(GENERATE).fails(1, "check the network");
    assert!(!hub.home.path().join("hub").exists());
}

#[test]
fn variables_mean_what_they_do_in_python() {
    let hub = Hub::serving(files_of("llama"));
    hub.state().wants_token = true;
    hub.mlxcel(GENERATE).fails(1, "HF_TOKEN");
    fs::write(hub.home.path().join("token"), "secret\n").unwrap();
    hub.mlxcel(GENERATE).env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "on").fails(1, "HF_TOKEN");
    hub.mlxcel(GENERATE)
        .env("TRANSFORMERS_OFFLINE", "True")
        .fails(1, "TRANSFORMERS_OFFLINE is set");
    hub.mlxcel(GENERATE).env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0").stdout_text();
    assert!(!hub.state().has_token_reached_storage);

    let mut pull = hub.mlxcel("models pull test/model");
    pull.env("HOME", hub.home.path())
        .env("HF_HOME", "~/$PART")
        .env("PART", "x")
        .env("HF_TOKEN", "secret");
    assert!(Path::new(pull.stdout_text().trim()).starts_with(hub.home.path().join("x/hub")));
}

#[test]
fn a_cache_as_the_first_release_wrote_it_loads_with_no_request() {
    let hub = Hub::serving(files_of("llama"));
    let snapshot = hub.repository().join("snapshots").join(commit(0));
    for folder in [snapshot.clone(), hub.repository().join("blobs"), hub.repository().join("refs")]
    {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(hub.repository().join("refs/main"), commit(0)).unwrap();
    for (file, bytes) in files_of("llama") {
        let blob = format!("blobs/{}", etag(&file, &bytes));
        fs::write(hub.repository().join(&blob), bytes).unwrap();
        symlink(format!("../../{blob}"), snapshot.join(file)).unwrap();
    }
    assert_eq!(offline(&hub).stdout_text(), answer_of("llama"));
    assert_eq!(hub.mlxcel(GENERATE).stdout_text(), answer_of("llama"));
    assert_eq!(hub.state().requests, 0);
}

#[test]
fn models_are_pulled_listed_and_removed() {
    let hub = Hub::serving(files_of("llava"));
    assert_eq!(hub.mlxcel("models list").json(), json!([]));
    let folder = hub.mlxcel("models pull test/whole").stdout_text();
    assert!(Path::new(folder.trim()).join("processor_config.json").exists());
    for name in ["test/config", "test/other"] {
        hub.mlxcel(&format!("inspect {name}")).stdout_text();
    }
    let listed = hub.mlxcel("models ls").stdout_text();
    let rows = Vec::from_iter(
        listed.lines().map(|row| (row.split(' ').next().unwrap(), row.ends_with("no weights"))),
    );
    assert_eq!(rows, [("test/config", true), ("test/other", true), ("test/whole", false)]);

    hub.mlxcel("models rm ../..").fails(1, "not in the download cache");
    hub.mlxcel("models rm test/whole other").stdout_text();
    assert!(!Path::new(folder.trim()).exists());
    let left = hub.mlxcel("models list").json();
    assert_eq!((&left[0]["id"], &left[1]), (&json!("test/config"), &json!(null)));
    assert_eq!(left[0]["bytes"], files_of("llava")["config.json"].len());
}

#[test]
fn a_blob_that_repositories_share_is_freed_with_the_last_of_them() {
    let hub = Hub::serving(Files::new());
    let cache = hub.home.path().join("hub");
    let shared = format!("blobs/ab/{}", "ab".repeat(32));
    fs::create_dir_all(cache.join("blobs/ab")).unwrap();
    fs::write(cache.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    fs::write(cache.join(&shared), [0; 5000]).unwrap();
    for name in ["one", "two"] {
        let blobs = cache.join(format!("models--test--{name}/blobs"));
        fs::create_dir_all(&blobs).unwrap();
        symlink(format!("../../{shared}"), blobs.join("cd")).unwrap();
    }
    for (name, freed, remains) in [("one", "0 B", true), ("two", "5.00 kB", false)] {
        let notes = hub.mlxcel(&format!("models rm test/{name}")).output().unwrap().stderr;
        assert_eq!(
            String::from_utf8(notes).unwrap(),
            format!("removed test/{name}, which freed {freed}\n")
        );
        assert_eq!(cache.join(&shared).exists(), remains);
    }
}

#[test]
fn weights_that_the_disk_cannot_hold_are_refused_before_any_is_downloaded() {
    // Each of the two shards would fit alone.
    for (name, tenths_of_the_disk) in [("llama", 15), ("llama-mlxbits", 7)] {
        let hub = Hub::serving(files_of(name));
        let disk = rustix::fs::statvfs(hub.home.path()).unwrap();
        hub.state().stated_size = Some(disk.f_bavail * disk.f_frsize / 10 * tenths_of_the_disk);
        hub.mlxcel(GENERATE).fails(1, "more on the disk of");
        assert!(hub.state().gets.iter().all(|get| !get.file.ends_with(".safetensors")));
    }
}
