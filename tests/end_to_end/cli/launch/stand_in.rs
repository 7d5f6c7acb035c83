//! An agent that records how it was started, and then obeys the lines of its stdin.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use crate::support::http::{MESSAGES, Reply, Server};
use crate::support::media::programs;
use crate::support::*;

const SCRIPT: &str = r#"
printf '%s\0' "$@" > $$.arguments
env -0 > $$.environment
trap 'echo interrupted; again=yes' INT
trap 'echo > $$.ended; exit 7' TERM
echo $$
while read -r line || [ "$again" ]; do again=; eval "$line"; done"#;

pub struct Agents {
    folder: TempDir,
    pub home: TempDir,
}

pub struct Launched {
    pub process: Child,
    pub agent_id: u32,
    pub arguments: Vec<String>,
    pub environment: HashMap<String, String>,
}

impl Agents {
    pub fn new() -> Self {
        let folder = programs(&["claude", "codex", "opencode"].map(|name| (name, SCRIPT)));
        Self { folder, home: TempDir::new().unwrap() }
    }

    /// `words` must name a port, so that no test asks the default one.
    pub fn command(&self, words: &str) -> Command {
        assert!(words.contains("--port"));
        let mut command = bare_mlxcel();
        command.arg("launch").args(words.split_whitespace()).current_dir(checkpoint(""));
        command.env("PATH", self.folder.path()).env("HOME", self.home.path());
        command.env_remove("MLXCEL_API_KEY");
        command
    }

    /// Returns once the agent runs. As in a shell, `launch` leads a process group.
    pub fn start(&self, command: &mut Command) -> Launched {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.process_group(0).spawn().unwrap();
        let Ok(agent_id) = read_line(&mut process).parse() else {
            panic!("{:?}", process.wait_with_output());
        };
        let record = |name| {
            let text = fs::read_to_string(self.folder.path().join(format!("{agent_id}.{name}")));
            Vec::from_iter(text.unwrap().split_terminator('\0').map(String::from))
        };
        let variable = |line: &String| line.split_once('=').map(|(a, b)| (a.into(), b.into()));
        let environment = record("environment").iter().filter_map(variable).collect();
        Launched { process, agent_id, arguments: record("arguments"), environment }
    }

    pub fn was_asked_to_end(&self, launched: &Launched) -> bool {
        self.folder.path().join(format!("{}.ended", launched.agent_id)).exists()
    }
}

fn read_line(process: &mut Child) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line.trim().into()
}

impl Launched {
    pub fn read_line(&mut self) -> String {
        read_line(&mut self.process)
    }

    /// The server of a stand-in for Claude Code.
    pub fn url(&self) -> String {
        self.environment["ANTHROPIC_BASE_URL"].clone()
    }

    /// Asks as Claude Code would.
    pub fn ask(&self) -> Reply {
        let [key, model] =
            ["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_MODEL"].map(|name| &self.environment[name]);
        send(&self.url(), MESSAGES, key, model)
    }

    /// Has the agent run a last command.
    pub fn end(&mut self, line: &str) -> Output {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.wait()
    }

    pub fn wait(&mut self) -> Output {
        let [mut stdout, mut stderr] = [Vec::new(), Vec::new()];
        std::io::copy(self.process.stdout.as_mut().unwrap(), &mut stdout).unwrap();
        std::io::copy(self.process.stderr.as_mut().unwrap(), &mut stderr).unwrap();
        Output { status: self.process.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// Sends a short request that the routes of all three APIs take.
pub fn send(url: &str, route: &str, key: &str, model: &str) -> Reply {
    let address = url.strip_prefix("http://").unwrap().trim_end_matches("/v1").into();
    let body = if route.ends_with("responses") {
        json!({"model": model, "input": "hi", "max_output_tokens": 2})
    } else {
        json!({"model": model, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2})
    };
    let header = format!("Authorization: Bearer {key}\r\n");
    Reply::read(Server { address, process: None }.open(route, &header, body))
}

pub fn is_listening(url: &str) -> bool {
    TcpStream::connect(url.strip_prefix("http://").unwrap()).is_ok()
}

/// A port on which nothing listens. It stays ours while the connection lives.
pub fn closed_port() -> (u16, [TcpStream; 2]) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near.local_addr().unwrap().port(), [near, listener.accept().unwrap().0])
}

pub fn port_of(server: &Server) -> &str {
    server.address.rsplit_once(':').unwrap().1
}

pub fn kill(arguments: &str) {
    Command::new("sh").arg("-c").arg(format!("kill {arguments}")).stdout_text();
}

#[track_caller]
pub fn eventually(is_done: impl Fn() -> bool) {
    let waits = (0..6000).take_while(|_| !is_done());
    assert!(waits.map(|_| thread::sleep(Duration::from_millis(10))).count() < 6000);
}

pub fn is_empty(folder: impl AsRef<Path>) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}
