//! A server for one agent alone: on a free port, with a key, and silent once it is ready.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::leash::Leash;
use crate::client::Client;
use crate::terminal::{self, progress};

/// How much of its log is shown if the server ends before the agent.
const KEPT_LINES: usize = 10;

pub struct OwnServer {
    process: Child,
    _leash: Leash,
    /// Closing it stops the server.
    pipe: Option<ChildStdin>,
    log: Option<JoinHandle<VecDeque<String>>>,
}

impl OwnServer {
    /// Returns once the model is loaded. `flags` are those of `mlxcel serve`.
    pub fn start(model: &Path, flags: &[OsString], key: Option<String>) -> Result<(Self, Client)> {
        let key = key.map_or_else(made_up_key, Ok)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--host=127.0.0.1", "--port=0"]).args(flags).arg("--").arg(model);
        command.env("MLXCEL_API_KEY", &key).env_remove("MLXCEL_MODEL");
        // In a group of its own, it gets no Ctrl-C that is typed in the agent.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = command.spawn().context("cannot start the server")?;
        let stderr = process.stderr.take().context("the server has no stderr")?;
        let (_leash, pipe) = Leash::attach(&mut process)?;
        let mut server = Self { process, _leash, pipe, log: None };
        let lines = BufReader::new(stderr).split(b'\n').map_while(io::Result::ok);
        let mut lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        let Some(url) = progress::during("loading the model", || await_url(&mut lines))? else {
            bail!("the server ended before it was ready, with {}", server.process.wait()?);
        };
        server.log = Some(thread::spawn(move || last_of(lines)));
        Ok((server, Client::new(url, Some(key))))
    }
}

/// Stops the server, and waits until its memory is free and its prefix cache is on the disk.
impl Drop for OwnServer {
    fn drop(&mut self) {
        if let (Ok(Some(status)), Some(log)) = (self.process.try_wait(), self.log.take()) {
            terminal::note(format_args!(
                "warning: the server ended before the agent, with {status}"
            ));
            log.join().unwrap_or_default().into_iter().for_each(terminal::note);
        }
        if !matches!(self.process.try_wait(), Ok(Some(_))) {
            self.pipe = None;
            _ = progress::during("stopping the server", || self.process.wait());
        }
    }
}

fn made_up_key() -> Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("cannot make up a key: {error}"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

/// Passes on what the server says until it listens. `None` if it ends without an error of its own.
fn await_url(lines: &mut impl Iterator<Item = String>) -> Result<Option<String>> {
    while let Some(line) = lines.next() {
        if let Some(url) = line.strip_prefix("listening on ") {
            return Ok(Some(url.into()));
        }
        if let Some(cause) = line.strip_prefix("error: ") {
            let cause = Vec::from_iter([cause.to_owned()].into_iter().chain(lines));
            bail!("the server did not start: {}", cause.join("\n"));
        }
        terminal::note(line);
    }
    Ok(None)
}

fn last_of(lines: impl Iterator<Item = String>) -> VecDeque<String> {
    let mut kept = VecDeque::new();
    for line in lines {
        if kept.len() == KEPT_LINES {
            kept.pop_front();
        }
        kept.push_back(line);
    }
    kept
}
