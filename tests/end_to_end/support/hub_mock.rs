//! A stand-in for the Hub on the loopback interface, with a second port for its storage.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;
use std::{fs, thread};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

pub type Files = BTreeMap<String, Vec<u8>>;

/// What goes wrong with one download.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Hangs up halfway, with or without having stated the length.
    Cuts {
        states_length: bool,
    },
    /// Goes quiet halfway.
    Stalls,
    /// An error page, with a `Retry-After` of so many seconds.
    Busy(Option<u64>),
    /// A 429 with this `RateLimit`.
    Limits(&'static str),
    /// Other bytes of the same length.
    Garbles,
    IgnoresRange,
    /// Hangs up halfway, and then `main` moves to a commit in which every file is another.
    Moves,
}

/// How the redirect to the storage describes a file.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Redirect {
    #[default]
    AsTheHub,
    WithoutSize,
    /// `ETag` in place of `X-Linked-Etag`, and no size.
    WithPlainTag,
}

/// A request for a file's bytes.
#[derive(Clone, Debug)]
pub struct Get {
    pub file: String,
    pub from: usize,
    pub time: Instant,
}

#[derive(Default)]
pub struct State {
    /// The last is `main`, and each has the tag `v` and its number.
    pub commits: Vec<Files>,
    /// For each file, what its next downloads suffer.
    pub faults: BTreeMap<&'static str, VecDeque<Fault>>,
    pub redirect: Redirect,
    /// The size that it states for each file of weights, in place of the true one.
    pub stated_size: Option<u64>,
    pub is_down: bool,
    pub wants_token: bool,
    pub has_token_reached_storage: bool,
    /// Like a simple mirror, it knows no commit by its hash, and names none for a missing file.
    pub is_simple_mirror: bool,
    /// Every request of any kind, even while it is down.
    pub requests: usize,
    pub gets: Vec<Get>,
    storage: String,
}

/// Serves one repository, under any name that starts with `test/`.
pub struct Hub {
    address: String,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

pub fn commit(number: usize) -> String {
    format!("{number:a>40}")
}

pub fn files_of(name: &str) -> Files {
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    fs::read_dir(checkpoint(name)).unwrap().flatten().map(read).collect()
}

impl Hub {
    pub fn serving(files: Files) -> Self {
        let state = Arc::new(Mutex::new(State { commits: vec![files], ..State::default() }));
        let listen = |is_storage: bool| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = format!("http://{}", listener.local_addr().unwrap());
            let state = state.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    thread::spawn(move || serve(stream, &state, is_storage));
                }
            });
            address
        };
        state.lock().unwrap().storage = listen(true);
        Self { address: listen(false), home: TempDir::new().unwrap(), state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn plan(&self, file: &'static str, faults: impl IntoIterator<Item = Fault>) {
        self.state().faults.insert(file, faults.into_iter().collect());
    }

    pub fn gets_of(&self, file: &str) -> Vec<Get> {
        self.state().gets.iter().filter(|get| get.file == file).cloned().collect()
    }

    /// How many requests arrive while `action` runs.
    pub fn requests_during<T>(&self, action: impl FnOnce() -> T) -> usize {
        let before = self.state().requests;
        action();
        self.state().requests - before
    }

    pub fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--test--model")
    }

    pub fn mlxcel(&self, words: &str) -> Command {
        let mut command = bare_mlxcel();
        command.args(words.split_whitespace());
        self.direct(command)
    }

    pub fn direct(&self, mut command: Command) -> Command {
        for (name, _) in std::env::vars_os() {
            if ["HF_", "HUGGING", "TRANSFORMERS_"]
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
            {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path());
        command.env("NO_PROXY", "127.0.0.1");
        command
    }
}

pub fn etag(file: &str, bytes: &[u8]) -> String {
    let hash = if file.ends_with(".safetensors") {
        digest(&SHA256, bytes)
    } else {
        digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat(),
        )
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

struct Reply {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    fault: Option<Fault>,
}

impl Reply {
    fn new(status: u16, headers: Vec<String>, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers, body: body.into(), fault: None }
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, is_storage: bool) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    state.lock().unwrap().requests += 1;
    if head.is_empty() || state.lock().unwrap().is_down {
        return;
    }
    let Reply { status, mut headers, mut body, fault } =
        answer(&head, &mut state.lock().unwrap(), is_storage);
    if !matches!(fault, Some(Fault::Cuts { states_length: false })) {
        headers.push(format!("Content-Length: {}", body.len()));
    }
    match fault {
        _ if head[0].starts_with("HEAD") => body.clear(),
        Some(Fault::Cuts { .. } | Fault::Stalls | Fault::Moves) => body.truncate(body.len() / 2),
        Some(Fault::Garbles) => body.fill(b' '),
        _ => {}
    }
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    _ = write!(stream, "HTTP/1.1 {status} X\r\n{headers}Connection: close\r\n\r\n");
    _ = stream.write_all(&body);
    if let Some(Fault::Stalls) = fault {
        _ = stream.read(&mut [0]);
    }
}

