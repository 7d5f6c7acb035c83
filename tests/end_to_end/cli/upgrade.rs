//! What release 796924d stored still opens. `tests/references/make_stored.py` had its binary write these
//! files. Its half-finished batch is tested in `resume.rs`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn stored(name: &str) -> PathBuf {
    fixtures().join("stored-by-796924d").join(name)
}

/// Each has the `model`, its `flags` and `prompt`, and what the release answered.
fn answers() -> Vec<Value> {
    serde_json::from_value(read_json(stored("answers.json"))).unwrap()
}

fn generate(case: &Value, kernels: &str) -> Command {
    let text = |key: &str| case[key].as_str().unwrap();
    let mut command = mlxcel(text("flags"), fixtures().join(text("model")));
    command.args(["-p", text("prompt")]).env("MLXCEL_KERNELS", kernels);
    command
}

#[track_caller]
fn assert_answers_alike(case: &Value, got: &Value) {
    assert_eq!(got["token_ids"], case["token_ids"], "{}", case["model"]);
    assert_close(&case["model"], &got["logprobs"], &case["logprobs"], 1e-3);
}

#[test]
fn its_converted_checkpoint_gives_its_answer() {
    let case = &answers()[0];
    assert_eq!(case["model"], "stored-by-796924d/converted");
    for kernels in ["auto", "mlx"] {
        assert_answers_alike(case, &generate(case, kernels).json());
    }
}

/// The device is a part of a prefix's key, and these were stored on a CPU.
#[cfg(target_os = "linux")]
#[test]
fn its_prefix_cache_spares_the_prefill_for_each_kind_of_state() {
    for case in answers() {
        let folder = copy_of(stored("prefixes"));
        let got = generate(&case, "mlx").arg("--prefix-cache-dir").arg(folder.path()).json();
        assert!(case["cached_tokens"].as_u64() > Some(0));
        assert_eq!(got["cached_tokens"], case["cached_tokens"], "{}", case["model"]);
        assert_answers_alike(&case, &got);
    }
}
