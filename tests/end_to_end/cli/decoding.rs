//! Diffusion, speculation, schemas and cache quantisation, from the command line.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn diffusion_stops_at_a_stop_string_and_has_a_budget_of_256() {
    let generate = |flags: &str| {
        mlxcel(
            &format!("generate -p x --ignore-eos --steps-per-block 2 {flags}"),
            checkpoint("illada"),
        )
    };
    let whole = generate("").json();
    assert_eq!(
        (whole["token_ids"].as_array().unwrap().len(), &whole["finish_reason"]),
        (256, &json!("length"))
    );
    let text = whole["text"].as_str().unwrap();
    assert_eq!(generate("").stdout_text(), format!("{text}\n"));
    let stop = text.chars().skip(5).find(char::is_ascii_alphabetic).unwrap();
    let cut = generate(&format!("--stop {stop}")).json();
    assert_eq!(
        (&cut["text"], &cut["finish_reason"]),
        (&json!(text.split(stop).next()), &json!("stop"))
    );
}

#[test]
fn what_diffusion_cannot_do_is_refused() {
    for (flags, message) in [
        ("--block-length 0", "block length is 0"),
        ("--block-length 8 --steps-per-block 9", "from 1 to the block length of 8"),
        ("--steps-per-block 0", "steps per block are 0"),
        ("--end-think-boost -1", "boost is -1"),
        ("--end-think-power NaN", "power is NaN"),
        ("--guidance -1", "guidance is -1"),
        ("--threshold 2", "threshold is 2"),
        ("--temp 1 --top-p 0.5", "cannot honour top-p"),
        ("--repetition-penalty 1.1", "cannot honour repetition-penalty"),
        ("--json --logprobs", "cannot honour logprobs"),
        ("--prompt-lookup", "cannot honour speculative decoding"),
        ("--prefill-step-size 4", "cannot honour a prefill step size"),
        ("--kv-bits 8", "keeps no cache"),
    ] {
        mlxcel(&format!("generate -p x {flags}"), checkpoint("llada")).fails(1, message);
    }
    mlxcel("generate -p x --block-length 8", checkpoint("llama")).fails(1, "diffusion models only");

    let copy = copy_of("illada");
    let tokenizer = fs::read_to_string(copy.path().join("tokenizer.json")).unwrap();
    fs::write(copy.path().join("tokenizer.json"), tokenizer.replace("<[MASK]>", "<other>"))
        .unwrap();
    mlxcel("generate -p x", copy.path()).fails(1, "no mask token <[MASK]>");
}

#[test]
fn the_boost_ends_the_thinking_of_both_kinds_of_model() {
    for name in ["qwen3", "llada"] {
        let text = |flags: &str| {
            mlxcel(&format!("generate -p x -n 32 --ignore-eos {flags}"), checkpoint(name))
                .stdout_text()
        };
        assert_eq!(
            [text(""), text("--end-think-boost 1000")].map(|text| text.matches("</think>").count()),
            [0, 1],
            "{name}"
        );
    }
}

#[test]
fn speculation_changes_no_token_and_refuses_what_it_cannot_do() {
    let generate = |name: &str, flags: &str| {
        mlxcel(
            &format!("generate --dtype f32 -p abababab -n 30 --temp 0.7 --seed 1 {flags}"),
            checkpoint(name),
        )
    };
    let expected = generate("llama", "--no-speculation").json()["token_ids"].take();
    assert_eq!(generate("llama", "").json()["token_ids"], expected);
    assert_eq!(
        generate("llama", "--prompt-lookup --num-draft-tokens 2").json()["token_ids"],
        expected
    );
    assert_eq!(
        generate("llama", "").arg("--draft-model").arg(checkpoint("llama-mlx4")).json()["token_ids"],
        expected
    );

    let recurrent =
        generate("qwen3_5", "").arg("--draft-model").arg(checkpoint("qwen3_5-mlx4")).json();
    assert_eq!(recurrent["token_ids"], generate("qwen3_5", "--no-speculation").json()["token_ids"]);

    generate("llama", "--prompt-lookup --num-draft-tokens 0").fails(1, "from 1 to 64");
    for flag in ["--num-draft-tokens 2", "--prompt-lookup", "--mtp", "--draft-model x"] {
        generate("llama", &format!("--no-speculation {flag}")).fails(2, "cannot be used with");
    }
    let stranger = copy_of("llama");
    let tokenizer = fs::read_to_string(stranger.path().join("tokenizer.json")).unwrap();
    fs::write(stranger.path().join("tokenizer.json"), tokenizer.replace("<image>", "<other>"))
        .unwrap();
    generate("llama", "").arg("--draft-model").arg(stranger.path()).fails(1, "vocabulary differs");
}

#[test]
fn draft_tokens_are_counted_and_a_useless_draft_makes_few() {
    let generate = |draft: &str| {
        let words = "generate --dtype f32 -p x -n 201 --ignore-eos --temp 0.05 --seed 1 --frequency-penalty 2";
        let words = format!("{words} --num-draft-tokens 3");
        mlxcel(&words, checkpoint("llama")).arg("--draft-model").arg(checkpoint(draft)).json()
    };
    let [twin, stranger] = ["llama", "mistral"].map(generate);
    // After the first token, each pass accepts three draft tokens and adds a token.
    assert_eq!([&twin["draft_tokens"], &twin["accepted_tokens"]], [150, 150]);
    assert_eq!(stranger["token_ids"], twin["token_ids"]);
    assert!((3..20).contains(&stranger["draft_tokens"].as_u64().unwrap()), "{stranger}");
}

