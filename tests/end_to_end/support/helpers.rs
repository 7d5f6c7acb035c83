//! Running the binary on fixtures.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use mlxcel::family::mlx_rs::{self, Array};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const GRANITE: &str = "ibm-granite/granite-4.0-350m";
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub const VISION_FAMILIES: [&str; 25] = [
    "fast_vlm",
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "gemma4_unified",
    "glm5_next",
    "glm_ocr",
    "idefics3",
    "inkling2_loop",
    "kimi_k25",
    "lfm2_vl",
    "lfm3_vl",
    "llama4",
    "llava",
    "llava_next",
    "mistral3",
    "muse_glimmer",
    "prism_hadamard_qwen35",
    "qwen2_5_vl",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen4_exp",
];

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// A folder under `MLXCEL_SHARED`, which holds files that are not ours to include.
pub fn shared(folder: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MLXCEL_SHARED").expect("MLXCEL_SHARED is not set")).join(folder)
}

pub fn checkpoint(name: impl AsRef<Path>) -> PathBuf {
    fixtures().join("checkpoints").join(name)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// `name` is a fixture's, or a whole path.
pub fn copy_of(name: impl AsRef<Path>) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(checkpoint(name)).unwrap().map(|entry| entry.unwrap()) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

pub fn set_field(folder: &TempDir, file: &str, key: &str, value: impl Into<Value>) {
    let path = folder.path().join(file);
    let mut json = read_json(&path);
    json[key] = value.into();
    fs::write(path, json.to_string()).unwrap();
}

pub fn edit_tensors(folder: &TempDir, edit: impl FnOnce(&mut HashMap<String, Array>)) {
    let path = folder.path().join("model.safetensors");
    let mut tensors = Array::load_safetensors(&path).unwrap();
    edit(&mut tensors);
    mlx_rs::transforms::eval(tensors.values()).unwrap();
    Array::save_safetensors(tensors, None, path).unwrap();
}

/// Rewrites each tensor of a checkpoint, name and all.
pub fn map_tensors(folder: &TempDir, change: impl Fn(String, Array) -> (String, Array)) {
    edit_tensors(folder, |tensors| {
        *tensors = tensors.drain().map(|(name, tensor)| change(name, tensor)).collect();
    });
}

/// A mixture whose experts outweigh all else: two layers of four, each of 1.5 MB in `bf16`.
pub fn large_mixture() -> TempDir {
    let copy = copy_of("mixtral");
    set_field(&copy, "config.json", "intermediate_size", 4096);
    map_tensors(&copy, |name, tensor| {
        let copies = if name.contains(".experts.") { 64 } else { 1 };
        let axis = i32::from(name.contains(".w2."));
        (name, mlx_rs::ops::concatenate(&vec![tensor; copies], axis).unwrap())
    });
    copy
}

/// The Python of `MLXCEL_PYTHON`, running a script of `support/python`.
pub fn python(script: &str) -> Command {
    let mut command =
        Command::new(std::env::var_os("MLXCEL_PYTHON").expect("MLXCEL_PYTHON is not set"));
    command.arg(fixtures().join("../end_to_end/support/python").join(script));
    command
}

pub fn assert_close(case: impl std::fmt::Debug, got: &Value, want: &Value, tolerance: f64) {
    let (got, want) = (floats(got), floats(want));
    let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= tolerance);
    assert!(
        !got.is_empty() && got.len() == want.len() && is_close,
        "{case:?}: {got:?} is not {want:?}"
    );
}

pub fn file_with(content: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    file
}

pub fn bare_mlxcel() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mlxcel"));
    command.env_remove("MLXCEL_MODEL").env_remove("MLXCEL_KERNELS").env_remove("MLXCEL_COMPILE");
    command.env_remove("MLXCEL_DISABLE");
    command
}

/// `words` is a command and flags that hold no spaces.
pub fn mlxcel(words: &str, model: impl AsRef<OsStr>) -> Command {
    let mut command = bare_mlxcel();
    command.args(words.split_whitespace()).arg("--model").arg(model);
    command
}

pub trait Run {
    fn with_stdin(&mut self, input: &[u8]) -> Output;
    fn stdout_text(&mut self) -> String;
    fn json(&mut self) -> Value;
    /// Expects the exit status, nothing on stdout, and a message that holds `expected`.
    fn fails(&mut self, status: i32, expected: &str);
}

impl Run for Command {
    fn with_stdin(&mut self, input: &[u8]) -> Output {
        let mut child = self
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap()
    }

    #[track_caller]
    fn stdout_text(&mut self) -> String {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{self:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.arg("--json").stdout_text()).unwrap()
    }

    #[track_caller]
    fn fails(&mut self, status: i32, expected: &str) {
        let output = self.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{self:?}: {message}");
        assert!(message.contains(expected), "`{expected}` is not in: {message}");
        assert!(
            output.stdout.is_empty() && (status == 2 || message.lines().count() <= 2),
            "{message}"
        );
    }
}

/// The object `base`, with the fields of `more`.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// The strings at `pointer` in each of `chunks`, as one.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

pub fn floats(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}
