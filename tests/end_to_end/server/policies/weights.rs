//! `/update_weights`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::trainer::*;
use crate::support::http::*;
use crate::support::*;

#[test]
fn a_request_keeps_its_weights_and_a_later_one_gets_the_new() {
    let start = untrained();
    let trained = Policy::recorded(&checkpoint("llama"));
    let before = trained.with_model(start.path());
    let trainer = Trainer::start(ONE_AT_A_TIME, &[("base", start.path())]);
    let server = &trainer.server;
    let busy = trainer.keep_busy();
    let begun = server.open(TEXT, "", before.request("base"));
    server.await_metric("waiting_sequences", 1.0);

    let step = trainer.save("secret-step", &checkpoint("llama"), &[WEIGHTS]);
    assert_eq!(trainer.update(&step).json(), json!({"status": "ok"}));
    destroy(&step);
    trainer.expect("base", &trained);
    assert_eq!(server.metric("loaded_models"), 2.0);
    drop(busy);
    before.check(Reply::read(begun));
    server.await_metric("loaded_models", 1.0);

    // Not even the folder that the server began with is needed.
    let step = trainer.save("secret-step", start.path(), &[]);
    destroy(start.path());
    trainer.update(step).json();
    assert_eq!(server.metric("loaded_models"), 1.0);
    trainer.expect(Value::Null, &before);
    server
        .send(CHAT, json!({"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}))
        .json();

    let log = trainer.server.stop("TERM");
    assert!(log.status.success() && !String::from_utf8_lossy(&log.stderr).contains("secret"));
}

#[test]
fn a_bad_update_says_why_and_changes_nothing() {
    let llama = checkpoint("llama");
    let trainer = Trainer::start("", &[("base", &llama)]);
    let served = Policy::recorded(&llama);
    let refuses = |source: &TempDir, wanted: &[&str], status: u16, expected: &str| {
        let step = trainer.save("step", source.path(), wanted);
        trainer.update(&step).fails(status, expected);
        destroy(&step);
        trainer.expect("base", &served);
        trainer.server.await_metric("loaded_models", 1.0);
    };
    trainer.update(trainer.root.path().join("none")).fails(404, "none is missing");
    refuses(&untrained(), &["config.json"], 404, "model.safetensors is missing");
    refuses(&copy_of("qwen2"), &[], 400, "architecture is qwen2");
    refuses(&copy_of("llama-head64"), &[WEIGHTS], 400, "shape");

    let cut = untrained();
    let bytes = fs::read(cut.path().join(WEIGHTS)).unwrap();
    fs::write(cut.path().join(WEIGHTS), &bytes[..bytes.len() - 1]).unwrap();
    refuses(&cut, &[], 400, WEIGHTS);

    for (key, value, expected) in
        [("vocab_size", 321, "vocabulary size is 321"), ("num_hidden_layers", 1, "parameters")]
    {
        let other = untrained();
        set_field(&other, "config.json", key, value);
        refuses(&other, &[], 400, expected);
    }

    let retokenized = untrained();
    let mut model = read_json(llama.join("tokenizer.json"))["model"].take();
    let [a, b] = ["a", "b"].map(|token| model["vocab"][token].take());
    model["vocab"]["a"] = b;
    model["vocab"]["b"] = a;
    set_field(&retokenized, "tokenizer.json", "model", model);
    refuses(&retokenized, &[], 400, "differs from the served model's at token");

    let deeper = untrained();
    edit_tensors(&deeper, |tensors| {
        let norm = tensors["model.norm.weight"].clone();
        tensors.insert("model.layers.9.input_layernorm.weight".into(), norm);
    });
    refuses(&deeper, &[WEIGHTS], 400, "no tensor `model.layers.9");

    let diverged = untrained();
    map_tensors(&diverged, |name, tensor| (name, tensor.log().unwrap()));
    refuses(&diverged, &[WEIGHTS], 400, "NaN");

    let send = |body| trainer.server.send("POST /update_weights", body);
    send(json!({"weight_dir": null})).fails(400, "`weight_dir` is missing");
    send(json!({"weight_dir": "x", "step": 1})).fails(400, "`step`");
}

#[test]
fn weights_that_do_not_fit_beside_the_old_are_refused() {
    // The fixture's weights take 280 kB.
    let mistral = checkpoint("mistral");
    let trainer = Trainer::start("--memory-limit 500kB", &[("base", &mistral)]);
    trainer.update(trainer.save("step", &mistral, &[])).fails(400, "beside those of base");
    trainer.expect("base", &Policy::recorded(&mistral));
}

#[test]
fn updated_weights_outstay_the_idle_time_and_other_models() {
    let mistral = checkpoint("mistral");
    let start = copy_of("mistral");
    map_tensors(&start, |name, tensor| (name, tensor.negative().unwrap()));
    let trained = Policy::recorded(&mistral);
    let before = trained.with_model(start.path());
    let models = ["a", "b", "c"].map(|name| (name, start.path()));
    let trainer = Trainer::start("--memory-limit 700kB --idle-timeout 1", &models);
    let step = trainer.save("step", &mistral, &[WEIGHTS]);
    let update = |model: &str| {
        trainer.server.send("POST /update_weights", json!({"weight_dir": step, "model": model}))
    };
    update("d").fails(404, "the models are a, b, c");
    trainer.expect("a", &before);
    update("b").json();
    // There is room for two, and `b` is the least recently used.
    trainer.expect("a", &before);
    trainer.expect("c", &before);
    update("c").fails(400, "must stay loaded");
    destroy(&step);
    trainer.server.await_metric("loaded_models", 1.0);
    trainer.expect("b", &trained);
}

#[test]
fn no_prefix_outlives_its_weights() {
    let disk = TempDir::new().unwrap();
    let start = untrained();
    let flags = format!("--prefix-cache-dir {}", disk.path().display());
    let trainer = Trainer::start(&flags, &[("base", start.path())]);
    assert_eq!([(); 2].map(|()| trainer.cached_tokens("base")), [0, 59]);
    let old = await_entries(disk.path(), 1);

    trainer.update(trainer.save("step", &checkpoint("llama"), &[WEIGHTS])).json();
    assert!(files_in(disk.path()).is_disjoint(&old));
    assert_eq!([(); 2].map(|()| trainer.cached_tokens("base")), [0, 59]);
    await_entries(disk.path(), 1);

    trainer.server.send("POST /reset_prefix_cache/", "").json();
    assert_eq!([(); 2].map(|()| trainer.cached_tokens("base")), [0, 59]);
    trainer.server.send("POST /pause?clear_cache=True", "").json();
    trainer.server.send("POST /resume", "").json();
    assert_eq!(trainer.cached_tokens("base"), 0);
}

#[test]
fn new_weights_may_lack_the_prediction_layer_with_a_drafter_or_without() {
    let original = checkpoint("qwen3_next-other");
    let trained = copy_of("qwen3_next-other");
    edit_tensors(&trained, |tensors| tensors.retain(|name, _| !name.starts_with("mtp.")));
    let drafter = format!("--draft-model {}", checkpoint("../drafters/mtp-next").display());
    for flags in ["", &drafter] {
        let trainer = Trainer::start(flags, &[("base", &original)]);
        for weights in [trained.path(), &original] {
            trainer.update(trainer.save("step", weights, &[WEIGHTS])).json();
            trainer.expect("base", &Policy::recorded(&original));
        }
    }
}
