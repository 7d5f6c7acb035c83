//! A running `mlxcel serve`, and just enough of an HTTP client for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::Value;

pub const CHAT: &str = "POST /v1/chat/completions";
pub const TEXT: &str = "POST /v1/completions";
pub const RESPONSES: &str = "POST /v1/responses";
pub const MESSAGES: &str = "POST /v1/messages";

pub struct Server {
    pub address: String,
    pub process: Option<Child>,
}

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command
            .args(["--port", "0"])
            .env_remove("MLXCEL_API_KEY")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines =
            BufReader::new(process.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let line = lines.find(|line| !line.contains("read from the disk")).unwrap_or_default();
        let address = line.trim().strip_prefix("listening on http://").expect(&line).to_owned();
        Self { address, process: Some(process) }
    }

    /// Sends a request and leaves its reply unread. `headers` each end in a line break.
    pub fn open(&self, route: &str, headers: &str, body: impl ToString) -> TcpStream {
        let (mut connection, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        write!(
            connection,
            "{route} HTTP/1.0\r\nContent-Length: {}\r\n{headers}\r\n{body}",
            body.len()
        )
        .unwrap();
        connection
    }

    pub fn send(&self, route: &str, body: impl ToString) -> Reply {
        Reply::read(self.open(route, "", body))
    }

    pub fn signal(&self, name: &str) {
        let process = self.process.as_ref().unwrap().id();
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{name} {process}"))
                .status()
                .unwrap()
                .success()
        );
    }

    /// Sends a signal, and waits for the end.
    pub fn stop(mut self, signal: &str) -> Output {
        self.signal(signal);
        self.process.take().unwrap().wait_with_output().unwrap()
    }

    /// The most memory that the process has held.
    #[cfg(target_os = "linux")]
    pub fn peak_mb(&self) -> u64 {
        let process = self.process.as_ref().unwrap().id();
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024 / 1_000_000
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.send("GET /metrics", "").body;
        text.lines()
            .find_map(|line| line.strip_prefix(&format!("mlxcel_{name} "))?.parse().ok())
            .expect(&text)
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, value: f64) {
        for _ in 0..6000 {
            if self.metric(name) == value {
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
        panic!("{name} never became {value}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            _ = process.kill();
            _ = process.wait();
        }
    }
}

impl Reply {
    pub fn read(mut connection: TcpStream) -> Self {
        let mut text = String::new();
        connection.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream, which must end as OpenAI's do.
    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect(&self.body);
        events
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }

    /// The events of a stream, each of which must be named after its type.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let read = |event: &str| {
            let (name, data) = event.split_once("\ndata: ").expect(&self.body);
            let data: Value = serde_json::from_str(data).unwrap();
            assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
            data
        };
        self.body.split_terminator("\n\n").map(read).collect()
    }

    #[track_caller]
    pub fn fails(&self, status: u16, expected: &str) {
        let error: Value = serde_json::from_str(&self.body).expect(&self.body);
        assert!(
            self.status == status && error["error"]["message"].as_str().unwrap().contains(expected),
            "{}: {error}",
            self.status
        );
    }
}
