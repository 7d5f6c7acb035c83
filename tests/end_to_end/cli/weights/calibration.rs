//! `mlxcel convert -q --calibrate`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use mlxcel::Loader;
use mlxcel::family::mlx_rs::{Array, Dtype, ops};
use mlxcel::tools::{self, Calibration, Conversion};
use serde_json::json;
use tempfile::TempDir;

use crate::support::convert::convert;
use crate::support::*;

const BRIEFLY: &str = "-q --q-group-size 32 --calibration-tokens 2048";

/// A conversion, and what it printed.
struct Converted {
    folder: TempDir,
    stdout: String,
    stderr: String,
}

impl Converted {
    fn by(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let output = command.arg("--mlx-path").arg(folder.path().join("model")).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        assert!(output.status.success(), "{command:?}: {stderr}");
        Self { folder, stdout, stderr }
    }

    fn new(flags: &str, source: impl AsRef<Path>) -> Self {
        Self::by(&mut mlxcel(&format!("convert {flags}"), checkpoint(source)))
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("model")
    }

    fn weights(&self) -> Vec<u8> {
        fs::read(self.path().join("model.safetensors")).unwrap()
    }

    /// On a text that the model did not write.
    fn divergence_from(&self, original: impl AsRef<Path>) -> f64 {
        let mut command = mlxcel("perplexity --dtype f32 --sequence-length 256", self.path());
        command.arg(fixtures().join("page.txt")).arg("--reference").arg(checkpoint(original));
        command.json()["kl_divergence"].as_f64().unwrap()
    }

    fn bits_per_weight(&self) -> f64 {
        mlxcel("inspect", self.path()).json()["bits_per_weight"].as_f64().unwrap()
    }
}

/// The modules whose codes are those of plain rounding.
fn plainly_rounded(calibrated: &Converted, plain: &Converted) -> Vec<String> {
    let [ours, theirs] = [calibrated, plain]
        .map(|model| Array::load_safetensors(model.path().join("model.safetensors")).unwrap());
    assert_eq!(ours.len(), theirs.len());
    let mut modules = Vec::new();
    for (name, tensor) in &ours {
        assert_eq!(
            (tensor.shape(), tensor.dtype()),
            (theirs[name].shape(), theirs[name].dtype()),
            "{name}"
        );
        if tensor.dtype() == Dtype::Uint32 && tensor.eq_values(&theirs[name]).unwrap() {
            modules.push(name.clone());
        }
    }
    modules
}

fn every_family(kernels: &str, is_wanted: impl Fn(&str) -> bool) {
    // A table that is only looked up has no inputs.
    const UNREACHED: [&str; 2] = ["embed", "wte"];
    // Prediction layers that follow the model's own, and experts that keep their codes.
    const NEVER_RUN: [(&str, &str); 2] =
        [("glm_ocr", "layers.2."), ("gpt_oss-original", "experts")];
    let names = fs::read_dir(checkpoint(""))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let is_original = |name: &String| !name.contains("-mlx") && !name.starts_with("prism");
    let (mut ratios, mut all_missed) = (Vec::new(), Vec::new());
    for name in names.filter(is_original).filter(|name| is_wanted(name)) {
        let mut command = mlxcel(&format!("convert --calibrate {BRIEFLY}"), checkpoint(&name));
        let calibrated = Converted::by(command.env("MLXCEL_KERNELS", kernels));
        let plain = Converted::new("-q --q-group-size 32", &name);
        let mut missed = plainly_rounded(&calibrated, &plain);
        missed.retain(|module| !UNREACHED.iter().any(|part| module.contains(part)));
        missed.retain(|module| {
            !NEVER_RUN
                .iter()
                .any(|(family, part)| name.starts_with(family) && module.contains(part))
        });
        all_missed.extend(missed.into_iter().map(|module| format!("{name}: {module}")));
        if !name.contains("llada") {
            ratios.push((calibrated.divergence_from(&name) / plain.divergence_from(&name), name));
        }
    }
    assert!(all_missed.is_empty(), "{all_missed:#?}");
    // Random weights have little structure to use, and a router's flips are chance.
    ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
    assert!(ratios[ratios.len() / 2].0 < 0.85 && ratios[ratios.len() - 1].0 < 1.25, "{ratios:?}");
}

