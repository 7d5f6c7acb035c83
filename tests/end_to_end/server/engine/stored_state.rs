//! A prefix on disk outlasts an upgrade exactly if today's code computes the same state.
//!
//! `stored-state.json` has each fixture's key, and a few numbers that sum up the state in its files.
//! With `MLXCEL_RECORD=1` this test records new fixtures and new keys, and never another state under
//! the same key.

#![cfg(target_os = "linux")]

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::*;

const PROMPT: &str = "A prompt that is longer than the fixtures' windows and chunks.";
/// Processors and kernels differ by about a tenth of each of these.
const IN_F32: f64 = 2e-4;
const WITH_ROUNDING: f64 = 0.2;
const SUMS: usize = 4;
/// The tokens in one file, and the bytes before and after a file's payload.
const BLOCK: u64 = 256;
const FRAME: [usize; 2] = [12, 32];

/// Each is a fixture and its flags, where a path is from the fixtures' folder.
fn cases() -> Vec<String> {
    let names = fs::read_dir(checkpoint("")).unwrap().map(|entry| entry.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap());
    let plain = names.filter(|name| !name.ends_with("llada") && !name.ends_with("-mlxvlm"));
    let mut cases = Vec::from_iter(plain.map(|name| format!("{name} --dtype f32")));
    cases.extend(VISION_FAMILIES.map(|name| format!("{name} --dtype f32 --image cat.png")));
    let others = [
        "qwen3_next-other --dtype f32 --mtp",
        "llama --dtype f32 --adapter-path adapters/peft-llama",
        "llama --dtype f32 --kv-bits 8",
        "deepseek_v3 --dtype f32 --kv-bits 8",
        "llama-mlx4 --dtype auto",
        "jamba --dtype f16",
        "../vendors/nvfp4 --dtype f16",
        "gemma4-audio --dtype f32 --audio media/chirp.wav",
        "qwen3_asr --dtype f32 --audio media/chirp.wav",
    ];
    cases.extend(others.map(String::from));
    cases.sort();
    cases
}

/// One array in a file.
struct Tensor {
    element: String,
    values: u64,
}

impl Tensor {
    fn new(shape: &Value, tokens: u64) -> Self {
        let dims = shape["dims"].as_array().unwrap().iter().map(|dim| dim.as_u64().unwrap());
        Self {
            element: shape["element"].as_str().unwrap().into(),
            values: dims.product::<u64>() * tokens,
        }
    }

    /// Takes its values off the front of `payload`. Those of packed codes are their bytes.
    fn read(&self, payload: &mut &[u8]) -> Vec<f64> {
        let width = if self.element.ends_with("16") { 2 } else { 4 };
        let bytes = payload.split_off(..width * self.values as usize).unwrap();
        let float = |bytes: &[u8]| f64::from(f32::from_le_bytes(bytes.try_into().unwrap()));
        let half = |bytes: &[u8]| {
            // The same bits in an `f32`, whose exponent has a larger bias.
            let bits = u32::from(u16::from_le_bytes(bytes.try_into().unwrap()));
            f64::from(f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13))
                * 2_f64.powi(112)
        };
        match self.element.as_str() {
            "F32" => bytes.chunks(4).map(float).collect(),
            "F16" => bytes.chunks(2).map(half).collect(),
            "Bf16" => bytes.chunks(2).map(|pair| float(&[0, 0, pair[0], pair[1]])).collect(),
            "U32" => bytes.iter().map(|&byte| byte.into()).collect(),
            other => panic!("no case has {other}"),
        }
    }
}

/// What a file holds of these layers, for the tokens from `first` to `end`.
fn tensors(layers: &Value, first: u64, end: u64) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    for layer in layers.as_array().unwrap() {
        let pool = layer["History"]["pattern"]["Pooled"].as_u64().unwrap_or(1);
        let start = layer["History"]["start"].as_u64().unwrap_or(0).max(first);
        let tokens = end / pool - start / pool;
        let recurrent = &layer["Recurrent"];
        let lists = [
            (&layer["History"]["token"], tokens),
            (&recurrent["arrays"], 1),
            (&recurrent["replay"], 1),
        ];
        for (shapes, tokens) in lists {
            tensors.extend(
                shapes.as_array().into_iter().flatten().map(|shape| Tensor::new(shape, tokens)),
            );
        }
    }
    tensors
}

