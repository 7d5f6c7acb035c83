//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::io::Write;
use std::net::TcpStream;
use std::{fs, thread};

use proptest::prelude::*;
use serde_json::json;

use crate::support::arbitrary::check;
use crate::support::http::{Reply, Server, TEXT};
use crate::support::speech::{assert_segments, cases, samples_of, speech, text_of, wav};
use crate::support::{Run, checkpoint, joined, mlxcel, python};

const TRANSCRIPTIONS: &str = "POST /v1/audio/transcriptions";
const TRANSLATIONS: &str = "POST /v1/audio/translations";

fn serve(flags: &str) -> Server {
    Server::start(&mut mlxcel(&format!("serve --dtype f32 {flags}"), speech("whisper")))
}

fn recording(name: &str) -> Vec<u8> {
    fs::read(speech(name)).unwrap()
}

/// `fields` are as in a query string, and follow the files.
fn form(files: &[&[u8]], fields: &str) -> Vec<u8> {
    let mut body = Vec::new();
    let mut part = |disposition: &str, content: &[u8]| {
        write!(body, "--edge\r\nContent-Disposition: form-data; {disposition}\r\n\r\n").unwrap();
        body.extend(content.iter().chain(b"\r\n"));
    };
    files.iter().for_each(|file| part(r#"name="file"; filename="my memo.m4a""#, file));
    for (name, value) in fields.split('&').filter_map(|field| field.split_once('=')) {
        part(&format!("name=\"{name}\""), value.as_bytes());
    }
    [&body[..], b"--edge--\r\n"].concat()
}

fn open(server: &Server, route: &str, body: &[u8]) -> TcpStream {
    let mut connection = TcpStream::connect(&server.address).unwrap();
    let kind = "Content-Type: multipart/form-data; boundary=edge";
    write!(connection, "{route} HTTP/1.0\r\n{kind}\r\nContent-Length: {}\r\n\r\n", body.len())
        .unwrap();
    connection.write_all(body).unwrap();
    connection
}

fn post(server: &Server, route: &str, file: &[u8], fields: &str) -> Reply {
    Reply::read(open(server, route, &form(&[file], fields)))
}

#[test]
fn both_routes_give_transformers_segments_to_clients_that_ask_at_once() {
    let (server, cases) = (serve(""), cases("tiny.json", "whisper"));
    let verbose = |route, file, fields: &str| {
        post(&server, route, &recording(file), &format!("response_format=verbose_json&{fields}"))
            .json()
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let reply = verbose(TRANSCRIPTIONS, "en-short.flac", "model=whisper-1&language=");
                assert_segments(&reply["segments"], &cases[0]);
                let reply = verbose(TRANSLATIONS, "es-short.flac", "language=fr&prompt=Hi");
                assert_segments(&reply["segments"], &cases[1]);
            });
        }
    });
}

#[test]
fn a_stream_brings_the_text_window_by_window() {
    let reply = post(&serve(""), TRANSCRIPTIONS, &recording("en-short.flac"), "stream=true");
    let events = reply.body.lines().filter_map(|line| line.strip_prefix("data: "));
    let events = Vec::from_iter(events.map(|data| serde_json::from_str(data).unwrap()));
    let text = text_of(&cases("tiny.json", "whisper")[0]);
    assert!(events.len() > 2 && reply.head.contains("text/event-stream"));
    assert_eq!(joined(&events, "/delta"), text);
    assert_eq!(events.last(), Some(&json!({"type": "transcript.text.done", "text": text})));
}

#[test]
fn a_speech_model_is_served_beside_a_language_model() {
    let mut command = mlxcel("serve --dtype f32", checkpoint("llama"));
    let server = Server::start(command.arg("--model").arg(speech("whisper")));
    let models = server.send("GET /v1/models", "").json();
    assert_eq!(models["data"][1]["purpose"], "transcription");
    let [llama, whisper] = [0, 1].map(|at| models["data"][at]["id"].as_str().unwrap());
    let file = recording("en-short.flac");
    let text = text_of(&cases("tiny.json", "whisper")[0]);
    assert_eq!(post(&server, TRANSCRIPTIONS, &file, "model=whisper-1").json()["text"], text);
    assert_eq!(server.send(TEXT, json!({"prompt": "a", "max_tokens": 2})).json()["model"], llama);
    post(&server, TRANSCRIPTIONS, &file, &format!("model={llama}"))
        .fails(400, "this route needs a speech model");
    server
        .send(TEXT, json!({"model": whisper, "prompt": "a"}))
        .fails(400, "use /v1/audio/transcriptions");
}

