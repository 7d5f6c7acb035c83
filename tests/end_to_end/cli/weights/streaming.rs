//! What the command line says of a model that is larger than its memory.

use serde_json::{Value, json};

use crate::support::convert::convert;
use crate::support::*;

/// What `generate` prints under `limit`, and what it says beside that.
fn generate(name: &str, limit: u64) -> (Value, String) {
    let words = format!(
        "generate -p hello -n 4 --ignore-eos --json --context-length 64 --memory-limit {limit}"
    );
    let output = mlxcel(&words, checkpoint(name)).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    (serde_json::from_slice(&output.stdout).expect(&said), said)
}

#[test]
fn a_model_gives_up_its_tower_then_its_tables_and_then_its_experts_and_says_so_in_a_line() {
    let size = mlxcel("inspect --context-length 64", checkpoint("qwen3_vl_moe")).json();
    let [least, weights, cache] =
        ["least_memory_bytes", "weight_bytes", "cache_bytes_at_full_context"]
            .map(|key| size[key].as_u64().unwrap());
    let (want, said) = generate("qwen3_vl_moe", weights + cache);
    assert!(said.is_empty() && want.get("expert_hits").is_none(), "{said}");

    let mut lists: Vec<String> = Vec::new();
    for step in 0..=16 {
        let (got, said) = generate("qwen3_vl_moe", weights - (weights - least) * step / 16);
        assert!(got["token_ids"] == want["token_ids"] && said.lines().count() == 1, "{said}");
        let counts = ["expert_hits", "expert_misses"].map(|key| got[key].as_u64());
        assert_eq!(counts.map(|count| count > Some(0)), [said.contains("experts"); 2], "{got}");
        lists.push(said.rsplit(": ").next().unwrap().split(" (").next().unwrap().trim().into());
    }
    lists.dedup();
    assert_eq!(
        lists,
        ["vision tower", "vision tower, embeddings", "vision tower, embeddings, experts"]
    );
}

#[test]
fn without_a_limit_a_quarter_of_the_experts_must_fit() {
    // With the config alone, a model that is not refused for its size goes on to lack its weights.
    let with_size = |times_the_memory: u64| {
        let copy = copy_of("qwen3_moe");
        std::fs::remove_file(copy.path().join("model.safetensors")).unwrap();
        for (key, value) in [
            ("num_experts", 256),
            ("num_local_experts", 256),
            ("hidden_size", 1024),
            ("moe_intermediate_size", 1024),
        ] {
            set_field(&copy, "config.json", key, json!(value));
        }
        let size = mlxcel("inspect", copy.path()).json();
        let [memory, weights] =
            ["memory_bytes", "weight_bytes"].map(|key| size[key].as_u64().unwrap());
        set_field(
            &copy,
            "config.json",
            "moe_intermediate_size",
            1024 * times_the_memory * memory / weights,
        );
        copy
    };
    let (twice, tenfold) = (with_size(2), with_size(10));
    mlxcel("generate -p x", twice.path()).fails(1, "safetensors");
    mlxcel("generate -p x", tenfold.path()).fails(1, "under a quarter of its experts fit");
    let least = &mlxcel("inspect", tenfold.path()).json()["least_memory_bytes"];
    mlxcel(&format!("generate -p x --memory-limit {least}"), tenfold.path())
        .fails(1, "safetensors");
}

#[test]
fn a_miss_copies_no_stack_of_experts() {
    let copy = large_mixture();
    let quantised = copy.path().join("8-bit");
    convert("-q --q-bits 8", copy.path(), &quantised);
    for kernels in ["auto", "mlx"] {
        let run = |words: &str| mlxcel(words, &quantised).env("MLXCEL_KERNELS", kernels).json();
        let least = run("inspect")["least_memory_bytes"].as_u64().unwrap();
        let got = run(&format!(
            "generate --prompt-ids 60 -n 20 --ignore-eos --no-speculation --memory-limit {least}"
        ));
        // The smallest stack has over 500 kB.
        let (misses, peak) = (got["expert_misses"].as_u64(), got["peak_memory_bytes"].as_u64());
        assert!(misses > Some(5) && peak < Some(least + 400_000), "{kernels}: {least} {got}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_prefill_reads_each_expert_once() {
    use crate::support::http::*;

    let copy = large_mixture();
    let least = mlxcel("inspect", copy.path()).json()["least_memory_bytes"].as_u64().unwrap();
    let server = Server::start(&mut mlxcel(&format!("serve --memory-limit {least}"), copy.path()));
    let bytes_read = || {
        let counts =
            std::fs::read_to_string(format!("/proc/{}/io", server.process.as_ref().unwrap().id()));
        counts.unwrap().split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let before = bytes_read();
    server.send(TEXT, json!({"prompt": Vec::from_iter(60..110), "max_tokens": 1})).json();
    let experts = (bytes_read() - before) / (3 * 64 * 4096 * 2);
    // The first layer needs its four, and the last needs two for its one row. Some are there already.
    assert!((2..=6).contains(&experts), "{experts}");
}