/// The values of each array that the folder's one entry needs to go on from its end.
fn arrays(entry: &Value, mut files: Vec<PathBuf>) -> Vec<Vec<f64>> {
    let len = entry["content"]["tokens"].as_array().unwrap().len() as u64;
    let mut parts = Vec::new();
    for first in (0..len).step_by(BLOCK as usize) {
        let end = len.min(first + BLOCK);
        parts.push((end, true, tensors(&entry["history"], first, end)));
    }
    for checkpoint in entry["checkpoints"].as_array().unwrap() {
        let end = checkpoint["len"].as_u64().unwrap();
        parts.push((end, end == len, tensors(&checkpoint["layers"], 0, end)));
    }
    parts.retain(|(.., tensors)| !tensors.is_empty());
    // The start of a prompt is marked as used last.
    parts.sort_by_key(|(end, ..)| *end);
    files.sort_by_key(|path| Reverse(path.metadata().unwrap().modified().unwrap()));
    assert_eq!(parts.len(), files.len());
    let mut arrays = Vec::new();
    for ((_, _, tensors), path) in
        parts.iter().zip(files).filter(|((_, is_needed, _), _)| *is_needed)
    {
        let bytes = fs::read(path).unwrap();
        let mut payload = &bytes[FRAME[0]..bytes.len() - FRAME[1]];
        arrays.extend(tensors.iter().map(|tensor| tensor.read(&mut payload)));
        assert!(payload.is_empty());
    }
    arrays
}

/// Sums with random signs, which move by about as much as any one array does relative to its size.
fn sum_up(arrays: &[Vec<f64>]) -> [f64; SUMS] {
    let mut random = blake3::Hasher::new().finalize_xof();
    let mut sums = [0.0; SUMS];
    for values in arrays {
        let norm = values.iter().map(|value| value * value).sum::<f64>().sqrt().max(1e-30);
        let mut signs = vec![0; values.len() + 1];
        random.fill(&mut signs);
        for (term, signs) in values.iter().map(|value| value / norm).chain([norm.ln()]).zip(signs) {
            for (bit, sum) in sums.iter_mut().enumerate() {
                *sum += if signs >> bit & 1 == 1 { term } else { -term };
            }
        }
    }
    sums.map(|sum| (sum * 1e6).round() / 1e6)
}

/// The digits that tell the model and its adapter, and the sums of the state.
fn store(case: &str, kernels: &str) -> (String, [f64; SUMS]) {
    println!("{case} with {kernels} kernels");
    let (name, flags) = case.split_once(' ').unwrap();
    let folder = TempDir::new().unwrap();
    let template = if flags.contains("--image") { "" } else { "--ignore-chat-template" };
    // A prediction layer is a part of the state, so only a case that names it loads it.
    let drafter = if flags.contains("--mtp") { "" } else { "--prompt-lookup" };
    let mut command =
        mlxcel(&format!("generate -n 1 {template} {drafter} {flags}"), checkpoint(name));
    command.current_dir(fixtures()).env("MLXCEL_KERNELS", kernels).args(["-p", PROMPT]);
    command.arg("--prefix-cache-dir").arg(folder.path()).json();

    let files = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path());
    let is_entry = |path: &PathBuf| path.extension().unwrap() == "mlxcel-entry";
    let (entries, states): (Vec<_>, Vec<_>) = files.partition(is_entry);
    let bytes = fs::read(&entries[0]).unwrap();
    let entry = serde_json::from_slice(&bytes[FRAME[0]..bytes.len() - FRAME[1]]).unwrap();
    let key = entries[0].file_name().unwrap().to_str().unwrap()[..16].into();
    (key, sum_up(&arrays(&entry, states)))
}

fn write_records(path: &Path, records: &Map<String, Value>) {
    let lines = records.iter().map(|(case, record)| format!("  {}: {record}", json!(case)));
    fs::write(path, format!("{{\n{}\n}}\n", Vec::from_iter(lines).join(",\n"))).unwrap();
}

#[test]
fn a_familys_key_changes_when_its_stored_state_does() {
    let path = fixtures().join("stored-state.json");
    let recorded = read_json(&path);
    let is_recording = std::env::var_os("MLXCEL_RECORD").is_some();
    let mut records = Map::new();
    let mut complaints = Vec::new();
    for case in cases() {
        // Only this key is the same on every processor. The other also names its instructions.
        let (key, state) = store(&case, "mlx");
        let mut record = recorded[&case].clone();
        if record["key"] != key {
            record = json!({"key": key, "state": state});
            if !is_recording {
                complaints.push(format!(
                    "{case} is new, or has a new key, under which users' prefixes are not found; \
                     if that is meant, run this test with MLXCEL_RECORD=1"
                ));
            }
        }
        let is_rounded = !case.contains("f32") || case.contains("--kv-bits");
        let tolerance = if is_rounded { WITH_ROUNDING } else { IN_F32 };
        for (kernels, state) in [("mlx", state), ("auto", store(&case, "auto").1)] {
            let errors = state.iter().zip(floats(&record["state"])).map(|(a, b)| (a - b).abs());
            let error = errors.max_by(f64::total_cmp).unwrap();
            if error.is_nan() || error > tolerance {
                complaints.push(format!(
                    "{case} with {kernels} kernels stores another state under the same key (off by \
                     {error:.1e}); raise its revision in crates/mlxcel/src/load/revision.rs"
                ));
            }
        }
        records.insert(case, record);
    }
    if is_recording {
        write_records(&path, &records);
    }
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}