#[test]
fn every_linear_layer_of_every_family_is_calibrated_and_ends_nearer_the_original() {
    every_family("auto", |name| !name.ends_with("-other"));
}

#[test]
fn mlx_operations_calibrate_each_kind_of_layer_too() {
    every_family("mlx", |name| {
        ["llama", "deepseek_v4", "gemma4_text", "qwen3_next", "nemotron_h"].contains(&name)
    });
}

#[test]
fn the_same_seed_gives_the_same_file_at_any_time() {
    let source = copy_of("mixtral");
    fs::write(
        source.path().join("chat_template.jinja"),
        "{{ strftime_now('%s %f') }} {{ messages[0].content }}",
    )
    .unwrap();
    let weights = |flags: &str| {
        Converted::new(&format!("--calibrate {BRIEFLY} {flags}"), source.path()).weights()
    };
    let first = weights("");
    assert!(first == weights("--seed 0") && first != weights("--seed 1"));
}

#[test]
fn a_conversion_shows_its_stages_and_ends_with_what_was_lost() {
    let model = Converted::new(&format!("--calibrate {BRIEFLY}"), "llama");
    for line in
        ["writing the calibration text", "calibrating the layers", "calibrated 15 matrices on 2"]
    {
        assert!(model.stderr.lines().any(|printed| printed.starts_with(line)), "{}", model.stderr);
    }
    let words = Vec::from_iter(model.stdout.split([' ', ',', '%']));
    let (divergence, agreement): (f64, f64) =
        (words[2].parse().unwrap(), words[7].parse().unwrap());
    assert!(model.stdout.starts_with("KL divergence") && model.stdout.ends_with(" other tokens\n"));
    assert!(
        (0.5..2.0).contains(&(divergence / model.divergence_from("llama"))),
        "{}",
        model.stdout
    );
    assert!((50.0..100.0).contains(&agreement), "{}", model.stdout);
    let files = |model: &Converted| {
        let mut names = Vec::from_iter(
            fs::read_dir(model.path()).unwrap().map(|entry| entry.unwrap().file_name()),
        );
        names.sort();
        (names, read_json(model.path().join("config.json")))
    };
    assert_eq!(files(&model), files(&Converted::new("-q --q-group-size 32", "llama")));
}

#[test]
fn a_mixture_of_experts_gets_twice_the_text() {
    let text = file_with(fs::read(fixtures().join("page.txt")).unwrap().repeat(60).as_slice());
    let tokens = ["llama", "mixtral"].map(|name| {
        let mut command = mlxcel("convert -q --q-group-size 32", checkpoint(name));
        let stderr = Converted::by(command.arg("--calibration-file").arg(text.path())).stderr;
        let count = stderr.split(" matrices on ").nth(1).unwrap().split(' ').next().unwrap();
        count.replace(',', "").parse::<f64>().unwrap()
    });
    // Both the text and the part of it that is kept aside are whole passages, of up to 1,536 tokens.
    for (tokens, wanted) in tokens.into_iter().zip([16_384.0, 32_768.0]) {
        assert!((tokens - wanted).abs() <= 2.0 * 1536.0, "{tokens} for {wanted}");
    }
}

#[test]
fn an_expert_that_no_token_chooses_is_rounded_plainly() {
    const STACK: &str = "model.layers.1.mlp.switch_mlp.up_proj.weight";
    let source = copy_of("glm4_moe");
    map_tensors(&source, |name, tensor| {
        if !name.ends_with("e_score_correction_bias") {
            return (name, tensor);
        }
        let biases = (0..tensor.dim(0)).map(|expert| if expert == 0 { -100.0_f32 } else { 0.0 });
        (name, Array::from_iter(biases, tensor.shape()))
    });
    let models = [format!("--calibrate {BRIEFLY}"), "-q --q-group-size 32".into()]
        .map(|flags| Converted::new(&flags, source.path()));
    assert!(models[0].stderr.contains("more saw too few of them"), "{}", models[0].stderr);
    let [calibrated, plain] = models.each_ref().map(|model| {
        let stack =
            &Array::load_safetensors(model.path().join("model.safetensors")).unwrap()[STACK];
        ops::split_equal(stack, stack.dim(0), 0).unwrap()
    });
    let is_plain =
        Vec::from_iter(calibrated.iter().zip(&plain).map(|(a, b)| a.eq_values(b).unwrap()));
    assert!(is_plain[0] && is_plain.contains(&false), "{is_plain:?}");
}

