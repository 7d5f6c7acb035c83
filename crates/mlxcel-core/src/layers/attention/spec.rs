//! What a config says of its attention layers.

use super::{OutputGate, Rope, RopeSpec, Temperature};
use crate::backend::{AttentionShape, FusedAttention};
use crate::cache::{AttentionPattern, MlxAttention};
use crate::layers::basic::bytes_per_value;
use crate::step::ImageSight;
use crate::{Config, Result, Weights};

/// The shape and the options of one attention layer.
#[derive(Clone)]
pub struct AttentionSpec {
    /// The model's hidden size.
    pub width: i32,
    /// The number of query heads.
    pub heads: i32,
    /// The number of key heads, and of value heads.
    pub kv_heads: i32,
    /// The width of a head.
    pub head_dim: i32,
    /// The factor on the scores.
    pub scale: f32,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    /// Whether the key projection lacks its bias all the same.
    pub unbiased_keys: bool,
    /// Whether the output projection has a bias.
    pub output_bias: bool,
    /// `None` for a layer without positions (NoPE).
    pub rope: Option<Rope>,
    /// Which tokens a query attends to.
    pub pattern: AttentionPattern,
    /// The soft cap on the scores.
    pub soft_cap: Option<f32>,
    /// A factor on the queries that grows with their position.
    pub temperature: Option<Temperature>,
    /// What a token of a bidirectional image attends to within that image.
    pub image_sight: ImageSight,
    /// A gate on the output of the heads.
    pub output_gate: Option<OutputGate>,
    /// Whether values come from `k_proj`, before its norm and RoPE.
    pub values_are_keys: bool,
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
            unbiased_keys: false,
            output_bias: false,
            rope: None,
            pattern: AttentionPattern::Causal,
            soft_cap: None,
            temperature: None,
            image_sight: ImageSight::default(),
            output_gate: None,
            values_are_keys: false,
        })
    }

    /// Puts a bias on all four projections, or on none.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    /// A copy that rotates its queries and keys as `rope` says.
    pub fn with_rope(&self, rope: &RopeSpec, weights: &Weights) -> Result<Self> {
        Ok(Self { rope: Some(Rope::new(rope, self.head_dim, weights)?), ..self.clone() })
    }

    /// What the scheduler needs to know of this layer when MLX's operations run it.
    pub(crate) fn on_metal(&self, weights: &Weights) -> MlxAttention {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let (dtype, has_window) = (weights.dtype(), self.pattern.limit().is_some());
        let shape = AttentionShape { heads, kv_heads, head_dim, dtype, has_window };
        MlxAttention {
            score_bytes: heads as u64 * bytes_per_value(dtype),
            pair_operations: 4 * heads as u64 * head_dim as u64,
            fused: match self.soft_cap {
                Some(_) => FusedAttention::default(),
                None => FusedAttention::of(shape),
            },
        }
    }

    /// A copy with a sliding window of so many tokens, or with full attention for `None`.
    pub fn with_window(&self, window: Option<i32>) -> Self {
        Self {
            pattern: window.map_or(AttentionPattern::Causal, AttentionPattern::Window),
            ..self.clone()
        }
    }
}

/// Whether each layer has a sliding window. Without `layer_types` in the config, `by_default`
/// decides from the layer's index.
pub fn sliding_layers(config: &Config, by_default: impl Fn(i32) -> bool) -> Result<Vec<bool>> {
    layers_of_type(config, "layer_types", ["sliding_attention", "full_attention"], by_default)
}

/// Whether each layer is of the first of two `kinds`, by the list `config[key]`. Without that list,
/// `by_default` decides from the layer's index.
pub fn layers_of_type(
    config: &Config,
    key: &str,
    kinds: [&str; 2],
    by_default: impl Fn(i32) -> bool,
) -> Result<Vec<bool>> {
    let types = layer_types(config, key, kinds, |index| kinds[usize::from(!by_default(index))])?;
    Ok(types.into_iter().map(|kind| kind == kinds[0]).collect())
}

/// Each layer's kind, one of `kinds`, by the list `config[key]`. Without that list, `by_default`
/// decides from the layer's index.
pub fn layer_types<'a, const N: usize>(
    config: &Config,
    key: &str,
    kinds: [&'a str; N],
    by_default: impl Fn(i32) -> &'a str,
) -> Result<Vec<&'a str>> {
    let layers = config.count("num_hidden_layers")?;
    let Some(types) = config.optional::<Vec<String>>(key)? else {
        return Ok((0..layers).map(by_default).collect());
    };
    if types.len() != layers as usize {
        return Err(config.invalid(key, format!("has {} entries for {layers} layers", types.len())));
    }
    let known = |name: &String| kinds.into_iter().find(|kind| kind == name);
    types.iter().map(|name| known(name).ok_or_else(|| config.unsupported(key))).collect()
}
