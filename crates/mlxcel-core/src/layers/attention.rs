//! Grouped-query attention.

use mlx_rs::Array;

use super::linear::Fused;
use super::packing::CachePacking;
use super::{Layer, Linear, Norm, Rope, RopeSpec, bytes_per_value};
use crate::cache::{AttentionPattern, Side};
use crate::kernels::{AttentionOptions, Kernels, Visible};
use crate::layout::MlxAttention;
use crate::matrix::Matrix;
use crate::ops::{cast, split, split_heads};
use crate::{Config, Result, StateSize, Step, Weights};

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
    /// Llama 4's sharpening of late queries, as `(period, strength)`.
    pub temperature: Option<(f32, f32)>,
}

impl AttentionSpec {
    /// Plain causal attention with the config's heads: no biases, positions or window.
    pub fn read(config: &Config) -> Result<Self> {
        let (width, heads) = (config.size("hidden_size")?, config.count("num_attention_heads")?);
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
        })
    }

    /// Puts a bias on all four projections, or on none.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { qkv_bias: bias, output_bias: bias, ..self }
    }

    pub fn with_rope(&self, rope: &RopeSpec, weights: &Weights) -> Result<Self> {
        Ok(Self { rope: Some(Rope::new(rope, self.head_dim, weights)?), ..self.clone() })
    }

    fn on_metal(&self, weights: &Weights) -> MlxAttention {
        let is_fused = self.soft_cap.is_none() && FUSED_HEAD_DIMS.contains(&self.head_dim);
        let stored_heads = if is_fused { 0 } else { self.heads as u64 };
        MlxAttention {
            heads_per_key_head: (self.heads / self.kv_heads) as usize,
            score_bytes: stored_heads * bytes_per_value(weights.dtype()),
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
    let layers = config.count("num_hidden_layers")?;
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(by_default).collect());
    };
    if types.len() != layers as usize {
        return Err(config
            .invalid("layer_types", format!("has {} entries for {layers} layers", types.len())));
    }
    let slides = |kind: &String| match kind.as_str() {
        "sliding_attention" => Ok(true),
        "full_attention" => Ok(false),
        _ => Err(config.unsupported("layer_types")),
    };
    types.iter().map(slides).collect()
}

/// Attention that caches its keys and values.
pub struct Attention {
    spec: AttentionSpec,
    options: AttentionOptions,
    qkv: Fused<3>,
    output: Linear,
    /// Norms over each query head and each key head.
    head_norms: Option<[Norm; 2]>,
    /// The two as one, where that saves launches.
    joint_norm: Option<Norm>,
    packing: Option<CachePacking>,
    state: StateSize,
    kernels: &'static dyn Kernels,
}