#[test]
fn a_file_gives_the_text_however_it_was_saved() {
    let text = fs::read_to_string(fixtures().join("page.txt")).unwrap().repeat(4);
    let calibrated = |bytes: &[u8]| {
        let file = file_with(bytes);
        Converted::by(
            mlxcel("convert -q", checkpoint("llama")).arg("--calibration-file").arg(file.path()),
        )
    };
    let clean = calibrated(text.as_bytes());
    assert!(!clean.stderr.contains("writing"), "{}", clean.stderr);
    // It has seen this text, which a model's own would not resemble.
    assert!(
        clean.divergence_from("llama")
            < 0.6 * Converted::new("-q", "llama").divergence_from("llama")
    );
    let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let in_utf16 = Vec::from_iter(from_windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [from_windows.as_bytes(), &in_utf16, text.trim_end().as_bytes()] {
        assert!(calibrated(bytes).weights() == clean.weights());
    }
}

#[test]
fn a_target_is_met_and_spends_its_bits_where_they_matter() {
    // The second layer adds almost nothing to the model's output.
    let source = copy_of("llama");
    map_tensors(&source, |name, tensor| {
        // No bits are shared out to an embedding, so its rounding would hide what the others gain.
        if name.contains("embed_tokens") {
            let (codes, scales, biases) = ops::quantize(&tensor, 32, 4).unwrap();
            return (name, ops::dequantize(codes, scales, &biases, 32, 4).unwrap());
        }
        let is_muted =
            name.contains("layers.1.") && (name.contains("o_proj") || name.contains("down_proj"));
        let factor = if is_muted { 1.0 / 64.0 } else { 1.0 };
        (name, (&tensor * factor).as_dtype(tensor.dtype()).unwrap())
    });
    let uniform = Converted::new(&format!("--calibrate {BRIEFLY}"), source.path());
    let target = uniform.bits_per_weight();
    let mixed = Converted::new(&format!("--target-bpw {target} {BRIEFLY}"), source.path());
    assert!(
        (target - 0.1..=target).contains(&mixed.bits_per_weight()),
        "{}",
        mixed.bits_per_weight()
    );
    assert!(mixed.divergence_from(source.path()) < 0.6 * uniform.divergence_from(source.path()));
    let formats = read_json(mixed.path().join("config.json"))["quantization"].take();
    let bits =
        |module: &str| formats[format!("model.layers.{module}_proj")]["bits"].as_i64().unwrap_or(4);
    assert!(bits("1.mlp.up") == 2 && bits("0.mlp.down") > 4, "{formats}");
    // Modules that are joined as they load stay alike.
    assert!(
        ["k", "v"].iter().all(|part| bits(&format!("0.self_attn.{part}")) == bits("0.self_attn.q"))
    );
}

#[test]
fn a_target_is_refused_for_a_model_that_the_memory_cannot_hold_whole() {
    let (source, folder) = (large_mixture(), TempDir::new().unwrap());
    let loader = Loader::new(source.path()).memory_limit(8_000_000);
    let conversion = Conversion { quantize: true, ..Conversion::default() };
    let calibration = Calibration { bits_per_weight: Some(4.5), ..Calibration::default() };
    let outcome =
        tools::convert(&loader, &conversion, Some(&calibration), &folder.path().join("out"));
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains("within the whole model"), "{error}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn an_interrupted_calibration_leaves_nothing() {
    let folder = TempDir::new().unwrap();
    for (signal, stage) in
        [("INT", "writing the calibration text"), ("TERM", "calibrating the layers")]
    {
        let source = large_mixture();
        let mut command = mlxcel("convert -q --calibrate --calibration-tokens 8192", source.path());
        let mut child = command
            .arg("--mlx-path")
            .arg(folder.path().join("out"))
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == stage));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        Command::new("kill").args(["-s", signal, &child.id().to_string()]).stdout_text();
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

#[test]
fn what_cannot_be_calibrated_is_refused_before_any_work() {
    let folder = TempDir::new().unwrap();
    let short = file_with("Too short.");
    let with_short_text = format!("-q --calibration-file {}", short.path().display());
    for (flags, source, status, message) in [
        ("--calibrate", "llama", 2, "--quantize"),
        ("-q --seed 1", "llama", 2, "--calibrate"),
        ("-q --calibration-tokens 512", "llama", 2, "--calibrate"),
        ("-q --target-bpw 4.5 --q-bits 4", "llama", 2, "cannot be used with"),
        ("-q --quant-predicate mixed_4_6 --q-bits 4", "llama", 2, "cannot be used with"),
        ("-q --quant-predicate mixed_4_6 --q-mode mxfp4", "llama", 1, "affine"),
        ("-q --calibrate --q-mode nvfp4", "llama", 1, "only affine"),
        ("-q --calibrate --calibration-tokens 3", "llama", 1, "from 256 to"),
        ("-q --target-bpw nan", "llama", 1, "from 2 to 16"),
        ("-q --target-bpw 2.1", "llama", 1, "at least 2.5"),
        ("-q --calibration-file no-such-file", "llama", 1, "no-such-file"),
        (&with_short_text, "llama", 1, "needs at least 1024"),
        ("-q --calibrate", "llama-mlx4", 1, "quantised already"),
        ("-q --calibrate", "../fp8/rows", 1, "--dequantize"),
        ("-q --calibrate", "../vendors/awq", 1, "--dequantize"),
    ] {
        let mut command = mlxcel(&format!("convert {flags}"), checkpoint(source));
        command.arg("--mlx-path").arg(folder.path().join("out")).fails(status, message);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "{flags}");
    }
}

