//! Whisper's network, from transformers' checkpoints or from mlx-whisper's.

use std::rc::Rc;

use mlx_rs::{Array, Dtype};
use mlxcel_core::backend::ops::{cast, narrow, token_row};
use mlxcel_core::backend::sharing;
use mlxcel_core::layers::{
    Attention, CrossAttention, CrossProjections, Decoder, Embedding, Head, Layer, Layers, Mlp,
    Residual,
};
use mlxcel_core::{
    Batch, Cache, Config, CrossKv, LanguageModel, Output, Result, SequenceId, Step, Weights,
    forward,
};

use super::alignment::Alignment;
use super::config::{StackSpec, WhisperConfig};
use super::encoder::{AudioEncoder, POSITIONS, layer_norm};

/// The names that the layers ask for, each with transformers' name and with mlx-whisper's.
const NAMES: [(&str, [&str; 2]); 15] = [
    ("embed_tokens", ["embed_tokens", "token_embedding"]),
    (POSITIONS, [POSITIONS, "positional_embedding"]),
    ("layers", ["layers", "blocks"]),
    ("self_attn", ["self_attn", "attn"]),
    ("self_attn_layer_norm", ["self_attn_layer_norm", "attn_ln"]),
    ("encoder_attn", ["encoder_attn", "cross_attn"]),
    ("encoder_attn_layer_norm", ["encoder_attn_layer_norm", "cross_attn_ln"]),
    ("final_layer_norm", ["final_layer_norm", "mlp_ln"]),
    ("q_proj", ["q_proj", "query"]),
    ("k_proj", ["k_proj", "key"]),
    ("v_proj", ["v_proj", "value"]),
    ("o_proj", ["out_proj", "out"]),
    ("up_proj", ["fc1", "mlp1"]),
    ("down_proj", ["fc2", "mlp2"]),
    ("layer_norm", ["layer_norm", "ln_post"]),
];
/// The width of the median filter that smooths attention along time, if the config does not say.
const SMOOTHING: i32 = 7;

/// A Whisper model. Its [`decoder`](Self::decoder) is a language model, whose sequences each attend to what
/// [`Self::encode`] made of a window.
pub struct Whisper {
    /// The text model.
    pub decoder: Rc<Decoder>,
    encoder: AudioEncoder,
    cross_projections: CrossProjections,
    /// The layer and the head of each cross-attention that follows the words in time.
    alignment_heads: Vec<[usize; 2]>,
    smoothing: usize,
    bands: usize,
    steps: usize,
}

impl Whisper {
    /// `generation` is the checkpoint's `generation_config.json`.
    /// Pass `weights` that are [`Weights::trained_in_f16`].
    pub fn load(config: &WhisperConfig, generation: &Config, weights: &Weights) -> Result<Self> {
        let is_of_mlx = weights.has("decoder.token_embedding.weight");
        let names = NAMES.map(|(name, stored)| (name, stored[usize::from(is_of_mlx)]));
        let is_bare = weights.has("encoder.conv1.weight");
        let model = if is_bare { weights.clone() } else { weights.at("model") }.renamed(&names);

        let text = &model.at("decoder");
        let mut embedding = Embedding::load(&config.config, &text.at("embed_tokens"))?;
        let head = Head::load(&config.config, &weights.at("proj_out"), &mut embedding)?;
        let StackSpec { layers: count, attention, mlp } = config.stack("decoder")?;
        let (width, context_length) = (config.width, config.context_length as i32);
        let mut cross_projections = CrossProjections::new(&attention, text);
        let mut layers = Layers::new(text.at("layers"));
        for index in 0..count {
            let layer = layers.begin();
            if index == 0 {
                layers.push(Residual::bare(Positions(
                    text.tensor(POSITIONS, &[context_length, width])?,
                )));
            }
            let norm = |name| layer_norm(&layer.at(name), width);
            let own = Attention::load(&attention, &layer.at("self_attn"))?;
            layers.push(Residual::new(norm("self_attn_layer_norm")?, own));
            let across = layer.at("encoder_attn");
            let place = cross_projections.push(&across.tolerating_bf16())?;
            let across = CrossAttention::load(&attention, place, &across)?;
            layers.push(Residual::new(norm("encoder_attn_layer_norm")?, across));
            layers.push(Residual::new(norm("final_layer_norm")?, Mlp::load(&mlp, &layer)?));
        }
        let norm = layer_norm(&text.at(if is_of_mlx { "ln" } else { "layer_norm" }), width)?;
        let decoder = Decoder::new(&config.config, embedding, layers, norm, head, context_length)?;
        let smoothing = config.config.maybe("median_filter_width", Config::count)?;
        Ok(Self {
            decoder: decoder.into(),
            encoder: AudioEncoder::load(config, &model.at("encoder").tolerating_bf16())?,
            cross_projections,
            alignment_heads: alignment_heads(generation, weights, [count, attention.heads])?,
            smoothing: smoothing.unwrap_or(SMOOTHING) as usize,
            bands: config.bands,
            steps: config.steps,
        })
    }

