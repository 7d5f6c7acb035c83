//! The command line as people who know ollama or mlx-lm type it, and files as they save them.

use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::support::*;

/// `MODEL` in `words` stands for a fixture.
fn typed(words: &str) -> Command {
    let mut command = bare_mlxcel();
    let word =
        |word| if word == "MODEL" { checkpoint("llama") } else { std::path::PathBuf::from(word) };
    command.args(words.split_whitespace().map(word));
    command
}

fn streams(output: Output) -> (String, String) {
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap()).into()
}

fn batch(lines: &str) -> (Vec<Value>, String) {
    let (records, notes) =
        streams(typed("generate MODEL -n 3 --batch -").with_stdin(lines.as_bytes()));
    (records.lines().map(|record| serde_json::from_str(record).unwrap()).collect(), notes)
}

#[test]
fn the_model_and_the_text_need_no_flag() {
    let expected = typed("generate -m MODEL -p hi -n 3 --temp 0.5 --seed 1").stdout_text();
    for words in ["-m MODEL hi", "MODEL hi", "MODEL -p hi", "hi -m MODEL --chat-template-args {}"] {
        assert_eq!(
            typed(&format!("generate {words} -n 3 --temperature 0.5 --seed 1")).stdout_text(),
            expected
        );
    }
    assert_eq!(typed("inspect MODEL").env("MLXCEL_MODEL", "other").json()["model_type"], "llama");
    typed("generate -m MODEL two words").fails(1, "in quotes");
    typed("inspect -m MODEL other").fails(1, "names the model already");
    typed("run MODEL").fails(2, "mlxcel chat MODEL");
    typed("pull MODEL").fails(2, "mlxcel models pull");
}

#[test]
fn limits_and_end_tokens_are_spelt_as_in_mlx_lm() {
    let ids = |flags: &str| {
        typed(&format!("generate MODEL hi --context-length 40 {flags}")).json()["token_ids"].take()
    };
    let all = ids("-n -1 --ignore-eos");
    assert_eq!(all, ids("--ignore-eos"));
    let vocabulary = read_json(checkpoint("llama/tokenizer.json"))["model"]["vocab"].take();
    let (first, _) = vocabulary.as_object().unwrap().iter().find(|(_, id)| **id == all[0]).unwrap();
    assert_eq!(ids(&format!("--extra-eos-token={first} --extra-eos-token <unk>")), json!([all[0]]));
    typed("generate MODEL hi --extra-eos-token nothing").fails(1, "is not a token of this model");
}

#[test]
fn piped_text_joins_the_prompt_on_request_and_is_otherwise_pointed_out() {
    let (joined, _) = streams(typed("tokenize MODEL -p Sum --prompt-file -").with_stdin(b"notes"));
    assert!(joined.starts_with("<s>user: Sum\n\nnotes|"), "{joined}");
    let (alone, notes) = streams(typed("tokenize MODEL -p Sum").with_stdin(b""));
    assert!(alone.starts_with("<s>user: Sum|") && notes.contains("--prompt-file -"), "{notes}");
}

