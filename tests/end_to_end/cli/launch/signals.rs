//! What signals do to an agent and its server.

use std::process::Command;

use super::stand_in::*;
use crate::support::*;

fn launch() -> (Launched, Agents) {
    let agents = Agents::new();
    (agents.start(&mut agents.command("claude llama --port 0")), agents)
}

#[test]
fn ctrl_c_reaches_the_agent_alone() {
    let (mut launched, _agents) = launch();
    // A server ends at once on the second.
    for _ in 0..2 {
        kill(&format!("-s INT -- -{}", launched.process.id()));
        assert_eq!(launched.read_line(), "interrupted");
        launched.ask().json();
    }
    let output = launched.end("trap - INT; kill -INT $$");
    assert_eq!(output.status.code(), Some(130));
    assert!(!is_listening(&launched.url()));
}

#[test]
fn a_request_to_end_is_passed_on() {
    let (mut launched, _agents) = launch();
    kill(&launched.process.id().to_string());
    assert_eq!(launched.wait().status.code(), Some(7));
    assert!(!is_listening(&launched.url()));
}

#[test]
fn nothing_outlives_a_kill() {
    let (launched, agents) = launch();
    kill(&format!("-9 {}", launched.process.id()));
    eventually(|| !is_listening(&launched.url()) && agents.was_asked_to_end(&launched));

    let (launched, _agents) = launch();
    kill(&format!("-s KILL -- -{}", launched.process.id()));
    eventually(|| !is_listening(&launched.url()));
}

#[test]
fn a_server_that_dies_is_reported_after_the_agent() {
    let (mut launched, _agents) = launch();
    let processes =
        || Command::new("ps").args(["-A", "-ww", "-o", "pid=,ppid=,stat=,args="]).stdout_text();
    let parent = launched.process.id().to_string();
    let child = |mark: &str| {
        let processes = processes();
        let mut children =
            processes.lines().filter(|line| line.split_whitespace().nth(1) == Some(&parent));
        Some(children.find(|line| line.contains(mark))?.to_owned())
    };
    let server = child(" serve ").unwrap();
    assert!(!server.contains(&launched.environment["ANTHROPIC_AUTH_TOKEN"]));
    kill(&format!("-9 {}", server.split_whitespace().next().unwrap()));
    eventually(|| child(" Z").is_some() && !is_listening(&launched.url()));
    let output = launched.end("exit 3");
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(notes.contains("the server ended before the agent, with signal: 9"), "{notes}");
    assert_eq!(output.status.code(), Some(3));
}