#[test]
fn a_bad_request_is_told_its_cause_and_the_log_is_not() {
    let (server, file) = (serve("--max-request-size 200kB"), recording("en-short.flac"));
    for (fields, expected) in [
        (
            "response_format=diarized_json",
            "`response_format` must be json, text, srt, vtt or verbose_json",
        ),
        ("timestamp_granularities[]=word", "needs the `response_format` verbose_json"),
        ("timestamp_granularities[]=letter", "takes only `word` and `segment`"),
        ("stream=true&response_format=srt", "`stream` needs the `response_format` json or text"),
        ("temperature=warm", "`temperature` must be a number"),
        ("temperature=2&stream=true", "temperature is 2, but must be from 0 to 1"),
        ("language=secret", "has no language `secret`"),
        ("languages[]=en&languages[]=de", "`languages` names several"),
        ("include[]=logprobs", "`include[]` is not a supported parameter"),
    ] {
        post(&server, TRANSCRIPTIONS, &file, fields).fails(400, expected);
    }
    let send = |body: &[u8]| Reply::read(open(&server, TRANSCRIPTIONS, body));
    post(&server, TRANSCRIPTIONS, &file[..file.len() / 3], "").fails(400, "my memo.m4a is damaged");
    send(&form(&[], "model=a")).fails(400, "`file` is missing");
    send(&form(&[b"a", b"b"], "")).fails(400, "`file` is given twice");
    send(&form(&[&file], "")[..5000]).fails(400, "is not a whole form");
    send(&form(&[&file.repeat(3)], "")).fails(413, "larger than 200000 bytes");
    server
        .send(TRANSCRIPTIONS, json!({"file": "/etc/passwd"}))
        .fails(400, "must be multipart/form-data");
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    assert!(
        log.contains("/v1/audio/transcriptions")
            && !log.contains("secret")
            && !log.contains("memo"),
        "{log}"
    );
}

#[test]
fn a_damaged_form_gets_a_transcript_or_a_400() {
    let (server, whole) = (serve(""), form(&[&wav(&[0.0; 100])], "language=en&temperature=0"));
    check(100, (0..whole.len(), any::<u8>(), any::<bool>()), |(at, byte, is_cut)| {
        let mut body = whole.clone();
        body[at] = byte;
        body.truncate(if is_cut { at } else { usize::MAX });
        let reply = Reply::read(open(&server, TRANSCRIPTIONS, &body));
        prop_assert!(matches!(reply.status, 200 | 400), "{}", reply.body);
        Ok(())
    });
}

#[cfg(target_os = "linux")]
#[test]
fn an_upload_larger_than_any_other_request_stays_out_of_memory() {
    let server = serve("");
    post(&server, TRANSCRIPTIONS, &recording("en-short.flac"), "").json();
    let before = server.peak_mb();
    let reply = post(&server, TRANSCRIPTIONS, &wav(&vec![0.0; 40 * 60 * 16_000]), "").json();
    assert_eq!(reply, json!({"text": "", "usage": {"type": "duration", "seconds": 2400}}));
    assert!(server.peak_mb() < before + 15, "from {before} to {} MB", server.peak_mb());
    let padding = format!("prompt={}", "a".repeat(10 << 20));
    post(&server, TRANSCRIPTIONS, b"a", &padding).fails(400, "has too much beside its file");
}

#[test]
fn a_client_that_leaves_stops_its_transcription() {
    let server = serve("");
    let body = form(&[&wav(&samples_of("en-short.flac").repeat(200))], "");
    let connection = open(&server, TRANSCRIPTIONS, &body);
    server.await_metric("running_sequences", 1.0);
    drop(connection);
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    assert!(log.contains("/v1/audio/transcriptions") && !log.contains("seconds of sound"), "{log}");
}

mod clients {
    use super::*;

    #[test]
    #[ignore = "downloads whisper-tiny, and needs MLXCEL_PYTHON with openai"]
    fn openais_python_client_transcribes_and_translates() {
        let server =
            Server::start(&mut mlxcel("serve --dtype f32 --api-key secret", "openai/whisper-tiny"));
        let mut client = python("audio_clients.py");
        client.arg(format!("http://{}/v1", server.address)).arg(speech(""));
        client.env("NO_PROXY", "127.0.0.1").stdout_text();
    }
}
