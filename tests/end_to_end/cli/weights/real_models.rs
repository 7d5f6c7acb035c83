//! Quantised models on real weights and in mlx-lm. These tests need downloads or Python, and run only on
//! request.

use std::path::Path;

use mlxcel::family::mlx_rs::Array;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::convert::{check_scores_in_mlx_lm, convert};
use crate::support::*;

#[test]
#[ignore = "downloads 270 MB"]
fn calibration_halves_what_smollm2_loses_even_with_a_quarter_of_the_text() {
    let folder = TempDir::new().unwrap();
    let [plain, calibrated] = ["-q", "-q --calibrate --calibration-tokens 4096"].map(|flags| {
        let model = folder.path().join(flags);
        convert(flags, SMOLLM2.as_ref(), &model);
        let mut command = mlxcel(&format!("perplexity --reference {SMOLLM2}"), &model);
        command.arg(fixtures().join("../../LICENSE")).json()["kl_divergence"].as_f64().unwrap()
    });
    assert!(calibrated < plain / 2.0, "{calibrated} against {plain}");
}

#[test]
#[ignore = "downloads 700 MB"]
fn a_calibrated_granite_calls_its_tools_and_ends_its_turns() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("model");
    convert("-q --calibrate", GRANITE.as_ref(), &model);
    let parameters =
        json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let tool = json!({"name": "get_weather", "description": "Gets the weather in a city.", "parameters": parameters});
    let answer = |question: &str, tools: Value| {
        let chat = json!({"messages": [{"role": "user", "content": question}], "tools": tools});
        let file = file_with(chat.to_string());
        let answer = mlxcel("generate -n 200", &model).arg("--messages").arg(file.path()).json();
        assert_eq!(answer["finish_reason"], "stop", "{answer}");
        answer["text"].as_str().unwrap().to_owned()
    };
    for city in ["Boston", "Lisbon", "Osaka"] {
        let text = answer(
            &format!("What is the weather in {city}?"),
            json!([{"type": "function", "function": tool}]),
        );
        let call = text
            .trim()
            .strip_prefix("<tool_call>")
            .and_then(|rest| rest.strip_suffix("</tool_call>"));
        let call: Value = serde_json::from_str(call.expect(&text)).unwrap();
        assert_eq!(call, json!({"name": "get_weather", "arguments": {"city": city}}));
    }
    assert!(answer("What is the capital of France?", Value::Null).contains("Paris"));
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with mlx-lm"]
fn mlx_lm_runs_calibrated_and_mixed_models_and_those_from_vendors() {
    const BRIEFLY: &str = "-q --q-group-size 32 --calibration-tokens 512";
    let folder = TempDir::new().unwrap();
    let families = [
        "llama",
        "gemma4",
        "granitemoe",
        "granitemoehybrid",
        "mixtral",
        "nemotron_h",
        "qwen3_next",
    ];
    let ways = ["--calibrate", "--target-bpw 6.2", "--calibrate --quant-predicate mixed_3_6"];
    // mlx-lm applies LongRoPE's long factors to short texts too, unlike transformers.
    let phi3 = copy_of("phi3");
    set_field(&phi3, "config.json", "rope_scaling", Value::Null);
    let sources = families.iter().map(checkpoint).chain([phi3.path().to_owned()]);
    let ours =
        sources.flat_map(|source| ways.map(|way| (source.clone(), format!("{BRIEFLY} {way}"))));
    let vendors = ["awq", "awq-gemv", "compressed", "gptq", "gptq-v2"]
        .map(|name| (fixtures().join("vendors").join(name), String::new()));
    let targets = Vec::from_iter(ours.chain(vendors).map(|(source, flags)| {
        let target =
            folder.path().join(format!("{}{flags}", source.file_name().unwrap().display()));
        convert(&flags, &source, &target);
        target
    }));
    check_scores_in_mlx_lm(&targets);
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with mlx-lm"]
fn mixed_recipes_write_the_tensors_that_mlx_lm_writes() {
    // Enough layers for both eighths, and for every third between them.
    let source = copy_of("llama");
    set_field(&source, "config.json", "num_hidden_layers", 18);
    edit_tensors(&source, |tensors| {
        let first =
            Vec::from_iter(tensors.clone().into_iter().filter(|(name, _)| name.contains(".0.")));
        for (layer, (name, tensor)) in
            (2..18).flat_map(|layer| first.iter().map(move |one| (layer, one)))
        {
            tensors.insert(name.replace(".0.", &format!(".{layer}.")), tensor.clone());
        }
    });
    let tensors = |model: &Path| Array::load_safetensors(model.join("model.safetensors")).unwrap();
    for recipe in ["mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6"] {
        let folder = TempDir::new().unwrap();
        let [ours, theirs] = ["ours", "theirs"].map(|name| folder.path().join(name));
        convert(&format!("-q --q-group-size 32 --quant-predicate {recipe}"), source.path(), &ours);
        python("mlx_lm_recipe.py").arg(recipe).args([source.path(), &theirs]).stdout_text();
        let (ours, theirs) = (tensors(&ours), tensors(&theirs));
        assert_eq!(ours.len(), theirs.len());
        for (name, tensor) in theirs {
            assert!(
                ours[&name].shape() == tensor.shape() && ours[&name].eq_values(&tensor).unwrap(),
                "{recipe} {name}"
            );
        }
    }
}

#[test]
#[ignore = "needs MLXCEL_PYTHON with mlx-lm"]
fn the_distance_from_a_reference_is_what_mlx_lm_computes() {
    let text = &std::fs::read_to_string(fixtures().join("page.txt")).unwrap()[..700];
    let folder = TempDir::new().unwrap();
    let (model, reference) = (folder.path().join("model"), checkpoint("llama"));
    convert("-q --q-bits 3", &reference, &model);
    let theirs = python("mlx_lm_distance.py").arg(text).args([&model, &reference]).stdout_text();
    for kernels in ["auto", "mlx"] {
        let mut command = mlxcel("perplexity --dtype f32", &model);
        let file = file_with(text);
        let ours = command
            .arg(file.path())
            .arg("--reference")
            .arg(&reference)
            .env("MLXCEL_KERNELS", kernels)
            .json();
        let ours = json!([ours["kl_divergence"], ours["top_token_agreement"]]);
        assert_close(kernels, &ours, &serde_json::from_str(&theirs).unwrap(), 1e-4);
    }
}