#[test]
fn a_schema_may_be_inline_or_wrapped_and_its_slips_are_pointed_out() {
    let run = |schema: &str| {
        streams(typed("generate MODEL hi -n 8").args(["--json-schema", schema]).output().unwrap())
    };
    for schema in [
        r#"{"const": 7, /* a comment */}"#,
        r#"{"name": "a", "strict": true, "schema": {"const": 7}}"#,
        r#"{"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 7}}}"#,
    ] {
        let (answer, notes) = run(schema);
        assert!(answer == "7\n" && !notes.contains("warning"), "{schema}: {answer} {notes}");
    }
    assert!(run(r#"{"age": "integer"}"#).1.contains("`age` is not a keyword"));
    assert!(run(r#"{"items": {"propertes": {}}}"#).1.contains("is `properties` meant?"));
}

#[test]
fn a_template_may_come_in_json() {
    let prompt = |content: &str| {
        let file = file_with(content);
        streams(
            typed("tokenize MODEL hi").arg("--chat-template").arg(file.path()).output().unwrap(),
        )
    };
    assert!(prompt(r#"{"chat_template": "inner"}"#).0.starts_with("inner\n"));
    assert!(prompt(r#"{"template": "inner"}"#).1.contains("has no `chat_template`"));
}

#[test]
fn conversations_are_read_as_other_tools_save_them() {
    for content in [
        r#"[{"role": "user", "content": "hi"}, // mine
        ]"#,
        r#"{"model": "a", "messages": [{"role": "user", "content": "hi"}], "temperature": 0}"#,
        r#"{"id": 1, "conversations": [{"from": "human", "value": "hi"}]}"#,
    ] {
        let file = file_with(content);
        let prompt = typed("tokenize MODEL --messages").arg(file.path()).json()["prompt"].take();
        assert_eq!(prompt, "<s>user: hi|assistant:", "{content}");
    }
}

#[test]
fn a_quote_in_a_comment_leaves_the_text_alone() {
    for comment in ["// a 5\" disk\n", "/* a 5\" disk */"] {
        let message = r#"{"role": "user", "content": "NaN // Infinity?"}"#;
        let file = file_with(format!(r#"{{{comment} "messages": [{message}], "id": NaN}}"#));
        let prompt = typed("tokenize MODEL --messages").arg(file.path()).json()["prompt"].take();
        assert_eq!(prompt, "<s>user: NaN // Infinity?|assistant:", "{comment}");
    }
}

#[test]
fn batch_lines_are_read_as_other_tools_save_them() {
    let expected = batch(r#"{"prompt": "hi", "max_tokens": 2}"#).0.remove(0);
    let messages = json!([{"role": "user", "content": "hi"}]);
    for lines in [
        r#"{"prompt": "hi", "max_tokens": 2.0, "seed": -1, "answer": "4", "idx": 1, "step": 1}"#.to_owned(),
        "```json\n{\"prompt\": \"hi\", \"max_tokens\": \"2\", \"top_k\": NaN}\n```".into(),
        "// mine\n{\"prompt\": \"hi\", \"max_tokens\": 2,},\n".into(),
        format!("{:#}", json!([{"prompt": messages, "max_new_tokens": 2}])),
        format!("{:#}", json!({"prompt_token_ids": expected["prompt_token_ids"], "max_tokens": 2})),
        json!({"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "a", "messages": messages, "max_completion_tokens": 2}}).to_string(),
    ] {
        let (records, notes) = batch(&lines);
        assert_eq!(records.len(), 1, "{lines}: {notes}");
        assert_eq!(records[0]["token_ids"], expected["token_ids"], "{lines}: {}", records[0]);
        assert_eq!(records[0]["custom_id"].is_null(), !lines.contains("custom_id"));
    }
    for field in ["logprobs", "top_logprobs"] {
        let (records, _) = batch(&json!({"prompt": "hi", field: 1}).to_string());
        assert_eq!(records[0]["top_logprobs"][0].as_array().unwrap().len(), 1, "{field}");
    }
    let (records, _) = batch(r#"{"prompt": "hi", "chat_template_kwargs": {"bos_token": "<unk>"}}"#);
    assert_eq!(records[0]["prompt_token_ids"][0], 3);
}

#[test]
fn a_broken_first_line_is_not_taken_for_an_array() {
    let (records, notes) = batch("[INFO] started\n{\"prompt\": \"hi\"}");
    assert_eq!(records.len(), 2, "{notes}");
    assert!(records[0]["error"].is_string() && records[1]["token_ids"].is_array());
}

#[test]
fn an_extra_column_is_one_warning_and_a_slip_is_an_error() {
    let (records, notes) = batch(&"{\"prompt\": \"hi\", \"answer\": 4}\r".repeat(3));
    assert_eq!(records.len(), 3);
    assert_eq!(notes.matches("answer").count(), 1, "{notes}");
    for (field, value, expected) in [
        ("max_token", json!(1), "is `max_tokens` meant?"),
        ("topP", json!(1), "is `top_p` meant?"),
        ("image", json!("a.png"), "is `images` meant?"),
        ("max_tokens", json!(2.5), "`max_tokens` is wrong"),
    ] {
        let (records, _) = batch(&json!({"prompt": "hi", field: value}).to_string());
        assert!(records[0]["error"].as_str().unwrap().contains(expected), "{}", records[0]);
    }
}

#[test]
fn chat_has_ollamas_commands_and_its_quotes() {
    let chat = |input: &str| streams(typed("chat MODEL -n 6").with_stdin(input.as_bytes()));
    let alone = |flags: &str, text: &str| {
        typed(&format!("generate MODEL -n 6 {flags}")).arg(text).stdout_text()
    };
    assert_eq!(chat("\"\"\"one\n/bye\"\"\"\n/bye\nunread\n").0, alone("", "one\n/bye"));
    assert_eq!(
        chat("/set temp 2\n/set parameter seed 1\none\n").0,
        alone("--temp 2 --seed 1", "one")
    );
    assert_eq!(chat("/set system Be brief\n/clear\n/usr/bin?\n").0, {
        typed("generate MODEL /usr/bin? -n 6").args(["--system-prompt", "Be brief"]).stdout_text()
    });
    let (answers, notes) = chat("/sav\n");
    assert!(answers.is_empty() && notes.contains("unknown command /sav"), "{notes}");
    assert!(chat("/image cat.png\n").1.contains("reads only text"));

    let image = checkpoint("llava/wide.png");
    let inline = mlxcel("chat -n 6", checkpoint("llava"))
        .with_stdin(format!("/image {} What is it?\n", image.display()).as_bytes());
    let mut by_flag = mlxcel("generate -n 6", checkpoint("llava"));
    assert_eq!(
        streams(inline).0,
        by_flag.arg("What is it?").arg("--image").arg(image).stdout_text()
    );
}

#[test]
fn a_full_chat_forgets_its_oldest_turns() {
    let output = typed("chat MODEL -n 4 --context-length 100")
        .with_stdin("a question\n".repeat(8).as_bytes());
    assert!(output.status.success());
    assert!(streams(output).1.contains("the oldest turns are forgotten"));
}