impl Attention {
    pub fn load(spec: &AttentionSpec, weights: &Weights) -> Result<Self> {
        let (queries, keys) = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim);
        let projection = |name: &str, outputs: i32| {
            Linear::unread(&weights.at(name), spec.width, outputs, spec.qkv_bias)
        };
        let qkv = if weights.has("qkv_proj.weight") {
            Fused::divide(
                projection("qkv_proj", queries + 2 * keys)?.read(weights)?,
                [queries, keys, keys],
            )?
        } else {
            Fused::join(
                [
                    projection("q_proj", queries)?,
                    projection("k_proj", keys)?,
                    projection("v_proj", keys)?,
                ],
                weights,
            )?
        };
        let output = Linear::load(&weights.at("o_proj"), queries, spec.width, spec.output_bias)?;
        let (packing, entry_bytes) = CachePacking::plan(spec.head_dim, weights);
        let state = StateSize {
            bytes_per_token: 2 * spec.kv_heads as u64 * entry_bytes,
            window: spec.pattern.limit(),
            fixed_bytes: 0,
            rope_switch: spec.rope.as_ref().and_then(Rope::switch),
            mlx_attention: weights.kernels().is_mlx().then(|| spec.on_metal(weights)),
        };
        Ok(Self {
            spec: spec.clone(),
            options: AttentionOptions { scale: spec.scale, soft_cap: spec.soft_cap, sinks: None },
            qkv,
            output,
            head_norms: None,
            joint_norm: None,
            packing,
            state,
            kernels: weights.kernels(),
        })
    }

    /// Normalises each query head and each key head before RoPE.
    pub fn with_head_norms(self, queries: Norm, keys: Norm) -> Result<Self> {
        let joint = queries.joint(&keys, [self.spec.heads, self.spec.kv_heads])?;
        let joint_norm = joint.filter(|_| self.kernels.is_mlx());
        Ok(Self { head_norms: Some([queries, keys]), joint_norm, ..self })
    }

    /// Gives each head a score, from `[H]`, that takes part in its softmax and has no value.
    pub fn with_sinks(mut self, sinks: Array) -> Self {
        self.options.sinks = Some(sinks);
        self
    }

    /// Queries, keys and values as `[B, H, L, D]`, with their positions. Rows that are not yielded
    /// get no query.
    fn project(&self, x: &Array, step: &mut Step) -> Result<[Array; 3]> {
        let AttentionSpec { heads, kv_heads, .. } = self.spec;
        let [mut queries, mut keys, values] = match self.qkv.whole() {
            Some(whole) if !step.is_narrowing() => {
                let all = split_heads(&whole.forward(x)?, heads + 2 * kv_heads)?;
                if self.head_norms.is_none() || self.joint_norm.is_some() {
                    // Queries and keys lie side by side, so each launch serves both.
                    let [mut both, values] = split(&all, 1, [heads + kv_heads, kv_heads])?;
                    if let Some(norm) = &self.joint_norm {
                        both = norm.forward(&both)?;
                    }
                    if let Some(rope) = &self.spec.rope {
                        both = rope.forward(&both, step, Side::Input)?;
                    }
                    let [queries, keys] = split(&both, 1, [heads, kv_heads])?;
                    return Ok([queries, keys, values]);
                }
                split(&all, 1, [heads, kv_heads, kv_heads])?
            }
            _ => {
                let [query, key, value] = &self.qkv.parts;
                [
                    split_heads(&query.forward(&step.output_rows(x)?)?, heads)?,
                    split_heads(&key.forward(x)?, kv_heads)?,
                    split_heads(&value.forward(x)?, kv_heads)?,
                ]
            }
        };
        if let Some([query_norm, key_norm]) = &self.head_norms {
            queries = query_norm.forward(&queries)?;
            keys = key_norm.forward(&keys)?;
        }
        if let Some(rope) = &self.spec.rope {
            queries = rope.forward(&queries, step, Side::Output)?;
            keys = rope.forward(&keys, step, Side::Input)?;
        }
        Ok([queries, keys, values])
    }

    fn attend(&self, queries: &Array, seen: &[Array], visible: Visible) -> Result<Array> {
        let Some(packing) = self.packing else {
            let seen = [0, 1].map(|side| Matrix::dense(seen[side].clone()));
            return self.kernels.attention(queries, &seen, &self.options, visible);
        };
        let seen = [packing.matrix(&seen[..3]), packing.matrix(&seen[3..])];
        let queries = packing.pad(queries)?;
        packing.unpad(&self.kernels.attention(&queries, &seen, &self.options, visible)?)
    }
}

/// Scales each query by `1 + strength · ln(1 + the whole periods up to its position)`.
fn sharpen(queries: &Array, positions: &[i32], (period, strength): (f32, f32)) -> Result<Array> {
    let gain = |position: &i32| ((position + 1) as f32 / period).floor().ln_1p() * strength + 1.0;
    let gains = Array::from_iter(positions.iter().map(gain), &[queries.dim(2), 1]);
    Ok(queries.multiply(cast(&gains, queries.dtype())?)?)
}

impl Layer for Attention {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let [mut queries, keys, values] = self.project(x, step)?;
        if let Some(temperature) = self.spec.temperature {
            queries = sharpen(&queries, &step.positions_of(Side::Output).values, temperature)?;
        }
        let entries = match self.packing {
            Some(packing) => [packing.pack(&keys)?, packing.pack(&values)?].concat(),
            None => vec![keys, values],
        };
        step.remember(&entries, self.spec.pattern)?;
        let attend =
            |queries: &Array, seen: &[Array], visible: Visible| self.attend(queries, seen, visible);
        self.output.forward(&step.attend_to(None, &queries, &attend)?)
    }

    fn state(&self) -> Option<StateSize> {
        Some(self.state)
    }
}
