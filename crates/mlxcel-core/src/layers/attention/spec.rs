//! What a config says of its attention layers.

use super::{Rope, RopeSpec};
use crate::cache::{AttentionPattern, ImageSight};
use crate::layers::basic::bytes_per_value;
use crate::layout::MlxAttention;
use crate::{Config, Result, Weights};

/// The widths for which Metal attends to a prompt without storing its scores.
const FUSED_HEAD_DIMS: [i32; 5] = [64, 72, 80, 96, 128];

/// The shape and the options of one attention layer.
#[derive(Clone)]
pub struct AttentionSpec {
    pub width: i32,
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub scale: f32,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub rope: Option<Rope>,
    pub pattern: AttentionPattern,
    pub soft_cap: Option<f32>,
    pub temperature: Option<Temperature>,
    pub image_sight: ImageSight,
    /// Whether `q_proj` also holds, after each head, the logits of a gate on its output.
    pub output_gate: bool,
    /// Whether values come from `k_proj`, before its norm and RoPE.
    pub values_are_keys: bool,
}

/// Sharpens late queries, by `1 + strength · ln(1 + ⌊(position + offset) / period⌋)`.
#[derive(Clone, Copy)]
pub struct Temperature {
    pub period: f32,
    pub strength: f32,
    pub offset: i32,
}

impl Temperature {
    pub(super) fn gain(self, position: i32) -> f32 {
        ((position + self.offset) as f32 / self.period).floor().ln_1p() * self.strength + 1.0
    }
}

impl AttentionSpec {
    /// Plain causal attention with the config's heads: no biases, positions or window.
    pub fn read(config: &Config) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let heads = config.count("num_attention_heads")?;
        let kv_heads = config.maybe("num_key_value_heads", Config::count)?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            return Err(config.invalid(
                "num_key_value_heads",
                format!("is {kv_heads}, which does not divide {heads} attention heads"),
            ));
        }
        if width < heads && config.raw("head_dim").is_none() {
            return Err(config.invalid(
                "num_attention_heads",
                format!("is {heads}, more than the hidden size of {width}"),
            ));
        }
        let head_dim = config.maybe("head_dim", Config::count)?.unwrap_or(width / heads);
        let scale = (head_dim as f32).powf(-0.5);
        Ok(Self {
            width,
            heads,
            kv_heads,
            head_dim,
            scale,
            qkv_bias: false,
            output_bias: false,
            rope: None,
            pattern: AttentionPattern::Causal,
            soft_cap: None,
            temperature: None,
            image_sight: ImageSight::default(),
            output_gate: false,
            values_are_keys: false,
        })
    }

    /// Puts a bias on all four projections, or on none.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    pub fn with_rope(&self, rope: &RopeSpec, weights: &Weights) -> Result<Self> {
        Ok(Self { rope: Some(Rope::new(rope, self.head_dim, weights)?), ..self.clone() })
    }

    pub(crate) fn on_metal(&self, weights: &Weights) -> MlxAttention {
        let is_fused = self.soft_cap.is_none() && FUSED_HEAD_DIMS.contains(&self.head_dim);
        let stored_heads = if is_fused { 0 } else { self.heads as u64 };
        MlxAttention {
            heads_per_key_head: (self.heads / self.kv_heads) as usize,
            score_bytes: stored_heads * bytes_per_value(weights.dtype()),
            score_bytes_on_cpu: self.heads as u64 * bytes_per_value(weights.dtype()),
        }
    }

    pub fn with_window(&self, window: Option<i32>) -> Self {
        Self {
            pattern: window.map_or(AttentionPattern::Causal, AttentionPattern::Window),
            ..self.clone()
        }
    }
}

/// Whether each layer slides: as `layer_types` says, or else as `by_default` does of its index.
pub fn sliding_layers(config: &Config, by_default: impl Fn(i32) -> bool) -> Result<Vec<bool>> {
    layers_of_type(config, "layer_types", ["sliding_attention", "full_attention"], by_default)
}

/// Whether each layer is of the first of two `kinds`: as the list `config[key]` says, or else as
/// `by_default` does of its index.
pub fn layers_of_type(
    config: &Config,
    key: &str,
    kinds: [&str; 2],
    by_default: impl Fn(i32) -> bool,
) -> Result<Vec<bool>> {
    let layers = config.count("num_hidden_layers")?;
    let Some(types) = config.optional::<Vec<String>>(key)? else {
        return Ok((0..layers).map(by_default).collect());
    };
    if types.len() != layers as usize {
        return Err(config.invalid(key, format!("has {} entries for {layers} layers", types.len())));
    }
    if !types.iter().all(|kind| kinds.contains(&kind.as_str())) {
        return Err(config.unsupported(key));
    }
    Ok(types.iter().map(|kind| kind == kinds[0]).collect())
}
