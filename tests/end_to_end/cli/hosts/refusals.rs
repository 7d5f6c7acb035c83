//! What cannot work over several hosts is refused by name, before any host is called.

use std::net::TcpListener;

use super::support::Hosts;
use crate::support::*;

#[test]
fn what_cannot_be_split_is_refused() {
    let hosts = Hosts::new(2);
    let folder = fixtures().join("adapters");
    let folder = folder.display();
    let second = checkpoint("qwen3");
    for (words, model, expected) in [
        ("generate -p x".into(), "llada", "a diffusion model cannot"),
        ("worker --rank 1".into(), "illada", "a diffusion model cannot"),
        (format!("generate -p x --adapter-path {folder}"), "llama", "an adapter cannot"),
        (format!("chat --prefix-cache-dir {folder}"), "llama", "--prefix-cache-dir cannot"),
        ("generate -p x --mtp".into(), "qwen3_5_text", "--mtp cannot"),
        (format!("serve --adapter a={folder}"), "llama", "--adapter cannot"),
        (format!("serve --allow-updates-from {folder}"), "llama", "--allow-updates-from cannot"),
        ("serve --idle-timeout 5".into(), "llama", "--idle-timeout cannot"),
        (format!("serve --model {}", second.display()), "llama", "exactly one --model"),
        ("serve".into(), "../retrieval/bert", "--hosts applies to generation only"),
        ("worker --rank 0".into(), "llama", "the first host's"),
        ("worker --rank 2".into(), "llama", "the workers among 2 hosts are 1 to 1"),
    ] {
        let words: String = words;
        hosts.command(&words, checkpoint(model)).fails(1, expected);
    }
}

#[test]
fn a_bad_address_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("{}, 127.0.0.1:9", taken.local_addr().unwrap());
    for (hosts, expected) in [
        ("127.0.0.1:9", "takes 2 to 64 addresses"),
        ("127.0.0.1:9,127.0.0.1", r#""127.0.0.1" is not an address and a port"#),
        ("127.0.0.1:9,127.0.0.1:70000", "is not an address and a port"),
        ("127.0.0.1:9,", r#""" is not an address and a port"#),
        ("127.0.0.1:9,localhost:9", "names 127.0.0.1:9 twice"),
        ("0.0.0.0:9,127.0.0.1:10", "would listen on every network"),
        ("127.0.0.1:0,127.0.0.1:9", "needs a port"),
        ("[::1]:9,127.0.0.1:9", "has no IPv4 address"),
        (&taken, "cannot listen on the address of host 0"),
    ] {
        mlxcel("generate -p x", checkpoint("llama")).args(["--hosts", hosts]).fails(1, expected);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn thunderbolt_is_refused_where_mlx_has_none() {
    let mut worker = Hosts::new(2).worker(1, "", checkpoint("llama"));
    worker.env("MLX_IBV_DEVICES", "devices.json").fails(1, "needs macOS 26.2");
}
