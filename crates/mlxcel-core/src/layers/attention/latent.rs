//! Multi-head latent attention (DeepSeek's MLA), which caches one small vector a token.
//!
//! With few queries, as in decode, the queries are mapped into the latent space and attend to the
//! latents themselves, and the results are mapped out again (weight absorption). With many queries,
//! MLX does less work if the latents are expanded into keys and values.

use mlx_rs::{Array, ops};

use super::kv_format::KvFormat;
use super::{GateFunction, Indexer, OutputGate, Rope, Temperature};
use crate::backend::ops::{join, merge_heads, narrow, split, split_heads};
use crate::backend::{AttentionOptions, Kernels, Matrix};
use crate::cache::AttentionPattern;
use crate::cache::MlxAttention;
use crate::layers::basic::{FusedLinear, Layer, Linear, Norm, UnloadedLinear, bytes_per_value};
use crate::lora::{Origin, TargetKind};
use crate::step::{Side, View};
use crate::{Config, Result, StateSize, Step, Weights};

/// The epsilon of the two inner norms, unless the family sets `latent_norm_eps`.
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
    /// `None` if no feature is rotated.
    rope: Option<Rope>,
    sparsity: Sparsity,
    scale: f32,
    temperature: Option<Temperature>,
    shape: Shape,
    format: KvFormat,
    state: StateSize,
    kernels: &'static dyn Kernels,
}

