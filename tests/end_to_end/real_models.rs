//! Real checkpoints and real peers. These tests need downloads or Python, and run only on request.

use tempfile::TempDir;

use crate::convert::{PROMPT, convert, scores};
use crate::http::Server;
use crate::support::*;

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_gives_the_greedy_tokens_of_transformers() {
    for expected in read_json(fixtures().join("smollm2.json"))["answers"].as_array().unwrap() {
        let got = mlxcel("generate --dtype f32 -n 64", SMOLLM2)
            .args(["-p", expected["question"].as_str().unwrap()])
            .json();
        for key in ["prompt_token_ids", "token_ids", "text"] {
            assert_eq!(got[key], expected[key], "{key}");
        }
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_scores_a_page_as_transformers_does() {
    let expected =
        read_json(fixtures().join("smollm2.json"))["page_mean_logprob"].as_f64().unwrap();
    for (dtype, tolerance) in [("f32", 1e-4), ("auto", 0.01)] {
        let mut command = mlxcel(
            &format!("generate --dtype {dtype} -n 0 --ignore-chat-template --prompt-logprobs"),
            SMOLLM2,
        );
        let scores = floats(
            &command.arg("--prompt-file").arg(fixtures().join("page.txt")).json()["prompt_logprobs"],
        );
        let mean = scores.iter().sum::<f64>() / scores.len() as f64;
        assert!((mean - expected).abs() < tolerance, "{dtype}: {mean}, not {expected}");
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn rounding_activations_costs_smollm2_in_4_bits_under_1_percent_of_perplexity() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("model");
    convert("-q", SMOLLM2.as_ref(), &model);
    let [rounded, exact] = ["auto", "f32"].map(|dtype| {
        mlxcel(&format!("perplexity --dtype {dtype}"), &model)
            .arg(fixtures().join("page.txt"))
            .json()["perplexity"]
            .as_f64()
            .unwrap()
    });
    assert!((rounded / exact - 1.0).abs() < 0.01, "{rounded} against {exact}");
}

#[test]
#[ignore = "downloads 520 MB"]
fn smolvlm_gives_the_tokens_of_transformers_with_last_row_and_with_full_logits() {
    let answers = read_json(fixtures().join("smolvlm.json"));
    let ask = |flags: String| {
        mlxcel(&format!("generate --dtype f32 -n 32 {flags}"), SMOLVLM)
            .args(["-p", "What is this?", "--image"])
            .arg(fixtures().join("cat.png"))
            .json()
    };
    let limit = |answer: &serde_json::Value| format!("--max-image-tiles {}", answer["tiles"]);
    // Scoring the prompt sends every row of it through the head.
    for (flags, expected) in [
        (String::new(), &answers[0]),
        (limit(&answers[1]) + " --prompt-logprobs", &answers[1]),
        (limit(&answers[2]), &answers[2]),
    ] {
        let got = ask(flags);
        assert_eq!(
            (&got["prompt_token_ids"], &got["token_ids"]),
            (&expected["prompt_token_ids"], &expected["token_ids"])
        );
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn a_hub_model_loads_inside_an_async_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(
        runtime.block_on(async { mlxcel::Model::load(SMOLLM2) }).unwrap().context_length(),
        8192
    );
}

#[test]
#[ignore = "downloads 270 MB, and needs MLXCEL_PYTHON with openai"]
fn openais_client_drives_the_server() {
    let server = Server::start(&mut mlxcel("serve --dtype f32 --api-key secret", SMOLLM2));
    python("openai_client.py")
        .arg(format!("http://{}/v1", server.address))
        .arg(fixtures())
        .env("NO_PROXY", "127.0.0.1")
        .stdout_text();
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with mlx-lm"]
fn mlx_lm_computes_the_same_scores_from_our_conversions() {
    let folder = TempDir::new().unwrap();
    let quantised = [
        "llama",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "cohere2",
        "mixtral",
        "gemma3_text",
        "deepseek_v3",
        "nemotron_h",
    ]
    .map(|name| (name, "-q --q-group-size 32"));
    let others = [
        ("llama", "-q --q-bits 3"),
        ("llama", "-q --q-mode mxfp4"),
        ("llama", "-q --q-mode nvfp4"),
        ("llama", "--dtype float16"),
        ("mixtral-mlx4", "-d"),
    ];
    let targets = Vec::from_iter(quantised.into_iter().chain(others).map(|(name, flags)| {
        let target = folder.path().join(format!("{name}{flags}"));
        convert(flags, &checkpoint(name), &target);
        target
    }));
    let theirs = python("mlx_lm_scores.py").arg(PROMPT).args(&targets).stdout_text();
    assert_eq!(theirs.lines().count(), targets.len());
    for (target, line) in targets.iter().zip(theirs.lines()) {
        assert_close(target, &scores(target), &serde_json::from_str(line).unwrap(), 2e-3);
    }
}