#[test]
fn prediction_layers_and_assistants_draft_and_change_no_token() {
    let assistant = checkpoint("../predictions/gemma4_text-assistant");
    let generate = |name: &str, flags: &str| {
        mlxcel(
            &format!("generate --dtype f32 -p abab -n 20 --ignore-eos {flags}"),
            checkpoint(name),
        )
    };
    let image = format!("--image {}", checkpoint("../cat.png").display());
    let assisted = format!("--draft-model {}", assistant.display());
    for (name, drafter, flags) in [
        ("qwen3_5-other", "--mtp", &image[..]),
        ("qwen3_5_moe-other", "--mtp", "--kv-bits 8"),
        ("qwen3_next-other", "--mtp", "--temp 1 --seed 1"),
        ("gemma4_text", &assisted, "--kv-bits 8"),
        ("gemma4", &assisted.replace("gemma4_text", "gemma4"), &image),
    ] {
        let speculative = generate(name, &format!("{flags} {drafter} --num-draft-tokens 3")).json();
        let plain = generate(name, &format!("{flags} --no-speculation")).json();
        assert_eq!(speculative["token_ids"], plain["token_ids"], "{name}");
        assert!(speculative["draft_tokens"].as_u64().unwrap() >= 3, "{name}");
    }

    generate("llama", "--mtp").fails(1, "`llama` has no prediction layers");
    generate("qwen3_5-mlx4", "--mtp").fails(1, "mlx-lm and mlx-vlm drop them");
    generate("qwen3_5-other", "--mtp --prompt-lookup").fails(2, "cannot be used with");
    generate("llama", &assisted).fails(1, "made for another model: that is a `llama`");
    generate("gemma4_text-moe", &assisted).fails(1, "hidden size of 64, and the model has 32");
    mlxcel("generate -p x", &assistant).fails(1, "pass it as that model's --draft-model");
}

#[test]
fn speculation_changes_no_token_under_a_schema() {
    let item = json!({"enum": ["abab", "abba", 1212]});
    let schema = json!({"type": "array", "items": item, "minItems": 6, "maxItems": 8}).to_string();
    for (name, draft) in [("llama", "mistral"), ("qwen3_next", "qwen3_next-mlx4")] {
        for flags in ["--temp 0", "--temp 1 --seed 1", "--temp 1 --seed 2"] {
            let generate = || {
                let words = format!("generate --dtype f32 -p x {flags}");
                let mut command = mlxcel(&words, checkpoint(name));
                command.arg("--json-schema").arg(&schema);
                command
            };
            let plain = generate().arg("--no-speculation").json();
            assert_eq!(plain["finish_reason"], "stop");
            let drafted = generate().arg("--draft-model").arg(checkpoint(draft)).json();
            for speculative in
                [generate().json(), generate().arg("--num-draft-tokens=8").json(), drafted]
            {
                assert_eq!(speculative["token_ids"], plain["token_ids"], "{name} {flags}");
            }
        }
    }
}

#[test]
fn even_a_random_model_follows_a_schema() {
    let schema = json!({
        "type": "object", "required": ["name", "age"], "additionalProperties": false,
        "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer",
        "minimum": 1, "maximum": 99}},
    });
    let file = file_with(format!("\u{feff}{schema:#}").replace('\n', "\r\n"));
    for seed in 0..5 {
        let answer = mlxcel(&format!("generate -p x --temp 1 --seed {seed}"), checkpoint("llama"))
            .arg("--json-schema")
            .arg(file.path())
            .json();
        let person: Value = serde_json::from_str(answer["text"].as_str().unwrap()).unwrap();
        assert!(
            person["name"].as_str().unwrap().chars().count() <= 5
                && (1..=99).contains(&person["age"].as_u64().unwrap())
        );
        assert_eq!(answer["finish_reason"], "stop");
    }
    for (schema, message) in [
        ("{", "is not JSON"),
        ("[]", "must be an object"),
        (r#"{"type": "wibble"}"#, "wibble"),
        (r#"{"$ref": "other.json"}"#, "cannot be used"),
    ] {
        mlxcel("generate -p x", checkpoint("llama"))
            .arg("--json-schema")
            .arg(file_with(schema).path())
            .fails(1, message);
    }
}

#[test]
fn kv_bits_shrink_the_cache_and_move_the_scores_a_little() {
    let score = |flags: &str| {
        mlxcel(
            &format!("generate --dtype f32 -n 0 -p hello --prompt-logprobs {flags}"),
            checkpoint("qwen3"),
        )
        .json()["prompt_logprobs"]
            .take()
    };
    assert_ne!(score("--kv-bits 8"), score(""));
    assert_close("8 bits", &score("--kv-bits 8"), &score(""), 0.1);
    let bytes = |flags: &str| {
        let report = mlxcel(&format!("inspect --dtype bf16 {flags}"), checkpoint("qwen3")).json();
        report["cache_bytes_per_token"].as_f64().unwrap()
    };
    assert_eq!(bytes("--kv-bits 4") / bytes(""), (4.0 + 2.0 * 16.0 / 32.0) / 16.0);
    mlxcel("generate -p x --kv-bits 5", checkpoint("qwen3")).fails(1, "4 or 8");
}
