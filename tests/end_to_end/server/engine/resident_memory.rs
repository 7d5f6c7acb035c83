//! Under `--memory-limit`, the most that the process ever holds is within 200 MB of the limit.

#![cfg(target_os = "linux")]

use serde_json::{Value, json};
use tempfile::TempDir;

use super::real_sizes;
use crate::support::http::*;
use crate::support::*;

const ALLOWED_MB: u64 = 200;

/// Prompts that share no token, of about `length` tokens, whose answers end at different times.
fn requests(count: usize, length: usize, max_tokens: usize) -> Vec<Value> {
    let request = |number: usize| {
        let token = |place: usize| 54 + (number + length + place * place * 31) % 251;
        let prompt = Vec::from_iter((0..length + number % 2).map(token));
        json!({"prompt": prompt, "max_tokens": max_tokens + number % 3, "ignore_eos": true})
    };
    (0..count).map(request).collect()
}

fn samples(count: usize, length: usize) -> Vec<Value> {
    let sampled = |request| with(request, json!({"n": count, "temperature": 1, "seed": 1}));
    requests(1, length, 2).into_iter().map(sampled).collect()
}

/// The requests of a wave are sent together. `DISK` in `flags` stands for a new folder.
fn check(model: &TempDir, limit_mb: u64, flags: &str, waves: &[Vec<Value>]) {
    let peaks = ["auto", "mlx"].map(|kernels| {
        let folder = TempDir::new().unwrap();
        let disk = format!("--prefix-cache-dir {}", folder.path().display());
        let words = format!("serve --memory-limit {limit_mb}MB {}", flags.replace("DISK", &disk));
        let server = Server::start(mlxcel(&words, model.path()).env("MLXCEL_KERNELS", kernels));
        for wave in waves {
            let connections = Vec::from_iter(wave.iter().map(|body| server.open(TEXT, "", body)));
            for (body, connection) in wave.iter().zip(connections) {
                let wanted = body["max_tokens"].as_u64().unwrap() * body["n"].as_u64().unwrap_or(1);
                assert_eq!(Reply::read(connection).json()["usage"]["completion_tokens"], wanted);
            }
        }
        server.peak_mb()
    });
    println!("peaks of {peaks:?} MB under a limit of {limit_mb} MB");
    // A load that stays far below the limit would show nothing.
    assert!(peaks.iter().all(|peak| (limit_mb / 2..=limit_mb + ALLOWED_MB).contains(peak)));
}

#[test]
fn keys_and_values_of_many_short_requests() {
    check(&real_sizes::keys_and_values(), 400, "", &[requests(48, 36, 5)]);
}

#[test]
fn long_prompts_that_wait_for_the_disk() {
    check(&real_sizes::windows(), 200, "DISK", &[requests(3, 520, 2)]);
}

#[test]
fn chunks_that_end_together_and_wait_for_the_disk() {
    check(&real_sizes::chunks(), 300, "DISK", &[requests(40, 24, 4)]);
}

#[test]
fn quantised_keys_and_values_of_many_samples() {
    check(&real_sizes::keys_and_values(), 300, "--kv-bits 8", &[samples(64, 100)]);
}

#[test]
fn latents_in_many_small_prefixes_and_then_in_large_samples() {
    let waves = [requests(100, 5, 1), requests(32, 20, 2), requests(32, 22, 2), samples(30, 100)];
    check(&real_sizes::latents(), 400, "--prefix-cache-size 380MB", &waves);
}

#[test]
fn the_gated_delta_rule_with_many_short_requests() {
    check(&real_sizes::gated_delta(), 700, "", &[requests(20, 2, 2)]);
}

#[test]
fn the_gated_delta_rule_with_checkpoints_and_the_disk() {
    let waves = [requests(6, 14, 2), samples(10, 14), requests(1, 130, 1)];
    check(&real_sizes::gated_delta(), 300, "DISK --prefix-cache-size 250MB", &waves);
}

#[test]
fn mamba_with_short_and_long_prompts() {
    check(&real_sizes::mamba(), 300, "", &[requests(30, 1, 2), requests(1, 80, 1)]);
}

#[test]
fn mamba2_with_a_draft_that_is_often_wrong() {
    let draft = real_sizes::short_convolutions();
    let flags = format!("--draft-model {}", draft.path().display());
    check(&real_sizes::mamba2(), 500, &flags, &[requests(6, 2, 4)]);
}

#[test]
fn short_convolutions_with_many_short_requests() {
    check(&real_sizes::short_convolutions(), 400, "", &[requests(32, 2, 2)]);
}

#[test]
fn weights_count_as_their_files_have_them_whatever_the_config_says() {
    // Its 60 MB would be about half of that in this type.
    let model = real_sizes::mamba();
    set_field(&model, "config.json", "dtype", "bfloat16");
    mlxcel("generate -p a -n 1 --memory-limit 55MB", model.path()).fails(1, "the memory limit is");
}

/// Only state this large is worth moving out of the stacks that others have left.
#[test]
#[cfg(target_arch = "x86_64")]
fn sequences_keep_their_own_recurrent_state_as_others_leave_their_batch() {
    let model = real_sizes::gated_delta();
    let folder = TempDir::new().unwrap();
    let scores = |flags: &str| {
        let server = Server::start(&mut mlxcel(&format!("serve {flags}"), model.path()));
        let scored = |body| with(body, json!({"logprobs": 1, "temperature": 1, "seed": 1}));
        let bodies = requests(6, 12, 3).into_iter().map(scored);
        let connections = Vec::from_iter(bodies.map(|body| server.open(TEXT, "", body)));
        let scores = |connection| {
            floats(&Reply::read(connection).json()["choices"][0]["logprobs"]["token_logprobs"])
        };
        Vec::from_iter(connections.into_iter().flat_map(scores))
    };
    let alone = scores("--batch-size 1");
    assert_eq!(alone.len(), 24);
    assert_eq!(scores(""), alone);
    assert_eq!(scores(&format!("--prefix-cache-dir {}", folder.path().display())), alone);
    assert_eq!(scores(&format!("--draft-model {}", model.path().display())), alone);
}

mod real_models {
    use super::*;

    /// Its tied head takes 206 of its 705 MB.
    #[test]
    #[ignore = "downloads 700 MB"]
    fn a_large_head_is_laid_out_before_the_layers_fill_the_limit() {
        bare_mlxcel().args(["models", "pull", GRANITE]).stdout_text();
        let server = Server::start(&mut mlxcel("serve --memory-limit 750MB", GRANITE));
        server.send(TEXT, json!({"prompt": "Paris is", "max_tokens": 2})).json();
        assert!(server.peak_mb() <= 750 + ALLOWED_MB, "{}", server.peak_mb());
    }
}
