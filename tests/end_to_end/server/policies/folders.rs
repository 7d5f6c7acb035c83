//! What the routes may read.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::trainer::*;
use crate::support::http::*;
use crate::support::*;

const FLAG: &str = "--allow-updates-from";

#[test]
fn the_routes_are_off_without_the_flag() {
    let llama = checkpoint("llama");
    let server = Server::start(&mut serve("", &[("base", &llama)]));
    for route in [
        "update_weights",
        "v1/load_lora_adapter",
        "v1/unload_lora_adapter",
        "pause",
        "resume",
        "reset_prefix_cache",
    ] {
        server.send(&format!("POST /{route}"), "").fails(403, FLAG);
    }
    serve(FLAG, &[]).arg(llama.join(WEIGHTS)).arg(&llama).fails(1, "needs a folder");
}

#[test]
fn nothing_outside_the_folder_is_read_or_told_of() {
    let llama = checkpoint("llama");
    let trainer = Trainer::start("", &[("base", &llama)]);
    let root = trainer.root.path();
    let outside = untrained();
    let outside = outside.path();
    let refusal = |path: &Path| {
        let reply = trainer.update(path);
        reply.fails(403, FLAG);
        let adapter = json!({"lora_name": "a", "lora_path": path});
        assert_eq!(trainer.server.send("POST /v1/load_lora_adapter", adapter).body, reply.body);
        reply.body
    };

    symlink(outside, root.join("out")).unwrap();
    symlink(outside.join("none"), root.join("nowhere")).unwrap();
    let sibling = root.join("..").join(outside.file_name().unwrap());
    let longer = root.with_extension("more");
    let linked = ["out", "out/none", "out/config.json", "nowhere"].map(|name| root.join(name));
    for path in [outside.join("none"), outside.join(WEIGHTS), sibling, longer].iter().chain(&linked)
    {
        assert_eq!(refusal(path), refusal(outside), "{path:?}");
    }

    for name in [WEIGHTS, "config.json", "shards/part.safetensors"] {
        let [present, absent] = [WEIGHTS, "none"].map(|target| {
            let step = trainer.save("step", &llama, &["tokenizer.json"]);
            fs::create_dir(step.join("shards")).unwrap();
            symlink(outside.join(target), step.join(name)).unwrap();
            let body = refusal(&step);
            fs::remove_dir_all(step).unwrap();
            body
        });
        assert_eq!(present, absent);
    }

    let step = trainer.save("indexed", &llama, &["config.json"]);
    let index = json!({"weight_map": {"model.norm.weight": outside.join(WEIGHTS)}});
    fs::write(step.join("model.safetensors.index.json"), index.to_string()).unwrap();
    trainer.update(&step).fails(400, "outside the model's folder");
    assert!(Command::new("mkfifo").arg(step.join(WEIGHTS)).status().unwrap().success());
    trainer.update(&step).fails(400, "not a plain file");
    trainer.update(step.join("config.json")).fails(400, "name its folder");
    trainer.expect("base", &Policy::recorded(&llama));
}

#[test]
fn links_that_stay_inside_the_folder_are_followed() {
    let start = untrained();
    let trainer = Trainer::start("", &[("base", start.path())]);
    let blobs = trainer.save("blobs", &checkpoint("llama"), &[WEIGHTS]);
    let step = trainer.save("step", &checkpoint("llama"), &["config.json"]);
    symlink(blobs.join(WEIGHTS), step.join(WEIGHTS)).unwrap();
    symlink(&step, step.join("itself")).unwrap();
    symlink(&step, trainer.root.path().join("latest")).unwrap();
    trainer.update(blobs.join("../latest")).json();
    trainer.expect("base", &Policy::recorded(&checkpoint("llama")));
}
