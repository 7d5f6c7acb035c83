//! A real agent under `mlxcel launch`, for a user whose own settings name another provider.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

pub struct User {
    pub home: TempDir,
    pub work: TempDir,
    program: PathBuf,
    /// Stands for the user's provider and proxy. Nothing may connect to it.
    elsewhere: TcpListener,
    settings: Option<(PathBuf, String)>,
}

impl User {
    /// The agent is the program that `variable` names.
    pub fn new(variable: &str) -> Self {
        let program = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"));
        let [home, work] = [(); 2].map(|()| TempDir::new().unwrap());
        let elsewhere = TcpListener::bind("127.0.0.1:0").unwrap();
        elsewhere.set_nonblocking(true).unwrap();
        Self { home, work, program: program.into(), elsewhere, settings: None }
    }

    /// Writes a file below the home folder. `ELSEWHERE` in it stands for the other provider.
    pub fn with_settings(mut self, file: &str, content: &str) -> Self {
        let path = self.home.path().join(file);
        let content = content.replace("ELSEWHERE", &self.elsewhere_url());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &content).unwrap();
        self.settings = Some((path, content));
        self
    }

    /// The agent by itself.
    pub fn agent(&self) -> Command {
        self.confine(Command::new(&self.program))
    }

    /// `mlxcel launch` with these `flags`. What is added goes to the agent.
    pub fn launch(&self, flags: &str) -> Command {
        let mut command = self.confine(bare_mlxcel());
        command.arg("launch").arg(self.program.file_name().unwrap());
        command.args(flags.split_whitespace()).arg("--");
        command.envs(["HTTP_PROXY", "http_proxy"].map(|name| (name, self.elsewhere_url())));
        command
    }

    /// Runs `command`, which prints a line of JSON for each event.
    pub fn events_of(&self, command: &mut Command) -> Vec<Value> {
        let output = command.stdout_text();
        assert_eq!(self.elsewhere.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        if let Some((path, content)) = &self.settings {
            assert_eq!(fs::read_to_string(path).unwrap(), *content);
        }
        output.lines().map(|line| serde_json::from_str(line).expect(&output)).collect()
    }

    fn confine(&self, mut command: Command) -> Command {
        let path = format!("{}:/usr/bin:/bin", self.program.parent().unwrap().display());
        command.env_clear().env("HOME", self.home.path()).env("PATH", path);
        command.current_dir(self.work.path()).stdin(Stdio::null());
        command
    }

    fn elsewhere_url(&self) -> String {
        format!("http://{}", self.elsewhere.local_addr().unwrap())
    }
}

/// The manual's section on agents, with this address for the server's.
pub fn manual_for(address: &str) -> String {
    let manual = fs::read_to_string(fixtures().join("../../docs/guides/coding-agents.md")).unwrap();
    manual.replace("127.0.0.1:8080", address)
}
