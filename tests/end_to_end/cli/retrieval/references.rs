//! Every layout against sentence-transformers.

use serde_json::{Value, json};

use crate::support::retrieval::*;
use crate::support::*;

#[test]
fn every_family_pooling_and_prompt_matches_with_both_kernels() {
    for case in cases().iter().filter(|case| case.get("folder").is_some()) {
        let model = variant(case["folder"].as_str().unwrap(), &case["files"]);
        for kernels in ["auto", "mlx"] {
            let mut command = command_for(case, &model, "--dtype f32");
            assert_matches(&command.env("MLXCEL_KERNELS", kernels).json(), case, TOLERANCE);
        }
    }
}

#[test]
fn so_does_each_text_in_a_pass_of_its_own() {
    for name in EMBEDDERS.into_iter().chain([RERANKER, JUDGE]) {
        let case = case_of(name);
        let run = |kernels: &str, flags: &str| {
            let mut command = command_for(&case, tiny(name), &format!("--dtype f32 {flags}"));
            command.env("MLXCEL_KERNELS", kernels).json()
        };
        assert_matches(&run("mlx", "--prefill-step-size 1"), &case, TOLERANCE);
        if cfg!(target_arch = "x86_64") {
            let [alone, together] = ["--prefill-step-size 1", ""].map(|flags| run("auto", flags));
            for key in ["embeddings", "scores"] {
                assert_eq!(alone[key], together[key], "{name}");
            }
        }
    }
}

fn cosine(one: &Value, other: &Value) -> f64 {
    let dot = |a, b| floats(a).iter().zip(floats(b)).map(|(a, b)| a * b).sum::<f64>();
    dot(one, other) / (dot(one, one) * dot(other, other)).sqrt()
}

#[test]
fn half_precision_points_the_same_way() {
    for name in EMBEDDERS {
        let case = case_of(name);
        for dtype in ["auto", "f16"] {
            // This family does not scale its scores, and transformers' own cosine in bf16 falls to
            // 0.9991. One bit more of error is four times as far from 1.
            let least =
                if (name, dtype) == ("embedding_gemma2_text", "auto") { 0.9964 } else { 0.998 };
            let mut command = command_for(&case, tiny(name), &format!("--dtype {dtype}"));
            let result = command.env("MLXCEL_KERNELS", "mlx").json();
            assert_ne!(result["embeddings"], case["embeddings"]);
            for text in 0..texts().len() {
                let cosine = cosine(&result["embeddings"][text], &case["embeddings"][text]);
                assert!(cosine > least, "{name} in {dtype}, text {text}: {cosine}");
            }
        }
    }
}

#[test]
fn tensors_may_have_the_names_that_other_tools_give_them() {
    let older = |name: String| {
        let name = name.replace("LayerNorm.weight", "LayerNorm.gamma");
        format!("bert.{}", name.replace("LayerNorm.bias", "LayerNorm.beta"))
    };
    let renames: [(&str, &dyn Fn(String) -> String); 2] =
        [("bert", &older), ("qwen3", &|name| format!("model.{name}"))];
    for (name, rename) in renames {
        let model = variant(name, &Value::Null);
        map_tensors(&model, |name, tensor| (rename(name), tensor));
        let case = case_of(name);
        assert_matches(&command_for(&case, &model, "--dtype f32").json(), &case, TOLERANCE);
    }
}

#[test]
fn embeddinggemma_2_is_published_within_a_model_that_has_towers() {
    let name = "embedding_gemma2_text";
    let text = read_json(tiny(name).join("config.json"));
    let files = json!({
        "config.json": {"model_type": "embedding_gemma2", "text_config": text},
        "sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}},
    });
    let (model, case) = (variant(name, &files), case_of(name));
    map_tensors(&model, |name, tensor| (format!("language_model.{name}"), tensor));
    edit_tensors(&model, |tensors| {
        let any = tensors["language_model.norm.weight"].clone();
        tensors.insert("vision_tower.norm.weight".into(), any);
    });
    assert_matches(&command_for(&case, &model, "--dtype f32").json(), &case, TOLERANCE);
}
