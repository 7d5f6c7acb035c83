//! `mlxcel inspect` and `mlxcel bench`.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

#[test]
fn inspect_needs_only_the_config() {
    let folder = TempDir::new().unwrap();
    fs::copy(checkpoint("llama/config.json"), folder.path().join("config.json")).unwrap();
    let report = mlxcel("inspect --dtype bf16", folder.path()).json();
    // Embedding and head; two layers of attention, MLP and norms; the final norm.
    let parameters = 2 * 320 * 64 + 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 128 + 2 * 64) + 64;
    assert_eq!(
        (&report["parameters"], &report["weight_bytes"]),
        (&json!(parameters), &json!(2 * parameters))
    );
    assert_eq!(report["cache_bytes_per_token"], 2 * 2 * 32 * 2);
    assert_eq!((&report["context_length"], &report["fits"]), (&json!(1024), &json!(true)));

    for key in ["vocab_size", "hidden_size"] {
        set_field(&folder, "config.json", key, 1 << 22);
    }
    set_field(&folder, "config.json", "head_dim", 64);
    assert_eq!(mlxcel("inspect", folder.path()).json()["fits"], false);
}

#[test]
fn inspect_counts_packed_weights_singly_and_windows_once() {
    let [dense, packed] =
        ["llama", "llama-mlx4"].map(|name| mlxcel("inspect", checkpoint(name)).json());
    assert_eq!(dense["parameters"], packed["parameters"]);
    assert_eq!(packed["quantization"], "4-bit affine, group 32; 8-bit affine, group 32");
    let sliding = mlxcel("inspect", checkpoint("mistral")).json();
    assert_eq!(
        sliding["cache_bytes_at_full_context"],
        8 * sliding["cache_bytes_per_token"].as_u64().unwrap()
    );
}

#[test]
fn bench_reports_the_median_of_its_runs() {
    let report = mlxcel(
        "bench --prompt-tokens 200 --generation-tokens 4 --num-trials 3 --compare-full-logits",
        checkpoint("llama"),
    )
    .json();
    for figure in ["/prefill_tps", "/decode_tps", "/peak_memory_bytes", "/full_logits/prefill_tps"]
    {
        let mut runs: Vec<f64> = report["runs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|run| run.pointer(figure).unwrap().as_f64().unwrap())
            .collect();
        runs.sort_by(f64::total_cmp);
        assert_eq!(
            (runs.len(), report.pointer(figure).unwrap().as_f64()),
            (3, Some(runs[1])),
            "{figure}"
        );
    }
    assert!(
        report["peak_rss_bytes"].as_u64() > Some(1 << 20) && report["machine"]["mlx"].is_string()
    );
    mlxcel("bench --prompt-tokens 1000", checkpoint("llama")).fails(1, "context of 1024");
    mlxcel("bench --num-trials 0", checkpoint("llama")).fails(1, "one trial");
}

#[test]
fn bench_decodes_plainly_unless_asked() {
    let accepted = |flags: &str| {
        let words =
            format!("bench --prompt-tokens 9 --generation-tokens 300 --num-trials 1 {flags}");
        mlxcel(&words, checkpoint("llama")).json()["accepted_tokens"].as_u64().unwrap()
    };
    // A random model soon repeats itself.
    assert!(accepted("") == 0 && accepted("--speculation") > 0);
}

#[test]
fn bench_runs_batches_and_needs_no_tokenizer() {
    let copy = copy_of("llama");
    fs::remove_file(copy.path().join("tokenizer.json")).unwrap();
    let [one, eight] = [1, 8].map(|size| {
        mlxcel(
            &format!(
                "bench --prompt-tokens 9 --generation-tokens 4 --num-trials 1 --batch-size {size}"
            ),
            copy.path(),
        )
        .json()
    });
    assert!(
        eight["decode_tps"].as_f64() > Some(0.0)
            && eight["peak_memory_bytes"].as_u64() > one["peak_memory_bytes"].as_u64()
    );
}

#[test]
fn perplexity_is_that_of_the_prompts_scores_in_each_window() {
    let (text, model) = ("A few words to score.", checkpoint("llama"));
    let scores = |text: &str| {
        floats(
            &mlxcel("generate -n 0 --ignore-chat-template --prompt-logprobs", &model)
                .args(["-p", text])
                .json()["prompt_logprobs"],
        )
    };
    for (flags, scores) in [
        ("", scores(text)),
        ("--sequence-length 13", [scores(&text[..12]), scores(&text[12..])].concat()),
    ] {
        let report =
            mlxcel(&format!("perplexity {flags}"), &model).arg(file_with(text).path()).json();
        let expected = (-scores.iter().sum::<f64>() / scores.len() as f64).exp();
        assert!(
            report["tokens"] == scores.len()
                && (report["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-5,
            "{report}"
        );
    }
    mlxcel("perplexity", &model).arg(file_with("").path()).fails(1, "no token to score");
}
