//! What the design of Gemma 4 saves, at its published size in 4 bits.

mod support;

use criterion::Criterion;
use mlxcel_core::Cache;
use mlxcel_core::backend::ops::token_row;
use serde_json::json;
use support::random::random_model;
use support::{Result, compare};

const PROMPT_TOKENS: u32 = 512;

/// The last 20 layers of Gemma 4 E2B keep no KV cache, so they need only the sampled row.
fn gemma4(criterion: &mut Criterion) -> Result<()> {
    let kind = |layer: i32| if layer % 5 == 4 { "full_attention" } else { "sliding_attention" };
    let model = random_model(json!({
        "model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144,
        "vocab_size": 262_144, "num_hidden_layers": 35, "num_kv_shared_layers": 20,
        "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512,
        "hidden_size_per_layer_input": 256, "use_double_wide_mlp": true,
        "final_logit_softcapping": 30.0, "layer_types": Vec::from_iter((0..35).map(kind)),
    }))?;
    let prompt = Vec::from_iter(0..PROMPT_TOKENS);
    compare(criterion, "gemma4 prefill", ["last row", "full logits"], |side| {
        let (ids, cache) = (token_row(&prompt), &mut Cache::new());
        let logits = if side == 0 {
            model.forward_last_logits(&ids, cache, prompt.len() - 1)
        } else {
            model.forward(&ids, cache)
        };
        Ok(logits?.eval()?)
    });
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    gemma4(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}
