//! Real engines: on machines of a made-up size, and after a panic.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use crate::load::{self, LanguageSpec, Sources, WORKING_CONTEXT};
use crate::memory::{Ledger, Memory};
use crate::serving::LoadedModel;
use crate::{ErrorKind, GenerateOptions, Loader, Model, Precision, Prompt, Result};

/// The fixture's cache for each token, in `f32`.
const TOKEN: u64 = 512;

fn llama() -> Loader {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    Loader::new(fixtures.join("checkpoints/llama"))
        .precision(Precision::F32)
        .context_length(NonZeroUsize::MAX)
}

fn weight_bytes() -> u64 {
    llama().inspect().unwrap().weight_bytes
}

/// A Mac with plenty of memory beyond its working set.
fn mac(usable_bytes: u64) -> Arc<Ledger> {
    Ledger::new(Memory { total_bytes: 1 << 30, usable_bytes })
}

fn prefill(model: &Model, token: u32, count: usize) -> Result<()> {
    let options = GenerateOptions { max_tokens: Some(1), ..GenerateOptions::default() };
    model.generate(Prompt::Tokens(vec![token; count]), &options)?.finish().map(drop)
}

fn await_prefix_bytes(model: &Model, is_awaited: impl Fn(u64) -> bool) {
    for _ in 0..6000 {
        if is_awaited(model.engine.status().unwrap().prefix_cache_bytes) {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("the prefix cache stays as it is: {:?}", model.engine.status());
}

#[test]
fn a_model_beyond_the_working_set_loads_with_room_for_a_working_context() {
    let model = Model::load_within(&llama().options, &mac(weight_bytes() / 2)).unwrap();
    prefill(&model, 60, 100).unwrap();
    let refusal = prefill(&model, 60, 2 * WORKING_CONTEXT).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_memory_limit_holds_whatever_the_working_set() {
    let limited = llama().memory_limit(weight_bytes() + 300 * TOKEN);
    for usable_bytes in [1, 1 << 30] {
        let model = Model::load_within(&limited.options, &mac(usable_bytes)).unwrap();
        prefill(&model, 60, 299).unwrap();
        assert_eq!(prefill(&model, 60, 400).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}

#[test]
fn an_idle_model_makes_room_for_another_and_has_it_back_afterwards() {
    // Alone it has room for over 2,048 tokens; beside another, for half of them.
    let ledger = mac(2 * weight_bytes() + 2048 * TOKEN / 3 * 4);
    let loader = llama().prefix_cache_bytes(u64::MAX);
    let first = Model::load_within(&loader.options, &ledger).unwrap();
    let fill = || {
        for token in 60..68 {
            prefill(&first, token, 200).unwrap();
        }
        await_prefix_bytes(&first, |bytes| bytes > 1024 * TOKEN);
    };
    fill();
    let second = Model::load_within(&loader.options, &ledger).unwrap();
    await_prefix_bytes(&first, |bytes| (1..=1024 * TOKEN).contains(&bytes));
    drop(second);
    fill();
}

/// Has the engine's thread wait twice at the returned barrier, and then run `then`.
fn pause_engine(model: &Model, then: fn()) -> Arc<Barrier> {
    let barrier = Arc::new(Barrier::new(2));
    let on_engine = barrier.clone();
    let pause = move || {
        on_engine.wait();
        on_engine.wait();
        then();
    };
    model.engine.send(move |_| pause()).unwrap();
    barrier
}

#[test]
fn requests_that_run_or_are_queued_when_the_engine_panics_get_an_error() {
    let options = GenerateOptions { max_tokens: Some(2), ..GenerateOptions::default() };
    let ask = |model: &Model| model.generate(Prompt::Tokens(vec![60, 61]), &options);
    let model = llama().load().unwrap();
    // While the engine is held, a request and the panic queue up, so no step comes between them.
    let held = pause_engine(&model, || ());
    held.wait();
    let running = ask(&model).unwrap();
    let failing = pause_engine(&model, || panic!("broken on purpose"));
    held.wait();
    failing.wait();
    let queued = ask(&model).unwrap();
    failing.wait();

    for answer in [queued, running] {
        let (sender, outcome) = mpsc::channel();
        thread::spawn(move || _ = sender.send(answer.finish()));
        let outcome = outcome.recv_timeout(Duration::from_secs(60)).expect("the request hangs");
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains("broken on purpose"), "{error}");
        assert_eq!(error.kind(), ErrorKind::Backend);
    }
    assert!(ask(&model).is_err() && LoadedModel::Language(model.clone()).status().is_none());
    drop(model);
    ask(&llama().load().unwrap()).unwrap().finish().unwrap();
}

#[test]
fn a_prediction_layer_is_loaded_if_it_is_there_is_welcome_and_fits() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let loader = |name: &str| Loader::new(fixtures.join("checkpoints").join(name));
    let fetch = |loader: &Loader, ledger: &Arc<Ledger>| {
        let options = &loader.options;
        load::fetch::<LanguageSpec>(Sources::new(options), options, ledger).unwrap()
    };
    let has_layer = |loader: Loader, ledger: Arc<Ledger>| {
        let fetched = fetch(&loader, &ledger);
        fetched.spec.target.layout.prediction().is_some()
    };
    let roomy = || mac(1 << 30);
    for name in ["qwen3_5-other", "qwen3_5_moe-other", "qwen3_next-other"] {
        assert!(has_layer(loader(name), roomy()), "{name}");
    }
    let original = loader("qwen3_next-other");
    for without in [
        loader("qwen3_5-mlx4"),
        original.clone().no_mtp(),
        original.clone().no_speculation(),
        original.clone().draft_model(fixtures.join("checkpoints/qwen3_next")),
        original.clone().hosts(["127.0.0.1:1", "127.0.0.1:2"]),
    ] {
        assert!(!has_layer(without, roomy()));
    }

    let [with, without] = [original.clone(), original.clone().no_mtp()].map(|loader| {
        let inspection = loader.inspect().unwrap();
        assert_eq!(fetch(&loader, &roomy()).claim.weight_bytes, inspection.weight_bytes);
        inspection
    });
    assert!(with.weight_bytes > without.weight_bytes && with.parameters == without.parameters);
    let needed = with.weight_bytes + with.cache_bytes_at_full_context;
    assert!(has_layer(original.clone().memory_limit(needed), roomy()));
    assert!(!has_layer(original.clone().memory_limit(needed - 1), roomy()));
    assert!(!has_layer(original, mac(with.weight_bytes)));
}

#[test]
fn a_mac_streams_unasked_what_its_working_set_cannot_hold() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let loader =
        Loader::new(fixtures.join("checkpoints/mixtral")).context_length(64.try_into().unwrap());
    let size = loader.inspect().unwrap();
    let whole = size.weight_bytes + size.cache_bytes_at_full_context;
    let misses = |total_bytes, usable_bytes| {
        let model = Model::load_within(
            &loader.options,
            &Ledger::new(Memory { total_bytes, usable_bytes }),
        )?;
        let options = GenerateOptions { max_tokens: Some(4), ..GenerateOptions::default() };
        model
            .generate(Prompt::Tokens(vec![60; 9]), &options)?
            .finish()
            .map(|answer| answer.expert_misses)
    };
    assert_eq!(misses(2 * whole, whole).unwrap(), None);
    // Its embedding is enough to give up.
    assert_eq!(misses(2 * whole, whole - 1).unwrap(), None);
    assert!(misses(whole - 1, whole / 4 * 3).unwrap() > Some(0));
    assert_eq!(
        misses(whole - 1, size.least_memory_bytes - 1).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
}
