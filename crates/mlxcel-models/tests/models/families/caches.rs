//! What each kind of state costs.

use mlx_rs::Array;
use mlxcel_core::backend::device::pending_operations;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::generate::{Event, Generation};
use mlxcel_core::{Cache, Config, KernelChoice, Precision, Weights};
use serde_json::json;

use crate::support::*;

#[test]
fn a_sliding_window_stops_growing() {
    let (model, mut cache) = (load(&fixture("mistral"), KernelChoice::Auto), Cache::new());
    for token in prompt(600) {
        model.forward_last_logits(&token_row(&[token]), &mut cache, 0).unwrap().eval().unwrap();
        // The window is 8, and as much again is room to write in.
        assert!(cache.arrays(DEFAULT).all(|buffer| buffer.dim(2) <= 16));
    }
    assert_eq!(cache.arrays(DEFAULT).count(), 4);
}

/// Holds each chunk of 600 tokens against one whole pass, and the cache after it against `check`.
fn read_in_chunks(announce: bool, check: impl Fn(&Cache)) {
    let tokens = prompt(600);
    for kernels in BOTH_KERNELS {
        let (model, mut cache) = (load(&fixture("llama"), kernels), Cache::new());
        let full = full_logits(model.as_ref(), &tokens);
        if announce {
            cache.expect_len(DEFAULT, tokens.len());
        }
        for (index, chunk) in tokens.chunks(50).enumerate() {
            let logits = model.forward_last_logits(&token_row(chunk), &mut cache, 49).unwrap();
            assert_close((kernels, index), &logits, &row(&full, index * 50 + 49));
            check(&cache);
        }
    }
}

#[test]
fn a_growing_cache_survives_its_reallocations() {
    read_in_chunks(false, |_| {});
}

#[test]
fn an_announced_prompt_is_allocated_once() {
    read_in_chunks(true, |cache| {
        assert_eq!(cache.arrays(DEFAULT).map(|buffer| buffer.dim(2)).max(), Some(600 + 256));
    });
}

#[test]
fn latent_attention_caches_one_latent_a_token() {
    let (model, mut cache) = (load(&fixture("deepseek_v3"), KernelChoice::Auto), Cache::new());
    model.forward_last_logits(&token_row(&prompt(5)), &mut cache, 4).unwrap();
    let shapes: Vec<_> =
        cache.arrays(DEFAULT).map(|buffer| (buffer.dim(1), buffer.dim(3))).collect();
    assert_eq!(shapes, [(1, 32 + 8); 2]);
}

#[test]
fn a_recurrent_prefill_builds_no_node_for_each_token() {
    for name in ["jamba", "nemotron_h", "granitemoehybrid", "qwen3_5_text", "qwen3_next", "lfm2"] {
        for kernels in BOTH_KERNELS {
            let model = load(&fixture(name), kernels);
            let nodes = |length: usize| {
                pending_operations(&[&full_logits(model.as_ref(), &prompt(length))]).len()
            };
            let (short, long) = (nodes(128), nodes(256));
            assert!(
                short > 50 && long < short + 128,
                "{name} {kernels:?}: {short} and {long} nodes"
            );
        }
    }
}

#[test]
fn rewinding_is_refused_where_the_past_is_gone() {
    for (name, len, possible) in [
        ("llama", 20, true),
        ("llama", 31, false),
        ("mistral", 28, true),
        ("mistral", 5, false),
        ("jamba", 29, false),
        ("jamba", 0, true),
    ] {
        let (model, mut cache) = (load(&fixture(name), KernelChoice::Auto), Cache::new());
        for chunk in prompt(30).chunks(10) {
            model.forward_last_logits(&token_row(chunk), &mut cache, 9).unwrap();
        }
        assert_eq!(cache.rewind(DEFAULT, len), possible, "{name} to {len}");
        assert_eq!(cache.len(DEFAULT), if possible { len } else { 30 });
    }
}

#[test]
fn the_next_turn_reads_only_what_is_new() {
    for name in ["llama", "gemma2", "jamba"] {
        let (model, mut cache) = (load(&fixture(name), KernelChoice::Auto), Cache::new());
        let answer = token_ids(
            &mut Generation::new(model.as_ref(), &mut cache, &prompt(20), &up_to(5)).unwrap(),
        );
        let next = [prompt(20), answer, prompt(3)].concat();
        let mut generation = Generation::new(model.as_ref(), &mut cache, &next, &up_to(1)).unwrap();
        assert_eq!(generation.next().unwrap().unwrap(), Event::Reused(24), "{name}");
    }
}

