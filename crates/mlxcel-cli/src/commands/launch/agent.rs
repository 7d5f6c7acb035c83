//! The agents that can be launched.

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use ureq::http::Uri;

use super::endpoint::Endpoint;
use super::{claude, codex, opencode};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Agent {
    /// Claude Code
    Claude,
    /// Codex CLI
    Codex,
    /// opencode
    Opencode,
}

impl Agent {
    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Opencode => "opencode",
        }
    }

    fn package(self) -> &'static str {
        match self {
            Self::Claude => "@anthropic-ai/claude-code",
            Self::Codex => "@openai/codex",
            Self::Opencode => "opencode-ai",
        }
    }

    /// The context below which the agent's instructions and its reserves leave little for the work.
    pub fn least_context(self) -> usize {
        match self {
            Self::Claude => 64_000,
            Self::Codex | Self::Opencode => 32_000,
        }
    }

    pub fn find_program(self) -> Result<PathBuf> {
        let (name, package) = (self.name(), self.package());
        let is_program = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let folders = env::var_os("PATH").unwrap_or_default();
        let found = env::split_paths(&folders).map(|folder| folder.join(name)).find(is_program);
        found.with_context(|| {
            format!("{name} is not on the PATH; install it with `npm install -g {package}`")
        })
    }

    /// Points the agent that `command` runs at `endpoint`. The user's arguments go after these.
    pub fn configure(self, command: &mut Command, endpoint: &Endpoint) -> Result<()> {
        let no_proxy = no_proxy_with(&endpoint.url)?;
        command.env("NO_PROXY", &no_proxy).env("no_proxy", &no_proxy);
        match self {
            Self::Claude => claude::configure(command, endpoint),
            Self::Codex => codex::configure(command, endpoint),
            Self::Opencode => opencode::configure(command, endpoint)?,
        }
        Ok(())
    }
}

/// The hosts that the user's proxy is not asked for, and that of `url`. A proxy would see every prompt.
fn no_proxy_with(url: &str) -> Result<String> {
    let url: Uri = url.parse()?;
    let lists = ["no_proxy", "NO_PROXY"].map(|name| env::var(name).unwrap_or_default());
    let mut hosts =
        Vec::from_iter(lists.iter().map(String::as_str).filter(|list| !list.is_empty()));
    // A star means every host only if it stands alone.
    if hosts.contains(&"*") {
        return Ok("*".into());
    }
    hosts.dedup();
    hosts.extend(url.host().map(|host| host.trim_matches(['[', ']'])));
    Ok(hosts.join(","))
}
