//! What a Gemma 4 config says of each layer.

use mlxcel_core::layers::{AttentionSpec, ImageSight, sliding_layers};
use mlxcel_core::{Config, Result, Weights};
use serde_json::{Value, json};

use super::gemma3::layer_rope;

const UNIFIED: &str = "gemma4_unified_text";

/// Which layers slide, and which keep a KV cache.
pub(crate) struct LayerPlan {
    /// For each layer, whether it has a sliding window.
    pub slides: Vec<bool>,
    /// How many layers, from the first, keep a KV cache. Later layers reuse theirs.
    pub kv_layers: usize,
    pub has_per_layer_inputs: bool,
}

impl LayerPlan {
    pub fn read(config: &Config) -> Result<Self> {
        let mut slides = sliding_layers(config, |index| (index + 1) % 6 != 0)?;
        *slides.last_mut().expect("a model has layers") = false;
        Ok(Self {
            kv_layers: slides.len().saturating_sub(config.index("num_kv_shared_layers")? as usize),
            has_per_layer_inputs: config.maybe("hidden_size_per_layer_input", Config::index)?
                > Some(0),
            slides,
        })
    }

    /// The index and the spec of the attention block whose KV cache the later sliding (or global)
    /// layers reuse.
    pub fn source(
        &self,
        config: &Config,
        weights: &Weights,
        is_sliding: bool,
    ) -> Result<(usize, AttentionSpec)> {
        let layer = self.slides[..self.kv_layers].iter().rposition(|&slides| slides == is_sliding);
        let layer = layer.ok_or_else(|| {
            config.invalid("num_kv_shared_layers", "leaves a layer with no keys to reuse")
        })?;
        let blocks_per_layer = if self.has_per_layer_inputs { 3 } else { 2 };
        Ok((layer * blocks_per_layer, attention_spec(config, weights, layer, is_sliding)?))
    }
}

pub(crate) fn attention_spec(
    config: &Config,
    weights: &Weights,
    index: usize,
    is_sliding: bool,
) -> Result<AttentionSpec> {
    let sizes = head_sizes(config, index, is_sliding, config.flag("attention_k_eq_v")?)?;
    let base = AttentionSpec::read(&config.with_fields(sizes))?;
    let image_sight = match (config.model_type()? == UNIFIED, is_sliding) {
        (true, _) => ImageSight::Whole,
        (false, true) => ImageSight::Ahead,
        (false, false) => ImageSight::Causal,
    };
    let values_are_keys = config.flag("attention_k_eq_v")? && !is_sliding;
    let layer_type = if is_sliding { "sliding_attention" } else { "full_attention" };
    AttentionSpec { scale: 1.0, image_sight, values_are_keys, ..base }
        .with_bias(config.flag("attention_bias")?)
        .with_window(Some(config.length("sliding_window")?).filter(|_| is_sliding))
        .with_rope(&layer_rope(config, layer_type, "rope_theta")?, weights)
}

/// The config fields that layer `index` overrides. transformers saves them for each layer, while
/// configs on the Hub state them for each type of layer. Global layers have a number of key heads of their
/// own only if the family `has_global_key_heads`.
pub(crate) fn head_sizes(
    config: &Config,
    index: usize,
    is_sliding: bool,
    has_global_key_heads: bool,
) -> Result<Value> {
    if let Some(by_layer) = config.maybe("per_layer_config", Config::section)? {
        let key = by_layer.keys().find(|key| key.parse() == Ok(index));
        return key.map_or(Ok(Value::Null), |key| by_layer.get(key));
    }
    if is_sliding {
        return Ok(Value::Null);
    }
    let mut sizes = json!({"head_dim": config.count("global_head_dim")?});
    let key_heads = config.maybe("num_global_key_value_heads", Config::count)?;
    if key_heads.is_some() && has_global_key_heads {
        sizes["num_key_value_heads"] = key_heads.into();
    }
    Ok(sizes)
}

pub(crate) fn with_defaults(config: &Config) -> Result<Config> {
    let by_variant = if config.model_type()? == UNIFIED {
        json!({"max_position_embeddings": 262144, "sliding_window": 1024})
    } else {
        json!({"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256})
    };
    Ok(config.clone().with_alias("num_experts_per_tok", "top_k_experts").with_defaults(by_variant).with_defaults(json!({
        "vocab_size": 262144, "vocab_size_per_layer_input": 262144, "hidden_size": 2304,
        "intermediate_size": 9216, "num_hidden_layers": 30, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })))
}
