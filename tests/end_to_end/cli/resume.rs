//! `generate --batch` with `--output` and `--resume`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const REQUESTS: &str = r#"{"id": "é", "prompt_ids": [5, 6], "n": 3, "seed": 1}

{"id": "broken", "prompt_ids": [5], "top_p": "high"}
{"custom_id": "wrapped", "body": {"prompt": "hello", "n": "2", "seed": 20}}
{"prompt_ids": [9]}
"#;

struct Job {
    _folder: TempDir,
    input: PathBuf,
    output: PathBuf,
}

impl Job {
    fn new(requests: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let [input, output] = ["in.jsonl", "out.jsonl"].map(|name| folder.path().join(name));
        fs::write(&input, requests).unwrap();
        Self { _folder: folder, input, output }
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = batch(&self.input, flags);
        command.arg("--output").arg(&self.output);
        command
    }

    fn written(&self) -> Vec<u8> {
        fs::read(&self.output).unwrap()
    }
}

fn batch(input: &Path, flags: &str) -> Command {
    let words = format!("generate --dtype f32 --temp 1 --seed 7 -n 4 --ignore-eos {flags}");
    let mut command = mlxcel(&words, checkpoint("llama"));
    command.arg("--batch").arg(input);
    command
}

/// What does not depend on the clock.
fn results(output: &[u8]) -> Vec<[Value; 5]> {
    let read = |line: &str| {
        let record: Value = serde_json::from_str(line).unwrap();
        ["line", "id", "sample", "token_ids", "error"].map(|name| record[name].clone())
    };
    str::from_utf8(output).unwrap().lines().map(read).collect()
}

#[test]
fn a_file_that_is_cut_anywhere_ends_with_each_result_once() {
    let job = Job::new(REQUESTS);
    let printed = batch(&job.input, "").output().unwrap().stdout;
    let expected = results(&printed);
    assert_eq!(expected.len(), 7);
    assert_ne!(expected[0][3], expected[1][3]);
    job.command("--resume").fails(1, "1 of 4 requests failed");
    let whole = job.written();
    assert_eq!(results(&whole), expected);

    let ends = Vec::from_iter((1..=whole.len()).filter(|end| whole[end - 1] == b'\n'));
    let within_character = whole.iter().position(|byte| !byte.is_ascii()).unwrap() + 1;
    let mut cuts = vec![0, 1, within_character, ends[1] + 4];
    cuts.extend(ends.iter().flat_map(|end| [end - 40, end - 1, *end]));
    for cut in cuts {
        fs::write(&job.output, &whole[..cut]).unwrap();
        job.command("--resume").fails(1, "1 of 4 requests failed");
        let resumed = job.written();
        assert_eq!(results(&resumed), expected, "cut at {cut}");
        let kept = ends.iter().copied().rfind(|end| *end <= cut).unwrap_or(0);
        assert_eq!(resumed[..kept], whole[..kept], "cut at {cut}");
    }

    let after_power_cut = [&whole[..ends[0]], &[0; 100]].concat();
    let redirected = &printed[..printed.len() / 2];
    for start in [&after_power_cut, redirected] {
        fs::write(&job.output, start).unwrap();
        job.command("--resume").fails(1, "1 of 4 requests failed");
        assert_eq!(results(&job.written()), expected);
    }
}

