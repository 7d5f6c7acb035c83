//! `mlxcel generate --batch`.

use serde_json::{Value, json};

use crate::support::*;

fn run(flags: &str, input: &[u8]) -> (Option<i32>, Vec<Value>) {
    let output = mlxcel(&format!("generate --dtype f32 --batch - {flags}"), checkpoint("llama"))
        .with_stdin(input);
    let records = String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    (output.status.code(), records)
}

#[test]
fn each_line_has_its_own_settings_and_the_answer_that_it_would_get_alone() {
    let lines = [
        json!({"id": "long", "prompt": "one", "max_tokens": 40, "ignore_eos": true}),
        json!({"prompt_ids": [60, 61, 62], "prompt_logprobs": true, "logprobs": true}),
        json!({"messages": [{"role": "user", "content": "two"}], "n": 2, "temperature": 1, "seed": 7}),
    ];
    let (status, records) =
        run("-n 5 --batch-size 2", lines.map(|line| format!("{line}\n")).concat().as_bytes());
    let alone = [
        "-p one -n 40 --ignore-eos",
        "--prompt-ids 60,61,62 -n 5 --logprobs --prompt-logprobs",
        "-p two -n 5 --temp 1 --seed 7",
        "-p two -n 5 --temp 1 --seed 8",
    ]
    .map(|flags| mlxcel(&format!("generate --dtype f32 {flags}"), checkpoint("llama")).json());
    assert_eq!((status, records.len()), (Some(0), 4));
    for (record, alone) in records.iter().zip(&alone) {
        for key in ["token_ids", "text", "finish_reason"] {
            assert_eq!(record[key], alone[key]);
        }
        assert_eq!(record["prompt_logprobs"].is_null(), alone["prompt_logprobs"].is_null());
    }
    assert_close("scores", &records[1]["prompt_logprobs"], &alone[1]["prompt_logprobs"], 1e-4);
    assert_close("logprobs", &records[1]["logprobs"], &alone[1]["logprobs"], 1e-4);
    let origins: Value = records
        .iter()
        .map(|record| json!([record["line"], record["id"], record["sample"]]))
        .collect();
    assert_eq!(origins, json!([[1, "long", 0], [2, null, 0], [3, null, 0], [3, null, 1]]));
}

#[test]
fn a_bad_line_gets_an_error_record_and_the_rest_go_on() {
    let lines = [
        (r#"{"prompt": "#, Some("EOF")),
        (r#"{"prompt": "fine"}"#, None),
        (r#"{"id": 3, "prompt": "x", "temprature": 1}"#, Some("temprature")),
        (r#"{"prompt_ids": [9999]}"#, Some("9999")),
        (r#"{"prompt": "x", "top_p": 7}"#, Some("top-p")),
        (r#"{"prompt": "x", "n": 0}"#, Some("n is 0")),
        (r#"{"prompt": "x", "stop_token_ids": [77], "logit_bias": {"77": 100}}"#, None),
        (r#"{"prompt": ""}"#, Some("empty")),
    ];
    let text = format!("\u{feff}{}", lines.map(|(line, _)| format!("{line}\r\n \r\n")).concat());
    let (status, records) =
        run("-n 2", &text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>());
    assert_eq!((status, records.len()), (Some(1), lines.len()));
    for (index, (record, (_, error))) in records.iter().zip(lines).enumerate() {
        assert_eq!(record["line"], 2 * index + 1);
        assert!(
            error.map_or(record["text"].is_string(), |error| record["error"]
                .as_str()
                .unwrap()
                .contains(error)),
            "{record}"
        );
    }
    assert_eq!(
        (&records[2]["id"], &records[6]["token_ids"], &records[6]["finish_reason"]),
        (&json!(3), &json!([77]), &json!("stop"))
    );
}

#[test]
fn more_lines_than_are_read_ahead_stay_in_order() {
    let lines: String = (0..40)
        .map(|index| {
            format!("{}\n", json!({"prompt_ids": [60 + index], "max_tokens": 1 + index % 7}))
        })
        .collect();
    let (_, records) = run("--batch-size 2", lines.as_bytes());
    assert_eq!(
        Value::from_iter(records.iter().map(|record| record["prompt_token_ids"][0].clone())),
        Value::from_iter(60..100)
    );
    mlxcel("generate -p x --batch-size 2", checkpoint("llama")).fails(2, "--batch-size");
}

#[test]
fn an_id_keeps_its_digits() {
    let ids =
        ["340282366920938463463374607431768211455", "340282366920938463463374607431768211454"];
    let lines = ids.map(|id| format!(r#"{{"id": {id}, "prompt": "x", /* a note */}}"#));
    for input in [lines.join("\n"), format!("[\n{},\n]", lines.join(",\n"))] {
        let output =
            mlxcel("generate -n 1 --batch -", checkpoint("llama")).with_stdin(input.as_bytes());
        let records = String::from_utf8(output.stdout).unwrap();
        assert_eq!(records.lines().count(), 2);
        for (record, id) in records.lines().zip(ids) {
            assert!(record.contains(&format!(r#""id":{id},"#)), "{record}");
        }
    }
}

#[test]
fn a_table_or_a_list_of_texts_is_told_from_json_lines() {
    for text in ["id,prompt\n1,Hello\n", "\"id\";\"prompt\"\r\n1;\"a\"", &"Hello\n".repeat(99)] {
        let file = file_with(text);
        let mut command = mlxcel("generate", checkpoint("llama"));
        command.arg("--batch").arg(file.path()).fails(1, "is not JSON Lines");
    }
}

#[test]
fn an_answer_that_is_cut_says_so_and_is_a_failure_if_it_was_to_be_json() {
    let schema = json!({"const": {"name": "a long enough value"}});
    let alone = |flags: &str, schema: Option<&Value>| {
        let mut command = mlxcel(&format!("generate -p x {flags}"), checkpoint("llama"));
        command.args(schema.iter().flat_map(|schema| ["--json-schema".into(), schema.to_string()]));
        let output = command.output().unwrap();
        let notes = String::from_utf8(output.stderr).unwrap();
        (output.status.code().unwrap(), notes.contains("the answer was cut"))
    };
    for flags in ["-n 4", "-n 4 --json"] {
        assert_eq!(alone(flags, None), (0, true));
        assert_eq!(alone(flags, Some(&schema)), (1, true));
    }
    assert_eq!(alone("--stop long", Some(&schema)), (1, true));
    assert_eq!(alone("-n 99", Some(&schema)), (0, false));
    assert_eq!(alone("-n 4 --ignore-eos", None), (0, false));

    for (more, fails) in [
        (json!({}), false),
        (json!({"json_schema": schema}), true),
        (json!({"regex": "a{50}"}), true),
        (json!({"json_schema": schema, "max_tokens": 99}), false),
    ] {
        let (status, records) =
            run("-n 4", with(json!({"prompt": "x"}), more).to_string().as_bytes());
        assert_eq!(status, Some(fails.into()));
        let is_cut =
            records[0]["incomplete"].as_str().is_some_and(|cause| cause.contains("was cut"));
        assert!(is_cut == fails && records[0]["text"].is_string(), "{}", records[0]);
    }
}
