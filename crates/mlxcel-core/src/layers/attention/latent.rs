//! Multi-head latent attention (DeepSeek's MLA), which caches one small vector a token.
//!
//! With few queries, as in decode, the queries are mapped into the latent space and attend to the
//! latents themselves, and the results are mapped out again (weight absorption). With many queries,
//! MLX does less work if the latents are expanded into keys and values.

use mlx_rs::{Array, Dtype, ops};

use super::kv_quantization::KvQuantization;
use super::{GateFunction, OutputGate, Rope, Temperature};
use crate::backend::ops::{join, merge_heads, narrow, split, split_heads};
use crate::backend::{AttentionOptions, Kernels, Matrix};
use crate::cache::AttentionPattern;
use crate::cache::MlxAttention;
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, bytes_per_value};
use crate::lora::{Origin, TargetKind};
use crate::step::{Side, View};
use crate::{Config, Result, StateSize, Step, Weights};

/// The epsilon of the two inner norms, whatever the config says.
const EPSILON: f32 = 1e-6;

/// Multi-head latent attention (MLA).
pub struct LatentAttention {
    query_compression: Option<(Linear, Norm)>,
    query: Linear,
    /// The latent, and the features of the key that RoPE turns.
    compression: FusedLinear,
    latent_norm: Norm,
    /// The keys' half of `kv_b_proj`, `[H, rank, content]`.
    into_latent: Linear,
    /// The values' half of `kv_b_proj`, `[H, value, rank]`.
    out_of_latent: Linear,
    /// The matrix of `into_latent`, whose transpose expands latents into keys. It is kept only with
    /// MLX's operations, as the CPU kernels gain nothing from expanding.
    key_map: Option<Matrix>,
    /// Gives the logit of a sigmoid gate on each head.
    head_gate: Option<Linear>,
    output: Linear,
    rope: Rope,
    scale: f32,
    temperature: Option<Temperature>,
    shape: Shape,
    quantization: Option<KvQuantization>,
    kv_dtype: Dtype,
    state: StateSize,
    kernels: &'static dyn Kernels,
}

#[derive(Clone, Copy)]
struct Shape {
    heads: i32,
    rank: i32,
    /// The features of a query head that RoPE leaves alone.
    content: i32,
    /// The features of a query head that RoPE rotates.
    rotary: i32,
    value: i32,
}

impl Shape {
    /// Whether expanding the latents takes fewer multiplications for each key and head.
    fn should_expand(self, queries: usize) -> bool {
        let (rank, expanded) = (self.rank as usize, (self.content + self.value) as usize);
        rank * expanded + queries * expanded < queries * 2 * rank
    }
}

impl LatentAttention {
    /// Loads the layer under `weights`. `gain` multiplies the usual attention scale.
    pub fn load(config: &Config, weights: &Weights, rope: &Rope, gain: f32) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let bias = config.flag("attention_bias")?;
        let shape @ Shape { heads, rank, content, rotary, value } = Shape {
            heads: config.count("num_attention_heads")?,
            rank: config.count("kv_lora_rank")?,
            content: config.count("qk_nope_head_dim")?,
            rotary: config.count("qk_rope_head_dim")?,
            value: config.count("v_head_dim")?,
        };
        let linear = |name: &str, inputs, outputs, bias| {
            Linear::load(&weights.at(name), inputs, outputs, bias)
        };
        let norm = |name: &str, width| Norm::rms(&weights.at(name), width, EPSILON);
        let (query_compression, query) = match config.maybe("q_lora_rank", Config::size)? {
            Some(rank) => (
                Some((linear("q_a_proj", width, rank, bias)?, norm("q_a_layernorm", rank)?)),
                linear("q_b_proj", rank, heads * (content + rotary), false)?,
            ),
            None => (None, linear("q_proj", width, heads * (content + rotary), false)?),
        };
        let (quantization, bytes_per_token) = KvQuantization::plan(rank + rotary, weights);
        let [into_latent, out_of_latent] = load_head_maps(shape, weights)?;
        let head_map = |matrix, kind, half| -> Result<Linear> {
            let expansion = weights.at("kv_b_proj");
            let whole = Origin::new(expansion.path(), kind, rank, heads * (content + value));
            let origin = whole.deinterleaved(heads, &[content, value], half);
            Ok(Linear::new(weights.arrange(matrix)?, None, origin, weights))
        };
        Ok(Self {
            query_compression,
            query,
            compression: FusedLinear::split(
                linear("kv_a_proj_with_mqa", width, rank + rotary, bias)?,
                [rank, rotary],
            )?,
            latent_norm: norm("kv_a_layernorm", rank)?,
            key_map: weights.kernels().is_mlx().then(|| into_latent.clone()),
            into_latent: head_map(into_latent, TargetKind::LatentKeys { heads }, 0)?,
            out_of_latent: head_map(out_of_latent, TargetKind::LatentValues { heads }, 1)?,
            head_gate: None,
            output: linear("o_proj", heads * value, width, bias)?,
            rope: rope.clone(),
            scale: gain * ((content + rotary) as f32).powf(-0.5),
            temperature: None,
            shape,
            quantization,
            kv_dtype: weights.kv_dtype(),
            state: StateSize {
                bytes_per_token,
                rope_switch: rope.switch(),
                // No fused kernel takes heads this wide, so their number does not limit the draft
                // tokens.
                mlx_attention: weights.kernels().is_mlx().then_some(MlxAttention {
                    score_bytes: heads as u64 * bytes_per_value(weights.dtype()),
                    ..MlxAttention::default()
                }),
                ..StateSize::default()
            },
            kernels: weights.kernels(),
        })
    }

    /// Multiplies the queries by a factor that grows with their position.
    pub fn with_temperature(self, temperature: Option<Temperature>) -> Self {
        Self { temperature, ..self }
    }

    /// Multiplies each head's output by the sigmoid of a logit that `gate` gives.
    pub fn with_head_gate(self, gate: Linear) -> Self {
        Self { head_gate: Some(gate), ..self }
    }

    fn attend_in_latent_space(&self, queries: &Array, step: &mut Step) -> Result<Array> {
        let lora = &step.lora();
        let attended = step.attend_to(View::default(), queries, &|queries, kv, visible| {
            let entries = self.dequantize(kv, queries)?;
            let latents = narrow(&entries, -1, 0..self.shape.rank)?;
            let kv = [entries, latents].map(Matrix::dense);
            self.kernels.attention(queries, &kv, &AttentionOptions::scaled(self.scale), visible)
        })?;
        merge_heads(&self.out_of_latent.forward(&split_heads(&attended, self.shape.heads)?, lora)?)
    }

    fn attend_expanded(&self, queries: &Array, key_map: &Matrix, step: &mut Step) -> Result<Array> {
        let Shape { heads, rank, rotary, .. } = self.shape;
        let lora = &step.lora();
        step.attend_to(View::default(), queries, &|queries, kv, visible| {
            let [latents, rotated] = split(&self.dequantize(kv, queries)?, -1, [rank, rotary])?;
            let contents = latents.matmul(key_map.to_floats(queries.dtype())?)?;
            let rotated =
                ops::broadcast_to(rotated, &[latents.dim(0), heads, latents.dim(2), rotary])?;
            let keys = join(&[contents, rotated], -1)?;
            let kv = [keys, self.out_of_latent.forward(&latents, lora)?].map(Matrix::dense);
            self.kernels.attention(queries, &kv, &AttentionOptions::scaled(self.scale), visible)
        })
    }

    /// The cached latents with their rotated features, `[B, 1, S, _]`. Quantised ones take the type
    /// of `like`.
    fn dequantize(&self, kv: &[Array], like: &Array) -> Result<Array> {
        let Some(quantization) = self.quantization else {
            return Ok(kv[0].clone());
        };
        let padded = quantization.matrix(kv).to_floats(like.dtype())?;
        narrow(&padded, -1, 0..self.shape.rank + self.shape.rotary)
    }
}

