//! A decode step with 2 experts active should cost about the same whether there are 8 or 64.

mod support;

use criterion::Criterion;
use mlxcel_core::backend::ops::token_row;
use mlxcel_core::{Cache, SequenceId};
use serde_json::json;
use support::random::random_model;
use support::{Result, compare};

const VOCABULARY: u32 = 4096;
const PROMPT: [u32; 16] = [1; 16];

fn main() -> Result<()> {
    let mut models = Vec::new();
    for experts in [64, 8] {
        // Too large for a processor's cache even with 8 experts.
        let model = random_model(json!({
            "model_type": "mixtral", "hidden_size": 1024, "intermediate_size": 1024,
            "vocab_size": VOCABULARY, "num_hidden_layers": 8, "num_attention_heads": 8,
            "num_key_value_heads": 8, "num_local_experts": experts, "num_experts_per_tok": 2,
        }))?;
        let mut cache = Cache::new();
        model.forward_last_logits(&token_row(&PROMPT), &mut cache, 0)?.eval()?;
        models.push((model, cache));
    }
    let (mut criterion, mut token) = (Criterion::default().configure_from_args(), 0);
    compare(&mut criterion, "experts", ["64", "8"], |side| {
        let (model, cache) = &mut models[side];
        assert!(cache.rewind(SequenceId::default(), PROMPT.len()));
        // Each step has a different token, so that it is routed to different experts.
        token = (token + 1) % VOCABULARY;
        Ok(model.forward_last_logits(&token_row(&[token]), cache, 0)?.eval()?)
    });
    criterion.final_summary();
    Ok(())
}
