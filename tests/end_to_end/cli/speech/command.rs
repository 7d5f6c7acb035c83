//! The command's inputs and outputs, on the tiny model.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::speech::{assert_segments, cases, samples_of, speech, text_of, wav};
use crate::support::{Run, bare_mlxcel, copy_of, file_with, mlxcel, set_field};

fn transcribe(flags: &str, files: &[&str]) -> Command {
    let mut command = mlxcel(&format!("transcribe --dtype f32 {flags}"), speech("whisper"));
    command.args(files.iter().map(|file| speech(file)));
    command
}

fn english() -> Value {
    cases("tiny.json", "whisper").remove(0)
}

#[test]
fn each_format_has_transformers_segments() {
    let (mut txt, mut srt, mut vtt) = (String::new(), String::new(), String::from("WEBVTT\n\n"));
    for (number, segment) in (1..).zip(english()["segments"].as_array().unwrap()) {
        let text = segment["text"].as_str().unwrap();
        let [start, end] =
            ["start", "end"].map(|key| format!("00:00:{:06.3}", segment[key].as_f64().unwrap()));
        let times = format!("{start} --> {end}");
        txt += &format!("{text}\n");
        srt += &format!("{number}\n{}\n{text}\n\n", times.replace('.', ","));
        vtt += &format!(
            "{times}\n{}\n\n",
            text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
        );
    }
    for (flags, expected) in [("", txt), ("--format srt", srt), ("--format vtt", vtt)] {
        assert_eq!(transcribe(flags, &["en-short.flac"]).stdout_text(), expected);
    }
}

#[test]
fn recordings_in_a_batch_are_heard_as_they_are_alone() {
    let files =
        ["en-short.flac", "es-short.flac", "tones/memo.m4a", "en-short.flac", "tones/browser.webm"];
    let lines = |flags: &str, kernels: &str| {
        let text = transcribe(flags, &files).env("MLXCEL_KERNELS", kernels).stdout_text();
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    };
    assert_eq!(lines("--json", "auto"), lines("--json --batch-size 1", "auto"));
    for kernels in ["auto", "mlx"] {
        let together = lines("--json", kernels);
        assert!(
            together
                .iter()
                .zip(files)
                .all(|(line, file)| line["file"].as_str().unwrap().ends_with(file))
        );
        assert_segments(&together[0]["segments"], &english());
        assert_segments(&together[3]["segments"], &english());
    }
}

#[test]
fn stdin_may_hold_a_file_whose_index_comes_last() {
    let piped = transcribe("-", &[]).with_stdin(&fs::read(speech("tones/memo.m4a")).unwrap());
    let named = transcribe("", &["tones/memo.m4a"]).stdout_text();
    assert!(!named.is_empty() && piped.stdout == named.as_bytes(), "{piped:?}");
}

#[test]
fn the_model_may_come_first_without_its_flag() {
    let mut command = bare_mlxcel();
    command
        .args(["transcribe", "--dtype", "f32"])
        .arg(speech("whisper"))
        .arg(speech("en-short.flac"));
    assert_eq!(command.json()["text"], text_of(&english()));
}

#[test]
fn silence_gives_no_text_and_shifts_what_follows() {
    let silence = file_with(wav(&[0.0; 64_000]));
    let transcript = transcribe("", &[]).arg(silence.path()).json();
    assert_eq!(
        (&transcript["text"], &transcript["language"], &transcript["duration"]),
        (&"".into(), &Value::Null, &4.0.into())
    );
    assert_eq!(transcribe("", &[]).arg(silence.path()).stdout_text(), "");

    let late = file_with(wav(&[vec![0.0; 64_000], samples_of("en-short.flac")].concat()));
    let transcript = transcribe("", &[]).arg(late.path()).json();
    assert_eq!(transcript["segments"][0]["seek"], 400);
    assert_eq!(transcript["language"], english()["language"]);
}

#[test]
fn transcripts_go_to_new_files_and_a_bad_recording_stops_no_other() {
    let folder = TempDir::new().unwrap();
    let (cut, output) = (folder.path().join("cut.wav"), folder.path().join("new/folder"));
    fs::write(&cut, &wav(&samples_of("en-short.flac"))[..20_000]).unwrap();
    let run = |files: &[&str]| {
        let mut command = transcribe("--format srt", files);
        command.arg("--output-dir").arg(&output);
        command
    };
    run(&["en-short.flac"])
        .arg(&cut)
        .arg(speech("es-short.flac"))
        .fails(1, "cut.wav is damaged: it should last");
    for name in ["en-short", "es-short"] {
        let alone = transcribe("--format srt", &[&format!("{name}.flac")]).stdout_text();
        assert_eq!(fs::read_to_string(output.join(format!("{name}.srt"))).unwrap(), alone);
    }
    assert!(!output.join("cut.srt").exists());
    run(&["en-short.flac"]).fails(1, "en-short.srt exists already");
    run(&["tones/video.mp4", "tones/video.mkv"])
        .fails(1, "two of the recordings would be written to");
}

#[test]
fn a_prompt_stays_text_and_only_its_end_counts() {
    let with_prompt =
        |prompt: &str| transcribe("", &["en-short.flac"]).args(["--prompt", prompt]).json();
    // The tiny model takes 11 tokens of a prompt, each of one byte.
    let marker = with_prompt("<|translate|>");
    assert_eq!(marker, with_prompt(&format!("{}translate|>", "word ".repeat(20_000))));
    assert_ne!(marker, with_prompt(""));
}

#[test]
fn a_checkpoint_for_one_language_is_not_asked_for_another() {
    let copy = copy_of(speech("whisper"));
    let run = |flags: &str| {
        let mut command = mlxcel(&format!("transcribe {flags}"), copy.path());
        command.arg(speech("en-short.flac"));
        command
    };
    set_field(&copy, "generation_config.json", "language", "<|de|>");
    assert_eq!(run("").json()["language"], "de");
    assert_eq!(run("--language French").json()["language"], "fr");
    set_field(&copy, "generation_config.json", "language", Value::Null);
    set_field(&copy, "generation_config.json", "is_multilingual", false);
    assert_eq!(run("").json()["language"], "en");
    run("--translate").fails(1, "knows only English");
    run("--language de").fails(1, "has no language `de`; it has en");
}

#[test]
fn bad_flags_and_files_are_refused() {
    for (flags, expected) in [
        ("--language xx", "this model has no language `xx`; it has de, en, fr"),
        ("--temperature 1.5", "temperature is 1.5, but must be from 0 to 1"),
        ("--temperature NaN", "temperature is NaN"),
        ("--kv-bits 8", "kv-bits is set, but does not apply to transcription"),
        ("--context-length 8", "the context length is set, but does not apply"),
        ("--adapter-path .", "an adapter is set, but does not apply"),
        ("--prefill-step-size 8", "does not apply to transcription"),
    ] {
        transcribe(flags, &["en-short.flac"]).fails(1, expected);
    }
    transcribe("--format vtt", &["en-short.flac", "es-short.flac"]).fails(1, "pass --output-dir");
    transcribe("", &["en-short.flac", "absent.wav"]).fails(1, "absent.wav is missing");
    transcribe("", &["tiny.json"]).fails(1, "tiny.json is not a WAV");
    transcribe("", &["tones"]).fails(1, "cannot read");
    transcribe("", &["tones/mute.mp4"]).fails(1, "mute.mp4 has no sound track");
}