fn answer(head: &[String], state: &mut State, is_storage: bool) -> Reply {
    let header = |start: &str| {
        head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()))
    };
    let path = head[0].split(' ').nth(1).unwrap();
    let token = header("authorization: bearer ");
    state.has_token_reached_storage |= is_storage && token.is_some();
    if state.wants_token && !is_storage && token.as_deref() != Some("secret") {
        return Reply::new(401, Vec::new(), "");
    }
    let missing = |code: &str| Reply::new(404, vec![format!("X-Error-Code: {code}")], "");
    let (revision, file) = match path.splitn(6, '/').collect::<Vec<_>>()[..] {
        ["", "test", _, "resolve", revision, file] => (revision, Some(file)),
        ["", "api", "models", "test", _, rest] => (rest.trim_start_matches("revision/"), None),
        _ => return missing("RepoNotFound"),
    };
    if state.is_simple_mirror && revision != "main" {
        return Reply::new(404, Vec::new(), "");
    }
    let last = state.commits.len() - 1;
    let is_named =
        |&number: &usize| [commit(number), format!("v{number}")].contains(&revision.into());
    let Some(number) = (0..=last).find(is_named).or((revision == "main").then_some(last)) else {
        return missing("RevisionNotFound");
    };
    let Some(file) = file else {
        let siblings =
            Vec::from_iter(state.commits[number].keys().map(|name| json!({"rfilename": name})));
        return Reply::new(200, Vec::new(), json!({"siblings": siblings}).to_string());
    };
    let mut headers = vec![format!("X-Repo-Commit: {}", commit(number))];
    let Some(bytes) = state.commits[number].get(file).cloned() else {
        headers.push("X-Error-Code: EntryNotFound".into());
        headers.retain(|_| !state.is_simple_mirror);
        return Reply::new(404, headers, "");
    };
    if file.ends_with(".safetensors") && !is_storage {
        headers.push(format!("Location: {}{path}", state.storage));
        let tag = if state.redirect == Redirect::WithPlainTag { "ETag" } else { "X-Linked-Etag" };
        headers.push(format!("{tag}: \"{}\"", etag(file, &bytes)));
        if state.redirect == Redirect::AsTheHub {
            let size = state.stated_size.unwrap_or(bytes.len() as u64);
            headers.push(format!("X-Linked-Size: {size}"));
        }
        return Reply::new(302, headers, "Found");
    }
    if is_storage {
        headers.clear();
    }
    headers.push(format!("ETag: \"{}\"", etag(file, &bytes)));
    if head[0].starts_with("HEAD") {
        return Reply::new(200, headers, bytes);
    }
    let from =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    state.gets.push(Get { file: file.into(), from, time: Instant::now() });
    let fault = state.faults.get_mut(file).and_then(VecDeque::pop_front);
    if let Some(Fault::Moves) = fault {
        let mut files = state.commits[last].clone();
        files.values_mut().for_each(|bytes| bytes.fill(b' '));
        state.commits.push(files);
    }
    match fault {
        Some(Fault::Limits(limit)) => Reply::new(429, vec![format!("RateLimit: {limit}")], ""),
        Some(Fault::Busy(wait)) => {
            let headers = Vec::from_iter(wait.map(|seconds| format!("Retry-After: {seconds}")));
            Reply::new(503, headers, "<html>Busy</html>")
        }
        fault if from == 0 || matches!(fault, Some(Fault::IgnoresRange)) => {
            Reply { fault, ..Reply::new(200, headers, bytes) }
        }
        fault => {
            headers.push(format!(
                "Content-Range: bytes {from}-{}/{}",
                bytes.len() - 1,
                bytes.len()
            ));
            Reply { fault, ..Reply::new(206, headers, &bytes[from..]) }
        }
    }
}
