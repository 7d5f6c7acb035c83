//! MPNet: RoBERTa without token types, and with a learned bias for the distance between two tokens.

use mlx_rs::Array;
use mlxcel_core::layers::Encoder;
use mlxcel_core::{Config, Result, Weights};
use serde_json::json;

use super::bert;
use crate::retrieval::embeddings::Embeddings;

const LAYER_NAMES: [(&str, &str); 7] = [
    ("attention_norm", "attention.LayerNorm"),
    ("q_proj", "attention.attn.q"),
    ("k_proj", "attention.attn.k"),
    ("v_proj", "attention.attn.v"),
    ("o_proj", "attention.attn.o"),
    ("up_proj", "intermediate.dense"),
    ("down_proj", "output.dense"),
];
/// Half are for keys before their query, and half for those after it.
const BUCKETS: i32 = 32;

pub(super) fn with_defaults(config: &Config) -> Result<Config> {
    // transformers takes 1 for the padding, whatever the config says.
    bert::with_defaults(
        &config.with_defaults(json!({"vocab_size": 30527})).with_fields(json!({"pad_token_id": 1})),
    )
}

pub(super) fn load(config: &Config, weights: &Weights) -> Result<(Embeddings, Encoder)> {
    config.only("relative_attention_num_buckets", BUCKETS)?;
    let weights = &bert::body(weights);
    let shape = [BUCKETS, config.count("num_attention_heads")?];
    let by_bucket = weights.at("encoder.relative_attention_bias").table(&shape)?;
    let reach = config.count("max_position_embeddings")?;
    let buckets = Array::from_iter((-reach..=reach).map(bucket), &[2 * reach + 1]);
    let table = by_bucket.take_axis(buckets, 0)?.t().contiguous()?;
    bert::bert_like(config, weights, &LAYER_NAMES, |attention| {
        attention.with_distance_bias(table.clone())
    })
}

/// The bucket of a key that lies `offset` tokens after its query. Each distance below 8 has its own, and
/// from there on a new one starts whenever the square of the distance doubles.
fn bucket(offset: i32) -> i32 {
    let by_distance = match offset.abs() {
        near @ ..8 => near,
        far => (far * far).ilog2() as i32 + 2,
    };
    by_distance.min(BUCKETS / 2 - 1) + if offset > 0 { BUCKETS / 2 } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_start_where_those_of_transformers_do() {
        let starts =
            Vec::from_iter((1..600).filter(|&distance| bucket(-distance) != bucket(1 - distance)));
        assert_eq!(starts, [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]);
        assert_eq!([-600, 0, 1, 600].map(bucket), [15, 0, 17, 31]);
    }
}