    /// The memory of what [`Self::encode`] returns.
    pub fn cross_kv_bytes(&self) -> u64 {
        self.cross_projections.bytes(self.steps)
    }

    /// About the memory that [`Self::encode`] takes while it runs.
    pub fn encoding_bytes(&self) -> u64 {
        self.encoder.working_bytes()
    }

    /// Hears a window, and waits for that. Zeros fill up `frames`, which come frame after frame.
    pub fn encode(&self, mut frames: Vec<f32>) -> Result<Rc<CrossKv>> {
        frames.resize(2 * self.steps * self.bands, 0.0);
        let frames = Array::from_slice(&frames, &[1, 2 * self.steps as i32, self.bands as i32]);
        let cross_kv = self.cross_projections.forward(&self.encoder.forward(&frames)?)?;
        sharing::eval(cross_kv.arrays(), self.steps)?;
        Ok(cross_kv.into())
    }

    /// The logits of the token that follows `token` alone.
    pub fn logits_after(&self, token: u32, cross_kv: &Rc<CrossKv>) -> Result<Vec<f32>> {
        let logits = cast(&self.run(&[token], cross_kv, |batch| batch)?.logits()?, Dtype::Float32)?;
        sharing::eval([&logits], 1)?;
        Ok(logits.to_vec_exact()?)
    }

    /// For each token of `output`, the step at which the next begins, within the first `steps` of the window.
    ///
    /// Nothing reads this pass's logits, so it ends with the last layer that has an alignment head.
    pub fn align(
        &self,
        [prompt, output]: [&[u32]; 2],
        cross_kv: &Rc<CrossKv>,
        steps: usize,
    ) -> Result<Vec<usize>> {
        if output.is_empty() {
            return Ok(Vec::new());
        }
        let tokens = [prompt, output].concat();
        let queries = self.run(&tokens, cross_kv, Batch::with_cross_queries)?.cross_queries;
        let needed = self.alignment_heads.iter().map(|&[layer, _]| &queries[layer]);
        sharing::eval(needed, tokens.len())?;
        let steps = steps.clamp(1, self.steps);
        let mut alignment = Alignment::new(output.len(), steps, self.smoothing);
        for &place @ [layer, _] in &self.alignment_heads {
            let queries = narrow(&queries[layer], 2, prompt.len() as i32..tokens.len() as i32)?;
            let weights = self.cross_projections.attention_weights(cross_kv, &queries, place)?;
            alignment.add(narrow(&weights, 1, 0..steps as i32)?.contiguous()?.to_vec_exact()?);
        }
        Ok(alignment.first_steps())
    }

    /// The graph of a pass over all of `tokens`, in a cache of its own.
    fn run(
        &self,
        tokens: &[u32],
        cross_kv: &Rc<CrossKv>,
        ask: fn(Batch) -> Batch,
    ) -> Result<Output> {
        let (mut cache, ids) = (Cache::new(), token_row(tokens));
        let batch = Batch::single(&cache, SequenceId::default(), &ids, 0..tokens.len(), None)?;
        forward(
            &*self.decoder as &dyn LanguageModel,
            &ask(batch.attending_to(cross_kv)),
            &mut cache,
        )
    }
}

/// A learned vector for each position, which a residual block adds to the embeddings.
struct Positions(Array);

impl Layer for Positions {
    fn forward(&self, _: &Array, step: &mut Step) -> Result<Array> {
        Ok(self.0.take_axis(step.positions(), 0)?)
    }
}

/// The heads that the checkpoint names, or else every head of the later half of the layers. A distilled model
/// may have kept the list of its teacher, which has more layers.
fn alignment_heads(
    generation: &Config,
    weights: &Weights,
    sizes: [i32; 2],
) -> Result<Vec<[usize; 2]>> {
    const NAME: &str = "alignment_heads";
    let [layers, heads] = sizes.map(|size| size as usize);
    let mut named: Vec<[usize; 2]> = generation.optional(NAME)?.unwrap_or_default();
    if let Some(shape) = weights.shape_of(NAME) {
        let stored = weights.integers(NAME, &shape)?.unwrap_or_default();
        named =
            stored.as_chunks().0.iter().map(|pair: &[i64; 2]| pair.map(|at| at as usize)).collect();
    }
    if !named.is_empty() && named.iter().all(|&[layer, head]| layer < layers && head < heads) {
        return Ok(named);
    }
    Ok((layers / 2..layers).flat_map(|layer| (0..heads).map(move |head| [layer, head])).collect())
}