/// Which keys a query sees, of those before it.
enum Sparsity {
    All,
    Indexed(Box<Indexer>),
    /// Those that the indexer of the block with this index has chosen.
    Shared(usize),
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
    pub fn load(
        config: &Config,
        weights: &Weights,
        rope: Option<&Rope>,
        gain: f32,
    ) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let bias = config.flag("attention_bias")?;
        let shape @ Shape { heads, rank, content, rotary, value } = Shape {
            heads: config.count("num_attention_heads")?,
            rank: config.count("kv_lora_rank")?,
            content: config.count("qk_nope_head_dim")?,
            rotary: if rope.is_some() { config.count("qk_rope_head_dim")? } else { 0 },
            value: config.count("v_head_dim")?,
        };
        let linear = |name: &str, inputs, outputs, bias| {
            Linear::load(&weights.at(name), inputs, outputs, bias)
        };
        let epsilon = config.maybe("latent_norm_eps", Config::positive)?.unwrap_or(EPSILON);
        let norm = |name: &str, width| Norm::rms(&weights.at(name), width, epsilon);
        let of_keys = ("kv_a_proj_with_mqa", rank + rotary);
        let (query_compression, query, compression) =
            match config.maybe("q_lora_rank", Config::size)? {
                Some(rank) => {
                    let [queries, keys] = UnloadedLinear::find_parts(
                        weights,
                        "qkv_a_proj",
                        [("q_a_proj", rank), of_keys],
                        width,
                        bias,
                    )?;
                    let expansion = linear("q_b_proj", rank, heads * (content + rotary), false)?;
                    (
                        Some((queries.load(weights)?, norm("q_a_layernorm", rank)?)),
                        expansion,
                        keys.load(weights)?,
                    )
                }
                None => (
                    None,
                    linear("q_proj", width, heads * (content + rotary), false)?,
                    linear(of_keys.0, width, of_keys.1, bias)?,
                ),
            };
        let format = KvFormat::new(rank + rotary, weights);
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
                compression,
                Vec::from_iter([rank].into_iter().chain(rope.map(|_| rotary))),
            )?,
            latent_norm: norm("kv_a_layernorm", rank)?,
            key_map: weights.kernels().is_mlx().then(|| into_latent.clone()),
            into_latent: head_map(into_latent, TargetKind::LatentKeys { heads }, 0)?,
            out_of_latent: head_map(out_of_latent, TargetKind::LatentValues { heads }, 1)?,
            head_gate: None,
            output: linear("o_proj", heads * value, width, bias)?,
            rope: rope.cloned(),
            sparsity: Sparsity::All,
            scale: gain * ((content + rotary) as f32).powf(-0.5),
            temperature: None,
            shape,
            format,
            state: StateSize {
                bytes_per_token: format.entry_bytes,
                rope_switch: rope.and_then(Rope::switch),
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

    /// Lets each query see only the keys that `indexer` chooses.
    pub fn with_indexer(self, indexer: Indexer) -> Self {
        Self { sparsity: Sparsity::Indexed(indexer.into()), ..self }
    }

    /// Lets each query see only the keys that the last indexer has chosen, which is in the block `source`.
    pub fn sharing_indexer_of(self, source: usize) -> Self {
        Self { sparsity: Sparsity::Shared(source), ..self }
    }

    /// The positions that each query sees, if those are not all before it. `query_input` has the rows to yield.
    fn choose(&self, x: &Array, query_input: &Array, step: &mut Step) -> Result<Option<Array>> {
        match &self.sparsity {
            Sparsity::All => Ok(None),
            Sparsity::Indexed(indexer) => {
                step.chosen_keys = indexer.choose_tokens(1, x, query_input, step)?;
                Ok(step.chosen_keys.clone())
            }
            Sparsity::Shared(_) => {
                step.chosen_keys.as_ref().map(|chosen| step.output_rows(chosen)).transpose()
            }
        }
    }

    /// Appends the latents of `x` to the cache.
    fn append(&self, x: &Array, step: &mut Step) -> Result<()> {
        let (x, lora) = (x.expand_dims(1)?, &step.lora());
        let entry = match &self.rope {
            Some(rope) => {
                let [latent, rotary] = self.compression.apply_unsliced(&x, lora, self.kernels)?;
                join(
                    &[
                        self.latent_norm.forward(&latent)?,
                        rope.forward(&rotary, step, Side::Input)?,
                    ],
                    -1,
                )?
            }
            None => self.latent_norm.forward(&self.compression.parts[0].forward(&x, lora)?)?,
        };
        step.append_kv(&self.format.encode(&entry)?, AttentionPattern::Causal, self.kernels)
    }

    fn attend_in_latent_space(
        &self,
        queries: &Array,
        view: View,
        step: &mut Step,
    ) -> Result<Array> {
        let lora = &step.lora();
        let attended = step.attend_to(view, queries, &|queries, kv, visible| {
            let entries = self.format.decode(kv, queries)?;
            let latents = narrow(&entries, -1, 0..self.shape.rank)?;
            let kv = [entries, latents].map(Matrix::dense);
            self.kernels.attention(queries, &kv, &AttentionOptions::scaled(self.scale), visible)
        })?;
        merge_heads(&self.out_of_latent.forward(&split_heads(&attended, self.shape.heads)?, lora)?)
    }

    fn attend_expanded(
        &self,
        queries: &Array,
        key_map: &Matrix,
        view: View,
        step: &mut Step,
    ) -> Result<Array> {
        let Shape { heads, rank, rotary, .. } = self.shape;
        let lora = &step.lora();
        step.attend_to(view, queries, &|queries, kv, visible| {
            let [latents, rotated] = split(&self.format.decode(kv, queries)?, -1, [rank, rotary])?;
            let contents = latents.matmul(key_map.to_floats(queries.dtype())?)?;
            let rotated =
                ops::broadcast_to(rotated, &[latents.dim(0), heads, latents.dim(2), rotary])?;
            let keys = join(&[contents, rotated], -1)?;
            let kv = [keys, self.out_of_latent.forward(&latents, lora)?].map(Matrix::dense);
            self.kernels.attention(queries, &kv, &AttentionOptions::scaled(self.scale), visible)
        })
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
        self.append(x, step)?;
        let chosen = self.choose(x, &query_input, step)?;
        if let Sparsity::Indexed(indexer) = &self.sparsity {
            queries = indexer.after_writing(1, &queries, step)?;
        }
        let mut rotated = None;
        if let Some(rope) = &self.rope {
            let [query_content, query_rotary] = split(&queries, -1, [content, rotary])?;
            (queries, rotated) =
                (query_content, Some(rope.forward(&query_rotary, step, Side::Output)?));
        }
        let whole =
            |content: Array| join(&Vec::from_iter([content].into_iter().chain(rotated)), -1);
        let view = View { chosen: chosen.as_ref(), ..View::default() };
        let mut attended = if let Some(key_map) = &self.key_map
            && self.shape.should_expand(step.fewest_outputs())
            && !self.into_latent.is_adapted(lora)
        {
            self.attend_expanded(&whole(queries)?, key_map, view, step)?
        } else {
            self.attend_in_latent_space(
                &whole(self.into_latent.forward(&queries, lora)?)?,
                view,
                step,
            )?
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

    fn states(&self) -> Vec<StateSize> {
        match &self.sparsity {
            Sparsity::Indexed(indexer) => [vec![self.state], indexer.states()].concat(),
            _ => vec![self.state],
        }
    }

    fn source(&self) -> Option<usize> {
        if let Sparsity::Shared(source) = self.sparsity { Some(source) } else { None }
    }
}
