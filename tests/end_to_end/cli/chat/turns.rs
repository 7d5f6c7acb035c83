//! Turns, and Ctrl-C during one.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::*;

#[test]
fn each_turn_answers_the_whole_conversation_until_a_reset() {
    let answer = |messages| {
        mlxcel("generate -n 6", checkpoint("llama"))
            .arg("--messages")
            .arg(file_with(format!("{messages}")).path())
            .json()["text"]
            .clone()
    };
    let first = answer(json!([{"role": "user", "content": "one"}]));
    let second =
        answer(json!([{"role": "user", "content": "one"}, {"role": "assistant", "content": first},
            {"role": "user", "content": "two"}]));
    let output = mlxcel("chat -n 6", checkpoint("llama"))
        .with_stdin(b"one\n\ntwo\n/reset\none\n/exit\nunread\n");
    let expected: String =
        [&first, &second, &first].map(|text| format!("{}\n", text.as_str().unwrap())).concat();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
}

#[test]
fn ctrl_c_stops_the_answer_and_not_the_program() {
    // The window keeps an endless answer's memory flat.
    let mut command =
        mlxcel("chat --ignore-eos --context-length 1000000000", checkpoint("mistral"));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"one\n/help\n").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 1]).unwrap();
    assert!(
        Command::new("sh")
            .arg("-c")
            .arg(format!("kill -INT {}", child.id()))
            .status()
            .unwrap()
            .success()
    );
    let output = child.wait_with_output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && notes.starts_with("[stopped]\n") && notes.contains("/reset"),
        "{notes}"
    );
}
