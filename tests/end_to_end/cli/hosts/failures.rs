//! A host that differs, dies, stalls or never comes is named, and no process is left behind.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use serde_json::json;

use super::support::*;
use crate::support::http::{Reply, Server, TEXT};
use crate::support::*;

const GENERATE: &str = "generate --prompt-ids 60,61 -n 2";
const ENDLESS: &str = "--context-length 1000000";

fn endless_request(server: &Server) -> TcpStream {
    let body = json!({"prompt": [60], "max_tokens": 900_000, "ignore_eos": true});
    server.open(TEXT, "", body)
}

fn process_of(mut server: Server) -> Process {
    Process(server.process.take().unwrap())
}

#[test]
fn a_difference_is_named_on_every_host() {
    let model = checkpoint("llama");
    let other_config = copy_of("llama");
    set_field(&other_config, "config.json", "rms_norm_eps", 0.25);
    let other_weights = copy_of("llama");
    let path = other_weights.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();

    let differences = [
        ("--dtype f16", model.as_path(), "--dtype: host"),
        ("--kv-bits 8", &model, "--kv-bits: host"),
        ("--context-length 9", &model, "--context-length: host"),
        ("", other_config.path(), "`rms_norm_eps` in the checkpoint's config.json"),
        ("", other_weights.path(), "the checkpoint's weights in model.safetensors"),
    ];
    for (index, (flags, odd_model, subject)) in differences.into_iter().enumerate() {
        let hosts = Hosts::new(3);
        let odd = 1 + index % 2;
        let workers = [hosts.worker(odd, flags, odd_model), hosts.worker(3 - odd, "", &model)];
        let workers = workers.map(|mut worker| Process::waiting(&mut worker));
        let log = Process::start(&mut hosts.command(GENERATE, &model)).ends(1);
        let expected = format!("the hosts differ in {subject}");
        assert!(log.contains(&expected) && log.contains(&hosts.name(odd)), "{log}");
        workers.into_iter().for_each(|worker| worker.fails(&expected));
    }
}

#[test]
fn one_bit_of_a_large_file_is_a_difference() {
    let models = [0.0, f32::from_bits(1)].map(|odd| {
        let model = copy_of("llama");
        let mut padding = vec![0.0; 1 << 24];
        padding[1_234_567] = odd;
        let padding = mlxcel::family::mlx_rs::Array::from_slice(&padding, &[1 << 24]);
        edit_tensors(&model, |tensors| *tensors = [("padding".into(), padding)].into());
        model
    });
    let hosts = Hosts::new(2);
    let worker = Process::waiting(&mut hosts.worker(1, "", models[1].path()));
    let expected = "the hosts differ in the checkpoint's weights";
    Process::start(&mut hosts.command(GENERATE, models[0].path())).fails(expected);
    worker.fails(expected);
}

#[test]
fn another_version_is_named() {
    let hosts = Hosts::new(2);
    let mut workers = hosts.start_workers("", checkpoint("llama"));
    let mut line = TcpStream::connect(&hosts.0[1]).unwrap();
    writeln!(line, "{}", json!({"Hello": [["mlxcel's version", "99.0.0"]]})).unwrap();
    workers.remove(0).fails(&format!("mlxcel's version: {} has 99.0.0", hosts.name(0)));
}

#[test]
fn a_worker_that_cannot_load_says_why_on_the_first_host() {
    let damaged = copy_of("llama");
    edit_tensors(&damaged, |tensors| drop(tensors.remove("model.layers.1.mlp.up_proj.weight")));
    let hosts = Hosts::new(2);
    let mut workers = hosts.start_workers("", &damaged);
    hosts.command(GENERATE, &damaged).fails(1, "up_proj.weight is missing");
    workers.remove(0).fails("up_proj.weight is missing");
}

