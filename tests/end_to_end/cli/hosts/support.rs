//! Workers, and the addresses that they share with a first host.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::support::mlxcel;

pub struct Hosts(pub Vec<String>);

/// A process that is killed if a test fails.
pub struct Process(pub Child);

impl Hosts {
    /// The ports lie below those that the system hands out, so nothing takes them meanwhile.
    pub fn new(count: usize) -> Self {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        let next = || {
            let offset = process::id() % 20 * 1000 + TAKEN.fetch_add(1, Ordering::Relaxed);
            format!("127.0.0.1:{}", 10_000 + offset % 20_000)
        };
        let free =
            std::iter::repeat_with(next).filter(|address| TcpListener::bind(address).is_ok());
        Self(free.take(count).collect())
    }

    /// What messages call a host.
    pub fn name(&self, rank: usize) -> String {
        format!("host {rank} ({})", self.0[rank])
    }

    pub fn command(&self, words: &str, model: impl AsRef<Path>) -> Command {
        mlxcel(&format!("{words} --hosts {}", self.0.join(",")), model.as_ref())
    }

    pub fn worker(&self, rank: usize, flags: &str, model: impl AsRef<Path>) -> Command {
        self.command(&format!("worker --rank {rank} {flags}"), model)
    }

    pub fn start_workers(&self, flags: &str, model: impl AsRef<Path>) -> Vec<Process> {
        let start = |rank| Process::waiting(&mut self.worker(rank, flags, &model));
        (1..self.0.len()).map(start).collect()
    }
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Returns when the worker listens.
    pub fn waiting(worker: &mut Command) -> Self {
        let mut process = Self::start(worker);
        let mut line = String::new();
        let stderr = process.0.stderr.as_mut().unwrap();
        BufReader::with_capacity(1, stderr).read_line(&mut line).unwrap();
        assert!(line.contains("is waiting for the first host"), "{line}");
        process
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// Waits for the exit `status`, and returns the rest of stderr.
    #[track_caller]
    pub fn ends(mut self, status: i32) -> String {
        let mut log = String::new();
        self.0.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{log}");
        log
    }

    #[track_caller]
    pub fn fails(self, expected: &str) {
        let log = self.ends(1);
        assert!(log.contains(expected), "`{expected}` is not in: {log}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[track_caller]
pub fn all_end_well(workers: Vec<Process>) {
    for worker in workers {
        worker.ends(0);
    }
}
