//! Random texts and JSON, and a runner that lets a test's cases share a server or a tokenizer.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};
use serde_json::Value;

#[track_caller]
pub fn check<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    if let Err(failure) = TestRunner::new(config).run(&inputs, test) {
        panic!("{failure}");
    }
}

/// Rich in what Jinja, JSON, HTML or UTF-8 treats specially.
pub fn text() -> impl Strategy<Value = String> {
    const PIECES: [&str; 18] = [
        "a", "b", "ab", " ", "\n", "\r\n", "\"", "'", "\\", "{{ 1 }}", "{%", "#}", "<&>", "é",
        "語", "😀", "\0", "\u{7f}",
    ];
    vec(select(&PIECES[..]), 0..7).prop_map(|pieces| pieces.concat())
}

pub fn json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        select(&[0.5, -2.0, 1e-7, 1e16][..]).prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            vec((text(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}