#[test]
fn a_model_that_is_compared_with_itself_has_lost_nothing() {
    let compare = |flags: &str, reference: &Path| {
        let mut command = mlxcel(&format!("perplexity --dtype f32 {flags}"), checkpoint("llama"));
        command.arg(fixtures().join("page.txt")).arg("--reference").arg(reference);
        command
    };
    let alone = mlxcel("perplexity --dtype f32", checkpoint("llama"))
        .arg(fixtures().join("page.txt"))
        .json();
    for flags in ["", "--prefill-step-size 100"] {
        let report = compare(flags, &checkpoint("llama")).json();
        assert_eq!(
            (&report["kl_divergence"], &report["top_token_agreement"]),
            (&json!(0.0), &json!(1.0))
        );
        let perplexities = json!([report["perplexity"], report["reference_perplexity"]]);
        assert_close(
            flags,
            &perplexities,
            &json!([alone["perplexity"], alone["perplexity"]]),
            0.01,
        );
        assert!(report["tokens"] == alone["tokens"] && alone.get("kl_divergence").is_none());
    }
    compare("--sequence-length 1100", &checkpoint("llama"))
        .fails(1, "longer than the context of 1024");
    compare("", &checkpoint("llada")).fails(1, "diffusion");

    let other = TempDir::new().unwrap();
    convert("", &checkpoint("llama"), &other.path().join("model"));
    let tokenizer = other.path().join("model/tokenizer.json");
    let swapped = fs::read_to_string(&tokenizer)
        .unwrap()
        .replace("\"a\":", "\"@@\":")
        .replace("\"b\":", "\"a\":");
    fs::write(tokenizer, swapped.replace("\"@@\":", "\"b\":")).unwrap();
    compare("", &other.path().join("model")).fails(1, "tokenize the text differently");
}

#[test]
fn a_quantised_cache_is_the_models_alone_and_so_can_be_measured() {
    let mut command = mlxcel("perplexity --dtype f32 --kv-bits 4", checkpoint("llama-head64"));
    command.arg(fixtures().join("page.txt")).arg("--reference").arg(checkpoint("llama-head64"));
    assert!(command.json()["kl_divergence"].as_f64() > Some(1e-4));
}