#[test]
fn a_server_whose_worker_dies_fails_its_requests_and_exits() {
    for (dying, is_busy) in [(1, true), (2, true), (2, false)] {
        let hosts = Hosts::new(4);
        let mut workers = hosts.start_workers(ENDLESS, checkpoint("llama"));
        let mut serve = hosts.command(&format!("serve {ENDLESS}"), checkpoint("llama"));
        let server = Server::start(&mut serve);
        let requests = Vec::from_iter((0..2).filter(|_| is_busy).map(|_| endless_request(&server)));
        server.await_metric("running_sequences", requests.len() as f64);

        drop(workers.remove(dying - 1));
        let name = hosts.name(dying);
        requests.into_iter().for_each(|request| Reply::read(request).fails(503, &name));
        process_of(server).fails(&name);
        workers.into_iter().for_each(|worker| worker.fails(&name));
    }
}

#[test]
fn workers_exit_when_the_first_host_is_gone() {
    let hosts = Hosts::new(3);
    let workers = hosts.start_workers("", checkpoint("llama"));
    drop(Server::start(&mut hosts.command("serve", checkpoint("llama"))));
    workers.into_iter().for_each(|worker| worker.fails(&format!("{} is gone", hosts.name(0))));
}

#[test]
fn a_batch_that_loses_a_host_records_no_failure_for_resume_to_keep() {
    let hosts = Hosts::new(2);
    let workers = hosts.start_workers(ENDLESS, checkpoint("llama"));
    let lines = [1, 900_000].map(|tokens| json!({"prompt": "x", "max_tokens": tokens}).to_string());
    let input = file_with(lines.join("\n"));
    let output = file_with("");
    let mut batch = hosts.command(&format!("generate --ignore-eos {ENDLESS}"), checkpoint("llama"));
    let batch = batch.arg("--batch").arg(input.path()).arg("--output").arg(output.path());
    let batch = Process::start(batch);
    let records = || fs::read_to_string(output.path()).unwrap().lines().count();
    for _ in (0..6000).take_while(|_| records() == 0) {
        thread::sleep(Duration::from_millis(10));
    }
    drop(workers);
    batch.fails(&hosts.name(1));
    assert_eq!(records(), 1);
}

#[test]
fn a_stranger_neither_joins_nor_ends_a_worker() {
    let hosts = Hosts::new(2);
    let workers = hosts.start_workers("", checkpoint("llama"));
    for greeting in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 3000], &[b'['; 2 << 20], b""] {
        _ = TcpStream::connect(&hosts.0[1]).unwrap().write_all(greeting);
    }
    hosts.command(GENERATE, checkpoint("llama")).json();
    all_end_well(workers);
}

#[test]
fn another_program_at_a_worker_s_address_is_named() {
    let hosts = Hosts::new(2);
    let listener = TcpListener::bind(&hosts.0[1]).unwrap();
    let first = Process::start(&mut hosts.command(GENERATE, checkpoint("llama")));
    let (mut line, _) = listener.accept().unwrap();
    line.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    _ = line.read_to_end(&mut Vec::new());
    first.fails(&format!("{} does not answer as mlxcel does", hosts.name(1)));
}

/// Side by side, since each takes half a minute.
#[test]
fn silence_is_an_error_and_a_quiet_host_with_a_heartbeat_is_not() {
    let model = checkpoint("llama");
    let quiet = Hosts::new(2);
    let quiet_workers = quiet.start_workers("", &model);
    let quiet_server = Server::start(&mut quiet.command("serve", &model));

    let stalled = Hosts::new(2);
    let stalled_workers = stalled.start_workers(ENDLESS, &model);
    let server = Server::start(&mut stalled.command(&format!("serve {ENDLESS}"), &model));
    let request = endless_request(&server);
    server.await_metric("running_sequences", 1.0);
    stalled_workers[0].signal("STOP");

    let incomplete = Hosts::new(4);
    let others = [1, 3].map(|rank| Process::waiting(&mut incomplete.worker(rank, "", &model)));
    let first = Process::start(&mut incomplete.command(GENERATE, &model));

    let silence = format!("{} has given no sign of life for 30 seconds", stalled.name(1));
    Reply::read(request).fails(503, &silence);
    process_of(server).fails(&silence);
    let absence = format!("{} did not come within 30 seconds", incomplete.name(2));
    others.into_iter().chain([first]).for_each(|host| host.fails(&absence));

    quiet_server.send(TEXT, json!({"prompt": [60], "max_tokens": 2})).json();
    assert!(quiet_server.stop("TERM").status.success());
    all_end_well(quiet_workers);
}