#[test]
fn crossing_the_longrope_limit_by_hand_is_refused() {
    let (model, mut cache) = (load(&fixture("phi3"), KernelChoice::Auto), Cache::new());
    model.forward_last_logits(&token_row(&prompt(32)), &mut cache, 0).unwrap();
    let error =
        model.forward_last_logits(&Array::from_slice(&[60], &[1, 1]), &mut cache, 0).unwrap_err();
    assert!(error.to_string().contains("LongRoPE"), "{error}");
}

#[test]
fn a_quantised_cache_is_smaller_and_close() {
    let tokens = prompt(40);
    for (name, kernels) in ["llama", "gemma2", "deepseek_v3"]
        .into_iter()
        .flat_map(|name| BOTH_KERNELS.map(|kernels| (name, kernels)))
    {
        let run = |bits: Option<i32>| {
            let config = Config::read(fixture(name).join("config.json")).unwrap();
            let weights = Weights::open(fixture(name), &config, Precision::F32, kernels).unwrap();
            let (model, mut cache) = (
                mlxcel_models::load(&config, &weights.with_cache_bits(bits)).unwrap(),
                Cache::new(),
            );
            let chunks = [&tokens[..30], &tokens[30..39], &tokens[39..]];
            let [.., logits] = chunks
                .map(|chunk| model.forward_last_logits(&token_row(chunk), &mut cache, 0).unwrap());
            let per_token: usize =
                cache.arrays(DEFAULT).map(|buffer| buffer.nbytes() / buffer.dim(2) as usize).sum();
            assert_eq!(per_token as u64, model.layout().cache_bytes(1), "{name} {bits:?}");
            (logits, per_token)
        };
        let [(exact, floats), (eight, bytes), (four, nibbles)] = [None, Some(8), Some(4)].map(run);
        let (spread, fine, coarse) = (
            exact.abs().unwrap().max(None).unwrap().item_exact::<f32>(),
            difference(&eight, &exact),
            difference(&four, &exact),
        );
        assert!(nibbles < bytes && bytes < floats, "{name}");
        assert!(
            0.0 < fine && fine < 0.03 * spread && fine < coarse && coarse < 0.5 * spread,
            "{name} {kernels:?}: {fine} and {coarse} of {spread}"
        );
    }
}

/// Rounding can then send no token to another expert, and no query to other keys.
fn with_nothing_to_choose(config: Config) -> Config {
    let config = config.with_fields(json!({"index_topk": 48, "indexer_budget": 48}));
    let keys = ["num_experts", "num_local_experts", "n_routed_experts"];
    // A table of each token's experts fixes their number.
    match keys.iter().find_map(|key| config.raw(key)).filter(|_| config.raw("num_hash_layers").is_none()) {
        Some(count) => config.with_fields(json!({"num_experts_per_tok": count, "top_k_experts": count, "topk_group": config.raw("n_group")})),
        None => config,
    }
}

/// Rounding shrinks 17-fold from 4 bits to 8. A fault would not.
#[test]
fn every_familys_quantised_cache_errs_only_by_rounding() {
    let tokens = prompt(40);
    for name in mlxcel_models::model_types().filter(|name| !DIFFUSION.contains(name)) {
        for kernels in BOTH_KERNELS {
            let [(exact, floats), (eight, bytes), (four, _)] =
                [None, Some(8), Some(4)].map(|bits| {
                    let config = with_nothing_to_choose(
                        Config::read(fixture(name).join("config.json")).unwrap(),
                    );
                    let weights =
                        Weights::open(fixture(name), &config, Precision::F32, kernels).unwrap();
                    let model =
                        mlxcel_models::load(&config, &weights.with_cache_bits(bits)).unwrap();
                    let mut cache = Cache::new();
                    let chunks = tokens[..24].chunks(12).chain(tokens[24..31].chunks(1));
                    let read = |chunk: &[u32]| {
                        model
                            .forward_last_logits(&token_row(chunk), &mut cache, chunk.len() - 1)
                            .unwrap()
                    };
                    let rows = Vec::from_iter(chunks.map(read));
                    (rows, cache.arrays(DEFAULT).map(Array::nbytes).sum::<usize>())
                });
            let [fine, coarse] = [eight, four].map(|rows| {
                rows.iter().zip(&exact).map(|(got, want)| difference(got, want)).sum::<f32>()
            });
            assert!(bytes < floats, "{name} {kernels:?}");
            assert!(0.0 < fine && 8.0 * fine < coarse, "{name} {kernels:?}: {fine} and {coarse}");
        }
    }
}
