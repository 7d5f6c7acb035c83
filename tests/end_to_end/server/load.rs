//! `mlxcel serve` with clients that stall, linger or send too much.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use base64::Engine;
use serde_json::{Map, Value, json};

use crate::support::http::*;
use crate::support::*;

const HALF_A_HEAD: &str = "POST /v1/completions HTTP/1.1\r\nHost: a\r\n";
const HALF_A_BODY: &str = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{";

fn serve(name: &str, flags: &str) -> Server {
    Server::start(&mut mlxcel(&format!("serve {flags}"), checkpoint(name)))
}

fn begin(server: &Server, text: &str) -> TcpStream {
    let mut connection = TcpStream::connect(&server.address).unwrap();
    connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    connection.write_all(text.as_bytes()).unwrap();
    connection
}

fn with_schema(schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    json!({"prompt": "x", "max_tokens": 8, "response_format": format})
}

#[test]
fn a_client_that_goes_quiet_is_dropped() {
    let server = serve("llama", "--client-timeout 1");
    let texts = ["", HALF_A_HEAD, HALF_A_BODY, "GET /health HTTP/1.1\r\nHost: a\r\n\r\n"];
    let [nothing, head, body, kept_alive] = texts.map(|text| begin(&server, text));
    for mut connection in [nothing, head] {
        connection.read_to_end(&mut Vec::new()).unwrap();
    }
    Reply::read(body).fails(408, "did not arrive in time");
    assert_eq!(Reply::read(kept_alive).status, 200);
}

/// Returns once the server takes requests again.
fn stall_a_stream(server: &Server) -> TcpStream {
    // Far more than the sockets' buffers take.
    let much = json!({"prompt": [60], "n": 16, "max_tokens": 1000, "stream": true,
        "ignore_eos": true, "logprobs": 20});
    let stalled = server.open(TEXT, "", much);
    server.await_metric("running_sequences", 16.0);
    let is_served = |_| {
        std::thread::sleep(Duration::from_millis(50));
        server.send(TEXT, json!({"prompt": "x", "max_tokens": 1, "n": 16})).status == 200
    };
    assert!((0..2400).any(is_served));
    stalled
}

#[test]
fn a_stream_that_nobody_reads_holds_no_place_and_loses_nothing() {
    let server = serve("llama", "--batch-size 16 --max-queue 0 --client-timeout 9999");
    let body = Reply::read(stall_a_stream(&server)).body;
    assert_eq!(body.matches(r#""finish_reason":"length""#).count(), 16);
}

#[test]
fn a_stream_that_nobody_reads_is_dropped() {
    let server = serve("llama", "--batch-size 16 --max-queue 0 --client-timeout 1");
    let stalled = stall_a_stream(&server);
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    assert!(log.contains("the client left"), "{log}");
    drop(stalled);
}

#[test]
fn half_a_request_does_not_keep_the_server_from_stopping() {
    let server = serve("llama", "--client-timeout 100000");
    let [_head, body] = [HALF_A_HEAD, HALF_A_BODY].map(|text| begin(&server, text));
    assert_eq!(server.send("GET /health", "").status, 200);
    assert!(server.stop("TERM").status.success());
    Reply::read(body).fails(503, "stopping");
}

#[test]
fn a_second_ctrl_c_ends_a_busy_server() {
    let server = serve("mistral", "--context-length 1000000000");
    let _endless = server.open(
        TEXT,
        "",
        json!({"prompt": "x", "max_tokens": 100_000_000, "ignore_eos": true}),
    );
    server.await_metric("running_sequences", 1.0);
    server.signal("INT");
    while TcpStream::connect(&server.address).is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(server.stop("INT").status.code(), Some(130));
}

#[test]
fn idle_clients_make_way_when_files_run_out() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -n 48; exec "$@""#, "sh", env!("CARGO_BIN_EXE_mlxcel")]);
    let server = Server::start(
        command.args(["serve", "--client-timeout", "100000"]).arg(checkpoint("llama")),
    );
    let _idle =
        Vec::from_iter((0..60).map(|_| begin(&server, "GET /health HTTP/1.1\r\nHost: a\r\n\r\n")));
    assert_eq!(Reply::read(begin(&server, "GET /health HTTP/1.0\r\n\r\n")).status, 200);
    assert!(
        String::from_utf8(server.stop("TERM").stderr).unwrap().contains("closing idle connections")
    );
}

#[test]
fn each_request_gets_a_line_without_its_text() {
    let server = serve("llama", "");
    server
        .send(
            TEXT,
            json!({"prompt": "secret", "max_tokens": 2, "ignore_eos": true, "stream": true}),
        )
        .chunks();
    server.send(TEXT, json!({"prompt": "secret", "secret\n": 1})).fails(400, "not a supported");
    server.send("POST /secret/chat/completions", "").fails(404, "try /v1/chat/completions");
    let log = String::from_utf8(server.stop("TERM").stderr).unwrap();
    for expected in [
        "POST /v1/completions 200",
        "7 prompt tokens (0 cached), 2 generated, finished",
        "POST /v1/completions 400",
        "POST other 404",
    ] {
        assert_eq!(log.matches(expected).count(), 1, "{expected}: {log}");
    }
    assert!(!log.contains("secret"), "{log}");
}

#[test]
fn a_log_that_nobody_reads_holds_up_nothing() {
    let server = serve("llama", "");
    for _ in 0..2500 {
        assert_eq!(Reply::read(begin(&server, "GET /health HTTP/1.0\r\n\r\n")).status, 200);
    }
}

#[test]
fn a_schema_of_any_depth_is_followed_or_refused() {
    let server = serve("llama", "");
    let chain = |length: usize| {
        let link =
            |index: usize| (index.to_string(), json!({"$ref": format!("#/$defs/{}", index + 1)}));
        let mut definitions = Map::from_iter((0..length).map(link));
        definitions.insert(length.to_string(), json!({"const": 7}));
        with_schema(json!({"$ref": "#/$defs/0", "$defs": definitions}))
    };
    for length in [300, 5000] {
        assert_eq!(server.send(TEXT, chain(length)).json()["choices"][0]["text"], "7");
    }
    server.send(TEXT, chain(20_000)).fails(400, "the limit is 20000");
    server.send(TEXT, with_schema(json!({"$ref": "#"}))).fails(400, "leads back to itself");
    server.send(TEXT, with_schema(json!({"allOf": [{"$ref": "#"}]}))).fails(400, "fits it");
    server.send(TEXT, with_schema(json!({"const": "a".repeat(5 << 20)}))).fails(400, "4 MiB");
}

#[test]
fn what_would_take_memory_out_of_proportion_is_refused() {
    let server = serve("llava", "--max-request-size 8MB");
    let zeros = vec![0; 1_000_000];
    server.send(TEXT, json!({"prompt": zeros})).fails(400, "context");
    server
        .send(TEXT, json!({"prompt": vec![""; 100_000]}))
        .fails(400, "the batch and the queue hold");
    server
        .send(CHAT, json!({"messages": [{"role": "user", "content": "", "a": zeros}]}))
        .fails(400, "JSON values");
    let many = Vec::from_iter(0..10_000);
    server
        .send(TEXT, json!({"prompt": "x", "stop_token_ids": many, "n": 128}))
        .fails(400, "stop tokens");
    server.send(TEXT, " ".repeat(9_000_000)).fails(413, "larger than 8000000 bytes");
    let harmless = json!({"prompt": "x", "max_tokens": 1, "metadata": zeros, "stop_token_ids": zeros, "n": 128});
    assert_eq!(server.send(TEXT, harmless).status, 200);

    let mut png = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(200_000, 1).write_to(&mut png, image::ImageFormat::Png).unwrap();
    let url =
        format!("data:image/png;base64,{}", base64::prelude::BASE64_STANDARD.encode(png.get_ref()));
    let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
    server
        .send(CHAT, json!({"messages": [{"role": "user", "content": content}]}))
        .fails(400, "100000 a side");
}

#[test]
fn large_bodies_share_one_bound_which_small_ones_pass() {
    const SIZE: usize = 16 << 20;
    let server = serve("llama", "--max-request-size 16MiB --client-timeout 9999");
    let head =
        format!("POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {SIZE}\r\n\r\n");
    let unfinished = head + &" ".repeat(SIZE - 1);
    let large = json!({"prompt": "x", "max_tokens": 1, "metadata": " ".repeat(15 << 20)});
    let becomes = |status: u16| (0..600).any(|_| server.send(TEXT, &large).status == status);
    let held = [(); 4].map(|()| begin(&server, &unfinished));
    // A request that overtook their last bytes would have one of them refused instead.
    std::thread::sleep(Duration::from_secs(1));
    assert!(becomes(429));
    assert_eq!(server.send(TEXT, json!({"prompt": "x", "max_tokens": 1})).status, 200);
    drop(held);
    assert!(becomes(200));
}

#[test]
fn max_completion_tokens_outranks_max_tokens() {
    let body = json!({"messages": [{"role": "user", "content": "x"}], "ignore_eos": true, "max_tokens": 20, "max_completion_tokens": 3});
    assert_eq!(serve("llama", "").send(CHAT, body).json()["usage"]["completion_tokens"], 3);
}

#[test]
fn large_grammars_wait_for_room_and_small_requests_pass_them() {
    let server = serve("llama", "--context-length 1000000 --batch-size 64");
    let words = Vec::from_iter((0..20_000).map(|index| format!("word number {index}")));
    let schema = json!({"type": "array", "items": {"enum": words}, "minItems": 1000});
    let large = with(with_schema(schema), json!({"max_tokens": 900_000}));
    let clients = Vec::from_iter((0..16).map(|_| server.open(TEXT, "", &large)));
    // Each counts as over 30 MiB: one or two have room, and four have had their turn.
    let running = || server.metric("running_sequences");
    while running() < 5.0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    server.send(TEXT, with_schema(json!({"const": 1}))).json();
    assert!(running() <= 7.0, "{}", running());
    drop(clients);
}