#[test]
fn a_failed_request_runs_again_once_its_record_is_deleted() {
    let job = Job::new(REQUESTS);
    job.command("").fails(1, "1 of 4 requests failed");
    let first = String::from_utf8(job.written()).unwrap();
    let good: String = first.split_inclusive('\n').filter(|line| !line.contains("error")).collect();
    fs::write(&job.output, &good).unwrap();
    fs::write(&job.input, REQUESTS.replace(r#""high""#, "0.9")).unwrap();
    assert_eq!(job.command("--resume").stdout_text(), "");
    let added = results(job.written().strip_prefix(good.as_bytes()).unwrap());
    assert_eq!(added.len(), 1);
    assert_eq!(added[0][..3], [json!(3), json!("broken"), json!(0)]);
}

#[test]
fn a_file_that_is_not_this_batchs_is_left_alone() {
    let job = Job::new(REQUESTS);
    job.command("").fails(1, "failed");
    let whole = job.written();
    let cut = &whole[..whole.len() - 5];
    let refuses = |content: &[u8], requests: &str, flags: &str, expected: &str| {
        fs::write(&job.output, content).unwrap();
        fs::write(&job.input, requests).unwrap();
        job.command(flags).fails(1, expected);
        assert_eq!(job.written(), content);
    };
    refuses(cut, REQUESTS, "", "pass --resume");
    refuses(cut, &REQUESTS.replace("hello", "hullo"), "--resume", "line 4: it answers another");
    refuses(cut, REQUESTS.lines().next().unwrap(), "--resume", "line 3, where the batch has no");
    refuses(cut, &format!("\n{REQUESTS}"), "--resume", "line 1, where the batch has no");
    refuses(cut, REQUESTS, "--resume --top-k 3", "other flags");
    refuses(&whole.repeat(2), REQUESTS, "--resume", "sample 0 is there twice");
    refuses(b"my notes", REQUESTS, "--resume", "line 1 is not a record");
    refuses(REQUESTS.as_bytes(), REQUESTS, "--resume", "line 1 is not a record");
    let later = String::from_utf8_lossy(&whole).replace(r#"print":"2."#, r#"print":"3."#);
    refuses(later.as_bytes(), REQUESTS, "--resume", "version");
    refuses(b"{\"line\":1,\"id\":\"x\",\"sample\":0}\n", REQUESTS, "--resume", "another id");

    batch(&job.input, "--resume").fails(2, "--output");
    mlxcel("generate -p x --output x", checkpoint("llama")).fails(2, "--output");
}

#[test]
fn whatever_can_change_a_result_stops_a_resume_and_nothing_else_does() {
    let job = Job::new("{\"prompt\": \"a\"}\n");
    let resume = |flags: &str, model: &Path| {
        let mut command = mlxcel(&format!("generate -n 2 --resume {flags}"), model);
        command.arg("--batch").arg(&job.input).arg("--output").arg(&job.output);
        command
    };
    let llama = checkpoint("llama");
    resume("", &llama).stdout_text();
    let first = job.written();
    fs::write(&job.input, "{\"prompt\":\"a\"}\n{\"prompt\": \"b\"}\n").unwrap();

    let template = file_with("{{ messages[0].content }}");
    let adapter = fixtures().join("adapters/peft-llama");
    for (flags, expected) in [
        ("--system-prompt x", "flags for the prompt"),
        (&format!("--chat-template {}", template.path().display()), "flags for the prompt"),
        (r#"--chat-template-config {"a":1}"#, "flags for the prompt"),
        ("--ignore-chat-template", "flags for the prompt"),
        ("--parse-special-tokens", "flags for the prompt"),
        ("--extra-eos-token 77", "flags for sampling"),
        (&format!("--adapter-path {}", adapter.display()), "another model or adapter"),
        ("--dtype bf16", "--dtype"),
        ("--kv-bits 8", "--kv-bits"),
        ("--context-length 99", "--context-length"),
    ] {
        resume(flags, &llama).fails(1, expected);
    }
    let trained = copy_of("llama");
    edit_tensors(&trained, |tensors| {
        let norm = tensors.get_mut("model.norm.weight").unwrap();
        *norm = norm.add(&*norm).unwrap();
    });
    let retold = copy_of("llama");
    fs::copy(template.path(), retold.path().join("chat_template.jinja")).unwrap();
    for model in [&checkpoint("qwen2"), trained.path(), retold.path()] {
        resume("", model).fails(1, "another model");
    }
    assert_eq!(job.written(), first);

    let moved = copy_of("llama");
    resume("--batch-size 1 --prefill-step-size 4 --prompt-lookup", moved.path()).stdout_text();
    assert_eq!(results(&job.written()).len(), 2);
}

#[test]
fn another_image_or_another_long_id_is_another_request() {
    let image = file_with(fs::read(checkpoint("llava/wide.png")).unwrap());
    let line =
        |id: &str| format!(r#"{{"id": {id}, "prompt": "a", "images": {}}}"#, json!(image.path()));
    let job = Job::new(&line("1000000000000000000000001"));
    let mut resume = mlxcel("generate -n 1 --resume", checkpoint("llava"));
    resume.arg("--batch").arg(&job.input).arg("--output").arg(&job.output);
    resume.stdout_text();
    resume.stdout_text();
    fs::write(&job.input, line("1000000000000000000000002")).unwrap();
    resume.fails(1, "another request");
    fs::write(&job.input, line("1000000000000000000000001")).unwrap();
    fs::copy(fixtures().join("cat.png"), image.path()).unwrap();
    resume.fails(1, "other images");
}

/// Release 796924d wrote that file, and was stopped in the middle of a request.
#[test]
fn records_with_the_first_kind_of_fingerprint_still_resume() {
    let job = Job::new(REQUESTS);
    let expected = results(&batch(&job.input, "").output().unwrap().stdout);
    let old = fs::read(fixtures().join("batch-output-v1.jsonl")).unwrap();
    fs::write(&job.output, &old).unwrap();
    job.command("--resume --top-k 3").fails(1, "other flags");
    for _ in 0..2 {
        job.command("--resume").fails(1, "1 of 4 requests failed");
        assert!(job.written().starts_with(&old));
        assert_eq!(results(&job.written())[4..], expected[4..]);
    }
}

#[test]
fn json_that_was_cut_stays_a_failure() {
    let job = Job::new(r#"{"prompt": "a", "json_schema": {"const": "a long enough value"}}"#);
    for _ in 0..2 {
        job.command("--resume").fails(1, "1 of 1 requests failed");
        assert_eq!(results(&job.written()).len(), 1);
    }
}

/// A run that has written some of the job's records, and cannot end, as its stdin stays open.
fn start_endless(job: &Job) -> Child {
    let mut command = batch(Path::new("-"), "--batch-size 1");
    let mut run = command.arg("--output").arg(&job.output).stdin(Stdio::piped()).spawn().unwrap();
    run.stdin.as_mut().unwrap().write_all(&fs::read(&job.input).unwrap()).unwrap();
    while !fs::metadata(&job.output).is_ok_and(|file| file.len() > 0) {
        assert!(run.try_wait().unwrap().is_none());
        thread::sleep(Duration::from_millis(1));
    }
    run
}

#[test]
fn a_running_batch_keeps_its_file_to_itself_and_resumes_after_a_kill() {
    let request =
        |id| format!("{}\n", json!({"id": id, "prompt_ids": [id], "n": 3, "seed": id * 3}));
    let job = Job::new(&(0..40).map(request).collect::<String>());
    let expected = results(batch(&job.input, "").stdout_text().as_bytes());

    let mut run = start_endless(&job);
    job.command("--resume").fails(1, "another run is writing");
    run.kill().unwrap();
    run.wait().unwrap();
    assert!(job.written().split(|byte| *byte == b'\n').count() < expected.len());

    let mut resumed = batch(Path::new("-"), "--resume");
    resumed.arg("--output").arg(&job.output).stdin(File::open(&job.input).unwrap()).stdout_text();
    assert_eq!(results(&job.written()), expected);
}