/// The two halves of `kv_b_proj`, by head. Recent MLX conversions store them that way already.
fn load_head_maps(
    Shape { heads, rank, content, value, .. }: Shape,
    weights: &Weights,
) -> Result<[Matrix; 2]> {
    if weights.has("embed_q.weight") {
        return Ok([
            weights.at("embed_q").matrix(&[heads, rank, content])?,
            weights.at("unembed_out").matrix(&[heads, value, rank])?,
        ]);
    }
    let expansion = weights.at("kv_b_proj").matrix(&[heads * (content + value), rank])?;
    let by_head = expansion.map(|array| Ok(array.reshape(&[heads, content + value, -1])?))?;
    // The keys' half is transposed, and so would need other quantisation groups. It is dequantised
    // instead of being rounded a second time.
    let keys = by_head.rows(0..content)?;
    let keys = if keys.packing.is_some() { keys.to_floats(weights.dtype())? } else { keys.values };
    let values = by_head.rows(content..content + value)?.map(|array| Ok(array.contiguous()?))?;
    Ok([Matrix::dense(keys.swap_axes(1, 2)?.contiguous()?), values])
}

impl Layer for LatentAttention {
    fn forward(&self, x: &Array, step: &mut Step) -> Result<Array> {
        let Shape { heads, content, rotary, .. } = self.shape;
        let lora = &step.lora();
        let mut query_input = step.output_rows(x)?;
        let gate =
            self.head_gate.as_ref().map(|gate| gate.forward(&query_input, lora)).transpose()?;
        if let Some((compression, norm)) = &self.query_compression {
            query_input = norm.forward(&compression.forward(&query_input, lora)?)?;
        }
        let mut queries = split_heads(&self.query.forward(&query_input, lora)?, heads)?;
        if let Some(temperature) = self.temperature {
            queries = temperature.apply(&queries, &step.positions_of(Side::Output).values)?;
        }
        let [query_content, query_rotary] = split(&queries, -1, [content, rotary])?;
        let [latent, key_rotary] =
            self.compression.apply_unsliced(&x.expand_dims(1)?, lora, self.kernels)?;
        let latent = self.latent_norm.forward(&latent)?;

        let entry = join(&[latent, self.rope.forward(&key_rotary, step, Side::Input)?], -1)?;
        let entries = match self.quantization {
            Some(quantization) => quantization.quantize(&entry)?.to_vec(),
            None => vec![self.kernels.cast(&entry, self.kv_dtype)?],
        };
        step.append_kv(&entries, AttentionPattern::Causal, self.kernels)?;
        let query_rotary = self.rope.forward(&query_rotary, step, Side::Output)?;
        let mut attended = if let Some(key_map) = &self.key_map
            && self.shape.should_expand(step.fewest_outputs())
            && !self.into_latent.is_adapted(lora)
        {
            self.attend_expanded(&join(&[query_content, query_rotary], -1)?, key_map, step)?
        } else {
            let query_latent = self.into_latent.forward(&query_content, lora)?;
            self.attend_in_latent_space(&join(&[query_latent, query_rotary], -1)?, step)?
        };
        if let Some(logits) = gate {
            attended = OutputGate::ByHead(GateFunction::Sigmoid).apply(
                &attended,
                &logits,
                self.kernels,
            )?;
        }
        self.output.forward(&attended, lora)
    }

    fn state(&self) -> Option<StateSize> {
        Some(self.state)
    }
}
