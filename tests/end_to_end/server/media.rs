//! Video and audio in requests.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::http::{CHAT, Server};
use crate::support::media::*;
use crate::support::*;

fn video() -> Value {
    json!({"type": "video_url", "video_url": {"url": format!("data:video/mp4;base64,{}", in_base64("clip.mp4"))}})
}

fn asking(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 1})
}

#[test]
fn parts_give_the_results_of_transformers_and_a_video_is_decoded_once() {
    let (case, model) = case_of("gemma4-audio");
    let counting = programs(&[
        ("ffprobe", r#"exec ffprobe "$@""#),
        ("ffmpeg", r#"echo >>runs; exec ffmpeg "$@""#),
    ]);
    let server =
        Server::start(mlxcel("serve --dtype f32", model.path()).env("PATH", counting.path()));
    let audio = json!({"type": "input_audio", "input_audio": {"data": in_base64("chirp.wav"), "format": "wav"}});
    let body = with(asking(json!([video(), audio, case["args"][1]])), json!({"logprobs": true}));
    for _ in 0..2 {
        let reply = server.send(CHAT, &body).json();
        assert_eq!(
            reply["usage"]["prompt_tokens"],
            case["expect"]["prompt_token_ids"].as_array().unwrap().len()
        );
        let got = json!([reply["choices"][0]["logprobs"]["content"][0]["logprob"]]);
        assert_close("logprob", &got, &json!([case["expect"]["logprobs"][0]]), 2e-3);
    }
    assert_eq!(fs::read_to_string(counting.path().join("runs")).unwrap(), "\n");

    for (part, expected) in [
        (
            json!({"type": "video_url", "video_url": {"url": media("clip.mp4")}}),
            "must be a data URL",
        ),
        (
            json!({"type": "audio_url", "audio_url": {"url": format!("http://{}/a.wav", server.address)}}),
            "must be a data URL",
        ),
        (
            json!({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}),
            "the video is not an MP4",
        ),
        (json!({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "the recording is"),
        (json!({"type": "input_audio", "input_audio": {"data": "?"}}), "not base64"),
        (json!({"type": "input_audio"}), "no recording for it"),
    ] {
        server.send(CHAT, asking(json!([part]))).fails(400, expected);
    }
}

fn eventually<T>(mut outcome: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(outcome) = outcome() {
            return outcome;
        }
        assert!(start.elapsed() < Duration::from_secs(30));
        sleep(Duration::from_millis(10));
    }
}

#[test]
fn ffmpeg_is_ended_when_the_client_hangs_up_or_the_server_dies() {
    let (_, model) = case_of("qwen3_vl");
    let stuck =
        programs(&[("ffprobe", r#"exec ffprobe "$@""#), ("ffmpeg", "echo $$ >pid; exec sleep 60")]);
    let server = Server::start(mlxcel("serve", model.path()).env("PATH", stuck.path()));
    for hangs_up in [true, false] {
        let (connection, file) =
            (server.open(CHAT, "", asking(json!([video()]))), stuck.path().join("pid"));
        let pid: u32 = eventually(|| fs::read_to_string(&file).ok()?.trim().parse().ok());
        fs::remove_file(file).unwrap();
        // An orphan that has ended stays listed, as a zombie, where nothing reaps it.
        let is_running = || {
            let state = Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output();
            state.unwrap().stdout.trim_ascii().first().is_some_and(|&state| state != b'Z')
        };
        assert!(is_running());
        if hangs_up {
            drop(connection)
        } else {
            server.signal("KILL")
        }
        eventually(|| (!is_running()).then_some(()));
    }
}
