//! Downloads, against a stand-in for the Hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use tempfile::TempDir;

use crate::support::*;

const COMMIT: &str = "0123456789012345678901234567890123456789";

#[derive(Clone, Copy, Default, PartialEq)]
enum Mood {
    #[default]
    Helpful,
    /// Hangs up halfway through this file, with or without having stated its length.
    Cuts(&'static str, bool),
    WantsToken,
    Down,
}

#[derive(Default)]
struct State {
    mood: Mood,
    downloads: Vec<String>,
}

/// Serves each fixture as `test/<name>`.
struct Hub {
    address: String,
    home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            address: format!("http://{}", listener.local_addr().unwrap()),
            home: TempDir::new().unwrap(),
            state: Arc::default(),
        };
        let state = hub.state.clone();
        thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| serve(stream.unwrap(), &mut state.lock().unwrap()))
        });
        hub
    }

    fn be(&self, mood: Mood) {
        self.state.lock().unwrap().mood = mood;
    }

    fn mlxcel(&self, words: &str, name: &str) -> Command {
        self.direct(mlxcel(words, format!("test/{name}")))
    }

    fn direct(&self, mut command: Command) -> Command {
        for variable in
            ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"]
        {
            command.env_remove(variable);
        }
        command
            .env("HF_ENDPOINT", &self.address)
            .env("HF_HOME", self.home.path())
            .env("NO_PROXY", "127.0.0.1");
        command
    }
}

fn serve(mut stream: TcpStream, state: &mut State) {
    let head: Vec<String> = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let (method, path) = head[0].split_once(" /test/").unwrap();
    let (name, file) = path.split(' ').next().unwrap().split_once("/resolve/main/").unwrap();
    let (status, body) = match (state.mood, fs::read(checkpoint(name).join(file))) {
        (Mood::Down, _) => return,
        (Mood::WantsToken, _) if !head.iter().any(|line| line.ends_with("Bearer secret")) => {
            (401, Vec::new())
        }
        (_, Ok(body)) => (200, body),
        (_, Err(_)) => (404, Vec::new()),
    };
    let (mut length, mut sent) = (
        format!("Content-Length: {}\r\n", body.len()),
        if method == "GET" { body.len() } else { 0 },
    );
    if method == "GET" {
        state.downloads.push(file.into());
        if let Mood::Cuts(cut, states_length) = state.mood
            && cut == file
        {
            sent /= 2;
            length = if states_length { length } else { String::new() };
        }
    }
    let etag = file.replace(['.', '_'], "-");
    _ = write!(
        stream,
        "HTTP/1.1 {status} X\r\n{length}ETag: \"{etag}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n"
    );
    _ = stream.write_all(&body[..sent]);
}

const GENERATE: &str = "generate -p hello -n 4";

#[test]
fn a_sharded_model_downloads_once_into_pythons_cache_and_then_works_offline() {
    let (hub, expected) =
        (Hub::start(), mlxcel(GENERATE, checkpoint("llama-mlxbits")).stdout_text());
    assert_eq!(hub.mlxcel(GENERATE, "llama-mlxbits").stdout_text(), expected);
    assert!(hub.home.path().join(format!("hub/models--test--llama-mlxbits/snapshots/{COMMIT}/model-00002-of-00002.safetensors")).is_file());
    let downloads = hub.state.lock().unwrap().downloads.len();
    assert_eq!(hub.mlxcel(GENERATE, "llama-mlxbits").stdout_text(), expected);
    hub.be(Mood::Down);
    assert_eq!(hub.mlxcel(GENERATE, "llama-mlxbits").stdout_text(), expected);
    assert_eq!(
        hub.mlxcel(GENERATE, "llama-mlxbits").env("HF_HUB_OFFLINE", "1").stdout_text(),
        expected
    );
    assert_eq!(hub.state.lock().unwrap().downloads.len(), downloads);
}

#[test]
fn an_interrupted_download_never_counts_as_complete() {
    for (file, states_length) in [
        ("model.safetensors", true),
        ("model.safetensors", false),
        ("chat_template.jinja", true),
        ("chat_template.jinja", false),
    ] {
        let hub = Hub::start();
        hub.be(Mood::Cuts(file, states_length));
        hub.mlxcel(GENERATE, "llama").fails(1, "try again");
        hub.mlxcel(GENERATE, "llama")
            .env("HF_HUB_OFFLINE", "1")
            .fails(1, "not wholly in the cache");
        hub.be(Mood::Helpful);
        assert_eq!(
            hub.mlxcel(GENERATE, "llama").stdout_text(),
            mlxcel(GENERATE, checkpoint("llama")).stdout_text()
        );
    }
}

#[test]
fn each_command_fetches_only_what_it_needs() {
    let hub = Hub::start();
    hub.mlxcel("inspect", "llama").stdout_text();
    assert_eq!(hub.state.lock().unwrap().downloads, ["config.json"]);
    hub.mlxcel("tokenize -p hello", "llama").stdout_text();
    assert!(hub.state.lock().unwrap().downloads.iter().all(|file| !file.contains("safetensors")));
}

#[test]
fn refusals_name_their_remedy() {
    let hub = Hub::start();
    hub.mlxcel(GENERATE, "lama").fails(1, "check the spelling");
    hub.be(Mood::Down);
    hub.mlxcel(GENERATE, "llama").fails(1, "check the network");
    hub.be(Mood::WantsToken);
    hub.mlxcel(GENERATE, "llama").fails(1, "HF_TOKEN");
    hub.mlxcel(GENERATE, "llama").env("HF_TOKEN", "secret").stdout_text();
}

#[test]
fn models_are_pulled_listed_and_removed() {
    let hub = Hub::start();
    let models = |words: &str| {
        let mut command = bare_mlxcel();
        command.arg("models").args(words.split(' '));
        hub.direct(command)
    };
    assert_eq!(models("list").json(), serde_json::json!([]));
    let folder = models("pull test/llava").stdout_text();
    assert!(std::path::Path::new(folder.trim()).join("processor_config.json").exists());
    hub.mlxcel("inspect", "qwen2").stdout_text();
    let listed = models("list").stdout_text();
    let rows: Vec<_> =
        listed.lines().map(|row| (row.split(' ').next(), row.ends_with("no weights"))).collect();
    assert_eq!(rows, [(Some("test/llava"), false), (Some("test/qwen2"), true)]);

    models("rm ../..").fails(1, "not in the download cache");
    models("rm test/llava").stdout_text();
    assert!(
        !std::path::Path::new(folder.trim()).exists()
            && models("list").json()[0]["id"] == "test/qwen2"
    );
}
