//! A server as a trainer sees it, and policies whose answers are known.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::http::*;
use crate::support::*;

pub const WEIGHTS: &str = "model.safetensors";
/// Room for a request that never ends, behind which all others wait.
pub const ONE_AT_A_TIME: &str = "--batch-size 1 --context-length 1000000000";

pub struct Trainer {
    pub server: Server,
    /// What `--allow-updates-from` names.
    pub root: TempDir,
}

/// The scores that a policy gives a prompt.
pub struct Policy {
    prompt: Vec<u32>,
    logprobs: Value,
}

impl Policy {
    /// As transformers or PEFT recorded it in `folder`.
    pub fn recorded(folder: &Path) -> Self {
        let cases = read_json(folder.join("cases.json"));
        let is_scored = |case: &&Value| case["expect"]["prompt_logprobs"].is_array();
        let case = cases.as_array().unwrap().iter().find(is_scored).unwrap();
        let ids = case["args"][1].as_str().unwrap().split(',');
        let prompt = ids.map(|id| id.parse().unwrap()).collect();
        Self { prompt, logprobs: case["expect"]["prompt_logprobs"].clone() }
    }

    /// What a process of its own makes of the same prompt with `model`, which must be different.
    pub fn with_model(&self, model: &Path) -> Self {
        let ids = Vec::from_iter(self.prompt.iter().map(u32::to_string)).join(",");
        let flags = format!("generate --dtype f32 -n 0 --prompt-logprobs --prompt-ids {ids}");
        let logprobs = mlxcel(&flags, model).json()["prompt_logprobs"].take();
        let pairs = floats(&logprobs).into_iter().zip(floats(&self.logprobs));
        assert!(pairs.into_iter().any(|(other, score)| (other - score).abs() > 0.1));
        Self { prompt: self.prompt.clone(), logprobs }
    }

    pub fn request(&self, model: impl Into<Value>) -> Value {
        let model = model.into();
        json!({"model": model, "prompt": self.prompt, "echo": true, "logprobs": 0, "max_tokens": 0})
    }

    #[track_caller]
    pub fn check(&self, reply: Reply) {
        let scores = &reply.json()["choices"][0]["logprobs"]["token_logprobs"];
        assert_close("scores", scores, &self.logprobs, 0.002);
    }
}

/// The `llama` fixture before it was trained.
pub fn untrained() -> TempDir {
    let folder = copy_of("llama");
    map_tensors(&folder, |name, tensor| (name, tensor.negative().unwrap()));
    folder
}

pub fn serve(flags: &str, models: &[(&str, &Path)]) -> Command {
    let mut command = bare_mlxcel();
    command.args(["serve", "--dtype", "f32"]).args(flags.split_whitespace());
    for (name, folder) in models {
        command.arg("-m").arg(folder).args(["--served-model-name", name]);
    }
    command
}

impl Trainer {
    pub fn start(flags: &str, models: &[(&str, &Path)]) -> Self {
        let root = TempDir::new().unwrap();
        let server =
            Server::start(serve(flags, models).arg("--allow-updates-from").arg(root.path()));
        Self { server, root }
    }

    /// Writes those files of `source` that are `wanted`, or all, to the folder `name`.
    pub fn save(&self, name: &str, source: &Path, wanted: &[&str]) -> PathBuf {
        let folder = self.root.path().join(name);
        fs::create_dir_all(&folder).unwrap();
        for file in files_in(source) {
            if wanted.is_empty() || wanted.contains(&file.as_str()) {
                fs::write(folder.join(&file), fs::read(source.join(&file)).unwrap()).unwrap();
            }
        }
        folder
    }

    pub fn update(&self, folder: impl AsRef<Path>) -> Reply {
        self.server.send("POST /update_weights", json!({"weight_dir": folder.as_ref()}))
    }

    #[track_caller]
    pub fn expect(&self, model: impl Into<Value>, policy: &Policy) {
        policy.check(self.server.send(TEXT, policy.request(model)));
    }

    /// The tokens of a fixed prompt that came from the prefix cache.
    pub fn cached_tokens(&self, model: &str) -> u64 {
        let request = json!({"model": model, "prompt": Vec::from_iter(10..70), "max_tokens": 1});
        let usage = &self.server.send(TEXT, request).json()["usage"];
        usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    }

    /// It runs until the connection is dropped.
    pub fn keep_busy(&self) -> TcpStream {
        let endless = json!({"prompt": "x", "ignore_eos": true, "max_tokens": 1 << 29});
        let connection = self.server.open(TEXT, "", endless);
        self.server.await_metric("running_sequences", 1.0);
        connection
    }
}

pub fn files_in(folder: &Path) -> BTreeSet<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).collect()
}

/// Spoils the files in place first, which a reader that still has them open would notice.
pub fn destroy(folder: &Path) {
    for name in files_in(folder) {
        fs::write(folder.join(name), "").unwrap();
    }
    fs::remove_dir_all(folder).unwrap();
}

/// The prompts that a prefix cache on disk holds, once there are at least `count`.
pub fn await_entries(folder: &Path, count: usize) -> BTreeSet<String> {
    for _ in 0..6000 {
        let mut names = files_in(folder);
        names.retain(|name| name.ends_with(".mlxcel-entry"));
        if names.len() >= count {
            return names;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("the disk never had {count} entries");
}
