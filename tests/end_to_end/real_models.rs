//! Real checkpoints against transformers. They are downloaded, so these tests run only on request.

use crate::support::*;

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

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
