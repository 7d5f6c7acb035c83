//! Drafters that become a part of their model: prediction layers, and DFlash.

use std::path::PathBuf;
use std::process::Command;

use mlxcel::family::mlx_rs::Array;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Each drafter with its target.
const PAIRS: [(&str, &str); 6] = [
    ("mtp", "qwen3_5-other"),
    ("mtp-moe-4bit", "qwen3_5_moe-other"),
    ("mtp-next", "qwen3_next-other"),
    ("dflash", "qwen3"),
    ("dflash-causal-8bit", "qwen3_5-other"),
    ("dflash2", "qwen3_5_moe-other"),
];

fn drafter(name: &str) -> PathBuf {
    fixtures().join("drafters").join(name)
}

fn generate(target: &str, flags: &str) -> Command {
    mlxcel(&format!("generate -p abcdefghijkl -n 24 --ignore-eos {flags}"), checkpoint(target))
}

fn drafted(target: &str, drafter: impl Into<PathBuf>, flags: &str) -> Command {
    let mut command = generate(target, &format!("--num-draft-tokens 8 {flags}"));
    command.arg("--draft-model").arg(drafter.into());
    command
}

#[test]
fn a_published_drafter_drafts_and_changes_no_token() {
    let image = format!("--image {}", checkpoint("../cat.png").display());
    let schema = r#"--json-schema {"enum":["abababababab","abbaabbaabba"]}"#;
    for (name, target) in PAIRS {
        let mut cases =
            vec![("auto", "--dtype f32 --temp 1 --seed 1"), ("mlx", "--dtype f32 --kv-bits 8")];
        // Only our kernels round a row alike in every pass.
        if cfg!(target_arch = "x86_64") {
            cases.push(("auto", "--dtype bf16"));
        }
        cases.push(("mlx", if target.starts_with("qwen3_5") { &image } else { schema }));
        for (kernels, flags) in cases {
            let flags = if flags.contains("--dtype") {
                flags.into()
            } else {
                format!("--dtype f32 {flags}")
            };
            let run = |mut command: Command| command.env("MLXCEL_KERNELS", kernels).json();
            let (plain, answer) =
                (run(generate(target, &flags)), run(drafted(target, drafter(name), &flags)));
            assert_eq!(answer["token_ids"], plain["token_ids"], "{name} {kernels} {flags}");
            assert!(answer["draft_tokens"].as_u64().unwrap() >= 3, "{name} {flags}");
        }
    }
}

#[test]
fn a_drafter_is_no_model_and_fits_only_its_own() {
    for (name, what) in [
        ("mtp", "a Qwen3.5 prediction layer"),
        ("dflash", "a DFlash drafter"),
        ("dflash2", "DFlash 2"),
    ] {
        mlxcel("generate -p x", drafter(name)).fails(1, what);
    }
    for (target, name, message) in [
        ("llama", "mtp", "`qwen3_5_mtp` drafter was made for another model: that is a `llama`"),
        ("qwen3_5_text", "mtp", "its hidden size is 32, and the model's is 64"),
        ("qwen3_5_moe-other", "mtp", "its head count is 2, and the model's is 4"),
        ("qwen3", "dflash2", "`dflash2` drafter was made for another model: its hidden size"),
        ("llada", "dflash", "decodes by diffusion"),
    ] {
        drafted(target, drafter(name), "").fails(1, message);
    }
    drafted("qwen3", drafter("dflash"), "--hosts 127.0.0.1:1,127.0.0.1:2")
        .fails(1, "DFlash as --draft-model cannot be used with --hosts");
    let with_taps = |taps: Value| json!({"mask_token_id": 5, "target_layer_ids": taps});
    for (key, value, message) in [
        ("num_target_layers", json!(40), "its layer count is 40, and the model's is 2"),
        ("block_size", json!(1), "no room for a draft token"),
        ("dflash_config", with_taps(json!([0, 2])), "some of the model's 2 layers"),
        ("dflash_config", with_taps(json!([])), "target_layer_ids must name"),
        ("dflash_config", json!({"mask_token_id": 320, "target_layer_ids": [0, 1]}), "vocabulary"),
        ("num_hidden_layers", json!(1), "2 entries for 1 layers"),
    ] {
        let copy = copy_of("../drafters/dflash");
        set_field(&copy, "config.json", key, value);
        drafted("qwen3", copy.path(), "").fails(1, message);
    }
}

#[test]
fn inspect_says_what_a_drafter_is_and_adds() {
    for (name, family) in [("mtp", "qwen3_5_mtp"), ("dflash", "dflash"), ("dflash2", "dflash2")] {
        let report = mlxcel("inspect --dtype bf16", drafter(name)).json();
        assert_eq!([&report["model_type"], &report["purpose"]], [family, "drafting"]);
        let tensors = Array::load_safetensors(drafter(name).join("model.safetensors"));
        let parameters: usize = tensors.unwrap().values().map(|tensor| tensor.size()).sum();
        assert_eq!(report["parameters"], parameters, "{name}");
    }
    // Two layers, with keys and values of two heads of 8.
    let report = mlxcel("inspect --dtype bf16", drafter("dflash")).json();
    assert_eq!(report["cache_bytes_per_token"], 2 * 2 * 2 * 8 * 2);
}

#[test]
fn the_prefix_cache_on_disk_tells_drafters_apart() {
    let folder = TempDir::new().unwrap();
    let other = copy_of("../drafters/dflash");
    map_tensors(&other, |name, tensor| (name, tensor.negative().unwrap()));
    let flags = format!("--dtype f32 --prefix-cache-dir {}", folder.path().display());
    let commands = [
        generate("qwen3", &flags),
        drafted("qwen3", drafter("dflash"), &flags),
        drafted("qwen3", other.path(), &flags),
    ];
    for mut command in commands {
        command.arg("--json");
        let [first, second]: [Value; 2] =
            [(); 2].map(|()| serde_json::from_slice(&command.output().unwrap().stdout).unwrap());
        assert_eq!([&first, &second].map(|answer| answer["cached_tokens"] != 0), [false, true]);
        assert_eq!(first["token_ids"], second["token_ids"]);
    }
}

#[test]
fn a_prediction_layer_does_not_cost_the_prefixes_that_were_stored_without_it() {
    let is_cached = |folder: &TempDir, flags: &str| {
        let flags = format!("--prefix-cache-dir {} {flags}", folder.path().display());
        generate("qwen3_next-other", &flags).json()["cached_tokens"] != 0
    };
    let [old, new] = [(); 2].map(|()| TempDir::new().unwrap());
    let without_layer = "--prompt-lookup";
    let found = [without_layer, "", "--mtp"].map(|flags| is_cached(&old, flags));
    assert_eq!(found, [false, true, false]);
    let found = ["", "--mtp", without_layer].map(|flags| is_cached(&new, flags));
    assert_eq!(found, [false, true, false]);
}
